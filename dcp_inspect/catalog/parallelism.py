"""The style of parallelism that the layouts suggest, in the words that its users have for it."""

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
    job, role = layouts.job, "model" if "model" in roles.values() else "optimizer"
    if job is None and layouts.evidence == "unsharded":
        return "whole tensors, from an unknown number of ranks"
    if job is None:
        return f"sharded in no usual style, by {_ranks(world_size)}"
    if job.mesh.size == 1:
        return "one rank"
    found = {key: layouts[key].likeliest for key in roles if roles[key] == role}
    likeliest = {key: one for key, one in found.items() if one and one.seen.shape}
    dense = {key: one for key, one in likeliest.items() if not EXPERT.search(key)} or likeliest
    axes = [a for a, size in enumerate(job.shape) if size > 1 and a not in job.stage_axes]
    uses = {axis: _use(job, axis, dense) for axis in axes}
    sizes: dict[str, int] = {}
    for axis, use in uses.items():
        sizes[use] = sizes.get(use, 1) * job.shape[axis]
    ranks = prod(sizes.values())
    stages = job.mesh.size // ranks
    text = f"{_style(sizes) if dense else _plain(layouts)} over {counted(ranks, 'rank')}"
    if len(sizes) > 1:
        text += f" ({' × '.join(f'{size:,} {use}' for use, size in sizes.items())})"
    if stages > 1:
        text = f"{stages:,} pipeline stages" + (f", each {text}" if ranks > 1 else " of one rank")
    extras = {
        "expert parallelism": layouts.parts_experts or _cuts_experts(job, uses, likeliest),
        "sharded optimizer state": "FSDP shards" not in sizes and _state_is_spread(layouts, roles),
    }
    if named := [name for name, present in extras.items() if present]:
        text += f", with {' and '.join(named)}"
    return text if world_size else f"{text}, at the least"


def _ranks(count: int | None) -> str:
    return counted(count, "rank") if count else "an unknown number of ranks"


def _plain(layouts: Layouts) -> str:
    """Where no key is named like a model's or an optimizer's."""
    return "whole tensors" if all(one.seen.is_whole for one in layouts.values()) else "sharded"


def _style(sizes: Mapping[str, int]) -> str:
    data = "HSDP" if "replicas" in sizes else "FSDP"
    if "FSDP shards" not in sizes:
        data = "data parallel" if "replicas" in sizes else ""
        if "TP shards" not in sizes:
            return "DDP-style (whole tensors)"
        return f"{data} + TP" if data else "tensor parallel (TP)"
    return f"{data} + TP" if "TP shards" in sizes else f"{data}-style"


def _cut_dim(candidate: Candidate, job: JobMesh, axis: int) -> int | None:
    """The dimension of a tensor that is cut along one of the job's, if it lives on that mesh."""
    own, placements = candidate.job, candidate.job_placements
    if job.mesh.names and own.mesh.names:
        # A recorded or flattened mesh has some of the job's dimensions, by name.
        named = zip(own.mesh.names, placements, strict=True)
        part = f"_{job.mesh.names[axis]}_"
        return next((placement.dim for name, placement in named if part in f"_{name}_"), None)
    # Only the last dimensions are the same where the first one stacks recorded meshes.
    is_on_it = job.shape in (own.shape, own.shape[1:])
    return placements[axis - len(job.shape)].dim if is_on_it else None


def _use(job: JobMesh, axis: int, dense: Mapping[str, Candidate]) -> str:
    """FSDP cuts every parameter. TP cuts matrices both ways, and leaves norms whole."""
    dims = {key: _cut_dim(candidate, job, axis) for key, candidate in dense.items()}
    if set(dims.values()) <= {None}:
        return "replicas"
    if job.dealt_axes is not None or (job.mesh.names and job.mesh.names[axis].startswith("tp")):
        return "TP shards"
    vectors = {
        key: dims[key] is not None
        for key, candidate in dense.items()
        if len(shape := candidate.seen.shape) == 1 and shape[0] > 1 and _PARAMETER.search(key)
    }
    if any(dims.values()):
        norms = [is_cut for key, is_cut in vectors.items() if "bias" not in key]
        return "FSDP shards" if 2 * sum(norms) > len(norms) else "TP shards"
    return "FSDP shards" if any(vectors.values()) or not vectors else "TP shards"


def _cuts_experts(job: JobMesh, uses: Mapping[int, str], tensors: Mapping[str, Candidate]) -> bool:
    """Whether stacked experts are parted by more than FSDP, which cuts every first dimension."""
    for key, one in tensors.items():
        if len(one.seen.shape) < 3 or one.seen.is_whole or not EXPERT.search(key):
            continue
        if one.job.dealt_axes is not None or "ep" in (one.job.mesh.names or ()):
            return "ep" in (one.job.mesh.names or ())
        if one.job.shape[-len(job.shape) :] != job.shape or one.job.mesh.size > job.mesh.size:
            return True
        if any(
            _cut_dim(one, job, axis) == 0 and use != "FSDP shards" for axis, use in uses.items()
        ):
            return True
    return False


def _state_is_spread(layouts: Layouts, roles: Mapping[str, str]) -> bool:
    """Whether most optimizer tensors are cut in a way that no parameter is, as ZeRO cuts them."""
    cuts: dict[str, list[object]] = {"model": [], "optimizer": [], "other": []}
    for key, role in roles.items():
        if (seen := layouts[key].seen).shape:
            cuts[role].append(None if seen.is_whole else seen.grid)
    of_model = {None, *cuts["model"]}
    spread = sum(cut not in of_model for cut in cuts["optimizer"])
    return bool(cuts["model"]) and 2 * spread > len(cuts["optimizer"])
