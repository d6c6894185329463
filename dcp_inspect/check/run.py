"""One check, from a fresh listing to its diagnosis.

`examine` is called by `Checkpoint.check`, exports and scans of runs. `_run` lists the steps.
"""

from __future__ import annotations

from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import replace

from dcp_inspect import mention
from dcp_inspect.check import suspicions
from dcp_inspect.check.contents import side_files
from dcp_inspect.check.contents.deep import check_items
from dcp_inspect.check.diagnosis import Diagnosis, diagnosis
from dcp_inspect.check.edits import examine_edit
from dcp_inspect.check.examination import Examination, Fault
from dcp_inspect.check.imports import note_file_imports, report_imports
from dcp_inspect.check.listing import files
from dcp_inspect.check.listing.chunks import check_chunks
from dcp_inspect.check.listing.current import begin
from dcp_inspect.check.listing.metadata_files import check_metadata_files
from dcp_inspect.check.listing.weights import check_weights
from dcp_inspect.check.recovery.rebuild import report_recovery
from dcp_inspect.check.seals.comparing import check_seal
from dcp_inspect.check.seals.taking import take_seal
from dcp_inspect.compare.measuring import Meter
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.seal_file import Seal
from dcp_inspect.storage.snapshot import Snapshot, unchanged
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted


def examine(
    reader: Reader, deep: bool = False, executor: Executor | None = None, meter: Meter | None = None
) -> Diagnosis:
    """With a `meter`, a deep check also measures the values that pass, for `values.py`."""

    def examination(examined: Reader) -> Examination:
        """Of `reader` and, if that is a lazy edit, of each checkpoint that it is made from."""
        if examined.provenance == "simulated":
            return _examine_simulated(examined)
        made_from = examined.origins()
        if made_from is not None:
            exam = examine_edit(examined, made_from, examination)
            check_weights(exam)
            return exam
        exam = begin(examined)
        with _from_one_save(exam):
            # What an edit is made from is verified, but its values are not the edit's.
            _run(exam, deep, executor, use_seal=True, meter=meter if examined is reader else None)
        return exam

    exam = examination(reader)
    found = diagnosis(exam, reader.index, "deep check" if deep else "check")
    return replace(found, measured_rows=exam.measured_rows)


def _examine_simulated(reader: Reader) -> Examination:
    exam = Examination(reader)
    check_chunks(exam)
    exam.not_checked["bytes"] = "any file or value, since the checkpoint is only simulated"
    return exam


def examine_to_seal(
    reader: Reader, overwrite: bool, executor: Executor | None = None
) -> tuple[Diagnosis, Seal | None]:
    """A deep check and, unless it finds an error, the seal of the bytes that it read."""
    if reader.index.dialect.shares_folder:
        raise UsageError(
            f"A seal stands for a whole folder, and {quoted(reader.label)} shares its folder with "
            f"other files. {mention.call('check', deep=True)} verifies its CRCs; to seal it, seal "
            "an export."
        )
    exam = begin(reader)
    with _from_one_save(exam, *side_files.sealed_side_files(exam)):
        _run(exam, deep=True, executor=executor, use_seal=not overwrite)
        seal = None if exam.has_errors else take_seal(exam, executor)
    if seal and "one-save" in exam.not_checked:
        earlier = "whether the files were already a mix of saves before they were sealed"
        exam.not_checked["one-save"] = earlier
    return diagnosis(exam, reader.index, "deep check"), seal


def objects_are_opaque(reader: Reader) -> bool:
    """Whether a planner stored the objects in a form of its own, which a read takes for damage."""
    if reader.provenance != "written" or reader.index.dialect.items_share_storages:
        return False
    exam = Examination(reader)
    exam.damaged[: reader.index.chunk_count] = True  # so that the tensors are passed over
    check_items(exam, None)
    return "unreadable-items" in exam.not_checked and not exam.has_errors


def _from_one_save(exam: Examination, *others: str) -> AbstractContextManager[None]:
    """Raises at its end if the checkpoint's files, or these others, changed since the listing."""
    metadata = {name: exam.listing.get(name) for name in exam.index.metadata_files}
    data = {name: exam.listing.get(name) for name in (*exam.index.file_names, *others)}
    return unchanged({Snapshot(exam.store, metadata): data})


def _run(
    exam: Examination,
    deep: bool,
    executor: Executor | None,
    use_seal: bool,
    meter: Meter | None = None,
) -> None:
    report_recovery(exam)
    check_metadata_files(exam, deep)
    check_chunks(exam)
    files.check_files(exam, deep)
    check_weights(exam)
    unverified = 0
    if deep:
        unverified = check_items(exam, executor, meter)
        side_files.check_side_files(exam, executor)
        note_file_imports(exam, exam.store, _files_that_may_be_pickles(exam), executor)
    _check_conflicting_items(exam, deep, executor)
    report_imports(exam, deep)
    if use_seal:
        check_seal(exam, deep, executor)
    suspicions.suspect_killed_overwrite(exam)
    suspicions.suspect_shared_state(exam)
    files.note_leftovers(exam)
    files.note_unreferenced(exam)
    _note_what_was_not_checked(exam, deep, unverified)


def _files_that_may_be_pickles(exam: Examination) -> dict[str, FileInfo]:
    """All but the metadata and the data files whose items have been looked into."""
    names = side_files.sealed_side_files(exam)
    if exam.index.dialect.items_share_storages:
        names += exam.index.file_names
    return {name: exam.listing[name] for name in names if name in exam.listing}


def _note_what_was_not_checked(exam: Examination, deep: bool, unverified: int) -> None:
    sealed = "seal" in exam.checked
    if not deep:
        exam.not_checked["bytes"] = (
            f"the bytes inside the data files ({mention.option('deep', True, of='check')} "
            "verifies every item and its CRC)"
        )
    if unverified and not sealed:
        exam.not_checked["no-checksums"] = (
            f"the values of {counted(unverified, 'item')}, unverifiable because they were saved "
            "without checksums (a seal makes later changes show)"
        )
    is_one_archive = exam.index.dialect.items_share_storages and len(exam.index.file_names) == 1
    if not sealed and not is_one_archive:
        exam.not_checked["one-save"] = (
            "whether all files are from one save (only a seal made right after it shows that)"
        )
    exam.not_checked["values"] = (
        f"whether the values make sense ({mention.call('check', deep=True)} and "
        f"{mention.call('stats')} judge them)"
    )


def _check_conflicting_items(exam: Examination, deep: bool, executor: Executor | None) -> None:
    """Items that are not in the index, since their rank gives the key another shape or dtype."""
    keys_by_source: dict[str, set[str]] = {}
    for key, sources in exam.index.conflicts.items():
        for source in sources:
            if source in exam.listing:
                keys_by_source.setdefault(source, set()).add(key)
    for source, keys in keys_by_source.items():
        index = exam.index.dialect.read_part(exam.store, exam.index, source)
        if index is None:
            continue
        of_rank = Examination(Reader(exam.store, index))
        wanted = of_rank.holds(keys)
        of_rank.damaged[~wanted] = True  # so that what is checked already is passed over
        files.check_files(of_rank, deep)
        if deep:
            check_items(of_rank, executor)
        for holder, imports in of_rank.imports.items():
            exam.note_imports(holder, imports)
        for fault in of_rank.faults:
            if fault.severity == "error":
                # Its rows are those of another index, so they become regions.
                regions = tuple(map(of_rank.casualty, fault.rows[wanted[fault.rows]].tolist()))
                _merge(exam, replace(fault, rows=fault.rows[:0], regions=regions))


def _merge(exam: Examination, fault: Fault) -> None:
    for number, known in enumerate(exam.faults):
        if (known.code, known.file, known.key) == (fault.code, fault.file, fault.key):
            exam.faults[number] = replace(known, regions=known.regions + fault.regions)
            return
    exam.add(fault)
