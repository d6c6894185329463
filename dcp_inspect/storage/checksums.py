"""The CRC-32 of byte ranges. A long range is read in pieces, by several workers."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from dcp_inspect.errors import StorageError
from dcp_inspect.storage.crc import joined_crc
from dcp_inspect.storage.store import BLOCK_BYTES, Store
from dcp_inspect.tasks import batched_by_weight, run_tasks

PIECE_BYTES = 64 * 2**20
# A local block should still be in the processor's cache when it is summed.
_LOCAL_BLOCK_BYTES = 2**20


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
    for answers in run_tasks(_sum_pieces, tasks, _task_bytes, executor, advance):
        for number, crc, length in answers:
            crcs[number] = joined_crc(crcs[number], crc, length)
    return crcs


def _pieces(span: Span) -> Iterator[Span]:
    for at in range(0, span.length, PIECE_BYTES):
        yield Span(span.file, span.start + at, min(PIECE_BYTES, span.length - at))


def _task_bytes(task: tuple[Store, list[tuple[int, Span]]]) -> int:
    return sum(piece.length for _, piece in task[1])


def _sum_pieces(task: tuple[Store, list[tuple[int, Span]]]) -> list[tuple[int, int, int]]:
    store, pieces = task
    block = BLOCK_BYTES if store.is_remote else _LOCAL_BLOCK_BYTES
    buffer = memoryview(bytearray(min(block, _task_bytes(task))))
    return [(number, _sum(store, piece, buffer), piece.length) for number, piece in pieces]


def _sum(store: Store, span: Span, buffer: memoryview) -> int:
    crc = 0
    for at in range(0, span.length, len(buffer)):
        block = buffer[: span.length - at]
        if store.read_into(span.file, span.start + at, block) != len(block):
            raise StorageError(
                f"{store.quoted(span.file)} became shorter while it was being checked. Wait for "
                "the save or the copy to end, and check again."
            )
        crc = zlib.crc32(block, crc)
    return crc
