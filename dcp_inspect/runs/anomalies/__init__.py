"""What moved out of line over a run, for `history`. docs/runs.md has the rules in words.

These are leads for a search, and more sensitive than the rules of `soundness`. Their thresholds
were set on the training runs of the tests.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dcp_inspect.runs.anomalies import of_numbers
from dcp_inspect.runs.anomalies.anomaly import Anomaly, Floats
from dcp_inspect.runs.anomalies.of_tensors import TensorTables
from dcp_inspect.soundness.kinds import is_learning_rate

__all__ = ["Anomaly", "Floats", "find_anomalies"]


def find_anomalies(
    tensors: pd.DataFrame, scalars: pd.DataFrame, steps: Sequence[int | None]
) -> list[Anomaly]:
    """Earliest and worst first, and one for each key and step."""
    clock = _clock(steps)
    table = scalars.drop_duplicates(["key", "at"]).pivot(index="key", columns="at", values="value")
    numbers = table.reindex(columns=range(len(steps)))
    found: list[Anomaly] = []
    rates = [np.full(len(steps), np.nan)]
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of series without a past
        for key, values in zip(numbers.index, numbers.to_numpy(float), strict=True):
            if is_learning_rate(key):
                found += of_numbers.of_learning_rate(key, values, clock)
                rates.append(values)
            elif of_numbers.is_counter(key):
                found += of_numbers.of_counter(key, values)
        unplanned_rates = {one.at for one in found if is_learning_rate(one.key)}
        if len(tensors):
            highest_rate = np.nanmax(rates, axis=0)
            found += TensorTables(tensors, clock, highest_rate, unplanned_rates).anomalies()
    worst: dict[tuple[int, str], Anomaly] = {}
    for one in sorted(found, key=lambda one: (one.at, one.measure != "nan", -one.ratio)):
        worst.setdefault((one.at, one.key), one)
    return list(worst.values())


def _clock(steps: Sequence[int | None]) -> Floats:
    """The steps if each is known and they ascend, and otherwise 1, 2, 3 and so on."""
    known = [step for step in steps if step is not None]
    is_usable = len(known) == len(steps) and known == sorted(set(known))
    return np.array(known if is_usable else range(1, len(steps) + 1), float)
