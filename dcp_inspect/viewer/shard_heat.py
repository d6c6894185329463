"""One shard's statistics and heat map, for the viewer's "Read values"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.compare import numbers
from dcp_inspect.compare.tally import Tally, tally_piece
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, scan
from dcp_inspect.values.source import Source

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


def shard_heat(shard: Source, key: str, dims: Sequence[int]) -> Heat:
    """`dims` run down and across. A single one runs across. The others are pooled."""
    with scan(_heat, [Unit([shard], (key, dims))], "Reading", shard.nbytes) as answers:
        _, heat = next(answers)
        return answered(heat)


def _heat(unit: Unit[Source, tuple[str, Sequence[int]]], reading: Reading) -> Heat:
    shard = unit.inputs[0]
    key, dims = unit.detail
    grid = [1] * len(shard.shape)
    for dim in dims:
        grid[dim] = min(shard.shape[dim], MOST_CELLS)

    highest, lowest = np.full(grid, -np.inf), np.full(grid, np.inf)
    tally = Tally()
    with numbers.arithmetic():
        for box, raw in numbers.pieces(shard, key, reading):
            tally = tally.plus(tally_piece(raw, shard.dtype, box))
            values = _as_floats(raw, shard.dtype)
            _pool(np.maximum, highest, values, box, shard.shape)
            _pool(np.minimum, lowest, values, box, shard.shape)

    largest = np.where(highest >= -lowest, highest, lowest)
    largest = np.where(np.isfinite(highest) & np.isfinite(lowest), largest, np.nan)
    pooled_dims = [dim for dim in range(len(grid)) if dim not in dims]
    rows = grid[dims[0]] if len(dims) == 2 else 1
    return Heat(tally, largest.transpose([*dims, *pooled_dims]).reshape(rows, -1))


def _as_floats(raw: Raw, dtype: str) -> Floats:
    values = numbers.decode(raw.ravel(), dtype)
    real = np.abs(values) if values.dtype.kind == "c" else values
    return real.astype(np.float64).reshape(raw.shape)


def _pool(extreme: np.ufunc, cells: Floats, values: Floats, box: Box, shape: Sequence[int]) -> None:
    """Fold the values of one box of the shard into the cells that it meets."""
    window = []
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        cell_of_value = np.arange(start, start + size) * cells.shape[dim] // shape[dim]
        first_of_each_cell = np.flatnonzero(np.diff(cell_of_value, prepend=-1))
        values = extreme.reduceat(values, first_of_each_cell, axis=dim)
        window.append(slice(cell_of_value[0], cell_of_value[-1] + 1))
    cells[tuple(window)] = extreme(cells[tuple(window)], values)
