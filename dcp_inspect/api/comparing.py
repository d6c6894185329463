"""Compare two checkpoints, or go through those of a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from numbers import Real
from typing import TYPE_CHECKING, Any

from dcp_inspect.analysis.diff.compare import Comparison, Options
from dcp_inspect.analysis.diff.delta import Tolerance
from dcp_inspect.api.opening import as_checkpoint
from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.errors import UsageError
from dcp_inspect.format.keys import Keys, Rename
from dcp_inspect.format.locate import PathLike, store_at
from dcp_inspect.results.diff import Diff
from dcp_inspect.wording import quoted

if TYPE_CHECKING:
    from dcp_inspect.results.scan import Scan


def diff(
    a: Checkpoint | PathLike,
    b: Checkpoint | PathLike,
    rtol: float = 0,
    atol: float = 0,
    *,
    keys: Keys = None,
    rename: Rename = None,
    metadata_only: bool = False,
    check_dtype: bool = True,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Diff:
    """Compare two checkpoints of any layouts and dialects, without assembling a whole tensor.

    Values match if `|a - b| <= atol + rtol * |b|`, or if both are NaN. `rename` turns a's keys
    into b's. `metadata_only` reads no values. With `check_dtype=False`, matching values of another
    dtype are `equal`.
    """
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if not isinstance(bound, Real) or not 0 <= bound < float("inf"):
            raise UsageError(f"`{name}` is a finite number from 0 up, not {quoted(bound)}.")
    first, second = as_checkpoint(a, storage_options), as_checkpoint(b, storage_options)
    options = Options(Tolerance(float(rtol), float(atol)), metadata_only, check_dtype)
    stores = first._store, second._store
    comparison = Comparison(stores, first._index, second._index, options, executor)
    return Diff(comparison, comparison.run(keys, rename))


def scan(
    run_dir: PathLike,
    *,
    deep: bool = False,
    keys: Keys = None,
    stats: str | Iterable[str] | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Scan:
    """A DataFrame of the checkpoints below a folder in step order, with `.newest_sound`.

    Each is judged by `check(deep)`. `keys` and `stats` (such as `["norm", "max"]`) follow the
    values of tensors across the steps, and a NaN or Inf among them makes a step unsound.
    """
    from dcp_inspect.results.scan import scan

    return scan(store_at(run_dir, storage_options), deep, keys, stats, executor)
