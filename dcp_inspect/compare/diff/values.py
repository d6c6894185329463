"""Compare the values in cells. These functions are the tasks that an executor runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dcp_inspect.compare.diff.cells import Cell
from dcp_inspect.compare.diff.delta import NO_DELTA, Delta, Tolerance, compare_piece
from dcp_inspect.compare.diff.sweep import Part, Sweep, overlap
from dcp_inspect.compare.stats import numbers
from dcp_inspect.compare.stats.survey import Trouble
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, intersect, slabs
from dcp_inspect.geometry.selection import slices_from
from dcp_inspect.storage.store import BLOCK_BYTES, Store
from dcp_inspect.values.chunk import Headers, open_chunk
from dcp_inspect.values.prefetch import Prefetch

Stores = tuple[Store, Store]
_PIECE = numbers.PIECE
_GLANCE_BYTES = 2**16
_MANY_PARTS = 3


class Job(NamedTuple):
    stores: Stores
    cells: Sequence[Cell]
    tolerance: Tolerance = Tolerance()

    @property
    def stored_bytes(self) -> int:
        return sum(cell.stored_bytes for cell in self.cells)


class Mismatch(NamedTuple):
    """Two shards that differ where they overlap."""

    a: Item
    b: Item
    box: Box
    differing: int
    max_abs: float
    first: numbers.Position | None


class Compared(NamedTuple):
    key: str
    delta: Delta | Trouble
    mismatches: list[Mismatch]


class _Sources:
    def __init__(self, job: Job, prefetch: bool) -> None:
        sides = ([cell.a for cell in job.cells], [cell.b for cell in job.cells])
        self.is_remote = any(store.is_remote for store in job.stores)
        self.fetched = [
            Prefetch(store, (i for chunks in side for c in chunks for i in c) if prefetch else ())
            for store, side in zip(job.stores, sides, strict=True)
        ]
        self.headers: tuple[Headers, Headers] = ({}, {})


def compare_cells(job: Job) -> list[Compared]:
    sources = _Sources(job, prefetch=job.stored_bytes <= 4 * BLOCK_BYTES)
    with numbers.arithmetic():
        return [_compare_cell(sources, cell, job.tolerance) for cell in job.cells]


def _compare_cell(sources: _Sources, cell: Cell, tolerance: Tolerance) -> Compared:
    totals = []
    mismatches: dict[tuple[Item, Item], Mismatch] = {}
    for a, b in cell.rounds():
        total = NO_DELTA
        found: dict[tuple[Item, Item], Mismatch] = {}
        try:
            for pair, delta in _deltas(sources, cell.box, a, b, tolerance):
                total = total.plus(delta)
                if delta.differing or delta.max_abs:
                    found[pair] = _mismatch(*pair, delta, found.get(pair))
        except (DamageError, UnsupportedError) as error:
            return Compared(cell.key, Trouble.of(error), [])
        totals.append(total)
        mismatches |= {pair: one for pair, one in found.items() if one.differing}
    worst = max(totals, key=lambda total: (total.differing, total.max_abs))
    return Compared(cell.key, worst, list(mismatches.values()))


def _mismatch(a: Item, b: Item, delta: Delta, so_far: Mismatch | None) -> Mismatch:
    if so_far:
        first = numbers.earliest(so_far.first, delta.first)
        max_abs = max(so_far.max_abs, delta.max_abs)
        return Mismatch(a, b, so_far.box, so_far.differing + delta.differing, max_abs, first)
    box = overlap((a.offsets, a.sizes), (b.offsets, b.sizes))
    assert box is not None
    return Mismatch(a, b, box, delta.differing, delta.max_abs, delta.first)


def _deltas(
    sources: _Sources,
    cell: Box,
    a: list[Item],
    b: list[Item],
    tolerance: Tolerance,
    slab_bytes: int | None = None,
) -> Iterator[tuple[tuple[Item, Item], Delta]]:
    dtypes = str(a[0].dtype), str(b[0].dtype)
    widths = [max(1, item_size(dtype)) for dtype in dtypes]
    with (
        Sweep(sources.fetched[0], sources.headers[0], a) as left,
        Sweep(sources.fetched[1], sources.headers[1], b) as right,
    ):
        local_bytes = min(BLOCK_BYTES, numbers.LOCAL_BLOCK_BYTES * max(left.abreast, right.abreast))
        slab_bytes = slab_bytes or (BLOCK_BYTES if sources.is_remote else local_bytes)
        numel = slab_bytes // max(widths)
        for slab in slabs(*cell, numel):
            parts = left.read(slab, numel * widths[0]), right.read(slab, numel * widths[1])
            for one, other, shared in _overlaps(*_joined_if_same(*parts, slab)):
                for box in slabs(*shared, _PIECE):
                    raws = _within(one, box).ravel(), _within(other, box).ravel()
                    yield (one.item, other.item), compare_piece(raws, dtypes, box, tolerance)


def _joined_if_same(
    left: list[Part], right: list[Part], slab: Box
) -> tuple[list[Part], list[Part]]:
    """Many rows against many columns make a great many pairs, which matter only if they differ."""
    if min(len(left), len(right)) < _MANY_PARTS or left[0].item.dtype != right[0].item.dtype:
        return left, right
    a, b = (
        Part(side[0].item, slab, np.empty(slab[1], side[0].values.dtype)) for side in (left, right)
    )
    for whole, side in ((a, left), (b, right)):
        for part in side:
            _within(whole, part.box)[...] = part.values
    return ([a], [b]) if np.array_equal(a.values, b.values) else (left, right)


def _overlaps(left: list[Part], right: list[Part]) -> Iterator[tuple[Part, Part, Box]]:
    if len(left) == 1:
        return ((left[0], part, part.box) for part in right)
    if len(right) == 1:
        return ((part, right[0], part.box) for part in left)
    ndim = left[0].values.ndim
    rows, columns, shared = intersect(*(Boxes.of((p.box for p in s), ndim) for s in (left, right)))
    found = zip(rows.tolist(), columns.tolist(), shared, strict=True)
    return ((left[row], right[column], box) for row, column, box in found)


def _within(part: Part, box: Box) -> Raw:
    return np.asarray(part.values[slices_from(part.box[0], box)])


def unchanged_keys(job: Job) -> list[str]:
    """The tensors that are exactly the same, found with as little reading as can be.

    A tensor's cells must all be in one job. One that cannot be read does not count as unchanged.
    """
    sources = _Sources(job, prefetch=False)
    same: dict[str, bool] = {}
    with numbers.arithmetic():
        for cell in job.cells:
            try:
                same[cell.key] = same.get(cell.key, True) and all(
                    _is_same(sources, cell.box, a, b) for a, b in cell.rounds()
                )
            except (DamageError, UnsupportedError):
                same[cell.key] = False
    return [key for key, is_same in same.items() if is_same]


def _is_same(sources: _Sources, cell: Box, a: list[Item], b: list[Item]) -> bool:
    if len(a) == len(b) == 1:
        one, other = (
            open_chunk(fetched.bytes_of(items[0]), headers, whole=False)
            for fetched, headers, items in zip(
                sources.fetched, sources.headers, (a, b), strict=True
            )
        )
        if one.crc is not None and other.crc is not None and one.spec == other.spec:
            return one.crc == other.crc
    # A weight that trains nearly always differs in its first few values.
    glance = next(_deltas(sources, cell, a, b, Tolerance(), _GLANCE_BYTES))[1]
    return not glance.differing and not any(
        delta.differing for _, delta in _deltas(sources, cell, a, b, Tolerance())
    )
