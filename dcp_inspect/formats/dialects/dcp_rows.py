"""Join the metadata's chunks with its storage entries, into rows of the index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import IN_SAFETENSORS, UNKNOWN
from dcp_inspect.formats.index_builder import (
    IndexBuilder,
    Malformed,
    dimensions,
    shape_of,
    whole_number,
)
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.record_fields import contents, field_of
from dcp_inspect.formats.pickle.record_runs import Records, column
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.wording import printable, quoted, some

_NO_OFFSET = -1
_EMPTY_FRAME_BYTES = 9
_OBJECT_ROW = {"offsets": (), "sizes": ()}


def _column(records: Sequence[Any], name: str, position: int, number: Callable[[Any], int]) -> Ints:
    return column(records, name, lambda record: field_of(record, name, position), number)


def _kind(key: str, entry: Any) -> tuple[tuple[int, ...], str] | None:
    if type(entry) not in (Placeholder, dict):
        raise Malformed("its table of tensors holds something else")
    size, properties = field_of(entry, "size", 1), field_of(entry, "properties", 0)
    if size is None and properties is None and field_of(entry, "chunks", 2) is None:
        return None
    dtype = field_of(properties, "dtype", 0)
    if type(dtype) is not Placeholder or not dtype.class_name.startswith("torch."):
        raise Malformed(f"{quoted(key)} has no dtype")
    return shape_of(contents(size)), dtype.class_name.removeprefix("torch.")


def add_items(
    builder: IndexBuilder, entries: dict[Any, Any], storage: dict[Any, Any], source: str
) -> None:
    if any(type(key) is not str for key in entries):
        raise Malformed("a key of its table of tensors is not text")
    distinct = {id(entry): key for key, entry in entries.items()}
    known = {identity: _kind(key, entries[key]) for identity, key in distinct.items()}
    kinds = {key: known[id(entry)] for key, entry in entries.items()}
    chunks, counts = _chunk_records(entries, kinds)
    tuples = builder.tuples
    offsets = _column(chunks, "offsets", 0, lambda v: tuples[dimensions(contents(v))])
    sizes = _column(chunks, "sizes", 1, lambda v: tuples[shape_of(contents(v))])
    stored_key, stored_offsets, places = _storage_columns(builder, storage, kinds)

    key = np.repeat(np.arange(len(kinds)), counts)
    ndim = np.array([len(kind[0]) if kind else 0 for kind in kinds.values()], np.int64)[key]
    wrong = (builder.measured(offsets, len) != ndim) | (builder.measured(sizes, len) != ndim)
    if wrong.any():
        name = list(kinds)[key[wrong.argmax()]]
        raise Malformed(f"a chunk of {quoted(name)} has another number of dimensions than it")

    agreed = np.array([builder.declare(key, kind, source) for key, kind in kinds.items()], bool)
    entry = _matching_rows(key * len(tuples) + offsets, stored_key * len(tuples) + stored_offsets)
    absent = np.array([[UNKNOWN], [0], [0], [0]])
    file, file_offset, file_length, transform = np.hstack([places, absent])[:, entry]

    widths = np.array([item_size(kind[1]) if kind else -1 for kind in kinds.values()], np.int64)
    nbytes = builder.measured(sizes, prod) * widths[key]
    tensors = widths[key] > 0
    if transform.any() and _is_safetensors_after_frames(
        *(values[tensors] for values in (file_offset, file_length, nbytes, transform))
    ):
        last = np.zeros(len(builder.files) + 1, np.int64)
        np.maximum.at(last, file[tensors], file_offset[tensors])
        file_offset[tensors], transform[tensors] = last[file[tensors]] + _EMPTY_FRAME_BYTES, 0
    bare = (file_length == nbytes) & (transform == 0) & (file != UNKNOWN)
    if bare.any():
        # Only a safetensors blob gives every tensor in a file no more bytes than its values.
        archives = file[~bare & tensors]
        transform[bare & ~np.isin(file, archives)] = builder.transforms[(IN_SAFETENSORS,)]

    numbers = np.array([builder.keys[name] for name in kinds], np.int64)
    rows = (numbers[key], offsets, sizes, file, file_offset, file_length, transform)
    builder.add(rows if agreed.all() else [values[agreed[key]] for values in rows])


def _is_safetensors_after_frames(
    file_offset: Ints, file_length: Ints, nbytes: Ints, transform: Ints
) -> bool:
    """With zstd and safetensors both, torch writes an empty frame for each tensor, then a blob."""
    if not ((file_length == nbytes) & (transform != 0)).all():
        return False
    # Tensors of one size could compress to just that size by chance.
    return len(np.unique(nbytes)) > 1 or _EMPTY_FRAME_BYTES in np.diff(np.sort(file_offset))


def _chunk_records(entries: dict[Any, Any], kinds: dict[str, Any]) -> tuple[list[Any], list[int]]:
    """All chunk records, with one stand-in for each object, and how many each key has."""
    records: list[Any] = []
    counts, total = [], 0
    for key, kind in kinds.items():
        chunks = contents(field_of(entries[key], "chunks", 2)) if kind else [_OBJECT_ROW]
        if type(chunks) not in (list, tuple):
            raise Malformed(f"{quoted(key)} has no list of chunks")
        records += chunks
        counts.append(sum(len(chunk) if type(chunk) is Records else 1 for chunk in chunks))
        total += counts[-1]
        if total > limits.CHUNKS:
            raise UnsupportedError(f"it is past the limit of {limits.CHUNKS:,} chunks")
    return records, counts


def _storage_columns(
    builder: IndexBuilder, storage: dict[Any, Any], kinds: dict[str, Any]
) -> tuple[Ints, Ints, Ints]:
    """For each storage entry: its key's position in `kinds`, its offsets, and where it is."""
    positions = {key: position for position, key in enumerate(kinds)}
    indexes, infos = list(storage), list(storage.values())
    if infos and type(infos[0]) is Placeholder and field_of(infos[0], "relative_path", 0) is None:
        raise UnsupportedError(
            f"its storage entries ({printable(infos[0].class_name)}) have the fields "
            f"{some([name for name in infos[0].fields if type(name) is str])}, and not "
            "relative_path, offset and length. It needs the storage reader that goes with them"
        )

    def offsets_number(value: Any) -> int:
        return _NO_OFFSET if value is None else builder.tuples[dimensions(contents(value))]

    key = _column(indexes, "fqn", 0, lambda v: positions.get(_text(v), UNKNOWN))
    offsets = _column(indexes, "offset", 1, offsets_number)
    # An entry without an offset is an object, or a tensor from its first element on.
    origins = [builder.tuples[(0,) * len(kind[0]) if kind else ()] for kind in kinds.values()]
    whole = (offsets == _NO_OFFSET) | np.array([*(k is None for k in kinds.values()), True])[key]
    offsets[whole] = np.array([*origins, 0])[key[whole]]
    places = [
        _column(infos, "relative_path", 0, lambda v: builder.files[_file_name(v)]),
        _column(infos, "offset", 1, whole_number),
        _column(infos, "length", 2, whole_number),
        _column(infos, "transform_descriptors", 3, lambda v: builder.transforms[_transforms(v)]),
    ]
    if len(key) != len(places[0]):
        raise Malformed("its storage entries do not pair up")
    return key, offsets, np.array(places)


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
    if value is not None and (type(value) not in (list, tuple) or len(value) > 16):
        raise Malformed("a storage entry's transforms are not a list of names")
    return tuple(map(_text, value or ()))
