"""Judge the checkpoints of a run one by one, keeping only the last index of each series."""

from __future__ import annotations

import math
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from dcp_inspect.check import examine
from dcp_inspect.compare.numbers import is_floating
from dcp_inspect.compare.stats import tensor_row
from dcp_inspect.compare.survey import Surveyed, survey, tensor_keys
from dcp_inspect.compare.tally import Tally
from dcp_inspect.compare.tensors import unchanged_tensors, weight_keys
from dcp_inspect.errors import (
    ChangedError,
    MissingKeyError,
)
from dcp_inspect.findings import Aspect, Finding, Severity
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.roles import role_of_name, tensor_roles
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.runs.codes import CODES
from dcp_inspect.runs.discover import Folders, Place, saves
from dcp_inspect.runs.opening import FAULTS, finding_of, open_place, side_checkpoints
from dcp_inspect.runs.resuming import Step, holdings, missing_parts
from dcp_inspect.runs.scalars import is_learning_rate, plain_numbers
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, some

# The first of these codes among a checkpoint's errors gives its status. Any other is damage.
_STATUSES = {
    "no-checkpoint": "unfinished",
    "metadata-missing": "unfinished",
    "metadata-unfinished": "unfinished",
    "unsupported": "unsupported",
    "nan-values": "nan",
    "inf-values": "inf",
    "part-missing": "incomplete",
}
_NOT_FINITE = ("nan-values", "inf-values")
_PARTLY_READ = ("unsupported", "chunk-gap")  # a side file may be one rank's part


@dataclass
class Visit:
    place: Place
    files: dict[str, FileInfo]
    findings: list[Finding] = field(default_factory=list)
    not_checked: tuple[Aspect, ...] = ()
    tensors: int | None = None
    world_size: int | None = None
    weights: int | None = None
    unchanged: int | None = None
    pooled: Tally | None = None
    stats_rows: list[tuple[Any, ...]] = field(default_factory=list)

    def of(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == severity]

    @property
    def ok(self) -> bool:
        return not self.of("error")

    @property
    def status(self) -> str:
        return "ok" if self.ok else status_of(self.of("error")[0])


def status_of(error: Finding) -> str:
    return _STATUSES.get(error.code, "damaged")


class Followed:
    """The `keys` to follow. A step's model and its optimizer may each hold only some of them."""

    def __init__(self, keys: Keys) -> None:
        several = isinstance(keys, Iterable) and not isinstance(keys, str)
        self._patterns: list[Keys] = (list(keys) or [[]]) if several else [keys]  # type: ignore[arg-type]
        self._misses: dict[int, MissingKeyError] = {}
        self._matched: set[int] = set()

    def select(self, index: Index) -> list[str]:
        chosen: set[str] = set()
        for at, pattern in enumerate(self._patterns):
            try:
                chosen.update(tensor_keys(index, pattern))
                self._matched.add(at)
            except MissingKeyError as error:
                self._misses[at] = error
        return [key for key in tensor_keys(index, None) if key in chosen]

    def require_matches(self) -> None:
        for at, error in self._misses.items():
            if at not in self._matched:
                raise error


@dataclass
class Visitor:
    """`strict` judges all values, and holds each step against the others among `places`."""

    places: list[Place]
    deep: bool
    strict: bool
    followed: Followed | None
    compare_weights: bool
    executor: Executor | None
    _last: dict[tuple[Folders, Folders], tuple[Place, Reader]] = field(default_factory=dict)

    def visit(self, place: Place) -> Visit:
        reader = open_place(place)
        if isinstance(reader, Finding):
            listing = place.store.list()
            return Visit(place, listing.files if listing else {}, [reader])
        index = reader.index
        visit = Visit(place, dict(index.listing))
        keys = self.followed.select(index) if self.followed else []
        try:
            diagnosis = examine(reader, self.deep or self.strict, self.executor)
            visit.findings = diagnosis.outcome.worst_first()
            visit.not_checked = diagnosis.not_checked
            if self.followed or self.strict:
                self._follow(visit, reader, keys)
            if self.strict:
                self._judge_settings(visit, reader)
                self._judge_side_checkpoints(visit, reader)
        except FAULTS as error:
            return Visit(place, visit.files, [finding_of(place, error)])
        visit.tensors, visit.world_size = len(index.tensors), index.world_size
        visit.findings += self._gaps.get(place.name, []) if self.strict else []
        if self.compare_weights:
            self._compare_with_last(visit, reader)
        return visit

    @cached_property
    def _gaps(self) -> dict[str, list[Finding]]:
        """By the name of each step's first checkpoint. This opens every step, but reads no data."""
        runs: dict[Folders, list[Step]] = {}
        for parts in saves(self.places):
            readers = [reader for reader in map(open_place, parts) if isinstance(reader, Reader)]
            if len(readers) == len(parts):
                runs.setdefault(parts[0].save[:-1], []).append(holdings(parts, readers))
        return {
            step[None].name: missing_parts(step, steps[:at], steps[at + 1 :])
            for steps in runs.values()
            for at, step in enumerate(steps)
        }

    @cached_property
    def _locations(self) -> set[str]:
        return {place.location for place in self.places}

    @cached_property
    def _steps(self) -> dict[Folders, list[Place]]:
        return {parts[0].save: parts for parts in saves(self.places)}

    def _judge_side_checkpoints(self, visit: Visit, reader: Reader) -> None:
        """What `check` only verifies may hold the optimizer, so its values count too."""
        parts = self._steps.get(visit.place.save, [visit.place])
        told = {finding.file for finding in visit.of("error")}
        for place, opened in side_checkpoints(visit.place, reader, parts):
            if told & {place.file, f"../{place.file}"} or place.location in self._locations:
                continue
            side = self._side_visit(place, opened)
            for one in side.findings:
                if one.code in _PARTLY_READ:
                    side.not_checked += (Aspect("side-values", f"all of {quoted(place.file)}"),)
                else:
                    message = f"In {quoted(place.file)}: {one.message}"
                    visit.findings.append(replace(one, message=message, file=place.file))
            visit.not_checked += side.not_checked

    def _side_visit(self, place: Place, opened: Reader | Finding) -> Visit:
        if isinstance(opened, Finding):
            return Visit(place, {}, [opened])
        found = examine(opened).outcome.findings
        side = Visit(place, {}, [one for one in found if one.severity == "error"])
        self._follow(side, opened, [])
        self._judge_settings(side, opened)
        if set(tensor_roles(opened.index).values()) == {"other"}:  # such as metrics
            side.findings = [
                replace(one, severity="warning", fix="") if one.code in _NOT_FINITE else one
                for one in side.findings
            ]
        return side

    def _judge_settings(self, visit: Visit, reader: Reader) -> None:
        numbers, _ = plain_numbers(reader, (), self.executor)
        for key, value in numbers.items():
            if math.isnan(value) and (is_learning_rate(key) or "param_groups" in key):
                fix = "The first step of the optimizer would spread it. Resume from another step."
                visit.findings.append(
                    CODES.finding("nan-values", f"{quoted(key)} is NaN.", fix, key)
                )
                return

    def _infinite_by_design(self, place: Place, reader: Reader, found: list[Surveyed]) -> bool:
        """A mask or a bound has as many Inf as it had in the first step that can be opened."""
        roles = tensor_roles(reader.index)
        if any(roles[one.key] == "optimizer" or one.key.endswith("weight") for one in found):
            return False
        alike = (open_place(other) for other in self.places if other.part == place.part)
        first = next((other for other in alike if isinstance(other, Reader)), reader)
        counts = {one.key: one.whole.tally and one.whole.tally.inf for one in found}
        keys = [key for key in counts if key in first.index.tensors]
        tallies = survey(first, keys, self.executor, lambda one: (one.key, one.whole.tally))
        return counts == {key: tally and tally.inf for key, tally in tallies}

    def _follow(self, visit: Visit, reader: Reader, keys: list[str]) -> None:
        index, followed, tallies = reader.index, set(keys), []
        faulty: dict[str, list[Surveyed]] = {}
        judged = tensor_keys(index, None) if self.strict else keys
        for tensor in survey(reader, judged, self.executor, lambda one: one._replace(shards=[])):
            faulty.setdefault(tensor.whole.status, []).append(tensor)
            if tensor.key in followed:
                visit.stats_rows.append(tensor_row(index, tensor))
                # The bytes of random state would drown the weights.
                if tensor.key not in index.tensors or is_floating(index.tensors[tensor.key].dtype):
                    tallies.append(tensor.whole.tally)
        if tallies and None not in tallies:
            visit.pooled = reduce(Tally.plus, filter(None, tallies))
        if visit.ok and "damaged" in faulty:
            key, whole, _ = faulty["damaged"][0]
            visit.findings.append(CODES.finding("unreadable-values", str(whole.detail), "", key))
        if "nan" in faulty:
            visit.findings.append(_not_finite(faulty["nan"], "nan"))
        if infinite := faulty.get("inf"):
            meant = self.strict and self._infinite_by_design(visit.place, reader, infinite)
            visit.findings.append(_not_finite(infinite, "inf", "warning" if meant else "error"))
        if unread := faulty.get("unsupported"):
            text = f"the values of {counted(len(unread), 'followed tensor')}"
            visit.not_checked += (Aspect("unreadable-tensors", text),)

    def _compare_with_last(self, visit: Visit, reader: Reader) -> None:
        place, keys = visit.place, weight_keys(reader.index)
        if place.part and role_of_name(place.part[-1]) == "optimizer":
            keys = []
        visit.weights = len(keys)
        if place.step is None or not keys or visit.status == "damaged":
            return
        last = self._last.get((place.run, place.part))
        self._last[place.run, place.part] = place, reader
        if last is None or last[0].step == place.step:
            return
        if gone := [key for key in last[1].index.tensors if key not in reader.index.tensors]:
            message = (
                f"This step lacks {counted(len(gone), 'tensor')} that step {last[0].step} has: "
                f"{some(gone, 3)}."
            )
            fix = "If it is an export or a salvage, it may not be enough to resume from."
            visit.findings.append(CODES.finding("keys-dropped", message, fix))
        with suppress(ChangedError):  # a running job deletes its old steps
            visit.unchanged = len(unchanged_tensors(last[1], reader, keys, self.executor))
        if visit.unchanged == len(keys):
            message = (
                f"The weights did not change since step {last[0].step}: the model "
                f"({counted(len(keys), 'tensor')}) is the same as in {quoted(last[0].name)}."
            )
            fix = "Unless the model is frozen, take its state dict anew for each save."
            visit.findings.append(CODES.finding("weights-unchanged", message, fix))


def _not_finite(tensors: list[Surveyed], status: str, severity: Severity = "error") -> Finding:
    key, whole, _ = tensors[0]
    item = whole.item
    assert item is not None
    writer = "" if item.rank is None else f", written by rank {item.rank}"
    message = (
        f"{'NaN' if status == 'nan' else 'Inf'} in {counted(len(tensors), 'tensor')}, first in "
        f"{quoted(key)} at {list(whole.first_bad or ())}{writer}."
    )
    fix = "Resume from an earlier step. stats(by='shard') shows how far it has spread."
    if severity == "warning":
        fix = "It has been there since the first step, so it was taken for a mask or a bound."
    return CODES.finding(
        f"{status}-values", message, fix, key, item.file, item.rank, severity=severity
    )
