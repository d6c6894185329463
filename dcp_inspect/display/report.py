"""`Report`, the base class of every check's result, and the pages that show its findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dcp_inspect import mention
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Note, Page, Paged, Table, Tone
from dcp_inspect.findings import SEVERITIES, Finding, Outcome
from dcp_inspect.hints import DataFrame
from dcp_inspect.wording import counted

FINDINGS = {
    "severity": TEXT,
    "code": TEXT,
    "key": TEXT,
    "file": TEXT,
    "rank": RANK,
    "message": TEXT,
    "fix": TEXT,
}


class Report(Paged):
    """A verdict, its findings, and the bounds of what was looked at."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def ok(self) -> bool:
        """True if no finding is an error. See `not_checked` for what that leaves open."""
        return self._outcome.ok

    def __bool__(self) -> bool:
        # Otherwise `assert ckpt.check()` could never fail.
        return self.ok

    @property
    def findings(self) -> DataFrame:
        """One row for each finding, worst first: severity, code, key, file, rank, message, fix."""
        return rows_frame(FINDINGS, [list(row.values()) for row in self._finding_rows()])

    @property
    def checked(self) -> tuple[str, ...]:
        """What was looked at, in words."""
        return tuple(map(str, self._outcome.checked))

    @property
    def not_checked(self) -> tuple[str, ...]:
        """What `ok` leaves open, in words."""
        return tuple(map(str, self._outcome.not_checked))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for JSON."""
        return {
            "ok": self.ok,
            "findings": self._finding_rows(),
            "checked": list(self.checked),
            "not_checked": list(self.not_checked),
        }

    def _finding_rows(self) -> list[dict[str, Any]]:
        rows = []
        for finding in self._outcome.worst_first():
            rows.append({name: getattr(finding, name) for name in FINDINGS})
        return rows

    def _page(self) -> Page:
        return outcome_page(self._outcome)


_SHOWN_PER_CODE = 3


def outcome_page(outcome: Outcome, tables: Sequence[Table | Note] = ()) -> Page:
    findings = outcome.worst_first()
    parts: list[Table | Note] = [finding_note(finding) for finding in findings[:MAX_ROWS]]
    if len(findings) > MAX_ROWS:
        others = len(findings) - MAX_ROWS
        parts.append(Note("More", f"{others:,} others are in {mention.attribute('findings')}."))
    parts += tables
    for label, phrases in (("Checked", outcome.checked), ("Not checked", outcome.not_checked)):
        if phrases:
            sentence = "; ".join(str(phrase).rstrip(".") for phrase in phrases)
            parts.append(Note(label, f"{sentence}."))
    return Page(_headline(outcome), _tone(outcome), outcome.facts, parts)


def abridged_page(
    outcome: Outcome,
    tables: Sequence[Table | Note],
    hide: Callable[[Finding], bool] = lambda _: False,
) -> Page:
    """A few findings of each code, so that a thousand of one kind hide nothing else."""
    shown: list[Finding] = []
    shown_of_code, hidden = Counter[str](), Counter[str]()
    for finding in outcome.worst_first():
        if hide(finding) or shown_of_code[finding.code] == _SHOWN_PER_CODE:
            hidden[finding.code] += 1
        else:
            shown_of_code[finding.code] += 1
            shown.append(finding)
    more = ", ".join(f"{count:,} {code}" for code, count in hidden.items())
    notes = [Note(f"More in {mention.attribute('findings')}", f"{more}.")] if hidden else []
    page = outcome_page(replace(outcome, findings=tuple(shown)), [*notes, *tables])
    return replace(page, headline=_headline(outcome), tone=_tone(outcome))


def _headline(outcome: Outcome) -> str:
    counts = []
    for severity, noun in zip(SEVERITIES, ("error", "warning", "note"), strict=True):
        if outcome.count(severity):
            counts.append(counted(outcome.count(severity), noun))
    tally = f" ({', '.join(counts)})" if counts else ""
    return f"{'OK' if outcome.ok else 'FAILED'}{tally}: {outcome.title}"


def _tone(outcome: Outcome) -> Tone:
    if not outcome.ok:
        return "error"
    return "warning" if outcome.count("warning") else "good"


def finding_note(finding: Finding) -> Note:
    fix = [f"Fix: {finding.fix}"] if finding.fix else []
    return Note(f"{finding.severity} {finding.code}", finding.message, finding.severity, fix)
