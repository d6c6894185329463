"""Meta tensors of the target's modules that no load fills, since they are in no state dict."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch.nn import Module

from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.holdings.memory import own_memory
from dcp_inspect.keys.matching import endings
from dcp_inspect.keys.optimizer_keys import is_of_optimizer
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.target.addresses import address
from dcp_inspect.preflight.target.record import Target
from dcp_inspect.wording import quoted


def review_meta(
    target: Target, values: Mapping[str, Any], modules: Sequence[Module]
) -> tuple[list[Finding], list[Aspect]]:
    """The findings for the modules that were seen, and a note if others were not."""
    meta_keys = [key for key, entry in target.entries.items() if entry.is_meta]
    on_meta = [(module, _meta_tensors(module)) for module in modules]
    if not any(tensors for _, tensors in on_meta):
        return [], _not_seen(meta_keys)
    in_target = {address(values[key]) for key in target.entries} - {None}
    in_modules: set[Hashable] = set()
    unfilled: dict[int, str] = {}
    for module, tensors in on_meta:
        addresses = set(map(address, chain(module.parameters(), module.buffers())))
        in_modules |= addresses
        if addresses.isdisjoint(in_target):
            continue  # no part of this module is loaded, so it is not this load's concern
        for name, tensor in tensors:
            if address(tensor) not in in_target:
                unfilled[id(tensor)] = name
    # A hook may have put a copy of it in the state dict.
    names = endings(target.entries) if unfilled else set()
    findings = [_unfilled(name) for name in unfilled.values() if unwrapped(name) not in names]
    return findings, _not_seen([key for key in meta_keys if address(values[key]) not in in_modules])


def _meta_tensors(module: Module) -> list[tuple[str, torch.Tensor]]:
    """Plain attributes too, which to_empty does not even move."""
    tensors: list[tuple[str, torch.Tensor]] = [*module.named_parameters(), *module.named_buffers()]
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            # weight_norm and pruning compute an attribute with a grad_fn anew before each forward.
            if isinstance(value, torch.Tensor) and value.grad_fn is None:
                tensors.append((f"{path}.{name}".lstrip("."), value))
    found = []
    for name, tensor in tensors:
        memory = own_memory(tensor)
        if memory is not None and memory.is_meta and memory.numel():
            found.append((name, tensor))
    return found


def _unfilled(name: str) -> Finding:
    return CODES.finding(
        "meta-unfilled",
        f"{quoted(name)} is on the meta device and not in the state dict, so no load fills it. "
        "After to_empty it holds whatever was in that memory.",
        "Compute it again on a real device after to_empty, as its module's __init__ does, or build "
        "that module outside the meta device. It is no fault of a model that only stands in for "
        "one that is built normally.",
        name,
    )


def _not_seen(keys: Sequence[str]) -> list[Aspect]:
    """`keys` are on the meta device, and belong to no module that was seen."""
    for key in keys:
        if not is_of_optimizer(key):
            text = f"whether the module of {quoted(key)} has meta tensors outside its state dict"
            return [Aspect("meta", f"{text} (pass it in made_from=)")]
    return []
