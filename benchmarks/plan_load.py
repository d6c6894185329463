"""Planning a resharded load, against building torch's plans rank by rank."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import large_metadata
from benchmarks.harness import Result, measure

SAMPLED_RANKS = 3
TARGETS = {"rows to rows": 0, "rows to columns": 1}


@contextmanager
def fake_rank(rank: int, world_size: int) -> Iterator[None]:
    """Be one rank of a job, with no peers."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def torch_targets(metadata, keys, ranks, placements):
    """Meta DTensors, built without running an op, since ops would cache another rank's mesh."""
    import torch
    from torch.distributed.tensor import DeviceMesh, DTensor
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, targets = DeviceMesh("cpu", torch.as_tensor(ranks)), {}
    for key in keys:
        shape = metadata.state_dict_metadata[key].size
        local_shape, _ = compute_local_shape_and_global_offset(shape, mesh, placements)
        local, whole = (torch.empty(size, device="meta") for size in (local_shape, shape))
        targets[key] = DTensor.from_local(
            local, mesh, placements, shape=shape, stride=whole.stride()
        )
    return targets


def torch_plan(metadata, keys, ranks, placements):
    from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

    return create_default_local_load_plan(
        torch_targets(metadata, keys, ranks, placements), metadata
    )


def _torch_sample(folder: Path, ranks: int) -> dict[int, tuple[float, dict[int, tuple[int, int]]]]:
    """For each target: seconds a rank in the planner alone, and each sampled rank's totals."""
    import gc

    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
    from torch.distributed.tensor import Shard

    # The collector would charge torch for walking the metadata again and again.
    gc.disable()
    metadata, samples = FileSystemReader(folder).read_metadata(), {}
    for dim in TARGETS.values():
        seconds, totals = [], {}
        for rank in range(1, ranks, ranks // SAMPLED_RANKS + 1):
            with fake_rank(rank, ranks):
                keys = metadata.state_dict_metadata
                targets = torch_targets(metadata, keys, range(ranks), [Shard(dim)])
                started = time.process_time()
                items = create_default_local_load_plan(targets, metadata).items
                seconds.append(time.process_time() - started)
            stored = (metadata.storage_data[item.storage_index] for item in items)
            totals[rank] = (len(items), sum(info.length for info in stored))
            del items
        samples[dim] = (min(seconds), totals)
    return samples


def _ours(folder: Path, ranks: int, dim: int) -> tuple[float, dict[int, tuple[int, int]]]:
    import dcp_inspect as di

    ckpt = di.open(folder)
    started = time.process_time()
    plan = ckpt.plan_load(ranks, f"Shard({dim})")
    repr(plan.summary())
    seconds = time.process_time() - started
    totals = plan.groupby("rank")[["reads", "bytes_read"]].sum()
    return seconds, {rank: (reads, read) for rank, reads, read in totals.itertuples()}


def run(work: Path, scale: float) -> list[Result]:
    tensors, saving, loading = max(4, int(1000 * scale)), 1024, 512
    folder = measure(large_metadata.write, work / "large", tensors, saving).value
    samples, results = measure(_torch_sample, folder, loading).value, []
    for name, dim in TARGETS.items():
        cost = measure(_ours, folder, loading, dim, imports=["pandas"])
        (seconds, ours), (per_rank, theirs) = cost.value, samples[dim]
        if any(ours[rank] != totals for rank, totals in theirs.items()):
            raise AssertionError(f"The plan differs from torch's, {name}.")
        label = f"plan_load, {tensors:,} tensors from {saving:,} ranks onto {loading}, {name}"
        detail = (
            f"{seconds:.2f} s of CPU, against {per_rank * loading:,.0f} s: {loading} times the "
            f"{per_rank:.2f} s of the fastest of {len(theirs)} sampled ranks; metadata already read"
        )
        results += [
            Result(label, per_rank * loading / seconds, "× faster", detail, at_least=50),
            Result(f"{label}: memory", cost.peak_mb, "MB", "peak, open included", at_most=2000),
        ]
    return results
