"""The versions and devices that `selftest` reports, and by which it chooses its trials."""

from __future__ import annotations

import os
import platform
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Literal

import torch
import torch.distributed as dist

from dcp_inspect import __version__
from dcp_inspect.errors import UsageError
from dcp_inspect.live.launcher.devices import choose
from dcp_inspect.wording import counted


@dataclass(frozen=True)
class Machine:
    """`gpus` counts those that the trials use, so it is 0 under `--device cpu`."""

    gpus: int
    has_nccl: bool
    facts: dict[str, str] = field(default_factory=dict)

    @property
    def device(self) -> Literal["cuda", "cpu"]:
        # Not "auto", under which one card, or four, would leave larger meshes to the CPU.
        return "cuda" if self.gpus else "cpu"

    def backends(self, world_sizes: Iterable[int]) -> str:
        """What launches of these sizes communicate over, by the launcher's own rule."""
        names = set()
        for size in world_sizes:
            names.add(choose(self.device, size, size, self.gpus, self.has_nccl).backend)
        return " and ".join(sorted(names))


def find_machine(requested: str) -> Machine:
    if not hasattr(os, "fork") or not dist.is_available():
        raise UsageError("selftest starts ranks, which takes `fork` and torch.distributed.")
    seen = torch.cuda.device_count()
    if requested == "cuda" and not seen:
        raise UsageError("--device cuda needs a GPU, and torch sees none.")
    gpus = 0 if requested == "cpu" else seen
    libraries = f"numpy {version('numpy')} and pandas {version('pandas')}"
    facts = {
        "dcp_inspect": __version__,
        "torch": f"{torch.__version__} ({_torch_build()})",
        "python": f"{platform.python_version()}, with {libraries}",
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs",
        "GPUs": _gpu_names(seen),
        "ranks use": _use_of_devices(gpus, dist.is_nccl_available()),
    }
    return Machine(gpus, dist.is_nccl_available(), facts)


def _torch_build() -> str:
    if torch.version.hip:
        toolkit = f"ROCm {torch.version.hip}"
    elif torch.version.cuda:
        toolkit = f"CUDA {torch.version.cuda}"
    else:
        return "built without CUDA"
    if not dist.is_nccl_available():
        return f"{toolkit}, no NCCL"
    numbers = torch.cuda.nccl.version()
    return f"{toolkit}, NCCL {'.'.join(map(str, numbers))}"


def _gpu_names(count: int) -> str:
    try:
        names = Counter(torch.cuda.get_device_name(number) for number in range(count))
    except RuntimeError:  # as with too old a driver; the first trial then shows the cause
        return f"{count}, which CUDA cannot open"
    return ", ".join(f"{number} × {name}" for name, number in names.items()) or "none"


def _use_of_devices(gpus: int, has_nccl: bool) -> str:
    if not gpus:
        return "the CPU, over gloo"
    if not has_nccl:
        return "the GPUs, over gloo"
    return f"a GPU each over NCCL, up to {counted(gpus, 'rank')}; more ranks share GPUs over gloo"
