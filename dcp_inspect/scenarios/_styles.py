"""Scenarios about the usual kinds of parallelism, with optimizer state."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dcp_inspect.live.api import check_resume
from dcp_inspect.scenarios._report import Case, Scenario, case
from dcp_inspect.scenarios._training import BLOCKS, Trainer, model

_MOST_RANKS = 4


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


def _obstacle(device: str) -> str | None:
    on_gpus = device == "cuda" or (device == "auto" and torch.cuda.device_count() >= _MOST_RANKS)
    # FSDP2 needs CPU stream events, which 2.6 lacks, and HSDP gloo's average, which 2.7 lacks.
    if on_gpus or torch.__version__ >= "2.8":
        return None
    return f"FSDP2 on the CPU needs a newer torch than {torch.__version__}"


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
        _obstacle,
    )
