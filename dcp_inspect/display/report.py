"""The result of any check."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dcp_inspect.display.findings import outcome_page
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Page, Paged
from dcp_inspect.findings import Outcome

if TYPE_CHECKING:
    import pandas as pd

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
    def findings(self) -> pd.DataFrame:
        """One row for each finding, worst first: severity, code, key, file, rank, message, fix."""
        return rows_frame(FINDINGS, ([*row.values()] for row in self._finding_rows()))

    @property
    def checked(self) -> tuple[str, ...]:
        return tuple(map(str, self._outcome.checked))

    @property
    def not_checked(self) -> tuple[str, ...]:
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
        findings = self._outcome.worst_first()
        return [{name: getattr(finding, name) for name in FINDINGS} for finding in findings]

    def _page(self) -> Page:
        return outcome_page(self._outcome)
