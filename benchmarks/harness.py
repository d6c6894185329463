"""Measure a function in a fresh process, and compare the figure with a target."""

import multiprocessing
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any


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
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            costs.append(pool.submit(_measure_here, job, args, imports).result())
    return min(costs, key=lambda cost: cost.seconds)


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
