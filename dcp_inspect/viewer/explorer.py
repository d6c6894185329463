"""`Checkpoint.explore`: the mesh viewer in a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import traitlets

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.display.page import Page
from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.selection import slices
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer import wire
from dcp_inspect.viewer.assets import script
from dcp_inspect.viewer.heat import shard_heat
from dcp_inspect.viewer.settings import Settings, Shown, changed, starting_from
from dcp_inspect.viewer.source import MEASURES, Source
from dcp_inspect.viewer.widget import SettingsWidget, packed, setting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REMEMBERED_MEASURES = 64
_CATALOG_BYTES = 1_000_000
_STATIC_ROWS = 20


def explore(
    reader: Reader,
    inventory: Inventory,
    key: str | None = None,
    *,
    rank: int | None = None,
    shard: int | None = None,
    candidate: int = 0,
    dims: Sequence[int] | int | None = None,
    color: str | int | None = None,
    search: str = "",
    against: Reader | None = None,
    deep: bool = False,
) -> Viewer:
    source = Source(reader, inventory, against, deep)
    choices = {"rank": rank, "shard": shard, "candidate": candidate, "dims": dims, "search": search}
    shown = changed(starting_from(inventory), source.opening(key, color) | choices, bool(against))
    return Viewer(source, shown)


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
    _scene = traitlets.Bytes().tag(sync=True)
    _selection = traitlets.Dict().tag(sync=True)

    def __init__(self, source: Source, shown: Shown) -> None:
        self._source, self._shown = source, shown
        self._measure = lru_cache(_REMEMBERED_MEASURES)(self._read_measure)
        self._drawn: object = None
        measures = [name for name in MEASURES if name != "diff" or source.against]
        catalog = packed(source.catalog(measures, lambda data: len(packed(data)) < _CATALOG_BYTES))
        super().__init__({"_catalog": catalog, **self._show(shown)})

    @property
    def region(self) -> tuple[slice, ...] | None:
        """The chosen shard as an index: `ckpt[viewer.key][viewer.region]` gives its values."""
        settings, _, scene = self._shown
        if scene is None or settings.shard is None:
            return None
        return slices(scene.boxes.box(settings.shard))[:-1]

    def _changed(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return self._show(changed(self._shown, changes, bool(self._source.against)))

    def _show(self, shown: Shown) -> dict[str, Any]:
        settings = shown.settings
        traits = {**asdict(settings), "_selection": self._source.selection(shown)}
        measured = settings.color if settings.color in MEASURES and shown.scene else None
        drawn = (settings.key, settings.candidate, shown.inventory, measured)
        if drawn != self._drawn:
            measures = {measured: self._measure(settings.key, measured)} if measured else {}
            traits["_scene"] = packed(self._source.scene(shown, measures))
        self._shown, self._drawn = shown, drawn
        return traits

    def _read_measure(self, key: str, name: str) -> Any:
        return self._source.measures(name, [key])[key]

    def _answer(self, action: str, details: dict[str, Any]) -> Any:
        # The browser names a key by its number, because its text there is made printable.
        if "key" in details:
            details = details | {"key": self._source.keys[details["key"]]}
        if action == "select":
            return self.select(**details)
        scene = changed(self._shown, details, bool(self._source.against)).scene
        if scene is None:
            raise UsageError("Choose a tensor's shard first.")
        reader = self._source.reader
        tensor = reader.index.tensors[scene.key]
        item = reader.index.chunk_item(tensor, int(scene.rows[details["shard"]]) - tensor.first_row)
        return wire.values(shard_heat(reader.store, item, scene.dims))

    def _page(self) -> Page:
        return self._source.static_page(self._shown.inventory, _STATIC_ROWS)

    def _figures(self) -> list[Figure]:
        from dcp_inspect.catalog.plots.layout import tensor_figure

        scene = self._shown.scene
        return [tensor_figure(scene)] if scene and wire.is_drawable(scene) else []
