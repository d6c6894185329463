"""Find the items of a data file without its metadata. They lie back to back."""

from __future__ import annotations

from typing import NamedTuple

from dcp_inspect.formats.signatures import ZSTD, ZSTD_START
from dcp_inspect.formats.torchzip.archive import END, END64, END64_LOCATOR
from dcp_inspect.storage.store import Store

_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ENDING_BYTES = END64.size + END64_LOCATOR.size + END.size
_LARGEST_WINDOW = 2**22


class FoundItem(NamedTuple):
    length: int
    transforms: tuple[str, ...]


class DataFile:
    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self.size = store, name, size
        self._window, self._window_start = b"", 0

    def item_at(self, start: int, guess: int) -> FoundItem | None:
        """None if no whole item begins there. `guess` is the length that it had before."""
        if self._ends_archive(start, start + guess):
            return FoundItem(guess, ())
        magic = self._read(start, 4)
        if magic == ZSTD_START:
            end = self._frame_end(start)
            return FoundItem(end - start, (ZSTD,)) if end else None
        end = self._archive_end(start) if magic == _ZIP_START else None
        return FoundItem(end - start, ()) if end else None

    def _ends_archive(self, start: int, end: int) -> bool:
        """A zip's last record says how long the zip is, so one inside a value is passed over."""
        if end - start < _ENDING_BYTES or end > self.size:
            return False
        tail = self._read(end - _ENDING_BYTES, _ENDING_BYTES)
        if len(tail) < _ENDING_BYTES or not tail.startswith(_ZIP_END, _ENDING_BYTES - END.size):
            return False
        if tail.startswith(b"PK\x06\x06"):
            return bool(sum(END64.unpack_from(tail)[8:]) == end - start - _ENDING_BYTES)
        return bool(sum(END.unpack(tail[-END.size :])[5:7]) == end - start - END.size)

    def _archive_end(self, start: int) -> int | None:
        at, length = start, 4096
        while len(data := self._read(at, length)) >= len(_ZIP_END):
            found = -1
            while (found := data.find(_ZIP_END, found + 1)) >= 0:
                if self._ends_archive(start, at + found + END.size):
                    return at + found + END.size
            at, length = at + len(data) - len(_ZIP_END) + 1, min(4 * length, _LARGEST_WINDOW)
        return None

    def _frame_end(self, start: int) -> int | None:
        """Each block of a zstd frame begins with its length, its kind, and whether it is last."""
        import zstandard

        head = self._read(start, 18)
        try:
            at = start + zstandard.frame_header_size(head)
            checksum = 4 * zstandard.get_frame_parameters(head).has_checksum
        except zstandard.ZstdError:
            return None
        while header := int.from_bytes(self._read(at, 3), "little"):
            is_one_repeated_byte = header >> 1 & 3 == 1
            at += 3 + (1 if is_one_repeated_byte else header >> 3)
            if header & 1:
                return at + checksum if at + checksum <= self.size else None
        return None

    def _read(self, start: int, length: int) -> bytes:
        """Reads ahead, since the next item is usually near."""
        length = max(0, min(length, self.size - start))
        if length and not 0 <= start - self._window_start <= len(self._window) - length:
            ahead = min(max(length, self._store.gap_bytes), self.size - start)
            self._window, self._window_start = self._store.read(self._name, start, ahead), start
        at = start - self._window_start
        return self._window[at : at + length]
