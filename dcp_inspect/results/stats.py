"""The statistics of a checkpoint's tensors or shards."""

from __future__ import annotations

from concurrent.futures import Executor
from typing import TYPE_CHECKING

from dcp_inspect.analysis.stats import frames
from dcp_inspect.analysis.stats.survey import survey, tensor_keys
from dcp_inspect.errors import UsageError
from dcp_inspect.format.frames import rows_frame
from dcp_inspect.format.index import Index
from dcp_inspect.format.keys import Keys
from dcp_inspect.format.store import Store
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
