"""Export against the release, a file copy and torch's converter, and its memory."""

import os
import shutil
from functools import partial
from pathlib import Path

from benchmarks.harness import MAX_SCAN_MB, Cost, Result, against_release, file_copy, measure

RANKS = 4
ROW = 4096
IMPORTS = ("torch", "torch.distributed.checkpoint.format_utils", "dcp_inspect.export.run")
FORMATS = {"safetensors": "out.safetensors", "dcp": "out", "torch": "out.pt"}


def run(work: Path, scale: float) -> list[Result]:
    return [*_against_release(work, scale), *_against_torch(work, scale), *_memory(work, scale)]


def _against_release(work: Path, scale: float) -> list[Result]:
    dtypes = ("float32", "float32", "bfloat16")
    large = {f"layers.{n}": (ROW, 0, dtypes[n % 3]) for n in range(max(3, round(19 * scale)))}
    save_on_ranks(work / "large", large)
    save_on_ranks(
        work / "small", {f"layers.{n}": (RANKS, 0, "bfloat16") for n in range(round(2000 * scale))}
    )
    os.sync()  # so that the first case does not pay for these saves
    cases = [("large", format) for format in FORMATS]
    results = []
    for source, format in [*cases, ("small", "safetensors"), ("small", "dcp")]:
        dest = work / FORMATS[format]
        results += against_release(
            f"{format} export of {source} tensors",
            _export,
            *(work / source, dest, format, None),
            limit=partial(file_copy, work / source, work / "copy"),
            tidy=partial(remove, dest),
            runs=7 if source == "large" else 3,
        )
    shutil.rmtree(work / "large")
    shutil.rmtree(work / "small")
    return results


def _against_torch(work: Path, scale: float) -> list[Result]:
    source = work / "model"
    layers = {
        f"layers.{n}.weight": (2 * ROW, n % 2, "float32") for n in range(max(2, round(32 * scale)))
    }
    size = save_on_ranks(source, layers)
    ours, theirs = [], []
    for _ in range(2):  # in turns, so that a busy spell does not fall on one side
        theirs.append(_measured(_convert, source, work / "theirs.pt"))
        ours.append(_measured(_export, source, work / "out.safetensors", "safetensors", None))
    synced = _measured(_export, source, work / "out.safetensors", "safetensors", None, True)
    shutil.rmtree(source)
    fast, slow = (min(costs, key=lambda cost: cost.seconds) for costs in (ours, theirs))
    detail = (
        f"{size}, half sharded by rows and half by columns: {fast.seconds:.1f} s against "
        f"{slow.seconds:.1f} s, in which torch took {slow.mb_above_imports:,.0f} MB. Neither waits "
        f"for the disk; with sync=True the export takes {synced.seconds:.1f} s"
    )
    name = "safetensors export against dcp_to_torch_save"
    return [Result(name, slow.seconds / fast.seconds, "x", detail, at_least=2)]


def _memory(work: Path, scale: float) -> list[Result]:
    source, rows = work / "large", max(RANKS, round(40_000 * scale))
    cuts = {"whole": None, "columns": 1, "transposed": "T"}
    size = save_on_ranks(source, {key: (rows, dim, "float32") for key, dim in cuts.items()})
    cases = [(format, name, None) for format, name in FORMATS.items()]
    results = []
    for format, name, dtype in [*cases, ("safetensors", "out.safetensors", "bfloat16")]:
        cost = _measured(_export, source, work / name, format, dtype)
        label = f"{format} export{f' to {dtype}' if dtype else ''}, memory above the imports"
        detail = f"{size} in three tensors (one chunk, column shards, transposed)"
        detail += f", {cost.seconds:.1f} s"
        results.append(Result(label, cost.mb_above_imports, "MB", detail, at_most=MAX_SCAN_MB))
    shutil.rmtree(source)
    return results


def _measured(job, source: Path, dest: Path, *args) -> Cost:
    os.sync()  # so that no run pays for the writes of the one before
    cost = measure(job, source, dest, *args, imports=IMPORTS)
    remove(dest)
    return cost


def remove(dest: Path) -> None:
    shutil.rmtree(dest) if dest.is_dir() else dest.unlink(missing_ok=True)


def save_on_ranks(folder: Path, tensors: dict) -> str:
    import dcp_inspect as di

    di.launch(_save_on_rank, RANKS, (str(folder), tensors), timeout=900, device="cpu")
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.1f} GB"


def _save_on_rank(folder: str, tensors: dict) -> None:
    """`tensors` has each key's rows; its sharded dimension, None or "T"; and its dtype."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (RANKS,))
    state, made = {}, {}
    for key, (rows, dim, dtype) in tensors.items():
        shape = [rows // RANKS * RANKS, ROW]
        if isinstance(dim, int):
            shape[dim] //= RANKS
        elif mesh.get_rank():
            continue
        if (*shape, dtype) not in made:
            made[*shape, dtype] = torch.rand(shape, dtype=getattr(torch, dtype))
        local = made[*shape, dtype]
        if isinstance(dim, int):
            state[key] = DTensor.from_local(local, mesh, [Shard(dim)])
        else:
            state[key] = local.t() if dim == "T" else local
    dcp.save(state, checkpoint_id=folder)


def _export(source: Path, dest: Path, format: str, dtype: str | None, sync: bool = False) -> None:
    import dcp_inspect as di

    di.open(source).export(dest, format, dtype=dtype, sync=sync)


def _convert(source: Path, dest: Path) -> None:
    import warnings

    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    warnings.filterwarnings("ignore", "torch.distributed is")
    dcp_to_torch_save(source, dest)
