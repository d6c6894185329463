"""Find optimizers among flat keys. A prefix is empty, or ends with a dot."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

_GROUPS = re.compile(r"(?:^|\.)param_groups(?:$|\.)")
_STATE = re.compile(r"(?:^|\.)state\.")
_USUAL_SLOT = re.compile(r"\.(exp_avg|exp_avg_sq|momentum_buffer|square_avg)(?:$|\.)")
_FLAT_OPTION = re.compile(r"(?:^|\.)param_groups\.(?!\d+\.[^.]+$).+\.")
PARAMETER_LISTS = re.compile(r"(?:^|\.)param_groups(?:\.\d+\.(?:params|param_names))?$")
"""The objects that say which parameters an optimizer has. Up to torch 2.3 they were one."""
BASE_RATES = "base_lrs"
"""The entry in which a scheduler has each group's first learning rate."""


class StateKey(NamedTuple):
    prefix: str
    parameter: str  # its name or its number
    slot: str

    @property
    def numbered(self) -> bool:
        return self.parameter.isdecimal()


def group_prefix(key: str) -> str | None:
    found = _GROUPS.search(key) if "param_groups" in key else None
    if found is None:
        return None
    return key[: key.index("param_groups", found.start())]


def is_of_optimizer(key: str) -> bool:
    """By its name alone: state, an option or a list of parameters."""
    return bool(_STATE.search(key) or _GROUPS.search(key))


def is_flat_option(key: str) -> bool:
    """With `flatten_optimizer_state_dict`, options lie under a parameter's name, not a number."""
    return bool(_FLAT_OPTION.search(key))


def prefixes(keys: Iterable[str]) -> set[str]:
    found = set()
    for key in keys:
        prefix = group_prefix(key)
        if prefix is not None:
            found.add(prefix)
        elif _USUAL_SLOT.search(key):
            states = list(_STATE.finditer(key))
            if states:
                found.add(key[: states[-1].end() - len("state.")])
    return found


def state_keys(keys: Iterable[str], known: Collection[str]) -> dict[str, StateKey]:
    """The keys that are per-parameter state of the optimizers with the `known` prefixes."""
    states = {}
    for key in keys if known else ():
        at = key.find("state.")
        while at >= 0 and key[:at] not in known:
            at = key.find("state.", at + 1)
        parameter, _, slot = key[at + len("state.") :].rpartition(".")
        if at >= 0 and parameter:
            states[key] = StateKey(key[:at], parameter, slot)
    return states


def by_parameter(states: Mapping[str, StateKey]) -> dict[str, dict[str, dict[str, str]]]:
    """prefix -> parameter -> slot -> key"""
    nested: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key, (prefix, parameter, slot) in states.items():
        nested[prefix][parameter][slot] = key
    return {prefix: dict(parameters) for prefix, parameters in nested.items()}


Groups = dict[str, dict[str, list[Any]]]
"""A group's number -> "params" or "param_names" -> the list"""


def parameter_groups(objects: Mapping[str, Any]) -> dict[str, Groups]:
    """Each optimizer's groups, from objects by flat key in either flattening."""
    found: dict[str, Groups] = defaultdict(lambda: defaultdict(dict))
    for key, value in objects.items():
        prefix = group_prefix(key)
        if prefix is None or not PARAMETER_LISTS.search(key) or not isinstance(value, list):
            continue
        if key.endswith("param_groups"):
            lists: list[tuple[str, str, Any]] = []
            for position, group in enumerate(value):
                if isinstance(group, dict):
                    lists.append((str(position), "params", group.get("params")))
                    lists.append((str(position), "param_names", group.get("param_names")))
        else:
            _, number, field = key.rsplit(".", 2)
            lists = [(number, field, value)]
        for number, field, names in lists:
            if isinstance(names, list) and all(type(name) in (int, str) for name in names):
                found[prefix][number][field] = names
    return {prefix: dict(groups) for prefix, groups in found.items()}


def members(groups: Groups) -> dict[str, list[Any]]:
    """Each group's parameters, as numbers or names."""
    return {number: group["params"] for number, group in groups.items() if "params" in group}


def recorded_names(groups: Groups) -> dict[str, str]:
    """Numbers to names, for an optimizer that was made from `named_parameters()`."""
    names = {}
    for group in groups.values():
        pairs = zip(group.get("params", ()), group.get("param_names", ()), strict=False)
        for number, name in pairs:
            names[str(number)] = str(name)
    return names
