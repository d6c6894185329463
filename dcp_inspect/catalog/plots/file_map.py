"""Draws a file's bytes, wrapped into rows like text, with the item that each belongs to.

`choice.py` calls `file_figure` for `plot(file=...)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.display.abbreviating import Abbreviator
from dcp_inspect.display.colors import CONTENT_COLORS, INK, PAPER, text_color, tint
from dcp_inspect.display.drawing import (
    CLASH,
    HOLLOW,
    LOST,
    Drawing,
    Floats,
    Rect,
    Room,
    Style,
    Swatch,
    widened,
)
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import SMALL, elided, text_width
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import IN_SAFETENSORS
from dcp_inspect.geometry.boxes import Boxes, Ints, ceil_div, coverage, intersect
from dcp_inspect.wording import byte_size, counted, near_names, quoted, some

_ROW, _ROW_GAP = 26.0, 4.0
_ITEMS_IN_A_ROW = 3
_NARROWEST_LABEL = 40.0
_CHOSEN = Style(INK, 2.0)


@dataclass(frozen=True, eq=False)
class FileMap:
    """One file's items, in the order of their offsets."""

    name: str
    size: int | None  # None if the file is missing
    keys: tuple[str, ...]
    contents: tuple[str, ...]  # each item's role, or "objects"
    spans: Boxes
    unused: Boxes  # bytes of the file that belong to no item
    overlaps: Boxes
    places_known: bool  # False: the metadata gives only lengths, so the items are laid end to end

    @property
    def extent(self) -> int:
        return max(self.size or 0, int(self.spans.ends.max(initial=0)))


def file_map(inventory: Inventory, name: str) -> FileMap:
    index = inventory.index
    if name not in index.file_names:
        offered = near_names(name, index.file_names) or index.file_names
        raise UsageError(
            f"The metadata places no item in a file named {quoted(name)}. "
            f"Its data files include {some(offered, 3) or 'none'}; the `files` frame lists them."
        )
    rows = np.flatnonzero(index.file == index.file_names.index(name))
    rows = rows[np.argsort(index.file_offset[rows], kind="stable")]
    starts, lengths = index.file_offset[rows], index.file_length[rows]
    transforms = (index.transform_sets[n] for n in np.unique(index.transform[rows]))
    places_known = not any(IN_SAFETENSORS in transform for transform in transforms)
    if not places_known:
        starts = lengths.cumsum() - lengths
    spans = Boxes(starts[:, None], lengths[:, None])
    size = index.listing[name].size if name in index.listing else None
    keys = tuple(inventory.row_keys()[rows])
    contents = tuple(inventory.roles.get(key, "objects") for key in keys)
    unused, _ = coverage(spans, [0], [size or 0])
    _, overlaps = coverage(spans, [0], [int(spans.ends.max(initial=0))])
    return FileMap(name, size, keys, contents, spans, unused, overlaps, places_known)


def file_figure(
    inventory: Inventory, ax: Axes | None, key: str | None = None, file: str | None = None
) -> Figure:
    """Map `file`, or else the first file with an item of `key`. Those items stand out."""
    index = inventory.index
    names = index.file_names if key is None else [item.file for item in index.items(key)]
    name = file if file is not None else next(filter(None, names), None)
    if name is None:
        raise UsageError("The metadata names no file for this, so none can be mapped. Run check().")
    return _figure(file_map(inventory, str(name)), key, ax)


def _figure(file: FileMap, key: str | None, ax: Axes | None) -> Figure:
    room = room_in(ax, Room(620.0, 14 * (_ROW + _ROW_GAP)))
    count = min(int(room.height // (_ROW + _ROW_GAP)), ceil_div(len(file.keys), _ITEMS_IN_A_ROW))
    length = max(ceil_div(file.extent, max(count, 1)), 1)  # bytes in a row
    rows = Boxes.of((([start], [length]) for start in range(0, file.extent, length)), 1)
    left = text_width(f"{file.extent:,}", SMALL) + 6
    scale = (room.width - left) / length

    def wrap(spans: Boxes) -> tuple[Ints, Floats]:
        """Cut spans at the ends of rows. Gives each part's span, and its rectangle."""
        numbers, row, parts = intersect(spans, rows)
        x = left + (parts.offsets[:, 0] - row * length) * scale
        width = parts.sizes[:, 0] * scale
        return numbers, np.column_stack([x, row * (_ROW + _ROW_GAP), width, np.full(len(x), _ROW)])

    drawing = Drawing(width=room.width, height=_ROW)
    middles = np.arange(len(rows)) * (_ROW + _ROW_GAP) + _ROW / 2
    drawing.ticks_down(left, [(y, f"{n * length:,}") for n, y in enumerate(middles)], mark=False)
    items, rects = wrap(file.spans)
    chosen = np.array([file.keys[item] == key for item in items], bool)
    solid = (chosen | (key is None)) & (file.spans.ends[items, 0] <= (file.size or 0))
    colors = [CONTENT_COLORS[file.contents[item]] for item in items]
    fills = [c if is_solid else tint(c, 0.4) for c, is_solid in zip(colors, solid, strict=True)]
    crowded = len(rects) and np.median(rects[:, 2]) < 3
    drawing.boxes(rects, fills, Style("none" if crowded else PAPER))
    drawing.boxes(widened(rects[chosen]), "none", _CHOSEN)
    swatches = [Swatch(*entry) for entry in CONTENT_COLORS.items() if entry[0] in file.contents]
    for spans, swatch in _marked_spans(file):
        if spans.numel.any():
            drawing.boxes(widened(wrap(spans)[1]), swatch.fill, swatch.style)
            swatches.append(swatch)
    _name_items(drawing, file, items, rects, fills)
    notes = ["Rows read like text; the number before each is the offset of its first byte."]
    if not file.places_known:
        notes = ["The metadata gives only these items' lengths, so their order is not the file's."]
    plot = Plot(file.name, [*_facts(file, key)], [drawing], swatches, [*_faults(file)], notes)
    return render(plot, ax)


def _marked_spans(file: FileMap) -> Iterator[tuple[Boxes, Swatch]]:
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
    among = Abbreviator(file.keys)
    for item, at in widest.items():
        box, key = Rect(*rects[at]), file.keys[item]
        size = byte_size(int(file.spans.sizes[item, 0]))
        wordings = [[elided(key, box.width - 4, SMALL, among=among), size]]
        hatched = len(file.overlaps) or file.spans.ends[item, 0] > (file.size or 0)
        drawing.label_box(
            box, wordings, text_color(fills[at]), fills[at] if hatched else None, (SMALL,)
        )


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
