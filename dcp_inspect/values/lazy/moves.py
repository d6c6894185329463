"""Sources that give another source's elements in other places.

Lazy tensors build them with the functions at the end, for transposes, reshapes, slices and joins.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import TypeVar

import numpy as np

from dcp_inspect.formats.torchzip.tensor_spec import Raw, row_major_strides
from dcp_inspect.geometry.boxes import Box, Boxes, boxes_of_range
from dcp_inspect.geometry.selection import Selection, compact_parts, moved, slices, span
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.values.cached import cached_property
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.scanning import cells
from dcp_inspect.values.source import Source, Tiled, staged_read

T = TypeVar("T")


@dataclass(eq=False)
class _OneInput(Source):
    inner: Source

    @property
    def inputs(self) -> Sequence[Source]:
        return (self.inner,)

    @property
    def parts_across(self) -> int:
        return self.inner.parts_across

    @property
    def cuts_freely(self) -> bool:
        return self.inner.cuts_freely

    def stored_items(self) -> Iterator[StoredItem]:
        return self.inner.stored_items()


@dataclass(eq=False)
class Rearranged(_OneInput):
    """Transposed, squeezed or broadcast. Each axis is one of `inner`'s, or None for a new one."""

    axes: tuple[int | None, ...]

    def sliced(self, selection: Selection) -> Source:
        starts, counts = self._inner_box((selection.starts, selection.counts))
        inner = Selection(starts, counts, self._by_inner_axis(selection.steps, 1))
        return Rearranged(selection.counts, self.dtype, self.inner.sliced(inner), self.axes)

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        inner, within = self.inner, self._inner_box(box)
        if self._repeats and inner.nbytes <= BLOCK_BYTES:
            values = reading.kept(self, "values", lambda: inner.read(inner.whole, reading))
            output[...] = self._outer_values(values[slices(within)])
        elif self._repeats:
            output[...] = self._outer_values(inner.read(within, reading))
        elif inner.cuts_freely or self._order == sorted(self._order) or _is_one_run(within, inner):
            # `inner` fills a view of the output that has its own order of axes.
            kept = output[(*(0 if axis is None else slice(None) for axis in self.axes), ...)]
            dropped = [dim for dim in range(len(inner.shape)) if dim not in self._order]
            target = np.expand_dims(kept.transpose(np.argsort(self._order)), dropped)
            inner.read_into(target, within, reading)
        else:
            staged_read(self, output, box, reading)

    def slabs(self, reading: Reading, max_numel: int | None = None) -> Iterator[tuple[Box, Raw]]:
        if self._repeats:
            yield from super().slabs(reading, max_numel)
            return
        for box, values in self.inner.slabs(reading, max_numel):
            yield self._outer_box(box), self._outer_values(values)

    @cached_property
    def boxes(self) -> Boxes:
        return Boxes.of(map(self._outer_box, self.inner.boxes), len(self.shape))

    @cached_property
    def _order(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    @cached_property
    def _repeats(self) -> bool:
        """Whether it is a broadcast."""
        return prod(self.shape) != prod(self.inner.shape)

    def _by_inner_axis(self, values: Sequence[T], dropped: T) -> tuple[T, ...]:
        by_axis = dict(zip(self.axes, values, strict=True))
        return tuple(by_axis.get(dim, dropped) for dim in range(len(self.inner.shape)))

    def _inner_box(self, box: Box) -> Box:
        return self._by_inner_axis(box[0], 0), self._by_inner_axis(box[1], 1)

    def _outer_box(self, box: Box) -> Box:
        pairs = list(zip(self.axes, self.shape, strict=True))
        offsets = tuple(0 if axis is None else box[0][axis] for axis, _ in pairs)
        return offsets, tuple(size if axis is None else box[1][axis] for axis, size in pairs)

    def _outer_values(self, values: Raw) -> Raw:
        dropped = [dim for dim in range(values.ndim) if dim not in self._order]
        sizes = [1 if axis is None else values.shape[axis] for axis in self.axes]
        return values.transpose([*self._order, *dropped]).reshape(sizes)


@dataclass(eq=False)
class Reshaped(_OneInput):
    """Evenly spaced elements of `inner` in its row-major order: a reshape, or a slice of one."""

    first: int
    strides: tuple[int, ...]

    def sliced(self, selection: Selection) -> Source:
        first = self._position(selection.starts)
        strides = tuple(a * b for a, b in zip(self.strides, selection.steps, strict=True))
        inner = self.inner
        if all(selection.counts):
            # Keep only those rows of `inner` that the selection reaches.
            row, last = prod(inner.shape[1:]), first + span(selection.counts, strides) - 1
            offsets = (first // row, *inner.whole[0][1:])
            sizes = (last // row + 1 - first // row, *inner.shape[1:])
            inner, first = inner.sliced(Selection.box(offsets, sizes)), first % row
        return Reshaped(selection.counts, self.dtype, inner, first, strides)

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        most = max(1, BLOCK_BYTES // output.itemsize)
        for part in compact_parts(box[1], self.strides, most, most):
            target, first = output[slices(part)], self._position(moved(box[0], part[0]))
            length = span(part[1], self.strides)
            if length == target.size and target.flags.c_contiguous:
                self._read_run(target.reshape(-1), first, reading)
            else:
                run = np.empty(length, output.dtype)
                self._read_run(run, first, reading)
                steps = [stride * run.itemsize for stride in self.strides]
                target[...] = np.lib.stride_tricks.as_strided(run, part[1], steps)

    @cached_property
    def boxes(self) -> Boxes:
        """Cut between those rows where the inner source is cut too."""
        borders = cells([self.inner], 1).offsets[:, 0] * prod(self.inner.shape[1:]) - self.first
        rows = (borders[borders % self.strides[0] == 0] // self.strides[0]).tolist()
        edges = [0, *(row for row in rows if 0 < row < self.shape[0]), self.shape[0]]
        origin, rest = self.whole[0][1:], self.shape[1:]
        bands = (((a, *origin), (b - a, *rest)) for a, b in pairwise(edges))
        return Boxes.of(bands, len(self.shape))

    def _position(self, offsets: Sequence[int]) -> int:
        return self.first + sum(a * b for a, b in zip(offsets, self.strides, strict=True))

    def _read_run(self, run: Raw, first: int, reading: Reading) -> None:
        for box in boxes_of_range(self.inner.shape, first, first + len(run)):
            count = prod(box[1])
            self.inner.read_into(run[:count].reshape(box[1]), box, reading)
            run = run[count:]


def _is_one_run(box: Box, source: Source) -> bool:
    return span(box[1], row_major_strides(source.shape)) == prod(box[1])


def permuted(source: Source, order: Sequence[int]) -> Source:
    shape = tuple(source.shape[dim] for dim in order)
    if list(order) == sorted(order):
        return source
    return Rearranged(shape, source.dtype, source, tuple(order))


def broadcast(source: Source, shape: tuple[int, ...]) -> Source:
    dims = range(len(source.shape) - len(shape), len(source.shape))
    pairs = zip(dims, shape, strict=True)
    axes = tuple(dim if dim >= 0 and source.shape[dim] == size else None for dim, size in pairs)
    return source if shape == source.shape else Rearranged(shape, source.dtype, source, axes)


def reshaped(source: Source, shape: tuple[int, ...]) -> Source:
    if shape == source.shape:
        return source
    # If only dimensions of size 1 come and go, the source keeps its natural parts.
    moving = [dim for dim, size in enumerate(source.shape) if size != 1]
    if [source.shape[dim] for dim in moving] != [size for size in shape if size != 1]:
        return Reshaped(shape, source.dtype, source, 0, row_major_strides(shape))
    axes = tuple(None if size == 1 else moving.pop(0) for size in shape)
    return Rearranged(shape, source.dtype, source, axes)


def joined(sources: Sequence[Source], dim: int, shape: tuple[int, ...]) -> Source:
    """As `torch.cat`. Joins of joins become one, so that a loop of assignments stays shallow."""
    parts: list[Source] = []
    places: list[Box] = []
    origin = [0] * len(shape)
    for source in sources:
        if not all(source.shape):
            continue
        if isinstance(source, Tiled):
            parts += source.parts
            places += [(moved(origin, offsets), sizes) for offsets, sizes in source.places]
        else:
            parts.append(source)
            places.append((tuple(origin), source.shape))
        origin[dim] += source.shape[dim]
    return Tiled.of(shape, sources[0].dtype, parts, Boxes.of(places, len(shape)))


def narrowed(source: Source, dim: int, rows: range) -> Source:
    if len(rows) == source.shape[dim]:
        return source

    def along(whole: Sequence[int], value: int) -> tuple[int, ...]:
        return (*whole[:dim], value, *whole[dim + 1 :])

    whole = Selection.whole(source.shape)
    starts, steps = along(whole.starts, rows.start), along(whole.steps, rows.step)
    return source.sliced(Selection(starts, along(whole.counts, len(rows)), steps))
