"""Parses and verifies the zip that `torch.save` writes, through an item's byte range.

Reads use `Archive` to find a record's bytes. A deep check also calls `promised_crc`, which verifies
all that lies around them. `zipfile` would take several times as long for each item, and does not
say where a record's bytes are.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from dcp_inspect import limits
from dcp_inspect.errors import DamageError
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.torchzip.zip_records import (
    ALIGNMENT,
    CRC_IN_DESCRIPTOR,
    CRC_IN_DIRECTORY_ENTRY,
    DESCRIPTOR,
    DESCRIPTOR64,
    DESCRIPTOR_MARK,
    DIRECTORY_ENTRY,
    DIRECTORY_ENTRY_MARK,
    END,
    END64,
    END64_LOCATOR_MARK,
    END64_MARK,
    END_MARK,
    ENDING_BYTES,
    EXTRA_HEAD,
    HAS_DESCRIPTOR,
    IN_ZIP64,
    LOCAL_HEADER,
    LOCAL_HEADER_MARK,
    ending,
    padding_field,
)
from dcp_inspect.storage.checksums import crc32, joined_crc
from dcp_inspect.wording import byte_size, quoted

_SMALL_RECORD_BYTES = 8192
_REFUSED_FLAGS = 0x2061  # the three kinds of encryption, and patched data
_ZIP64_FIELD = b"\x01\x00"


class Record(NamedTuple):
    name: bytes  # with the archive's folder
    header: int  # the position of its local header
    length: int
    crc: int


class _DirectoryEntry(NamedTuple):
    """The fields of `DIRECTORY_ENTRY`."""

    mark: bytes
    made_by: int
    version_needed: int
    flags: int
    method: int
    time: int
    date: int
    crc: int
    stored_length: int
    length: int
    name_length: int
    extra_length: int
    comment_length: int
    disk: int
    internal_attributes: int
    external_attributes: int
    header: int


class Archive:
    """`records` is keyed by names without the archive's folder: b"data.pkl", b"data/0"."""

    def __init__(self, source: ItemBytes) -> None:
        self.source = source
        try:
            self.directory_start, length, count = self._find_directory()
            self.records = self._records(source.read_near_edge(self.directory_start, length), count)
        except struct.error:
            raise source.damage("its zip directory is cut short") from None
        # After set_crc32_options(False), every CRC is 0.
        self.has_crcs = any(record.crc for record in self.records.values())

    def record(self, name: bytes) -> Record:
        if name not in self.records:
            raise self.source.damage(f"its archive has no record {quoted(name.decode('latin-1'))}")
        return self.records[name]

    def storage(self, name: str) -> Record:
        return self.record(b"data/" + name.encode("utf-8", "replace"))

    def start(self, record: Record) -> int:
        """Where a record's bytes begin."""
        header = self.source.read_near_edge(record.header, LOCAL_HEADER.size + len(record.name))
        signature, *_, name_length, extra_length = LOCAL_HEADER.unpack_from(header)
        named = name_length == len(record.name) and header.endswith(record.name)
        start: int = record.header + len(header) + extra_length
        fits = start + record.length <= self.directory_start
        if signature != LOCAL_HEADER_MARK or not named or not fits:
            raise self.source.damage("a zip header does not match the zip directory")
        return start

    def starts(self) -> dict[bytes, int]:
        """Where each record's bytes begin, by its whole name.

        Reading every header of a large file would be slow. torch aligns the bytes and puts only a
        descriptor after them, so their start follows from where the next record begins. The first
        record's header is always read, to see whether this holds for the archive.
        """
        records = sorted(self.records.values(), key=lambda record: record.header)
        ends = [*(record.header for record in records[1:]), self.directory_start]
        starts = {}
        is_aligned = False
        for number, (record, end) in enumerate(zip(records, ends, strict=True)):
            aligned_start = _aligned_start(record, end)
            if is_aligned and aligned_start is not None:
                starts[record.name] = aligned_start
            else:
                starts[record.name] = self.start(record)
            if number == 0:
                is_aligned = aligned_start == starts[record.name]
        return starts

    def read(self, name: bytes) -> bytes:
        """A whole record, verified."""
        record = self.record(name)
        data = self.source.read_near_edge(self.start(record), record.length)
        self.verify(record, crc32(data))
        return data

    def verify(self, record: Record, crc: int) -> None:
        if self.has_crcs and crc != record.crc:
            raise wrong_crc(self.source, crc, record.crc)

    def crc_places(self, record: Record) -> tuple[int, int]:
        """Where a record's CRC is written: in its data descriptor, and in the directory."""
        start = self.directory_start
        directory = self.source.read_near_edge(start, self.source.length - start)
        entry = start + directory.index(record.name) - DIRECTORY_ENTRY.size
        descriptor = self.start(record) + record.length
        return descriptor + CRC_IN_DESCRIPTOR, entry + CRC_IN_DIRECTORY_ENTRY

    def is_big_endian(self) -> bool:
        record = self.records.get(b"byteorder")
        if record is None or record.length == len("little"):  # which spares a read
            return False
        return self.read(b"byteorder") == b"big"

    def _find_directory(self) -> tuple[int, int, int]:
        """The directory's start, its length in bytes, and its number of records."""
        source = self.source
        tail_length = min(source.length, ENDING_BYTES)
        tail = source.read_near_edge(source.length - tail_length, tail_length)
        if len(tail) < END.size or not tail.startswith(END_MARK, len(tail) - END.size):
            begins = source.read_near_edge(0, min(4, source.length)) == LOCAL_HEADER_MARK
            raise source.damage(
                "the archive there does not end where the metadata says: its end is damaged, or "
                "the file is from another save"
                if begins
                else "there is no torch.save archive where the metadata says: the file is damaged, "
                "or is from another save",
                "item-mismatch",
            )
        count, length, start = END.unpack_from(tail, len(tail) - END.size)[4:7]
        end = source.length - END.size
        if tail.startswith(END64_MARK) and tail.startswith(END64_LOCATOR_MARK, END64.size):
            count, length, start = END64.unpack_from(tail)[7:]
            end = source.length - len(tail)
        if start + length != end:
            raise source.damage("its zip directory is not where its end record says")
        if length > limits.HEADER_BYTES:
            raise source.unsupported(
                f"its zip directory is past the limit of {byte_size(limits.HEADER_BYTES)}"
            )
        return start, length, count

    def _records(self, directory: bytes, count: int) -> dict[bytes, Record]:
        records = {}
        at = 0
        while at < len(directory):
            # This runs for every item that is read, so it makes no `_DirectoryEntry`.
            fields = DIRECTORY_ENTRY.unpack_from(directory, at)
            mark, method, header = fields[0], fields[4], fields[16]
            crc, stored, length, name_length, extra_length, comment_length = fields[7:13]
            name_end = at + DIRECTORY_ENTRY.size + name_length
            name = directory[at + DIRECTORY_ENTRY.size : name_end]
            if IN_ZIP64 in (length, stored, header):
                extra = directory[name_end : name_end + extra_length]
                length, stored, header = _widened(extra, (length, stored, header))
            if mark != DIRECTORY_ENTRY_MARK or method != 0 or stored != length:
                raise self.source.damage(
                    "its zip directory is corrupt, or was not written by torch"
                )
            records[name.partition(b"/")[2]] = Record(name, header, length, crc)
            at = name_end + extra_length + comment_length
        if len(records) != count:
            raise self.source.damage("its zip directory has another number of records than it says")
        return records


def _aligned_start(record: Record, end: int) -> int | None:
    """Where the bytes begin if torch wrote this record, which with its descriptor ends at `end`."""
    name_end = record.header + LOCAL_HEADER.size + len(record.name)
    for descriptor in (DESCRIPTOR, DESCRIPTOR64):
        start = end - descriptor.size - record.length
        if start % ALIGNMENT == 0 and name_end < start < name_end + 2 * ALIGNMENT:
            return start
    return None


def wrong_crc(source: ItemBytes, found: int, recorded: int) -> DamageError:
    reason = f"its bytes have the CRC-32 {found:08x}, but {recorded:08x} was recorded"
    return source.damage(reason, "checksum-mismatch")


def _widened(extra: bytes, values: tuple[int, ...]) -> list[int]:
    """Replace the values that overflowed 32 bits with those in the zip64 extra field."""
    at = 0
    while True:
        kind, length = EXTRA_HEAD.unpack_from(extra, at)
        at += EXTRA_HEAD.size
        if kind == _ZIP64_FIELD:
            break
        at += length
    wide = iter(struct.unpack_from(f"<{values.count(IN_ZIP64)}Q", extra, at))
    return [next(wide) if value == IN_ZIP64 else value for value in values]


def promised_crc(archive: Archive) -> int:
    """The CRC-32 of the whole item, provided that its large records match their own CRCs.

    Those records are not read. This raises for damage to any other byte: headers, padding,
    directory and end. A zip stores most fields twice, so they are compared with each other. The
    rest are constants that every torch release from 1.13 on writes.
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
    if any(map(_has_torch_padding, headers, records)):
        _require_exact(archive, records, headers, descriptors, rest[len(descriptors[-1]) :])
    _require_loadable(archive, headers)
    return crc32(rest, crc)


def _has_torch_padding(header: bytes, record: Record) -> bool:
    return b"FB" in header[LOCAL_HEADER.size + len(record.name) :]


def _require_loadable(archive: Archive, headers: list[bytes]) -> None:
    """Raise for what torch's reader refuses although the zip agrees with itself.

    Both copies of a field can be wrong alike: compression stores them once, and zips get repacked.
    """
    damage = archive.source.damage
    if b".data/version" not in archive.records:
        archive.record(b"version")  # raises if it is absent too
    names = [record.name for record in archive.records.values()]
    if len({name.partition(b"/")[0] for name in names}) > 1:
        raise damage("its zip records are not all in one folder")
    if any(name.decode("utf-8", "ignore").encode() != name for name in names):
        raise damage("the name of a zip record is no text")
    for header in headers:
        _, _, flags, *_ = LOCAL_HEADER.unpack_from(header)
        if flags & _REFUSED_FLAGS:
            raise damage("its zip records are marked as encrypted or patched")


def _between(archive: Archive, start: int, next_header: int, end: int) -> bytes:
    """The bytes from the end of a record to `end`. Only a descriptor may precede the header."""
    if not 0 <= next_header - start <= DESCRIPTOR64.size:
        raise archive.source.damage("its zip records do not follow one another")
    return archive.source.read_near_edge(start, end - start)


def _require_exact(
    archive: Archive,
    records: list[Record],
    headers: list[bytes],
    descriptors: list[bytes],
    tail: bytes,
) -> None:
    """Raise unless every byte around the records is as torch would have written it.

    `descriptors` has the bytes before each header and before the directory, so the first is empty.
    """
    damage = archive.source.damage
    entries = list(_entries(tail, len(records)))
    first_entry, _, _ = entries[0]
    _, _, directory_length = entries[-1]
    for (entry, extra, _), record, header, descriptor in zip(
        entries, records, headers, descriptors[1:], strict=True
    ):
        if not _is_exact_entry(entry, extra, first_entry, record):
            raise damage("its zip directory is corrupt")
        if descriptors[0] or not _is_exact_header(header, entry, record):
            raise damage("a zip header is corrupt")
        if not _is_exact_descriptor(descriptor, entry.flags, record):
            raise damage("a zip data descriptor does not match the zip directory")
    if tail[directory_length:] not in _endings(archive, directory_length):
        raise damage("its zip end record is corrupt")


def _entries(directory: bytes, count: int) -> Iterator[tuple[_DirectoryEntry, bytes, int]]:
    """Each entry, its extra field, and where it ends."""
    at = 0
    for _ in range(count):
        entry = _DirectoryEntry._make(DIRECTORY_ENTRY.unpack_from(directory, at))
        extra_start = at + DIRECTORY_ENTRY.size + entry.name_length
        extra_end = extra_start + entry.extra_length
        at = extra_end + entry.comment_length
        yield entry, directory[extra_start:extra_end], at


def _is_exact_entry(
    entry: _DirectoryEntry, extra: bytes, first: _DirectoryEntry, record: Record
) -> bool:
    if entry.made_by != first.made_by or entry.external_attributes != first.external_attributes:
        return False
    if entry.comment_length or entry.disk or entry.internal_attributes:
        return False
    return _after_zip64(extra, record) == b""


def _is_exact_header(header: bytes, entry: _DirectoryEntry, record: Record) -> bool:
    """Whether a local header repeats its directory entry, and has torch's padding."""
    expected = (entry.version_needed, entry.flags, entry.method, entry.time, entry.date)
    if entry.flags & HAS_DESCRIPTOR:  # the CRC and the lengths are then in the descriptor
        crc_and_lengths = (0, 0, 0)
    else:
        crc_and_lengths = (entry.crc, entry.stored_length, entry.length)
    if LOCAL_HEADER.unpack_from(header)[1:9] != expected + crc_and_lengths:
        return False
    padding = _after_zip64(header[LOCAL_HEADER.size + len(record.name) :], record)
    length = len(padding) - EXTRA_HEAD.size
    return length >= 0 and padding == padding_field(length)


def _after_zip64(extra: bytes, record: Record) -> bytes:
    """An extra field without its zip64 block, if that is right. Sizes may be 0 in a header."""
    if extra.startswith(_ZIP64_FIELD) and len(extra) >= EXTRA_HEAD.size:
        length = EXTRA_HEAD.unpack_from(extra)[1]
        if length % 8 == 0 and EXTRA_HEAD.size + length <= len(extra):
            values = struct.unpack_from(f"<{length // 8}Q", extra, EXTRA_HEAD.size)
            if set(values) <= {0, record.length, record.header}:
                return extra[EXTRA_HEAD.size + length :]
    return extra


def _is_exact_descriptor(descriptor: bytes, flags: int, record: Record) -> bool:
    if not flags & HAS_DESCRIPTOR:
        return not descriptor
    expected = (DESCRIPTOR_MARK, record.crc, record.length, record.length)
    form = DESCRIPTOR64 if len(descriptor) == DESCRIPTOR64.size else DESCRIPTOR
    return len(descriptor) == form.size and form.unpack(descriptor) == expected


def _endings(archive: Archive, length: int) -> tuple[bytes, bytes]:
    """The two endings that are right: with the zip64 records, and without."""
    whole = ending(len(archive.records), archive.directory_start, length)
    return whole, whole[-END.size :]
