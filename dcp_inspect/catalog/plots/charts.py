"""Plots on ordinary axes: bytes by rank, bytes by module, and a statistic along the layers.

`choice.py` calls them for `Checkpoint.plot`.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.plots.mesh import DAMAGED, RankTotals
from dcp_inspect.compare.survey import FAULTS
from dcp_inspect.display.abbreviating import Abbreviator
from dcp_inspect.display.colors import CONTENT_COLORS, DAMAGE_COLOR
from dcp_inspect.display.drawing import Floats, Room
from dcp_inspect.display.figure import LEGEND_BESIDE, LITERAL, Chart, byte_ticks
from dcp_inspect.display.text import elided
from dcp_inspect.keys.folding import fold_keys, module_names
from dcp_inspect.keys.roles import ROLES
from dcp_inspect.wording import byte_size, counted, some

if TYPE_CHECKING:
    import pandas as pd

_MOST_BARS = 256
_ROW = 15.0  # points, for a bar or an entry of a legend
_CAPTIONS = 130.0  # points, around the axes of a figure of our own
_LARGEST_DRAWN = 1e150  # matplotlib overflows as it spaces ticks beyond this
_FAULT_MARK: dict[str, Any] = {"color": DAMAGE_COLOR, "marker": "X", "ls": "", "clip_on": False}


def ranks_figure(inventory: Inventory, ax: Axes | None) -> Figure:
    index = inventory.index
    totals = RankTotals(inventory)
    chart = Chart(ax, Room(580.0, 300.0))
    ax = chart.ax
    count = len(totals.ranks)
    known = int((totals.ranks >= 0).sum())  # one more row follows if some writers are unknown
    parts = {role: totals.columns[f"{role}_nbytes"] for role in ROLES}
    objects = np.zeros(count, np.int64)
    object_rows = slice(index.chunk_count, None)
    # An unknown writer is -1, which is also the position of its row.
    np.add.at(objects, index.rank[object_rows], index.file_length[object_rows])

    # With too many ranks, a bar stands for a group of them and shows its fullest. An average would
    # hide the one overloaded rank that this plot is opened to find.
    group = 2 ** int(np.ceil(np.log2(max(known / _MOST_BARS, 1))))
    starts = np.array([*range(0, known, group), *range(known, count)], np.int64)
    sums = totals.nbytes + objects
    fullest = [start + sums[start:end].argmax() for start, end in pairwise([*starts, count])]

    middles = starts + (group - 1) / 2
    tops = np.zeros(len(starts))
    width = group * (0.8 if len(starts) <= 64 else 1)
    for content, nbytes in (parts | {"objects": objects}).items():
        if nbytes.any():
            color = CONTENT_COLORS[content]
            ax.bar(middles, nbytes[fullest], width, tops, color=color, label=content)
            tops = tops + nbytes[fullest]
    if totals.damaged.any():
        hit = middles[np.logical_or.reduceat(totals.damaged, starts)]
        on_the_axis = ax.get_xaxis_transform()
        ax.plot(hit, np.zeros(len(hit)), transform=on_the_axis, label=DAMAGED, **_FAULT_MARK)
    ax.set(xlabel="writing rank", ylim=(0, 1.05 * max(tops.max(initial=0), 1)))
    ax.locator_params(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    if count > known:
        ticks = [int(tick) for tick in ax.get_xticks() if 0 <= tick < 0.85 * known]
        ax.set_xticks([*ticks, middles[-1]], [*map(str, ticks), "unknown"])
    ax.yaxis.set_major_formatter(byte_ticks())
    if ax.containers:
        ax.legend(**LEGEND_BESIDE)
    notes = [f"Each bar is the fullest of {group:,} neighbouring ranks."] if group > 1 else []
    return chart.finish(
        "Bytes written by each rank", [*totals.balance(), *notes], [*totals.warnings()], share=0.75
    )


def module_bytes(inventory: Inventory, keys: list[str], depth: int | None) -> dict[str, Floats]:
    """By role, largest first, with repeated layers folded. A tensor counts once, at full size."""
    modules = module_names(inventory.roles)
    found = {}
    for fold in fold_keys(".".join(modules[key].split(".")[:depth]) for key in keys):
        by_role = np.zeros(len(ROLES))
        for member in fold.members:
            key = keys[member]
            by_role[ROLES.index(inventory.roles[key])] += inventory.index.tensors[key].nbytes
        found[fold.label] = by_role
    return dict(sorted(found.items(), key=lambda module: -module[1].sum()))


def modules_figure(modules: Mapping[str, Floats], ax: Axes | None) -> Figure:
    chart = Chart(ax, Room(600.0, _CAPTIONS + _ROW * min(len(modules), 24)))
    most = max(_row_count(chart, 50 if ax else _CAPTIONS), 2)
    ax = chart.ax
    names = list(modules)
    table = np.reshape(list(modules.values()), (-1, len(ROLES)))
    if len(names) > most:
        names[most - 1 :] = [f"({counted(len(names) - most + 1, 'smaller module')})"]
        table = np.vstack([table[: most - 1], table[most - 1 :].sum(axis=0)])
    sums = table.sum(axis=1)
    total = table.sum()
    places = range(len(names))
    for role, nbytes, end in zip(ROLES, table.T, table.cumsum(axis=1).T, strict=True):
        if nbytes.any():
            ax.barh(places, nbytes, left=end - nbytes, color=CONTENT_COLORS[role], label=role)
    for place, nbytes in enumerate(sums):
        share = "<1%" if 0 < 100 * nbytes < total else f"{nbytes / max(total, 1):.0%}"
        ax.text(nbytes, place, f" {byte_size(nbytes)} ({share})", va="center", size="small")
    ax.set_yticks(places, _fitted(names, chart), size="small", **LITERAL)
    ax.set(xlim=(0, 1.4 * max(sums.max(initial=0), 1)), ylim=(max(len(names), 1) - 0.4, -0.6))
    ax.locator_params("x", nbins=4, integer=True)
    ax.xaxis.set_major_formatter(byte_ticks())
    ax.spines[["top", "right"]].set_visible(False)
    if ax.containers:
        ax.legend(**LEGEND_BESIDE)
    facts = [f"{byte_size(total)} of tensors, each counted once"]
    notes = ["Modules and roles are read from the keys. Optimizer state goes with its parameter."]
    return chart.finish("Bytes by module", facts, notes=notes, share=0.55)


class LayerSeries(NamedTuple):
    """Tensors whose keys differ only in their numbers."""

    name: str
    by_layer: dict[int | None, float]  # of several tensors, the finite value farthest from 0
    faulty: dict[str, int | None]  # the layer of each key with NaN, infinite or damaged values


def layer_series(frame: pd.DataFrame, stat: str) -> list[LayerSeries]:
    keys = frame["key"].tolist()
    values = frame[stat].to_numpy(float, na_value=np.nan)
    faults = frame["status"].isin(FAULTS).tolist()
    found = []
    for fold in fold_keys(keys):
        series = LayerSeries(fold.label, {}, {})
        for member, layer in zip(fold.members, fold.layers, strict=True):
            value = values[member] if np.isfinite(values[member]) else np.nan
            so_far = series.by_layer.setdefault(layer, value)
            if np.isnan(so_far) or abs(value) > abs(so_far):
                series.by_layer[layer] = value
            if faults[member]:
                series.faulty[keys[member]] = layer
        found.append(series)
    return found


def layers_figure(frame: pd.DataFrame, stat: str, ax: Axes | None) -> Figure:
    series = layer_series(frame, stat)
    chart = Chart(ax, Room(760.0, _CAPTIONS + _ROW * np.clip(len(series), 14, 30)))
    most = max(_row_count(chart, 60 if ax else _CAPTIONS), 1)
    ax = chart.ax
    shown = sorted(series, key=lambda one: (not one.faulty, None in one.by_layer))[:most]
    names, drawn = _fitted([one.name for one in shown], chart), [np.empty(0)]
    # Seven markers, so that no two lines look alike when the colours come round again.
    for one, name, marker in zip(shown, names, cycle("os^vD<>")):
        layers = sorted(one.by_layer, key=lambda layer: layer or 0)
        values = np.array([one.by_layer[layer] for layer in layers])
        finite = values[np.isfinite(values)]
        ends = [f"{end:.3g}" for end in (finite.min(), finite.max())] if len(finite) else ["none"]
        label = f"{name}: {' to '.join(dict.fromkeys(ends))}"
        values = values.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)
        drawn.append(values)
        if None in one.by_layer:
            ax.plot([0, 1], values[[0, 0]], ":", transform=ax.get_yaxis_transform(), label=label)
        else:
            ax.plot(np.array(layers), values, marker=marker, markersize=4, label=label)
    faulty = {key: layer for one in series for key, layer in one.faulty.items()}
    hit = sorted({layer for layer in faulty.values() if layer is not None})
    if hit:
        marks = {"transform": ax.get_xaxis_transform(), "markersize": 9, **_FAULT_MARK}
        ax.plot(hit, [0] * len(hit), label="NaN, infinite or damaged", **marks)
    _choose_scale(ax, np.concatenate(drawn))
    ax.set(xlabel="layer", ylabel=stat)
    ax.locator_params("x", integer=True, min_n_ticks=1)
    # Handles are given, because matplotlib leaves out labels that start with "_", as keys can.
    legend = ax.legend(ax.lines, ["" for _ in ax.lines], **LEGEND_BESIDE)
    for text, line in zip(legend.get_texts(), ax.lines, strict=True):
        text.set(text=line.get_label(), **LITERAL)
    warnings = [f"NaN, infinite or damaged values in {some(faulty, 2)}."] if faulty else []
    facts = []
    if len(series) > most:
        hidden = counted(len(series) - most, "more line")
        facts.append(f"{hidden} not shown; choose with a glob of keys.")
    notes = [
        "A key's first number is its layer; dotted lines are in none. Of several such tensors in "
        "a layer, the value farthest from 0 is drawn."
    ]
    return chart.finish(f"{stat} by layer", facts, warnings, notes, 0.5)


def _choose_scale(ax: Axes, values: Floats) -> None:
    """Logarithmic where the largest line would flatten the others."""
    finite = values[np.isfinite(values)]
    sizes = np.abs(finite[finite != 0])
    if not len(sizes):
        return
    typical = np.median(sizes)
    if (finite > 0).all() and sizes.max() > 100 * sizes.min():
        ax.set_yscale("log")
    elif sizes.max() > 100 * typical:
        decades = np.log10(sizes.max()) - np.log10(typical)
        ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(typical)), linscale=decades / 2)
        ax.locator_params("y", numticks=6)


def _row_count(chart: Chart, margin: float) -> int:
    return int((chart.room.height - margin) // _ROW)


def _fitted(names: list[str], chart: Chart) -> list[str]:
    among = Abbreviator(names)
    return [elided(name, max(0.38 * chart.room.width, 160), 8.5, among=among) for name in names]
