"""The rule on parts: a step holds what a resume needs, going by what the steps before it held.

It looks at keys and shapes only. A rename, a cast, pruning, freezing, another world size, another
optimizer and the results of an evaluation are no loss.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.soundness.kinds import MOMENTS, Kind, is_adapter
from dcp_inspect.soundness.sightings import Sighting
from dcp_inspect.soundness.state import Past, State
from dcp_inspect.wording import counted, quoted, some

# By what a key or a file is called. Each kind counts as present under any of its names.
_NEEDED = {
    "optimizer": re.compile(r"param_groups|(?<![a-z])optim(i[sz]ers?)?(?![a-z])", re.I),
    "schedule": re.compile(r"schedul", re.I),
    "position in the data": re.compile(r"loader|sampler|(^|/)data(_state)?\.", re.I),
    "random state": re.compile(r"(?<![a-z])(rng|random_states?)(?![a-z])", re.I),
    "trainer's state": re.compile(r"train(er|ing)?_state|^(global_)?step$|^common\.pt", re.I),
    "average of the weights": re.compile(r"(?<![a-z])ema(?![a-z])", re.I),
}
_NOT_NEEDED = re.compile(r"(?<![a-z])(eval|val|valid|validation|test|metrics?|best)(?![a-z])", re.I)


class Contents(NamedTuple):
    """Of one checkpoint or a whole step. `needed` has a key or file for each kind of state."""

    title: str
    weights: dict[str, int]  # the number of elements of each
    needed: dict[str, str]


def contents_of(states: Sequence[State]) -> Contents:
    """Of several parts, the weights of the largest count, since another may be its export."""
    weights: dict[str, int] = {}
    needed: dict[str, str] = {}
    for state in states:
        of_part = {}
        for key, kind in state.kinds.items():
            if kind is Kind.WEIGHT and key not in state.slots:
                of_part[key] = state.tensors[key].numel
        weights = max(weights, of_part, key=lambda numels: sum(numels.values()))
        needed |= _needed_state(state)
    return Contents(states[0].title, weights, needed)


def _needed_state(state: State) -> dict[str, str]:
    found = {}
    if state.slot_keys:
        found["optimizer"] = next(iter(state.slots))
    for name in (*state.measures.keys, *state.measures.side_files):
        if name in state.slots or _NOT_NEEDED.search(name):
            continue
        if state.kinds.get(name) is Kind.WEIGHT:  # a layer may be called anything
            continue
        for what, pattern in _NEEDED.items():
            if what not in found and pattern.search(name):
                found[what] = name
    return found


def missing_state(now: Contents, earlier: Sequence[Contents], subject: str) -> Iterator[Sighting]:
    """`earlier` is newest first. `subject` starts the message."""
    lacks = []
    for other in earlier:
        gone = _weights_gone(now, other)
        if gone:
            count = counted(len(gone), "weight")
            lacks.append(f"{count} that {other.title} has ({some(gone, 3)})")
            break
    for what in _NEEDED:
        holders = [other for other in earlier if what in other.needed]
        if holders and what not in now.needed:
            example = quoted(holders[0].needed[what])
            lacks.append(f"the {what} that {holders[0].title} has ({example})")
    if lacks:
        yield Sighting("error", "part-missing", None, f"{subject} lacks {', and '.join(lacks)}.")


def _weights_gone(now: Contents, other: Contents) -> list[str]:
    """Renamed weights are as many as before, and fused ones as large. Pruned ones keep the name."""
    expected = other.weights
    if not any(map(is_adapter, now.weights)):  # they may have been merged into the model
        expected = {key: numel for key, numel in expected.items() if not is_adapter(key)}
    if len(now.weights) >= len(expected) or sum(now.weights.values()) >= sum(expected.values()):
        return []
    present = set(map(unwrapped, now.weights))
    return [key for key in expected if unwrapped(key) not in present]


def missing_moments(state: State, past: Past) -> Iterator[Sighting]:
    """A parameter may lose all its state, by a reset or by freezing, but not just some of it."""
    if not past.states:
        return
    earlier = past.states[0]
    in_use = Counter((state.slots[key].optimizer, state.slots[key].name) for key in state.slots)
    for parameter, slots in state.slot_keys.items():
        old_slots = earlier.slot_keys.get(parameter, {})
        if not slots.keys() < old_slots.keys():
            continue
        for name, key in old_slots.items():
            is_needed = earlier.kinds[key] in (*MOMENTS, Kind.COUNTER)
            if name not in slots and is_needed and in_use[parameter[0], name]:
                message = (
                    f"This step lacks {quoted(key)}, though it has the rest of that parameter's "
                    f"state, and {earlier.title} has it all."
                )
                yield Sighting("error", "part-missing", key, message)
