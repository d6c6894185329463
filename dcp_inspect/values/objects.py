"""Decode a checkpoint's non-tensor items and its side files."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes, untransformed
from dcp_inspect.formats.pickle.unpickle import BadPickle, Machine
from dcp_inspect.formats.signatures import is_legacy_torch_save, refuse_pointer
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.formats.torchzip.tensor_spec import TensorSpec
from dcp_inspect.storage.store import BLOCK_BYTES, Store
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.chunk import stored_tensor
from dcp_inspect.values.prefetch import Prefetch
from dcp_inspect.values.revive import Reviver
from dcp_inspect.values.tensors import copies_differ
from dcp_inspect.values.torch_values import as_tensor, empty_raw, require_room
from dcp_inspect.wording import byte_size

_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_TEXT_SUFFIXES = (".txt", ".yaml", ".yml", ".toml", ".md", ".log")


def read_objects(store: Store, copies: Mapping[str, Sequence[Item]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for keys in batched_by_weight(copies, lambda key: copies[key][0].file_length, BLOCK_BYTES):
        fetched = Prefetch(store, (copies[key][0] for key in keys))
        values |= {key: read_object(fetched, copies[key]) for key in keys}
    return values


def read_object(fetched: Prefetch, copies: Sequence[Item]) -> Any:
    """Decode the first intact copy, and require the other intact ones to agree with it."""
    values: dict[bytes, Any] = {}
    errors = []
    for copy in copies:
        try:
            source = held_bytes(fetched.bytes_of(copy))
            if (identity := _identity(source)) not in values:
                values[identity] = decode(source)
        except DamageError as error:
            errors.append(error)
    if not values:
        raise errors[0]
    if len(values) > 1:
        raise copies_differ(copies)
    return values.popitem()[1]


def held_bytes(stored: ItemBytes) -> ItemBytes:
    """An object's item, decompressed and in memory."""
    source = untransformed(stored)
    if source.length > limits.OBJECT_BYTES:
        raise source.unsupported(f"it is past the limit of {byte_size(limits.OBJECT_BYTES)}")
    source.hold()
    return source


def _identity(source: ItemBytes) -> bytes:
    """Equal for equal copies. Some releases put a random id in each archive, which is left out."""
    if source.read(0, min(2, source.length)) != b"PK":
        return bytes(source.read(0, source.length))
    archive = Archive(source)
    return b"".join(archive.read(name) for name in archive.records if name.startswith(b"data"))


def is_json(source: ItemBytes) -> bool:
    """Some planners store objects so. Damage turns no archive into it."""
    if not 0 < source.length <= BLOCK_BYTES or source.read_near_edge(0, 1) == b"P":
        return False
    try:
        json.loads(bytes(source.read(0, source.length)))
    except (ValueError, RecursionError):
        return False
    return True


def decode(source: ItemBytes) -> Any:
    """A `torch.save` archive or, as some planners write, a bare pickle."""
    head = source.read_near_edge(0, min(16, source.length))
    if is_legacy_torch_save(head):
        raise source.unsupported("it is in the format of torch 1.5; use torch.load if you trust it")
    if is_json(source):
        raise source.unsupported("a planner stored it as JSON; read(key, raw=True) gives that")
    archive = None if head.startswith(_PICKLE_STARTS) else Archive(source)
    pickled = archive.read(b"data.pkl") if archive else bytes(source.read(0, source.length))
    make_tensor = _TensorMaker(archive) if archive else None
    try:
        machine = Machine(pickled)
        value = machine.run()
        if machine.end != len(pickled):
            raise BadPickle("other bytes follow its end")
        return Reviver(make_tensor, len(pickled)).revive(value)
    except BadPickle as error:
        raise source.damage(f"its pickle is corrupt: {error}") from None
    except RecursionError:
        raise source.unsupported("it is nested too deeply") from None
    except UnsupportedError as error:
        raise source.unsupported(str(error).rstrip(".")) from None


class _TensorMaker:
    """Makes the tensors inside an object, each with memory of its own."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._total = archive, 0

    def __call__(self, spec: TensorSpec) -> Any:
        chunk = stored_tensor(self._archive, spec)
        values = empty_raw(spec.shape, spec.dtype, "a tensor in it")
        self._total += values.nbytes
        require_room(self._total, "it")
        chunk.read_into(values)
        return as_tensor(values, spec.dtype)


def read_side_file(store: Store, name: str, size: int, raw: bool = False) -> Any:
    """JSON, `torch.save` files and pickles are decoded. Text is a str, and the rest is bytes."""
    source = held_bytes(ItemBytes(store, Item(name, name, None, 0, size)))
    data = bytes(source.read(0, size))
    if raw:
        return data
    refuse_pointer(data, store.quoted(name))
    try:
        if name.endswith(".json"):
            return json.loads(data)
        if name.endswith(_TEXT_SUFFIXES):
            return data.decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        raise source.damage(f"it is not the text that its name promises ({error})") from None
    saved = name.endswith((".pt", ".pth", ".pkl", ".bin")) and data.startswith((b"PK", b"\x80"))
    return decode(source) if saved or name.endswith(".pt") else data
