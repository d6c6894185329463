"""The heat map of a round-trip matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dcp_inspect.display.colors import DAMAGE_COLOR

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELL_INCHES = 0.62
_MAX_GRID_INCHES = 14.0


class Cell(NamedTuple):
    save: str
    load: str
    ok: bool
    value: float | None
    text: str


def heat_map(cells: Sequence[Cell], title: str, legend: str | None) -> Figure:
    """Failed pairs are red and crossed. The others are shaded by value if there is a legend."""
    from matplotlib import colormaps

    from dcp_inspect.display.figure import new_figure

    saves = {name: n for n, name in enumerate(dict.fromkeys(cell.save for cell in cells))}
    loads = {name: n for n, name in enumerate(dict.fromkeys(cell.load for cell in cells))}
    values = np.full((len(saves), len(loads)), np.nan)
    for cell in cells:
        if cell.ok:
            values[saves[cell.save], loads[cell.load]] = cell.value or 0.0
    inches = min(_CELL_INCHES, _MAX_GRID_INCHES / max(values.shape))
    left, below = (0.065 * max(map(len, map(_label, names))) for names in (saves, loads))
    size = (left + inches * len(loads) + 2.0, 0.65 * below + inches * len(saves) + 1.3)
    figure = new_figure(size, "constrained")
    axes = figure.subplots()
    top = float(np.nanmax(values, initial=0.0)) or 1.0
    colours = colormaps["Blues"].with_extremes(bad=DAMAGE_COLOR)
    image = axes.imshow(
        values, cmap=colours, vmin=0, vmax=top if legend else 4 * top, aspect="auto"
    )
    for cell in cells if inches > 0.3 else ():
        dark = not cell.ok or (legend is not None and (cell.value or 0) > 0.6 * top)
        where = loads[cell.load], saves[cell.save]
        text, colour = cell.text if cell.ok else "✗", "white" if dark else "black"
        axes.text(
            *where, text, ha="center", va="center", color=colour, fontsize=8 if cell.ok else 12
        )
    style: dict[str, Any] = {
        "fontsize": min(8.0, 45 * inches),
        "parse_math": False,
        "usetex": False,
    }
    axes.set_xticks(
        range(len(loads)),
        map(_label, loads),
        rotation=40,
        ha="right",
        rotation_mode="anchor",
        **style,
    )
    axes.set_yticks(range(len(saves)), map(_label, saves), **style)
    axes.hlines(np.arange(1, len(saves)) - 0.5, -0.5, len(loads) - 0.5, "white")
    axes.vlines(np.arange(1, len(loads)) - 0.5, -0.5, len(saves) - 0.5, "white")
    axes.set(xlabel="loaded on", ylabel="saved on")
    figure.suptitle(title, fontsize=11)
    if legend:
        figure.colorbar(image, label=legend)
    return figure


def _label(name: str) -> str:
    from dcp_inspect.display.text import drawable

    return drawable(name, 70)
