"""Damage to whole files."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from dcp_inspect.check.seal_file import NAME as SEAL
from dcp_inspect.errors import UsageError
from dcp_inspect.formats import names
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.testing._copies import Source, copied, edited, file_in, folder_of, set_time
from dcp_inspect.wording import quoted

_HOUR_NS = 3600 * 10**9


def delete_file(source: Source, dest: PathLike, file: str) -> Path:
    """Without one file. Deleting ".metadata" gives what `cp dir/*` does."""
    with copied(source, dest) as folder:
        file_in(folder, file).unlink()
    return folder


def truncate_file(source: Source, dest: PathLike, file: str, size: int | None = None) -> Path:
    """With a file cut to `size` bytes, or else to half."""
    with copied(source, dest) as folder, edited(folder, file) as stream:
        length = stream.seek(0, 2)
        size = length // 2 if size is None else size
        _require_within(file, size, length)
        stream.truncate(size)
    return folder


def zero_bytes(source: Source, dest: PathLike, file: str, start: int, length: int = 4096) -> Path:
    """With a run of a file's bytes zeroed, as by a lost disk block. The file does not grow."""
    with copied(source, dest) as folder, edited(folder, file) as stream:
        size = stream.seek(0, 2)
        _require_within(file, start, size)
        stream.seek(start)
        stream.write(bytes(min(length, size - start)))
    return folder


def lfs_pointers(source: Source, dest: PathLike, files: Iterable[str] | None = None) -> Path:
    """As cloned without Git LFS: `files`, or else all data files, are pointers."""
    with copied(source, dest) as folder:
        data = (p.name for p in folder.iterdir() if names.is_data(p.name) and p.stat().st_size)
        for name in [files] if isinstance(files, str) else list(data if files is None else files):
            with edited(folder, name) as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
                pointer = f"oid sha256:{digest}\nsize {stream.tell()}\n"
                stream.seek(0)
                stream.write(b"version https://git-lfs.github.com/spec/v1\n" + pointer.encode())
                stream.truncate()
    return folder


def unfinished_metadata(source: Source, dest: PathLike) -> Path:
    """As if the save was killed in its last step: there is only `.metadata.tmp`."""
    with copied(source, dest) as folder:
        file_in(folder, names.METADATA).rename(folder / f"{names.METADATA}.tmp")
    return folder


def keep_ranks(source: Source, dest: PathLike, ranks: Collection[int]) -> Path:
    """As on one node's own disk: without the files that the other ranks wrote."""
    with copied(source, dest) as folder:
        for path in list(folder.iterdir()):
            if names.writing_rank(path.name) not in (None, *ranks):
                path.unlink()
    return folder


def swap_files(source: Source, dest: PathLike, first: str, second: str) -> Path:
    """With two files under each other's names."""
    with copied(source, dest) as folder:
        for name, other in ((first, second), (second, first)):
            _replace(folder, name, file_in(folder_of(source), other))
    return folder


def take_file(source: Source, dest: PathLike, file: str, other: Source) -> Path:
    """With one file from the checkpoint `other`, such as another step. No date gives it away."""
    with copied(source, dest) as folder:
        _replace(folder, file, file_in(folder_of(other), file))
    return folder


def overwrite(
    source: Source, dest: PathLike, newer: Source, *, killed_after: Collection[int] | None = None
) -> Path:
    """As if `newer` had been saved into the same folder an hour later.

    Files that it does not replace stay. With `killed_after`, only those ranks wrote their data,
    and no metadata was written.
    """
    with copied(source, dest) as folder:
        later = max((path.stat().st_mtime_ns for path in folder.iterdir()), default=0) + _HOUR_NS
        for path in filter(Path.is_file, folder_of(newer).iterdir()):
            is_data = names.is_data(path.name)
            reached = killed_after is None or (
                is_data and names.writing_rank(path.name) in killed_after
            )
            if reached and path.name != SEAL:
                shutil.copyfile(path, folder / path.name)
                set_time(folder / path.name, later if is_data else later + 10**9)
    return folder


def _replace(folder: Path, name: str, replacement: Path) -> None:
    with edited(folder, name) as stream, replacement.open("rb") as other:
        shutil.copyfileobj(other, stream)
        stream.truncate()


def _require_within(file: str, position: int, size: int) -> None:
    if not 0 <= position < size:
        raise UsageError(f"{quoted(file)} has {size:,} bytes, so byte {position:,} is not in it.")
