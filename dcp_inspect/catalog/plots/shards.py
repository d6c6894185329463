"""A tensor cut into its stored boxes, each in the colour of the rank that wrote it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from math import ceil, sqrt

import numpy as np

from dcp_inspect.catalog.plots.projection import ROOMY_BOX, Projection, mark_offsets, project
from dcp_inspect.catalog.shard_map import ShardMap, Slab, cut_points
from dcp_inspect.display.colors import DAMAGE_COLOR, UNKNOWN_COLOR, rank_color, text_color, tint
from dcp_inspect.display.drawing import (
    CLASH,
    FAINT_INK,
    HOLLOW,
    INK,
    LOST,
    PAPER,
    SMALL,
    SMALL_LINE,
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
from dcp_inspect.display.text import elided
from dcp_inspect.geometry.boxes import Ints, clip
from dcp_inspect.wording import counted, number_runs, rank_list, region

_MOST_SLABS = 12
_MOST_LABELS = 256
_MOST_LISTED = 4
_MOST_THICKENED = 32
_THINNEST_STRIPE = 1.5


def owners(scene: ShardMap) -> Ints:
    """Whose colour each box has: its writer's or, if that is unknown, its first holder's."""
    held = scene.holders
    first_holder = np.full(len(scene.boxes) + 1, -1, np.int64)
    first_holder[held.boxes[::-1]] = held.ranks[::-1]
    return np.where(scene.writers >= 0, scene.writers, first_holder[:-1])


def rank_fill(rank: int, solid: bool) -> str:
    """Pale for what is only presumed, and behind the hatching of what is lost."""
    return rank_color(rank) if solid else tint(rank_color(rank))


def shards_panel(scene: ShardMap, room: Room) -> Drawing:
    if 0 in scene.shape:
        picture = Drawing()
        box = Rect(0, 0, *ROOMY_BOX)
        picture.boxes(box, PAPER, HOLLOW)
        picture.label_box(box, [["no elements"]], FAINT_INK)
        return picture
    slabs = list(islice(scene.slabs(), _MOST_SLABS))
    if len(slabs) == 1 and (corner := _corner(scene, room)):
        slabs = [slabs[0]._replace(label="whole"), corner]
    per_row = ceil(sqrt(len(slabs))) if len(scene.dims) == 2 else 1
    each = Room(room.width / per_row - 8, room.height / ceil(len(slabs) / per_row) - 8)
    tiles, labelled = zip(*(_slab(scene, slab, each) for slab in slabs), strict=True)
    picture = tiled(tiles, per_row, 8)
    unnamed = np.setdiff1d(np.flatnonzero(scene.boxes.numel), [*chain(*labelled)]).astype(np.int64)
    width = max(picture.width, 220)
    return stacked([picture, *(paragraph(text, width) for text in _captions(scene, unnamed))], 4)


def _corner(scene: ShardMap, room: Room) -> Slab | None:
    """The first few shards, if the whole tensor has too many to label."""
    down, across = (None, None, *scene.dims)[-2:]
    cuts = {dim: cut_points(scene.boxes, dim, scene.shape[dim]) for dim in scene.dims}
    thinnest = ((down, room.height / (SMALL_LINE + 2)), (across, room.width / 20))
    if all(dim is None or len(cuts[dim]) - 1 <= most for dim, most in thinnest):
        return None
    sizes = list(scene.shape)
    for dim, points in cuts.items():
        sizes[dim] = int(points[: (3 if dim == across and down is not None else 9)][-1])
    return Slab("its start, enlarged", (0,) * len(sizes), tuple(sizes))


def _slab(scene: ShardMap, slab: Slab, room: Room) -> tuple[Drawing, list[int]]:
    """One slab's picture, and the boxes that got a label."""
    drawing = Drawing()
    numbers, parts = clip(scene.boxes, slab.offsets, slab.sizes)
    view = project(slab, scene.dims, parts, room)
    mark_offsets(drawing, view, parts)
    rects, lost = view.rects(parts), scene.lost[numbers]
    owner = owners(scene)[numbers]
    certain = (owner == scene.writers[numbers]) & ~lost
    fills = [rank_fill(*pair) for pair in zip(owner.tolist(), certain.tolist(), strict=True)]
    if not _fill(drawing, rects, fills) and slab.label:
        slab = slab._replace(label=f"{slab.label} (grey: too thin)")
    title = elided(slab.label, view.area.width + 20, SMALL, bold=True)
    drawing.text(view.area.x, 0, title, color=INK, bold=True)
    drawing.boxes(widened(rects[lost]), "none", LOST)
    _mark_faults(drawing, scene, slab, view)
    labelled = []
    for at in _roomy(rects):
        number, fill = int(numbers[at]), fills[at]
        backing = fill if lost[at] or len(scene.overlaps) else None
        if drawing.label_box(Rect(*rects[at]), _wordings(scene, number), text_color(fill), backing):
            labelled.append(number)
    return drawing, labelled


def _fill(drawing: Drawing, rects: Floats, fills: list[str]) -> bool:
    """A few thin boxes are thickened. Many would blur, so they are grey, and the result False."""
    thickness, colors = rects[:, 2:].min(axis=1), np.array(fills, str)
    thin = thickness < _THINNEST_STRIPE
    edge = Style(PAPER, min(1.0, thickness[~thin].min(initial=8) / 8))
    drawing.boxes(rects[~thin], colors[~thin].tolist(), edge)
    few = bool(thin.sum() <= _MOST_THICKENED)
    drawing.boxes(widened(rects[thin]), colors[thin].tolist() if few else UNKNOWN_COLOR)
    return few


def _mark_faults(drawing: Drawing, scene: ShardMap, slab: Slab, view: Projection) -> None:
    for boxes, fill, style, word in (
        (scene.gaps, PAPER, LOST, "not stored"),
        (scene.overlaps, "none", CLASH, "overlap"),
    ):
        faults = view.rects(clip(boxes, slab.offsets, slab.sizes)[1])
        drawing.boxes(widened(faults), fill, style)
        for rect in faults[_roomy(faults)]:
            drawing.label_box(Rect(*rect), [[word]], DAMAGE_COLOR, PAPER)


def _roomy(rects: Floats) -> Ints:
    roomy = np.flatnonzero((rects[:, 2] > SMALL) & (rects[:, 3] >= SMALL_LINE))
    return roomy if len(roomy) <= _MOST_LABELS else roomy[:0]


def _wordings(scene: ShardMap, number: int) -> Iterator[list[str]]:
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
    yield from ([name, *where], [name, *" ".join(where).split()], ["  ".join([name, *where])])
    yield from ([name], [str(scene.writers[number])])


def _captions(scene: ShardMap, unnamed: Ints) -> Iterator[str]:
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


def _described(scene: ShardMap, number: int) -> str:
    where, writer = region(*scene.boxes.box(number)), scene.writers[number]
    return f"rank {writer} {where}" if writer >= 0 else where
