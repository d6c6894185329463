"""Look over a state dict on all ranks together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch.distributed as dist

from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.live.state import faults
from dcp_inspect.live.state.board import AbsentError, Board
from dcp_inspect.live.state.gate import resolve
from dcp_inspect.values.in_memory.leaves import leaves
from dcp_inspect.values.in_memory.pieces import holding
from dcp_inspect.values.in_memory.quiet import without_routine_notices
from dcp_inspect.values.in_memory.records import Defect, Holding, Inventory
from dcp_inspect.wording import counted, rank_list

Purpose = Literal["save", "rank-local save", "load"]

# A rank-local save keeps every rank's own value. A load fills meta tensors and pickles nothing.
_HARMLESS: dict[Purpose, set[str]] = {
    "save": set(),
    "rank-local save": {"values-differ", "shapes-differ"},
    "load": {"meta-tensor", "unpicklable-value", "nested-stateful", "non-string-key"},
}


@dataclass(frozen=True)
class Verdict:
    """The same on every rank. If `blocked`, DCP would hang or raise in a Stateful."""

    findings: tuple[Finding, ...]
    blocked: bool
    key_count: int = 0
    first_holder: Mapping[str, int] = field(default_factory=dict)  # by digest


@dataclass(frozen=True)
class Review:
    verdict: Verdict
    resolved: dict[Any, Any]
    holdings: dict[str, Holding]


def review(state: object, board: Board, purpose: Purpose) -> Review:
    if not isinstance(state, Mapping):
        raise UsageError(
            f"A state dict is needed, not a {type(state).__name__}. Put modules and optimizers in "
            "a dict, as in {'model': model}."
        )
    inventory = Inventory()
    try:
        resolved = resolve(state, board, inventory)
        for leaf in leaves(resolved):
            held = holding(leaf, digests=purpose != "load")
            if leaf.key in inventory.holdings:
                held = held._replace(defect=Defect("duplicate-key", "is the name of two values"))
            inventory.holdings[leaf.key] = held
        verdict = board.decide("inventory", inventory, partial(_judge, purpose))
    except AbsentError as absent:
        message = f"No word from {rank_list(absent.ranks)} in {board.timeout:g} s."
        fix = "Call check_state, like save, on every rank. If they are only slow, raise timeout=."
        finding = Finding(
            "error", "rank-absent", message, fix, rank=min(absent.ranks, default=None)
        )
        return Review(Verdict((finding,), blocked=True), {}, {})
    return Review(verdict, resolved, inventory.holdings)


def _judge(purpose: Purpose, ranks: dict[int, Inventory]) -> Verdict:
    findings = list(faults.stateful_faults(ranks))
    if purpose != "load":  # which sorts its keys
        findings += faults.order_faults(ranks)
    blocked = bool(findings)
    # Where a Stateful failed on one rank, the shards of the others would seem to have gaps.
    failed = tuple(f"{key}." for own in ranks.values() for key in (*own.stopped, *own.raised))
    table = faults.by_key({rank: inventory.holdings for rank, inventory in ranks.items()})
    table = {key: held for key, held in table.items() if not key.startswith(failed)}
    first_holder: dict[str, int] = {}
    for key, held in table.items():
        findings += faults.defects(key, held)
        if purpose != "load":
            findings += faults.disagreements(key, held)
        for rank, own in held.items():
            for digest in filter(None, own.digests):
                first_holder[digest] = min(rank, first_holder.get(digest, rank))
    if purpose != "load":
        findings += faults.uneven_keys(table, len(ranks))
    relevant = tuple(finding for finding in findings if finding.code not in _HARMLESS[purpose])
    return Verdict(relevant, blocked, len(table), first_holder)


@without_routine_notices()
def check(
    state: object, group: dist.ProcessGroup | None, timeout: float, use_collectives: bool
) -> Outcome:
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    board = Board(group, timeout)
    verdict = review(state, board, "save" if use_collectives else "rank-local save").verdict
    title = f"{counted(verdict.key_count, 'key')} on {counted(len(board.ranks), 'rank')}"
    if any(finding.code == "rank-absent" for finding in verdict.findings):
        return Outcome("not every rank took part", verdict.findings, (), ("the state itself",))
    checked = ["the collectives and order of Statefuls", "placements, shapes and coverage"]
    not_checked = ["whether it loads back, which `roundtrip` tries", "NaN and Inf"]
    (checked if use_collectives else not_checked).append("that copies on different ranks are equal")
    if verdict.blocked:
        not_checked.append("the contents of any Stateful that could not finish")
    if not dist.is_initialized():
        not_checked.append("other ranks, since there is no process group")
    return Outcome(title, verdict.findings, tuple(checked), tuple(not_checked))
