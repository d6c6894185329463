"""Findings from what all ranks hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from itertools import combinations
from typing import TypeVar

from dcp_inspect.findings import Finding
from dcp_inspect.geometry.boxes import Box, Boxes, coverage
from dcp_inspect.holdings.record import DefectCode, Holding
from dcp_inspect.live.codes import CODES
from dcp_inspect.live.records import by_key
from dcp_inspect.live.state.local_shards import ShardSuspicion
from dcp_inspect.live.state.statefuls import RankState
from dcp_inspect.wording import counted, quoted, rank_list, region, some

_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)

# code: (consequence, fix)
_DEFECTS: dict[DefectCode, tuple[str, str]] = {
    "partial-placement": (
        "Each rank holds only a summand, which DCP refuses or stores as if it were the value.",
        "Reduce it first: `tensor.redistribute(placements=[Replicate(), ...])`.",
    ),
    "strided-shard": (
        "A rank's elements are not one block, but DCP treats them as one: it refuses the save, "
        "or silently puts them in the wrong places.",
        "Redistribute it to Shard or Replicate, or keep the Shard that the strided one goes with.",
    ),
    "local-shape": (
        "A save succeeds, and what it wrote cannot be loaded.",
        "Cut as torch.chunk does, and pass the true `shape=` and `stride=` to `from_local`.",
    ),
    "bad-chunks": (
        "The save fails, or puts elements in the wrong places.",
        "Make its chunks lie inside its global shape, and its write items say the same as they do.",
    ),
    "meta-tensor": (
        "It has no values to save.",
        "Materialise it with `to_empty(device=...)` and initialise it.",
    ),
    "unpicklable-value": (
        "The save fails while writing, and leaves no .metadata.",
        "Store plain data that describes it.",
    ),
    "duplicate-key": (
        "DCP joins nested keys with dots, and refuses a repeat.",
        "Rename one of them.",
    ),
    "nested-stateful": (
        "DCP calls `state_dict` only at the top level: this one is pickled whole, and a load "
        "replaces it instead of filling it.",
        "Move it to the top level, or store its `state_dict()`.",
    ),
    "non-string-key": (
        "A load stores the value under the key's string, and leaves the original entry as it was.",
        "Use string keys, or convert them back after loading.",
    ),
    "unreadable-value": (
        "Its values were not compared.",
        "Check this key yourself, or store it as a plain tensor.",
    ),
}


def _ranks_by(values: Mapping[int, _T], feature: Callable[[_T], _K]) -> dict[_K, list[int]]:
    groups: dict[_K, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(feature(value), []).append(rank)
    return groups


def stateful_faults(ranks: Mapping[int, RankState]) -> Iterator[Finding]:
    """What would make a save or a load hang or raise before it reaches any tensor."""
    raised = by_key({rank: own.raised for rank, own in ranks.items()})
    for key, errors in raised.items():
        message = f"{quoted(key)}.state_dict() raised on {rank_list(errors)}: {errors[min(errors)]}"
        fix = "Mend it: in a save, the other ranks would wait for these."
        yield CODES.finding("state-dict-failed", message, fix, key, rank=min(errors))
    stopped = by_key({rank: own.stopped for rank, own in ranks.items()})
    for key, stops in stopped.items():
        if key in raised:
            continue
        first = stops[min(stops)]
        absent = {rank for stop in stops.values() for rank in stop.absent}
        lacking = {r for r in absent if r not in ranks or key not in ranks[r].statefuls}
        runs = f"{quoted(key)}.state_dict() runs a collective ({first.operation})"
        if lacking:
            message = f"{runs}, but the key is missing on {rank_list(lacking)}. This would hang."
            fix = "Give every rank of that group the same Stateful under the same key."
            yield CODES.finding("stateful-missing", message, fix, key, rank=min(lacking))
        else:
            message = f"{runs} on rank {min(stops)} with no match on {rank_list(first.absent)}."
            fix = "Make the same collective calls on every rank, or a save will hang or abort."
            yield CODES.finding("collective-mismatch", message, fix, key, rank=first.absent[0])


def order_faults(ranks: Mapping[int, RankState]) -> Iterator[Finding]:
    orders = _ranks_by(ranks, lambda own: tuple(k for k in own.statefuls if k in own.communicating))
    for one, other in combinations(orders, 2):
        mine, theirs = [k for k in one if k in other], [k for k in other if k in one]
        if mine != theirs:
            key = next(a for a, b in zip(mine, theirs, strict=True) if a != b)
            message = (
                f"Statefuls that run collectives come in different orders: {some(mine)} on "
                f"{rank_list(orders[one])}, but {some(theirs)} on {rank_list(orders[other])}. "
                "`save` calls them in that order, so it would store wrong values, hang or abort."
            )
            fix = "Build the dict in one order on all ranks, or save `dict(sorted(state.items()))`."
            yield CODES.finding("stateful-order", message, fix, key, rank=orders[other][0])
            return


def defects(key: str, held: Mapping[int, Holding]) -> Iterator[Finding]:
    details: dict[DefectCode, dict[int, str]] = {}
    for rank, holding in held.items():
        for defect in holding.defects:
            if defect.code in _DEFECTS:
                details.setdefault(defect.code, {})[rank] = defect.detail
    for code, by_rank in details.items():
        consequence, fix = _DEFECTS[code]
        first = min(by_rank)
        if code in ("local-shape", "strided-shard"):
            fix = held[first].fsdp_cure or fix
        message = f"{quoted(key)} {by_rank[first]} on {rank_list(by_rank)}. {consequence}"
        yield CODES.finding(code, message, fix, key, rank=first)


def disagreements(
    key: str, held: Mapping[int, Holding], shard: ShardSuspicion | None
) -> Iterator[Finding]:
    if shard and shard.certain:
        yield _local_shard(key, held, shard)
        return
    clue = f" It has the size of each rank's shard of {quoted(shard.owner)}." if shard else ""
    kinds = _ranks_by(held, lambda holding: holding.type_text)
    if len(kinds) > 1:
        listed = _first_few([f"{kind} on {rank_list(ranks)}" for kind, ranks in kinds.items()])
        message = f"{quoted(key)} is {listed}. DCP keeps one rank's and drops the others.{clue}"
        fix = "If it is sharded, make it a DTensor. Otherwise put the rank in the key."
        yield CODES.finding("shapes-differ", message, fix, key, rank=list(kinds.values())[1][0])
        return
    copies: dict[Box, dict[int, str | None]] = {}
    for rank, holding in held.items():
        for box, digest in zip(holding.boxes, holding.digests, strict=True):
            copies.setdefault(box, {})[rank] = digest
    for box, digests in copies.items():
        if len(set(digests.values()) - {None}) > 1:
            yield _values_differ(key, held, box, list(_ranks_by(digests, str).values()), clue)
            break
    shape = next(iter(held.values())).shape
    if shape is not None and not any(holding.defect(*_DEFECTS) for holding in held.values()):
        yield from _tiling_faults(key, shape, Boxes.of(copies, len(shape)))


def _local_shard(key: str, held: Mapping[int, Holding], shard: ShardSuspicion) -> Finding:
    message = (
        f"{quoted(key)} is a plain tensor, but has the size of each rank's shard of "
        f"{quoted(shard.owner)}. DCP stores one rank's part as if it were the whole."
    )
    fix = (
        "Wrap it as a DTensor of the global shape. If its parameter `p` is one, that is "
        "`DTensor.from_local(tensor.view_as(p.to_local()), p.device_mesh, p.placements, "
        "shape=p.shape, stride=p.stride())`."
    )
    if len({holding.shape for holding in held.values()}) > 1:
        return CODES.finding("shapes-differ", message, fix, key)
    differ = len({holding.digests for holding in held.values()}) > 1
    return CODES.finding("values-differ" if differ else "local-shard", message, fix, key)


def _values_differ(
    key: str, held: Mapping[int, Holding], box: Box, groups: list[list[int]], clue: str
) -> Finding:
    shape = held[groups[0][0]].shape
    listed = [f"{held[g[0]].form if shape is None else 'one'} on {rank_list(g)}" for g in groups]
    where = f" in {region(*box)}" if shape and box[1] != shape else ""
    message = (
        f"{quoted(key)} has {len(groups)} different values{where}: {_first_few(listed)}. "
        f"DCP stores one of them, and every rank gets that one back.{clue}"
    )
    fix = "Put the rank or the pipeline stage in the key, or make the ranks agree before saving."
    if shape and held[groups[0][0]].kind == "plain":
        fix = f"If these are shards of one tensor, make it a DTensor. If not: {fix}"
    return CODES.finding("values-differ", message, fix, key, rank=min(groups[::-1], key=len)[0])


def _tiling_faults(key: str, shape: tuple[int, ...], boxes: Boxes) -> Iterator[Finding]:
    if (boxes.offsets < 0).any() or (boxes.ends > shape).any():
        message = f"{quoted(key)} has shards outside its shape {shape}. The save would be refused."
        yield CODES.finding("shards-outside", message, "Correct the shards' offsets.", key)
    gaps, overlaps = coverage(boxes, (0,) * len(shape), shape)
    if len(gaps):
        message = f"No rank holds {quoted(key)}{_first_few([region(*box) for box in gaps])}."
        fix = "Every rank that has a shard must pass this key and take part in the save."
        yield CODES.finding("shards-missing", message, fix, key)
    if len(overlaps):
        where = _first_few([region(*box) for box in overlaps])
        message = f"Different shards of {quoted(key)} overlap in {where}."
        fix = "Give the key one layout on all ranks, or a name for each layout."
        yield CODES.finding("shards-overlap", message, fix, key)


def uneven_keys(table: Mapping[str, Sized], world: int) -> Iterator[Finding]:
    partial = [key for key, held in table.items() if len(held) < world]
    if partial:
        message = (
            f"{counted(len(partial), 'key is', 'keys are')} on some ranks only: {some(partial, 3)}."
        )
        yield CODES.finding("keys-differ", f"{message} DCP saves the union.", "")


def _first_few(parts: list[str]) -> str:
    limit = 4
    more = f"; and {len(parts) - limit:,} more" if len(parts) > limit else ""
    return "; ".join(parts[:limit]) + more
