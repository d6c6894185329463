"""Measure the tensors of one step, against the step before, in a single pass over both."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from dcp_inspect.compare import numbers
from dcp_inspect.compare.delta import NO_DELTA, Delta, Tolerance, compare_piece
from dcp_inspect.compare.numbers import Position
from dcp_inspect.compare.survey import Health, shard_verdict
from dcp_inspect.compare.tally import Tally, tally_piece
from dcp_inspect.compare.tensors import Cell, cell_units, flat_pieces, in_turns, side_by_side
from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.formats.padding import Padding
from dcp_inspect.geometry.boxes import clip
from dcp_inspect.geometry.selection import moved
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source

# One rank is named only if its values moved this many times as far as those of any other.
_STANDS_OUT = 3


class Measured(NamedTuple):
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


class _Share(NamedTuple):
    """Of one shard or one rank. `turn` counts among the copies of a shard, if these differ."""

    tally: Tally = Tally()
    delta: Delta = NO_DELTA
    turn: int = 0

    def plus(self, other: _Share) -> _Share:
        return _Share(self.tally.plus(other.tally), self.delta.plus(other.delta), other.turn)

    @property
    def movement(self) -> float:
        return numbers.root(self.delta.sums.gaps / max(1, self.tally.numel))


def measure_step(
    reader: Reader, before: Mapping[str, tuple[Reader, str] | None], executor: Executor | None
) -> dict[str, Measured]:
    """`before` has the keys to measure, each with an intact earlier tensor, or None."""
    found = dict.fromkeys(before, Measured("ok", 0.0, 0.0, 0, 0))

    def units() -> Iterator[Unit[Source, Cell]]:
        for key, earlier in before.items():
            try:
                source = reader.source(key)
            except UNREADABLE as error:
                found[key] = _unreadable(error)
                continue
            if earlier:
                yield from cell_units(key, earlier[0].source(earlier[1]), source)
            elif all(source.shape):
                parts = zip(source.split(source.boxes), source.boxes, strict=True)
                yield from (Unit([part], Cell(key, origin)) for part, (origin, _) in parts)

    tensors, padding = reader.index.tensors, Padding(reader.index)
    total = sum(tensors[k].nbytes * (1 + bool(old)) for k, old in before.items() if k in tensors)
    with scan(_measure_cell, units(), "Measuring", total, executor) as answers:
        for key, group in groupby(answers, lambda found: found[0].detail.key):
            shares: dict[Position, _Share] = {}
            for _, answer in group:
                if isinstance(answer, CheckpointError):
                    found[key] = _unreadable(answer)
                else:
                    shares |= answer
            if found[key].detail is None:
                for at in padding.chunks(tensors[key]):
                    shares.pop(tuple(tensors[key].chunks.offsets[at].tolist()), None)
                found[key] = _summed(_by_rank(reader, key, shares), before[key] is not None)
    return found


def _unreadable(error: CheckpointError) -> Measured:
    return Measured(shard_verdict(None, error).status, detail=str(error))


def _measure_cell(unit: Unit[Source, Cell], reading: Reading) -> dict[Position, _Share]:
    """By the offsets of each shard. Of copies that differ, the one that is worst off counts."""
    *earlier, copies = (source.alternatives(reading) for source in unit.inputs)
    olds: list[Source | None] = [*earlier[0]] if earlier else [None]
    worst: dict[Position, _Share] = {}
    for turn, (old, new) in enumerate(in_turns(olds, [*copies])):
        assert new is not None
        shares: dict[Position, _Share] = {}
        with numbers.arithmetic():
            for offsets, tally, delta in _pieces(old, new, unit.detail, reading):
                shares[offsets] = shares.get(offsets, _Share()).plus(_Share(tally, delta, turn))
        for offsets, share in shares.items():
            worst[offsets] = max(worst.get(offsets, share), share, key=_badness) if turn else share
    return worst


def _badness(share: _Share) -> tuple[int, int, float]:
    return share.tally.nan, share.tally.inf, share.movement


def _pieces(
    old: Source | None, new: Source, cell: Cell, reading: Reading
) -> Iterator[tuple[Position, Tally, Delta]]:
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
            for box, (a, b) in flat_pieces(slab, raws, part, cell.origin):
                tally = tally_piece(b.reshape(box[1]), new.dtype, box)
                delta = compare_piece((a, b), (old.dtype, new.dtype), box, Tolerance())
                yield moved(cell.origin, offsets), tally, delta


def _by_rank(reader: Reader, key: str, shares: dict[Position, _Share]) -> dict[int | None, _Share]:
    writers: dict[Position, list[int | None]] = {}
    for item in reader.index.items(key):
        if all(item.sizes):
            writers.setdefault(item.offsets, []).append(item.rank)
    found: dict[int | None, _Share] = {}
    for offsets, share in shares.items():
        rank = writers[offsets][min(share.turn, len(writers[offsets]) - 1)]
        found[rank] = found[rank].plus(share) if rank in found else share
    return found


def _summed(ranks: dict[int | None, _Share], is_compared: bool) -> Measured:
    tally, delta, _ = reduce(_Share.plus, ranks.values())
    low, high, mean, _, norm = tally.moments.summary()
    status: Health = "nan" if tally.nan else "inf" if tally.inf else "ok"
    odd = [rank for rank, share in ranks.items() if share.tally.nan or share.tally.inf]
    measured = Measured(status, norm, max(abs(low), abs(high)), tally.nan, tally.inf, mean=mean)
    if odd or not is_compared:
        measured = measured._replace(rank=odd[0] if len(odd) == 1 else None)
    if not is_compared:
        return measured
    movements = {rank: share.movement for rank, share in ranks.items()}
    first, *others = sorted(movements, key=movements.__getitem__, reverse=True)
    stands_out = not others or movements[first] > _STANDS_OUT * movements[others[0]]
    idle = (rank for rank, share in ranks.items() if not share.delta.differing)
    emptied = (
        rank for rank, share in ranks.items() if share.tally.all_zero and share.delta.sums.aa
    )
    return measured._replace(
        change=delta.relative_l2,
        differing=delta.differing,
        rank=measured.rank if odd else first if stands_out else None,
        idle_rank=next(idle, None) if delta.differing else None,
        emptied_rank=None if tally.all_zero else next(emptied, None),
    )
