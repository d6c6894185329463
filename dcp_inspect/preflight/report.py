"""`Checkpoint.preflight`: describe the target, run the reviews, and put them into a report.

The reviews work on plain records, and explain all faults at once. The rehearsal then lets torch
veto what they passed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch.distributed.checkpoint import DefaultLoadPlanner

from dcp_inspect.display.frames import rows_frame
from dcp_inspect.display.page import Note, Page, Table
from dcp_inspect.display.report import Report, abridged_page
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.hints import DataFrame
from dcp_inspect.holdings.job import BuiltRank, SimulatedRanks
from dcp_inspect.keys.optimizer_keys import group_prefix, recorded_names
from dcp_inspect.keys.selecting import Rename, renamed
from dcp_inspect.preflight.job.delegates import Delegation, delegate
from dcp_inspect.preflight.job.merging import merge
from dcp_inspect.preflight.key_rows import COLUMNS, key_rows, totals
from dcp_inspect.preflight.load import Load, optimizer_label
from dcp_inspect.preflight.matched import MatchedKeys, review_matched
from dcp_inspect.preflight.planner import RenamingPlanner
from dcp_inspect.preflight.rehearsal.optimizer_state import rehearse_optimizers
from dcp_inspect.preflight.repair.rename import KeyRename
from dcp_inspect.preflight.repair.search import Repair, find_repair
from dcp_inspect.preflight.stored import torch_reader
from dcp_inspect.preflight.stored.objects import read_objects
from dcp_inspect.preflight.target.describe import LiveTarget, describe_target
from dcp_inspect.preflight.target.record import Target
from dcp_inspect.preflight.unmatched.review import review_unmatched
from dcp_inspect.preflight.verdict import LoadVerdict
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.storage_reader import VerifyingReader
from dcp_inspect.wording import rank_list, some

_CHECKED = (
    Aspect("keys", "keys, shapes and dtypes"),
    Aspect("optimizers", "optimizer state"),
    Aspect("memory", "tied and meta tensors"),
    Aspect("coverage", "coverage"),
    Aspect("sizes", "file sizes"),
    Aspect("rehearsal", "a rehearsal without data"),
)


class PreflightReport(Report):
    """What `dcp.load` would do with a target: a `Report`, with `.keys`, `.rename` and `.edit`."""

    def __init__(self, title: str, verdict: LoadVerdict, ranks: int | None = None) -> None:
        """`ranks` is the size of a simulated job."""
        facts = totals(verdict.rows)
        if ranks is not None and verdict.failing_ranks:
            count = f"{len(verdict.failing_ranks):,} of {ranks:,}"
            facts = (("fails on", f"{rank_list(verdict.failing_ranks)} ({count})"), *facts)
        findings, not_checked = tuple(verdict.findings), tuple(verdict.not_checked)
        super().__init__(Outcome(title, findings, _CHECKED, not_checked, facts))
        self._rows, self._rename = verdict.rows, KeyRename(verdict.rename)
        self._edit, self._assumptions = verdict.edit, verdict.assumptions
        self._failing_ranks = verdict.failing_ranks

    @property
    def failing_ranks(self) -> tuple[int, ...]:
        """The ranks that have an error: of a simulated job, or else just this one or none."""
        return self._failing_ranks

    @property
    def keys(self) -> DataFrame:
        """A row for each key on either side, with status ok, missing, unread, shape or dtype."""
        return rows_frame(COLUMNS, self._rows)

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
        return super().to_dict() | {
            "keys": keys,
            "rename": dict(self._rename),
            "edit": self._edit,
            "failing_ranks": list(self._failing_ranks),
        }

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


class _Options(NamedTuple):
    """The load that is predicted, apart from its target."""

    reader: Reader
    planner: DefaultLoadPlanner
    rename: Rename
    own_reader: VerifyingReader | None
    chose_own_reader: bool


@collector_paused()
def preflight(
    reader: Reader,
    state_dict: Any,
    rename: Rename,
    planner: DefaultLoadPlanner | None,
    storage_reader: object,
    made_from: Any = (),
) -> PreflightReport:
    planner, rename = _planner_and_rename(planner, rename)
    own_reader = _own_storage_reader(reader, storage_reader)
    options = _Options(reader, planner, rename, own_reader, bool(storage_reader))
    title = f"loading {reader.store.quoted()}"
    if not isinstance(state_dict, SimulatedRanks):
        target, live = describe_target(state_dict, planner, made_from)
        return PreflightReport(title, _judge(options, target, live))
    if made_from:
        raise UsageError(
            "A simulated job sees its own modules and optimizers. Leave `made_from` out."
        )
    mesh = state_dict._holdings.mesh
    return PreflightReport(f"{title} on {mesh}", _judge_job(options, state_dict), mesh.size)


def _judge_job(options: _Options, job: SimulatedRanks) -> LoadVerdict:
    index, own_reader = options.reader.index, options.own_reader
    if own_reader:
        differs_by_rank = own_reader.own_copies
    else:
        differs_by_rank = index.dialect.rank_metadata(0) is not None
    stands_for, delegation = delegate(job._holdings, each_rank=differs_by_rank)
    verdicts = job._on_ranks(list(stands_for), partial(_judge_rank, options, delegation))
    return merge(job._holdings, job._hangs, index, verdicts, stands_for)


@collector_paused()
def _judge_rank(options: _Options, delegation: Delegation, rank: BuiltRank) -> LoadVerdict:
    """This runs on a simulated rank."""
    with rank.without_memory():
        target, live = describe_target(rank.state, options.planner, list(rank.made_from))
    return _judge(options, delegation.widened(target), live)


def _judge(options: _Options, target: Target, live: LiveTarget) -> LoadVerdict:
    reader, planner, rename, own_reader, chose_own_reader = options
    visible = reader if own_reader else torch_reader.reader_for_rank(reader, target.rank)
    given_names = renamed(visible.index.keys, rename, {*reader.index.keys, *visible.index.keys})
    source = {new: old for old, new in given_names.items()}
    load = Load(visible, target, source, reader.index, rename is not None, own_reader)
    read_objects(load)

    repair = find_repair(load)
    found_rename = KeyRename(repair.matches.rename)
    matched = review_matched(load, repair)
    not_rehearsed = _rehearse(repair, live, matched)
    findings = list(target.findings)
    if not chose_own_reader:
        findings += torch_reader.review_dialect(load)
    findings += repair.findings()
    findings += review_unmatched(load, repair, found_rename.rules)
    findings += matched.findings

    fails = any(finding.severity == "error" for finding in findings)
    return LoadVerdict(
        findings,
        [*_not_checked(load, type(planner)), *not_rehearsed],
        key_rows(load, matched, repair),
        dict(_combined(given_names, found_rename) if rename else found_rename),
        repair.lines(),
        list(repair.assumptions),
        (target.rank,) if fails else (),
    )


def _planner_and_rename(
    planner: DefaultLoadPlanner | None, rename: Rename
) -> tuple[DefaultLoadPlanner, Rename]:
    if planner is None:
        return DefaultLoadPlanner(), rename
    if not isinstance(planner, DefaultLoadPlanner):
        raise UsageError(
            f"`planner` takes a DefaultLoadPlanner or a subclass, not {type(planner).__name__}."
        )
    if not isinstance(planner, RenamingPlanner):
        return planner, rename
    if rename is not None:
        raise UsageError("Pass either `rename` or a RenamingPlanner, not both.")
    return planner, planner.rename


def _own_storage_reader(reader: Reader, given: object) -> VerifyingReader | None:
    """The one that the load goes through, by choice or because torch has none for the format."""
    if isinstance(given, VerifyingReader):
        return given
    if not isinstance(given, bool):
        raise UsageError(
            "`storage_reader` takes True, or what this checkpoint's storage_reader() gave."
        )
    is_needed = reader.index.dialect.torch_reader is None
    return VerifyingReader(reader) if given or is_needed else None


def _rehearse(repair: Repair, live: LiveTarget, matched: MatchedKeys) -> list[Aspect]:
    """Add torch's vetoes to `matched`, and return what could not be rehearsed.

    The found rename is applied, since it is offered as a cure.
    """
    load, keys = repair.renamed, matched.sound()
    for key in repair.matches.rename.values():
        if key not in load.target.defects and key not in repair.by_key:
            keys.append(key)
    planning = live.planning.rehearse(load, keys, live.values)
    optimizers = rehearse_optimizers(load, live)
    matched.add_explained(planning.faults + optimizers.faults)
    return planning.not_checked + optimizers.not_checked


def _combined(given: Mapping[str, str], found: Mapping[str, str]) -> KeyRename:
    """First the given rename, and then the one that was found."""
    both = {old: found.get(new, new) for old, new in given.items()}
    return KeyRename({old: new for old, new in both.items() if old != new})


def _not_checked(load: Load, planner: type) -> Iterator[Aspect]:
    yield Aspect("values", "the stored values, which check(deep=True) verifies")
    yield from load.target.not_seen
    objects = [key for key in load.matched if load.tensor(key) is None]
    unseen = [key for key in objects if load.source[key] not in load.contents]
    if unseen:
        yield Aspect("classes", f"the classes inside {some(unseen)}")
    loaded_prefixes = set(map(group_prefix, objects))
    for prefix, parameters in load.target.parameters.items():
        is_numbered = any(type(parameter) is int for parameter in parameters)
        has_names = recorded_names(load.groups.get(prefix, {}))
        if prefix in loaded_prefixes and is_numbered and not has_names:
            label = optimizer_label(prefix)
            text = f"that {label} has its parameters in the saved order: no names are saved"
            yield Aspect("order", text)
    yield from _ranks_not_judged(load)
    if not load.target.stock_planner:
        yield Aspect("planner", f"what {planner.__name__} overrides")


def _ranks_not_judged(load: Load) -> Iterator[Aspect]:
    target = load.target
    if target.job_keys is not None:
        devices = {device for contents in load.contents.values() for device in contents.devices}
        if devices - {"cpu"}:
            text = f"that the job has {some(sorted(devices))}, where stored objects put tensors"
            yield Aspect("devices", text)
    elif (target.world_size or 1) > 1:
        yield Aspect("other-ranks", "other ranks' targets: call preflight on each")
    elif any(entry.kind == "plain" for entry in target.entries.values()):
        text = "any mesh, since the target is not sharded (preflight(di.simulate(...)) judges one)"
        yield Aspect("mesh", text)
