"""A new file or folder that appears whole or not at all, and never replaces another."""

from __future__ import annotations

import ctypes
import errno
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dcp_inspect.errors import CheckpointError, StorageError, UsageError
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import LocalStore, Store
from dcp_inspect.wording import byte_size, quoted

_URL = re.compile(r"""[\s'"]*(?!file:)([A-Za-z][\w+.-]+):[:/]|.*(?<!file)://""")
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1


class DestinationExistsError(UsageError, FileExistsError):
    """Something is at the destination already."""


def resolve_destination(dest: PathLike, sources: Iterable[Store]) -> tuple[Path, str]:
    """The absolute path and how the user wrote it. Nothing is created."""
    typed = os.fsdecode(dest) if isinstance(dest, str | bytes | os.PathLike) else ""
    if not typed.strip() or "\0" in typed:
        raise UsageError(f"The destination must be the path of a new file or folder, not {dest!r}.")
    if _URL.match(typed):
        raise UsageError(
            "The destination is a URL. An export is written at many offsets and then renamed, "
            "which object storage cannot do. Export to a local or mounted disk, and upload that."
        )
    place = store_at(typed)
    path = Path(place.location)
    _require_absent(path, place.label)
    path = Path(os.path.realpath(path.parent), path.name)
    _require_absent(Path(os.path.normpath(path)), place.label)
    above = [folder for folder in path.parents if os.path.exists(folder)]
    for source in sources:
        if isinstance(source, LocalStore) and any(_same(folder, source.root) for folder in above):
            raise UsageError(
                f"{place.quoted()} is inside the checkpoint {source.quoted()}, which an export "
                "never changes. Choose a destination outside it."
            )
    if not above[0].is_dir():
        raise UsageError(f"Cannot create {place.quoted()}: {quoted(above[0])} is not a folder.")
    return path, place.label


def leftovers(path: Path) -> list[Path]:
    """The work folders of other exports to this path, which were killed or are still running."""
    return sorted(path.parent.glob(f"{glob.escape(_work_prefix(path))}*"))


@contextmanager
def work_folder(path: Path, label: str) -> Iterator[Path]:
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
        failure = StorageError(
            f"Could not write {quoted(label)}: {error.strerror or error}. Nothing was left there. "
            "Check the free space, quota and permissions of its disk, or choose another."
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


def publish(finished: Path, path: Path, label: str, sync: bool) -> None:
    """Give a file or a folder its name. With `sync`, its bytes reach the disk first."""
    if sync:
        for file in finished.rglob("*") if finished.is_dir() else [finished]:
            _flush(file)
    try:
        _rename_if_absent(finished, path)
    except OSError:
        _require_absent(path, label)
        raise
    for folder in (path, path.parent) if sync else ():
        with suppress(OSError):  # not every file system can flush a folder
            _flush(folder)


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


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_absent(path: Path, label: str) -> None:
    if os.path.lexists(path):
        what = "already exists" if os.path.exists(path) else "already exists, as a broken link"
        raise DestinationExistsError(
            f"{quoted(label)} {what}, and an export replaces nothing. Choose a new name, or "
            "remove it first."
        )


def _same(folder: Path, other: str) -> bool:
    return os.path.exists(other) and folder.samefile(other)


def _work_prefix(path: Path) -> str:
    return f".{path.name[:50]}.partial-"
