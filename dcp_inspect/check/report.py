"""`check` and `seal`, and the report that they return. `Checkpoint` and the command line call
these.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from itertools import islice
from typing import Any

from dcp_inspect import mention
from dcp_inspect.check.codes import CODES
from dcp_inspect.check.diagnosis import NAMED_CASUALTIES, Diagnosis
from dcp_inspect.check.examination import Casualty, Fault
from dcp_inspect.check.run import examine, examine_to_seal
from dcp_inspect.check.values import with_values_judged
from dcp_inspect.compare.measuring import ExtremesMeter
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Page, Table
from dcp_inspect.display.report import Report, outcome_page
from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.findings import Aspect, Outcome
from dcp_inspect.formats.seal_file import NAME
from dcp_inspect.hints import DataFrame
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, region
from dcp_inspect.writing.seals import require_writable, write_seal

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

    @staticmethod
    def from_error(
        error: DamageError, path: PathLike, storage_options: Mapping[str, Any] | None = None
    ) -> CheckReport:
        """The report for a checkpoint that is too damaged to open.

            except di.DamageError as error:
                report = di.CheckReport.from_error(error, path)

        Args:
            error: What `open` raised.
            path, storage_options: What `open` was given.
        """
        return unopened(error, store_at(path, storage_options).label)

    @property
    def casualties(self) -> DataFrame:
        """A row for each region that is lost: key, offsets, sizes, code, file, rank.

        `offsets` and `sizes` are None for an object, and where the extent is unknown.
        """
        return rows_frame(_CASUALTIES, self._casualties())

    @property
    def intact_keys(self) -> list[str]:
        """The keys that have one value and no damage. Only a deep check has read them."""
        return list(self._diagnosis.intact_keys()) if self._diagnosis else []

    def to_dict(self) -> dict[str, Any]:
        casualties = [casualty._asdict() for casualty in self._casualties()]
        return {**super().to_dict(), "casualties": casualties}

    def _page(self) -> Page:
        count = self._diagnosis.casualty_count() if self._diagnosis else 0
        if count <= NAMED_CASUALTIES:  # the messages name them all
            return super()._page()
        table = casualty_table(self._casualties(), count, MAX_ROWS, folded=True)
        return outcome_page(self._outcome, [table])

    def _casualties(self) -> Iterable[Casualty]:
        return self._diagnosis.casualties() if self._diagnosis else ()


def casualty_table(
    casualties: Iterable[Casualty], count: int, most: int, folded: bool = False
) -> Table:
    rows = []
    for key, offsets, sizes, _, file, _ in islice(casualties, most):
        lost = region(offsets, sizes) if offsets and sizes else "all"
        rows.append((key, lost, file))
    rest = "" if count <= most else f", all in {mention.attribute('casualties')}"
    title = f"Casualties ({count:,}{rest})"
    return Table(title, ("key", "region", "file"), rows, count - len(rows), folded)


def check(reader: Reader, deep: bool, executor: Executor | None) -> CheckReport:
    diagnosis = examine(reader, deep, executor, ExtremesMeter if deep else None)
    outcome = with_values_judged(diagnosis, executor) if deep else diagnosis.outcome
    return CheckReport(outcome, diagnosis)


def unopened(error: DamageError, label: str) -> CheckReport:
    """The report for a checkpoint that `open` refused with this error. `label` is its path."""
    fault = Fault.of(error, error.file)
    finding = CODES.finding(fault.code, fault.what, fault.fix, file=fault.file, severity="error")
    unseen = Aspect("all", "anything else, since the metadata says what the files should hold")
    return CheckReport(Outcome(f"check of {label}", (finding,), not_checked=(unseen,)))


def seal(reader: Reader, overwrite: bool, executor: Executor | None) -> CheckReport:
    """As `seal_if_sound`, but raises for damage: a job that seals seldom looks at the result."""
    report = seal_if_sound(reader, overwrite, executor)
    if not report.ok:
        first = report._outcome.worst_first()[0]
        raise DamageError(
            f"{reader.store.quoted()} was not sealed, because a deep check found "
            f"{counted(report._outcome.count('error'), 'error')}. {first.message} {first.fix}",
            first.code,
        )
    return report


def seal_if_sound(reader: Reader, overwrite: bool, executor: Executor | None) -> CheckReport:
    """Check deeply, and write the seal unless that finds an error."""
    store = reader.store
    require_writable(store)
    diagnosis, new_seal = examine_to_seal(reader, overwrite, executor)
    outcome = diagnosis.outcome
    if new_seal is None:
        return CheckReport(replace(outcome, title=f"did not seal {store.label}"), diagnosis)
    for finding in outcome.findings:
        if finding.code in ("seal-mismatch", "seal-corrupt", "seal-too-new"):
            raise UsageError(
                f"{store.quoted()} has a seal, which was kept. {finding.message} To replace it, "
                f"pass {mention.option('overwrite', True)}."
            )
    write_seal(store, new_seal)
    sealed = replace(
        outcome,
        title=f"sealed {store.label}",
        findings=tuple(finding for finding in outcome.findings if finding.code != "seal-stale"),
        facts=(*outcome.facts, ("Seal", f"{NAME}, of {counted(len(new_seal.files), 'file')}")),
    )
    return CheckReport(sealed, diagnosis)
