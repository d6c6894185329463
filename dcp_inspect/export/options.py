"""The arguments of `Checkpoint.export`, which are checked before anything is read.

To add an option, add a field to `ExportOptions` and explain it in that method's docstring. The
method takes its signature from the class, and the command line passes on any flag of the same name.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, get_args

from dcp_inspect import mention
from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.mesh import MeshSpec
from dcp_inspect.geometry.placements import PlacementsSpec
from dcp_inspect.hints import TorchDtype, deferred
from dcp_inspect.holdings.job import SimulatedRanks
from dcp_inspect.keys.selecting import Keys, Rename
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.wording import quoted, some

if TYPE_CHECKING:
    from dcp_inspect.export.report import ExportReport
else:
    ExportReport = deferred("dcp_inspect", "ExportReport")

Format = Literal["safetensors", "torch", "dcp"]
FORMATS: tuple[Format, ...] = get_args(Format)
VERSION_NAME, VERSION = "dcp_inspect_export", 2
"""Each format carries this where its own readers ignore it."""

CASTABLE = (
    *("float64", "float32", "bfloat16", "float16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
"""Packed float4 and the exponent-only float8 of block scales are encodings, and are never cast."""

_DTYPE_ALIASES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
_DEFAULT_SHARD_BYTES = 5 * 10**9
_SIZE = re.compile(
    r"\s*(?P<number>[0-9]{1,15}(?:\.[0-9]+)?)\s*(?:(?P<unit>[KMGT])(?P<binary>i?))?B?\s*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ExportOptions:
    """The fields are as the user gave them. The properties say what they mean."""

    dest: PathLike
    format: Format | None = None
    keys: Keys = None
    rename: Rename = None
    dtype: TorchDtype | str | None = None
    _: KW_ONLY
    like: PathLike | None = None
    exclude: Keys = None
    replace: Mapping[str, Any] | None = None
    salvage: bool = False
    rank: int | None = None
    max_shard_size: int | str | None = None
    mesh: MeshSpec | SimulatedRanks | None = None
    placements: PlacementsSpec | None = None
    weights_only: bool = True
    allow_code: bool = False
    sync: bool = True
    executor: Executor | None = None
    storage_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise UsageError(
                f"{mention.parameter('format')} is one of {some(FORMATS)}, and not "
                f"{quoted(self.format)}."
            )
        for_one_format = (
            ("max_shard_size", self.max_shard_size is not None, "safetensors"),
            ("like", self.like is not None, "safetensors"),
            ("mesh", self.mesh is not None, "dcp"),
            ("placements", self.placements is not None, "dcp"),
            ("weights_only", not self.weights_only, "torch"),
        )
        for name, is_given, needed in for_one_format:
            if is_given and self.output_format != needed:
                raise UsageError(
                    f"{mention.given(name)} is for {mention.option('format', needed)}, and this "
                    f'export would be "{self.output_format}".'
                )
        is_job = isinstance(self.mesh, SimulatedRanks)
        if is_job and self.placements is not None:
            raise UsageError(
                f"A simulated job has its own placements. Leave {mention.parameter('placements')} "
                "out."
            )
        if not is_job and (self.mesh is None) != (self.placements is None):
            mesh = mention.option("mesh", "dp=8")
            placements = mention.option("placements", "Shard(0)")
            raise UsageError(f"Pre-sharding needs a mesh and placements: {mesh} and {placements}.")
        if self.like is not None and self.salvage:
            raise UsageError(
                f"{mention.parameter('like')} needs every weight of the model, so it cannot "
                f"{mention.parameter('salvage')}."
            )
        # These raise for a value that means nothing.
        _dtype_name(self.dtype)
        self.shard_bytes()

    @cached_property
    def output_format(self) -> Format:
        if self.format is not None:
            return self.format
        return default_format(self.dest, self.like is not None or self.max_shard_size is not None)

    @cached_property
    def cast_dtype(self) -> str | None:
        """The name of the dtype that floating tensors are cast to, if they are."""
        return _dtype_name(self.dtype)

    def shard_bytes(self) -> int:
        size: object = self.max_shard_size
        if size is None:
            return _DEFAULT_SHARD_BYTES
        if isinstance(size, str):
            size = _parsed_size(size)
        if not isinstance(size, Real) or not 1 <= float(size) < 2**63:
            raise UsageError(
                f"{mention.parameter('max_shard_size')} is a number of bytes or a size such as "
                f"'5GB' or '500MiB', and not {quoted(self.max_shard_size)}."
            )
        return int(float(size))


def default_format(dest: object, is_folder: bool) -> Format:
    """The format of an export for which none was given."""
    if is_folder or not isinstance(dest, str | bytes | os.PathLike):
        return "safetensors"
    name = os.path.expandvars(os.fsdecode(dest)).strip().rstrip("'\"")
    return "torch" if name.lower().endswith(_TORCH_SUFFIXES) else "safetensors"


def _parsed_size(text: str) -> float | None:
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    number = float(match["number"])
    if not match["unit"]:
        return number
    base = 1024.0 if match["binary"] else 1000.0
    power = 1 + "KMGT".index(match["unit"].upper())
    return number * base**power


def _dtype_name(dtype: object) -> str | None:
    """The name of a torch or numpy dtype, or of one that was typed."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in CASTABLE:
        raise UsageError(
            f"{mention.parameter('dtype')} casts floating tensors to another floating dtype, and "
            f"{quoted(dtype)} is not one of those: {', '.join(CASTABLE)}."
        )
    return name


Fields = ParamSpec("Fields")
Owner = TypeVar("Owner")


def takes_fields_of(
    options_class: Callable[Fields, ExportOptions],
) -> Callable[
    [Callable[[Owner, ExportOptions], ExportReport]],
    Callable[Concatenate[Owner, Fields], ExportReport],
]:
    """Make `method(self, options)` take the options' fields as its own arguments.

    `help`, completion, `typing.get_type_hints` and type checkers all see those arguments.
    """

    def decorate(
        method: Callable[[Owner, ExportOptions], ExportReport],
    ) -> Callable[Concatenate[Owner, Fields], ExportReport]:
        def call(self: Owner, /, *args: Fields.args, **kwargs: Fields.kwargs) -> ExportReport:
            return method(self, options_class(*args, **kwargs))

        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(call, attribute, getattr(method, attribute))
        fields = list(inspect.signature(options_class).parameters.values())
        signature = inspect.signature(method)
        vars(call)["__signature__"] = signature.replace(
            parameters=[signature.parameters["self"], *fields]
        )
        call.__annotations__ = {field.name: field.annotation for field in fields}
        call.__annotations__["return"] = "ExportReport"
        return call

    return decorate
