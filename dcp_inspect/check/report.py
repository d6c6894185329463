"""The reports of `check` and `seal`."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from dcp_inspect.check import Casualty, Diagnosis, examine, examine_to_seal, failed_open
from dcp_inspect.check.messages import NAMED_CASUALTIES
from dcp_inspect.check.seal_file import NAME
from dcp_inspect.check.seal_writing import require_writable, write_seal
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Page, Table
from dcp_inspect.display.report import Report, outcome_page
from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.findings import Outcome
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import counted, region

if TYPE_CHECKING:
    import pandas as pd

_CASUALTIES = {
    "key": TEXT,
    "offsets": "object",
    "sizes": "object",
    "code": TEXT,
    "file": TEXT,
    "rank": RANK,
}


class CheckReport(Report):
    """A report that also tells what is lost and what is left."""

    def __init__(self, outcome: Outcome, diagnosis: Diagnosis | None = None) -> None:
        super().__init__(outcome)
        self._diagnosis = diagnosis

    @property
    def casualties(self) -> pd.DataFrame:
        """A row for each region that is lost: key, offsets, sizes, code, file, rank.

        `offsets` and `sizes` are None for an object, and where the extent is unknown.
        """
        return rows_frame(_CASUALTIES, self._casualties())

    @property
    def intact_keys(self) -> list[str]:
        """The keys in which this check found no damage. Only a deep check has read them."""
        return list(self._diagnosis.intact_keys()) if self._diagnosis else []

    def to_dict(self) -> dict[str, Any]:
        casualties = [casualty._asdict() for casualty in self._casualties()]
        return {**super().to_dict(), "casualties": casualties}

    def _page(self) -> Page:
        count = self._diagnosis.casualty_count() if self._diagnosis else 0
        if count <= NAMED_CASUALTIES:  # the messages name them all
            return super()._page()
        rows = [
            (key, region(offsets, sizes) if offsets and sizes else "all", file)
            for key, offsets, sizes, _, file, _ in islice(self._casualties(), MAX_ROWS)
        ]
        table = Table("Casualties", ("key", "region", "file"), rows, count - len(rows), folded=True)
        return outcome_page(self._outcome, [table])

    def _casualties(self) -> Iterable[Casualty]:
        return self._diagnosis.casualties() if self._diagnosis else ()


def check(store: Store, index: Index, deep: bool, executor: Executor | None) -> CheckReport:
    diagnosis = examine(store, index, deep, executor)
    return CheckReport(diagnosis.outcome, diagnosis)


def unopened(error: DamageError, label: str) -> CheckReport:
    return CheckReport(failed_open(error, label))


def seal(store: Store, index: Index, overwrite: bool, executor: Executor | None) -> CheckReport:
    """Raises for a damaged checkpoint, since a job that seals seldom looks at the result."""
    report = seal_if_sound(store, index, overwrite, executor)
    if not report.ok:
        first = report._outcome.worst_first()[0]
        raise DamageError(
            f"{store.quoted()} was not sealed, because a deep check found "
            f"{counted(report._outcome.count('error'), 'error')}. {first.message} {first.fix}",
            first.code,
        )
    return report


def seal_if_sound(
    store: Store, index: Index, overwrite: bool, executor: Executor | None
) -> CheckReport:
    require_writable(store)
    diagnosis, taken = examine_to_seal(store, index, overwrite, executor)
    outcome = diagnosis.outcome
    if taken is None:
        return CheckReport(replace(outcome, title=f"did not seal {store.label}"), diagnosis)
    for finding in outcome.findings:
        if finding.code in ("seal-mismatch", "seal-corrupt", "seal-too-new"):
            raise UsageError(
                f"{store.quoted()} has a seal, which was kept. {finding.message} To replace it, "
                "pass overwrite=True (--overwrite)."
            )
    write_seal(store, taken)
    sealed = replace(
        outcome,
        title=f"sealed {store.label}",
        findings=tuple(finding for finding in outcome.findings if finding.code != "seal-stale"),
        facts=(*outcome.facts, ("Seal", f"{NAME}, of {counted(len(taken.files), 'file')}")),
    )
    return CheckReport(sealed, diagnosis)
