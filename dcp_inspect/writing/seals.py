"""Write a seal, and take the sums for one while a file is being written.

`check` seals a finished checkpoint with `write_seal`. `SealingWriter` writes through a
`SummedFile`, so that it need not read anything back.
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from dcp_inspect.errors import StorageError, UsageError
from dcp_inspect.formats import seal_file
from dcp_inspect.formats.seal_file import Seal, SealedFile, Statistics
from dcp_inspect.storage.checksums import crc32, sample_crc, sample_windows
from dcp_inspect.storage.store import LocalStore, Store
from dcp_inspect.writing.folders import Write, folder_of

_PACKAGE = Path(__file__).parents[1]


def require_writable(store: Store) -> None:
    """Refuse before the checkpoint is read, which may take hours."""
    if store.is_remote:
        return
    if not isinstance(store, LocalStore):
        raise UsageError("A state dict has no folder to seal. Export it, and seal the export.")
    if Path(store.location).resolve().is_relative_to(_PACKAGE.resolve()):
        raise UsageError(
            "The sample is part of the installed package, so it cannot be sealed. Seal a copy: "
            "di.open(di.testing.copy(di.sample(), 'my_sample')).seal()."
        )
    if os.path.isdir(store.location) and not os.access(store.location, os.W_OK):
        raise StorageError(
            f"Could not write {store.quoted(seal_file.NAME)}: the folder is read-only. A seal "
            "lives in the checkpoint's own folder, so seal it as a user who may write there, or "
            "seal a copy."
        )


def write_seal(store: Store, seal: Seal) -> None:
    """It appears whole or not at all, and takes the place of any other seal there."""
    folder = folder_of(store)
    folder.replace(seal_file.NAME, seal_file.encode(seal))
    for name in folder.files():
        if seal_file.is_seal(name) and name != seal_file.NAME:
            folder.remove(name)


def seal_entry(role: str, data: bytes) -> SealedFile:
    """The entry of a file that is at hand as a whole."""
    sample = b"".join(data[start : start + length] for start, length in sample_windows(len(data)))
    return SealedFile(role, crc32(sample), np.array([len(data)]), np.array([crc32(data)]))


class SummedFile:
    """Passes bytes on to a file, and keeps what its entry in the seal needs.

    The caller says where each part ends, and its CRC, which it has to take for the zip anyway. The
    windows of the sample depend on the file's size, so that is announced as `expected_size`.
    """

    def __init__(self, write: Write, expected_size: int) -> None:
        self._write = write
        self.size = 0
        self._ends: list[int] = []
        self._crcs: list[int] = []
        self._expected_size = expected_size
        self._windows_ahead = sample_windows(expected_size)[::-1]
        self._sample = 0

    def write(self, data: bytes | memoryview) -> None:
        self._write(data)
        start, self.size = self.size, self.size + len(data)
        # Sum what these bytes share with the sample's windows. The next window is the list's last.
        while self._windows_ahead and self._windows_ahead[-1][0] < self.size:
            window_start, length = self._windows_ahead[-1]
            window_end = window_start + length
            shared = data[max(window_start - start, 0) : window_end - start]
            self._sample = crc32(shared, self._sample)
            if window_end > self.size:
                break
            self._windows_ahead.pop()

    def end_part(self, crc: int) -> None:
        """If nothing was written since the last part ended, there is no new one."""
        if self.size > (self._ends[-1] if self._ends else 0):
            self._ends.append(self.size)
            self._crcs.append(crc)

    @property
    def part_count(self) -> int:
        return len(self._ends)

    def sealed(self, store: Store, name: str, role: str, statistics: Statistics) -> SealedFile:
        """Once the file is closed. If its size was a surprise, the sample's 16 kB are read back."""
        sample = self._sample
        if self.size != self._expected_size:
            sample = sample_crc(store, name, self.size)
        return SealedFile(role, sample, np.array(self._ends), np.array(self._crcs), statistics)
