"""Call the Statefuls of a state on all ranks, and note what each did. `review` calls `resolve`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

from dcp_inspect.holdings.record import Holding
from dcp_inspect.training.conversation import Conversation, HeldCollective, guarded
from dcp_inspect.wording import describe_error


@dataclass
class RankState:
    statefuls: list[str] = field(default_factory=list)  # in the order that `save` calls them
    communicating: set[str] = field(default_factory=set)
    stopped: dict[str, HeldCollective] = field(default_factory=dict)
    raised: dict[str, str] = field(default_factory=dict)
    holdings: dict[str, Holding] = field(default_factory=dict)


def resolve(state: Mapping[Any, Any], talk: Conversation, mine: RankState) -> dict[Any, Any]:
    """`state` with each Stateful replaced by its state dict, or left out if that failed.

    All ranks take the keys in one order, so a difference in order cannot hang either.
    """
    statefuls = {str(key): key for key, value in state.items() if isinstance(value, Stateful)}
    mine.statefuls = list(statefuls)
    resolved = dict(state)
    for turn, (name, holders) in enumerate(talk.decide("keys", mine.statefuls, _holders)):
        if name not in statefuls:
            continue
        key, raised = statefuls[name], None
        with guarded(talk, turn, holders) as guard:
            try:
                resolved[key] = state[key].state_dict()
            except Exception as error:
                raised = describe_error(error)
        if resolved[key] is state[key] and (guard.stop or raised):
            del resolved[key]
        if raised and not guard.stop:
            mine.raised[name] = raised
        if guard.stop:
            mine.stopped[name] = guard.stop
        if guard.passed:
            mine.communicating.add(name)
    return resolved


def _holders(names: dict[int, list[str]]) -> list[tuple[str, list[int]]]:
    holders: dict[str, list[int]] = {}
    for rank, own in names.items():
        for name in own:
            holders.setdefault(name, []).append(rank)
    return sorted(holders.items())
