"""Where the faults are: a check's findings and what the values show, by key and by box."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

import numpy as np

from dcp_inspect.check import examine
from dcp_inspect.display.page import Tone
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.geometry.boxes import Box, Ints
from dcp_inspect.soundness.codes import NOT_FINITE
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer.measures import Measure, MeasureName, differences, not_finite
from dcp_inspect.wording import counted, quoted

Mark = Literal["error", "nan", "diff", "warning"]
WORST_MARK_FIRST: tuple[Mark, ...] = get_args(Mark)


class DamagedBox(NamedTuple):
    code: str
    ranks: list[int]  # whose copies are damaged
    is_lost: bool  # False if the box is empty, or another copy of it is sound


class Headline(NamedTuple):
    tone: Tone
    sentence: str
    badge: str


class _Point(NamedTuple):
    """A part of a headline."""

    in_sentence: str
    in_badge: str


class Faults:
    """The check is made at once. Values are read only by `measure`, and each key only once."""

    def __init__(self, reader: Reader, against: Reader | None, deep: bool) -> None:
        self._reader, self._index, self._deep = reader, reader.index, deep
        self.against = against
        self.diagnosis = examine(reader, deep)
        self.keys = [*self._index.keys, *self._index.lost_keys]
        self.measures: dict[MeasureName, dict[str, Measure]] = {"nan": {}}
        """Has "diff" only if there is another checkpoint."""
        self._of_check = self.diagnosis.by_key()
        self.marks = self._marks_of_check()
        """Of the keys of which anything bad is known."""
        self._lost = {key for key, marks in self.marks.items() if "error" in marks}
        self._of_values: dict[str, list[Finding]] = {}
        if against:
            self.measures["diff"], own = {}, set(self.keys)
            theirs = (*against.index.keys, *against.index.lost_keys)
            self.measure("diff", [key for key in theirs if key not in own])

    def pending(self, names: Iterable[MeasureName] | None = None) -> list[str]:
        """The keys that these measures, or all, have yet to be taken of."""
        left = {key for name in names or self.measures for key in self._lacking(name, self.keys)}
        return [key for key in self.keys if key in left]

    def measure(self, name: MeasureName, keys: Sequence[str]) -> None:
        if not (wanted := self._lacking(name, keys)):
            return
        if name == "diff" and self.against:
            found = differences(self._reader, self.against, wanted)
        else:
            found = not_finite(self._reader, wanted)
        self.measures[name] |= found
        for key, measured in found.items():
            for finding in measured.findings:
                known = self._of_values.get(key, [])
                is_told = key in self._lost or any(one.code == finding.code for one in known)
                if finding.code != "not-judged" or not is_told:
                    self._of_values[key] = [*known, finding]
                    self.marks.setdefault(key, set()).add(_mark_of(finding))

    def size(self, key: str) -> tuple[float, ...]:
        """For ordering keys: how much is NaN, then how large the difference is."""
        return tuple(found[key].size if key in found else 0 for found in self.measures.values())

    def findings(self, key: str) -> list[Finding]:
        """Those about the key, then those about the files in which it has damaged items."""
        found = [*self._of_values.get(key, ()), *self._of_check.get(key, ())]
        if len(rows := self._damaged_rows(key)):
            names, codes = self._index.file_names, set(self.diagnosis.codes[rows])
            files = {names[file] for file in self._index.file[rows].tolist() if file >= 0}
            for one in self.diagnosis.outcome.worst_first():
                is_of_many = one.key is None and one.file is None
                if one.file in files or (is_of_many and one.code in codes):
                    found.append(one)
        return list(dict.fromkeys(found))

    def value_findings(self) -> list[Finding]:
        """Worst first."""
        keys = sorted(self._of_values, key=self.size, reverse=True)
        found = [finding for key in keys for finding in self._of_values[key]]
        return sorted(found, key=lambda finding: WORST_MARK_FIRST.index(_mark_of(finding)))

    def damage(self, key: str) -> dict[Box, DamagedBox]:
        tensor, rows = self._index.tensors[key], self._damaged_rows(key)
        if not len(rows):
            return {}
        sound = set(tensor.chunks[~self.diagnosis.damaged[tensor.rows]])
        found: dict[Box, DamagedBox] = {}
        for row, box in zip(rows, tensor.chunks[rows - tensor.first_row], strict=True):
            first = DamagedBox(self.diagnosis.codes[row], [], all(box[1]) and box not in sound)
            found.setdefault(box, first).ranks.append(int(self._index.rank[row]))
        return found

    def outcome(self) -> Outcome:
        """The check's, with what the values have shown so far."""
        outcome, checked = self.diagnosis.outcome, [*self.diagnosis.checked]
        left = {aspect.id: aspect for aspect in self.diagnosis.not_checked}
        if not self.pending(["nan"]):
            checked.append(Aspect("values", "every tensor that can be read, for NaN and Inf"))
            left.pop("values", None)
            if "bytes" in left:
                left["bytes"] = Aspect("bytes", "bytes other than tensors' (deep=True reads all)")
        if self.against:
            other = f"against {quoted(self.against.label)}"
            if count := len(self.pending(["diff"])):
                left["against"] = Aspect("against", f"{counted(count, 'key')}, {other}")
            else:
                checked.append(Aspect("against", f"every key, {other}"))
        if count := len(self._unjudged()):
            text = f"parts of {counted(count, 'key')}, which could not be judged in full"
            left["unjudged"] = Aspect("unjudged", text)
        return replace(
            outcome,
            findings=(*outcome.findings, *self.value_findings()),
            checked=tuple(checked),
            not_checked=tuple(left.values()),
            facts=tuple(fact for fact in outcome.facts if fact[0] != "Contents"),
        )

    def headline(self) -> Headline:
        """Green only if all that was asked is answered."""
        check, of_values = self.diagnosis.outcome, self.value_findings()
        codes = Counter(finding.code for finding in of_values)
        not_finite = sum(finding.code in NOT_FINITE for finding in of_values)
        problems = [*self._problems(not_finite, codes["differs"])]
        left = len(self.pending(["diff"])) if self.against else 0
        points = problems if problems or left else [*self._reassurances()]
        if count := check.count("warning"):
            points.append(_Point(f"has {counted(count, 'warning')}", counted(count, "warning")))
        if left:
            keys = f"{counted(left, 'key')} not yet compared"
            points.append(_Point(f"has {keys}", keys))
        if self._index.recovery:
            points.append(_Point("was recovered from an unfinished save", "recovered"))

        word = "DIFFERENT" if codes["differs"] else "UNFINISHED" if left else "OK"
        tone: Tone = "info" if left else "good"
        if not check.ok or any(_mark_of(finding) in ("error", "nan") for finding in of_values):
            word, tone = "FAILED", "error"
        elif check.count("warning") or of_values:
            tone = "warning"
        told = "; ".join(point.in_sentence for point in points)
        badge = ", ".join(point.in_badge for point in points)
        return Headline(tone, f"{word}: {quoted(self._reader.label)} {told}", badge)

    def _problems(self, not_finite: int, differing: int) -> Iterator[_Point]:
        if errors := self.diagnosis.outcome.count("error"):
            lost = f"has lost values in {len(self._lost):,} of {counted(len(self.keys), 'key')}"
            yield _Point(lost if self._lost else "is damaged", counted(errors, "error"))
        if not_finite:
            where = f"NaN or Inf in {counted(not_finite, 'tensor')}"
            yield _Point(f"has {where}", where)
        if differing and self.against:
            keys = counted(differing, "key")
            yield _Point(f"differs from {quoted(self.against.label)} in {keys}", f"Δ in {keys}")
        if unjudged := self._unjudged() - self._lost:
            keys = counted(len(unjudged), "key")
            yield _Point(f"could not be judged in full in {keys}", f"{keys} not judged")

    def _reassurances(self) -> Iterator[_Point]:
        is_finite = bool(self.measures["nan"]) and not self.pending(["nan"])
        if self._deep:
            yield _Point("has no fault in any item", "no faults found in any item")
        elif not (self.against or is_finite):
            yield self._unread()
        if is_finite:
            yield _Point("has no NaN or Inf", "no NaN or Inf")
        if self.against:
            yield _Point(f"equals {quoted(self.against.label)}", "all keys equal")

    def _unread(self) -> _Point:
        origins = self._reader.origins()
        if origins is not None and not any(origins.values()):
            return _Point("is in memory; the data was not read", "in memory; data not read")
        files = "its files" if origins is None else "the files of its sources"
        return _Point(
            f"has {files} in place; the data was not read", "files in place; data not read"
        )

    def _lacking(self, name: MeasureName, keys: Sequence[str]) -> list[str]:
        taken, tensors = self.measures[name], self._index.tensors
        return [key for key in keys if key not in taken and (name == "diff" or key in tensors)]

    def _unjudged(self) -> set[str]:
        measured = (pair for by_key in self.measures.values() for pair in by_key.items())
        return {key for key, measure in measured if not measure.is_complete}

    def _marks_of_check(self) -> dict[str, set[Mark]]:
        marks: dict[str, set[Mark]] = {}
        if self.diagnosis.damaged.any():
            marks = {key: {"warning"} for key in self.keys if len(self._damaged_rows(key))}
        for key, findings in self._of_check.items():
            if found := {_mark_of(one) for one in findings if one.severity != "info"}:
                marks.setdefault(key, set()).update(found)
        return marks | {key: {"error"} for key in self.diagnosis.lost_keys()}

    def _damaged_rows(self, key: str) -> Ints:
        tensor = self._index.tensors.get(key)
        rows = tensor.rows if tensor else self._index.objects.get(key, range(0))
        damaged: Ints = rows.start + np.flatnonzero(self.diagnosis.damaged[rows.start : rows.stop])
        return damaged


def _mark_of(finding: Finding) -> Mark:
    if finding.code == "differs":
        return "diff"
    if finding.severity != "error":
        return "warning"
    return "nan" if finding.code in NOT_FINITE else "error"
