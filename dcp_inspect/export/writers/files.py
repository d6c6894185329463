"""Write at given offsets into an export's files. The main process and the workers each do."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

_MOST_OPEN = 16


class OpenFiles:
    """Writes into files that exist. It creates none, so a late worker leaves nothing behind."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = folder
        self._descriptors: dict[str, int] = {}

    def write(self, file: str, start: int, data: bytes | memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor(file), memoryview(data)[done:], start + done)

    def allocate(self, file: str, nbytes: int) -> None:
        """Writing is quicker into space that the file has already. It does not matter if it fails.

        `os.posix_fallocate` would write to every block where a file system lacks the call.
        """
        fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)
        if fallocate:
            fallocate(self._descriptor(file), 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))

    def close(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)
        self._descriptors.clear()

    def _descriptor(self, file: str) -> int:
        if file not in self._descriptors:
            if len(self._descriptors) == _MOST_OPEN:
                self.close()
            self._descriptors[file] = os.open(f"{self._folder}/{file}", os.O_WRONLY)
        return self._descriptors[file]
