"""A check begins with a fresh listing, and with fresh metadata if that has changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dcp_inspect import mention
from dcp_inspect.check.examination import Examination, Fault
from dcp_inspect.errors import DamageError, NotFoundError
from dcp_inspect.findings import Severity
from dcp_inspect.formats.dialects import read_index
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.store import FileInfo, Listing, Store, with_subfolders
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import some


def begin(reader: Reader) -> Examination:
    store, index = reader.store, reader.index
    listing = _listing(store, index)
    if index.dialect.shares_folder:
        used = (*index.listing, *index.file_names)
        listing = Listing({name: listing.files[name] for name in used if name in listing.files}, [])
    exam = _current_exam(store, index, listing.files)
    if listing.folders:
        where = some(listing.folders, 3)
        exam.not_checked["subfolders"] = (
            f"any other checkpoint in {where} ({mention.call('scan')} goes into folders)"
        )
    return exam


def _listing(store: Store, index: Index) -> Listing:
    """The checkpoint's files, and the folders that hold none of them."""
    listing = store.list()
    if listing is None:
        raise NotFoundError(f"{store.quoted()} was moved or deleted after it was opened.")
    used = {name.partition("/")[0] for name in index.file_names}
    others = [name for name in listing.folders if name not in used and not name.startswith(".")]
    return Listing(with_subfolders(store, listing.files, index.file_names), sorted(others))


def _current_exam(store: Store, index: Index, listing: Mapping[str, FileInfo]) -> Examination:
    """For what is on disk now, which may no longer be what was opened."""
    if not index.dialect.is_outdated(index, listing):
        return Examination(Reader(store, replace(index, listing=listing)))
    sources = index.dialect.source_files(index, listing)
    try:
        chosen = next((name for name in sources if name in listing), None)
        current = read_index(store, listing, chosen)
    except DamageError as error:
        exam = Examination(Reader(store, replace(index, listing=listing)))
        exam.add(Fault.of(error, error.file))
        return exam
    exam = Examination(Reader(store, current))
    is_alike = same_rows(index, current)
    if not is_alike or index.attributes.get("save_id") != current.attributes.get("save_id"):
        what = (
            "The metadata changed after this checkpoint was opened, so this handle describes "
            "something else. The other findings are about what is there now."
        )
        severity: Severity = "warning" if is_alike else "error"
        exam.add(Fault("index-stale", what, "Open it again.", instead=severity))
    return exam


def same_rows(one: Index, other: Index) -> bool:
    """Whether both put the same items at the same bytes."""

    def described(index: Index) -> list[object]:
        tensors = [
            (t.key, t.shape, t.dtype, t.chunks.offsets.tobytes(), t.chunks.sizes.tobytes())
            for t in index.tensors.values()
        ]
        columns = (index.file, index.file_offset, index.file_length)
        return [tensors, index.objects, index.file_names, [column.tobytes() for column in columns]]

    return one is other or described(one) == described(other)
