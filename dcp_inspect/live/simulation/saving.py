"""Which rank would write which item, and where in its file, as torch's default planner decides.

Torch takes chunks of a key with the same offsets for copies. It goes through the ranks, and through
each one's state dict, and gives every item that it meets to the holder with the least load so far.
An item adds the size of its whole tensor to that load, and an object adds one byte. Asking torch
itself would take an object for each of millions of chunks, so the tests hold this against it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.display.frames import objects
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.holdings.job import Spread
from dcp_inspect.live.simulation.assembly import Entry, Simulation
from dcp_inspect.live.simulation.records import ObjectFacts

_ITEMS_PER_STEP = 100_000  # so that few are Python objects at one time


class WrittenKey(NamedTuple):
    """Each array has an entry for each item that is written of one key."""

    spread: Spread  # of the shape and dtype that are stored
    rows: Ints  # the chunk in `spread.held`
    writers: Ints
    positions: Ints  # of the key in the writer's state dict
    lengths: Ints


@dataclass(frozen=True, eq=False)
class _Items:
    """The different items of a spread, in the order in which torch meets them."""

    first_holders: Ints
    holders: NDArray[np.object_]  # tuples, in the order in which torch breaks ties
    codes: Ints  # for each chunk, `item * world_size + holder`, ascending
    rows: Ints  # the chunk of each code

    @staticmethod
    def of(spread: Spread, world_size: int) -> _Items:
        ranks, chunks = spread.held
        by_offsets: dict[tuple[int, ...], list[int]] = {}
        for row, offsets in enumerate(chunks.offsets.tolist()):
            by_offsets.setdefault(tuple(offsets), []).append(row)
        codes = np.empty(len(ranks), np.int64)
        for item, rows in enumerate(by_offsets.values()):
            codes[rows] = item * world_size + ranks[rows]
        # Torch keeps the holders in a set, whose order is not that of their ranks.
        holders = objects(tuple(set(ranks[rows].tolist())) for rows in by_offsets.values())
        first_holders = ranks[[rows[0] for rows in by_offsets.values()]]
        order = np.argsort(codes, kind="stable")
        return _Items(first_holders, holders, codes[order], order)


def plan_save(simulation: Simulation, to_lowest_rank: bool) -> dict[str, WrittenKey]:
    """For each key that some rank would write. Where ranks disagree on a shape, the first's."""
    job = simulation.holdings
    items: dict[Spread, _Items] = {}
    spreads = {}
    for key, spread in job.keys.items():
        stored = spread.variants[0]
        if stored not in items:
            items[stored] = _Items.of(stored, job.world_size)
        if len(items[stored].holders):
            spreads[key] = stored

    if to_lowest_rank:
        writers = {key: items[spread].first_holders for key, spread in spreads.items()}
    else:
        writers = _balanced_writers(simulation, spreads, items)

    known_lengths: dict[tuple[str, tuple[int, ...]], int] = {}
    for record in simulation.records.values():
        known_lengths.update(record.item_lengths)
    chunk_lengths: dict[Spread, Ints] = {}
    written = {}
    for key, spread in spreads.items():
        entries, own = simulation.entries[key], items[spread]
        wanted = np.arange(len(own.holders)) * job.world_size + writers[key]
        rows = own.rows[np.searchsorted(own.codes, wanted)]
        if spread.example.kind == "object":
            lengths = np.array([object_facts(simulation, key, writers[key].item(0)).length])
        else:
            if spread not in chunk_lengths:
                chunk_lengths[spread] = _chunk_lengths(spread, known_lengths)
            lengths = chunk_lengths[spread][rows]
        positions = _positions(entries, writers[key], job.world_size)
        written[key] = WrittenKey(spread, rows, writers[key], positions, lengths)
    return written


def _balanced_writers(
    simulation: Simulation, spreads: Mapping[str, Spread], items: Mapping[Spread, _Items]
) -> dict[str, Ints]:
    if not spreads:
        return {}
    world_size = simulation.holdings.world_size
    own = [items[spread] for spread in spreads.values()]
    counts = [len(one.holders) for one in own]
    positions = [
        _positions(simulation.entries[key], one.first_holders, world_size)
        for key, one in zip(spreads, own, strict=True)
    ]
    first_holders = np.concatenate([one.first_holders for one in own])
    order = np.lexsort((np.concatenate(positions), first_holders))
    holders = np.concatenate([one.holders for one in own])
    weights = np.repeat([_weight(spread) for spread in spreads.values()], counts)

    load = [0] * world_size
    writers = np.empty(len(order), np.int64)
    for start in range(0, len(order), _ITEMS_PER_STEP):
        step = order[start : start + _ITEMS_PER_STEP]
        chosen = []
        for ranks, weight in zip(holders[step].tolist(), weights[step].tolist(), strict=True):
            writer = ranks[0] if len(ranks) == 1 else min(ranks, key=load.__getitem__)
            load[writer] += weight
            chosen.append(writer)
        writers[step] = chosen
    return dict(zip(spreads, np.split(writers, np.cumsum(counts)[:-1]), strict=True))


def _weight(spread: Spread) -> int:
    example = spread.example
    if example.shape is None:
        return 1
    return prod(example.shape) * item_size(example.dtype or "") or 1


def _positions(entries: Sequence[Entry], ranks: Ints, world_size: int) -> Ints:
    """Where a key stands in the state dicts of these ranks."""
    if len({entry.position for entry in entries}) == 1:
        return np.full(len(ranks), entries[0].position, np.int64)
    by_rank = np.zeros(world_size, np.int64)
    for entry in entries:
        by_rank[entry.share.ranks] = entry.position
    return by_rank[ranks]


def _chunk_lengths(spread: Spread, known: Mapping[tuple[str, tuple[int, ...]], int]) -> Ints:
    """Every size of chunk occurs on a rank that was run, which asked torch for its length."""
    _, chunks = spread.held
    dtype = spread.example.dtype or ""
    return np.array([known[dtype, sizes] for _, sizes in chunks], np.int64)


def object_facts(simulation: Simulation, key: str, rank: int) -> ObjectFacts:
    """Of a rank's object. One that was not run is taken to be as long as its group's example."""
    entry = next(entry for entry in simulation.entries[key] if rank in entry.share.ranks)
    if rank in simulation.records:
        return simulation.records[rank].objects[entry.position]
    facts = entry.group.example.objects[entry.position]
    for other, record in simulation.records.items():
        if other in entry.group.ranks and record.objects[entry.position].digest != facts.digest:
            return facts._replace(digest=None, stored=None)  # it differs by rank
    return facts
