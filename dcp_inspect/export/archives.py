"""Write what `torch.save` writes, without torch: its pickles, and the zip around them.

The pickles use only instructions that `torch.load(weights_only=True)` accepts. The zip is laid out
before its contents exist, so that workers can fill it in, and has the headers that torch gives it:
no compression, aligned records, and CRCs after the data.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

from dcp_inspect.formats import dtypes
from dcp_inspect.formats.torchzip.archive import (
    DIRECTORY_ENTRY,
    END,
    END64,
    END64_LOCATOR,
    LOCAL_HEADER,
)
from dcp_inspect.formats.torchzip.tensor_spec import row_major_strides
from dcp_inspect.storage.checksums import crc32

START, STOP = pickle.PROTO + b"\x02", pickle.STOP
TORCH_RECORDS = {"byteorder": b"little", "version": b"3\n"}

_STORAGE_CLASSES = {dtype: name for name, dtype in dtypes.BY_STORAGE_CLASS.items()}
_ALIGNMENT = 64
_LARGEST_32 = 0xFFFFFFFF
_UTF8, _HAS_DESCRIPTOR = 0x800, 0x8


class Pickled(bytes):
    """Instructions that push one value."""


def dump(value: Any) -> bytes:
    """None, bools, numbers, text, and tuples, lists and dicts of those and of `Pickled`."""
    if isinstance(value, Pickled):
        return value
    if value is None or isinstance(value, bool):
        return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
    if isinstance(value, int):
        if 0 <= value < 256:
            return pickle.BININT1 + bytes([value])
        if 0 <= value < 2**31:
            return pickle.BININT + struct.pack("<i", value)
        length = max(8, value.bit_length() // 8 + 1)
        return pickle.LONG1 + bytes([length]) + value.to_bytes(length, "little", signed=True)
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    if isinstance(value, tuple):
        return _marked(value, pickle.TUPLE) if value else pickle.EMPTY_TUPLE
    if isinstance(value, list):
        return pickle.EMPTY_LIST + (_marked(value, pickle.APPENDS) if value else b"")
    if not isinstance(value, dict):
        raise TypeError(f"{type(value).__name__} is no plain value")
    parts = [part for pair in value.items() for part in pair]
    return pickle.EMPTY_DICT + (_marked(parts, pickle.SETITEMS) if parts else b"")


def whole_pickle(value: Any) -> bytes:
    return START + dump(value) + STOP


def _marked(values: Iterable[Any], closing: bytes) -> bytes:
    return b"".join([pickle.MARK, *map(dump, values), closing])


def named(dotted: str) -> Pickled:
    module, _, name = dotted.rpartition(".")
    return Pickled(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def call(function: Pickled, *arguments: Any) -> Pickled:
    return Pickled(function + dump(arguments) + pickle.REDUCE)


def instance(cls: Pickled, state: Any = None) -> Pickled:
    built = b"" if state is None else dump(state) + pickle.BUILD
    return Pickled(cls + pickle.EMPTY_TUPLE + pickle.NEWOBJ + built)


def byte_string(data: bytes | memoryview) -> Pickled:
    return call(named("_codecs.encode"), str(data, "latin-1"), "latin1")


def pickled_tensor(dtype: str, shape: tuple[int, ...], storage: str) -> Pickled:
    """A row-major tensor whose bytes are the archive's record `data/<storage>`."""
    if dtype in _STORAGE_CLASSES:
        kind, count = f"torch.{_STORAGE_CLASSES[dtype]}", prod(shape)
        version, extra = 2, []
    else:
        kind, count = "torch.storage.UntypedStorage", prod(shape) * dtypes.item_size(dtype)
        version, extra = 3, [named(f"torch.{dtype}")]
    stored = Pickled(dump(("storage", named(kind), storage, "cpu", count)) + pickle.BINPERSID)
    strides = row_major_strides(tuple(max(size, 1) for size in shape))
    hooks = call(named("collections.OrderedDict"))
    rebuild = named(f"torch._utils._rebuild_tensor_v{version}")
    return call(rebuild, stored, 0, shape, strides, False, hooks, *extra)


class _ZipRecord(NamedTuple):
    name: bytes
    header: int
    length: int

    @property
    def flags(self) -> int:
        return _UTF8 | (_HAS_DESCRIPTOR if self.length else 0)

    def zip64_field(self) -> bytes:
        sizes = (self.length, self.length, self.header)
        wide = [size for size in sizes if size >= _LARGEST_32]
        return struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""

    def head(self) -> bytes:
        extra = self.zip64_field()
        padding = -(self.header + LOCAL_HEADER.size + len(self.name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        fields = (0, self.flags, 0, 0, 0, 0, 0, 0, len(self.name), len(extra))
        return LOCAL_HEADER.pack(b"PK\x03\x04", *fields) + self.name + extra

    def descriptor(self, crc: int) -> bytes:
        layout = "<4sI2Q" if self.zip64_field() else "<4s3I"
        return struct.pack(layout, b"PK\x07\x08", crc, *[self.length] * 2) if self.length else b""

    def entry(self, crc: int) -> bytes:
        extra, length = self.zip64_field(), min(self.length, _LARGEST_32)
        fields = (0, 0, self.flags, 0, 0, 0, crc, length, length, len(self.name), len(extra))
        places = (0, 0, 0, 0, min(self.header, _LARGEST_32))
        return DIRECTORY_ENTRY.pack(b"PK\x01\x02", *fields, *places) + self.name + extra


class ZipLayout:
    """Records are added in file order, as their bytes or as the length to leave free for them."""

    def __init__(self, records: Mapping[str, bytes | int] | None = None) -> None:
        self._records: dict[str, tuple[_ZipRecord, bytes | None]] = {}
        self._end = 0
        self.starts: dict[str, int] = {}
        for name, content in (records or {}).items():
            self.add(name, content)

    def add(self, name: str, content: bytes | int) -> int:
        """Returns where the record's bytes begin."""
        length, data = (content, None) if isinstance(content, int) else (len(content), content)
        record = _ZipRecord(f"archive/{name}".encode(), self._end, length)
        self._records[name] = record, data
        self.starts[name] = self._end + len(record.head())
        self._end = self.starts[name] + length + len(record.descriptor(0))
        return self.starts[name]

    @property
    def length(self) -> int:
        entries = sum(len(record.entry(0)) for record, _ in self._records.values())
        return self._end + entries + END64.size + END64_LOCATOR.size + END.size

    def frame(self, crcs: Mapping[str, int]) -> Iterator[tuple[int, bytes]]:
        """All but the records that were left free, whose CRCs are given, as (offset, bytes)."""
        directory, pending, at = [], [], 0
        for name, (record, data) in self._records.items():
            crc = crcs[name] if data is None else crc32(data)
            pending += [record.head(), data or b""]
            if data is None:
                yield at, b"".join(pending)
                pending, at = [], self.starts[name] + record.length
            pending.append(record.descriptor(crc))
            directory.append(record.entry(crc))
        yield at, b"".join([*pending, *directory, self._ending(sum(map(len, directory)))])

    def _ending(self, length: int) -> bytes:
        count, start = len(self._records), self._end
        narrow = (*[min(count, 0xFFFF)] * 2, min(length, _LARGEST_32), min(start, _LARGEST_32))
        return (
            END64.pack(b"PK\x06\x06", END64.size - 12, 0x31E, 45, 0, 0, count, count, length, start)
            + END64_LOCATOR.pack(b"PK\x06\x07", 0, start + length, 1)
            + END.pack(b"PK\x05\x06", 0, 0, *narrow, 0)
        )


def item_layout(description: bytes, storages: Mapping[str, bytes | int]) -> ZipLayout:
    """The archive of one chunk or object, with its records in torch's order."""
    order, version = TORCH_RECORDS.values()
    return ZipLayout({"data.pkl": description, "byteorder": order, **storages, "version": version})


def saved_object(value: Any) -> bytes:
    """What `torch.save` would write for a value that `dump` takes."""
    return b"".join(data for _, data in item_layout(whole_pickle(value), {}).frame({}))
