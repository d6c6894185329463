"""Write the zip that `torch.save` writes, without torch.

It is laid out before its contents exist, so that workers can fill it in, and has the headers that
torch gives it: no compression, aligned records, and CRCs after the data.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dcp_inspect.formats.torchzip.archive import (
    DESCRIPTORS,
    DIRECTORY_ENTRY,
    END,
    END64,
    END64_LOCATOR,
    LOCAL_HEADER,
)
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.writing.pickling import whole_pickle

TORCH_RECORDS = {"byteorder": b"little", "version": b"3\n"}

_ALIGNMENT = 64
_LARGEST_32 = 0xFFFFFFFF
_UTF8, _HAS_DESCRIPTOR = 0x800, 0x8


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
        form = DESCRIPTORS[bool(self.zip64_field())]
        return form.pack(b"PK\x07\x08", crc, *[self.length] * 2) if self.length else b""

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
    """What `torch.save` would write for a value that `pickling.dump` takes."""
    return b"".join(data for _, data in item_layout(whole_pickle(value), {}).frame({}))
