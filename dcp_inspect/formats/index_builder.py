"""Collects the items that a dialect's reader finds, validates them, and sorts them into an `Index`.

A reader calls `declare` for each key, `add` for each item, and last `build`. It passes every number
from a file through `whole_number`, `dimensions` or `shape_of`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from math import prod
from typing import Any, Generic, TypeVar

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.index import UNKNOWN, Index, TensorEntry
from dcp_inspect.formats.names import data_file, natural_order, writing_rank
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.geometry.boxes import Box, Boxes, Ints
from dcp_inspect.storage.store import FileInfo

T = TypeVar("T")
NO_BOX: Box = ((), ())
"""The box of an object."""
Kind = tuple[tuple[int, ...], str] | None
"""A tensor's shape and dtype, or None for an object."""

_COLUMNS = 7
_PATH_PARTS = frozenset({str, int})
# An idle rank closes its file when the save starts, so it may be older by the length of a save.
_LONGEST_SAVE_SECONDS = 1800


class Malformed(Exception):
    """The metadata parsed, but does not describe a checkpoint."""


# What a lookup in JSON of the wrong form raises.
BAD_JSON = (ValueError, LookupError, TypeError, AttributeError, RecursionError, Malformed)


class Pool(dict[T, int], Generic[T]):
    """Numbers distinct values: looking up a new one gives it the next number.

    `listed` has the values by their number.
    """

    def __init__(self, *first: T) -> None:
        self.listed = list(first)
        self.update((value, number) for number, value in enumerate(first))

    def __missing__(self, value: T) -> int:
        number = self[value] = len(self)
        self.listed.append(value)
        return number


def whole_number(value: Any) -> int:
    if type(value) is not int:
        return whole_number(_numpy_integer(value))
    if abs(value) > limits.NUMEL:
        raise UnsupportedError(f"a size or an offset is past the limit of {limits.NUMEL:,}")
    return value


def _numpy_integer(value: Any) -> int:
    """A writer that adds up its offsets with numpy pickles them as its scalars."""
    if type(value) is Placeholder and value.class_name.endswith("core.multiarray.scalar"):
        match value.call_args:
            case (Placeholder(call_args=(str(code), *_), saved_state=(_, "<", *_)), bytes(data)):
                if code in (f"i{len(data)}", f"u{len(data)}") and len(data) <= 8:
                    return int.from_bytes(data, "little", signed=code[0] == "i")
    raise Malformed("a size or an offset is not an integer")


def dimensions(values: Any) -> tuple[int, ...]:
    if type(values) not in (tuple, list):
        raise Malformed("a shape or an offset is not a sequence of integers")
    if len(values) > limits.DIMENSIONS:
        raise UnsupportedError(f"a tensor is past the limit of {limits.DIMENSIONS} dimensions")
    return tuple(map(whole_number, values))


def shape_of(values: Any) -> tuple[int, ...]:
    shape = dimensions(values)
    if shape and min(shape) < 0:
        raise Malformed(f"the size {shape} is negative")
    if prod(filter(None, shape)) > limits.NUMEL:
        raise UnsupportedError(f"the size {shape} is past the limit of {limits.NUMEL:,} elements")
    return shape


def is_key_path(path: Any) -> bool:
    """Whether this can be a flat key's nested path. A planner may store anything in its place."""
    if type(path) not in (tuple, list) or not 0 < len(path) <= limits.NESTING:
        return False
    return type(path[0]) is str and _PATH_PARTS.issuperset(map(type, path))


class IndexBuilder:
    """Keeps each item as a row of seven numbers. Keys, tuples and files are numbered in pools."""

    def __init__(self, files: Iterable[str] = ()) -> None:
        """`files` count as data files also if no row is in them."""
        self.keys: dict[str, int] = {}
        self.tuples: Pool[tuple[int, ...]] = Pool(())
        self.files: Pool[str] = Pool(*files)
        self.transforms: Pool[tuple[str, ...]] = Pool(())
        self.kinds: dict[str, Kind] = {}
        self.conflicts: dict[str, list[str]] = {}
        self._blocks: list[Ints] = []
        self._single_rows: list[tuple[int, ...]] = []

    def declare(self, key: str, kind: Kind, source: str) -> bool:
        """False if an earlier file described the key differently; its rows are then left out."""
        self.keys.setdefault(key, len(self.keys))
        if self.kinds.setdefault(key, kind) == kind:
            return True
        self.conflicts.setdefault(key, []).append(source)
        return False

    def declare_all(self, kinds: dict[str, Kind], source: str) -> Ints:
        """Each key's number, or UNKNOWN where `declare` says False."""
        if not self.kinds:
            self.kinds = kinds
            self.keys = dict(zip(kinds, range(len(kinds)), strict=True))
            return np.arange(len(kinds))
        numbers = []
        for key, kind in kinds.items():
            agrees = self.declare(key, kind, source)
            numbers.append(self.keys[key] if agrees else UNKNOWN)
        return np.array(numbers, np.int64)

    def add(self, key: str, box: Box, file: str, start: int, length: int, form: int) -> None:
        """One item of a declared key. `form` becomes its number in the index's `transform`."""
        tuples = self.tuples
        self._single_rows.append(
            (self.keys[key], tuples[box[0]], tuples[box[1]], self.files[file], start, length, form)
        )

    def add_columns(self, columns: Ints) -> None:
        """Many items, as pool numbers in the order of `add`'s arguments."""
        self._blocks.append(columns)

    def measured(self, tuples: Ints, measure: Callable[[tuple[int, ...]], int]) -> Ints:
        """A measure of each of these pooled tuples, taken once for each distinct one."""
        results = np.zeros(len(self.tuples), np.int64)
        used = np.flatnonzero(np.bincount(tuples))
        results[used] = [measure(self.tuples.listed[number]) for number in used.tolist()]
        return results[tuples]

    def build(self, listing: Mapping[str, FileInfo], **facts: Any) -> Index:
        """The index. Its rows are sorted by key, with tensors first, then by offsets and file."""
        key, offsets, sizes, file, file_offset, file_length, transform = self._columns()

        # Number the files in their natural order. The extra last entry keeps UNKNOWN as it is.
        names = sorted(self.files, key=natural_order)
        renumbered = np.full(len(names) + 1, UNKNOWN)
        renumbered[[self.files[name] for name in names]] = np.arange(len(names))
        file = renumbered[file]

        # Two argsorts give each key its place in the sorted order.
        is_object = np.array([kind is None for kind in self.kinds.values()], bool)
        key_place = np.argsort(np.argsort(is_object, kind="stable"))
        table, tuple_place = self._tuple_table()
        order = np.lexsort((file, tuple_place[offsets], key_place[key]))
        bounds = np.searchsorted(key_place[key[order]], np.arange(len(key_place) + 1)).tolist()
        boxes = np.stack([offsets[order], sizes[order]], axis=1)  # as numbers of pooled tuples

        tensors, objects = {}, {}
        shared: dict[tuple[int, bytes], Boxes] = {}  # most tensors have the chunks of another
        for (name, kind), at in zip(self.kinds.items(), key_place.tolist(), strict=True):
            first, end = bounds[at], bounds[at + 1]
            if kind is None:
                objects[name] = range(first, end)
                continue
            shape, dtype = kind
            ndim = len(shape)
            chunks = boxes[first:end]
            signature = ndim, chunks.tobytes()
            if signature not in shared:
                shared[signature] = Boxes(table[chunks[:, 0], :ndim], table[chunks[:, 1], :ndim])
            tensors[name] = TensorEntry(name, shape, dtype, shared[signature], first)

        ranks = [writing_rank(name) for name in names]
        return Index(
            keys=tuple(self.kinds),
            tensors=tensors,
            objects=objects,
            file=file[order],
            file_offset=file_offset[order],
            file_length=file_length[order],
            transform=transform[order],
            file_names=tuple(names),
            file_ranks=np.array([UNKNOWN if r is None else r for r in ranks], np.int64),
            transform_sets=tuple(self.transforms),
            listing=listing,
            world_size=_world_size([*names, *facts["metadata_files"]], listing),
            conflicts={name: tuple(files) for name, files in self.conflicts.items()},
            **facts,
        )

    def _columns(self) -> Ints:
        """All items so far, in the shape (columns, items)."""
        blocks = self._blocks
        if self._single_rows or not blocks:
            blocks = [*blocks, np.array(self._single_rows, np.int64).reshape(-1, _COLUMNS).T]
        if len(blocks) == 1:
            return blocks[0]  # this spares a large copy
        return np.concatenate(blocks, axis=1)

    def _tuple_table(self) -> tuple[Ints, Ints]:
        """The pooled tuples padded into one array, and their places when sorted."""
        lengths = np.fromiter(map(len, self.tuples), np.int64)
        width = int(lengths.max())
        table = np.array([t + (0,) * (width - len(t)) for t in self.tuples], np.int64)
        return table, np.argsort(np.lexsort([lengths, *table.T[::-1]]))


def _world_size(referenced: Collection[str], listing: Mapping[str, FileInfo]) -> int | None:
    """Count the ranks that the metadata refers to, and the idle ones that left an empty file.

    A file that has bytes but is not referred to is left from an earlier save, and does not count.
    """
    ranks = [rank for rank in map(writing_rank, referenced) if rank is not None]
    times = [listing[name].modified or 0 for name in referenced if name in listing]
    earliest = min(times, default=0) - _LONGEST_SAVE_SECONDS
    count = max(ranks, default=-1) + 1
    while data_file(count, 0) in listing:
        info = listing[data_file(count, 0)]
        is_from_earlier_save = info.modified is not None and info.modified < earliest
        if info.size or is_from_earlier_save:
            break
        count += 1
    return count or None
