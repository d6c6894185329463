"""One check, from a fresh listing to its diagnosis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.check import clues, deep, files, seals
from dcp_inspect.check.chunks import check_chunks
from dcp_inspect.check.conflicts import check_conflicting_items
from dcp_inspect.check.ledger import Casualty, Fault, Ledger, Mask
from dcp_inspect.check.messages import findings
from dcp_inspect.check.parts import check_parts, fault_of
from dcp_inspect.check.seal_file import Seal
from dcp_inspect.errors import DamageError, NotFoundError, StorageError
from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.formats import names
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.locate import read_index
from dcp_inspect.keys.roles import share_by_role
from dcp_inspect.storage.store import FileInfo, Listing, Store, with_subfolders
from dcp_inspect.wording import byte_size, counted, some

Files = Mapping[str, FileInfo]
_ONE_SAVE = "whether all files are from one save (only a seal made right after it shows that)"


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`damaged` and `codes` have an entry for each row of the index that was passed in."""

    outcome: Outcome
    damaged: Mask  # the item cannot be read or trusted, though a copy of it may be sound
    codes: NDArray[np.object_]  # the finding code of a damaged row, and otherwise None
    _ledger: Ledger

    def casualties(self) -> Iterator[Casualty]:
        """Damaged items that have no sound copy, then gaps, overlaps and keys that have no row."""
        return self._ledger.casualties()

    def casualty_count(self) -> int:
        ledger = self._ledger
        return int(ledger.lost().sum()) + sum(len(fault.regions) for fault in ledger.faults)

    def intact_keys(self) -> tuple[str, ...]:
        """The keys with no casualty, in saved order."""
        return self._ledger.intact_keys()


def examine(
    store: Store, index: Index, deep: bool = False, executor: Executor | None = None
) -> Diagnosis:
    ledger = _begin(store, index)
    _run(ledger, deep, executor, use_seal=True)
    return _diagnosis(ledger, index, "deep check" if deep else "check")


def examine_to_seal(
    store: Store, index: Index, overwrite: bool, executor: Executor | None = None
) -> tuple[Diagnosis, Seal | None]:
    """A deep check and, unless it finds an error, the seal of the bytes that it read."""
    ledger = _begin(store, index)
    _run(ledger, True, executor, use_seal=not overwrite)
    seal = None if ledger.has_errors else seals.take_seal(ledger, executor)
    if seal and _ONE_SAVE in ledger.not_checked:
        earlier = "whether the files were already a mix of saves before they were sealed"
        ledger.not_checked[ledger.not_checked.index(_ONE_SAVE)] = earlier
    if seal and _changed(ledger.listing, _listing(store, ledger.index).files, seal.files):
        raise StorageError(
            f"Files in {store.quoted()} changed while it was being sealed, so no seal was written. "
            "Wait for the save or the copy to end."
        )
    return _diagnosis(ledger, index, "deep check"), seal


def failed_open(error: DamageError, label: str) -> Outcome:
    """The outcome for a checkpoint that `open` refused with this error. `label` is its path."""
    fault = fault_of(error, error.file)
    finding = Finding("error", fault.code, fault.what, fault.fix, file=fault.file)
    unseen = "anything else, since the metadata says what the files should hold"
    return Outcome(f"check of {label}", (finding,), not_checked=(unseen,))


def _run(ledger: Ledger, thorough: bool, executor: Executor | None, use_seal: bool) -> None:
    check_parts(ledger)
    check_chunks(ledger)
    files.check_files(ledger, thorough)
    unverified = np.empty(0, np.int64)
    if thorough:
        unverified = deep.check_items(ledger, executor)
        deep.check_side_files(ledger, executor)
    check_conflicting_items(ledger, thorough, executor)
    sealed = use_seal and seals.check_seal(ledger, thorough, executor)
    clues.suspect_killed_overwrite(ledger)
    clues.suspect_shared_state(ledger)
    files.note_unreferenced(ledger)
    ledger.not_checked += _bounds(thorough, sealed, len(unverified))


def _bounds(thorough: bool, sealed: bool, unverified: int) -> Iterator[str]:
    if not thorough:
        yield "the bytes inside the data files (deep=True verifies every item and its CRC)"
    if unverified and not sealed:
        yield (
            f"the values of {counted(unverified, 'item')}, unverifiable because they were saved "
            "without checksums (a seal makes later changes show)"
        )
    if not sealed:
        yield _ONE_SAVE
    yield "whether the values make sense (stats() finds NaN, Inf and zeros)"


def _listing(store: Store, index: Index) -> Listing:
    """The checkpoint's files, and the folders that hold none of them."""
    listing = store.list()
    if listing is None:
        raise NotFoundError(f"{store.quoted()} was moved or deleted after it was opened.")
    used = {name.partition("/")[0] for name in index.file_names}
    others = [name for name in listing.folders if name not in used and not name.startswith(".")]
    return Listing(with_subfolders(store, listing.files, index.file_names), sorted(others))


def _changed(before: Files, after: Files, watched: Mapping[str, object]) -> bool:
    return any(before.get(name) != after.get(name) for name in watched)


def _begin(store: Store, index: Index) -> Ledger:
    listing = _listing(store, index)
    ledger = _current_ledger(store, index, listing.files)
    if listing.folders:
        where = some(listing.folders, 3)
        ledger.not_checked.append(f"any other checkpoint in {where} (scan() goes into folders)")
    return ledger


def _current_ledger(store: Store, index: Index, listing: Files) -> Ledger:
    """For what is on disk now, which may no longer be what was opened."""
    sources = [
        *index.metadata_files,
        *(index.file_names if index.dialect.self_describing_files else ()),
    ]
    if index.dialect.metadata_per_rank:
        sources += filter(names.is_rank_metadata, listing)
    if not _changed(index.listing, listing, dict.fromkeys(sources)):
        return Ledger(store, index, listing)
    try:
        chosen = next((name for name in sources if name in listing), None)
        current = read_index(store, listing, chosen)
    except DamageError as error:
        ledger = Ledger(store, index, listing)
        ledger.add(fault_of(error, error.file))
        return ledger
    ledger = Ledger(store, current, current.listing)
    same_rows = _same_rows(index, current)
    if not same_rows or index.attributes.get("save_id") != current.attributes.get("save_id"):
        what = (
            "The metadata changed after this checkpoint was opened, so this handle describes "
            "something else. The other findings are about what is there now."
        )
        ledger.add(
            Fault("index-stale", what, "Open it again.", "warning" if same_rows else "error")
        )
    return ledger


def _same_rows(one: Index, other: Index) -> bool:
    def described(index: Index) -> list[object]:
        tensors = [
            (t.key, t.shape, t.dtype, t.chunks.offsets.tobytes(), t.chunks.sizes.tobytes())
            for t in index.tensors.values()
        ]
        columns = (index.file, index.file_offset, index.file_length)
        return [tensors, index.objects, index.file_names, [column.tobytes() for column in columns]]

    return one is other or described(one) == described(other)


def _diagnosis(ledger: Ledger, opened: Index, kind: str) -> Diagnosis:
    index = ledger.index
    size = sum(ledger.listing[name].size for name in ledger.file_rows if name in ledger.listing)
    contents = (
        f"{counted(len(index.tensors), 'tensor')} and {counted(len(index.objects), 'object')}, "
        f"{byte_size(size)} on disk"
    )
    facts = [("Contents", contents)]
    if ledger.has_errors and not index.tensors.keys() <= (intact := set(ledger.intact_keys())):
        facts.append(("Still whole", share_by_role(index, index.tensors, intact)))
    outcome = Outcome(
        f"{kind} of {ledger.store.label}",
        findings(ledger),
        tuple(ledger.checked),
        tuple(ledger.not_checked),
        tuple(facts),
    )
    if _same_rows(opened, index):
        return Diagnosis(outcome, ledger.damaged, ledger.codes, ledger)
    rows = len(opened.file)
    return Diagnosis(outcome, np.ones(rows, bool), np.full(rows, "index-stale", object), ledger)
