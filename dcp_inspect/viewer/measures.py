"""A number for each box of a tensor, by which the viewer colours it.

`values.py` counts what is not finite, and `differences.py` measures the gap to another checkpoint.
"""

from __future__ import annotations

import math
import sys
from typing import Literal, NamedTuple

from dcp_inspect.geometry.boxes import Box

MeasureName = Literal["nan", "diff"]
Amount = float | Literal["nan", "inf", "bits", "harmless"] | None
"""A word stands for what no number tells. None is for what could not be read."""


class Measure(NamedTuple):
    """Boxes that are not in `by_box` have the amount `others`. `problem` says why one has none."""

    by_box: dict[Box, Amount]
    others: Amount = 0
    problem: str | None = None

    def of(self, box: Box) -> Amount:
        return self.by_box.get(box, self.others)

    @property
    def worst(self) -> Box | None:
        return max(self.by_box, key=lambda box: badness(self.by_box[box]), default=None)

    @property
    def size(self) -> float:
        return max(map(badness, self.by_box.values()), default=0)


NOTHING = Measure({})


def badness(amount: Amount) -> float:
    """For ordering amounts. A NaN is worse than any other difference."""
    if amount is None or amount == "harmless":
        return 0
    if isinstance(amount, str):
        return math.inf if amount == "nan" else sys.float_info.max
    return amount
