"""Cut a tensor into bands of rows, and say where each band's values go.

No stored chunk reaches across a band's edge, so one task reads all of a chunk and can verify it.
Within any row-major box of the output, a band's values are one stretch of bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Box, Boxes, Ints, intersect
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.tensors import Assembly, Piece

SMALL_BAND_BYTES = 8 * 2**20


@dataclass(frozen=True, eq=False)
class Targets:
    """Boxes that tile a tensor, each to be written row-major at `starts` in `files`."""

    boxes: Boxes
    files: Sequence[str]
    starts: Ints

    @staticmethod
    def whole(shape: Sequence[int], file: str, start: int) -> Targets:
        return Targets(Boxes.whole(shape), [file], np.array([start], np.int64))


class Stretch(NamedTuple):
    """The part of a band that lies in one target."""

    target: int
    box: Box
    file: str
    start: int


@dataclass(frozen=True)
class Band:
    """Boxes are in the coordinates of the whole tensor."""

    key: str
    stored_dtype: str
    dtype: str
    box: Box
    pieces: tuple[Piece, ...]
    stretches: tuple[Stretch, ...]

    @property
    def weight(self) -> int:
        """The most that its items, its values or its output take."""
        width = max(item_size(self.stored_dtype), item_size(self.dtype))
        return _weight(self.pieces, width)


def bands(assembly: Assembly, dtype: str, targets: Targets) -> Iterator[Band]:
    """`assembly` is of a whole tensor."""
    if not assembly.pieces:
        return
    width = max(item_size(assembly.dtype), item_size(dtype))
    merged = batched_by_weight(
        _rows(assembly.pieces), lambda row: _weight(row, width), SMALL_BAND_BYTES
    )
    groups = [tuple(piece for row in rows for piece in row) for rows in merged]
    boxes = [_bounds(group, assembly.shape) for group in groups]
    stretches: list[list[Stretch]] = [[] for _ in groups]
    owners, rows, parts = intersect(Boxes.of(boxes, len(assembly.shape)), targets.boxes)
    for band, target, part in zip(owners.tolist(), rows.tolist(), parts, strict=True):
        rows_above = part[0][0] - targets.boxes.offsets.item(target, 0) if part[0] else 0
        start = targets.starts.item(target) + rows_above * prod(part[1][1:]) * item_size(dtype)
        stretches[band].append(Stretch(target, part, targets.files[target], start))
    for box, group, found in zip(boxes, groups, stretches, strict=True):
        yield Band(assembly.key, assembly.dtype, dtype, box, group, tuple(found))


def _rows(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """The smallest groups of pieces that share no row with another group. They come sorted."""
    group: list[Piece] = []
    reach = 0
    for piece in pieces:
        start, end = _row_range(piece)
        if group and start >= reach:
            yield group
            group = []
        group.append(piece)
        reach = max(reach, end)
    yield group


def _row_range(piece: Piece) -> tuple[int, int]:
    offsets, sizes = piece.part
    return (offsets[0], offsets[0] + sizes[0]) if offsets else (0, 1)


def _bounds(pieces: Sequence[Piece], shape: tuple[int, ...]) -> Box:
    if not shape:
        return (), ()
    start, end = _row_range(pieces[0])[0], max(_row_range(piece)[1] for piece in pieces)
    return (start, *[0] * (len(shape) - 1)), (end - start, *shape[1:])


def _weight(pieces: Sequence[Piece], width: int) -> int:
    return sum(max(prod(piece.part[1]) * width, piece.copies[0].file_length) for piece in pieces)
