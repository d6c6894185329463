"""One column of a `stats` frame, arranged by tensor name and layer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from dcp_inspect.compare.stats.survey import FAULTS
from dcp_inspect.keys.folding import Fold, fold_keys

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


def layer_series(frame: pd.DataFrame, stat: str) -> list[Series]:
    keys, values = frame["key"].tolist(), frame[stat].to_numpy(float, na_value=math.nan).tolist()
    points = list(map(LayerValue, values, frame["status"].isin(FAULTS).tolist()))
    return [_series(fold, keys, points) for fold in fold_keys(keys)]


def _series(fold: Fold, keys: list[str], points: list[LayerValue]) -> Series:
    layers: dict[int | None, list[LayerValue]] = {}
    for member, numbers in zip(fold.members, fold.numbers, strict=True):
        layers.setdefault(numbers[0] if numbers else None, []).append(points[member])
    by_layer = {
        layer: LayerValue(
            max((p.value for p in found if math.isfinite(p.value)), key=abs, default=math.nan),
            any(p.faulty for p in found),
        )
        for layer, found in layers.items()
    }
    faulty = [keys[member] for member in fold.members if points[member].faulty]
    return Series(fold.label, by_layer, len(layers) < len(fold.members), faulty)
