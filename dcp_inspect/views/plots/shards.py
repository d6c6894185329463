"""A tensor cut into its stored boxes, each in the colour of the rank that wrote it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from dcp_inspect.analysis.scene import Slab, TensorScene, cut_points
from dcp_inspect.geometry.boxes import Boxes, Ints, clip
from dcp_inspect.views.colors import DAMAGE_COLOR, rank_color, text_color, tint
from dcp_inspect.views.plots.drawing import (
    CLASH,
    FAINT_INK,
    HOLLOW,
    INK,
    LOST,
    PAPER,
    SMALL,
    SMALL_LINE,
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
from dcp_inspect.views.plots.text import elided, text_width
from dcp_inspect.wording import counted, number_runs, rank_list, region

_MOST_SLABS = 12
_MOST_LABELS = 256
_MOST_LISTED = 4
_ROOMY_BOX = Room(100.0, 50.0)
_STRIP_HEIGHT = 60.0


class _Projection(NamedTuple):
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


def owners(scene: TensorScene) -> Ints:
    """Whose colour each box has: its writer's or, if that is unknown, its first holder's."""
    held = scene.holders
    first_holder = np.full(len(scene.boxes) + 1, -1, np.int64)
    first_holder[held.boxes[::-1]] = held.ranks[::-1]
    return np.where(scene.writers >= 0, scene.writers, first_holder[:-1])


def shards_panel(scene: TensorScene, room: Room) -> Drawing:
    if 0 in scene.shape:
        picture = Drawing()
        box = Rect(0, 0, *_ROOMY_BOX)
        picture.boxes(box, PAPER, HOLLOW)
        picture.label_box(box, [["no elements"]], FAINT_INK)
        return picture
    slabs = list(islice(scene.slabs(), _MOST_SLABS))
    per_row = ceil(sqrt(len(slabs))) if len(scene.dims) == 2 else 1
    each = Room(room.width / per_row - 8, room.height / ceil(len(slabs) / per_row) - 8)
    named = np.zeros(len(scene.boxes), bool)
    tiles = []
    for slab in slabs:
        tile, labelled = _slab(scene, slab, each)
        tiles.append(tile)
        named[labelled] = True
    picture = tiled(tiles, per_row, 8)
    unnamed = np.flatnonzero(~named & (scene.boxes.numel > 0))
    width = max(picture.width, 220)
    return stacked([picture, *(paragraph(text, width) for text in _captions(scene, unnamed))], 4)


def _slab(scene: TensorScene, slab: Slab, room: Room) -> tuple[Drawing, list[int]]:
    """One slab's picture, and the boxes that got a label."""
    drawing = Drawing()
    view = _project(scene, room, top=SMALL_LINE + 2 if slab.label else 0)
    if slab.label:
        title = elided(slab.label, view.area.width, SMALL, bold=True)
        drawing.text(view.area.x, 0, title, color=INK, bold=True)
    numbers, parts = clip(scene.boxes, slab.offsets, slab.sizes)
    rects = view.rects(parts)
    _mark_offsets(drawing, view, parts)
    fills = [
        rank_color(owner) if owner == writer else tint(rank_color(owner))
        for owner, writer in zip(owners(scene)[numbers], scene.writers[numbers], strict=True)
    ]
    crowded = len(rects) and np.median(rects[:, 2:].min(axis=1)) < 4
    drawing.boxes(rects, fills, Style("none" if crowded else PAPER, 1.0))
    drawing.boxes(widened(rects[scene.lost[numbers]]), "none", LOST)
    for boxes, fill, style, word in (
        (scene.gaps, PAPER, LOST, "not stored"),
        (scene.overlaps, "none", CLASH, "overlap"),
    ):
        faults = view.rects(clip(boxes, slab.offsets, slab.sizes)[1])
        drawing.boxes(widened(faults), fill, style)
        for rect in faults[_roomy(faults)]:
            drawing.label_box(Rect(*rect), [[word]], DAMAGE_COLOR, PAPER)
    labelled = []
    for at in _roomy(rects):
        number, fill = int(numbers[at]), fills[at]
        backing = fill if scene.lost[number] or len(scene.overlaps) else None
        if drawing.label_box(Rect(*rects[at]), _wordings(scene, number), text_color(fill), backing):
            labelled.append(number)
    return drawing, labelled


def _roomy(rects: Floats) -> Ints:
    roomy = np.flatnonzero((rects[:, 2] > SMALL) & (rects[:, 3] >= SMALL_LINE))
    return roomy if len(roomy) <= _MOST_LABELS else roomy[:0]


def _project(scene: TensorScene, room: Room, top: float) -> _Projection:
    down, across = (None, None, *scene.dims)[-2:]
    if across is None:
        return _Projection(Rect(0, top, _ROOMY_BOX.width, _STRIP_HEIGHT), scene.shape, None, None)
    overhang = text_width(str(scene.shape[across]), SMALL) / 2
    left = 4.0 if down is None else SMALL_LINE + text_width(str(scene.shape[down]), SMALL) + 8
    top += 2 * SMALL_LINE + TICK_LENGTH + 1

    def pieces(dim: int) -> int:
        return len(cut_points(scene.boxes, dim, scene.shape[dim])) - 1

    width = min(room.width - left - overhang, max(pieces(across), 2.4) * _ROOMY_BOX.width)
    height = _STRIP_HEIGHT
    if down is not None:
        height = min(room.height - top, max(pieces(down), 3) * _ROOMY_BOX.height)
    return _Projection(Rect(left, top, max(width, 50), max(height, 36)), scene.shape, across, down)


def _mark_offsets(drawing: Drawing, view: _Projection, boxes: Boxes) -> None:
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


def _wordings(scene: TensorScene, number: int) -> Iterator[list[str]]:
    """What to write in a box, fullest first."""
    held = scene.holders
    holds = (held.boxes == number) & (held.ranks >= 0)
    wrote, copies = (
        held.ranks[holds & held.wrote].tolist(),
        held.ranks[holds & ~held.wrote].tolist(),
    )
    where = [region(*scene.boxes.box(number))] if scene.shape else []
    if not wrote:
        yield from ([f"rank {copies[0]}?", *where], [f"{copies[0]}?"]) if copies else ()
        yield from (["rank unknown", *where], where or ["?"])
        return
    name = f"rank {wrote[0]}" if len(wrote) == 1 else f"ranks {number_runs(wrote, 3)}"
    if scene.lost[number]:
        name += ": lost"
    if copies:
        yield [name, *where, f"presumably also {number_runs(copies, 4)}"]
        yield [name, *where, f"also {number_runs(copies, 3)}?"]
    yield from ([name, *where], ["  ".join([name, *where])], [name], [str(scene.writers[number])])


def _captions(scene: TensorScene, unnamed: Ints) -> Iterator[str]:
    """Say in words what the picture has no room for."""
    if scene.slab_count > _MOST_SLABS:
        yield (
            f"These are the first {_MOST_SLABS} of {scene.slab_count:,} slabs. "
            "Choose other dimensions with dims=."
        )
    if len(unnamed):
        few = len(unnamed) <= _MOST_LISTED
        listed = [_described(scene, n) for n in (unnamed if few else unnamed[[0, 1, -1]])]
        if not few:
            listed.insert(2, "…")
        yield f"{counted(len(unnamed), 'shard')} without a label: {'; '.join(listed)}."
    empty = scene.boxes.numel == 0
    if empty.any():
        held = scene.holders
        writers = held.ranks[np.append(empty, False)[held.boxes] & held.wrote & (held.ranks >= 0)]
        whose = f", written by {rank_list(writers)}" if len(writers) else ""
        yield f"{counted(int(empty.sum()), 'empty shard')}{whose}."


def _described(scene: TensorScene, number: int) -> str:
    where, writer = region(*scene.boxes.box(number)), scene.writers[number]
    return f"rank {writer} {where}" if writer >= 0 else where
