"""What a simulated rank sends back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.holdings.record import Holding

Path = tuple[str | int, ...]


class Collective(NamedTuple):
    operation: str
    ranks: tuple[int, ...]

    @property
    def is_point_to_point(self) -> bool:
        return self.operation.startswith(("send", "recv"))


class ObjectFacts(NamedTuple):
    """Of a value that is no tensor."""

    length: int  # as a save would store it
    form: str  # the start of its repr, or its class
    # These two only for small plain data, which cannot depend on a tensor's values.
    digest: str | None = None
    stored: bytes | None = None


@dataclass
class RankUses:
    """How `build` used its rank. Each array has a value for every rank of the job."""

    branches: list[Ints] = field(default_factory=list)
    """Ranks with different values here may have run different code."""
    numbers: list[Ints] = field(default_factory=list)
    """What it asked for or worked out, and so may have put into a key."""
    line: str | None = None
    """Where it first asked for a number with too many values to run a rank for each."""


@dataclass
class RankRecord:
    """One rank's `Holdings`, in a form that stays small when a thousand ranks are run.

    The lists have an entry for each key, in the dict's order. The holdings have no path, owner or
    value, so keys that lie alike share one.
    """

    rank: int
    paths: list[Path]
    holdings: list[Holding]
    objects: dict[int, ObjectFacts]  # by position in the lists
    ties: Sequence[Sequence[str]]
    item_lengths: Mapping[tuple[str, tuple[int, ...]], int]  # by a chunk's dtype and sizes
    collectives: Mapping[str, Sequence[Collective]]  # of each Stateful, in the order of a save
    raised: Mapping[str, str]  # the Statefuls whose `state_dict` did
    uses: RankUses


class Refusal(NamedTuple):
    """`build` cannot be simulated."""

    message: str


def key_of(path: Path) -> str:
    return ".".join(map(str, path))
