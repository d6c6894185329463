"""Verify a small chunk by comparing it with one of the same shape that was verified in full.

Such archives differ only in their values, their serialization id, and the CRCs of those two.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from itertools import pairwise

from dcp_inspect.formats.torchzip.archive import DIRECTORY_ENTRY, Archive, Record
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.values.chunk import Chunk

_CRC_IN_DESCRIPTOR, _CRC_IN_ENTRY, _CRC_BYTES = 4, 16, 4
_ID = b".data/serialization_id"


@dataclass(frozen=True)
class Template:
    constants: struct.Struct  # unpacks the bytes that every such archive has
    expected: tuple[bytes, ...]
    sums: struct.Struct  # unpacks the CRCs of `varying`, from the descriptors, then the directory
    varying: tuple[slice, ...]  # the values come first

    def match(self, data: bytes | memoryview) -> int | None:
        """The CRC-32 of the values, if the item is sound."""
        if self.constants.unpack(data) != self.expected:
            return None
        view = memoryview(data)
        crcs = tuple([crc32(view[part]) for part in self.varying])
        return crcs[0] if self.sums.unpack_from(data) == crcs * 2 else None


def template_of(chunk: Chunk) -> Template | None:
    """From a verified chunk that is held in memory. None if it is not laid out as torch does."""
    archive, data = chunk.archive, chunk.source.held
    if archive is None or data is None or chunk.record is None or not chunk.crc:
        return None
    records = [chunk.record, *filter(None, [archive.records.get(_ID)])]
    varying = tuple(slice(at := archive.start(record), at + record.length) for record in records)
    places = [crc_places(archive, record) for record in records]
    fields = [slice(at, at + _CRC_BYTES) for twins in zip(*places, strict=True) for at in twins]
    skipped = sorted((part.start, part.stop) for part in (*varying, *fields))
    edges = [0, *(edge for span in skipped for edge in span), len(data)]
    if edges != sorted(edges) or any(a.stop > b.start for a, b in pairwise(fields)):
        return None
    lengths = [after - before for before, after in pairwise(edges)]
    constants = struct.Struct("<" + "".join(f"{n}{'sx'[i % 2]}" for i, n in enumerate(lengths)))
    gaps = (b.start - a.stop for a, b in pairwise([slice(0), *fields]))
    sums = struct.Struct("<" + "".join(f"{gap}xI" for gap in gaps))
    return Template(constants, constants.unpack(data), sums, varying)


def crc_places(archive: Archive, record: Record) -> tuple[int, int]:
    """Where an item has a record's CRC: in its data descriptor, and in the directory."""
    source, start = archive.source, archive.directory_start
    directory = source.read_near_edge(start, source.length - start)
    entry = start + directory.index(record.name) - DIRECTORY_ENTRY.size
    return archive.start(record) + record.length + _CRC_IN_DESCRIPTOR, entry + _CRC_IN_ENTRY
