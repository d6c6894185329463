"""Measure the tensors of one step, and how far each moved, in one pass over it and the step before.

`following.py` calls this for each checkpoint of a history.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from dcp_inspect.compare import measuring, numbers
from dcp_inspect.compare.copies import copy_in_turn, turns, worst_by_place
from dcp_inspect.compare.delta import NO_DELTA, Delta, Tolerance, compare_piece
from dcp_inspect.compare.numbers import Position
from dcp_inspect.compare.survey import Health, shard_verdict
from dcp_inspect.compare.tally import Tally, tally_piece
from dcp_inspect.compare.tensors import Cell, cell_units, flat_pieces, side_by_side
from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.padding import Padding
from dcp_inspect.geometry.boxes import clip
from dcp_inspect.geometry.selection import moved
from dcp_inspect.soundness.measures import ShardMeasures
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source

# One rank is named only if its values moved this many times as far as those of any other.
_STANDS_OUT = 3


class TensorChange(NamedTuple):
    """One tensor at one step. `change` is NaN if there was nothing to compare it with."""

    status: Health
    norm: float = math.nan
    max_abs: float = math.nan
    nan: int | None = None
    inf: int | None = None
    change: float = math.nan
    differing: int | None = None
    mean: float = math.nan
    rank: int | None = None  # the one that holds the NaN, or nearly all of the change
    idle_rank: int | None = None  # one whose values did not change, unlike those of others
    emptied_rank: int | None = None  # one whose values became zeros, unlike those of others
    detail: str | None = None


class _Sums(NamedTuple):
    """Of one shard or one rank. `copy` says which copy of a shard counts, if they differ."""

    tally: Tally = Tally()
    delta: Delta = NO_DELTA
    copy: int = 0

    def plus(self, other: _Sums) -> _Sums:
        return _Sums(self.tally.plus(other.tally), self.delta.plus(other.delta), other.copy)

    @property
    def movement(self) -> float:
        return numbers.root(self.delta.sums.gaps / max(1, self.tally.numel))


def measure_changes(
    reader: Reader, against: Mapping[str, tuple[Reader, str] | None], executor: Executor | None
) -> tuple[dict[str, TensorChange], dict[str, list[ShardMeasures]]]:
    """`against` has the keys to measure, each with an intact earlier tensor, or None.

    Gives the change of every key, and the shards of those that could be read.
    """
    changes = dict.fromkeys(against, TensorChange("ok", 0.0, 0.0, 0, 0))  # as an empty one has
    measured = {}

    def units() -> Iterator[Unit[Source, Cell]]:
        for key, earlier in against.items():
            try:
                source = reader.source(key)
            except UNREADABLE as error:
                changes[key] = _unreadable(error)
                continue
            if earlier:
                earlier_reader, earlier_key = earlier
                yield from cell_units(key, earlier_reader.source(earlier_key), source)
            elif all(source.shape):
                for part, (origin, _) in zip(source.split(source.boxes), source.boxes, strict=True):
                    yield Unit([part], Cell(key, origin))

    tensors, padding = reader.index.tensors, Padding(reader.index)
    total = sum(tensors[key].nbytes * (2 if old else 1) for key, old in against.items())
    with scan(_measure_cell, units(), "Measuring", total, executor) as answers:
        for key, cells in groupby(answers, lambda answered: answered[0].detail.key):
            by_offsets: dict[Position, _Sums] = {}
            for _, answer in cells:
                if isinstance(answer, CheckpointError):
                    changes[key] = _unreadable(answer)
                else:
                    by_offsets |= answer
            if changes[key].detail is not None:
                continue
            for chunk in padding.chunks(tensors[key]):
                by_offsets.pop(tuple(tensors[key].chunks.offsets[chunk].tolist()), None)
            shards = _with_items(reader, key, by_offsets)
            measured[key] = [measuring.of_tally(item, sums.tally) for item, sums in shards]
            changes[key] = _change(_by_rank(shards), is_compared=against[key] is not None)
    return changes, measured


def _unreadable(error: CheckpointError) -> TensorChange:
    return TensorChange(shard_verdict(None, error).status, detail=str(error))


def _measure_cell(unit: Unit[Source, Cell], reading: Reading) -> dict[Position, _Sums]:
    """By the offsets of each shard. Of copies that differ, the one that is worst off counts."""
    measured = []
    for turn, (*earlier, new) in enumerate(turns(unit.inputs, reading)):
        old = earlier[0] if earlier else None
        found: dict[Position, _Sums] = {}
        with numbers.arithmetic():
            for offsets, tally, delta in _pieces(old, new, unit.detail, reading):
                found[offsets] = found.get(offsets, _Sums()).plus(_Sums(tally, delta, turn))
        measured.append(found)
    return worst_by_place(measured, _badness)


def _badness(sums: _Sums) -> tuple[int, int, float]:
    return sums.tally.nan, sums.tally.inf, sums.movement


def _pieces(
    old: Source | None, new: Source, cell: Cell, reading: Reading
) -> Iterator[tuple[Position, Tally, Delta]]:
    """Each with the offsets of the new shard that it lies in."""
    if old is None:
        for box, raw in numbers.pieces(new, cell.key, reading, cell.origin):
            yield cell.origin, tally_piece(raw, new.dtype, box), NO_DELTA
        return
    shards = new.boxes
    for slab, raws in side_by_side(old, new, reading):
        parts = [(new.whole, slab)]
        if len(shards) > 1:
            rows, shared = clip(shards, *slab)
            parts = list(zip(shards[rows], shared, strict=True))
        for (offsets, _), part in parts:
            for box, (before, now) in flat_pieces(slab, raws, part, cell.origin):
                tally = tally_piece(now.reshape(box[1]), new.dtype, box)
                delta = compare_piece((before, now), (old.dtype, new.dtype), box, Tolerance())
                yield moved(cell.origin, offsets), tally, delta


def _with_items(
    reader: Reader, key: str, by_offsets: dict[Position, _Sums]
) -> list[tuple[Item, _Sums]]:
    copies: dict[Position, list[Item]] = {}
    for item in reader.index.items(key):
        if all(item.sizes):
            copies.setdefault(item.offsets, []).append(item)
    found = []
    for offsets, sums in by_offsets.items():
        found.append((copy_in_turn(copies[offsets], sums.copy), sums))
    return found


def _by_rank(shards: list[tuple[Item, _Sums]]) -> dict[int | None, _Sums]:
    found: dict[int | None, _Sums] = {}
    for item, sums in shards:
        found[item.rank] = found[item.rank].plus(sums) if item.rank in found else sums
    return found


def _change(ranks: dict[int | None, _Sums], is_compared: bool) -> TensorChange:
    tally, delta, _ = reduce(_Sums.plus, ranks.values())
    low, high, mean, _, norm = tally.moments.summary()
    status: Health = "ok"
    if tally.nan or tally.inf:
        status = "nan" if tally.nan else "inf"
    change = TensorChange(status, norm, max(abs(low), abs(high)), tally.nan, tally.inf, mean=mean)
    not_finite = [rank for rank, sums in ranks.items() if sums.tally.nan or sums.tally.inf]
    if len(not_finite) == 1:
        change = change._replace(rank=not_finite[0])
    if not is_compared:
        return change
    idle = [rank for rank, sums in ranks.items() if not sums.delta.differing]
    emptied = [rank for rank, sums in ranks.items() if sums.tally.all_zero and sums.delta.sums.aa]
    return change._replace(
        change=delta.relative_l2,
        differing=delta.differing,
        rank=change.rank if not_finite else _moved_furthest(ranks),
        idle_rank=idle[0] if idle and delta.differing else None,
        emptied_rank=emptied[0] if emptied and not tally.all_zero else None,
    )


def _moved_furthest(ranks: dict[int | None, _Sums]) -> int | None:
    movements = {rank: sums.movement for rank, sums in ranks.items()}
    first, *others = sorted(movements, key=movements.__getitem__, reverse=True)
    stands_out = not others or movements[first] > _STANDS_OUT * movements[others[0]]
    return first if stands_out else None
