"""A checkpoint behind an fsspec URL."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, ClassVar

import fsspec

from dcp_inspect.errors import StorageError, UsageError
from dcp_inspect.format.index import FileInfo
from dcp_inspect.format.store import Listing, Range, Store
from dcp_inspect.wording import printable, quoted


def connect(url: str, options: Mapping[str, Any]) -> RemoteStore:
    label = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
    try:
        filesystem, root = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError, TypeError, OSError) as error:
        raise UsageError(f"Cannot open {quoted(label)}: {printable(error)}") from None
    return RemoteStore(filesystem, root.rstrip("/"), label)


@dataclass(frozen=True)
class RemoteStore(Store):
    filesystem: Any = field(repr=False)
    root: str = field(repr=False)
    label: str
    gap_bytes: int = 256 * 1024
    is_remote: ClassVar[bool] = True

    def list(self) -> Listing | None:
        listing = Listing({}, [])
        try:
            with self._asking(self.quoted()):
                self.filesystem.invalidate_cache(self.root)
                entries = self.filesystem.ls(self.root, detail=True)
        except FileNotFoundError:
            return None
        for entry in entries:
            path = entry["name"].rstrip("/")
            if path.strip("/") == self.root.strip("/"):
                if entry["type"] == "file" and len(entries) == 1:
                    return None
            elif entry["type"] == "directory":
                listing.folders.append(posixpath.basename(path))
            else:
                listing.files[posixpath.basename(path)] = FileInfo(entry["size"], _modified(entry))
        return listing

    def child(self, name: str) -> RemoteStore:
        return replace(self, root=self._path(name), label=self.join(name))

    def parent(self) -> tuple[RemoteStore, str]:
        folder, name = posixpath.split(self.root)
        return replace(self, root=folder, label=self.label.rstrip("/").rpartition("/")[0]), name

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]:
        self._require_inside(name)
        wanted = [(start, start + length) for start, length in ranges if length]
        starts, ends = [start for start, _ in wanted], [end for _, end in wanted]
        try:
            with self._asking(self.quoted(name)):
                parts = self.filesystem.cat_ranges([self._path(name)] * len(wanted), starts, ends)
                for part in parts:
                    if isinstance(part, BaseException):
                        raise part
        except FileNotFoundError:
            raise self._missing(name) from None
        found = iter(parts)
        return [next(found) if length else b"" for _, length in ranges]

    def read_into(self, name: str, start: int, buffer: memoryview) -> int:
        data = self.read(name, start, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if self.root else name

    @contextmanager
    def _asking(self, where: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:  # each filesystem has its own exceptions
            raise StorageError(
                f"Could not read {where}: {type(error).__name__}: {printable(error, 300)}. "
                "This says nothing about the checkpoint itself."
            ) from None


def _modified(entry: Mapping[str, Any]) -> float | None:
    value = entry.get("mtime", entry.get("LastModified"))
    if isinstance(value, datetime):
        return value.timestamp()
    return float(value) if isinstance(value, int | float) else None
