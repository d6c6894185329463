"""Notice that a checkpoint was saved over since it was opened.

An old index fits a later save's files perfectly, and every checksum passes. So whatever reads
values compares the files with the listing afterwards, when it knows which it has read.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from dcp_inspect.errors import UNREADABLE, ChangedError
from dcp_inspect.storage.store import FileInfo, Store, stays_inside
from dcp_inspect.wording import some


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Some files of a folder as they were listed, or None for those that were absent."""

    store: Store
    metadata: Mapping[str, FileInfo | None]


Watched = dict[Snapshot, dict[str, FileInfo | None]]
"""The data files that were read, with what the listing said of each."""


def require_unchanged(store: Store, files: Mapping[str, FileInfo | None]) -> None:
    inside = {name: info for name, info in files.items() if stays_inside(name)}
    changed = store.changed(inside)
    if changed:
        raise ChangedError(
            f"{store.quoted()} changed after it was opened ({some(changed, 3)}), so its values "
            "could be a mix of two saves. Wait for the save or the copy to end, and open it again."
        )


@contextmanager
def unchanged(watched: Watched) -> Iterator[None]:
    """Raises at the end if any watched file changed. The block may add to `watched`."""
    try:
        yield
    except UNREADABLE as fault:
        # Under the same metadata the fault is real for now, though a save may be under way.
        for snapshot, files in watched.items():
            require_unchanged(snapshot.store, snapshot.metadata)
            try:
                require_unchanged(snapshot.store, files)
            except ChangedError as change:
                fault.args = (f"{fault} {change}", *fault.args[1:])
        raise
    for snapshot, files in watched.items():
        require_unchanged(snapshot.store, {**snapshot.metadata, **files})
