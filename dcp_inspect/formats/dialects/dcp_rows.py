"""Turn the two tables of one DCP metadata pickle into rows of the index, for `dcp_metadata`.

One table gives each tensor's chunks, and the other where each chunk's bytes are. There may be
millions of both, so they are joined as arrays, and each distinct value is looked at only once.
Frameworks move, subclass and replace torch's classes, so a record is known by its fields.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import IN_SAFETENSORS, UNKNOWN
from dcp_inspect.formats.index_builder import (
    IndexBuilder,
    Kind,
    Malformed,
    dimensions,
    shape_of,
    whole_number,
)
from dcp_inspect.formats.pickle.placeholder import Placeholder, contents, field_of
from dcp_inspect.formats.pickle.runs import Run, RunMachine, narrowed, spans
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.wording import printable, quoted, some

_NO_OFFSET = -1
_EMPTY_FRAME_BYTES = 9
_MOST_TRANSFORMS = 16
_OBJECT_ROW = {"offsets": (), "sizes": ()}
_KEYS, _VALUES = 0, 1  # which side of a dictionary's items the machine is asked for


class Rows:
    """The constructor takes the table of tensors, and `add` the table of storage entries."""

    def __init__(
        self, builder: IndexBuilder, machine: RunMachine, keys: list[str], table: dict[Any, Any]
    ) -> None:
        self.builder, self.machine = builder, machine
        # Tensors of one shape and layout have equal entries.
        entries, places = machine.distinct(table.values(), _VALUES)
        place_of_key = dict(zip(keys, places.tolist(), strict=True))
        self.keys = list(place_of_key)
        self.positions = dict(zip(self.keys, range(len(self.keys)), strict=True))
        # Each distinct entry, with one key that has it, for messages.
        example_keys = dict(zip(place_of_key.values(), place_of_key, strict=True))
        self.entries = [(key, entries[place]) for place, key in example_keys.items()]
        self.kinds = [_kind(key, entry) for key, entry in self.entries]
        entry_at_place = np.zeros(len(entries), np.int64)
        entry_at_place[list(example_keys)] = np.arange(len(example_keys))
        self.entry_of_key = entry_at_place[list(place_of_key.values())]

    def add(self, storage: dict[Any, Any], source: str) -> None:
        builder = self.builder
        key, offsets, sizes = self._chunks()
        stored_key, stored_offsets = self._storage_keys(storage)
        places = self._places(storage)
        vars(self.machine).clear()  # the largest thing here, and part of a cycle
        key, stored_key = key.astype(np.int64), stored_key.astype(np.int64)
        self._require_dimensions_fit(key, offsets, sizes)

        # A chunk's storage entry has its key and its offsets, which are packed into one number.
        radix = len(builder.tuples)
        entry = _matching_rows(key * radix + offsets, stored_key * radix + stored_offsets)
        nowhere = np.array([[UNKNOWN], [0], [0], [0]])  # for the entry -1
        located = np.hstack([places, nowhere])[:, entry]
        widths = self._of_each_key(lambda kind: item_size(kind[1]) if kind else -1)[key]
        self._mark_safetensors(located, builder.measured(sizes, prod) * widths, widths > 0)

        kinds = map(self.kinds.__getitem__, self.entry_of_key.tolist())
        numbers = builder.declare_all(dict(zip(self.keys, kinds, strict=True)), source)[key]
        rows = np.array([numbers, offsets, sizes, *located])
        if numbers.min(initial=0) == UNKNOWN:  # keys that an earlier file described differently
            rows = rows[:, numbers != UNKNOWN]
        builder.add_columns(rows)

    def _require_dimensions_fit(self, key: Ints, offsets: Ints, sizes: Ints) -> None:
        measured = self.builder.measured
        ndim = self._of_each_key(lambda kind: len(kind[0]) if kind else 0)[key]
        wrong = (measured(offsets, len) != ndim) | (measured(sizes, len) != ndim)
        if wrong.any():
            name = self.keys[key[wrong.argmax()]]
            raise Malformed(f"a chunk of {quoted(name)} has another number of dimensions than it")

    def _mark_safetensors(self, located: Ints, nbytes: Ints, tensors: NDArray[np.bool_]) -> None:
        """The metadata does not say which items are in a safetensors blob. Their lengths do."""
        builder = self.builder
        file, file_offset, file_length, transform = located
        if transform.any() and _is_safetensors_after_frames(
            file_offset[tensors], file_length[tensors], nbytes[tensors], transform[tensors]
        ):
            last = np.zeros(len(builder.files) + 1, np.int64)
            np.maximum.at(last, file[tensors], file_offset[tensors])
            file_offset[tensors], transform[tensors] = last[file[tensors]] + _EMPTY_FRAME_BYTES, 0
        bare = (file_length == nbytes) & (transform == 0) & (file != UNKNOWN)
        if bare.any():
            # Only a blob gives every tensor in a file no more bytes than its values.
            archives = file[~bare & tensors]
            transform[bare & ~np.isin(file, archives)] = builder.transforms[(IN_SAFETENSORS,)]

    def _of_each_key(self, measure: Callable[[Kind], int]) -> Ints:
        return np.array(list(map(measure, self.kinds)), np.int64)[self.entry_of_key]

    def _column(
        self,
        records: Collection[Any],
        name: str,
        position: int,
        number: Callable[[Any], int],
        side: int = _KEYS,
    ) -> Ints:
        """One field of every record, made a number. `position` finds it in a record's tuple."""
        values, places = self.machine.distinct(records, side, lambda r: field_of(r, name, position))
        return narrowed(np.array(list(map(number, values)), np.int64))[places]

    def _chunks(self) -> tuple[Ints, Ints, Ints]:
        """Each chunk's key, offsets and sizes, with one stand-in for each object."""
        records: list[Any] = []
        counts, total = [], 0
        uses = np.bincount(self.entry_of_key).tolist()
        for (key, entry), kind, times in zip(self.entries, self.kinds, uses, strict=True):
            chunks = contents(field_of(entry, "chunks", 2)) if kind else [_OBJECT_ROW]
            if type(chunks) not in (list, tuple):
                raise Malformed(f"{quoted(key)} has no list of chunks")
            records += chunks
            counts.append(sum(len(chunk.rows) if type(chunk) is Run else 1 for chunk in chunks))
            total += counts[-1] * times
            if total > limits.CHUNKS:
                raise UnsupportedError(f"it is past the limit of {limits.CHUNKS:,} chunks")
        lengths = np.array(counts, np.int64)
        starts = np.cumsum(lengths) - lengths
        rows = spans(starts[self.entry_of_key], lengths[self.entry_of_key])
        tuples = self.builder.tuples
        return (
            np.repeat(narrowed(np.arange(len(self.keys))), lengths[self.entry_of_key]),
            self._column(records, "offsets", 0, lambda v: tuples[dimensions(contents(v))])[rows],
            self._column(records, "sizes", 1, lambda v: tuples[shape_of(contents(v))])[rows],
        )

    def _storage_keys(self, storage: dict[Any, Any]) -> tuple[Ints, Ints]:
        """For each storage entry, its key's position and its offsets."""
        tuples, position = self.builder.tuples, self.positions.get
        key = self._column(storage, "fqn", 0, lambda v: position(_text(v), UNKNOWN))
        offsets = self._column(
            storage,
            "offset",
            1,
            lambda v: _NO_OFFSET if v is None else tuples[dimensions(contents(v))],
        )
        # An entry without an offset is an object, or a tensor from its first element on.
        origins = self._of_each_key(lambda kind: tuples[(0,) * len(kind[0]) if kind else ()])
        is_object = np.append(self._of_each_key(lambda kind: kind is None), True)
        whole = (offsets == _NO_OFFSET) | (is_object[key] != 0)
        return key, np.where(whole, narrowed(np.append(origins, 0))[key], offsets)

    def _places(self, storage: dict[Any, Any]) -> list[Ints]:
        """For each storage entry, its file, offset, length and transforms."""
        infos, builder = storage.values(), self.builder
        first = next(iter(infos), None)
        if type(first) is Placeholder and field_of(first, "relative_path", 0) is None:
            raise UnsupportedError(
                f"its storage entries ({printable(first.class_name)}) have the fields "
                f"{some([name for name in first.fields if type(name) is str])}, and not "
                "relative_path, offset and length. It needs the storage reader that goes with them"
            )
        numbers: dict[str, Callable[[Any], int]] = {
            "relative_path": lambda value: builder.files[_file_name(value)],
            "offset": whole_number,
            "length": whole_number,
            "transform_descriptors": lambda value: builder.transforms[_transforms(value)],
        }
        columns = []
        for position, (name, number) in enumerate(numbers.items()):
            columns.append(self._column(infos, name, position, number, _VALUES))
        return columns


def _kind(key: str, entry: Any) -> Kind:
    if type(entry) not in (Placeholder, dict):
        raise Malformed("its table of tensors holds something else")
    size, properties = field_of(entry, "size", 1), field_of(entry, "properties", 0)
    if size is None and properties is None and field_of(entry, "chunks", 2) is None:
        return None
    dtype = field_of(properties, "dtype", 0)
    if type(dtype) is not Placeholder or not dtype.class_name.startswith("torch."):
        raise Malformed(f"{quoted(key)} has no dtype")
    return shape_of(contents(size)), dtype.class_name.removeprefix("torch.")


def _is_safetensors_after_frames(
    file_offset: Ints, file_length: Ints, nbytes: Ints, transform: Ints
) -> bool:
    """With zstd and safetensors both, torch writes an empty frame for each tensor, then a blob."""
    if not ((file_length == nbytes) & (transform != 0)).all():
        return False
    # Tensors of one size could compress to just that size by chance.
    return len(np.unique(nbytes)) > 1 or _EMPTY_FRAME_BYTES in np.diff(np.sort(file_offset))


def _matching_rows(wanted: Ints, stored: Ints) -> Ints:
    """For each wanted number, its position among the stored ones, or -1."""
    order = np.append(np.argsort(stored, kind="stable"), -1)
    ordered = stored[order[:-1]]
    at = np.searchsorted(ordered, wanted)
    return np.where(np.append(ordered, -1)[at] == wanted, order[at], -1)


def _text(value: Any) -> str:
    if type(value) is not str:
        raise Malformed("a key or a file name in its storage entries is not text")
    return value


def _file_name(value: Any) -> str:
    if type(value) is Placeholder and value.class_name.startswith("pathlib."):
        return "/".join(map(_text, (value.call_args or ())[: limits.NESTING]))
    return _text(value).removeprefix("./")


def _transforms(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    if type(value) not in (list, tuple):
        raise Malformed("a storage entry's transforms are not a list of names")
    if len(value) > _MOST_TRANSFORMS:
        raise UnsupportedError(f"an item is past the limit of {_MOST_TRANSFORMS} transforms")
    return tuple(map(_text, value))
