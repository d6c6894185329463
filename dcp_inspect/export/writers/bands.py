"""Cut a tensor into bands, and copy a band into an export's files. `Output` runs the copies.

A band is some whole rows of a tensor, cut so that no stored chunk reaches across two bands and
nothing is read twice. Within any row-major box of the output, a band's values are one stretch of
bytes. So a worker writes bytes that depend on nothing else, to places that no other touches. It may
run twice, and the output is the same on any executor.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from dcp_inspect.errors import WorkerError
from dcp_inspect.export.exported_tensor import ExportedTensor
from dcp_inspect.export.writers.casting import cast
from dcp_inspect.export.writers.files import OpenFiles
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, clip, intersect
from dcp_inspect.geometry.selection import relative, slices_from
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.tasks import batched_by_weight, stop_if_abandoned
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, cells
from dcp_inspect.values.source import Source, row_major_slabs
from dcp_inspect.wording import quoted

_SMALL_BAND_BYTES = 4 * 2**20


class Targets(NamedTuple):
    """Boxes that tile a tensor, each to be written row-major at `starts` in `files`."""

    boxes: Sequence[Box]
    files: Sequence[str]
    starts: Sequence[int]

    @staticmethod
    def whole(shape: tuple[int, ...], file: str, start: int) -> Targets:
        return Targets([((0,) * len(shape), shape)], [file], [start])


class Stretch(NamedTuple):
    """The part of a band that lies in one target, and where it goes. `box` is within the band."""

    target: int
    box: Box
    file: str
    start: int


class Band(NamedTuple):
    """What a worker must know beside the values. `dtype` is the one to write."""

    key: str
    name: str
    dtype: str
    folder: str
    stretches: list[Stretch]


class Copied(NamedTuple):
    crcs: list[int]  # of each stretch
    lengths: list[int]
    overflows: int
    unverified: int


def bands_of(tensor: ExportedTensor, targets: Targets, folder: str) -> Iterator[Unit[Source, Band]]:
    source = tensor.source
    if not source.nbytes:
        return
    if source.nbytes <= _SMALL_BAND_BYTES or not source.shape:
        sources, stretches = [source], [_whole_targets(targets)]
    else:
        boxes = Boxes.of(_band_boxes(source), len(source.shape))
        sources = list(source.split(boxes))
        stretches = _stretches(boxes, targets, item_size(tensor.dtype))
    for band_source, band_stretches in zip(sources, stretches, strict=True):
        band = Band(tensor.key, tensor.name, tensor.dtype, folder, band_stretches)
        yield Unit([band_source], band)


def _whole_targets(targets: Targets) -> list[Stretch]:
    """For a tensor that is one band."""
    stretches = []
    for number, (box, file, start) in enumerate(zip(*targets, strict=True)):
        if all(box[1]):
            stretches.append(Stretch(number, box, file, start))
    return stretches


def _band_boxes(source: Source) -> list[Box]:
    """The finest cut along the rows that spares the chunks, with small neighbours joined."""
    small = _SMALL_BAND_BYTES // item_size(source.dtype)
    boxes = []
    for group in batched_by_weight(cells([source], 1), lambda box: math.prod(box[1]), small):
        offsets = group[0][0]
        rows = sum(sizes[0] for _, sizes in group)
        boxes.append((offsets, (rows, *source.shape[1:])))
    return boxes


def _stretches(bands: Boxes, targets: Targets, element_bytes: int) -> list[list[Stretch]]:
    """For each band."""
    stretches: list[list[Stretch]] = [[] for _ in range(len(bands))]
    target_boxes = Boxes.of(targets.boxes, bands.offsets.shape[1])
    band_numbers, target_numbers, shared = intersect(bands, target_boxes)
    meetings = zip(band_numbers.tolist(), target_numbers.tolist(), shared, strict=True)
    for band, target, (offsets, sizes) in meetings:
        rows_above = offsets[0] - targets.boxes[target][0][0]
        start = targets.starts[target] + rows_above * math.prod(sizes[1:]) * element_bytes
        within_band = relative(bands.box(band)[0], (offsets, sizes))
        stretches[band].append(Stretch(target, within_band, targets.files[target], start))
    return stretches


def copy_band(unit: Unit[Source, Band], reading: Reading) -> Copied:
    """Runs on a worker."""
    (source,), band = unit.inputs, unit.detail
    count = len(band.stretches)
    boxes = None
    if count > 1:
        boxes = Boxes.of([stretch.box for stretch in band.stretches], len(source.shape))
    crcs, lengths, overflows = [0] * count, [0] * count, 0
    with closing(OpenFiles(band.folder)) as files:
        for slab in row_major_slabs([source]):
            stop_if_abandoned()
            _require_folder(band.folder)  # whose removal also stops the workers of other executors
            values = source.read(slab, reading)
            if band.dtype != source.dtype:
                values, too_large = cast(values, source.dtype, band.dtype)
                overflows += too_large
            for number, part in _divided(values, slab, boxes):
                data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
                stretch = band.stretches[number]
                files.write(stretch.file, stretch.start + lengths[number], data)
                crcs[number] = crc32(data, crcs[number])
                lengths[number] += len(data)
    return Copied(crcs, lengths, overflows, len(reading.unverified))


def _divided(values: Raw, slab: Box, boxes: Boxes | None) -> Iterator[tuple[int, Raw]]:
    """A slab's values, with the number of the stretch that each part belongs to."""
    if boxes is None:
        yield 0, values
        return
    numbers, parts = clip(boxes, *slab)
    for number, part in zip(numbers.tolist(), parts, strict=True):
        yield number, values[slices_from(slab[0], part)]


def _require_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise WorkerError(
            f"A worker cannot see {quoted(folder)}, where the export is being written. Workers "
            "write into it themselves, so choose a destination (or, for a URL, a TMPDIR) on a disk "
            "that all of them mount at the same path."
        )
