"""`Checkpoint.to_html`: the summary, the findings and the viewer in one file."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.shard_map import ShardMap, shard_map
from dcp_inspect.catalog.summary import summarize, summary_page, tensor_table
from dcp_inspect.display.page import Note, Page
from dcp_inspect.display.report import outcome_page
from dcp_inspect.errors import UsageError
from dcp_inspect.export.destination import work_folder
from dcp_inspect.findings import Outcome
from dcp_inspect.formats import names
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import LocalStore
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer import wire
from dcp_inspect.viewer.document import OPENING, as_json, document
from dcp_inspect.viewer.settings import changed, starting_from
from dcp_inspect.viewer.shard_measures import Measure
from dcp_inspect.viewer.source import Source
from dcp_inspect.viewer.wire import Data
from dcp_inspect.wording import counted, some

# Characters of JSON.
CATALOG_BUDGET = 4_000_000
SCENES_BUDGET = 10_000_000
PLACES_BUDGET = 2_000_000
_MOST_CANDIDATES = 6
_TABLE_ROWS = 200


def to_html(
    reader: Reader,
    inventory: Inventory,
    path: PathLike,
    *,
    key: str | None = None,
    deep: bool = False,
    values: bool = False,
    against: Reader | None = None,
) -> Path:
    return write_page(Source(reader, inventory, against, deep), path, key, values)[0]


def write_page(
    source: Source, path: PathLike, key: str | None, values: bool
) -> tuple[Path, Outcome]:
    target, label = _destination(path, source.reader)
    with work_folder(target, label) as work:
        text = _document(source, key, values)
        with (work / "page").open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(work / "page", target)
    return target, source.health.diagnosis.outcome


def _destination(path: PathLike, reader: Reader) -> tuple[Path, str]:
    """Only an earlier page is replaced, so that a slip of the hand costs no data."""
    typed = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not typed.strip() or "\0" in typed or "://" in typed.strip().removeprefix("file://"):
        raise UsageError("The page is written to a local file. Give its path, as in 'report.html'.")
    place = store_at(typed)
    target = Path(os.path.realpath(place.location))
    if target.is_dir() or typed.endswith(("/", os.sep)):
        raise UsageError(f"{place.quoted()} is a folder. Give a file, as in 'report.html'.")
    root = os.path.realpath(reader.store.location)
    inside = isinstance(reader.store, LocalStore) and target.is_relative_to(root)
    own = inside and target.relative_to(root).as_posix() in reader.index.file_names
    if own or names.is_checkpoint([target.name]):
        raise UsageError(f"{place.quoted()} is the name of a checkpoint's file. Choose another.")
    if target.exists() and not _is_replaceable(target, inside):
        raise UsageError(
            f"{place.quoted()} exists and is not a page that can be replaced. Choose another "
            "name, or remove it first."
        )
    return target, place.label


def _is_replaceable(file: Path, in_checkpoint: bool) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(len(OPENING))
    is_html = not start or file.suffix.lower() in (".html", ".htm")
    return start == OPENING.encode() or (is_html and not in_checkpoint)


def _document(source: Source, key: str | None, values: bool) -> str:
    shown = changed(starting_from(source.inventory), source.opening(key, None), True)
    wanted = [name for name, on in (("nan", values), ("diff", source.against)) if on]
    tensors = list(source.index.tensors)
    measures = {name: source.measures(name, tensors) if tensors else {} for name in wanted}
    catalog = source.catalog(wanted, lambda data: len(as_json(data)) <= CATALOG_BUDGET)
    listed = source.keys[: len(catalog["kind"])]
    for name, measure in measures.get("nan", {}).items():
        if measure.is_alarming:
            catalog["marks"].setdefault(source.numbers[name], "warning")
    packer = _Packer(source, measures, values)
    first = [] if shown.settings.key is None else [shown.settings.key]
    packer.add_all([*first, *sorted(listed, key=lambda key: key not in source.health.marks)])
    data = {
        "catalog": catalog,
        "selection": source.selection(shown),
        "scenes": packer.scenes,
        "parts": packer.parts,
        "leftOut": "This key was left out, to keep the page small. Export with key= to have it.",
    }
    bounds = Page("About this page", parts=[*packer.omissions(), *_value_notes(measures)])
    summary, findings = _summary(source), outcome_page(source.health.diagnosis.outcome)
    return document(source.reader.store.label, [summary], data, [findings, bounds])


def _summary(source: Source) -> Page:
    overview = summarize(source.reader, source.inventory)
    rows = source.inventory.tensor_rows(islice(source.index.tensors, _TABLE_ROWS))
    table = tensor_table("Tensors", rows, overview.tensors - len(rows), folded=True)
    page = summary_page(overview, [table])
    verdict = wire.verdict(source.health.diagnosis.outcome, source.deep)
    facts = [fact for fact in page.facts if fact[0] != "health"]
    facts.append(("health", f"{verdict['text']}; the findings are below the viewer"))
    return replace(page, facts=facts, tone=verdict["tone"])


def _value_notes(measures: Mapping[str, Mapping[str, Measure]]) -> list[Note]:
    notes = []
    if "nan" not in measures:
        left_out = "Neither objects' values nor counts of NaN are here; values=True adds them."
        notes.append(Note("No values:", left_out))
    for name, label in (
        ("nan", "NaN or infinite"),
        ("diff", "Different from the other checkpoint"),
    ):
        if name in measures:
            hit = [key for key, measure in measures[name].items() if measure.is_alarming]
            unread = sum(not measure.is_complete for measure in measures[name].values())
            text = f"{some(hit, 10) or 'no tensor'}."
            text += f" {counted(unread, 'tensor')} could not be judged in full." if unread else ""
            notes.append(Note(f"{label}:", text, "warning" if hit or unread else "good"))
    return notes


class _Packer:
    """Every key's scene, within a budget. What tensors have in common is stored once."""

    def __init__(
        self, source: Source, measures: Mapping[str, Mapping[str, Measure]], previews: bool
    ) -> None:
        self._source, self._measures, self._previews = source, measures, previews
        self.scenes: dict[int, Data] = {}
        self.parts: list[Data] = []
        self._part_numbers: dict[str, int] = {}
        self._drawings: dict[object, tuple[ShardMap, int | None]] = {}
        self._spent = self._spent_on_places = self._placeless = 0
        self._has_more_candidates = False

    def add_all(self, keys: Sequence[str]) -> None:
        source = self._source
        for key in dict.fromkeys(keys):
            if self._spent > SCENES_BUDGET:
                return
            is_tensor = key in source.index.tensors
            scene = self._tensor(key) if is_tensor else source.undrawn(key, self._previews)
            if self.scenes:  # the tree names every key but, possibly, the first
                del scene["name"]
            self._spent += len(as_json(scene | {"places": None}))
            self.scenes[source.numbers[key]] = scene

    def omissions(self) -> list[Note]:
        keys = len(self._source.keys) - len(self.scenes)
        texts = [
            keys and f"{counted(keys, 'key')} cannot be shown in the viewer.",
            self._placeless and f"{counted(self._placeless, 'shard')} have no file and byte range.",
            self._has_more_candidates
            and f"Candidates past each tensor's first {_MOST_CANDIDATES}.",
        ]
        kernel = "Typing a mesh and reading a shard's values need explore() in a notebook."
        notes = [Note("Left out to keep it small:", text, "info") for text in texts if text]
        return [*notes, Note("No kernel:", kernel)]

    def _tensor(self, key: str) -> Data:
        source, signature = self._source, self._signature(key)
        if signature not in self._drawings:
            scene = shard_map(source.inventory, key)
            self._drawings[signature] = scene, self._drawing(scene)
        like, drawing = self._drawings[signature]
        if drawing is None:
            return source.undrawn(key, preview=False)
        measures = {name: by_key[key] for name, by_key in self._measures.items()}
        drawn = {"drawing": drawing, "places": self._places(key, like)}
        return source.particulars(key, like, measures) | drawn

    def _signature(self, key: str) -> object:
        """Equal for tensors whose scenes differ only in the key and the rows."""
        index, layout = self._source.index, self._source.inventory.layouts[key]
        tensor, digest = index.tensors[key], hashlib.blake2b()
        for column in (tensor.chunks.offsets, tensor.chunks.sizes, index.rank[tensor.rows]):
            digest.update(column.tobytes())
        # Where a box has several copies, damage decides which one is shown.
        digest.update(self._source.health.diagnosis.damaged[tensor.rows].tobytes())
        recorded = layout.evidence == "recorded" and (layout.mesh, layout.placements)
        return tensor.shape, digest.digest(), recorded

    def _drawing(self, scene: ShardMap) -> int | None:
        if not wire.is_drawable(scene):
            return None
        inventory = self._source.inventory
        pairs = inventory.layouts[scene.key].candidates
        offered = range(len(pairs))[:_MOST_CANDIDATES]
        self._has_more_candidates |= len(offered) < len(pairs)
        scenes = [scene, *(shard_map(inventory, scene.key, number) for number in offered[1:])]
        layouts = [self._part(wire.layout(one)) for one in scenes]
        candidates = wire.candidates(pairs, offered)
        return self._part(
            {"geometry": wire.geometry(scene), "layouts": layouts, "candidates": candidates}
        )

    def _places(self, key: str, like: ShardMap) -> Data | None:
        index = self._source.index
        if self._spent_on_places > PLACES_BUDGET:
            self._placeless += len(like.rows)
            return None
        rows = like.rows + (index.tensors[key].first_row - index.tensors[like.key].first_row)
        places = wire.byte_ranges(index, rows) | {"files": self._part(wire.files(index, rows))}
        self._spent_on_places += len(as_json(places))
        return places

    def _part(self, data: Data) -> int:
        text = as_json(data)
        if text not in self._part_numbers:
            self._part_numbers[text] = len(self.parts)
            self.parts.append(data)
            self._spent += len(text)
        return self._part_numbers[text]
