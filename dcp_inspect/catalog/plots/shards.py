"""Draws a tensor cut into its boxes, in the colours that `palette` gives them.

`layout.py` puts this beside the mesh, and `load_plan.py` draws two layouts with the same parts.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from dcp_inspect.catalog.plots.palette import MOST_RANK_COLORED, Palette, owners
from dcp_inspect.catalog.shard_map import ShardMap, Slab, cut_points
from dcp_inspect.display.colors import (
    DAMAGE_COLOR,
    FAINT_INK,
    INK,
    PAPER,
    UNKNOWN_COLOR,
    text_color,
    tint,
)
from dcp_inspect.display.drawing import (
    CLASH,
    HOLLOW,
    LOST,
    TICK_LENGTH,
    Drawing,
    Floats,
    Rect,
    Room,
    Style,
    paragraph,
    stacked,
    tiled,
    widened,
)
from dcp_inspect.display.text import SMALL, SMALL_LINE, elided, text_width
from dcp_inspect.geometry.boxes import Boxes, Ints, clip
from dcp_inspect.wording import counted, number_runs, rank_list, region

_ROOMY_BOX = Room(100.0, 50.0)
_STRIP_HEIGHT = 60.0
_MOST_SLABS = 12
_MOST_LABELS = 256
_MOST_LISTED = 4
_MOST_THICKENED = 32
_THINNEST_STRIPE = 1.5
SEAMLESS = Style("face", 0.4)  # or thin boxes would fade into the gaps between them


class Projection(NamedTuple):
    """From a tensor's indices to points."""

    area: Rect
    shape: tuple[int, ...]
    across: int | None
    down: int | None

    def rects(self, boxes: Boxes) -> Floats:
        rects = np.tile(np.array(self.area, np.float64), (len(boxes), 1))
        for side, dim in enumerate((self.across, self.down)):
            if dim is not None:
                scale = self.area[side + 2] / self.shape[dim]
                rects[:, side] += boxes.offsets[:, dim] * scale
                rects[:, side + 2] = boxes.sizes[:, dim] * scale
        return rects


def _down_and_across(dims: tuple[int, ...]) -> tuple[int | None, int | None]:
    """A single dimension runs across, and a scalar has none."""
    down = dims[0] if len(dims) == 2 else None
    across = dims[-1] if dims else None
    return down, across


def project(slab: Slab, dims: tuple[int, ...], boxes: Boxes, room: Room) -> Projection:
    """Each side is as long as its cuts need, so the picture is not in the tensor's proportions."""
    down, across = _down_and_across(dims)
    shape = slab.sizes
    if across is None:
        return Projection(Rect(0, 0, _ROOMY_BOX.width, _STRIP_HEIGHT), shape, None, None)
    overhang = text_width(str(shape[across]), SMALL) / 2
    left = 4.0 if down is None else SMALL_LINE + text_width(str(shape[down]), SMALL) + 8
    top = (3 if slab.label else 2) * SMALL_LINE + TICK_LENGTH + 2

    def pieces(dim: int) -> int:
        return len(cut_points(boxes, dim, shape[dim])) - 1

    width = min(room.width - left - overhang, max(pieces(across), 2.4) * _ROOMY_BOX.width)
    height = _STRIP_HEIGHT
    if down is not None:
        height = min(room.height - top, max(pieces(down), 3) * _ROOMY_BOX.height)
    return Projection(Rect(left, top, max(width, 50), max(height, 36)), shape, across, down)


def mark_offsets(drawing: Drawing, view: Projection, boxes: Boxes) -> None:
    area = view.area

    def ticks(dim: int, start: float, extent: float) -> list[tuple[float, str]]:
        length = view.shape[dim]
        points = cut_points(boxes, dim, length).tolist()
        return [(start + extent * point / length, str(point)) for point in points]

    if view.across is not None:
        drawing.ticks_across(area.y, ticks(view.across, area.x, area.width))
        top = area.y - 2 * SMALL_LINE - TICK_LENGTH - 1
        drawing.text(area.x + area.width / 2, top, f"dim {view.across}", align=0.5)
    if view.down is not None:
        drawing.ticks_down(area.x, ticks(view.down, area.y, area.height))
        drawing.side_text(0, area.y + area.height / 2, f"dim {view.down}")


def no_elements() -> Drawing:
    drawing, box = Drawing(), Rect(0, 0, *_ROOMY_BOX)
    drawing.boxes(box, PAPER, HOLLOW)
    drawing.label_box(box, [["no elements"]], FAINT_INK)
    return drawing


def shards_panel(tensor: ShardMap, palette: Palette, room: Room) -> Drawing:
    if 0 in tensor.shape:
        return no_elements()
    slabs = list(islice(tensor.slabs(), _MOST_SLABS))
    corner = _corner(tensor, room) if len(slabs) == 1 else None
    if corner:
        slabs = [slabs[0]._replace(label="whole"), corner]
    per_row = ceil(sqrt(len(slabs))) if len(tensor.dims) == 2 else 1
    each = Room(room.width / per_row - 8, room.height / ceil(len(slabs) / per_row) - 8)
    tiles = []
    labelled: list[int] = []
    for slab in slabs:
        tile, numbers = _slab(tensor, palette, slab, each)
        tiles.append(tile)
        labelled += numbers
    picture = tiled(tiles, per_row, 8)
    unnamed = np.setdiff1d(np.flatnonzero(tensor.boxes.numel), labelled).astype(np.int64)
    width = max(picture.width, 220)
    return stacked([picture, *(paragraph(text, width) for text in _captions(tensor, unnamed))], 4)


def _corner(tensor: ShardMap, room: Room) -> Slab | None:
    """The first few shards, if the whole tensor has too many to label."""
    down, across = _down_and_across(tensor.dims)
    cuts = {dim: cut_points(tensor.boxes, dim, tensor.shape[dim]) for dim in tensor.dims}
    thinnest = ((down, room.height / (SMALL_LINE + 2)), (across, room.width / 20))
    if all(dim is None or len(cuts[dim]) - 1 <= most for dim, most in thinnest):
        return None
    sizes = list(tensor.shape)
    for dim, points in cuts.items():
        shown = 2 if dim == across and down is not None else 8
        sizes[dim] = int(points[: shown + 1][-1])
    return Slab("its start, enlarged", (0,) * len(sizes), tuple(sizes))


def _slab(tensor: ShardMap, palette: Palette, slab: Slab, room: Room) -> tuple[Drawing, list[int]]:
    """One slab's picture, and the boxes that got a label."""
    drawing = Drawing()
    numbers, parts = clip(tensor.boxes, slab.offsets, slab.sizes)
    view = project(slab, tensor.dims, parts, room)
    mark_offsets(drawing, view, parts)
    rects, lost = view.rects(parts), tensor.lost[numbers]
    certain = (owners(tensor)[numbers] == tensor.writers[numbers]) & ~lost
    fills = []
    for number, is_certain in zip(numbers.tolist(), certain.tolist(), strict=True):
        fills.append(palette.colors[number] if is_certain else tint(palette.colors[number]))
    if palette.meaning and len(rects) > MOST_RANK_COLORED:
        drawing.boxes(rects, fills, SEAMLESS)
    elif not _fill(drawing, rects, fills) and slab.label:
        slab = slab._replace(label=f"{slab.label} (grey: too thin)")
    title = elided(slab.label, view.area.width + 20, SMALL, bold=True)
    drawing.text(view.area.x, 0, title, color=INK, bold=True)
    drawing.boxes(widened(rects[lost]), "none", LOST)
    _mark_faults(drawing, tensor, slab, view)
    labelled = []
    for at in _roomy(rects):
        number, fill = int(numbers[at]), fills[at]
        backing = fill if lost[at] or len(tensor.overlaps) else None
        if drawing.label_box(
            Rect(*rects[at]), _wordings(tensor, number), text_color(fill), backing
        ):
            labelled.append(number)
    return drawing, labelled


def _fill(drawing: Drawing, rects: Floats, fills: list[str]) -> bool:
    """Paint the boxes, and thicken thin ones. False if too many were thin, and so are grey."""
    thickness, colors = rects[:, 2:].min(axis=1), np.array(fills, str)
    thin = thickness < _THINNEST_STRIPE
    edge = Style(PAPER, min(1.0, thickness[~thin].min(initial=8) / 8))
    drawing.boxes(rects[~thin], colors[~thin].tolist(), edge)
    few = bool(thin.sum() <= _MOST_THICKENED)
    drawing.boxes(widened(rects[thin]), colors[thin].tolist() if few else UNKNOWN_COLOR)
    return few


def _mark_faults(drawing: Drawing, tensor: ShardMap, slab: Slab, view: Projection) -> None:
    for boxes, fill, style, word in (
        (tensor.gaps, PAPER, LOST, "not stored"),
        (tensor.overlaps, "none", CLASH, "overlap"),
    ):
        faults = view.rects(clip(boxes, slab.offsets, slab.sizes)[1])
        drawing.boxes(widened(faults), fill, style)
        for rect in faults[_roomy(faults)]:
            drawing.label_box(Rect(*rect), [[word]], DAMAGE_COLOR, PAPER)


def _roomy(rects: Floats) -> Ints:
    """The rectangles that have room for a label. None of them, if there are too many."""
    roomy = np.flatnonzero((rects[:, 2] > SMALL) & (rects[:, 3] >= SMALL_LINE))
    return roomy if len(roomy) <= _MOST_LABELS else roomy[:0]


def _wordings(tensor: ShardMap, number: int) -> Iterator[list[str]]:
    """What to write in a box, fullest first."""
    held = tensor.holders
    holds = (held.boxes == number) & (held.ranks >= 0)
    wrote = held.ranks[holds & held.wrote].tolist()
    copies = held.ranks[holds & ~held.wrote].tolist()
    where = [region(*tensor.boxes.box(number))] if tensor.shape else []
    if not wrote:
        if copies:
            yield [f"rank {copies[0]}?", *where]
            yield [f"{copies[0]}?"]
        yield ["rank unknown", *where]
        yield where or ["?"]
        return
    name = f"rank {wrote[0]}" if len(wrote) == 1 else f"ranks {number_runs(wrote, 3)}"
    if tensor.lost[number]:
        name += ": lost"
    if copies:
        yield [name, *where, f"presumably also {number_runs(copies, 4)}"]
        yield [name, *where, f"also {number_runs(copies, 3)}?"]
    yield [name, *where]
    yield [name, *" ".join(where).split()]  # a line for each dimension
    yield ["  ".join([name, *where])]
    yield [name]
    yield [str(tensor.writers[number])]


def _captions(tensor: ShardMap, unnamed: Ints) -> Iterator[str]:
    """Say in words what the picture has no room for."""
    if tensor.slab_count > _MOST_SLABS:
        yield (
            f"These are the first {_MOST_SLABS} of {tensor.slab_count:,} slabs. "
            "Choose other dimensions with dims=."
        )
    if len(unnamed):
        few = len(unnamed) <= _MOST_LISTED
        listed = [_described(tensor, n) for n in (unnamed if few else unnamed[[0, 1, -1]])]
        if not few:
            listed.insert(2, "…")
        yield f"{counted(len(unnamed), 'shard')} without a label: {'; '.join(listed)}."
    empty = tensor.boxes.numel == 0
    if empty.any():
        held = tensor.holders
        writers = held.ranks[np.append(empty, False)[held.boxes] & held.wrote & (held.ranks >= 0)]
        whose = f", written by {rank_list(writers)}" if len(writers) else ""
        yield f"{counted(int(empty.sum()), 'empty shard')}{whose}."


def _described(tensor: ShardMap, number: int) -> str:
    where, writer = region(*tensor.boxes.box(number)), tensor.writers[number]
    return f"rank {writer} {where}" if writer >= 0 else where
