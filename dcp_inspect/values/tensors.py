"""Put a tensor, or a selection of it, together from its chunks."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from dcp_inspect.formats.index import Index, Item
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values.replicas import preferred
from dcp_inspect.values.stored import (
    _require_covered,
    _require_in_bounds,
    _require_known_shape,
    require_agreed,
)


@dataclass(frozen=True)
class Piece:
    """One part of the output, and the stored copies that can each fill it."""

    copies: tuple[Item, ...]
    part: Box
    within: Selection

    @property
    def is_whole(self) -> bool:
        return self.within.counts == self.copies[0].sizes


@dataclass(frozen=True)
class Assembly:
    """All that a read needs from the index. It is small, and can be sent to a worker."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]


def plan_read(
    index: Index, key: str, selection: Selection | None = None, rank: int | None = None
) -> Assembly:
    """Raises unless the chunks cover the selection exactly once. `rank` chooses among copies."""
    tensor = index.tensor(key)
    require_agreed(index, key)
    if selection is None:
        _require_known_shape(index, tensor)
        selection = Selection.whole(tensor.shape)
        if len(tensor.chunks) == 1 and tensor.chunks.box(0) == (selection.starts, tensor.shape):
            only = Piece(
                (index.chunk_item(tensor, 0),), (selection.starts, tensor.shape), selection
            )
            return Assembly(key, tensor.dtype, tensor.shape, (only,) if tensor.numel else ())
    parts = selection.project(tensor.chunks)
    rows = np.flatnonzero((parts.sizes > 0).all(axis=1)).tolist()
    found = zip((index.chunk_item(tensor, row) for row in rows), parts[rows], strict=True)
    pieces = []
    for (offsets, sizes), group in groupby(found, lambda pair: (pair[0].offsets, pair[0].sizes)):
        copies, (part, *_) = zip(*group, strict=True)
        _require_in_bounds(tensor, offsets, sizes)
        pieces.append(Piece(preferred(copies, rank), part, selection.within(part, offsets)))
    _require_covered(index, tensor, selection, [piece.part for piece in pieces])
    return Assembly(key, tensor.dtype, selection.counts, tuple(pieces))
