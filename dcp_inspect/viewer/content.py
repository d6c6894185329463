"""One checkpoint as the viewer's browser code needs it, for the widget and for the page alike."""

from __future__ import annotations

import pprint
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.shard_map import ShardMap
from dcp_inspect.display.page import Note, Page, Table
from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.pickle.placeholder import bounded_repr
from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer import payload
from dcp_inspect.viewer.faults import WORST_MARK_FIRST, Faults
from dcp_inspect.viewer.measures import MeasureName, shard_heat
from dcp_inspect.viewer.payload import Data
from dcp_inspect.viewer.settings import Shown, changed, color_axis, starting_from
from dcp_inspect.wording import byte_size, counted, printable, prose, rank_list, shape_text, some

_SCAN_STEP_BYTES = 2**26, 2**30
_MOST_KEYS = 100_000
_MOST_CANDIDATES = 100
_PREVIEWED_BYTES = 2**20
_PREVIEW_LENGTH = 20_000


class ViewerContent:
    """The browser knows a key by its position in `keys`."""

    def __init__(
        self,
        reader: Reader,
        inventory: Inventory,
        against: Reader | None,
        deep: bool,
        only: Sequence[str] | None = None,
    ):
        self.reader, self.index, self.inventory = reader, reader.index, inventory
        self.has_files = reader.origins() is None
        """A state dict's index names the files that an export would write. None is shown."""
        self.faults = Faults(reader, against, deep)
        self.keys = self.faults.keys if only is None else list(only)
        self.numbers: dict[str | None, int] = {key: at for at, key in enumerate(self.keys)}

    def opening(
        self,
        key: str | None,
        color: str | int | None = None,
        first: Collection[MeasureName] = (),
        **choices: Any,
    ) -> Shown:
        """By default, the worst key, in the colours that show its fault.

        The measures of `first` are taken of every key, once a wrong key has been refused.
        """
        start = starting_from(self.inventory)
        if first and key is not None:
            self.changed(start, {"key": key})
        for name in first:
            self.faults.measure(name, self.keys)
        key = self.worst_key() if key is None else key
        color = self.telling_color(key) if color is None else color
        return self.changed(start, {"key": key, "color": color, **choices})

    def worst_key(self) -> str | None:
        """Of the keys with the worst mark, weights come first, then what shows the mesh best."""
        tensors, marks = self.index.tensors, self.faults.marks

        def merit(key: str) -> tuple[Any, ...]:
            if key not in tensors:
                return ()
            chunks, size = tensors[key].chunks, self.faults.size(key)
            fault = (self.inventory.roles[key] == "model", size) if any(size) else ()
            return (
                fault,
                min(int(chunks.offsets.any(axis=0).sum()), 2),
                chunks.ndim == 2,
                len(chunks),
            )

        for mark in WORST_MARK_FIRST:
            if marked := [key for key in self.keys if mark in marks.get(key, ())]:
                return max(marked, key=merit)
        return max(self.keys, key=merit, default=None)

    def telling_color(self, key: str | None) -> str:
        measures = self.faults.measures
        hit = [name for name, by_key in measures.items() if key in by_key and by_key[key].findings]
        return hit[-1] if hit else "diff" if self.faults.against else "rank"

    def changed(self, shown: Shown, changes: Mapping[str, Any]) -> Shown:
        return changed(shown, changes, can_diff=self.faults.against is not None)

    def fault_data(self) -> Data:
        """What a scan changes: the verdict, the marks, and how far it has come."""
        faults, sizes = self.faults, self._sizes
        pending = [key for key in faults.pending() if key in sizes]
        share = 1 - sum(sizes[key] for key in pending) / (sum(sizes.values()) or 1)
        marks = {self.numbers[key]: sorted(of) for key, of in faults.marks.items() if key in sizes}
        total = len(self.keys if faults.against else self.index.tensors)
        scanned = {"keys": total - len(pending), "total": total, "share": share}
        return {"verdict": payload.verdict(faults), "marks": marks, "scanned": scanned}

    def next_to_scan(self) -> list[str]:
        """Few enough keys for clicks not to wait long, and enough to keep the steps few."""
        low, high = _SCAN_STEP_BYTES
        step = min(max(sum(self._sizes.values()) // 50, low), high)
        batches = batched_by_weight(self.faults.pending(), self._sizes.__getitem__, step)
        return next(iter(batches), [])

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {key: self._kind(key)[1] for key in self.keys}

    def selection(self, shown: Shown) -> Data:
        settings = shown.settings
        axis = color_axis(settings.color, shown.shard_map)
        color = settings.color if axis is None else axis
        return asdict(settings) | {"key": self.numbers.get(settings.key), "color": color}

    def catalog(self, measures: Collection[MeasureName], fits: Callable[[Data], bool]) -> Data:
        """With as many keys as `fits` allows."""
        head, count = self._masthead(measures), min(len(self.keys), _MOST_KEYS)
        while not fits(catalog := head | self._listed(self.keys[:count])) and count:
            count //= 2
        return catalog

    def key_data(self, shown: Shown) -> Data:
        key, shard_map = shown.settings.key, shown.shard_map
        if key is None or shard_map is None or not payload.is_drawable(shard_map):
            return self.undrawn(key, preview=True)
        pairs = shown.inventory.layouts[key].candidates
        offered = (
            sorted({*range(len(pairs))[:_MOST_CANDIDATES], shard_map.candidate}) if pairs else []
        )
        data = self.particulars(key, shard_map) | {
            "geometry": payload.geometry(shard_map),
            "layout": payload.layout(shard_map),
            "candidates": payload.candidates(pairs, offered),
        }
        if self.has_files:
            rows = shard_map.rows
            data["places"] = payload.files(self.index, rows) | payload.byte_ranges(self.index, rows)
        return data

    def particulars(self, key: str, like: ShardMap) -> Data:
        """What a tensor does not share with others that have the boxes of `like`."""
        data = self._heading(key) | {"itemSize": item_size(self.index.tensors[key].dtype)}
        if key in self.faults.marks:
            data["damage"] = payload.damage(self.faults.damage(key), like.boxes)
        taken = {name: of[key] for name, of in self.faults.measures.items() if key in of}
        if taken:
            data["measures"] = {n: payload.measure(one, like.boxes) for n, one in taken.items()}
        return data

    def shard_values(self, shard_map: ShardMap, shard: int) -> Data:
        key = shard_map.key
        chunk = shard_map.rows[shard] - self.index.tensors[key].first_row
        try:
            return payload.values(shard_heat(self.reader.shards(key)[chunk], key, shard_map.dims))
        except UNREADABLE as error:
            return {"error": printable(error, 2000)}

    def undrawn(self, key: str | None, preview: bool) -> Data:
        if key is None:
            return {"name": "", "summary": "", "notice": "This checkpoint has no keys."}
        data = self._heading(key)
        if key in self.index.tensors:
            limit = f"The viewer draws at most {payload.MOST_DRAWN:,} shards or ranks."
            return data | {"notice": f"{limit} The shards frame, in Python, lists them all."}
        if key in self.index.objects and self.has_files:
            items = self.index.items(key)
            ranks = [item.rank for item in items if item.rank is not None]
            files = [item.file for item in items if item.file is not None]
            data["facts"] = [("written by", ranks and rank_list(ranks)), ("file", some(files, 3))]
        if not preview:
            return data | {
                "notice": prose("Its value is not in this page; values=True includes it.")
            }
        return data | self._preview(key)

    def static_page(self, inventory: Inventory, most_rows: int) -> Page:
        """The keys as a table, for wherever the viewer cannot run."""
        folds, rows = fold_keys(self.keys), []
        for fold in folds[:most_rows]:
            kinds = [self._kind(self.keys[member]) for member in fold.members]
            kind = kinds[0][0] if len({name for name, _ in kinds}) == 1 else "various"
            rows.append((fold.label, len(kinds), kind, byte_size(sum(size for _, size in kinds))))
        table = Table("Keys", ("key", "count", "shape", "size"), rows, len(folds) - len(rows))
        tone, sentence, badge = self.faults.headline()
        facts = [("contents", self._contents()), ("mesh", inventory.layouts.describe())]
        note = Note("Health", badge if tone == "good" else sentence, tone)
        return Page(f"Checkpoint {self.reader.label}", "plain", facts, [note, table])

    def _contents(self) -> str:
        index = self.index
        size = f"{byte_size(sum(info.size for info in index.listing.values()))} on disk"
        size = size if self.has_files else "not on disk: an export would write these shards"
        ranks = [counted(index.world_size, "rank")] if index.world_size else []
        parts = [counted(len(index.tensors), "tensor"), counted(index.chunk_count, "shard"), size]
        return " · ".join([*ranks, *parts])

    def _masthead(self, measures: Collection[MeasureName]) -> Data:
        ranks, against = self.inventory.rank_columns(), self.faults.against
        needs = {"nan": "values=True", "diff": "against="}
        known = min(self.index.world_size or 0, payload.MOST_DRAWN)
        return {
            "title": printable(self.reader.label, 100),
            "summary": self._contents(),
            "against": against and printable(against.label, 100),
            "hasFiles": self.has_files,
            "palette": payload.PALETTE,
            "needs": {name: prose(need) for name, need in needs.items() if name not in measures},
            "rankItems": ranks["items"][:known].tolist(),
            "rankBytes": ranks["file_length"][:known].tolist(),
        }

    def _listed(self, keys: Sequence[str]) -> Data:
        kinds: dict[tuple[str, int], int] = {}
        kind_of_key = [kinds.setdefault(self._kind(key), len(kinds)) for key in keys]
        return {
            "folds": list(map(payload.fold, fold_keys(keys))),
            "kinds": list(kinds),
            "kind": kind_of_key,
            "omitted": len(self.faults.keys) - len(keys),
        }

    def _kind(self, key: str) -> tuple[str, int]:
        """A word or a shape, and the bytes."""
        if tensor := self.index.tensors.get(key):
            return shape_text(tensor.shape), tensor.nbytes
        rows = self.index.objects.get(key)
        return ("object", self.index.file_length.item(rows[0])) if rows else ("lost", 0)

    def _heading(self, key: str) -> Data:
        kind, nbytes = self._kind(key)
        parts = [kind, byte_size(nbytes)]
        if tensor := self.index.tensors.get(key):
            stored = f"{parts[1]} in {counted(len(tensor.chunks), 'shard')}"
            parts = [kind, printable(tensor.dtype, 60), stored]
        data: Data = {"name": printable(key, 500), "summary": " · ".join(parts)}
        return data | {"findings": payload.findings(self.faults.findings(key))}

    def _preview(self, key: str) -> Data:
        if self._kind(key)[1] > _PREVIEWED_BYTES:
            return {"notice": prose("It is too large to show here. Use read(key).")}
        try:
            value = self.reader.read([key])[key]
        except CheckpointError as error:
            return {"notice": prose(error, 2000)}
        text = value if isinstance(value, str) else bounded_repr(value, _PREVIEW_LENGTH)
        if len(text) > _PREVIEW_LENGTH:
            text = f"{text[:_PREVIEW_LENGTH]}…"
        elif not isinstance(value, str):
            text = pprint.pformat(value, sort_dicts=False, compact=True)
        return {"value": "\n".join(map(printable, text.split("\n")))}
