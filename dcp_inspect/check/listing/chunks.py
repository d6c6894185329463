"""Do each tensor's chunks fill it exactly once, and does each have bytes of its own?"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dcp_inspect.check.examination import Casualty, Examination, Fault, file_name
from dcp_inspect.formats.index import UNKNOWN, Index, TensorEntry
from dcp_inspect.geometry.boxes import Boxes, Ints, coverage
from dcp_inspect.wording import counted, quoted, region, shape_text

_BAD_METADATA = (
    "The metadata was edited, damaged, or made by a faulty planner. Restore it from a copy, or "
    "save again."
)


class _Tiling(NamedTuple):
    """What is wrong with how a tensor's chunks lie. All three are empty for a sound one."""

    outside: Ints  # the chunks that reach beyond the tensor
    gaps: Boxes
    overlaps: Boxes


def check_chunks(exam: Examination) -> None:
    index = exam.index
    known: dict[tuple[object, ...], _Tiling] = {}  # most tensors are cut like another one
    for tensor in index.tensors.values():
        if tensor.key in index.conflicts:
            continue
        chunks = tensor.chunks
        signature = (tensor.shape, len(chunks), chunks.offsets.tobytes(), chunks.sizes.tobytes())
        if signature not in known:
            known[signature] = _tiling(tensor, replicas=index.dialect.repeats_replicas)
        tiling = known[signature]
        if len(tiling.outside) or len(tiling.gaps) or len(tiling.overlaps):
            _report_tiling(exam, tensor, tiling)
    _check_storage_entries(exam)
    if not index.dialect.items_share_storages:
        _check_byte_ranges(exam)
    exam.checked["chunks"] = "that chunks fill every tensor exactly once"


def _tiling(tensor: TensorEntry, replicas: bool) -> _Tiling:
    chunks = tensor.chunks
    beyond = (chunks.offsets < 0) | (chunks.ends > np.array(tensor.shape, np.int64))
    outside = np.flatnonzero(beyond.any(axis=1) & chunks.sizes.all(axis=1))
    counted_once = chunks[chunks.distinct()] if replicas or not tensor.shape else chunks
    return _Tiling(outside, *coverage(counted_once, (0,) * chunks.ndim, tensor.shape))


def _report_tiling(exam: Examination, tensor: TensorEntry, tiling: _Tiling) -> None:
    name = f"{quoted(tensor.key)} ({shape_text(tensor.shape)})"
    if len(tiling.outside):
        rows = tensor.first_row + tiling.outside
        what = f"A chunk of {name} lies outside it: {_first(tensor.chunks[tiling.outside])}."
        file = exam.item(rows.item(0)).file if len(rows) == 1 else None
        fault = Fault(
            "chunk-out-of-bounds", what, _BAD_METADATA, key=tensor.key, file=file, rows=rows
        )
        exam.add(fault)
    if len(tiling.gaps):
        what = (
            f"No chunk of {name} covers {_first(tiling.gaps)}; torch leaves that part unfilled "
            "without a word."
        )
        _report_regions(exam, tensor, tiling.gaps, Fault("chunk-gap", what, _gap_fix(exam.index)))
    if len(tiling.overlaps):
        what = (
            f"Several chunks of {name} claim {_first(tiling.overlaps)}; which of them a load keeps "
            "is arbitrary."
        )
        fault = Fault("chunk-overlap", what, _overlap_fix(exam.index))
        _report_regions(exam, tensor, tiling.overlaps, fault)


def _report_regions(exam: Examination, tensor: TensorEntry, boxes: Boxes, fault: Fault) -> None:
    regions = tuple(Casualty(tensor.key, *box, fault.code) for box in boxes)
    exam.add(replace(fault, key=tensor.key, regions=regions))


def _first(boxes: Boxes) -> str:
    more = f" and {counted(len(boxes) - 1, 'more region')}" if len(boxes) > 1 else ""
    return region(*boxes.box(0)) + more


def _gap_fix(index: Index) -> str:
    if index.dialect.repeats_replicas:
        return (
            "Each rank describes its own part of this save, so a rank's files are probably absent "
            "or unreadable. Gather every rank's files, from every node, into this folder."
        )
    if index.world_size == 1:
        return (
            "One process wrote this checkpoint: a sharded tensor was probably saved with "
            "no_dist=True, or before the process group existed. Save again, on every rank."
        )
    return _BAD_METADATA


def _overlap_fix(index: Index) -> str:
    if not index.dialect.repeats_replicas:
        return _BAD_METADATA
    return (
        "The folder probably holds files of two saves with different world sizes. Move away those "
        "of the older one, and save into an empty folder from now on."
    )


def _check_storage_entries(exam: Examination) -> None:
    index = exam.index
    negative = (index.file_offset < 0) | (index.file_length < 0)
    for code, mask, problem in (
        ("no-storage-entry", index.file == UNKNOWN, "does not say where the bytes of {} are"),
        ("metadata-corrupt", negative, "gives {} a negative byte range"),
    ):
        rows = np.flatnonzero(mask)
        if len(rows):  # `is_empty` costs a pass over all tensors
            rows = rows[~exam.is_empty[rows]]
        if not len(rows):
            continue
        starts_of_keys = np.flatnonzero(np.diff(exam.key_of_row[rows])) + 1
        for of_key in np.split(rows, starts_of_keys):
            first = exam.casualty(of_key.item(0))
            what = f"The metadata {problem.format(first.place)}."
            exam.add(Fault(code, what, _BAD_METADATA, key=first.key, rows=of_key))


def _check_byte_ranges(exam: Examination) -> None:
    for name, in_file in exam.file_rows.items():
        rows = exam.sound(in_file)
        rows = rows[~exam.in_blob[rows] & (exam.index.file_length[rows] > 0)]
        if len(_sharing_bytes(exam, rows)) == 0:
            continue
        # Chunks of one key and offset have one storage entry, which `chunk-overlap` reports.
        rows = rows[~exam.is_empty[rows]]
        places = {exam.item(row)._replace(sizes=()): row for row in rows.tolist()}
        shared = _sharing_bytes(exam, np.array([*places.values()], np.int64))
        if len(shared) and not _stored_once_on_purpose(exam, name):
            what = f"The metadata gives {len(shared):,} items the same bytes of {file_name(name)}."
            exam.add(Fault("byte-range-overlap", what, _BAD_METADATA, file=name, rows=shared))


def _stored_once_on_purpose(exam: Examination, name: str) -> bool:
    """Tied weights may share an item. An entry that went astray would leave its own bytes over."""
    items = {exam.item(row)._replace(key=""): row for row in exam.file_rows[name].tolist()}
    rows = np.array([*items.values()], np.int64)
    size = exam.listing[name].size if name in exam.listing else -1
    return exam.index.file_length[rows].sum() == size and not len(_sharing_bytes(exam, rows))


def _sharing_bytes(exam: Examination, rows: Ints) -> Ints:
    """Those of `rows`, which are in the order of their bytes, that overlap another."""
    starts = exam.index.file_offset[rows]
    ends = starts + exam.index.file_length[rows]
    shares = np.zeros(len(rows), bool)
    shares[1:] = starts[1:] < np.maximum.accumulate(ends)[:-1]
    shares[:-1] |= ends[:-1] > starts[1:]
    return rows[shares]
