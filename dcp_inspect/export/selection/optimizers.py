"""Keeps an optimizer's `param_groups` in step with its parameters, through renames and drops.

The groups list parameters by name, inside stored objects that `rename` does not reach.
`ExportContents` makes one `Optimizers`, and the writers store its `rewritten` objects.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import compress
from typing import Any

from dcp_inspect.errors import UNREADABLE
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.selection.parameter_fates import ParameterFates
from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import Index
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.optimizer_keys import PARAMETER_LISTS, Groups, StateKey, parameter_groups
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted
from dcp_inspect.writing import archives

# With `flatten_optimizer_state_dict`, each parameter has its own copy of its group's settings.
_FLAT_SETTING = re.compile(
    r"(?P<prefix>(?:.*\.)?)param_groups\.(?P<parameter>.+)\.(?P<setting>[^.]+)"
)


class Optimizers:
    """The optimizers among an export's keys. `names` maps those keys to their new names."""

    def __init__(self, reader: Reader, names: Mapping[str, str], rank: int | None) -> None:
        self._reader, self._rank = reader, rank
        self.names = dict(names)
        self.rewritten: dict[str, bytes] = {}
        """The new stored bytes of the objects that list parameters, by key."""
        self.lists: dict[str, Any] = {}
        """The objects that list parameters, as they are exported, by key."""
        self.weights: list[str] = []
        """The keys of the source's weights, exported or not."""
        self.new_states: dict[str, StateKey] = {}
        """The exported state, by new name."""
        self.findings: list[Finding] = []

        index = reader.index
        prefixes = optimizer_keys.prefixes(index.keys)
        if not prefixes:
            return
        self.weights = _weight_keys(index)
        new_prefixes = optimizer_keys.prefixes(names.values())
        self.new_states = optimizer_keys.state_keys(names.values(), new_prefixes)
        for key in names:
            if key in index.objects and PARAMETER_LISTS.search(key):
                with suppress(*UNREADABLE):  # the writer reports it, when it copies the object
                    self.lists |= reader.read([key], rank)
        if any(names.get(key) != key for key in index.keys):
            old_states = optimizer_keys.state_keys(index.keys, prefixes)
            self._fates = ParameterFates(names, self.weights, old_states, self.new_states)
            self._update_lists()
            self._update_flat_settings()

    def _update_lists(self) -> None:
        old = parameter_groups(self.lists)
        new = {prefix: self._updated_groups(prefix, groups) for prefix, groups in old.items()}
        for key, value in self.lists.items():
            # An object holds one list of one group or, up to torch 2.3, all of the groups.
            for prefix, held in parameter_groups({key: value}).items():
                if any(new[prefix][number] != old[prefix][number] for number in held):
                    self._rewrite_list(key, _with_groups(key, value, new[prefix]))

    def _rewrite_list(self, key: str, value: Any) -> None:
        try:
            self.rewritten[key] = archives.saved_object(value)
            self.lists[key] = value
        except TypeError:
            message = f"{quoted(key)} holds more than plain values, so it has its old names."
            fix = "Change them yourself, in state_dict(lazy=True)."
            self.findings.append(CODES.finding("optimizer-misfit", message, fix, key))

    def _updated_groups(self, prefix: str, groups: Groups) -> Groups:
        updated: Groups = {}
        for number, group in groups.items():
            is_kept = self._kept_members(prefix, group)
            updated[number] = {}
            for field, members in group.items():
                kept = compress(members, is_kept)
                updated[number][field] = [self._new_member(prefix, field, one) for one in kept]
            if is_kept and not any(is_kept):
                message = (
                    f"No parameter of group {number} of {quoted(f'{prefix}param_groups')} is in "
                    "the export. The group stays, so that the others keep their numbers."
                )
                fix = "Give the new optimizer an empty group in its place."
                self.findings.append(CODES.finding("param-group-emptied", message, fix))
        return updated

    def _kept_members(self, prefix: str, group: Mapping[str, list[Any]]) -> list[bool]:
        """For each parameter of a group, whether it stays in the group."""
        parameters = group["params"] if "params" in group else group["param_names"]
        names = group.get("param_names", parameters)
        if len(names) != len(parameters):
            names = parameters
        is_kept = [
            not self._fates.is_dropped(prefix, str(parameter), str(name))
            for parameter, name in zip(parameters, names, strict=True)
        ]
        if any(is_kept):
            return is_kept
        # A group whose state alone is reset still needs a name, by which torch finds it.
        return [self._fates.is_weight_exported(str(name)) for name in names]

    def _new_member(self, prefix: str, field: str, member: int | str) -> int | str:
        name = self._fates.new_name(prefix, str(member))
        if name == str(member):
            return member
        if not name.isdecimal():
            return name
        # A plain optimizer lists its parameters by number, and would find no state under "0".
        return member if field == "param_names" else int(name)

    def _update_flat_settings(self) -> None:
        """These have the parameter's name in their keys, so the keys change."""

        @cache
        def new_name(prefix: str, parameter: str) -> str | None:
            has_weight = self._fates.is_weight_exported(parameter)
            if not has_weight and self._fates.is_dropped(prefix, parameter, parameter):
                return None
            return self._fates.new_name(prefix, parameter)

        taken = set(self.names.values())
        for key, name in list(self.names.items()):
            old, new = _FLAT_SETTING.fullmatch(key), _FLAT_SETTING.fullmatch(name)
            if not old or not new or key not in self._reader.index.objects:
                continue
            is_renamed_by_user = old["parameter"] != new["parameter"]
            if is_renamed_by_user or old["parameter"].isdecimal():
                continue
            parameter = new_name(old["prefix"], old["parameter"])
            if parameter is None:
                del self.names[key]
                continue
            renamed = f"{new['prefix']}param_groups.{parameter}.{new['setting']}"
            if renamed not in taken:
                self.names[key] = renamed
            if old["setting"] == "param_names":
                with suppress(*UNREADABLE, TypeError):  # the writer reports it, or it is no list
                    members = self._reader.read([key], self._rank)[key]
                    updated = [new_name(old["prefix"], member) for member in members]
                    if updated != members:
                        self.rewritten[key] = archives.saved_object(list(filter(None, updated)))


def _weight_keys(index: Index) -> list[str]:
    roles = tensor_roles(index)
    weights = [key for key, role in roles.items() if role == "model"]
    return weights or [key for key, role in roles.items() if role != "optimizer"]


def _with_groups(key: str, value: Any, groups: Groups) -> Any:
    """The object at `key`, with its lists of parameters taken from `groups`."""
    if not key.endswith("param_groups"):
        _, number, field = key.rsplit(".", 2)
        return groups[number][field]
    updated = list(value)
    for position, group in enumerate(value):
        if str(position) in groups:
            updated[position] = {**group, **groups[str(position)]}
    return updated
