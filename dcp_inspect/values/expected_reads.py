"""Which bytes of remote files a unit of work will read, so that `scan` can fetch them ahead.

These are estimates from the metadata: an item's own header, which says exactly where its values
lie, has not been read yet. A wrong estimate costs time, and changes no result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import IN_SAFETENSORS, Embedded, Unreadable
from dcp_inspect.formats.item_bytes import EDGE_BYTES, is_encoded
from dcp_inspect.formats.torchzip.tensor_spec import row_major_strides
from dcp_inspect.geometry.selection import span
from dcp_inspect.storage.read_ahead import ExpectedRead
from dcp_inspect.storage.store import Range, stays_inside
from dcp_inspect.values.reading import StoredItem
from dcp_inspect.values.source import Source
from dcp_inspect.values.stored import Replicated, Shard

# The estimate is a little wider than the values. For a small slice, that would be most of it.
_LEAST_SLICE_BYTES = 2**18


def reads_of_source(
    source: Source, must_verify: Callable[[StoredItem], bool]
) -> Iterator[ExpectedRead]:
    for part in source.within():
        copies = part.copies if isinstance(part, Replicated) else [part]
        for shard in copies:
            if isinstance(shard, Shard):
                yield from _reads_of_shard(shard, must_verify(shard.stored))


def all_of(stored: StoredItem) -> list[ExpectedRead]:
    return _in_item(stored, [(0, stored.item.file_length)])


def edges_of(stored: StoredItem) -> list[ExpectedRead]:
    """An archive's description and its directory. Bare values have neither."""
    length = stored.item.file_length
    if stored.item.transforms:
        return []
    if length <= 2 * EDGE_BYTES:
        return all_of(stored)
    return _in_item(stored, [(0, EDGE_BYTES), (length - EDGE_BYTES, EDGE_BYTES)])


def _reads_of_shard(shard: Shard, is_verified: bool) -> list[ExpectedRead]:
    item, selection = shard.stored.item, shard.selection
    if shard.is_whole or is_encoded(item):
        return all_of(shard.stored)
    width = item_size(shard.dtype)
    strides = row_major_strides(item.sizes)
    steps = [stride * step for stride, step in zip(strides, selection.steps, strict=True)]
    first = sum(stride * start for stride, start in zip(strides, selection.starts, strict=True))
    spanned_bytes = span(selection.counts, steps) * width
    # The gaps of a scattered slice are read only when a checksum needs them.
    is_read_through = is_verified or spanned_bytes <= 2 * shard.nbytes
    framing_bytes = item.file_length - prod(item.sizes) * width
    is_plain_layout = 0 <= framing_bytes <= 4 * EDGE_BYTES
    if not is_read_through or not is_plain_layout or spanned_bytes < _LEAST_SLICE_BYTES:
        return edges_of(shard.stored)
    values = _in_item(shard.stored, [(first * width, spanned_bytes + framing_bytes)])
    return edges_of(shard.stored) + values


def _in_item(stored: StoredItem, ranges: list[Range]) -> list[ExpectedRead]:
    item, store = stored.item, stored.snapshot.store
    if not store.reads_concurrently or not _lies_where_it_says(stored):
        return []
    file = str(item.file)
    return [ExpectedRead(store, file, item.file_offset + at, length) for at, length in ranges]


def _lies_where_it_says(stored: StoredItem) -> bool:
    """Damaged metadata may ask for any range. Such an item fails when it is used, not here."""
    item = stored.item
    if item.file is None or stored.listed is None or not stays_inside(item.file):
        return False
    if IN_SAFETENSORS in item.transforms or type(item.inside) in (Embedded, Unreadable):
        return False
    return 0 <= item.file_offset <= item.file_offset + item.file_length <= stored.listed.size
