"""The system calls that make writing to a disk last, or make it quicker.

The last two exist only on Linux, and it does not matter if a file system refuses them.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_FALLOC_FL_KEEP_SIZE = 1
_SYNC_FILE_RANGE_WRITE = 2
_LIBC = ctypes.CDLL(None)


def flush_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_folder(path: Path) -> None:
    """Make its entries last through a power cut."""
    with suppress(OSError):  # not every file system can
        flush_file(path)


def allocate(descriptor: int, nbytes: int, keep_size: bool) -> None:
    """Writing is quicker into space that the file has already.

    `os.posix_fallocate` would write to every block where a file system lacks the call.
    """
    if hasattr(_LIBC, "fallocate64"):
        mode = _FALLOC_FL_KEEP_SIZE if keep_size else 0
        _LIBC.fallocate64(descriptor, mode, ctypes.c_int64(0), ctypes.c_int64(nbytes))


def start_write_back(descriptor: int, start: int, length: int) -> None:
    """Let the disk work while we do, so that the closing fsync has little left to wait for."""
    if hasattr(_LIBC, "sync_file_range"):
        place = ctypes.c_int64(start), ctypes.c_int64(length)
        _LIBC.sync_file_range(descriptor, *place, _SYNC_FILE_RANGE_WRITE)
