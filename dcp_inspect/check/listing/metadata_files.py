"""Is the description of the save sound? The dialect judges its own files, and this reports it."""

from __future__ import annotations

import numpy as np

from dcp_inspect.check.contents.archives import report_damaged_files
from dcp_inspect.check.examination import Casualty, Examination, Fault
from dcp_inspect.errors import DamageError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialect import Flaw, Review
from dcp_inspect.wording import quoted


def check_metadata_files(exam: Examination, deep: bool) -> None:
    store, index, dialect = exam.store, exam.index, exam.index.dialect
    _report_unreadable(exam)
    report_damaged_files(exam)
    for key, files in index.conflicts.items():
        report_flaw(exam, dialect.conflict(key, files))
    _report_review(exam, dialect.review_folder(store, index))
    _report_review(exam, dialect.review_metadata(store, index, deep))


def _report_review(exam: Examination, review: Review) -> None:
    for flaw in review.flaws:
        report_flaw(exam, flaw)
    exam.not_checked |= review.not_checked


def report_flaw(exam: Examination, flaw: Flaw) -> None:
    fault = Fault(
        flaw.code,
        flaw.what,
        flaw.fix,
        instead=flaw.severity,
        key=flaw.key,
        file=flaw.file,
        rank=flaw.rank,
        rows=np.empty(0, np.int64) if flaw.lost_rows is None else flaw.lost_rows,
        regions=tuple(Casualty(key, None, None, flaw.code) for key in flaw.lost_keys),
    )
    exam.add(fault)


def _report_unreadable(exam: Examination) -> None:
    index = exam.index
    keys_by_file: dict[str, list[str]] = {name: [] for name in index.unreadable_files}
    for key, name in index.lost_keys.items():
        keys_by_file.setdefault(name, []).append(key)
    for name, keys in keys_by_file.items():
        if name in index.unreadable_files:
            error = index.unreadable_files[name]
            keys += keys_of_unknown_extent(exam, name)
        else:
            message = f"{quoted(name)} does not hold what the index file says it does."
            error = DamageError(message, "item-mismatch")
        exam.add(Fault.of(error, name, regions=lost_with_file(keys, error.code, name)))


def lost_with_file(keys: list[str], code: str, name: str) -> tuple[Casualty, ...]:
    return tuple(Casualty(key, None, None, code, name, names.writing_rank(name)) for key in keys)


def keys_of_unknown_extent(exam: Examination, lost_file: str) -> list[str]:
    """The tensors whose end a lost file may have held, where nothing records their shape."""
    index = exam.index
    may_continue_in = index.dialect.may_continue_in
    return [key for key, one in index.tensors.items() if may_continue_in(index, one, lost_file)]
