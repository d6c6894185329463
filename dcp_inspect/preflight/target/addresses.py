"""Where live tensors lie in memory. That links a module's tensors to the keys of a state dict."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.holdings.memory import extent, own_memory, place
from dcp_inspect.preflight.target.record import View


def address(value: object) -> Hashable | None:
    """None for what has no elements of its own on this rank."""
    memory = own_memory(value) if isinstance(value, torch.Tensor) else None
    if memory is None or not memory.numel():
        return None
    return place(memory)


def views_of(ties: Sequence[Sequence[str]], values: Mapping[str, Any]) -> dict[str, View]:
    """For `Target.views`."""
    views = {}
    for key in chain.from_iterable(ties):
        memory = own_memory(values[key])
        if memory is not None:
            strides = tuple(step * memory.itemsize for step in memory.stride())
            shape, dtype = tuple(memory.shape), dtype_name(memory.dtype)
            views[key] = View(*extent(memory), shape, strides, dtype)
    return views
