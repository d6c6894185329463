"""Scenarios about FullyShardedDataParallel."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from dcp_inspect.scenarios._report import Scenario, case
from dcp_inspect.scenarios._training import Trainer, model


class _Watched(Trainer):
    """Remembers something about its model, which a save and a load must leave as it was."""

    def watch(self, observe: Callable[[nn.Module], object]) -> dict[str, Any]:
        state = self.trained()
        self.observe, self.before = observe, copy.deepcopy(observe(self.model))
        return state


class _Direct(_Watched):
    """Uses FSDP's own methods, under the state-dict type that the user has set."""

    def state_dict(self) -> dict[str, Any]:
        optimizer = FSDP.optim_state_dict(self.model, self.optimizer)
        return {"model": self.model.state_dict(), "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        flat = FSDP.optim_state_dict_to_load(self.model, self.optimizer, state["optimizer"])
        self.optimizer.load_state_dict(flat)


def _unchanged(state: dict[str, Any]) -> None:
    trainer = state["trainer"]
    now = trainer.observe(trainer.model)
    assert now == trainer.before, f"it was {trainer.before}, and is now {now}"


def _wrapped(mesh: DeviceMesh, **options: Any) -> FSDP:
    """Each Linear is a unit of its own, inside the root's."""
    # FSDP1 is on its way out, and every rank would say so several times.
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.fsdp")
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", ".*NO_SHARD")
    on_gpu = mesh.device_type == "cuda"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    policy = ModuleWrapPolicy([nn.Linear])
    return FSDP(model("cpu"), auto_wrap_policy=policy, device_id=device, **options)


def _settings(module: nn.Module) -> list[fsdp.StateDictSettings]:
    return [FSDP.get_state_dict_type(unit) for unit in FSDP.fsdp_modules(module)]


def _sharded_type(strategy: ShardingStrategy, mesh: DeviceMesh) -> dict[str, Any]:
    module = _wrapped(mesh, sharding_strategy=strategy)
    config = fsdp.ShardedStateDictConfig(offload_to_cpu=True)
    FSDP.set_state_dict_type(module, StateDictType.SHARDED_STATE_DICT, config)
    return _Direct(module, mesh.device_type).watch(_settings)


def _full_type(strategy: ShardingStrategy, mesh: DeviceMesh) -> dict[str, Any]:
    """`get_state_dict` switches to the sharded type for a moment, and has to switch back."""
    module = _wrapped(mesh, sharding_strategy=strategy)
    config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    FSDP.set_state_dict_type(module, StateDictType.FULL_STATE_DICT, config)
    return _Watched(module, mesh.device_type).watch(_settings)


def state_dict_types() -> Scenario:
    full, none = ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD
    watched = partial(case, verify=_unchanged)
    return Scenario(
        "FSDP1 round trips that leave the state-dict type and config as they were",
        [
            watched("SHARDED_STATE_DICT", partial(_sharded_type, full), 3, 2),
            watched("get_state_dict under FULL_STATE_DICT", partial(_full_type, full), 2, 3),
            watched("NO_SHARD", partial(_sharded_type, none), 2, 3),
            watched(
                "NO_SHARD to FULL_SHARD",
                partial(_full_type, none),
                2,
                load_build=partial(_full_type, full),
            ),
        ],
    )


def _devices(module: nn.Module) -> dict[str, torch.device]:
    return {name: parameter.device for name, parameter in module.named_parameters()}


def _offloading(offload: bool, mesh: DeviceMesh) -> dict[str, Any]:
    module = _wrapped(mesh, cpu_offload=fsdp.CPUOffload(offload_params=offload))
    state = _Watched(module, mesh.device_type).watch(_devices)
    home = "cpu" if offload else mesh.device_type
    strays = {name: device for name, device in _devices(module).items() if device.type != home}
    assert not strays, f"before the save or load, these are not on {home}: {strays}"
    return state


def _needs_accelerator(device: str) -> str | None:
    if device != "cpu" and torch.cuda.is_available():
        return None
    return "CPU offload needs an accelerator to offload from, and no CUDA device is in use"


def cpu_offload() -> Scenario:
    offloaded, resident = partial(_offloading, True), partial(_offloading, False)
    cases = [
        case("offloaded", offloaded, 2, verify=_unchanged),
        case("offloaded to resident", offloaded, 2, 3, load_build=resident, verify=_unchanged),
        case("resident to offloaded", resident, 3, 2, load_build=offloaded, verify=_unchanged),
    ]
    # "auto" would fall back to the CPU where there are fewer GPUs than ranks.
    on_gpus = [one._replace(run=partial(_on_gpus, one.run)) for one in cases]
    about = "nested FSDP1 with device_id and CPU offload keeps each parameter on its device"
    return Scenario(about, on_gpus, _needs_accelerator)


def _on_gpus(run: Callable[..., Any], device: str) -> Any:
    return run(device="cuda")
