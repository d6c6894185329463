"""The mesh of a Megatron Core job, from its saved arguments or else from its chunks.

Megatron saves no DTensors. It stacks layers, stores a chunk for each, and may deal the chunks of
one part out among data-parallel ranks. But its order of ranks is fixed.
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
        own = _dealing(declared)
        return _on(own, own if "ep" in (own.mesh.names or ()) else None, search, roles, ())
    given = {name: arguments.get(argument) for name, argument in _SIZES.items()}
    sizes = {name: n for name, n in given.items() if type(n) is int and 0 < n <= MAX_RANKS}
    shown = {"world": search.world_size, "pp": search.stages.size, "tp": _tp_size(search, roles)}
    # A converted checkpoint may keep the arguments of the job that it came from.
    agrees = (
        sizes.get("tp", shown["tp"]) == shown["tp"]
        and sizes.get("world", MAX_RANKS) >= shown["world"]
    )
    agrees &= shown["pp"] in (1, sizes.get("pp", shown["pp"]))
    dp_outermost = arguments.get("use_tp_pp_dp_mapping") is True
    for known in [sizes, {}] if agrees and sizes else [{}]:
        n = shown | known
        dp_first = dp_outermost if "pp" in known else prod(search.stages) < n["world"]
        job = _job(n, {"cp": n.get("cp", 1), "tp": n["tp"]}, "dp", dp_first)
        inner = {"ep": n.get("ep", 1), "etp": n.get("etp", n["tp"])}
        of_experts = _job(n, inner, "edp", dp_first) if "ep" in known else None
        if job and (found := _on(job, of_experts, search, roles, tuple(known))):
            return found._replace(contradicted=bool(sizes) and not known)
    return None


def _tp_size(search: MeshSearch, roles: Mapping[str, str]) -> int:
    """From the columns, if any are cut: a gated layer has twice as many pieces of rows."""
    rows, columns = set(), {1}
    for key, seen in search.keys.items():
        is_dense = roles[key] == "model" and not EXPERT.search(key)
        if is_dense and seen.grid and len(seen.shape) - stacks_layers(key, seen) == 2:
            columns.add(seen.grid.shape[-1])
            rows.add(1 if "fc1" in key else seen.grid.shape[-2])
    return max(columns) if len(columns) > 1 else min(rows - {1}, default=1)


def _job(n: Mapping[str, int], inner: dict[str, int], dp: str, dp_first: bool) -> JobMesh | None:
    replicas, rest = divmod(n["world"], n["pp"] * prod(inner.values()))
    if rest:
        return None
    sizes = ({dp: replicas, "pp": n["pp"]} if dp_first else {"pp": n["pp"], dp: replicas}) | inner
    sizes = {name: size for name, size in sizes.items() if size > 1} or {dp: 1}
    mesh = Mesh.row_major(tuple(sizes.values()), tuple(sizes))
    return _dealing(JobMesh.of(mesh, named_stage_axes(mesh)))


def _dealing(job: JobMesh) -> JobMesh:
    names = enumerate(job.mesh.names or ())
    return replace(job, dealt_axes=tuple(a for a, name in names if name.startswith(_REPLICA_NAMES)))


def _on(
    job: JobMesh,
    of_experts: JobMesh | None,
    search: MeshSearch,
    roles: Mapping[str, str],
    recorded: tuple[str, ...],
) -> MegatronLayouts | None:
    """Optimizer state that is not cut like a parameter is spread over the replicas: leave it."""
    model = {key: seen for key, seen in search.keys.items() if roles[key] == "model"}
    grids = {seen.grid for seen in model.values()}
    known: dict[tuple[Observation, JobMesh], Candidate | None] = {}
    candidates = {}
    for key, seen in search.keys.items():
        if seen.grid in grids and (mesh := of_experts if EXPERT.search(key) else job):
            if (seen, mesh) not in known:
                known[seen, mesh] = next(candidates_on(seen, mesh, seen.fits(mesh)), None)
            if candidate := known[seen, mesh]:
                candidates[key] = candidate
    dense = [key for key in model if not EXPERT.search(key)]
    # Stages of unequal length fit no placement, but the mesh still holds for the other tensors.
    needed = 0 if search.stages.size > 1 else len(dense) // 2
    if sum(key in candidates for key in dense) <= needed:
        return None
    return MegatronLayouts(job, candidates, recorded)
