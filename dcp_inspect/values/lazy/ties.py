"""Which stored tensors share memory, as `torch.load` would give them.

`state_dict(lazy=True)` asks. Only `torch.save` files keep such ties: DCP stores each key by itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from dcp_inspect.formats.index import Index, Storage
from dcp_inspect.values.lazy.memory import Memory
from dcp_inspect.values.reader import Origin

_Extent = tuple[str, int, int]
"""A file, with the first byte and the end of what a tensor takes from it."""


def stored_memories(index: Index, origins: Sequence[Origin]) -> dict[str, Memory]:
    """By key. Tied tensors get the same memory, and those that partly overlap are marked."""
    if index.container is None:
        return {origin.key: Memory(None, (origin,)) for origin in origins}
    memories: dict[str, Memory] = {}
    by_placement: dict[Hashable, Memory] = {}
    extents: list[tuple[_Extent, Memory]] = []
    for origin in origins:
        placement, own_extents = _placement(index, origin.key)
        if placement not in by_placement:
            by_placement[placement] = Memory(None, (origin,))
            extents += [(extent, by_placement[placement]) for extent in own_extents]
        memories[origin.key] = by_placement[placement]
    _mark_overlaps(extents)
    return memories


def _placement(index: Index, key: str) -> tuple[Hashable, list[_Extent]]:
    """Something that is equal for keys that are the same view of the same storages."""
    if key not in index.tensors or key in index.conflicts:
        return key, []
    items = [item for item in index.items(key) if all(item.sizes)]
    if not items or any(type(item.inside) is not Storage for item in items):
        return key, []
    placement = index.tensors[key].shape, tuple(item._replace(key="") for item in items)
    extents = [(str(i.file), i.file_offset, i.file_offset + i.file_length) for i in items]
    return placement, extents


def _mark_overlaps(extents: list[tuple[_Extent, Memory]]) -> None:
    extents.sort(key=lambda pair: pair[0])
    furthest: Memory | None = None
    furthest_file, reach = "", 0
    for (file, start, end), memory in extents:
        if furthest and furthest is not memory and file == furthest_file and start < reach:
            memory.overlaps = furthest.origins[0].key
            furthest.overlaps = memory.origins[0].key
        if file != furthest_file or end > reach:
            furthest, furthest_file, reach = memory, file, end
