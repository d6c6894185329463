"""Describe what `dcp.load` would make of its target, without allocating or changing anything."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.geometry.placements import is_scattered
from dcp_inspect.holdings.leaves import leaves
from dcp_inspect.holdings.pieces import global_shape
from dcp_inspect.holdings.torch_private import (
    ShardedTensor,
    flatten_sharded_tensors,
    flatten_state_dict,
    local_chunks,
    local_tensor,
    spell_placement,
)
from dcp_inspect.holdings.untouched import optimizers_untouched, without_routine_notices
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Target, Wanted
from dcp_inspect.preflight.planner import RenamingPlanner
from dcp_inspect.preflight.target.holders import held, live_groups, review_meta
from dcp_inspect.preflight.target.memory import own_memory, shared_memory
from dcp_inspect.wording import counted, describe_error, quoted, shape_text, some


def describe_target(given: Any, planner: DefaultLoadPlanner) -> Target:
    findings: list[Finding] = []
    bare = not isinstance(given, Mapping)
    if bare and not _is_stateful(given):
        raise UsageError(
            "preflight takes what dcp.load takes: a dict such as {'model': model}, or else one "
            f"module, optimizer or Stateful. It was given {type(given).__name__}."
        )
    top = {"": given} if bare else given
    custom = tuple(str(key) for key, value in top.items() if _is_custom(value))
    guard = optimizers_untouched(top) if custom else nullcontext()
    with without_routine_notices():
        with guard:
            state = _unpacked(top, findings)
        if bare:
            state = _as_state_dict(given, state, findings)
        try:
            target = _flattened(state, planner, findings)
        except RecursionError:
            raise UsageError("The target contains itself, or is nested too deeply.") from None
        holders = {"" if bare else f"{k}.": held(v) for k, v in top.items() if _is_stateful(v)}
        findings += _review_inference(top)
        findings += review_meta(target, chain.from_iterable(holders.values()))
    running = dist.is_available() and dist.is_initialized()
    return replace(
        target,
        optimizers=live_groups(target, holders),
        ties=shared_memory(target.entries),
        statefuls=() if bare else custom,
        findings=tuple(findings),
        rank=dist.get_rank() if running else 0,
        world_size=dist.get_world_size() if running else None,
        partial=planner.allow_partial_load,
        stock_planner=type(planner) in (DefaultLoadPlanner, RenamingPlanner),
        reads_zstd=torch.__version__ >= "2.7",
    )


def _is_stateful(value: object) -> bool:
    # The protocol check is slow, and most values fail the first test.
    return hasattr(value, "load_state_dict") and isinstance(value, Stateful)


def _is_custom(value: Any) -> bool:
    method = getattr(type(value), "state_dict", None)
    return _is_stateful(value) and not getattr(method, "__module__", "").startswith("torch.")


def _unpacked(top: Mapping[Any, Any], findings: list[Finding]) -> dict[Any, Any]:
    """Call the top-level Statefuls in torch's order, which matters if they run collectives."""
    try:
        keys = sorted(top)
    except TypeError:
        keys = sorted(top, key=str)
        if torch.__version__ >= "2.7" or dist.is_initialized():  # 2.6 sorts only in a group
            message = "torch cannot sort the target's keys."
            findings.append(_invalid(message, "Make them all strings."))
    if not isinstance(top, MutableMapping) and not all(map(_is_stateful, top.values())):
        findings.append(_invalid("torch assigns to the target, which is read-only.", "Use a dict."))
    state = {}
    for key in keys:
        try:
            state[key] = top[key].state_dict() if _is_stateful(top[key]) else top[key]
        except Exception as error:
            message = f"state_dict() of {quoted(key)} raised {describe_error(error)}"
            findings.append(_invalid(message, "dcp.load makes the same call. Repair it.", str(key)))
    return state


def _review_inference(top: Mapping[Any, Any]) -> Iterator[Finding]:
    """dcp.load itself fills inference tensors, but the load_state_dict that it calls may not."""
    for key, module in () if torch.is_inference_mode_enabled() else top.items():
        parameters = module.parameters() if isinstance(module, torch.nn.Module) else ()
        if any(own is not None and own.is_inference() for own in map(own_memory, parameters)):
            message = f"{quoted(key)} was built in inference mode, so its load_state_dict raises."
            yield _invalid(message, "Build it outside inference mode, or load inside.", str(key))


def _as_state_dict(given: Any, state: dict[Any, Any], findings: list[Finding]) -> dict[Any, Any]:
    name = type(given).__name__
    if not isinstance(own := state.get("", {}), Mapping):
        raise UsageError(f"state_dict() of this {name} is no dict. Pass it as {{'name': object}}.")
    message = f"dcp.load takes no bare {name}, so this report is about its state_dict()."
    fix = "Load into that dict and pass it to load_state_dict."
    findings.append(CODES.finding("bare-target", message, fix))
    return dict(own)


def _flattened(
    state: dict[Any, Any], planner: DefaultLoadPlanner, findings: list[Finding]
) -> Target:
    found = list(leaves(state))
    if planner.flatten_state_dict and (
        twice := [key for key, count in Counter(leaf.key for leaf in found).items() if count > 1]
    ):
        message = f"Several entries of the target flatten to {some(twice)}."
        findings.append(_invalid(message, "Rename one of each.", twice[0]))
        flat: Mapping[str, Any] = {leaf.key: leaf.value for leaf in found}
    else:
        # torch's own steps: the first rebuilds the containers, which can change the keys.
        flat = flatten_sharded_tensors(state) if planner.flatten_sharded_tensors else state
        flat = flatten_state_dict(dict(flat))[0] if planner.flatten_state_dict else flat
    values = {str(key): value for key, value in flat.items()}
    idle = {
        leaf.key: leaf.value
        for leaf in found
        if isinstance(leaf.value, ShardedTensor) and leaf.key not in values
    }
    values |= idle
    findings += _review_values(values)
    # Up to torch 2.3, a dict without tensors was one object.
    old_leaves = list(leaves(state, stays_whole=lambda leaf: not _holds_tensor(leaf.value)))
    odd = {leaf.key for leaf in (*found, *old_leaves) if leaf.odd_key}
    branches = dict(_branches(state))
    read_only = tuple(f"{k}." for k, v in branches.items() if not isinstance(v, MutableMapping))

    def describe(key: str, value: Any) -> Wanted:
        if isinstance(value, torch.Tensor):
            return _describe_tensor(key, value)
        return Wanted(value=value, defect=_object_fault(key, value, read_only), odd_key=key in odd)

    entries = {key: describe(key, value) for key, value in values.items()}
    if not planner.flatten_state_dict:
        return Target(_unflattened(entries, planner), {})
    old = {leaf.key: entries.get(leaf.key) or describe(leaf.key, leaf.value) for leaf in old_leaves}
    empty = tuple(key for key, branch in branches.items() if not branch)
    return Target(entries, old, frozenset(idle), empty)


def _branches(branch: Any, prefix: str = "") -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every dict below the top."""
    for name, child in branch.items() if isinstance(branch, Mapping) else enumerate(branch):
        key = f"{prefix}{name}"
        if isinstance(child, Mapping):
            yield key, child
        if isinstance(child, Mapping | list):
            yield from _branches(child, f"{key}.")


def _holds_tensor(value: Any, containers: Any = Mapping | list) -> bool:
    if isinstance(value, containers):
        children = value.values() if isinstance(value, Mapping) else value
        return any(_holds_tensor(child, containers) for child in children)
    return isinstance(value, torch.Tensor)


def _unflattened(entries: dict[str, Wanted], planner: DefaultLoadPlanner) -> dict[str, Wanted]:
    for key, entry in entries.items():
        if entry.shape is None and planner.flatten_sharded_tensors:
            message = (
                f"This planner loads {quoted(key)} into a copy of the target, where it is lost."
            )
            fix = "With flatten_state_dict=False, pass flatten_sharded_tensors=False too."
            entries[key] = entry._replace(defect=_invalid(message, fix, key))
    return entries


def _review_values(values: Mapping[str, Any]) -> Iterator[Finding]:
    for key, value in values.items():
        if _is_stateful(value) and not isinstance(value, type):
            yield CODES.finding(
                "nested-stateful",
                f"{quoted(key)} is a {type(value).__name__} below the top level, where torch calls "
                "neither state_dict nor load_state_dict. It takes it for one pickled object, and "
                "never fills this one.",
                "Move it to the top level of the target, or put its state_dict() there.",
                key,
            )
    if meta := sum(_is_meta(value) for value in values.values()):
        yield CODES.finding(
            "meta-target",
            f"The target has {counted(meta, 'tensor')} on the meta device, judged as if allocated.",
            "Before the real load, call to_empty(device=...). torch puts new tensors in the dict "
            "in place of meta ones, and a module that is still on meta silently stays there.",
        )


def _is_meta(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor) and not isinstance(value, ShardedTensor) and value.is_meta
    )


def _object_fault(key: str, value: Any, read_only: tuple[str, ...]) -> Finding | None:
    """torch writes a loaded object back along its path, which some containers defeat."""
    if key.startswith(read_only):
        return _invalid(f"{quoted(key)} is in a read-only mapping.", "Use a dict.", key)
    if not _holds_tensor(value, Mapping | list | tuple):
        return None
    message = (
        f"{quoted(key)} is loaded as one object, which replaces it. The tensors that are in it "
        "now are not filled."
    )
    fix = "Take the values from the dict after the load."
    return CODES.finding("object-replaced", message, fix, key)


def _invalid(message: str, fix: str, key: str | None = None) -> Finding:
    return CODES.finding("target-invalid", message, fix, key)


def _describe_tensor(key: str, tensor: torch.Tensor) -> Wanted:
    dtype = dtype_name(tensor.dtype)
    if is_lazy(tensor):
        message = f"{quoted(key)} belongs to a lazy module, and has no shape yet."
        return Wanted((), dtype, defect=_invalid(message, "Run a batch through it first.", key))
    if not isinstance(tensor, ShardedTensor) and tensor.is_nested:
        message = f"{quoted(key)} is a nested tensor, which has no one shape."
        return Wanted((), dtype, defect=_invalid(message, "Use its values and offsets.", key))
    shape = global_shape(tensor)
    try:
        outside = isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None
        chunks = [] if outside else local_chunks(tensor)
        boxes = tuple((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in chunks)
        fault = _fault(tensor, [sizes for _, sizes in boxes]) if boxes else None
    except Exception as error:  # a subclass can refuse anything
        boxes, fault = (), (f"cannot say what it holds ({describe_error(error)})", "Repair it.")
    if isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements):
        fault = "has a Partial placement", "Redistribute it to Replicate() or Shard()."
    defect = fault and _invalid(f"{quoted(key)} {fault[0]}.", fault[1], key)
    memory = None if defect else own_memory(tensor)
    return Wanted(shape, dtype, boxes, defect=defect, memory=memory, is_meta=_is_meta(tensor))


def _fault(tensor: torch.Tensor, sizes: list[tuple[int, ...]]) -> tuple[str, str] | None:
    """Why copying into a tensor would raise or go wrong, and the cure."""
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if isinstance(local, ShardedTensor) or hasattr(local, "__create_chunk_list__"):
        return None
    if isinstance(tensor, DTensor):
        placements = [spell_placement(placement, tensor.ndim) for placement in tensor.placements]
        strided = any(placement.startswith("Strided") for placement in placements)
        if strided and is_scattered(tensor.shape, tensor.device_mesh.shape, placements):
            fix = "Load it as Shard() or Replicate(), and redistribute it afterwards."
            return "has a strided shard, into which torch silently loads the wrong elements", fix
        if tuple(local.shape) != sizes[0] and (local.numel() or 0 not in sizes[0]):
            shapes = f"{shape_text(local.shape)} where its layout declares {shape_text(sizes[0])}"
            return f"has a local tensor of {shapes}", "Give from_local the true shape and stride."
    if local.layout != torch.strided:
        return "is sparse, and torch copies only into dense tensors", "Use to_dense()."
    if local.is_meta or not local.numel():
        return None
    if any(step == 0 and n > 1 for step, n in zip(local.stride(), local.shape, strict=True)):
        return "is expanded, so its elements share memory and cannot be filled", "Use clone()."
    return None
