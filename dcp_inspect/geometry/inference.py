"""Choosing among job-wide meshes, on the evidence of all tensors together."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise, product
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
    _usual: dict[JobMesh, Counter[Placements]] = field(default_factory=dict, init=False)
    _misses: Counter[JobMesh] = field(default_factory=Counter, init=False)

    @cached_property
    def sharded(self) -> Counter[Observation]:
        """How many keys show each observation that has more than one chunk."""
        return Counter(seen for seen in self.keys.values() if not seen.is_whole)

    @cached_property
    def voters(self) -> list[Observation]:
        """Experts have no say, since expert parallelism arranges the ranks in a mesh of its own."""
        dense = {seen for key, seen in self.keys.items() if not EXPERT.search(key)}
        able = list(filter(_is_searched, self.sharded))
        return [seen for seen in able if seen in dense] or able

    @cached_property
    def omits_empty(self) -> bool:
        """Whether this looks like FSDP1, which shards over all ranks and records no empty shard."""
        grids = [seen.grid for seen in self.sharded if seen.grid is not None]
        if any(cut.has_empty for grid in grids for cut in grid.cuts):
            return False
        flat = next(job for job in self._jobs if len(job.shape) == 1)
        return (
            2 * sum(n for seen, n in self.sharded.items() if seen.fits(flat)) > self.sharded.total()
        )

    @cached_property
    def ranking(self) -> list[JobMesh]:
        """The meshes that explain the most keys come first, and the plainest among equals.

        Only keys that the leader of the moment fails on are tried against every mesh.
        """
        voters = self.voters
        witnesses: set[Observation] = set()
        leader = self._jobs[0]
        while len(witnesses) < _MAX_WITNESSES:
            unexplained = (s for s in voters if s not in witnesses and not self.fits(s, leader))
            witness = next(filter(self._fits_any, unexplained), None)
            if witness is None:
                break
            witnesses.add(witness)
            missed = (job for job in self._jobs if not self.fits(witness, job))
            self._misses.update(dict.fromkeys(missed, self.sharded[witness]))
            leader = min(self._jobs, key=self._misses.__getitem__)
        return sorted(self._jobs, key=self._misses.__getitem__)

    def best_meshes(self) -> Iterator[JobMesh]:
        """The likeliest mesh, then the others that explain every key that it explains."""
        explained = [seen for seen in self.sharded if self.fits(seen, self.ranking[0])]
        for job in self.ranking:
            if self._misses[job] > self._misses[self.ranking[0]]:
                return
            if all(self.fits(seen, job) for seen in explained):
                yield job

    @cached_property
    def permuted_mesh(self) -> Mesh | None:
        """Where no row-major mesh explains all tensors, one with other ranks that does."""
        sharded = list(self.voters)
        if not all(seen.could_be_dtensor for seen in self.sharded):
            return None
        if all(self.fits(seen, self.ranking[0]) for seen in sharded):
            return None
        # The tensor that is cut along the most dimensions leaves the least open.
        cuts = {s: tuple(n for n in s.grid.shape if n > 1) for s in sharded if s.grid}
        sharded.sort(key=lambda seen: (-len(cuts[seen]), -len(seen.writers)))
        shapes = sorted((job.shape for job in self._jobs), key=cuts[sharded[0]].__ne__)
        possible = (shape for shape in shapes if _in_order(sharded[0], shape))
        for shape in islice(possible, _MAX_PERMUTED_SHAPES):
            if mesh := _permuted(shape, sharded):
                job = JobMesh.of(mesh)
                if all(self.fits(seen, job) for seen in sharded):
                    return mesh
        return None

    def fits(self, seen: Observation, job: JobMesh) -> list[Placements]:
        exact = seen.fits(job)
        if exact or len(job.shape) > 1 or not self.omits_empty:
            return exact
        return seen.fits(job, omits_empty=True)

    def candidates(self, seen: Observation) -> Iterator[Candidate]:
        for job in self.ranking[: None if _is_searched(seen) else 1]:
            fits = self.fits(seen, job)
            is_leader = job is self.ranking[0]
            yield from candidates_on(seen, job, self.usual_first(fits, job) if is_leader else fits)

    def usual_first(self, fits: list[Placements], job: JobMesh) -> list[Placements]:
        """Writers on a mesh's diagonal fit either dimension. The other tensors tell which it is.

        Failing that, a dimension that cuts columns is tensor parallel, and cuts fewer tensors.
        """
        if len(fits) < 2:
            return fits
        if job not in self._usual:
            votes = self._usual[job] = Counter()
            for seen in self.voters:
                votes.update(dict.fromkeys(seen.fits(job), self.sharded[seen]))
        votes = self._usual[job]
        by_columns = {axis for fit in votes for axis, p in enumerate(fit) if p.dim}
        return sorted(
            fits, key=lambda f: (-votes[f], sum(f[a].dim is not None for a in by_columns))
        )

    def _fits_any(self, seen: Observation) -> bool:
        return any(self.fits(seen, job) for job in self._jobs)

    @cached_property
    def _jobs(self) -> list[JobMesh]:
        ranks, staged = np.arange(self.world_size), {}
        if (count := self.stages.size) > 1:
            sides = (self.world_size // (count * self.stages.stride), self.stages.stride)
            for outer, inner in product(*(_mesh_shapes(n) if n > 1 else [()] for n in sides)):
                if len(outer) + len(inner) <= MAX_INFERRED_DIMS:
                    staged[*outer, count, *inner] = (len(outer),)
        return [
            JobMesh(Mesh(ranks.reshape(shape)), None, staged.get(shape, ()))
            for shape in dict.fromkeys([*sorted(staged, key=len), *_mesh_shapes(self.world_size)])
        ]


def _is_searched(seen: Observation) -> bool:
    """Flat buffers of many chunks come in thousands, and say nothing of the mesh."""
    return seen.could_be_dtensor or (seen.has_several_each and len(seen.shape) > 1)


def _permuted(shape: Shape, observations: Iterable[Observation]) -> Mesh | None:
    """Ranks put where their chunks need them. Those that nothing ties down fill the rest."""
    size = prod(shape)
    coordinates = np.full((size, len(shape)), -1)
    for seen in observations:
        options = (_with_writers(coordinates, shape, seen, one) for one in _in_order(seen, shape))
        found = next((option for option in options if option is not None), None)
        if found is None and _in_order(seen, shape):
            return None
        coordinates = coordinates if found is None else found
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


def _in_order(seen: Observation, shape: Shape) -> list[Arrangement]:
    """As meshes are usually written: earlier mesh dimensions cut earlier tensor dimensions."""
    found = seen.grid.arrangements(shape) if seen.grid else []
    return sorted(found, key=lambda one: [-1 if p.dim is None else p.dim for p in one.placements])


def _with_writers(
    coordinates: Ints, shape: Shape, seen: Observation, arrangement: Arrangement
) -> Ints | None:
    """The ranks' coordinates and those that an arrangement gives the writers, unless they clash."""
    coordinates = coordinates.copy()
    for cut, axes, splits in arrangement.lookups:
        sizes = [shape[axis] for axis in axes]
        places = np.zeros(cut.pieces, np.int64)
        places[cut.piece_at(splits, np.arange(prod(sizes)))] = np.arange(prod(sizes))
        rows = (cut.piece_of_chunk < cut.solid_pieces) & (seen.writers >= 0)
        wanted = np.column_stack(np.unravel_index(places[cut.piece_of_chunk[rows]], sizes))
        where = seen.writers[rows, None], np.array(axes)
        if ((coordinates[where] >= 0) & (coordinates[where] != wanted)).any():
            return None
        coordinates[where] = wanted
    return coordinates


def _mesh_shapes(size: int) -> list[Shape]:
    """Fewest dimensions first."""
    factors = divisors(size)
    level: list[Shape] = [(size,)]
    shapes = level.copy()
    for _ in range(MAX_INFERRED_DIMS - 1):
        level = [
            (*shape[:-1], outer, shape[-1] // outer)
            for shape in level
            for outer in factors
            if outer < shape[-1] and shape[-1] % outer == 0
        ]
        shapes += level
    return shapes


def named_stage_axes(mesh: Mesh) -> Shape:
    return tuple(axis for axis, name in enumerate(mesh.names or ()) if _STAGE_NAME.match(name))


def flattenings(job: JobMesh) -> list[JobMesh]:
    """The meshes made by merging neighbouring dimensions, as torchtitan's `dp_shard_cp` is."""
    ndim, found = len(job.shape), []
    for merged in sorted(product((False, True), repeat=ndim - 1), key=sum)[1:]:
        bounds = [0, *(axis for axis in range(1, ndim) if not merged[axis - 1]), ndim]
        runs = [range(start, end) for start, end in pairwise(bounds)]
        if not any(axis in job.stage_axes for run in runs if len(run) > 1 for axis in run):
            found.append(_flattened(job, runs))
    return found


def _flattened(job: JobMesh, runs: Sequence[range]) -> JobMesh:
    old_names = job.mesh.names
    names = tuple("_".join(old_names[a] for a in run) for run in runs) if old_names else None
    ranks = job.mesh.ranks.reshape([prod(job.shape[axis] for axis in run) for run in runs])
    stage_axes = tuple(axis for axis, run in enumerate(runs) if run[0] in job.stage_axes)
    return JobMesh(Mesh(ranks, names), job.position_of_rank, stage_axes, job.stacked)
