"""Names the style of parallelism that the layouts suggest, for the first line of the summary."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod

from dcp_inspect.catalog.layouts import Layouts
from dcp_inspect.geometry.candidates import Candidate, JobMesh
from dcp_inspect.keys.folding import EXPERT
from dcp_inspect.keys.weights import flat_parameters
from dcp_inspect.wording import counted

_PARAMETER = re.compile(r"weight|bias|scale")


def describe_parallelism(layouts: Layouts, roles: Mapping[str, str], world_size: int | None) -> str:
    """Such as 'FSDP-style over 4 ranks'. The files show how tensors were cut, and not by what."""
    if flat_parameters(roles):
        return f"FSDP1's flat parameters (LOCAL_STATE_DICT) over {_ranks(world_size)}"
    job = layouts.job
    if job is None and layouts.evidence == "unsharded":
        return "whole tensors, from an unknown number of ranks"
    if job is None:
        return f"sharded in no usual style, by {_ranks(world_size)}"
    if job.mesh.size == 1:
        return "one rank"

    likeliest = _likeliest_candidates(layouts, roles)
    dense = {key: one for key, one in likeliest.items() if not EXPERT.search(key)} or likeliest
    uses: dict[int, str] = {}
    sizes: dict[str, int] = {}  # by use
    for axis, size in enumerate(job.shape):
        if size > 1 and axis not in job.stage_axes:
            use = _axis_use(job, axis, dense)
            uses[axis] = use
            sizes[use] = sizes.get(use, 1) * size

    ranks = prod(sizes.values())
    style = _style(sizes) if dense else _style_without_roles(layouts)
    text = f"{style} over {counted(ranks, 'rank')}"
    if len(sizes) > 1:
        factors = " × ".join(f"{size:,} {use}" for use, size in sizes.items())
        text += f" ({factors})"
    stages = job.mesh.size // ranks
    if stages > 1 and ranks > 1:
        text = f"{stages:,} pipeline stages, each {text}"
    elif stages > 1:
        text = f"{stages:,} pipeline stages of one rank"

    extras = []
    if layouts.experts_are_on_different_ranks or _has_expert_axis(job, uses, likeliest):
        extras.append("expert parallelism")
    if "FSDP shards" not in sizes and _state_is_spread(layouts, roles):
        extras.append("sharded optimizer state")
    if extras:
        text += f", with {' and '.join(extras)}"
    return text if world_size else f"{text}, at the least"


def _likeliest_candidates(layouts: Layouts, roles: Mapping[str, str]) -> dict[str, Candidate]:
    """Those of the model's tensors or, without a model, the optimizer's. Scalars are left out."""
    wanted_role = "model" if "model" in roles.values() else "optimizer"
    candidates = {}
    for key, role in roles.items():
        if role == wanted_role:
            candidate = layouts[key].likeliest
            if candidate is not None and candidate.observation.shape:
                candidates[key] = candidate
    return candidates


def _ranks(count: int | None) -> str:
    return counted(count, "rank") if count else "an unknown number of ranks"


def _style_without_roles(layouts: Layouts) -> str:
    """The style of a checkpoint in which no key is named like a model's or an optimizer's."""
    if all(layout.observation.is_whole for layout in layouts.values()):
        return "whole tensors"
    return "sharded"


def _style(sizes: Mapping[str, int]) -> str:
    has_replicas = "replicas" in sizes
    has_tp = "TP shards" in sizes
    if "FSDP shards" in sizes:
        name = "HSDP" if has_replicas else "FSDP"
        return f"{name} + TP" if has_tp else f"{name}-style"
    if not has_tp:
        return "DDP-style (whole tensors)"
    return "data parallel + TP" if has_replicas else "tensor parallel (TP)"


def _cut_dim(candidate: Candidate, job: JobMesh, axis: int) -> int | None:
    """The dimension of a tensor that is cut along one of the job's, if it lives on that mesh."""
    tensor_job, placements = candidate.job, candidate.job_placements
    if job.mesh.names and tensor_job.mesh.names:
        # A recorded or flattened mesh has some of the job's axes, by name: "dp" is in "dp_cp".
        for name, placement in zip(tensor_job.mesh.names, placements, strict=True):
            if f"_{job.mesh.names[axis]}_" in f"_{name}_":
                return placement.dim
        return None
    # Axes are counted from the end, since the tensor's first axis may only stack recorded meshes.
    is_on_it = job.shape in (tensor_job.shape, tensor_job.shape[1:])
    return placements[axis - len(job.shape)].dim if is_on_it else None


def _axis_use(job: JobMesh, axis: int, dense: Mapping[str, Candidate]) -> str:
    """What a mesh axis was used for: "replicas", "FSDP shards" or "TP shards".

    FSDP cuts every parameter. TP cuts matrices both ways, and leaves norms whole.
    """
    dims = {key: _cut_dim(candidate, job, axis) for key, candidate in dense.items()}
    if set(dims.values()) <= {None}:
        return "replicas"
    if job.parallel_save_axes is not None or (
        job.mesh.names and job.mesh.names[axis].startswith("tp")
    ):
        return "TP shards"
    vector_is_cut = {}
    for key, candidate in dense.items():
        shape = candidate.observation.shape
        if len(shape) == 1 and shape[0] > 1 and _PARAMETER.search(key):
            vector_is_cut[key] = dims[key] is not None
    cuts_columns = any(dim is not None and dim > 0 for dim in dims.values())
    if cuts_columns:
        norm_is_cut = [is_cut for key, is_cut in vector_is_cut.items() if "bias" not in key]
        like_fsdp = 2 * norm_is_cut.count(True) > len(norm_is_cut)
    else:
        like_fsdp = any(vector_is_cut.values()) or not vector_is_cut
    return "FSDP shards" if like_fsdp else "TP shards"


def _has_expert_axis(
    job: JobMesh, uses: Mapping[int, str], tensors: Mapping[str, Candidate]
) -> bool:
    """Whether stacked experts are cut by more than FSDP, which cuts every first dimension."""
    for key, candidate in tensors.items():
        observation = candidate.observation
        if len(observation.shape) < 3 or observation.is_whole or not EXPERT.search(key):
            continue
        expert_job = candidate.job
        if "ep" in (expert_job.mesh.names or ()):
            return True
        if expert_job.parallel_save_axes is not None:  # Megatron's axes all have names
            return False
        ends_like_job = expert_job.shape[-len(job.shape) :] == job.shape
        if not ends_like_job or expert_job.mesh.size > job.mesh.size:
            return True
        for axis, use in uses.items():
            if use != "FSDP shards" and _cut_dim(candidate, job, axis) == 0:
                return True
    return False


def _state_is_spread(layouts: Layouts, roles: Mapping[str, str]) -> bool:
    """Whether most optimizer tensors are cut in a way that no parameter is, as ZeRO cuts them."""
    cuts: dict[str, list[object]] = {"model": [], "optimizer": [], "other": []}
    for key, role in roles.items():
        observation = layouts[key].observation
        if observation.shape:
            cuts[role].append(None if observation.is_whole else observation.grid)
    of_model = {None, *cuts["model"]}
    spread = sum(1 for cut in cuts["optimizer"] if cut not in of_model)
    return bool(cuts["model"]) and 2 * spread > len(cuts["optimizer"])
