"""The pickle of a DCP folder's `.metadata`, written without torch. The `dcp` export calls it.

It has the classes and fields that every torch from 2.6 on has. It is streamed, because building
torch's objects first would take a gigabyte for a million chunks.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dcp_inspect.geometry.boxes import Box
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.writing import pickling
from dcp_inspect.writing.pickling import Pickled, call, dump, instance, named

VERSION = "1.0.0"
"""Of DCP's format, as torch numbers it."""

_MODULE = "torch.distributed.checkpoint.metadata"
# What every chunk repeats is put into the pickle's memo once, and recalled in two bytes.
_FIELD_NAMES = ("offsets", "sizes", "fqn", "index", "offset", "relative_path", "length")
_MEMOIZED = {
    "Size": named("torch.Size"),
    "Chunk": named(f"{_MODULE}.ChunkStorageMetadata"),
    "Index": named(f"{_MODULE}.MetadataIndex"),
    "Place": named("torch.distributed.checkpoint.filesystem._StorageInfo"),
    **{name: dump(name) for name in _FIELD_NAMES},
}
_KEY_SLOT = len(_MEMOIZED)


def _memoize(value: bytes, slot: int) -> bytes:
    return value + pickle.BINPUT + bytes([slot]) + pickle.POP


def _recall(slot: int) -> Pickled:
    return Pickled(pickle.BINGET + bytes([slot]))


_RECALLED = {name: _recall(slot) for slot, name in enumerate(_MEMOIZED)}


class WrittenItem(NamedTuple):
    box: Box | None  # None for an object
    file: str
    offset: int
    length: int


class WrittenKey(NamedTuple):
    path: KeyPath
    items: Sequence[WrittenItem]
    dtype: str | None = None  # None for an object
    shape: tuple[int, ...] = ()


def metadata_pickle(
    keys: Mapping[str, WrittenKey], attributes: Mapping[str, object]
) -> Iterator[bytes]:
    """The pickle in pieces. `attributes` are set on torch's `Metadata` beside its own fields."""
    yield pickling.START
    for slot, value in enumerate(_MEMOIZED.values()):
        yield _memoize(value, slot)
    yield instance(named(f"{_MODULE}.Metadata")) + pickle.EMPTY_DICT + pickle.MARK

    yield dump("state_dict_metadata") + pickle.EMPTY_DICT
    for key, written in keys.items():
        yield dump(key) + _description(written) + pickle.SETITEM

    yield dump("storage_data") + pickle.EMPTY_DICT
    for key, written in keys.items():
        yield _memoize(dump(key), _KEY_SLOT)
        yield from _storage_entries(written.items)

    storage_meta: dict[str, object] = dict.fromkeys(("checkpoint_id", "save_id", "load_id"))
    storage_meta["modules"] = []
    fields = {
        "planner_data": {key: written.path for key, written in keys.items()},
        "storage_meta": instance(named(f"{_MODULE}.StorageMeta"), storage_meta),
        "version": VERSION,
        **attributes,
    }
    for name, field in fields.items():
        yield dump(name) + dump(field)
    yield pickle.SETITEMS + pickle.BUILD + pickling.STOP


def _description(written: WrittenKey) -> Pickled:
    if written.dtype is None:
        return instance(named(f"{_MODULE}.BytesStorageMetadata"))
    strided = call(named("torch.serialization._get_layout"), "torch.strided")
    contiguous = call(named(f"{_MODULE}._MEM_FORMAT_ENCODING"), 0)
    # The dtype, layout, requires_grad, memory format and pin_memory.
    properties = (named(f"torch.{written.dtype}"), strided, False, contiguous, False)
    chunks = []
    for item in written.items:
        assert item.box is not None
        offsets, sizes = item.box
        chunks.append(_record("Chunk", offsets=_size(offsets), sizes=_size(sizes)))
    fields = {
        "properties": instance(named(f"{_MODULE}.TensorProperties"), properties),
        "size": _size(written.shape),
        "chunks": chunks,
    }
    return instance(named(f"{_MODULE}.TensorStorageMetadata"), fields)


def _storage_entries(items: Iterable[WrittenItem]) -> Iterator[bytes]:
    """For the key that was memoized last."""
    key = _recall(_KEY_SLOT)
    for number, item in enumerate(items):
        if item.box is None:
            index = _record("Index", fqn=key, index=None)
        else:
            index = _record("Index", fqn=key, index=number, offset=_size(item.box[0]))
        place = _record("Place", relative_path=item.file, offset=item.offset, length=item.length)
        yield index + place + pickle.SETITEM


def _record(cls: str, **fields: object) -> Pickled:
    return instance(_RECALLED[cls], {_RECALLED[name]: value for name, value in fields.items()})


def _size(sizes: tuple[int, ...]) -> Pickled:
    return call(_RECALLED["Size"], sizes)
