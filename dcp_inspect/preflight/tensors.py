"""Shapes and dtypes that differ, each with its likely reason or its effect."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from math import prod
from operator import mul

from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.keys.matching import Shape
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load, Status
from dcp_inspect.preflight.script import Edit, Statement
from dcp_inspect.wording import printable, quoted, shape_text, some

EMBEDDING = re.compile(
    r"(?:^|\.)(?:wte|shared|emb|embed(?:dings?)?|embed_(?:tokens|in)|(?:tok|token|word|vocab)s?_emb\w*)"
    r"\.weight\b"
)
HEAD = re.compile(r"(?:^|\.)(?:lm_head|head|embed_out|output|output_layer)\.(?:weight|bias)\b")
_CONFIGURE = "Build the model with the configuration that was saved."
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


def shape_edits(load: Load, misfits: Mapping[str, str]) -> Iterator[Edit]:
    """Each tensor of another shape than the target's. `misfits` are those under other names."""
    pairs = {**{key: key for key in load.matched}, **misfits}
    shapes = ((key, load.shape(saved), load.wanted[key].shape) for key, saved in pairs.items())
    differing = [
        (k, old, new)
        for k, old, new in shapes
        if old != new and old is not None and new is not None
    ]
    if not differing:
        return
    tensors = load.index.tensors.values()
    vocabularies = {t.shape[0] for t in tensors if len(t.shape) == 2 and EMBEDDING.search(t.key)}
    squares = [k for k in load.matched if len(s := load.shape(k) or ()) == 2 and s[0] == s[1] > 1]
    for key, old, new in differing:
        saved = load.source[pairs[key]]
        named = EMBEDDING.search(key) or HEAD.search(key)
        is_vocabulary = bool(named and old and (old[0] in vocabularies or "lm_head" in key))
        cause, advice, value = _cause(load, old, new, is_vocabulary)
        if value.endswith(".T") and squares:
            advice = (
                f"If {some(squares, 2)} is transposed too, which a square cannot show, add that."
            )
        where = "" if pairs[key] == key else f" under {quoted(saved)},"
        reason = (
            f"{quoted(key)} is saved{where} as {shape_text(old)} and the target's is "
            f"{shape_text(new)}. {cause}."
        )
        code = f"saved = state.pop({{0}})\nstate[{{1}}] = {value}"
        statement = Statement(code, [saved, saved if pairs[key] == key else key]) if value else None
        yield Edit("shape-mismatch", [key], [pairs[key]], reason, advice, statement)


def _cause(load: Load, old: Shape, new: Shape, is_vocabulary: bool) -> tuple[str, str, str]:
    """A cause only if shapes or names bear it out; advice; and the right value, from `saved`."""
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        return (
            "Likely reason: dimensions of size 1 were added or removed",
            "",
            f"saved.reshape({new})",
        )
    if sorted(old) == sorted(new):
        order = ".T" if len(old) == 2 else f".permute({tuple(map(old.index, new))})"
        value = f"saved{order}" if len(set(old)) == len(old) else ""
        return (
            "Likely reason: it is transposed",
            "" if value else "Find out which dimensions moved.",
            value,
        )
    fewer, more = sorted((set(accumulate(shape, mul)) for shape in (old, new)), key=len)
    if prod(old) == prod(new) and fewer <= more:
        return (
            "Likely reason: it is reshaped",
            "They keep the elements in order.",
            f"saved.reshape({new})",
        )
    if len(old) == len(new) and sum(map(int.__ne__, old, new)) == 1:
        return _one_dimension(load, old, new, is_vocabulary)
    if old[1:] == new or new[1:] == old:
        return "That fits layers or experts that are stacked on one side", _CONFIGURE, ""
    if len(new) == 1 < len(old) and _is_share(new[0], prod(old)):
        cause = "The target's fits a flat shard, as FSDP1's own parameters are"
        return cause, "Load into get_model_state_dict(model), which has whole shapes.", ""
    if len(old) == 1 < len(new) and _is_share(old[0], prod(new)):
        cause = "That fits a flat shard that was saved as if it were the whole"
        return cause, "Save again from get_model_state_dict(model), which has whole shapes.", ""
    return "The model may have another size", _CONFIGURE, ""


def _is_share(part: int, whole: int) -> bool:
    """Whether an even split over some number of ranks gives that part."""
    return 0 < part < whole and -(-whole // -(-whole // part)) == part


def _one_dimension(load: Load, old: Shape, new: Shape, is_vocabulary: bool) -> tuple[str, str, str]:
    dim = next(dim for dim in range(len(old)) if old[dim] != new[dim])
    small, large = sorted((old[dim], new[dim]))
    side = "the checkpoint" if old[dim] == large else "the target"
    if small and large % small == 0:
        more = f"{side} has {large // small:,} times as much along dimension {dim}"
        fix = "Check the configuration. A shard must be a DTensor on both sides."
        if large // small in (load.index.world_size, load.target.world_size):
            return f"Likely reason: one side is a rank's local shard, since {more}", fix, ""
        return f"That fits another size, a fused weight or a local shard: {more}", fix, ""
    more = f"{side} has {large - small:,} more along dimension {dim}"
    if not (is_vocabulary and dim == 0 and large < 2 * small):
        return f"Nothing shows why {more}", _CONFIGURE, ""
    cause = f"Likely reason: a padded or extended vocabulary, as {more}"
    if old[0] == large:
        return (
            cause,
            "They drop the last rows, which must be padding or unused tokens.",
            f"saved[:{small}]",
        )
    zeros = f"torch.zeros({(large - small, *old[1:])}, dtype=saved.dtype)"
    return (
        cause,
        "They take new tokens to come last, and fill their rows with zeros.",
        f"torch.cat([saved, {zeros}])",
    )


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
