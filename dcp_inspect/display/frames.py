"""Builds the frames that features return, with declared dtypes, the same under pandas 2 and 3."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.geometry.boxes import Ints

if TYPE_CHECKING:
    import pandas as pd

Schema = Mapping[str, str]
"""Column name -> dtype: any pandas dtype, or one of the two below."""

TEXT = "text"
"""Python strings in an object column, None where absent. Rows share them, so they stay cheap."""

RANK = "rank"
"""Nullable Int64. None and negative numbers are missing."""


def make_frame(schema: Schema, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Arrays are not copied, so pass none that the index still holds."""
    import pandas as pd

    series = {name: _series(columns[name], dtype) for name, dtype in schema.items()}
    return pd.DataFrame(series, copy=False)


def rows_frame(schema: Schema, rows: Iterable[Sequence[Any]]) -> pd.DataFrame:
    """A frame from rows whose values are in the order of the schema."""
    columns = list(zip(*rows, strict=True))
    if not columns:
        columns = [()] * len(schema)
    return make_frame(schema, dict(zip(schema, columns, strict=True)))


def objects(values: Iterable[Any]) -> NDArray[np.object_]:
    """A 1-D object array, even of equally long tuples."""
    return np.fromiter(values, object)


def shared_tuples(
    tables: Iterable[Ints], pool: dict[tuple[int, ...], tuple[int, ...]] | None = None
) -> NDArray[np.object_]:
    """The rows of several 2-D arrays as one column, in which equal tuples are one object."""
    pool = {} if pool is None else pool
    # Many tensors have the same table, which is then converted once.
    known: dict[tuple[tuple[int, ...], bytes], NDArray[np.object_]] = {}
    parts = [objects(())]
    for table in tables:
        signature = (table.shape, table.tobytes())
        if signature not in known:
            rows = list(map(tuple, table.tolist()))
            # `setdefault(row, row)` gives the equal tuple that was pooled first.
            known[signature] = objects(map(pool.setdefault, rows, rows))
        parts.append(known[signature])
    return np.concatenate(parts)


def _series(values: Any, dtype: str) -> pd.Series[Any]:
    import pandas as pd

    if dtype == RANK:
        if not isinstance(values, np.ndarray):
            values = [-1 if rank is None else rank for rank in values]
        ranks = np.asarray(values, np.int64)
        return pd.Series(pd.arrays.IntegerArray(ranks, ranks < 0), copy=False)
    if dtype in (TEXT, "object"):
        column = values if isinstance(values, np.ndarray) else objects(values)
        return pd.Series(column, dtype=object, copy=False)
    numbers = values if isinstance(values, np.ndarray) else list(values)
    return pd.Series(numbers, dtype=pd.api.types.pandas_dtype(dtype), copy=False)
