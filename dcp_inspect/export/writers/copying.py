"""The copying that every format shares: from sources to offsets in the output's files.

A tensor is cut into bands of rows that no natural part of it reaches across, so nothing is read
twice. Within any row-major box of the output, a band's values are one stretch of bytes. A worker
writes bytes that depend on nothing else, to places that no other touches. So it may run twice, and
the output is the same on any executor.
"""

from __future__ import annotations

import ctypes
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dcp_inspect.errors import CheckpointError, WorkerError
from dcp_inspect.export.exported_tensor import ExportedTensor
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.findings import Finding
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.geometry.boxes import Box, Boxes, clip, intersect
from dcp_inspect.geometry.selection import relative, slices_from
from dcp_inspect.storage.checksums import crc32, joined_crc
from dcp_inspect.tasks import batched_by_weight, stop_if_abandoned
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, cells, scan
from dcp_inspect.values.source import Source, row_major_slabs
from dcp_inspect.values.torch_values import as_tensor, torch_dtype
from dcp_inspect.wording import quoted

_SMALL_BAND_BYTES = 4 * 2**20
_OPEN_FILES = 16


class Targets(NamedTuple):
    """Boxes that tile a tensor, each to be written row-major at `starts` in `files`."""

    boxes: Sequence[Box]
    files: Sequence[str]
    starts: Sequence[int]

    @staticmethod
    def whole(shape: tuple[int, ...], file: str, start: int) -> Targets:
        return Targets([((0,) * len(shape), shape)], [file], [start])


class LayoutOutdated(Exception):
    """A salvage found damaged tensors after their places were laid out, so it starts again."""


class _Landing(NamedTuple):
    """The part of a band that lies in one target. `box` is within the band."""

    target: int
    box: Box
    file: str
    start: int


class _Band(NamedTuple):
    key: str
    name: str
    dtype: str
    folder: str
    landings: list[_Landing]
    needs_crcs: bool


class _Copied(NamedTuple):
    sums: list[tuple[int, int]]  # the CRC and the length of each landing
    overflows: int
    unverified: int


class _OpenFiles:
    """Writes into files that exist. It creates none, so a late worker leaves nothing behind."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = folder
        self._open: dict[str, int] = {}

    def write(self, file: str, start: int, data: bytes | memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor(file), memoryview(data)[done:], start + done)

    def allocate(self, file: str, nbytes: int) -> None:
        """Writing is quicker into space that the file has already. It does not matter if it fails.

        `os.posix_fallocate` would write to every block where a file system lacks the call.
        """
        if fallocate := getattr(ctypes.CDLL(None), "fallocate64", None):
            fallocate(self._descriptor(file), 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))

    def _descriptor(self, file: str) -> int:
        if file not in self._open:
            if len(self._open) == _OPEN_FILES:
                self.close()
            self._open[file] = os.open(f"{self._folder}/{file}", os.O_WRONLY)
        return self._open[file]

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])


class Output(_OpenFiles):
    """One attempt at filling `folder`, and what it met on the way. `name` is the destination's."""

    def __init__(
        self, contents: ExportContents, folder: Path, name: str, executor: Executor | None
    ) -> None:
        super().__init__(folder)
        self._contents, self._executor = contents, executor
        self.folder, self.name = folder, name
        self.findings: list[Finding] = []
        self.overflows: Counter[str] = Counter()
        self.unverified = 0

    def create(self, file: str) -> str:
        (self.folder / file).touch(exist_ok=False)
        return file

    def sound_objects(self) -> Iterator[tuple[str, ItemBytes]]:
        """Each key with its bytes, which are decompressed and verified, but not decoded."""
        contents, rank = self._contents, self._contents.options.rank
        rewritten = {**contents.optimizers.rewritten, **contents.replacements.objects}
        units = [Unit([contents.reader.object(key, rank)], key) for key in contents.objects()]
        total = sum(unit.nbytes for unit in units)
        with scan(_verified_object, units, "Copying objects", total) as answers:
            for unit, answer in answers:
                if isinstance(answer, CheckpointError):
                    contents.lose(unit.detail, answer)
                    continue
                stored, lacks_checksum = answer
                self.unverified += lacks_checksum
                if isinstance(data := rewritten.get(unit.detail), bytes):
                    item = stored.item._replace(file_length=len(data), transforms=(), inside=None)
                    stored = ItemBytes(stored.store, item, data)
                yield unit.detail, stored

    def copy_bytes(self, stored: ItemBytes, start: int, length: int, file: str, at: int) -> int:
        """Returns their CRC."""
        crc, step = 0, stored.store.block_bytes
        for done in range(0, length, step):
            block = stored.read(start + done, min(step, length - done))
            self.write(file, at + done, block)
            crc = crc32(block, crc)
        return crc

    def copy_tensors(
        self, targets: Mapping[str, Targets], needs_crcs: bool
    ) -> dict[str, list[int]]:
        """Fill each tensor's targets, by its name. Returns their CRCs."""
        contents, folder = self._contents, str(self.folder)
        tensors = contents.tensors()
        if contents.options.cast_dtype:
            # Threads must not be the first to import torch.
            torch_dtype(contents.options.cast_dtype)
        units = (
            Unit(
                [source], _Band(tensor.key, tensor.name, tensor.dtype, folder, landings, needs_crcs)
            )
            for tensor in tensors
            for source, landings in _bands(tensor, targets[tensor.name])
        )
        crcs = {name: [0] * len(found.boxes) for name, found in targets.items()}
        total = sum(tensor.source.nbytes for tensor in tensors)
        with scan(_copy_band, units, "Exporting", total, self._executor, scratch=folder) as answers:
            for unit, answer in answers:
                key, name = unit.detail.key, unit.detail.name
                if isinstance(answer, CheckpointError):
                    contents.lose(key, answer)
                    continue
                self.unverified += answer.unverified
                self.overflows[key] += answer.overflows
                for (target, *_), sums in zip(unit.detail.landings, answer.sums, strict=True):
                    crcs[name][target] = joined_crc(crcs[name][target], *sums)
        if any(tensor.key in contents.errors for tensor in tensors):
            raise LayoutOutdated
        return crcs


def _verified_object(unit: Unit[StoredObject, str], reading: Reading) -> tuple[ItemBytes, bool]:
    return unit.inputs[0].verified_bytes(reading), bool(reading.unverified)


def _bands(tensor: ExportedTensor, targets: Targets) -> Iterator[tuple[Source, list[_Landing]]]:
    source = tensor.source
    if not source.nbytes:
        return
    if source.nbytes <= _SMALL_BAND_BYTES or not source.shape:
        places = enumerate(zip(*targets, strict=True))
        yield source, [_Landing(number, *place) for number, place in places if all(place[0][1])]
        return
    ndim, small = len(source.shape), _SMALL_BAND_BYTES // item_size(source.dtype)
    groups = batched_by_weight(cells([source], 1), lambda box: math.prod(box[1]), small)
    boxes = [(g[0][0], (sum(sizes[0] for _, sizes in g), *source.shape[1:])) for g in groups]
    bands, landings = Boxes.of(boxes, ndim), [list[_Landing]() for _ in boxes]
    owners, rows, parts = intersect(bands, Boxes.of(targets.boxes, ndim))
    for band, target, part in zip(owners.tolist(), rows.tolist(), parts, strict=True):
        above = (part[0][0] - targets.boxes[target][0][0]) * math.prod(part[1][1:])
        place = targets.files[target], targets.starts[target] + above * item_size(tensor.dtype)
        landings[band].append(_Landing(target, relative(boxes[band][0], part), *place))
    yield from zip(source.split(bands), landings, strict=True)


def _copy_band(unit: Unit[Source, _Band], reading: Reading) -> _Copied:
    (source,), band = unit.inputs, unit.detail
    count, overflows = len(band.landings), 0
    boxes = Boxes.of([s.box for s in band.landings], len(source.shape)) if count > 1 else None
    sums = [(0, 0)] * count
    with closing(_OpenFiles(band.folder)) as files:
        for slab in row_major_slabs([source]):
            stop_if_abandoned()
            _require_folder(band.folder)  # whose removal also stops the workers of other executors
            values = source.read(slab, reading)
            if band.dtype != source.dtype:
                values, too_large = _cast(values, source.dtype, band.dtype)
                overflows += too_large
            for row, part in _divided(values, slab, boxes):
                data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
                landing, (crc, length) = band.landings[row], sums[row]
                files.write(landing.file, landing.start + length, data)
                sums[row] = crc32(data, crc) if band.needs_crcs else 0, length + len(data)
    return _Copied(sums, overflows, len(reading.unverified))


def _divided(values: Raw, slab: Box, boxes: Boxes | None) -> list[tuple[int, Raw]]:
    if boxes is None:
        return [(0, values)]
    rows, parts = clip(boxes, *slab)
    return [*zip(rows.tolist(), (values[slices_from(slab[0], p)] for p in parts), strict=True)]


def _require_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise WorkerError(
            f"A worker cannot see {quoted(folder)}, where the export is being written. Workers "
            "write into it themselves, so choose a destination on a disk that all of them mount "
            "at the same path."
        )


def _cast(values: Raw, stored: str, target: str) -> tuple[Raw, int]:
    """The values as torch casts them, and how many of them were too large."""
    import torch

    source = as_tensor(values.reshape(-1), stored)
    if stored.startswith("float8"):  # which has no arithmetic
        source = source.float()
    result = source.to(torch_dtype(target))
    raw = result.view(torch.uint8).numpy().view(raw_dtype(target)).reshape(values.shape)
    limits = torch.finfo(result.dtype)
    low, high = torch.aminmax(source)
    if target == "float64" or (-limits.max <= low.item() and high.item() <= limits.max):
        return raw, 0
    # Some float8 casts saturate, and some have no infinity. Rounding down to the largest is fine.
    half_step = 2.0 ** math.floor(math.log2(limits.max)) * limits.eps / 2
    back = result.float()
    beyond = (source.double().abs() > limits.max + half_step) | ~back.isfinite()
    kept = source.isnan() | (source.isinf() & back.isinf())
    return raw, int((beyond & ~kept).sum())
