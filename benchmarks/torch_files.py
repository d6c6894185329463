"""Opening one large `torch.save` file, and merging a file for each rank into safetensors."""

import shutil
from pathlib import Path

from benchmarks.harness import Result, measure

RANKS = 4
SHAPE = (2048, 2048)
TENSOR_BYTES = 4 * SHAPE[0] * SHAPE[1]


def write_one_file(file: Path, tensors: int) -> None:
    """With holes in the place of the values, which opening must not need."""
    import torch

    with torch.serialization.skip_data():
        torch.save({f"layers.{n}.weight": torch.empty(SHAPE) for n in range(tensors)}, file)


def open_file(file: Path) -> int:
    import dcp_inspect as di

    return len(di.open(file).keys())


def write_rank_files(folder: Path, tensors: int) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    folder.mkdir()
    for rank in range(RANKS):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
        mesh, local = init_device_mesh("cpu", (RANKS,)), torch.rand(SHAPE[0] // RANKS, SHAPE[1])
        state = {
            f"layers.{n}.weight": DTensor.from_local(local + n, mesh, [Shard(0)])
            for n in range(tensors)
        }
        torch.save(state, folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
        dist.destroy_process_group()


def merge_with_torch(folder: Path, dest: Path) -> None:
    import torch
    from safetensors.torch import save_file

    states = [torch.load(file, weights_only=False) for file in sorted(folder.iterdir())]
    keys = list(states[0])
    merged = {key: torch.cat([state.pop(key)._local_tensor for state in states]) for key in keys}
    dest.mkdir()
    save_file(merged, dest / "model.safetensors")


def merge(folder: Path, dest: Path) -> None:
    import dcp_inspect as di

    assert di.open(folder).export(dest, "safetensors", sync=False).ok


def run(work: Path, scale: float) -> list[Result]:
    measure(write_one_file, work / "one.pt", max(1, round(4e9 * scale / TENSOR_BYTES)))
    opened = measure(open_file, work / "one.pt")
    size = (work / "one.pt").stat().st_size
    (work / "one.pt").unlink()
    tensors = max(1, round(2**30 * scale / TENSOR_BYTES))
    measure(write_rank_files, work / "ranks", tensors)
    costs = {merge_with_torch: [], merge: []}
    imports = {
        merge_with_torch: ["torch.distributed.tensor", "safetensors.torch"],
        merge: ["dcp_inspect.checkpoint", "dcp_inspect.export.run"],
    }
    for job in [*costs] * 2:
        costs[job].append(measure(job, work / "ranks", work / "merged", imports=imports[job]))
        shutil.rmtree(work / "merged")
    stock, ours = (min(found, key=lambda cost: cost.seconds) for found in costs.values())
    return [
        Result(
            "`open` of one `torch.save` file: peak memory, with the imports",
            opened.peak_mb,
            "MB",
            f"{size / 1e9:.1f} GB in {opened.value} tensors: {opened.seconds:.2f} s",
            at_most=100,
        ),
        Result(
            f"merging {RANKS} ranks' files to safetensors, against `torch.load` and `torch.cat`",
            stock.seconds / ours.seconds,
            "x faster",
            f"{tensors} tensors: {ours.seconds:.2f} s against {stock.seconds:.2f} s",
            at_least=2,
        ),
        Result(
            "its peak memory, with the imports",
            ours.peak_mb,
            "MB",
            f"torch takes {stock.peak_mb:,.0f} MB",
            at_most=256,
        ),
    ]
