"""Cast floating values to another floating dtype, and count those that do not fit."""

from __future__ import annotations

import math

from dcp_inspect.errors import UsageError
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.values.torch_values import as_tensor, torch_dtype
from dcp_inspect.wording import quoted

_TARGETS = (
    "float64",
    "float32",
    "bfloat16",
    "float16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
)
_ALIASES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}


def target_dtype(dtype: object) -> str | None:
    """The name of a torch or numpy dtype, or of one that was typed."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _TARGETS:
        raise UsageError(
            f"`dtype` casts floating tensors to another floating dtype, and {quoted(dtype)} is "
            f"not one of those: {', '.join(_TARGETS)}."
        )
    return name


def exported_dtype(stored: str, target: str | None) -> str:
    """Packed float4 and the exponent-only float8 of block scales are encodings, and stay."""
    return target if target and stored in _TARGETS else stored


def cast(values: Raw, stored: str, target: str) -> tuple[Raw, int]:
    """The values as torch casts them, and how many of them were too large."""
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
    back = result.float()
    beyond = (source.double().abs() > limits.max + half_step) | ~back.isfinite()
    kept = source.isnan() | (source.isinf() & back.isinf())
    return raw, int((beyond & ~kept).sum())
