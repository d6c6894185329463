"""`SealingWriter` against torch's `FileSystemWriter`, both waiting for the disk, and its memory."""

import os
import shutil
import time
import warnings
from pathlib import Path

from benchmarks.harness import Result, measure

IMPORTS = ("torch.distributed.checkpoint", "dcp_inspect.training.writer")
MAX_EXTRA_MB = 256
RUNS = 3


def run(work: Path, scale: float) -> list[Result]:
    cases = [
        (round(64 * scale), 2**24, "float32", 1),
        (round(64 * scale), 2**24, "bfloat16", 1),
        (round(5000 * scale), 2**14, "float32", 1.5),
    ]
    results = []
    for count, nbytes, dtype, faster in cases:
        theirs, ours = measure(_both, work, max(count, 1), nbytes, dtype, imports=IMPORTS).value
        name = f"SealingWriter against FileSystemWriter, {count:,} {dtype} tensors of {nbytes:,} B"
        detail = f"{ours:.2f} s against {theirs:.2f} s for all of dcp.save"
        results.append(Result(name, theirs / ours, "x", detail, at_least=faster))
    rows = max(1, round(2**15 * scale))
    cost = measure(_save_transposed, work, rows, imports=IMPORTS)
    detail = f"one transposed tensor of {cost.value:,.0f} MB"
    extra = cost.mb_above_imports - cost.value
    name = "SealingWriter, memory above the state"
    return [*results, Result(name, extra, "MB", detail, at_most=MAX_EXTRA_MB)]


def _both(work: Path, count: int, nbytes: int, dtype: str) -> tuple[float, float]:
    """The seconds of torch's writer and of ours: the quickest of some runs in turns."""
    import torch
    from torch.distributed.checkpoint import FileSystemWriter

    from dcp_inspect import SealingWriter

    kind = getattr(torch, dtype)
    first = torch.randn(nbytes // kind.itemsize, dtype=kind)
    state = {f"layers.{number}.weight": first.clone() for number in range(count)}
    seconds = {FileSystemWriter: [], SealingWriter: []}
    for _ in range(RUNS):
        for writer, times in seconds.items():
            os.sync()  # so that no run pays for the one before
            times.append(_save(state, writer, work / "step"))
    return min(seconds[FileSystemWriter]), min(seconds[SealingWriter])


def _save_transposed(work: Path, rows: int) -> float:
    """Returns the megabytes of the state."""
    import torch

    from dcp_inspect import SealingWriter

    weight = torch.ones(rows, 2**13).t()
    _save({"weight": weight}, SealingWriter, work / "step")
    return weight.nbytes / 1e6


def _save(state: dict, writer: type, folder: Path) -> float:
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    started = time.perf_counter()
    dcp.save(state, storage_writer=writer(folder))
    seconds = time.perf_counter() - started
    shutil.rmtree(folder)
    return seconds
