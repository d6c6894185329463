"""Whether a saved entry is of the target's kind, shape and dtype, and what a cast would lose."""

from __future__ import annotations

import re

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
    if not (_range(saved) and _range(wanted)):
        return CODES.finding("dtype-uncastable", f"{start}: torch cannot copy it.", f"{fix}.", key)
    if loss := _loss(saved, wanted):
        message = f"{start}, which is narrower. torch casts silently: {loss}."
        fix += ", or use stats() to see whether the values fit."
        return CODES.finding("dtype-narrower", message, fix, key)
    return CODES.finding("dtype-wider", f"{start}, which loses nothing.", "", key)


def _range(dtype: str) -> tuple[int, float, float] | None:
    """Bits of precision, the lowest value and the highest."""
    if (real := _COMPLEX.get(dtype, dtype)) in _FLOATS:
        bits, largest = _FLOATS[real]
        return bits, -largest, largest
    if found := _INTEGER.fullmatch(dtype):
        bits = int(found[2]) - (not found[1])
        return bits, 0 if found[1] else -(2**bits), 2**bits - 1
    return (1, 0, 1) if dtype == "bool" else None


def _loss(saved: str, wanted: str) -> str:
    old, new = _range(saved), _range(wanted)
    assert old and new
    was_float, is_float = (dtype in _FLOATS or dtype in _COMPLEX for dtype in (saved, wanted))
    losses = []
    if saved in _COMPLEX and wanted not in _COMPLEX:
        losses.append("imaginary parts are dropped")
    if new[1] > old[1] or new[2] < old[2]:
        if is_float:
            outcome = "are lost" if wanted.startswith("float8") else "become inf"
            losses.append(f"values beyond ±{new[2]:g} {outcome}")
        else:
            losses.append(f"values outside {new[1]:,} to {new[2]:,} are lost")
    if was_float and not is_float:
        losses.append("fractions are cut off")
    elif is_float and (new[0] < old[0] or (new[0] == old[0] and saved.startswith("float8"))):
        losses.append("values are rounded")
    return ", and ".join(losses)
