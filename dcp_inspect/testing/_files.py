"""Copies a checkpoint, and damages whole files of the copy.

The other modules of `testing` make their copies with `copied`, and change files with `edited`.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.errors import NotFoundError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.formats.index import Index, Item
from dcp_inspect.formats.seal_file import is_seal
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import stays_inside
from dcp_inspect.wording import counted, quoted, some

Source = Checkpoint | PathLike

_SECOND_NS = 10**9
_HOUR_NS = 3600 * _SECOND_NS


def copy(source: Source, dest: PathLike) -> Path:
    """A writable copy, with hidden files and modification times. Links become files.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.copy("good", "copy")
    """
    with copied(source, dest) as folder:
        return folder


def delete_file(source: Source, dest: PathLike, file: str) -> Path:
    """Without `file`. Deleting ".metadata" gives what `cp dir/*` does.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.delete_file("good", "bad", "__1_0.distcp")
    """
    with copied(source, dest) as folder:
        _file_in(folder, file).unlink()
    return folder


def truncate_file(source: Source, dest: PathLike, file: str, size: int | None = None) -> Path:
    """With `file` cut to `size` bytes, or else to half.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.truncate_file("good", "bad", ".metadata", 100)
    """
    with copied(source, dest) as folder, edited(folder, file) as stream:
        length = stream.seek(0, os.SEEK_END)
        size = length // 2 if size is None else size
        _require_within(file, size, length)
        stream.truncate(size)
    return folder


def zero_bytes(source: Source, dest: PathLike, file: str, start: int, length: int = 4096) -> Path:
    """With `length` bytes of `file` zeroed from `start` on, as by a lost disk block.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.zero_bytes("good", "bad", "__1_0.distcp", start=8192)
    """
    with copied(source, dest) as folder, edited(folder, file) as stream:
        size = stream.seek(0, os.SEEK_END)
        _require_within(file, start, size)
        stream.seek(start)
        stream.write(bytes(min(length, size - start)))
    return folder


def lfs_pointers(source: Source, dest: PathLike, files: Iterable[str] | None = None) -> Path:
    """As cloned without Git LFS: `files`, or else all data files, are pointers.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.lfs_pointers("good", "bad", ["__0_0.distcp"])
    """
    with copied(source, dest) as folder:
        if files is None:
            files = _data_files(folder)
        elif isinstance(files, str):
            files = [files]
        for name in files:
            with edited(folder, name) as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
                pointer = f"oid sha256:{digest}\nsize {stream.tell()}\n"
                stream.seek(0)
                stream.write(b"version https://git-lfs.github.com/spec/v1\n" + pointer.encode())
                stream.truncate()
    return folder


def unfinished_metadata(source: Source, dest: PathLike) -> Path:
    """As if the save was killed in its last step: there is only `.metadata.tmp`.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.unfinished_metadata("good", "bad")
    """
    with copied(source, dest) as folder:
        _file_in(folder, names.METADATA).rename(folder / f"{names.METADATA}.tmp")
    return folder


def keep_ranks(source: Source, dest: PathLike, ranks: Collection[int]) -> Path:
    """As on one node's own disk: with only the data that `ranks` wrote.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.keep_ranks("good", "bad", [0, 1])
    """
    with copied(source, dest) as folder:
        for path in list(folder.iterdir()):
            if names.writing_rank(path.name) not in (None, *ranks):
                path.unlink()
    return folder


def swap_files(source: Source, dest: PathLike, first: str, second: str) -> Path:
    """With the files `first` and `second` under each other's names.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.swap_files("good", "bad", "__0_0.distcp", "__1_0.distcp")
    """
    with copied(source, dest) as folder:
        for name, other in ((first, second), (second, first)):
            _replace(folder, name, _file_in(folder_of(source), other))
    return folder


def take_file(source: Source, dest: PathLike, file: str, other: Source) -> Path:
    """With `file` from the checkpoint `other`, such as another step. No date gives it away.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.take_file("good", "bad", "__1_0.distcp", "step-20")
    """
    with copied(source, dest) as folder:
        _replace(folder, file, _file_in(folder_of(other), file))
    return folder


def overwrite(
    source: Source, dest: PathLike, newer: Source, *, killed_after: Collection[int] | None = None
) -> Path:
    """As if `newer` had been saved into the same folder an hour later.

    Files that it does not replace stay. With `killed_after`, only those ranks wrote their data,
    and no metadata was written.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.overwrite("good", "bad", "step-20", killed_after=[0, 1])
    """
    with copied(source, dest) as folder:
        saved_at = max((path.stat().st_mtime_ns for path in folder.iterdir()), default=0)
        data_time = saved_at + _HOUR_NS
        metadata_time = data_time + _SECOND_NS  # a save writes its metadata last
        for path in filter(Path.is_file, folder_of(newer).iterdir()):
            is_data = names.is_data(path.name)
            was_written = True
            if killed_after is not None:
                was_written = is_data and names.writing_rank(path.name) in killed_after
            if was_written and not is_seal(path.name):
                shutil.copyfile(path, folder / path.name)
                _set_time(folder / path.name, data_time if is_data else metadata_time)
    return folder


def _data_files(folder: Path) -> list[str]:
    """Git LFS leaves an empty file as it is, so those are not among them."""
    found = []
    for path in folder.iterdir():
        if names.is_data(path.name) and path.stat().st_size:
            found.append(path.name)
    if not found:
        raise UsageError("The folder has no .distcp or .safetensors data. Pass `files`.")
    return found


def _replace(folder: Path, name: str, replacement: Path) -> None:
    with edited(folder, name) as stream, replacement.open("rb") as other:
        shutil.copyfileobj(other, stream)
        stream.truncate()


def _require_within(file: str, position: int, size: int) -> None:
    if not 0 <= position < size:
        raise UsageError(f"{quoted(file)} has {size:,} bytes, so byte {position:,} is not in it.")


def folder_of(source: Source) -> Path:
    store = source._store if isinstance(source, Checkpoint) else store_at(source)
    if store.is_remote:
        raise UsageError(f"{store.quoted()} is not on this machine. Download it first.")
    if not os.path.isdir(store.location):
        raise NotFoundError(f"{store.quoted()} is no folder. Give a checkpoint's folder.")
    return Path(store.location)


@contextmanager
def new_folder(dest: PathLike) -> Iterator[Path]:
    """If the work fails, nothing is left of it."""
    folder = Path(dest).expanduser()
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{quoted(dest)} exists already. Give a new or an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder.resolve())
        if existed:
            folder.resolve().mkdir()
        raise


@contextmanager
def copied(source: Source, dest: PathLike) -> Iterator[Path]:
    """A copy to damage. If that fails, the copy is removed."""
    origin = folder_of(source)
    if Path(dest).expanduser().resolve().is_relative_to(origin.resolve()):
        raise UsageError(f"{quoted(dest)} is the source or inside it. Give a folder elsewhere.")
    with new_folder(dest) as folder:
        for file in filter(Path.is_file, sorted(origin.rglob("*"))):
            target = folder / file.relative_to(origin)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            _set_time(target, file.stat().st_mtime_ns)
        yield folder


def _set_time(path: Path, nanoseconds: int) -> None:
    os.utime(path, ns=(nanoseconds, nanoseconds))


def _file_in(folder: Path, name: str | None) -> Path:
    if name is None or not stays_inside(name) or not (folder / name).is_file():
        present = sorted(path.name for path in folder.iterdir())
        raise UsageError(f"The checkpoint has no file {quoted(name)}. It has {some(present)}.")
    return folder / name


@contextmanager
def edited(folder: Path, name: str | None) -> Iterator[BinaryIO]:
    """A file to change in place. As with a failing disk, its modification time stays."""
    path = _file_in(folder, name)
    modified = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        yield file
    _set_time(path, modified)


def item_of(index: Index, key: str, shard: int) -> Item:
    items = index.items(key)
    if not -len(items) <= shard < len(items):
        raise UsageError(f"{quoted(key)} has {counted(len(items), 'shard')}, and no shard {shard}.")
    return items[shard]
