"""Every byte of a `torch.save` archive that no CRC covers: headers, padding, directory and end.

A zip says most things twice, so most fields are checked against their twins and not against
constants. Every torch release from 1.13 on writes the constants that remain.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from dcp_inspect.formats.torchzip.archive import (
    DIRECTORY_ENTRY,
    END,
    END64,
    END64_LOCATOR,
    LOCAL_HEADER,
    Archive,
    Record,
)
from dcp_inspect.storage.checksums import crc32, joined_crc

_SMALL_RECORD_BYTES = 8192
_HAS_DESCRIPTOR = 0x08
_DESCRIPTORS = struct.Struct("<4s3I"), struct.Struct("<4sI2Q")
_EXTRA = struct.Struct("<2sH")
_MINIZ_VERSIONS = 0x031E, 45


def promised_crc(archive: Archive) -> int:
    """The CRC-32 of the whole item if its large records, which are not read, match their CRCs.

    Raises for damage to any other byte.
    """
    source = archive.source
    records = sorted(archive.records.values(), key=lambda record: record.header)
    headers, descriptors = [], []
    crc = position = 0
    for record in records:
        start = archive.start(record)
        before = _between(archive, position, record.header, start)
        descriptors.append(before[: record.header - position])
        headers.append(before[record.header - position :])
        crc = crc32(before, crc)
        if record.length > _SMALL_RECORD_BYTES:
            crc = joined_crc(crc, record.crc, record.length)
        else:
            data = source.read_near_edge(start, record.length)
            archive.verify(record, crc32(data))
            crc = crc32(data, crc)
        position = start + record.length
    rest = _between(archive, position, archive.directory_start, source.length)
    descriptors.append(rest[: archive.directory_start - position])
    # Only torch pads its headers. A zip from another writer has fields of its own choosing.
    if any(
        b"FB" in h[LOCAL_HEADER.size + len(r.name) :] for h, r in zip(headers, records, strict=True)
    ):
        _require_exact(archive, records, headers, descriptors, rest[len(descriptors[-1]) :])
    archive.is_exact = True
    return crc32(rest, crc)


def _between(archive: Archive, start: int, next_header: int, end: int) -> bytes:
    """From the end of a record on. Only its data descriptor may precede the next header."""
    if not 0 <= next_header - start <= _DESCRIPTORS[1].size:
        raise archive.source.damage("its zip records do not follow one another")
    return archive.source.read_near_edge(start, end - start)


def _require_exact(
    archive: Archive,
    records: list[Record],
    headers: list[bytes],
    descriptors: list[bytes],
    tail: bytes,
) -> None:
    damage = archive.source.damage
    entries = list(_entries(tail, len(records)))
    directory_length = entries[-1][2]
    for (fields, extra, _), record, header, descriptor in zip(
        entries, records, headers, descriptors[1:], strict=True
    ):
        if not _is_exact_entry(fields, extra, entries[0][0], record):
            raise damage("its zip directory is corrupt")
        if descriptors[0] or not _is_exact_header(header, fields, record):
            raise damage("a zip header is corrupt")
        if not _is_exact_descriptor(descriptor, fields[3], record):
            raise damage("a zip data descriptor does not match the zip directory")
    if tail[directory_length:] not in _endings(archive, directory_length):
        raise damage("its zip end record is corrupt")


def _entries(directory: bytes, count: int) -> Iterator[tuple[tuple[Any, ...], bytes, int]]:
    """The fields of each entry, its extra field, and where it ends."""
    at = 0
    for _ in range(count):
        fields = DIRECTORY_ENTRY.unpack_from(directory, at)
        extra = at + DIRECTORY_ENTRY.size + fields[10]
        at = extra + fields[11] + fields[12]
        yield fields, directory[extra : extra + fields[11]], at


def _is_exact_entry(
    fields: tuple[Any, ...], extra: bytes, first: tuple[Any, ...], record: Record
) -> bool:
    same_writer = (fields[1], fields[15]) == (first[1], first[15])
    return same_writer and not any(fields[12:15]) and _after_zip64(extra, record) == b""


def _is_exact_header(header: bytes, entry: tuple[Any, ...], record: Record) -> bool:
    fields = LOCAL_HEADER.unpack_from(header)
    sums = (0, 0, 0) if entry[3] & _HAS_DESCRIPTOR else entry[7:10]
    padding = _after_zip64(header[LOCAL_HEADER.size + len(record.name) :], record)
    length = len(padding) - _EXTRA.size
    padded = length >= 0 and padding == _EXTRA.pack(b"FB", length) + b"Z" * length
    return padded and fields[1:9] == entry[2:7] + sums


def _after_zip64(extra: bytes, record: Record) -> bytes:
    """An extra field without its zip64 block, if that is right. Sizes may be 0 in a header."""
    if extra.startswith(b"\x01\x00") and len(extra) >= _EXTRA.size:
        length = _EXTRA.unpack_from(extra)[1]
        if length % 8 == 0 and _EXTRA.size + length <= len(extra):
            values = struct.unpack_from(f"<{length // 8}Q", extra, _EXTRA.size)
            if set(values) <= {0, record.length, record.header}:
                return extra[_EXTRA.size + length :]
    return extra


def _is_exact_descriptor(descriptor: bytes, flags: int, record: Record) -> bool:
    if not flags & _HAS_DESCRIPTOR:
        return not descriptor
    expected = (b"PK\x07\x08", record.crc, record.length, record.length)
    form = _DESCRIPTORS[len(descriptor) == _DESCRIPTORS[1].size]
    return len(descriptor) == form.size and form.unpack(descriptor) == expected


def _endings(archive: Archive, length: int) -> tuple[bytes, bytes]:
    count, start = len(archive.records), archive.directory_start
    wide = END64.pack(
        b"PK\x06\x06", END64.size - 12, *_MINIZ_VERSIONS, 0, 0, count, count, length, start
    )
    locator = END64_LOCATOR.pack(b"PK\x06\x07", 0, start + length, 1)
    few, near = min(count, 0xFFFF), min(start, 0xFFFFFFFF)
    end = END.pack(b"PK\x05\x06", 0, 0, few, few, length, near, 0)
    return wide + locator + end, end
