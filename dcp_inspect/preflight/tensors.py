"""Whether a saved entry is of the target's kind, shape and dtype, and what a cast would lose.

`report.py` calls `compare` for each key that both sides have.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load, Status
from dcp_inspect.wording import printable, quoted

_INTEGER = re.compile(r"(u?)int(8|16|32|64)")
# Bits of precision, and the largest finite value.
_FLOATS = {
    "float64": (53, 1.7976931348623157e308),
    "float32": (24, 3.4028234663852886e38),
    "bfloat16": (8, 3.3895313892515355e38),
    "float16": (11, 65504.0),
    "float8_e4m3fn": (4, 448.0),
    "float8_e4m3fnuz": (4, 240.0),
    "float8_e5m2": (3, 57344.0),
    "float8_e5m2fnuz": (3, 57344.0),
    "float8_e8m0fnu": (1, 2.0**127),
}
_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def compare(load: Load, key: str) -> tuple[Status, Finding | None]:
    """The status of a key that both sides have."""
    saved, wanted = load.tensor(key), load.wanted[key]
    if (saved is None) != (wanted.shape is None):
        return "shape", _kind_mismatch(key, saved)
    if saved is None or wanted.shape is None or wanted.dtype is None:
        return "ok", None
    if saved.shape != wanted.shape:
        return "shape", None  # shape_edits tells of it
    if saved.dtype != wanted.dtype:
        return "dtype", _cast(key, saved.dtype, wanted.dtype)
    return "ok", None


def _kind_mismatch(key: str, saved: TensorEntry | None) -> Finding:
    if saved:
        message = "is saved as a tensor, but the target's is none, so the load raises"
        fix = f"Put a {printable(saved.dtype)} tensor of shape {saved.shape} there."
    else:
        message = (
            "is saved as an object. torch will put that in the tensor's place in the dict, and "
            "leave the tensor itself unfilled"
        )
        fix = "Put None there, and convert the value after the load."
    return CODES.finding("kind-mismatch", f"{quoted(key)} {message}.", fix, key)


def _cast(key: str, saved: str, wanted: str) -> Finding:
    start = f"{quoted(key)} is saved as {printable(saved)} and the target's is {wanted}"
    fix = f"Make the target {printable(saved)}"
    loss = loss_of_cast(saved, wanted)
    if loss is None:
        return CODES.finding("dtype-uncastable", f"{start}: torch cannot copy it.", f"{fix}.", key)
    if loss:
        message = f"{start}, which is narrower. torch casts silently: {loss}."
        fix += ", or use stats() to see whether the values fit."
        return CODES.finding("dtype-narrower", message, fix, key)
    return CODES.finding("dtype-wider", f"{start}, which loses nothing.", "", key)


class _Range(NamedTuple):
    precision: int  # in bits
    lowest: float
    highest: float
    is_float: bool


def _range(dtype: str) -> _Range | None:
    real = _COMPLEX.get(dtype, dtype)
    if real in _FLOATS:
        precision, highest = _FLOATS[real]
        return _Range(precision, -highest, highest, True)
    if dtype == "bool":
        return _Range(1, 0, 1, False)
    integer = _INTEGER.fullmatch(dtype)
    if not integer:
        return None
    is_unsigned, bits = integer[1] == "u", int(integer[2])
    if is_unsigned:
        return _Range(bits, 0, 2**bits - 1, False)
    return _Range(bits - 1, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, False)


def loss_of_cast(old_dtype: str, new_dtype: str) -> str | None:
    """In words, and empty if nothing is lost. None if either dtype is quantized or packed."""
    old, new = _range(old_dtype), _range(new_dtype)
    if old is None or new is None:
        return None
    if old_dtype == new_dtype:
        return ""
    losses = []
    if old_dtype in _COMPLEX and new_dtype not in _COMPLEX:
        losses.append("imaginary parts are dropped")
    if new.lowest > old.lowest or new.highest < old.highest:
        if new.is_float:
            outcome = "are lost" if new_dtype.startswith("float8") else "become inf"
            losses.append(f"values beyond ±{new.highest:g} {outcome}")
        else:
            losses.append(f"values outside {new.lowest:,} to {new.highest:,} are lost")
    # Two kinds of float8 with equal precision still differ in their smallest values.
    is_other_float8 = new.precision == old.precision and old_dtype.startswith("float8")
    if old.is_float and not new.is_float:
        losses.append("fractions are cut off")
    elif new.is_float and (new.precision < old.precision or is_other_float8):
        losses.append("values are rounded")
    return ", and ".join(losses)
