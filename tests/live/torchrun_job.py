"""Run by test_torchrun.py, on every rank of two agents."""

import json
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist

import dcp_inspect as di
from dcp_inspect.live.trips.phases import rank_local_obstacle
from dcp_inspect.live.trips.tensors import counting, distributed

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address = "127.0.0.1", int(os.environ["MASTER_PORT"])
# The store that env:// would make, except that it listens on loopback only.
listener = socket.create_server(address).detach() if rank == 0 else None
libuv = torch.__version__ >= "2.13"  # in torch 2.6 that backend takes no listener
store = dist.TCPStore(*address, size, rank == 0, master_listen_fd=listener, use_libuv=libuv)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def build(mesh):
    return {"weight": distributed(counting((7, 5)), mesh, ["Shard(0)"] * mesh.ndim)}


def step(state, mesh, number):
    return state["weight"].mul_(0.5).sum()


def refusal(*args, **options):
    try:
        di.roundtrip(build, *args, **options)
    except di.CheckpointError as error:
        return str(error)


reports = {
    "state": di.check_state({"cursor": rank // 2}),
    "right": di.roundtrip(build, (2, 2), 3, path="right"),
    "matrix": di.roundtrip_matrix([(4, "Shard(0)"), (2, "Shard(1)")], path="matrix"),
    "resume": di.check_resume(build, step, 4, 2, path="resume"),
}
if not rank_local_obstacle():
    reports["wrong"] = di.roundtrip(build, 4, 2, use_collectives=False)
found = {name: report.to_dict() for name, report in reports.items()}
found["shards"] = len(reports["right"].checkpoint.shards)
found["too many"], found["occupied"] = refusal(8), refusal(4, path="right")
output = Path(f"found-{rank}.json").absolute()
if os.environ["GROUP_RANK"] == "1":
    os.chdir("matrix")  # so that a relative path is not the same folder on both nodes
found["not shared"] = refusal(4, path="local")
output.write_text(json.dumps(found))
dist.destroy_process_group()
