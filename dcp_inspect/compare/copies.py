"""How values are measured where ranks stored different copies of them.

values/replicas.py decides whether copies agree, and a plain read refuses those that do not.
`stats`, `diff`, `history` and the viewer must still measure them, and do so by one rule.

The copies take turns, in the order of their ranks. In each turn, one copy of every input is
measured, and an input that has run out repeats its last. Then the worst turn counts, so that a NaN
or a difference on one rank is never hidden. Copies that agree have one turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from dcp_inspect.values.reading import Reading

Copy = TypeVar("Copy")
Copy_co = TypeVar("Copy_co", covariant=True)
Place = TypeVar("Place")
Measure = TypeVar("Measure")


class HasCopies(Protocol[Copy_co]):
    """A tensor source or a stored object."""

    def alternatives(self, reading: Reading) -> Sequence[Copy_co]: ...


def copies_differ(stored: HasCopies[Any], reading: Reading) -> bool:
    return len(stored.alternatives(reading)) > 1


def first_copy(stored: HasCopies[Copy], reading: Reading) -> Copy:
    """For a question that has only one answer, such as a step's number."""
    return stored.alternatives(reading)[0]


def turns(inputs: Sequence[HasCopies[Copy]], reading: Reading) -> list[tuple[Copy, ...]]:
    """For each turn, a copy of every input."""
    return in_turns([stored.alternatives(reading) for stored in inputs])


def in_turns(copies_of_inputs: Sequence[Sequence[Copy]]) -> list[tuple[Copy, ...]]:
    """The same for copies that are known already, such as the items of the index."""
    found = []
    for turn in range(max(map(len, copies_of_inputs))):
        found.append(tuple(copy_in_turn(copies, turn) for copies in copies_of_inputs))
    return found


def copy_in_turn(copies: Sequence[Copy], turn: int) -> Copy:
    return copies[min(turn, len(copies) - 1)]


def worst_by_place(
    measured_turns: Iterable[Mapping[Place, Measure]], badness: Callable[[Measure], Any]
) -> dict[Place, Measure]:
    """For each place, such as a shard, its worst measure in any turn. The first wins a tie."""
    worst: dict[Place, Measure] = {}
    for measures in measured_turns:
        for place, measure in measures.items():
            if place not in worst or badness(measure) > badness(worst[place]):
                worst[place] = measure
    return worst
