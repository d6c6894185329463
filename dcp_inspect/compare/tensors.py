"""Compare two tensor sources of one shape, cell by cell, whatever their layouts.

A cell is a box that no shard of either tensor reaches across, so each is a unit of work that reads
nothing twice. `diff` runs `compare_cell` on them, and `di.scan` asks for `unchanged_tensors`.
Where ranks stored different copies, those are compared in *turns*, as `copies.py` explains.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple

from dcp_inspect.compare import copies, numbers
from dcp_inspect.compare.delta import (
    NO_DELTA,
    Delta,
    Tolerance,
    compare_piece,
    of_equals,
    same_bytes,
)
from dcp_inspect.errors import UNREADABLE
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, clip, intersect, slabs
from dcp_inspect.geometry.selection import Selection, moved, slices_from
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, cells, scan
from dcp_inspect.values.source import Source, row_major_slabs

_FIRST_FEW = 1024
_LARGE_BYTES = 2**20


class Cell(NamedTuple):
    """Where a unit's two sources lie within the tensor `key`."""

    key: str
    origin: numbers.Position
    tolerance: Tolerance = Tolerance()


class Mismatch(NamedTuple):
    """A box where a shard of each tensor overlap, and differ."""

    box: Box
    differing: int
    max_abs: float
    first: numbers.Position | None


class Turn(NamedTuple):
    """What comparing one copy of each side gave. A cell has one, unless its copies differ."""

    delta: Delta
    mismatches: list[Mismatch]


def cell_units(
    key: str,
    a: Source,
    b: Source,
    tolerance: Tolerance = Tolerance(),  # noqa: B008
) -> list[Unit[Source, Cell]]:
    boxes = cells([a, b])
    parts = zip(a.split(boxes), b.split(boxes), boxes, strict=True)
    return [Unit(pair, Cell(key, origin, tolerance)) for *pair, (origin, _) in parts]


def compare_cell(unit: Unit[Source, Cell], reading: Reading) -> list[Turn]:
    """The result of each turn, or none at all for a large cell that has the same bytes twice.

    Such a cell needs no arithmetic unless the rest of its tensor differs. See `equal_part`.
    """
    a, b = unit.inputs
    if a.nbytes >= _LARGE_BYTES and a.is_copy_of(b, reading):
        return []
    with numbers.arithmetic():
        turns = copies.turns(unit.inputs, reading)
        return [_compare_turn(left, right, unit.detail, reading) for left, right in turns]


def equal_part(unit: Unit[Source, Cell], reading: Reading) -> Delta:
    """What a cell of the same bytes adds to the norms of a tensor that differs elsewhere."""
    total, source = NO_DELTA, unit.inputs[0]
    with numbers.arithmetic():
        for _, raw in numbers.pieces(source, unit.detail.key, reading):
            total = total.plus(of_equals(numbers.decode(raw.ravel("K"), source.dtype)))
    return total


def _compare_turn(a: Source, b: Source, cell: Cell, reading: Reading) -> Turn:
    by_overlap: dict[Box, Delta] = {}
    tilings = a.boxes, b.boxes
    is_simple = len(tilings[0]) == len(tilings[1]) == 1
    for slab, raws in side_by_side(a, b, reading):
        # Rows against columns make a great many overlaps, which matter only if they differ.
        as_one = is_simple or (a.dtype == b.dtype and same_bytes(*raws))
        overlaps = [(a.whole, slab)] if as_one else _overlaps(tilings, slab)
        for overlap, part in overlaps:
            for box, (left, right) in flat_pieces(slab, raws, part, cell.origin):
                delta = compare_piece((left, right), (a.dtype, b.dtype), box, cell.tolerance)
                by_overlap[overlap] = by_overlap.get(overlap, NO_DELTA).plus(delta)
    total, mismatches = NO_DELTA, []
    for (offsets, sizes), delta in by_overlap.items():
        total = total.plus(delta)
        if delta.differing:
            box = moved(cell.origin, offsets), sizes
            mismatches.append(Mismatch(box, delta.differing, delta.max_abs, delta.first))
    return Turn(total, mismatches)


def side_by_side(a: Source, b: Source, reading: Reading) -> Iterator[tuple[Box, list[Raw]]]:
    """Row-major slabs meet each row-major shard in consecutive bytes, so nothing is read twice."""
    for slab in row_major_slabs([a, b]):
        yield slab, [a.read(slab, reading), b.read(slab, reading)]


def flat_pieces(
    slab: Box, raws: Sequence[Raw], part: Box, origin: numbers.Position
) -> Iterator[tuple[Box, list[Raw]]]:
    """A part of a slab's arrays in pieces fit for arithmetic, each with its box in the tensor."""
    for box in slabs(*part, numbers.PIECE):
        cut = raws if box == slab else [raw[slices_from(slab[0], box)] for raw in raws]
        yield (moved(origin, box[0]), box[1]), [raw.ravel() for raw in cut]


def paired_pieces(a: Source, b: Source, reading: Reading) -> Iterator[tuple[Box, tuple[Raw, Raw]]]:
    """The same pieces of two tensors, for every turn of their copies."""
    for copy_a, copy_b in copies.turns([a, b], reading):
        for slab, raws in side_by_side(copy_a, copy_b, reading):
            for box, pieces in flat_pieces(slab, raws, slab, a.whole[0]):
                yield box, (pieces[0], pieces[1])


def _overlaps(tilings: tuple[Boxes, Boxes], slab: Box) -> Iterator[tuple[Box, Box]]:
    """Each box that a shard of a shares with a shard of b, and its part of the slab."""
    in_slab = []
    for boxes in tilings:
        rows, _ = clip(boxes, *slab)
        in_slab.append(boxes[rows])
    _, _, shared = intersect(*in_slab)
    rows, parts = clip(shared, *slab)
    return zip(shared[rows], parts, strict=True)


def weight_keys(index: Index) -> list[str]:
    """The model's floating-point tensors, going by their names."""
    roles = tensor_roles(index)
    return [
        key
        for key, tensor in index.tensors.items()
        if roles[key] == "model" and tensor.numel and numbers.is_floating(tensor.dtype)
    ]


def unchanged_tensors(
    a: Reader, b: Reader, keys: Sequence[str], executor: Executor | None
) -> list[str]:
    """Those that are exactly the same, going by their recorded checksums where these agree."""

    def units() -> Iterator[Unit[Source, str]]:
        for key in keys:
            old, new = a.index.tensors.get(key), b.index.tensors[key]
            if old and (old.shape, old.dtype) == (new.shape, new.dtype):
                with suppress(*UNREADABLE):
                    yield Unit([a.source(key), b.source(key)], key)

    total = 2 * sum(b.index.tensors[key].nbytes for key in keys)
    with scan(_is_unchanged, units(), "Comparing", total, executor, verify=False) as answers:
        return [unit.detail for unit, answer in answers if answer is True]


def _is_unchanged(unit: Unit[Source, str], reading: Reading) -> bool:
    def is_same(a: Source, b: Source) -> bool:
        return not any(
            compare_piece(raws, (a.dtype, b.dtype), box, Tolerance()).differing
            for box, raws in paired_pieces(a, b, reading)
        )

    with numbers.arithmetic():
        for cell in cell_units(unit.detail, unit.inputs[0], unit.inputs[1]):
            a, b = cell.inputs
            claim = a.claim(reading)
            if claim is None or claim != b.claim(reading):
                # A weight that trains nearly always differs in its first few values.
                first_few = Selection.box(*next(slabs(*a.whole, _FIRST_FEW)))
                if not (is_same(a.sliced(first_few), b.sliced(first_few)) and is_same(a, b)):
                    return False
    return True
