"""A file's bytes, wrapped into rows like text, with the item that each belongs to."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcp_inspect.catalog.byte_counts import CONTENTS, FileMap
from dcp_inspect.catalog.plots.bars import CONTENT_COLORS, content_swatches
from dcp_inspect.display.colors import text_color, tint
from dcp_inspect.display.drawing import (
    CLASH,
    HOLLOW,
    INK,
    LOST,
    PAPER,
    SMALL,
    Drawing,
    Floats,
    Rect,
    Room,
    Style,
    Swatch,
    widened,
)
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import drawable, text_width
from dcp_inspect.geometry.boxes import Boxes, Ints, intersect
from dcp_inspect.wording import byte_size, counted, quoted

_ROW, _ROW_GAP = 26.0, 4.0
_ITEMS_IN_A_ROW = 3
_NARROWEST_LABEL = 40.0
_CHOSEN = Style(INK, 2.0)


def file_figure(file: FileMap, key: str | None = None, ax: Axes | None = None) -> Figure:
    """The items of `key` stand out."""
    room = room_in(ax, Room(620.0, 14 * (_ROW + _ROW_GAP)))
    count = min(int(room.height // (_ROW + _ROW_GAP)), -(-len(file.keys) // _ITEMS_IN_A_ROW))
    length = max(-(-file.extent // max(count, 1)), 1)
    rows = Boxes.of((([start], [length]) for start in range(0, file.extent, length)), 1)
    left = text_width(f"{file.extent:,}", SMALL) + 6
    scale = (room.width - left) / length

    def wrap(spans: Boxes) -> tuple[Ints, Floats]:
        numbers, row, parts = intersect(spans, rows)
        x, width = left + (parts.offsets[:, 0] - row * length) * scale, parts.sizes[:, 0] * scale
        return numbers, np.column_stack([x, row * (_ROW + _ROW_GAP), width, np.full(len(x), _ROW)])

    drawing = Drawing(width=room.width, height=_ROW)
    middles = np.arange(len(rows)) * (_ROW + _ROW_GAP) + _ROW / 2
    drawing.ticks_down(left, [(y, f"{n * length:,}") for n, y in enumerate(middles)], mark=False)
    items, rects = wrap(file.spans)
    chosen = np.array([file.keys[item] == key for item in items], bool)
    solid = (chosen | (key is None)) & (file.spans.ends[items, 0] <= (file.size or 0))
    fills = [
        CONTENT_COLORS[content] if is_solid else tint(CONTENT_COLORS[content], 0.4)
        for content, is_solid in zip(file.contents[items], solid, strict=True)
    ]
    crowded = len(rects) and np.median(rects[:, 2]) < 3
    drawing.boxes(rects, fills, Style("none" if crowded else PAPER))
    drawing.boxes(widened(rects[chosen]), "none", _CHOSEN)
    swatches = content_swatches(np.isin(range(len(CONTENTS)), file.contents))
    for spans, swatch in _remarkable(file):
        if spans.numel.any():
            drawing.boxes(widened(wrap(spans)[1]), swatch.fill, swatch.style)
            swatches.append(swatch)
    _name_items(drawing, file, items, rects, fills)
    notes = ["Rows read like text; the number before each is the offset of its first byte."]
    if not file.places_known:
        notes = ["The metadata gives only these items' lengths, so their order is not the file's."]
    plot = Plot(file.name, [*_facts(file, key)], [drawing], swatches, [*_faults(file)], notes)
    return render(plot, ax)


def _remarkable(file: FileMap) -> Iterator[tuple[Boxes, Swatch]]:
    size = file.size or 0
    yield file.unused, Swatch("in no item (a header, padding or leftovers)", PAPER, HOLLOW)
    yield file.overlaps, Swatch("claimed by several items", "none", CLASH)
    yield Boxes.of([([size], [file.extent - size])], 1), Swatch("missing", "none", LOST)


def _name_items(
    drawing: Drawing, file: FileMap, items: Ints, rects: Floats, fills: list[str]
) -> None:
    """Each item is named once, in the widest of its parts."""
    wide = np.flatnonzero(rects[:, 2] >= _NARROWEST_LABEL)
    widest = {int(items[at]): at for at in wide[np.argsort(rects[wide, 2])]}
    for item, at in widest.items():
        box, key = Rect(*rects[at]), file.keys[item]
        size = byte_size(int(file.spans.sizes[item, 0]))
        wordings = [[_ending(key, box.width - 4), size]]
        hatched = len(file.overlaps) or file.spans.ends[item, 0] > (file.size or 0)
        drawing.label_box(
            box, wordings, text_color(fills[at]), fills[at] if hatched else None, (SMALL,)
        )


def _ending(key: str, width: float) -> str:
    """Neighbours in a file share the start of their keys, so that is what is left out."""
    text = shown = drawable(key)
    while text and text_width(shown, SMALL) > width:
        text = text.partition(".")[2] if "." in text[:20] else text[max(len(text) // 8, 1) :]
        shown = f"…{text}"
    return shown


def _facts(file: FileMap, key: str | None) -> Iterator[str]:
    size = "missing" if file.size is None else byte_size(file.size)
    yield f"{size} · {counted(len(file.keys), 'item')}"
    if key is not None:
        yield f"Outlined: {counted(file.keys.count(key), 'item')} of {quoted(key)}"


def _faults(file: FileMap) -> Iterator[str]:
    cut = int((file.spans.ends[:, 0] > (file.size or 0)).sum())
    if file.size is None:
        yield "The file is not there, so all of these items are lost."
    elif cut:
        short = counted(file.extent - file.size, "byte")
        yield f"The file is {short} short, which cuts off {counted(cut, 'item')}."
    if len(file.overlaps):
        yield f"Several items claim the same {byte_size(int(file.overlaps.numel.sum()))}."
