"""Files that are in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dcp_inspect.storage.store import FileInfo, Listing, Range, Store


@dataclass(frozen=True, eq=False)
class MemoryStore(Store):
    """`sizes` lists files as longer than the bytes that are here, where the rest is never read."""

    files: Mapping[str, bytes]
    label: str = "<memory>"
    sizes: Mapping[str, int] = field(default_factory=dict)
    root: str = ""
    gap_bytes: int = 64

    def list(self) -> Listing:
        sizes = {name: len(data) for name, data in self.files.items()} | dict(self.sizes)
        return Listing({name: FileInfo(size, None) for name, size in sizes.items()}, [])

    def changed(self, files: Mapping[str, FileInfo | None]) -> Sequence[str]:
        return []

    def child(self, name: str) -> Store:
        return MemoryStore({}, self.join(name))

    def parent(self) -> tuple[Store, str]:
        return MemoryStore({}, self.label), self.label

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]:
        self._require_inside(name)
        if name not in self.files:
            raise self._missing(name)
        return [self.files[name][start : start + length] for start, length in ranges]

    def read_into(self, name: str, start: int, buffer: memoryview) -> int:
        data = self.read(name, start, len(buffer))
        buffer[: len(data)] = data
        return len(data)
