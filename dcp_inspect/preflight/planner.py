"""A LoadPlanner that reads a checkpoint under other names."""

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
        renamed((), rename, rename if isinstance(rename, Mapping) else ())  # refuse other types now
        self.rename = rename
        self._saved_keys: dict[str, str] = {}

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        if metadata is not None:
            # The storage reader shares the original, and must go on seeing the saved names.
            metadata, entries = copy.copy(metadata), metadata.state_dict_metadata
            names = renamed(list(entries), self.rename, self._known(entries))
            metadata.state_dict_metadata = {names[key]: entry for key, entry in entries.items()}
            self._saved_keys = {new: old for old, new in names.items()}
        super().set_up_planner(state_dict, metadata, is_coordinator)

    def _known(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        """One rank of a rank-local save sees only some keys, so a mapping may hold others too."""
        if isinstance(self.rename, Mapping) and not keys.keys().isdisjoint(self.rename):
            return self.rename
        return keys

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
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
        # The flat dict still holds the target's own list.
        saved, own = (
            optimizer_keys.members(optimizer_keys.parameter_groups({key: value}).get(prefix, {}))
            for value in (loaded, self.state_dict[key])
        )
        names = parameter_names(self._saved_keys, self.state_dict, prefix)
        for number in saved.keys() & own.keys():
            saved[number][:] = translated(saved[number], own[number], names)


def parameter_names(
    sources: Mapping[str, str], loaded: Container[str], prefix: str
) -> dict[str, str]:
    """An optimizer's saved parameter names to the target's. `sources` has each key's saved name."""
    new = optimizer_keys.state_keys(sources, {prefix})
    saved = [sources[key] for key in new]
    old = optimizer_keys.state_keys(saved, optimizer_keys.prefixes(sources.values()))
    return {
        old[source].parameter: state.parameter
        for (key, state), source in zip(new.items(), saved, strict=True)
        if source in old and key in loaded
    }


def translated(saved: list[Any], own: list[Any], names: Mapping[str, str]) -> list[Any]:
    same_length = len(saved) == len(own)
    if all(type(name) is int for name in own):
        # Optimizer.load_state_dict pairs this list with its parameters by position.
        return own if same_length else saved
    # A parameter without state is in no key, so only its position tells its new name.
    present = set(own)
    by_position = zip(saved, own if same_length else saved, strict=True)
    return [names.get(str(old), old if old in present else new) for old, new in by_position]
