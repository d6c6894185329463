"""Saves whose index is put together from several files: rank-local ones, and safetensors."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dcp_inspect.check.contents.archives import report_damaged_files
from dcp_inspect.check.examination import Casualty, Examination, Fault, only
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.findings import Severity
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.wording import counted, quoted, rank_list, some


def check_metadata_files(exam: Examination) -> None:
    index = exam.index
    _report_unreadable(exam)
    report_damaged_files(exam)
    _report_conflicts(exam)
    if index.dialect.metadata_per_rank:
        _check_rank_local(exam)
    if not index.dialect.self_describing_files:
        _check_rival_metadata(exam)
    elif any(map(names.shard_group, index.file_names)):
        exam.not_checked["last-shards"] = (
            "whether the last ranks' shards are here, since safetensors shards record neither the "
            "world size nor a tensor's full shape"
        )


def _report_unreadable(exam: Examination) -> None:
    index = exam.index
    keys_by_file: dict[str, list[str]] = {name: [] for name in index.unreadable_files}
    for key, name in index.lost_keys.items():
        keys_by_file.setdefault(name, []).append(key)
    for name, keys in keys_by_file.items():
        error = index.unreadable_files.get(name) or DamageError(
            f"{quoted(name)} does not hold what the index file says it does.", "item-mismatch"
        )
        if name in index.unreadable_files:
            keys += keys_of_unknown_extent(exam, name)
        exam.add(Fault.of(error, name, regions=lost_with_file(keys, error.code, name)))


def lost_with_file(keys: list[str], code: str, name: str) -> tuple[Casualty, ...]:
    return tuple(Casualty(key, None, None, code, name, names.writing_rank(name)) for key in keys)


def keys_of_unknown_extent(exam: Examination, lost: str) -> list[str]:
    """A tensor is as large as its shards reach, so a lost shard file may have held its end."""
    index, group = exam.index, names.shard_group(lost)
    if group is None:
        return []
    siblings = [rows for name, rows in exam.file_rows.items() if names.shard_group(name) == group]
    keys = exam.keys_of(np.concatenate(siblings)) if siblings else []
    return [key for key in keys if index.tensors[key].shape]


def _report_conflicts(exam: Examination) -> None:
    rank_local = exam.index.dialect.metadata_per_rank
    fix = (
        "Each rank can still load its own; read(key, rank=) gives one. To load it on any other "
        "layout, save it under one key for each rank."
        if rank_local
        else "The folder holds files of different models or saves. Keep each in its own folder."
    )
    for key, files in exam.index.conflicts.items():
        what = f"{some(files)} and an earlier file give {quoted(key)} different shapes or dtypes."
        regions = () if rank_local else (Casualty(key, None, None, "key-conflict"),)
        severity: Severity = "warning" if rank_local else "error"
        exam.add(
            Fault(
                "key-conflict",
                what,
                fix,
                instead=severity,
                key=key,
                file=only(files),
                regions=regions,
            )
        )


def _check_rank_local(exam: Examination) -> None:
    described = {names.writing_rank(n.removesuffix(".tmp")) for n in exam.index.metadata_files}
    traces = [name for name in exam.listing if name.endswith((".distcp", ".metadata.tmp"))]
    last = max(rank or 0 for rank in (*described, *map(names.writing_rank, traces)))
    if absent := sorted(set(range(last + 1)) - described):
        files = [f"__{rank}.metadata" for rank in absent]
        what = (
            f"The metadata of {rank_list(absent)} is absent ({some(files, 3)}), so nothing that "
            "was written there can be found, and keys that no other rank had are not even listed."
        )
        fix = "Gather every rank's files from its node. If its save failed, use another checkpoint."
        exam.add(Fault("rank-metadata-missing", what, fix, file=only(files), rank=only(absent)))
    what = (
        f"This is a rank-local save (use_collectives=False) of {counted(last + 1, 'rank')}. torch "
        "gives each rank only its own metadata, so on any other layout or world size a load "
        "leaves holes without a word."
    )
    fix = 'ckpt.export(dest, format="dcp") writes an ordinary checkpoint, which loads on any mesh.'
    exam.add(Fault("rank-local-save", what, fix))
    exam.not_checked["later-ranks"] = (
        f"whether ranks after {last} took part, which shows only if they leave a tensor unfilled"
    )


def _check_rival_metadata(exam: Examination) -> None:
    """`.metadata` beside `__N.metadata`: two saves, and torch always reads the former."""
    listing = exam.listing
    rank_files = sorted(filter(names.is_rank_metadata, listing), key=names.natural_order)
    if not rank_files or names.METADATA not in listing:
        return
    fits = exam.index.metadata_files == (names.METADATA,) and _fits(exam.index, listing)
    written_last = (listing[names.METADATA].modified or 0) > max(
        listing[name].modified or 0 for name in rank_files
    )
    if fits and (written_last or not _rank_files_fit(exam, rank_files)):
        what = (
            f"{some(rank_files, 3)} seem to be left from an earlier, rank-local save. The data "
            "files fit `.metadata`, which is the one that torch reads."
        )
        fix = "Save into an empty folder."
        exam.add(Fault("unreferenced-files", what, fix, file=only(rank_files)))
        return
    what = (
        f"A stale `.metadata` hides a rank-local save ({some(rank_files, 3)}). torch prefers it, "
        "and so reads that save's data files by an earlier save's description."
    )
    fix = f"Move `.metadata` out of the folder. To look first, open {quoted(rank_files[0])}."
    exam.add(Fault("metadata-stale", what, fix, file=names.METADATA))


def _rank_files_fit(exam: Examination, rank_files: list[str]) -> bool:
    try:
        rival = dcp_metadata.read_index(exam.store, exam.listing, rank_files)
    except (DamageError, UnsupportedError):
        return False
    return _fits(rival, exam.listing)


def _fits(index: Index, listing: Mapping[str, FileInfo]) -> bool:
    ends = np.zeros(len(index.file_names) + 1, np.int64)
    np.maximum.at(ends, index.file, index.file_offset + index.file_length)
    sizes = [listing[name].size if name in listing else -1 for name in index.file_names]
    return bool(sizes == ends[:-1].tolist())
