"""Measure a function in a fresh process, and compare the figure with a target."""

import io
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

RELEASE = "8d1e2da"
MAX_SCAN_MB = 128

# The quickest of these counts, since a buffer beyond the processor's cache slows a read.
_BUFFER_BYTES = (2**18, 2**20, 2**22)
_SPAN_BYTES = 2**25


@dataclass(frozen=True)
class Result:
    """One figure, its target, and the raw numbers behind it in `detail`."""

    name: str
    value: float
    unit: str
    detail: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        low_enough = self.at_most is None or self.value <= self.at_most
        return low_enough and (self.at_least is None or self.value >= self.at_least)

    def line(self) -> str:
        bounds = (("≥", self.at_least), ("≤", self.at_most))
        target = ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        verdict = f"{target}: {'met' if self.met else 'MISSED'}" if target else "none"
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return f"| {self.name} | {value} {self.unit} | {verdict} | {self.detail} |"


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    mb_above_imports: float
    value: Any


def measure(
    job: Callable[..., Any], *args: Any, imports: Sequence[str] = (), runs: int = 1
) -> Cost:
    """Run a module-level function in new processes, and keep the fastest run.

    `imports` are loaded before the clock starts. Memory is the peak resident size (Linux only).
    """
    costs = []
    for _ in range(runs):
        with _process() as process:
            costs.append(process.submit(_measure_here, job, args, imports).result())
    return min(costs, key=lambda cost: cost.seconds)


def against_release(
    name: str,
    job: Callable[..., Any],
    *args: Any,
    at_most: float | None = None,
    limit: Callable[[], float],
    imports: Sequence[str] = ("pandas", "dcp_inspect.checkpoint"),
    tidy: Callable[[], None] = lambda: None,
    runs: int = 3,
) -> list[Result]:
    """The time of `job(*args)` against the machine's limit and the last release, and its memory.

    It may take `at_most` times the limit, and a tenth longer than the release.

    The job may use public names only, and both versions must return the same number, or None.
    Each version has a process, where it runs in turns with the other and with `limit`, which gives
    seconds: see `plain_read` and `file_copy`. `tidy` is called after each. The quickest run
    counts, so late imports cost no time; their memory counts unless they are in `imports`.
    """
    old_costs, new_costs, limits = [], [], []
    with _process(_release_folder().name) as old, _process() as new:
        for _ in range(runs):
            for process, costs in ((old, old_costs), (new, new_costs)):
                costs.append(process.submit(_measure_here, job, args, imports).result())
                tidy()
            limits.append(limit())
            tidy()
    expected, found = old_costs[0].value, new_costs[0].value
    if found != expected and not abs(found - expected) <= 1e-6 * abs(expected):
        raise AssertionError(f"{name}: {found} is not the release's {expected}")
    before, now = (min(cost.seconds for cost in costs) for costs in (old_costs, new_costs))
    least = min(limits)
    memory, old_memory = (
        costs[-1].peak_mb - costs[0].peak_mb + costs[0].mb_above_imports
        for costs in (new_costs, old_costs)
    )
    size = f"{name}, memory above the imports"
    return [
        Result(
            f"{name}, against the limit",
            now / least,
            "x the time",
            f"{now:.2f} s against {least:.3f} s",
            at_most=at_most,
        ),
        Result(
            f"{name}, against release {RELEASE}",
            now / before,
            "x the time",
            f"{now:.2f} s against {before:.2f} s",
            at_most=1.1,
        ),
        Result(size, memory, "MB", f"the release took {old_memory:,.0f} MB", at_most=MAX_SCAN_MB),
    ]


def plain_read(*folders: Path) -> float:
    """The seconds that as many threads as a scan has need to read these folders, and no more."""
    spans = [
        (path, start)
        for folder in folders
        for path in sorted(folder.iterdir())
        for start in range(0, path.stat().st_size, _SPAN_BYTES)
    ]
    return min(_on_threads(partial(_read_span, bytes_), spans) for bytes_ in _BUFFER_BYTES)


def file_copy(folder: Path, dest: Path) -> float:
    """The seconds to copy a folder's files to the new folder `dest`, which is then removed."""
    dest.mkdir()
    seconds = _on_threads(lambda path: shutil.copyfile(path, dest / path.name), [*folder.iterdir()])
    shutil.rmtree(dest)
    return seconds


def _read_span(buffer_bytes: int, span: tuple[Path, int]) -> None:
    path, start = span
    buffer = bytearray(buffer_bytes)
    with path.open("rb", buffering=0) as file:
        for offset in range(start, start + _SPAN_BYTES, buffer_bytes):
            if os.preadv(file.fileno(), [buffer], offset) < buffer_bytes:
                break


def _on_threads(work: Callable[[Any], Any], things: Sequence[Any]) -> float:
    from dcp_inspect.tasks import THREADS

    started = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, things))
    return time.perf_counter() - started


@cache
def _release_folder() -> tempfile.TemporaryDirectory[str]:
    """The released package, out of the history. The folder lasts until Python exits."""
    command = ["git", "archive", RELEASE, "dcp_inspect"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        raise RuntimeError(f"This needs a clone with commit {RELEASE}: {archive.stderr.decode()}")
    folder = tempfile.TemporaryDirectory()
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder.name, filter="data")
    return folder


def _process(package_folder: str | None = None) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _use_package_in, (package_folder,))


def _use_package_in(folder: str | None) -> None:
    if folder is not None:
        sys.path.insert(0, folder)
        if not Path(str(import_module("dcp_inspect").__file__)).is_relative_to(folder):
            raise RuntimeError("dcp_inspect was imported before the release could take its place")


def _measure_here(job: Callable[..., Any], args: Sequence[Any], imports: Sequence[str]) -> Cost:
    for module in imports:
        import_module(module)
    before = _memory_mb("VmRSS")
    started, cpu_started = time.perf_counter(), time.process_time()
    value = job(*args)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    peak = _memory_mb("VmHWM")
    return Cost(seconds, cpu_seconds, peak, peak - before, value)


def _memory_mb(field: str) -> float:
    # ru_maxrss would include the parent's peak, which survives exec.
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6
