"""A history's heat map, made clickable: as a widget, and as a page that needs no kernel.

`History.explore` and `History.to_html` call it.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets
import traitlets
from matplotlib.figure import Figure

from dcp_inspect.display.page import Page
from dcp_inspect.errors import ChangedError, MissingKeyError
from dcp_inspect.runs.heat import HeatMap, step_text
from dcp_inspect.runs.map_data import cell_of, map_data, on_the_map
from dcp_inspect.runs.plots import history_figure
from dcp_inspect.runs.targets import Target, Targets
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.viewer import script
from dcp_inspect.viewer.explorer import Viewer
from dcp_inspect.viewer.html_page import as_json, html_document, page_data, write_document
from dcp_inspect.viewer.payload import Data
from dcp_inspect.viewer.widget import SettingsWidget, packed
from dcp_inspect.wording import near_names, printable, quoted, some

PAGE_BUDGET = 20_000_000  # characters of JSON


class HistoryViewer(ipywidgets.VBox):  # type: ignore[misc]
    """A run's heat map above the mesh viewer of one cell. Get one from `History.explore`.

    `step` and `key` follow the clicks, and can be observed. `viewer` is the `Viewer` below, or None
    for a step that cannot be opened.
    """

    step = traitlets.Any(None, read_only=True)
    key = traitlets.Any(None, read_only=True)
    viewer = traitlets.Any(None, read_only=True)

    def __init__(self, heat: HeatMap, page: Page) -> None:
        self._heat, self._targets = heat, Targets(heat)
        self._map = _MapWidget(self._targets, page, self._open_or_explain)
        super().__init__([self._map])
        first = self._targets.first()
        if first is not None:
            self._open_or_explain(first)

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

    def _open_or_explain(self, number: int) -> None:
        try:
            self._open(number)
        except ChangedError as error:
            self._show(number, None, str(error))

    def _open(self, number: int) -> None:
        target = self._targets[number]
        content, keys = self._targets.content([target], whole=True)
        viewer = Viewer(content, content.opening(keys[0]))
        viewer.observe(lambda change: self._follow(target, change["new"]), "key")
        self._show(number, viewer)

    def _show(self, number: int, viewer: Viewer | None, problem: str = "") -> None:
        target, earlier = self._targets[number], self.viewer
        with self.hold_trait_notifications():
            self.set_trait("step", self._heat.saves[target.at].step)
            self.set_trait("key", target.key or (viewer and viewer.key))
            self.set_trait("viewer", viewer)
        self.children = (self._map,) if viewer is None else (self._map, viewer)
        self._map.mark(number, target, problem)
        if earlier is not None:
            earlier.close()

    def _follow(self, opened: Target, stored_key: str) -> None:
        """Another key was chosen in the viewer below."""
        rows = self._heat.tensors
        chosen = rows.index[(rows["place"] == opened.place) & (rows["stored_key"] == stored_key)]
        if len(chosen):
            number = int(chosen[0])
            target = self._targets[number]
        else:  # such as an object, which has no cell
            number = self._targets.of_step(opened.at)
            target = opened._replace(key=stored_key, text="")
        self.set_trait("key", target.key)
        self._map.mark(number, target)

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
    _choice = traitlets.Dict().tag(sync=True)

    def __init__(self, targets: Targets, page: Page, on_open: Callable[[int], None]) -> None:
        self._targets, self._summary, self._on_open = targets, page, on_open
        headline = {"tone": page.tone, "text": printable(page.headline, 2000)}
        super().__init__({"_map": packed(map_data(targets) | {"headline": headline})})

    def mark(self, number: int, target: Target, problem: str = "") -> None:
        """`problem` says why no viewer is below."""
        self._choice = {
            "target": number,
            "cell": cell_of(self._targets, number),
            "caption": printable(self._targets.caption(target), 1000),
            "problem": printable(problem, 2000),
        }

    def _answer(self, action: str, details: dict[str, Any]) -> None:
        self._on_open(details["target"])
        self._refusal = ""

    def _page(self) -> Page:
        return self._summary

    def _figures(self) -> list[Figure]:
        return [history_figure(self._targets.heat)]


def write_history(heat: HeatMap, page: Page, path: PathLike) -> Path:
    def document() -> str:
        targets = Targets(heat)
        data = {"map": map_data(targets), "first": targets.first(), **_viewers(targets)}
        above = Page(page.headline, page.tone, page.facts)
        below = Page("Details", parts=page.parts)
        return html_document("history_page.js", page.headline, [above], data, [below])

    return write_document(path, None, document)


def _viewers(targets: Targets) -> Data:
    """One for each checkpoint, with the keys of its targets. Those with anomalies go in first.

    `opens` has, for each target, the viewer, the key's number in it and the colouring. Otherwise
    `problems` may say why it has none.
    """
    by_place: dict[int, list[int]] = {}
    for number in on_the_map(targets):
        by_place.setdefault(targets[number].place, []).append(number)
    viewers: list[Data] = []
    opens: dict[int, tuple[int, int, str]] = {}
    problems: dict[int, str] = {}
    spent = 0
    for numbers in by_place.values():
        if spent > PAGE_BUDGET:
            break
        try:
            content, keys = targets.content([targets[number] for number in numbers], whole=False)
        except ChangedError as error:
            problems |= dict.fromkeys(numbers, printable(error, 2000))
            continue
        data, _ = page_data(content, content.opening(keys[0]), content.faults.measures, False)
        for number, key in zip(numbers, keys, strict=True):
            opens[number] = len(viewers), content.numbers[key], content.telling_color(key)
        viewers.append(data)
        spent += len(as_json(data))
    return {"viewers": viewers, "opens": opens, "problems": problems}
