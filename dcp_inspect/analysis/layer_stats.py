"""One column of a `stats` frame, arranged by tensor name and layer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from dcp_inspect.analysis.modules import Pattern, folded_name, split_numbers

if TYPE_CHECKING:
    import pandas as pd


class LayerValue(NamedTuple):
    value: float  # NaN if there is none
    faulty: bool  # the tensor has NaN or infinite values, or is damaged


class Series(NamedTuple):
    """Tensors whose keys differ only in their numbers. A key's first number is its layer."""

    name: str
    by_layer: dict[int | None, LayerValue]
    merged: bool  # some layer has several such tensors, and shows the value farthest from 0
    faulty: list[str]  # the keys


class _Member(NamedTuple):
    key: str
    numbers: tuple[int, ...]
    value: float
    faulty: bool


def layer_series(frame: pd.DataFrame, stat: str) -> list[Series]:
    values = frame[stat].to_numpy(float, na_value=math.nan).tolist()
    faults = frame["status"].isin(("damaged", "nan", "inf")).tolist()
    groups: dict[Pattern, list[_Member]] = {}
    for key, value, faulty in zip(frame["key"], values, faults, strict=True):
        pattern, numbers = split_numbers(key)
        groups.setdefault(pattern, []).append(_Member(key, numbers, value, faulty))
    return [_series(pattern, members) for pattern, members in groups.items()]


def _series(pattern: Pattern, members: list[_Member]) -> Series:
    layers: dict[int | None, list[_Member]] = {}
    for member in members:
        layers.setdefault(member.numbers[0] if member.numbers else None, []).append(member)
    by_layer = {
        layer: LayerValue(
            max((m.value for m in found if math.isfinite(m.value)), key=abs, default=math.nan),
            any(m.faulty for m in found),
        )
        for layer, found in layers.items()
    }
    name = folded_name(pattern, [member.numbers for member in members])
    return Series(name, by_layer, len(layers) < len(members), [m.key for m in members if m.faulty])
