"""What torch itself requires of a `.metadata` pickle.

The index is read leniently, since frameworks replace torch's classes. torch imports every name and
rebuilds every record, so one changed bit can stop its load where ours goes on.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Iterator
from itertools import takewhile
from operator import eq
from typing import Any

from dcp_inspect.formats import dtypes
from dcp_inspect.formats.pickle.placeholder import Placeholder, contents, field_of
from dcp_inspect.formats.pickle.unpickle import HANDLERS, BadPickle, Machine, collector_paused
from dcp_inspect.wording import quoted

# class: (the fields that a load needs, the others)
_RECORDS = {
    "Metadata": ("state_dict_metadata storage_data", "planner_data storage_meta version"),
    "TensorStorageMetadata": ("properties size chunks", ""),
    "BytesStorageMetadata": ("", ""),
    "ChunkStorageMetadata": ("offsets sizes", ""),
    "MetadataIndex": ("fqn", "offset index"),
    "StorageMeta": ("", "checkpoint_id save_id load_id modules"),
    "_StorageInfo": ("relative_path offset length", "transform_descriptors"),
    "SavePlan": ("", "items storage_data planner_data usable"),
    "WriteItem": ("", "index type bytes_io_data tensor_data"),
    "TensorWriteData": ("", "chunk properties size"),
}
_FIELDS = {name: (needed.split(), more.split()) for name, (needed, more) in _RECORDS.items()}
_DCP_MODULES = {
    "metadata": "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata "
    "MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING",
    "filesystem": "_StorageInfo _StoragePrefix",
    "_fsspec_filesystem": "_StorageInfo _StoragePrefix",
    "planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
}
_MODULES = {
    **{
        f"torch.distributed.{package}.{module}": classes
        for package in ("checkpoint", "_shard.checkpoint")
        for module, classes in _DCP_MODULES.items()
    },
    "torch.distributed._shard.sharded_tensor.metadata": "TensorProperties MEM_FORMAT_ENCODING",
    "torch": " ".join(("Size device Tensor", *dtypes.NAMES, *dtypes.BY_STORAGE_CLASS)),
    "torch.serialization": "_get_layout",
    "torch.storage": "_load_from_bytes",
    "torch._utils": "_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3",
    **dict.fromkeys(("pathlib", "pathlib._local"), "PosixPath WindowsPath PurePosixPath"),
    "collections": "OrderedDict defaultdict",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
}
KNOWN_NAMES = frozenset(f"{m}.{name}" for m, names in _MODULES.items() for name in names.split())
"""What torch, from 1.13 on, and Megatron put into their metadata."""

_OWN = {name: name.rpartition(".")[2] for name in KNOWN_NAMES if not name.startswith("megatron.")}
_LAYOUTS = "strided sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc _mkldnn jagged"
_ONE_OF: dict[str, Collection[object]] = {
    "_MEM_FORMAT_ENCODING": range(3),
    "MEM_FORMAT_ENCODING": range(3),
    "WriteItemType": range(1, 4),
    "_get_layout": [f"torch.{layout}" for layout in _LAYOUTS.split()],
}
_UNHASHABLE = {*_RECORDS, "TensorProperties"} - {"MetadataIndex"}
_FULL_FRAME = 2**16
_UNFRAMED = pickle.BINUNICODE + pickle.BINUNICODE8 + pickle.BINBYTES + pickle.BINBYTES8


def near_miss(name: str, known: Collection[str]) -> str | None:
    """The known name from which this one differs by one changed, added or lost character."""
    if name in known:
        return None
    for other in sorted(other for other in known if abs(len(other) - len(name)) <= 1):
        at = sum(takewhile(bool, map(eq, name, other)))
        rest = max(len(name), len(other)) - at - 1
        if name[len(name) - rest :] == other[len(other) - rest :]:
            return other
    return None


def first_flaw(data: bytes) -> str | None:
    """A clause on the first thing that is not as torch writes it, beside misspelt class names."""
    with collector_paused():
        machine = _Listener(data)
        try:
            top = machine.run()
        except BadPickle as error:
            return str(error)
        return next(_flaws(machine, top), None)


def _protocol(machine: Any, position: int) -> int:
    if position != 1 or machine.data[position] > 5:
        raise ValueError("it declares a pickle protocol that does not exist")
    return position + 1


def _frame(machine: Any, position: int) -> int:
    length = int.from_bytes(machine.data[position : position + 8], "little")
    machine.frames.append((position - 1, position + 8 + length))
    return position + 8


def _set_items(machine: Any, position: int) -> int:
    keys, target = machine.stack[::2], machine.outer[-1][-1]
    expected = len(keys) + len(target) if type(target) is dict else None
    HANDLERS[pickle.SETITEMS[0]](machine, position)
    if expected is not None and len(target) != expected:
        raise ValueError("a dictionary has one key twice")
    if any(_kind(key) in _UNHASHABLE for key in keys if type(key) is Placeholder):
        raise ValueError("a dictionary has a record for a key")
    return position


class _Listener(Machine):
    """Also notes what the interpreter passes over, and Python's own does not."""

    _STRICTER: dict[int, Callable[[Any, int], int]] = {  # noqa: RUF012
        pickle.PROTO[0]: _protocol,
        pickle.FRAME[0]: _frame,
        pickle.SETITEMS[0]: _set_items,
    }
    handlers = tuple(map(_STRICTER.get, range(256), HANDLERS))

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.frames: list[tuple[int, int]] = []
        self.imports: list[tuple[str, str]] = []

    def name(self, module: Any, name: Any) -> Placeholder:
        self.imports.append((module, name))
        return super().name(module, name)


def _flaws(machine: _Listener, top: Any) -> Iterator[str]:
    yield from _frame_flaws(machine)
    entries = contents(field_of(top, "state_dict_metadata", 0))
    yield from _import_flaws(machine.imports, entries)
    for value in machine.memo:
        is_instance = type(value) is Placeholder and value.call_args is not None
        flaw = _object_flaw(value) if is_instance else None
        if flaw:
            yield flaw
    yield from _table_flaws(top, entries)


def _frame_flaws(machine: _Listener) -> Iterator[str]:
    """Frames follow one another. Only a long text, or a few last bytes, lie outside them."""
    followers = [*(start for start, _ in machine.frames[1:]), machine.end]
    for (start, end), follower in zip(machine.frames, followers, strict=False):
        slack = 3 if end - start >= _FULL_FRAME else 0
        if follower - end > _FULL_FRAME:
            fits = any(code in _UNFRAMED for code in machine.data[end : end + slack + 1])
        else:
            fits = 0 <= follower - end <= (slack if follower == machine.end else 0)
        if not fits:
            yield f"the pickle frame at byte {start:,} has a wrong length"


def _import_flaws(imports: list[tuple[str, str]], keys: Collection[object]) -> Iterator[str]:
    """A pickle refers back to its earlier strings, so a changed reference gives another of them."""
    fields = {field for pair in _FIELDS.values() for fields in pair for field in fields}
    classes = {*_OWN.values()}
    for module, name in imports:
        dotted = f"{module}.{name}"
        if dotted in KNOWN_NAMES:
            continue
        is_name = all(part.isidentifier() for part in dotted.split("."))
        moved = name in classes and (module in keys or module in _MODULES)
        if not is_name or moved or module in fields | classes or name in fields:
            yield f"it names {quoted(dotted)}, which is no class"


def _object_flaw(value: Placeholder) -> str | None:
    kind, arguments, state = _OWN.get(value.class_name), value.call_args or (), value.saved_state
    if value.class_name == "call":
        sound = _kind(arguments[0]) is None
    elif kind in _FIELDS and not arguments and (state is None or type(state) is dict):
        return _field_flaw(kind, state or {}) if value.contents is None else _malformed(value)
    elif kind == "TensorProperties":
        has_state = type(state) is tuple and len(state) >= 5
        sound = not arguments and has_state and str(_kind(state[3])).endswith("ENCODING")
    elif kind == "Size":
        sizes = arguments[0] if len(arguments) == 1 else None
        sound = type(sizes) is tuple and all(type(n) in (int, Placeholder) for n in sizes)
    elif kind in _ONE_OF:
        sound = len(arguments) == 1 and arguments[0] in _ONE_OF[kind]
    elif kind and kind.endswith("Path"):
        sound = all(type(part) is str for part in arguments)
    else:
        return _malformed(value) if kind in _FIELDS or kind in dtypes.NAMES else None
    takes_state = kind in ("TensorProperties", None)
    whole = sound and (takes_state or state is None) and (kind is None or value.contents is None)
    return None if whole else _malformed(value)


def _malformed(value: Placeholder) -> str:
    return f"one of its uses of {quoted(value.class_name)} is malformed"


def _field_flaw(kind: str, fields: dict[Any, Any]) -> str | None:
    needed, more = _FIELDS[kind]
    absent = [name for name in needed if name not in fields]
    if absent:
        return f"a {kind} lacks its field {quoted(absent[0])}"
    for name in fields:
        if name not in needed and name not in more:
            meant = near_miss(str(name), [other for other in more if other not in fields])
            if meant or type(name) is not str:
                return f"a {kind} has the field {quoted(name)}" + f" for '{meant}'" * bool(meant)
    return None


def _table_flaws(top: Any, entries: dict[Any, Any]) -> Iterator[str]:
    yield from _misplaced([top], "Metadata")
    meta = field_of(top, "storage_meta")
    if meta is not None:
        yield from _misplaced([meta], "StorageMeta")
    tensors = {key: e for key, e in entries.items() if field_of(e, "chunks", 2) is not None}
    yield from _misplaced(
        (e for k, e in entries.items() if k not in tensors), "BytesStorageMetadata"
    )
    yield from _misplaced(tensors.values(), "TensorStorageMetadata")
    for tensor in tensors.values():
        yield from _misplaced([field_of(tensor, "properties", 0)], "TensorProperties")
        yield from _misplaced(contents(field_of(tensor, "chunks", 2)), "ChunkStorageMetadata")
    storage = contents(field_of(top, "storage_data", 2))
    yield from _misplaced(storage, "MetadataIndex")
    yield from _misplaced(storage.values(), "_StorageInfo")
    seen = set()
    for index in (index for index in storage if _kind(index) == "MetadataIndex"):
        key, offset = field_of(index, "fqn"), contents(field_of(index, "offset"))
        expected = tuple if key in tensors else type(None)
        if key in entries and (type(offset) is not expected or (key, offset) in seen):
            yield f"torch would not find the right storage entry of {quoted(key)}"
        elif key in entries:
            seen.add((key, offset))


def _misplaced(records: Any, expected: str) -> Iterator[str]:
    """A framework's own class may stand in, but no other class of torch's."""
    for record in records:
        is_class = type(record) is Placeholder and record.call_args is None
        if is_class or _kind(record) not in (None, expected):
            yield f"it has {quoted(record.class_name)} in the place of a {expected}"


def _kind(value: Any) -> str | None:
    """The short name of an instance's class, if that is torch's or Python's."""
    is_instance = type(value) is Placeholder and value.call_args is not None
    return _OWN.get(value.class_name) if is_instance else None
