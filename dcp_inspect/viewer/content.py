"""One checkpoint as the viewer's browser code needs it, for the widget and for the page alike."""

from __future__ import annotations

import pprint
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.shard_map import ShardMap
from dcp_inspect.check import Diagnosis, examine
from dcp_inspect.display.page import Note, Page, Table
from dcp_inspect.errors import CheckpointError
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.pickle.placeholder import bounded_repr
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer import payload
from dcp_inspect.viewer.measures import Measure, differences, not_finite
from dcp_inspect.viewer.payload import Data
from dcp_inspect.viewer.settings import Shown, changed, color_axis, starting_from
from dcp_inspect.wording import byte_size, counted, printable, rank_list, shape_text, some

MEASURES = ("nan", "diff")
_MOST_KEYS = 100_000
_MOST_CANDIDATES = 100
_PREVIEWED_BYTES = 2**20
_PREVIEW_LENGTH = 20_000


@dataclass(frozen=True, eq=False)
class KeyHealth:
    """A check's findings by key and by box, so that they can be drawn where they apply."""

    index: Index
    diagnosis: Diagnosis

    @cached_property
    def marks(self) -> dict[str, Severity]:
        """The keys that an error or a warning touches, with the worse of the two."""
        marks: dict[str, Severity] = {}
        for finding in reversed(self.diagnosis.outcome.worst_first()):
            if finding.key is not None and finding.severity != "info":
                marks[finding.key] = finding.severity
        if not self.diagnosis.outcome.ok:
            lost = self.diagnosis.lost_keys()
            for key in (*self.index.keys, *self.index.lost_keys):
                if key in lost:
                    marks[key] = "error"
                elif len(self._damaged_rows(key)):
                    marks.setdefault(key, "warning")
        return marks

    def findings(self, key: str) -> list[Finding]:
        """Those about the key, then those about the files in which it has damaged items."""
        names, files = self.index.file_names, np.unique(self.index.file[self._damaged_rows(key)])
        subjects = [(key, None), *((None, names[file]) for file in files.tolist() if file >= 0)]
        found = (one for subject in subjects for one in self._by_subject.get(subject, ()))
        return list(dict.fromkeys(found))

    def damage(self, key: str, boxes: Boxes) -> dict[int, Data]:
        """What is wrong with each damaged box, by its position in `boxes`."""
        tensor, rows = self.index.tensors[key], self._damaged_rows(key)
        sound = set(tensor.chunks[~self.diagnosis.damaged[tensor.rows]])
        damaged = tensor.chunks[rows - tensor.first_row]
        codes = dict(zip(damaged, self.diagnosis.codes[rows], strict=True))
        return {
            number: payload.damage(codes[box], is_lost=all(box[1]) and box not in sound)
            for number, box in enumerate(boxes)
            if box in codes
        }

    @cached_property
    def _by_subject(self) -> dict[tuple[str | None, str | None], list[Finding]]:
        found: dict[tuple[str | None, str | None], list[Finding]] = {}
        for finding in self.diagnosis.outcome.worst_first():
            for subject in {(finding.key, None), (None, finding.file)}:
                found.setdefault(subject, []).append(finding)
        return found

    def _damaged_rows(self, key: str) -> Ints:
        tensor = self.index.tensors.get(key)
        rows = tensor.rows if tensor else self.index.objects.get(key, range(0))
        damaged: Ints = rows.start + np.flatnonzero(self.diagnosis.damaged[rows.start : rows.stop])
        return damaged


@dataclass(frozen=True, eq=False)
class ViewerContent:
    """The browser knows a key by its position in `keys`."""

    reader: Reader
    inventory: Inventory
    against: Reader | None
    deep: bool

    @property
    def index(self) -> Index:
        return self.reader.index

    @cached_property
    def keys(self) -> list[str]:
        return [*self.index.keys, *self.index.lost_keys]

    @cached_property
    def numbers(self) -> dict[str | None, int]:
        return {key: number for number, key in enumerate(self.keys)}

    @cached_property
    def health(self) -> KeyHealth:
        return KeyHealth(self.index, examine(self.reader, self.deep))

    def opening(self, key: str | None, color: str | int | None = None, **choices: Any) -> Shown:
        """By default, a damaged tensor or else one that shows the most of the mesh."""
        key = self._most_telling_key() if key is None else key
        color = ("diff" if self.against else "rank") if color is None else color
        return self.changed(starting_from(self.inventory), {"key": key, "color": color, **choices})

    def changed(self, shown: Shown, changes: Mapping[str, Any]) -> Shown:
        return changed(shown, changes, can_diff=self.against is not None)

    def measures(self, name: str, keys: Sequence[str]) -> dict[str, Measure]:
        if name == "nan":
            return dict(not_finite(self.reader, keys))
        assert self.against is not None
        return dict(differences(self.reader, self.against, keys))

    def selection(self, shown: Shown) -> Data:
        settings = shown.settings
        axis = color_axis(settings.color, shown.shard_map)
        color = settings.color if axis is None else axis
        return asdict(settings) | {"key": self.numbers.get(settings.key), "color": color}

    def catalog(self, measures: Sequence[str], fits: Callable[[Data], bool]) -> Data:
        """With as many keys as `fits` allows."""
        head, count = self._masthead(measures), min(len(self.keys), _MOST_KEYS)
        while not fits(catalog := head | self._listed(self.keys[:count])) and count:
            count //= 2
        return catalog

    def key_data(self, shown: Shown, measures: Mapping[str, Measure]) -> Data:
        key, shard_map = shown.settings.key, shown.shard_map
        if key is None or shard_map is None or not payload.is_drawable(shard_map):
            return self.undrawn(key, preview=True)
        pairs = shown.inventory.layouts[key].candidates
        offered = (
            sorted({*range(len(pairs))[:_MOST_CANDIDATES], shard_map.candidate}) if pairs else []
        )
        return self.particulars(key, shard_map, measures) | {
            "geometry": payload.geometry(shard_map),
            "layout": payload.layout(shard_map),
            "candidates": payload.candidates(pairs, offered),
            "places": payload.files(self.index, shard_map.rows)
            | payload.byte_ranges(self.index, shard_map.rows),
        }

    def particulars(self, key: str, like: ShardMap, measures: Mapping[str, Measure]) -> Data:
        """What a tensor does not share with others that have the boxes of `like`."""
        data = self._heading(key) | {"itemSize": item_size(self.index.tensors[key].dtype)}
        if key in self.health.marks:
            data["damage"] = self.health.damage(key, like.boxes)
        if measures:
            data["measures"] = {n: payload.measure(one, like.boxes) for n, one in measures.items()}
        return data

    def undrawn(self, key: str | None, preview: bool) -> Data:
        if key is None:
            return {"name": "", "summary": "", "notice": "This checkpoint has no keys."}
        data = self._heading(key)
        if key in self.index.tensors:
            limit = f"The viewer draws at most {payload.MOST_DRAWN:,} shards or ranks."
            return data | {"notice": f"{limit} The `shards` frame lists them all."}
        if key in self.index.objects:
            items = self.index.items(key)
            ranks = [item.rank for item in items if item.rank is not None]
            files = [item.file for item in items if item.file is not None]
            data["facts"] = [("written by", ranks and rank_list(ranks)), ("file", some(files, 3))]
        if not preview:
            return data | {"notice": "Its value is not in this page; values=True includes it."}
        return data | self._preview(key)

    def static_page(self, inventory: Inventory, most_rows: int) -> Page:
        """The keys as a table, for wherever the viewer cannot run."""
        folds, rows = fold_keys(self.keys), []
        for fold in folds[:most_rows]:
            kinds = [self._kind(self.keys[member]) for member in fold.members]
            kind = kinds[0][0] if len({name for name, _ in kinds}) == 1 else "various"
            rows.append((fold.label, len(kinds), kind, byte_size(sum(size for _, size in kinds))))
        table = Table("Keys", ("key", "count", "shape", "size"), rows, len(folds) - len(rows))
        verdict = payload.verdict(self.health.diagnosis.outcome, self.deep)
        facts = [("contents", self._contents()), ("mesh", inventory.layouts.describe())]
        note = Note("Health", verdict["text"], verdict["tone"])
        return Page(f"Checkpoint {self.reader.store.label}", "plain", facts, [note, table])

    def _most_telling_key(self) -> str | None:
        tensors, marks = self.index.tensors, self.health.marks

        def merit(key: str) -> tuple[bool, int, bool, int]:
            chunks = tensors[key].chunks
            cut = int(chunks.offsets.any(axis=0).sum())
            return marks.get(key) == "error", min(cut, 2), chunks.ndim == 2, len(chunks)

        return max(tensors, key=merit) if tensors else next(iter(self.keys), None)

    def _contents(self) -> str:
        index = self.index
        size = byte_size(sum(info.size for info in index.listing.values()))
        ranks = [counted(index.world_size, "rank")] if index.world_size else []
        parts = [counted(len(index.tensors), "tensor"), counted(index.chunk_count, "shard"), size]
        return " · ".join([*ranks, *parts])

    def _masthead(self, measures: Sequence[str]) -> Data:
        ranks = self.inventory.rank_columns()
        known = min(self.index.world_size or 0, payload.MOST_DRAWN)
        return {
            "title": printable(self.reader.store.label, 100),
            "summary": self._contents(),
            "verdict": payload.verdict(self.health.diagnosis.outcome, self.deep),
            "palette": payload.PALETTE,
            "measures": measures,
            "rankItems": ranks["items"][:known].tolist(),
            "rankBytes": ranks["file_length"][:known].tolist(),
        }

    def _listed(self, keys: Sequence[str]) -> Data:
        kinds: dict[tuple[str, int], int] = {}
        kind_of_key = [kinds.setdefault(self._kind(key), len(kinds)) for key in keys]
        marks = self.health.marks
        return {
            "folds": list(map(payload.fold, fold_keys(keys))),
            "kinds": list(kinds),
            "kind": kind_of_key,
            "marks": {number: marks[key] for number, key in enumerate(keys) if key in marks},
            "omitted": len(self.keys) - len(keys),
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
        return data | {"findings": payload.findings(self.health.findings(key))}

    def _preview(self, key: str) -> Data:
        if self._kind(key)[1] > _PREVIEWED_BYTES:
            return {"notice": "It is too large to show here. Use read(key)."}
        try:
            value = self.reader.read([key])[key]
        except CheckpointError as error:
            return {"notice": printable(error, 2000)}
        text = value if isinstance(value, str) else bounded_repr(value, _PREVIEW_LENGTH)
        if len(text) > _PREVIEW_LENGTH:
            text = f"{text[:_PREVIEW_LENGTH]}…"
        elif not isinstance(value, str):
            text = pprint.pformat(value, sort_dicts=False, compact=True)
        return {"value": "\n".join(map(printable, text.split("\n")))}
