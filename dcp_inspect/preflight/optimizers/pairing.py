"""Pair each optimizer of the target with the saved one whose keys it gets. For `review.py`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.matching import Parts, endings
from dcp_inspect.keys.optimizer_keys import Groups, group_prefix, recorded_names
from dcp_inspect.preflight.load import Load, optimizer_label
from dcp_inspect.preflight.planner import parameter_names
from dcp_inspect.preflight.target.record import Parameter

State = Mapping[str, Mapping[str, str]]
"""parameter -> slot -> key"""

AS_SAVED = "Build the optimizer with the parameters, groups and order of the run that saved."


class Optimizers:
    """The optimizers' keys of both sides, sorted by prefix once. A job can have thousands."""

    def __init__(self, load: Load) -> None:
        self.load = load
        target = load.target
        self._saved_prefixes = optimizer_keys.prefixes(load.index.keys)
        # An empty dict in the place of a saved optimizer, or of its state, is a fresh optimizer.
        empty = {f"{key}.".removesuffix("state.") for key in target.empty_dicts}
        prefixes = optimizer_keys.prefixes(target.entries) | (empty & self._saved_prefixes)
        self.prefixes = sorted(prefixes)
        self._wanted = _state(load.wanted, prefixes)
        self._saved = _state(load.source, prefixes | self._saved_prefixes)
        self.missing_options = _options(load.missing)
        self.unread_options = _options(load.unread)
        self.saved_options = _options(load.source)
        # The saved prefix of each optimizer whose groups are loaded.
        self.origins: dict[str, str] = {}
        for prefix, keys in _options(load.matched).items():
            origin = group_prefix(load.source[keys[-1]])
            if origin is not None:
                self.origins[prefix] = origin

    def state_keys(self, prefix: str) -> list[str]:
        """The target's."""
        return keys_of(self._wanted.get(prefix, {}))

    def paired(self, prefix: str) -> OptimizerLoad | None:
        """None if the checkpoint has no such optimizer."""
        origin = self.origins.get(prefix, prefix)
        if origin not in self._saved_prefixes and prefix not in self._saved:
            return None
        saved = self._saved.get(origin, {}) | self._saved.get(prefix, {})
        wanted = self._wanted.get(prefix, {})
        return OptimizerLoad(self, prefix, saved, wanted, self.load.groups.get(origin, {}))

    @cached_property
    def spare_options(self) -> dict[str, list[str]]:
        """Those of the saved optimizers that no optimizer of the target gets."""
        used = set(self.origins.values())
        return {prefix: keys for prefix, keys in self.unread_options.items() if prefix not in used}

    @cached_property
    def spare_names(self) -> list[str]:
        return sorted(prefix[:-1] for prefix in self.spare_options)

    @cached_property
    def twins(self) -> dict[str, list[str]]:
        """For each name that a tied key may have inside its model, the other keys' names there."""
        twins = defaultdict(list)
        for first, *others in self.load.target.ties:
            for other in others:
                for one, two in _without_shared_starts(first, other):
                    twins[one].append(two)
                    twins[two].append(one)
        return dict(twins)

    @cached_property
    def parameter_endings(self) -> set[Parts]:
        """Whatever could be the name of a parameter that the target has."""
        target = self.load.target
        names = [key for key, entry in self.load.wanted.items() if entry.shape is not None]
        for prefix, groups in target.groups.items():
            names += map(str, target.parameters[prefix])
            names += [*recorded_names(groups).values(), *target.live_names(prefix).values()]
        return endings(names)

    @cached_property
    def translations(self) -> dict[str, dict[str, str]]:
        """By prefix, the names that RenamingPlanner puts in the loaded groups."""
        return parameter_names(self.load.source, self.load.wanted)


def _without_shared_starts(first: str, second: str) -> Iterator[tuple[str, str]]:
    """Both keys as they are, and after each further part that they start with alike."""
    while True:
        yield first, second
        start, _, first = first.partition(".")
        other_start, _, second = second.partition(".")
        if start != other_start or not first or not second:
            return


def _state(keys: Iterable[str], prefixes: set[str]) -> dict[str, dict[str, dict[str, str]]]:
    return optimizer_keys.by_parameter(optimizer_keys.state_keys(keys, prefixes))


def _options(keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys of parameter groups, by prefix."""
    found: dict[str, list[str]] = {}
    for key in keys:
        prefix = group_prefix(key)
        if prefix is not None:
            found.setdefault(prefix, []).append(key)
    return found


def keys_of(state: State, parameters: Iterable[str] | None = None) -> list[str]:
    keys: list[str] = []
    for parameter in state if parameters is None else parameters:
        keys += state[parameter].values()
    return keys


@dataclass(frozen=True)
class OptimizerLoad:
    """One optimizer of the target, and the saved one whose keys it gets."""

    among: Optimizers
    prefix: str
    saved: State
    wanted: State
    saved_groups: Groups

    @property
    def load(self) -> Load:
        return self.among.load

    @property
    def label(self) -> str:
        return optimizer_label(self.prefix)

    @property
    def groups(self) -> Groups:
        return self.load.target.groups.get(self.prefix, {})

    @cached_property
    def live(self) -> dict[str, Parameter]:
        return self.load.target.live_parameters(self.prefix)

    @cached_property
    def names(self) -> dict[str, str]:
        """Of numbered parameters."""
        return recorded_names(self.groups) | self.load.target.live_names(self.prefix)

    @cached_property
    def options(self) -> dict[str, dict[str, Any]]:
        """The saved ones, by a group's number or, if they are flattened, a parameter's name."""
        found: dict[str, dict[str, Any]] = defaultdict(dict)
        start = f"{self.prefix}param_groups"
        for key in self.among.saved_options.get(self.prefix, ()):
            saved_key = self.load.source[key]
            if saved_key not in self.load.objects:
                continue
            value = self.load.objects[saved_key]
            if key != start:
                owner, _, option = key.removeprefix(f"{start}.").rpartition(".")
                found[owner][option] = value
            elif isinstance(value, list):  # up to torch 2.3, all groups were one object
                for number, group in enumerate(value):
                    found[str(number)] = group if isinstance(group, dict) else {}
        return found

    def keeps_its_number(self, parameter: str) -> bool:
        """Whether it has state that comes from the same number, which a rename could change."""
        keys = self.wanted.get(parameter, {}).values()
        sources = [self.load.source[key] for key in keys if key in self.load.source]
        return bool(sources) and all(f"state.{parameter}." in source for source in sources)
