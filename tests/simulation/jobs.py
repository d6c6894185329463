"""Seeded random jobs, and what a real save and load of one do."""

import random
from dataclasses import dataclass
from math import prod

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
LARGE_MESHES = [
    {"dp": 40},
    {"dp": 20, "tp": 2},
    {"replicate": 5, "dp": 4, "tp": 2},
    {"pp": 2, "dp": 12, "tp": 2},
    {"pp": 3, "dp": 12},
]


@dataclass
class Job:
    """A callable `build`. `rows` is a multiple of the tensor-parallel size, or torch fails."""

    mesh: dict
    stages: tuple = (1,)  # the number of layers in each
    rows: int = 8
    columns: int = 4
    experts: int = 0  # the size of their own mesh's "ep" dimension
    optimizer: bool = False
    ranked_keys: bool = False
    dtype: torch.dtype = torch.float32

    @staticmethod
    def random(seed, meshes=MESHES):
        rng = random.Random(seed)
        mesh = rng.choice(meshes)
        tp, in_stage = mesh.get("tp", 1), prod(mesh.values()) // mesh.get("pp", 1)
        return Job(
            mesh,
            stages=tuple(rng.randint(1, 3) for _ in range(mesh.get("pp", 1))),
            rows=tp * rng.randint(1, 9),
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


def device_mesh(sizes):
    ranks = torch.arange(dist.get_world_size()).view(*sizes.values())
    return DeviceMesh("cpu", ranks, mesh_dim_names=tuple(sizes))


def save_each(jobs, folder):
    """On real ranks. All the jobs have the same number of them."""
    for number, job in enumerate(jobs):
        state = job(device_mesh(job.mesh))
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


def counting_layer(rows, columns, mesh=None):
    """One weight whose elements all differ. On a mesh, it is under FSDP2 and TP."""
    layer = nn.Linear(columns, rows, bias=False)
    layer.weight.data = torch.arange(1.0, rows * columns + 1).view(rows, columns)
    if mesh is not None:
        parallelize_module(layer, mesh["tp"], ColwiseParallel())
        fully_shard(layer, mesh=mesh["dp"])
    return {"model": layer.state_dict()}


def loads_wrongly(sizes, rows, folder):
    """On real ranks: whether torch raises here for `counting_layer`, or leaves other values."""
    state = counting_layer(rows, 2, device_mesh(sizes))
    local = state["model"]["weight"].to_local()
    truth = local.clone()
    local.zero_()
    try:
        dcp.load(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        if dist.get_rank() in error.failures:
            return True
    return not torch.equal(local, truth)


def saved_layer(rows, folder):
    dcp.save(counting_layer(rows, 2), checkpoint_id=folder / str(rows), no_dist=True)
    return folder / str(rows)
