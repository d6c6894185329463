"""Rectangles and labels placed in points, from the top left. Only labels that fit are placed.

The plots in `catalog/plots` lay themselves out as a `Drawing`, and `figure.py` paints that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.display.colors import DAMAGE_COLOR, FAINT_INK, INK, RULE
from dcp_inspect.display.text import BODY, LINE_HEIGHT, SMALL, SMALL_LINE, text_width, wrapped

TICK_LENGTH = 3.0

Floats = NDArray[np.float64]


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    def meets(self, other: Rect) -> bool:
        return (
            self.x < other.x + other.width
            and other.x < self.x + self.width
            and self.y < other.y + other.height
            and other.y < self.y + self.height
        )


class Room(NamedTuple):
    """The space that a panel aims to fill."""

    width: float
    height: float


class Style(NamedTuple):
    edge: str = "none"
    line_width: float = 0.8
    dashed: bool = False
    hatch: str | None = None


PLAIN = Style()
PRESUMED = Style(FAINT_INK, dashed=True)
HOLLOW = Style(RULE)
LOST = Style(DAMAGE_COLOR, 1.2, hatch="////")
CLASH = Style(INK, 1.2, hatch="xxxx")


class Shapes(NamedTuple):
    rects: Floats  # (count, 4): x, y, width, height
    fills: str | Sequence[str]
    style: Style


class Label(NamedTuple):
    """One line of text, and the space that is kept for it."""

    space: Rect
    text: str
    size: float
    color: str
    bold: bool
    align: float  # 0: from the left of its space, 0.5: centred, 1: up to the right
    upright: bool


class Swatch(NamedTuple):
    text: str
    fill: str
    style: Style = PLAIN


@dataclass
class Drawing:
    """Shapes and labels. Its width and height grow to hold whatever is added."""

    shapes: list[Shapes] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    width: float = 0.0
    height: float = 0.0

    def boxes(self, rects: Any, fills: str | Sequence[str], style: Style = PLAIN) -> None:
        table = np.asarray(rects, np.float64).reshape(-1, 4)
        if len(table):
            self.shapes.append(Shapes(table, fills, style))
            far_corners = table[:, :2] + table[:, 2:]
            self._grow(*far_corners.max(axis=0))

    def text(
        self,
        x: float,
        y: float,
        text: str,
        size: float = SMALL,
        color: str = FAINT_INK,
        *,
        align: float = 0.0,
        bold: bool = False,
    ) -> None:
        """One line of drawable text, whose top is at `y`."""
        width = text_width(text, size, bold)
        space = Rect(x - align * width, y, width, size * LINE_HEIGHT)
        self._put(Label(space, text, size, color, bold, align, True))

    def side_text(self, x: float, middle: float, text: str) -> None:
        """One line that reads upwards."""
        length = text_width(text, SMALL)
        space = Rect(x, max(middle - length / 2, 0), SMALL_LINE, length)
        self._put(Label(space, text, SMALL, FAINT_INK, False, 0.5, False))

    def label_box(
        self,
        box: Rect,
        wordings: Iterable[Sequence[str]],
        color: str,
        backing: str | None = None,
        first_sizes: Sequence[float] = (BODY, SMALL),
    ) -> bool:
        """Centre in a box the first wording that fits it and covers no other label."""
        for lines in wordings:
            for size in first_sizes:
                sizes = [size, *[SMALL] * (len(lines) - 1)]
                width = max(map(text_width, lines, sizes))
                height = LINE_HEIGHT * sum(sizes)
                x, y = box.x + box.width / 2, box.y + (box.height - height) / 2
                space = Rect(x - width / 2, y, width, height)
                if width + 3 > box.width or height > box.height or not self._is_free(space):
                    continue
                if backing:
                    self.boxes(space, backing)
                for line, line_size in zip(lines, sizes, strict=True):
                    self.text(x, y, line, line_size, color, align=0.5)
                    y += line_size * LINE_HEIGHT
                return True
        return False

    def ticks_across(self, y: float, ticks: Sequence[tuple[float, str]], mark: bool = True) -> None:
        """Labels above `y` at the given x, thinned evenly until they fit."""
        outermost = [*ticks[:1], *ticks[-2:]]  # the numbers grow, so one of these is the widest
        widest = max((text_width(text, SMALL) for _, text in outermost), default=0)
        bottom = y - TICK_LENGTH if mark else y
        for x, text in _thinned(ticks, widest + 6):
            self.text(x, bottom - SMALL_LINE, text, align=0.5)
            if mark:
                self.boxes([x - 0.3, y - TICK_LENGTH, 0.6, TICK_LENGTH], FAINT_INK)

    def ticks_down(self, x: float, ticks: Sequence[tuple[float, str]], mark: bool = True) -> None:
        """Labels to the left of `x` at the given y, thinned evenly until they fit."""
        for y, text in _thinned(ticks, SMALL_LINE + 1):
            self.text(x - TICK_LENGTH - 1, y - SMALL_LINE / 2, text, align=1)
            if mark:
                self.boxes([x - TICK_LENGTH, y - 0.3, TICK_LENGTH, 0.6], FAINT_INK)

    def add(self, other: Drawing, x: float, y: float) -> None:
        for shapes in other.shapes:
            self.shapes.append(shapes._replace(rects=shapes.rects + np.array([x, y, 0, 0])))
        for label in other.labels:
            space = label.space._replace(x=label.space.x + x, y=label.space.y + y)
            self.labels.append(label._replace(space=space))
        self._grow(x + other.width, y + other.height)

    def _is_free(self, space: Rect) -> bool:
        return not any(space.meets(label.space) for label in self.labels)

    def _put(self, label: Label) -> None:
        if label.text:
            self.labels.append(label)
            self._grow(label.space.x + label.space.width, label.space.y + label.space.height)

    def _grow(self, right: float, bottom: float) -> None:
        self.width, self.height = max(self.width, float(right)), max(self.height, float(bottom))


def _thinned(ticks: Sequence[tuple[float, str]], spacing: float) -> list[tuple[float, str]]:
    """Both ends, and between them every 2nd, 4th or 8th tick, as often as there is room."""
    if not ticks:
        return []
    start, end = ticks[0][0], ticks[-1][0]
    intervals = len(ticks) - 1
    stride = 1
    while stride <= intervals and (end - start) * stride < spacing * intervals:
        stride *= 2
    kept = [ticks[0]]
    for tick in ticks[stride:-1:stride]:
        if kept[-1][0] + spacing <= tick[0] <= end - spacing:
            kept.append(tick)
    return [*kept, ticks[-1]] if end - kept[-1][0] >= spacing else kept


def paragraph(
    text: str,
    width: float,
    size: float = SMALL,
    color: str = FAINT_INK,
    bold: bool = False,
    most: int = 6,
) -> Drawing:
    """Any text, on at most `most` lines."""
    drawing = Drawing()
    for line in wrapped(text, width, size, bold, most):
        drawing.text(0, drawing.height, line, size, color, bold=bold)
    return drawing


def stacked(parts: Iterable[Drawing], gap: float = 3.0) -> Drawing:
    drawing = Drawing()
    for part in parts:
        if part.height:
            top = drawing.height + gap if drawing.height else 0
            drawing.add(part, 0, top)
    return drawing


def headed(heading: str, drawing: Drawing) -> Drawing:
    return stacked([paragraph(heading, 300, BODY, FAINT_INK, bold=True), drawing], 4)


def tiled(tiles: Sequence[Drawing], per_row: int, gap: float) -> Drawing:
    drawing = Drawing()
    width = max(tile.width for tile in tiles) + gap
    height = max(tile.height for tile in tiles) + gap
    for number, tile in enumerate(tiles):
        row, column = divmod(number, per_row)
        drawing.add(tile, column * width, row * height)
    return drawing


def legend(swatches: Iterable[Swatch], width: float) -> Drawing:
    drawing = Drawing()
    x = y = 0.0
    for swatch in swatches:
        needed = 18 + text_width(swatch.text, SMALL)
        if x and x + needed > width:
            x, y = 0.0, y + SMALL_LINE + 3
        drawing.boxes([x + 1, y + 1, 13, SMALL_LINE - 2], swatch.fill, swatch.style)
        drawing.text(x + 18, y, swatch.text, color=INK)
        x += needed + 10
    return drawing


def widened(rects: Floats, least: float = 2.0) -> Floats:
    """Grow thin rectangles around their middles, so that one lost row of 128,000 can be seen."""
    sizes = np.maximum(rects[:, 2:], least)
    return np.hstack([rects[:, :2] - (sizes - rects[:, 2:]) / 2, sizes])
