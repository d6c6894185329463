"""Fill the records that soundness is judged from, by reading a checkpoint.

`check`, `stats`, `scan`, `history` and the viewer all get their `Measures` here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dcp_inspect.compare import numbers
from dcp_inspect.compare.survey import Surveyed, survey
from dcp_inspect.compare.tally import Tally
from dcp_inspect.formats.index import Index, Item, TensorEntry
from dcp_inspect.formats.padding import Padding
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.soundness.measures import Measures, ShardMeasures, TensorMeasures
from dcp_inspect.values.reader import Reader

Shards = Mapping[str, Sequence[ShardMeasures]]
"""The measured shards of some tensors, by key."""


def is_judged(dtype: str, numel: int) -> bool:
    """Of integer tensors, only the counters are."""
    return dtype in numbers.NUMERIC and numel > 0 and (numel == 1 or numbers.is_floating(dtype))


def declared(index: Index) -> Measures:
    """The keys and shapes, with nothing measured."""
    tensors = {key: TensorMeasures(one.shape, one.dtype) for key, one in index.tensors.items()}
    return Measures(index.keys, tensors)


def with_shards(measures: Measures, shards: Shards) -> Measures:
    tensors = dict(measures.tensors)
    for key in shards.keys() & tensors.keys():
        tensors[key] = replace(tensors[key], shards=shards[key])
    return replace(measures, tensors=tensors)


def measure_tensors(
    reader: Reader, keys: Iterable[str], executor: Executor | None
) -> dict[str, list[ShardMeasures]]:
    """Read those of the keys that are judged. One that cannot be read in full has no shards."""
    tensors = reader.index.tensors
    stored = [tensors[key] for key in keys if key in tensors]
    judged = [tensor.key for tensor in stored if is_judged(tensor.dtype, tensor.numel)]
    return dict(survey(reader, judged, executor, lambda one: (one.key, of_survey(one))))


def of_survey(surveyed: Surveyed) -> list[ShardMeasures]:
    if surveyed.whole.tally is None:
        return []
    found = []
    for shard in surveyed.shards:
        if shard.item and shard.tally and shard.tally.numel:  # padding has an empty tally
            found.append(of_tally(shard.item, shard.tally))
    return found


def of_tally(item: Item, tally: Tally) -> ShardMeasures:
    low = high = norm = 0.0
    if tally.moments.finite:
        low, high, norm = tally.moments.low, tally.moments.high, numbers.root(tally.moments.squares)
    return ShardMeasures(
        item.offsets,
        item.sizes,
        item.rank,
        norm,
        max_abs=max(abs(low), abs(high)),
        min=low,
        nan=tally.nan,
        inf=tally.inf,
        zeros=tally.zeros,
        file=item.file,
        first_not_finite=tally.first_not_finite,
    )


def of_rows(index: Index, by_row: Mapping[int, ShardMeasures]) -> dict[str, list[ShardMeasures]]:
    """The tensors of which every chunk that holds values is among these rows of the index."""
    found, padding = {}, Padding(index)
    for key, tensor in index.tensors.items() if by_row else ():
        rows = _rows_with_values(tensor, padding)
        if rows and all(row in by_row for row in rows):
            found[key] = [by_row[row] for row in rows]
    return found


def _rows_with_values(tensor: TensorEntry, padding: Padding) -> list[int]:
    gaps = padding.chunks(tensor)
    filled = np.flatnonzero(tensor.chunks.numel).tolist()
    return [tensor.first_row + chunk for chunk in filled if chunk not in gaps]


class ExtremesMeter:
    """Measures a shard from its bytes, in any order, while a deep check sums them.

    It finds only the lowest value and the largest magnitude, which is all that the rules of one
    checkpoint need, and leaves the norm NaN. It gives up on a shard with NaN or Inf, which is then
    worth a second, exact look.
    """

    def __init__(self, item: Item, dtype: str) -> None:
        self._item, self._dtype = item, dtype
        self._low, self._high = math.inf, -math.inf
        self._is_finite = True

    def add(self, data: bytes | memoryview) -> None:
        if self._is_finite:
            self._add(np.frombuffer(data, raw_dtype(self._dtype)))

    def _add(self, raw: Raw) -> None:
        low, high = numbers.extremes(raw, self._dtype)
        self._is_finite = math.isfinite(low) and math.isfinite(high)
        self._low, self._high = min(self._low, low), max(self._high, high)

    def result(self, crc: int) -> ShardMeasures | None:
        """`crc` is that of the values' bytes."""
        if not self._is_finite:
            return None
        item = self._item
        return ShardMeasures(
            item.offsets,
            item.sizes,
            item.rank,
            norm=math.nan,
            max_abs=max(-self._low, self._high),
            min=self._low,
            nan=0,
            inf=0,
            crc=crc,
            file=item.file,
        )


class FullMeter(ExtremesMeter):
    """Also takes the norm and counts the zeros, by which a step is compared with earlier ones."""

    def __init__(self, item: Item, dtype: str) -> None:
        super().__init__(item, dtype)
        self._squares = 0.0
        self._zeros = 0

    def _add(self, raw: Raw) -> None:
        super()._add(raw)
        for start in range(0, len(raw), numbers.PIECE):
            values = numbers.decode(raw[start : start + numbers.PIECE], self._dtype)
            self._zeros += int(np.count_nonzero(values == 0))
            square = numbers.quick_square(values)
            if square is None:
                wide = values.astype(np.float64)
                square = numbers.dot(wide, wide)
            self._squares += square

    def result(self, crc: int) -> ShardMeasures | None:
        measures = super().result(crc)
        if measures is None or not math.isfinite(self._squares):
            return None
        return measures._replace(norm=math.sqrt(self._squares), zeros=self._zeros)


Meter = type[ExtremesMeter]
"""Says how much a deep check measures: `ExtremesMeter` or `FullMeter`."""
