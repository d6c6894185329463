"""A scenario's cases, and whether each went as it should."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import Page, Table
from dcp_inspect.display.report import Report, outcome_page
from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.live.api import roundtrip
from dcp_inspect.live.trips.reports import RoundTripReport

if TYPE_CHECKING:
    import pandas as pd

_RIGHT = "right"
_CASES = {"case": TEXT, "keys": "int64", "expected": TEXT, "found": TEXT, "ok": "bool"}


class Case(NamedTuple):
    name: str
    run: Callable[..., RoundTripReport]  # takes device=
    expected: str = _RIGHT  # or the code of the error that must be found


def case(name: str, *args: Any, expected: str = _RIGHT, **options: Any) -> Case:
    """A case from the arguments of `roundtrip`."""
    return Case(name, partial(roundtrip, *args, in_group=False, **options), expected)


@dataclass(frozen=True)
class Scenario:
    about: str
    cases: Sequence[Case]
    obstacle: Callable[[str], str | None] = lambda device: None  # why it cannot run here


class _Row(NamedTuple):
    case: str
    keys: int
    expected: str
    found: str
    ok: bool


class ScenarioReport(Report):
    """`reports` has each case's round trip by name. `skipped` says why nothing ran, or is None."""

    def __init__(
        self,
        outcome: Outcome,
        rows: Sequence[_Row],
        reports: Mapping[str, RoundTripReport],
        skipped: str | None,
    ) -> None:
        super().__init__(outcome)
        self._rows, self.reports, self.skipped = rows, reports, skipped

    @property
    def cases(self) -> pd.DataFrame:
        """One row for each case: case, keys, expected, found, ok."""
        return rows_frame(_CASES, self._rows)

    def _page(self) -> Page:
        if self.skipped:
            return Page(f"SKIPPED: {self._outcome.title}", "info", [("reason", self.skipped)])
        return outcome_page(self._outcome, [Table("Cases", list(_CASES), self._rows)])


def run(name: str, scenario: Scenario, device: str) -> ScenarioReport:
    outcome = Outcome(f"{name}: {scenario.about}")
    if reason := scenario.obstacle(device):
        note = Finding("info", "skipped", f"Nothing was run: {reason}.", "")
        skipped = replace(outcome, findings=(note,), not_checked=("every case",))
        return ScenarioReport(skipped, [], {}, reason)
    reports = {one.name: one.run(device=device) for one in scenario.cases}
    rows = [_row(one, reports[one.name]) for one in scenario.cases]
    findings = tuple(
        Finding(
            "error",
            "unexpected-outcome",
            f"'{row.case}' should give '{row.expected}', and gave '{row.found}'.",
            "Read that case in `.reports`.",
        )
        for row in rows
        if not row.ok
    )
    return ScenarioReport(replace(outcome, findings=findings), rows, reports, None)


def _row(one: Case, report: RoundTripReport) -> _Row:
    plain = report.to_dict()
    errors = [found["code"] for found in plain["findings"] if found["severity"] == "error"]
    codes = list(dict.fromkeys(errors)) or [_RIGHT]
    return _Row(one.name, len(plain["keys"]), one.expected, ", ".join(codes), one.expected in codes)
