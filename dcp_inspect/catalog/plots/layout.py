"""Draws a tensor's shards beside the device mesh, in matching colours.

`Checkpoint.plot` and the viewers' static pictures call `tensor_figure`.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcp_inspect.catalog.plots.mesh_cells import MOST_LABELLED_CELLS, MeshCells, mesh_cells
from dcp_inspect.catalog.plots.palette import Palette, palette_of
from dcp_inspect.catalog.plots.shards import shards_panel
from dcp_inspect.catalog.shard_map import Bools, ShardMap
from dcp_inspect.display.colors import (
    FAINT_INK,
    INK,
    PAPER,
    rank_color,
    rank_fill,
    text_color,
    tint,
)
from dcp_inspect.display.drawing import (
    CLASH,
    HOLLOW,
    LOST,
    PLAIN,
    PRESUMED,
    Drawing,
    Room,
    Style,
    Swatch,
    headed,
    paragraph,
    stacked,
)
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.placements import parse_placement
from dcp_inspect.wording import byte_size, counted, region, shape_text

_ROOM = Room(360.0, 300.0)
_LARGE_ROOM = Room(440.0, 440.0)
_LARGEST_CELL = Room(92.0, 50.0)
_EXAMPLE = rank_color(0)


class _Involvement(Enum):
    """What a rank has to do with a tensor, and how the legend shows it."""

    WRITER = Swatch("wrote the shard of this colour", _EXAMPLE)
    COPIER = Swatch("wrote its own copy of that shard", tint(_EXAMPLE), Style(rank_color(1), 2))
    REPLICA = Swatch("presumably held a copy of that shard", tint(_EXAMPLE), PRESUMED)
    EMPTY = Swatch("its shard is empty", PAPER, PRESUMED)
    IDLE = Swatch("no sign that it held any", "#f4f4f4", HOLLOW)


def tensor_figure(
    tensor: ShardMap, ax: Axes | None = None, *, shards: bool = True, mesh: bool = True
) -> Figure:
    crowded = max(len(tensor.boxes), tensor.mesh.cells.size) > 32 or tensor.slab_count > 4
    room = room_in(ax, _LARGE_ROOM if crowded else _ROOM)
    panels: list[Drawing] = []
    swatches: list[Swatch] = []
    palette = palette_of(tensor)
    if shards:
        panels.append(headed("Stored shards", shards_panel(tensor, palette, room)))
    if mesh and tensor.mesh.cells.size:
        drawing, swatches = holders_panel(tensor, palette, room)
        panels.append(headed("Device mesh" if tensor.mesh.mesh else "Ranks", drawing))
    if len(tensor.gaps) or tensor.lost.any():
        swatches.append(Swatch("missing", PAPER, LOST))
    if len(tensor.overlaps):
        swatches.append(Swatch("stored more than once", PAPER, CLASH))
    notes = [palette.meaning] if palette.meaning else []
    notes += [tensor.note] if ax is None else []
    return render(Plot(tensor.key, _facts(tensor), panels, swatches, [*_faults(tensor)], notes), ax)


def holders_panel(tensor: ShardMap, palette: Palette, room: Room) -> tuple[Drawing, list[Swatch]]:
    """The mesh, with each rank in the colour of the shard that it holds, and its legend."""
    cells = mesh_cells(tensor.mesh, room, _LARGEST_CELL)
    drawing, held = cells.drawing, _holder_rows(tensor, cells.ranks)
    involvements = [
        _involvement(tensor, rank, rows) for rank, rows in zip(cells.ranks, held, strict=True)
    ]
    lost = np.isin(cells.ranks, tensor.writers[tensor.lost])
    fills = _paint_cells(tensor, palette, cells, involvements, held, lost)
    labelled_ranks = cells.ranks if len(cells.ranks) <= MOST_LABELLED_CELLS else ()
    for at, rank in enumerate(labelled_ranks):
        name = f"rank {rank}"
        held_text = _held_text(tensor, held[at])
        wordings = [[name, held_text], [name, *held_text.split()]] if held_text else []
        ink = FAINT_INK if involvements[at] is _Involvement.IDLE else text_color(fills[at])
        backing = fills[at] if lost[at] else None
        drawing.label_box(cells.rect(at), [*wordings, [name], [str(rank)]], ink, backing)
    width = max(drawing.width, 230)
    captions = [paragraph(line, width, color=INK) for line in _axis_meanings(tensor)]
    below = stacked([*captions, paragraph(cells.hint, width)], 1)
    legend = [kind.value for kind in _Involvement if kind in involvements]
    return stacked([drawing, below], 6), legend


def _paint_cells(
    tensor: ShardMap,
    palette: Palette,
    cells: MeshCells,
    involvements: list[_Involvement],
    held: list[range],
    lost: Bools,
) -> list[str]:
    outlined = min(cells.size) > 8
    fills: list[str] = []
    looks: dict[Style, list[int]] = {}
    for at, (rank, involvement) in enumerate(zip(cells.ranks.tolist(), involvements, strict=True)):
        _, fill, style = involvement.value
        if involvement is _Involvement.WRITER and palette.meaning is None:
            fill = rank_fill(rank, not lost[at])
        elif involvement in (_Involvement.WRITER, _Involvement.REPLICA, _Involvement.COPIER):
            fill = palette.colors[tensor.holders.boxes[held[at][0]]]
            if involvement is not _Involvement.WRITER or lost[at]:
                fill = tint(fill)
        if involvement is _Involvement.COPIER:
            style = style._replace(edge=rank_color(rank))
        fills.append(fill)
        looks.setdefault(style if outlined else PLAIN, []).append(at)
    for style, chosen in looks.items():
        cells.drawing.boxes(cells.rects[chosen], [fills[at] for at in chosen], style)
    cells.drawing.boxes(cells.rects[lost], "none", LOST)
    return fills


def _holder_rows(tensor: ShardMap, ranks: Ints) -> list[range]:
    """Each rank's rows of `tensor.holders`."""
    starts = np.searchsorted(tensor.holders.ranks, ranks)
    ends = np.searchsorted(tensor.holders.ranks, ranks, side="right")
    return list(map(range, starts.tolist(), ends.tolist()))


def _involvement(tensor: ShardMap, rank: int, rows: range) -> _Involvement:
    held = tensor.holders
    nonempty = [r for r in rows if held.boxes[r] >= 0 and tensor.boxes.sizes[held.boxes[r]].all()]
    if not nonempty:
        return _Involvement.EMPTY if rows else _Involvement.IDLE
    if any(tensor.writers[held.boxes[row]] == rank for row in nonempty):
        return _Involvement.WRITER
    return _Involvement.COPIER if held.wrote[nonempty[0]] else _Involvement.REPLICA


def _held_text(tensor: ShardMap, rows: range) -> str:
    if len(rows) != 1:
        return counted(len(rows), "shard") if rows else ""
    number = tensor.holders.boxes[rows[0]]
    if number < 0 or not tensor.boxes.sizes[number].all():
        return "empty"
    return region(*tensor.boxes.box(number)) if tensor.shape else ""


def _axis_meanings(tensor: ShardMap) -> Iterator[str]:
    mesh = tensor.mesh
    if mesh.mesh is None:
        yield "No mesh explains this tensor, so the ranks are in order."
        return
    for axis, (name, spelled) in enumerate(zip(mesh.axis_names, tensor.placements, strict=True)):
        size = mesh.mesh.shape[axis]
        way = {mesh.row_axis: ", down", mesh.column_axis: ", across"}.get(axis, ", by block")
        if spelled is None:
            meaning = "not part of this tensor's mesh"
        else:
            dim = parse_placement(spelled).dim
            meaning = f"{spelled} copies" if dim is None else f"{spelled} cuts dim {dim}"
        yield f"{name} ({size}{way if size > 1 else ''}): {meaning}"


def _facts(tensor: ShardMap) -> list[str]:
    stored = f"{byte_size(tensor.nbytes.sum())} in {counted(len(tensor.boxes), 'shard')}"
    evidence = f"Layout: {tensor.evidence}"
    lead = {"ambiguous": "likeliest: ", "unsharded": "drawn as "}.get(tensor.evidence, "")
    if tensor.candidate:
        lead = f"candidate {tensor.candidate}: "
    if tensor.mesh.mesh is not None:
        sizes = zip(tensor.mesh.mesh.shape, tensor.placements, strict=True)
        used = [(size, placement) for size, placement in sizes if placement]
        if used:
            shape, placements = zip(*used, strict=True)
            evidence += f" · {lead}[{', '.join(placements)}] on a mesh of {shape_text(shape)}"
    return [f"{shape_text(tensor.shape)} · {tensor.dtype} · {stored}", evidence]


def _faults(tensor: ShardMap) -> Iterator[str]:
    boxes = tensor.boxes
    beyond = ((boxes.offsets < 0) | (boxes.ends > np.array(tensor.shape, np.int64))).any(axis=1)
    for what, found in (
        ("No shard covers", tensor.gaps),
        ("Several shards cover", tensor.overlaps),
        ("A missing or short file loses", boxes[tensor.lost]),
        ("The tensor's shape does not contain", boxes[beyond & (boxes.numel > 0)]),
    ):
        if len(found):
            yield f"{what} {_regions(found)}."


def _regions(boxes: Boxes) -> str:
    most = 3
    if not boxes.ndim:
        return "the value"
    more = f" and {len(boxes) - most:,} more" if len(boxes) > most else ""
    return ", ".join(region(*box) for box in boxes[:most]) + more
