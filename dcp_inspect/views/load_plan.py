"""Pictures of a load plan: the old layout over the new, and the traffic between ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from dcp_inspect.analysis.load_plan import Resharding, Traffic
from dcp_inspect.geometry.boxes import Boxes, Ints, clip
from dcp_inspect.geometry.placements import format_placements
from dcp_inspect.views.colors import rank_color, text_color, tint
from dcp_inspect.views.plots.drawing import (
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
from dcp_inspect.views.plots.figure import Plot, new_figure, render
from dcp_inspect.views.plots.text import text_width
from dcp_inspect.wording import byte_size, counted, number_runs, shape_text

_PICTURE = Room(270.0, 240.0)
_STRIP_HEIGHT = 60.0
_MOST_LABELS = 128
_MOST_LABELLED_RANKS = 8
_OLD_EDGE = Style(INK, 1.0)


class _Plane(NamedTuple):
    """The one or two dimensions that are drawn, at index 0 of the others."""

    shape: tuple[int, ...]
    dims: tuple[int, ...]
    area: Rect

    def cut(self, boxes: Boxes) -> tuple[Ints, Boxes]:
        sizes = [n if dim in self.dims else 1 for dim, n in enumerate(self.shape)]
        return clip(boxes, [0] * len(sizes), sizes)

    def rects(self, boxes: Boxes) -> Floats:
        rects = np.tile(np.array(self.area, np.float64), (len(boxes), 1))
        for side, dim in enumerate(reversed(self.dims)):
            scale = self.area[2 + side] / self.shape[dim]
            rects[:, side] += scale * boxes.offsets[:, dim]
            rects[:, 2 + side] = scale * boxes.sizes[:, dim]
        return rects


def layout_figure(move: Resharding) -> Figure:
    tensor, plan = move.plan.tensor, move.plan
    plane = _plane(tensor.shape, tensor.chunks, move.wanted)
    old = _panel(plane, tensor.chunks, move.writers)
    new = _panel(plane, move.wanted, move.mesh.ranks.ravel(), outlined=tensor.chunks)
    panels = [
        stacked([paragraph(heading, 300, BODY, FAINT_INK, bold=True), drawing], 4)
        for heading, drawing in (("Saved, by writer", old), ("Loaded, under the saved chunks", new))
    ]
    needed, read = byte_size(plan.bytes_needed.sum()), byte_size(plan.bytes_read.sum())
    facts = [
        f"{shape_text(tensor.shape)} · from {counted(len(tensor.chunks), 'chunk')} to "
        f"[{', '.join(format_placements(plan.placements))}] on a mesh of {move.mesh}",
        f"{counted(int(plan.reads.counts.sum()), 'read')} take {read} for the {needed} needed",
    ]
    swatches = [Swatch("a saved chunk", PAPER, _OLD_EDGE)]
    warnings = ["These placements scatter a rank's elements; torch would load wrong data."]
    notes = list(_notes(plane, move))
    return render(Plot(tensor.key, facts, panels, swatches, warnings * plan.is_scattered, notes))


def _plane(shape: tuple[int, ...], old: Boxes, new: Boxes) -> _Plane:
    """The dimensions that are cut the most, and among equals the last."""
    starts = np.vstack([old.offsets, new.offsets])
    by_cuts = sorted(range(len(shape)), key=lambda dim: len(np.unique(starts[:, dim])))
    dims = tuple(sorted(by_cuts[-2:]))
    left = SMALL_LINE + 8 + text_width(str(max(shape, default=0)), SMALL)
    height = _PICTURE.height if len(dims) == 2 else _STRIP_HEIGHT
    return _Plane(shape, dims, Rect(left, 2 * SMALL_LINE + 4, _PICTURE.width, height))


def _panel(plane: _Plane, boxes: Boxes, ranks: Ints, outlined: Boxes | None = None) -> Drawing:
    drawing = Drawing()
    drawing.boxes(plane.area, PAPER, HOLLOW)
    if 0 in plane.shape:
        drawing.label_box(plane.area, [["no elements"]], FAINT_INK)
        return drawing
    rows, parts = plane.cut(boxes)
    holders: dict[object, list[int]] = {}
    for part, rank in zip(parts, ranks[rows].tolist(), strict=True):
        holders.setdefault(part, []).append(rank)
    parts = parts[parts.distinct()]
    rects, fills = plane.rects(parts), [rank_color(min(held)) for held in holders.values()]
    if outlined is not None:
        fills = [tint(fill, 0.6) for fill in fills]  # so that outlines show on the dark colours
    drawing.boxes(rects, fills, Style(PAPER if _thinnest(rects) > 4 else "none", 1.0))
    if outlined is not None:
        _outline(drawing, plane.rects(plane.cut(outlined)[1]))
    _mark_edges(drawing, plane, parts)
    if len(rects) <= _MOST_LABELS:
        for rect, held, fill in zip(rects, holders.values(), fills, strict=True):
            drawing.label_box(Rect(*rect), _wordings(held), text_color(fill), fill)
    return drawing


def _thinnest(rects: Floats) -> float:
    return float(np.median(rects[:, 2:].min(axis=1))) if len(rects) else 0.0


def _outline(drawing: Drawing, rects: Floats) -> None:
    """Lines thin out as the chunks do, or a thousand of them would black the picture out."""
    thinnest = _thinnest(rects)
    drawing.boxes(rects, "none", _OLD_EDGE if thinnest > 8 else Style(INK, thinnest / 10))


def _wordings(ranks: Sequence[int]) -> list[list[str]]:
    if min(ranks) < 0:
        return [["rank unknown"], ["?"]]
    if len(ranks) == 1:
        return [[f"rank {ranks[0]}"], [str(ranks[0])]]
    return [[f"ranks {number_runs(ranks, 4)}"], [number_runs(ranks, 3)], [f"{min(ranks)}…"]]


def _mark_edges(drawing: Drawing, plane: _Plane, boxes: Boxes) -> None:
    area = plane.area
    for side, dim in enumerate(reversed(plane.dims)):
        edges = np.unique([0, *boxes.offsets[:, dim], plane.shape[dim]]).tolist()
        ticks = [(area[side] + area[2 + side] * e / plane.shape[dim], str(e)) for e in edges]
        if side == 0:
            drawing.ticks_across(area.y, ticks)
            drawing.text(area.x + area.width / 2, 0, f"dim {dim}", align=0.5)
        else:
            drawing.ticks_down(area.x, ticks)
            drawing.side_text(0, area.y + area.height / 2, f"dim {dim}")


def _notes(plane: _Plane, move: Resharding) -> Iterator[str]:
    counts = move.plan.reads.counts
    fewest, most = int(counts.min()), int(counts.max())
    span = counted(most, "chunk") if fewest == most else f"{fewest:,} to {counted(most, 'chunk')}"
    yield f"A rank reads from every saved chunk that its box touches: here {span}."
    if len(plane.shape) > len(plane.dims):
        shown = (":" if dim in plane.dims else "0" for dim in range(len(plane.shape)))
        yield f"The picture shows [{', '.join(shown)}]."


def traffic_figure(traffic: Traffic) -> Figure:
    unknown = bool(traffic.matrix[-1].any())
    matrix = traffic.matrix if unknown or len(traffic.matrix) == 1 else traffic.matrix[:-1]
    figure = new_figure((6.6, 5.0), "constrained")
    ax = figure.add_subplot()
    # A pair that exchanges nothing stays white, apart from one that exchanges little.
    scale = Normalize(0, max(int(matrix.max()), 1))
    colors = colormaps["viridis_r"].with_extremes(bad=PAPER)
    image = ax.imshow(
        np.ma.masked_equal(matrix, 0), colors, scale, aspect="auto", interpolation="nearest"
    )
    bar = figure.colorbar(image, format=FuncFormatter(lambda count, _: byte_size(count)))
    bar.set_label("bytes read" if traffic.steps == (1, 1) else "bytes read, summed over a cell")
    _name_ranks(ax, traffic, len(matrix) - 1 if unknown else None)
    total = byte_size(matrix.sum())
    ax.set_title(f"{total} go from the saving ranks' files to the loading ranks", fontsize=11)
    if max(matrix.shape) <= _MOST_LABELLED_RANKS:
        for (row, column), count in np.ndenumerate(matrix):
            ink = PAPER if scale(count) > 0.5 else INK
            label = byte_size(count) if count else ""
            ax.text(column, row, label, ha="center", va="center", color=ink, fontsize=SMALL)
    return figure


def _name_ranks(ax: Axes, traffic: Traffic, unknown_row: int | None) -> None:
    axes = ((ax.yaxis, "saving", unknown_row), (ax.xaxis, "loading", None))
    for (axis, role, unknown), step in zip(axes, traffic.steps, strict=True):

        def name(place: float, _: object, step: int = step, unknown: int | None = unknown) -> str:
            return "unknown" if place == unknown else str(int(place) * step)

        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))
        axis.set_major_formatter(FuncFormatter(name))
        axis.set_label_text(f"{role} rank{f' ({step} to a cell)' if step > 1 else ''}")
