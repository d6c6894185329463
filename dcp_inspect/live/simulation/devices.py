"""On a simulated rank, code that names a GPU gets the CPU. No layout depends on the device."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from dcp_inspect.holdings.torch_private import parse_module_to


def _on_cpu(device: Any) -> Any:
    """A bare number is a GPU's index."""
    if isinstance(device, str | torch.device):
        return "cpu" if str(device).startswith("cuda") else device
    return "cpu" if isinstance(device, int) and not isinstance(device, bool) else device


class GpusAsCpu(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0].to("cpu")
        if function is torch.device and args and _on_cpu(args[0]) == "cpu":
            return torch.device("cpu")
        if function is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if function is parse_module_to and args:
            args = (_on_cpu(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def accept_gpu_calls() -> None:
    """For the rest of this process, choosing a GPU does nothing, and a mesh of GPUs is of CPUs."""
    cuda: Any = torch.cuda
    # Each needs a function of its own, since torch.compile keeps a rule for each.
    cuda.set_device = lambda device: None
    cuda.synchronize = lambda device=None: None
    cuda.current_device = lambda: 0
    mesh_class: Any = DeviceMesh
    real_init = mesh_class.__init__

    def init(self: DeviceMesh, device_type: str, *args: Any, **kwargs: Any) -> None:
        real_init(self, _on_cpu(device_type), *args, **kwargs)

    mesh_class.__init__ = init
