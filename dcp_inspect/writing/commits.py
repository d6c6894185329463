"""Put a save into a folder so that, at any moment, it holds the old checkpoint or the new, whole.

`SealingWriter` calls `begin` in one process before any rank writes, and a `commit` function after.
A save's data files are named `__RANK_NUMBER.distcp`, with a number that the folder has not used, so
they never touch an earlier save's. The checkpoint changes when its metadata is replaced, which is
one step. Only then are the earlier save's files removed.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from dcp_inspect.errors import (
    ChangedError,
    CheckpointError,
    DamageError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from dcp_inspect.formats import names, seal_file
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.names import data_file_numbers
from dcp_inspect.formats.seal_file import Seal
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.writing.disks import flush_folder
from dcp_inspect.writing.folders import (
    TEMPORARY,
    Folder,
    LocalFolder,
    temporary_name,
)
from dcp_inspect.writing.seals import seal_entry

_ANNOUNCEMENT = f"{TEMPORARY}saving"
_ANNOUNCEMENT_BYTES = 1024
# For `commit_ranks_together`: two folders of descriptions, and a link to the one that counts.
_OLD, _NEW, _CURRENT = (f"{TEMPORARY}{name}" for name in ("old", "new", "current"))


class Save(NamedTuple):
    """What the ranks of one save agree on."""

    save_id: str
    number: int
    replaces: bool = False
    """Whether the folder holds a finished checkpoint."""


def begin(folder: Folder, save_id: str) -> Save:
    """Clear what killed saves left, and choose the number."""
    folder.make()
    if isinstance(folder, LocalFolder):
        _settle_links(folder)
    files = folder.files()
    folder.tidy_away(_leftovers(folder, files))
    return Save(save_id, next_number(files), _holds_finished_save(folder, files))


def next_number(files: Iterable[str]) -> int:
    return max(data_file_numbers(files).values(), default=-1) + 1


def unused_data_file(folder: Folder, rank: int, number: int) -> str:
    """Where ranks write to disks of their own, the number may be taken on this one."""
    while folder.has(names.data_file(rank, number)):
        number += 1
    return names.data_file(rank, number)


def announce(folder: Folder, save: Save) -> None:
    """For ranks that reuse a cached plan, and so get no word from the coordinator."""
    folder.replace(_ANNOUNCEMENT, json.dumps(save).encode())


def announced(folder: Folder) -> Save | None:
    try:
        return Save(*json.loads(folder.store.read(_ANNOUNCEMENT, 0, _ANNOUNCEMENT_BYTES)))
    except FileNotFoundError:
        return None


def commit(folder: Folder, metadata: bytes, seal: Seal, own_file: str) -> None:
    """End an ordinary save. `seal` has its data files, of which this process wrote `own_file`."""
    files = folder.files()
    if own_file not in files:
        raise ChangedError(
            f"{folder.store.quoted(own_file)} was removed before this save ended, so the save was "
            "given up. Let one save into a folder end before the next begins."
        )
    if _ANNOUNCEMENT in files:
        folder.remove(_ANNOUNCEMENT)
    # The seal comes first, so that the new checkpoint is never without it. It gets its usual name
    # last, so that a seal of that name always tells of a save that was finished.
    provisional = seal_file.provisional_name(str(seal.save_id))
    folder.replace(provisional, _encoded_with(seal, names.METADATA, metadata))
    folder.replace(names.METADATA, metadata)

    # The save has succeeded. The next one clears whatever cannot be tidied now.
    with suppress(StorageError):
        folder.rename(provisional, seal_file.NAME)
    replaced = [name for name in files if _is_description(name)]
    folder.tidy_away(name for name in replaced if name not in (names.METADATA, seal_file.NAME))
    folder.tidy_away(_older_data(files, min(data_file_numbers(seal.files).values())))


def commit_rank(folder: Folder, rank: int, metadata: bytes, seal: Seal) -> None:
    """End one rank's part of a rank-local save, where there is no finished checkpoint to keep."""
    _write_description(folder, rank, metadata, seal)
    number = min(data_file_numbers(seal.files).values())
    if number == 0:
        return
    # An unfinished save was here. Each rank clears its own part, and that of ranks that are gone.
    files = folder.files()
    assert seal.ranks is not None
    for name in _older_data(files, number):
        writer = names.writing_rank(name) or 0
        if writer >= seal.ranks:
            folder.tidy_away([names.rank_metadata(writer), seal_file.rank_name(writer), name])
        elif writer == rank:
            folder.tidy_away([name])


def prepare_joint_commit(folder: Folder) -> None:
    """After `begin`, for a rank-local save that replaces a checkpoint. Refuses if it cannot."""
    if isinstance(folder, LocalFolder):
        with suppress(OSError):
            os.symlink(_OLD, folder.path / _CURRENT)
            folder.child(_NEW).make()
            return
    raise UsageError(
        f"{folder.store.quoted()} holds a checkpoint, and a rank-local save can replace one safely "
        "only on a disk where it can make symbolic links. Nothing was changed. Save each step into "
        "a new folder, or with use_collectives=True."
    )


def stage_rank(folder: Folder, rank: int, metadata: bytes, seal: Seal) -> None:
    """Leave one rank's metadata and seal for `commit_ranks_together`."""
    _write_description(folder.child(_NEW), rank, metadata, seal)


def commit_ranks_together(folder: Folder, save: Save) -> None:
    """Replace the metadata and seals of all ranks in one step. The last rank to finish calls it.

    Each of those files first becomes a link that leads, through one more link, to what it holds
    now. Turning that one link switches them all. Then the links give way to real files again.
    """
    assert isinstance(folder, LocalFolder)
    path, files = folder.path, folder.files()
    old = [name for name in files if _is_description(name)]
    new = list(folder.child(_NEW).files())
    with folder.writing():
        (path / _OLD).mkdir()
        for name in old:
            os.link(path / name, path / _OLD / name)
        flush_folder(path / _OLD)
        for name in {*old, *new}:
            _link(folder, name, f"{_CURRENT}/{name}")
        folder.flush()
        _link(folder, _CURRENT, _NEW)
        folder.flush()
    _settle_links(folder)
    folder.tidy_away(_older_data(files, save.number))


def _link(folder: LocalFolder, name: str, target: str) -> None:
    temporary = folder.path / temporary_name()
    os.symlink(target, temporary)
    os.replace(temporary, folder.path / name)


def _settle_links(folder: LocalFolder) -> None:
    """Undo the links of a joint commit, wherever it stopped. What a reader finds stays the same."""
    path = folder.path
    if not (path / _CURRENT).is_symlink():
        return
    with folder.writing():
        for link in list(path.iterdir()):
            if not link.is_symlink():
                continue
            target = path / _CURRENT / link.name
            if link.name.startswith(TEMPORARY) and link.name != _CURRENT:
                link.unlink()
            elif os.readlink(link) != f"{_CURRENT}/{link.name}":
                continue
            elif target.exists():
                os.replace(target, link)
            else:
                link.unlink()
        folder.flush()
        for name in (_OLD, _NEW):
            shutil.rmtree(path / name, ignore_errors=True)
        (path / _CURRENT).unlink()


def _write_description(folder: Folder, rank: int, metadata: bytes, seal: Seal) -> None:
    name = names.rank_metadata(rank)
    folder.replace(seal_file.rank_name(rank), _encoded_with(seal, name, metadata))
    folder.replace(name, metadata)


def _encoded_with(seal: Seal, name: str, metadata: bytes) -> bytes:
    files = {**seal.files, name: seal_entry("metadata", metadata)}
    return seal_file.encode(Seal(seal.save_id, files, seal.ranks))


def _is_finished_metadata(name: str) -> bool:
    return name == names.METADATA or names.is_rank_metadata(name)


def _is_description(name: str) -> bool:
    """Whether this is metadata, finished or not, or a seal."""
    return names.is_dcp_metadata(name) or seal_file.is_seal(name)


def _older_data(files: Iterable[str], number: int) -> list[str]:
    return [name for name, found in data_file_numbers(files).items() if found < number]


def _leftovers(folder: Folder, files: Mapping[str, FileInfo]) -> list[str]:
    """What saves left that began after the last finished one."""
    leftovers = [name for name in files if name.startswith(TEMPORARY)]
    metadata = [name for name in files if _is_finished_metadata(name)]
    if not metadata:
        return [*leftovers, *filter(_is_description, files), *data_file_numbers(files)]
    try:
        index = dcp_metadata.read_index(folder.store, files, metadata)
    except (DamageError, UnsupportedError):
        return leftovers  # any data file may belong to it
    if index.unreadable_files:
        return leftovers
    unused = next_number(index.file_names)
    numbers = data_file_numbers(files)
    return leftovers + [name for name in numbers if numbers[name] >= unused]


def _holds_finished_save(folder: Folder, files: Mapping[str, FileInfo]) -> bool:
    """A rank-local save counts only if this folder has the parts of all its ranks."""
    if names.METADATA in files:
        return True
    metadata = sorted(filter(names.is_rank_metadata, files), key=names.natural_order)
    if not metadata or metadata != [names.rank_metadata(rank) for rank in range(len(metadata))]:
        return False
    ranks = None
    for name in (seal_file.NAME, seal_file.rank_name(0)):
        if ranks is None and name in files:
            with suppress(CheckpointError):
                ranks = seal_file.decode(folder.store.read(name, 0, files[name].size)).ranks
    return ranks in (None, len(metadata))
