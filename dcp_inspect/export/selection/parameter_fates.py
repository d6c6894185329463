"""Says what an export does to each of an optimizer's parameters: keep, rename or drop it.

The user selects and renames keys, not parameters. So a parameter follows the keys of its state or,
if it has none, the key of its weight. `Optimizers` then updates the lists that name parameters.

`prefix` is what precedes an optimizer's "state." in its keys. `parameter` is what follows it: a
name, or a number as text.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.optimizer_keys import StateKey


class ParameterFates:
    def __init__(
        self,
        names: Mapping[str, str],
        weights: Sequence[str],
        old_states: Mapping[str, StateKey],
        new_states: Mapping[str, StateKey],
    ) -> None:
        """`names` has the new names of the exported keys, and `new_states` is by those names."""
        self._names, self._new_states = names, new_states
        self._state_keys = optimizer_keys.by_parameter(old_states)
        self._weight_of = {ending: keys[0] for ending, keys in by_ending(weights).items()}
        self._exports_weights = any(key in names for key in weights)
        self._exports_state_of = {state.prefix for key, state in old_states.items() if key in names}

    def is_weight_exported(self, name: str) -> bool:
        return self._weight_of.get(name) in self._names

    def is_dropped(self, prefix: str, parameter: str, name: str) -> bool:
        """`name` is the parameter's name in the model, if its group records one."""
        state_keys = self._keys_of_state(prefix, parameter)
        if any(key in self._names for key in state_keys):
            return False
        if state_keys and prefix in self._exports_state_of:
            return True
        has_weight = name in self._weight_of
        return self._exports_weights and has_weight and not self.is_weight_exported(name)

    def new_name(self, prefix: str, parameter: str) -> str:
        by_state = self._new_name_by_state(prefix, parameter)
        if by_state is not None:
            return by_state
        if not self.is_weight_exported(parameter):
            return parameter
        old_key = self._weight_of[parameter]
        new_key = self._names[old_key]
        if new_key in (old_key, parameter):
            return parameter
        return self._without_root(new_key, prefix, old_key.removesuffix(parameter))

    def _without_root(self, new_key: str, prefix: str, old_root: str) -> str:
        """A weight's name within its model, which lay under `old_root`, such as "model."."""
        # The model itself may have moved. A parameter that has state shows where to.
        for other in self._state_keys.get(prefix, {}):
            name = self._new_name_by_state(prefix, other)
            key = self._names.get(old_root + other, "")
            if name and key.endswith(name):
                new_root = key.removesuffix(name)
                if new_key.startswith(new_root):
                    return new_key.removeprefix(new_root)
        return new_key.split(".", old_root.count("."))[-1]

    def _new_name_by_state(self, prefix: str, parameter: str) -> str | None:
        for key in self._keys_of_state(prefix, parameter):
            state = self._new_states.get(self._names.get(key, ""))
            if state:
                return state.parameter
        return None

    def _keys_of_state(self, prefix: str, parameter: str) -> list[str]:
        return list(self._state_keys.get(prefix, {}).get(parameter, {}).values())


def by_ending(keys: Iterable[str]) -> dict[str, list[str]]:
    """Keys by each name that they could have inside a model, the shortest first."""
    endings: dict[str, list[str]] = {}
    for key in sorted(keys, key=len):
        parts = key.split(".")
        for start in range(len(parts)):
            endings.setdefault(".".join(parts[start:]), []).append(key)
    return endings
