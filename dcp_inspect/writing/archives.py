"""Write the zip that `torch.save` writes, without torch. The exports and `SealingWriter` use it.

A zip is laid out before its contents exist, so that the values can be streamed into their places.
It has the headers that torch gives it: no compression, aligned records, and CRCs after the data.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.torchzip import zip_records
from dcp_inspect.formats.torchzip.zip_records import IN_ZIP64
from dcp_inspect.storage.checksums import crc32, joined_crc
from dcp_inspect.writing.pickling import pickled_tensor, whole_pickle

TORCH_RECORDS = {"byteorder": b"little", "version": b"3\n"}

_NAME_IS_UTF8 = 0x800
_VALUES = "data/0"


class _ZipRecord(NamedTuple):
    """One record. `data` is None if its place is left free."""

    name: bytes
    header_start: int
    length: int
    data: bytes | None

    @property
    def flags(self) -> int:
        return _NAME_IS_UTF8 | (zip_records.HAS_DESCRIPTOR if self.length else 0)

    def zip64_field(self) -> bytes:
        """The extra field for the numbers that do not fit 32 bits. It is empty if all do."""
        wide = [n for n in (self.length, self.length, self.header_start) if n >= IN_ZIP64]
        if not wide:
            return b""
        return struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide)

    def header(self) -> bytes:
        extra = self.zip64_field()
        fixed = zip_records.LOCAL_HEADER.size + zip_records.EXTRA_HEAD.size
        unpadded_end = self.header_start + fixed + len(self.name) + len(extra)
        extra += zip_records.padding_field(-unpadded_end % zip_records.ALIGNMENT)
        # The zeros are the version, method, time and date, and the sums that the descriptor has.
        fields = (0, self.flags, 0, 0, 0, 0, 0, 0, len(self.name), len(extra))
        header = zip_records.LOCAL_HEADER.pack(zip_records.LOCAL_HEADER_MARK, *fields)
        return header + self.name + extra

    def descriptor(self, crc: int) -> bytes:
        if not self.length:
            return b""
        form = zip_records.DESCRIPTOR64 if self.zip64_field() else zip_records.DESCRIPTOR
        return form.pack(zip_records.DESCRIPTOR_MARK, crc, self.length, self.length)

    def directory_entry(self, crc: int) -> bytes:
        extra, length = self.zip64_field(), min(self.length, IN_ZIP64)
        fields = (0, 0, self.flags, 0, 0, 0, crc, length, length, len(self.name), len(extra))
        place = (0, 0, 0, 0, min(self.header_start, IN_ZIP64))
        entry = zip_records.DIRECTORY_ENTRY.pack(zip_records.DIRECTORY_ENTRY_MARK, *fields, *place)
        return entry + self.name + extra


class ZipLayout:
    """Records are added in file order, as their bytes or as the length to leave free for them."""

    def __init__(self, records: Mapping[str, bytes | int] | None = None) -> None:
        self._records: dict[str, _ZipRecord] = {}
        self._directory_start = 0
        for name, content in (records or {}).items():
            self.add(name, content)

    def add(self, name: str, content: bytes | int) -> int:
        """Returns where the record's bytes begin."""
        length, data = (content, None) if isinstance(content, int) else (len(content), content)
        record = _ZipRecord(f"archive/{name}".encode(), self._directory_start, length, data)
        self._records[name] = record
        start = record.header_start + len(record.header())
        self._directory_start = start + length + len(record.descriptor(0))
        return start

    @property
    def length(self) -> int:
        directory = sum(len(record.directory_entry(0)) for record in self._records.values())
        return self._directory_start + directory + zip_records.ENDING_BYTES

    def frame(self, crcs: Mapping[str, int]) -> Iterator[tuple[int, bytes]]:
        """The bytes around the free places, as (offset, bytes). `crcs` are of what fills those."""
        entries = []
        start, stretch = 0, bytearray()
        for name, record in self._records.items():
            stretch += record.header()
            if record.data is None:
                crc = crcs[name]
                yield start, bytes(stretch)
                start, stretch = start + len(stretch) + record.length, bytearray()
            else:
                crc = crc32(record.data)
                stretch += record.data
            stretch += record.descriptor(crc)
            entries.append(record.directory_entry(crc))
        directory = b"".join(entries)
        ending = zip_records.ending(len(entries), self._directory_start, len(directory))
        yield start, bytes(stretch) + directory + ending


class ChunkArchive:
    """The item of one chunk: `head`, then the values in row-major order, then `tail`.

    Chunks of one dtype and shape differ only in the values and their CRC, so `chunk_archive` makes
    one of these for all of them.
    """

    def __init__(self, dtype: str, sizes: tuple[int, ...]) -> None:
        self._values_length = prod(sizes) * item_size(dtype)
        description = whole_pickle(pickled_tensor(dtype, sizes, "0"))
        layout = _item_layout(description, {_VALUES: self._values_length})
        (_, self.head), (self.tail_start, self._blank_tail) = layout.frame({_VALUES: 0})
        self.length = self.tail_start + len(self._blank_tail)
        self._head_crc = crc32(self.head)
        name_start = self._blank_tail.index(f"archive/{_VALUES}".encode())
        entry_start = name_start - zip_records.DIRECTORY_ENTRY.size
        self._crc_places = [entry_start + zip_records.CRC_IN_DIRECTORY_ENTRY]
        if self._values_length:
            self._crc_places.append(zip_records.CRC_IN_DESCRIPTOR)

    def tail(self, values_crc: int) -> bytes:
        tail = bytearray(self._blank_tail)
        for place in self._crc_places:
            struct.pack_into("<I", tail, place, values_crc)
        return bytes(tail)

    def item_crc(self, values_crc: int, tail: bytes) -> int:
        """The CRC of the whole item, without another pass over the values."""
        return crc32(tail, joined_crc(self._head_crc, values_crc, self._values_length))


@lru_cache(maxsize=1024)
def chunk_archive(dtype: str, sizes: tuple[int, ...]) -> ChunkArchive:
    return ChunkArchive(dtype, sizes)


def saved_object(value: Any) -> bytes:
    """What `torch.save` would write for a value that `pickling.dump` takes."""
    ((_, data),) = _item_layout(whole_pickle(value), {}).frame({})
    return data


def _item_layout(description: bytes, storages: Mapping[str, int]) -> ZipLayout:
    """The archive of one chunk or object, with its records in torch's order."""
    order, version = TORCH_RECORDS["byteorder"], TORCH_RECORDS["version"]
    return ZipLayout({"data.pkl": description, "byteorder": order, **storages, "version": version})
