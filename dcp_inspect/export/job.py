"""One export: what goes into it, what was left out, and the copying that every format shares."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np

from dcp_inspect.errors import CheckpointError, DamageError
from dcp_inspect.export.bands import SMALL_BAND_BYTES, Targets, bands
from dcp_inspect.export.copying import UNREADABLE, Task, copy_bands
from dcp_inspect.export.options import Options
from dcp_inspect.export.sources import Sources
from dcp_inspect.findings import Finding
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index, Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.progress import progress
from dcp_inspect.storage.checksums import joined_crc
from dcp_inspect.storage.store import Store
from dcp_inspect.tasks import THREADS, batched_by_weight, run_tasks
from dcp_inspect.values.tensors import plan_read

_TASKS_IN_FLIGHT = 256


@dataclass(frozen=True)
class Tensor:
    """`index` is the one that describes it, which may be a single rank's."""

    key: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    index: Index

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * item_size(self.dtype)


@dataclass(frozen=True)
class Object:
    key: str
    name: str
    copies: tuple[Item, ...]


class LayoutOutdated(Exception):
    """A salvage found damaged tensors after their places were laid out, so it starts again."""


@dataclass
class Losses:
    """The keys that could not be read. Without `salvage`, the first one ends the export."""

    salvage: bool
    errors: dict[str, CheckpointError] = field(default_factory=dict)

    def add(self, key: str, error: CheckpointError) -> None:
        self.require_salvage(error)
        self.errors.setdefault(key, error)

    def require_salvage(self, error: CheckpointError) -> None:
        if not self.salvage:
            hint = " Nothing was written; salvage=True (--salvage) exports the keys that do read."
            error.args = (f"{error}{hint}", *error.args[1:])
            raise error


@dataclass
class Job:
    """One attempt at writing `tensors` and `objects` into `folder`."""

    store: Store
    index: Index
    options: Options
    tensors: list[Tensor]
    objects: list[Object]
    paths: Mapping[str, KeyPath]  # by new name
    losses: Losses
    folder: Path
    executor: Executor
    is_local: bool  # whether the executor is our own few threads
    findings: list[Finding] = field(default_factory=list)
    overflows: Counter[str] = field(default_factory=Counter)
    unverified: int = 0

    def create(self, name: str) -> None:
        os.close(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))

    def sound_objects(self) -> Iterator[tuple[Object, ItemBytes]]:
        def size(entry: Object) -> int:
            return entry.copies[0].file_length

        with progress("Copying objects", sum(map(size, self.objects))) as advance:
            for batch in batched_by_weight(self.objects, size, SMALL_BAND_BYTES):
                sources = Sources(self.store, (entry.copies[0] for entry in batch))
                for entry in batch:
                    try:
                        source = sources.object(entry.copies)
                    except UNREADABLE as error:
                        self.losses.add(entry.key, error)
                        continue
                    yield entry, source
                    advance(size(entry))
                self.unverified += sources.unverified

    def copy_tensors(self, targets: Mapping[str, Targets], needs_crcs: bool) -> dict[str, Ints]:
        """Fill each tensor's targets, by key. Returns their CRCs."""
        crcs = {key: np.zeros(len(found.boxes), np.int64) for key, found in targets.items()}
        lost_before = len(self.losses.errors)
        limit = 4 * THREADS if self.is_local else _TASKS_IN_FLIGHT
        tasks = self._tasks(targets, needs_crcs)
        # A task holds a few slabs however much it reads, so it is their number that is bounded.
        answers = run_tasks(copy_bands, tasks, lambda _: 1, self.executor, max_bytes=limit)
        total = sum(tensor.nbytes for tensor in self.tensors)
        with closing(answers), progress("Exporting", total) as advance:
            for answer in answers:
                for key, error in answer.failed.items():
                    self.losses.add(key, error)
                self.unverified += answer.unverified
                for key, overflows, stretches in answer.written:
                    self.overflows[key] += overflows
                    for target, crc, length in stretches:
                        crcs[key][target] = joined_crc(crcs[key].item(target), crc, length)
                        advance(length)
        if len(self.losses.errors) > lost_before:
            raise LayoutOutdated
        return crcs

    def _tasks(self, targets: Mapping[str, Targets], needs_crcs: bool) -> Iterator[Task]:
        every_band = (
            band
            for tensor in self.tensors
            for band in bands(
                plan_read(tensor.index, tensor.key, rank=self.options.rank),
                tensor.dtype,
                targets[tensor.key],
            )
        )
        for batch in batched_by_weight(every_band, lambda band: band.weight, 2 * SMALL_BAND_BYTES):
            yield Task(self.store, str(self.folder), tuple(batch), needs_crcs)


def damage_code(error: CheckpointError) -> str:
    """The code that `check` has for it or, if it is no damage, a word for what it is."""
    if isinstance(error, DamageError):
        return error.code
    return "copies-differ" if isinstance(error, ValueError) else "unsupported"
