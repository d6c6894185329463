"""A checkpoint behind an fsspec URL. Trouble with the storage is never told as damage."""

from __future__ import annotations

import posixpath
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, ClassVar
from urllib.parse import unquote

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from dcp_inspect.errors import MissingExtraError, NotFoundError, StorageError, UsageError
from dcp_inspect.storage.store import FileInfo, Listing, Range, Store, with_subfolders
from dcp_inspect.tasks import REQUESTS_AT_ONCE, stop_if_abandoned
from dcp_inspect.wording import printable, quoted

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")
# Before an @ stands a password or a web token, but also Azure's container, or a user's name.
_CREDENTIALS_IN_LABEL = re.compile(
    r"(?<=://)(?<!github://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@|\?.*=.*"
)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|user|auth|cred|sas|connection|header", re.I)
_REQUEST_BYTES = 8 * 2**20
_FILES_ASKED_SINGLY = 4
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "created")
_TIME_FIELDS = ("mtime", "LastModified", "last_modified")
_STATUS_FIELDS = ("status", "status_code", "code")
_ABSENT, _PAST_THE_END = (404, 410), 416
# Web servers and Hadoop leave such names out of a listing, but serve them.
_HIDDEN = ".metadata"
_NOT_DAMAGE = "This says nothing about the checkpoint itself."
# fsspec's caches hand a second thread the file that the first is still downloading.
_CACHE_LOCK = threading.Lock()


def connect(url: str, options: Mapping[str, Any]) -> RemoteStore:
    label = _CREDENTIALS_IN_LABEL.sub("", url)
    in_url = [unquote(p) for found in re.findall(r"://([^/]*)@", url) for p in found.split(":")]
    hidden = (*(part for part in in_url if part not in label), *_secrets(options))
    secrets = tuple(secret for secret in hidden if len(secret) > 3)
    protocol = label.partition("://")[0]
    try:
        filesystem, root = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        package = _PACKAGES.get(protocol)
        cure = f"Run `pip install {package}`." if package else f"fsspec says: {printable(error)}"
        message = f"Opening {quoted(label)} needs a package that is not installed. {cure}"
        raise MissingExtraError(message) from None
    except Exception as error:  # each filesystem has its own exceptions
        message = (
            f"Cannot open {quoted(label)}: {_told(error, secrets)}. Check the URL and options."
        )
        raise UsageError(message) from None
    path, rest = _split_chain(label)
    label = (path.removesuffix("/") if root else path) + rest
    return RemoteStore(filesystem, root.rstrip("/"), label, secrets)


def _split_chain(url: str) -> tuple[str, str]:
    """In a chain such as zip://step_1::s3://runs/all.zip, the first URL holds the path."""
    found = re.fullmatch(r"(.*?://(?:\[[^]]*\])?.*?)(::.*)?", url, re.DOTALL)
    return (found[1], found[2] or "") if found else (url, "")


def _secrets(options: Mapping[str, Any], inherited: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_secret = inherited or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, is_secret)
        elif is_secret and isinstance(value, str):
            yield value


def _told(error: BaseException, secrets: Sequence[str]) -> str:
    """An exception's text, with no credential in it."""
    text = _CREDENTIALS_IN_URL.sub("", str(error))
    for secret in secrets:
        text = text.replace(secret, "***")
    return f"{type(error).__name__}: {printable(text, 400).rstrip('.')}"


@dataclass(frozen=True)
class RemoteStore(Store):
    filesystem: Any = field(repr=False)
    root: str = field(repr=False)
    label: str
    secrets: tuple[str, ...] = field(repr=False)
    gap_bytes: int = 64 * 1024
    is_remote: ClassVar[bool] = True

    @property
    def _is_cached(self) -> bool:
        return isinstance(self.filesystem, CachingFileSystem)

    def list(self) -> Listing | None:
        try:
            with self._asking(self.quoted()):
                self.filesystem.invalidate_cache(self.root)
                entries = self.filesystem.ls(self.root, detail=True)
                below = [e for e in entries if e["name"].strip("/") != self.root.strip("/")]
                if not below and self._is_file(entries):
                    return None
        except FileNotFoundError:
            return None
        # A web server's index gives no sizes, and has links that only sort it.
        listed = {_name(e): e for e in below if e["type"] != "directory" and _name(e)[:1] != "?"}
        files = {
            n: _info(e) for n, e in listed.items() if e["size"] is not None and e["type"] != "link"
        }
        unknown = [name for name in listed if name not in files]
        if _HIDDEN not in listed and any(name.endswith(".distcp") for name in listed):
            unknown.append(_HIDDEN)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            asked = zip(unknown, pool.map(self._asked_info, unknown), strict=True)
            files |= {name: info for name, info in asked if info}
        return Listing(files, [_name(entry) for entry in below if entry["type"] == "directory"])

    def _is_file(self, listed: Sequence[Mapping[str, Any]]) -> bool:
        """A file lists as itself or, on the web and in archives, as nothing. A page is a folder."""
        if listed:
            return any(entry["type"] == "file" and entry["size"] for entry in listed)
        if not self.filesystem.isfile(self.root):
            return False
        return bool(self.filesystem.info(self.root).get("mimetype") != "text/html")

    def _asked_info(self, name: str) -> FileInfo | None:
        try:
            with self._asking(self.quoted(name)):
                self.filesystem.invalidate_cache(self._path(name))
                return _info(self.filesystem.info(self._path(name)))
        except FileNotFoundError:
            return None

    def changed(self, files: Mapping[str, FileInfo | None]) -> Sequence[str]:
        # A listing decides, since some filesystems describe one file otherwise than they list it.
        if len(files) <= _FILES_ASKED_SINGLY and all(map(self._seems_same, files, files.values())):
            return []
        listing = self.list()
        now = with_subfolders(self, listing.files if listing else {}, files)
        return [name for name, info in files.items() if now.get(name) != info]

    def _seems_same(self, name: str, listed: FileInfo | None) -> bool:
        info = self._asked_info(name)
        return info == listed or bool(
            listed and info and info.version and info.version == listed.version
        )

    def join(self, name: str) -> str:
        path, rest = _split_chain(self.label)
        return f"{path}{'' if path.endswith('/') else '/'}{name}{rest}"

    def child(self, name: str) -> RemoteStore:
        return replace(self, root=self._path(name), label=self.join(name))

    def parent(self) -> tuple[RemoteStore, str]:
        folder, name = posixpath.split(self.root)
        path, rest = _split_chain(self.label)
        scheme, _, inside = path.partition("://")
        label = f"{scheme}://{posixpath.dirname(inside)}{rest}"
        return replace(self, root=folder, label=label), name

    def require_reachable(self) -> None:
        bucket = self.root.partition("/")[0]
        if (
            self.label.partition("://")[0] in _PACKAGES
            and replace(self, root=bucket).list() is None
        ):
            raise NotFoundError(
                f"Cannot open {self.quoted()}: the bucket {quoted(bucket)} does not exist. Check "
                "its name, and the endpoint and region in storage_options."
            )

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]:
        stop_if_abandoned()
        self._require_inside(name)
        path = self._path(name)
        try:
            with self._asking(self.quoted(name)), _CACHE_LOCK if self._is_cached else nullcontext():
                parts = self._fetch(path, ranges)
                if fault := _fault(parts, ranges):
                    if _status(fault) not in (None, *_ABSENT, _PAST_THE_END):
                        raise fault
                    # Only the file's size tells its end from a transfer that went wrong.
                    self.filesystem.invalidate_cache(self.root)
                    size = self.filesystem.size(path)
                    clipped = [(at, max(0, min(length, size - at))) for at, length in ranges]
                    parts = [p if n else b"" for p, (_, n) in zip(parts, clipped, strict=True)]
                    if fault := _fault(parts, clipped):
                        raise fault
        except FileNotFoundError:
            raise self._missing(name) from None
        return parts

    def read_into(self, name: str, start: int, buffer: memoryview) -> int:
        starts = range(0, len(buffer), _REQUEST_BYTES)
        ranges = [(start + at, min(_REQUEST_BYTES, len(buffer) - at)) for at in starts]
        parts = self.read_ranges(name, ranges)
        for at, part in zip(starts, parts, strict=True):
            buffer[at : at + len(part)] = part
        return sum(map(len, parts))

    def _fetch(self, path: str, ranges: Sequence[Range]) -> Sequence[Any]:
        """Concurrent, on the filesystems that can. A failed range gives its exception."""
        starts = [start for start, length in ranges if length]
        ends = [start + length for start, length in ranges if length]
        if self.filesystem.async_impl and starts:
            found = iter(self.filesystem.cat_ranges([path] * len(starts), starts, ends))
        else:
            found = map(partial(self._fetch_one, path), starts, ends)
        return [next(found) if length else b"" for _, length in ranges]

    def _fetch_one(self, path: str, start: int, end: int) -> Any:
        # These filesystems open a file for it, which reads megabytes ahead, as only a cache should.
        options = {} if self._is_cached else {"cache_type": "none"}
        try:
            return self.filesystem.cat_file(path, start, end, **options)
        except Exception as error:  # each filesystem has its own exceptions
            return error

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if self.root else name

    @contextmanager
    def _asking(self, where: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            # fsspec's HTTP filesystem turns every failure into this, whatever the server said.
            cause = error.__cause__
            if cause and not isinstance(cause, FileNotFoundError) and _is_failure(cause):
                raise self._failure(where, cause) from None
            raise
        except NotADirectoryError:
            raise FileNotFoundError from None
        except Exception as error:  # each filesystem has its own exceptions
            raise self._failure(where, error) from None

    def _failure(self, where: str, error: BaseException) -> StorageError:
        told = _told(error, self.secrets)
        # gcsfs gives a 403 no mark but the first word of its message.
        refused = _status(error) in (401, 403) or (type(error) is OSError and "Forbidden:" in told)
        if refused or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return StorageError(
                f"Access to {where} was refused ({told}). Check the credentials in "
                "storage_options or the environment, and that they may list and read there."
            )
        return StorageError(
            f"The storage failed to deliver {where} ({told}). {_NOT_DAMAGE} Check the connection "
            "and the endpoint, and try again."
        )


def _fault(parts: Sequence[Any], ranges: Sequence[Range]) -> BaseException | None:
    for part, (_, length) in zip(parts, ranges, strict=True):
        if isinstance(part, BaseException):
            return part
        if len(part) != length:
            return OSError(f"{len(part):,} bytes came for a range of {length:,}")
    return None


def _name(entry: Mapping[str, Any]) -> str:
    return posixpath.basename(str(entry["name"]).rstrip("/"))


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever this client's errors keep it."""
    holders = (error, getattr(error, "response", None))
    found = (getattr(one, name, None) for one in holders for name in _STATUS_FIELDS)
    return next((status for status in found if isinstance(status, int) and status >= 400), None)


def _is_failure(error: BaseException) -> bool:
    """As opposed to an answer that there is no such file."""
    if (status := _status(error)) is not None:
        return status not in _ABSENT
    return isinstance(error, OSError) or type(error).__module__.startswith("aiohttp")


def _info(entry: Mapping[str, Any]) -> FileInfo:
    if entry["size"] is None:
        raise OSError("the server does not tell the file's size")
    version = next((str(entry[name]) for name in _VERSION_FIELDS if entry.get(name)), None)
    time = next((entry[name] for name in _TIME_FIELDS if entry.get(name) is not None), None)
    seconds = time.timestamp() if isinstance(time, datetime) else time
    return FileInfo(
        int(entry["size"]), seconds if isinstance(seconds, int | float) else None, version
    )
