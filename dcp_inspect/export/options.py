"""What the user asked for, checked before anything is read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal, get_args

from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.mesh import MeshSpec
from dcp_inspect.geometry.placements import PlacementsSpec
from dcp_inspect.keys.selecting import Keys, Rename
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted, some

Format = Literal["safetensors", "torch", "dcp"]
FORMATS: tuple[Format, ...] = get_args(Format)
VERSION_NAME, VERSION = "dcp_inspect_export", 1
"""Each format carries this where its own readers ignore it."""

CASTABLE = (
    *("float64", "float32", "bfloat16", "float16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
"""Packed float4 and the exponent-only float8 of block scales are encodings, and stay."""

_ALIASES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}
_DEFAULT_SHARD_BYTES = 5 * 10**9
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class ExportOptions:
    format: Format
    keys: Keys = None
    exclude: Keys = None
    rename: Rename = None
    dtype: str | None = None
    salvage: bool = False
    rank: int | None = None
    max_shard_size: int | str | None = None
    mesh: MeshSpec | None = None
    placements: PlacementsSpec | None = None
    weights_only: bool = True
    sync: bool = False
    like: PathLike | None = None
    replaced: Mapping[str, Source | bytes] = field(default_factory=dict)
    """By key, what stands in for a tensor of the same shape, or for an object's stored bytes."""

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise UsageError(f"`format` is one of {some(FORMATS)}, and not {quoted(self.format)}.")
        particular = (
            ("max_shard_size", self.max_shard_size is not None, "safetensors"),
            ("like", self.like is not None, "safetensors"),
            ("mesh", self.mesh is not None, "dcp"),
            ("placements", self.placements is not None, "dcp"),
            ("weights_only", not self.weights_only, "torch"),
        )
        for name, given, needed in particular:
            if given and self.format != needed:
                raise UsageError(f'`{name}` is for format="{needed}", and not "{self.format}".')
        if (self.mesh is None) != (self.placements is None):
            raise UsageError(
                "Pre-sharding needs both `mesh` and `placements`, as in mesh={'dp': 8}, "
                "placements=['Shard(0)']."
            )
        if self.like is not None and self.salvage:
            raise UsageError("`like` needs every weight of the model, so it cannot `salvage`.")
        self.shard_bytes()

    def shard_bytes(self) -> int:
        size: object = self.max_shard_size
        if size is None:
            return _DEFAULT_SHARD_BYTES
        if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
            power = " KMGT".index((found[2] or " ").upper())
            size = float(found[1]) * (1024 if found[3] else 1000) ** power
        if not isinstance(size, Real) or not 1 <= float(size) < 2**63:
            raise UsageError(
                f"`max_shard_size` is a number of bytes or a size such as '5GB' or '500MiB', and "
                f"not {quoted(self.max_shard_size)}."
            )
        return int(float(size))


def target_dtype(dtype: object) -> str | None:
    """The name of a torch or numpy dtype, or of one that was typed."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in CASTABLE:
        raise UsageError(
            f"`dtype` casts floating tensors to another floating dtype, and {quoted(dtype)} is "
            f"not one of those: {', '.join(CASTABLE)}."
        )
    return name
