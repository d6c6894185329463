"""Describe what `dcp.load` would make of its target, without allocating or changing anything.

`report.py` calls `describe_target` first. It gets the record that the analysis works on, and the
live objects that only the rehearsal needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.nn import Module
from torch.optim import Optimizer

from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.holdings.leaves import Leaf, leaves
from dcp_inspect.holdings.record import Holding
from dcp_inspect.holdings.statefuls import is_stateful, wrapped_by
from dcp_inspect.holdings.torch_private import ShardedTensor
from dcp_inspect.holdings.untouched import optimizers_untouched, without_routine_notices
from dcp_inspect.holdings.walk import holding_of, holdings_of
from dcp_inspect.keys.optimizer_keys import BASE_RATES
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.planner import RenamingPlanner
from dcp_inspect.preflight.rehearsal.planning import PlannerRehearsal
from dcp_inspect.preflight.target import defects
from dcp_inspect.preflight.target.addresses import views_of
from dcp_inspect.preflight.target.live_optimizers import (
    LiveOptimizer,
    find_optimizers,
    recorded_groups,
)
from dcp_inspect.preflight.target.meta import review_meta
from dcp_inspect.preflight.target.record import Target
from dcp_inspect.wording import describe_error, quoted, some


@dataclass(frozen=True)
class LiveTarget:
    values: Mapping[str, Any]  # by flat key, in either flattening
    planning: PlannerRehearsal
    optimizers: Mapping[str, LiveOptimizer]  # by prefix


def describe_target(
    given: Any, planner: DefaultLoadPlanner, made_from: Any = ()
) -> tuple[Target, LiveTarget]:
    """`made_from` has the modules and optimizers whose state dicts are in `given`."""
    is_bare = not isinstance(given, Mapping)
    if is_bare and not is_stateful(given):
        raise UsageError(
            "preflight takes what dcp.load takes: a dict such as {'model': model}, or else one "
            f"module, optimizer or Stateful. It was given {type(given).__name__}."
        )
    passed = _modules_and_optimizers(made_from)
    top = {"": given} if is_bare else given
    with without_routine_notices():
        state, findings = _call_statefuls(top)
        findings += defects.review_inference_mode(top)
        if is_bare:
            # This stands for the load into its state dict, which is then the whole target.
            top = state = _state_of_bare(given, state)
            passed += wrapped_by(given)
            findings.append(_bare_target(given))
        try:
            planning = PlannerRehearsal(state, planner)
            target, values = _describe_state(top, state, planner, planning)
        except RecursionError:
            raise UsageError("The target contains itself, or is nested too deeply.") from None

        wrapped = {str(key): wrapped_by(value) for key, value in top.items() if is_stateful(value)}
        modules = []
        for parts in (passed, *wrapped.values()):
            modules += [part for part in parts if isinstance(part, Module)]
        optimizers = find_optimizers(target, values, top, wrapped, passed)
        unfilled, not_seen = review_meta(target, values, modules)
        target = replace(
            target,
            optimizers=recorded_groups(target, values, optimizers, modules),
            findings=(*findings, *target.findings, *unfilled),
            not_seen=(*_custom_statefuls(top), *not_seen),
        )
    return target, LiveTarget(values, planning, optimizers)


def _modules_and_optimizers(made_from: Any) -> list[Module | Optimizer]:
    found = []
    for source in made_from if isinstance(made_from, list | tuple) else [made_from]:
        parts = wrapped_by(source)
        if not parts:
            raise UsageError(
                "`made_from` takes modules and optimizers, such as [model, optimizer]. It was "
                f"given {type(source).__name__}, which holds neither."
            )
        found += parts
    return found


def _call_statefuls(top: Mapping[Any, Any]) -> tuple[dict[Any, Any], list[Finding]]:
    """In torch's order, which matters if they run collectives."""
    findings = []
    try:
        keys = sorted(top)
    except TypeError:
        keys = sorted(top, key=str)
        if torch.__version__ >= "2.7" or dist.is_initialized():  # 2.6 sorts only in a group
            message = "torch cannot sort the target's keys."
            findings.append(defects.invalid(message, "Make them all strings."))
    if not isinstance(top, MutableMapping) and not all(map(is_stateful, top.values())):
        message = "torch assigns to the target, which is read-only."
        findings.append(defects.invalid(message, "Use a dict."))
    state = {}
    with optimizers_untouched(top):
        for key in keys:
            try:
                state[key] = top[key].state_dict() if is_stateful(top[key]) else top[key]
            except Exception as error:
                message = f"state_dict() of {quoted(key)} raised {describe_error(error)}"
                fix = "dcp.load makes the same call. Repair it."
                findings.append(defects.invalid(message, fix, str(key)))
    return state, findings


def _state_of_bare(given: Any, state: Mapping[Any, Any]) -> dict[Any, Any]:
    state_dict = state.get("", {})  # it is absent if state_dict() raised
    if not isinstance(state_dict, Mapping):
        name = type(given).__name__
        raise UsageError(f"state_dict() of this {name} is no dict. Pass it as {{'name': object}}.")
    return dict(state_dict)


def _bare_target(given: Any) -> Finding:
    name = type(given).__name__
    message = f"dcp.load takes no bare {name}, so this report is about its state_dict()."
    fix = "Load into that dict and pass it to load_state_dict."
    return CODES.finding("bare-target", message, fix)


def _custom_statefuls(top: Mapping[Any, Any]) -> Iterator[Aspect]:
    custom = []
    for key, value in top.items():
        method = getattr(type(value), "state_dict", None)
        if is_stateful(value) and not getattr(method, "__module__", "").startswith("torch."):
            custom.append(key)
    if custom:
        yield Aspect("statefuls", f"what load_state_dict of {some(custom)} does with the values")


def _describe_state(
    top: Mapping[Any, Any],
    state: dict[Any, Any],
    planner: DefaultLoadPlanner,
    planning: PlannerRehearsal,
) -> tuple[Target, dict[str, Any]]:
    """All that the state dict itself shows, and its values by flat key."""
    flattens = planner.flatten_state_dict
    flat, idle_keys = _as_planned(list(leaves(state, lambda _: not flattens)), planning)
    holdings = holdings_of(top, state, flat)
    values = {leaf.key: leaf.value for leaf in flat}
    entries = {key: _with_lists(key, entry, values[key]) for key, entry in holdings.entries.items()}

    old_entries = {}
    for leaf in leaves(state, _was_one_object) if flattens else ():
        key = leaf.key
        if key in entries:
            old_entries[key] = entries[key]
        else:
            old_entries[key] = _with_lists(key, holding_of(leaf), leaf.value)
            values[key] = leaf.value

    findings = [*defects.review_entries(entries), *defects.review_mappings(state, flat)]
    if planning.refusal and not any(entry.defect("duplicate-key") for entry in entries.values()):
        findings.append(planning.refusal)
    target = Target(
        entries,
        old_entries,
        idle_keys,
        tuple(_empty_dicts(state)) if flattens else (),
        ties=holdings.ties,
        views=views_of(holdings.ties, values),
        defects=defects.by_key(old_entries | entries, values, planner),
        findings=tuple(findings),
        rank=holdings.rank,
        world_size=holdings.world_size,
        partial=planner.allow_partial_load,
        stock_planner=type(planner) in (DefaultLoadPlanner, RenamingPlanner),
        reads_zstd=torch.__version__ >= "2.7",
    )
    return target, values


def _was_one_object(branch: Leaf) -> bool:
    """Up to torch 2.3, a dict without tensors was not flattened."""
    return not defects.holds_tensor(branch.value)


def _as_planned(
    found: Sequence[Leaf], planning: PlannerRehearsal
) -> tuple[list[Leaf], frozenset[str]]:
    """The leaves that torch's planner sees, and the ShardedTensors that it drops.

    It rebuilds the containers first. That can drop one, or put None in its place.
    """
    planned = planning.flat_paths()
    if planned is None:
        return list(found), frozenset()
    kept, keys, idle_keys = [], set(), set()
    for leaf in found:
        key = leaf.key
        if key not in planned and isinstance(leaf.value, ShardedTensor):
            idle_keys.add(key)
        if key in planned or key in idle_keys:
            kept.append(leaf)
            keys.add(key)
    kept += [Leaf(path, None, False, path) for key, path in planned.items() if key not in keys]
    return kept, frozenset(idle_keys)


def _with_lists(key: str, entry: Holding, value: Any) -> Holding:
    """A `Holding` has only plain values, but groups and rates are judged whatever is in them."""
    is_judged = key.endswith(("param_groups", BASE_RATES))
    if is_judged and isinstance(value, list) and entry.value is None:
        return entry._replace(value=_plain_part(value))
    return entry


def _plain_part(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain_part(member) for member in value]
    if isinstance(value, dict):
        return {name: _plain_part(member) for name, member in value.items()}
    if type(value) in (int, str):
        return value
    return float(value) if isinstance(value, Real) else None


def _empty_dicts(branch: Any, prefix: str = "") -> Iterator[str]:
    for name, child in enumerate(branch) if isinstance(branch, list) else branch.items():
        if isinstance(child, torch.Tensor) or not isinstance(child, Mapping | list):
            continue
        if child:
            yield from _empty_dicts(child, f"{prefix}{name}.")
        elif isinstance(child, Mapping):
            yield f"{prefix}{name}"
