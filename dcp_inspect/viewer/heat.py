"""One shard's statistics, with its values pooled into a small grid, from one streamed read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.compare.stats import numbers
from dcp_inspect.compare.stats.tally import Tally, tally_piece
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.storage.store import Store
from dcp_inspect.values.chunk import open_chunk
from dcp_inspect.wording import quoted

Floats = NDArray[np.float64]
MOST_CELLS = 96
"""Along each side of the grid."""


@dataclass(frozen=True, eq=False)
class Heat:
    """A cell has the value of largest magnitude among its elements, or NaN if one is not finite.

    A mean or a sample would hide the lone outlier that people look at a heat map to find.
    """

    tally: Tally
    cells: Floats


def shard_heat(store: Store, item: Item, dims: Sequence[int]) -> Heat:
    """`dims` run down and across. A single one runs across. The others are pooled."""
    stored, dtype = ItemBytes(store, item), str(item.dtype)
    if dtype not in numbers.NUMERIC:
        raise stored.unsupported(f"{quoted(dtype)} does not hold one plain number per element")
    grid = [min(n, MOST_CELLS) if dim in dims else 1 for dim, n in enumerate(item.sizes)]
    high, low, tally = np.full(grid, -np.inf), np.full(grid, np.inf), Tally()
    with np.errstate(all="ignore"):
        for box, raw in numbers.pieces(open_chunk(stored, {})):
            tally = tally.plus(tally_piece(raw, dtype, box))
            values = _as_floats(raw, dtype)
            for extreme, cells in ((np.maximum, high), (np.minimum, low)):
                _pool(extreme, cells, values, box, item)
    pooled = np.where(
        np.isfinite(high) & np.isfinite(low), np.where(high >= -low, high, low), np.nan
    )
    ordered = pooled.transpose([*dims, *(d for d in range(len(grid)) if d not in dims)])
    return Heat(tally, ordered.reshape(grid[dims[0]] if len(dims) == 2 else 1, -1))


def _as_floats(raw: Raw, dtype: str) -> Floats:
    values = numbers.decode(raw.ravel(), dtype)
    real = np.abs(values) if values.dtype.kind == "c" else values
    return real.astype(np.float64).reshape(raw.shape)


def _pool(extreme: np.ufunc, cells: Floats, values: Floats, box: Box, item: Item) -> None:
    window = []
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        within = start - item.offsets[dim] + np.arange(size)
        targets = within * cells.shape[dim] // item.sizes[dim]
        values = extreme.reduceat(values, np.flatnonzero(np.diff(targets, prepend=-1)), axis=dim)
        window.append(slice(targets[0], targets[-1] + 1))
    cells[tuple(window)] = extreme(cells[tuple(window)], values)
