"""Search for the rename that repairs a load."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from dcp_inspect.preflight import optimizer_keys
from dcp_inspect.preflight.edits import unwrapped
from dcp_inspect.preflight.matching import Matches, Name, match
from dcp_inspect.preflight.optimizer_keys import Groups, StateKey, recorded_names
from dcp_inspect.preflight.records import Load, Shape, Target, Wanted

_Names = dict[str, dict[str, str]]
"""For each optimizer's prefix, its parameters' numbers to their names."""


@dataclass(frozen=True)
class _Side:
    shapes: Mapping[str, Shape | None]
    known_names: _Names

    @cached_property
    def states(self) -> dict[str, StateKey]:
        return optimizer_keys.state_keys(self.shapes, optimizer_keys.prefixes(self.shapes))

    def optimizers(self, numbered: bool) -> dict[str, dict[str, dict[str, str]]]:
        chosen = {key: state for key, state in self.states.items() if state.numbered == numbered}
        return optimizer_keys.by_parameter(chosen)

    def looks(self, parameters: Mapping[str, Mapping[str, str]]) -> dict[str, frozenset[object]]:
        """Each parameter's slots with their shapes."""
        return {
            parameter: frozenset((slot, self.shapes[key]) for slot, key in slots.items())
            for parameter, slots in parameters.items()
        }


def find_rename(load: Load, saved_groups: Mapping[str, Groups]) -> Matches:
    """Which flattening torch uses depends on the rename, so both may have to be tried."""
    if not load.missing or not load.unread:
        return Matches()
    names = {prefix: recorded_names(groups) for prefix, groups in saved_groups.items()}
    saved = _Side({key: load.shape(key) for key in load.source}, names)
    found = _search(saved, load.wanted, load.target)
    left = load.after(found.rename).missing
    if load.wanted is load.target.entries and any(
        key not in load.target.old_entries for key in left
    ):
        old = _search(saved, load.target.old_entries, load.target)
        repaired = load.after(old.rename)
        if repaired.wanted is load.target.old_entries and not any(
            repaired.wanted[key].shape is None and key not in load.wanted
            for key in repaired.missing
        ):
            return old
    return found


def target_groups(target: Target) -> dict[str, Groups]:
    return optimizer_keys.parameter_groups({k: w.value for k, w in target.entries.items()})


def _search(saved: _Side, entries: Mapping[str, Wanted], target: Target) -> Matches:
    names = {prefix: recorded_names(groups) for prefix, groups in target_groups(target).items()}
    for prefix, parameters in target.optimizers.items():
        live = {number: p.name for number, p in parameters.items() if p.name}
        names[prefix] = live | names.get(prefix, {})
    wanted = _Side({key: entry.shape for key, entry in entries.items()}, names)
    return match(_names(saved, wanted), _names(wanted, saved))


def _names(side: _Side, other: _Side) -> dict[str, Name]:
    proven = _proven_names(side, other)
    names = {}
    for key, shape in side.shapes.items():
        spelled, kind = key, "plain"
        if state := side.states.get(key):
            kind = "numbered" if state.numbered else "named"
            if name := proven.get(state.prefix, {}).get(state.parameter):
                spelled, kind = f"{state.prefix}state.{name}.{state.slot}", "named"
        elif "param_groups" in key:
            kind = "group"
        kind += " object" if shape is None else " tensor"
        names[key] = Name(key, unwrapped(spelled), kind, shape)
    return names


def _proven_names(side: _Side, other: _Side) -> _Names:
    """Names for numbered parameters, where the other side uses names. Position is no proof."""
    numbered, named = side.optimizers(numbered=True), other.optimizers(numbered=False)
    if not named or other.optimizers(numbered=True):
        return {}
    proven = {}
    for prefix, parameters in numbered.items():
        partner = next(iter(named)) if len(numbered) == len(named) == 1 else prefix
        proven[prefix] = side.known_names.get(prefix) or _by_unique_shape(
            side.looks(parameters), other.looks(named.get(partner, {}))
        )
    return proven


def _by_unique_shape(
    numbered: Mapping[str, frozenset[object]], named: Mapping[str, frozenset[object]]
) -> dict[str, str]:
    counts = Counter(numbered.values())
    if counts != Counter(named.values()):
        return {}
    names = {look: name for name, look in named.items()}
    return {number: names[look] for number, look in numbered.items() if counts[look] == 1}
