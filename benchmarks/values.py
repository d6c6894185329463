"""stats and diff against the release and a plain read, history against both, and their memory."""

import os
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import MAX_SCAN_MB, Result, against_release, measure, plain_read

RANKS = 4
ROW = 4096
IMPORTS = ("pandas", "dcp_inspect.checkpoint")


def run(work: Path, scale: float) -> list[Result]:
    return [*_speed(work, scale), *_ten_steps(work, scale), *_memory(work, scale)]


def _speed(work: Path, scale: float) -> list[Result]:
    dtypes = ("bfloat16", "float32", "float32")  # weights and two moments
    count = max(3, round(19 * scale))
    layers = {f"layers.{n}": (ROW, dtypes[(n + 1) % 3]) for n in range(count)}
    first, same, later, columns = (work / name for name in ("first", "same", "later", "columns"))
    size = _save(first, layers, 0)
    shutil.copytree(first, same)
    _save(later, layers, 0, drift=0.01)
    _save(columns, layers, 1)
    cases = {
        "stats": (6, _stats, first),
        "diff of two steps": (5, _diff, first, later),
        "diff of equal checkpoints": (None, _diff, first, same),
        "diff of two steps, rows against columns": (None, _diff, later, columns),
        "diff of equal values, rows against columns": (None, _diff, first, columns),
    }
    results = []
    for name, (at_most, job, *folders) in cases.items():
        limit = partial(plain_read, *folders)
        results += against_release(f"{name} ({size})", job, *folders, at_most=at_most, limit=limit)
    for folder in (first, same, later, columns):
        shutil.rmtree(folder)
    return results


def _ten_steps(work: Path, scale: float) -> list[Result]:
    rows = max(RANKS, round(ROW * scale) // RANKS * RANKS)
    layers = {f"layers.{n}": (rows, "float32" if n else "bfloat16") for n in range(3)}
    steps = [work / "run" / f"step-{step}" for step in range(10)]
    size = _save(steps[0], layers, 0)
    _save(steps[1], layers, 0, drift=0.01)
    for step in range(2, 10):  # neighbours differ, which is all that the time depends on
        shutil.copytree(steps[step % 2], steps[step])
    ours, theirs = [], []
    for _ in range(2):
        ours.append(measure(_history, work / "run", imports=(*IMPORTS, "dcp_inspect.runs.history")))
        theirs.append(measure(_stats_and_diffs, steps, imports=IMPORTS))
    shutil.rmtree(work / "run")
    fast, slow = (min(costs, key=lambda cost: cost.seconds) for costs in (ours, theirs))
    name = "history of 10 steps"
    detail = f"{size} each: {fast.seconds:.2f} s against {slow.seconds:.2f} s"
    ratio, memory = fast.seconds / slow.seconds, fast.mb_above_imports
    return [
        Result(f"{name}, against stats and diff of each", ratio, "x the time", detail, at_most=1),
        Result(f"{name}, memory above the imports", memory, "MB", "", at_most=MAX_SCAN_MB),
    ]


def _history(folder: Path) -> None:
    import dcp_inspect as di

    di.history(folder)


def _stats_and_diffs(steps: list[Path]) -> None:
    for step in steps:
        _stats(step)
    for pair in pairwise(steps):
        _diff(*pair)


def _memory(work: Path, scale: float) -> list[Result]:
    tensor = {"weight": (max(RANKS, round(128_000 * scale) // RANKS * RANKS), "float32")}
    whole, other = work / "whole", work / "other"
    size = _save(whole, tensor, None)
    costs = {"stats of one shard": measure(_stats, whole, imports=IMPORTS)}
    for name, dim in (("column shards", 1), ("its transposed payload", "T")):
        _save(other, tensor, dim)
        costs[f"diff of one shard against {name}"] = measure(_diff, whole, other, imports=IMPORTS)
        shutil.rmtree(other)
    return [
        Result(
            f"{name}, memory above the imports",
            cost.mb_above_imports,
            "MB",
            f"one tensor of {size}, {cost.seconds:.1f} s",
            at_most=MAX_SCAN_MB,
        )
        for name, cost in costs.items()
    ]


def _save(folder: Path, tensors: dict, dim: int | str | None, drift: float = 0) -> str:
    import dcp_inspect as di

    ranks = RANKS if isinstance(dim, int) else 1
    di.launch(_save_on_rank, ranks, (str(folder), tensors, dim, drift), timeout=900, device="cpu")
    os.sync()
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.1f} GB"


def _save_on_rank(folder: str, tensors: dict, dim: int | str | None, drift: float) -> None:
    """`tensors` has each key's rows and dtype. `dim` is the sharded dimension, None or "T"."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh, made = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for rows, dtype in set(tensors.values()):
        torch.manual_seed(0)
        full = torch.randn(rows, ROW).mul_(0.02 * (1 + drift)).to(getattr(torch, dtype))
        if isinstance(dim, int):
            local = full.chunk(RANKS, dim)[mesh.get_rank()].clone()
            made[rows, dtype] = DTensor.from_local(local, mesh, [Shard(dim)])
        else:
            made[rows, dtype] = full.t().contiguous().t() if dim == "T" else full
    dcp.save({key: made[kind] for key, kind in tensors.items()}, checkpoint_id=folder)


def _stats(folder: Path) -> float:
    import dcp_inspect as di

    return float(di.open(folder).stats()["std"].sum())


def _diff(a: Path, b: Path) -> float:
    import dcp_inspect as di

    return float(di.diff(a, b).keys[["max_abs", "rel_l2"]].sum().sum())
