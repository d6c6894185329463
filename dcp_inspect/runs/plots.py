"""The plots of a scan and of a history, on ordinary axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from dcp_inspect.compare.stats import NUMBERS
from dcp_inspect.display.colors import DAMAGE_COLOR, INK, PAPER, UNKNOWN_COLOR
from dcp_inspect.display.drawing import Room
from dcp_inspect.display.figure import LEGEND_BESIDE, LITERAL, Chart, byte_ticks, new_figure
from dcp_inspect.display.text import elided
from dcp_inspect.errors import UsageError
from dcp_inspect.runs.anomalies import Floats
from dcp_inspect.runs.heat import HeatMap, HeatPanel
from dcp_inspect.wording import printable

_ZERO_COLOR = "#555555"
FILLS = {"NaN, Inf or damage": DAMAGE_COLOR, "exactly 0": _ZERO_COLOR, "none": UNKNOWN_COLOR}
_RING: dict[str, Any] = {"marker": "o", "ls": "", "mfc": PAPER, "mec": INK, "ms": 5}
_ROW_INCHES, _MOST_LABELS, _MOST_TICKS = 0.17, 16, 12


def scan_axes(rows: pd.DataFrame, newest: Sequence[str], ax: Axes | None) -> Axes:
    """The first followed statistic, or else the size. `newest` names the chosen checkpoints."""
    column = next((name for name in rows.columns if name in NUMBERS), "nbytes")
    missing = {column, "step", "name", "ok"} - set(rows.columns)
    if missing:
        raise UsageError(f"plot() needs the columns {sorted(missing)}. Or give it x= and y=.")
    chart = Chart(ax, Room(560.0, 280.0))
    ax, numbered = chart.ax, rows["step"].notna().any()
    rows = rows[rows["step"].notna()] if numbered else rows.assign(step=range(len(rows)))
    steps = rows["step"].to_numpy(float, na_value=np.nan)
    values = rows[column].to_numpy(float, na_value=np.nan)
    parts = rows.groupby("step").cumcount().to_numpy()
    for part in np.unique(parts):  # a line for each checkpoint of a step
        ax.plot(steps[parts == part], _drawable(values[parts == part]), marker="o", markersize=4)
    unsound = steps[~rows["ok"].to_numpy(bool)]
    if len(unsound):
        on_the_axis: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        heights = np.zeros(len(unsound))
        ax.plot(unsound, heights, "X", color=DAMAGE_COLOR, ms=9, label="not sound", **on_the_axis)
    for step in steps[rows["name"].isin(newest)][:1]:
        ax.axvline(step, color="#009e73", ls="--", label="newest sound")
    finite = values[np.isfinite(values)]
    if column == "nbytes":
        ax.yaxis.set_major_formatter(byte_ticks())
        ax.set_ylim(0, 1.1 * max(np.nanmax(values, initial=0), 1))
    elif len(finite) and 0 < 100 * finite.min() < finite.max():
        ax.set_yscale("log")
    ax.set_xlabel("step" if numbered else "checkpoint")
    ax.locator_params("x", integer=True, min_n_ticks=1)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(**LEGEND_BESIDE)
    chart.finish("Size on disk" if column == "nbytes" else f"{column} of the followed tensors")
    return ax


def _drawable(values: Floats) -> Floats:
    """matplotlib overflows on the span of larger numbers."""
    return values.clip(-1e150, 1e150)


def color_scale(heat: HeatMap, panel: HeatPanel) -> ScalarMappable:
    """At least a factor of 10 wide, so that a calm run looks calm."""
    known = panel.values[np.isfinite(panel.values) & (panel.values > 0)].clip(1e-30, 1e30)
    low, high = (known.min(), known.max()) if len(known) else (1.0, 1.0)
    if heat.measure == "change":
        widened = np.sqrt(max(1, 10 * low / high))
        return ScalarMappable(LogNorm(low / widened, high * widened), colormaps["viridis"])
    reach = max(high, 1 / low, np.sqrt(10))
    return ScalarMappable(LogNorm(1 / reach, reach), colormaps["PuOr_r"])


def cell_colors(heat: HeatMap, panel: HeatPanel) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Red, green and blue of each cell."""
    values = np.nan_to_num(panel.values, nan=1).clip(1e-30, 1e30)
    colors = color_scale(heat, panel).to_rgba(values, bytes=True)[..., :3]
    absent, zero = np.isnan(panel.values), panel.values == 0
    for where, color in (
        (absent, UNKNOWN_COLOR),
        (zero, _ZERO_COLOR),
        (panel.faulty, DAMAGE_COLOR),
    ):
        colors[where] = tuple(bytes.fromhex(color[1:]))
    return np.asarray(colors)


def history_figure(heat: HeatMap) -> Figure:
    heights = [0.3 + _ROW_INCHES * np.clip(len(panel.layers), 3, 18) for panel in heat.panels]
    figure = new_figure((8.0, sum(heights) + 0.3 * len(heights) + 2.2), "constrained")
    ratios = {"height_ratios": [*heights, 1.0], "width_ratios": [40, 1]}
    axes = figure.subplots(len(heights) + 1, 2, squeeze=False, sharex=False, gridspec_kw=ratios)
    for panel, (ax, bar) in zip(heat.panels, axes, strict=False):
        ax.sharex(axes[-1, 0])
        ax.imshow(cell_colors(heat, panel), aspect="auto", interpolation="nearest")
        lines, columns = np.nonzero(panel.odd)
        ax.plot(columns, lines, **_RING)
        every = math.ceil(len(panel.layers) / _MOST_LABELS)
        labels = [elided(name, 150, 8.5) for name in panel.layers[::every]]
        ax.set_yticks(range(0, len(panel.layers), every), labels, size="small", **LITERAL)
        ax.set_title(panel.role, loc="left", size="medium", pad=3)
        ax.tick_params(labelbottom=False)
        figure.colorbar(color_scale(heat, panel), bar)
        bar.tick_params(which="both", labelsize="small")
        bar.minorticks_off()
    axes[-1, 1].set_axis_off()
    _draw_rates(axes[-1, 0], heat)
    title = f"{elided(heat.label, 200, 11)}: {heat.meaning}"
    figure.suptitle(title, x=0.01, ha="left", size="medium", **LITERAL)
    keys: list[Any] = [Line2D([], [], label="anomaly", **_RING)]
    keys += [Patch(color=color, label=label) for label, color in FILLS.items()]
    figure.legend(
        handles=keys, loc="outside lower center", ncols=4, fontsize="small", frameon=False
    )
    return figure


def _draw_rates(ax: Axes, heat: HeatMap) -> None:
    across = (np.arange(len(heat.saves)) + 0.5) / heat.steps_in_column - 0.5
    for key, values in heat.rates.items():
        (line,) = ax.plot(across, _drawable(values), marker=".")
        line.set_label(elided(key, 200, 7))
        odd = [one.at for one in heat.anomalies if one.key == key]
        ax.plot(across[odd], values[odd], **_RING)
    if len(heat.rates) > 1:
        # The labels are set afterwards, since a legend drops one that starts with an underscore.
        curves = ax.lines[::2]
        legend = ax.legend(curves, [""] * len(curves), fontsize="x-small")
        for text, line in zip(legend.get_texts(), curves, strict=True):
            text.set(text=line.get_label(), **LITERAL)
    if not heat.rates:
        ax.text(0.5, 0.5, "none was found", ha="center", va="center", transform=ax.transAxes)
        ax.set_yticks([])
    every = math.ceil(len(heat.columns) / _MOST_TICKS)
    labels = [printable(name, 12) for name in heat.columns[::every]]
    ax.set_xticks(range(0, len(heat.columns), every), labels, **LITERAL)
    ax.set(xlim=(-0.5, len(heat.columns) - 0.5), xlabel="step", ylim=(0, None))
    ax.set_title("learning rate", loc="left", size="medium", pad=3)
    ax.tick_params(labelsize="small")
