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

    @property
    def faulty(self) -> bool:
        return any(point.faulty for point in self.by_layer.values())


def layer_series(frame: pd.DataFrame, stat: str) -> list[Series]:
    values = frame[stat].to_numpy(float, na_value=math.nan).tolist()
    faults = frame["status"].isin(("damaged", "nan", "inf")).tolist()
    groups: dict[Pattern, list[tuple[tuple[int, ...], LayerValue]]] = {}
    for key, value, faulty in zip(frame["key"], values, faults, strict=True):
        pattern, numbers = split_numbers(key)
        groups.setdefault(pattern, []).append((numbers, LayerValue(value, faulty)))
    return [_series(pattern, members) for pattern, members in groups.items()]


def _series(pattern: Pattern, members: list[tuple[tuple[int, ...], LayerValue]]) -> Series:
    layers: dict[int | None, list[LayerValue]] = {}
    for numbers, point in members:
        layers.setdefault(numbers[0] if numbers else None, []).append(point)
    by_layer = {
        layer: LayerValue(
            max((p.value for p in points if math.isfinite(p.value)), key=abs, default=math.nan),
            any(p.faulty for p in points),
        )
        for layer, points in layers.items()
    }
    name = folded_name(pattern, [numbers for numbers, _ in members])
    return Series(name, by_layer, len(layers) < len(members))
