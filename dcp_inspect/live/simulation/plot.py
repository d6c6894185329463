"""The picture of a simulated job: the bytes that each rank, and each node, holds and writes."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcp_inspect.display.colors import INK
from dcp_inspect.display.figure import LITERAL, byte_ticks, new_figure
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.live.simulation.totals import RankTotals
from dcp_inspect.wording import byte_size

_HELD_COLOR, _WRITTEN_COLOR = "#bbccee", "#004488"


def job_figure(totals: RankTotals, mesh: Mesh) -> Figure:
    has_nodes = totals.nodes[-1] > 0
    figure = new_figure((8.0, 5.2 if has_nodes else 3.0), "constrained")
    figure.suptitle(f"Tensor data of a job on {mesh}", x=0.01, ha="left", color=INK, **LITERAL)
    axes = figure.subplots(2 if has_nodes else 1, squeeze=False)[:, 0]
    _draw(axes[0], "rank", totals.columns["bytes_held"], totals.columns["bytes_written"])
    if has_nodes:
        _draw(axes[1], "node", totals.by_node("bytes_held"), totals.by_node("bytes_written"))
    figure.legend(handles=list(axes[0].patches), loc="outside upper right", ncols=2, frameon=False)
    return figure


def _draw(ax: Axes, unit: str, held: Ints, written: Ints) -> None:
    edges = np.arange(len(held) + 1) - 0.5
    ax.stairs(held, edges, fill=True, color=_HELD_COLOR, label="held")
    ax.stairs(written, edges, baseline=None, color=_WRITTEN_COLOR, linewidth=1.2, label="written")
    title = (
        f"A {unit} holds {_span(held)} and writes {_span(written)}. "
        f"{unit.capitalize()} {written.argmax()} writes the most."
    )
    ax.set_title(title, loc="left", size="small")
    ax.set(xlabel=unit, xlim=edges[[0, -1]], ylim=(0, 1.08 * max(held.max(), 1)))
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.yaxis.set_major_formatter(byte_ticks())
    ax.spines[["top", "right"]].set_visible(False)


def _span(nbytes: Ints) -> str:
    least, most = byte_size(nbytes.min()), byte_size(nbytes.max())
    return most if least == most else f"{least} to {most}"
