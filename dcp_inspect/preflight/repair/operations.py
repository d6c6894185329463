"""What an edit does to the saved tensors, as records that `script.py` prints as Python.

An operation has the arithmetic and no keys, so that one operation serves all layers of a model.
Its `lines` get a Python expression for each key, and work on a dict that is called `state`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from dcp_inspect.keys.matching import Shape

SERIES_VARIABLE = "e"
"""The loop variable that runs over the numbers of a `Series`."""


class Series(NamedTuple):
    """Keys that differ in one number, as a layer's experts do: the text around that number."""

    before: str
    after: str

    def key(self, number: int) -> str:
        return f"{self.before}{number}{self.after}"


class Operation(Protocol):
    def lines(self, keys: Sequence[str]) -> list[str]: ...


class Step(NamedTuple):
    """An operation, and the keys that it works on."""

    operation: Operation
    keys: Sequence[str | Series]


class Edit(NamedTuple):
    """How keys of the target (`made`) come from saved keys (`used`), which the load would miss."""

    code: str  # of its finding
    made: Sequence[str]
    used: Sequence[str]
    reason: str
    advice: str  # what the step takes for granted or, without a step, what to do
    step: Step | None = None


def numbers_text(numbers: Iterable[int]) -> str:
    """A `range` if the numbers have no gaps, and otherwise a list."""
    ordered = sorted(set(numbers))
    first, last = ordered[0], ordered[-1]
    if last - first >= len(ordered):
        return str(ordered)
    if first == 0:
        return f"range({last + 1})"
    return f"range({first}, {last + 1})"


def _slice_text(dim: int, start: int | None, stop: int) -> str:
    earlier_dims = ":, " * dim
    return f"[{earlier_dims}{'' if start is None else start}:{stop}]"


@dataclass(frozen=True)
class Join:
    """Fuse parts into a whole, stack them, or both. The keys are the whole and then its parts."""

    dim: int | None  # of a part. None for a step count or an option, which all parts have alike
    transposed: bool
    numbers: tuple[int, ...]  # of the series that is stacked, if there is one

    def lines(self, keys: Sequence[str]) -> list[str]:
        whole, *parts = keys
        value = ", ".join(f"state.pop({part})" for part in parts)
        if self.dim is None:
            value = f"[{value}][0]"
        elif len(parts) > 1 and self.dim == 0:
            value = f"torch.cat([{value}])"
        elif len(parts) > 1:
            value = f"torch.cat([{value}], {self.dim})"
        if self.transposed:
            value += ".T"
        if self.numbers:
            series = f"[{value} for {SERIES_VARIABLE} in {numbers_text(self.numbers)}]"
            value = f"{series}[0]" if self.dim is None else f"torch.stack({series})"
        return [f"state[{whole}] = {value}"]


@dataclass(frozen=True)
class Split:
    """The reverse of `Join`, with the same keys."""

    dim: int | None
    transposed: bool
    numbers: tuple[int, ...]
    lengths: tuple[int, ...]  # of the parts, along `dim`

    def lines(self, keys: Sequence[str]) -> list[str]:
        whole, *parts = keys
        lines = [f"whole = state.pop({whole})"]
        indent = ""
        if self.numbers:
            lines.append(f"for {SERIES_VARIABLE} in {numbers_text(self.numbers)}:")
            indent = "    "
        for position, part in enumerate(parts):
            lines.append(f"{indent}state[{part}] = {self._part(position)}")
        return lines

    def _part(self, position: int) -> str:
        value = "whole"
        if self.dim is None:
            return value
        if self.numbers:
            value += f"[{SERIES_VARIABLE}]"
        if self.transposed:
            value += ".T"
        if len(self.lengths) > 1:
            start = sum(self.lengths[:position])
            value += _slice_text(self.dim, start, start + self.lengths[position])
        return value


class Alpha(Enum):
    """Where the lines get a LoRA's alpha from, if it is not a known number."""

    SAVED = auto()  # from one more key, after the others
    ASKED = auto()  # from the variable `lora_alpha`, which the user sets


@dataclass(frozen=True)
class MergeAdapter:
    """The keys are the base weight, the down and up projections, and the merged weight."""

    alpha: float | Alpha
    rank: int
    rank_stabilized: bool  # rsLoRA divides by the root of the rank
    transposed: bool

    def lines(self, keys: Sequence[str]) -> list[str]:
        base, down, up, merged = keys[:4]
        if self.alpha is Alpha.SAVED:
            alpha = f"float(state.pop({keys[4]}))"
        elif self.alpha is Alpha.ASKED:
            alpha = "lora_alpha"
        else:
            alpha = repr(self.alpha)
        divisor = f"{self.rank} ** 0.5" if self.rank_stabilized else str(self.rank)
        product = "(up @ down).T" if self.transposed else "(up @ down)"
        factors = f"state.pop({down}).float(), state.pop({up}).float()"
        return [
            f"base, down, up = state.pop({base}), {factors}",
            f"state[{merged}] = (base + {alpha} / {divisor} * {product}).to(base.dtype)",
        ]


@dataclass(frozen=True)
class Dequantize:
    """The keys are the weight and its scale."""

    weight_shape: Shape
    scale_shape: Shape
    blocks: tuple[int, ...]  # how many elements share a scale. Empty for a single scale
    dtype: str | None  # of the result, unless that is float32

    def lines(self, keys: Sequence[str]) -> list[str]:
        weight, scale = keys
        spread = f"state.pop({scale}).float()"
        absent_dims = len(self.blocks) - len(self.scale_shape)
        if absent_dims > 0:
            spread += f".reshape({self.scale_shape + (1,) * absent_dims})"
        for dim, block in enumerate(self.blocks):
            length = self.weight_shape[dim]
            if 1 < block < length:
                spread += f".repeat_interleave({block}, {dim}){_slice_text(dim, None, length)}"
        product = f"(state[{weight}].float() * scale)"
        if self.dtype:
            product += f".to(torch.{self.dtype})"
        return [f"scale = {spread}", f"state[{weight}] = {product}"]


class Conversion:
    """One tensor becomes another. The keys are the saved one and the one that is written."""

    def value(self) -> str:
        """The expression that makes the new tensor from `saved`."""
        raise NotImplementedError

    def lines(self, keys: Sequence[str]) -> list[str]:
        old, new = keys
        # A key that stays keeps its place, since the order of the keys is evidence too.
        taken = f"state[{old}]" if old == new else f"state.pop({old})"
        return [f"saved = {taken}", f"state[{new}] = {self.value()}"]


@dataclass(frozen=True)
class Reshape(Conversion):
    shape: Shape

    def value(self) -> str:
        return f"saved.reshape({self.shape})"


@dataclass(frozen=True)
class Permute(Conversion):
    dims: tuple[int, ...]

    def value(self) -> str:
        return "saved.T" if len(self.dims) == 2 else f"saved.permute({self.dims})"


@dataclass(frozen=True)
class KeepRows(Conversion):
    count: int

    def value(self) -> str:
        return f"saved[:{self.count}]"


@dataclass(frozen=True)
class AppendZeros(Conversion):
    shape: Shape  # of the new rows

    def value(self) -> str:
        return f"torch.cat([saved, torch.zeros({self.shape}, dtype=saved.dtype)])"


@dataclass(frozen=True)
class Copy:
    """The keys are the copy and the original."""

    def lines(self, keys: Sequence[str]) -> list[str]:
        copy, original = keys
        return [f"state[{copy}] = state[{original}]"]


@dataclass(frozen=True)
class EmptyGroup:
    """Start a parameter group's list of names afresh. The key is that list's."""

    group: int

    def lines(self, keys: Sequence[str]) -> list[str]:
        return [f"group_{self.group} = state[{keys[0]}] = []"]


@dataclass(frozen=True)
class AddToGroup:
    """In place of a key, this has a parameter's name."""

    group: int

    def lines(self, keys: Sequence[str]) -> list[str]:
        return [f"group_{self.group}.append({keys[0]})"]
