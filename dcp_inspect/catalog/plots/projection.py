"""One or two of a tensor's dimensions laid on the page, with the offsets of its cuts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dcp_inspect.catalog.shard_map import Slab, cut_points
from dcp_inspect.display.drawing import (
    SMALL,
    SMALL_LINE,
    TICK_LENGTH,
    Drawing,
    Floats,
    Rect,
    Room,
)
from dcp_inspect.display.text import text_width
from dcp_inspect.geometry.boxes import Boxes

ROOMY_BOX = Room(100.0, 50.0)
_STRIP_HEIGHT = 60.0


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


def project(slab: Slab, dims: tuple[int, ...], boxes: Boxes, room: Room) -> Projection:
    """Each side is as long as its cuts need, so the picture is not in the tensor's proportions."""
    down, across = (None, None, *dims)[-2:]
    shape = slab.sizes
    if across is None:
        return Projection(Rect(0, 0, ROOMY_BOX.width, _STRIP_HEIGHT), shape, None, None)
    overhang = text_width(str(shape[across]), SMALL) / 2
    left = 4.0 if down is None else SMALL_LINE + text_width(str(shape[down]), SMALL) + 8
    top = (3 if slab.label else 2) * SMALL_LINE + TICK_LENGTH + 2

    def pieces(dim: int) -> int:
        return len(cut_points(boxes, dim, shape[dim])) - 1

    width = min(room.width - left - overhang, max(pieces(across), 2.4) * ROOMY_BOX.width)
    height = _STRIP_HEIGHT
    if down is not None:
        height = min(room.height - top, max(pieces(down), 3) * ROOMY_BOX.height)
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
