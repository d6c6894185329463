"""Lays out an empty cell for each rank of a mesh of any size, which the mesh plots then paint."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from dcp_inspect.catalog.shard_map import NO_RANK, RankGrid
from dcp_inspect.display.colors import INK
from dcp_inspect.display.drawing import Drawing, Floats, Rect, Room
from dcp_inspect.display.text import SMALL, SMALL_LINE, elided, text_width
from dcp_inspect.geometry.boxes import Ints

_LONGEST_SIDE = 64
_MOST_TITLED_BLOCKS = 32
_MOST_PLAIN_CELLS = 128  # more may have no room for their ranks, so each row names its first
MOST_LABELLED_CELLS = 512


class MeshCells(NamedTuple):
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
    """Cells as large as fit the room, up to `largest`. The grid must have ranks."""
    blocks = _blocks(grid)
    titled = len(blocks) <= _MOST_TITLED_BLOCKS
    frame = _frame(grid, blocks) if titled else _Frame(0, 0, min(3, 60 / len(blocks) ** 0.5))
    # Room for the names of the axes.
    left = 0 if grid.row_axis is None else SMALL_LINE + 2
    top = 0 if grid.column_axis is None else SMALL_LINE + 2
    rows, columns = blocks[0].ranks.shape
    inner = Room(room.width - left, room.height - top)
    per_row, cell = _best_arrangement(len(blocks), rows, columns, inner, frame, largest)
    step = np.array([frame.left + columns * cell.width, frame.top + rows * cell.height]) + frame.gap
    drawing, rects = Drawing(), []
    for number, block in enumerate(blocks):
        block_row, block_column = divmod(number, per_row)
        x, y = step * (block_column, block_row) + (left + frame.left, top + frame.top)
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
    blocks = []
    for title, facet in zip(grid.facet_labels, grid.cells, strict=True):
        for row in range(0, rows, down):
            for column in range(0, columns, across):
                ranks = facet[row : row + down, column : column + across]
                blocks.append(_Block(title, row, column, ranks))
    return blocks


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
        indent = frame.left if text_width(title, SMALL, bold=True) <= area.width else 0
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
        drawing.text(left, 0, f"{name} → (continued row by row)" if wraps else f"{name} →")
    if grid.row_axis is not None:
        name = elided(grid.axis_names[grid.row_axis], 150, SMALL)
        drawing.side_text(0, (top + drawing.height) / 2, f"← {name}")
