"""Search for the rename from one set of keys to another, and tell it as a few rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.folding import masked_parts
from dcp_inspect.keys.matching import Matches, Name, Parts, Shape, edits, match
from dcp_inspect.keys.optimizer_keys import StateKey
from dcp_inspect.keys.selecting import WRAPPERS, unwrapped
from dcp_inspect.wording import quoted

_Names = dict[str, dict[str, str]]
"""For each optimizer's prefix, its parameters' numbers to their names."""


@dataclass(frozen=True)
class KeySet:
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


def search(saved: KeySet, wanted: KeySet) -> Matches:
    return match(_names(saved, wanted), _names(wanted, saved))


def _names(side: KeySet, other: KeySet) -> dict[str, Name]:
    proven = _proven_names(side, other)
    names = {}
    for key, shape in side.shapes.items():
        spelled, kind = key, "plain"
        if state := side.states.get(key):
            kind = "numbered" if state.numbered else "named"
            if name := proven.get(state.prefix, {}).get(state.parameter):
                spelled, kind = f"{state.prefix}state.{name}.{state.slot}", "named"
        elif "param_groups" in key:
            kind = "flat option" if optimizer_keys.is_flat_option(key) else "option"
        kind += " object" if shape is None else " tensor"
        names[key] = Name(key, unwrapped(spelled), kind, shape)
    return names


def _proven_names(side: KeySet, other: KeySet) -> _Names:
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


class Rule(NamedTuple):
    change: str
    keys: int
    saved: str  # an example
    target: str


def rules(rename: Mapping[str, str]) -> tuple[Rule, ...]:
    """The changes that a rename makes, commonest first. One key can undergo several."""
    counts: Counter[str] = Counter()
    examples: dict[str, tuple[str, str]] = {}
    for saved, target in rename.items():
        for change in _changes(
            *(".".join(masked_parts(k.split("."), "0")) for k in (saved, target))
        ):
            counts[change] += 1
            examples.setdefault(change, (saved, target))
    return tuple(Rule(change, count, *examples[change]) for change, count in counts.most_common())


@lru_cache(maxsize=4096)
def _changes(saved: str, target: str) -> list[str]:
    had, has = (Counter(p for p in key.split(".")[:-1] if p in WRAPPERS) for key in (saved, target))
    changes = [_change((wrapper,), ()) for wrapper in had - has]
    changes += [_change((), (wrapper,)) for wrapper in has - had]
    old, new = unwrapped(saved), unwrapped(target)
    numbered = [parts[-3:-2] == ("state",) and parts[-2].isdecimal() for parts in (old, new)]
    if numbered[0] != numbered[1] and "state" in old and "state" in new:
        old, new = old[: old.index("state")], new[: new.index("state")]
        changes.append("name the parameters" if numbered[0] else "number the parameters")
    changes += [_change(*edit) for edit in edits(old, new)]
    return list(dict.fromkeys(changes)) or ["move a wrapper" if had else "change a number"]


def _change(old: Parts, new: Parts) -> str:
    before, after = (quoted(".".join(parts) + ".") for parts in (old, new))
    if old and new:
        return f"replace {before} with {after}"
    return f"remove {before}" if old else f"insert {after}"
