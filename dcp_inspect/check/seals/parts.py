"""The parts into which a seal cuts a file, and their CRCs. For `taking` and `comparing`."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np

from dcp_inspect.check.contents.sums import summed
from dcp_inspect.check.examination import Examination, Mask
from dcp_inspect.formats.index import UNKNOWN
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.checksums import Span


def part_ends(exam: Examination, name: str) -> Ints:
    """Where the parts of a file end, if each sound item is to be one."""
    size = exam.listing[name].size
    starts, ends = _extents(exam, exam.sound_in(name))
    edges = np.unique(np.concatenate([starts, ends, [size]]))
    return edges[(edges > 0) & (edges <= size)]


def part_crcs(
    exam: Examination, ends_by_file: Mapping[str, Ints], executor: Executor | None
) -> dict[str, Ints]:
    """Reads what the deep check has not. A part that is known to be damaged stays UNKNOWN."""
    crcs = {}
    unread: list[tuple[int, Span]] = []
    for name, ends in ends_by_file.items():
        starts = np.append(0, ends)[:-1]
        crcs[name], is_settled = _from_the_deep_check(exam, name, starts, ends)
        for part in np.flatnonzero(~is_settled).tolist():
            start, end = starts.item(part), ends.item(part)
            unread.append((part, Span(name, start, end - start)))
    found = summed(exam.store, [span for _, span in unread], "Summing", executor)
    for (part, span), crc in zip(unread, found, strict=True):
        crcs[span.file][part] = crc
    return crcs


def _from_the_deep_check(
    exam: Examination, name: str, starts: Ints, ends: Ints
) -> tuple[Ints, Mask]:
    """The CRCs of the parts that are items and were summed, and which parts need no reading."""
    crcs, is_settled = np.full(len(ends), UNKNOWN), np.zeros(len(ends), bool)
    rows = exam.rows_in(name)
    if not len(rows) or not len(ends):
        return crcs, is_settled
    item_starts, item_ends = _extents(exam, rows)
    parts = np.searchsorted(ends, item_ends).clip(max=len(ends) - 1)
    is_part = (starts[parts] == item_starts) & (ends[parts] == item_ends)
    is_damaged = is_part & exam.damaged[rows]
    is_summed = is_part & ~exam.damaged[rows] & (exam.crc[rows] != UNKNOWN)
    crcs[parts[is_summed]] = exam.crc[rows[is_summed]]
    is_settled[parts[is_summed | is_damaged]] = True
    return crcs, is_settled


def _extents(exam: Examination, rows: Ints) -> tuple[Ints, Ints]:
    return exam.start[rows], exam.start[rows] + exam.index.file_length[rows]
