"""Where an export goes: a new file or folder, which never replaces another.

The export is written into a work folder and then published. On a disk that is one rename, so it
appears whole or not at all. To a URL it is uploaded, with the metadata or index last, so that no
loader takes a killed export for a finished one.
"""

from __future__ import annotations

import ctypes
import errno
import glob
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from dcp_inspect.errors import CheckpointError, StorageError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.progress import progress
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import BLOCK_BYTES, LocalStore, Store
from dcp_inspect.wording import byte_size, quoted
from dcp_inspect.writing.disks import flush_file, flush_folder
from dcp_inspect.writing.folders import Folder, folder_of

if TYPE_CHECKING:
    from dcp_inspect.storage.remote_store import RemoteStore

# `Path` turns the two slashes of a URL into one.
_URL_AS_PATH = re.compile(r"""[\s'"]*(?!file:)([\w+.-]+::)*[A-Za-z][\w+.-]+:/(?!/)""")
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1


class DestinationExistsError(UsageError, FileExistsError):
    """Something is at the destination already."""


class Destination(ABC):
    """Making one creates nothing."""

    label: str
    """As the user wrote it, without credentials."""
    name: str
    """Its last component."""
    path: Path | str
    """The absolute path, or the URL."""

    def leftovers(self) -> list[Path]:
        """The work folders of other exports to this place, which were killed or are running."""
        return []

    @abstractmethod
    def work_folder(self) -> AbstractContextManager[Path]:
        """An empty folder on a disk, which is removed at the end of the block."""

    @abstractmethod
    def publish(self, finished: Path, sync: bool) -> None:
        """`finished` is a file or a folder in the work folder."""


def destination_at(
    dest: PathLike, sources: Sequence[Store], storage_options: Mapping[str, Any] | None
) -> Destination:
    """Raises if something is there, or if it is inside one of the `sources`."""
    typed = os.fsdecode(dest) if isinstance(dest, str | bytes | os.PathLike) else ""
    if not typed.strip() or "\0" in typed:
        raise UsageError(f"The destination must be the path of a new file or folder, not {dest!r}.")
    if _URL_AS_PATH.match(typed):
        raise UsageError(
            "The destination is a URL that has lost a slash, as happens in a `Path`. Give it as "
            "text, such as 's3://bucket/name'."
        )
    if storage_options is None:
        storage_options = _options_of_same_storage(typed, sources)
    place = store_at(typed, storage_options)
    return _AtUrl(place, sources) if place.is_remote else _OnDisk(place, sources)


def _options_of_same_storage(typed: str, sources: Sequence[Store]) -> Mapping[str, Any]:
    """An export from one s3:// URL to another goes to the same endpoint, unless told otherwise."""
    protocol = typed.partition("://")[0]
    for source in sources:
        is_plain_url = source.is_remote and "::" not in source.label + typed
        if is_plain_url and source.label.startswith(f"{protocol}://"):
            return dict(cast("RemoteStore", source).filesystem.storage_options)
    return {}


class _OnDisk(Destination):
    path: Path

    def __init__(self, place: Store, sources: Sequence[Store]) -> None:
        self.label, typed = place.label, Path(place.location)
        self._require_absent(typed)
        self.path, self.name = Path(os.path.realpath(typed.parent), typed.name), typed.name
        self._require_absent(Path(os.path.normpath(self.path)))
        above = [folder for folder in self.path.parents if os.path.exists(folder)]
        for source in sources:
            is_on_disk = isinstance(source, LocalStore) and os.path.exists(source.root)
            if is_on_disk and any(folder.samefile(source.root) for folder in above):
                raise _inside_source(place, source)
        if not above[0].is_dir():
            raise UsageError(f"Cannot create {place.quoted()}: {quoted(above[0])} is not a folder.")

    def leftovers(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{glob.escape(_work_prefix(self.path))}*"))

    def work_folder(self) -> AbstractContextManager[Path]:
        return work_folder(self.path, self.label)

    def publish(self, finished: Path, sync: bool) -> None:
        """With `sync`, the bytes reach the disk before they get the name."""
        if sync:
            for entry in finished.rglob("*") if finished.is_dir() else [finished]:
                (flush_folder if entry.is_dir() else flush_file)(entry)
        try:
            _rename_if_absent(finished, self.path)
        except OSError:
            self._require_absent(self.path)
            raise
        if sync:
            flush_folder(self.path)
            flush_folder(self.path.parent)

    def _require_absent(self, path: Path) -> None:
        if os.path.exists(path):
            raise _exists(self.label, "already exists")
        if os.path.lexists(path):
            raise _exists(self.label, "already exists, as a broken link")


class _AtUrl(Destination):
    def __init__(self, place: Store, sources: Sequence[Store]) -> None:
        self._place = place
        self._above, self.name = place.parent()
        self.path = self.label = place.label
        for source in sources:
            if source.is_remote and place.label.startswith(source.join("")):
                raise _inside_source(place, source)
        self._require_absent()
        place.require_reachable()

    @contextmanager
    def work_folder(self) -> Iterator[Path]:
        """Workers write at many offsets, which object storage cannot do."""
        scratch = Path(tempfile.gettempdir(), self.name)
        advice = (
            f"An export to a URL is written in {quoted(scratch.parent)} first. Set TMPDIR to a "
            "folder with room for it."
        )
        with work_folder(scratch, self.label, advice) as work:
            work.chmod(work.stat().st_mode & ~0o007)  # others have no business in it
            yield work

    def publish(self, finished: Path, sync: bool) -> None:
        """An upload has arrived when it returns, so `sync` changes nothing."""
        if finished.is_dir():
            folder, files = folder_of(self._place), files_below(finished)
        else:
            folder, files = folder_of(self._above), {self.name: finished}
        self._require_absent()
        uploaded: list[str] = []
        total = sum(file.stat().st_size for file in files.values())
        try:
            with progress("Uploading", total) as advance:
                for name in sorted(files, key=_upload_order):
                    _upload(files[name], folder, name, advance)
                    uploaded.append(name)
        except BaseException:
            folder.tidy_away(uploaded)
            raise

    def _require_absent(self) -> None:
        listing = self._place.list()
        if listing and (listing.files or listing.folders):
            if any(map(names.is_metadata, listing.files)):
                raise _exists(self.label, "already exists")
            raise _exists(self.label, "already exists, perhaps from an export that was killed")
        if folder_of(self._above).has(self.name):
            raise _exists(self.label, "already exists")


def files_below(folder: Path) -> dict[str, Path]:
    """At any depth, by their names relative to it."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file for file in files}


def _upload_order(name: str) -> tuple[bool, bool]:
    """Side files, the data, then the metadata. A lone safetensors file loads without an index."""
    return names.is_metadata(name), names.is_data(name)


def _upload(file: Path, folder: Folder, name: str, advance: Callable[[int], None]) -> None:
    subfolder = name.rpartition("/")[0]
    (folder.child(subfolder) if subfolder else folder).make()
    with file.open("rb") as source, folder.new_file(name, file.stat().st_size) as write:
        for block in iter(lambda: source.read(BLOCK_BYTES), b""):
            write(block)
            advance(len(block))


@contextmanager
def work_folder(path: Path, label: str, advice: str | None = None) -> Iterator[Path]:
    """A hidden folder beside `path`. It goes at the end, as do new parents that stayed empty."""
    missing = [folder for folder in path.parents if not os.path.exists(folder)]
    work = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=_work_prefix(path), dir=path.parent))
        # Workers may run as another member of the group, so the umask decides, as for the result.
        (work / "mode").mkdir()
        with suppress(OSError):
            work.chmod((work / "mode").stat().st_mode)
        yield work
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        advice = (
            advice or "Check the free space, quota and permissions of its disk, or choose another."
        )
        failure = StorageError(
            f"Could not write {quoted(label)}: {error.strerror or error}. Nothing was left there. "
            + advice
        )
        failure.errno = error.errno
        raise failure from error
    finally:
        if work:
            shutil.rmtree(work, ignore_errors=True)
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()


def require_space(folder: Path, nbytes: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and nbytes > usage.free:  # some mounts report no sizes
        reason = f"it needs {byte_size(nbytes)}, and the disk has space for {byte_size(usage.free)}"
        raise OSError(errno.ENOSPC, reason)


def _rename_if_absent(old: Path, new: Path) -> None:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new))
    if renameat2 and renameat2(*paths, _RENAME_NOREPLACE) == 0:
        return
    # NFS and macOS lack that call. A link replaces nothing, and a folder only an empty folder.
    with suppress(OSError):
        os.link(old, new)
        return
    if os.path.lexists(new):
        raise FileExistsError
    os.rename(old, new)


def _work_prefix(path: Path) -> str:
    return f".{path.name[:50]}.partial-"


def _exists(label: str, state: str) -> DestinationExistsError:
    return DestinationExistsError(
        f"{quoted(label)} {state}, and an export replaces nothing. Choose a new name, or remove "
        "it first."
    )


def _inside_source(place: Store, source: Store) -> UsageError:
    return UsageError(
        f"{place.quoted()} is inside the checkpoint {source.quoted()}, which an export never "
        "changes. Choose a destination outside it."
    )
