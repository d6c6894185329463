"""A history's heat map as the JSON data that history_map.js draws. `explorer.py` calls it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from matplotlib.colors import to_hex

from dcp_inspect.runs.heat import HeatPanel, step_text
from dcp_inspect.runs.plots import FILLS, cell_colors, color_scale
from dcp_inspect.runs.targets import Targets
from dcp_inspect.viewer.payload import Data
from dcp_inspect.wording import printable

_RAMP_COLORS = 20


def map_data(targets: Targets) -> Data:
    heat = targets.heat
    steps = [_step_cell(targets, column) for column in range(len(heat.columns))]
    panels = [_panel(targets, panel, steps) for panel in heat.panels]
    across = (np.arange(len(heat.saves)) + 0.5) / heat.steps_in_column
    rates = []
    for values in heat.rates.values():
        rates.append(np.column_stack([across, values])[np.isfinite(values)].tolist())
    return {
        "title": f"{printable(heat.label, 100)}: {heat.meaning}",
        "swatches": list(FILLS.items()),
        "columns": [printable(name, 12) for name in heat.columns],
        "steps": steps,
        "panels": panels,
        "rates": rates,
        "listed": targets.listed,
        "unlisted": len(heat.anomalies) + len(heat.faulty_steps) - len(targets.listed),
        **_descriptions(targets, on_the_map(targets)),
    }


def on_the_map(targets: Targets) -> list[int]:
    """The targets that a click can reach: the listed ones, then steps and cells, newest first."""
    heat = targets.heat
    steps = [_step_cell(targets, column)["target"] for column in range(len(heat.columns))]
    cells: set[int] = set()
    for panel in heat.panels:
        cells.update(panel.rows[panel.rows >= 0].tolist())
    return list(dict.fromkeys([*targets.listed, *sorted(cells, reverse=True), *steps]))


def _descriptions(targets: Targets, numbers: Iterable[int]) -> Data:
    """For each target: its step and key, as positions in two lists, its text, and its cell."""
    keys: dict[str, int] = {}
    described = {}
    for number in numbers:
        target = targets[number]
        key = None if target.key is None else keys.setdefault(target.key, len(keys))
        described[number] = target.at, key, printable(target.text, 600), cell_of(targets, number)
    return {
        "targets": described,
        "stepNames": [step_text(place) for place in targets.heat.saves],
        "keys": [printable(key, 300) for key in keys],
    }


def cell_of(targets: Targets, number: int) -> int:
    """The target of the cell in which this one lies. A layer's tensors share a cell."""
    heat = targets.heat
    for panel in heat.panels:
        if number in panel.shown_rows:
            return panel.shown_rows[number]
    column = targets[number].at // heat.steps_in_column
    step: int = _step_cell(targets, column)["target"]
    return step


def _step_cell(targets: Targets, column: int) -> Data:
    """A column may hold several steps. It then stands for the first that is not sound."""
    heat = targets.heat
    first = column * heat.steps_in_column
    faulty = [at for at in heat.faulty_steps if first <= at < first + heat.steps_in_column]
    return {"target": targets.of_step(faulty[0] if faulty else first), "isFaulty": bool(faulty)}


def _panel(targets: Targets, panel: HeatPanel, steps: list[Data]) -> Data:
    heat = targets.heat
    colors, scale = cell_colors(heat, panel), color_scale(heat, panel)
    lines = []
    for line, rows in enumerate(panel.rows.tolist()):
        cells = []
        for column, row in enumerate(rows):
            color = f"#{colors[line, column].tobytes().hex()}"
            target = steps[column]["target"] if row < 0 else row
            cells.append({"color": color, "target": target, "isOdd": bool(panel.odd[line, column])})
        lines.append(cells)
    return {
        "role": panel.role,
        "layers": [printable(name, 100) for name in panel.layers],
        "cells": lines,
        "scale": {
            "low": f"{scale.norm.vmin:.2g}",
            "high": f"{scale.norm.vmax:.2g}",
            "colors": [to_hex(scale.cmap(share)) for share in np.linspace(0, 1, _RAMP_COLORS)],
        },
    }
