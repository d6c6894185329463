"""A 4-rank save and load through `launch`, against the same script under torchrun."""

import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import dcp_inspect as di
from benchmarks.harness import Result, measure

RANKS = 4
SCRIPT = """
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def save_and_load(path):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = torch.arange(512.0 * 512).reshape(512, 512)
    dcp.save({"weight": distribute_tensor(whole, mesh, [Shard(0)])}, checkpoint_id=path)
    state = {"weight": distribute_tensor(torch.zeros_like(whole), mesh, [Shard(1)])}
    dcp.load(state, checkpoint_id=path)
    columns = whole.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    assert torch.equal(state["weight"].to_local(), columns)


if __name__ == "__main__":
    import os

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{sys.argv[1]}.store", rank=rank, world_size=size)
    save_and_load(sys.argv[1])
    dist.destroy_process_group()
"""


def torchrun_seconds(script: Path, path: Path) -> float:
    # Both rendezvous go through files, as `launch`'s does: torchrun's own listens on every address.
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={path}.agents"),
        *("--local-addr=127.0.0.1", script, path),
    ]
    env = dict(os.environ, GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    started = time.perf_counter()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.perf_counter() - started


def launch_seconds(script: Path, work: Path, sizes: list[int]) -> list[float]:
    save_and_load, seconds = runpy.run_path(str(script))["save_and_load"], []
    for number, size in enumerate(sizes):
        started = time.perf_counter()
        di.launch(save_and_load, size, args=(work / f"launch-{number}",), device="cpu")
        seconds.append(time.perf_counter() - started)
    return seconds


def run(work: Path, scale: float) -> list[Result]:
    script, runs = work.absolute() / "job.py", max(1, round(3 * scale))
    script.write_text(SCRIPT)
    baseline = median(torchrun_seconds(script, script.with_name(f"run-{n}")) for n in range(runs))
    first, *later, sixteen = measure(launch_seconds, script, work, [RANKS] * 6 + [16]).value
    return [
        Result(
            "4-rank save and load, second launch on, against torchrun",
            baseline / median(later),
            "× faster",
            f"{median(later):.2f} s (slowest of {len(later)}: {max(later):.2f} s) against "
            f"{baseline:.1f} s; the first launch took {first:.1f} s",
            at_least=10,
        ),
        Result("the same on 16 ranks", sixteen, "s", f"on {os.cpu_count()} cores"),
    ]
