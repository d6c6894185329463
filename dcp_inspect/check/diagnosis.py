"""What a finished check says: its worded findings, and what is lost and what is left.

`run` makes a `Diagnosis` from its examination. Reports, exports and the viewer read it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.check.codes import CODES
from dcp_inspect.check.examination import (
    SEPARATE_FINDINGS,
    Casualty,
    Examination,
    Fault,
    Mask,
    only,
)
from dcp_inspect.check.listing.current import same_rows
from dcp_inspect.errors import DamageError
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.names import writing_rank
from dcp_inspect.keys.roles import share_by_role
from dcp_inspect.soundness.measures import ShardMeasures
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import byte_size, counted, quoted, rank_list, some

NAMED_CASUALTIES = 8


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`damaged` and `codes` have an entry for each row of the index that was passed in."""

    outcome: Outcome
    damaged: Mask  # the item cannot be read or trusted, though a copy of it may be sound
    codes: NDArray[np.object_]  # the finding code of a damaged row, and otherwise None
    _exam: Examination
    measured_rows: Mapping[int, ShardMeasures] = field(default_factory=dict)  # of `reader`'s index

    @property
    def reader(self) -> Reader:
        """The checkpoint as it was checked, which may be newer than when it was opened."""
        return self._exam.reader

    @property
    def checked(self) -> tuple[Aspect, ...]:
        return self.outcome.checked

    @property
    def not_checked(self) -> tuple[Aspect, ...]:
        return self.outcome.not_checked

    def with_faults(self, faults: Iterable[Fault]) -> Diagnosis:
        """With what later reads have met. It is this same diagnosis if all that was known.

        The two share their examination, so go on with the new one.
        """
        exam = self._exam
        if self.damaged is not exam.damaged:  # saved over, so the rows are those of other items
            return self
        reported = {(fault.code, fault.key) for fault in exam.faults}
        count = len(exam.faults)
        for fault in faults:
            if len(fault.rows):
                is_new = len(exam.sound(fault.rows)) > 0
            else:
                is_new = (fault.code, fault.key) not in reported
            if is_new:
                exam.add(fault)
        if len(exam.faults) == count:
            return self
        outcome = replace(self.outcome, findings=_findings(exam), facts=_facts(exam))
        return replace(self, outcome=outcome)

    def by_key(self) -> dict[str, list[Finding]]:
        """The outcome joins many faults of a kind into one finding. Here each key has its own."""
        found: dict[str, list[Finding]] = {}
        for finding in self.outcome.worst_first():
            if finding.key is not None:
                found.setdefault(finding.key, []).append(finding)
        reported = {(finding.key, finding.code) for finding in self.outcome.findings}
        for fault in self._exam.faults:
            if fault.key is not None and (fault.key, fault.code) not in reported:
                finding = CODES.finding(
                    fault.code, fault.what, fault.fix, fault.key, severity=fault.severity
                )
                found.setdefault(fault.key, []).append(finding)
        return found

    def casualties(self) -> Iterator[Casualty]:
        """Damaged items that have no sound copy, then gaps, overlaps and keys that have no row."""
        return self._exam.casualties()

    def casualty_count(self) -> int:
        exam = self._exam
        return int(exam.lost().sum()) + sum(len(fault.regions) for fault in exam.faults)

    def intact_keys(self) -> tuple[str, ...]:
        """The keys that have no casualty and one value, so that `read` gives it. In saved order."""
        faults = self._exam.faults
        several = {f.key for f in faults if f.code in ("copies-differ", "key-conflict")}
        return tuple(key for key in self._exam.whole_keys() if key not in several)

    def lost_keys(self, rank: int | None = None) -> dict[str, DamageError]:
        """Why each key with a casualty cannot be read, in saved order.

        `rank` asks for that rank's copies, so another's sound one does not make up for them.
        """
        exam = self._exam
        lost = exam.lost()
        if rank is not None:
            lost = lost | (exam.damaged & (exam.index.rank == rank))
        causes: dict[str, Fault] = {}
        for fault in exam.faults:
            keys = exam.keys_of(fault.rows[lost[fault.rows]])
            keys += [region.key for region in fault.regions]
            for key in keys:
                causes.setdefault(key, fault)
        errors = {}
        for key in (*exam.index.keys, *exam.index.lost_keys):
            if key in causes:
                cause = causes[key]
                errors[key] = DamageError(f"{_named(key, cause)} {cause.fix}", cause.code)
        return errors


def _named(key: str, cause: Fault) -> str:
    return cause.what if cause.key == key else f"Cannot read {quoted(key)}: {cause.what}"


def _facts(exam: Examination) -> tuple[tuple[str, str], ...]:
    index = exam.index
    size = sum(exam.listing[name].size for name in exam.file_rows if name in exam.listing)
    contents = (
        f"{counted(len(index.tensors), 'tensor')} and {counted(len(index.objects), 'object')} "
        f"in {byte_size(size)} of data files"
    )
    facts = [("Contents", contents)]
    if exam.has_errors:
        whole = set(exam.whole_keys())
        if not whole.issuperset(index.tensors):
            in_doubt = any(fault.rows_in_doubt for fault in exam.faults)
            label = "Not in doubt" if in_doubt else "Still whole"
            facts.append((label, share_by_role(index, index.tensors, whole)))
    return tuple(facts)


def diagnosis(exam: Examination, opened: Index, kind: str) -> Diagnosis:
    outcome = Outcome(
        f"{kind} of {exam.reader.label}",
        _findings(exam),
        _aspects(exam.checked),
        _aspects(exam.not_checked),
        _facts(exam),
    )
    if same_rows(opened, exam.index):
        return Diagnosis(outcome, exam.damaged, exam.codes, exam)
    # The checkpoint was saved over, so no row of the index that the caller has can be trusted.
    rows = len(opened.file)
    return Diagnosis(outcome, np.ones(rows, bool), np.full(rows, "index-stale", object), exam)


def _aspects(texts: Mapping[str, str]) -> tuple[Aspect, ...]:
    return tuple(Aspect(*pair) for pair in texts.items())


def _findings(exam: Examination) -> tuple[Finding, ...]:
    lost = exam.lost()
    keys = len(exam.index.keys) + len(exam.index.lost_keys)
    intact = len(exam.whole_keys())
    remains = f"{intact:,} of {counted(keys, 'key')} {'is' if intact == 1 else 'are'} still whole."
    if any(fault.rows_in_doubt for fault in exam.faults):
        remains = "Only a deep check can tell how many keys are still whole."
    return tuple(_finding(exam, fault, lost, remains) for fault in _grouped(exam.faults))


def _grouped(faults: list[Fault]) -> Iterator[Fault]:
    by_code: dict[tuple[str, str], list[Fault]] = {}
    for fault in faults:
        by_code.setdefault((fault.code, fault.severity), []).append(fault)
    for alike in by_code.values():
        yield from alike if len(alike) <= SEPARATE_FINDINGS else [_merged(alike)]


def _merged(faults: list[Fault]) -> Fault:
    files = dict.fromkeys(fault.file for fault in faults if fault.file)
    ranks = {rank for rank in map(writing_rank, files) if rank is not None}
    keys = dict.fromkeys(fault.key for fault in faults if fault.key)
    where = some(files or keys, 3) + (f", of {rank_list(ranks)}" if ranks else "")
    return replace(
        faults[0],
        what=f"{len(faults):,} faults of this kind, in {where}. The first: {faults[0].what}",
        key=only(keys) if all(fault.key for fault in faults) else None,
        file=only(files),
        rank=None,
        rows=np.concatenate([fault.rows for fault in faults]),
        regions=tuple(chain.from_iterable(fault.regions for fault in faults)),
        rows_in_doubt=any(fault.rows_in_doubt for fault in faults),
    )


def _finding(exam: Examination, fault: Fault, lost: Mask, remains: str) -> Finding:
    rows = np.sort(fault.rows[lost[fault.rows]])
    count = len(rows) + len(fault.regions)
    casualties = chain(map(exam.casualty, rows[:NAMED_CASUALTIES].tolist()), fault.regions)
    named = list(islice(casualties, NAMED_CASUALTIES))
    sentences = [fault.what]
    if count and not (count == 1 and named[0].place in fault.what):
        sentences.append(_losses(named, count, fault.rows_in_doubt))
    copied = int((~lost[fault.rows] & ~exam.is_empty[fault.rows]).sum())
    if copied:
        sentences.append(f"Another file has a copy of {counted(copied, 'affected item')}.")
    if count or len(fault.rows):
        sentences.append(remains)
    key = fault.key or only({*exam.keys_of(rows), *(casualty.key for casualty in fault.regions)})
    rank = writing_rank(fault.file) if fault.rank is None and fault.file else fault.rank
    message = " ".join(sentences)
    return CODES.finding(
        fault.code, message, fault.fix, key, fault.file, rank, severity=fault.severity
    )


def _losses(named: list[Casualty], count: int, in_doubt: bool) -> str:
    listed = ", ".join(casualty.place for casualty in named)
    if count > len(named):
        listed += f" and {count - len(named):,} more, listed among the casualties"
    return f"In doubt: {listed}." if in_doubt else f"Lost: {listed}."
