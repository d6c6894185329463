"""What one check has found so far: faults, the rows that they cost, and what it could not see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.findings import Severity
from dcp_inspect.formats.index import IN_SAFETENSORS, UNKNOWN, Index, Item
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.store import FileInfo, Store

Mask = NDArray[np.bool_]


class Casualty(NamedTuple):
    """A region that cannot be read or trusted. An object, or an unknown extent, has no box."""

    key: str
    offsets: tuple[int, ...] | None
    sizes: tuple[int, ...] | None
    code: str
    file: str | None = None
    rank: int | None = None


@dataclass(frozen=True, eq=False)
class Fault:
    """A finding before it is worded. It costs `rows`, and `regions` that no row stands for."""

    code: str
    what: str
    fix: str
    severity: Severity = "error"
    key: str | None = None
    file: str | None = None
    rank: int | None = None
    rows: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    regions: tuple[Casualty, ...] = ()


class Ledger:
    """Arrays have an entry for each row of the index."""

    def __init__(self, store: Store, index: Index, listing: Mapping[str, FileInfo]) -> None:
        self.store, self.index, self.listing = store, index, listing
        self.faults: list[Fault] = []
        self.checked: list[str] = []
        self.not_checked: list[str] = []
        self.damaged: Mask = np.zeros(len(index.file), bool)
        self.codes: NDArray[np.object_] = np.full(len(index.file), None)
        # Moves, for a tensor in a safetensors blob, once the blob's header has been read.
        self.start: Ints = index.file_offset.copy()
        # The CRC-32 of each item's stored bytes, where a deep check has read them.
        self.crc: Ints = np.full(len(index.file), UNKNOWN)
        self.row_keys = [*index.tensors, *index.objects]
        counts = [len(tensor.chunks) for tensor in index.tensors.values()]
        counts += map(len, index.objects.values())
        self.key_of_row: Ints = np.repeat(np.arange(len(counts)), np.array(counts, np.int64))

    def add(self, fault: Fault) -> None:
        self.faults.append(fault)
        fresh = self.sound(fault.rows)
        self.damaged[fresh], self.codes[fresh] = True, fault.code

    @property
    def has_errors(self) -> bool:
        return any(fault.severity == "error" for fault in self.faults)

    def sound(self, rows: Ints) -> Ints:
        """Those of `rows` that no fault has claimed yet."""
        return rows[~self.damaged[rows]]

    def key(self, row: int) -> str:
        key: str = self.row_keys[self.key_of_row.item(row)]
        return key

    def item(self, row: int) -> Item:
        key = self.key(row)
        if tensor := self.index.tensors.get(key):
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

    def intact_keys(self) -> tuple[str, ...]:
        hit = {self.row_keys[key] for key in np.unique(self.key_of_row[self.lost()]).tolist()}
        hit |= {region.key for fault in self.faults for region in fault.regions}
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
        empty = np.zeros(len(self.damaged), bool)
        for tensor in self.index.tensors.values():
            empty[tensor.rows] = ~tensor.chunks.sizes.all(axis=1)
        return empty

    @cached_property
    def in_blob(self) -> Mask:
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
