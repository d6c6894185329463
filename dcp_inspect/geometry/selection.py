"""Selections: boxes with steps, as a subscript such as `[10:20, ::2]` gives them.

The reads in `values/` use this to work out which part of each chunk goes to which part of the
output, and which byte ranges hold it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from dcp_inspect.errors import SliceError
from dcp_inspect.geometry.boxes import Box, Boxes, ceil_div


@dataclass(frozen=True)
class Selection:
    """Evenly spaced elements along each dimension."""

    starts: tuple[int, ...]
    counts: tuple[int, ...]
    steps: tuple[int, ...]

    @staticmethod
    def box(offsets: Sequence[int], sizes: Sequence[int]) -> Selection:
        return Selection(tuple(offsets), tuple(sizes), (1,) * len(sizes))

    @staticmethod
    def whole(shape: Sequence[int]) -> Selection:
        return Selection.box((0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return prod(self.counts)

    def project(self, chunks: Boxes) -> Boxes:
        """Each chunk's part of the output, which is empty if no selected element is in it."""
        starts = np.array(self.starts, np.int64)
        counts = np.array(self.counts, np.int64)
        steps = np.array(self.steps, np.int64)
        low = np.clip(ceil_div(chunks.offsets - starts, steps), 0, counts)
        high = np.clip(ceil_div(chunks.ends - starts, steps), 0, counts)
        return Boxes(low, high - low)

    def within(self, part: Box, origin: Sequence[int]) -> Selection:
        """The elements of one part of the output, counted from `origin`."""
        offsets, sizes = part
        starts = []
        for start, offset, step, zero in zip(self.starts, offsets, self.steps, origin, strict=True):
            starts.append(start + offset * step - zero)
        return Selection(tuple(starts), sizes, self.steps)

    def narrowed(self, inner: Selection) -> Selection:
        """The elements that `inner` selects from these."""
        starts = self.within((inner.starts, inner.counts), (0,) * len(self.starts)).starts
        return Selection(starts, inner.counts, tuple(map(operator.mul, self.steps, inner.steps)))

    def bounds(self, part: Box) -> Box:
        """The box of the tensor that a part of the output spans."""
        inner = self.within(part, (0,) * len(self.starts))
        pairs = zip(inner.counts, self.steps, strict=True)
        return inner.starts, tuple((count - 1) * step + 1 for count, step in pairs)


def parse_index(index: Any, shape: Sequence[int]) -> tuple[Selection, tuple[int, ...]]:
    """Basic indexing as torch does it: the selection, and the shape of the result."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
    given = sum(1 for part in parts if part is not None) - len(ellipses)
    if len(ellipses) > 1:
        raise SliceError("an index can have only one `...`")
    if given > len(shape):
        raise SliceError(f"it has {len(shape)} dimensions, but {given} indices were given")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - given)
    picked: list[range] = []
    result = []
    for part in parts:
        if part is None:
            result.append(1)
            continue
        dim = len(picked)
        picked.append(_positions(part, shape[dim], dim))
        if isinstance(part, slice):  # an integer drops its dimension
            result.append(len(picked[dim]))
    starts = tuple(positions.start for positions in picked)
    counts = tuple(len(positions) for positions in picked)
    steps = tuple(positions.step if len(positions) > 1 else 1 for positions in picked)
    return Selection(starts, counts, steps), tuple(result)


def _positions(part: Any, size: int, dim: int) -> range:
    try:
        if isinstance(part, slice):
            if part.step is not None and operator.index(part.step) <= 0:
                raise SliceError("a slice's step must be positive")
            return range(size)[part]
        is_mask = isinstance(part, bool) or "bool" in str(getattr(part, "dtype", ""))
        if is_mask or getattr(part, "ndim", 0) > 0:
            raise TypeError
        position = operator.index(part)
    except TypeError:
        raise SliceError(
            "only integers, slices, `...` and None can index a stored tensor; "
            "read a slice first, and index that"
        ) from None
    if not -size <= position < size:
        raise SliceError(f"index {position} is outside dimension {dim}, whose size is {size}")
    return range(position % size, position % size + 1)


def slices(box: Box) -> tuple[Any, ...]:
    """An index that gives a view, also of a 0-D array."""
    return (*(slice(o, o + n) for o, n in zip(*box, strict=True)), ...)


def slices_from(origin: Sequence[int], box: Box) -> tuple[Any, ...]:
    """The index of `box` in an array whose first element is at `origin`."""
    return slices(relative(origin, box))


def relative(origin: Sequence[int], box: Box) -> Box:
    return tuple(at - start for at, start in zip(box[0], origin, strict=True)), box[1]


def moved(origin: Sequence[int], by: Sequence[int]) -> tuple[int, ...]:
    return tuple(start + int(step) for start, step in zip(origin, by, strict=True))


def span(counts: Sequence[int], strides: Sequence[int]) -> int:
    """How many stored elements lie from the first selected one to the last."""
    return 1 + sum((count - 1) * stride for count, stride in zip(counts, strides, strict=True))


def compact_parts(
    counts: Sequence[int], strides: Sequence[int], max_gap: int, max_span: int
) -> Iterator[Box]:
    """Cut a strided block, in storage order, into parts that are each worth one read.

    A part skips at most `max_gap` stored elements at a time, and spans at most `max_span`.
    """
    outermost_first = sorted(range(len(counts)), key=lambda dim: -strides[dim])
    sizes = [1] * len(counts)
    for dim in reversed(outermost_first):
        inner = span(sizes, strides)
        if counts[dim] > 1 and strides[dim] - inner > max_gap:
            break
        sizes[dim] = counts[dim]
        if strides[dim]:  # an expanded dimension has the stride 0, and takes no room
            sizes[dim] = min(counts[dim], (max_span - inner) // strides[dim] + 1)
        if sizes[dim] < counts[dim]:
            break
    grid = [ceil_div(counts[dim], sizes[dim]) for dim in outermost_first]
    offsets = [0] * len(counts)
    for cell in np.ndindex(*grid):
        for dim, position in zip(outermost_first, cell, strict=True):
            offsets[dim] = position * sizes[dim]
        extents = zip(sizes, counts, offsets, strict=True)
        yield tuple(offsets), tuple(min(size, count - at) for size, count, at in extents)
