"""Sees a tensor's chunks as a grid, and finds the placements that would cut it into that grid.

This is the first step of inferring a layout, and it ignores who wrote the chunks. `inference.py`
calls `find_grid`, and `candidates.py` tests each `Arrangement` against the writers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import compress, permutations, product
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from dcp_inspect.geometry.boxes import Boxes, Ints, ceil_div
from dcp_inspect.geometry.placements import (
    REPLICATE,
    Placement,
    Placements,
    Splits,
    split_dimension,
)

Shape = tuple[int, ...]
_KEPT_PIECES = 2**16
# Reached only by a tensor with many dimensions of length 0, each of which fits any placement.
_MAX_ASSIGNMENTS = 4096


@dataclass(frozen=True, eq=False)
class Cut:
    """How one tensor dimension is cut. All empty pieces count as one, which is numbered last."""

    edges: Ints  # from 0 to the dimension's length
    has_empty: bool
    piece_of_chunk: Ints
    _made_by: dict[Splits, bool] = field(default_factory=dict, init=False)
    _tables: dict[Splits, Ints | None] = field(default_factory=dict, init=False)

    @property
    def nonempty_pieces(self) -> int:
        return len(self.edges) - 1

    @property
    def pieces(self) -> int:
        return self.nonempty_pieces + 1 if self.has_empty else self.nonempty_pieces

    def is_made_by(self, splits: Splits) -> bool:
        """Whether mesh axes with these sizes and split factors make exactly this cut."""
        if splits not in self._made_by:
            self._made_by[splits] = bool(self._even_steps(splits)) or (
                self._has_outer_edges(splits) and self._table(splits) is not None
            )
        return self._made_by[splits]

    def piece_at(self, splits: Splits, coordinate: Any) -> Any:
        """The piece at each row-major coordinate of the cutting axes. `is_made_by` must hold."""
        steps = self._even_steps(splits)
        if not steps:
            return cast(Ints, self._table(splits))[coordinate]
        piece = 0
        for (count, _), step in zip(splits[::-1], steps[::-1], strict=True):
            coordinate, within = divmod(coordinate, count)
            piece += within * step
        return piece

    def _even_steps(self, splits: Splits) -> Shape | None:
        """If all pieces are equal, how many of them one step along each cutting axis passes."""
        counts = tuple(count for count, _ in splits)
        is_even = self._is_even and prod(counts) == self.pieces
        return _shard_orders(counts).get(splits) if is_even else None

    def _table(self, splits: Splits) -> Ints | None:
        """The piece at each coordinate of the cutting axes, or None if they make another cut.

        Few tables are kept: each is as long as the job, and a large job has thousands of meshes.
        """
        if splits not in self._tables:
            starts, lengths = split_dimension(int(self.edges[-1]), splits)
            if len(self._tables) > max(2, _KEPT_PIECES // len(starts)):
                self._tables.clear()
            table = _pieces_at(self.edges, starts, lengths)
            complete = table is not None and np.count_nonzero(np.bincount(table)) == self.pieces
            makes_empty = not lengths.all()
            self._tables[splits] = table if complete and makes_empty == self.has_empty else None
        return self._tables[splits]

    @cached_property
    def _is_even(self) -> bool:
        lengths = self.edges[1:] - self.edges[:-1]
        return not self.has_empty and bool((lengths == lengths[0]).all())

    @cached_property
    def _edge_set(self) -> set[int]:
        return set(self.edges.tolist())

    def _has_outer_edges(self, splits: Splits) -> bool:
        """Whether the first piece would end at one of the edges.

        This takes a few integer divisions, and spares most wrong meshes the full comparison.
        """
        length = int(self.edges[-1])
        for count, factor in splits:
            group = ceil_div(length, factor)
            length = ceil_div(group, count)
            if length not in self._edge_set or (count > 1 and group not in self._edge_set):
                return False
            if factor > 1:
                break
        return True


class Arrangement(NamedTuple):
    """Placements that produce a grid.

    `lookups` has an entry for each dimension that is cut: the cut, the axes that make it, and their
    sizes and split factors.
    """

    placements: Placements
    lookups: tuple[tuple[Cut, Shape, Splits], ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """Chunks that tile a tensor as the product of one cut for each dimension."""

    cuts: tuple[Cut, ...]
    has_repeats: bool
    _arrangements: dict[Shape, list[Arrangement]] = field(default_factory=dict, init=False)

    @cached_property
    def shape(self) -> Shape:
        return tuple(cut.pieces for cut in self.cuts)

    @property
    def is_whole(self) -> bool:
        return prod(self.shape) == 1

    @cached_property
    def with_empty_shards(self) -> Grid:
        """The same grid, had the writer recorded its empty shards too."""
        cuts = (replace(cut, has_empty=True) if cut.pieces > 1 else cut for cut in self.cuts)
        return replace(self, cuts=tuple(cuts))

    def arrangements(self, mesh_shape: Shape) -> list[Arrangement]:
        """All placements that give exactly these boxes, plainest first, whoever holds them."""
        if mesh_shape not in self._arrangements:
            demands = tuple((cut.nonempty_pieces, cut.has_empty) for cut in self.cuts)
            found: list[Arrangement] = []
            for axes_by_dim in _assignments(mesh_shape, demands):
                found += self._in_every_order(mesh_shape, axes_by_dim)
            found.sort(key=_strided_count)
            self._arrangements[mesh_shape] = found
        return self._arrangements[mesh_shape]

    def arrange(self, mesh_shape: Shape, placements: Placements) -> Arrangement | None:
        """None unless these placements give exactly these boxes."""
        lookups = []
        for dim, cut in enumerate(self.cuts):
            axes = tuple(axis for axis, placement in enumerate(placements) if placement.dim == dim)
            if not axes and cut.pieces == 1:
                continue
            splits = tuple((mesh_shape[a], placements[a].split_factor) for a in axes)
            if not cut.is_made_by(splits):
                return None
            lookups.append((cut, axes, splits))
        return Arrangement(placements, tuple(lookups))

    def _in_every_order(
        self, mesh_shape: Shape, axes_by_dim: tuple[tuple[int, Shape], ...]
    ) -> Iterator[Arrangement]:
        """The arrangements in which these axes cut these dimensions, in any order that fits."""
        choices = []
        for dim, axes in axes_by_dim:
            orders = _shard_orders(tuple(mesh_shape[axis] for axis in axes))
            choices.append(list(filter(self.cuts[dim].is_made_by, orders)))
        for choice in product(*choices):
            placements = [REPLICATE] * len(mesh_shape)
            lookups = []
            for (dim, axes), splits in zip(axes_by_dim, choice, strict=True):
                lookups.append((self.cuts[dim], axes, splits))
                for axis, (_, factor) in zip(axes, splits, strict=True):
                    placements[axis] = Placement(dim, factor)
            yield Arrangement(tuple(placements), tuple(lookups))


def _strided_count(arrangement: Arrangement) -> int:
    return sum(1 for placement in arrangement.placements if placement.split_factor > 1)


def find_grid(shape: Sequence[int], chunks: Boxes) -> Grid | None:
    """None if there are gaps, overlaps or chunks out of bounds, or if the cuts do not line up."""
    if len(chunks) == 0 or chunks.ndim != len(shape):
        return None
    cuts = []
    for dim, length in enumerate(shape):
        cut = _find_cut(length, chunks.offsets[:, dim], chunks.sizes[:, dim])
        if cut is None:
            return None
        cuts.append(cut)
    nonempty_cells = prod(cut.nonempty_pieces for cut in cuts)
    if nonempty_cells > len(chunks):
        return None
    # Number each chunk's cell in row-major order. Every cell must have a chunk.
    cell = np.zeros(len(chunks), np.int64)
    nonempty = np.ones(len(chunks), bool)
    for cut in cuts:
        if cut.pieces > 1 or cut.has_empty:
            cell = cell * cut.nonempty_pieces + cut.piece_of_chunk
            nonempty &= cut.piece_of_chunk < cut.nonempty_pieces
    copies = np.bincount(cell[nonempty], minlength=nonempty_cells)
    if not copies.all():
        return None
    return Grid(tuple(cuts), has_repeats=int(nonempty.sum()) > nonempty_cells)


def _find_cut(length: int, offsets: Ints, sizes: Ints) -> Cut | None:
    if length > 0 and not offsets.any() and (sizes == length).all():
        return Cut(np.array([0, length]), False, offsets)
    starts = np.sort(offsets[sizes > 0])
    later_starts = starts[1:][starts[1:] != starts[:-1]]  # without repeats
    edges = np.concatenate([starts[:1], later_starts, [length]])
    if edges[0] != 0 or (len(starts) and starts[-1] >= length):
        return None
    pieces = _pieces_at(edges, offsets, sizes)
    return None if pieces is None else Cut(edges, len(starts) < len(sizes), pieces)


def _pieces_at(edges: Ints, starts: Ints, lengths: Ints) -> Ints | None:
    """Which piece each interval is, or None if one is no piece.

    The start of an empty interval is ignored: torch releases disagree on it.
    """
    starts = np.where(lengths == 0, edges[-1], starts)
    last = len(edges) - 1
    pieces = np.minimum(np.searchsorted(edges, starts), last)
    same = (edges[pieces] == starts) & (edges[np.minimum(pieces + 1, last)] - starts == lengths)
    return pieces if same.all() else None


@lru_cache(4096)
def _shard_orders(counts: Shape) -> dict[Splits, Shape]:
    """The splits for each order in which axes of these sizes can cut one dimension.

    An axis that cuts after later ones, as FSDP2 does after TP, is strided by their sizes. The
    values say how many equal pieces one step along each axis passes.
    """
    axes = range(len(counts))
    if len(counts) <= 4:
        orders: list[Sequence[int]] = list(permutations(axes))
    else:
        orders = [[*axes[start:], *axes[:start]] for start in axes]  # all orders would be too many
    found = {}
    for order in orders:
        factors = []
        steps = []
        for axis in axes:
            turn = order.index(axis)
            factors.append(prod(counts[other] for other in order[:turn] if other > axis))
            steps.append(prod(counts[other] for other in order[turn + 1 :]))
        found[tuple(zip(counts, factors, strict=True))] = tuple(steps)
    return found


@lru_cache(16384)
def _assignments(
    mesh_shape: Shape, demands: tuple[tuple[int, bool], ...]
) -> list[tuple[tuple[int, Shape], ...]]:
    """The ways to hand mesh axes to tensor dimensions that give the right numbers of pieces.

    `demands` has each dimension's number of nonempty pieces, and whether it has empty ones. Empty
    shards are deduplicated, so with those the number is only a lower bound. A way is a tuple of
    (dimension, its axes).
    """
    usable = [axis for axis, size in enumerate(mesh_shape) if size > 1]
    # Later axes come first, since replicas usually lie along the earlier ones.
    subsets = [tuple(compress(usable, mask)) for mask in product((False, True), repeat=len(usable))]
    ways: list[tuple[tuple[int, Shape], ...]] = [()]
    for dim, (nonempty, has_empty) in enumerate(demands):
        if nonempty == 1 and not has_empty:
            continue
        suitable = []
        for axes in subsets:
            pieces = prod(mesh_shape[axis] for axis in axes)
            suits = pieces > nonempty if has_empty else pieces == nonempty
            if suits:
                suitable.append(axes)
        longer_ways = []
        for way in ways:
            taken: set[int] = set()
            for _, axes in way:
                taken.update(axes)
            for axes in suitable:
                if taken.isdisjoint(axes):
                    longer_ways.append((*way, (dim, axes)) if axes else way)
        ways = longer_ways[:_MAX_ASSIGNMENTS]
    return ways
