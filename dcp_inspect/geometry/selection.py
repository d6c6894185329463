"""Turn an index into (chunk, part of chunk, part of output), and a part into byte spans."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from dcp_inspect.errors import SliceError
from dcp_inspect.geometry.boxes import Box, Boxes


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
        starts, counts, steps = (
            np.array(v, np.int64) for v in (self.starts, self.counts, self.steps)
        )
        low, high = (
            np.clip(-((starts - edge) // steps), 0, counts)
            for edge in (chunks.offsets, chunks.ends)
        )
        return Boxes(low, high - low)

    def within(self, part: Box, origin: Sequence[int]) -> Selection:
        """The elements of one part of the output, counted from `origin`."""
        columns = zip(self.starts, part[0], self.steps, origin, strict=True)
        return Selection(
            tuple(s + o * step - at for s, o, step, at in columns), part[1], self.steps
        )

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
    given = sum(part is not None for part in parts) - len(ellipses)
    if len(ellipses) > 1:
        raise SliceError("an index can have only one `...`")
    if given > len(shape):
        raise SliceError(f"it has {len(shape)} dimensions, but {given} indices were given")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - given)
    picked: list[range] = []
    result = []
    for part in parts:
        if part is not None:
            picked.append(_positions(part, shape[len(picked)], len(picked)))
        if part is None or isinstance(part, slice):
            result.append(1 if part is None else len(picked[-1]))
    steps = tuple(r.step if len(r) > 1 else 1 for r in picked)
    return Selection(tuple(r.start for r in picked), tuple(map(len, picked)), steps), tuple(result)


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
    """Cut a strided block, in storage order, into parts that are each worth one read."""
    outermost_first = sorted(range(len(counts)), key=lambda dim: -strides[dim])
    sizes = [1] * len(counts)
    for dim in reversed(outermost_first):
        inner = span(sizes, strides)
        if counts[dim] > 1 and strides[dim] - inner > max_gap:
            break
        sizes[dim] = min(
            counts[dim], (max_span - inner) // strides[dim] + 1 if strides[dim] else counts[dim]
        )
        if sizes[dim] < counts[dim]:
            break
    grid = [-(-counts[dim] // sizes[dim]) for dim in outermost_first]
    offsets = [0] * len(counts)
    for cell in np.ndindex(*grid):
        for dim, position in zip(outermost_first, cell, strict=True):
            offsets[dim] = position * sizes[dim]
        extents = zip(sizes, counts, offsets, strict=True)
        yield tuple(offsets), tuple(min(size, count - at) for size, count, at in extents)
