"""Bar charts of bytes by role: for each rank, and for each module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dcp_inspect.catalog.byte_counts import CONTENTS, ModuleBytes, RankBytes
from dcp_inspect.catalog.plots.mesh import balance, damage
from dcp_inspect.display.colors import DAMAGE_COLOR, ROLE_COLORS, UNKNOWN_COLOR, rank_color
from dcp_inspect.display.drawing import (
    INK,
    PAPER,
    SMALL,
    SMALL_LINE,
    Drawing,
    Rect,
    Room,
    Swatch,
    widened,
)
from dcp_inspect.display.figure import Plot, render, room_in
from dcp_inspect.display.text import elided, text_width
from dcp_inspect.wording import byte_size, counted

CONTENT_COLORS = [ROLE_COLORS.get(content, "#77bbaa") for content in CONTENTS]
_MOST_BARS = 256
_WIDEST_BAR = 64.0
_ROW = 15.0


def content_swatches(present: Any) -> list[Swatch]:
    """For the entries of CONTENTS that are true in `present`."""
    return [Swatch(CONTENTS[n], CONTENT_COLORS[n]) for n in np.flatnonzero(present)]


def ranks_figure(totals: RankBytes, ax: Axes | None = None) -> Figure:
    room = room_in(ax, Room(540.0, 230.0))
    known = int((totals.ranks >= 0).sum())
    group = 2 ** int(np.ceil(np.log2(max(known / _MOST_BARS, 1))))
    starts = np.array([*range(0, known, group), *range(known, len(totals.ranks))], np.int64)
    sums = totals.by_content.sum(axis=1)
    # An average would hide the one overloaded rank that this plot is opened to find.
    fullest = [a + sums[a : min(a + group, max(known, a + 1))].argmax() for a in starts]
    drawing, area = _columns(totals.by_content[fullest], room)
    step = area.width / max(len(starts), 1)
    marks = np.array(
        [[area.x + n * step, area.y + area.height + 2, step, 4] for n in range(len(starts))]
    )
    ranks = totals.ranks[starts]
    if group == 1 and step >= 4:
        drawing.boxes(marks + np.array([0.1, 0, -0.2, 0]) * step, list(map(rank_color, ranks)))
    swatches = content_swatches(totals.by_content.any(axis=0))
    if totals.damaged.any():
        hit = np.logical_or.reduceat(totals.damaged, starts)
        drawing.boxes(widened(marks[hit] + np.array([0, 5, 0, 0])), DAMAGE_COLOR)
        swatches.append(Swatch("a file is missing or short", DAMAGE_COLOR))
    names = [str(rank) if rank >= 0 else "unknown" for rank in ranks]
    ticks = [(area.x + (n + 0.5) * step, name) for n, name in enumerate(names)]
    drawing.ticks_across(drawing.height + SMALL_LINE + 1, ticks, mark=False)
    drawing.text(area.x + area.width / 2, drawing.height, "writing rank", align=0.5)
    notes = [f"Each bar is the fullest of {group:,} neighbouring ranks."] if group > 1 else []
    facts = [*balance(totals)]
    title = "Bytes written by each rank, by role"
    return render(Plot(title, facts, [drawing], swatches, [*damage(totals)], notes), ax)


def _columns(parts: Any, room: Room) -> tuple[Drawing, Rect]:
    """Stacked upright bars on a scale of bytes, and the area that they stand in."""
    locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=True)
    levels = locator.tick_values(0, max(int(parts.sum(axis=1).max(initial=0)), 1))
    left = max(text_width(byte_size(level), SMALL) for level in levels) + 8
    width = min(room.width - left - 12, _WIDEST_BAR * max(len(parts), 1))
    area = Rect(left, SMALL_LINE / 2, width, room.height - 3.5 * SMALL_LINE)
    drawing, scale = Drawing(), area.height / levels[-1]
    floor = area.y + area.height
    rules = [(floor - level * scale, byte_size(level)) for level in reversed(levels)]
    drawing.boxes([[area.x, y - 0.3, area.width, 0.6] for y, _ in rules], UNKNOWN_COLOR)
    drawing.ticks_down(area.x, rules, mark=False)
    step = area.width / max(len(parts), 1)
    gap = 0.1 * step if step >= 4 else 0
    bar, content = np.nonzero(parts)
    tops = floor - parts.cumsum(axis=1)[bar, content] * scale
    lefts, widths = area.x + bar * step + gap, np.full(len(bar), step - 2 * gap)
    rects = np.column_stack([lefts, tops, widths, parts[bar, content] * scale])
    drawing.boxes(rects, [CONTENT_COLORS[n] for n in content])
    return drawing, area


def modules_figure(modules: Sequence[ModuleBytes], ax: Axes | None = None) -> Figure:
    room = room_in(ax, Room(560.0, 24 * _ROW))
    total = sum(sum(module.by_role) for module in modules)
    shown = _largest(modules, int(room.height // _ROW))
    names = [elided(module.name, room.width * 0.45, SMALL) for module in shown]
    left = max((text_width(name, SMALL) for name in names), default=0) + 6
    longest = room.width - left - text_width("99.9 MB (100%)", SMALL) - 6
    scale = longest / max([1, *(sum(module.by_role) for module in shown)])
    drawing = Drawing()
    drawing.boxes([0, 0, room.width, _ROW], PAPER)
    for row, (name, module) in enumerate(zip(names, shown, strict=True)):
        x, y, nbytes = left, row * _ROW, sum(module.by_role)
        drawing.text(left - 6, y + 1, name, color=INK, align=1)
        for part, color in zip(module.by_role, CONTENT_COLORS, strict=False):
            if part:
                drawing.boxes([x, y, part * scale, _ROW - 3], color)
            x += part * scale
        drawing.text(x + 4, y + 1, f"{byte_size(nbytes)} ({_share(nbytes, total)})")
    swatches = content_swatches(np.any([module.by_role for module in modules], axis=0))
    facts = [f"{byte_size(total)} of tensors, each counted once"]
    notes = ["Modules and roles are read from the keys. Optimizer state goes with its parameter."]
    return render(Plot("Bytes by module", facts, [drawing], swatches, notes=notes), ax)


def _largest(modules: Sequence[ModuleBytes], most: int) -> list[ModuleBytes]:
    if len(modules) <= most:
        return list(modules)
    rest = modules[most - 1 :]
    by_role = tuple(map(sum, zip(*(module.by_role for module in rest), strict=True)))
    return [*modules[: most - 1], ModuleBytes(f"({counted(len(rest), 'smaller module')})", by_role)]


def _share(part: int, whole: int) -> str:
    return "<1%" if 0 < 100 * part < whole else f"{part / max(whole, 1):.0%}"
