"""Write files into a folder, on a disk or at an fsspec URL. A `Store` reads, a `Folder` writes.

Seals, saves and uploads go through here. Whatever the storage refuses becomes a `StorageError`
that names the file and the cause.
"""

from __future__ import annotations

import errno
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from dcp_inspect.errors import StorageError
from dcp_inspect.storage.failures import safe_text
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.writing import disks

if TYPE_CHECKING:
    from dcp_inspect.storage.remote_store import RemoteStore

Write = Callable[[bytes | memoryview], None]

TEMPORARY = ".dcp_inspect."
"""Begins the name of whatever is needed only until a write has ended."""

_BUFFER_BYTES = 2**20
_WRITE_BACK_BYTES = 8 * 2**20
_LEAST_PART_BYTES = 32 * 2**20
_MOST_PARTS = 9000  # S3 takes 10,000, and a file may grow past what was expected
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az"})
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def folder_of(store: Store, sync: bool = True) -> Folder:
    """With `sync`, what is written to a disk has reached it when a call returns."""
    return RemoteFolder(store, sync) if store.is_remote else LocalFolder(store, sync)


def temporary_name() -> str:
    return f"{TEMPORARY}{secrets.token_hex(6)}"


class _NewFile(Protocol):
    """It is written from start to end, and then either finished or abandoned."""

    def write(self, data: bytes | memoryview) -> None: ...

    def finish(self) -> None: ...

    def abandon(self) -> None: ...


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

    @abstractmethod
    def make(self) -> None:
        """With its parents, unless it exists."""

    @contextmanager
    def new_file(self, name: str, expected_size: int) -> Iterator[Write]:
        """Gives the function that appends to the file. If the block raises, no file is left."""
        with self._filling(name, expected_size, name) as write:
            yield write
        self.flush()

    def replace(self, name: str, data: bytes) -> None:
        """At any moment, the file is as it was or has all of `data`."""
        temporary = temporary_name()
        with self._filling(temporary, len(data), name) as write:
            write(data)
        try:
            self.rename(temporary, name)
        except BaseException:
            self.tidy_away([temporary])
            raise

    def rename(self, old: str, new: str) -> None:
        """Replaces `new` in one step."""
        with self.writing(new):
            self._rename(old, new)
        self.flush()

    def remove(self, name: str) -> None:
        with self.writing(name), suppress(FileNotFoundError):
            self._remove(name)

    def tidy_away(self, names: Iterable[str]) -> None:
        """Remove files that only waste space, so that a failure is no reason to stop."""

        def remove(name: str) -> None:
            with suppress(StorageError):
                self.remove(name)

        list(self.store.map(remove, list(names)))

    @abstractmethod
    def flush(self) -> None:
        """Make the folder's entries last through a power cut."""

    @contextmanager
    def writing(self, name: str | None = None) -> Iterator[None]:
        """Around calls to the storage about the file `name`, or about the folder."""
        try:
            yield
        except StorageError:
            raise
        except Exception as error:  # each filesystem has its own exceptions
            raise self._refusal(name, error) from None

    @contextmanager
    def _filling(self, name: str, expected_size: int, name_in_errors: str) -> Iterator[Write]:
        """Errors of the block itself pass unchanged, since they are not the storage's."""
        with self.writing(name_in_errors):
            file = self._open(name, expected_size)

        def write(data: bytes | memoryview) -> None:
            try:  # `writing` would cost more than a small write does
                file.write(data)
            except Exception as error:
                raise self._refusal(name_in_errors, error) from None

        try:
            yield write
            with self.writing(name_in_errors):
                file.finish()
        except BaseException:
            with suppress(Exception):
                file.abandon()
            self.tidy_away([name])
            raise

    def _refusal(self, name: str | None, error: Exception) -> StorageError:
        refusal = StorageError(f"Could not write {self.store.quoted(name)}: {self._explain(error)}")
        refusal.errno = getattr(error, "errno", None)
        return refusal

    @abstractmethod
    def _open(self, name: str, expected_size: int) -> _NewFile: ...

    @abstractmethod
    def _rename(self, old: str, new: str) -> None: ...

    @abstractmethod
    def _remove(self, name: str) -> None: ...

    @abstractmethod
    def _explain(self, error: Exception) -> str:
        """The cause and the next step."""


class LocalFolder(Folder):
    @property
    def path(self) -> Path:
        return Path(self.store.location)

    def make(self) -> None:
        with self.writing():
            missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
        if self._sync:
            for path in missing:
                disks.flush_folder(path.parent)

    def flush(self) -> None:
        if self._sync:
            disks.flush_folder(self.path)

    def _open(self, name: str, expected_size: int) -> _NewFile:
        return _LocalFile(self.path / name, expected_size, self._sync)

    def _rename(self, old: str, new: str) -> None:
        os.replace(self.path / old, self.path / new)

    def _remove(self, name: str) -> None:
        os.unlink(self.path / name)

    def _explain(self, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or error
        if getattr(error, "errno", None) in _NO_ROOM:
            return f"{cause}. Free some space or quota on its disk, or choose another."
        return f"{cause}. Check the path, its permissions and its mount."


class _LocalFile:
    def __init__(self, path: Path, expected_size: int, sync: bool) -> None:
        self._file = open(path, "xb", _BUFFER_BYTES)  # noqa: SIM115
        self._expected_size, self._sync = expected_size, sync
        self._size = 0
        self._sent = 0  # the bytes that the disk has been asked to write
        if expected_size > _BUFFER_BYTES:
            # The size must go on telling how far a killed write came.
            disks.allocate(self._file.fileno(), expected_size, keep_size=True)

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._size += len(data)
        # The last pages are still being filled, and would have to be written twice.
        while self._sync and self._size - self._sent >= _WRITE_BACK_BYTES + 2 * _BUFFER_BYTES:
            disks.start_write_back(self._file.fileno(), self._sent, _WRITE_BACK_BYTES)
            self._sent += _WRITE_BACK_BYTES

    def finish(self) -> None:
        self._file.flush()
        if self._size < self._expected_size:
            self._file.truncate()  # gives back what was allocated in vain
        if self._sync:
            os.fsync(self._file.fileno())
        self._file.close()

    def abandon(self) -> None:
        self._file.close()


class RemoteFolder(Folder):
    @property
    def _remote(self) -> RemoteStore:
        return cast("RemoteStore", self.store)

    @property
    def _is_object_store(self) -> bool:
        protocols = self._remote.filesystem.protocol
        return not _OBJECT_STORES.isdisjoint(
            [protocols] if isinstance(protocols, str) else protocols
        )

    def replace(self, name: str, data: bytes) -> None:
        if not self._is_object_store:
            super().replace(name, data)
            return
        with self.writing(name):  # an upload replaces an object in one step
            self._remote.filesystem.pipe_file(self._path(name), data)

    def make(self) -> None:
        # In an object store a folder needs no making, and `makedirs` would create a bucket.
        if not self._is_object_store:
            with self.writing():
                self._remote.filesystem.makedirs(self._remote.root, exist_ok=True)

    def flush(self) -> None:
        """What the storage has acknowledged lasts."""

    def _open(self, name: str, expected_size: int) -> _NewFile:
        return _RemoteFile(self._remote.filesystem, self._path(name), expected_size)

    def _rename(self, old: str, new: str) -> None:
        filesystem = self._remote.filesystem
        if not self._is_object_store:
            filesystem.mv(self._path(old), self._path(new))
            return
        # An object store can only copy, and its `mv` would take brackets in a path for a pattern.
        filesystem.cp_file(self._path(old), self._path(new))
        self.tidy_away([old])

    def _remove(self, name: str) -> None:
        self._remote.filesystem.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return self._remote.child(name).root

    def _explain(self, error: Exception) -> str:
        return (
            f"the storage answered with {safe_text(error, self._remote.secrets)}. Check the "
            "endpoint, the bucket and its quota, and that the credentials may write there."
        )


class _RemoteFile:
    """It is uploaded in parts, and an object store shows it only once it is whole."""

    def __init__(self, filesystem: Any, path: str, expected_size: int) -> None:
        part_bytes = max(_LEAST_PART_BYTES, expected_size // _MOST_PARTS)
        self._file = filesystem.open(path, "wb", block_size=part_bytes)

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def finish(self) -> None:
        self._file.close()

    def abandon(self) -> None:
        from fsspec.spec import AbstractBufferedFile

        if isinstance(self._file, AbstractBufferedFile):
            self._file.closed = True  # since closing it would publish the part that was written
            self._file.discard()
        else:
            self._file.close()
