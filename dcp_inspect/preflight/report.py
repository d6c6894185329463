"""`Checkpoint.preflight`: put the reviews together, into a report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from torch.distributed.checkpoint import DefaultLoadPlanner

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import Note, Page, Table
from dcp_inspect.display.report import Report, abridged_page
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.hints import DataFrame
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.matching import Shape
from dcp_inspect.keys.selecting import Rename, renamed
from dcp_inspect.preflight.load import Load, Status, Wanted
from dcp_inspect.preflight.planner import RenamingPlanner
from dcp_inspect.preflight.repair.rename import KeyRename
from dcp_inspect.preflight.repair.search import Repair, find_repair
from dcp_inspect.preflight.stored import files as stored
from dcp_inspect.preflight.stored import pickles, torch_reader
from dcp_inspect.preflight.stored.own_reader import review_own_reader
from dcp_inspect.preflight.target.describe import describe_target
from dcp_inspect.preflight.target.memory import review_ties
from dcp_inspect.preflight.tensors import compare
from dcp_inspect.preflight.unmatched.review import review_unmatched
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.storage_reader import VerifyingReader
from dcp_inspect.wording import byte_size, counted, quoted, some

_KEYS = {
    "key": TEXT,
    "status": TEXT,
    "loads": "bool",
    "nbytes": "int64",
    "saved_key": TEXT,
    "saved_shape": "object",
    "target_shape": "object",
    "saved_dtype": TEXT,
    "target_dtype": TEXT,
}
_CHECKED = (
    Aspect("keys", "keys, shapes and dtypes"),
    Aspect("optimizers", "optimizer state"),
    Aspect("memory", "tied and meta tensors"),
    Aspect("coverage", "coverage"),
    Aspect("sizes", "file sizes"),
)


class _KeyFate(NamedTuple):
    key: str
    status: Status
    loads: bool
    nbytes: int
    saved_key: str | None
    saved_shape: Shape | None
    target_shape: Shape | None
    saved_dtype: str | None
    target_dtype: str | None


class PreflightReport(Report):
    """What `dcp.load` would do with a target: a `Report`, with `.keys`, `.rename` and `.edit`."""

    def __init__(
        self, outcome: Outcome, rows: list[_KeyFate], rename: KeyRename, repair: Repair
    ) -> None:
        super().__init__(outcome)
        self._rows, self._rename = rows, rename
        self._edit, self._assumptions = repair.lines(), repair.assumptions

    @property
    def keys(self) -> DataFrame:
        """A row for each key on either side, with status ok, missing, unread, shape or dtype."""
        return rows_frame(_KEYS, self._rows)

    @property
    def rename(self) -> KeyRename:
        """What repairs the names, for `RenamingPlanner` or `export`. It includes a given rename."""
        return self._rename

    @property
    def edit(self) -> str:
        """Lines of Python that write a copy which fits the target. Empty if no edit is known.

        They use `torch`, `di`, the checkpoint as `ckpt`, this `report`, and a new folder `dest`.
        """
        return self._edit

    def to_dict(self) -> dict[str, Any]:
        keys = [row._asdict() for row in self._rows]
        return {**super().to_dict(), "keys": keys, "rename": dict(self._rename), "edit": self._edit}

    def _page(self) -> Page:
        parts: list[Table | Note] = []
        if self._edit:
            text = " ".join(["These are the lines of report.edit.", *self._assumptions])
            parts.append(Note("Edit", text, code=self._edit.split("\n")))
        parts += self._rename._table("Rename")
        renamed_keys = set(self._rename.values())

        def is_told_by_rename(finding: Finding) -> bool:
            return finding.code == "key-missing" and finding.key in renamed_keys

        return abridged_page(self._outcome, parts, is_told_by_rename)


@collector_paused()
def preflight(
    reader: Reader,
    state_dict: Any,
    rename: Rename,
    planner: DefaultLoadPlanner | None,
    storage_reader: object,
) -> PreflightReport:
    planner = DefaultLoadPlanner() if planner is None else planner
    if not isinstance(planner, DefaultLoadPlanner):
        raise UsageError(
            f"`planner` takes a DefaultLoadPlanner or a subclass, not {type(planner).__name__}."
        )
    if isinstance(planner, RenamingPlanner):
        if rename is not None:
            raise UsageError("Pass either `rename` or a RenamingPlanner, not both.")
        rename = planner.rename
    target = describe_target(state_dict, planner)
    ours = _own_storage_reader(reader, storage_reader)
    visible = reader if ours else torch_reader.reader_for_rank(reader, target.rank)
    names = renamed(visible.index.keys, rename, {*reader.index.keys, *visible.index.keys})
    source = {new: old for old, new in names.items()}
    load = Load(visible, target, source, reader.index, rename is not None, ours)
    pickles.read_objects(load)
    repair = find_repair(load)
    whole = found = KeyRename(repair.matches.rename)
    if rename:
        both = {old: found.get(new, new) for old, new in names.items()}
        whole = KeyRename({old: new for old, new in both.items() if old != new})
    statuses, faults, failed = _review_matched(load, repair)
    findings = (
        *target.findings,
        *(() if storage_reader else torch_reader.review_dialect(load)),
        *repair.findings(),
        *review_unmatched(load, repair, found.rules),
        *faults,
    )
    rows = list(_rows(load, statuses, failed, repair))
    unknown = tuple(_not_checked(load, type(planner)))
    outcome = Outcome(f"loading {reader.store.quoted()}", findings, _CHECKED, unknown, _facts(rows))
    return PreflightReport(outcome, rows, whole, repair)


def _own_storage_reader(reader: Reader, given: object) -> VerifyingReader | None:
    """The one that the load goes through, by choice or because torch has none for the format."""
    if isinstance(given, VerifyingReader):
        return given
    if not isinstance(given, bool):
        raise UsageError(
            "`storage_reader` takes True, or what this checkpoint's storage_reader() gave."
        )
    is_needed = reader.index.dialect.files_are_archives or reader.origins() is not None
    return VerifyingReader(reader) if given or is_needed else None


def _review_matched(
    load: Load, repair: Repair
) -> tuple[dict[str, Status], list[Finding], set[str | None]]:
    """Each shared key's status, the findings about them, and the keys that will not be right."""
    statuses, findings = {}, []
    for key in load.matched:
        statuses[key], finding = compare(load, key)
        finding = None if key in repair.by_key else finding  # no cast alone is then the matter
        findings += [found for found in (load.wanted[key].defect, finding) if found]
    fitting = [key for key, status in statuses.items() if status != "shape"]
    findings += () if load.own_reader else stored.review_coverage(load, fitting)
    failed: set[str | None] = {*repair.by_key}
    reviews = (
        [review_own_reader] if load.own_reader else [stored.review_files, pickles.review_tensors]
    )
    for review in (*reviews, review_ties):
        for finding, lost in review(load, [key for key in fitting if key not in failed]):
            findings.append(finding)
            failed.update(lost)
        failed.update(finding.key for finding in findings if finding.severity == "error")
    present = [key for key in fitting if key not in failed and load.wanted[key].shape is None]
    findings += pickles.review_objects(load, present)
    failed.update(finding.key for finding in findings if finding.severity == "error")
    return statuses, findings, failed


def _rows(
    load: Load, statuses: Mapping[str, Status], failed: set[str | None], repair: Repair
) -> Iterator[_KeyFate]:
    sources = {key: edit.used[0] for key, edit in repair.by_key.items() if edit.used}
    sources |= {new: old for old, new in repair.matches.rename.items()}
    for key in load.wanted:
        loads = key in statuses and key not in failed
        source = key if key in statuses else sources.get(key)
        yield _row(load, key, statuses.get(key, "missing"), loads, source)
    yield from (_row(load, key, "unread", False, key) for key in load.unread)
    if (everything := load.everything) is not load.index:
        seen = {*load.index.keys, *load.wanted, *load.source}
        others = {key: key for key in everything.keys if key not in seen}
        load = replace(load, reader=Reader(load.reader.store, everything), source=others)
        yield from (_row(load, key, "unread", False, key) for key in others)


def _row(load: Load, key: str, status: Status, loads: bool, source: str | None) -> _KeyFate:
    wanted = Wanted() if status == "unread" else load.wanted[key]
    if source is None:
        nbytes = prod(wanted.shape or ()) * item_size(wanted.dtype or "")
        return _KeyFate(key, status, loads, nbytes, None, None, wanted.shape, None, wanted.dtype)
    tensor = load.tensor(source)
    shape, dtype = (tensor.shape, tensor.dtype) if tensor else (None, None)
    nbytes, saved_key = load.nbytes(source), load.source[source]
    return _KeyFate(key, status, loads, nbytes, saved_key, shape, wanted.shape, dtype, wanted.dtype)


def _facts(rows: list[_KeyFate]) -> tuple[tuple[str, str], ...]:
    sizes: dict[str, list[int]] = {"loaded": [], "skipped": [], "missing": [], "failing": []}
    for row in rows:
        fate = {"unread": "skipped", "missing": "missing"}.get(row.status, "failing")
        sizes["loaded" if row.loads else fate].append(row.nbytes)
    return tuple(
        (fate, f"{counted(len(own), 'key')}, {byte_size(sum(own))}")
        for fate, own in sizes.items()
        if own or fate in ("loaded", "skipped")
    )


def _not_checked(load: Load, planner: type) -> Iterator[Aspect]:
    yield Aspect("values", "the stored values, which check(deep=True) verifies")
    if custom := load.target.statefuls:
        yield Aspect("statefuls", f"what load_state_dict of {some(custom)} does with the values")
    objects = (key for key in load.matched if load.tensor(key) is None)
    unseen = [key for key in objects if load.source[key] not in load.contents]
    if unseen:
        yield Aspect("classes", f"the classes inside {some(unseen)}")
    for prefix in optimizer_keys.prefixes(load.matched):
        where = quoted(prefix[:-1])
        numbered = any(type(n) is int for n in load.target.listed_parameters(prefix))
        if numbered and not optimizer_keys.recorded_names(load.groups.get(prefix, {})):
            yield Aspect(
                "order", f"that {where} has its parameters in the saved order: no names are saved"
            )
        elif not numbered and prefix not in load.target.optimizers:
            yield Aspect("groups", f"the live optimizer behind {where}, which was not found")
    if (load.target.world_size or 1) > 1:
        yield Aspect("other-ranks", "other ranks' targets: call preflight on each")
    if not load.target.stock_planner:
        yield Aspect("planner", f"what {planner.__name__} overrides")
