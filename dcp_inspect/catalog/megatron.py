"""Finds the mesh of a Megatron Core job, from its saved arguments or else from its chunks.

Megatron saves no DTensors. It stacks layers, stores a chunk for each, and may have data-parallel
ranks take turns to write the chunks of one part. But its order of ranks is fixed. `Layouts` calls
`megatron_layouts` for a checkpoint in which `megatron_trace` finds Megatron.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.candidates import Candidate, JobMesh, Observation, candidates_on
from dcp_inspect.geometry.inference import MeshSearch, named_stage_axes
from dcp_inspect.geometry.mesh import MAX_RANKS, Mesh
from dcp_inspect.geometry.stages import stacks_layers
from dcp_inspect.keys.folding import EXPERT

COMMON_STATE = ("common.pt", "common_state/shard_0_1")
"""The side file or, in later releases, the object that holds the job's arguments and its step."""

_SIZES = {
    "world": "world_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "tp": "tensor_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
_REPLICA_NAMES = ("dp", "edp", "cp", "data")


class MegatronLayouts(NamedTuple):
    job: JobMesh
    candidates: Mapping[str, Candidate]
    recorded: tuple[str, ...]  # the dimensions whose sizes the arguments give
    contradicted: bool = False  # the arguments give sizes that do not fit the chunks

    @property
    def is_recorded(self) -> bool:
        return {"pp", "tp"} <= set(self.recorded)


def megatron_trace(index: Index) -> str | None:
    """What shows that Megatron Core saved this."""
    fields = index.attributes.get("fields")
    has_records = isinstance(fields, frozenset) and "mcore_data" in fields
    if has_records or any(name.startswith("megatron.") for name in index.classes):
        return "Megatron Core (its records are in the metadata)"
    if "metadata.json" not in index.listing:
        return None
    if "common.pt" in index.listing:
        return "probably Megatron Core (common.pt and metadata.json)"
    if any("/shard_" in key for key in index.objects):
        return "probably Megatron Core (metadata.json and sharded objects)"
    return None


def megatron_layouts(
    search: MeshSearch,
    roles: Mapping[str, str],
    arguments: Mapping[str, Any],
    declared: JobMesh | None,
) -> MegatronLayouts | None:
    """None unless a mesh in Megatron's order explains most of the model's tensors."""
    if declared is not None:
        declared = _with_parallel_save(declared)
        has_expert_axis = "ep" in (declared.mesh.names or ())
        return _layouts_on(declared, declared if has_expert_axis else None, search, roles, ())

    saved = _saved_sizes(arguments)
    inferred = {"world": search.world_size, "pp": search.stages.size, "tp": _tp_size(search, roles)}
    attempts: list[dict[str, int]] = [{}]
    # A converted checkpoint may keep the arguments of the job that it came from.
    if saved and _sizes_agree(saved, inferred):
        attempts.insert(0, saved)
    for trusted in attempts:
        sizes = inferred | trusted
        if "pp" in trusted:
            dp_first = arguments.get("use_tp_pp_dp_mapping") is True
        else:
            dp_first = search.stages.size * search.stages.stride < sizes["world"]
        job = _job(sizes, {"cp": sizes.get("cp", 1), "tp": sizes["tp"]}, "dp", dp_first)
        if job is None:
            continue
        expert_job = None
        if "ep" in trusted:
            expert_axes = {"ep": sizes["ep"], "etp": sizes.get("etp", sizes["tp"])}
            expert_job = _job(sizes, expert_axes, "edp", dp_first)
        found = _layouts_on(job, expert_job, search, roles, tuple(trusted))
        if found is not None:
            return found._replace(contradicted=bool(saved) and not trusted)
    return None


def _saved_sizes(arguments: Mapping[str, Any]) -> dict[str, int]:
    """The plausible sizes among the job's arguments, by the short names of `_SIZES`."""
    sizes = {}
    for name, argument in _SIZES.items():
        size = arguments.get(argument)
        if type(size) is int and 0 < size <= MAX_RANKS:
            sizes[name] = size
    return sizes


def _sizes_agree(saved: Mapping[str, int], inferred: Mapping[str, int]) -> bool:
    """The files may show too few ranks, and no stages, but never another tensor-parallel size."""
    if "tp" in saved and saved["tp"] != inferred["tp"]:
        return False
    if saved.get("world", MAX_RANKS) < inferred["world"]:
        return False
    return "pp" not in saved or inferred["pp"] in (1, saved["pp"])


def _tp_size(search: MeshSearch, roles: Mapping[str, str]) -> int:
    """The tensor-parallel size, from the number of pieces that the dense matrices are cut into.

    Columns decide if any are cut. Rows are less sure: a gated layer has twice as many pieces.
    """
    row_pieces = set()
    column_pieces = set()
    for key, observation in search.keys.items():
        if roles[key] != "model" or EXPERT.search(key) or observation.grid is None:
            continue
        matrix_ndim = 3 if stacks_layers(key, observation) else 2
        if len(observation.shape) == matrix_ndim:
            column_pieces.add(observation.grid.shape[-1])
            if "fc1" not in key:
                row_pieces.add(observation.grid.shape[-2])
    if column_pieces - {1}:
        return max(column_pieces)
    return min(row_pieces - {1}, default=1)


def _job(
    sizes: Mapping[str, int], inner_axes: dict[str, int], dp_name: str, dp_first: bool
) -> JobMesh | None:
    """A mesh in Megatron's order, in which data parallelism takes the ranks that are left."""
    replicas, rest = divmod(sizes["world"], sizes["pp"] * prod(inner_axes.values()))
    if rest:
        return None
    if dp_first:
        axes = {dp_name: replicas, "pp": sizes["pp"], **inner_axes}
    else:
        axes = {"pp": sizes["pp"], dp_name: replicas, **inner_axes}
    axes = {name: size for name, size in axes.items() if size > 1} or {dp_name: 1}
    mesh = Mesh.row_major(tuple(axes.values()), tuple(axes))
    return _with_parallel_save(JobMesh.of(mesh, named_stage_axes(mesh)))


def _with_parallel_save(job: JobMesh) -> JobMesh:
    names = job.mesh.names or ()
    replica_axes = tuple(axis for axis, name in enumerate(names) if name.startswith(_REPLICA_NAMES))
    return replace(job, parallel_save_axes=replica_axes)


def _layouts_on(
    job: JobMesh,
    expert_job: JobMesh | None,
    search: MeshSearch,
    roles: Mapping[str, str],
    recorded: tuple[str, ...],
) -> MegatronLayouts | None:
    """Each tensor's candidate on the given meshes, or None if too few tensors have one."""
    model = {key: observation for key, observation in search.keys.items() if roles[key] == "model"}
    grids = {observation.grid for observation in model.values()}
    known: dict[tuple[Observation, JobMesh], Candidate | None] = {}
    candidates = {}
    for key, observation in search.keys.items():
        mesh = expert_job if EXPERT.search(key) else job
        # Optimizer state that is not cut like a parameter is spread over the replicas.
        if mesh is None or observation.grid not in grids:
            continue
        if (observation, mesh) not in known:
            found = candidates_on(observation, mesh, observation.fits(mesh))
            known[observation, mesh] = next(found, None)
        candidate = known[observation, mesh]
        if candidate is not None:
            candidates[key] = candidate
    dense = [key for key in model if not EXPERT.search(key)]
    # Stages of unequal length fit no placement, but the mesh still holds for the other tensors.
    needed = 0 if search.stages.size > 1 else len(dense) // 2
    if len(candidates.keys() & dense) <= needed:
        return None
    return MegatronLayouts(job, candidates, recorded)
