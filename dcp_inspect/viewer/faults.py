"""Where the faults are: a check's findings and what the values show, by key and by box."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np

from dcp_inspect.check import examine
from dcp_inspect.display.page import Tone
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.geometry.boxes import Box, Ints
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer.measures import Measure, MeasureName, differences, not_finite
from dcp_inspect.wording import counted

Mark = Literal["error", "nan", "diff", "warning"]
WORST_MARK_FIRST: tuple[Mark, ...] = get_args(Mark)
_MARK_OF_CODE: dict[str, Mark] = {"not-finite": "nan", "differs": "diff"}


class DamagedBox(NamedTuple):
    code: str
    ranks: list[int]  # whose copies are damaged
    is_lost: bool  # False if the box is empty, or another copy of it is sound


class Headline(NamedTuple):
    tone: Tone
    sentence: str
    badge: str


class Faults:
    """The check is made at once. Values are read only by `measure`, and each key only once."""

    def __init__(self, reader: Reader, against: Reader | None, deep: bool) -> None:
        self._reader, self._index, self._deep = reader, reader.index, deep
        self.against = against
        self.diagnosis = examine(reader, deep)
        self.keys = [*self._index.keys, *self._index.lost_keys]
        self.measures: dict[MeasureName, dict[str, Measure]] = {"nan": {}}
        """Has "diff" only if there is another checkpoint."""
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
        names, files = self._index.file_names, np.unique(self._index.file[self._damaged_rows(key)])
        subjects = [(key, None), *((None, names[file]) for file in files.tolist() if file >= 0)]
        found = (one for subject in subjects for one in self._by_subject.get(subject, ()))
        return [*self._of_values.get(key, ()), *dict.fromkeys(found)]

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
            other = f"against {self.against.store.quoted()}"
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
        check, total = self.diagnosis.outcome, counted(len(self.keys), "key")
        found = [finding for of_key in self._of_values.values() for finding in of_key]
        nan, differing = (sum(f.code == code for f in found) for code in ("not-finite", "differs"))
        unjudged = len(self._unjudged() - self._lost)
        other = self.against.store.quoted() if self.against else ""
        uncompared = len(self.pending(["diff"])) if self.against else 0
        errors, warnings = check.count("error"), check.count("warning")
        damage = (
            f"has lost values in {len(self._lost):,} of {total}" if self._lost else "is damaged"
        )
        # A count, what it counts, how the sentence says it, and how the badge does.
        points = [
            (errors, "error", damage, "{n}"),
            (nan, "tensor", "has NaN or Inf in {n}", "NaN or Inf in {n}"),
            (differing, "key", "differs from {other} in {n}", "Δ in {n}"),
            (unjudged, "key", "could not be judged in full in {n}", "{n} not judged"),
            (warnings, "warning", "has {n}", "{n}"),
            (uncompared, "key", "has {n} not yet compared", "{n} not yet compared"),
        ]
        said = [
            [text.format(n=counted(count, noun), other=other) for text in texts]
            for count, noun, *texts in points
            if count
        ]
        if not (errors or nan or differing or unjudged or uncompared):
            said = [*self._reassurances(other), *said]
        severities = {finding.severity for finding in (*check.findings, *found)}
        is_faulty = errors or any(_mark_of(finding) in ("error", "nan") for finding in found)
        tone: Tone = "info" if uncompared else "good"
        tone = "error" if is_faulty else "warning" if severities - {"info"} else tone
        words = ("FAILED", is_faulty), ("DIFFERENT", differing), ("UNFINISHED", uncompared)
        word = next((word for word, applies in words if applies), "OK")
        sentence = f"{word}: {self._reader.store.quoted()} {'; '.join(long for long, _ in said)}"
        return Headline(tone, sentence, ", ".join(short for _, short in said))

    def _reassurances(self, other: str) -> Iterable[list[str]]:
        is_finite = bool(self.measures["nan"]) and not self.pending(["nan"])
        if self._deep:
            yield ["has no fault in any item", "no faults found in any item"]
        elif not (other or is_finite):
            yield ["has its files in place; the data was not read", "files in place; data not read"]
        if is_finite:
            yield ["has no NaN or Inf", "no NaN or Inf"]
        if other:
            yield [f"equals {other}", "all keys equal"]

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
        for finding in self.diagnosis.outcome.findings:
            if finding.key is not None and finding.severity != "info":
                marks.setdefault(finding.key, set()).add(_mark_of(finding))
        return marks | {key: {"error"} for key in self.diagnosis.lost_keys()}

    @cached_property
    def _by_subject(self) -> dict[tuple[str | None, str | None], list[Finding]]:
        found: dict[tuple[str | None, str | None], list[Finding]] = {}
        for finding in self.diagnosis.outcome.worst_first():
            for subject in {(finding.key, None), (None, finding.file)}:
                found.setdefault(subject, []).append(finding)
        return found

    def _damaged_rows(self, key: str) -> Ints:
        tensor = self._index.tensors.get(key)
        rows = tensor.rows if tensor else self._index.objects.get(key, range(0))
        damaged: Ints = rows.start + np.flatnonzero(self.diagnosis.damaged[rows.start : rows.stop])
        return damaged


def _mark_of(finding: Finding) -> Mark:
    return _MARK_OF_CODE.get(finding.code, "error" if finding.severity == "error" else "warning")
