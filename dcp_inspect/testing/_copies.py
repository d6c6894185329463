"""The copy that every damage is done to."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.errors import NotFoundError, UsageError
from dcp_inspect.formats.index import Index, Item
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import stays_inside
from dcp_inspect.wording import counted, quoted, some

Source = Checkpoint | PathLike


def copy(source: Source, dest: PathLike) -> Path:
    """A writable copy, with hidden files and modification times. Links become files."""
    with copied(source, dest) as folder:
        return folder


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
    origin = folder_of(source)
    if Path(dest).expanduser().resolve().is_relative_to(origin.resolve()):
        raise UsageError(f"{quoted(dest)} is the source or inside it. Give a folder elsewhere.")
    with new_folder(dest) as folder:
        for file in filter(Path.is_file, sorted(origin.rglob("*"))):
            target = folder / file.relative_to(origin)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            set_time(target, file.stat().st_mtime_ns)
        yield folder


def set_time(path: Path, nanoseconds: int) -> None:
    os.utime(path, ns=(nanoseconds, nanoseconds))


def file_in(folder: Path, name: str | None) -> Path:
    if name is None or not stays_inside(name) or not (folder / name).is_file():
        present = sorted(path.name for path in folder.iterdir())
        raise UsageError(f"The checkpoint has no file {quoted(name)}. It has {some(present)}.")
    return folder / name


@contextmanager
def edited(folder: Path, name: str | None) -> Iterator[BinaryIO]:
    """A file to change in place. As with a failing disk, its modification time stays."""
    path = file_in(folder, name)
    modified = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        yield file
    set_time(path, modified)


def item_of(index: Index, key: str, shard: int) -> Item:
    items = index.items(key)
    if not -len(items) <= shard < len(items):
        raise UsageError(f"{quoted(key)} has {counted(len(items), 'shard')}, and no shard {shard}.")
    return items[shard]
