"""Measure tensors that are in memory: norm, largest and smallest value, NaN, Inf and zeros.

`SealingWriter` measures each shard while it passes, through a `Meter`. `measure_tensors` does the
same for any tensors at hand. The results are rows of `seal_file.STATISTICS`, which
`compare.recorded.shard_measures` turns into what the rules of soundness take.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from dcp_inspect.compare.numbers import NUMERIC, Numbers, decode
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.seal_file import NOT_MEASURED, STATISTICS, Statistics
from dcp_inspect.formats.torchzip.tensor_spec import raw_dtype
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.training import host_memory

# Values are measured as the rows of a matrix, so that one numpy call serves many small tensors.
# Up to this width a float32 sum stays exact enough, and BLAS starts no threads.
_ROW = 8192
_WAITING_BYTES = 2**19
_MOST_ARRAYS = 256
# Outside this range, a float32 square may overflow or vanish.
_SAFE_RANGE = (1e-14, 1e16)


def measure_tensors(tensors: Sequence[torch.Tensor]) -> Statistics:
    """A row for each tensor, on any device. One that holds no plain numbers is `NOT_MEASURED`."""
    meter = Meter()
    for piece in host_memory.pieces(tensors):
        if piece.dtype is not None:
            for block in piece.blocks():
                meter.add(piece.position, piece.dtype, block)
    return meter.statistics(len(tensors))


class Meter:
    """Adds up the statistics of many tensors, which the caller numbers and gives in blocks."""

    def __init__(self) -> None:
        self._owners: list[Sequence[int] | Ints] = []  # the tensor that each row is of
        self._rows: list[Statistics] = []
        # Short blocks, by dtype and length, which are measured together: their owners and bytes.
        self._waiting: dict[tuple[str, int], tuple[list[int], bytearray]] = {}
        self._waiting_bytes = 0

    def add(self, owner: int, dtype: str, block: memoryview) -> None:
        """`block` has whole elements. It is not looked at after the call."""
        if dtype not in NUMERIC:
            return
        row_bytes = _ROW * item_size(dtype)
        row_count, rest = divmod(len(block), row_bytes)
        if row_count:
            rows = _measure_rows(block[: row_count * row_bytes], dtype, row_count)
            self._owners.append([owner] * row_count)
            self._rows.append(rows)
            if len(self._rows) > _MOST_ARRAYS:
                self._condense()
        if rest:
            owners, data = self._waiting.setdefault((dtype, rest), ([], bytearray()))
            owners.append(owner)
            data.extend(block[-rest:])
            self._waiting_bytes += rest
            if self._waiting_bytes >= _WAITING_BYTES:
                self._measure_waiting()

    def statistics(self, count: int) -> Statistics:
        """A row for each owner from 0 to `count`."""
        self._measure_waiting()
        result = np.array([NOT_MEASURED] * count, STATISTICS)
        if self._rows:
            self._condense()
            result[self._owners[0]] = self._rows[0]
        result["min"][np.isinf(result["min"])] = 0.0
        return result

    def _measure_waiting(self) -> None:
        for (dtype, _), (owners, data) in self._waiting.items():
            self._owners.append(owners)
            self._rows.append(_measure_rows(memoryview(data), dtype, len(owners)))
        self._waiting, self._waiting_bytes = {}, 0

    def _condense(self) -> None:
        """Join the rows of each owner into one."""
        owners = np.concatenate(self._owners)
        order = np.argsort(owners, kind="stable")
        # Joining the bytes spares numpy a slow comparison of the dtypes.
        rows = np.frombuffer(b"".join(part.tobytes() for part in self._rows), STATISTICS)[order]
        distinct, starts = np.unique(owners[order], return_index=True)
        joined = np.empty(len(distinct), STATISTICS)
        with np.errstate(all="ignore"):
            joined["norm"] = np.hypot.reduceat(rows["norm"], starts)
        joined["max_abs"] = np.maximum.reduceat(rows["max_abs"], starts)
        joined["min"] = np.minimum.reduceat(rows["min"], starts)
        for count in ("nan", "inf", "zeros"):
            joined[count] = np.add.reduceat(rows[count], starts)
        self._owners, self._rows = [distinct], [joined]


def _measure_rows(data: memoryview, dtype: str, row_count: int) -> Statistics:
    """The `min` of a row without a finite value is infinite, so that it does not count."""
    with np.errstate(all="ignore"):
        values = decode(np.frombuffer(data, raw_dtype(dtype)), dtype).reshape(row_count, -1)
        if values.dtype != np.float32:
            return _measure_exactly(values)
        rows = np.zeros(row_count, STATISTICS)
        low, high = values.min(axis=1), values.max(axis=1)
        largest = np.maximum(-low, high)
        rows["min"], rows["max_abs"] = low, largest
        rows["norm"] = np.sqrt((values[:, None, :] @ values[:, :, None])[:, 0, 0])
        is_zero = values == 0
        if is_zero.any():
            rows["zeros"] = is_zero.view(np.uint8).sum(axis=1, dtype=np.uint16)
        is_safe = (largest == 0) | ((_SAFE_RANGE[0] < largest) & (largest < _SAFE_RANGE[1]))
        if not is_safe.all():
            rows[~is_safe] = _measure_exactly(values[~is_safe])
        return rows


def _measure_exactly(values: Numbers) -> Statistics:
    """In float64, for any values. Complex numbers count by their magnitudes."""
    rows = np.zeros(len(values), STATISTICS)
    is_finite = np.isfinite(values)
    rows["nan"] = np.isnan(values).sum(axis=1)
    rows["inf"] = values.shape[1] - is_finite.sum(axis=1) - rows["nan"]
    rows["zeros"] = (values == 0).sum(axis=1)
    if values.dtype.kind == "c":
        values = np.minimum(np.abs(values.astype(np.complex128)), np.finfo(np.float64).max)
    finite = np.where(is_finite, values, 0).astype(np.float64, copy=False)
    rows["min"] = finite.min(axis=1, where=is_finite, initial=math.inf)
    rows["max_abs"] = np.abs(finite).max(axis=1)
    scale = np.where(rows["max_abs"] > 0, rows["max_abs"], 1.0)
    finite /= scale[:, None]
    rows["norm"] = scale * np.sqrt(np.einsum("ij,ij->i", finite, finite))
    return rows
