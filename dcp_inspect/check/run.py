"""One check, from a fresh listing to its diagnosis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.check import deep, files, pickles, seals, side_files, suspicions
from dcp_inspect.check.chunks import check_chunks
from dcp_inspect.check.edits import examine_edit
from dcp_inspect.check.examination import Casualty, Examination, Fault, Mask, findings
from dcp_inspect.check.metadata_files import check_metadata_files
from dcp_inspect.check.recovery.rebuild import report_recovery
from dcp_inspect.check.seal_file import Seal
from dcp_inspect.errors import DamageError, NotFoundError, UsageError
from dcp_inspect.findings import Aspect, Outcome
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata, read_index
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.roles import share_by_role
from dcp_inspect.storage.snapshot import Snapshot, unchanged
from dcp_inspect.storage.store import FileInfo, Listing, Store, with_subfolders
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import byte_size, counted, quoted, some

Files = Mapping[str, FileInfo]


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`damaged` and `codes` have an entry for each row of the index that was passed in."""

    outcome: Outcome
    damaged: Mask  # the item cannot be read or trusted, though a copy of it may be sound
    codes: NDArray[np.object_]  # the finding code of a damaged row, and otherwise None
    _exam: Examination

    @property
    def checked(self) -> tuple[Aspect, ...]:
        return _aspects(self._exam.checked)

    @property
    def not_checked(self) -> tuple[Aspect, ...]:
        return _aspects(self._exam.not_checked)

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
        lost = (
            exam.lost() if rank is None else exam.lost() | exam.damaged & (exam.index.rank == rank)
        )
        causes: dict[str, Fault] = {}
        for fault in exam.faults:
            for key in (
                *exam.keys_of(fault.rows[lost[fault.rows]]),
                *(r.key for r in fault.regions),
            ):
                causes.setdefault(key, fault)
        return {
            key: DamageError(f"{_named(key, cause)} {cause.fix}", cause.code)
            for key in (*exam.index.keys, *exam.index.lost_keys)
            if (cause := causes.get(key))
        }


def _named(key: str, cause: Fault) -> str:
    return cause.what if cause.key == key else f"Cannot read {quoted(key)}: {cause.what}"


def examine(reader: Reader, deep: bool = False, executor: Executor | None = None) -> Diagnosis:
    def examination(reader: Reader) -> Examination:
        if (made_from := reader.origins()) is not None:
            return examine_edit(reader, made_from, examination)
        exam = _begin(reader)
        with _from_one_save(exam):
            _run(exam, deep, executor, use_seal=True)
        return exam

    return _diagnosis(examination(reader), reader.index, "deep check" if deep else "check")


def examine_to_seal(
    reader: Reader, overwrite: bool, executor: Executor | None = None
) -> tuple[Diagnosis, Seal | None]:
    """A deep check and, unless it finds an error, the seal of the bytes that it read."""
    if reader.index.dialect.shares_folder:
        raise UsageError(
            f"A seal stands for a whole folder, and {quoted(reader.label)} shares its folder with "
            "other files. check(deep=True) verifies its CRCs; to seal it, seal an export."
        )
    exam = _begin(reader)
    with _from_one_save(exam, *side_files.sealed_side_files(exam)):
        _run(exam, True, executor, use_seal=not overwrite)
        seal = None if exam.has_errors else seals.take_seal(exam, executor)
    if seal and "one-save" in exam.not_checked:
        earlier = "whether the files were already a mix of saves before they were sealed"
        exam.not_checked["one-save"] = earlier
    return _diagnosis(exam, reader.index, "deep check"), seal


def _from_one_save(exam: Examination, *others: str) -> AbstractContextManager[None]:
    """Raises at its end if the checkpoint's files, or these others, changed since the listing."""
    metadata, data = (
        {name: exam.listing.get(name) for name in names}
        for names in (exam.index.metadata_files, (*exam.index.file_names, *others))
    )
    return unchanged({Snapshot(exam.store, metadata): data})


def _run(exam: Examination, thorough: bool, executor: Executor | None, use_seal: bool) -> None:
    report_recovery(exam)
    check_metadata_files(exam)
    pickles.check_pickles(exam, thorough)
    check_chunks(exam)
    files.check_files(exam, thorough)
    unverified = 0
    if thorough:
        unverified = deep.check_items(exam, executor)
        side_files.check_side_files(exam, executor)
    _check_conflicting_items(exam, thorough, executor)
    if use_seal:
        seals.check_seal(exam, thorough, executor)
    suspicions.suspect_killed_overwrite(exam)
    suspicions.suspect_shared_state(exam)
    files.note_leftovers(exam)
    files.note_unreferenced(exam)
    left, sealed = exam.not_checked, "seal" in exam.checked
    if not thorough:
        left["bytes"] = (
            "the bytes inside the data files (deep=True verifies every item and its CRC)"
        )
    if unverified and not sealed:
        left["no-checksums"] = (
            f"the values of {counted(unverified, 'item')}, unverifiable because they were saved "
            "without checksums (a seal makes later changes show)"
        )
    is_one_archive = exam.index.dialect.files_are_archives and len(exam.index.file_names) == 1
    if not sealed and not is_one_archive:
        left["one-save"] = (
            "whether all files are from one save (only a seal made right after it shows that)"
        )
    left["values"] = "whether the values make sense (stats() finds NaN, Inf and zeros)"


def _check_conflicting_items(exam: Examination, thorough: bool, executor: Executor | None) -> None:
    """Items that are not in the index, since their rank gives the key another shape or dtype."""
    if not exam.index.dialect.metadata_per_rank:
        return
    keys_by_source: dict[str, set[str]] = {}
    for key, sources in exam.index.conflicts.items():
        for source in (source for source in sources if source in exam.listing):
            keys_by_source.setdefault(source, set()).add(key)
    for source, keys in keys_by_source.items():
        index = dcp_metadata.read_index(exam.store, exam.listing, [source])
        own = Examination(Reader(exam.store, index))
        wanted = np.array([key in keys for key in own.row_keys], bool)[own.key_of_row]
        own.damaged[~wanted] = True  # so that what is checked already is passed over
        files.check_files(own, thorough)
        if thorough:
            deep.check_items(own, executor)
        for fault in (fault for fault in own.faults if fault.severity == "error"):
            regions = tuple(map(own.casualty, fault.rows[wanted[fault.rows]].tolist()))
            _merge(exam, replace(fault, rows=fault.rows[:0], regions=regions))


def _merge(exam: Examination, fault: Fault) -> None:
    for number, known in enumerate(exam.faults):
        if (known.code, known.file, known.key) == (fault.code, fault.file, fault.key):
            exam.faults[number] = replace(known, regions=known.regions + fault.regions)
            return
    exam.add(fault)


def _listing(store: Store, index: Index) -> Listing:
    """The checkpoint's files, and the folders that hold none of them."""
    listing = store.list()
    if listing is None:
        raise NotFoundError(f"{store.quoted()} was moved or deleted after it was opened.")
    used = {name.partition("/")[0] for name in index.file_names}
    others = [name for name in listing.folders if name not in used and not name.startswith(".")]
    return Listing(with_subfolders(store, listing.files, index.file_names), sorted(others))


def _begin(reader: Reader) -> Examination:
    store, index = reader.store, reader.index
    listing = _listing(store, index)
    if index.dialect.shares_folder:
        own = (*index.listing, *index.file_names)
        listing = Listing({name: listing.files[name] for name in own if name in listing.files}, [])
    exam = _current_exam(store, index, listing.files)
    if listing.folders:
        where = some(listing.folders, 3)
        exam.not_checked["subfolders"] = (
            f"any other checkpoint in {where} (scan() goes into folders)"
        )
    return exam


def _current_exam(store: Store, index: Index, listing: Files) -> Examination:
    """For what is on disk now, which may no longer be what was opened."""
    sources = [
        *index.metadata_files,
        *(index.file_names if index.dialect.self_describing_files else ()),
    ]
    if index.dialect.metadata_per_rank:
        sources += filter(names.is_rank_metadata, listing)
    is_gone = index.dialect.files_are_archives and listing.keys().isdisjoint(sources)
    if is_gone or all(index.listing.get(name) == listing.get(name) for name in sources):
        return Examination(Reader(store, replace(index, listing=listing)))
    try:
        chosen = next((name for name in sources if name in listing), None)
        current = read_index(store, listing, chosen)
    except DamageError as error:
        exam = Examination(Reader(store, replace(index, listing=listing)))
        exam.add(Fault.of(error, error.file))
        return exam
    exam = Examination(Reader(store, current))
    same_rows = _same_rows(index, current)
    if not same_rows or index.attributes.get("save_id") != current.attributes.get("save_id"):
        what = (
            "The metadata changed after this checkpoint was opened, so this handle describes "
            "something else. The other findings are about what is there now."
        )
        exam.add(
            Fault(
                "index-stale", what, "Open it again.", instead="warning" if same_rows else "error"
            )
        )
    return exam


def _same_rows(one: Index, other: Index) -> bool:
    def described(index: Index) -> list[object]:
        tensors = [
            (t.key, t.shape, t.dtype, t.chunks.offsets.tobytes(), t.chunks.sizes.tobytes())
            for t in index.tensors.values()
        ]
        columns = (index.file, index.file_offset, index.file_length)
        return [tensors, index.objects, index.file_names, [column.tobytes() for column in columns]]

    return one is other or described(one) == described(other)


def _diagnosis(exam: Examination, opened: Index, kind: str) -> Diagnosis:
    index = exam.index
    size = sum(exam.listing[name].size for name in exam.file_rows if name in exam.listing)
    contents = (
        f"{counted(len(index.tensors), 'tensor')} and {counted(len(index.objects), 'object')} "
        f"in {byte_size(size)} of data files"
    )
    facts = [("Contents", contents)]
    if exam.has_errors and not index.tensors.keys() <= (intact := set(exam.whole_keys())):
        facts.append(("Still whole", share_by_role(index, index.tensors, intact)))
    outcome = Outcome(
        f"{kind} of {exam.reader.label}",
        findings(exam),
        _aspects(exam.checked),
        _aspects(exam.not_checked),
        tuple(facts),
    )
    if _same_rows(opened, index):
        return Diagnosis(outcome, exam.damaged, exam.codes, exam)
    rows = len(opened.file)
    return Diagnosis(outcome, np.ones(rows, bool), np.full(rows, "index-stale", object), exam)


def _aspects(texts: Mapping[str, str]) -> tuple[Aspect, ...]:
    return tuple(Aspect(*pair) for pair in texts.items())
