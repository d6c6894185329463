"""Recognises a plain tensor that is really one rank's shard, which DCP would take for a replica.

The review of live state and `simulate` call `suspected_shards` with what every rank holds.
"""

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

    # Two ways to find the tensor that a suspect belongs to: by the end of its key, as optimizer
    # state names its parameter, and by how many of its elements each rank holds.
    by_ending: dict[str, str] = {}
    by_counts: dict[tuple[tuple[int, int], ...], str] = {}
    for key in sorted(tensors, key=len):  # so that "w" is "model.w" rather than "model.head.w"
        parts = key.split(".")
        counts = _elements_by_rank(tensors[key])
        for start in range(len(parts)):
            by_ending.setdefault(".".join(parts[start:]), key)
        if min(counts.values()) < _global_elements(tensors[key]) and not _is_plain(tensors[key]):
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
        elif differ:
            owner = by_counts.get(tuple(_elements_by_rank(held).items()))
            if owner:
                found[key] = ShardSuspicion(owner, certain=name.isdecimal())
    return found


def _is_part(state: _Held, parameter: _Held, differ: bool) -> bool:
    """Whether each rank's optimizer state is that of only a part of its parameter."""
    state_counts = _elements_by_rank(state)
    parameter_counts = _elements_by_rank(parameter)
    total = _global_elements(parameter)
    if min(state_counts.values()) >= total:
        return False
    if not _is_plain(parameter) and state_counts == parameter_counts:
        # Equal copies of another shape are no evidence: Adafactor keeps one number for each row.
        return differ or all(
            holding.boxes[0][1] == parameter[rank].boxes[0][1]
            for rank, holding in state.items()
            if holding.boxes
        )
    # As in ZeRO, where every rank has the whole parameter, and a padded share of its state.
    padding = sum(state_counts.values()) - total
    return differ and 0 <= padding < len(state_counts) and _is_plain(parameter)


def _is_plain(held: _Held) -> bool:
    return all(holding.kind == "plain" for holding in held.values())


def _global_elements(held: _Held) -> int:
    return prod(next(iter(held.values())).shape or ())


def _elements_by_rank(held: _Held) -> dict[int, int]:
    counts = {}
    for rank, holding in held.items():
        counts[rank] = sum(prod(sizes) for _, sizes in holding.boxes)
    return counts
