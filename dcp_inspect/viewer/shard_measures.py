"""One number for each box of a tensor, read from its values, to colour the boxes by."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcp_inspect.compare.diff.compare import Comparison, Options, Pair
from dcp_inspect.compare.diff.delta import Tolerance
from dcp_inspect.compare.stats.survey import Surveyed, survey
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.values.reader import Reader


class Measure(NamedTuple):
    """Boxes that are not in `by_box` have the value `others`. None is a box that was not read."""

    by_box: dict[Box, float | None]
    others: float | None
    problem: str | None = None

    def of(self, box: Box) -> float | None:
        return self.by_box.get(box, self.others)

    @property
    def is_alarming(self) -> bool:
        return any(self.by_box.values())

    @property
    def is_complete(self) -> bool:
        return self.others is not None and None not in self.by_box.values()


def not_finite(reader: Reader, keys: Sequence[str]) -> Iterator[tuple[str, Measure]]:
    """How many values are NaN or infinite. Of several copies, the worst counts."""
    return ((one.key, _counts(one)) for one in survey(reader.store, reader.index, keys, None))


def _counts(surveyed: Surveyed) -> Measure:
    counts: dict[Box, float | None] = {}
    for shard in surveyed.shards:
        assert shard.item is not None
        box = (shard.item.offsets, shard.item.sizes)
        if shard.tally is not None:
            counts[box] = max(counts.get(box) or 0, shard.tally.nan + shard.tally.inf)
        else:
            counts.setdefault(box, None)
    problem = next((shard.detail for shard in surveyed.shards if shard.tally is None), None)
    return Measure({box: count for box, count in counts.items() if count != 0}, 0, problem)


def differences(
    reader: Reader, other: Reader, keys: Sequence[str]
) -> Iterator[tuple[str, Measure]]:
    """The largest absolute difference from the same elements of another checkpoint."""
    options = Options(Tolerance(), metadata_only=False, check_dtype=False)
    comparison = Comparison((other.store, reader.store), other.index, reader.index, options, None)
    return ((pair.key, _largest(pair)) for pair in comparison.run(list(keys), None))


def _largest(pair: Pair) -> Measure:
    largest: dict[Box, float | None] = {}
    for mismatch in pair.mismatches:
        box, gap = (mismatch.b.offsets, mismatch.b.sizes), mismatch.max_abs
        largest[box] = max(largest.get(box) or 0.0, gap if gap > 0 else math.nan, key=_badness)
    if pair.delta is not None:
        return Measure(largest, 0.0, pair.detail)
    reasons = {
        "added": "The other checkpoint has no such key.",
        "shape": f"The shape differs in the other checkpoint: {pair.detail}.",
    }
    return Measure(largest, None, reasons.get(pair.status, pair.detail))


def _badness(gap: float) -> float:
    return math.inf if math.isnan(gap) else gap
