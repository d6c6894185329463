"""Which device and backend the ranks use, and the process group on them."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from dcp_inspect.errors import UsageError
from dcp_inspect.live.launcher.protocol import Device, Devices, LaunchOrder

_TORCH_TIMEOUT_SECONDS = 1800


def choose(requested: Device, world_size: int, gpus: int, has_nccl: bool) -> Devices:
    if requested == "cpu" or (requested == "auto" and gpus < world_size):
        return Devices("cpu", "gloo")
    if gpus == 0:
        raise UsageError('device="cuda" needs a GPU, and torch sees none. Use device="auto".')
    # NCCL refuses two ranks on one GPU.
    return Devices("cuda", "nccl" if has_nccl and gpus >= world_size else "gloo")


def backend_config(devices: Devices) -> str:
    """async_save needs gloo for the CPU. Over plain "gloo", some releases' DeviceMesh would make
    an NCCL group of its own for the shared GPUs."""
    return "gloo" if devices.device == "cpu" else f"cpu:gloo,cuda:{devices.backend}"


def join_group(order: LaunchOrder, rank: int) -> Devices:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    gpus = 0 if order.device == "cpu" else torch.cuda.device_count()
    devices = choose(order.device, order.world_size, gpus, dist.is_nccl_available())
    if devices.device == "cuda":
        os.environ["LOCAL_RANK"] = str(rank % gpus)  # libraries use it as the GPU's index
        torch.cuda.set_device(rank % gpus)
        torch.cuda.init()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so `torch.cuda.is_available()` tells the function
    dist.init_process_group(
        backend_config(devices),
        store=dist.FileStore(
            str(order.folder / "store"), -1
        ),  # a TCPStore listens on every address
        rank=rank,
        world_size=order.world_size,
        # The caller's deadline must come first, since it can say where every rank is.
        timeout=timedelta(seconds=(order.timeout or 0) + _TORCH_TIMEOUT_SECONDS),
    )
    return devices
