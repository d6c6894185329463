"""Infers the mesh of the job that saved a checkpoint, from all of its tensors together.

`catalog/layouts.py` turns the tensors into observations with `observe`, and asks a `MeshSearch` for
the likeliest mesh and for each tensor's candidates.

An *observation* is what the files show of a tensor: its chunks and their writers. A *job* is a mesh
over all ranks. A *candidate* is a job with placements that would give just those chunks.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise, product
from math import prod

import numpy as np

from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.candidates import Candidate, JobMesh, Observation, candidates_on
from dcp_inspect.geometry.grid import Arrangement, Grid, Shape, find_grid
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import Placements
from dcp_inspect.geometry.stages import Stages, divisors
from dcp_inspect.keys.folding import EXPERT

MAX_INFERRED_DIMS = 3
_MAX_WITNESSES = 32
_MAX_PERMUTED_SHAPES = 32
_STAGE_NAME = re.compile(r"pp($|_)|pipe|stage", re.IGNORECASE)


def observe(
    tensors: Iterable[tuple[Shape, Boxes, Ints]], deduplicated: bool = True
) -> list[Observation]:
    """One observation for each (shape, chunks, writers), shared between tensors that are alike."""
    grids: dict[tuple[Shape, bytes, bytes], tuple[Grid | None, dict[bytes, Observation]]] = {}
    observations = []
    for shape, chunks, writers in tensors:
        signature = (shape, *chunks.signature)
        if signature not in grids:
            grids[signature] = (find_grid(shape, chunks), {})
        grid, by_writers = grids[signature]
        written = writers.tobytes()
        if written not in by_writers:
            all_wrote = not deduplicated and bool((writers >= 0).all())
            by_writers[written] = Observation(shape, chunks, grid, writers, all_wrote)
        observations.append(by_writers[written])
    return observations


@dataclass(frozen=True, eq=False)
class MeshSearch:
    """Every row-major mesh of `world_size` ranks, weighed against all keys."""

    keys: Mapping[str, Observation]
    world_size: int
    stages: Stages
    # For each mesh: how many keys fit each list of placements, and how many it fails to explain.
    _votes: dict[JobMesh, Counter[Placements]] = field(default_factory=dict, init=False)
    _misses: Counter[JobMesh] = field(default_factory=Counter, init=False)

    @cached_property
    def sharded(self) -> Counter[Observation]:
        """How many keys show each observation that has more than one chunk."""
        return Counter(
            observation for observation in self.keys.values() if not observation.is_whole
        )

    @cached_property
    def deciding(self) -> list[Observation]:
        """The observations that choose the mesh.

        Experts are left out, since expert parallelism arranges the ranks in a mesh of its own.
        """
        dense = {observation for key, observation in self.keys.items() if not EXPERT.search(key)}
        searched = [observation for observation in self.sharded if _is_searched(observation)]
        return [observation for observation in searched if observation in dense] or searched

    @cached_property
    def omits_empty(self) -> bool:
        """Whether this looks like FSDP1, which shards over all ranks and records no empty shard."""
        for observation in self.sharded:
            if observation.grid and any(cut.has_empty for cut in observation.grid.cuts):
                return False
        flat = next(job for job in self._jobs if len(job.shape) == 1)
        fitting = sum(
            count for observation, count in self.sharded.items() if observation.fits(flat)
        )
        return 2 * fitting > self.sharded.total()

    @cached_property
    def ranking(self) -> list[JobMesh]:
        """The meshes that explain the most keys come first, and the plainest among equals.

        Trying every key against every mesh would be too slow. So only a witness is tried against
        all: an observation that the best mesh so far fails on, but some other mesh explains.
        """
        witnesses: set[Observation] = set()
        leader = self._jobs[0]
        while len(witnesses) < _MAX_WITNESSES:
            witness = self._next_witness(leader, witnesses)
            if witness is None:
                break
            witnesses.add(witness)
            for job in self._jobs:
                if not self.fits(witness, job):
                    self._misses[job] += self.sharded[witness]
            leader = min(self._jobs, key=self._misses.__getitem__)
        return sorted(self._jobs, key=self._misses.__getitem__)

    def _next_witness(self, leader: JobMesh, used: set[Observation]) -> Observation | None:
        for observation in self.deciding:
            if observation in used or self.fits(observation, leader):
                continue
            if any(self.fits(observation, job) for job in self._jobs):
                return observation
        return None

    def best_meshes(self) -> Iterator[JobMesh]:
        """The likeliest mesh, then the others that explain every key that it explains."""
        explained = [
            observation for observation in self.sharded if self.fits(observation, self.ranking[0])
        ]
        for job in self.ranking:
            if self._misses[job] > self._misses[self.ranking[0]]:
                return
            if all(self.fits(observation, job) for observation in explained):
                yield job

    @cached_property
    def permuted_mesh(self) -> Mesh | None:
        """Where no row-major mesh explains all tensors, one with other ranks that does."""
        sharded = list(self.deciding)
        if not all(observation.could_be_dtensor for observation in self.sharded):
            return None
        if all(self.fits(observation, self.ranking[0]) for observation in sharded):
            return None
        # The tensor that is cut along the most dimensions leaves the least open, so it goes first.
        sharded.sort(key=lambda one: (-len(_piece_counts(one)), -len(one.writers)))
        most_cut = sharded[0]
        piece_counts = _piece_counts(most_cut)
        # A mesh in the very shape of its grid is tried first.
        shapes = sorted((job.shape for job in self._jobs), key=lambda shape: shape != piece_counts)
        possible = (shape for shape in shapes if _conventional_first(most_cut, shape))
        for shape in islice(possible, _MAX_PERMUTED_SHAPES):
            mesh = _permuted(shape, sharded)
            if mesh is None:
                continue
            job = JobMesh.of(mesh)
            if all(self.fits(observation, job) for observation in sharded):
                return mesh
        return None

    def fits(self, observation: Observation, job: JobMesh) -> list[Placements]:
        """Each list of placements that explains a tensor on this mesh. Empty if none does.

        Unlike `Observation.fits`, it allows for FSDP1's missing empty shards on a flat mesh.
        """
        exact = observation.fits(job)
        if exact or len(job.shape) > 1 or not self.omits_empty:
            return exact
        return observation.fits(job, omits_empty=True)

    def candidates(self, observation: Observation) -> Iterator[Candidate]:
        """All explanations of one tensor, on the likeliest mesh first."""
        jobs = self.ranking if _is_searched(observation) else self.ranking[:1]
        for job in jobs:
            fits = self.fits(observation, job)
            if job is self.ranking[0]:
                fits = self.usual_first(fits, job)
            yield from candidates_on(observation, job, fits)

    def usual_first(self, fits: list[Placements], job: JobMesh) -> list[Placements]:
        """Sort a tensor's placements so that those that most other tensors have come first.

        This decides for writers on a mesh's diagonal, which fit either axis. Failing that, an axis
        that cuts some tensor's columns is taken for tensor parallel, and so for the one that cuts
        fewer tensors.
        """
        if len(fits) < 2:
            return fits
        if job not in self._votes:
            votes = self._votes[job] = Counter()
            for observation in self.deciding:
                votes.update(dict.fromkeys(observation.fits(job), self.sharded[observation]))
        votes = self._votes[job]
        column_axes: set[int] = set()
        for fit in votes:
            column_axes.update(axis for axis, placement in enumerate(fit) if placement.dim)

        def order(fit: Placements) -> tuple[int, int]:
            cutting = [axis for axis in column_axes if fit[axis].dim is not None]
            return -votes[fit], len(cutting)

        return sorted(fits, key=order)

    @cached_property
    def _jobs(self) -> list[JobMesh]:
        """Every mesh to try. Those that have an axis for the pipeline stages come first."""
        stage_axes: dict[Shape, Shape] = {}
        stages = self.stages
        if stages.size > 1:
            outer_shapes = _side_shapes(self.world_size // (stages.size * stages.stride))
            inner_shapes = _side_shapes(stages.stride)
            for outer, inner in product(outer_shapes, inner_shapes):
                if len(outer) + len(inner) <= MAX_INFERRED_DIMS:
                    stage_axes[*outer, stages.size, *inner] = (len(outer),)
        shapes = [*sorted(stage_axes, key=len), *_mesh_shapes(self.world_size)]
        ranks = np.arange(self.world_size)
        return [
            JobMesh(Mesh(ranks.reshape(shape)), stage_axes=stage_axes.get(shape, ()))
            for shape in dict.fromkeys(shapes)
        ]


def _side_shapes(size: int) -> list[Shape]:
    """The shapes for the axes on one side of the stage axis. One rank needs no axis."""
    return _mesh_shapes(size) if size > 1 else [()]


def _piece_counts(observation: Observation) -> Shape:
    """The number of pieces in each dimension that is cut."""
    assert observation.grid is not None
    return tuple(count for count in observation.grid.shape if count > 1)


def _is_searched(observation: Observation) -> bool:
    """Whether a tensor is worth trying against every mesh.

    Flat buffers of many chunks are not: they come in thousands, and say nothing of the mesh.
    """
    return observation.could_be_dtensor or (
        observation.some_wrote_several and len(observation.shape) > 1
    )


def _permuted(shape: Shape, observations: Iterable[Observation]) -> Mesh | None:
    """A mesh with each rank where its chunks need it to be. The other ranks fill what is left."""
    coordinates = np.full((prod(shape), len(shape)), -1)  # by rank; -1 where it is still open
    for observation in observations:
        arrangements = _conventional_first(observation, shape)
        if not arrangements:
            continue
        for arrangement in arrangements:
            extended = _with_writers(coordinates, shape, observation, arrangement)
            if extended is not None:
                coordinates = extended
                break
        else:
            return None

    # Place the ranks with the fewest open coordinates first.
    groups: dict[Shape, list[int]] = {}
    for rank, place in enumerate(coordinates.tolist()):
        groups.setdefault(tuple(place), []).append(rank)
    ranks = np.full(shape, -1, np.int64)
    for place in sorted(groups, key=lambda place: place.count(-1)):
        room = ranks[tuple(slice(None) if at < 0 else slice(at, at + 1) for at in place)]
        free = np.flatnonzero(room < 0)[: len(groups[place])]
        if len(free) < len(groups[place]):
            return None
        room.flat[free] = groups[place]
    return Mesh(ranks)


def _conventional_first(observation: Observation, shape: Shape) -> list[Arrangement]:
    """A tensor's arrangements. First come those where earlier axes cut earlier dimensions."""

    def cut_dims(arrangement: Arrangement) -> list[int]:
        return [-1 if one.dim is None else one.dim for one in arrangement.placements]

    if observation.grid is None:
        return []
    return sorted(observation.grid.arrangements(shape), key=cut_dims)


def _with_writers(
    coordinates: Ints, shape: Shape, observation: Observation, arrangement: Arrangement
) -> Ints | None:
    """`coordinates`, with those that an arrangement gives the writers. None if they clash."""
    coordinates = coordinates.copy()
    for cut, axes, splits in arrangement.lookups:
        sizes = [shape[axis] for axis in axes]
        places = np.zeros(cut.pieces, np.int64)
        places[cut.piece_at(splits, np.arange(prod(sizes)))] = np.arange(prod(sizes))
        rows = (cut.piece_of_chunk < cut.nonempty_pieces) & (observation.writers >= 0)
        wanted = np.column_stack(np.unravel_index(places[cut.piece_of_chunk[rows]], sizes))
        where = observation.writers[rows, None], np.array(axes)
        if ((coordinates[where] >= 0) & (coordinates[where] != wanted)).any():
            return None
        coordinates[where] = wanted
    return coordinates


def _mesh_shapes(size: int) -> list[Shape]:
    """Every shape of a mesh of `size` ranks, those with the fewest axes first."""
    factors = divisors(size)
    level: list[Shape] = [(size,)]
    shapes = level.copy()
    for _ in range(MAX_INFERRED_DIMS - 1):
        next_level = []
        for *leading, last in level:
            for factor in factors:
                if factor < last and last % factor == 0:
                    next_level.append((*leading, factor, last // factor))
        level = next_level
        shapes += level
    return shapes


def named_stage_axes(mesh: Mesh) -> Shape:
    return tuple(axis for axis, name in enumerate(mesh.names or ()) if _STAGE_NAME.match(name))


def flattenings(job: JobMesh) -> list[JobMesh]:
    """The meshes made by merging neighbouring dimensions, as torchtitan's `dp_shard_cp` is."""
    ndim = len(job.shape)
    found = []
    # A choice says for each axis after the first whether it joins the one before it.
    choices = sorted(product((False, True), repeat=ndim - 1), key=sum)
    for joins in choices[1:]:  # the first choice merges nothing
        starts = [axis for axis in range(1, ndim) if not joins[axis - 1]]
        runs = [range(start, end) for start, end in pairwise([0, *starts, ndim])]
        merged_axes = chain.from_iterable(run for run in runs if len(run) > 1)
        if set(job.stage_axes).isdisjoint(merged_axes):
            found.append(_flattened(job, runs))
    return found


def _flattened(job: JobMesh, runs: Sequence[range]) -> JobMesh:
    """The mesh with each run of axes merged into one."""
    names = None
    if job.mesh.names:
        names = tuple("_".join(job.mesh.names[run.start : run.stop]) for run in runs)
    ranks = job.mesh.ranks.reshape([prod(job.shape[run.start : run.stop]) for run in runs])
    stage_axes = tuple(axis for axis, run in enumerate(runs) if run[0] in job.stage_axes)
    return JobMesh(Mesh(ranks, names), job.position_of_rank, stage_axes, job.stacked)
