"""The task that an executor runs: read some bands, and write them at their offsets.

A task writes bytes that depend on nothing else, to places that no other task touches. So it may
run twice, and the output is the same on any executor.
"""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_inspect.errors import (
    CheckpointError,
    DamageError,
    UnsupportedError,
    UsageError,
    WorkerError,
)
from dcp_inspect.export.bands import Band
from dcp_inspect.export.casting import cast
from dcp_inspect.export.sources import Sources
from dcp_inspect.export.streaming import as_bytes, band_slabs
from dcp_inspect.geometry.boxes import Boxes, clip
from dcp_inspect.geometry.selection import slices_from
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import quoted

UNREADABLE = (DamageError, UnsupportedError, UsageError)
"""What is wrong with one key, as opposed to the storage or the executor."""

_OPEN_FILES = 16


@dataclass(frozen=True)
class Task:
    store: Store
    folder: str
    bands: tuple[Band, ...]
    needs_crcs: bool

    @property
    def weight(self) -> int:
        return sum(band.weight for band in self.bands)


class Written(NamedTuple):
    key: str
    overflows: int
    stretches: list[tuple[int, int, int]]  # target, CRC, length


@dataclass
class Answer:
    weight: int
    written: list[Written] = field(default_factory=list)
    failed: dict[str, CheckpointError] = field(default_factory=dict)
    unverified: int = 0


class OutputFiles:
    """Writes into files that exist. It creates none, so a late worker leaves nothing behind."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = folder
        self._open: dict[str, int] = {}

    def write(self, file: str, start: int, data: bytes | memoryview) -> None:
        if file not in self._open:
            if len(self._open) == _OPEN_FILES:
                self.close()
            self._open[file] = os.open(os.path.join(self._folder, file), os.O_WRONLY)
        done = 0
        while done < len(data):
            done += os.pwrite(self._open[file], memoryview(data)[done:], start + done)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])


def copy_bands(task: Task) -> Answer:
    _require_folder(task.folder)
    items = (piece.copies[0] for band in task.bands for piece in band.pieces)
    sources = Sources(task.store, items if len(task.bands) > 1 or task.weight < 2**24 else ())
    answer, output = Answer(task.weight), OutputFiles(task.folder)
    try:
        for band in task.bands:
            try:
                answer.written.append(_copy_band(band, task, sources, output))
            except UNREADABLE as error:
                answer.failed.setdefault(band.key, error.with_traceback(None))
    finally:
        output.close()
    answer.unverified = sources.unverified
    return answer


def _copy_band(band: Band, task: Task, sources: Sources, output: OutputFiles) -> Written:
    boxes = Boxes.of([stretch.box for stretch in band.stretches], len(band.box[1]))
    crcs, lengths = [0] * len(boxes), [0] * len(boxes)
    overflows = 0
    for slab, values in band_slabs(band, sources, task.folder):
        if slab != band.box:
            _require_folder(task.folder)  # its removal stops the tasks of an interrupted export
        if band.dtype != band.stored_dtype:
            values, count = cast(values, band.stored_dtype, band.dtype)
            overflows += count
        rows, parts = clip(boxes, *slab)
        for row, part in zip(rows.tolist(), parts, strict=True):
            stretch, data = band.stretches[row], as_bytes(values[slices_from(slab[0], part)])
            output.write(stretch.file, stretch.start + lengths[row], data)
            crcs[row] = zlib.crc32(data, crcs[row]) if task.needs_crcs else 0
            lengths[row] += len(data)
    targets = [stretch.target for stretch in band.stretches]
    return Written(band.key, overflows, list(zip(targets, crcs, lengths, strict=True)))


def _require_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise WorkerError(
            f"A worker cannot see {quoted(folder)}, where the export is being written. Workers "
            "write into it themselves, so choose a destination on a disk that all of them mount "
            "at the same path."
        )
