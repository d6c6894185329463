"""CRC-32s of bytes that are read in any order, and by several workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from zlib_ng import zlib_ng

from dcp_inspect.errors import ChangedError
from dcp_inspect.storage.read_ahead import ExpectedRead, run_reading_tasks
from dcp_inspect.storage.store import Range, Store, files_kept_open
from dcp_inspect.tasks import batched_by_weight

PIECE_BYTES = 64 * 2**20
SUMMED_BYTES = 2**20
"""The least read of bytes that are only summed. With smaller ones, threads wait for each other."""

crc32: Callable[..., int] = zlib_ng.crc32
joined_crc: Callable[[int, int, int], int] = zlib_ng.crc32_combine
"""The CRC of two stretches in a row, from the CRC of each and the length of the second."""

_CRC_PERIOD = 2**32 - 1
"""Shifting a CRC-32 by this many bytes gives the same CRC again."""
_SAMPLE_WINDOWS, _SAMPLE_WINDOW_BYTES = 16, 1024


def middle_crc(whole: int, head: int, middle_length: int, tail: int, tail_length: int) -> int:
    """The CRC of the middle one of three stretches, from those of the other two and of all three.

    `joined_crc(a, b, n)` is `a`, shifted by `n` bytes, XOR `b`. Both steps can be undone.
    """
    head_and_middle = joined_crc(whole ^ tail, 0, -tail_length % _CRC_PERIOD)
    return head_and_middle ^ joined_crc(head, 0, middle_length)


def sample_windows(size: int) -> list[Range]:
    """Windows spread evenly over a file, or all of a small one. They do not overlap."""
    if size <= _SAMPLE_WINDOWS * _SAMPLE_WINDOW_BYTES:
        return [(0, size)]
    last_start = size - _SAMPLE_WINDOW_BYTES
    starts = [last_start * window // (_SAMPLE_WINDOWS - 1) for window in range(_SAMPLE_WINDOWS)]
    return [(start, _SAMPLE_WINDOW_BYTES) for start in starts]


def sample_crc(store: Store, name: str, size: int) -> int:
    """The CRC-32 of a file's `sample_windows`, which tells files apart cheaply."""
    return crc32(b"".join(store.read_ranges(name, sample_windows(size))))


@dataclass
class PartialCrc:
    """Of `length` bytes, as far as they were read: the start, end and CRC of each run of reads."""

    length: int
    runs: list[tuple[int, int, int]] = field(default_factory=list)

    def add(self, start: int, data: bytes | memoryview) -> None:
        continues = self.runs and self.runs[-1][1] == start
        first, _, crc = self.runs.pop() if continues else (start, start, 0)
        self.runs.append((first, start + len(data), crc32(data, crc)))

    @property
    def is_complete(self) -> bool:
        return bool(self.runs) and self.runs[-1][:2] == (0, self.length)

    def gaps(self) -> list[Range]:
        """What is still to be read. Of runs that overlap, one is kept."""
        gaps, kept, reach = [], [], 0
        for run in sorted(self.runs, key=lambda run: (run[0], -run[1])):
            if run[0] >= reach:
                gaps.append((reach, run[0] - reach))
                kept.append(run)
                reach = run[1]
        self.runs = kept
        return [gap for gap in (*gaps, (reach, self.length - reach)) if gap[1]]

    def completed(self, rest: Iterable[tuple[int, int, int]]) -> int:
        """The whole CRC, given the start, length and CRC of pieces that fill the `gaps`."""
        filled = [(start, start + length, crc) for start, length, crc in rest]
        whole = 0
        for start, end, crc in sorted(self.runs + filled):
            whole = joined_crc(whole, crc, end - start)
        return whole


class Span(NamedTuple):
    file: str
    start: int
    length: int


def span_crcs(
    store: Store, spans: Sequence[Span], executor: Executor | None, advance: Callable[[int], None]
) -> list[int]:
    pieces = ((number, piece) for number, span in enumerate(spans) for piece in _pieces(span))
    batches = batched_by_weight(pieces, lambda numbered: numbered[1].length, PIECE_BYTES)
    tasks = ((store, batch) for batch in batches)
    crcs = [0] * len(spans)
    for answers in run_reading_tasks(_sum_pieces, tasks, _task_bytes, _reads, executor, advance):
        for number, crc, length in answers:
            crcs[number] = joined_crc(crcs[number], crc, length)
    return crcs


def _pieces(span: Span) -> Iterator[Span]:
    for at in range(0, span.length, PIECE_BYTES):
        yield Span(span.file, span.start + at, min(PIECE_BYTES, span.length - at))


def _task_bytes(task: tuple[Store, list[tuple[int, Span]]]) -> int:
    return sum(piece.length for _, piece in task[1])


def _reads(task: tuple[Store, list[tuple[int, Span]]]) -> list[ExpectedRead]:
    store, pieces = task
    return [ExpectedRead(store, *piece) for _, piece in pieces]


def _sum_pieces(task: tuple[Store, list[tuple[int, Span]]]) -> list[tuple[int, int, int]]:
    store, pieces = task
    buffer = memoryview(bytearray(min(max(store.block_bytes, SUMMED_BYTES), _task_bytes(task))))
    with files_kept_open():
        return [(number, _sum(store, piece, buffer), piece.length) for number, piece in pieces]


def _sum(store: Store, span: Span, buffer: memoryview) -> int:
    crc = 0
    for at in range(0, span.length, len(buffer)):
        block = buffer[: span.length - at]
        if store.read_into(span.file, span.start + at, block) != len(block):
            raise ChangedError(
                f"{store.quoted(span.file)} became shorter while it was being read. Wait for "
                "the save or the copy to end, and open it again."
            )
        crc = crc32(block, crc)
    return crc
