"""Which live optimizer is behind each optimizer state in the target. For `describe.py`.

Only what the caller passed is looked at: the Statefuls of the target, and `made_from`. A live
optimizer shows which parameters are trainable, and lets its `load_state_dict` be rehearsed.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import Module
from torch.optim import Optimizer

from dcp_inspect.keys.optimizer_keys import group_prefix, state_keys
from dcp_inspect.preflight.target.addresses import address
from dcp_inspect.preflight.target.record import Parameter, Target


class LiveGroup(NamedTuple):
    optimizer: Optimizer
    options: Mapping[str, Any]
    parameters: Mapping[str, Any]  # by the number or name that the state dict gives each


class LiveOptimizer(NamedTuple):
    """The groups behind one prefix. They may be those of several optimizers, merged."""

    groups: Sequence[LiveGroup]
    is_called_by_dcp: bool  # it stands in the target itself


def find_optimizers(
    target: Target,
    values: Mapping[str, Any],
    top: Mapping[Any, Any],
    wrapped: Mapping[str, Sequence[Module | Optimizer]],
    passed: Sequence[Module | Optimizer],
) -> dict[str, LiveOptimizer]:
    """By prefix. `wrapped` has what each top-level Stateful is or holds, by its key."""
    everything = _optimizers(chain(passed, *wrapped.values()))
    if not everything:
        return {}
    by_state = _by_state(target, values, everything)
    owners = {group_prefix(key): entry.owner for key, entry in target.entries.items()}
    in_target = set(map(id, top.values()))
    found = {}
    for prefix, labels in target.parameters.items():
        owner = owners.get(prefix)
        of_owner = _optimizers(wrapped[owner]) if owner is not None else []
        candidates = by_state.get(prefix) or of_owner or _optimizers(passed)
        optimizers = _with_count(candidates, len(labels))
        if optimizers:
            is_called_by_dcp = id(optimizers[0]) in in_target
            found[prefix] = LiveOptimizer(list(_groups(optimizers, labels)), is_called_by_dcp)
    return found


def _optimizers(parts: Iterable[Module | Optimizer]) -> list[Optimizer]:
    """Each once. A wrapper that has no groups is none."""
    distinct = {id(part): part for part in parts if isinstance(part, Optimizer)}
    return [optimizer for optimizer in distinct.values() if hasattr(optimizer, "param_groups")]


def _by_state(
    target: Target, values: Mapping[str, Any], optimizers: Sequence[Optimizer]
) -> dict[str, list[Optimizer]]:
    """By prefix, the optimizers whose very tensors are in the target."""
    prefixes: dict[Hashable, str] = {}
    for key, state in state_keys(target.entries, target.parameters).items():
        prefixes[address(values[key])] = state.prefix
    prefixes.pop(None, None)
    found: dict[str, list[Optimizer]] = {}
    for optimizer in optimizers:
        for where in map(address, _state_values(optimizer)):
            if where in prefixes:
                found.setdefault(prefixes[where], []).append(optimizer)
                break
    return found


def _state_values(optimizer: Optimizer) -> Iterator[Any]:
    for slots in vars(optimizer).get("state", {}).values():
        if isinstance(slots, dict):
            yield from slots.values()


def _with_count(optimizers: Sequence[Optimizer], count: int) -> Sequence[Optimizer]:
    """The only choice among them that has so many parameters, or none."""
    # A state dict may describe one optimizer, or several merged into one.
    candidates: list[Sequence[Optimizer]] = [[optimizer] for optimizer in optimizers]
    if len(optimizers) > 1:
        candidates.append(optimizers)
    fitting = [choice for choice in candidates if sum(map(_parameter_count, choice)) == count]
    return fitting[0] if len(fitting) == 1 else ()


def _parameter_count(optimizer: Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


def _groups(optimizers: Sequence[Optimizer], labels: Sequence[Any]) -> Iterator[LiveGroup]:
    """A state dict lists the parameters in the order of the groups."""
    remaining = iter(labels)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters = {str(next(remaining)): parameter for parameter in group["params"]}
            yield LiveGroup(optimizer, group, parameters)


def recorded_groups(
    target: Target,
    values: Mapping[str, Any],
    optimizers: Mapping[str, LiveOptimizer],
    modules: Sequence[Module],
) -> dict[str, list[dict[str, Parameter]]]:
    """The plain facts about live optimizers, for `Target.optimizers`."""
    if not optimizers:
        return {}
    names: dict[int, str] = {}
    for module in modules:
        names.update((id(parameter), name) for name, parameter in module.named_parameters())
    keys: dict[Hashable, str] = {}
    for key in target.entries:
        keys.setdefault(address(values[key]), key)  # of tied keys the first, as torch names them
    keys.pop(None, None)

    def facts(parameter: Any) -> Parameter:
        name, key = names.get(id(parameter)), keys.get(address(parameter))
        return Parameter(name, key, parameter.requires_grad)

    recorded: dict[str, list[dict[str, Parameter]]] = {prefix: [] for prefix in optimizers}
    for prefix, optimizer in optimizers.items():
        for group in optimizer.groups:
            recorded[prefix].append({label: facts(one) for label, one in group.parameters.items()})
    return recorded
