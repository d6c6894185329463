"""A checkpoint's folder as a listing and byte ranges. Stores can be pickled, to reach workers."""

from __future__ import annotations

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader, FileIO
from typing import ClassVar, NamedTuple

from dcp_inspect.errors import DamageError, MissingFileError, StorageError
from dcp_inspect.wording import quoted

BLOCK_BYTES = 16 * 2**20
"""The most that one read asks for."""

Range = tuple[int, int]
"""(start, length)"""


class FileInfo(NamedTuple):
    size: int
    modified: float | None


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

    is_remote: ClassVar[bool] = False

    @property
    def location(self) -> str:
        """What opens this folder again, from any working directory."""
        return self.label

    @abstractmethod
    def list(self) -> Listing | None:
        """The folder's own entries, or None if it is no folder."""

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
            f"{self.quoted(name)} is missing. Copy it from the node that wrote it, or run check() "
            "to see what is lost.",
            "file-missing",
        )


@dataclass(frozen=True)
class LocalStore(Store):
    """`root` is absolute but not resolved: the files of a hub cache are links to elsewhere."""

    root: str
    label: str
    gap_bytes: int = 4096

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

    def child(self, name: str) -> LocalStore:
        return LocalStore(os.path.join(self.root, name), self.join(name))

    def parent(self) -> tuple[LocalStore, str]:
        folder, name = os.path.split(self.root)
        return LocalStore(folder, os.path.dirname(self.label.rstrip("/")) or "."), name

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]:
        parts = []
        with self._opened(name) as (file, size):
            for start, length in ranges:
                file.seek(start)
                parts.append(file.read(max(0, min(length, size - start))))
        return parts

    def read_into(self, name: str, start: int, buffer: memoryview) -> int:
        with self._opened(name) as (file, _):
            file.seek(start)
            return file.readinto(buffer)

    @contextmanager
    def _opened(self, name: str) -> Iterator[tuple[BufferedIOBase, int]]:
        self._require_inside(name)
        path = os.path.join(self.root, name)
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
                raise FileNotFoundError(path)
            # A one-byte buffer completes short reads, and never reads past the range asked for.
            with BufferedReader(FileIO(path), 1) as file:
                yield file, status.st_size
        except (FileNotFoundError, NotADirectoryError):
            raise self._missing(name) from None
        except OSError as error:
            raise _refused(self.quoted(name), error) from error


def _note_entry(entry: os.DirEntry[str], listing: Listing) -> None:
    try:
        status = entry.stat()
    except FileNotFoundError:  # a dangling link, or a file that has just gone
        return
    if stat.S_ISREG(status.st_mode):
        listing.files[entry.name] = FileInfo(status.st_size, status.st_mtime)
    elif stat.S_ISDIR(status.st_mode):
        listing.folders.append(entry.name)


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
    for folder in {name.rpartition("/")[0] for name in names if "/" in name and stays_inside(name)}:
        if below := store.child(folder).list():
            files |= {f"{folder}/{name}": info for name, info in below.files.items()}
    return files


def stays_inside(name: str) -> bool:
    """Whether a name from the metadata can only mean a file below the checkpoint's folder."""
    parts = re.split(r"[/\\]", name)
    leads_out = not parts[0] or ".." in parts or re.match(r"[A-Za-z]:|.*(://|::)", name)
    return not leads_out and name.isprintable() and len(name) <= 1024
