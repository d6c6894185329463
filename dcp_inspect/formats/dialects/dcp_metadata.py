"""Read `.metadata`, or the `__N.metadata` files of a rank-local save, into the index.

Frameworks move, subclass and replace torch's classes, so a record is known by its fields.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from dcp_inspect import limits
from dcp_inspect.errors import CheckpointError, DamageError, UnsupportedError
from dcp_inspect.formats import recorded
from dcp_inspect.formats.dialects.dcp_rows import add_items
from dcp_inspect.formats.index import Dialect, Index
from dcp_inspect.formats.index_builder import (
    IndexBuilder,
    Malformed,
)
from dcp_inspect.formats.names import METADATA
from dcp_inspect.formats.pickle.collector import collector_paused
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.record_fields import contents, field_of, mapping_of
from dcp_inspect.formats.pickle.record_runs import WORTHWHILE_BYTES, RunMachine
from dcp_inspect.formats.pickle.unpickle import BadPickle, Machine
from dcp_inspect.formats.signatures import refuse_pointer
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.progress import progress
from dcp_inspect.storage.store import FileInfo, Store, with_subfolders
from dcp_inspect.wording import byte_size

DCP = Dialect("DCP")
RANK_LOCAL = Dialect(
    "rank-local DCP", repeats_replicas=True, deduplicated=False, metadata_per_rank=True
)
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
        return builder.build(
            with_subfolders(store, listing, builder.files),
            dialect=DCP if list(names) == [METADATA] else RANK_LOCAL,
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
        entries = mapping_of(field_of(top, "state_dict_metadata", 0), "table of tensors")
        storage = mapping_of(field_of(top, "storage_data", 2), "table of storage entries")
        del data, machine.data  # the largest thing here, and no longer needed
        add_items(builder, entries, storage, name)
        facts.paths |= _paths(field_of(top, "planner_data", 1), entries)
        facts.classes |= machine.names
        facts.attributes = _attributes(top) | facts.attributes
        if (text := _recorded_text(top)) is not None:
            facts.recorded.append(text)
        machine.memo.clear()  # it is part of a cycle, which the collector would be slow to walk


def _recorded_text(top: Any) -> str | None:
    """Where torch's writer drops attributes, RecordingPlanner uses an entry of planner_data."""
    entry = field_of(contents(field_of(top, "planner_data", 1)), recorded.ATTRIBUTE)
    texts = (field_of(top, recorded.ATTRIBUTE), *(entry if type(entry) is tuple else ()))
    return next((text for text in texts if type(text) is str), None)


def _merged_records(texts: list[str]) -> str | None:
    if len(set(texts)) > 1:
        with suppress(CheckpointError):
            return recorded.merge(texts)
    return texts[0] if texts else None


def _paths(planner_data: Any, entries: dict[Any, Any]) -> dict[str, KeyPath]:
    """A planner may store anything here. Keep what is a flat key's nested path."""
    mapping = contents(planner_data)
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
    storage_meta = field_of(top, "storage_meta", 3)
    found = {
        "version": field_of(top, "version", 4),
        "save_id": field_of(storage_meta, "save_id", 1),
    }
    attributes: dict[str, object] = {k: v for k, v in found.items() if type(v) is str}
    records = [record.fields for record in (top, storage_meta) if type(record) is Placeholder]
    attributes["fields"] = frozenset(name for r in records for name in r if type(name) is str)
    return attributes
