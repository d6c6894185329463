"""`Checkpoint.explore`: the mesh viewer in a notebook."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import traitlets

from dcp_inspect.display.page import Page
from dcp_inspect.display.report import Report
from dcp_inspect.geometry.selection import slices
from dcp_inspect.viewer import payload, script
from dcp_inspect.viewer.content import ViewerContent
from dcp_inspect.viewer.settings import Settings, Shown
from dcp_inspect.viewer.widget import SettingsWidget, packed, setting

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

    key = setting()
    rank = setting()
    shard = setting()
    candidate = setting()
    dims = setting()
    color = setting()
    mesh = setting()
    search = setting()
    only_marked = setting()

    _catalog = traitlets.Bytes().tag(sync=True)
    _key_data = traitlets.Bytes().tag(sync=True)
    _faults = traitlets.Bytes().tag(sync=True)
    _selection = traitlets.Dict().tag(sync=True)

    def __init__(self, content: ViewerContent, shown: Shown) -> None:
        self._content, self._shown = content, shown
        self._key_data_made_from: object = None
        self._faults_version = -1
        content.read_for(shown)
        measures = content.faults.measures
        catalog = packed(content.catalog(measures, lambda data: len(packed(data)) < _CATALOG_BYTES))
        super().__init__({"_catalog": catalog, **self._trait_changes()})

    def scan(self) -> Report:
        """Read every key, mark those that are damaged, unsound or different, and go to the worst.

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
        shown = self._content.changed(self._shown, changes)
        try:
            self._content.read_for(shown)
        except BaseException:
            self._set_traits(
                self._trait_changes()
            )  # the read may have met a fault before it failed
            raise
        self._shown = shown
        return self._trait_changes()

    def _trait_changes(self) -> dict[str, Any]:
        """The large ones are packed again only when what they are made from has changed."""
        content, shown = self._content, self._shown
        settings, version = shown.settings, content.faults.version
        traits = {**asdict(settings), "_selection": content.selection(shown)}
        made_from = (settings.key, settings.candidate, shown.inventory, version)
        if made_from != self._key_data_made_from:
            traits["_key_data"] = packed(content.key_data(shown))
        if version != self._faults_version:
            traits["_faults"] = packed(content.fault_data())
        self._key_data_made_from, self._faults_version = made_from, version
        return traits

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Whatever a read has found is shown, even if it then fails."""
        with self._changing:
            try:
                yield
            finally:
                self._set_traits(self._trait_changes())

    def _scan(self, keys: Sequence[str]) -> bool:
        """Returns whether any keys are left."""
        content = self._content
        with self._reading():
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
        shard_map = self._content.changed(self._shown, details).shard_map
        assert shard_map is not None  # or the shard would have been refused
        with self._reading():
            return self._content.shard_values(shard_map, details["shard"])

    def _page(self) -> Page:
        return self._content.static_page(self._shown.inventory, _STATIC_ROWS)

    def _figures(self) -> list[Figure]:
        from dcp_inspect.catalog.plots.layout import tensor_figure

        shard_map = self._shown.shard_map
        return [tensor_figure(shard_map)] if shard_map and payload.is_drawable(shard_map) else []
