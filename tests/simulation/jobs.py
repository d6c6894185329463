"""Seeded random jobs, and what a real save and load of one do.

`python -m tests.simulation.jobs 40` compares that many with real ranks. The tests take a few.
"""

import random
import sys
import tempfile
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dcp_inspect as di
from dcp_inspect.live.simulation import choosing

SHARD_COLUMNS = ["key", "rank", "offsets", "sizes", "file", "file_offset", "file_length"]
MESHES = [
    {"dp": 8},
    {"dp": 4, "tp": 2},
    {"dp": 2, "tp": 4},
    {"replicate": 2, "dp": 4},
    {"replicate": 2, "dp": 2, "tp": 2},
    {"pp": 2, "dp": 4},
    {"pp": 2, "dp": 2, "tp": 2},
    {"pp": 4, "tp": 2},
    {"pp": 3, "dp": 2},
    {"dp": 3, "tp": 2},
    {"dp": 5},
]


@dataclass
class Job:
    """A callable `build`. Under tensor parallelism, `rows` that it does not divide break torch."""

    mesh: dict
    stages: tuple = (1,)  # the number of layers in each
    rows: int = 8
    columns: int = 4
    experts: int = 0  # the size of their own mesh's "ep" dimension
    optimizer: bool = False
    ranked_keys: bool = False
    dtype: torch.dtype = torch.float32

    @staticmethod
    def random(seed, meshes=MESHES, even=True):
        rng = random.Random(seed)
        mesh = rng.choice(meshes)
        tp, in_stage = mesh.get("tp", 1), prod(mesh.values()) // mesh.get("pp", 1)
        return Job(
            mesh,
            stages=tuple(rng.randint(1, 3) for _ in range(mesh.get("pp", 1))),
            rows=tp * rng.randint(1, 9) if even else rng.randint(tp, 9 * tp),
            columns=rng.randint(1, 11),
            experts=rng.choice([0, *(n for n in (2, 4) if in_stage % n == 0)]),
            optimizer=rng.random() < 0.7,
            ranked_keys=rng.random() < 0.5,
            dtype=rng.choice([torch.float32, torch.bfloat16]),
        )

    def __call__(self, mesh):
        torch.manual_seed(0)
        names = mesh.mesh_dim_names
        stage = mesh.get_local_rank("pp") if "pp" in names else 0
        first = sum(self.stages[:stage])
        model = nn.Module()
        for number in range(first, first + self.stages[stage]):
            model.add_module(f"layer{number}", self._layer(mesh))
        if self.experts:
            model.register_parameter(f"experts{stage}", self._experts(mesh))
        state = {"model": model.state_dict(), "step": 7}
        if self.optimizer:
            optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
            optimizer_state = get_state_dict(model, optimizer)[1]
            state |= {f"optim{stage}": optimizer_state}
        if self.ranked_keys:
            state["loader"] = {f"rank_{dist.get_rank():02}": torch.zeros(3, dtype=torch.int64)}
            state[f"seed_{mesh.get_local_rank(names[-1]) * 10}"] = 1
        return state

    def _layer(self, mesh):
        names = mesh.mesh_dim_names
        up, down = nn.Linear(self.columns, self.rows), nn.Linear(self.rows, self.columns)
        layer = nn.Sequential(up, down, nn.LayerNorm(self.columns)).to(self.dtype)
        layer.register_buffer("counts", torch.zeros(2))
        if "tp" in names:
            parallelize_module(layer, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        if "dp" in names:
            fully_shard(layer, mesh=mesh[("replicate", "dp") if "replicate" in names else "dp"])
        return layer

    def _experts(self, mesh):
        ranks = torch.arange(mesh.size()).view(len(self.stages), -1, self.experts)
        own = DeviceMesh("cpu", ranks, mesh_dim_names=("stage", "edp", "ep"))["edp", "ep"]
        along_edp = Shard(1) if self.columns % 2 else Replicate()
        weights = torch.randn(4, self.rows, self.columns)
        return nn.Parameter(distribute_tensor(weights, own, [along_edp, Shard(0)]))


def save_each(jobs, folder):
    """On real ranks. All the jobs have the same number of them."""
    for number, job in enumerate(jobs):
        ranks = torch.arange(dist.get_world_size()).view(*job.mesh.values())
        state = job(DeviceMesh("cpu", ranks, mesh_dim_names=tuple(job.mesh)))
        dcp.save(state, checkpoint_id=folder / str(number), planner=di.RecordingPlanner())


def differences(simulated, saved):
    """The names of the frames in which a simulated checkpoint is not the real one."""
    frames = {
        "keys": lambda ckpt: ckpt.keys(),
        "shards": lambda ckpt: ckpt.shards[SHARD_COLUMNS].to_numpy().tolist(),
        "objects": lambda ckpt: ckpt.objects.to_numpy().tolist(),
        "layouts": lambda ckpt: ckpt.tensors.query("evidence == 'recorded'").to_numpy().tolist(),
        "files": lambda ckpt: ckpt.files.query("kind == 'data'").to_numpy().tolist(),
    }
    return [name for name, frame in frames.items() if frame(simulated) != frame(saved)]


def derive_even_small_jobs(setattr=setattr):
    """So that a job that real ranks can check is derived from as few ranks as possible."""
    setattr(choosing, "_ALL_RUN_UP_TO", 0)
    setattr(choosing, "_RUNS_PER_GROUP", 1)
    setattr(choosing, "_RUNS_PER_GROUP_WITH_NUMBERED_KEYS", 3)
    setattr(choosing._Chooser, "_first_ranks", lambda self: [0, 2, 3])


def compare_many(count):
    derive_even_small_jobs()
    jobs = [Job.random(seed) for seed in range(count)]
    for size in sorted({prod(job.mesh.values()) for job in jobs}):
        alike = [job for job in jobs if prod(job.mesh.values()) == size]
        with tempfile.TemporaryDirectory() as folder:
            di.launch(save_each, size, args=(alike, Path(folder)), device="cpu")
            for number, job in enumerate(alike):
                simulated = di.simulate(job, job.mesh)
                found = differences(simulated.checkpoint, di.open(Path(folder, str(number))))
                run = int(simulated.ranks.was_run.sum())
                print(found or "same", f"ok={simulated.ok} run {run} of {size}", job, flush=True)


if __name__ == "__main__":
    from tests.simulation import jobs  # so that the ranks can import `Job`

    jobs.compare_many(int(sys.argv[1]))
