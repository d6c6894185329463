"""Open a chunk by comparing its edges with those of an earlier one, which was parsed in full.

Parsing is most of the cost of a chunk up to some megabytes. Archives of one shape and dtype differ
only in their values, their serialization id, and the CRCs of those two.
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
        if sums != (sums[0], *([crc32(tail[self.id])] if self.id else ())) * 2:
            return None
        return Chunk(
            source, self.spec, self.start, self.length, sums[0], big_endian=self.big_endian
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
    if template := _templates.get(form):
        if whole and source.length <= SMALL_ITEM_BYTES:
            source.hold()
        if chunk := template.match(source):
            return chunk
    chunk = open_chunk(source, headers, whole)
    if len(_misses) > _MOST_FORMS:
        _misses.clear()
        _templates.clear()
    misses = _misses[form] = _misses.get(form, 0) + 1
    # Making one costs as much as parsing: not for a form that is unique, or that seldom matches.
    if misses in (2, 4, 8) or misses % 16 == 0:
        with suppress(DamageError):
            if template := _template_of(chunk):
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
    ids = [record for name, record in archive.records.items() if name == _ID]
    varying = [slice(at := archive.start(record) - end, at + record.length) for record in ids]
    places = zip(*map(archive.crc_places, (chunk.record, *ids)), strict=True)
    fields = [slice(at - end, at - end + _CRC_BYTES) for twins in places for at in twins]
    skipped = sorted((part.start, part.stop) for part in (*varying, *fields))
    cuts = [0, *(cut for span in skipped for cut in span), len(tail)]
    if cuts != sorted(cuts) or any(a.stop > b.start for a, b in pairwise(fields)):
        return None
    lengths = [after - before for before, after in pairwise(cuts)]
    constants = struct.Struct("<" + "".join(f"{n}{'sx'[i % 2]}" for i, n in enumerate(lengths)))
    gaps = (b.start - a.stop for a, b in pairwise([slice(0), *fields]))
    sums = struct.Struct("<" + "".join(f"{gap}xI" for gap in gaps))
    place = chunk.spec, chunk.start, chunk.length, chunk.big_endian
    return _Template(
        *place, head, constants, constants.unpack(tail), sums, next(iter(varying), None)
    )
