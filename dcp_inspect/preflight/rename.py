"""Search for the rename that repairs a load, and tell it as a few rules."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from dcp_inspect.display.page import MAX_ROWS, Page, Paged, Table
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.folding import masked_parts
from dcp_inspect.keys.optimizer_keys import StateKey, recorded_names
from dcp_inspect.keys.selecting import WRAPPERS, unwrapped
from dcp_inspect.preflight.load import Load, Shape, Target, Wanted
from dcp_inspect.preflight.matching import Matches, Name, Parts, edits, match
from dcp_inspect.wording import counted, quoted

ADAPTER = re.compile(r"(.*?)(?:^|\.)lora_(?:embedding_)?(A|B|a|b|down|up|magnitude_vector)\b(.*)")
_Names = dict[str, dict[str, str]]
"""For each optimizer's prefix, its parameters' numbers to their names."""


@dataclass(frozen=True)
class _KeySet:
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


def find_rename(load: Load, apart: Container[str] = ()) -> Matches:
    """Which flattening torch uses depends on the rename, so both may have to be tried.

    The keys in `apart` take no part, on either side.
    """
    if not load.missing or not load.unread:
        return Matches()
    names = {prefix: recorded_names(groups) for prefix, groups in load.groups.items()}
    saved = _KeySet({key: load.shape(key) for key in _candidates(load) if key not in apart}, names)
    found = _search(saved, load.wanted, load.target, apart)
    left = [key for key in load.after(found.rename).missing if key not in apart]
    if load.wanted is load.target.entries and any(
        key not in load.target.old_entries for key in left
    ):
        old = _search(saved, load.target.old_entries, load.target, apart)
        repaired = load.after(old.rename)
        if repaired.wanted is load.target.old_entries and not any(
            repaired.wanted[key].shape is None and key not in load.wanted
            for key in repaired.missing
        ):
            return old
    return found


def _candidates(load: Load) -> Iterable[str]:
    """Of a PEFT save, a plain model takes neither adapters nor what a trained copy replaced."""
    if any("lora_" in key for key in load.wanted) or not any("lora_" in k for k in load.unread):
        return load.source
    return (k for k in load.source if not ADAPTER.match(k) and ".original_module." not in k)


def _search(
    saved: _KeySet, entries: Mapping[str, Wanted], target: Target, apart: Container[str]
) -> Matches:
    names = {prefix: recorded_names(groups) for prefix, groups in target.groups.items()}
    for prefix, groups in target.optimizers.items():
        live = {n: p.name for group in groups for n, p in group.items() if p.name and n.isdecimal()}
        names[prefix] = live | names.get(prefix, {})
    wanted = _KeySet(
        {key: entry.shape for key, entry in entries.items() if key not in apart}, names
    )
    return match(_names(saved, wanted), _names(wanted, saved))


def _names(side: _KeySet, other: _KeySet) -> dict[str, Name]:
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


def _proven_names(side: _KeySet, other: _KeySet) -> _Names:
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


def _rules(rename: Mapping[str, str]) -> tuple[Rule, ...]:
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


class KeyRename(Paged, Mapping[str, str]):
    """The checkpoint's keys to the target's, for the keys that change. It shows as a few rules."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names, self._rules = names, _rules(names)

    def __getitem__(self, key: str) -> str:
        return self._names[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def rules(self) -> tuple[str, ...]:
        """The changes in words, commonest first."""
        return tuple(rule.change for rule in self._rules)

    def _table(self, title: str) -> list[Table]:
        rows = [(r.change, r.keys, f"{r.saved} → {r.target}") for r in self._rules[:MAX_ROWS]]
        omitted = len(self._rules) - len(rows)
        return [Table(title, ("rule", "keys", "example"), rows, omitted)] if rows else []

    def _page(self) -> Page:
        return Page(f"Rename of {counted(len(self), 'key')}", parts=self._table(""))
