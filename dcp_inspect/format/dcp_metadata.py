"""Read `.metadata`, or the `__N.metadata` files of a rank-local save, into the index.

Frameworks move, subclass and replace torch's classes, so a record is known by its fields.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import CheckpointError, DamageError, UnsupportedError
from dcp_inspect.format import recorded
from dcp_inspect.format.collector import collector_paused
from dcp_inspect.format.dtypes import item_size
from dcp_inspect.format.index import IN_SAFETENSORS, UNKNOWN, FileInfo, Index, KeyPath
from dcp_inspect.format.index_builder import (
    IndexBuilder,
    Malformed,
    dimensions,
    shape_of,
    whole_number,
)
from dcp_inspect.format.names import METADATA
from dcp_inspect.format.placeholder import Placeholder
from dcp_inspect.format.record_runs import WORTHWHILE_BYTES, Records, RunMachine, column
from dcp_inspect.format.signatures import refuse_pointer
from dcp_inspect.format.store import Store, with_subfolders
from dcp_inspect.format.unpickle import BadPickle, Machine
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.progress import progress
from dcp_inspect.wording import byte_size, printable, quoted, some

_NO_OFFSET = -1
_RESTORE = "Copy it again from where it was saved, or use another checkpoint."


@dataclass
class _Facts:
    paths: dict[str, KeyPath] = field(default_factory=dict)
    classes: set[str] = field(default_factory=set)
    attributes: dict[str, object] = field(default_factory=dict)
    recorded: list[str] = field(default_factory=list)


def read_index(store: Store, listing: Mapping[str, FileInfo], names: Sequence[str]) -> Index:
    """Merge the metadata files `names`. Of several, some may be damaged."""
    builder, facts = IndexBuilder(), _Facts()
    unreadable: dict[str, DamageError] = {}
    total = sum(listing[name].size for name in names)
    with collector_paused(), progress("Reading metadata", total) as advance:
        for name in names:
            try:
                _add_file(builder, facts, store, name, listing[name].size)
            except DamageError as error:
                error.file = name
                unreadable[name] = error
            advance(listing[name].size)
        if len(unreadable) == len(names):
            raise unreadable[names[0]]
        with _blaming(store, names[0]):
            return builder.build(
                with_subfolders(store, listing, builder.files),
                dialect="dcp" if list(names) == [METADATA] else "rank-local",
                metadata_files=tuple(names),
                paths=facts.paths,
                recorded=_merged_records(facts.recorded),
                classes=frozenset(facts.classes),
                attributes=facts.attributes,
                unreadable_files=unreadable,
            )


@contextmanager
def _blaming(store: Store, name: str) -> Iterator[None]:
    where = store.quoted(name)
    try:
        yield
    except BadPickle as error:
        if error.truncated:
            raise DamageError(
                f"{where} is truncated: {error}. The likely cause is a copy or a download that "
                f"was cut off, or a full disk. {_RESTORE}",
                "metadata-truncated",
            ) from None
        message = f"{where} is corrupt, or is no pickle: {error}. {_RESTORE}"
        raise DamageError(message, "metadata-corrupt") from None
    except Malformed as error:
        message = f"{where} is corrupt, or is not DCP metadata: {error}. {_RESTORE}"
        raise DamageError(message, "metadata-corrupt") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{where} cannot be read: {error}.") from None


def _add_file(builder: IndexBuilder, facts: _Facts, store: Store, name: str, size: int) -> None:
    with _blaming(store, name):
        if size > limits.METADATA_BYTES:
            raise UnsupportedError(f"it is past the limit of {byte_size(limits.METADATA_BYTES)}")
        data = store.read(name, 0, size)
        refuse_pointer(data, store.quoted(name))
        machine = RunMachine(data) if size > WORTHWHILE_BYTES else Machine(data)
        top = machine.run()
        entries = _mapping(_field(top, "state_dict_metadata", 0), "table of tensors")
        storage = _mapping(_field(top, "storage_data", 2), "table of storage entries")
        del data, machine.data  # the largest thing here, and no longer needed
        _add_items(builder, entries, storage, name)
        facts.paths |= _paths(_field(top, "planner_data", 1), entries)
        facts.classes |= machine.names
        facts.attributes = _attributes(top) | facts.attributes
        if (text := _recorded_text(top)) is not None:
            facts.recorded.append(text)
        machine.memo.clear()  # it is part of a cycle, which the collector would be slow to walk


def _recorded_text(top: Any) -> str | None:
    """Where torch's writer drops attributes, RecordingPlanner uses an entry of planner_data."""
    entry = _field(_contents(_field(top, "planner_data", 1)), recorded.ATTRIBUTE)
    texts = (_field(top, recorded.ATTRIBUTE), *(entry if type(entry) is tuple else ()))
    return next((text for text in texts if type(text) is str), None)


def _merged_records(texts: list[str]) -> str | None:
    if len(set(texts)) > 1:
        with suppress(CheckpointError):
            return recorded.merge(texts)
    return texts[0] if texts else None


def _field(record: Any, name: str, position: int | None = None) -> Any:
    """A field by name or, in named tuples and in classes that save a bare sequence, by position."""
    if type(record) is dict:
        return record.get(name)
    if type(record) is not Placeholder:
        return None
    if fields := record.fields:
        return fields.get(name)
    values = record.saved_state or record.call_args
    if position is not None and type(values) in (tuple, list) and position < len(values):
        return values[position]
    return None


def _contents(container: Any) -> Any:
    """The items of a dict or a list, or of a subclass such as OrderedDict or torch.Size."""
    if type(container) is not Placeholder:
        return container
    if container.contents is None and container.call_args:
        return container.call_args[0] if container.class_name == "torch.Size" else {}
    return container.contents or {}


def _mapping(value: Any, what: str) -> dict[Any, Any]:
    items = _contents(value)
    if type(items) is not dict:
        raise Malformed(f"it has no {what}")
    return items


def _column(records: Sequence[Any], name: str, position: int, number: Callable[[Any], int]) -> Ints:
    return column(records, name, lambda record: _field(record, name, position), number)


def _kind(key: str, entry: Any) -> tuple[tuple[int, ...], str] | None:
    if type(entry) not in (Placeholder, dict):
        raise Malformed("its table of tensors holds something else")
    size, properties = _field(entry, "size", 1), _field(entry, "properties", 0)
    if size is None and properties is None and _field(entry, "chunks", 2) is None:
        return None
    dtype = _field(properties, "dtype", 0)
    if type(dtype) is not Placeholder or not dtype.class_name.startswith("torch."):
        raise Malformed(f"{quoted(key)} has no dtype")
    return shape_of(_contents(size)), dtype.class_name.removeprefix("torch.")


def _add_items(
    builder: IndexBuilder, entries: dict[Any, Any], storage: dict[Any, Any], source: str
) -> None:
    if any(type(key) is not str for key in entries):
        raise Malformed("a key of its table of tensors is not text")
    distinct = {id(entry): key for key, entry in entries.items()}
    known = {identity: _kind(key, entries[key]) for identity, key in distinct.items()}
    kinds = {key: known[id(entry)] for key, entry in entries.items()}
    chunks, counts = _chunk_records(entries, kinds)
    tuples = builder.tuples
    offsets = _column(chunks, "offsets", 0, lambda v: tuples[dimensions(_contents(v))])
    sizes = _column(chunks, "sizes", 1, lambda v: tuples[shape_of(_contents(v))])
    stored_key, stored_offsets, places = _storage_columns(builder, storage, kinds)

    agreed = np.array([builder.declare(key, kind, source) for key, kind in kinds.items()], bool)
    key = np.repeat(np.arange(len(kinds)), counts)
    entry = _matching_rows(key * len(tuples) + offsets, stored_key * len(tuples) + stored_offsets)
    absent = np.array([[UNKNOWN], [0], [0], [0]])
    file, file_offset, file_length, transform = np.hstack([places, absent])[:, entry]

    widths = np.array([item_size(kind[1]) if kind else -1 for kind in kinds.values()], np.int64)
    used = np.flatnonzero(np.bincount(sizes))
    volumes = np.zeros(len(tuples), np.int64)
    pooled = list(tuples)
    volumes[used] = [np.prod(pooled[code], dtype=np.int64) for code in used.tolist()]
    bare = (file_length == volumes[sizes] * widths[key]) & (transform == 0) & (file != UNKNOWN)
    if bare.any():
        # Only a safetensors blob gives every tensor in a file no more bytes than its values.
        archives = file[~bare & (widths[key] > 0)]
        transform[bare & ~np.isin(file, archives)] = builder.transforms[(IN_SAFETENSORS,)]

    numbers = np.array([builder.keys[name] for name in kinds], np.int64)
    rows = (numbers[key], offsets, sizes, file, file_offset, file_length, transform)
    builder.add(rows if agreed.all() else [values[agreed[key]] for values in rows])


def _chunk_records(entries: dict[Any, Any], kinds: dict[str, Any]) -> tuple[list[Any], list[int]]:
    """All chunk records, with one stand-in for each object, and how many each key has."""
    records: list[Any] = []
    counts, total = [], 0
    for key, kind in kinds.items():
        chunks = _contents(_field(entries[key], "chunks", 2)) if kind else [_OBJECT_ROW]
        if type(chunks) not in (list, tuple):
            raise Malformed(f"{quoted(key)} has no list of chunks")
        records += chunks
        counts.append(sum(len(chunk) if type(chunk) is Records else 1 for chunk in chunks))
        total += counts[-1]
        if total > limits.CHUNKS:
            raise UnsupportedError(f"it is past the limit of {limits.CHUNKS:,} chunks")
    return records, counts


_OBJECT_ROW = {"offsets": (), "sizes": ()}


def _storage_columns(
    builder: IndexBuilder, storage: dict[Any, Any], kinds: dict[str, Any]
) -> tuple[Ints, Ints, Ints]:
    """For each storage entry: its key's position in `kinds`, its offsets, and where it is."""
    positions = {key: position for position, key in enumerate(kinds)}
    indexes, infos = list(storage), list(storage.values())
    if infos and type(infos[0]) is Placeholder and _field(infos[0], "relative_path", 0) is None:
        raise UnsupportedError(
            f"its storage entries ({printable(infos[0].class_name)}) have the fields "
            f"{some([name for name in infos[0].fields if type(name) is str])}, and not "
            "relative_path, offset and length. It needs the storage reader that goes with them"
        )

    def offsets_number(value: Any) -> int:
        return _NO_OFFSET if value is None else builder.tuples[dimensions(_contents(value))]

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


def _paths(planner_data: Any, entries: dict[Any, Any]) -> dict[str, KeyPath]:
    """A planner may store anything here. Keep what is a flat key's nested path."""
    mapping = _contents(planner_data)
    if type(mapping) is not dict:
        return {}
    return {
        key: tuple(path)
        for key, path in mapping.items()
        if key in entries
        and type(path) in (tuple, list)
        and 0 < len(path) <= limits.NESTING
        and type(path[0]) is str
        and all(type(part) in (str, int) for part in path)
    }


def _attributes(top: Any) -> dict[str, object]:
    storage_meta = _field(top, "storage_meta", 3)
    found = {"version": _field(top, "version", 4), "save_id": _field(storage_meta, "save_id", 1)}
    attributes: dict[str, object] = {k: v for k, v in found.items() if type(v) is str}
    records = [record.fields for record in (top, storage_meta) if type(record) is Placeholder]
    attributes["fields"] = frozenset(name for r in records for name in r if type(name) is str)
    return attributes
