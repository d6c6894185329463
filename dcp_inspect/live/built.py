"""What a user's `build` may return, for round trips and `simulate` alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from dcp_inspect.errors import UsageError


def as_state_dict(built: Any) -> Any:
    """A module, or a tuple such as (model, optimizer), gets the usual keys."""
    if isinstance(built, Mapping):
        return built
    parts = built if isinstance(built, tuple | list) else [built]
    usual = {torch.nn.Module: "model", torch.optim.Optimizer: "optimizer"}
    state = {}
    for position, part in enumerate(parts):
        if not isinstance(part, Stateful):
            raise UsageError(
                f"build must return a dict, as in {{'model': model}}, not a {type(part).__name__}."
            )
        name = next((usual[kind] for kind in usual if isinstance(part, kind)), "state")
        state[f"{name}{position}" if name in state else name] = part
    return state
