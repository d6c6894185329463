"""Cast a slab to an export's `dtype` as torch would, and count the values that do not fit."""

from __future__ import annotations

import math

from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.values.torch_values import as_tensor, torch_dtype


def cast(values: Raw, stored: str, target: str) -> tuple[Raw, int]:
    """The new values, and how many were too large."""
    import torch

    source = as_tensor(values.reshape(-1), stored)
    if stored.startswith("float8"):  # which has no arithmetic
        source = source.float()
    result = source.to(torch_dtype(target))
    raw = result.view(torch.uint8).numpy().view(raw_dtype(target)).reshape(values.shape)

    limits = torch.finfo(result.dtype)
    low, high = torch.aminmax(source)
    if target == "float64" or (-limits.max <= low.item() and high.item() <= limits.max):
        return raw, 0
    # Some float8 casts saturate, and some have no infinity. Rounding down to the largest is fine.
    half_step = 2.0 ** math.floor(math.log2(limits.max)) * limits.eps / 2
    widened = result.float()
    is_beyond = (source.double().abs() > limits.max + half_step) | ~widened.isfinite()
    was_so_before = source.isnan() | (source.isinf() & widened.isinf())
    return raw, int((is_beyond & ~was_so_before).sum())
