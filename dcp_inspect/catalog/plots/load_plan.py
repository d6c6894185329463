"""Pictures of a load plan: each rank's reads, the old layout over the new, and the traffic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from dcp_inspect.catalog.load_plan.planning import Plan, TensorPlan, Traffic
from dcp_inspect.catalog.plots.palette import MOST_RANK_COLORED
from dcp_inspect.catalog.plots.shards import (
    SEAMLESS,
    Projection,
    mark_offsets,
    no_elements,
    project,
)
from dcp_inspect.catalog.shard_map import Slab, default_dims
from dcp_inspect.display.colors import DAMAGE_COLOR, INK, PAPER, rank_color, text_color, tint
from dcp_inspect.display.drawing import (
    HOLLOW,
    Drawing,
    Floats,
    Rect,
    Room,
    Style,
    Swatch,
    headed,
)
from dcp_inspect.display.figure import LEGEND_BESIDE, Chart, Plot, byte_ticks, render
from dcp_inspect.geometry.boxes import Boxes, Ints, clip
from dcp_inspect.wording import byte_size, counted, number_runs, rank_list, shape_text

_LAYOUT_ROOM = Room(320.0, 280.0)
_MOST_LABELS = 128
_LOG_SCALE_FROM = 20
_READ_COLOR, _NEEDED_COLOR = "#eedd88", "#004488"
_OLD_EDGE = Style(INK, 1.0)


def reads_figure(plan: Plan, ax: Axes | None) -> Figure:
    chart = Chart(ax, Room(620.0, 320.0))
    ax, ranks = chart.ax, plan.ranks
    # A rank that the mesh leaves out gets an empty step.
    read, needed = np.zeros((2, ranks[-1] + 1), np.int64)
    read[ranks], needed[ranks] = plan.read_by_rank, plan.needed_by_rank
    edges = np.arange(len(read) + 1) - 0.5
    ax.stairs(read, edges, fill=True, color=_READ_COLOR, label="read")
    ax.stairs(needed, edges, baseline=None, color=_NEEDED_COLOR, linewidth=1.5, label="needed")
    wrong = plan.misplaced_ranks
    if len(wrong):
        at_the_top = ax.get_xaxis_transform()
        heights = np.full(len(wrong), 0.97)
        ax.plot(wrong, heights, "v", color=DAMAGE_COLOR, transform=at_the_top, label="fails")
    ax.set(xlabel="loading rank", xlim=edges[[0, -1]], ylim=(0, 1.12 * max(read.max(), 1)))
    if read.max() > _LOG_SCALE_FROM * needed.max() > 0:
        ax.set_ylim(needed[needed > 0].min() / 3, 3 * read.max())
        ax.set_yscale("log")
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.yaxis.set_minor_formatter(NullFormatter())
    ax.yaxis.set_major_formatter(byte_ticks())
    ax.legend(**LEGEND_BESIDE)
    facts = [
        f"Mesh: {plan.mesh}",
        f"{byte_size(read.sum())} are read for the {byte_size(needed.sum())} needed. "
        f"Rank {read.argmax()} reads the most, {byte_size(read.max())}.",
    ]
    return chart.finish("Bytes that each rank loads", facts, _misplaced_warning(wrong), share=0.8)


def _misplaced_warning(ranks: Ints) -> list[str]:
    return [f"torch would raise, or load wrong data, on {rank_list(ranks)}."] if len(ranks) else []


def layout_figure(plan: TensorPlan, writers: Ints) -> Figure:
    tensor, destination = plan.tensor, plan.destination
    old, new = tensor.chunks, destination.boxes
    both = Boxes(np.vstack([old.offsets, new.offsets]), np.vstack([old.sizes, new.sizes]))
    dims = default_dims(tensor.shape, both)
    view = project(Slab("", (0,) * old.ndim, tensor.shape), dims, both, _LAYOUT_ROOM)
    saved_shades = _shades(np.maximum(writers, 0)) if len(old) > MOST_RANK_COLORED else None
    loaded_shades = _shades(plan.bytes_read) if len(new) > MOST_RANK_COLORED else None
    loaded = _panel(view, new, destination.ranks, loaded_shades, old)
    panels = [
        headed("Saved, by writer", _panel(view, old, writers, saved_shades)),
        headed("Loaded, under the saved chunks", loaded),
    ]
    needed, read = byte_size(plan.bytes_needed.sum()), byte_size(plan.bytes_read.sum())
    facts = [
        f"{shape_text(tensor.shape)} · from {counted(len(old), 'chunk')} to "
        f"[{destination.placements}] on a mesh of {destination.mesh}",
        f"{read} in {counted(int(plan.reads.counts.sum()), 'read')}, for the {needed} needed",
    ]
    swatches = [Swatch("a saved chunk", PAPER, _OLD_EDGE)]
    warnings = _misplaced_warning(destination.misplaced_ranks)
    notes = list(_layout_notes(plan, dims))
    if saved_shades:
        notes.append("A saved chunk is darker the higher its writer's rank is.")
    if loaded_shades:
        most = byte_size(plan.bytes_read.max())
        notes.append(f"A loaded box is darker the more its rank reads for it, up to {most}.")
    return render(Plot(tensor.key, facts, panels, swatches, warnings, notes))


def _shades(values: Ints) -> list[str]:
    """For more boxes than the colours of ranks could tell apart."""
    darkness = 0.1 + 0.6 * values / max(values.max(), 1)
    return [to_hex(color) for color in colormaps["Blues"](darkness)]


def _in_view(view: Projection, boxes: Boxes) -> tuple[Ints, Boxes]:
    """At index 0 of the dimensions that are not drawn."""
    sizes = [n if dim in (view.down, view.across) else 1 for dim, n in enumerate(view.shape)]
    return clip(boxes, [0] * len(sizes), sizes)


def _panel(
    view: Projection,
    boxes: Boxes,
    ranks: Ints,
    shades: list[str] | None,
    outlined: Boxes | None = None,
) -> Drawing:
    """Without `shades` for the boxes, each has the colour of its first rank."""
    if 0 in view.shape:
        return no_elements()
    drawing = Drawing()
    drawing.boxes(view.area, PAPER, HOLLOW)
    rows, parts = _in_view(view, boxes)
    holders: dict[object, list[int]] = {}
    for part, rank in zip(parts, ranks[rows].tolist(), strict=True):
        holders.setdefault(part, []).append(rank)
    distinct = parts.distinct()
    parts = parts[distinct]
    rects, fills = view.rects(parts), [rank_color(min(held)) for held in holders.values()]
    if shades is not None:
        fills = [shades[row] for row in rows[distinct].tolist()]
    elif outlined is not None:
        fills = [tint(fill, 0.6) for fill in fills]  # so that outlines show on the dark colours
    drawing.boxes(rects, fills, Style(PAPER, 1.0) if _thickness(rects) > 4 else SEAMLESS)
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


def _layout_notes(plan: TensorPlan, dims: tuple[int, ...]) -> Iterator[str]:
    counts, ndim = plan.reads.counts, len(plan.tensor.shape)
    fewest, most = int(counts.min()), int(counts.max())
    span = counted(most, "chunk") if fewest == most else f"{fewest:,} to {counted(most, 'chunk')}"
    yield f"A rank reads from every saved chunk that its box touches: here {span}."
    if ndim > len(dims):
        yield f"The picture shows [{', '.join(':' if d in dims else '0' for d in range(ndim))}]."


def traffic_figure(traffic: Traffic, ax: Axes | None = None) -> Figure:
    matrix, (down, across) = traffic
    chart = Chart(ax, Room(480.0, 400.0))
    ax, has_unknown = chart.ax, len(matrix) == 1 or matrix[-1].any()
    matrix = matrix if has_unknown else matrix[:-1]
    rows, columns = matrix.shape
    extent = (-0.5, columns * across - 0.5, rows * down - 0.5, -0.5)
    shades = ListedColormap(colormaps["Blues"](np.linspace(0.2, 1, 64)))
    values, most = np.ma.masked_equal(matrix, 0), max(matrix.max(), 1)
    image = ax.imshow(values, shades, vmin=0, vmax=most, aspect="auto", extent=extent)
    image.set_interpolation("nearest")
    ax.figure.colorbar(image, ax=ax, format=byte_ticks())
    if chart.room.width > 55 * (columns + 2) and chart.room.height > 15 * (rows + 6):
        for row, column in np.argwhere(matrix):
            ink = text_color(to_hex(shades(matrix[row, column] / most)))
            size = byte_size(matrix[row, column])
            ax.text(
                column * across, row * down, size, ha="center", va="center", color=ink, size="small"
            )
    ax.set(xlabel="loading rank", ylabel="saving rank")
    ax.locator_params(integer=True, min_n_ticks=1)
    facts = [f"{byte_size(matrix.sum())} are read. A blank cell is a pair that exchanges nothing."]
    if traffic.steps != (1, 1):
        facts.append(f"A cell sums {down} saving by {across} loading ranks.")
    if has_unknown:
        facts.append("The last row is for files whose writer is unknown.")
    return chart.finish("Traffic from saving to loading ranks", facts, share=0.75)
