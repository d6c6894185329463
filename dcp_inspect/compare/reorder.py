"""Find out whether one tensor is another with its blocks reordered along a dimension.

Each slice along each dimension gets a 64-bit fingerprint. It is a sum over the slice's elements,
so it can be taken chunk by chunk, whatever the layout. `diff` calls `find_reordering` for a tensor
that differs but keeps its norm.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.compare import numbers
from dcp_inspect.compare.copies import first_copy
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit
from dcp_inspect.values.source import Source

Hashes = NDArray[np.uint64]

MAX_SLICES = 2**20
MAX_BLOCKS = 4096
_MAX_TIES = 16


class Reordering(NamedTuple):
    """b is `torch.cat([a.split(sizes, dim)[i] for i in order], dim)`.

    Both are None past MAX_BLOCKS.
    """

    dim: int
    sizes: tuple[int, ...] | None
    order: tuple[int, ...] | None

    @property
    def text(self) -> str:
        def listed(values: tuple[int, ...]) -> str:
            return ", ".join(map(str, values[:16])) + (", …" if len(values) > 16 else "")

        text = f"Same values, blocks reordered along dim {self.dim}"
        if self.sizes is None or self.order is None:
            return f"{text}: too many blocks to list."
        alike = len(set(self.sizes)) == 1
        sizes = f"{self.sizes[0]} each" if alike else f"sizes {listed(self.sizes)}"
        blocks = f"{len(self.order):,} blocks ({sizes})"
        return f"{text}: b holds a's {blocks} in the order {listed(self.order)}."


def find_reordering(unit: Unit[Source, str], reading: Reading) -> Reordering | None:
    dims = [dim for dim, size in enumerate(unit.inputs[0].shape) if 1 < size <= MAX_SLICES]
    if not dims:
        return None
    with numbers.arithmetic():
        a, b = (_fingerprints(source, unit.detail, dims, reading) for source in unit.inputs)
    for dim in dims:
        if not np.array_equal(a[dim], b[dim]) and np.array_equal(np.sort(a[dim]), np.sort(b[dim])):
            return _blocks(dim, _runs(a[dim], b[dim]))
    return None


def _fingerprints(source: Source, key: str, dims: list[int], reading: Reading) -> dict[int, Hashes]:
    fingerprints = {dim: np.zeros(source.shape[dim], np.uint64) for dim in dims}
    for box, raw in numbers.pieces(first_copy(source, reading), key, reading):
        hashes = _value_hashes(raw, source.dtype)
        for dim, totals in fingerprints.items():
            start = box[0][dim]
            totals[start : start + box[1][dim]] += _slice_sums(hashes, box, dim)
    return fingerprints


def _value_hashes(raw: Raw, dtype: str) -> Hashes:
    """The same for equal numbers of any dtype, for both zeros, and for every NaN."""
    values = numbers.decode(raw.ravel(), dtype)
    rest: numbers.Numbers | None = None
    if values.dtype.kind == "c":
        values, rest = values.real, values.imag
    elif numbers.is_long(values):
        high, low = numbers.split_long(values)
        values, rest = high + low, (high - (high + low)) + low
    bits = _bits(values) if rest is None else _bits(values) + _mixed(_bits(rest))
    return _mixed(bits).reshape(raw.shape)


def _bits(values: numbers.Numbers) -> Hashes:
    wide = np.add(values, 0.0, dtype=np.float64)
    wide[np.isnan(wide)] = np.nan
    return wide.view(np.uint64)


def _mixed(bits: Hashes) -> Hashes:
    """SplitMix64's finalizer, in place. It maps 0 to 0."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def _slice_sums(hashes: Hashes, box: Box, kept: int) -> Hashes:
    """Sum out the other dimensions, with a weight for each position, so that order counts."""
    for dim in reversed(range(hashes.ndim)):
        if dim != kept:
            positions = np.arange(box[0][dim], box[0][dim] + box[1][dim], dtype=np.uint64)
            weights = _mixed(positions + np.uint64((dim + 1) << 57)) | np.uint64(1)
            hashes = np.moveaxis(hashes, dim, -1) @ weights
    return hashes


def _runs(a: Hashes, b: Hashes) -> list[tuple[int, int]] | None:
    """b as (start, length) runs of a. Among equal slices, the longest run wins."""
    by_value = np.argsort(a, kind="stable")
    ordered, free = a[by_value], np.ones(len(a), bool)
    runs: list[tuple[int, int]] = []
    at = 0
    while at < len(b):
        if len(runs) == MAX_BLOCKS:
            return None
        ties = by_value[ordered.searchsorted(b[at]) : ordered.searchsorted(b[at], "right")]
        ties = ties[free[ties]]
        # Within a stretch of equal slices, a block likely starts where the stretch does.
        starts = ties[np.append(True, np.diff(ties) > 1)][:_MAX_TIES].tolist()
        options = [(start, _run_length(a[start:], free[start:], b[at:])) for start in starts]
        start, length = max(options, key=lambda run: run[1])
        free[start : start + length] = False
        runs.append((start, length))
        at += length
    return runs


def _run_length(a: Hashes, free: NDArray[np.bool_], b: Hashes) -> int:
    """How many slices agree from the start. The window grows, so that a short run costs little."""
    most, window = min(len(a), len(b)), 64
    while True:
        end = min(most, window)
        fits = (a[:end] == b[:end]) & free[:end]
        if not fits.all():
            return int(fits.argmin())
        if end == most:
            return most
        window *= 4


def _blocks(dim: int, runs: list[tuple[int, int]] | None) -> Reordering:
    if runs is None:
        return Reordering(dim, None, None)
    blocks_of_a = sorted(runs)
    numbers_in_a = {run: number for number, run in enumerate(blocks_of_a)}
    sizes = tuple(length for _, length in blocks_of_a)
    return Reordering(dim, sizes, tuple(numbers_in_a[run] for run in runs))
