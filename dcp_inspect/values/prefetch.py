"""Fetch many small items with few requests."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from dcp_inspect.errors import DamageError
from dcp_inspect.formats.index import IN_SAFETENSORS, Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.storage.store import Store
from dcp_inspect.tasks import REQUESTS_AT_ONCE

PREFETCHED_BYTES = 2**20
_MOST_BYTES = 32 * 2**20


class Prefetch:
    """Reads the small ones of `items` now: neighbours together, and remote files at the same time.

    Damage is not raised here, but when an item is used.
    """

    def __init__(self, store: Store, items: Iterable[Item]) -> None:
        self._store = store
        self._held: dict[tuple[str | None, int, int], memoryview] = {}
        by_file: dict[str, set[tuple[int, int]]] = {}
        room = _MOST_BYTES
        for item in items:
            small = 0 < item.file_length <= min(room, PREFETCHED_BYTES) and item.file_offset >= 0
            is_all = item.inside is None or item.fills_storage
            if small and is_all and item.file is not None and IN_SAFETENSORS not in item.transforms:
                room -= item.file_length
                by_file.setdefault(item.file, set()).add((item.file_offset, item.file_length))
        if store.is_remote and len(by_file) > 1:
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                list(pool.map(self._fetch, by_file, by_file.values()))
        else:
            for file, ranges in by_file.items():
                self._fetch(file, ranges)

    def bytes_of(self, item: Item) -> ItemBytes:
        """Any item, fetched ahead or not."""
        held = self._held.get((item.file, item.file_offset, item.file_length))
        return ItemBytes(self._store, item, None if IN_SAFETENSORS in item.transforms else held)

    def _fetch(self, file: str, ranges: set[tuple[int, int]]) -> None:
        spans: list[list[int]] = []
        members: list[list[tuple[int, int]]] = []
        for start, length in sorted(ranges):
            # A gap is read through only if it is no larger than the item after it.
            if not spans or start - spans[-1][1] > min(length, self._store.gap_bytes):
                spans.append([start, start])
                members.append([])
            spans[-1][1] = max(spans[-1][1], start + length)
            members[-1].append((start, length))
        try:
            parts = self._store.read_ranges(file, [(start, end - start) for start, end in spans])
        except DamageError:
            return
        for (first, _), part, inside in zip(spans, parts, members, strict=True):
            for start, length in inside:
                if start - first + length <= len(part):
                    self._held[file, start, length] = memoryview(part)[start - first :][:length]
