"""One thing that moved out of line, and how to say so."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
AnomalyMeasure = Literal["nan", "inf", "norm", "max_abs", "change", "value"]


class Anomaly(NamedTuple):
    at: int  # the position of its step
    row: int | None  # in the tensors' frame, or None for a plain number
    key: str
    rank: int | None
    measure: AnomalyMeasure
    value: float
    expected: float

    @property
    def ratio(self) -> float:
        low, high = sorted((abs(self.value), abs(self.expected)))
        return high / low if low > 0 and math.isfinite(high + low) else math.inf

    @property
    def text(self) -> str:
        """It goes on from the key."""
        if self.measure in ("nan", "inf"):
            return f"has {self.value:,.0f} {'NaN' if self.measure == 'nan' else 'Inf'}"
        if self.measure == "value":
            return f"is {self.value:.4g} where about {self.expected:.4g} was due"
        if not self.value:
            return "stopped changing" if self.measure == "change" else "became zeros"
        factor = f"{self.ratio:,.0f}" if 10 <= self.ratio < 1e9 else f"{self.ratio:.2g}"
        if self.measure == "change":
            return f"moved {factor} times as far as it used to"
        verb = "grew" if self.value > self.expected else "shrank"
        return f"{verb} {factor}-fold in {self.measure}"
