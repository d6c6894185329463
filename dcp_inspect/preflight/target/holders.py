"""The live modules and optimizers behind a target, for what its state dict does not show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from dcp_inspect.findings import Finding
from dcp_inspect.holdings.untouched import all_instances
from dcp_inspect.keys.matching import endings
from dcp_inspect.keys.optimizer_keys import group_prefix
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Parameter, Target
from dcp_inspect.preflight.target.memory import own_memory, place
from dcp_inspect.wording import quoted

_DEPTH = 4
_VISITS = 10_000


def held(stateful: Any) -> list[Module | Optimizer]:
    """The modules and optimizers that a Stateful is, or has among its attributes."""
    found, seen, level = [], set[int](), [stateful]
    for _ in range(_DEPTH + 1):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        found += [value for value in fresh.values() if isinstance(value, Module | Optimizer)]
        level = list(islice(chain.from_iterable(map(_contents, fresh.values())), _VISITS))
    # An optimizer that has others inside is only their container.
    inner = [value for value in found[1:] if isinstance(value, Optimizer)]
    return found[1:] if inner and isinstance(stateful, Optimizer) else found


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, Module | torch.Tensor | type | ModuleType | FunctionType):
        return ()
    if type(value) in (dict, list, tuple):
        return islice(value.values() if type(value) is dict else value, 256)
    attributes = getattr(value, "__dict__", {}).items()
    return (
        part
        for name, part in attributes
        if name not in ("state", "param_groups") or not isinstance(value, Optimizer)
    )


def live_groups(
    target: Target, holders: Mapping[str, Sequence[Module | Optimizer]]
) -> dict[str, list[dict[str, Parameter]]]:
    """For each optimizer's prefix, its live groups, under the numbers or names of the target."""
    listed = _listed_parameters(target)
    modules = (value for own in holders.values() for value in own if isinstance(value, Module))
    names = {id(p): n for module in modules for n, p in module.named_parameters()} if listed else {}
    found, everywhere = {}, None
    for prefix, parameters in listed.items():
        owner = next((key for key in holders if prefix.startswith(key)), None)
        if owner is None:
            everywhere = all_instances(Optimizer) if everywhere is None else everywhere
            near = _with_state(everywhere, target, prefix) or _of_model(everywhere, target)
        else:
            near = [value for value in holders[owner] if isinstance(value, Optimizer)]
        choices = [[optimizer] for optimizer in near] + [near] * (len(near) > 1)
        groups = [[g["params"] for o in choice for g in o.param_groups] for choice in choices]
        fitting = [own for own in groups if sum(map(len, own)) == len(parameters)]
        if len(fitting) == 1:
            spelled = iter(parameters)
            found[prefix] = [
                {next(spelled): Parameter(names.get(id(p)), p.requires_grad) for p in group}
                for group in fitting[0]
            ]
    return found


def _listed_parameters(target: Target) -> dict[str, list[str]]:
    """In the order of the groups, which flatten_optimizer_state_dict keeps too."""
    listed: dict[str, dict[str, None]] = defaultdict(dict)
    for prefix in target.groups:
        listed[prefix] = dict.fromkeys(map(str, target.listed_parameters(prefix)))
    for key in target.entries:
        if (found := group_prefix(key)) is not None and found not in target.groups:
            listed[found][key[len(f"{found}param_groups.") :].rpartition(".")[0]] = None
    return {prefix: list(names) for prefix, names in listed.items()}


def _with_state(optimizers: Iterable[Optimizer], target: Target, prefix: str) -> list[Optimizer]:
    """A state dict has the very tensors of its optimizer."""
    own = (
        entry.memory for key, entry in target.entries.items() if key.startswith(f"{prefix}state.")
    )
    known = {id(tensor) for tensor in own if tensor is not None}
    return [
        optimizer
        for optimizer in optimizers
        if any(
            isinstance(value, torch.Tensor) and id(own_memory(value)) in known
            for slots in vars(optimizer).get("state", {}).values()
            for value in (slots.values() if isinstance(slots, dict) else ())
        )
    ]


def _of_model(optimizers: Iterable[Optimizer], target: Target) -> list[Optimizer]:
    """One that keeps no state is known by its parameters."""
    firsts = [
        (optimizer, group["params"][0])
        for optimizer in optimizers
        if vars(optimizer).get("state") == {}
        for group in vars(optimizer).get("param_groups", ())
        if group["params"]
    ]
    known = {place(entry.memory) for entry in target.entries.values()} - {None} if firsts else set()
    return [*{id(o): o for o, first in firsts if place(own_memory(first)) in known}.values()]


def review_meta(target: Target, holders: Iterable[Module | Optimizer]) -> Iterator[Finding]:
    """Meta tensors of the target's modules that are in no state dict."""
    modules = [value for value in holders if isinstance(value, Module)]
    memories = [entry.memory for entry in target.entries.values() if entry.memory is not None]
    if not (meta := {place(m) for m in memories if m.is_meta}) and not any(map(_on_meta, modules)):
        return
    known = set(map(place, memories))
    # A held module counts if a part of it is loaded. Any other does if its state dict is there.
    roots = [module for module in modules if not known.isdisjoint(_places(module))]
    if not meta <= {where for module in roots for where in _places(module)}:
        others = [module for module in all_instances(Module) if "_modules" in vars(module)]
        whole = [m for m in others if (own := set(_places(m, True))) and own <= known]
        inner = {id(child) for module in whole for child in module.children()}
        roots += [module for module in whole if id(module) not in inner]
    lacking = {
        id(tensor): name
        for module in roots
        for name, tensor in _on_meta(module)
        if place(own_memory(tensor)) not in known
    }
    # A hook may have put a copy of it in the state dict.
    names = endings(target.entries) if lacking else set()
    for name in (name for name in lacking.values() if unwrapped(name) not in names):
        yield CODES.finding(
            "meta-unfilled",
            f"{quoted(name)} is on the meta device and not in the state dict, so no load fills "
            "it. After to_empty it holds whatever was in that memory.",
            "Compute it again on a real device after to_empty, as its module's __init__ does, or "
            "build that module outside the meta device. It is no fault of a model that only stands "
            "in for one that is built normally.",
            name,
        )


def _places(module: Module, saved_only: bool = False) -> Iterator[object]:
    for part in module.modules():
        left_out = vars(part).get("_non_persistent_buffers_set", ()) if saved_only else ()
        for name, tensor in chain(
            part.named_parameters(recurse=False), part.named_buffers(recurse=False)
        ):
            if name not in left_out and (where := place(own_memory(tensor))):
                yield where


def _on_meta(module: Module) -> list[tuple[str, torch.Tensor]]:
    """Plain attributes too, which to_empty does not even move."""
    attributes = (
        (f"{path}.{name}".lstrip("."), value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        # weight_norm and pruning compute such an attribute anew before each forward.
        if isinstance(value, torch.Tensor) and value.grad_fn is None
    )
    tensors = chain(module.named_parameters(), module.named_buffers(), attributes)
    return [
        (name, tensor)
        for name, tensor in tensors
        if (memory := own_memory(tensor)) is not None and memory.is_meta and memory.numel()
    ]
