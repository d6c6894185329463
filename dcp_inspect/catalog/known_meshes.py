"""Meshes that need no guessing: the one that a user declares, and those that were recorded.

`Layouts` calls this before it infers anything. Neither kind is believed unless it fits the files.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain

import numpy as np

from dcp_inspect import mention
from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.recorded import RecordedLayout, decode
from dcp_inspect.geometry.candidates import Candidate, JobMesh, Observation
from dcp_inspect.geometry.inference import MeshSearch, named_stage_axes
from dcp_inspect.geometry.mesh import MAX_MESH_DIMS, MAX_RANKS, Mesh
from dcp_inspect.geometry.placements import REPLICATE, parse_placements
from dcp_inspect.wording import counted, rank_list


def declared_job(mesh: Mesh, index: Index, search: MeshSearch) -> JobMesh:
    """The user's mesh, unless its ranks cannot be those that saved."""
    world = search.world_size
    if index.world_size is None:
        return JobMesh.of(mesh, named_stage_axes(mesh))
    stages_are_outermost = search.stages.size * search.stages.stride == world
    stages = search.stages.size if stages_are_outermost else 1
    if stages > 1 and mesh.size * stages == world and mesh.is_row_major:
        # The user gave the mesh of one pipeline stage.
        names = ("stage", *mesh.names) if mesh.names else None
        return JobMesh.of(Mesh.row_major((stages, *mesh.shape), names), (0,), stacked=True)
    if mesh.size < world or (mesh.size > world and not _may_hide_ranks(index)):
        raise UsageError(
            f"The mesh {mesh} has {counted(mesh.size, 'rank')}, but the files show that "
            f"{counted(world, 'rank')} saved this checkpoint. Declare the mesh of the whole "
            "saving job, with its pipeline and replica dimensions, or leave "
            f"{mention.option('mesh', of='open')} out. To try another mesh for loading, use "
            "plan_load()."
        )
    absent = set(range(world)) - set(mesh.ranks.ravel().tolist())
    if absent:
        raise UsageError(
            f"The mesh {mesh} lacks {rank_list(absent)} of the {world:,} that saved this "
            "checkpoint. Give global ranks, counted from 0."
        )
    looks_staged = not mesh.names and mesh.shape[0] == stages > 1 and mesh.is_row_major
    return JobMesh.of(mesh, (0,) if looks_staged else named_stage_axes(mesh))


def _may_hide_ranks(index: Index) -> bool:
    """Whether the highest ranks could have written nothing, and left no empty file either."""
    if not index.dialect.idle_ranks_leave_files:
        return True
    if any(info.size == 0 for info in index.listing.values()):
        return False
    whole_tensors = [entry.first_row for entry in index.tensors.values() if len(entry.chunks) == 1]
    objects = range(index.chunk_count, len(index.rank))
    writers = index.rank[[*whole_tensors, *objects]]
    # Ranks stay idle only under deduplication to the lowest rank, where rank 0 writes all of these.
    return len(writers) > 1 and not writers.any()


def confirmed_records(
    index: Index, observations: Mapping[str, Observation]
) -> tuple[dict[str, Candidate], str | None]:
    """The recorded layouts that reproduce their tensors' chunks, and a phrase about the rest."""
    try:
        records = {} if index.recorded is None else decode(index.recorded)
    except CheckpointError:
        return {}, "the recorded layouts could not be read"
    # Keys share their tuple of layouts, whose identity is far cheaper to hash than its ranks.
    shared = {id(layouts): layouts for layouts in records.values()}
    jobs = {identity: _recorded_job(layouts) for identity, layouts in shared.items()}

    @cache
    def confirm(observation: Observation, identity: int) -> Candidate | None:
        return _recorded_candidate(observation, jobs[identity], shared[identity][0].placements)

    confirmed = {}
    refuted = 0
    for key, observation in observations.items():
        if key not in records:
            continue
        candidate = confirm(observation, id(records[key]))
        if candidate is None:
            refuted += 1
        else:
            confirmed[key] = candidate
    if not refuted:
        return confirmed, None
    return confirmed, f"what was recorded does not give the chunks of {counted(refuted, 'tensor')}"


def _recorded_job(layouts: tuple[RecordedLayout, ...]) -> JobMesh | None:
    """The sub-meshes that hold one key, stacked. None unless they are alike."""
    first = layouts[0]
    if len({(one.ranks.shape, one.placements) for one in layouts}) > 1:
        return None
    ranks = np.stack(sorted((one.ranks for one in layouts), key=lambda ranks: int(ranks.min())))
    if ranks.max() >= MAX_RANKS or first.ranks.ndim > MAX_MESH_DIMS:
        return None
    names = ("stage", *first.dim_names) if first.dim_names else None
    return JobMesh.of(Mesh(ranks, names), stacked=True)


def _recorded_candidate(
    observation: Observation, job: JobMesh | None, spelled: tuple[str, ...]
) -> Candidate | None:
    """What was recorded, provided that it reproduces the chunks and their writers."""
    if job is None or observation.grid is None or not observation.could_be_dtensor:
        return None
    try:
        placements = (REPLICATE, *parse_placements(spelled))
    except UsageError:
        return None
    ndim = len(observation.shape)
    if any(p.dim is not None and not -ndim <= p.dim < ndim for p in placements):
        return None
    placements = tuple(p if p.dim is None else p._replace(dim=p.dim % ndim) for p in placements)
    arrangement = observation.grid.arrange(job.shape, placements)
    if arrangement is None or not observation.agrees(job, arrangement):
        return None
    return Candidate(
        observation, job, tuple(range(1, len(placements))), placements, on_every_slice=True
    )


def whole_recorded_job(candidates: Iterable[Candidate], world_size: int) -> JobMesh | None:
    """A recorded mesh that spans the job or, failing that, equal sub-meshes that do so together."""
    # By shape and axis names: for each group of keys, the sub-meshes that hold it.
    families: dict[object, list[list[Mesh]]] = {}
    for job in dict.fromkeys(candidate.job for candidate in candidates):
        names = job.mesh.names and job.mesh.names[1:]
        sub_meshes = [Mesh(ranks, names) for ranks in job.mesh.ranks]
        families.setdefault((job.shape[1:], names), []).append(sub_meshes)
    jobs = []
    for family in families.values():
        mesh = family[0][0]
        if mesh.size >= world_size:
            jobs.append(JobMesh.of(mesh, named_stage_axes(mesh)))
    if not jobs:
        for family in families.values():
            stitched = _stitched(family, world_size)
            if stitched is not None:
                jobs.append(stitched)
    return max(jobs, key=lambda job: len(job.shape), default=None)


def job_with_stages(mesh: Mesh, recorded: Iterable[Candidate]) -> JobMesh:
    """A mesh that is known to be the job's, with the dimensions along which its stages lie.

    They are those that are named so, and those in which most recorded tensors keep to one slice.
    """
    job = JobMesh.of(mesh)
    tensor_counts = Counter(candidate.job for candidate in recorded)
    stage_axes = set(named_stage_axes(mesh))
    for axis, size in enumerate(mesh.shape):
        in_one_slice = 0
        for held_on, count in tensor_counts.items():
            coordinates = job.coordinate(job.positions(held_on.mesh.ranks.ravel()), (axis,))
            if size > 1 and coordinates.min() == coordinates.max():
                in_one_slice += count
        if 2 * in_one_slice > tensor_counts.total():
            stage_axes.add(axis)
    return JobMesh.of(mesh, tuple(sorted(stage_axes)))


def _stitched(family: list[list[Mesh]], world_size: int) -> JobMesh | None:
    """Equal sub-meshes stacked into one mesh, if they are disjoint and cover the job.

    `family` has the sub-meshes that hold each group of keys. If those differ, they are stages.
    """
    meshes = sorted(set(chain(*family)), key=lambda mesh: int(mesh.ranks.min()))
    ranks = np.stack([mesh.ranks for mesh in meshes])
    are_disjoint = len(np.unique(ranks)) == ranks.size
    if not are_disjoint or ranks.size < world_size:
        return None
    names = meshes[0].names and ("sub-mesh", *meshes[0].names)
    staged = len(set(map(tuple, family))) > 1
    return JobMesh.of(Mesh(ranks, names), (0,) if staged else ())
