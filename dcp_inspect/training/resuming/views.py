"""Make sure that all ranks see the same run, and give each a way into the leader's step.

The leader lists and opens for everyone. But where nodes have disks of their own, or a mount lags,
another rank may see other files. That proves nothing about a step, so it raises.
"""

from __future__ import annotations

import socket
from typing import NamedTuple

from dcp_inspect.check.listing.current import same_rows
from dcp_inspect.errors import CheckpointError, StorageError
from dcp_inspect.formats.dialects import read_index
from dcp_inspect.formats.seal_file import save_id
from dcp_inspect.runs.places import Folders, below, files_in
from dcp_inspect.runs.steps import Run
from dcp_inspect.storage.store import Store
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, some

_ADVICE = "All ranks must see the same files: check `run_dir` and the mounts of that rank's node."


class OpenPart(NamedTuple):
    """A checkpoint as the leader opened it, with the way to its folder from the run's."""

    reader: Reader
    folders: Folders


def viewpoint(root: Store) -> tuple[str, str]:
    """The same for ranks that are sure to see the same files."""
    return "" if root.is_remote else socket.gethostname(), root.location


def newest_step(run: Run | None) -> int:
    numbers = [step.number or 0 for step in run.steps] if run else []
    return max(numbers, default=-1)


def require_leader_sees_newest(root: Store, newest_by_rank: list[int]) -> None:
    """Otherwise the job would go back, or start over, for no fault of a checkpoint."""
    newest = max(newest_by_rank)
    if newest > newest_by_rank[0]:
        raise StorageError(
            f"Rank {newest_by_rank.index(newest)} sees step {newest} in its run folder, and rank 0 "
            f"does not in {root.quoted()}. {_ADVICE}"
        )


def reader_on_this_rank(part: OpenPart, root: Store, rank: int) -> Reader:
    """The leader's, which saves the requests, unless this rank has a copy of its own."""
    theirs, store = part.reader, below(root, part.folders)
    if store.location == theirs.store.location and (store.is_remote or _is_as_listed(theirs)):
        return theirs
    files = files_in(store)
    try:
        index = read_index(store, files, theirs.index.entry)
    except StorageError:
        raise
    except CheckpointError as error:
        message = f"Rank {rank} cannot open {store.quoted()}, as rank 0 can: {error} {_ADVICE}"
        raise StorageError(message) from None
    if save_id(index) != save_id(theirs.index) or not same_rows(index, theirs.index):
        message = f"Rank {rank} sees another save in {store.quoted()} than rank 0. {_ADVICE}"
        raise StorageError(message)
    return Reader(store, index)


def _is_as_listed(reader: Reader) -> bool:
    """One file tells, since a copy on another disk has other times."""
    index = reader.index
    names = [*index.metadata_files, *index.file_names][:1]
    return not reader.store.changed({name: index.listing.get(name) for name in names})


def require_same_files(theirs: Reader, ours: Reader, rank: int) -> None:
    """After a rank met damage. A file that only it finds absent or cut is no proof."""
    files, differing = files_in(ours.store), []
    for name in theirs.index.file_names:
        listed = theirs.index.listing.get(name)
        if listed is not None and (name not in files or files[name].size != listed.size):
            differing.append(name)
    if differing:
        raise StorageError(
            f"For rank {rank}, {quoted(ours.label)} lacks all or part of {some(differing)}, which "
            f"rank 0 found whole. {_ADVICE}"
        )
