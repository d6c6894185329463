"""The one set of findings behind the viewer's badge, colours, tags and cards.

It begins with a check, and grows with whatever the viewer reads. Damage that a read meets joins the
check's diagnosis, and values are judged by `soundness`. `content.py` makes one for each viewer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar, get_args

import numpy as np

from dcp_inspect import mention
from dcp_inspect.check import examine
from dcp_inspect.check.examination import Fault
from dcp_inspect.check.listing.current import same_rows
from dcp_inspect.check.values import measures_after
from dcp_inspect.compare.measuring import ExtremesMeter
from dcp_inspect.errors import UNREADABLE, ChangedError, DamageError, NotFoundError
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Box, Ints
from dcp_inspect.soundness.codes import NOT_FINITE
from dcp_inspect.soundness.sightings import Sighting
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer.codes import CODES
from dcp_inspect.viewer.differences import Difference, differences
from dcp_inspect.viewer.headline import Headline, headline
from dcp_inspect.viewer.measures import Amount, Measure, MeasureName
from dcp_inspect.viewer.shard_heat import Heat, shard_heat
from dcp_inspect.viewer.values import ValuesRead, damage_fault
from dcp_inspect.wording import counted, quoted

Mark = Literal["error", "nan", "inf", "diff", "warning"]
WORST_MARK_FIRST: tuple[Mark, ...] = get_args(Mark)
_MARK_OF_ERROR: dict[str, Mark] = {"nan-values": "nan", "inf-values": "inf", "differs": "diff"}
T = TypeVar("T")


class DamagedBox(NamedTuple):
    code: str
    ranks: list[int]  # whose copies are damaged
    is_lost: bool  # False if the box is empty, or another copy of it is sound


class Faults:
    """The check is made at once. Values are read only by `measure` and `read_shard`.

    `from_history` is given for a step of a run, where `against` is the step before. It has what
    the history found about this step. Differences are then expected, and no findings.
    """

    def __init__(
        self,
        reader: Reader,
        against: Reader | None,
        deep: bool,
        from_history: Sequence[Finding] | None = None,
    ) -> None:
        self.reader, self.index = reader, reader.index
        self.against, self.deep = against, deep
        self.keys = [*self.index.keys, *self.index.lost_keys]
        self.has_values = reader.provenance != "simulated"
        self.expects_differences = from_history is not None
        self.measures: list[MeasureName] = ["nan", "diff"] if against else ["nan"]
        self.version = 0
        """It goes up whenever more is known."""

        self._from_history = list(from_history or ())
        self._values = ValuesRead(self.index)
        self._differences: dict[str, Difference] = {}
        self._met_faults: list[Fault] = []
        self._files_changed: Finding | None = None
        self.diagnosis = examine(reader, deep, meter=ExtremesMeter if deep else None)
        if deep and self.has_values and same_rows(self.index, self.diagnosis.reader.index):
            self._values.take_over(measures_after(self.diagnosis, None), self.diagnosis.lost_keys())
        self._gather_check()
        self._gather_findings()
        if deep and self.has_values:
            with suppress(*UNREADABLE):  # the check has said so if nothing can be read
                self.measure("nan", self.keys)  # the intact shards of keys that are partly lost
        if against:
            ours = set(self.keys)
            theirs = [*against.index.keys, *against.index.lost_keys]
            self.measure("diff", [key for key in theirs if key not in ours])

    # Reading

    def pending(self, names: Iterable[MeasureName] | None = None) -> list[str]:
        """The keys that these measures, or all, have yet to be taken of."""
        left: set[str] = set()
        for name in names or self.measures:
            left.update(self._unmeasured(name, self.keys))
        return [key for key in self.keys if key in left]

    def measure(self, name: MeasureName, keys: Sequence[str]) -> None:
        wanted = self._unmeasured(name, keys)
        if not wanted:
            return
        if name == "nan":
            self._add_faults(self._reading(lambda: self._values.read(self.reader, wanted)))
            self._gather_findings()
            return
        other = self.against
        assert other is not None
        found = self._reading(lambda: differences(self.reader, other, wanted))
        self._differences |= found
        self._gather_findings()
        # A comparison does not tell which side is damaged, or has the NaN.
        self.measure("nan", [key for key, one in found.items() if _hints_at_a_fault(one)])

    def read_shard(self, key: str, box: Box, dims: Sequence[int]) -> Heat:
        """From the first copy that is not known to be damaged. Raises if it cannot be read."""
        tensor = self.index.tensors[key]
        copies = [chunk for chunk, stored in enumerate(tensor.chunks) if stored == box]
        chunk = min(copies, key=lambda one: self.diagnosis.damaged[tensor.first_row + one])
        item = self.index.chunk_item(tensor, chunk)
        try:
            heat = self._reading(lambda: shard_heat(self.reader.shards(key)[chunk], key, dims))
        except DamageError as error:
            self._add_faults([damage_fault(key, tensor.first_row + chunk, item, error)])
            self._gather_findings()
            raise
        if not self.is_read(key) and self._values.is_suspect(item, heat.tally):
            self.measure("nan", [key])
        return heat

    def _unmeasured(self, name: MeasureName, keys: Sequence[str]) -> list[str]:
        if name == "diff":
            return [key for key in keys if key not in self._differences]
        stored = [key for key in keys if key in self.index.tensors or key in self.index.objects]
        return [key for key in stored if not self.is_read(key)]

    def _reading(self, read: Callable[[], T]) -> T:
        """If files have changed since they were listed, check them anew and try once more."""
        try:
            return read()
        except ChangedError as error:
            if not self._check_again(error):
                raise
        return read()

    def _check_again(self, error: ChangedError) -> bool:
        """Returns whether the files that are there now can be read in place of the old ones."""
        can_go_on = False
        try:
            self.diagnosis = examine(self.reader, self.deep).with_faults(self._met_faults)
            current = self.diagnosis.reader
            can_go_on = current is not self.reader and same_rows(self.index, current.index)
        except (ChangedError, NotFoundError):
            pass  # `error` says the same
        if self.diagnosis.outcome.ok:
            self._files_changed = CODES.finding("files-changed", str(error), "")
        if can_go_on:
            self.reader = self.diagnosis.reader
        self._gather_check()
        self._gather_findings()
        return can_go_on

    def _add_faults(self, faults: list[Fault]) -> None:
        if self.reader.provenance != "written":  # its index names files that do not exist
            faults = [replace(fault, file=None) for fault in faults]
        grown = self.diagnosis.with_faults(faults)
        if grown is not self.diagnosis:
            self._met_faults += faults
            self.diagnosis = grown
            self._gather_check()

    # What is known, by key

    def _gather_check(self) -> None:
        self._of_check = self.diagnosis.by_key()
        self.lost_keys = set(self.diagnosis.lost_keys())
        marks: dict[str, set[Mark]] = {}
        if self.diagnosis.damaged.any():
            for key in self.keys:
                if len(self._damaged_rows(key)):
                    marks[key] = {"warning"}
        for findings in self._of_check.values():
            _add_marks(marks, findings)
        for key in self.lost_keys:
            marks[key] = {"error"}
        self._marks_of_check = marks

    def _gather_findings(self) -> None:
        self._sightings: dict[str | None, list[Sighting]] = {}
        found = [self._files_changed] if self._files_changed else []
        for sighting in self._values.sightings:
            key = key_holding(self.index, sighting.key)
            self._sightings.setdefault(key, []).append(sighting)
            found.append(replace(sighting.finding(), key=key))
        for key, why in self._values.unreadable.items():
            message = f"{quoted(key)} could not be judged. {why}"
            found.append(CODES.finding("not-judged", message, "", key, severity="warning"))
        for key, difference in self._differences.items():
            if difference.differs and not self.expects_differences:
                found.append(difference.differs)
            is_expected = self.expects_differences or key in self.lost_keys
            if difference.not_judged and not is_expected:
                found.append(difference.not_judged)
        # What a read has shown about a key is more exact than what the history said of it.
        explained = {finding.key for finding in found if finding.severity == "error"}
        for finding in self._from_history:
            key = key_holding(self.index, finding.key)
            if key is None or not (key in explained or key in self.lost_keys):
                found.append(replace(finding, key=key))

        self._of_values: dict[str | None, list[Finding]] = {}
        for finding in found:
            self._of_values.setdefault(finding.key, []).append(finding)
        self.marks = {key: set(marks) for key, marks in self._marks_of_check.items()}
        """Of the keys of which anything bad is known."""
        _add_marks(self.marks, found)
        self.version += 1

    def is_read(self, key: str) -> bool:
        return key in self._values.not_finite

    def measures_of(self, key: str) -> dict[MeasureName, Measure]:
        """Those that have been taken of it."""
        taken: dict[MeasureName, Measure] = {}
        if self.is_read(key):
            taken["nan"] = self._not_finite(key)
        if key in self._differences:
            taken["diff"] = self._differences[key].measure
        return taken

    def _not_finite(self, key: str) -> Measure:
        """Infinities that soundness does not report, as in a mask, are no fault."""
        measure = self._values.not_finite[key]
        is_reported = any(one.code in NOT_FINITE for one in self._sightings.get(key, ()))
        if is_reported or not measure.by_box:
            return measure
        by_box: dict[Box, Amount] = {}
        for box, count in measure.by_box.items():
            by_box[box] = None if count is None else "harmless"
        return measure._replace(by_box=by_box)

    def has_harmless_infinities(self) -> bool:
        suspects = [key for key, measure in self._values.not_finite.items() if measure.by_box]
        return any("harmless" in self._not_finite(key).by_box.values() for key in suspects)

    def size(self, key: str | None) -> tuple[float, float]:
        """For ordering keys: how much is NaN, then how large the difference is."""
        taken = {} if key is None else self.measures_of(key)
        not_finite = taken["nan"].size if "nan" in taken else 0
        return not_finite, taken["diff"].size if "diff" in taken else 0

    def findings(self, key: str) -> list[Finding]:
        """Those about the key, then those about the files in which it has damaged items."""
        found = [*self._of_values.get(key, ()), *self._of_check.get(key, ())]
        rows = self._damaged_rows(key)
        if len(rows):
            codes = set(self.diagnosis.codes[rows])
            numbers = self.index.file[rows].tolist()
            files = {self.index.file_names[number] for number in numbers if number >= 0}
            for finding in self.diagnosis.outcome.worst_first():
                is_of_many_files = finding.file is None and finding.code in codes
                if finding.key is None and (finding.file in files or is_of_many_files):
                    found.append(finding)
        return list(dict.fromkeys(found))

    def value_findings(self) -> list[Finding]:
        """All that are not the check's, worst first."""
        found = []
        for key in sorted(self._of_values, key=self.size, reverse=True):
            found += self._of_values[key]
        return sorted(found, key=lambda finding: WORST_MARK_FIRST.index(mark_of(finding)))

    # What is known, by box

    def damage(self, key: str) -> dict[Box, DamagedBox]:
        tensor, rows = self.index.tensors[key], self._damaged_rows(key)
        if not len(rows):
            return {}
        intact = set(tensor.chunks[~self.diagnosis.damaged[tensor.rows]])
        found: dict[Box, DamagedBox] = {}
        for row, box in zip(rows, tensor.chunks[rows - tensor.first_row], strict=True):
            is_lost = all(box[1]) and box not in intact
            damaged = found.setdefault(box, DamagedBox(self.diagnosis.codes[row], [], is_lost))
            damaged.ranks.append(int(self.index.rank[row]))
        return found

    def box_findings(self, key: str) -> dict[Box, list[Finding]]:
        """What is wrong with the values of each box, as opposed to its bytes."""
        found: dict[Box, list[Finding]] = {}
        for sighting in self._sightings.get(key, ()):
            for shard in sighting.blamed:
                found.setdefault(shard.box, []).append(sighting.finding())
        tensor = self.index.tensors[key]
        for finding in self._of_values.get(key, ()):
            boxes: Iterable[Box] = ()
            if finding.code == "differs":
                gaps = self._differences[key].measure.by_box
                boxes = [box for box, gap in gaps.items() if gap] or set(tensor.chunks)
            elif finding.code == "anomaly" and finding.rank is not None:
                boxes = set(tensor.chunks[self.index.rank[tensor.rows] == finding.rank])
            for box in boxes:
                found.setdefault(box, []).append(finding)
        return found

    def _damaged_rows(self, key: str) -> Ints:
        tensor = self.index.tensors.get(key)
        rows = tensor.rows if tensor else self.index.objects.get(key, range(0))
        damaged: Ints = rows.start + np.flatnonzero(self.diagnosis.damaged[rows.start : rows.stop])
        return damaged

    # All of it as a report

    def _unjudged_keys(self) -> set[str]:
        """Those that a read or a comparison has tried, and could not finish."""
        keys = {key for key in self.lost_keys if self.is_read(key)}
        keys.update(self._values.unreadable)
        keys.update(key for key, one in self._differences.items() if one.not_judged)
        return keys

    def headline(self) -> Headline:
        return headline(self)

    def outcome(self) -> Outcome:
        """The check's, with what the values have shown so far."""
        outcome = self.diagnosis.outcome
        checked = list(outcome.checked)
        not_checked = {aspect.id: aspect.text for aspect in outcome.not_checked}
        if self._values.is_complete:
            text = "every key that can be read, for corrupt bytes and impossible values"
            checked.append(Aspect("values", text))
            not_checked.pop("values", None)
            not_checked["earlier-steps"] = "what only the steps before it can show"
            if "bytes" in not_checked:
                deep = mention.option("deep", True)
                not_checked["bytes"] = f"side files, and what a load would import ({deep} looks)"
        if self.against:
            other = f"against {quoted(self.against.label)}"
            left = len(self.pending(["diff"]))
            if left:
                not_checked["against"] = f"{counted(left, 'key')}, {other}"
            else:
                checked.append(Aspect("against", f"every key, {other}"))
        unjudged = self._unjudged_keys()
        if unjudged:
            keys = counted(len(unjudged), "key")
            not_checked["unjudged"] = f"parts of {keys}, which could not be judged in full"
        return replace(
            outcome,
            findings=(*outcome.findings, *self.value_findings()),
            checked=tuple(checked),
            not_checked=tuple(Aspect(*pair) for pair in not_checked.items()),
            facts=tuple(fact for fact in outcome.facts if fact[0] != "Contents"),
        )


def key_holding(index: Index, path: str | None) -> str | None:
    """The key itself or, for a number such as "param_groups.0.betas.1", that of its object."""
    while path and path not in index.tensors and path not in index.objects:
        path = path.rpartition(".")[0]
    return path or None


def mark_of(finding: Finding) -> Mark:
    if finding.severity != "error":
        return "warning"
    return _MARK_OF_ERROR.get(finding.code, "error")


def _add_marks(marks: dict[str, set[Mark]], findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.key is not None and finding.severity != "info":
            marks.setdefault(finding.key, set()).add(mark_of(finding))


def _hints_at_a_fault(difference: Difference) -> bool:
    gaps = difference.measure.by_box.values()
    return difference.not_judged is not None or "nan" in gaps or "inf" in gaps
