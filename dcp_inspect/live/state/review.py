"""Look over a state dict on all ranks together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from dcp_inspect.display.report import Report
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.holdings.record import Holding
from dcp_inspect.holdings.untouched import optimizers_untouched, without_routine_notices
from dcp_inspect.holdings.walk import holdings_of
from dcp_inspect.live.codes import CODES
from dcp_inspect.live.records import by_key
from dcp_inspect.live.state import faults
from dcp_inspect.live.state.digests import examined_entries
from dcp_inspect.live.state.local_shards import suspected_shards
from dcp_inspect.live.state.statefuls import RankState, resolve
from dcp_inspect.training.conversation import AbsentError, Conversation
from dcp_inspect.wording import counted, rank_list

Purpose = Literal["save", "rank-local save", "load"]

# A rank-local save keeps every rank's own value. A load fills meta tensors and pickles nothing.
_HARMLESS: dict[Purpose, set[str]] = {
    "save": set(),
    "rank-local save": {"values-differ", "shapes-differ", "local-shard"},
    "load": {"meta-tensor", "unpicklable-value", "nested-stateful", "non-string-key", "bad-chunks"},
}


@dataclass(frozen=True)
class StateVerdict:
    """The same on every rank. If `blocked`, DCP would hang or raise in a Stateful."""

    findings: tuple[Finding, ...]
    blocked: bool
    key_count: int = 0
    first_holder: Mapping[str, int] = field(default_factory=dict)  # by digest


class RankReview(NamedTuple):
    verdict: StateVerdict
    resolved: dict[Any, Any]
    holdings: dict[str, Holding]


def required_mapping(state: object) -> Mapping[Any, Any]:
    if not isinstance(state, Mapping):
        raise UsageError(
            f"A state dict is needed, not a {type(state).__name__}. Put modules and optimizers in "
            "a dict, as in {'model': model}."
        )
    return state


def review(state: object, talk: Conversation, purpose: Purpose) -> RankReview:
    state = required_mapping(state)
    mine = RankState()
    try:
        resolved = resolve(state, talk, mine)
        holdings = holdings_of(state, resolved)
        mine.holdings = examined_entries(holdings, resolved, digests=purpose != "load")
        verdict = talk.decide("state", mine, partial(_judge, purpose))
    except AbsentError as absent:
        message = f"No word from {rank_list(absent.ranks)} in {talk.timeout:g} s."
        fix = "Call check_state, like save, on every rank. If they are only slow, raise timeout=."
        finding = CODES.finding("rank-absent", message, fix, rank=min(absent.ranks, default=None))
        return RankReview(StateVerdict((finding,), blocked=True), {}, {})
    return RankReview(verdict, resolved, mine.holdings)


def _judge(purpose: Purpose, ranks: dict[int, RankState]) -> StateVerdict:
    findings, saving = list(faults.stateful_faults(ranks)), purpose != "load"
    if saving:  # a load sorts its keys
        findings += faults.order_faults(ranks)
    blocked = bool(findings)
    # Where a Stateful failed on one rank, the shards of the others would seem to have gaps.
    failed = tuple(f"{key}." for own in ranks.values() for key in (*own.stopped, *own.raised))
    table = by_key({rank: own.holdings for rank, own in ranks.items()})
    table = {key: held for key, held in table.items() if not key.startswith(failed)}
    first_holder: dict[str, int] = {}
    shards = suspected_shards(table) if saving else {}
    for key, held in table.items():
        findings += faults.defects(key, held)
        if saving:
            findings += faults.disagreements(key, held, shards.get(key))
        for rank, own in held.items():
            for digest in filter(None, own.digests):
                first_holder[digest] = min(rank, first_holder.get(digest, rank))
    if saving:
        findings += faults.uneven_keys(table, len(ranks))
    relevant = tuple(finding for finding in findings if finding.code not in _HARMLESS[purpose])
    return StateVerdict(relevant, blocked, len(table), first_holder)


def check_state(
    state_dict: Mapping[str, Any],
    *,
    process_group: dist.ProcessGroup | None = None,
    use_collectives: bool = True,
    timeout: float = 120.0,
) -> Report:
    """Find what would make a save hang, fail or lose data. Every rank gets the same report.

        report = di.check_state(state)  # on every rank, before dcp.save(state, ...)

    Args:
        state_dict: What you will save. Each Stateful's `state_dict` is called once, as in the
            save, but no collective that would hang is allowed to start. A fresh optimizer is left
            fresh, although `get_state_dict` makes it take a step.
        process_group, use_collectives: As you pass them to the save.
        timeout: Seconds after which a silent rank is reported.
    """
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    talk = Conversation(process_group, timeout)
    with without_routine_notices(), optimizers_untouched(required_mapping(state_dict)):
        verdict = review(state_dict, talk, "save" if use_collectives else "rank-local save").verdict
    if any(finding.code == "rank-absent" for finding in verdict.findings):
        everything = (Aspect("state", "the state itself"),)
        return Report(Outcome("not every rank took part", verdict.findings, (), everything))
    checked = [
        Aspect("statefuls", "the collectives and order of Statefuls"),
        Aspect("layouts", "placements, shapes and coverage"),
    ]
    not_checked = [
        Aspect("load", "whether it loads back, which `roundtrip` tries"),
        Aspect("finite", "NaN and Inf"),
    ]
    replicas = Aspect("replicas", "that copies on different ranks are equal")
    (checked if use_collectives else not_checked).append(replicas)
    if verdict.blocked:
        not_checked.append(Aspect("contents", "the contents of any Stateful that could not finish"))
    if not dist.is_initialized():
        not_checked.append(Aspect("ranks", "other ranks, since there is no process group"))
    title = f"{counted(verdict.key_count, 'key')} on {counted(len(talk.ranks), 'rank')}"
    return Report(Outcome(title, verdict.findings, tuple(checked), tuple(not_checked)))
