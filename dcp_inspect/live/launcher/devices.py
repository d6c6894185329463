"""Chooses the device and backend of launched ranks, and joins their process group.

`rank.py` calls this on each rank, before the user's function.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Lock
from typing import Any

import torch
import torch.distributed as dist

from dcp_inspect.errors import UsageError
from dcp_inspect.holdings.torch_private import functional_gathers_replaced, join_fake_group
from dcp_inspect.live.launcher.protocol import Device, Devices, LaunchOrder

_TORCH_TIMEOUT_SECONDS = 1800
_gathers_replaced = Lock()


def choose(requested: Device, world_size: int, needed: int, gpus: int, has_nccl: bool) -> Devices:
    """What ranks run on. "auto" takes GPUs only if the machine has `needed` of them."""
    if requested == "cpu" or (requested == "auto" and gpus < needed):
        return Devices("cpu", "gloo")
    if gpus == 0:
        raise UsageError('device="cuda" needs a GPU, and torch sees none. Use device="auto".')
    # NCCL refuses two ranks on one GPU.
    return Devices("cuda", "nccl" if has_nccl and gpus >= world_size else "gloo")


def backend_config(devices: Devices) -> str:
    """The `backend` argument of `init_process_group`.

    async_save needs gloo for the CPU. The GPU's backend is named even when it is gloo too: with
    plain "gloo", DeviceMesh in some torch releases would make an NCCL group for the shared GPUs.
    """
    return "gloo" if devices.device == "cpu" else f"cpu:gloo,cuda:{devices.backend}"


def join_group(order: LaunchOrder, rank: int) -> Devices:
    """Make this process a rank of the launch, on the loopback interface."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if order.fake_ranks is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        join_fake_group(rank, order.world_size)
        return Devices("cpu", "fake")
    gpus = 0 if order.device == "cpu" else torch.cuda.device_count()
    nccl = dist.is_nccl_available()
    devices = choose(order.device, order.world_size, order.gpus_needed, gpus, nccl)
    if devices.device == "cuda":
        os.environ["LOCAL_RANK"] = str(rank % gpus)  # libraries use it as the GPU's index
        torch.cuda.set_device(rank % gpus)
        torch.cuda.init()
    else:
        # With the GPUs hidden, `torch.cuda.is_available()` tells the user's function what to use.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The caller's deadline must come first, since it can say where every rank is.
    timeout = timedelta(seconds=(order.timeout or 0) + _TORCH_TIMEOUT_SECONDS)
    store = dist.FileStore(str(order.folder / "store"), -1)  # a TCPStore listens on every address
    store.set_timeout(timeout)  # NCCL's first collective waits on the store, with this timeout
    dist.init_process_group(
        backend_config(devices),
        store=store,
        rank=rank,
        world_size=order.world_size,
        timeout=timeout,
    )
    return devices


@contextmanager
def gathers_that_work(device: str) -> Iterator[None]:
    """Within this, `full_tensor()` works on GPUs that share a gloo group.

    gloo reads GPU memory as if it were the CPU's in the gather behind `full_tensor()`, and crashes
    (github.com/pytorch/pytorch/issues/152645). So copies on the CPU are gathered instead.
    """
    needed = device == "cuda" and "cuda:gloo" in dist.get_backend_config()
    if not needed or _gathers_replaced.locked():
        yield
        return
    with _gathers_replaced, functional_gathers_replaced("CUDA", through_cpu):
        yield


def through_cpu(gather: Callable[..., Any], tensors: Any, *arguments: Any) -> Any:
    """Run `gather` on CPU copies of one tensor or of a list, and move the results back."""
    if isinstance(tensors, torch.Tensor):
        return gather(tensors.cpu(), *arguments).to(tensors.device)
    gathered = gather([tensor.cpu() for tensor in tensors], *arguments)
    return [whole.to(part.device) for whole, part in zip(gathered, tensors, strict=True)]
