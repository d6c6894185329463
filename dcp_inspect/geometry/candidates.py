"""The sub-meshes and placements of one job-wide mesh that explain a tensor's chunks and writers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import combinations, islice, product
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.geometry.boxes import Boxes, Ints, intersect
from dcp_inspect.geometry.grid import Arrangement, Grid, Shape
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import (
    REPLICATE,
    Placement,
    Placements,
    shard_boxes,
    split_dimension,
)

_Position = TypeVar("_Position", int, Ints)
_MAX_TRIVIAL_SHARDS = 3


@dataclass(frozen=True, eq=False)
class JobMesh:
    """A mesh over all ranks of a job. Each tensor lives on it or on a slice of it."""

    mesh: Mesh
    position_of_rank: Ints | None = None  # in row-major order; None if that is the rank itself
    stage_axes: Shape = ()  # dimensions along which ranks hold different keys
    stacked: bool = False  # dimension 0 only stacks the meshes that tensors live on
    # For a saver that, like Megatron's, cuts a rank's part into chunks and deals those out among
    # the replicas along these dimensions. None where each rank writes its own part or nothing.
    dealt_axes: Shape | None = None

    @staticmethod
    def of(mesh: Mesh, stage_axes: Shape = (), stacked: bool = False) -> JobMesh:
        # The extra last entry is where all ranks beyond the mesh are looked up.
        positions = np.full(int(mesh.ranks.max()) + 2, -1, np.int64)
        positions[mesh.ranks.ravel()] = np.arange(mesh.size)
        return JobMesh(mesh, positions, stage_axes, stacked)

    @cached_property
    def shape(self) -> Shape:
        return self.mesh.shape

    @cached_property
    def _strides(self) -> Shape:
        return tuple(prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def positions(self, ranks: Ints) -> Ints:
        """-1 for a rank that is not in the mesh."""
        table = self.position_of_rank
        return ranks if table is None else table.take(ranks, mode="clip")

    def coordinate(self, position: _Position, axes: Shape) -> _Position:
        """The row-major index of a position within the given dimensions alone."""
        flat = position * 0
        for axis in axes:
            outer, size = position // self._strides[axis], self.shape[axis]
            flat = (flat - outer // size) * size + outer
        return flat


@dataclass(frozen=True, eq=False)
class Observation:
    """What the checkpoint shows of a tensor. Tensors that show the same share one observation."""

    shape: Shape
    chunks: Boxes
    grid: Grid | None
    writers: Ints  # of each chunk; negative where unknown
    every_holder_wrote: bool = False
    _fits: dict[tuple[JobMesh, bool], list[Placements]] = field(default_factory=dict, init=False)

    @cached_property
    def known(self) -> Ints | slice:
        """The chunks whose writer is known."""
        return (
            slice(None) if self.writers.min(initial=0) >= 0 else np.flatnonzero(self.writers >= 0)
        )

    @cached_property
    def known_writers(self) -> Ints:
        return self.writers[self.known]

    @cached_property
    def writer_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.known_writers)))

    @cached_property
    def could_be_dtensor(self) -> bool:
        """A DTensor's chunks form a grid, and no rank has two of them."""
        return self.grid is not None and self.writer_count == len(self.known_writers)

    @cached_property
    def has_several_each(self) -> bool:
        """Whether the chunks form a grid, all writers are known, and some wrote several."""
        return bool(self.grid and not self.could_be_dtensor and self.writers.min() >= 0)

    @cached_property
    def is_whole(self) -> bool:
        """Whether one rank wrote all of it, as one chunk or as many."""
        if self.has_several_each:
            return bool((self.writers == self.writers[0]).all())
        return self.grid is not None and self.grid.is_whole

    def is_piecewise_on(self, job: JobMesh) -> bool:
        """Whether a rank's part of the tensor may be made of several chunks."""
        return self.has_several_each or (job.dealt_axes is not None and self.could_be_dtensor)

    def fits(self, job: JobMesh, omits_empty: bool = False) -> list[Placements]:
        """The placements on the whole of `job` under which each writer holds its chunk."""
        if self.is_piecewise_on(job):
            if (job, False) not in self._fits:
                self._fits[job, False] = list(islice(self._piecewise_fits(job), 1))
            return self._fits[job, False]
        if self.grid is None or not self.could_be_dtensor:
            return []
        grid = self.grid.with_empty_shards if omits_empty else self.grid
        if not grid.arrangements(job.shape):
            return []
        if (job, omits_empty) not in self._fits:
            self._fits[job, omits_empty] = [
                one.placements
                for one in grid.arrangements(job.shape)
                if not (job.stacked and one.placements[0] != REPLICATE) and self.agrees(job, one)
            ]
        return self._fits[job, omits_empty]

    def agrees(self, job: JobMesh, arrangement: Arrangement) -> bool:
        positions = job.positions(self.known_writers)
        if job.position_of_rank is not None and positions.min(initial=0) < 0:
            return False
        for cut, axes, splits in arrangement.lookups:
            pieces = cut.piece_of_chunk[self.known]
            # Most wrong arrangements fail on one chunk, which is far cheaper to try than all.
            for probe in (1, len(pieces) // 2) if len(pieces) > 2 else ():
                coordinate = job.coordinate(positions.item(probe), axes)
                if cut.piece_at(splits, coordinate) != pieces.item(probe):
                    return False
            if (cut.piece_at(splits, job.coordinate(positions, axes)) != pieces).any():
                return False
        return True

    def spans(self, job: JobMesh, axis: int) -> bool:
        """Whether the writers lie in several slices along a mesh dimension, or are unknown."""
        coordinates = job.coordinate(job.positions(self.known_writers), (axis,))
        return len(coordinates) == 0 or bool((coordinates != coordinates[0]).any())

    def _piecewise_fits(self, job: JobMesh) -> Iterator[Placements]:
        """Every mesh dimension along which the writers differ must cut the tensor, or be dealt."""
        positions = job.positions(self.writers)
        if self.grid is None or positions.min() < 0:
            return
        axes = range(len(job.shape))
        moving = [a for a in axes if a not in (job.dealt_axes or ()) and self.spans(job, a)]
        cut_dims = [dim for dim, pieces in enumerate(self.grid.shape) if pieces > 1]
        solid = np.flatnonzero(self.chunks.numel)
        # Most wrong choices fail on a few chunks, which are far cheaper to try than all.
        tries = (solid[:: len(solid) // 32 + 1], solid)

        @cache
        def split_factor(dim: int, axes: Shape) -> int | None:
            starts, sizes = self.chunks.offsets[:, dim], self.chunks.sizes[:, dim]
            counts, length = tuple(job.shape[axis] for axis in axes), self.shape[dim]
            lows, lengths = split_dimension(length, tuple((count, 1) for count in counts))
            for rows in tries:
                at = job.coordinate(positions[rows], axes)
                inside = starts[rows] - lows[at]
                if ((inside < 0) | (inside + sizes[rows] > lengths[at])).any():
                    break
            else:
                return 1
            if job.dealt_axes is None or len(axes) > 1:
                return None
            at = job.coordinate(positions[solid], axes)
            return _round_robin(starts[solid], sizes[solid], at, counts[0], length)

        for dims in product(cut_dims, repeat=len(moving)):
            dim_of = dict(zip(moving, dims, strict=True))
            factors = {d: split_factor(d, tuple(a for a in moving if dim_of[a] == d)) for d in dims}
            found = {a: Placement(d, factor) for a, d in dim_of.items() if (factor := factors[d])}
            if len(found) == len(moving) and not (job.stacked and 0 in found):
                yield tuple(found.get(axis, REPLICATE) for axis in axes)


def _round_robin(starts: Ints, sizes: Ints, owners: Ints, count: int, length: int) -> int | None:
    """How many rounds of equal blocks went to `count` owners, as gated layers are cut."""
    block = int(starts[owners > 0].min(initial=length))
    if not block or length % (block * count):
        return None
    within = (starts % block + sizes <= block) & (starts // block % count == owners)
    return length // (block * count) if within.all() else None


class Holdings(NamedTuple):
    """One row for each box that a rank holds, sorted by rank."""

    ranks: Ints  # negative for a writer that is unknown
    boxes: Boxes
    chunks: Ints  # the stored chunk with the box's data; -1 for an empty box that was not stored
    wrote: NDArray[np.bool_]  # False for a replica that another rank wrote


@dataclass(frozen=True, eq=False)
class Candidate:
    """A tensor on the slices of `job` along `axes`. With no axes, it is on a single rank."""

    seen: Observation
    job: JobMesh
    axes: Shape
    job_placements: Placements
    on_every_slice: bool = False  # known, where otherwise only the writers could show it

    @cached_property
    def pair(self) -> tuple[Shape, tuple[str, ...]]:
        """(mesh shape, placements)"""
        if not self.axes:
            return (1,), (str(REPLICATE),)
        placements = tuple(str(self.job_placements[axis]) for axis in self.axes)
        return tuple(self.job.shape[axis] for axis in self.axes), placements

    @cached_property
    def copies(self) -> Ints:
        """The ranks of each slice that holds the tensor, in the shape (slices, *mesh shape)."""
        job, ranks = self.job, self.job.mesh.ranks
        others = [axis for axis in range(ranks.ndim) if axis not in self.axes]
        for axis in others:
            if not self.on_every_slice and not self.seen.spans(job, axis):
                writer = job.positions(self.seen.known_writers[:1])
                ranks = ranks.take(job.coordinate(writer, (axis,)), axis)
        return ranks.transpose([*others, *self.axes]).reshape(-1, *self.pair[0])

    @cached_property
    def mesh(self) -> Mesh:
        """The first of the slices that hold the tensor."""
        names = self.job.mesh.names
        kept = tuple(names[axis] for axis in self.axes) if names and self.axes else None
        return Mesh(self.copies[0], kept)

    def holdings(self) -> Holdings:
        seen, ranks = self.seen, self.copies.ravel()
        if seen.is_piecewise_on(self.job):
            return self._piecewise_holdings(np.sort(ranks))
        local = shard_boxes(seen.shape, *self.pair)
        order = np.argsort(ranks)
        ranks, places = ranks[order], order % len(local)
        chunks = _stored_chunks(seen, local)[places]
        written = np.arange(len(seen.writers))[seen.known]
        rows = np.searchsorted(ranks, seen.known_writers)
        chunks[rows] = written
        wrote = np.zeros(len(ranks), bool)
        wrote[rows] = True
        return Holdings(ranks, local[places], chunks, wrote)

    def _piecewise_holdings(self, ranks: Ints) -> Holdings:
        """A row for each chunk of a rank's part, which are those that it or a replica wrote."""
        seen = self.seen
        of_ranks, of_chunks = (
            Boxes(self._parts(some)[:, None], np.ones((len(some), 1), np.int64))
            for some in (ranks, seen.writers)
        )
        rows, chunks, _ = intersect(of_ranks, of_chunks)
        wrote = seen.writers[chunks] == ranks[rows]
        return Holdings(ranks[rows], seen.chunks[chunks], chunks, wrote)

    def holder_signature(self) -> bytes:
        """Equal where each rank holds the same elements. All writers must be known."""
        seen, ranks = self.seen, np.sort(self.copies, axis=None)
        chunk_of_part, solid = np.full(self.job.mesh.size, -1), np.flatnonzero(seen.chunks.numel)
        chunk_of_part[self._parts(seen.writers[solid])] = solid
        chunks = chunk_of_part[self._parts(ranks)]
        return np.column_stack([ranks, chunks])[chunks >= 0].tobytes()

    def _parts(self, ranks: Ints) -> Ints:
        """A number for each rank's part of the tensor, which its replicas share."""
        axes = tuple(a for a, placement in enumerate(self.job_placements) if placement != REPLICATE)
        return self.job.coordinate(self.job.positions(ranks), axes)


def _stored_chunks(seen: Observation, boxes: Boxes) -> Ints:
    """For each box, the first stored chunk that equals it, wherever empty ones start."""

    def corners(some: Boxes) -> Iterator[Shape]:
        starts = np.where(some.sizes == 0, np.array(seen.shape, np.int64), some.offsets)
        return map(tuple, starts.tolist())

    first = {corner: row for row, corner in reversed(list(enumerate(corners(seen.chunks))))}
    return np.array([first.get(corner, -1) for corner in corners(boxes)], np.int64)


def writer_holdings(seen: Observation) -> Holdings:
    """All that is known with no mesh: each writer held what it wrote."""
    order = np.argsort(seen.writers, kind="stable")
    return Holdings(seen.writers[order], seen.chunks[order], order, np.ones(len(order), bool))


def candidates_on(seen: Observation, job: JobMesh, fits: list[Placements]) -> Iterator[Candidate]:
    """Each fit on the whole mesh, and on each sub-mesh that leaves out replicating dimensions."""
    for fit in fits:
        for placements in _with_trivial_shards(fit, job.shape, len(seen.shape)):
            for axes in _sub_meshes(seen, job, placements):
                candidate = Candidate(seen, job, axes, placements)
                if not seen.every_holder_wrote or candidate.copies.size == seen.writer_count:
                    yield candidate


def _sub_meshes(seen: Observation, job: JobMesh, placements: Placements) -> Iterator[Shape]:
    every_axis = range(job.stacked, len(placements))
    optional = [axis for axis in every_axis if placements[axis] == REPLICATE]
    stages = [a for a in optional if a in job.stage_axes and not seen.spans(job, a)]
    if stages:
        yield tuple(axis for axis in every_axis if axis not in stages)
    for count in range(len(optional) + 1):
        for left_out in combinations(optional, count):
            if count < len(every_axis) or seen.every_holder_wrote:
                yield tuple(axis for axis in every_axis if axis not in left_out)


def _with_trivial_shards(fit: Placements, mesh_shape: Shape, ndim: int) -> Iterator[Placements]:
    """Along a mesh dimension of size 1, sharding and replicating are the same."""
    trivial = [axis for axis, size in enumerate(mesh_shape) if size == 1]
    for count in range(min(len(trivial), _MAX_TRIVIAL_SHARDS) + 1):
        for axes in combinations(trivial, count):
            options = (_trivial_shards(fit, mesh_shape, axis, ndim) for axis in axes)
            for choice in product(*options):
                changed = dict(zip(axes, choice, strict=True))
                yield tuple(changed.get(axis, placement) for axis, placement in enumerate(fit))


def _trivial_shards(fit: Placements, mesh_shape: Shape, axis: int, ndim: int) -> list[Placement]:
    shards = [Placement(dim) for dim in range(ndim)]
    factors: dict[int, int] = {}
    for later in reversed(range(axis + 1, len(fit))):
        if (dim := fit[later].dim) is not None:
            factors[dim] = factors.get(dim, 1) * mesh_shape[later]
            shards.append(Placement(dim, factors[dim]))
    return shards


def distinct(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """The first candidate of each mesh shape and placements."""
    pairs = set()
    for candidate in candidates:
        if candidate.pair not in pairs:
            pairs.add(candidate.pair)
            yield candidate
