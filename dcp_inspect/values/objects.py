"""A checkpoint's non-tensor items and its side files: verified, and decoded without running.

`Reader.object` and `Reader.file_object` give a `StoredObject`, which features read inside `scan`.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.item_bytes import ItemBytes, untransformed
from dcp_inspect.formats.pickle.unpickle import BadPickle, Machine
from dcp_inspect.formats.signatures import is_legacy_torch_save, refuse_pointer
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.formats.torchzip.tensor_spec import TensorSpec, raw_dtype, resolve
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.values.chunk import stored_tensor
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.replicas import judge
from dcp_inspect.values.revive import Reviver
from dcp_inspect.values.sealed import sealed_bytes
from dcp_inspect.values.torch_values import as_raw, as_tensor, empty_raw, plain_dtype
from dcp_inspect.wording import byte_size

ObjectForm = Literal["archive", "pickle", "legacy", "json"]

_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_TEXT_SUFFIXES = (".txt", ".yaml", ".yml", ".toml", ".md", ".log")
_HELD_BYTES = 2**20


def object_form(source: ItemBytes) -> ObjectForm:
    """Some planners write a bare pickle or JSON. Whatever else is there should be an archive."""
    head = source.read_near_edge(0, min(16, source.length))
    if head.startswith(_PICKLE_STARTS):
        return "legacy" if is_legacy_torch_save(head) else "pickle"
    if head[:1] in (b"", b"P") or source.length > BLOCK_BYTES:
        return "archive"
    try:
        json.loads(bytes(source.read(0, source.length)))
    except (ValueError, RecursionError):
        return "archive"
    return "json"


@dataclass(eq=False)
class ObjectCopy:
    """What one rank stored."""

    stored: StoredItem

    def opened(self, reading: Reading) -> ItemBytes:
        """Its bytes, held against any seal and decompressed. Its own CRCs are not verified."""
        fetched = reading.bytes_of(self.stored)
        if self.stored.sealed is not None:
            fetched = sealed_bytes(fetched, self.stored.sealed)
        source = untransformed(fetched)
        if source.length <= _HELD_BYTES:
            source.hold()
        return source

    def claim(self, reading: Reading) -> Hashable | None:
        return None

    def fingerprint(self, reading: Reading) -> Hashable:
        return verified_fingerprint(self.opened(reading), reading)


@dataclass(eq=False)
class StoredObject:
    """An object with its copies. Like a tensor source, it is read inside `scan`."""

    copies: Sequence[ObjectCopy]

    @property
    def nbytes(self) -> int:
        return max(0, self.copies[0].stored.item.file_length)

    def stored_items(self) -> Iterator[StoredItem]:
        return (copy.stored for copy in self.copies)

    def alternatives(self, reading: Reading) -> Sequence[StoredObject]:
        """Itself or, where ranks stored different copies, what each rank stored."""
        if len(self.copies) == 1:
            return [self]
        agreement = judge(self.copies, reading)
        differing = self.copies if agreement.copies_differ else [agreement.the_one()]
        return [StoredObject([copy]) for copy in differing]

    def verified_bytes(self, reading: Reading) -> ItemBytes:
        """Decompressed, but not decoded."""
        source = self._the_one(reading).opened(reading)
        verified_fingerprint(source, reading)
        return source

    def unverified_bytes(self, reading: Reading) -> ItemBytes:
        """For what may be in any form. Copies that cannot be judged are taken by their order."""
        try:
            return self._the_one(reading).opened(reading)
        except DamageError:
            return self.copies[0].opened(reading)

    def value(self, reading: Reading, with_torch: bool = True) -> Any:
        return decode(self._the_one(reading).opened(reading), with_torch)

    def _the_one(self, reading: Reading) -> ObjectCopy:
        if len(self.copies) == 1:
            return self.copies[0]
        return judge(self.copies, reading).the_one()


def verified_fingerprint(source: ItemBytes, reading: Reading) -> Hashable:
    """Equal for equal objects. Some releases put a random id in each archive, which is left out."""
    form = object_form(source)
    if form != "archive":
        # It has no checksum. That a small pickle parses is all that can be known.
        if form == "pickle" and source.length <= BLOCK_BYTES:
            with suppress(UnsupportedError):
                unpickled(source, bytes(source.read(0, source.length)))
        reading.unverified.add(source.item)
        return source.length, source.crc()
    archive, sums = Archive(source), []
    archive.record(b"data.pkl")
    for name, record in archive.records.items():
        crc = source.crc(archive.start(record), record.length)
        archive.verify(record, crc)
        if name.startswith(b"data"):
            sums.append((name, record.length, crc))
    if not archive.has_crcs:
        reading.unverified.add(source.item)
    return tuple(sums)


def decode(source: ItemBytes, with_torch: bool = True) -> Any:
    """A `torch.save` archive or, as some planners write, a bare pickle."""
    form = object_form(source)
    if form == "legacy":
        raise source.unsupported("it is in the format of torch 1.5; use torch.load if you trust it")
    if form == "json":
        raise source.unsupported("a planner stored it as JSON; read(key, raw=True) gives that")
    _require_within_limit(source)
    archive = Archive(source) if form == "archive" else None
    length = archive.record(b"data.pkl").length if archive else source.length
    try:
        pickled = archive.read(b"data.pkl") if archive else bytes(source.read(0, length))
        value = unpickled(source, pickled)[0]
        del pickled  # it is as large as the value
        make_tensor = _TensorMaker(archive) if archive else None
        return Reviver(make_tensor, length, with_torch).revive(value)
    except RecursionError:
        raise source.unsupported("it is nested too deeply") from None
    except UnsupportedError as error:
        raise source.unsupported(str(error).rstrip(".")) from None


def whole_bytes(source: ItemBytes) -> bytes:
    _require_within_limit(source)
    return bytes(source.read(0, source.length))


def _require_within_limit(source: ItemBytes) -> None:
    if source.length > limits.OBJECT_BYTES:
        raise source.unsupported(f"it is past the limit of {byte_size(limits.OBJECT_BYTES)}")


def unpickled(source: ItemBytes, pickled: bytes) -> tuple[Any, Machine]:
    """The value, and the machine, which has the classes and storages that the pickle names."""
    try:
        machine = Machine(pickled)
        value = machine.run()
        if machine.end != len(pickled):
            raise BadPickle("other bytes follow its end")
    except BadPickle as error:
        raise source.damage(f"its pickle is corrupt: {error}") from None
    return value, machine


class _TensorMaker:
    """Makes the tensors inside an object. As with `torch.load`, views share their storage."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._storages: dict[int, Any] = {}
        self._limit = max(limits.EXPANDED_BYTES, limits.DECOMPRESSION_RATIO * archive.source.length)
        self._total = 0

    def __call__(self, spec: TensorSpec) -> Any:
        chunk, dtype = stored_tensor(self._archive, spec), raw_dtype(spec.dtype)
        self._total += prod(spec.shape) * dtype.itemsize
        if self._total > self._limit:
            raise UnsupportedError(f"its tensors expand past the limit of {byte_size(self._limit)}")
        if chunk.start not in self._storages:
            storage = empty_raw((chunk.length,), "uint8", "a tensor in it")
            chunk.source.read_into(chunk.start, storage.data)
            chunk.require_crc(crc32(storage.data))
            self._storages[chunk.start] = as_tensor(storage, "uint8")
        if not all(spec.shape):
            return as_tensor(np.empty(spec.shape, dtype), spec.dtype)
        elements = self._storages[chunk.start][: spec.reach].view(plain_dtype(spec.dtype))
        tensor = elements.as_strided(spec.shape, spec.strides, spec.storage_offset)
        if spec.conjugate or spec.negative or chunk.big_endian:
            tensor = tensor.clone()
            resolve(as_raw(tensor), spec, chunk.big_endian)
        return tensor


def decode_side_file(source: ItemBytes) -> Any:
    """JSON, `torch.save` files and pickles are decoded. Text is a str, and the rest is bytes."""
    name, head = source.item.key, source.read_near_edge(0, min(64, source.length))
    refuse_pointer(head, source.store.quoted(name))
    try:
        if name.endswith(".json"):
            return json.loads(whole_bytes(source))
        if name.endswith(_TEXT_SUFFIXES):
            return whole_bytes(source).decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        raise source.damage(f"it is not the text that its name promises ({error})") from None
    looks_pickled = head.startswith((b"PK", b"\x80"))
    if name.endswith(".pt") or (looks_pickled and name.endswith((".pth", ".pkl", ".bin"))):
        return decode(source)
    return whole_bytes(source)
