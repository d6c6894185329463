"""Pictures of a load plan: the old layout over the new, and the traffic between ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from dcp_inspect.catalog.load_plan import Resharding, Traffic
from dcp_inspect.catalog.plots.projection import ROOMY_BOX, Projection, mark_offsets, project
from dcp_inspect.catalog.shard_map import Slab, default_dims
from dcp_inspect.display.colors import rank_color, text_color, tint
from dcp_inspect.display.drawing import (
    BODY,
    FAINT_INK,
    HOLLOW,
    INK,
    PAPER,
    SMALL,
    SMALL_LINE,
    Drawing,
    Floats,
    Rect,
    Room,
    Style,
    Swatch,
    paragraph,
    stacked,
)
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import text_width
from dcp_inspect.geometry.boxes import Boxes, Ints, clip
from dcp_inspect.geometry.placements import format_placements
from dcp_inspect.wording import byte_size, counted, number_runs, shape_text

_LAYOUT_ROOM = Room(320.0, 280.0)
_TRAFFIC_ROOM = Room(440.0, 340.0)
_LARGEST_CELL = Room(64.0, 36.0)
_SCALE_WIDTH = 70.0
_SHADES = 64
_MOST_LABELS = 128
_OLD_EDGE = Style(INK, 1.0)


def layout_figure(move: Resharding) -> Figure:
    tensor, plan = move.plan.tensor, move.plan
    old, new = tensor.chunks, move.wanted
    both = Boxes(np.vstack([old.offsets, new.offsets]), np.vstack([old.sizes, new.sizes]))
    dims = default_dims(tensor.shape, both)
    view = project(Slab("", (0,) * old.ndim, tensor.shape), dims, both, _LAYOUT_ROOM)
    drawings = {
        "Saved, by writer": _panel(view, old, move.writers),
        "Loaded, under the saved chunks": _panel(view, new, move.mesh.ranks.ravel(), outlined=old),
    }
    panels = [
        stacked([paragraph(heading, 300, BODY, FAINT_INK, bold=True), drawing], 4)
        for heading, drawing in drawings.items()
    ]
    needed, read = byte_size(plan.bytes_needed.sum()), byte_size(plan.bytes_read.sum())
    facts = [
        f"{shape_text(tensor.shape)} · from {counted(len(old), 'chunk')} to "
        f"[{', '.join(format_placements(plan.placements))}] on a mesh of {move.mesh}",
        f"{read} in {counted(int(plan.reads.counts.sum()), 'read')}, for the {needed} needed",
    ]
    swatches = [Swatch("a saved chunk", PAPER, _OLD_EDGE)]
    warnings = ["These placements scatter a rank's elements; torch would load wrong data."]
    notes = list(_layout_notes(move, dims))
    return render(Plot(tensor.key, facts, panels, swatches, warnings * plan.is_scattered, notes))


def _in_view(view: Projection, boxes: Boxes) -> tuple[Ints, Boxes]:
    """At index 0 of the dimensions that are not drawn."""
    sizes = [n if dim in (view.down, view.across) else 1 for dim, n in enumerate(view.shape)]
    return clip(boxes, [0] * len(sizes), sizes)


def _panel(view: Projection, boxes: Boxes, ranks: Ints, outlined: Boxes | None = None) -> Drawing:
    drawing = Drawing()
    if 0 in view.shape:
        drawing.boxes(box := Rect(0, 0, *ROOMY_BOX), PAPER, HOLLOW)
        drawing.label_box(box, [["no elements"]], FAINT_INK)
        return drawing
    drawing.boxes(view.area, PAPER, HOLLOW)
    rows, parts = _in_view(view, boxes)
    holders: dict[object, list[int]] = {}
    for part, rank in zip(parts, ranks[rows].tolist(), strict=True):
        holders.setdefault(part, []).append(rank)
    parts = parts[parts.distinct()]
    rects, fills = view.rects(parts), [rank_color(min(held)) for held in holders.values()]
    if outlined is not None:
        fills = [tint(fill, 0.6) for fill in fills]  # so that outlines show on the dark colours
    drawing.boxes(rects, fills, Style(PAPER if _thickness(rects) > 4 else "none", 1.0))
    if outlined is not None:
        _outline(drawing, view.rects(_in_view(view, outlined)[1]))
    mark_offsets(drawing, view, parts)
    if len(rects) <= _MOST_LABELS:
        for rect, held, fill in zip(rects, holders.values(), fills, strict=True):
            drawing.label_box(Rect(*rect), _wordings(held), text_color(fill), fill)
    return drawing


def _thickness(rects: Floats) -> float:
    return float(np.median(rects[:, 2:].min(axis=1))) if len(rects) else 0.0


def _outline(drawing: Drawing, rects: Floats) -> None:
    """Lines thin out as the chunks do, or a thousand of them would black the picture out."""
    thickness = _thickness(rects)
    drawing.boxes(rects, "none", _OLD_EDGE if thickness > 8 else Style(INK, thickness / 10))


def _wordings(ranks: Sequence[int]) -> list[list[str]]:
    if min(ranks) < 0:
        return [["rank unknown"], ["?"]]
    if len(ranks) == 1:
        return [[f"rank {ranks[0]}"], [str(ranks[0])]]
    return [[f"ranks {number_runs(ranks, 4)}"], [number_runs(ranks, 3)], [f"{min(ranks)}…"]]


def _layout_notes(move: Resharding, dims: tuple[int, ...]) -> Iterator[str]:
    counts, ndim = move.plan.reads.counts, move.wanted.ndim
    fewest, most = int(counts.min()), int(counts.max())
    span = counted(most, "chunk") if fewest == most else f"{fewest:,} to {counted(most, 'chunk')}"
    yield f"A rank reads from every saved chunk that its box touches: here {span}."
    if ndim > len(dims):
        yield f"The picture shows [{', '.join(':' if d in dims else '0' for d in range(ndim))}]."


def traffic_figure(traffic: Traffic, ax: Axes | None = None) -> Figure:
    matrix, (saving_step, loading_step) = traffic
    savers = [*(str(row * saving_step) for row in range(len(matrix) - 1)), "unknown"]
    if len(matrix) > 1 and not matrix[-1].any():
        matrix, savers = matrix[:-1], savers[:-1]
    loaders = [str(column * loading_step) for column in range(matrix.shape[1])]
    drawing = _heat_map(matrix, savers, loaders, room_in(ax, _TRAFFIC_ROOM))
    facts = [f"{byte_size(matrix.sum())} are read. A white cell is a pair that exchanges nothing."]
    if traffic.steps != (1, 1):
        facts.append(f"A cell sums {saving_step} saving by {loading_step} loading ranks.")
    return render(Plot("Traffic from saving to loading ranks", facts, [drawing]), ax)


def _heat_map(matrix: Ints, savers: list[str], loaders: list[str], room: Room) -> Drawing:
    left = SMALL_LINE + 8 + max(text_width(name, SMALL) for name in savers[-2:])
    top = 2 * SMALL_LINE + 4
    width = min((room.width - left - _SCALE_WIDTH) / len(loaders), _LARGEST_CELL.width)
    height = min((room.height - top) / len(savers), _LARGEST_CELL.height)
    area, drawing = Rect(left, top, width * len(loaders), height * len(savers)), Drawing()
    rows, columns = np.nonzero(matrix)
    corners = (left + columns * width, top + rows * height)
    rects = np.column_stack(np.broadcast_arrays(*corners, width, height))
    shades = [to_hex(color) for color in colormaps["Blues"](np.linspace(0.2, 1, _SHADES))]
    counts, most = matrix[rows, columns].tolist(), int(matrix.max())
    fills = [shades[count * (_SHADES - 1) // most] for count in counts]
    drawing.boxes(rects, fills)
    drawing.boxes(area, "none", HOLLOW)
    if len(rects) <= _MOST_LABELS:
        for rect, count, fill in zip(rects, counts, fills, strict=True):
            drawing.label_box(Rect(*rect), [[byte_size(count)]], text_color(fill))
    drawing.ticks_across(top, [(left + (n + 0.5) * width, s) for n, s in enumerate(loaders)])
    drawing.ticks_down(left, [(top + (n + 0.5) * height, s) for n, s in enumerate(savers)])
    drawing.text(left + area.width / 2, 0, "loading rank", align=0.5)
    drawing.side_text(0, top + area.height / 2, "saving rank")
    drawing.add(_color_scale(shades, most, min(area.height, 140)), left + area.width + 14, top)
    return drawing


def _color_scale(shades: list[str], most: int, height: float) -> Drawing:
    drawing, step = Drawing(), height / len(shades)
    # Each band runs on under the next, which leaves no seams.
    bands = [[0, n * step, 10, height - n * step] for n in range(len(shades))]
    drawing.boxes(bands, shades[::-1])
    drawing.text(14, 0, byte_size(most))
    if height > 2 * SMALL_LINE:
        drawing.text(14, height - SMALL_LINE, "0")
    return drawing
