"""Choosing among job-wide meshes, on the evidence of all tensors together."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from math import isqrt, prod

import numpy as np

from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.candidates import Candidate, JobMesh, Observation, candidates_on
from dcp_inspect.geometry.grid import Grid, Shape, find_grid
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import Placements

MAX_INFERRED_DIMS = 3
_MAX_WITNESSES = 32
_LAYER = re.compile(r".*[./]\d+(?=[./])|.*(?=[./])|.*", re.DOTALL)
_EXPERT = re.compile(r"(^|[._])experts?[._]")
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
    _misses: Counter[JobMesh] = field(default_factory=Counter, init=False)

    @cached_property
    def sharded(self) -> Counter[Observation]:
        """How many keys show each observation that has more than one chunk."""
        return Counter(seen for seen in self.keys.values() if not seen.is_whole)

    @cached_property
    def stages(self) -> int:
        return count_stages(self.keys, self.world_size)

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

        Only keys that the leader of the moment fails on are tried against every mesh. Experts have
        no say, since expert parallelism arranges the same ranks in a mesh of its own.
        """
        dense = {seen for key, seen in self.keys.items() if not _EXPERT.search(key)}
        voters = [seen for seen in self.sharded if seen in dense] or list(self.sharded)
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

    def fits(self, seen: Observation, job: JobMesh) -> list[Placements]:
        exact = seen.fits(job)
        if exact or len(job.shape) > 1 or not self.omits_empty:
            return exact
        return seen.fits(job, omits_empty=True)

    def candidates(self, seen: Observation) -> Iterator[Candidate]:
        for job in self.ranking if seen.could_be_dtensor else ():
            yield from candidates_on(seen, job, self.fits(seen, job))

    def _fits_any(self, seen: Observation) -> bool:
        return seen.could_be_dtensor and any(self.fits(seen, job) for job in self._jobs)

    @cached_property
    def _jobs(self) -> list[JobMesh]:
        ranks, stages = np.arange(self.world_size), self.stages
        within = _mesh_shapes(self.world_size // stages) if stages > 1 else []
        staged = [(stages, *shape) if shape != (1,) else (stages,) for shape in within]
        return [
            JobMesh(Mesh(ranks.reshape(shape)), None, (0,) if shape in staged else ())
            for shape in dict.fromkeys([*staged, *_mesh_shapes(self.world_size)])
        ]


def _divisors(number: int) -> list[int]:
    """Those above 1, in rising order."""
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)} - {1})


def _mesh_shapes(size: int) -> list[Shape]:
    """Fewest dimensions first."""
    divisors = _divisors(size)
    level: list[Shape] = [(size,)]
    shapes = level.copy()
    for _ in range(MAX_INFERRED_DIMS - 1):
        level = [
            (*shape[:-1], outer, shape[-1] // outer)
            for shape in level
            for outer in divisors
            if outer < shape[-1] and shape[-1] % outer == 0
        ]
        shapes += level
    return shapes


def count_stages(keys: Mapping[str, Observation], world_size: int) -> int:
    """The number of pipeline stages, taken as equal runs of ranks, or 1 if none are apparent.

    Under HSDP too, one run of ranks writes each tensor. But deduplication deals a layer's tensors
    out among the replicas, whereas a stage writes all of them, and every stage has layers.
    """
    spans = {
        seen: (seen.known_writers.min(), seen.known_writers.max())
        for seen in set(keys.values())
        if len(seen.known_writers)
    }
    latest: dict[str, Observation] = {}
    neighbours = []
    for key, seen in keys.items():
        if seen in spans and (match := _LAYER.match(key)):
            if match[0] in latest:
                neighbours.append((*spans[latest[match[0]]], *spans[seen]))
            latest[match[0]] = seen
    table = np.array(neighbours, np.int64).reshape(-1, 4)
    for stages in reversed(_divisors(world_size)):
        runs = table // (world_size // stages)
        confined = runs[(runs == runs[:, :1]).all(axis=1), 0]
        if len(confined) >= max(3, 0.9 * len(table)) and len(set(confined.tolist())) == stages:
            return stages
    return 1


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
