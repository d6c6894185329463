"""What one check has found so far: its faults, and the rows of the index that they cost.

Each step in `run` adds to one `Examination`, which `diagnosis` then turns into findings.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dcp_inspect import mention
from dcp_inspect.check.codes import CODES
from dcp_inspect.errors import DamageError
from dcp_inspect.findings import Severity
from dcp_inspect.formats.dialect import RESTORE_FILE
from dcp_inspect.formats.index import IN_SAFETENSORS, UNKNOWN, Item
from dcp_inspect.formats.names import writing_rank
from dcp_inspect.formats.pickle.imports import NOTHING, Imports
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.soundness.measures import ShardMeasures
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, region

Mask = NDArray[np.bool_]
T = TypeVar("T")

SEPARATE_FINDINGS = 16
"""More faults of one code than this become one finding."""


class Casualty(NamedTuple):
    """A region that cannot be read or trusted. An object, or an unknown extent, has no box."""

    key: str
    offsets: tuple[int, ...] | None
    sizes: tuple[int, ...] | None
    code: str
    file: str | None = None
    rank: int | None = None

    @property
    def place(self) -> str:
        return place(self.key, self.offsets, self.sizes)


class Holder(NamedTuple):
    """What a pickle belongs to: a key, a whole file or the metadata."""

    text: str
    key: str | None = None
    file: str | None = None

    @classmethod
    def of_key(cls, key: str) -> Holder:
        return cls(quoted(key), key)


@dataclass(frozen=True, eq=False)
class Fault:
    """A finding before it is worded. It costs `rows`, and `regions` that no row stands for."""

    code: str
    what: str
    fix: str
    _: KW_ONLY
    instead: Severity | None = None  # of the code's usual severity
    key: str | None = None
    file: str | None = None
    rank: int | None = None
    rows: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    regions: tuple[Casualty, ...] = ()
    rows_in_doubt: bool = False  # the file has changed, but it is not known which of `rows` did

    @property
    def severity(self) -> Severity:
        return self.instead or CODES[self.code].severity

    @classmethod
    def of(cls, error: DamageError, file: str | None, **losses: Any) -> Fault:
        """The error's own message has the cause and the particular cure."""
        fix = _cure(error.code)
        return cls(error.code, str(error), fix, instead="error", file=file, **losses)


def _cure(code: str) -> str:
    if code == "lfs-pointer":
        return "Run `git lfs pull` in the clone."
    if code in ("metadata-missing", "metadata-unfinished"):
        return (
            "Copy it from where it was saved or, if it was never written, use "
            f"{mention.call('recover', 'path')}."
        )
    return RESTORE_FILE


class Examination:
    """Arrays have an entry for each row of the index. `checked` maps an aspect's id to its text."""

    def __init__(self, reader: Reader) -> None:
        index = reader.index
        self.reader = reader
        self.store = reader.store
        self.index = index
        self.listing = index.listing
        self.faults: list[Fault] = []
        self.checked: dict[str, str] = {}
        self.not_checked: dict[str, str] = {}
        self.explained: set[str] = set()  # stray files that a fault already names
        self.imports: dict[Holder, Imports] = {}  # what a load with torch would import or call
        self.damaged: Mask = np.zeros(len(index.file), bool)
        self.codes: NDArray[np.object_] = np.full(len(index.file), None)
        # Moves, for a tensor in a safetensors blob, once the blob's header has been read.
        self.start: Ints = index.file_offset.copy()
        # The CRC-32 of each item's stored bytes, where a deep check has read them.
        self.crc: Ints = np.full(len(index.file), UNKNOWN)
        self.measured_rows: dict[int, ShardMeasures] = {}  # if a deep check was given a meter
        self.row_keys = [*index.tensors, *index.objects]
        counts = [len(tensor.chunks) for tensor in index.tensors.values()]
        counts += map(len, index.objects.values())
        self.key_of_row: Ints = np.repeat(np.arange(len(counts)), np.array(counts, np.int64))

    def add(self, fault: Fault) -> None:
        self.faults.append(fault)
        # A row keeps the code of the first fault that hit it.
        newly_damaged = self.sound(fault.rows)
        self.damaged[newly_damaged] = True
        self.codes[newly_damaged] = fault.code

    def note_imports(self, holder: Holder, imports: Imports) -> None:
        if imports != NOTHING:
            self.imports[holder] = self.imports.get(holder, NOTHING).joined(imports)

    @property
    def has_errors(self) -> bool:
        return any(fault.severity == "error" for fault in self.faults)

    def sound(self, rows: Ints) -> Ints:
        """Those of `rows` that no fault has claimed yet."""
        return rows[~self.damaged[rows]]

    def rows_in(self, file: str) -> Ints:
        return self.file_rows.get(file, np.empty(0, np.int64))

    def rows_of(self, key: str) -> Ints:
        tensor = self.index.tensors.get(key)
        rows = tensor.rows if tensor else self.index.objects[key]
        return np.arange(rows.start, rows.stop)

    def sound_in(self, file: str) -> Ints:
        return self.sound(self.rows_in(file))

    def holds(self, keys: Container[str]) -> Mask:
        """Which rows belong to these keys."""
        return np.array([key in keys for key in self.row_keys], bool)[self.key_of_row]

    def key(self, row: int) -> str:
        key: str = self.row_keys[self.key_of_row.item(row)]
        return key

    def keys_of(self, rows: Ints | Mask) -> list[str]:
        return [self.row_keys[key] for key in np.unique(self.key_of_row[rows]).tolist()]

    def item(self, row: int) -> Item:
        key = self.key(row)
        tensor = self.index.tensors.get(key)
        if tensor:
            return self.index.chunk_item(tensor, row - tensor.first_row)
        return self.index.object_item(key, row)

    def casualty(self, row: int) -> Casualty:
        item = self.item(row)
        offsets, sizes = (item.offsets, item.sizes) if item.dtype else (None, None)
        return Casualty(item.key, offsets, sizes, self.codes[row], item.file, item.rank)

    def casualties(self) -> Iterator[Casualty]:
        yield from map(self.casualty, np.flatnonzero(self.lost()).tolist())
        for fault in self.faults:
            yield from fault.regions

    def lost(self) -> Mask:
        """The damaged rows that hold values, and have no intact copy."""
        if not self.damaged.any():
            return self.damaged
        survives = np.zeros(len(self.damaged), bool)
        survives[self.original[~self.damaged]] = True
        return self.damaged & ~survives[self.original] & ~self.is_empty

    def whole_keys(self) -> tuple[str, ...]:
        """Those with no casualty, in saved order."""
        hit = set(self.keys_of(self.lost()))
        for fault in self.faults:
            hit.update(region.key for region in fault.regions)
        return tuple(key for key in self.index.keys if key not in hit)

    @cached_property
    def original(self) -> Ints:
        """For each row, the first row of the same key and box. Replicas are neighbours."""
        rows = np.arange(len(self.damaged))
        repeats = np.zeros(len(rows), bool)
        repeats[1:] = self.key_of_row[1:] == self.key_of_row[:-1]
        for tensor in self.index.tensors.values():
            if len(tensor.chunks) > 1:
                boxes = np.hstack([tensor.chunks.offsets, tensor.chunks.sizes])
                repeats[tensor.rows][1:] = (boxes[1:] == boxes[:-1]).all(axis=1)
        return np.maximum.accumulate(np.where(repeats, 0, rows))

    @cached_property
    def is_empty(self) -> Mask:
        """Which rows are chunks without elements."""
        empty = np.zeros(len(self.damaged), bool)
        for tensor in self.index.tensors.values():
            empty[tensor.rows] = ~tensor.chunks.sizes.all(axis=1)
        return empty

    @cached_property
    def in_blob(self) -> Mask:
        """Which rows lie in a safetensors blob at the end of a DCP data file."""
        blobs = [transforms == (IN_SAFETENSORS,) for transforms in self.index.transform_sets]
        return np.array(blobs, bool)[self.index.transform]

    @cached_property
    def file_rows(self) -> dict[str, Ints]:
        """The rows of each file that has any, in the order of their bytes."""
        index = self.index
        order = np.lexsort((index.file_offset, index.file))
        bounds = np.searchsorted(index.file[order], np.arange(len(index.file_names) + 1)).tolist()
        spans = zip(index.file_names, bounds, bounds[1:], strict=False)
        return {name: order[first:last] for name, first, last in spans if first < last}


def only(things: Collection[T]) -> T | None:
    """The one thing that a finding is about, if there is just one."""
    return next(iter(things)) if len(things) == 1 else None


def file_name(name: str) -> str:
    rank = writing_rank(name)
    return quoted(name) + ("" if rank is None else f" (rank {rank})")


def lfs_pointer(name: str, **losses: Any) -> Fault:
    what = f"{file_name(name)} is a Git LFS pointer, not the file itself."
    return Fault("lfs-pointer", what, _cure("lfs-pointer"), file=name, **losses)


def place(key: str, offsets: tuple[int, ...] | None, sizes: tuple[int, ...] | None) -> str:
    return quoted(key) + (f" {region(offsets, sizes)}" if offsets and sizes else "")
