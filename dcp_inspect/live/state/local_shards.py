"""Recognises a plain tensor that is really one rank's shard. DCP takes it for a replica."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from dcp_inspect.holdings.record import Holding

_Held = Mapping[int, Holding]
_OPTIMIZER_STATE = re.compile(r"(?:^|\.)state\.(.+)\.[^.]+$")


class ShardSuspicion(NamedTuple):
    owner: str  # the key whose shards it is the size of
    certain: bool  # it is also optimizer state, of that key or of a numbered parameter


def suspected_shards(table: Mapping[str, _Held]) -> dict[str, ShardSuspicion]:
    tensors = {key: held for key, held in table.items() if all(h.shape for h in held.values())}
    by_ending: dict[str, str] = {}
    by_counts: dict[tuple[tuple[int, int], ...], str] = {}
    for key in sorted(tensors, key=len):  # so that "w" is "model.w" rather than "model.head.w"
        parts, counts = key.split("."), _counts(tensors[key])
        for start in range(len(parts)):
            by_ending.setdefault(".".join(parts[start:]), key)
        if min(counts.values()) < _total(tensors[key]) and not _is_plain(tensors[key]):
            by_counts.setdefault(tuple(counts.items()), key)
    found = {}
    for key, held in tensors.items():
        if len(held) == 1 or not _is_plain(held):
            continue
        state = _OPTIMIZER_STATE.search(key)
        name = state[1] if state else ""
        differ = len({(holding.shape, holding.digests) for holding in held.values()}) > 1
        if not name.isdecimal() and name in by_ending:
            if _is_part(held, tensors[by_ending[name]], differ):
                found[key] = ShardSuspicion(by_ending[name], True)
        elif differ and (owner := by_counts.get(tuple(_counts(held).items()))):
            found[key] = ShardSuspicion(owner, name.isdecimal())
    return found


def _is_part(state: _Held, parameter: _Held, differ: bool) -> bool:
    mine, theirs, total = _counts(state), _counts(parameter), _total(parameter)
    if min(mine.values()) >= total:
        return False
    if not _is_plain(parameter) and mine == theirs:
        # Equal copies of another shape are no evidence: Adafactor keeps one number for each row.
        return differ or all(
            holding.boxes[0][1] == parameter[rank].boxes[0][1]
            for rank, holding in state.items()
            if holding.boxes
        )
    # As in ZeRO, where every rank has the whole parameter, and a padded share of its state.
    return differ and 0 <= sum(mine.values()) - total < len(mine) and _is_plain(parameter)


def _is_plain(held: _Held) -> bool:
    return all(holding.kind == "plain" for holding in held.values())


def _total(held: _Held) -> int:
    return prod(next(iter(held.values())).shape or ())


def _counts(held: _Held) -> dict[int, int]:
    return {rank: sum(prod(sizes) for _, sizes in one.boxes) for rank, one in held.items()}
