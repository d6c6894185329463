"""DCP: `.metadata`, or the `__N.metadata` files of a rank-local save.

Frameworks move, subclass and replace torch's classes, so a record is known by its fields.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcp_inspect import limits
from dcp_inspect.errors import CheckpointError, DamageError, MissingFileError, UnsupportedError
from dcp_inspect.formats import names, recorded
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import IN_SAFETENSORS, UNKNOWN, Dialect, Index
from dcp_inspect.formats.index_builder import (
    IndexBuilder,
    Kind,
    Malformed,
    dimensions,
    shape_of,
    whole_number,
)
from dcp_inspect.formats.leftovers import leftovers
from dcp_inspect.formats.names import METADATA
from dcp_inspect.formats.pickle.placeholder import Placeholder, contents, field_of
from dcp_inspect.formats.pickle.runs import InDoubt, Run, RunMachine, narrowed, spans
from dcp_inspect.formats.pickle.unpickle import BadPickle, collector_paused, loads
from dcp_inspect.formats.signatures import POINTER_BYTES, refuse_pointer
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.progress import progress
from dcp_inspect.storage.store import BLOCK_BYTES, FileInfo, Store, with_subfolders
from dcp_inspect.wording import byte_size, counted, printable, quoted, some

DCP = Dialect("DCP")
RANK_LOCAL = Dialect(
    "rank-local DCP", repeats_replicas=True, deduplicated=False, metadata_per_rank=True
)
IS_FIRM = True
_RESTORE = "Copy it again from where it was saved, or use another checkpoint."
_OTHER_METADATA_NAMES = ("metadata", "_metadata", ".metadata.txt", "metadata.txt")
_NO_OFFSET = -1
_EMPTY_FRAME_BYTES = 9
_OBJECT_ROW = {"offsets": (), "sizes": ()}


def owns(name: str) -> bool:
    return names.is_dcp_data(name) or names.is_dcp_metadata(name)


def read(store: Store, files: Mapping[str, FileInfo], chosen: str | None) -> Index:
    """Pick the metadata as torch would, unless the user pointed at a rank's own."""
    rank_local = sorted(filter(names.is_rank_metadata, files), key=names.natural_order)
    if METADATA in files and chosen not in rank_local:
        return read_index(store, files, [METADATA])
    if rank_local:
        return read_index(store, files, rank_local)
    error = _no_metadata(store, files)
    error.file = METADATA
    raise error


def _no_metadata(store: Store, files: Mapping[str, FileInfo]) -> DamageError:
    unfinished = [name for name in files if names.is_metadata(name) and name.endswith(".tmp")]
    if unfinished:
        return MissingFileError(
            f"{store.quoted()} has only {some(unfinished)} and no `.metadata`: the save was "
            "killed in its last step, while it wrote the metadata, or is still running. Once it "
            "has ended, recover(path) or `dcp-inspect recover` opens it.",
            "metadata-unfinished",
        )
    data_files = counted(sum(map(names.is_data, files)), "data file")
    renamed = [name for name in _OTHER_METADATA_NAMES if name in files]
    cause = (
        f"A download seems to have renamed it to {quoted(renamed[0])}: give it its name back."
        if renamed
        else "Either the save failed or is still running, since it is written last, or a copy left "
        "out hidden files (`cp dir/*` does; copy the folder itself), or it is on rank 0's own "
        "disk. If it is gone, recover(path) or `dcp-inspect recover` finds the items by the step "
        "before."
    )
    if not renamed and (found := leftovers(METADATA, None, files)):
        cause = f"{found.what} {found.fix}"
    return MissingFileError(
        f"{store.quoted()} has {data_files}, but `.metadata` is missing. {cause}",
        "metadata-missing",
    )


@dataclass
class _MetadataFacts:
    paths: dict[str, KeyPath] = field(default_factory=dict)
    classes: set[str] = field(default_factory=set)
    attributes: dict[str, object] = field(default_factory=dict)
    recorded: list[str] = field(default_factory=list)


def read_index(store: Store, listing: Mapping[str, FileInfo], sources: Sequence[str]) -> Index:
    """Merge the metadata files `sources`. Of several, some may be damaged."""
    builder, facts = IndexBuilder(), _MetadataFacts()
    unreadable: dict[str, DamageError] = {}
    total = sum(listing[name].size for name in sources)
    with collector_paused(), progress("Reading metadata", total) as advance:
        for name in sources:
            try:
                _add_file(builder, facts, store, name, listing[name].size)
            except DamageError as error:
                error.file = name
                unreadable[name] = error
            advance(listing[name].size)
        if len(unreadable) == len(sources):
            raise unreadable[sources[0]]
        return builder.build(
            with_subfolders(store, listing, builder.files),
            dialect=DCP if list(sources) == [METADATA] else RANK_LOCAL,
            metadata_files=tuple(sources),
            paths=facts.paths,
            recorded=_merged_records(facts.recorded),
            classes=frozenset(facts.classes),
            attributes=facts.attributes,
            unreadable_files=unreadable,
        )


def _add_file(
    builder: IndexBuilder, facts: _MetadataFacts, store: Store, name: str, size: int
) -> None:
    where = store.quoted(name)
    try:
        if size > limits.METADATA_BYTES:
            raise UnsupportedError(f"it is past the limit of {byte_size(limits.METADATA_BYTES)}")
        try:
            _add_metadata(builder, facts, RunMachine(_pickle(store, name, size)), name)
        except InDoubt:
            _add_metadata(builder, facts, RunMachine(_pickle(store, name, size), False), name)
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


def _pickle(store: Store, name: str, size: int) -> bytes:
    if size > BLOCK_BYTES:
        try:  # spare the reading of a large file whose first bytes already make no sense
            loads(store.read(name, 0, POINTER_BYTES).rstrip(b"."))
        except BadPickle as error:
            if not error.truncated:
                raise
    data = store.read(name, 0, size)
    refuse_pointer(data, store.quoted(name))
    return data


def _add_metadata(
    builder: IndexBuilder, facts: _MetadataFacts, machine: RunMachine, source: str
) -> None:
    top = machine.run()
    entries = _table(field_of(top, "state_dict_metadata", 0), "table of tensors")
    storage = _table(field_of(top, "storage_data", 2), "table of storage entries")
    keys = machine.expanded(entries)
    if set(map(type, keys)) - {str}:
        raise Malformed("a key of its table of tensors is not text")
    planner_data = contents(field_of(top, "planner_data", 1))
    if type(planner_data) is not dict:
        planner_data = {}
    pairs = zip(
        machine.expanded(planner_data), machine.expanded(planner_data.values(), 1), strict=True
    )
    planner_data = {key: value for key, value in pairs if type(key) is str}
    rows = _Rows(builder, machine, keys, entries)
    facts.classes |= machine.names
    rows.add(storage, source)
    facts.paths |= _paths(planner_data, rows.positions)
    facts.attributes = _attributes(top) | facts.attributes
    if (record := next(iter(storage.values()), None)) is not None:  # torch reads it by attribute
        form = (record.class_name, record.fields) if type(record) is Placeholder else ("dict", ())
        facts.attributes["storage_record"] = form[0], frozenset(map(str, form[1]))
    # Where torch's writer drops attributes, RecordingPlanner uses an entry of planner_data.
    entry = planner_data.get(recorded.ATTRIBUTE)
    texts = (field_of(top, recorded.ATTRIBUTE), *(entry if type(entry) is tuple else ()))
    facts.recorded += [text for text in texts if type(text) is str][:1]


def _table(value: Any, what: str) -> dict[Any, Any]:
    items = contents(value)
    if type(items) is not dict:
        raise Malformed(f"it has no {what}")
    return items


def _merged_records(texts: list[str]) -> str | None:
    if len(set(texts)) > 1:
        with suppress(CheckpointError):
            return recorded.merge(texts)
    return texts[0] if texts else None


def _paths(planner_data: dict[str, Any], keys: Mapping[str, int]) -> dict[str, KeyPath]:
    """A planner may store anything here. Keep what is a flat key's nested path."""
    part_types = {str, int}
    return {
        key: tuple(path)
        for key, path in planner_data.items()
        if key in keys
        and type(path) in (tuple, list)
        and 0 < len(path) <= limits.NESTING
        and type(path[0]) is str
        and part_types.issuperset(map(type, path))
    }


def _attributes(top: Any) -> dict[str, object]:
    storage_meta = field_of(top, "storage_meta", 3)
    found = {
        "version": field_of(top, "version", 4),
        "save_id": field_of(storage_meta, "save_id", 1),
    }
    attributes: dict[str, object] = {k: v for k, v in found.items() if type(v) is str}
    records = [record.fields for record in (top, storage_meta) if type(record) is Placeholder]
    attributes["fields"] = frozenset(name for r in records for name in r if type(name) is str)
    return attributes


class _Rows:
    """Joins one metadata file's chunks with its storage entries, into rows of the index."""

    def __init__(
        self, builder: IndexBuilder, machine: RunMachine, keys: list[str], table: dict[Any, Any]
    ) -> None:
        self.builder, self.machine = builder, machine
        # Tensors of one shape and layout have equal entries, and each is looked at only once.
        entries, places = machine.distinct(table.values(), 1)
        by_key = dict(zip(keys, places.tolist(), strict=True))
        self.keys, self.positions = list(by_key), dict(zip(by_key, range(len(by_key)), strict=True))
        examples = dict(zip(by_key.values(), by_key, strict=True))
        self.entries = [(key, entries[place]) for place, key in examples.items()]
        numbers = np.zeros(len(entries), np.int64)
        numbers[list(examples)] = np.arange(len(examples))
        self.entry_of_key = numbers[list(by_key.values())]
        self.kinds = [_kind(key, entry) for key, entry in self.entries]

    def add(self, storage: dict[Any, Any], source: str) -> None:
        builder, tuples = self.builder, self.builder.tuples
        key, offsets, sizes = self._chunks()
        stored_key, stored_offsets = self._storage_keys(storage)
        places = self._places(storage)
        vars(self.machine).clear()  # the largest thing here, and part of a cycle
        key, stored_key = key.astype(np.int64), stored_key.astype(np.int64)
        ndim = self._of_each_key(lambda kind: len(kind[0]) if kind else 0)[key]
        wrong = (builder.measured(offsets, len) != ndim) | (builder.measured(sizes, len) != ndim)
        if wrong.any():
            name = self.keys[key[wrong.argmax()]]
            raise Malformed(f"a chunk of {quoted(name)} has another number of dimensions than it")

        entry = _matching_rows(
            key * len(tuples) + offsets, stored_key * len(tuples) + stored_offsets
        )
        absent = np.array([[UNKNOWN], [0], [0], [0]])
        located = np.hstack([places, absent])[:, entry]
        widths = self._of_each_key(lambda kind: item_size(kind[1]) if kind else -1)[key]
        self._mark_safetensors(located, builder.measured(sizes, prod) * widths, widths > 0)

        kinds = map(self.kinds.__getitem__, self.entry_of_key.tolist())
        numbers = builder.declare_all(dict(zip(self.keys, kinds, strict=True)), source)[key]
        rows = np.array([numbers, offsets, sizes, *located])
        builder.add_columns(rows if numbers.min(initial=0) >= 0 else rows[:, numbers != UNKNOWN])

    def _mark_safetensors(self, located: Ints, nbytes: Ints, tensors: NDArray[np.bool_]) -> None:
        """The metadata does not say which items are in a safetensors blob. Their lengths do."""
        builder, (file, file_offset, file_length, transform) = self.builder, located
        if transform.any() and _is_safetensors_after_frames(
            *(values[tensors] for values in (file_offset, file_length, nbytes, transform))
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
        side: int = 0,
    ) -> Ints:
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
        tuples, each = self.builder.tuples, np.array(counts, np.int64)
        rows = spans((np.cumsum(each) - each)[self.entry_of_key], each[self.entry_of_key])
        return (
            np.repeat(narrowed(np.arange(len(self.keys))), each[self.entry_of_key]),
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
        return [self._column(infos, name, at, numbers[name], 1) for at, name in enumerate(numbers)]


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
    if value is not None and (type(value) not in (list, tuple) or len(value) > 16):
        raise Malformed("a storage entry's transforms are not a list of names")
    return tuple(map(_text, value or ()))
