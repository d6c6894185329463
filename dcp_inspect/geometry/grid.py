"""Stored chunks seen as a grid, and the placements that would cut a tensor into that grid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import permutations, product
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from dcp_inspect.geometry.boxes import Boxes, Ints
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
    _valid: dict[Splits, bool] = field(default_factory=dict, init=False)
    _tables: dict[Splits, Ints | None] = field(default_factory=dict, init=False)

    @property
    def solid_pieces(self) -> int:
        return len(self.edges) - 1

    @property
    def pieces(self) -> int:
        return self.solid_pieces + self.has_empty

    def is_made_by(self, splits: Splits) -> bool:
        """Whether mesh dimensions with these sizes and split factors cut just so."""
        if splits not in self._valid:
            self._valid[splits] = bool(self._even_steps(splits)) or (
                self._has_outer_edges(splits) and self._table(splits) is not None
            )
        return self._valid[splits]

    def piece_at(self, splits: Splits, coordinate: Any) -> Any:
        """The piece at row-major coordinates of the cutting mesh dimensions, which must make it."""
        if not (steps := self._even_steps(splits)):
            return cast(Ints, self._table(splits))[coordinate]
        piece = 0
        for (count, _), step in zip(splits[::-1], steps[::-1], strict=True):
            coordinate, within = divmod(coordinate, count)
            piece += within * step
        return piece

    def _even_steps(self, splits: Splits) -> Shape | None:
        counts = tuple(count for count, _ in splits)
        is_even = self._is_even and prod(counts) == self.pieces
        return _shard_orders(counts).get(splits) if is_even else None

    def _table(self, splits: Splits) -> Ints | None:
        """Few are kept: a table is as long as the job, and a large job has thousands of meshes."""
        if splits not in self._tables:
            starts, lengths = split_dimension(int(self.edges[-1]), splits)
            if len(self._tables) > max(2, _KEPT_PIECES // len(starts)):
                self._tables.clear()
            table = _pieces_at(self.edges, starts, lengths)
            complete = table is not None and np.count_nonzero(np.bincount(table)) == self.pieces
            self._tables[splits] = table if complete and lengths.all() != self.has_empty else None
        return self._tables[splits]

    @cached_property
    def _is_even(self) -> bool:
        lengths = self.edges[1:] - self.edges[:-1]
        return not self.has_empty and bool((lengths == lengths[0]).all())

    @cached_property
    def _edge_set(self) -> set[int]:
        return set(self.edges.tolist())

    def _has_outer_edges(self, splits: Splits) -> bool:
        """A few integer divisions that spare most wrong meshes the full comparison."""
        length = int(self.edges[-1])
        for count, factor in splits:
            group = -(-length // factor)
            length = -(-group // count)
            if length not in self._edge_set or (count > 1 and group not in self._edge_set):
                return False
            if factor > 1:
                break
        return True


class Arrangement(NamedTuple):
    """Placements that produce a grid. Each lookup is a cut, its mesh dimensions and splits."""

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
            demands = tuple((cut.solid_pieces, cut.has_empty) for cut in self.cuts)
            found = [
                arrangement
                for axes_by_dim in _assignments(mesh_shape, demands)
                for arrangement in self._in_every_order(mesh_shape, axes_by_dim)
            ]
            found.sort(key=lambda one: sum(p.split_factor > 1 for p in one.placements))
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
        choices = []
        for dim, axes in axes_by_dim:
            orders = _shard_orders(tuple(mesh_shape[axis] for axis in axes))
            choices.append(list(filter(self.cuts[dim].is_made_by, orders)))
        for choice in product(*choices):
            placements, lookups = [REPLICATE] * len(mesh_shape), []
            for (dim, axes), splits in zip(axes_by_dim, choice, strict=True):
                lookups.append((self.cuts[dim], axes, splits))
                for axis, (_, factor) in zip(axes, splits, strict=True):
                    placements[axis] = Placement(dim, factor)
            yield Arrangement(tuple(placements), tuple(lookups))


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
    solid_cells = prod(cut.solid_pieces for cut in cuts)
    if solid_cells > len(chunks):
        return None
    cell, solid = np.zeros(len(chunks), np.int64), np.ones(len(chunks), bool)
    for cut in cuts:
        if cut.pieces > 1 or cut.has_empty:
            cell = cell * cut.solid_pieces + cut.piece_of_chunk
            solid &= cut.piece_of_chunk < cut.solid_pieces
    copies = np.bincount(cell[solid], minlength=solid_cells)
    return Grid(tuple(cuts), int(solid.sum()) > solid_cells) if copies.all() else None


def _find_cut(length: int, offsets: Ints, sizes: Ints) -> Cut | None:
    if length > 0 and not offsets.any() and (sizes == length).all():
        return Cut(np.array([0, length]), False, offsets)
    starts = np.sort(offsets[sizes > 0])
    edges = np.concatenate([starts[:1], starts[1:][starts[1:] != starts[:-1]], [length]])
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
    """The split factors for each order in which mesh dimensions can cut one tensor dimension.

    A dimension that cuts after later ones, as FSDP2 does after TP, is strided by their sizes. Each
    order comes with the number of even pieces that a step along each dimension passes.
    """
    axes = range(len(counts))
    if len(counts) <= 4:
        orders: list[Sequence[int]] = list(permutations(axes))
    else:
        orders = [[*axes[start:], *axes[:start]] for start in axes]
    found = {}
    for order in orders:
        earlier = [order[: order.index(axis)] for axis in axes]
        factors = (prod(counts[a] for a in earlier[axis] if a > axis) for axis in axes)
        steps = (prod(counts[a] for a in order[order.index(axis) + 1 :]) for axis in axes)
        found[tuple(zip(counts, factors, strict=True))] = tuple(steps)
    return found


@lru_cache(16384)
def _assignments(
    mesh_shape: Shape, demands: tuple[tuple[int, bool], ...]
) -> list[tuple[tuple[int, Shape], ...]]:
    """The ways to hand mesh dimensions to tensor dimensions that give the right piece counts.

    Empty shards are deduplicated, so where there is one the count is only a lower bound.
    """
    ways: list[tuple[tuple[int, Shape], ...]] = [()]
    usable = [axis for axis, size in enumerate(mesh_shape) if size > 1]
    for dim, (solid, has_empty) in enumerate(demands):
        if solid == 1 and not has_empty:
            continue
        # Later mesh dimensions come first, since replicas usually lie along the earlier ones.
        subsets = [
            tuple(axis for axis, taken in zip(usable, mask, strict=True) if taken)
            for mask in product((False, True), repeat=len(usable))
        ]
        counts = [prod(mesh_shape[axis] for axis in axes) for axes in subsets]
        pairs = zip(subsets, counts, strict=True)
        enough = [axes for axes, n in pairs if (n > solid if has_empty else n == solid)]
        ways = [
            (*way, (dim, axes)) if axes else way
            for way in ways
            for axes in enough
            if not any(axis in taken for _, taken in way for axis in axes)
        ][:_MAX_ASSIGNMENTS]
    return ways
