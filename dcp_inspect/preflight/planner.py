"""A LoadPlanner that reads a checkpoint under other names.

Users pass it to `dcp.load`. `optimizers/groups.py` borrows its translation of parameter names.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, Metadata, ReadItem

from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.selecting import Rename, renamed


class RenamingPlanner(DefaultLoadPlanner):
    """A planner for `dcp.load` that reads the checkpoint under other names.

    `rename` maps the checkpoint's keys to the target's, or is a function that does. The parameter
    names inside an optimizer's `param_groups` follow its state keys. `flatten_state_dict`,
    `flatten_sharded_tensors` and `allow_partial_load` are as in `DefaultLoadPlanner`.

        dcp.load(state, checkpoint_id=path, planner=RenamingPlanner(report.rename))
    """

    def __init__(
        self,
        rename: Rename,
        *,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        allow_partial_load: bool = False,
    ) -> None:
        super().__init__(flatten_state_dict, flatten_sharded_tensors, allow_partial_load)
        # Renaming no keys refuses a `rename` of the wrong type now, and not during a load.
        renamed(keys=(), rename=rename, known=rename if isinstance(rename, Mapping) else ())
        self.rename = rename
        self._saved_keys: dict[str, str] = {}  # by the target's keys
        self._parameter_names: dict[str, dict[str, str]] = {}

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        if metadata is not None:
            # The storage reader shares the original, and must go on seeing the saved names.
            metadata = copy.copy(metadata)
            entries = metadata.state_dict_metadata
            names = renamed(list(entries), self.rename, self._keys_allowed_in_rename(entries))
            metadata.state_dict_metadata = {names[key]: entry for key, entry in entries.items()}
            self._saved_keys = {new: old for old, new in names.items()}
        super().set_up_planner(state_dict, metadata, is_coordinator)

    def _keys_allowed_in_rename(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        """One rank of a rank-local save sees only some keys, so a mapping may hold others too."""
        if isinstance(self.rename, Mapping) and not keys.keys().isdisjoint(self.rename):
            return self.rename
        return keys

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        self._parameter_names = parameter_names(self._saved_keys, self.state_dict)
        return replace(plan, items=[self._from_saved_key(item) for item in plan.items])

    def _from_saved_key(self, item: ReadItem) -> ReadItem:
        stored = item.storage_index
        return replace(item, storage_index=replace(stored, fqn=self._saved_keys[stored.fqn]))

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        super().load_bytes(read_item, value)
        if self.flatten_state_dict and optimizer_keys.PARAMETER_LISTS.search(key):
            loaded: Any = self.original_state_dict
            for part in self.mappings[key]:
                loaded = loaded[part]
            self._rename_parameters(key, loaded)

    def _rename_parameters(self, key: str, loaded: Any) -> None:
        """With the saved names in a group, set_state_dict would not find the group's options."""
        prefix = optimizer_keys.group_prefix(key) or ""
        saved = _parameter_lists(key, loaded, prefix)
        wanted = _parameter_lists(key, self.state_dict[key], prefix)  # the flat dict still has them
        names = self._parameter_names.get(prefix, {})
        for number in saved.keys() & wanted.keys():
            saved[number][:] = translated(saved[number], wanted[number], names)


def _parameter_lists(key: str, value: Any, prefix: str) -> dict[str, list[Any]]:
    return optimizer_keys.members(optimizer_keys.parameter_groups({key: value}).get(prefix, {}))


def parameter_names(
    saved_keys: Mapping[str, str], loaded: Container[str]
) -> dict[str, dict[str, str]]:
    """For each optimizer's prefix, what the target calls each saved parameter.

    `saved_keys` maps the renamed keys to the saved ones. Only the keys in `loaded` count.
    """
    wanted = optimizer_keys.state_keys(saved_keys, optimizer_keys.prefixes(saved_keys))
    saved_prefixes = optimizer_keys.prefixes(saved_keys.values())
    saved = optimizer_keys.state_keys([saved_keys[key] for key in wanted], saved_prefixes)
    names: dict[str, dict[str, str]] = {}
    for key, state in wanted.items():
        saved_state = saved.get(saved_keys[key])
        if saved_state is not None and key in loaded:
            names.setdefault(state.prefix, {})[saved_state.parameter] = state.parameter
    return names


def translated(saved: list[Any], wanted: list[Any], names: Mapping[str, str]) -> list[Any]:
    """A saved group's parameters, as the target's group `wanted` would call them."""
    same_length = len(saved) == len(wanted)
    if all(type(name) is int for name in wanted):
        # Optimizer.load_state_dict pairs this list with its parameters by position.
        return wanted if same_length else saved
    present = set(wanted)
    result = []
    for position, name in enumerate(saved):
        if str(name) in names:
            result.append(names[str(name)])
        elif name in present or not same_length:
            result.append(name)
        else:
            # A parameter without state is in no key, so only its position tells its new name.
            result.append(wanted[position])
    return result
