"""Shapes and dtypes that differ, each with its likely reason or its effect."""

from __future__ import annotations

import re
from math import prod

from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load, Shape, Status
from dcp_inspect.wording import printable, quoted, shape_text

_VOCABULARY = re.compile(r"emb|wte|vocab|head|output|tok|logit", re.IGNORECASE)
_BY_HAND = "Leave it out of the target, and copy it in yourself from read(key)"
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
    saved, wanted, ranks = load.tensor(key), load.wanted[key], load.index.world_size
    if (saved is None) != (wanted.shape is None):
        return "shape", _kind_mismatch(key, saved)
    if saved is None or wanted.shape is None or wanted.dtype is None:
        return "ok", None
    if saved.shape != wanted.shape:
        reason, fix = shape_reason(key, saved.shape, wanted.shape, ranks)
        sizes = (
            f"is saved as {shape_text(saved.shape)} and the target's is {shape_text(wanted.shape)}"
        )
        message = f"{quoted(key)} {sizes}. Likely reason: {reason}."
        return "shape", CODES.finding("shape-mismatch", message, fix, key)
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


def shape_reason(key: str, saved: Shape, wanted: Shape, ranks: int | None) -> tuple[str, str]:
    """A likely reason and its cure. `ranks` is the world size of the save."""
    if [n for n in saved if n != 1] == [n for n in wanted if n != 1]:
        return "dimensions of size 1 were added or removed", f"{_BY_HAND}.reshape(...)."
    if sorted(saved) == sorted(wanted):
        return "it is transposed", f"{_BY_HAND} with the dimensions swapped."
    if len(saved) == len(wanted):
        differing = [d for d in range(len(saved)) if saved[d] != wanted[d]]
        if len(differing) == 1:
            return _one_dimension(key, saved, wanted, differing[0], ranks)
    elif len(wanted) == 1 and wanted[0] < prod(saved):
        return (
            "the target's is a flat shard, as FSDP1's own parameters are",
            "Load into get_model_state_dict(model), which has whole shapes.",
        )
    elif len(saved) == 1 and saved[0] < prod(wanted):
        return (
            "a flat shard was saved as if it were the whole, so only one rank's part was kept",
            "Save again from get_model_state_dict(model), which has whole shapes.",
        )
    if prod(saved) == prod(wanted):
        flat = "flat on one side" if 1 in (len(saved), len(wanted)) else "reshaped"
        return f"the same number of elements, {flat}", f"{_BY_HAND}.reshape(...)."
    if saved[1:] == wanted or wanted[1:] == saved:
        return "layers or experts are stacked on one side", f"{_BY_HAND}, slice by slice."
    return "the model has another size", "Build the model with the configuration that was saved."


def _one_dimension(
    key: str, saved: Shape, wanted: Shape, dim: int, ranks: int | None
) -> tuple[str, str]:
    small, large = sorted((saved[dim], wanted[dim]))
    side = "the checkpoint" if saved[dim] == large else "the target"
    more = f"{side} has {large - small:,} more along dimension {dim}"
    if small and large % small == 0 and not (_VOCABULARY.search(key) and large // small != ranks):
        return (
            f"{side} has {large // small:,} times as much along dimension {dim}, so one side is a "
            "rank's local shard, or is fused, or the model has another size",
            "Check the configuration. A shard must be a DTensor on both sides.",
        )
    if _VOCABULARY.search(key) or (dim == 0 and large < 2 * small and large % 8 == 0):
        return f"a padded or extended vocabulary: {more}", f"{_BY_HAND}, as far as both reach."
    return f"padding, or another size: {more}", "Check the model's configuration."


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
