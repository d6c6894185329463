"""The job's mesh, with the bytes that each rank wrote."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from dcp_inspect.catalog.byte_counts import RankBytes
from dcp_inspect.catalog.plots.cells import MOST_LABELLED_CELLS, Cells, mesh_cells
from dcp_inspect.catalog.plots.shards import rank_fill
from dcp_inspect.catalog.shard_map import RankGrid
from dcp_inspect.display.colors import UNKNOWN_COLOR, text_color
from dcp_inspect.display.drawing import (
    INK,
    LOST,
    PAPER,
    SMALL,
    SMALL_LINE,
    Drawing,
    Rect,
    Room,
    Swatch,
    stacked,
)
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import text_width
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.wording import byte_size, counted, rank_list

_ROOM = Room(640.0, 440.0)
_LARGEST_CELL = Room(104.0, 64.0)
_GAUGE = 5.0
_SHADES = [to_hex(color) for color in colormaps["Blues"](np.linspace(0.08, 0.9, 64))]


def mesh_figure(scene: RankGrid, totals: RankBytes, verdict: str, ax: Axes | None = None) -> Figure:
    """`verdict` says what the mesh is, and how that is known."""
    room = room_in(ax, _ROOM)
    if not scene.cells.size:
        panel, notes = _unknown_writers(totals), ["The file names hold no ranks."]
    else:
        cells = mesh_cells(scene, room, _LARGEST_CELL)
        widest = text_width("99.9 MB", SMALL) + 3
        if cells.size.width >= widest and cells.size.height >= 2 * SMALL_LINE + _GAUGE:
            panel, how = _labelled(cells, totals), "Bars compare each rank with the fullest."
        else:
            panel, how = _shaded(cells, totals), "Each cell is a rank, shaded by its tensor data."
        notes = [f"{how} A shard that several ranks held counts only for those that wrote it."]
        notes.append(cells.hint)
    swatches = [Swatch("a file is missing or short", PAPER, LOST)] if totals.damaged.any() else []
    facts = [f"Mesh: {verdict}", *balance(totals)]
    title = "Tensor data written by each rank"
    return render(Plot(title, facts, [panel], swatches, [*damage(totals)], notes), ax)


def balance(totals: RankBytes) -> Iterator[str]:
    known = totals.nbytes[totals.ranks >= 0]
    if len(known) > 1:
        most = f"{byte_size(known.max())} (rank {known.argmax()})"
        spread = f"least {byte_size(known.min())}, most {most}"
        if known.min() == known.max():
            spread = f"{byte_size(known.max())} each"
        yield f"{byte_size(known.sum())} of tensors from {counted(len(known), 'rank')}: {spread}"
    if len(known) and (unknown := totals.nbytes[totals.ranks < 0].sum()):
        yield f"{byte_size(unknown)} more from ranks that are unknown"


def damage(totals: RankBytes) -> Iterator[str]:
    ranks = totals.ranks[totals.damaged]
    if len(ranks):
        whose = f" of {rank_list(ranks[ranks >= 0])}" if ranks.max() >= 0 else ""
        yield f"Some items{whose} are in missing or short files. check() says what is lost."


def _of_ranks(values: Ints, totals: RankBytes, ranks: Ints) -> Ints:
    """A declared mesh can have more ranks than left files; those count as 0."""
    return np.append(values[totals.ranks >= 0], 0).take(ranks, mode="clip")


def _labelled(cells: Cells, totals: RankBytes) -> Drawing:
    drawing, rects = cells.drawing, cells.rects.copy()
    nbytes, stored, damaged = (
        _of_ranks(values, totals, cells.ranks)
        for values in (totals.nbytes, totals.file_length, totals.damaged.astype(np.int64))
    )
    rects[:, 3] -= _GAUGE
    fills = [rank_fill(rank, not hit) for rank, hit in zip(cells.ranks, damaged, strict=True)]
    drawing.boxes(rects, fills)
    drawing.boxes(rects[damaged > 0], "none", LOST)
    gauges = rects.copy()
    gauges[:, 1], gauges[:, 3] = rects[:, 1] + rects[:, 3] + 1, _GAUGE - 1.5
    drawing.boxes(gauges.copy(), UNKNOWN_COLOR)
    gauges[:, 2] *= nbytes / max(nbytes.max(), 1)
    drawing.boxes(gauges[nbytes > 0], INK)
    for at, (rank, fill) in enumerate(zip(cells.ranks, fills, strict=True)):
        lines = [f"rank {rank}", byte_size(nbytes[at]), f"({byte_size(stored[at])} in files)"]
        wordings = [lines, lines[:2], [str(rank), lines[1]]]
        drawing.label_box(
            Rect(*rects[at]), wordings, text_color(fill), fill if damaged[at] else None
        )
    return drawing


def _shaded(cells: Cells, totals: RankBytes) -> Drawing:
    """With no room to write the bytes, colour has to say them."""
    drawing, nbytes = cells.drawing, _of_ranks(totals.nbytes, totals, cells.ranks)
    top = max(int(nbytes.max()), 1)
    fills = [_SHADES[shade] for shade in (nbytes / top * (len(_SHADES) - 1)).round().astype(int)]
    damaged = np.isin(cells.ranks, totals.ranks[totals.damaged])
    drawing.boxes(cells.rects, fills)
    drawing.boxes(cells.rects[damaged], PAPER, LOST)
    if (
        len(fills) <= MOST_LABELLED_CELLS
        and cells.size.width >= text_width(str(cells.ranks.max()), SMALL) + 3
    ):
        for at, rank in enumerate(cells.ranks):
            ink, backing = (INK, PAPER) if damaged[at] else (text_color(fills[at]), None)
            drawing.label_box(cells.rect(at), [[str(rank)]], ink, backing)
    scale = Drawing()
    scale.text(0, 0, byte_size(0), color=INK)
    left = scale.width + 4
    scale.boxes([[left + 2 * n, 1, 2.5, SMALL_LINE - 2] for n in range(len(_SHADES))], _SHADES)
    scale.text(scale.width + 4, 0, byte_size(top), color=INK)
    return stacked([drawing, scale], 8)


def _unknown_writers(totals: RankBytes) -> Drawing:
    drawing, box = Drawing(), Rect(0, 0, *_LARGEST_CELL)
    drawing.boxes(box, UNKNOWN_COLOR)
    drawing.label_box(box, [["ranks unknown", byte_size(totals.nbytes.sum())]], INK)
    return drawing
