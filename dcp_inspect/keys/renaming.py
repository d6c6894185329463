"""Search for the rename from one set of keys to another, and tell it as a few rules.

Preflight and diff call this. It adds what is known about optimizers' keys to `matching.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.folding import masked_parts
from dcp_inspect.keys.matching import Matches, Name, Parts, Shape, changes, match
from dcp_inspect.keys.optimizer_keys import StateKey
from dcp_inspect.keys.selecting import WRAPPERS, unwrapped
from dcp_inspect.wording import quoted

_Names = dict[str, dict[str, str]]
"""For each optimizer's prefix, its parameters' numbers to their names."""
_SlotShapes = frozenset[tuple[str, Shape | None]]
"""The entries of one parameter's state, with their shapes."""


@dataclass(frozen=True)
class KeySet:
    """One side's keys. An object has no shape."""

    shapes: Mapping[str, Shape | None]
    known_names: _Names

    @cached_property
    def states(self) -> dict[str, StateKey]:
        return optimizer_keys.state_keys(self.shapes, optimizer_keys.prefixes(self.shapes))

    def optimizers(self, numbered: bool) -> dict[str, dict[str, dict[str, str]]]:
        chosen = {key: state for key, state in self.states.items() if state.numbered == numbered}
        return optimizer_keys.by_parameter(chosen)

    def slot_shapes(self, parameters: Mapping[str, Mapping[str, str]]) -> dict[str, _SlotShapes]:
        found = {}
        for parameter, slots in parameters.items():
            found[parameter] = frozenset((slot, self.shapes[key]) for slot, key in slots.items())
        return found


def search(saved: KeySet, wanted: KeySet) -> Matches:
    return match(_names(saved, wanted), _names(wanted, saved))


def _names(side: KeySet, other: KeySet) -> dict[str, Name]:
    """Each key as `match` is to see it: without wrappers, and with the kind of thing that it is.

    Optimizer state is "numbered" or "named", by how it refers to its parameter. An "option" lies in
    `param_groups`, and all else is "plain".
    """
    proven = _proven_names(side, other)
    names = {}
    for key, shape in side.shapes.items():
        spelled, kind = key, "plain"
        state = side.states.get(key)
        if state:
            kind = "numbered" if state.numbered else "named"
            name = proven.get(state.prefix, {}).get(state.parameter)
            if name:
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
        # Optimizers are paired by their prefixes, unless each side has only one.
        partner = next(iter(named)) if len(numbered) == len(named) == 1 else prefix
        proven[prefix] = side.known_names.get(prefix) or _by_unique_shape(
            side.slot_shapes(parameters), other.slot_shapes(named.get(partner, {}))
        )
    return proven


def _by_unique_shape(
    numbered: Mapping[str, _SlotShapes], named: Mapping[str, _SlotShapes]
) -> dict[str, str]:
    counts = Counter(numbered.values())
    if counts != Counter(named.values()):
        return {}
    names = {shapes: name for name, shapes in named.items()}
    return {number: names[shapes] for number, shapes in numbered.items() if counts[shapes] == 1}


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
        for change in _described_changes(_in_layer_zero(saved), _in_layer_zero(target)):
            counts[change] += 1
            examples.setdefault(change, (saved, target))
    return tuple(Rule(change, count, *examples[change]) for change, count in counts.most_common())


def _in_layer_zero(key: str) -> str:
    """All layers change alike, so that one answer serves them all."""
    return ".".join(masked_parts(key.split("."), "0"))


@lru_cache(maxsize=4096)
def _described_changes(saved: str, target: str) -> list[str]:
    old_wrappers, new_wrappers = _wrappers(saved), _wrappers(target)
    texts = [_described((wrapper,), ()) for wrapper in old_wrappers - new_wrappers]
    texts += [_described((), (wrapper,)) for wrapper in new_wrappers - old_wrappers]
    old, new = unwrapped(saved), unwrapped(target)
    was_numbered = _is_numbered_state(old)
    if was_numbered != _is_numbered_state(new) and "state" in old and "state" in new:
        old, new = old[: old.index("state")], new[: new.index("state")]
        texts.append("name the parameters" if was_numbered else "number the parameters")
    texts += [_described(*change) for change in changes(old, new)]
    if not texts:
        return ["move a wrapper" if old_wrappers else "change a number"]
    return list(dict.fromkeys(texts))


def _wrappers(key: str) -> Counter[str]:
    return Counter(part for part in key.split(".")[:-1] if part in WRAPPERS)


def _is_numbered_state(parts: Parts) -> bool:
    return len(parts) >= 3 and parts[-3] == "state" and parts[-2].isdecimal()


def _described(old: Parts, new: Parts) -> str:
    before, after = quoted(".".join(old) + "."), quoted(".".join(new) + ".")
    if old and new:
        return f"replace {before} with {after}"
    return f"remove {before}" if old else f"insert {after}"
