"""Complete the checksums of storages that the units of a scan read only in part.

`scan` calls `wrong_checksums` once its units have run. What they summed is joined, and only the
bytes that none of them read are read now.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from dcp_inspect.errors import DamageError
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.progress import progress
from dcp_inspect.storage.checksums import PartialCrc, Span, span_crcs
from dcp_inspect.storage.store import FileInfo, Store

_PIECE_BYTES = 4 * 2**20

WrongCrcs = dict[tuple[Store, Span], int]
"""The storages that do not have the CRC that they must, with the one that they have."""


class OpenChecksum(NamedTuple):
    """A storage that was only partly read. Other tasks may have read the rest."""

    store: Store
    item: Item
    span: Span
    recorded: int
    summed: PartialCrc
    wrong_crc: Callable[[ItemBytes, int, int], DamageError]
    listed: FileInfo | None


def wrong_checksums(checksums: Iterable[OpenChecksum], executor: Executor | None) -> WrongCrcs:
    by_store: dict[Store, dict[Span, OpenChecksum]] = {}
    for checksum in checksums:
        storages = by_store.setdefault(checksum.store, {})
        if checksum.span in storages:
            storages[checksum.span].summed.runs += checksum.summed.runs
        else:
            storages[checksum.span] = checksum
    wrong: WrongCrcs = {}
    for store, storages in by_store.items():
        wrong |= _complete(store, list(storages.values()), executor)
    return wrong


def first_fault(checksums: Iterable[OpenChecksum], wrong: WrongCrcs) -> DamageError | None:
    for checksum in checksums:
        found = wrong.get((checksum.store, checksum.span))
        if found is not None:
            stored = ItemBytes(checksum.store, checksum.item)
            return checksum.wrong_crc(stored, found, checksum.recorded)
    return None


def _complete(store: Store, checksums: list[OpenChecksum], executor: Executor | None) -> WrongCrcs:
    gaps, known, unknown = {}, {}, []
    for checksum in checksums:
        span = checksum.span
        gaps[span] = list(_unread_pieces(span, checksum.summed))
        known[span] = _sound_pieces(store, checksum.listed, span, checksum.recorded)
        unknown += [gap for gap in gaps[span] if gap not in known[span]]
    with progress("Verifying", sum(gap.length for gap in unknown)) as advance:
        read = dict(zip(unknown, span_crcs(store, unknown, executor, advance), strict=True))
    wrong = {}
    for checksum in checksums:
        span = checksum.span
        crcs = {gap: read[gap] if gap in read else known[span][gap] for gap in gaps[span]}
        rest = [(gap.start - span.start, gap.length, crc) for gap, crc in crcs.items()]
        whole_crc = checksum.summed.completed(rest)
        if whole_crc == checksum.recorded:
            known[span] |= {gap: crc for gap, crc in crcs.items() if gap.length == _PIECE_BYTES}
        else:
            wrong[store, span] = whole_crc
    return wrong


def _unread_pieces(storage: Span, summed: PartialCrc) -> Iterator[Span]:
    """The gaps, cut at multiples of `_PIECE_BYTES`, so that a later scan meets the same pieces."""
    for start, length in summed.gaps():
        end = start + length
        first_cut = (start // _PIECE_BYTES + 1) * _PIECE_BYTES
        for first, last in pairwise([start, *range(first_cut, end, _PIECE_BYTES), end]):
            yield Span(storage.file, storage.start + first, last - first)


@lru_cache(maxsize=4096)
def _sound_pieces(
    store: Store, listed: FileInfo | None, storage: Span, recorded: int
) -> dict[Span, int]:
    """The CRCs of pieces that once added up to the recorded one, and so stand in for their bytes.

    The caller fills it. Without it, each tensor of a large shared storage would cost a read of all
    of that storage.
    """
    return {}
