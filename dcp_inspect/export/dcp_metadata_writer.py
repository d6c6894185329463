"""Write `.metadata` with the classes and fields that every torch from 2.6 on has.

The pickle is streamed. Building torch's objects first would take a gigabyte for a million chunks.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dcp_inspect.export.job import Tensor
from dcp_inspect.export.pickles import START, STOP, Pickled, call, dump, instance, named
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.keys.selecting import KeyPath

_MODULE = "torch.distributed.checkpoint.metadata"
_FIELDS = ("offsets", "sizes", "fqn", "index", "offset", "relative_path", "length")
_SHARED = {
    "Size": named("torch.Size"),
    "Chunk": named(f"{_MODULE}.ChunkStorageMetadata"),
    "Index": named(f"{_MODULE}.MetadataIndex"),
    "Place": named("torch.distributed.checkpoint.filesystem._StorageInfo"),
    **{name: dump(name) for name in _FIELDS},
}
_RECALL = {name: Pickled(pickle.BINGET + bytes([slot])) for slot, name in enumerate(_SHARED)}
_KEY_SLOT = struct.pack("B", len(_SHARED))


class Stored(NamedTuple):
    """A key's items. An object has no `tensor`, and one item."""

    tensor: Tensor | None
    boxes: Boxes
    files: Sequence[str]
    offsets: Ints
    lengths: Ints


def metadata_pickle(
    stored: Mapping[str, Stored],
    paths: Mapping[str, KeyPath] | None,
    attributes: Mapping[str, object],
) -> Iterator[bytes]:
    yield START
    for slot, value in enumerate(_SHARED.values()):
        yield value + pickle.BINPUT + bytes([slot]) + pickle.POP
    yield instance(named(f"{_MODULE}.Metadata")) + pickle.EMPTY_DICT + pickle.MARK
    yield dump("state_dict_metadata") + pickle.EMPTY_DICT
    for name, items in stored.items():
        yield dump(name) + _description(items) + pickle.SETITEM
    yield dump("storage_data") + pickle.EMPTY_DICT
    for name, items in stored.items():
        yield from _storage_entries(name, items)
    storage_meta = dict.fromkeys(("checkpoint_id", "save_id", "load_id"))
    fields = {
        "planner_data": paths,
        "storage_meta": instance(named(f"{_MODULE}.StorageMeta"), storage_meta | {"modules": []}),
        "version": "1.0.0",
        **attributes,
    }
    for name, field in fields.items():
        yield dump(name) + dump(field)
    yield pickle.SETITEMS + pickle.BUILD + STOP


def _description(items: Stored) -> Pickled:
    if items.tensor is None:
        return instance(named(f"{_MODULE}.BytesStorageMetadata"))
    layout = call(named("torch.serialization._get_layout"), "torch.strided")
    contiguous = call(named(f"{_MODULE}._MEM_FORMAT_ENCODING"), 0)
    properties = (named(f"torch.{items.tensor.dtype}"), layout, False, contiguous, False)
    chunks = [_record("Chunk", offsets=_size(o), sizes=_size(n)) for o, n in items.boxes]
    fields = {
        "properties": instance(named(f"{_MODULE}.TensorProperties"), properties),
        "size": _size(items.tensor.shape),
        "chunks": chunks,
    }
    return instance(named(f"{_MODULE}.TensorStorageMetadata"), fields)


def _storage_entries(name: str, items: Stored) -> Iterator[bytes]:
    yield dump(name) + pickle.BINPUT + _KEY_SLOT + pickle.POP
    fqn = Pickled(pickle.BINGET + _KEY_SLOT)
    columns = (items.boxes, items.files, items.offsets.tolist(), items.lengths.tolist())
    for row, ((offsets, _), file, offset, length) in enumerate(zip(*columns, strict=True)):
        where = {"index": row, "offset": _size(offsets)} if items.tensor else {"index": None}
        yield _record("Index", fqn=fqn, **where)
        yield _record("Place", relative_path=file, offset=offset, length=length) + pickle.SETITEM


def _record(cls: str, **fields: object) -> Pickled:
    return instance(_RECALL[cls], {_RECALL[name]: value for name, value in fields.items()})


def _size(sizes: tuple[int, ...]) -> Pickled:
    return call(_RECALL["Size"], sizes)
