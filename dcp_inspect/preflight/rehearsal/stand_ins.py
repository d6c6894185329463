"""Stand-ins for a state dict's containers and tensors, which `planning.py` lets torch write to."""

from __future__ import annotations

import copy
from collections import OrderedDict, UserDict
from collections.abc import Mapping, MutableMapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.nn.parameter import is_lazy

from dcp_inspect.holdings.pieces import global_shape
from dcp_inspect.holdings.torch_private import (
    FakeTensor,
    TorchDispatchMode,
    collective_group,
    local_chunks,
)
from dcp_inspect.preflight.rehearsal.verdict import CannotRehearse


def with_new_containers(value: Any) -> Any:
    """torch's planner assigns to every dict, and allocates each meta tensor that it finds."""
    if isinstance(value, torch.Tensor):
        return _as_if_allocated(value) if value.device.type == "meta" else value
    if isinstance(value, list | tuple):
        members = [with_new_containers(member) for member in value]
        return members if isinstance(value, list) else tuple(members)
    if not isinstance(value, Mapping):
        return value
    children = {name: with_new_containers(child) for name, child in value.items()}
    if type(value) in (dict, OrderedDict):
        return children
    if isinstance(value, dict):
        return _of_same_class(value, children)
    # A copy of any other class might still write to the original's contents.
    return UserDict(children) if isinstance(value, MutableMapping) else MappingProxyType(children)


def _of_same_class(original: dict[Any, Any], children: dict[Any, Any]) -> dict[Any, Any]:
    """A subclass may refuse assignments, so this one is filled without its own methods."""
    base: Any = OrderedDict if isinstance(original, OrderedDict) else dict
    stand_in: dict[Any, Any] = base.__new__(type(original))
    for name, child in children.items():
        base.__setitem__(stand_in, name, child)
    for name, attribute in getattr(original, "__dict__", {}).items():
        is_container = type(attribute) in (dict, list, set)
        vars(stand_in)[name] = copy.copy(attribute) if is_container else attribute
    return stand_in


def _as_if_allocated(meta: torch.Tensor) -> torch.Tensor:
    """One byte on the CPU, which passes the planner's questions on to the meta tensor."""
    shape = () if is_lazy(meta) else global_shape(meta)
    stand_in = torch.empty_strided(shape, (0,) * len(shape), dtype=torch.uint8, device="cpu")
    vars(stand_in)["__create_chunk_list__"] = partial(local_chunks, meta)
    vars(stand_in)["__get_tensor_shard__"] = partial(find_tensor_shard, meta)
    return stand_in


def is_wrapper(cls: type[torch.Tensor]) -> bool:
    """Whether a tensor class decides for itself what each operation does."""
    dispatches = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and not issubclass(cls, FakeTensor)


def without_data(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor of the same form. A wrapper keeps its class, around meta tensors."""
    if not is_wrapper(type(tensor)):
        if tensor.is_quantized:
            raise CannotRehearse
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    wrapper: Any = tensor
    try:
        names, context = wrapper.__tensor_flatten__()
        inner = {name: without_data(getattr(wrapper, name)) for name in names}
        rebuild = type(wrapper).__tensor_unflatten__
        stand_in: torch.Tensor = rebuild(inner, context, tensor.size(), tensor.stride())
    except Exception as error:
        raise CannotRehearse from error
    if stand_in is tensor or not stand_in.is_meta:
        raise CannotRehearse
    return stand_in


class OnlyLocalOperations(TorchDispatchMode):
    """While a wrapper's own code runs, this stops collectives, and excuses what meta cannot do."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # the wrapper goes first, and what it calls comes back here
        if collective_group(func, args) is not None:
            raise CannotRehearse
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            raise CannotRehearse from error
