"""What the viewer reads from values: a number for each box of a tensor, and a shard's heat map."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.compare import numbers
from dcp_inspect.compare.pairing import Comparison, Pair
from dcp_inspect.compare.survey import Surveyed, survey
from dcp_inspect.compare.tally import Tally, tally_piece
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, scan
from dcp_inspect.values.source import Source


class Measure(NamedTuple):
    """Boxes that are not in `by_box` have the value `others`. None is a box that was not read."""

    by_box: dict[Box, float | None]
    others: float | None
    problem: str | None = None

    def of(self, box: Box) -> float | None:
        return self.by_box.get(box, self.others)

    @property
    def is_alarming(self) -> bool:
        return any(self.by_box.values())

    @property
    def is_complete(self) -> bool:
        return self.others is not None and None not in self.by_box.values()


def not_finite(reader: Reader, keys: Sequence[str]) -> Iterator[tuple[str, Measure]]:
    """How many values are NaN or infinite. Of several copies, the worst counts."""
    return iter(survey(reader, keys, None, lambda one: (one.key, _counts(one))))


def _counts(surveyed: Surveyed) -> Measure:
    counts: dict[Box, float | None] = {}
    for shard in surveyed.shards:
        assert shard.item is not None
        box = (shard.item.offsets, shard.item.sizes)
        if shard.tally is not None:
            counts[box] = max(counts.get(box) or 0, shard.tally.nan + shard.tally.inf)
        else:
            counts.setdefault(box, None)
    problem = next((shard.detail for shard in surveyed.shards if shard.tally is None), None)
    return Measure({box: count for box, count in counts.items() if count != 0}, 0, problem)


def differences(
    reader: Reader, other: Reader, keys: Sequence[str]
) -> Iterator[tuple[str, Measure]]:
    """The largest absolute difference from the same elements of another checkpoint."""
    comparison = Comparison(other, reader, check_dtype=False)
    return ((pair.key, _largest(comparison, pair)) for pair in comparison.run(list(keys)))


def _largest(comparison: Comparison, pair: Pair) -> Measure:
    largest: dict[Box, float | None] = {}
    for _, shard, mismatch in comparison.differing_shards(pair):
        box, gap = (shard.offsets, shard.sizes), mismatch.max_abs
        largest[box] = max(largest.get(box) or 0.0, gap if gap > 0 else math.nan, key=_badness)
    if pair.delta is not None:
        return Measure(largest, 0.0, pair.detail)
    reasons = {
        "added": "The other checkpoint has no such key.",
        "shape": f"The shape differs in the other checkpoint: {pair.detail}.",
    }
    return Measure(largest, None, reasons.get(pair.status, pair.detail))


def _badness(gap: float) -> float:
    return math.inf if math.isnan(gap) else gap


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
        return answered(next(answers)[1])


def _heat(unit: Unit[Source, tuple[str, Sequence[int]]], reading: Reading) -> Heat:
    (shard,), (key, dims) = unit.inputs, unit.detail
    grid = [min(n, MOST_CELLS) if dim in dims else 1 for dim, n in enumerate(shard.shape)]
    high, low, tally = np.full(grid, -np.inf), np.full(grid, np.inf), Tally()
    with numbers.arithmetic():
        for box, raw in numbers.pieces(shard, key, reading):
            tally = tally.plus(tally_piece(raw, shard.dtype, box))
            values = _as_floats(raw, shard.dtype)
            for extreme, cells in ((np.maximum, high), (np.minimum, low)):
                _pool(extreme, cells, values, box, shard.shape)
    pooled = np.where(
        np.isfinite(high) & np.isfinite(low), np.where(high >= -low, high, low), np.nan
    )
    ordered = pooled.transpose([*dims, *(d for d in range(len(grid)) if d not in dims)])
    return Heat(tally, ordered.reshape(grid[dims[0]] if len(dims) == 2 else 1, -1))


def _as_floats(raw: Raw, dtype: str) -> Floats:
    values = numbers.decode(raw.ravel(), dtype)
    real = np.abs(values) if values.dtype.kind == "c" else values
    return real.astype(np.float64).reshape(raw.shape)


def _pool(extreme: np.ufunc, cells: Floats, values: Floats, box: Box, shape: Sequence[int]) -> None:
    window = []
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        targets = np.arange(start, start + size) * cells.shape[dim] // shape[dim]
        values = extreme.reduceat(values, np.flatnonzero(np.diff(targets, prepend=-1)), axis=dim)
        window.append(slice(targets[0], targets[-1] + 1))
    cells[tuple(window)] = extreme(cells[tuple(window)], values)
