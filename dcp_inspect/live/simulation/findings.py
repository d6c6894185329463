"""What `check_state` would find in a simulated job, as far as that takes no tensor's values.

The rules are those of `live.state.faults`. This module only shows them the job in their form.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from dcp_inspect.findings import Finding
from dcp_inspect.holdings.job import Spread
from dcp_inspect.holdings.record import Holding
from dcp_inspect.live.simulation.assembly import Simulation
from dcp_inspect.live.simulation.records import RankRecord, key_of
from dcp_inspect.live.state import faults
from dcp_inspect.live.state.local_shards import ShardSuspicion, suspected_shards
from dcp_inspect.live.state.statefuls import RankState
from dcp_inspect.training.conversation import HeldCollective

_MAX_RANKS_FOR_SIZES = 32


def job_findings(simulation: Simulation) -> list[Finding]:
    job = simulation.holdings
    states = _stateful_states(simulation)
    findings = [*faults.stateful_faults(states), *faults.order_faults(states)]
    # Where a Stateful failed on one rank, the shards of the others would seem to have gaps.
    failed = tuple(f"{key}." for one in states.values() for key in (*one.stopped, *one.raised))
    spreads = {key: spread for key, spread in job.keys.items() if not key.startswith(failed)}
    suspicions = _suspected_shards(simulation)
    sound: set[Spread] = set()
    for key, spread in spreads.items():
        if spread.example.kind == "object":
            findings += faults.defects(key, _defective(spread))
            if all(variant.example.kind == "object" for variant in spread.variants):
                findings += faults.disagreements(key, _objects_run(simulation, key), None)
                continue
        if spread in sound and key not in suspicions:
            continue
        found = list(_tensor_findings(key, spread, suspicions.get(key)))
        findings += found
        if not found:
            sound.add(spread)
    holders = {key: spread.ranks for key, spread in spreads.items()}
    return [*dict.fromkeys(findings), *faults.uneven_keys(holders, job.mesh.size)]


def _tensor_findings(
    key: str, spread: Spread, suspicion: ShardSuspicion | None
) -> Iterator[Finding]:
    held = _by_rank(spread)
    yield from faults.defects(key, held)
    yield from faults.disagreements(key, held, suspicion)


def _by_rank(spread: Spread) -> dict[int, Holding]:
    held = {}
    for share in spread.shares:
        example = share.example
        held.update(dict.fromkeys(share.ranks.tolist(), example))
        if example.layout is not None and example.boxes:  # each rank has a box of its own
            for rank, box in zip(share.holders.tolist(), share.chunks, strict=True):
                held[rank] = example._replace(chunks=(box,), boxes=(box,))
    return dict(sorted(held.items()))


def _defective(spread: Spread) -> dict[int, Holding]:
    return _by_rank(spread) if any(share.example.defects for share in spread.shares) else {}


def _objects_run(simulation: Simulation, key: str) -> dict[int, Holding]:
    """An object as each rank that was run has it, with its digest if it is plain data."""
    held = {}
    for share, group, position in simulation.entries[key]:
        ranks_run = share.ranks[np.isin(share.ranks, simulation.holdings.ranks_run)]
        for rank in ranks_run.tolist() or [group.example.rank]:
            facts = simulation.records[rank].objects[position]
            digests = (facts.digest if len(ranks_run) else None,)
            held[rank] = share.example._replace(form=facts.form, digests=digests)
    return dict(sorted(held.items()))


def _suspected_shards(simulation: Simulation) -> dict[str, ShardSuspicion]:
    """The rule compares sizes rank by rank, so some of the ranks that were run are enough."""
    records = list(simulation.records.values())
    table: dict[str, dict[int, Holding]] = {}
    for record in records[:: len(records) // _MAX_RANKS_FOR_SIZES + 1]:
        for path, holding in zip(record.paths, record.holdings, strict=True):
            if holding.shape:
                table.setdefault(key_of(path), {})[record.rank] = holding
    return suspected_shards(table)


def _stateful_states(simulation: Simulation) -> dict[int, RankState]:
    """For each rank, which of its Statefuls communicate, raise, or would wait in vain."""
    like: dict[int, RankRecord] = {}
    for group in simulation.groups:
        like.update(dict.fromkeys(group.ranks.tolist(), group.example))
    like.update(simulation.records)
    states = {}
    for rank in sorted(like):
        record = like[rank]
        communicating = {key for key, met in record.collectives.items() if met}
        states[rank] = RankState(
            list(record.collectives), communicating, raised=dict(record.raised)
        )
    for rank, record in simulation.records.items():
        for key in states[rank].communicating:
            obstacle = _obstacle(record, key, like)
            if obstacle:
                states[rank].stopped[key] = obstacle
    return states


def _obstacle(
    record: RankRecord, key: str, like: Mapping[int, RankRecord]
) -> HeldCollective | None:
    """The first collective of a Stateful that some rank of its group would not join."""
    collectives = [one for one in record.collectives[key] if not one.is_point_to_point]
    for ranks in dict.fromkeys(one.ranks for one in collectives):
        operations = [one.operation for one in collectives if one.ranks == ranks]
        absent = []
        for rank in ranks:
            theirs = like[rank].collectives.get(key)
            if not theirs:
                absent.append(rank)
            elif like[rank].rank == rank:  # only a rank that was run shows its own groups
                joined = [one.operation for one in theirs if one.ranks == ranks]
                if joined[: len(operations)] != operations:
                    absent.append(rank)
        if absent:
            return HeldCollective(operations[0], tuple(absent))
    return None
