"""Many boxes at once, held in arrays: where they intersect, and what they leave uncovered.

A box is a rectangular part of a tensor. The index holds a tensor's chunks as `Boxes`. Reads use
`clip` and `intersect` to find the chunks that they need, and checks use `coverage`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Box = tuple[tuple[int, ...], tuple[int, ...]]
"""(offsets, sizes)"""


_Count = TypeVar("_Count", int, Ints)
_PAIRS_WORTH_A_CUT = 4096  # fewer pairs of boxes than this are simply all compared


@dataclass(frozen=True, eq=False)
class Boxes:
    """`offsets` and `sizes` both have the shape (boxes, dimensions)."""

    offsets: Ints
    sizes: Ints

    @staticmethod
    def of(boxes: Iterable[tuple[Sequence[int], Sequence[int]]], ndim: int) -> Boxes:
        rows = list(boxes)
        table = np.array(rows, np.int64).reshape(len(rows), 2, ndim)
        return Boxes(table[:, 0], table[:, 1])

    @staticmethod
    def whole(shape: Sequence[int]) -> Boxes:
        return Boxes.of([([0] * len(shape), shape)], len(shape))

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, rows: Any) -> Boxes:
        """Select by a slice, a mask or an array of rows."""
        return Boxes(self.offsets[rows], self.sizes[rows])

    def __iter__(self) -> Iterator[Box]:
        return zip(map(tuple, self.offsets.tolist()), map(tuple, self.sizes.tolist()), strict=True)

    def box(self, row: int) -> Box:
        return tuple(self.offsets[row].tolist()), tuple(self.sizes[row].tolist())

    @property
    def ndim(self) -> int:
        return int(self.offsets.shape[1])

    @property
    def ends(self) -> Ints:
        return self.offsets + self.sizes

    @property
    def numel(self) -> Ints:
        volumes: Ints = self.sizes.prod(axis=1)
        return volumes

    @property
    def signature(self) -> tuple[bytes, bytes]:
        """Equal for equal boxes with as many dimensions, and hashable."""
        return self.offsets.tobytes(), self.sizes.tobytes()

    def distinct(self) -> Ints:
        """The first row of each different box, in row order."""
        # The column of zeros gives `lexsort` a key even if the boxes have no dimensions.
        table = np.hstack([self.offsets, self.sizes, np.zeros((len(self), 1), np.int64)])
        order = np.lexsort(table.T)
        first = np.ones(len(self), bool)
        first[1:] = (table[order[1:]] != table[order[:-1]]).any(axis=1)
        return np.sort(order[first])


def clip(boxes: Boxes, offsets: Sequence[int], sizes: Sequence[int]) -> tuple[Ints, Boxes]:
    """The rows that share an element with one box, and the shared parts."""
    start = np.array(offsets, np.int64)
    low = np.maximum(boxes.offsets, start)
    high = np.minimum(boxes.ends, start + np.array(sizes, np.int64))
    rows = np.flatnonzero((low < high).all(axis=1))
    return rows, Boxes(low[rows], (high - low)[rows])


def intersect(first: Boxes, second: Boxes) -> tuple[Ints, Ints, Boxes]:
    """Every pair that shares an element: rows of `first`, rows of `second` and the shared parts.

    Sorted by the row of `first`. Space is halved until few pairs are left to try, so the cost
    follows the number of boxes and of results, whichever dimensions are sharded.
    """
    first_ends, second_ends = first.ends, second.ends
    found = [(np.empty(0, np.int64), np.empty(0, np.int64))]
    # Each region of space that is still to do: the rows of both sides in it, and its lower corner.
    no_floor = np.full(first.ndim, np.iinfo(np.int64).min)
    pending = [(_nonempty_rows(first), _nonempty_rows(second), no_floor)]
    while pending:
        left, right, floor = pending.pop()
        left_starts, left_ends = first.offsets[left], first_ends[left]
        right_starts, right_ends = second.offsets[right], second_ends[right]
        cut = None
        if len(left) * len(right) > _PAIRS_WORTH_A_CUT:
            cut = _best_cut([(left_starts, left_ends), (right_starts, right_ends)])
        if cut is None:
            low = np.maximum(left_starts[:, None], right_starts[None])
            high = np.minimum(left_ends[:, None], right_ends[None])
            # A pair that straddles a cut counts only on the side that holds its first corner.
            i, j = np.nonzero(((low < high) & (low >= floor)).all(axis=2))
            found.append((left[i], right[j]))
            continue
        dim, at = cut
        raised = floor.copy()
        raised[dim] = max(floor[dim], at)
        pending.append((left[left_starts[:, dim] < at], right[right_starts[:, dim] < at], floor))
        pending.append((left[left_ends[:, dim] > at], right[right_ends[:, dim] > at], raised))

    left = np.concatenate([rows for rows, _ in found])
    right = np.concatenate([rows for _, rows in found])
    order = np.lexsort((right, left))
    left, right = left[order], right[order]
    low = np.maximum(first.offsets[left], second.offsets[right])
    return left, right, Boxes(low, np.minimum(first_ends[left], second_ends[right]) - low)


def _nonempty_rows(boxes: Boxes) -> Ints:
    return np.flatnonzero((boxes.sizes > 0).all(axis=1))


def _best_cut(sides: list[tuple[Ints, Ints]]) -> tuple[int, int] | None:
    """The (dimension, position) that leaves the fewest pairs to try, if any saves a tenth.

    `sides` has the starts and the ends of the boxes of each side.
    """
    best = None
    fewest = 0.9 * prod(len(starts) for starts, _ in sides)
    for dim in range(sides[0][0].shape[1]):
        for starts, _ in sides:
            edges = np.unique(starts[:, dim])
            at = int(edges[len(edges) // 2])
            below = prod(int((low[:, dim] < at).sum()) for low, _ in sides)
            above = prod(int((high[:, dim] > at).sum()) for _, high in sides)
            if below + above < fewest:
                best, fewest = (dim, at), below + above
    return best


def coverage(boxes: Boxes, offsets: Sequence[int], sizes: Sequence[int]) -> tuple[Boxes, Boxes]:
    """Within one box: the regions that no box covers, and those that several cover."""
    ndim = boxes.ndim
    if _fill_as_a_stack(boxes, offsets, sizes):
        return boxes[:0], boxes[:0]
    gaps: list[Box] = []
    overlaps: list[Box] = []
    pending = [(boxes, list(offsets), list(sizes))] if all(sizes) else []
    while pending:
        inside, start, extent = pending.pop()
        inside = clip(inside, start, extent)[1]
        if len(inside) == 0:
            gaps.append((tuple(start), tuple(extent)))
            continue
        if len(inside) == 1 and inside.sizes[0].tolist() == extent:
            continue
        ends = inside.ends
        # The boxes' edges cut the region into a grid of cells.
        edges = []
        for d in range(ndim):
            bounds = [start[d], start[d] + extent[d]]
            edges.append(np.unique(np.concatenate([inside.offsets[:, d], ends[:, d], bounds])))
        cut_dims = [d for d in range(ndim) if len(edges[d]) > 2]
        if prod(len(edges[d]) for d in cut_dims) <= 16 * len(inside) + 4096:
            counts = _cell_counts(inside, edges, cut_dims)
            gaps += _cells(counts == 0, edges)
            overlaps += _cells(counts > 1, edges)
            continue
        # An irregular tiling makes too fine a grid: halve it.
        dim = max(cut_dims, key=lambda d: len(edges[d]))
        at = int(edges[dim][len(edges[dim]) // 2])
        for low, high in ((at, start[dim] + extent[dim]), (start[dim], at)):
            half_start, half_extent = start.copy(), extent.copy()
            half_start[dim], half_extent[dim] = low, high - low
            pending.append((inside, half_start, half_extent))
    return _merged(Boxes.of(gaps, ndim)), _merged(Boxes.of(overlaps, ndim))


def _fill_as_a_stack(boxes: Boxes, offsets: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether the boxes, in their order, fill the region exactly along one dimension.

    This is the usual case, and much quicker to test than the general one.
    """
    cut_dims = np.flatnonzero(((boxes.offsets != offsets) | (boxes.sizes != sizes)).any(axis=0))
    if len(cut_dims) != 1:
        return False
    dim = cut_dims[0]
    starts, lengths = boxes.offsets[:, dim], boxes.sizes[:, dim]
    ends = starts + lengths
    if starts[0] != offsets[dim] or ends[-1] != offsets[dim] + sizes[dim]:
        return False
    return bool((lengths >= 0).all() and (starts[1:] == ends[:-1]).all())


def _cell_counts(boxes: Boxes, edges: list[Ints], cut_dims: list[int]) -> Ints:
    """How many boxes cover each cell of the grid.

    Each box adds +1 or -1 at each of its corners. Running sums along every dimension then give 1
    inside the box and 0 outside, so the cost does not depend on how many cells a box covers.
    """
    corners = np.zeros((1, len(boxes)), np.int64)
    signs = np.ones(1)
    ends = boxes.ends
    for d in cut_dims:
        low = np.searchsorted(edges[d], boxes.offsets[:, d])
        high = np.searchsorted(edges[d], ends[:, d])
        corners = np.vstack([corners * len(edges[d]) + low, corners * len(edges[d]) + high])
        signs = np.concatenate([signs, -signs])
    shape = [len(edges[d]) for d in cut_dims]
    marks = np.bincount(corners.ravel(), np.repeat(signs, len(boxes)), prod(shape))
    counts = marks.astype(np.int64).reshape(shape)
    for axis in range(len(shape)):
        counts = np.delete(counts.cumsum(axis), -1, axis)
    return counts.reshape([len(edge) - 1 for edge in edges])


def _cells(mask: NDArray[np.bool_], edges: list[Ints]) -> list[Box]:
    """The cells of the grid that `mask` marks, joined into as few boxes as is easy."""
    if not mask.any():
        return []
    cells = np.argwhere(mask)
    low, high = np.empty_like(cells), np.empty_like(cells)
    for d, edge in enumerate(edges):
        low[:, d], high[:, d] = edge[cells[:, d]], edge[cells[:, d] + 1]
    return list(_merged(Boxes(low, high - low)))


def _merged(boxes: Boxes) -> Boxes:
    """Join disjoint boxes that continue one another, so that one hole is reported once."""
    if len(boxes) < 2:
        return boxes
    for dim in reversed(range(boxes.ndim)):
        # Two boxes join if they agree in all other dimensions, and touch in this one.
        others = np.delete(np.hstack([boxes.offsets, boxes.sizes]), [dim, boxes.ndim + dim], 1)
        order = np.lexsort([boxes.offsets[:, dim], *others.T])
        boxes, others = boxes[order], others[order]
        starts = np.ones(len(boxes), bool)
        starts[1:] = (others[1:] != others[:-1]).any(axis=1)
        starts[1:] |= boxes.offsets[1:, dim] != boxes.ends[:-1, dim]
        lengths = np.add.reduceat(boxes.sizes[:, dim], np.flatnonzero(starts))
        boxes = boxes[starts]
        boxes.sizes[:, dim] = lengths
    return boxes[np.lexsort(boxes.offsets.T[::-1])]


def slabs(offsets: Sequence[int], sizes: Sequence[int], max_numel: int) -> Iterator[Box]:
    """Cut a box, in row-major order, into row-major-contiguous parts of at most `max_numel`."""
    if prod(sizes) <= max_numel:
        yield tuple(offsets), tuple(sizes)
        return
    step = max(1, max_numel // prod(sizes[1:]))
    for start in range(0, sizes[0], step):
        for inner_offsets, inner_sizes in slabs(offsets[1:], sizes[1:], max_numel):
            yield (offsets[0] + start, *inner_offsets), (min(step, sizes[0] - start), *inner_sizes)


def boxes_of_range(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The few boxes, in order, that hold a tensor's row-major elements from `start` to `stop`."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_shape = tuple(shape[1:])
    row_length = prod(row_shape)
    while start < stop:
        row, start_in_row = divmod(start, row_length)
        whole_rows = (stop - start) // row_length
        if start_in_row == 0 and whole_rows > 0:
            yield (row, *[0] * len(row_shape)), (whole_rows, *row_shape)
            start += whole_rows * row_length
            continue
        stop_in_row = min(row_length, start_in_row + stop - start)
        for offsets, sizes in boxes_of_range(row_shape, start_in_row, stop_in_row):
            yield (row, *offsets), (1, *sizes)
        start += stop_in_row - start_in_row


def ceil_div(numerator: _Count, denominator: _Count | int) -> _Count:
    """Division that rounds up, exactly, for whole numbers or arrays of them."""
    quotient: _Count = -(-numerator // denominator)
    return quotient
