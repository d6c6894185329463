"""Write files into a folder, on a disk or at an fsspec URL. A `Store` reads, a `Folder` writes.

Seals, saves and uploads go through here. Whatever the storage refuses becomes a `StorageError`
that names the file and the cause.
"""

from __future__ import annotations

import ctypes
import errno
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from dcp_inspect.errors import StorageError
from dcp_inspect.storage.store import FileInfo, Store

if TYPE_CHECKING:
    from dcp_inspect.storage.remote_store import RemoteStore

Write = Callable[[bytes | memoryview], None]

TEMPORARY = ".dcp_inspect."
"""Begins the name of whatever is needed only until a write has ended."""

_BUFFER_BYTES = 2**20
_WRITE_BACK_BYTES = 8 * 2**20
_SYNC_FILE_RANGE_WRITE = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def folder_of(store: Store, sync: bool = True) -> Folder:
    """With `sync`, what is written to a disk has reached it when a call returns."""
    return RemoteFolder(store, sync) if store.is_remote else LocalFolder(store, sync)


def temporary_name() -> str:
    return f"{TEMPORARY}{secrets.token_hex(6)}"


class Folder(ABC):
    def __init__(self, store: Store, sync: bool) -> None:
        self.store = store
        self._sync = sync

    def child(self, name: str) -> Folder:
        return folder_of(self.store.child(name), self._sync)

    def files(self) -> dict[str, FileInfo]:
        listing = self.store.list()
        return listing.files if listing else {}

    def has(self, name: str) -> bool:
        return bool(self.store.changed({name: None}))

    @contextmanager
    def new_file(self, name: str) -> Iterator[Write]:
        """Gives the function that appends to the file. If the block raises, no file is left."""
        with self.writing(name):
            file = self._open(name)

        def write(data: bytes | memoryview) -> None:
            try:
                self._append(file, data)
            except Exception as error:  # each filesystem has its own exceptions
                raise self._refusal(name, error) from None

        try:
            yield write
            with self.writing(name):
                self._close(file)
        except BaseException:
            with suppress(Exception):
                self._abandon(file)
            self.tidy_away([name])
            raise

    def replace(self, name: str, data: bytes) -> None:
        """At any moment, the file is as it was or has all of `data`."""
        temporary = temporary_name()
        try:
            with self.writing(name):
                self._put(temporary, data)
            self.rename(temporary, name)
        except BaseException:
            self.tidy_away([temporary])
            raise

    def rename(self, old: str, new: str) -> None:
        """Replaces `new` in one step."""
        with self.writing(new):
            self._rename(old, new)

    def remove(self, name: str) -> None:
        with self.writing(name), suppress(FileNotFoundError):
            self._remove(name)

    def tidy_away(self, names: Iterable[str]) -> None:
        """Remove files that only waste space, so that a failure is no reason to stop."""
        for name in names:
            with suppress(StorageError):
                self.remove(name)

    def make(self) -> None:
        with self.writing():
            self._make()

    @contextmanager
    def writing(self, name: str | None = None) -> Iterator[None]:
        """Around calls to the storage about the file `name`, or about the folder."""
        try:
            yield
        except Exception as error:  # each filesystem has its own exceptions
            raise self._refusal(name, error) from None

    def _refusal(self, name: str | None, error: Exception) -> StorageError:
        refusal = StorageError(f"Could not write {self.store.quoted(name)}: {self._explain(error)}")
        refusal.errno = getattr(error, "errno", None)
        return refusal

    def _put(self, name: str, data: bytes) -> None:
        file = self._open(name)
        try:
            file.write(data)
            self._close(file)
        except BaseException:
            with suppress(Exception):
                self._abandon(file)
            raise

    def _append(self, file: Any, data: bytes | memoryview) -> None:
        file.write(data)

    @abstractmethod
    def _make(self) -> None: ...

    @abstractmethod
    def _open(self, name: str) -> Any: ...

    @abstractmethod
    def _close(self, file: Any) -> None: ...

    @abstractmethod
    def _abandon(self, file: Any) -> None: ...

    @abstractmethod
    def _rename(self, old: str, new: str) -> None: ...

    @abstractmethod
    def _remove(self, name: str) -> None: ...

    @abstractmethod
    def _explain(self, error: Exception) -> str:
        """The cause and the next step."""


class LocalFolder(Folder):
    def __init__(self, store: Store, sync: bool) -> None:
        super().__init__(store, sync)
        self.path = Path(store.location)
        self._unsent_bytes = 0

    def flush(self) -> None:
        """Make the folder's entries last through a power cut."""
        if self._sync:
            flush_folder(self.path)

    def _make(self) -> None:
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        if self._sync:
            for folder in missing:
                flush_folder(folder.parent)

    def _open(self, name: str) -> IO[bytes]:
        return open(self.path / name, "xb", _BUFFER_BYTES)

    def _append(self, file: IO[bytes], data: bytes | memoryview) -> None:
        file.write(data)
        self._unsent_bytes += len(data)
        if self._sync and self._unsent_bytes >= _WRITE_BACK_BYTES:
            self._unsent_bytes = 0
            _start_write_back(file.fileno())

    def _close(self, file: IO[bytes]) -> None:
        file.flush()
        if self._sync:
            os.fsync(file.fileno())
        file.close()
        self.flush()

    def _abandon(self, file: IO[bytes]) -> None:
        file.close()

    def _rename(self, old: str, new: str) -> None:
        os.replace(self.path / old, self.path / new)
        self.flush()

    def _remove(self, name: str) -> None:
        os.unlink(self.path / name)

    def _explain(self, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or error
        if getattr(error, "errno", None) in _NO_ROOM:
            return f"{cause}. Free some space or quota on its disk, or choose another."
        return f"{cause}. Check the path, its permissions and its mount."


class RemoteFolder(Folder):
    """A large file is uploaded in parts, and an object store shows it only once it is whole."""

    def __init__(self, store: Store, sync: bool) -> None:
        super().__init__(store, sync)
        self._remote = cast("RemoteStore", store)
        self._filesystem = self._remote.filesystem

    def _path(self, name: str) -> str:
        return self._remote.child(name).root

    def _make(self) -> None:
        # In an object store a folder needs no making, and `makedirs` would create a bucket.
        if not self._filesystem.async_impl:
            self._filesystem.makedirs(self._remote.root, exist_ok=True)

    def _open(self, name: str) -> Any:
        return self._filesystem.open(self._path(name), "wb")

    def _close(self, file: Any) -> None:
        file.close()

    def _abandon(self, file: Any) -> None:
        from fsspec.spec import AbstractBufferedFile

        if isinstance(file, AbstractBufferedFile):
            file.closed = True  # since closing it would publish the part that was written
            file.discard()
        else:
            file.close()

    def _rename(self, old: str, new: str) -> None:
        self._filesystem.mv(self._path(old), self._path(new))

    def _remove(self, name: str) -> None:
        self._filesystem.rm_file(self._path(name))

    def _explain(self, error: Exception) -> str:
        from dcp_inspect.storage.failures import safe_text

        return (
            f"the storage answered with {safe_text(error, self._remote.secrets)}. Check the "
            "endpoint, the bucket and its quota, and that the credentials may write there."
        )


def flush_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_folder(path: Path) -> None:
    with suppress(OSError):  # not every file system can
        flush_file(path)


_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


def _start_write_back(descriptor: int) -> None:
    """Let the disk work while we do, so that the closing fsync has little left to wait for."""
    if _sync_file_range:  # only Linux has it
        everything = ctypes.c_int64(0), ctypes.c_int64(0)
        _sync_file_range(descriptor, *everything, _SYNC_FILE_RANGE_WRITE)
