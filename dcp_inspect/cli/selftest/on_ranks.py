"""The parts of `selftest`'s trials that run on the ranks. `trials.py` launches them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import dcp_inspect as di
from dcp_inspect.live.trips.tensors import counting, distributed

STEPS = 3
_SHAPE = (19, 17)  # primes, so that the shards are uneven on any mesh


def sum_of_ranks() -> int:
    total = torch.tensor(dist.get_rank() + 1, device=_device())
    dist.all_reduce(total)
    return int(total)


def tensors(first_dim: int, mesh: DeviceMesh) -> dict[str, Any]:
    """The mesh's first dimension cuts the tensors' `first_dim`, and its second the other one."""
    cuts = [f"Shard({first_dim})", f"Shard({1 - first_dim})"][: mesh.ndim]
    return {
        "float32": distributed(counting(_SHAPE), mesh, cuts),
        "bfloat16": distributed(counting(_SHAPE).bfloat16(), mesh, cuts),
        "replicated": distributed(counting(_SHAPE, 1000), mesh, ["Replicate()"] * mesh.ndim),
        "plain": counting((5,)).to(mesh.device_type),
        "step": 12,
    }


def our_reader(path: str | Path) -> Any:
    return di.open(path).storage_reader()


def train_and_save(run: Path) -> None:
    job = _Job(_mesh(), "Shard(0)")
    for step in range(1, STEPS + 1):
        job.train(step)
        writer = di.SealingWriter(run / f"step-{step}")
        if step == STEPS - 1:  # the one that is resumed from takes the longer way
            saving: Any = dcp.async_save(job.state(), storage_writer=writer)
            saving.result()
        else:
            dcp.save(job.state(), storage_writer=writer)
        verdict = writer.verdict()
        assert verdict.ok, verdict


def resume_and_compare(run: Path) -> int | None:
    """Training on from the resumed step must end where a job that never stopped ends."""
    mesh = _mesh()
    resumed, unbroken = _Job(mesh, "Shard(1)"), _Job(mesh, "Shard(1)")
    found = di.resume(resumed.state(), run)
    for step in range((found.step or 0) + 1, STEPS + 1):
        resumed.train(step)
    for step in range(1, STEPS + 1):
        unbroken.train(step)
    torch.testing.assert_close(resumed.local_weight(), unbroken.local_weight())
    return found.step


class _Job:
    """One sharded weight and its AdamW. A step treats each element alone, so on any mesh alike."""

    def __init__(self, mesh: DeviceMesh, placement: str) -> None:
        self._mesh, self._placement = mesh, placement
        self._weight: Any = nn.Parameter(self._random(seed=0))
        self._model = nn.ParameterDict({"weight": self._weight})
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=0.01)

    def state(self) -> dict[str, Any]:
        return {"model": self._model, "optimizer": self._optimizer}

    def train(self, step: int) -> None:
        self._weight.grad = self._random(seed=step)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def local_weight(self) -> torch.Tensor:
        local: torch.Tensor = self._weight.detach().to_local()
        return local

    def _random(self, seed: int) -> torch.Tensor:
        whole = torch.randn(_SHAPE, generator=torch.Generator().manual_seed(seed))
        return distributed(whole, self._mesh, self._placement)


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"  # CPU ranks are shown no GPU


def _mesh() -> DeviceMesh:
    return init_device_mesh(_device(), (dist.get_world_size(),))
