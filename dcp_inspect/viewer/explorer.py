"""`Checkpoint.explore`: the mesh viewer in a notebook."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import traitlets

from dcp_inspect.display.page import Page
from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.selection import slices
from dcp_inspect.viewer import payload, script
from dcp_inspect.viewer.content import MEASURES, ViewerContent
from dcp_inspect.viewer.measures import shard_heat
from dcp_inspect.viewer.settings import Settings, Shown
from dcp_inspect.viewer.widget import SettingsWidget, packed, setting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REMEMBERED_MEASURES = 64
_CATALOG_BYTES = 1_000_000
_STATIC_ROWS = 20


class Viewer(SettingsWidget):
    """A tree of keys beside the mesh and the chosen tensor's shards. Get one from `explore`.

    Its settings follow the clicks, and can be assigned and observed: `key`, `rank`, `shard`,
    `candidate`, `dims`, `color`, `mesh` and `search`.
    """

    _esm = script("explore_widget.js")
    _SETTINGS = tuple(field.name for field in fields(Settings))

    key, rank, shard, candidate = setting(), setting(), setting(), setting()
    dims, color, mesh, search = setting(), setting(), setting(), setting()

    _catalog = traitlets.Bytes().tag(sync=True)
    _key_data = traitlets.Bytes().tag(sync=True)
    _selection = traitlets.Dict().tag(sync=True)

    def __init__(self, content: ViewerContent, shown: Shown) -> None:
        self._content, self._shown = content, shown
        self._measure = lru_cache(_REMEMBERED_MEASURES)(self._read_measure)
        self._drawn: object = None
        measures = [name for name in MEASURES if name != "diff" or content.against]
        catalog = packed(content.catalog(measures, lambda data: len(packed(data)) < _CATALOG_BYTES))
        super().__init__({"_catalog": catalog, **self._show(shown)})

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
        settings = shown.settings
        traits = {**asdict(settings), "_selection": self._content.selection(shown)}
        measured = settings.color if settings.color in MEASURES and shown.shard_map else None
        drawn = (settings.key, settings.candidate, shown.inventory, measured)
        if drawn != self._drawn:
            measures = {measured: self._measure(settings.key, measured)} if measured else {}
            traits["_key_data"] = packed(self._content.key_data(shown, measures))
        self._shown, self._drawn = shown, drawn
        return traits

    def _read_measure(self, key: str, name: str) -> Any:
        return self._content.measures(name, [key])[key]

    def _answer(self, action: str, details: dict[str, Any]) -> Any:
        # The browser names a key by its number, because its text there is made printable.
        if "key" in details:
            details = details | {"key": self._content.keys[details["key"]]}
        if action == "select":
            return self.select(**details)
        shard_map = self._content.changed(self._shown, details).shard_map
        if shard_map is None:
            raise UsageError("Choose a tensor's shard first.")
        reader, key = self._content.reader, shard_map.key
        chunk = int(shard_map.rows[details["shard"]]) - reader.index.tensors[key].first_row
        return payload.values(shard_heat(reader.shards(key)[chunk], key, shard_map.dims))

    def _page(self) -> Page:
        return self._content.static_page(self._shown.inventory, _STATIC_ROWS)

    def _figures(self) -> list[Figure]:
        from dcp_inspect.catalog.plots.layout import tensor_figure

        shard_map = self._shown.shard_map
        return [tensor_figure(shard_map)] if shard_map and payload.is_drawable(shard_map) else []
