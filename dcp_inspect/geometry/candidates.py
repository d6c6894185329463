"""Finds the placements on one mesh that explain a tensor's chunks and their writers.

An `Observation` is what the checkpoint shows of a tensor, and a `JobMesh` is a mesh over all ranks
that it is tried against. Each explanation is a `Candidate`, which also says which ranks held which
boxes. `inference.py` chooses among meshes, and `catalog/layouts.py` among candidates.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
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
    stage_axes: Shape = ()  # axes along which ranks hold different keys
    stacked: bool = False  # axis 0 only stacks the meshes that tensors live on
    # Megatron's fully parallel save cuts a rank's part into chunks, which its replicas along these
    # axes take turns to write. None where each rank writes its own part or nothing.
    parallel_save_axes: Shape | None = None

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
        """Where each rank stands in the mesh, in row-major order. -1 if it is not in the mesh."""
        table = self.position_of_rank
        return ranks if table is None else table.take(ranks, mode="clip")

    def coordinate(self, position: _Position, axes: Shape) -> _Position:
        """The row-major index of a position within the given axes alone."""
        flat = position * 0  # a number or an array, as `position` is
        for axis in axes:
            outer, size = position // self._strides[axis], self.shape[axis]
            # This is `flat * size + outer % size`. On arrays, % is much slower than //.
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
        if self.writers.min(initial=0) >= 0:
            return slice(None)
        return np.flatnonzero(self.writers >= 0)

    @cached_property
    def known_writers(self) -> Ints:
        return self.writers[self.known]

    @cached_property
    def writer_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.known_writers)))

    @cached_property
    def could_be_dtensor(self) -> bool:
        """Whether the chunks form a grid, and no rank wrote two of them, as with a DTensor."""
        return self.grid is not None and self.writer_count == len(self.known_writers)

    @cached_property
    def some_wrote_several(self) -> bool:
        """Whether the chunks form a grid, all writers are known, and some wrote several."""
        return bool(self.grid and not self.could_be_dtensor and self.writers.min() >= 0)

    @cached_property
    def is_whole(self) -> bool:
        """Whether one rank wrote all of it, as one chunk or as many."""
        if self.some_wrote_several:
            return bool((self.writers == self.writers[0]).all())
        return self.grid is not None and self.grid.is_whole

    def is_piecewise_on(self, job: JobMesh) -> bool:
        """Whether a rank's part of the tensor may be made of several chunks."""
        return self.some_wrote_several or (
            job.parallel_save_axes is not None and self.could_be_dtensor
        )

    def fits(self, job: JobMesh, omits_empty: bool = False) -> list[Placements]:
        """The placements on the whole of `job` under which each writer holds its chunk.

        `omits_empty` says that the saver leaves empty shards out, as FSDP1 does.
        """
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
            fitting = []
            for arrangement in grid.arrangements(job.shape):
                if job.stacked and arrangement.placements[0] != REPLICATE:
                    continue
                if self.agrees(job, arrangement):
                    fitting.append(arrangement.placements)
            self._fits[job, omits_empty] = fitting
        return self._fits[job, omits_empty]

    def agrees(self, job: JobMesh, arrangement: Arrangement) -> bool:
        """Whether the arrangement gives each known writer the chunk that it wrote."""
        positions = job.positions(self.known_writers)
        if job.position_of_rank is not None and positions.min(initial=0) < 0:
            return False
        for cut, axes, splits in arrangement.lookups:
            pieces = cut.piece_of_chunk[self.known]
            # Most wrong arrangements fail on one chunk, which is far cheaper to try than all.
            probes = (1, len(pieces) // 2) if len(pieces) > 2 else ()
            for probe in probes:
                coordinate = job.coordinate(positions.item(probe), axes)
                if cut.piece_at(splits, coordinate) != pieces.item(probe):
                    return False
            if (cut.piece_at(splits, job.coordinate(positions, axes)) != pieces).any():
                return False
        return True

    def spans(self, job: JobMesh, axis: int) -> bool:
        """Whether the writers differ in their coordinate along a mesh axis, or are unknown."""
        coordinates = job.coordinate(job.positions(self.known_writers), (axis,))
        return len(coordinates) == 0 or bool((coordinates != coordinates[0]).any())

    def _piecewise_fits(self, job: JobMesh) -> Iterator[Placements]:
        """The placements under which each chunk lies inside its writer's part.

        Each axis along which the writers differ must cut some dimension of the tensor, unless it
        is an axis of a parallel save.
        """
        positions = job.positions(self.writers)
        if self.grid is None or positions.min() < 0:
            return
        all_axes = range(len(job.shape))
        cutting_axes = []
        for axis in all_axes:
            if axis not in (job.parallel_save_axes or ()) and self.spans(job, axis):
                cutting_axes.append(axis)
        cut_dims = [dim for dim, pieces in enumerate(self.grid.shape) if pieces > 1]
        split_factor = cache(partial(self._split_factor, job, positions))

        for dims in product(cut_dims, repeat=len(cutting_axes)):
            dim_of_axis = dict(zip(cutting_axes, dims, strict=True))
            placements = [REPLICATE] * len(all_axes)
            for axis, dim in dim_of_axis.items():
                axes_of_dim = tuple(a for a in cutting_axes if dim_of_axis[a] == dim)
                factor = split_factor(dim, axes_of_dim)
                if not factor or (job.stacked and axis == 0):
                    break
                placements[axis] = Placement(dim, factor)
            else:
                yield tuple(placements)

    @cached_property
    def _nonempty(self) -> Ints:
        return np.flatnonzero(self.chunks.numel)

    def _split_factor(self, job: JobMesh, positions: Ints, dim: int, axes: Shape) -> int | None:
        """The split factor with which `axes` cut `dim`, or None if none explains the chunks.

        `positions` has the place in `job` of each chunk's writer.
        """
        starts = self.chunks.offsets[:, dim]
        sizes = self.chunks.sizes[:, dim]
        length = self.shape[dim]
        plain_splits = tuple((job.shape[axis], 1) for axis in axes)
        part_starts, part_lengths = split_dimension(length, plain_splits)

        def lie_in_their_parts(rows: Ints) -> bool:
            part = job.coordinate(positions[rows], axes)
            within = starts[rows] - part_starts[part]
            return not ((within < 0) | (within + sizes[rows] > part_lengths[part])).any()

        # Most wrong choices fail on a few chunks, which are far cheaper to try than all.
        rows = self._nonempty
        sample = rows[:: len(rows) // 32 + 1]
        if lie_in_their_parts(sample) and lie_in_their_parts(rows):
            return 1
        if job.parallel_save_axes is None or len(axes) > 1:
            return None
        owners = job.coordinate(positions[rows], axes)
        return _round_robin(starts[rows], sizes[rows], owners, job.shape[axes[0]], length)


def _round_robin(starts: Ints, sizes: Ints, owners: Ints, count: int, length: int) -> int | None:
    """In how many rounds equal blocks were handed to `count` owners in turn, or None.

    Megatron cuts a gated layer like this: each rank has a block of the gate, and one of the rest.
    """
    block = int(starts[owners > 0].min(initial=length))
    if not block or length % (block * count):
        return None
    within = (starts % block + sizes <= block) & (starts // block % count == owners)
    return length // (block * count) if within.all() else None


class HeldBoxes(NamedTuple):
    """One row for each box that a rank holds, sorted by rank."""

    ranks: Ints  # negative for a writer that is unknown
    boxes: Boxes
    chunks: Ints  # the stored chunk with the box's data; -1 for an empty box that was not stored
    wrote: NDArray[np.bool_]  # False for a replica that another rank wrote


@dataclass(frozen=True, eq=False)
class Candidate:
    """One explanation of a tensor: it lives on the slices of `job` along `axes`.

    With no axes, it is on a single rank. `job_placements` has an entry for every axis of `job`.
    """

    observation: Observation
    job: JobMesh
    axes: Shape
    job_placements: Placements
    on_every_slice: bool = False  # if False, only the slices that have a writer hold it

    @cached_property
    def pair(self) -> tuple[Shape, tuple[str, ...]]:
        """(mesh shape, placements)"""
        if not self.axes:
            return (1,), (str(REPLICATE),)
        placements = tuple(str(self.job_placements[axis]) for axis in self.axes)
        return tuple(self.job.shape[axis] for axis in self.axes), placements

    @cached_property
    def slice_ranks(self) -> Ints:
        """The ranks of each slice that holds the tensor, in the shape (slices, *mesh shape)."""
        job, ranks = self.job, self.job.mesh.ranks
        others = [axis for axis in range(ranks.ndim) if axis not in self.axes]
        for axis in others:
            if not self.on_every_slice and not self.observation.spans(job, axis):
                writer = job.positions(self.observation.known_writers[:1])
                ranks = ranks.take(job.coordinate(writer, (axis,)), axis)
        return ranks.transpose([*others, *self.axes]).reshape(-1, *self.pair[0])

    @cached_property
    def mesh(self) -> Mesh:
        """The first of the slices that hold the tensor."""
        names = self.job.mesh.names
        kept = tuple(names[axis] for axis in self.axes) if names and self.axes else None
        return Mesh(self.slice_ranks[0], kept)

    def held_boxes(self) -> HeldBoxes:
        """What each rank held if this candidate is right, the replicas included."""
        observation, ranks = self.observation, self.slice_ranks.ravel()
        if observation.is_piecewise_on(self.job):
            return self._piecewise_held_boxes(np.sort(ranks))
        local = shard_boxes(observation.shape, *self.pair)
        order = np.argsort(ranks)
        ranks, places = ranks[order], order % len(local)
        chunks = _stored_chunks(observation, local)[places]
        written = np.arange(len(observation.writers))[observation.known]
        rows = np.searchsorted(ranks, observation.known_writers)
        chunks[rows] = written
        wrote = np.zeros(len(ranks), bool)
        wrote[rows] = True
        return HeldBoxes(ranks, local[places], chunks, wrote)

    def _piecewise_held_boxes(self, ranks: Ints) -> HeldBoxes:
        """A row for each chunk of a rank's part, which are those that it or a replica wrote."""
        observation = self.observation
        # Part numbers become boxes of one element, so that `intersect` pairs the equal ones.
        of_ranks = _unit_boxes(self._parts(ranks))
        of_chunks = _unit_boxes(self._parts(observation.writers))
        rows, chunks, _ = intersect(of_ranks, of_chunks)
        wrote = observation.writers[chunks] == ranks[rows]
        return HeldBoxes(ranks[rows], observation.chunks[chunks], chunks, wrote)

    def holder_signature(self) -> bytes:
        """Equal for candidates in which each rank holds the same. All writers must be known."""
        observation = self.observation
        ranks = np.sort(self.slice_ranks, axis=None)
        nonempty = np.flatnonzero(observation.chunks.numel)
        chunk_of_part = np.full(self.job.mesh.size, -1)
        chunk_of_part[self._parts(observation.writers[nonempty])] = nonempty
        chunks = chunk_of_part[self._parts(ranks)]
        return np.column_stack([ranks, chunks])[chunks >= 0].tobytes()

    def _parts(self, ranks: Ints) -> Ints:
        """A number for each rank's part of the tensor, which its replicas share."""
        axes = tuple(a for a, placement in enumerate(self.job_placements) if placement != REPLICATE)
        return self.job.coordinate(self.job.positions(ranks), axes)


def _unit_boxes(numbers: Ints) -> Boxes:
    return Boxes(numbers[:, None], np.ones((len(numbers), 1), np.int64))


def _stored_chunks(observation: Observation, boxes: Boxes) -> Ints:
    """For each box, the first stored chunk that equals it, or -1.

    Boxes of one grid are equal if they start at the same corner. The start of an empty box varies
    between torch releases, so it is moved to the end of the dimension.
    """

    def corners(some: Boxes) -> Iterator[Shape]:
        starts = np.where(some.sizes == 0, np.array(observation.shape, np.int64), some.offsets)
        return map(tuple, starts.tolist())

    first_row: dict[Shape, int] = {}
    for row, corner in enumerate(corners(observation.chunks)):
        first_row.setdefault(corner, row)
    return np.array([first_row.get(corner, -1) for corner in corners(boxes)], np.int64)


def written_boxes(observation: Observation) -> HeldBoxes:
    """All that is known with no mesh: each writer held what it wrote."""
    order = np.argsort(observation.writers, kind="stable")
    return HeldBoxes(
        observation.writers[order], observation.chunks[order], order, np.ones(len(order), bool)
    )


def candidates_on(
    observation: Observation, job: JobMesh, fits: list[Placements]
) -> Iterator[Candidate]:
    """Each fit on the whole mesh, and on each sub-mesh that leaves out replicating dimensions."""
    for fit in fits:
        for placements in _with_trivial_shards(fit, job.shape, len(observation.shape)):
            for axes in _sub_meshes(observation, job, placements):
                candidate = Candidate(observation, job, axes, placements)
                if (
                    not observation.every_holder_wrote
                    or candidate.slice_ranks.size == observation.writer_count
                ):
                    yield candidate


def _sub_meshes(observation: Observation, job: JobMesh, placements: Placements) -> Iterator[Shape]:
    """The sets of axes that the tensor could live on. A replicating axis may be left out.

    The likeliest comes first: the tensor's pipeline stage, if the job has stages.
    """
    first_axis = 1 if job.stacked else 0
    every_axis = range(first_axis, len(placements))
    optional = [axis for axis in every_axis if placements[axis] == REPLICATE]
    stages = [a for a in optional if a in job.stage_axes and not observation.spans(job, a)]
    if stages:
        yield tuple(axis for axis in every_axis if axis not in stages)
    for count in range(len(optional) + 1):
        for left_out in combinations(optional, count):
            if count < len(every_axis) or observation.every_holder_wrote:
                yield tuple(axis for axis in every_axis if axis not in left_out)


def _with_trivial_shards(fit: Placements, mesh_shape: Shape, ndim: int) -> Iterator[Placements]:
    """`fit`, then its variants that shard along axes of size 1, which changes nothing."""
    trivial = [axis for axis, size in enumerate(mesh_shape) if size == 1]
    for count in range(min(len(trivial), _MAX_TRIVIAL_SHARDS) + 1):
        for axes in combinations(trivial, count):
            options = (_trivial_shards(fit, mesh_shape, axis, ndim) for axis in axes)
            for choice in product(*options):
                changed = dict(zip(axes, choice, strict=True))
                yield tuple(changed.get(axis, placement) for axis, placement in enumerate(fit))


def _trivial_shards(fit: Placements, mesh_shape: Shape, axis: int, ndim: int) -> list[Placement]:
    """The shards that an axis of size 1 could have: plain, or strided by later axes."""
    shards = [Placement(dim) for dim in range(ndim)]
    factors: dict[int, int] = {}
    for later in reversed(range(axis + 1, len(fit))):
        dim = fit[later].dim
        if dim is not None:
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
