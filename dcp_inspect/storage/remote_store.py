"""A checkpoint behind an fsspec URL. Trouble with the storage is never reported as damage.

`urls.connect` makes one. Each request goes through `request`, which limits and repeats it, and
turns the client's exceptions into ours.
"""

from __future__ import annotations

import posixpath
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import chain, islice
from typing import Any, ClassVar, TypeVar

from dcp_inspect.errors import NotFoundError, StorageError
from dcp_inspect.storage import caches, failures
from dcp_inspect.storage.read_ahead import ExpectedRead, fetched_ahead, request_ranges
from dcp_inspect.storage.store import FileInfo, Listing, Range, Store, with_subfolders
from dcp_inspect.storage.throttle import Throttle, throttle_of
from dcp_inspect.tasks import REQUESTS_AT_ONCE, stop_if_abandoned
from dcp_inspect.wording import quoted

T = TypeVar("T")

BUCKET_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}

_FILES_ASKED_SINGLY = 4
# Each filesystem has its own name for what changes when a file is written again.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "hex"),
    *("Last-Modified", "modificationTime", "modified", "modify", "created"),
)
_TIME_FIELDS = ("mtime", "LastModified", "last_modified")
# Web servers and Hadoop leave such names out of a listing, but serve them.
_HIDDEN = ".metadata"
# These have one open file or one connection, which threads cannot share.
_ONE_AT_A_TIME = {"zip", "tar", "libarchive", "ftp", "sftp", "ssh"}


def split_chain(url: str) -> tuple[str, str]:
    """In a chain such as zip://step_1::s3://runs/all.zip, the first URL holds the path."""
    found = re.fullmatch(r"(.*?://(?:\[[^]]*\])?.*?)(::.*)?", url, re.DOTALL)
    return (found[1], found[2] or "") if found else (url, "")


class _Learned:
    """What a store and its subfolders have found out. A worker process starts afresh."""

    def __init__(self) -> None:
        self.files: dict[str, FileInfo] = {}
        self.serves_ranges: bool | None = None
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[type[_Learned], tuple[()]]:
        return _Learned, ()


@dataclass(frozen=True)
class RemoteStore(Store):
    filesystem: Any = field(repr=False)
    root: str = field(repr=False)
    label: str
    secrets: tuple[str, ...] = field(repr=False)
    gap_bytes: int = 64 * 1024
    archive_info: FileInfo | None = None
    """Of the zip or tar file that this folder is in, when that was opened."""
    _learned: _Learned = field(default_factory=_Learned, repr=False, compare=False)
    is_remote: ClassVar[bool] = True

    @property
    def reads_concurrently(self) -> bool:
        return not (caches.is_cache(self.filesystem) or self._protocols & _ONE_AT_A_TIME)

    def request(self, name: str | None, call: Callable[[], T]) -> T:
        """One call to the filesystem about the file `name`, or about the folder.

        Raises `FileNotFoundError` if there is no such thing, and `StorageError` for any other
        trouble. It is repeated while the storage answers that it is busy.
        """
        try:
            return self._throttle.call(call)
        except FileNotFoundError as error:
            # fsspec's HTTP filesystem turns every failure into this, whatever the server said.
            cause = error.__cause__
            if cause is not None and failures.is_failure(cause):
                raise failures.storage_error(self.quoted(name), cause, self.secrets) from None
            raise
        except NotADirectoryError:
            raise FileNotFoundError from None
        except Exception as error:  # each filesystem has its own exceptions
            stop_if_abandoned()
            raise failures.storage_error(self.quoted(name), error, self.secrets) from None

    def list(self) -> Listing | None:
        try:
            entries = self.request(None, self._entries)
        except FileNotFoundError:
            return None
        if entries is None:
            return None
        listing = Listing({}, [])
        undescribed = []
        for entry in entries:
            name = posixpath.basename(str(entry["name"]).rstrip("/"))
            if entry["type"] == "directory":
                listing.folders.append(name)
            elif name.startswith("?"):
                continue  # a link that only sorts a web server's index
            elif entry["size"] is None or entry["type"] == "link":
                undescribed.append(name)
            else:
                listing.files[name] = _file_info(entry)
        names = [*listing.files, *undescribed]
        if _HIDDEN not in names and any(name.endswith(".distcp") for name in names):
            undescribed.append(_HIDDEN)
        for name, info in zip(undescribed, self.map(self.current_info, undescribed), strict=True):
            if info is not None:
                listing.files[name] = info
        for name, info in listing.files.items():
            self._learned.files[self._path(name)] = info
        return listing

    def _entries(self) -> Sequence[Mapping[str, Any]] | None:
        """What is in the folder, or None if it is a file."""
        self._origin.invalidate_cache(self.root)
        entries = self._origin.ls(self.root, detail=True)
        below = [entry for entry in entries if entry["name"].strip("/") != self.root.strip("/")]
        return None if not below and self._is_file(entries) else below

    def _is_file(self, listed: Sequence[Mapping[str, Any]]) -> bool:
        """A file lists as itself or, on the web and in archives, as nothing. A page is a folder."""
        if listed:
            return any(entry["type"] == "file" and entry["size"] for entry in listed)
        if not self._origin.isfile(self.root):
            return False
        return bool(self._origin.info(self.root).get("mimetype") != "text/html")

    def current_info(self, name: str) -> FileInfo | None:
        """What the storage says of a file now, or None if it is absent."""
        path = self._path(name)

        def ask() -> FileInfo:
            # Some clients answer from a listing that they have kept of the file's folder.
            self._origin.invalidate_cache(path)
            self._origin.invalidate_cache(posixpath.dirname(path))
            return _file_info(self._origin.info(path))

        try:
            return self.request(name, ask)
        except FileNotFoundError:
            return None

    def current_archive_info(self) -> FileInfo | None:
        """What the storage says now of the zip or tar file that this folder is in, if any."""
        archive: Any = getattr(self.filesystem, "of", None)
        if not hasattr(archive, "fs"):
            return None
        folder, name = posixpath.split(archive.path)
        return RemoteStore(archive.fs, folder, self.label, self.secrets).current_info(name)

    def changed(self, files: Mapping[str, FileInfo | None]) -> Sequence[str]:
        # An archive's own listing was read once, so only the archive can show a later save.
        if self.archive_info is not None and self.current_archive_info() != self.archive_info:
            return [*files]
        if len(files) <= _FILES_ASKED_SINGLY:
            current = self.map(self.current_info, files)
            if all(map(_is_same_file, current, files.values())):
                return []
        # A listing decides, since some filesystems describe one file otherwise than they list it.
        listing = self.list()
        now = with_subfolders(self, listing.files if listing else {}, files)
        return [name for name, info in files.items() if now.get(name) != info]

    def join(self, name: str) -> str:
        path, rest = split_chain(self.label)
        return f"{path}{'' if path.endswith('/') else '/'}{name}{rest}"

    def child(self, name: str) -> RemoteStore:
        return replace(self, root=self._path(name), label=self.join(name))

    def parent(self) -> tuple[RemoteStore, str]:
        folder, name = posixpath.split(self.root)
        path, rest = split_chain(self.label)
        scheme, _, inside = path.partition("://")
        label = f"{scheme}://{posixpath.dirname(inside)}{rest}"
        return replace(self, root=folder, label=label), name

    def require_reachable(self) -> None:
        bucket = self.root.partition("/")[0]
        has_buckets = self.label.partition("://")[0] in BUCKET_PACKAGES
        if has_buckets and replace(self, root=bucket).list() is None:
            raise NotFoundError(
                f"Cannot open {self.quoted()}: the bucket {quoted(bucket)} does not exist. Check "
                "its name, and the endpoint and region in storage_options."
            )

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]:
        requests_by_range = [[*request_ranges(*one)] for one in ranges]
        parts = iter(self._parts(name, [*chain.from_iterable(requests_by_range)]))
        return [b"".join(islice(parts, len(requests))) for requests in requests_by_range]

    def read_into(self, name: str, start: int, buffer: memoryview) -> int:
        filled = 0
        for part in self._parts(name, [*request_ranges(start, len(buffer))]):
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def _parts(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        """Take the ranges that were fetched ahead, and request the others together."""
        stop_if_abandoned()
        self._require_inside(name)
        parts: dict[Range, bytes | memoryview] = {}
        for one in ranges:
            data = fetched_ahead(ExpectedRead(self, name, *one))
            if data is not None:
                parts[one] = data
        missing = [one for one in dict.fromkeys(ranges) if one not in parts]
        try:
            parts.update(zip(missing, self.map(partial(self._fetch, name), missing), strict=True))
        except FileNotFoundError:
            raise self._missing(name) from None
        return [parts[one] for one in ranges]

    def _fetch(self, name: str, wanted: Range) -> bytes:
        start, length = wanted
        self._require_ranges(name, wanted)
        version = self._version_to_cache(name) if caches.is_cache(self.filesystem) else None
        answer = self.request(name, partial(self._cat, self._path(name), wanted, version))
        if isinstance(answer, bytes) and len(answer) == length:
            return answer
        # Only the file's size tells its end from a transfer that went wrong.
        info = self.current_info(name)
        if info is None:
            raise FileNotFoundError
        expected = max(0, min(length, info.size - start))
        if expected == 0:
            return b""
        if isinstance(answer, FileNotFoundError):
            raise answer
        if isinstance(answer, Exception):
            raise failures.storage_error(self.quoted(name), answer, self.secrets)
        if len(answer) == expected:
            return answer
        if len(answer) == info.size:
            raise self._ignores_ranges()
        short = OSError(f"{len(answer):,} bytes came for a range of {expected:,}")
        raise failures.storage_error(self.quoted(name), short, self.secrets)

    def _cat(self, path: str, wanted: Range, version: FileInfo | None) -> bytes | Exception:
        """The bytes, or an error that may only mean that the range is past the file's end."""
        start, length = wanted
        filesystem, options = self.filesystem, {}
        if version is not None:
            filesystem = caches.cache_for_version(filesystem, path, version)
        elif not filesystem.async_impl:
            # These open a file for it, which reads megabytes ahead, as only a cache should.
            options = {"cache_type": "none"}
        try:
            return bytes(filesystem.cat_file(path, start=start, end=start + length, **options))
        except Exception as error:  # each filesystem has its own exceptions
            if failures.may_be_past_the_end(error):
                return error
            raise

    def _version_to_cache(self, name: str) -> FileInfo:
        """The file as it was listed, unless a download would now bring a later one."""
        path = self._path(name)
        listed = self._learned.files.get(path)
        if listed is not None and caches.has_version(self.filesystem, path, listed):
            return listed
        current = self.current_info(name)
        if current is None:
            raise FileNotFoundError
        version = listed if listed is not None and _is_same_file(current, listed) else current
        self._learned.files[path] = version
        return version

    def _require_ranges(self, name: str, wanted: Range) -> None:
        """Try a web server on its smallest file, before it sends a huge one for a few bytes."""
        learned = self._learned
        listed = learned.files.get(self._path(name))
        if "http" not in self._protocols or caches.is_cache(self.filesystem) or listed is None:
            return
        start, length = wanted
        if listed.size < 2 or (start == 0 and length >= listed.size):
            return
        with learned.lock:
            if learned.serves_ranges is None:
                files = dict(learned.files)
                _, smallest = min((one.size, path) for path, one in files.items() if one.size > 1)
                answer = self.request(name, partial(self._cat, smallest, (0, 1), None))
                learned.serves_ranges = not (isinstance(answer, bytes) and len(answer) > 1)
        if not learned.serves_ranges:
            raise self._ignores_ranges()

    def _ignores_ranges(self) -> StorageError:
        return StorageError(
            f"The server of {self.quoted()} does not serve byte ranges: it sends a whole file when "
            f"it is asked for a part, as `python -m http.server` does. {failures.NOT_DAMAGE} Use a "
            "server that does, or put `simplecache::` before the URL, which downloads each file."
        )

    @property
    def _origin(self) -> Any:
        """The filesystem that knows what the files are now, which a cache does not."""
        return self.filesystem.fs if caches.is_cache(self.filesystem) else self.filesystem

    @property
    def _protocols(self) -> set[str]:
        protocol = self.filesystem.protocol
        return {protocol} if isinstance(protocol, str) else set(protocol)

    @property
    def _throttle(self) -> Throttle:
        if caches.is_cache(self.filesystem):
            # A cache hands a second thread the file that the first is still downloading.
            return throttle_of("caches", 1)
        most_at_once = REQUESTS_AT_ONCE if self.reads_concurrently else 1
        return throttle_of(hash(self.filesystem), most_at_once)

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if self.root else name


def _is_same_file(current: FileInfo | None, listed: FileInfo | None) -> bool:
    if current is None or listed is None or current == listed:
        return current == listed
    if current.version is None or (current.version, current.size) != (listed.version, listed.size):
        return False
    if current.modified is None or listed.modified is None:
        return True
    # S3 lists times in milliseconds, and describes one file in whole seconds.
    return current.modified == int(listed.modified)


def _file_info(entry: Mapping[str, Any]) -> FileInfo:
    if entry["size"] is None:
        raise OSError("the server does not tell the file's size")
    version = next((str(entry[name]) for name in _VERSION_FIELDS if entry.get(name)), None)
    time = next((entry[name] for name in _TIME_FIELDS if entry.get(name) is not None), None)
    if isinstance(time, datetime):
        time = time.timestamp()
    return FileInfo(int(entry["size"]), time if isinstance(time, int | float) else None, version)
