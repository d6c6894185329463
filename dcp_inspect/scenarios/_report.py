"""Runs a scenario's cases for `scenarios.run`, and says whether each went as it should.

`_layouts.py` and `_training.py` describe the scenarios, with `Scenario` and `case`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import Page, Table
from dcp_inspect.display.report import Report, outcome_page
from dcp_inspect.findings import Aspect, Outcome
from dcp_inspect.live.codes import CODES
from dcp_inspect.live.launcher.protocol import Device
from dcp_inspect.live.trips.roundtrip import RoundTripReport, roundtrip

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


def _error_codes(report: RoundTripReport) -> list[str]:
    findings = report.findings
    return list(findings.loc[findings["severity"] == "error", "code"].unique())


class ScenarioReport(Report):
    """What `scenarios.run` returns. `reports` has each case's round trip by name. `skipped` says
    why nothing ran, or is None."""

    def __init__(self, name: str, scenario: Scenario, device: Device) -> None:
        self.skipped = scenario.obstacle(device)
        self.reports: dict[str, RoundTripReport] = {}
        self._rows: list[tuple[str, int, str, str, bool]] = []
        title = f"{name}: {scenario.about}"
        if self.skipped:
            note = CODES.finding("skipped", f"Nothing was run: {self.skipped}.", "")
            super().__init__(Outcome(title, (note,), not_checked=(Aspect("cases", "every case"),)))
            return

        findings = []
        for one in scenario.cases:
            report = one.run(device=device)
            self.reports[one.name] = report
            codes = _error_codes(report) or [_RIGHT]
            found = ", ".join(codes)
            ok = one.expected in codes
            self._rows.append((one.name, len(report.keys), one.expected, found, ok))
            if not ok:
                message = f"'{one.name}' should give '{one.expected}', and gave '{found}'."
                fix = "Read that case in `.reports`."
                findings.append(CODES.finding("unexpected-outcome", message, fix))
        super().__init__(Outcome(title, tuple(findings)))

    @property
    def cases(self) -> pd.DataFrame:
        """One row for each case: case, keys, expected, found, ok."""
        return rows_frame(_CASES, self._rows)

    def _page(self) -> Page:
        if self.skipped:
            return Page(f"SKIPPED: {self._outcome.title}", "info", [("reason", self.skipped)])
        return outcome_page(self._outcome, [Table("Cases", list(_CASES), self._rows)])
