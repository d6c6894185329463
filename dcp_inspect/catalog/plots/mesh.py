"""Draws the mesh with the bytes that each rank wrote. It is the default of `Checkpoint.plot`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.plots.mesh_cells import MOST_LABELLED_CELLS, MeshCells, mesh_cells
from dcp_inspect.catalog.shard_map import Bools, job_grid
from dcp_inspect.display.colors import INK, PAPER, UNKNOWN_COLOR, rank_fill, text_color
from dcp_inspect.display.drawing import LOST, Drawing, Rect, Room, Swatch, stacked
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import SMALL, SMALL_LINE, text_width
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.wording import byte_size, rank_list

_ROOM = Room(640.0, 440.0)
_LARGEST_CELL = Room(104.0, 64.0)
_GAUGE = 5.0
DAMAGED = "a file is missing or short"
_SHADES = [to_hex(color) for color in colormaps["Blues"](np.linspace(0.08, 0.9, 64))]


class RankTotals:
    """The columns of the `ranks` frame, for the plots that compare ranks."""

    def __init__(self, inventory: Inventory) -> None:
        index = inventory.index
        self.columns = inventory.rank_columns()
        self.ranks = self.columns["rank"]
        self.nbytes = self.columns["nbytes"]
        self.damaged = np.isin(self.ranks, index.rank[index.lost_rows()])

    def of(self, column: str, ranks: Ints) -> Ints:
        """A column's values for these ranks. One that left no files, in a declared mesh, has 0."""
        return np.append(self.columns[column][self.ranks >= 0], 0).take(ranks, mode="clip")

    def balance(self) -> Iterator[str]:
        known = self.nbytes[self.ranks >= 0]
        if len(known) > 1:
            most = f"{byte_size(known.max())} (rank {known.argmax()})"
            spread = f"least {byte_size(known.min())}, most {most}"
            if known.min() == known.max():
                spread = f"{byte_size(known.max())} each"
            yield f"{byte_size(known.sum())} of tensors from {len(known):,} ranks: {spread}"
        unknown = self.nbytes[self.ranks < 0].sum()
        if len(known) and unknown:
            yield f"{byte_size(unknown)} more from ranks that are unknown"

    def warnings(self) -> Iterator[str]:
        ranks = self.ranks[self.damaged]
        if len(ranks):
            whose = f" of {rank_list(ranks[ranks >= 0])}" if ranks.max() >= 0 else ""
            yield f"Some items{whose} are in missing or short files. check() says what is lost."


def mesh_figure(inventory: Inventory, ax: Axes | None) -> Figure:
    room = room_in(ax, _ROOM)
    grid = job_grid(inventory)
    totals = RankTotals(inventory)
    if not grid.cells.size:
        notes = ["The file names hold no ranks."]
        panel = Drawing()
        box = Rect(0, 0, *_LARGEST_CELL)
        panel.boxes(box, UNKNOWN_COLOR)
        panel.label_box(box, [["ranks unknown", byte_size(totals.nbytes.sum())]], INK)
    else:
        cells = mesh_cells(grid, room, _LARGEST_CELL)
        damaged = np.isin(cells.ranks, totals.ranks[totals.damaged])
        paint, how = _shaded, "Each cell is a rank, shaded by its tensor data."
        widest = text_width("99.9 MB", SMALL) + 3
        if cells.size.width >= widest and cells.size.height >= 2 * SMALL_LINE + _GAUGE:
            paint, how = _labelled, "Bars compare each rank with the fullest."
        panel = paint(cells, totals, damaged)
        caveat = "A shard that several ranks held counts only for those that wrote it."
        notes = [f"{how} {caveat}", cells.hint]
    swatches = [Swatch(DAMAGED, PAPER, LOST)] if totals.damaged.any() else []
    facts = [f"Mesh: {inventory.layouts.describe()}", *totals.balance()]
    title = "Tensor data written by each rank"
    return render(Plot(title, facts, [panel], swatches, [*totals.warnings()], notes), ax)


def _labelled(cells: MeshCells, totals: RankTotals, damaged: Bools) -> Drawing:
    """Cells that have room for their rank and bytes, each above a bar that shows its share."""
    drawing, rects = cells.drawing, cells.rects.copy()
    nbytes, stored = totals.of("nbytes", cells.ranks), totals.of("file_length", cells.ranks)
    rects[:, 3] -= _GAUGE
    fills = [rank_fill(rank, not hit) for rank, hit in zip(cells.ranks, damaged, strict=True)]
    drawing.boxes(rects, fills)
    drawing.boxes(rects[damaged], "none", LOST)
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


def _shaded(cells: MeshCells, totals: RankTotals, damaged: Bools) -> Drawing:
    """Cells that are too small for text, so their shade shows the bytes."""
    drawing, nbytes = cells.drawing, totals.of("nbytes", cells.ranks)
    top = max(int(nbytes.max()), 1)
    fills = [_SHADES[shade] for shade in (nbytes / top * (len(_SHADES) - 1)).round().astype(int)]
    drawing.boxes(cells.rects, fills)
    drawing.boxes(cells.rects[damaged], PAPER, LOST)
    needed = text_width(str(cells.ranks.max()), SMALL) + 3
    if len(fills) <= MOST_LABELLED_CELLS and cells.size.width >= needed:
        for at, rank in enumerate(cells.ranks):
            ink, backing = (INK, PAPER) if damaged[at] else (text_color(fills[at]), None)
            drawing.label_box(cells.rect(at), [[str(rank)]], ink, backing)
    scale = Drawing()
    scale.text(0, 0, byte_size(0), color=INK)
    left = scale.width + 4
    scale.boxes([[left + 2 * n, 1, 2.5, SMALL_LINE - 2] for n in range(len(_SHADES))], _SHADES)
    scale.text(scale.width + 4, 0, byte_size(top), color=INK)
    return stacked([drawing, scale], 8)
