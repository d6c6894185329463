"""A history's heat map, made clickable: as a widget, and as a page that needs no kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
import traitlets
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.display.page import Page
from dcp_inspect.errors import ChangedError, MissingKeyError
from dcp_inspect.findings import Finding
from dcp_inspect.runs.heat import HeatMap, HeatPanel, step_text
from dcp_inspect.runs.opening import open_place
from dcp_inspect.runs.places import Place
from dcp_inspect.runs.plots import FILLS, cell_colors, color_scale, history_figure
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer import script
from dcp_inspect.viewer.content import ViewerContent
from dcp_inspect.viewer.explorer import Viewer
from dcp_inspect.viewer.html_page import as_json, html_document, page_data, write_document
from dcp_inspect.viewer.payload import Data
from dcp_inspect.viewer.widget import SettingsWidget, packed
from dcp_inspect.wording import near_names, printable, quoted, some

PAGE_BUDGET = 20_000_000  # characters of JSON
_LONGEST_LAYER = 34


class HistoryViewer(ipywidgets.VBox):  # type: ignore[misc]
    """A run's heat map above the mesh viewer of one cell. Get one from `History.explore`.

    `step` and `key` follow the clicks, and can be observed. `viewer` is the `Viewer` below.
    """

    step, key, viewer = (traitlets.Any(None, read_only=True) for _ in range(3))

    def __init__(self, heat: HeatMap, places: Sequence[Place], page: Page) -> None:
        self._heat, self._places = heat, places
        self._map = _MapWidget(heat, page, self._open)
        super().__init__([self._map])
        row = _first_row(heat)
        if row is not None:
            with suppress(ChangedError):
                self._open(row)

    def select(self, step: int | str, key: str) -> None:
        """Open the tensor `key` at `step`, a number or a folder's name, against the step before.

        >>> history.explore().select(step=400, key="model.embed.weight")
        """
        rows = self._heat.tensors
        of_step = rows[rows["name" if isinstance(step, str) else "step"].isin([step])]
        if of_step.empty:
            known = some([step_text(place) for place in self._heat.saves])
            raise MissingKeyError(f"No tensor was followed at {step!r}. The run has {known}.")
        matches = of_step["key"] == key
        if not matches.any():
            near = near_names(str(key), of_step["key"].tolist())
            hint = f"Did you mean {some(near)}?" if near else "`tensors` lists the keys."
            raise MissingKeyError(f"{quoted(key)} was not followed at {step!r}. {hint}")
        self._open(int(of_step.index[matches][0]))

    def _open(self, row: int) -> None:
        rows = self._heat.tensors.loc[[row]]
        content, earlier = _content(self._places, rows, whole=True), self.viewer
        viewer = Viewer(content, content.opening(rows["stored_key"].item()))
        place = rows["place"].item()
        viewer.observe(lambda change: self._follow(place, change["new"]), "key")
        with self.hold_trait_notifications():
            self.set_trait("step", self._heat.saves[rows["at"].item()].step)
            self.set_trait("key", rows["key"].item())
            self.set_trait("viewer", viewer)
        self.children, self._map._row = (self._map, viewer), row
        if earlier is not None:
            earlier.close()

    def _follow(self, place: int, stored_key: str | None) -> None:
        """Another key was chosen in the viewer below."""
        rows = self._heat.tensors
        chosen = rows[(rows["place"] == place) & (rows["stored_key"] == stored_key)]
        self.set_trait("key", chosen["key"].item() if len(chosen) else stored_key)
        self._map._row = int(chosen.index[0]) if len(chosen) else -1

    def __repr__(self) -> str:
        return repr(self._map)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """With the map's picture, for places where widgets cannot run."""
        bundle, static = super()._repr_mimebundle_(**options), self._map._repr_mimebundle_()
        if bundle and static:
            bundle |= {kind: static[0][kind] for kind in ("text/html", "text/plain")}
        return bundle


class _MapWidget(SettingsWidget):
    _esm = script("history_widget.js")
    _map = traitlets.Bytes().tag(sync=True)
    _row = traitlets.Int(-1).tag(sync=True)

    def __init__(self, heat: HeatMap, page: Page, on_open: Callable[[int], None]) -> None:
        self._heat, self._summary, self._on_open = heat, page, on_open
        super().__init__({"_map": packed(_map_data(heat))})

    def _answer(self, action: str, details: dict[str, Any]) -> None:
        self._on_open(details["row"])
        self._refusal = ""

    def _page(self) -> Page:
        return self._summary

    def _figures(self) -> list[Figure]:
        return [history_figure(self._heat)]


def write_history(heat: HeatMap, places: Sequence[Place], page: Page, path: PathLike) -> Path:
    def document() -> str:
        data = {"map": _map_data(heat), "first": _first_row(heat), **_viewers(heat, places)}
        above = Page(page.headline, page.tone, page.facts)
        below = Page("Details", parts=page.parts)
        return html_document("history_page.js", page.headline, [above], data, [below])

    return write_document(path, None, document)


def _viewers(heat: HeatMap, places: Sequence[Place]) -> Data:
    """One for each checkpoint, with the tensors of its cells. Those with anomalies go in first."""
    shown = {row for panel in heat.panels for row in panel.rows.ravel().tolist() if row >= 0}
    odd = [one.row for one in heat.anomalies if one.row in shown]
    order = list(dict.fromkeys([*odd, *sorted(shown, reverse=True)]))
    viewers, targets, spent = list[Data](), {}, 0
    for _, rows in heat.tensors.loc[order].groupby("place", sort=False):
        if spent > PAGE_BUDGET:
            break
        with suppress(ChangedError):
            content, keys = _content(places, rows, whole=False), rows["stored_key"].tolist()
            data, _ = page_data(
                content, content.opening(keys[0]), [*content.faults.measures], False
            )
            for row, key in zip(rows.index, keys, strict=True):
                targets[row] = len(viewers), content.numbers[key], content.telling_color(key)
            viewers.append(data)
            spent += len(as_json(data))
    return {"viewers": viewers, "targets": targets}


def _content(places: Sequence[Place], rows: pd.DataFrame, whole: bool) -> ViewerContent:
    """Of the checkpoint that these rows are in, with their tensors read."""
    reader, earlier = _reopened(places[rows["place"].iloc[0]]), rows["before_place"].dropna()
    against, keys = None, rows["stored_key"].tolist()
    with suppress(ChangedError):
        against = _reopened(places[earlier.iloc[0]]) if len(earlier) else None
    if not reader.index.tensors.keys() >= set(keys):
        raise ChangedError(f"{reader.store.quoted()} has other keys now. Take the history again.")
    inventory = Inventory(reader.index, None, reader)
    content = ViewerContent(reader, inventory, against, False, None if whole else keys)
    for name in content.faults.measures:
        content.faults.measure(name, keys)
    return content


def _reopened(place: Place) -> Reader:
    """A history keeps no checkpoint open, since each index may be large."""
    reader = open_place(place)
    if isinstance(reader, Finding):
        raise ChangedError(f"{quoted(place.name)} can no longer be opened. {reader.message}")
    return reader


def _first_row(heat: HeatMap) -> int | None:
    """That of the first anomaly in a cell, or else the largest of the last column."""
    odd = {row for panel in heat.panels for row in panel.rows[panel.odd].tolist()}
    found = [one.row for one in heat.anomalies if one.row in odd]
    for panel in heat.panels:
        by_size = np.argsort(-np.nan_to_num(panel.values[:, -1]), kind="stable")
        found += [row for row in panel.rows[by_size, -1].tolist() if row >= 0]
    return found[0] if found else None


def _map_data(heat: HeatMap) -> Data:
    keys: dict[str, int] = {}
    across = (np.arange(len(heat.saves)) + 0.5) / heat.steps_in_column
    rates = [np.column_stack([across, one])[np.isfinite(one)] for one in heat.rates.values()]
    return {
        "title": f"{printable(heat.label, 100)}: {heat.meaning}",
        "swatches": list(FILLS.items()),
        "columns": [printable(name, 12) for name in heat.columns],
        "panels": [_panel_data(heat, panel, keys) for panel in heat.panels],
        "keys": [printable(key, 300) for key in keys],
        "rates": [line.tolist() for line in rates],
    }


def _end_of(layer: str) -> str:
    return layer if len(layer) <= _LONGEST_LAYER else f"…{layer[1 - _LONGEST_LAYER :]}"


def _panel_data(heat: HeatMap, panel: HeatPanel, keys: dict[str, int]) -> Data:
    colors, scale = cell_colors(heat, panel), color_scale(heat, panel)
    anomaly_texts = {one.row: one.text for one in heat.anomalies}
    names, ats, statuses = (heat.tensors[name].to_numpy() for name in ("key", "at", "status"))

    def cell(line: int, column: int) -> Data:
        data: Data = {"color": f"#{colors[line, column].tobytes().hex()}"}
        row = int(panel.rows[line, column])
        if row < 0:
            return data
        value = panel.values[line, column]
        text = "none" if np.isnan(value) else f"{value:.3g}"
        if panel.faulty[line, column]:
            text = statuses[row]
        return data | {
            "row": row,
            "step": step_text(heat.saves[ats[row]]),
            "key": keys.setdefault(names[row], len(keys)),
            "text": anomaly_texts.get(row, text),
            "odd": row in anomaly_texts,
        }

    height, width = panel.rows.shape
    cells = []
    for line in range(height):
        cells.append([cell(line, column) for column in range(width)])
    return {
        "role": panel.role,
        "layers": [_end_of(printable(name)) for name in panel.layers],
        "cells": cells,
        "scale": {
            "low": f"{scale.norm.vmin:.2g}",
            "high": f"{scale.norm.vmax:.2g}",
            "colors": [to_hex(scale.cmap(share)) for share in np.linspace(0, 1, 20)],
        },
    }
