"""A checkpoint's folder as a listing and byte ranges.

`formats` and `values` read every byte through a `Store`. This module has the contract and the store
for a disk; `remote_store.py` has the one for URLs. Stores can be pickled, to reach workers.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader, FileIO
from typing import ClassVar, NamedTuple, TypeVar

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, MissingFileError, StorageError
from dcp_inspect.tasks import at_the_same_time, stop_if_abandoned
from dcp_inspect.wording import quoted

BLOCK_BYTES = 16 * 2**20
"""The most that one read asks for."""

BLOCKS_PER_SLAB = 4
"""A slab is this many of a store's blocks. On smaller ones, threads mostly wait for the GIL."""

Range = tuple[int, int]
"""(start, length)"""
T = TypeVar("T")
Answer = TypeVar("Answer")

# A file that has gone, or a link that dangles or loops.
_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_KEPT_FILES = 32
_thread = threading.local()


class FileInfo(NamedTuple):
    size: int
    modified: float | None
    version: str | None = None
    """An ETag or the like, since the times of object stores count whole seconds."""


class Listing(NamedTuple):
    files: dict[str, FileInfo]
    folders: list[str]


class Store(ABC):
    """Reads give fewer bytes than were asked for only at the end of the file."""

    root: str

    label: str
    """The folder as the user wrote it, without credentials."""

    gap_bytes: int
    """Reading through a gap this small is cheaper than asking twice."""

    block_bytes: ClassVar[int] = BLOCK_BYTES
    """The best size of one read in a scan."""
    is_remote: ClassVar[bool] = False

    @property
    def location(self) -> str:
        """What opens this folder again, from any working directory."""
        return self.label

    @property
    def reads_concurrently(self) -> bool:
        """Whether requests mostly wait for a network, so that many should be made at once."""
        return False

    def map(self, request: Callable[[T], Answer], things: Iterable[T]) -> Iterator[Answer]:
        """As the built-in `map`, for small requests. Remote storage gets many at the same time."""
        if self.reads_concurrently:
            return at_the_same_time(request, things)
        return map(request, things)

    @abstractmethod
    def list(self) -> Listing | None:
        """The folder's own entries, or None if it is no folder."""

    @abstractmethod
    def changed(self, files: Mapping[str, FileInfo | None]) -> Sequence[str]:
        """Those of `files` that are no longer as given. None stands for an absent one."""

    @abstractmethod
    def child(self, name: str) -> Store: ...

    @abstractmethod
    def parent(self) -> tuple[Store, str]:
        """The folder above, and this one's name in it."""

    @abstractmethod
    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]: ...

    @abstractmethod
    def read_into(self, name: str, start: int, buffer: memoryview) -> int: ...

    def read(self, name: str, start: int, length: int) -> bytes:
        return self.read_ranges(name, [(start, length)])[0]

    def require_reachable(self) -> None:  # noqa: B027
        """For a folder that was not found: raise if its whole bucket is missing."""

    def join(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"

    def quoted(self, name: str | None = None) -> str:
        return quoted(self.label if name is None else self.join(name))

    def _require_inside(self, name: str) -> None:
        if not stays_inside(name):
            raise DamageError(
                f"The metadata of {self.quoted()} names the file {quoted(name)}, which is not "
                "inside the checkpoint, so it was not read. Treat this checkpoint as untrusted.",
                "unsafe-path",
            )

    def _missing(self, name: str) -> MissingFileError:
        return MissingFileError(
            f"{self.quoted(name)} is missing. Copy it from the node that wrote it, or run "
            f"{mention.call('check')} to see what is lost.",
            "file-missing",
        )


@dataclass(frozen=True)
class LocalStore(Store):
    """`root` is absolute but not resolved: the files of a hub cache are links to elsewhere."""

    root: str
    label: str
    gap_bytes: int = 4096
    # A block should still be in the processor's cache when it is summed.
    block_bytes: ClassVar[int] = 2**19

    @property
    def location(self) -> str:
        return self.root

    def list(self) -> Listing | None:
        listing = Listing({}, [])
        try:
            with os.scandir(self.root) as entries:
                for entry in entries:
                    _note_entry(entry, listing)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise _refused(self.quoted(), error) from error
        return listing

    def changed(self, files: Mapping[str, FileInfo | None]) -> Sequence[str]:
        return [name for name, info in files.items() if self._info(name) != info]

    def _info(self, name: str) -> FileInfo | None:
        try:
            return _file_info(os.stat(os.path.join(self.root, name)))
        except OSError as error:
            if error.errno in _LEADS_NOWHERE:
                return None
            raise _refused(self.quoted(name), error) from error

    def child(self, name: str) -> LocalStore:
        return LocalStore(os.path.join(self.root, name), self.join(name))

    def parent(self) -> tuple[LocalStore, str]:
        folder, name = os.path.split(self.root)
        return LocalStore(folder, os.path.dirname(self.label.rstrip("/")) or "."), name

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]:
        def read(file: BufferedReader) -> Sequence[bytes]:
            parts, size = [], file.seek(0, os.SEEK_END)
            for start, length in ranges:
                file.seek(min(start, size))
                parts.append(file.read(max(0, min(length, size - start))))
            return parts

        return self._with_open_file(name, read)

    def read_into(self, name: str, start: int, buffer: memoryview) -> int:
        def read(file: BufferedReader) -> int:
            try:
                file.seek(start)
            except OSError as error:
                if error.errno == errno.EINVAL:  # past the largest file of this filesystem
                    return 0
                raise
            return file.readinto(buffer)

        return self._with_open_file(name, read)

    def _with_open_file(self, name: str, read: Callable[[BufferedReader], T]) -> T:
        stop_if_abandoned()
        try:
            kept = getattr(_thread, "files", None)  # set inside `files_kept_open`
            if kept is None:
                with self._open(name) as file:
                    return read(file)
            if (self.root, name) not in kept:
                if len(kept) == _KEPT_FILES:
                    kept.popitem()[1].close()
                kept[self.root, name] = self._open(name)
            return read(kept[self.root, name])
        except OSError as error:
            if error.errno in _LEADS_NOWHERE:
                raise self._missing(name) from None
            raise _refused(self.quoted(name), error) from error

    def _open(self, name: str) -> BufferedReader:
        self._require_inside(name)
        path = os.path.join(self.root, name)
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise OSError(errno.ENOENT, path)
        # A one-byte buffer completes short reads, and never reads past the range asked for.
        return BufferedReader(FileIO(path), 1)


@contextmanager
def files_kept_open() -> Iterator[None]:
    """Around one task, whose many small reads would otherwise each open a local file."""
    outer, _thread.files = getattr(_thread, "files", None), {}
    try:
        yield
    finally:
        for file in _thread.files.values():
            file.close()
        _thread.files = outer


def _note_entry(entry: os.DirEntry[str], listing: Listing) -> None:
    try:
        status = entry.stat()
    except OSError as error:
        if error.errno in _LEADS_NOWHERE:
            return
        raise
    info = _file_info(status)
    if info is not None:
        listing.files[entry.name] = info
    elif stat.S_ISDIR(status.st_mode):
        listing.folders.append(entry.name)


def _file_info(status: os.stat_result) -> FileInfo | None:
    return FileInfo(status.st_size, status.st_mtime) if stat.S_ISREG(status.st_mode) else None


def _refused(where: str, error: OSError) -> StorageError:
    return StorageError(
        f"Could not read {where}: {error.strerror}. Check its permissions and its mount; "
        "this says nothing about the checkpoint itself."
    )


def with_subfolders(
    store: Store, listing: Mapping[str, FileInfo], names: Iterable[str]
) -> dict[str, FileInfo]:
    """Add the files of the subfolders that `names` lead into, as some writers use them."""
    files = dict(listing)
    folders = {name.rpartition("/")[0] for name in names if "/" in name and stays_inside(name)}
    listings = store.map(lambda folder: store.child(folder).list(), folders)
    for folder, below in zip(folders, listings, strict=True):
        if below is not None:
            files |= {f"{folder}/{name}": info for name, info in below.files.items()}
    return files


def joined_ranges(ranges: Iterable[Range], gap_bytes: int) -> list[tuple[Range, list[Range]]]:
    """Neighbouring ranges as one read each, with the ranges that it covers.

    A gap is read through only if it is no larger than `gap_bytes`, or than the range after it.
    """
    groups: list[list[Range]] = []
    ends: list[int] = []
    for start, length in sorted(ranges):
        if not groups or start - ends[-1] > min(length, gap_bytes):
            groups.append([])
            ends.append(start)
        groups[-1].append((start, length))
        ends[-1] = max(ends[-1], start + length)
    joined = []
    for members, end in zip(groups, ends, strict=True):
        start = members[0][0]
        joined.append(((start, end - start), members))
    return joined


def stays_inside(name: str) -> bool:
    """Whether a name from the metadata can only mean a file below the checkpoint's folder."""
    parts = re.split(r"[/\\]", name)
    leads_out = not parts[0] or ".." in parts or re.match(r"[A-Za-z]:|.*(://|::)", name)
    return not leads_out and name.isprintable() and len(name) <= 1024
