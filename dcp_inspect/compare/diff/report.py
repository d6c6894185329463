"""The result of comparing two checkpoints."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dcp_inspect.compare.diff.compare import (
    DIFFERENCES,
    STATUSES,
    Comparison,
    Pair,
    layout_changed,
)
from dcp_inspect.compare.diff.page import DiffFacts, diff_page
from dcp_inspect.compare.diff.weights import weight_keys
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Page, Paged
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import some

if TYPE_CHECKING:
    import pandas as pd

_KEYS = {
    "key": TEXT,
    "status": TEXT,
    **dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64"),
    "differing": "Int64",
    "first_index": "object",
    "detail": TEXT,
    **dict.fromkeys(("shape_a", "shape_b"), "object"),
    **dict.fromkeys(("dtype_a", "dtype_b"), TEXT),
    **dict.fromkeys(("shards_a", "shards_b"), "Int64"),
    "layout_changed": "bool",
    "block_dim": "Int64",
    **dict.fromkeys(("block_sizes", "block_order"), "object"),
    "key_a": TEXT,
}
_SHARDS = {
    "key": TEXT,
    **dict.fromkeys(("rank_a", "rank_b"), RANK),
    **dict.fromkeys(("offsets", "sizes"), "object"),
    "differing": "int64",
    "max_abs": "float64",
    "first_index": "object",
    **dict.fromkeys(("offsets_a", "offsets_b"), "object"),
    **dict.fromkeys(("file_a", "file_b"), TEXT),
}


class Diff(Paged):
    """How checkpoint b differs from checkpoint a. Get one from `diff`."""

    def __init__(self, comparison: Comparison, pairs: list[Pair]) -> None:
        self._comparison, self._pairs = comparison, pairs
        self._counts = Counter(pair.status for pair in pairs)

    @property
    def equal(self) -> bool | None:
        """True if every key is `equal`. None if nothing differs, but not all was compared."""
        comparison = self._comparison
        if any(self._counts[status] for status in ("unreadable", *DIFFERENCES)):
            return False
        lost = comparison.a.unreadable_files or comparison.b.unreadable_files
        return None if self._counts["unchecked"] or lost else True

    def __bool__(self) -> bool:
        raise TypeError("A Diff is neither true nor false. Ask for its `.equal`.")

    @property
    def keys(self) -> pd.DataFrame:
        """A row for each key of either checkpoint, with its status and the size of the change."""
        return rows_frame(_KEYS, map(self._key_row, self._pairs))

    @property
    def shards(self) -> pd.DataFrame:
        """A row for each shard of a and shard of b that differ where they overlap."""
        return rows_frame(_SHARDS, self._shard_rows())

    @property
    def unchanged_weights(self) -> list[str]:
        """The model's floating-point tensors that are exactly the same in both."""
        return [pair.key for pair in self._weights() if pair.delta and pair.delta.max_abs == 0]

    @property
    def not_checked(self) -> tuple[str, ...]:
        comparison, phrases = self._comparison, []
        if comparison.options.metadata_only:
            phrases.append("the values of tensors and objects")
        elif unknown := [p.key for p in self._pairs if p.status in ("unreadable", "unchecked")]:
            phrases.append(f"the values of {some(unknown, 3)}")
        side_files: set[str] = set()
        for store, index in zip(comparison.stores, (comparison.a, comparison.b), strict=True):
            side_files.update(name for name in Reader(store, index).side_files() if name[0] != ".")
            if lost := [store.join(name) for name in index.unreadable_files]:
                phrases.append(f"any keys that only {some(lost, 3)} would list")
        return (*phrases, *([f"the side files {some(sorted(side_files))}"] if side_files else []))

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data."""
        return {
            "equal": self.equal,
            "counts": self._status_counts(),
            "keys": [dict(zip(_KEYS, self._key_row(pair), strict=True)) for pair in self._pairs],
            "shards": [dict(zip(_SHARDS, row, strict=True)) for row in self._shard_rows()],
            "unchanged_weights": self.unchanged_weights,
            "not_checked": list(self.not_checked),
        }

    def _status_counts(self) -> dict[str, int]:
        return {status: self._counts[status] for status in STATUSES if self._counts[status]}

    def _weights(self) -> list[Pair]:
        weights = set(weight_keys(self._comparison.b))
        return [pair for pair in self._pairs if pair.delta and pair.key in weights]

    def _key_row(self, pair: Pair) -> tuple[Any, ...]:
        delta, sides = pair.delta, (pair.a, pair.b)
        sizes = (delta.max_abs, delta.relative_l2, delta.cosine) if delta else (math.nan,) * 3
        return (
            *(pair.key, pair.status, *sizes),
            *((delta.differing, delta.first) if delta else (None, None)),
            pair.detail,
            *(side and side.shape for side in sides),
            *(side and side.dtype for side in sides),
            *(side and len(side.chunks) for side in sides),
            layout_changed(self._comparison.a, self._comparison.b, pair),
            *(pair.reordering or (None,) * 3),
            pair.key_a,
        )

    def _shard_rows(self) -> Iterator[tuple[Any, ...]]:
        for pair in self._pairs:
            for a, b, box, *sizes in sorted(pair.mismatches, key=lambda found: found.box):
                yield (pair.key, a.rank, b.rank, *box, *sizes, a.offsets, b.offsets, a.file, b.file)

    def _page(self) -> Page:
        comparison, weights = self._comparison, self._weights()
        facts = DiffFacts(
            labels=(comparison.stores[0].label, comparison.stores[1].label),
            equal=self.equal,
            counts=self._status_counts(),
            tolerance=comparison.options.tolerance,
            weights=len(weights),
            changed_weights=[pair.key for pair in weights if pair.status != "equal"],
            unchanged_weights=self.unchanged_weights,
            not_checked=self.not_checked,
        )
        return diff_page(facts, self.keys, self.shards)
