"""Compare the listing with what the metadata needs. Look into files of the wrong size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dcp_inspect.check.contents.items import is_misplaced
from dcp_inspect.check.examination import (
    SEPARATE_FINDINGS,
    Examination,
    Fault,
    file_name,
    lfs_pointer,
    only,
)
from dcp_inspect.check.listing.metadata_files import report_flaw
from dcp_inspect.errors import DamageError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialect import RESTORE_FILE
from dcp_inspect.formats.dialects.safetensors_files import read_header
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.leftovers import leftovers
from dcp_inspect.formats.signatures import POINTER_BYTES, is_lfs_pointer
from dcp_inspect.formats.torchzip.zip_records import END, END_MARK, LOCAL_HEADER_MARK
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.store import Store, stays_inside
from dcp_inspect.tasks import run_tasks
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import byte_size, counted, quoted, rank_list, some

# With these, a sound file may hold items that the metadata does not know.
_INCOMPLETE_METADATA = ("chunk-gap", "no-storage-entry")
_MISSING_OR_CUT = ("file-missing", "file-truncated", "metadata-truncated", "rank-metadata-missing")
_EMPTY_BLOB_BYTES = 1024
_GATHER = (
    "If each node wrote to its own disk, gather all nodes' files into one folder. Otherwise copy "
    "the checkpoint again, or resume from another one."
)


class _Suspect(NamedTuple):
    """A file of the wrong size, with the first and last items that should be in it whole."""

    store: Store
    name: str
    size: int
    needed: int
    items: tuple[Item, ...]
    ends_between_items: bool


def replaced_files(reader: Reader) -> dict[str, str]:
    """The code of each file in whose place something else lies: a pointer, or another file.

    All of its rows are lost, also those that `Index.lost_rows` finds within its size.
    """
    exam = Examination(reader)
    check_files(exam, deep=False)
    faults = (fault for fault in exam.faults if fault.code in ("lfs-pointer", "item-mismatch"))
    return {fault.file: fault.code for fault in faults if fault.file}


def check_files(exam: Examination, deep: bool) -> None:
    missing, suspects = [], []
    read_blobs = deep or not exam.store.is_remote
    for name, rows in exam.file_rows.items():
        if not stays_inside(name):
            what = f"The metadata names the file {quoted(name)}, which is outside the checkpoint."
            fix = "It was not read. Treat this checkpoint as untrusted: torch would read that file."
            exam.add(Fault("unsafe-path", what, fix, file=name, rows=rows))
        elif name not in exam.listing:
            missing.append(name)
        elif not exam.index.dialect.items_share_storages:
            suspect = _suspect(exam, name, exam.sound(rows), read_blobs)
            if suspect:
                suspects.append(suspect)
    _report_missing(exam, missing)
    codes = list(run_tasks(_look_into, suspects, lambda _: 0))
    swapped = _swapped_files(exam, suspects, codes)
    for suspect, code in zip(suspects, codes, strict=True):
        _report_size(exam, suspect, "item-mismatch" if suspect.name in swapped else code)
    exam.checked["files"] = f"the presence and size of {counted(len(exam.file_rows), 'data file')}"
    if not read_blobs and exam.in_blob.any():
        exam.not_checked["blob-ends"] = "the last bytes of files that end in a safetensors blob"


def _suspect(exam: Examination, name: str, rows: Ints, read_blobs: bool) -> _Suspect | None:
    """None if the file has the size that its items need."""
    size = exam.listing[name].size
    in_blob = rows[exam.in_blob[rows]]
    located = rows[~exam.in_blob[rows]]  # by the metadata alone, without a blob's header
    ends = exam.start[located] + exam.index.file_length[located]
    needed = int(ends.max(initial=0))
    if len(in_blob):
        needed = max(needed, _blob_end(exam, name, in_blob, read_blobs))
    # A file whose last items are already written off only seems too long.
    has_lost_rows = len(rows) < len(exam.file_rows[name])
    if size == needed or (size > needed and has_lost_rows):
        return None
    whole = located[ends <= size].tolist()
    items = tuple(dict.fromkeys(map(exam.item, whole[:1] + whole[-1:])))
    return _Suspect(exam.store, name, size, needed, items, size > needed or size in ends)


def _blob_end(exam: Examination, name: str, rows: Ints, may_read: bool) -> int:
    """The metadata leaves out the length of a safetensors blob's header."""
    store, size = exam.store, exam.listing[name].size
    start = int(exam.start[rows].min())
    least = start + int(exam.index.file_length[rows].sum())
    if size > least and not may_read:
        return size
    if size == least and len(np.unique(exam.start[rows])) == len(rows):
        if store.read(name, start, 4) == LOCAL_HEADER_MARK:  # expanded tensors, and no blob
            return size
    elif size == least + 8 + int.from_bytes(store.read(name, start, 8), "little"):
        return size
    try:
        header = read_header(store, name, start)
    except DamageError as error:
        if error.code not in ("file-truncated", "lfs-pointer"):
            what = f"{file_name(name)} has no safetensors header at byte {start:,}."
            exam.add(Fault("item-mismatch", what, RESTORE_FILE, file=name, rows=rows))
            return size
        exam.start[rows] = size + 1
        return max(least, size + 1)
    if not header.keys() >= {*map(exam.key, rows.tolist())}:
        what = f"The safetensors blob in {file_name(name)} lacks keys that the metadata puts there."
        exam.add(Fault("item-mismatch", what, RESTORE_FILE, file=name, rows=exam.file_rows[name]))
        return size
    exam.start[rows] = [header[exam.key(row)].start for row in rows.tolist()]
    return max((stored.start + stored.length for stored in header.values()), default=least)


def _look_into(suspect: _Suspect) -> str:
    """The finding code for a file of the wrong size."""
    store, name, size = suspect.store, suspect.name, suspect.size
    if 0 < size <= POINTER_BYTES and is_lfs_pointer(store.read(name, 0, size)):
        return "lfs-pointer"
    if any(is_misplaced(store, item) for item in suspect.items):
        return "item-mismatch"
    if size > suspect.needed:
        return "file-too-long"
    # A cut falls anywhere, while another save's file ends with a whole archive.
    may_be_foreign = size > END.size and not suspect.ends_between_items
    if may_be_foreign and store.read(name, size - END.size, 4) == END_MARK:
        return "item-mismatch"
    return "file-truncated"


def _swapped_files(exam: Examination, suspects: list[_Suspect], codes: list[str]) -> set[str]:
    """Where one rank's items begin as another's do, only the sizes tell that files were swapped."""
    index = exam.index
    is_incomplete = any(fault.code in _INCOMPLETE_METADATA for fault in exam.faults)
    if not suspects or index.conflicts or is_incomplete:
        return set()
    if index.dialect.files_describing_themselves(index):
        return set()  # a swap would have taken the descriptions along
    needed = {name: exam.listing[name].size for name in exam.file_rows if name in exam.listing}
    needed |= {suspect.name: suspect.needed for suspect in suspects}
    needed_sizes = set(needed.values())

    swapped = set()
    displaced_sizes = set()  # of the files in whose place another one lies
    for suspect, code in zip(suspects, codes, strict=True):
        if code == "file-too-long" and suspect.size in needed_sizes:
            swapped.add(suspect.name)
        if code == "item-mismatch" or suspect.name in swapped:
            displaced_sizes.add(suspect.needed)
    for suspect, code in zip(suspects, codes, strict=True):
        if code == "file-truncated" and suspect.size in displaced_sizes:
            swapped.add(suspect.name)
    return swapped


def _report_size(exam: Examination, suspect: _Suspect, code: str) -> None:
    name, size, needed = suspect.name, suspect.size, suspect.needed
    rows, named = exam.sound_in(name), file_name(name)
    if code == "lfs-pointer":
        exam.add(lfs_pointer(name, rows=rows))
    elif code == "item-mismatch":
        what = (
            f"The items in {named} are not what the metadata describes, and it has {size:,} bytes "
            f"instead of {needed:,}: it is from another rank or another save."
        )
        exam.add(Fault(code, what, RESTORE_FILE, file=name, rows=rows))
    elif code == "file-truncated":
        state = "truncated" if size else "empty"
        what = f"{named} is {state}: {needed - size:,} of its {needed:,} bytes are missing."
        fix = f"A copy or a save was cut off, or the disk was full. {RESTORE_FILE}"
        cut = rows[exam.index.lost_rows(rows, exam.start[rows])]
        exam.add(Fault(code, what, fix, file=name, rows=cut))
    elif not _has_unindexed_items(exam, name) and not _ends_in_empty_blob(suspect):
        what = f"{named} has {counted(size - needed, 'byte')} after its last item."
        report_flaw(exam, exam.index.dialect.trailing_bytes(name, what))


def _ends_in_empty_blob(suspect: _Suspect) -> bool:
    """SerializationFormat.SAFETENSORS appends a blob also to a file that has only objects."""
    tail = suspect.store.read(suspect.name, suspect.needed, _EMPTY_BLOB_BYTES)
    header_bytes = 8 + int.from_bytes(tail[:8], "little")
    return suspect.size - suspect.needed == len(tail) == header_bytes and tail[8:9] == b"{"


def _has_unindexed_items(exam: Examination, name: str) -> bool:
    """The index leaves out the items of keys that files describe differently."""
    sources = {source for files in exam.index.conflicts.values() for source in files}
    rank_metadata = exam.index.dialect.rank_metadata(names.writing_rank(name))
    return name in sources or rank_metadata in sources


def _report_missing(exam: Examination, missing: list[str]) -> None:
    present = {names.writing_rank(name) for name in exam.file_rows if name in exam.listing}
    # A rank whose file is here in pieces is not on another node's disk.
    stems = {name.lstrip(".").partition(".")[0] for name in exam.listing}
    present |= {names.writing_rank(name) for name in missing if name.partition(".")[0] in stems}
    absent = {rank for rank in map(names.writing_rank, missing) if rank is not None} - present
    faults = list(_missing_files(exam, missing))
    if len(absent) > 1:
        what = (
            f"All data files of {rank_list(absent)} are absent: {len(absent):,} of "
            f"{counted(exam.index.world_size or 0, 'rank')}."
        )
        of_absent_ranks = [fault for fault in faults if fault.rank in absent]
        if len(of_absent_ranks) <= SEPARATE_FINDINGS:
            exam.add(Fault("ranks-absent", what, _GATHER))
        else:
            rows = np.concatenate([fault.rows for fault in of_absent_ranks])
            exam.add(Fault("ranks-absent", what, _GATHER, rows=rows))
            faults = [fault for fault in faults if fault.rank not in absent]
    for fault in faults:
        exam.add(fault)


def _missing_files(exam: Examination, missing: list[str]) -> Iterator[Fault]:
    for name in missing:
        rows = exam.file_rows[name]
        size = int(exam.index.file_length[rows].sum())
        what = f"{file_name(name)} is missing, with its {size:,} bytes."
        rank = names.writing_rank(name)
        yield Fault("file-missing", what, _GATHER, file=name, rank=rank, rows=rows)


def note_leftovers(exam: Examination) -> None:
    """Add to the finding on a missing or cut file what lies beside it under a related name."""
    used = {*exam.index.file_names, *exam.index.metadata_files}
    strays = {name: info for name, info in exam.listing.items() if name not in used}
    # Each comparison goes through all strays, and only a few findings are shown singly.
    positions = []
    for at, fault in enumerate(exam.faults):
        if fault.code in _MISSING_OR_CUT and fault.file:
            positions.append(at)
    for at in positions[: SEPARATE_FINDINGS + 1]:
        fault = exam.faults[at]
        rows, size = exam.file_rows.get(str(fault.file)), None
        if rows is not None and not exam.in_blob[rows].any():
            size = int((exam.index.file_offset[rows] + exam.index.file_length[rows]).max())
        found = leftovers(str(fault.file), size, strays)
        if found:
            exam.faults[at] = replace(fault, what=f"{fault.what} {found.what}", fix=found.fix)
            exam.explained.update(found.files)


def note_unreferenced(exam: Examination) -> None:
    """Call this last, so that files which another finding explains are left out."""
    explained = {*exam.explained, *(fault.file for fault in exam.faults)}
    unused = exam.index.dialect.unused_data_files(exam.index, exam.has_errors)
    stale = sorted((name for name in unused if name not in explained), key=names.natural_order)
    if not stale:
        return
    size = sum(exam.listing[name].size for name in stale)
    what = (
        f"The metadata does not refer to {counted(len(stale), 'data file')} of "
        f"{byte_size(size)} in all: {some(stale)}. An earlier save with more ranks leaves such "
        "files behind, as does a later one that was killed or is still running. They do not count "
        "toward the world size."
    )
    fix = "A load of this checkpoint does not need them. Save into an empty folder."
    exam.add(Fault("unreferenced-files", what, fix, file=only(stale)))
