"""The Statefuls at the top of a state dict: calling them, and finding what they wrap."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.nn import Module
from torch.optim import Optimizer

# Bounds on the search through a Stateful's attributes, which may lead to a whole dataset.
_MAX_DEPTH = 4
_MAX_VALUES_PER_LEVEL = 10_000
_MAX_MEMBERS = 256


def is_stateful(value: object) -> bool:
    """Whether DCP calls its `state_dict`, if it stands at the top level."""
    # The protocol check is slow, and most values fail the first test.
    return hasattr(value, "load_state_dict") and isinstance(value, Stateful)


def call_statefuls(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """`state` with each top-level Stateful replaced by its state dict, in the order of a save."""
    resolved = {}
    for key, value in state.items():
        resolved[key] = value.state_dict() if is_stateful(value) else value
    return resolved


def wrapped_by(stateful: Any) -> list[Module | Optimizer]:
    """The modules and optimizers that a Stateful is, or has among its attributes."""
    found: list[Module | Optimizer] = []
    seen: set[int] = set()
    level = [stateful]
    for _ in range(_MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Module | Optimizer):
                found.append(value)
            below += islice(_members(value), _MAX_VALUES_PER_LEVEL - len(below))
        level = below
    has_inner_optimizer = any(isinstance(value, Optimizer) for value in found[1:])
    if isinstance(stateful, Optimizer) and has_inner_optimizer:
        return found[1:]  # it is only their container
    return found


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, Module | torch.Tensor | type | ModuleType | FunctionType):
        return ()
    if type(value) is dict:
        return islice(value.values(), _MAX_MEMBERS)
    if type(value) in (list, tuple):
        return islice(value, _MAX_MEMBERS)
    attributes = getattr(value, "__dict__", {})
    skipped = ("state", "param_groups") if isinstance(value, Optimizer) else ()
    return [member for name, member in attributes.items() if name not in skipped]
