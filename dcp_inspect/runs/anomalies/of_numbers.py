"""Anomalies of plain numbers: a learning rate that leaves its schedule, a counter that goes back.

`values` has one number for each step of the run, and NaN where a step has none.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from dcp_inspect.runs.anomalies.anomaly import Anomaly, Floats

_RISE = 1.5  # the least factor that counts
_DROP = 5
_COUNTER = re.compile(r"(^|[.:])(step|last_epoch|_step_count|num_steps|global_step|iteration)$")


def is_counter(key: str) -> bool:
    """A data loader's starts again in each epoch."""
    return _COUNTER.search(key) is not None and "loader" not in key


def of_learning_rate(key: str, values: Floats, clock: Floats) -> Iterator[Anomaly]:
    """A schedule warms up once, and then holds or decays: smoothly, or in steps from a plateau."""
    positions = np.flatnonzero(np.isfinite(values)).tolist()
    rates, steps = values[positions].tolist(), clock[positions].tolist()
    start = 0  # of the schedule. It begins anew after each anomaly, so that one is reported once
    for n in range(1, len(rates)):
        expected = _ceiling_if_above(rates, steps, start, n)
        if expected is None:
            expected = _trend_if_below(rates, steps, start, n)
        if expected is not None:
            yield Anomaly(positions[n], None, key, None, "value", rates[n], expected)
            start = n


def _ceiling_if_above(rates: list[float], steps: list[float], start: int, n: int) -> float | None:
    """The most that the rate at `n` could be, if it is clearly more."""
    last, earlier = rates[n - 1], rates[max(start, n - 2)]
    has_just_begun = n - 1 == start
    is_warming_up = has_just_begun or last > earlier
    if has_just_begun and start > 0 and last < rates[n - 2]:
        return None  # a second warm-up, whose beginning has been reported
    if is_warming_up and (last == 0 or steps[n - 1] == 0):
        return None  # nothing tells how steep it is
    ceiling = last * steps[n] / steps[n - 1] if is_warming_up else last
    if last > earlier > 0:
        ceiling = max(ceiling, last * last / earlier)
    return ceiling if rates[n] > _RISE * ceiling else None


def _trend_if_below(rates: list[float], steps: list[float], start: int, n: int) -> float | None:
    """Where the decay was heading, if the rate at `n` fell clearly below that."""
    rate, last, earlier = rates[n], rates[n - 1], rates[max(start, n - 2)]
    following = rates[n + 1] if n + 1 < len(rates) else math.nan
    trend = last
    if last < earlier and steps[n - 1] > steps[n - 2]:
        slope = (last - earlier) / (steps[n - 1] - steps[n - 2])
        trend += slope * (steps[n] - steps[n - 1])
    warms_up_again = rate < last and following > max(0, _RISE * rate)
    if warms_up_again:
        return trend if _RISE * rate < trend else None
    decayed_smoothly = n - 3 >= start and last < earlier < rates[n - 3] and trend > last / 2
    stays_there = following > rate / 4
    return trend if decayed_smoothly and stays_there and 0 < _DROP * rate < trend else None


def of_counter(key: str, values: Floats) -> Iterator[Anomaly]:
    """One that went back or, having kept its pace twice, counts as if it had started again."""
    positions = np.flatnonzero(np.isfinite(values)).tolist()
    counts = values[positions].tolist()
    for n in range(1, len(counts)):
        count, last = counts[n], counts[n - 1]
        pace = last - counts[n - 2] if n > 1 else 0
        started_again = pace > 0 and count <= min(pace, last)
        if count < last or started_again:
            yield Anomaly(positions[n], None, key, None, "value", count, last + max(pace, 0))
