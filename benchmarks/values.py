"""stats and diff, against dcp.load followed by the same operations in torch."""

import os
import shutil
import warnings
from pathlib import Path

from benchmarks.harness import Result, measure

RANKS = 4
ROW = 4096
IMPORTS = (
    "torch.distributed.checkpoint",
    "pandas",
    "dcp_inspect.checkpoint",
    "dcp_inspect.compare.stats.report",
)


def run(work: Path, scale: float) -> list[Result]:
    return [*_speed(work, scale), *_memory(work, scale)]


def _speed(work: Path, scale: float) -> list[Result]:
    dtypes = ("bfloat16", "float32", "float32")  # weights and two moments
    layers = {f"layers.{n}": (ROW, dtypes[n % 3]) for n in range(max(3, round(39 * scale)))}
    first, later, columns = work / "first", work / "later", work / "columns"
    size = _save(first, layers, 0)
    _save(later, layers, 0, drift=0.01)
    _save(columns, layers, 1)
    cases = {
        "stats": (_stats, _torch_stats, first),
        "diff of two steps": (_diff, _torch_diff, first, later),
        "diff of two steps, rows against columns": (_diff, _torch_diff, later, columns),
        "diff of equal values, rows against columns": (_diff, _torch_diff, first, columns),
    }
    results = []
    for name, (job, baseline, *folders) in cases.items():
        ours = measure(job, *folders, imports=IMPORTS, runs=2)
        theirs = measure(baseline, *folders, imports=IMPORTS, runs=2)
        if abs(ours.value - theirs.value) > 1e-2 * theirs.value:
            raise AssertionError(f"{name}: {ours.value} is not torch's {theirs.value}")
        detail = (
            f"{size} each: {ours.seconds:.1f} s ({ours.cpu_seconds:.1f} s of CPU, "
            f"{ours.mb_above_imports:,.0f} MB) with checksums, against {theirs.seconds:.1f} s "
            f"({theirs.cpu_seconds:.1f} s, {theirs.mb_above_imports:,.0f} MB) without"
        )
        ratio = theirs.seconds / ours.seconds
        results.append(Result(f"{name}, against dcp.load and torch", ratio, "x", detail, 2))
    for folder in (first, later, columns):
        shutil.rmtree(folder)
    return results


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
            at_most=512,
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
        full = torch.empty(rows, ROW).uniform_(-1, 1).mul_(1 + drift).to(getattr(torch, dtype))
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

    return float(di.diff(a, b).keys["max_abs"].sum())


def _load(folder: Path) -> dict:
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items()}
    dcp.load(state, checkpoint_id=folder)
    return state


def _torch_stats(folder: Path) -> float:
    """In float32, which is quicker than the float64 that stats uses."""
    import torch

    rows = []
    for stored in _load(folder).values():
        x = stored.float()
        masks = (x.isnan(), x.isinf(), x == 0, x.abs() < torch.finfo(stored.dtype).tiny)
        rows.append((x.std(), x.mean(), x.norm(), *x.aminmax(), *map(torch.count_nonzero, masks)))
    return sum(float(row[0]) for row in rows)


def _torch_diff(a: Path, b: Path) -> float:
    import torch

    rows = []
    for one, other in zip(_load(a).values(), _load(b).values(), strict=True):
        x, y = one.float().view(-1), other.float().view(-1)
        gap, differs, size = (x - y).abs_(), x != y, x.norm()
        first = differs.view(torch.uint8).argmax()
        cosine = x.dot(y) / (size * y.norm())
        rows.append((gap.max(), gap.norm() / size, cosine, differs.count_nonzero(), first))
    return sum(float(row[0]) for row in rows)
