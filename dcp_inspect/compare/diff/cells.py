"""Cut a pair of tensors into cells: boxes whose borders no chunk of either one crosses.

A cell is the least that can be compared while reading each chunk once and verifying its CRC.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dcp_inspect.formats.index import Item
from dcp_inspect.geometry.boxes import Box, Boxes, Ints
from dcp_inspect.values.tensors import Assembly

Copies = tuple[Item, ...]


class Cell(NamedTuple):
    box: Box
    a: tuple[Copies, ...]
    b: tuple[Copies, ...]

    @property
    def key(self) -> str:
        """As the first checkpoint has it."""
        return self.a[0][0].key

    @property
    def stored_bytes(self) -> int:
        return sum(item.file_length for copies in (*self.a, *self.b) for item in copies)

    def rounds(self) -> Iterator[tuple[list[Item], list[Item]]]:
        """One copy of each chunk. Replicas can differ, so they take turns in the order of ranks."""
        for turn in range(max(map(len, (*self.a, *self.b)))):
            yield _copies_in_turn(self.a, turn), _copies_in_turn(self.b, turn)


def _copies_in_turn(chunks: tuple[Copies, ...], turn: int) -> list[Item]:
    return [copies[min(turn, len(copies) - 1)] for copies in chunks]


def cells(a: Assembly, b: Assembly) -> list[Cell]:
    """Both are plans to read a whole tensor of the same shape."""
    if [piece.part for piece in a.pieces] == [piece.part for piece in b.pieces]:
        pairs = zip(a.pieces, b.pieces, strict=True)
        return [Cell(left.part, (left.copies,), (right.copies,)) for left, right in pairs]
    pieces = (*a.pieces, *b.pieces)
    boxes = Boxes.of((piece.part for piece in pieces), len(a.shape))
    ends = boxes.ends
    bands = np.stack([_bands(boxes.offsets[:, d], ends[:, d]) for d in range(boxes.ndim)], axis=1)
    members: dict[tuple[int, ...], list[int]] = {}
    for row, band in enumerate(bands.tolist()):
        members.setdefault(tuple(band), []).append(row)
    found = []
    for rows in members.values():
        low, high = boxes.offsets[rows].min(axis=0), ends[rows].max(axis=0)
        left = tuple(pieces[row].copies for row in rows if row < len(a.pieces))
        right = tuple(pieces[row].copies for row in rows if row >= len(a.pieces))
        found.append(Cell((tuple(low.tolist()), tuple((high - low).tolist())), left, right))
    return found


def _bands(starts: Ints, ends: Ints) -> Ints:
    """Number the intervals, so that those which overlap, directly or not, share a number."""
    order = np.argsort(starts, kind="stable")
    opens_band = starts[order][1:] >= np.maximum.accumulate(ends[order])[:-1]
    bands = np.zeros(len(starts), np.int64)
    bands[order[1:]] = np.cumsum(opens_band)
    return bands
