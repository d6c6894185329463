"""Read the small items of a batch whole, and neighbours together. `Reading` makes one of these."""

from __future__ import annotations

from collections.abc import Iterable

from dcp_inspect.errors import DamageError
from dcp_inspect.formats.index import IN_SAFETENSORS, Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.storage.store import Range, Store, joined_ranges

PREFETCHED_BYTES = 2**18
"""A larger item is quicker to read when it is used, straight to where its values go."""

_MOST_BYTES = 32 * 2**20


def is_small(item: Item) -> bool:
    """Whether the item is a short stretch of a file that holds all that is needed to read it."""
    if not 0 < item.file_length <= PREFETCHED_BYTES or item.file_offset < 0 or item.file is None:
        return False
    return IN_SAFETENSORS not in item.transforms and (item.inside is None or item.fills_storage)


class Prefetch:
    """Reads the small ones of `items` now. Damage is not raised here, but when an item is used."""

    def __init__(self, store: Store, items: Iterable[Item]) -> None:
        self._store = store
        self._held: dict[tuple[str | None, int, int], memoryview] = {}
        by_file: dict[str, set[Range]] = {}
        room = _MOST_BYTES
        for item in items:
            if is_small(item) and item.file_length <= room:
                room -= item.file_length
                by_file.setdefault(str(item.file), set()).add((item.file_offset, item.file_length))
        for file, ranges in by_file.items():
            self._fetch(file, ranges)

    def bytes_of(self, item: Item) -> ItemBytes:
        """Any item, fetched ahead or not."""
        held = self._held.get((item.file, item.file_offset, item.file_length))
        return ItemBytes(self._store, item, None if IN_SAFETENSORS in item.transforms else held)

    def _fetch(self, file: str, ranges: set[Range]) -> None:
        reads = joined_ranges(ranges, self._store.gap_bytes)
        try:
            parts = self._store.read_ranges(file, [read for read, _ in reads])
        except DamageError:
            return
        for ((first, _), members), part in zip(reads, parts, strict=True):
            for start, length in members:
                if start - first + length <= len(part):
                    self._held[file, start, length] = memoryview(part)[start - first :][:length]
