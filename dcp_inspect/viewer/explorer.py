"""`Checkpoint.explore`: the mesh viewer in a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import traitlets

from dcp_inspect.display.page import Page
from dcp_inspect.display.report import Report
from dcp_inspect.errors import UNREADABLE
from dcp_inspect.geometry.selection import slices
from dcp_inspect.viewer import payload, script
from dcp_inspect.viewer.content import ViewerContent
from dcp_inspect.viewer.measures import shard_heat
from dcp_inspect.viewer.settings import Settings, Shown
from dcp_inspect.viewer.widget import SettingsWidget, packed, setting
from dcp_inspect.wording import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CATALOG_BYTES = 1_000_000
_STATIC_ROWS = 20


class Viewer(SettingsWidget):
    """A tree of keys beside the mesh and the chosen tensor's shards. Get one from `explore`.

    Its settings follow the clicks, and can be assigned and observed: `key`, `rank`, `shard`,
    `candidate`, `dims`, `color`, `mesh`, `search` and `only_marked`. It is an ipywidget, so it
    can go into a box beside others.
    """

    _esm = script("explore_widget.js")
    _SETTINGS = tuple(field.name for field in fields(Settings))

    key, rank, shard, candidate = setting(), setting(), setting(), setting()
    only_marked = setting()
    dims, color, mesh, search = setting(), setting(), setting(), setting()

    _catalog = traitlets.Bytes().tag(sync=True)
    _key_data = traitlets.Bytes().tag(sync=True)
    _faults = traitlets.Bytes().tag(sync=True)
    _selection = traitlets.Dict().tag(sync=True)

    def __init__(self, content: ViewerContent, shown: Shown) -> None:
        self._content, self._shown = content, shown
        self._drawn: object = None
        self._measured: object = None
        measures = content.faults.measures
        catalog = packed(content.catalog(measures, lambda data: len(packed(data)) < _CATALOG_BYTES))
        super().__init__({"_catalog": catalog, **self._show(shown)})

    def scan(self) -> Report:
        """Read every key, mark those with NaN, Inf or a difference, and go to the worst.

        >>> ckpt.explore(key, against=good).scan().findings
        """
        self._scan(self._content.keys)
        return Report(self._content.faults.outcome())

    @property
    def region(self) -> tuple[slice, ...] | None:
        """The chosen shard as an index: `ckpt[viewer.key][viewer.region]` gives its values."""
        settings, _, shard_map = self._shown
        if shard_map is None or settings.shard is None:
            return None
        return slices(shard_map.boxes.box(settings.shard))[:-1]

    def _changed(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return self._show(self._content.changed(self._shown, changes))

    def _show(self, shown: Shown) -> dict[str, Any]:
        content, settings = self._content, shown.settings
        for name in content.faults.measures:
            if name == settings.color and settings.key is not None:
                content.faults.measure(name, [settings.key])
        traits = {**asdict(settings), "_selection": content.selection(shown)}
        taken = content.faults.measures.values()
        drawn = (
            settings.key,
            settings.candidate,
            shown.inventory,
            [settings.key in t for t in taken],
        )
        if drawn != self._drawn:
            traits["_key_data"] = packed(content.key_data(shown))
        if (measured := sum(map(len, taken))) != self._measured:
            traits["_faults"] = packed(content.fault_data())
        self._shown, self._drawn, self._measured = shown, drawn, measured
        return traits

    def _scan(self, keys: Sequence[str]) -> bool:
        """Returns whether any keys are left."""
        content = self._content
        with self._changing:
            for name in content.faults.measures:
                content.faults.measure(name, keys)
            is_done = not content.faults.pending()
            if is_done and content.faults.marks:
                worst = content.worst_key()
                self.select(key=worst, color=content.telling_color(worst))
            else:
                self.select()
        return not is_done

    def _answer(self, action: str, details: dict[str, Any]) -> Any:
        if action == "scan":
            return self._scan(self._content.next_to_scan())
        # The browser names a key by its number, because its text there is made printable.
        if "key" in details:
            details = details | {"key": self._content.keys[details["key"]]}
        if action == "select":
            return self.select(**details)
        shard_map, reader = (
            self._content.changed(self._shown, details).shard_map,
            self._content.reader,
        )
        assert shard_map is not None  # or the shard would have been refused
        row = shard_map.rows[details["shard"]] - reader.index.tensors[shard_map.key].first_row
        try:
            shard = reader.shards(shard_map.key)[row]
            return payload.values(shard_heat(shard, shard_map.key, shard_map.dims))
        except UNREADABLE as error:
            return {"error": printable(error, 2000)}

    def _page(self) -> Page:
        return self._content.static_page(self._shown.inventory, _STATIC_ROWS)

    def _figures(self) -> list[Figure]:
        from dcp_inspect.catalog.plots.layout import tensor_figure

        shard_map = self._shown.shard_map
        return [tensor_figure(shard_map)] if shard_map and payload.is_drawable(shard_map) else []
