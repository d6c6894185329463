"""Opening large metadata, and the start-up of the command line."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks import large_metadata
from benchmarks.harness import Result, measure

RANKS = 1024
# The writer, its number of keys and of ranks, and how much faster than torch `open` must be.
SHAPES = {
    "Megatron's `all_local_plans`": (large_metadata.write_megatron, 400, 128, 1.5),
    "many keys of 4 shards": (large_metadata.write_experts, 16_000, 64, 1.5),
    "many objects": (large_metadata.write_objects, 64_000, 64, 1),
}


def with_torch(folder: Path) -> None:
    from torch.distributed.checkpoint import FileSystemReader

    # Kept, so that freeing it is not timed.
    with_torch.metadata = FileSystemReader(folder).read_metadata()


def with_frames(folder: Path) -> int:
    import dcp_inspect as di

    ckpt = di.open(folder)
    tensors, shards = ckpt.tensors, ckpt.shards
    assert set(tensors["placements"]) == {("Shard(0)",)}
    return len(shards)


def with_open(folder: Path) -> str:
    import dcp_inspect as di

    with_open.ckpt = ckpt = di.open(folder)
    return f"{len(ckpt.keys()):,} keys"


def open_shape(name: str, work: Path, scale: float) -> Result:
    write, keys, ranks, target = SHAPES[name]
    folder = measure(write, work / write.__name__, max(64, round(keys * scale)), ranks).value
    stock = measure(with_torch, folder, imports=["torch.distributed.checkpoint"], runs=3)
    ours = measure(with_open, folder, imports=["dcp_inspect.checkpoint"], runs=3)
    detail = f"{ours.value}: {ours.seconds:.2f} s against {stock.seconds:.2f} s"
    title = f"`open` of {name}, against `read_metadata`"
    return Result(title, stock.seconds / ours.seconds, "x faster", detail, at_least=target)


def wall_seconds(*command: str) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return min(times)


def run(work: Path, scale: float) -> list[Result]:
    tensors = max(10, round(1000 * scale))
    large = measure(large_metadata.write, work / "large", tensors, RANKS).value
    small = measure(large_metadata.write, work / "small", tensors // 10, RANKS).value
    stock = measure(with_torch, large, imports=["torch.distributed.checkpoint"], runs=2)
    ours, tenth = (measure(with_frames, f, imports=["pandas"], runs=2) for f in (large, small))
    size = f"{ours.value:,} shards, {(large / '.metadata').stat().st_size / 1e6:.0f} MB"
    summary = wall_seconds("-m", "dcp_inspect", "summary", "sample")
    importing = wall_seconds("-c", "import torch.distributed.checkpoint")
    return [
        Result(
            "`open` + `tensors` + `shards`, against `read_metadata`",
            stock.seconds / ours.seconds,
            "x faster",
            f"{size}: {ours.seconds:.1f} s against {stock.seconds:.1f} s",
            at_least=2.5,
        ),
        Result(
            "its memory above the imports",
            ours.mb_above_imports / stock.mb_above_imports,
            "x",
            f"{ours.mb_above_imports:,.0f} MB against {stock.mb_above_imports:,.0f} MB",
            at_most=0.65,
        ),
        Result(
            "its time for each shard, against a tenth of the shards",
            (ours.seconds / ours.value) / (tenth.seconds / tenth.value),
            "x",
            f"{tenth.value:,} shards: {tenth.seconds:.2f} s",
            at_most=1.25,
        ),
        *(open_shape(name, work, scale) for name in SHAPES),
        Result(
            "`dcp-inspect summary`, against importing DCP",
            summary / importing,
            "x the time",
            f"{summary:.2f} s against {importing:.2f} s",
            at_most=0.33,
        ),
    ]
