"""The private names of torch that a save needs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist


def saving_group() -> dist.ProcessGroup | None:
    """The process group of the `dcp.save` that is calling, or None if it saves by itself.

    torch tells a storage writer its rank, but not among whom, so this looks at the callers.
    """
    from torch.distributed.checkpoint.utils import _DistWrapper

    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_save_state_dict":
            wrapper = frame.f_locals.get("distW")
            if isinstance(wrapper, _DistWrapper):
                return (wrapper.group or dist.group.WORLD) if wrapper.use_dist else None
        frame = frame.f_back
    return dist.group.WORLD if dist.is_initialized() else None


def group_store(group: dist.ProcessGroup) -> dist.Store:
    """The key-value store that the ranks of a group share."""
    return dist.distributed_c10d._get_process_group_store(group)


def copied_to_host(tensors: Sequence[torch.Tensor], ahead_bytes: int) -> Iterator[torch.Tensor]:
    """In order. On an accelerator with streams, the next are copied while the caller works."""
    from torch.distributed.checkpoint.filesystem import _OverlappingCpuLoader

    with_streams = ("cuda", torch._C._get_privateuse1_backend_name())
    if not any(tensor.device.type in with_streams for tensor in tensors):
        for tensor in tensors:
            yield tensor.cpu()
        return
    loader = _OverlappingCpuLoader(tensors.__getitem__, inflight_threshhold=ahead_bytes)
    for position in range(len(tensors)):
        loader.add(position, position)  # it sorts by the first, which it takes for the size
    for tensor, _ in loader.values():
        yield tensor.cpu()
