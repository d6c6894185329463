"""`Checkpoint.to_html`: the summary, the findings and the viewer in one file."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from dcp_inspect import mention
from dcp_inspect.catalog.shard_map import ShardMap, shard_map
from dcp_inspect.catalog.summary import Summary
from dcp_inspect.check.report import casualty_table
from dcp_inspect.display.page import Note, Page, Table
from dcp_inspect.display.report import finding_note, outcome_page
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.dialects import is_checkpoint
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import LocalStore
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer import asset, payload, script
from dcp_inspect.viewer.content import ViewerContent
from dcp_inspect.viewer.faults import Faults
from dcp_inspect.viewer.measures import MeasureName
from dcp_inspect.viewer.payload import Data
from dcp_inspect.viewer.settings import Shown
from dcp_inspect.wording import counted, printable, quoted
from dcp_inspect.writing.destination import work_folder

# Characters of JSON.
CATALOG_BUDGET = 4_000_000
KEYS_BUDGET = 10_000_000
PLACES_BUDGET = 2_000_000
_MOST_CANDIDATES = 6
_TABLE_ROWS = 200
_LISTED_ROWS = 20_000
_LEADING_FINDINGS = 3
_OPENING = '<!doctype html>\n<html lang="en" data-generator="dcp-inspect">\n'


def write_page(content: ViewerContent, path: PathLike, key: str | None, values: bool) -> Path:
    return write_document(path, content.reader, lambda: _document(content, key, values))


def write_document(path: PathLike, reader: Reader | None, document: Callable[[], str]) -> Path:
    """A wrong path is refused before the work of making the text."""
    target, label = _destination(path, reader)
    with work_folder(target, label) as work:
        text = document()
        with (work / "page").open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(work / "page", target)
    return target


def _destination(path: PathLike, reader: Reader | None) -> tuple[Path, str]:
    """Only an earlier page is replaced, so that a slip of the hand costs no data."""
    typed = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not typed.strip() or "\0" in typed or "://" in typed.strip().removeprefix("file://"):
        raise UsageError("The page is written to a local file. Give its path, as in 'report.html'.")
    place = store_at(typed)
    target = Path(os.path.realpath(place.location))
    if target.is_dir() or typed.endswith(("/", os.sep)):
        raise UsageError(f"{place.quoted()} is a folder. Give a file, as in 'report.html'.")
    inside = is_data_file = False
    if reader and isinstance(reader.store, LocalStore):
        root = os.path.realpath(reader.store.location)
        inside = target.is_relative_to(root)
        is_data_file = inside and target.relative_to(root).as_posix() in reader.index.file_names
    if is_data_file or is_checkpoint([target.name]):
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
        start = stream.read(len(_OPENING))
    is_html = not start or file.suffix.lower() in (".html", ".htm")
    return start == _OPENING.encode() or (is_html and not in_checkpoint)


def page_data(
    content: ViewerContent, shown: Shown, wanted: Sequence[MeasureName], values: bool
) -> tuple[Data, list[Note]]:
    """What page_viewer.js draws, and notes on what it lacks."""
    catalog = content.catalog(wanted, lambda data: len(as_json(data)) <= CATALOG_BUDGET)
    listed = content.keys[: len(catalog["kind"])]
    packer = _Packer(content, values)
    first = [] if shown.settings.key is None else [shown.settings.key]
    marked_first = sorted(listed, key=lambda key: key not in content.faults.marks)
    packer.add_all([*first, *marked_first])
    option = mention.option("key")
    left_out = f"This key was left out, to keep the page small. Write it with {option} to have it."
    data = {
        "catalog": catalog,
        "faults": content.fault_data(),
        "selection": content.selection(shown),
        "keys": packer.keys,
        "parts": packer.parts,
        "leftOut": left_out,
    }
    return data, packer.omissions()


def _document(content: ViewerContent, key: str | None, values: bool) -> str:
    faults = content.faults
    reads_values = values or faults.deep
    wanted = [name for name in faults.measures if reads_values or name != "nan"]
    if not faults.has_values:
        wanted = []
    shown = content.opening(key, first=wanted)
    data, omissions = page_data(content, shown, wanted, values)
    sizes = "The size on disk counts every file, with the metadata and each shard's wrapping."
    notes = [*omissions]
    if content.has_files:
        notes.append(Note("Sizes:", f"{sizes} Those of tensors count values only."))
    if not values and faults.has_values:
        text = "Neither objects' values nor counts of NaN are here"
        if faults.deep:
            text = "Objects' values are not here"
        notes.append(Note("No values:", f"{text}; {mention.option('values', True)} adds them."))
    verdict, details = _verdict(faults)
    below = [details, _summary(content), Page("About this page", parts=notes)]
    return html_document("explore_page.js", verdict.headline, [verdict], data, below)


def _verdict(faults: Faults) -> tuple[Page, Page]:
    """For above the viewer: what is wrong, what is lost and what to do. For below: the rest."""
    outcome, diagnosis = faults.outcome(), faults.diagnosis
    of_check, of_values = diagnosis.outcome.worst_first(), faults.value_findings()
    worst_of_code: dict[str, Finding] = {}
    for finding in outcome.worst_first():
        if finding.severity != "info":
            worst_of_code.setdefault(finding.code, finding)
    leading = list(worst_of_code.values())[:_LEADING_FINDINGS]
    parts: list[Note | Table] = [*map(finding_note, leading)]
    count = diagnosis.casualty_count()
    if count:
        parts.append(casualty_table(diagnosis.casualties(), count, _LISTED_ROWS))
    if any(finding not in leading for finding in of_values):
        rows = []
        for finding in of_values[:_LISTED_ROWS]:
            rest = finding.message.removeprefix(f"{quoted(finding.key)} ")
            rows.append((finding.key, printable(rest)))
        title, omitted = f"What the values show ({len(of_values):,})", len(of_values) - len(rows)
        parts.append(Table(title, ("key", "finding"), rows, omitted))
    others = [finding_note(finding) for finding in of_check if finding not in leading]
    more = len([note for note in others if note.tone != "info"])
    if more:
        parts.append(Note("More:", f"{counted(more, 'other finding')}, below the viewer."))
    bounds = outcome_page(replace(outcome, findings=())).parts
    tone, sentence, _ = faults.headline()
    return (
        Page(sentence, tone, outcome.facts, parts),
        Page("What was looked at", parts=[*others, *bounds]),
    )


def _summary(content: ViewerContent) -> Page:
    page = Summary(content.reader, content.inventory)._page(_TABLE_ROWS)
    return replace(page, facts=[fact for fact in page.facts if fact[0] != "health"])


class _Packer:
    """Every key's data, within a budget. What tensors have in common is stored once."""

    def __init__(self, content: ViewerContent, previews: bool) -> None:
        self._content, self._previews = content, previews
        self.keys: dict[int, Data] = {}
        self.parts: list[Data] = []
        self._part_numbers: dict[str, int] = {}
        self._drawings: dict[object, tuple[ShardMap, int | None]] = {}
        self._spent = self._spent_on_places = self._placeless = 0
        self._has_more_candidates = False

    def add_all(self, keys: Sequence[str]) -> None:
        content = self._content
        for key in dict.fromkeys(keys):
            if self._spent > KEYS_BUDGET:
                return
            is_tensor = key in content.index.tensors
            data = self._tensor(key) if is_tensor else content.undrawn(key, self._previews)
            if self.keys:  # the tree names every key but, possibly, the first
                del data["name"]
            self._spent += len(as_json(data | {"places": None}))
            self.keys[content.numbers[key]] = data

    def omissions(self) -> list[Note]:
        keys = len(self._content.keys) - len(self.keys)
        texts = []
        if keys:
            texts.append(f"{counted(keys, 'key')} cannot be shown in the viewer.")
        if self._placeless:
            texts.append(f"{counted(self._placeless, 'shard')} have no file and byte range.")
        if self._has_more_candidates:
            texts.append(f"Candidates past each tensor's first {_MOST_CANDIDATES}.")
        kernel = "Typing a mesh and reading a shard's values need the viewer in a notebook."
        notes = [Note("Left out to keep it small:", text, "info") for text in texts]
        return [*notes, Note("No kernel:", kernel)]

    def _tensor(self, key: str) -> Data:
        content, signature = self._content, self._signature(key)
        if signature not in self._drawings:
            first = shard_map(content.inventory, key)
            self._drawings[signature] = first, self._drawing(first)
        like, drawing = self._drawings[signature]
        if drawing is None:
            return content.undrawn(key, preview=False)
        drawn = {"drawing": drawing, "places": self._places(key, like)}
        return content.particulars(key, like) | drawn

    def _signature(self, key: str) -> object:
        """Equal for tensors whose shard maps differ only in the key and the rows."""
        index, layout = self._content.index, self._content.inventory.layouts[key]
        tensor = index.tensors[key]
        # Where a box has several copies, damage decides which one is shown.
        damaged = self._content.faults.diagnosis.damaged[tensor.rows]
        parts = [*tensor.chunks.signature, index.rank[tensor.rows].tobytes(), damaged.tobytes()]
        digest = hashlib.blake2b(b"".join(parts))
        recorded = None
        if layout.evidence == "recorded":
            recorded = layout.likeliest and layout.likeliest.mesh, layout.pair[1]
        return tensor.shape, digest.digest(), recorded

    def _drawing(self, first: ShardMap) -> int | None:
        if not payload.is_drawable(first):
            return None
        inventory = self._content.inventory
        pairs = inventory.layouts[first.key].candidates
        offered = range(len(pairs))[:_MOST_CANDIDATES]
        self._has_more_candidates |= len(offered) < len(pairs)
        maps = [first, *(shard_map(inventory, first.key, number) for number in offered[1:])]
        layouts = [self._part(self._content.layout(one, inventory)) for one in maps]
        candidates = payload.candidates(pairs, offered)
        return self._part(
            {"geometry": payload.geometry(first), "layouts": layouts, "candidates": candidates}
        )

    def _places(self, key: str, like: ShardMap) -> Data | None:
        index = self._content.index
        if not self._content.has_files:
            return None
        if self._spent_on_places > PLACES_BUDGET:
            self._placeless += len(like.rows)
            return None
        files, ranges = payload.places(index, key, like)
        places = ranges | {"files": self._part(files)}
        self._spent_on_places += len(as_json(places))
        return places

    def _part(self, data: Data) -> int:
        text = as_json(data)
        if text not in self._part_numbers:
            self._part_numbers[text] = len(self.parts)
            self.parts.append(data)
            self._spent += len(text)
        return self._part_numbers[text]


def as_json(data: Any) -> str:
    """ASCII without a `<`, so nothing in it can end or unsettle a script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")


def html_document(
    entry: str, title: str, above: Sequence[Page], data: Any, below: Sequence[Page]
) -> str:
    code = script(entry)
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    # The one script with this hash may run, and nothing may be fetched or sent.
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""{_OPENING}<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(printable(title, 200))}</title>
<style>{asset("document.css")}{asset("viewer.css")}</style>
</head>
<body>
{_sections(above)}
<section id="viewer"><p>The viewer needs JavaScript. The rest of this page does not.</p></section>
{_sections(below)}
<script id="data" type="application/json">{as_json(data)}</script>
<script type="module">{code}</script>
</body>
</html>
"""


def _sections(pages: Sequence[Page]) -> str:
    return "\n".join(f"<section>{page.html()}</section>" for page in pages)
