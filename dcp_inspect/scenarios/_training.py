"""Scenarios that train a small model: the usual kinds of parallelism, and FSDP1."""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dcp_inspect.live.trips.resume import check_resume
from dcp_inspect.scenarios._report import Case, Scenario, case

WIDTH, HIDDEN, BLOCKS = 10, 16, 2
_MOST_RANKS = 4


def model(device: str, blocks: Iterable[int] = range(BLOCKS)) -> nn.Sequential:
    """Blocks keep their names and their weights, whichever of them a rank builds."""
    return nn.Sequential(OrderedDict((f"block{n}", _block(n)) for n in blocks)).to(device)


def _block(seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    layers = OrderedDict(up=nn.Linear(WIDTH, HIDDEN), act=nn.Tanh(), down=nn.Linear(HIDDEN, WIDTH))
    return nn.Sequential(layers)


class Trainer:
    """A model and its AdamW as one Stateful, in the way that torch recommends."""

    def __init__(self, module: nn.Module, device: str, flatten: bool = False) -> None:
        self.model, self.device = module, device
        self.optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, foreach=False)
        self._options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def step(self, number: int) -> torch.Tensor:
        """All ranks get the same batch, so the loss does not depend on the mesh."""
        batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(number))
        batch = batch.to(self.device)
        loss: torch.Tensor = (self.model(batch) - batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def trained(self) -> dict[str, Any]:
        self.step(0)
        return {"trainer": self}

    def state_dict(self) -> dict[str, Any]:
        weights, optimizer = get_state_dict(self.model, self.optimizer, options=self._options)
        return {"model": weights, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self._options,
        )


def _ddp(mesh: DeviceMesh) -> dict[str, Any]:
    module = nn.parallel.DistributedDataParallel(model(mesh.device_type))
    return Trainer(module, mesh.device_type).trained()


def _shard(module: nn.Module, mesh: DeviceMesh) -> nn.Module:
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # nothing writes to it here
    for part in (*module.children(), module):
        fully_shard(part, mesh=mesh)
    return module


def _untrained(mesh: DeviceMesh) -> dict[str, Any]:
    """FSDP2 on a 1-D mesh, and HSDP on a 2-D one."""
    return {"trainer": Trainer(_shard(model(mesh.device_type), mesh), mesh.device_type)}


def _fsdp2(mesh: DeviceMesh) -> dict[str, Any]:
    trainer: Trainer = _untrained(mesh)["trainer"]
    return trainer.trained()


def _fsdp2_tp(mesh: DeviceMesh) -> dict[str, Any]:
    module = model(mesh.device_type)
    for block in module:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return Trainer(_shard(module, mesh["dp"]), mesh.device_type).trained()


def _pipeline(flatten: bool, mesh: DeviceMesh) -> dict[str, Any]:
    """Each stage has its own blocks and optimizer. A checkpoint never sees the schedule."""
    per_stage = BLOCKS // mesh["pp"].size()
    first = mesh.get_local_rank("pp") * per_stage
    stage = _shard(model(mesh.device_type, range(first, first + per_stage)), mesh["dp"])
    return Trainer(stage, mesh.device_type, flatten).trained()


def _step(state: dict[str, Any], mesh: DeviceMesh, number: int) -> torch.Tensor:
    trainer: Trainer = state["trainer"]
    return trainer.step(number)


def _fsdp2_obstacle(device: str) -> str | None:
    # Too few GPUs are shared over gloo, or not used at all.
    over_nccl = device != "cpu" and torch.cuda.device_count() >= _MOST_RANKS
    # FSDP2 needs CPU stream events, which 2.6 lacks, and HSDP gloo's average, which 2.7 lacks.
    if over_nccl or torch.__version__ >= "2.8":
        return None
    return f"FSDP2 without a GPU for each rank needs a newer torch than {torch.__version__}"


def parallel_styles() -> Scenario:
    hybrid, stages = {"replicate": 2, "shard": 2}, {"pp": 2, "dp": 2}
    return Scenario(
        "DDP, FSDP2, HSDP, FSDP2 + TP and pipeline stages, with optimizer state",
        [
            case("DDP", _ddp, 2, 3),
            case("FSDP2", _fsdp2, 4, 3),
            case("HSDP to DDP", _fsdp2, hybrid, 2, load_build=_ddp),
            case("FSDP2 + TP", _fsdp2_tp, {"dp": 2, "tp": 2}, {"dp": 1, "tp": 4}),
            case("FSDP2 + TP to FSDP2", _fsdp2_tp, {"dp": 2, "tp": 2}, 3, load_build=_fsdp2),
            case("two stages to one", partial(_pipeline, True), stages, {"pp": 1, "dp": 3}),
            case(
                "two stages that share param_groups",
                partial(_pipeline, False),
                stages,
                expected="values-differ",
            ),
            Case(
                "FSDP2 resumes as HSDP",
                partial(check_resume, _untrained, _step, 2, hybrid, in_group=False),
            ),
        ],
        _fsdp2_obstacle,
    )


class _WatchedTrainer(Trainer):
    """Remembers something about its model, which a save and a load must leave as it was."""

    def watch(self, observe: Callable[[nn.Module], object]) -> dict[str, Any]:
        state = self.trained()
        self.observe, self.before = observe, copy.deepcopy(observe(self.model))
        return state


class _DirectTrainer(_WatchedTrainer):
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
    return _DirectTrainer(module, mesh.device_type).watch(_settings)


def _full_type(strategy: ShardingStrategy, mesh: DeviceMesh) -> dict[str, Any]:
    """`get_state_dict` switches to the sharded type for a moment, and has to switch back."""
    module = _wrapped(mesh, sharding_strategy=strategy)
    config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    FSDP.set_state_dict_type(module, StateDictType.FULL_STATE_DICT, config)
    return _WatchedTrainer(module, mesh.device_type).watch(_settings)


def state_dict_types() -> Scenario:
    sharded, unsharded = ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD
    watched = partial(case, verify=_unchanged)
    return Scenario(
        "FSDP1 round trips that leave the state-dict type and config as they were",
        [
            watched("SHARDED_STATE_DICT", partial(_sharded_type, sharded), 3, 2),
            watched("get_state_dict under FULL_STATE_DICT", partial(_full_type, sharded), 2, 3),
            watched("NO_SHARD", partial(_sharded_type, unsharded), 2, 3),
            watched(
                "NO_SHARD to FULL_SHARD",
                partial(_full_type, unsharded),
                2,
                load_build=partial(_full_type, sharded),
            ),
        ],
    )


def _devices(module: nn.Module) -> dict[str, torch.device]:
    return {name: parameter.device for name, parameter in module.named_parameters()}


def _offloading(offload: bool, mesh: DeviceMesh) -> dict[str, Any]:
    module = _wrapped(mesh, cpu_offload=fsdp.CPUOffload(offload_params=offload))
    state = _WatchedTrainer(module, mesh.device_type).watch(_devices)
    expected = "cpu" if offload else mesh.device_type
    for name, device in _devices(module).items():
        assert device.type == expected, f"before the save or load, {name} is not on {expected}"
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
