"""Statistics as frames."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from dcp_inspect.compare.stats.survey import Surveyed, Verdict
from dcp_inspect.compare.stats.tally import Tally
from dcp_inspect.display.frames import RANK, TEXT
from dcp_inspect.formats.index import Index

NUMBERS = {
    **dict.fromkeys(("min", "max", "mean", "std", "norm"), "float64"),
    **dict.fromkeys(("nan", "inf", "zeros", "denormals"), "Int64"),
}
_SHARD = {"rank": RANK, "offsets": "object", "sizes": "object"}
_VERDICT = {"status": TEXT, **NUMBERS, "first_bad": "object"}
_REST = {"file": TEXT, "dtype": TEXT, "numel": "Int64"}
BY_TENSOR = {"key": TEXT, **_VERDICT, **_SHARD, **_REST, "shape": "object", "detail": TEXT}
BY_SHARD = {"key": TEXT, **_SHARD, **_VERDICT, **_REST, "replica": "bool", "detail": TEXT}


def number_cells(tally: Tally | None) -> tuple[Any, ...]:
    """In the order of NUMBERS."""
    if tally is None:
        return (math.nan,) * 5 + (None,) * 4
    return (*tally.moments.summary(), tally.nan, tally.inf, tally.zeros, tally.denormals)


def tensor_row(index: Index, surveyed: Surveyed) -> tuple[Any, ...]:
    key, whole, _ = surveyed
    item, tensor = whole.item, index.tensors.get(key)
    blamed = (item.rank, item.offsets, item.sizes, item.file) if item else (None,) * 4
    declared = (tensor.dtype, tensor.numel, tensor.shape) if tensor else (None,) * 3
    return (key, *_verdict_cells(whole), *blamed, *declared, whole.detail)


def shard_rows(surveyed: Surveyed) -> Iterator[tuple[Any, ...]]:
    seen = set()
    for shard in surveyed.shards:
        item = shard.item
        assert item is not None
        box, numel = (item.offsets, item.sizes), math.prod(item.sizes)
        rest = (item.file, item.dtype, numel, box in seen, shard.detail)
        seen.add(box)
        yield (item.key, item.rank, *box, *_verdict_cells(shard), *rest)


def _verdict_cells(verdict: Verdict) -> tuple[Any, ...]:
    return (verdict.status, *number_cells(verdict.tally), verdict.first_bad)
