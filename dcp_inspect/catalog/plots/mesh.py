"""The mesh as cells, for any number of ranks, and with the bytes that each rank wrote."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.shard_map import NO_RANK, Bools, RankGrid, job_grid
from dcp_inspect.display.colors import INK, PAPER, UNKNOWN_COLOR, rank_fill, text_color
from dcp_inspect.display.drawing import LOST, Drawing, Floats, Rect, Room, Swatch, stacked
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import SMALL, SMALL_LINE, elided, text_width
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.wording import byte_size, rank_list

_ROOM = Room(640.0, 440.0)
_LARGEST_CELL = Room(104.0, 64.0)
_GAUGE = 5.0
DAMAGED = "a file is missing or short"
_SHADES = [to_hex(color) for color in colormaps["Blues"](np.linspace(0.08, 0.9, 64))]
_LONGEST_SIDE = 64
_MOST_TITLED_BLOCKS = 32
_MOST_PLAIN_CELLS = 128  # more may have no room for their ranks, so each row names its first
MOST_LABELLED_CELLS = 512


class MeshCells(NamedTuple):
    """An empty mesh to paint on."""

    drawing: Drawing
    ranks: Ints
    rects: Floats
    hint: str  # how to read what could not be labelled

    @property
    def size(self) -> Room:
        return Room(*self.rects[0, 2:])

    def rect(self, number: int) -> Rect:
        return Rect(*self.rects[number])


class _Block(NamedTuple):
    """A facet or, where a side is too long, a strip of one."""

    title: str
    first_row: int
    first_column: int
    ranks: Ints


class _Frame(NamedTuple):
    """What a block needs around its cells."""

    left: float
    top: float
    gap: float


def mesh_cells(grid: RankGrid, room: Room, largest: Room) -> MeshCells:
    """MeshCells as large as fit the room, up to `largest`. The grid must have ranks."""
    blocks = _blocks(grid)
    titled = len(blocks) <= _MOST_TITLED_BLOCKS
    frame = _frame(grid, blocks) if titled else _Frame(0, 0, min(3, 60 / len(blocks) ** 0.5))
    left, top = (SMALL_LINE + 2 if a is not None else 0 for a in (grid.row_axis, grid.column_axis))
    rows, columns = blocks[0].ranks.shape
    inner = Room(room.width - left, room.height - top)
    per_row, cell = _best_arrangement(len(blocks), rows, columns, inner, frame, largest)
    step = np.array([frame.left + columns * cell.width, frame.top + rows * cell.height]) + frame.gap
    drawing, rects = Drawing(), []
    for number, block in enumerate(blocks):
        x, y = step * divmod(number, per_row)[::-1] + (left + frame.left, top + frame.top)
        area = Rect(x, y, columns * cell.width, rows * cell.height)
        rects.append(_cell_rects(block.ranks, x, y, cell))
        if titled:
            _annotate(drawing, grid, block, area, cell, frame)
    table = np.concatenate(rects)
    drawing.width = max(drawing.width, (table[:, 0] + table[:, 2]).max())
    drawing.height = max(drawing.height, (table[:, 1] + table[:, 3]).max())
    _name_axes(drawing, grid, left + frame.left, top + frame.top)
    ranks = np.concatenate([block.ranks[block.ranks != NO_RANK] for block in blocks])
    ends = f", from {blocks[0].title} to {blocks[-1].title}" if blocks[0].title else ""
    hint = "" if titled else f"The {len(blocks):,} blocks are in reading order{ends}."
    return MeshCells(drawing, ranks, table, hint)


def _blocks(grid: RankGrid) -> list[_Block]:
    _, rows, columns = grid.cells.shape
    down, across = _strip_length(rows, columns), _strip_length(columns, rows)
    return [
        _Block(title, row, column, facet[row : row + down, column : column + across])
        for title, facet in zip(grid.facet_labels, grid.cells, strict=True)
        for row in range(0, rows, down)
        for column in range(0, columns, across)
    ]


def _strip_length(side: int, other_side: int) -> int:
    """A 512×8 mesh reads better as eight strips of 64×8 than as a sliver."""
    length = 16
    while length < min(side, _LONGEST_SIDE) and length**2 < side * other_side:
        length *= 2
    return side if side <= max(length, 2 * other_side) else length


def _frame(grid: RankGrid, blocks: Sequence[_Block]) -> _Frame:
    rows = grid.cells.shape[1]
    title = SMALL_LINE + 1 if blocks[0].title else 0
    if grid.row_axis is not None:
        return _Frame(text_width(str(rows - 1), SMALL) + 5, title + SMALL_LINE + 1, 9)
    if grid.cells.size > _MOST_PLAIN_CELLS:
        return _Frame(text_width(f"rank {grid.cells.max()}", SMALL) + 5, SMALL_LINE / 2, 9)
    return _Frame(0, 0, 9)


def _best_arrangement(
    count: int, rows: int, columns: int, room: Room, frame: _Frame, largest: Room
) -> tuple[int, Room]:
    """How many blocks go in a row, and the size of a cell."""

    def cell(per_row: int) -> Room:
        width = (room.width + frame.gap) / per_row - frame.gap - frame.left
        height = (room.height + frame.gap) / ceil(count / per_row) - frame.gap - frame.top
        least = min(2.0, 100 / max(rows, columns))
        return Room(
            min(max(width / columns, least), largest.width),
            min(max(height / rows, least), largest.height),
        )

    def merit(per_row: int) -> tuple[float, int]:
        width, height = cell(per_row)
        return min(width / 1.5, height) * (1 if count % per_row == 0 else 0.85), per_row

    options = range(1, min(count, 256) + 1)
    per_row = max((n for n in options if n == 1 or n * frame.left < room.width / 2), key=merit)
    width, height = cell(per_row)
    return per_row, Room(min(width, 4 * height), min(height, 1.5 * width))


def _cell_rects(ranks: Ints, x: float, y: float, cell: Room) -> Floats:
    row, column = np.nonzero(ranks != NO_RANK)
    gap = min(3.0, min(cell) / 10) if min(cell) > 5 else 0.0
    rects = np.empty((len(row), 4))
    rects[:, 0], rects[:, 1] = x + column * cell.width, y + row * cell.height
    rects[:, 2:] = cell.width - gap, cell.height - gap
    return rects


def _annotate(
    drawing: Drawing, grid: RankGrid, block: _Block, area: Rect, cell: Room, frame: _Frame
) -> None:
    rows, columns = block.ranks.shape
    if block.title:
        title = elided(block.title, area.width + frame.left, SMALL, bold=True)
        indent = frame.left * (text_width(title, SMALL, bold=True) <= area.width)
        drawing.text(area.x - frame.left + indent, area.y - frame.top, title, color=INK, bold=True)
    if grid.row_axis is not None:
        names = [str(block.first_row + row) for row in range(rows)]
        across = [
            (area.x + (n + 0.5) * cell.width, str(block.first_column + n)) for n in range(columns)
        ]
        if text_width(across[-1][1], SMALL) <= min(cell.width + 8, area.width):
            drawing.ticks_across(area.y - 1, across, mark=False)
    else:
        names = [f"rank {rank}" for rank in block.ranks[:, 0]] if frame.left else []
    if area.height >= SMALL_LINE:
        down = [(area.y + (n + 0.5) * cell.height, name) for n, name in enumerate(names)]
        drawing.ticks_down(area.x, down, mark=False)


def _name_axes(drawing: Drawing, grid: RankGrid, left: float, top: float) -> None:
    if grid.column_axis is not None:
        name = elided(grid.axis_names[grid.column_axis], 150, SMALL)
        wraps = grid.row_axis is None and grid.cells.shape[1] > 1
        drawing.text(left, 0, f"{name} →{' (continued row by row)' * wraps}")
    if grid.row_axis is not None:
        name = elided(grid.axis_names[grid.row_axis], 150, SMALL)
        drawing.side_text(0, (top + drawing.height) / 2, f"← {name}")


class RankTotals:
    """The columns of the `ranks` frame, for the plots that compare ranks."""

    def __init__(self, inventory: Inventory) -> None:
        index, self.columns = inventory.index, inventory.rank_columns()
        self.ranks, self.nbytes = self.columns["rank"], self.columns["nbytes"]
        self.damaged = np.isin(self.ranks, index.rank[index.lost_rows()])

    def of(self, column: str, ranks: Ints) -> Ints:
        """A declared mesh can have more ranks than left files; those count as 0."""
        return np.append(self.columns[column][self.ranks >= 0], 0).take(ranks, mode="clip")

    def balance(self) -> Iterator[str]:
        known = self.nbytes[self.ranks >= 0]
        if len(known) > 1:
            most = f"{byte_size(known.max())} (rank {known.argmax()})"
            spread = f"least {byte_size(known.min())}, most {most}"
            if known.min() == known.max():
                spread = f"{byte_size(known.max())} each"
            yield f"{byte_size(known.sum())} of tensors from {len(known):,} ranks: {spread}"
        if len(known) and (unknown := self.nbytes[self.ranks < 0].sum()):
            yield f"{byte_size(unknown)} more from ranks that are unknown"

    def warnings(self) -> Iterator[str]:
        if len(ranks := self.ranks[self.damaged]):
            whose = f" of {rank_list(ranks[ranks >= 0])}" if ranks.max() >= 0 else ""
            yield f"Some items{whose} are in missing or short files. check() says what is lost."


def mesh_figure(inventory: Inventory, ax: Axes | None) -> Figure:
    room, grid, totals = room_in(ax, _ROOM), job_grid(inventory), RankTotals(inventory)
    if not grid.cells.size:
        panel, box, notes = Drawing(), Rect(0, 0, *_LARGEST_CELL), ["The file names hold no ranks."]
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
    """With no room to write the bytes, colour has to say them."""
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
