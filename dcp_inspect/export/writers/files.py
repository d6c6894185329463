"""Write at given offsets into an export's files. The main process and the workers each do."""

from __future__ import annotations

import os
from pathlib import Path

from dcp_inspect.writing import disks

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
        disks.allocate(self._descriptor(file), nbytes, keep_size=False)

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
