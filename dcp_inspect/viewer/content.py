"""One checkpoint as the viewer's browser code needs it, for the widget and for the page alike.

`Checkpoint.explore`, `to_html` and a history each make a `ViewerContent`. Its methods give the JSON
data of the catalog of keys, of the findings, and of the chosen key.
"""

from __future__ import annotations

import pprint
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any

from dcp_inspect import mention
from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.shard_map import ShardMap
from dcp_inspect.display.page import Note, Page, Table
from dcp_inspect.errors import UNREADABLE, ChangedError, CheckpointError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.pickle.placeholder import bounded_repr
from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer import payload
from dcp_inspect.viewer.faults import WORST_MARK_FIRST, Faults, mark_of
from dcp_inspect.viewer.measures import MeasureName, badness
from dcp_inspect.viewer.payload import Data
from dcp_inspect.viewer.settings import Shown, changed, color_axis, starting_from
from dcp_inspect.wording import byte_size, counted, printable, rank_list, shape_text, some

_SCAN_STEP_BYTES = 2**26, 2**30
_SCAN_STEPS = 50
_MOST_KEYS = 100_000
_MOST_CANDIDATES = 100
_PREVIEWED_BYTES = 2**20
_PREVIEW_LENGTH = 20_000
_NOT_ON_DISK = {
    "in memory": "not on disk: a save or an export would write these shards",
    "edited": "not on disk: an export would write these shards",
    "simulated": "not on disk: the simulated job would write these shards",
}


class ViewerContent:
    """The browser knows a key by its position in `keys`, which are all unless `only` names some."""

    def __init__(
        self,
        reader: Reader,
        inventory: Inventory,
        against: Reader | None,
        deep: bool,
        only: Sequence[str] | None = None,
        from_history: Sequence[Finding] | None = None,
    ):
        self.reader, self.index, self.inventory = reader, reader.index, inventory
        self.has_files = reader.provenance == "written"
        """Any other index names the files that a save or an export would write. None is shown."""
        self.faults = Faults(reader, against, deep, from_history)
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
        marks = self.faults.marks
        for mark in WORST_MARK_FIRST:
            marked = [key for key in self.keys if mark in marks.get(key, ())]
            if marked:
                return max(marked, key=lambda key: (self._size_of_fault(key), self._interest(key)))
        return max(self.keys, key=self._interest, default=None)

    def _size_of_fault(self, key: str) -> tuple[Any, ...]:
        size = self.faults.size(key)
        if key not in self.index.tensors or not any(size):
            return ()
        return self.inventory.roles[key] == "model", size

    def _interest(self, key: str) -> tuple[int, ...]:
        """A matrix that is cut both ways shows the most about a mesh."""
        if key not in self.index.tensors:
            return ()
        chunks = self.index.tensors[key].chunks
        cut_dimensions = int(chunks.offsets.any(axis=0).sum())
        return min(cut_dimensions, 2), chunks.ndim == 2, len(chunks)

    def telling_color(self, key: str | None) -> str:
        """The colouring that shows what is known to be wrong with a key."""
        faults = self.faults
        if key is None or key not in self.index.tensors:
            return "diff" if faults.against else "rank"
        measures = faults.measures_of(key)
        not_finite, gaps = measures.get("nan"), measures.get("diff")
        if not_finite and not_finite.size:
            # A NaN that both checkpoints have is no difference, so those colours would hide it.
            hit = [box for box, count in not_finite.by_box.items() if badness(count)]
            is_new = gaps is not None and all(gaps.of(box) in ("nan", "inf") for box in hit)
            return "diff" if is_new and not faults.expects_differences else "nan"
        for findings in faults.box_findings(key).values():
            if any(mark_of(finding) == "error" for finding in findings):
                return "findings"
        if faults.against:
            return "diff"
        return "findings" if faults.is_read(key) and key in faults.marks else "rank"

    def changed(self, shown: Shown, changes: Mapping[str, Any]) -> Shown:
        return changed(shown, changes, self.lacking_colors())

    def lacking_colors(self) -> dict[str, str]:
        """The colourings that cannot be had, each with what it needs."""
        if not self.faults.has_values:
            return dict.fromkeys(("nan", "diff"), "values, which a simulated job lacks")
        if not self.faults.against:
            return {"diff": f"another checkpoint: pass {mention.option('against')}"}
        return {}

    def read_for(self, shown: Shown) -> None:
        """Read what showing it takes, so that the findings have grown before they are sent."""
        key, color = shown.settings.key, shown.settings.color
        if key is None:
            return
        for name in self.faults.measures:
            if color == name:
                self.faults.measure(name, [key])
        if key in self.index.objects and self._is_previewed(key) and self.faults.has_values:
            with suppress(CheckpointError):  # the preview tells of it
                self.faults.measure("nan", [key])

    def fault_data(self) -> Data:
        """What reading changes: the verdict, the marks, and how far a scan has come."""
        faults, sizes = self.faults, self._sizes
        pending = [key for key in faults.pending() if key in sizes and faults.has_values]
        bytes_left = sum(sizes[key] for key in pending)
        scanned = {
            "keys": len(self.keys) - len(pending),
            "total": len(self.keys),
            "share": 1 - bytes_left / (sum(sizes.values()) or 1),
        }
        marks = {}
        for key, of_key in faults.marks.items():
            if key in self.numbers:
                marks[self.numbers[key]] = sorted(of_key)
        return {
            "verdict": payload.verdict(faults.outcome(), faults.headline(), self.numbers),
            "casualties": payload.casualties(faults.diagnosis, self.numbers),
            "marks": marks,
            "scanned": scanned,
        }

    def next_to_scan(self) -> list[str]:
        """Few enough keys for clicks not to wait long, and enough to keep the steps few."""
        low, high = _SCAN_STEP_BYTES
        step = min(max(sum(self._sizes.values()) // _SCAN_STEPS, low), high)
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
        """With as many keys as `fits` allows. `measures` are those that can be shown."""
        masthead = self._masthead(measures)
        count = min(len(self.keys), _MOST_KEYS)
        while True:
            catalog = masthead | self._listed(self.keys[:count])
            if not count or fits(catalog):
                return catalog
            count //= 2

    def key_data(self, shown: Shown) -> Data:
        key, shard_map = shown.settings.key, shown.shard_map
        if key is None or shard_map is None or not payload.is_drawable(shard_map):
            return self.undrawn(key, preview=True)
        pairs = shown.inventory.layouts[key].candidates
        offered = set(range(min(len(pairs), _MOST_CANDIDATES)))
        if pairs:
            offered.add(shard_map.candidate)
        data = self.particulars(key, shard_map) | {
            "geometry": payload.geometry(shard_map),
            "layout": self.layout(shard_map, shown.inventory),
            "candidates": payload.candidates(pairs, sorted(offered)),
        }
        if self.has_files:
            files, ranges = payload.places(self.index, key, shard_map)
            data["places"] = files | ranges
        return data

    def layout(self, shard_map: ShardMap, inventory: Inventory) -> Data:
        data = payload.layout(shard_map)
        data["isInDoubt"] = inventory.layouts[shard_map.key].ambiguity_matters
        if not self.has_files:
            del data["note"]  # it speaks of what ranks wrote
        return data

    def particulars(self, key: str, like: ShardMap) -> Data:
        """What a tensor does not share with others that have the boxes of `like`."""
        faults = self.faults
        data = self._heading(key)
        data["itemSize"] = item_size(self.index.tensors[key].dtype)
        if faults.expects_differences:
            data["expectsDifferences"] = True
        if key in faults.marks:
            data["damage"] = payload.damage(faults.damage(key), like.boxes)
            data["shardFindings"] = payload.box_findings(faults.box_findings(key), like.boxes)
        for name, measure in faults.measures_of(key).items():
            data.setdefault("measures", {})[name] = payload.measure(measure, like.boxes)
        return data

    def shard_values(self, shard_map: ShardMap, shard: int) -> Data:
        box = shard_map.boxes.box(shard)
        try:
            return payload.values(self.faults.read_shard(shard_map.key, box, shard_map.dims))
        except (*UNREADABLE, ChangedError) as error:
            return {"error": printable(error, 2000)}

    def undrawn(self, key: str | None, preview: bool) -> Data:
        """For an object, or a tensor that is too large to draw."""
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
        if not preview and self.faults.has_values:
            option = mention.option("values", True)
            return data | {"notice": f"Its value is not in this page; {option} includes it."}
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
        parts = [counted(index.world_size, "rank")] if index.world_size else []
        parts += [counted(len(index.tensors), "tensor"), counted(index.chunk_count, "shard")]
        if self.has_files:
            parts.append(f"{byte_size(sum(info.size for info in index.listing.values()))} on disk")
        else:
            parts.append(_NOT_ON_DISK[self.reader.provenance])
        return " · ".join(parts)

    def _masthead(self, measures: Collection[MeasureName]) -> Data:
        ranks, against = self.inventory.rank_columns(), self.faults.against
        needs = {"nan": mention.option("values", True), "diff": mention.option("against")}
        if self.faults.has_values:
            needs = {name: need for name, need in needs.items() if name not in measures}
        else:
            needs = dict.fromkeys(needs, "values")
        known = min(self.index.world_size or 0, payload.MOST_DRAWN)
        return {
            "title": printable(self.reader.label, 100),
            "summary": self._contents(),
            "against": against and printable(against.label, 100),
            "provenance": self.reader.provenance,
            "palette": payload.PALETTE,
            "needs": needs,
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
        tensor = self.index.tensors.get(key)
        if tensor:
            return shape_text(tensor.shape), tensor.nbytes
        rows = self.index.objects.get(key)
        return ("object", self.index.file_length.item(rows[0])) if rows else ("lost", 0)

    def _heading(self, key: str) -> Data:
        kind, nbytes = self._kind(key)
        summary = f"{kind} · {byte_size(nbytes)}"
        tensor = self.index.tensors.get(key)
        if tensor:
            stored = f"{byte_size(nbytes)} in {counted(len(tensor.chunks), 'shard')}"
            summary = f"{kind} · {printable(tensor.dtype, 60)} · {stored}"
        findings = payload.key_findings(self.faults.findings(key))
        return {"name": printable(key, 500), "summary": summary, "findings": findings}

    def _is_previewed(self, key: str) -> bool:
        return self._kind(key)[1] <= _PREVIEWED_BYTES

    def _preview(self, key: str) -> Data:
        if not self._is_previewed(key):
            return {"notice": f"It is too large to show here. Use {mention.call('read', 'key')}."}
        try:
            value = self.faults.reader.read([key])[key]
        except CheckpointError as error:
            if key in self.faults.lost_keys:
                return {"notice": "Its value cannot be read."}  # and a finding says why
            return {"notice": printable(error, 2000)}
        text = value if isinstance(value, str) else bounded_repr(value, _PREVIEW_LENGTH)
        if len(text) > _PREVIEW_LENGTH:
            text = f"{text[:_PREVIEW_LENGTH]}…"
        elif not isinstance(value, str):
            text = pprint.pformat(value, sort_dicts=False, compact=True)
        return {"value": "\n".join(map(printable, text.split("\n")))}
