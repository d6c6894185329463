"""The statistics of a checkpoint's tensors or shards."""

from __future__ import annotations

from concurrent.futures import Executor
from typing import TYPE_CHECKING, NamedTuple

from dcp_inspect.compare.stats import frames
from dcp_inspect.compare.stats.page import stats_page
from dcp_inspect.compare.stats.survey import FAULTS, survey, tensor_keys
from dcp_inspect.display.frames import rows_frame
from dcp_inspect.display.page import Page
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import quoted

if TYPE_CHECKING:
    import pandas as pd


def stats(
    store: Store, index: Index, keys: Keys, by: str, executor: Executor | None
) -> pd.DataFrame:
    """By shard, the rows are those of `Checkpoint.shards` for these keys, in the same order."""
    if by not in ("tensor", "shard"):
        raise UsageError(f"`by` is 'tensor' or 'shard', not {quoted(by)}.")
    tensors = survey(store, index, tensor_keys(index, keys), executor)
    if by == "tensor":
        return rows_frame(frames.BY_TENSOR, (frames.tensor_row(index, one) for one in tensors))
    return rows_frame(frames.BY_SHARD, (row for one in tensors for row in frames.shard_rows(one)))


class Review(NamedTuple):
    """Statistics with a verdict, for the command line. `faults` names the keys at fault."""

    ok: bool
    faults: list[str]
    rows: pd.DataFrame
    page: Page


def review(store: Store, index: Index, keys: Keys, by: str) -> Review:
    """A gap shows only by tensor, and a damaged replica only by shard, so both are judged."""
    tensor_rows, faults = [], []
    shard_rows: list[tuple[object, ...]] = []
    damage = [str(error) for error in index.unreadable_files.values()]
    for one in survey(store, index, tensor_keys(index, keys), None):
        tensor_rows.append(frames.tensor_row(index, one))
        shard_rows += frames.shard_rows(one) if by == "shard" else ()
        if any(verdict.status in FAULTS for verdict in (one.whole, *one.shards)):
            faults.append(one.key)
        if one.whole.status != "damaged":
            damage += [str(shard.detail) for shard in one.shards if shard.status == "damaged"]
    tensors = rows_frame(frames.BY_TENSOR, tensor_rows)
    rows = rows_frame(frames.BY_SHARD, shard_rows) if by == "shard" else tensors
    ok = not faults and not damage
    return Review(ok, faults, rows, stats_page(store.label, tensors, rows, damage, ok))
