"""A deep check against the release and a plain read, and a check of a million shards."""

import os
import shutil
import time
from functools import partial
from pathlib import Path

from benchmarks import large_metadata
from benchmarks.harness import Result, against_release, measure, plain_read

IMPORTS = ("dcp_inspect.checkpoint", "dcp_inspect.check.report")
TOTAL_BYTES = 2**30
# name: (ranks, bytes of a float32 shard)
SHAPES = {"16 MB shards": (4, 16e6), "2 MB shards": (8, 2e6), "one shard of each": (1, None)}


def run(work: Path, scale: float) -> list[Result]:
    deep = [result for name in SHAPES for result in _deep(work, scale, name)]
    return [*deep, _million_shards(work, scale), *map(_overlap_growth, (0, 1))]


def _deep(work: Path, scale: float, name: str) -> list[Result]:
    folder = work / "deep"
    measure(_save, folder, TOTAL_BYTES * scale, *SHAPES[name])
    os.sync()
    results = against_release(
        f"deep check of {name}",
        _check_deeply,
        folder,
        at_most=2,
        limit=partial(plain_read, folder),
    )
    shutil.rmtree(folder)
    return results


def _save(folder: Path, total: float, ranks: int, shard: float | None) -> None:
    """Two thirds of the bytes are float32, and the rest bfloat16."""
    import torch

    from dcp_inspect import testing

    wide = torch.rand(ranks, int((shard or total / 1.5) / 4))
    layer = {"master": wide, "weight": wide.bfloat16()}
    count = max(1, round(total / 1.5 / wide.nbytes))
    testing.healthy(folder, {f"layers.{n}": layer for n in range(count)}, ranks=ranks)


def _check_deeply(folder: Path) -> None:
    import dcp_inspect as di

    if not (report := di.open(folder).check(deep=True)).ok:
        raise AssertionError(report)


def _million_shards(work: Path, scale: float) -> Result:
    tensors = max(4, round(1000 * scale))
    measure(large_metadata.write, work / "large", tensors, 1024)
    opening, checking = measure(_open_then_check, work / "large", imports=IMPORTS, runs=2).value
    detail = f"{tensors * 1024:,} shards: {checking:.2f} s against {opening:.2f} s"
    return Result("check(), against open", checking / opening, "x", detail, at_most=1)


def _open_then_check(folder: Path) -> tuple[float, float]:
    import dcp_inspect as di

    started = time.perf_counter()
    checkpoint = di.open(folder)
    opened = time.perf_counter()
    if not (report := checkpoint.check()).ok:
        raise AssertionError(report)
    return opened - started, time.perf_counter() - opened


def _overlap_growth(dim: int) -> Result:
    few, many = (measure(_tile, count, dim, runs=2).value for count in (100_000, 1_000_000))
    detail = f"{many:.3f} s for 1,000,000 chunks against {few:.3f} s; quadratic would be 100 x"
    name = f"gap and overlap test on dimension {dim}, for 10 times the chunks"
    return Result(name, many / few, "x", detail, at_most=30)


def _tile(count: int, dim: int) -> float:
    import numpy as np

    from dcp_inspect.geometry.boxes import Boxes, coverage

    offsets, sizes, shape = np.zeros((count, 2), np.int64), np.full((count, 2), 8), [8, 8]
    offsets[:, dim], shape[dim] = np.arange(count) * 8, count * 8
    started = time.process_time()
    if any(map(len, coverage(Boxes(offsets, sizes), (0, 0), shape))):
        raise AssertionError("a regular tiling has no gap and no overlap")
    return time.process_time() - started
