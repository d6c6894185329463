"""Find the items of a data file without its metadata, for `rebuild`. They lie back to back."""

from __future__ import annotations

import re
from typing import NamedTuple

from dcp_inspect.formats.signatures import ZSTD, ZSTD_START
from dcp_inspect.formats.torchzip.zip_records import (
    END,
    END64,
    END64_MARK,
    END_MARK,
    ENDING_BYTES,
    LOCAL_HEADER_MARK,
)
from dcp_inspect.storage.store import Store

_FIRST_WINDOW, _LARGEST_WINDOW = 2**12, 2**22
_BLOCK_HEADER_BYTES, _REPEATED_BYTE_BLOCK = 3, 1


class FoundItem(NamedTuple):
    length: int
    transforms: tuple[str, ...]


class DataFile:
    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store = store
        self._name = name
        self.size = size
        self._window = b""  # the bytes that were read last
        self._window_start = 0

    def item_at(self, start: int, guess: int) -> FoundItem | None:
        """None if no whole item begins there. `guess` is the length that it had before."""
        if self._ends_archive(start, start + guess):
            return FoundItem(guess, ())
        magic = self._read(start, 4)
        if magic == ZSTD_START:
            end = self._frame_end(start)
            return FoundItem(end - start, (ZSTD,)) if end else None
        end = self._archive_end(start) if magic == LOCAL_HEADER_MARK else None
        return FoundItem(end - start, ()) if end else None

    def _ends_archive(self, start: int, end: int) -> bool:
        """A zip's last record says how long the zip is, so one inside a value is passed over."""
        if end - start < ENDING_BYTES or end > self.size:
            return False
        tail = self._read(end - ENDING_BYTES, ENDING_BYTES)
        if len(tail) < ENDING_BYTES or not tail.startswith(END_MARK, ENDING_BYTES - END.size):
            return False
        if tail.startswith(END64_MARK):
            directory_length, directory_start = END64.unpack_from(tail)[8:]
            ending = ENDING_BYTES
        else:
            directory_length, directory_start = END.unpack(tail[-END.size :])[5:7]
            ending = END.size
        return bool(directory_start + directory_length + ending == end - start)

    def _archive_end(self, start: int) -> int | None:
        """Searches ever larger windows for the zip's last record."""
        position, length = start, _FIRST_WINDOW
        while True:
            data = self._read(position, length)
            if len(data) < len(END_MARK):
                return None
            for mark in re.finditer(END_MARK, data):
                end = position + mark.start() + END.size
                if self._ends_archive(start, end):
                    return end
            # Windows overlap, in case the mark lies across their border.
            position += len(data) - len(END_MARK) + 1
            length = min(4 * length, _LARGEST_WINDOW)

    def _frame_end(self, start: int) -> int | None:
        """Each block of a zstd frame begins with its length, its kind, and whether it is last."""
        import zstandard

        head = self._read(start, 18)
        try:
            at = start + zstandard.frame_header_size(head)
            checksum = 4 if zstandard.get_frame_parameters(head).has_checksum else 0
        except zstandard.ZstdError:
            return None
        while True:
            header = int.from_bytes(self._read(at, _BLOCK_HEADER_BYTES), "little")
            if not header:
                return None
            is_last, kind, length = header & 1, header >> 1 & 3, header >> 3
            at += _BLOCK_HEADER_BYTES + (1 if kind == _REPEATED_BYTE_BLOCK else length)
            if is_last:
                return at + checksum if at + checksum <= self.size else None

    def _read(self, start: int, length: int) -> bytes:
        """Reads ahead, since the next item is usually near."""
        length = max(0, min(length, self.size - start))
        if length and not 0 <= start - self._window_start <= len(self._window) - length:
            ahead = min(max(length, self._store.gap_bytes), self.size - start)
            self._window, self._window_start = self._store.read(self._name, start, ahead), start
        at = start - self._window_start
        return self._window[at : at + length]
