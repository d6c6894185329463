"""Keep an optimizer in step with its parameters, through renames and drops."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from dcp_inspect.errors import UNREADABLE
from dcp_inspect.export.codes import CODES
from dcp_inspect.findings import Finding
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.optimizer_keys import PARAMETER_LISTS, Groups, parameter_groups
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted
from dcp_inspect.writing import archives

# With `flatten_optimizer_state_dict`, each parameter has its own copy of its group's settings.
_FLAT_SETTING = re.compile(r"((?:.*\.)?param_groups\.)(.+)(\.[^.]+)")


class Optimizers:
    """The optimizers among an export's keys. `names` maps those keys to their new names."""

    def __init__(self, reader: Reader, names: Mapping[str, str], rank: int | None) -> None:
        self.names = dict(names)
        self.rewritten: dict[str, bytes] = {}
        """The new stored bytes of the objects that list parameters, by key."""
        self.findings: list[Finding] = []
        index = reader.index
        known = optimizer_keys.prefixes(index.keys)
        self._slots = optimizer_keys.by_parameter(optimizer_keys.state_keys(index.keys, known))
        new_keys = names.values() if known else ()
        self.new_states = optimizer_keys.state_keys(new_keys, optimizer_keys.prefixes(new_keys))
        roles = tensor_roles(index) if known else {}
        weights = [key for key, role in roles.items() if role == "model"]
        self.weights = weights or [key for key, role in roles.items() if role != "optimizer"]
        self._is_weight_exported = any(key in names for key in self.weights)
        self.lists: dict[str, Any] = {}  # the objects that list parameters, by key
        for key in names if known else ():
            if key in index.objects and PARAMETER_LISTS.search(key):
                with suppress(*UNREADABLE):  # copying it will tell
                    self.lists |= reader.read([key], rank)
        if known and any(names.get(key) != key for key in index.keys):
            self._weight_of = {end: keys[0] for end, keys in by_ending(self.weights).items()}
            self._follow_in_lists()
            self._follow_in_keys(reader, rank)

    def _follow_in_lists(self) -> None:
        groups = parameter_groups(self.lists)
        changed = {prefix: self._followed(prefix, old) for prefix, old in groups.items()}
        for key, value in self.lists.items():
            new = changed.get(optimizer_keys.group_prefix(key) or "", {})
            if all(
                new[number] == groups[prefix][number]
                for prefix, own in parameter_groups({key: value}).items()
                for number in own
            ):
                continue
            if key.endswith("param_groups"):
                value = [
                    {**group, **new[str(number)]} if str(number) in new else group
                    for number, group in enumerate(value)
                ]
            else:
                _, number, field = key.rsplit(".", 2)
                value = new[number][field]
            try:
                self.rewritten[key], self.lists[key] = archives.saved_object(value), value
            except TypeError:
                message = f"{quoted(key)} holds more than plain values, so it has its old names."
                fix = "Change them yourself, in state_dict(lazy=True)."
                self.findings.append(CODES.finding("optimizer-misfit", message, fix, key))

    def _followed(self, prefix: str, groups: Groups) -> Groups:
        followed: Groups = {}
        for number, group in groups.items():
            members = next(iter(group.values()))
            labels = group.get("param_names", members)
            if len(labels) != len(members):
                labels = members
            pairs = [*zip(group.get("params", members), labels, strict=True)]
            kept = [not self._is_dropped(prefix, str(p), str(label)) for p, label in pairs]
            # A group whose state alone is reset still needs a name, by which torch finds it.
            if not any(kept):
                kept = [self._weight_of.get(str(label)) in self.names for _, label in pairs]
            followed[number] = {
                field: [
                    self._new_member(prefix, field, name)
                    for name, keep in zip(names, kept, strict=False)
                    if keep
                ]
                for field, names in group.items()
            }
            if members and not any(kept):
                self.findings.append(
                    CODES.finding(
                        "param-group-emptied",
                        f"No parameter of group {number} of {quoted(f'{prefix}param_groups')} is "
                        "in the export. The group stays, so that the others keep their numbers.",
                        "Give the new optimizer an empty group in its place.",
                    )
                )
        return followed

    def _follow_in_keys(self, reader: Reader, rank: int | None) -> None:
        @cache
        def followed(prefix: str, parameter: str) -> str | None:
            stays = self._weight_of.get(parameter) in self.names
            is_gone = not stays and self._is_dropped(prefix, parameter, parameter)
            return None if is_gone else self._new_name(prefix, parameter)

        taken, objects = set(self.names.values()), reader.index.objects
        for key, name in list(self.names.items()):
            old, new = _FLAT_SETTING.fullmatch(key), _FLAT_SETTING.fullmatch(name)
            if not (old and new and key in objects) or old[2] != new[2] or old[2].isdecimal():
                continue
            prefix = old[1].removesuffix("param_groups.")
            if (parameter := followed(prefix, old[2])) is None:
                del self.names[key]
                continue
            if (renamed := f"{new[1]}{parameter}{new[3]}") not in taken:
                self.names[key] = renamed
            if old[3] == ".param_names":
                with suppress(*UNREADABLE, TypeError):  # copying it will tell, or it is no list
                    labels = reader.read([key], rank)[key]
                    kept = [now for label in labels if (now := followed(prefix, label))]
                    self.rewritten |= {} if kept == labels else {key: archives.saved_object(kept)}

    def _is_dropped(self, prefix: str, parameter: str, label: str) -> bool:
        """It goes with its state or, if it has none, with its weight."""
        if slots := self._slots.get(prefix, {}).get(parameter):
            others = (key for keys in self._slots[prefix].values() for key in keys.values())
            if any(key in self.names for key in slots.values()):
                return False
            if any(key in self.names for key in others):
                return True
        weight = self._weight_of.get(label)
        return self._is_weight_exported and weight is not None and weight not in self.names

    def _new_member(self, prefix: str, field: str, member: object) -> object:
        """A plain optimizer lists its parameters by number, and finds no state under "0"."""
        if not isinstance(member, str | int):
            return member
        name = self._new_name(prefix, str(member))
        if name == str(member) or (name.isdecimal() and field == "param_names"):
            return member
        return int(name) if name.isdecimal() else name

    def _new_name(self, prefix: str, parameter: str) -> str:
        """It follows its state or, if it has none, its weight."""
        if (name := self._state_name(prefix, parameter)) is not None:
            return name
        if (weight := self._weight_of.get(parameter, "")) not in self.names:
            return parameter
        new, root = self.names[weight], weight.removesuffix(parameter)
        if new in (weight, parameter):
            return parameter
        # The model itself may have moved, which a parameter with state shows.
        for other in self._slots.get(prefix, {}):
            name, moved = self._state_name(prefix, other), self.names.get(root + other, "")
            if name and moved.endswith(name) and new.startswith(moved.removesuffix(name)):
                return new.removeprefix(moved.removesuffix(name))
        return new.split(".", root.count("."))[-1]

    def _state_name(self, prefix: str, parameter: str) -> str | None:
        keys = self._slots.get(prefix, {}).get(parameter, {}).values()
        states = (self.new_states.get(self.names.get(key, "")) for key in keys)
        return next((state.parameter for state in states if state), None)


def by_ending(keys: Iterable[str]) -> dict[str, list[str]]:
    """Keys by each name that they could have inside a model, the shortest first."""
    endings: dict[str, list[str]] = {}
    for key in sorted(keys, key=len):
        parts = key.split(".")
        for start in range(len(parts)):
            endings.setdefault(".".join(parts[start:]), []).append(key)
    return endings
