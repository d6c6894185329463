"""Work on slow object storage, against plain reads of the same files and against its latency."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from benchmarks.harness import Result, measure
from benchmarks.slow_storage import LATENCY_SECONDS, SlowFileSystem
from tests.scale import servers

FILES = 32
TOTAL_BYTES = 2**29
PLAIN_READS_AT_ONCE = 16
MAX_MB = 512
IMPORTS = (
    *("pandas", "dcp_inspect.checkpoint", "dcp_inspect.storage.urls", "dcp_inspect.check.report"),
    *("dcp_inspect.compare.stats", "dcp_inspect.export.run", "dcp_inspect.runs.scan"),
)
LOAD_IMPORTS = ("torch.distributed.checkpoint", "dcp_inspect.values.storage_reader")

Options = dict[str, Any] | None


def run(work: Path, scale: float) -> Iterator[Result]:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    shapes = {"4 MB shards": (FILES, 4), "one shard of 16 MB a file": (FILES, 1)}
    shapes["4 files of one shard"] = (4, 1)
    for number, (files, tensors) in enumerate(shapes.values()):
        folder = work / str(number)
        measure(_save, folder, round(TOTAL_BYTES * scale), files, tensors)
    # Four plain reads would be a slow baseline, so all shapes have that of the 32 files.
    plain = measure(_plain_reads, f"slow://{work}/0", None, imports=IMPORTS, runs=2).value
    for number, name in enumerate(shapes):
        yield from _against(plain, name, f"slow://{work}/{number}", None, work)

    measure(_save_small_steps, work)
    yield _round_trips("opening a rank-local save of 64 ranks", _open, work / "rank_local", 12)
    yield _round_trips("the step to resume from, of 30 with 8 ranks", _newest, work / "run", 100)

    if shutil.which("weed"):
        with _slowed_s3(work / "0", work / "s3") as (url, options):
            plain = measure(_plain_reads, url, options, imports=IMPORTS, runs=2).value
            yield from _against(plain, "4 MB shards, from SeaweedFS", url, options, work)


def _against(plain: float, shape: str, url: str, options: Options, work: Path) -> Iterator[Result]:
    jobs = {"deep check": _check, "stats": _stats, "export": _export, "dcp.load": _load}
    for name, job in jobs.items():
        imports = (*IMPORTS, *LOAD_IMPORTS) if job is _load else IMPORTS
        costs = [measure(job, url, options, work, imports=imports) for _ in range(2)]
        seconds = min(cost.value for cost in costs)
        memory = max(cost.mb_above_imports for cost in costs)
        if job is _load:
            memory -= sum(file.stat().st_size for file in (work / "0").iterdir()) / 1e6
        if memory > MAX_MB:
            raise AssertionError(f"{name} took {memory:,.0f} MB")
        detail = f"{seconds:.2f} s against {plain:.2f} s; {memory:,.0f} MB"
        title = f"{name} of {shape}, against {PLAIN_READS_AT_ONCE} plain reads at a time"
        yield Result(title, seconds / plain, "x", detail, at_most=1.5)


def _round_trips(name: str, job: Any, folder: Path, at_most: int) -> Result:
    cost = measure(job, f"slow://{folder}", imports=IMPORTS, runs=2)
    detail = f"{cost.seconds:.2f} s and {cost.value} requests"
    return Result(name, cost.seconds / LATENCY_SECONDS, "round trips", detail, at_most=at_most)


@contextmanager
def _slowed_s3(folder: Path, server_folder: Path) -> Iterator[tuple[str, Options]]:
    server_folder.mkdir()
    (relay_folder := server_folder / "relay").mkdir()
    with servers.seaweedfs(server_folder, volume_mb=1024) as port:
        bucket = fsspec.filesystem("s3", **servers.options_for(port))
        bucket.mkdir("runs")
        # The server takes connections some seconds before it can store, and fails an upload then.
        with suppress(OSError):
            bucket.pipe_file("runs/first", bytes(2**24))
        for file in folder.iterdir():
            bucket.pipe_file(f"runs/step/{file.name}", file.read_bytes())
        (slow_port,) = servers.free_ports(1)
        relay = Path(__file__).with_name("slow_storage.py")
        command = [sys.executable, str(relay), str(slow_port), str(port)]
        with servers.running(command, slow_port, relay_folder):
            options = servers.options_for(slow_port)
            options["config_kwargs"]["max_pool_connections"] = 64
            yield "s3://runs/step", options


def _save(folder: Path, total_bytes: int, files: int, tensors: int) -> None:
    import torch

    from dcp_inspect import testing

    values = torch.randn(files, total_bytes // files // tensors // 4)
    testing.healthy(folder, {f"model.{n}.weight": values for n in range(tensors)}, ranks=files)


def _save_small_steps(work: Path) -> None:
    from dcp_inspect import testing

    testing.healthy(work / "rank_local", ranks=64, rank_local=True)
    for step in range(1, 31):
        testing.healthy(work / "run" / f"step-{step}", ranks=8, step=step)


def _plain_reads(url: str, options: Options) -> float:
    filesystem, root = fsspec.core.url_to_fs(url, **(options or {}))
    files = filesystem.ls(root, detail=True)

    def read(file: dict[str, Any]) -> int:
        return len(filesystem.cat_file(file["name"], start=0, end=file["size"]))

    data_files = [file for file in files if file["name"].endswith(".distcp")]
    started = time.perf_counter()
    with ThreadPoolExecutor(PLAIN_READS_AT_ONCE) as pool:
        sum(pool.map(read, data_files))
    return time.perf_counter() - started


def _opened(url: str, options: Options) -> tuple[Any, float]:
    import dcp_inspect as di

    return di.open(url, storage_options=options), time.perf_counter()


def _check(url: str, options: Options, work: Path) -> float:
    checkpoint, started = _opened(url, options)
    if not (report := checkpoint.check(deep=True)).ok:
        raise AssertionError(report)
    return time.perf_counter() - started


def _stats(url: str, options: Options, work: Path) -> float:
    checkpoint, started = _opened(url, options)
    if set(checkpoint.stats().status) != {"ok"}:
        raise AssertionError("the values are sound")
    return time.perf_counter() - started


def _export(url: str, options: Options, work: Path) -> float:
    checkpoint, started = _opened(url, options)
    # Waiting for the disk would measure the disk.
    report = checkpoint.export(work / "exported.safetensors", sync=False)
    seconds = time.perf_counter() - started
    report.path.unlink()
    return seconds


def _load(url: str, options: Options, work: Path) -> float:
    import torch
    import torch.distributed.checkpoint as dcp

    checkpoint, _ = _opened(url, options)
    target = {row.key: torch.zeros(row.shape) for row in checkpoint.tensors.itertuples()}
    started = time.perf_counter()
    dcp.load(target, storage_reader=checkpoint.storage_reader(), no_dist=True)
    return time.perf_counter() - started


def _open(url: str) -> int:
    _opened(url, None)
    return SlowFileSystem.requests


def _newest(url: str) -> int:
    import dcp_inspect as di

    if not str(di.scan(url).newest_sound).endswith("step-30"):
        raise AssertionError("the newest step is sound")
    return SlowFileSystem.requests
