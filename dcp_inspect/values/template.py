"""Open a chunk by comparing its edges with those of an earlier one, which was parsed in full.

Parsing is most of the cost of a chunk up to some megabytes. Archives of one shape and dtype differ
only in their values, their serialization id, and the CRCs of those two. `Reading.chunk` opens every
chunk through `open_like_others`.
"""

from __future__ import annotations

import struct
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from dcp_inspect.errors import DamageError
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.torchzip.archive import promised_crc
from dcp_inspect.formats.torchzip.tensor_spec import TensorSpec
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.values.chunk import SMALL_ITEM_BYTES, Chunk, Headers, open_chunk

_CRC_BYTES = 4
_ID = b".data/serialization_id"
_MOST_FORMS = 1024
_MOST_EDGE_BYTES = 4096


@dataclass(frozen=True)
class _Template:
    """Of an archive whose every byte outside its values is sound. So is one that matches it."""

    spec: TensorSpec
    start: int
    length: int
    big_endian: bool
    head: bytes
    constants: struct.Struct  # unpacks, from the bytes after the values, those that never vary
    expected: tuple[bytes, ...]
    sums: struct.Struct  # unpacks the CRCs of the values and the id: descriptors, then directory
    id: slice | None

    def match(self, source: ItemBytes) -> Chunk | None:
        head, tail = edges(source, self.start, self.length)
        if head != self.head or self.constants.unpack(tail) != self.expected:
            return None
        sums = self.sums.unpack_from(tail)
        values_crc = sums[0]
        once = (values_crc, crc32(tail[self.id])) if self.id else (values_crc,)
        if sums != once + once:  # a zip records each CRC twice
            return None
        return Chunk(
            source, self.spec, self.start, self.length, values_crc, big_endian=self.big_endian
        )


# A template says only what follows from its bytes, so it holds for any checkpoint and any task.
_templates: dict[tuple[object, ...], _Template] = {}
_misses: dict[tuple[object, ...], int] = {}


def open_like_others(source: ItemBytes, headers: Headers, whole: bool) -> Chunk:
    """As `open_chunk`, but a chunk that matched a template has no `archive`."""
    item = source.item
    if item.transforms:
        return open_chunk(source, headers, whole)
    form = (item.dtype, item.sizes, item.file_length)
    template = _templates.get(form)
    if template:
        if whole and source.length <= SMALL_ITEM_BYTES:
            source.hold()
        chunk = template.match(source)
        if chunk:
            return chunk
    chunk = open_chunk(source, headers, whole)
    if len(_misses) > _MOST_FORMS:
        _misses.clear()
        _templates.clear()
    misses = _misses[form] = _misses.get(form, 0) + 1
    # Making one costs as much as parsing: not for a form that is unique, or that seldom matches.
    if misses in (2, 4, 8) or misses % 16 == 0:
        with suppress(DamageError):
            template = _template_of(chunk)
            if template:
                _templates[form] = template
    return chunk


def edges(source: ItemBytes, start: int, length: int) -> tuple[bytes, bytes]:
    """The bytes before and after the values."""
    end = start + length
    return source.read_near_edge(0, start), source.read_near_edge(end, source.length - end)


def _template_of(chunk: Chunk) -> _Template | None:
    """None if it is not laid out as torch does."""
    archive, end = chunk.archive, chunk.start + chunk.length
    if archive is None or chunk.record is None or not chunk.crc:
        return None
    if chunk.source.length - chunk.length > _MOST_EDGE_BYTES:
        return None
    promised_crc(archive)
    head, tail = edges(chunk.source, chunk.start, chunk.length)
    # What varies between archives of one form, as slices of the tail.
    id_record = archive.records.get(_ID)
    id_bytes = None
    records = [chunk.record]
    if id_record:
        id_start = archive.start(id_record) - end
        id_bytes = slice(id_start, id_start + id_record.length)
        records.append(id_record)
    places = [archive.crc_places(record) for record in records]
    in_descriptors, in_directory = zip(*places, strict=True)
    crc_fields = [slice(at - end, at - end + _CRC_BYTES) for at in in_descriptors + in_directory]
    constants = _skipping([*crc_fields, id_bytes] if id_bytes else crc_fields, len(tail))
    if constants is None or any(a.stop > b.start for a, b in pairwise(crc_fields)):
        return None
    gaps = [b.start - a.stop for a, b in pairwise([slice(0), *crc_fields])]
    return _Template(
        chunk.spec,
        chunk.start,
        chunk.length,
        chunk.big_endian,
        head,
        constants,
        expected=constants.unpack(tail),
        sums=struct.Struct("<" + "".join(f"{gap}xI" for gap in gaps)),
        id=id_bytes,
    )


def _skipping(skipped: list[slice], length: int) -> struct.Struct | None:
    """Unpacks the stretches of `length` bytes between the skipped ones. None if those overlap."""
    layout, position = "<", 0
    for part in sorted(skipped, key=lambda part: (part.start, part.stop)):
        if part.start < position or part.stop > length:
            return None
        layout += f"{part.start - position}s{part.stop - part.start}x"
        position = part.stop
    return struct.Struct(f"{layout}{length - position}s")
