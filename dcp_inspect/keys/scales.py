"""Float8 and int8 weights that mean nothing without a scale, which is saved beside them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

_AFTER_THE_KEY = ("_scale_inv", "_scale", "_scales", ".scale", "._scale", ".scale_inv")
_INSTEAD_OF_WEIGHT = ("scale_weight", "scale_inv", "scale", "scales", "SCB")


def scales(tensors: Mapping[str, Any]) -> dict[str, str]:
    """The key of each scaled weight's scale. Most are simply multiplied with it."""
    found = {}
    for key, tensor in tensors.items():
        if tensor.dtype.startswith("float8") or tensor.dtype == "int8":
            names = [key + ending for ending in _AFTER_THE_KEY]
            if key.rpartition(".")[2] == "weight":
                names += [key.removesuffix("weight") + name for name in _INSTEAD_OF_WEIGHT]
            scale = next((name for name in names if name in tensors), None)
            if scale:
                found[key] = scale
    return found


def is_plain_factor(scale: str, keys: Container[str]) -> bool:
    """Not with a zero point beside it, nor as bitsandbytes' SCB, which is 127 times the factor."""
    start, found, _ = scale.rpartition("scale")
    shifts = (f"{start}zero_point", f"{start}zeros", f"{start}weight_zero_point")
    return bool(found) and not any(shift in keys for shift in shifts)
