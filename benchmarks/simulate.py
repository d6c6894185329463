"""`simulate` of a Llama of 70 billion parameters with AdamW, on 1,024 ranks against 16."""

import threading
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dcp_inspect as di
from benchmarks.harness import Result, measure

WIDTH, KEY_WIDTH, HIDDEN, VOCABULARY, LAYERS = 8192, 1024, 28672, 128256, 80
LINEAR = {
    "wq": (WIDTH, WIDTH),
    "wk": (WIDTH, KEY_WIDTH),
    "wv": (WIDTH, KEY_WIDTH),
    "wo": (WIDTH, WIDTH),
    "w1": (WIDTH, HIDDEN),
    "w2": (HIDDEN, WIDTH),
    "w3": (WIDTH, HIDDEN),
}


def llama(layers: int, mesh: torch.distributed.DeviceMesh) -> dict[str, object]:
    """Under FSDP2 and tensor parallelism, built on the CPU as a small test would build it."""
    model = nn.Module()
    model.embed = nn.Embedding(VOCABULARY, WIDTH)
    model.layers = nn.ModuleList(nn.Module() for _ in range(layers))
    model.norm, model.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    for layer in model.layers:
        layer.attention_norm, layer.ffn_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        plan = {}
        for name, sizes in LINEAR.items():
            layer.add_module(name, nn.Linear(*sizes, bias=False))
            plan[name] = RowwiseParallel() if name in ("wo", "w2") else ColwiseParallel()
        parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"])
    ends = {"embed": RowwiseParallel(input_layouts=Replicate()), "output": ColwiseParallel()}
    parallelize_module(model, mesh["tp"], ends)
    fully_shard(model, mesh=mesh["dp"])
    weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    return {"model": weights, "optim": moments}


def _megabytes_in_use() -> float:
    """Of this process and all below it. A page that they share counts once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return total / 1e6


def simulate_both(layers: int) -> dict[int, tuple[float, float, int]]:
    """For each world size: seconds with the summary, peak megabytes, and the ranks run."""
    di.simulate(lambda mesh: {"step": 0}, 1)  # the first call waits for torch to be imported
    figures = {}
    for mesh in ({"dp": 2, "tp": 8}, {"dp": 128, "tp": 8}):
        samples, done = [], threading.Event()

        def sample(samples: list[float] = samples, done: threading.Event = done) -> None:
            while not done.wait(1):
                samples.append(_megabytes_in_use())

        threading.Thread(target=sample, daemon=True).start()
        started = time.perf_counter()
        job = di.simulate(partial(llama, layers), mesh)
        job.checkpoint.summary()
        seconds = time.perf_counter() - started
        done.set()
        figures[len(job.ranks)] = seconds, max(samples), int(job.ranks.was_run.sum())
    return figures


def run(work: Path, scale: float) -> list[Result]:
    figures = measure(simulate_both, max(1, round(LAYERS * scale))).value
    (small, _, _), (large, megabytes, ranks_run) = figures[16], figures[1024]
    name = "simulate a Llama of 70 billion parameters with AdamW on 128 × 8"
    detail = f"{large:.1f} s with {ranks_run} ranks run, against {small:.1f} s"
    return [
        Result(f"{name}, against 2 × 8", large / small, "× the time", detail, at_most=4),
        Result(f"{name}, memory", megabytes, "MB", "all processes together", at_most=2000),
    ]
