"""A statistic along the layers: a row of bars for each tensor that the layers repeat."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcp_inspect.catalog.layer_stats import Series
from dcp_inspect.display.colors import ROLE_COLORS
from dcp_inspect.display.drawing import (
    FAINT_INK,
    INK,
    LOST,
    PAPER,
    RULE,
    SMALL,
    SMALL_LINE,
    Drawing,
    Rect,
    Room,
    Swatch,
    widened,
)
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import elided, text_width
from dcp_inspect.wording import counted, some

_ROW, _ROW_GAP = 18.0, 5.0
_WIDEST_BAR = 36.0
_TOP = 2 * SMALL_LINE + 4


def layers_figure(series: Sequence[Series], stat: str, ax: Axes | None = None) -> Figure:
    room = room_in(ax, Room(620.0, _TOP + 30 * (_ROW + _ROW_GAP)))
    most = int((room.height - _TOP) // (_ROW + _ROW_GAP))
    shown = sorted(series, key=lambda one: (not one.faulty, None in one.by_layer))[:most]
    names = [elided(one.name, room.width * 0.4, SMALL) for one in shown]
    ranges = [_value_range(one) for one in shown]
    left, right = (max([0, *(text_width(t, SMALL) for t in ts)]) + 8 for ts in (names, ranges))
    layers = sorted({layer for one in shown for layer in one.by_layer if layer is not None})
    width = min(room.width - left - right, _WIDEST_BAR * max(len(layers), 2))
    step = width / max(len(layers), 1)
    drawing = Drawing(height=_ROW)
    if layers:
        drawing.text(left + width / 2, 0, "layer", align=0.5)
        ticks = [(left + (n + 0.5) * step, str(layer)) for n, layer in enumerate(layers)]
        drawing.ticks_across(_TOP - 3, ticks, mark=False)
    places = {layer: n for n, layer in enumerate(layers)}
    for row, (one, name, span) in enumerate(zip(shown, names, ranges, strict=True)):
        area = Rect(left, _TOP + row * (_ROW + _ROW_GAP), width, _ROW)
        drawing.text(left - 8, area.y + 4, name, color=INK, align=1)
        drawing.text(left + width + 8, area.y + 4, span)
        _bars(drawing, one, area, places)
    faulty = [key for one in series for key in one.faulty]
    swatches = [Swatch("NaN, infinite or damaged", PAPER, LOST)] if faulty else []
    warnings = [f"NaN, infinite or damaged values in {some(faulty, 2)}."] if faulty else []
    notes = [*_notes(shown, len(series) - len(shown))]
    return render(Plot(f"{stat} by layer", [], [drawing], swatches, warnings, notes), ax)


def _bars(drawing: Drawing, series: Series, area: Rect, places: Mapping[int, int]) -> None:
    values = _finite(series)
    # Halved, so that the span between float64's extremes is finite too.
    low, high = min([0, *values]) / 2, max([0, *values]) / 2
    zero = area.y + area.height * (high / (high - low) if high > low else 1)
    step = area.width / max(len(places), 1)
    gap = 0.1 * step if step >= 3 else 0
    bars, faults = [], []
    for layer, point in series.by_layer.items():
        x = area.x if layer is None else area.x + places[layer] * step + gap
        width = area.width if layer is None else step - 2 * gap
        if point.faulty:
            faults.append([x, area.y, width, area.height])
        elif layer is not None and math.isfinite(point.value) and high > low:
            height = point.value / 2 / (high - low) * area.height
            bars.append([x, min(zero, zero - height), width, abs(height)])
    if None not in series.by_layer:
        drawing.boxes([area.x, zero - 0.3, area.width, 0.6], RULE)
    elif not faults:
        drawing.label_box(area, [["in no layer"]], FAINT_INK, first_sizes=(SMALL,))
    drawing.boxes(bars, ROLE_COLORS["model"])
    drawing.boxes(widened(np.reshape(faults, (-1, 4))), PAPER, LOST)


def _finite(series: Series) -> list[float]:
    return [point.value for point in series.by_layer.values() if math.isfinite(point.value)]


def _value_range(series: Series) -> str:
    values = _finite(series)
    if not values:
        return "no value"
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (min(values), max(values))))


def _notes(shown: Sequence[Series], omitted: int) -> Iterator[str]:
    yield "Each row has its own scale, from 0. A key's first number is taken as its layer."
    if any(one.merged for one in shown):
        yield "Where a layer has several such tensors, the bar is the value farthest from 0."
    if omitted:
        yield f"{counted(omitted, 'more row')} not shown. Give a glob of keys to choose others."
