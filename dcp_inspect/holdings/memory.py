"""Which tensors of a state dict share memory. Only addresses are looked at, never values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from dcp_inspect.geometry.selection import span
from dcp_inspect.holdings.torch_private import FakeTensor, ShardedTensor, local_tensor

_NOT_NULL = 64  # numpy refuses the address 0, at which every meta storage starts


def own_memory(tensor: torch.Tensor) -> torch.Tensor | None:
    """The one dense tensor that a load would copy into on this rank, if there is one."""
    if isinstance(tensor, ShardedTensor):
        shards = tensor.local_shards()
        # In the old FSDP + TP, the shard is a ShardedTensor again.
        return own_memory(shards[0].tensor) if len(shards) == 1 else None
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    has_own_dispatch = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_wrapper = has_own_dispatch and not isinstance(local, FakeTensor)
    if is_wrapper or is_lazy(local) or local.is_nested or local.layout != torch.strided:
        return None
    # FSDP frees the storage under its views.
    return local if local.is_meta or local.untyped_storage().nbytes() else None


def place(tensor: torch.Tensor) -> tuple[object, int]:
    """An address space, and the first element's address in it.

    A storage without memory, such as a meta tensor's, is a space of its own.
    """
    if tensor.is_meta or isinstance(tensor, FakeTensor):
        return id(tensor.untyped_storage()), int(tensor.storage_offset()) * tensor.itemsize
    return tensor.device, tensor.data_ptr()


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of the first byte, and the one after the last."""
    _, start = place(tensor)
    return start, start + span(tuple(tensor.shape), tensor.stride()) * tensor.itemsize


@dataclass
class _Tie:
    keys: list[str]
    end: int


def shared_memory(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Lists of keys that have elements in common. Parts of one flat buffer have none.

    `tensors` are what `own_memory` gave.
    """
    by_space: dict[object, list[tuple[int, int, str]]] = defaultdict(list)
    for key, tensor in tensors.items():
        if tensor.numel():
            space, _ = place(tensor)
            by_space[space].append((*extent(tensor), key))
    ties: list[_Tie] = []
    for extents in by_space.values():
        within_reach: list[_Tie] = []
        for start, end, key in sorted(extents):
            within_reach = [tie for tie in within_reach if tie.end > start]
            for tie in within_reach:
                if any(_overlap(tensors[other], tensors[key]) for other in tie.keys):
                    tie.keys.append(key)
                    tie.end = max(tie.end, end)
                    break
            else:
                ties.append(_Tie([key], end))
                within_reach.append(ties[-1])
    return [tie.keys for tie in ties if len(tie.keys) > 1]


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Columns of one matrix reach across each other without overlapping, which numpy can tell."""
    if place(first) == place(second):
        return True
    return bool(np.shares_memory(_addresses(first), _addresses(second)))


def _addresses(tensor: torch.Tensor) -> Any:
    """An array with the tensor's addresses. It must never be read."""
    interface = {
        "data": (extent(tensor)[0] + _NOT_NULL, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
