"""What the ranks of a round trip are asked to do, and what they answer.

The caller and the ranks in `trips/` exchange these records. They are read without torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from dcp_inspect.findings import Finding
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import Placements
from dcp_inspect.holdings.record import Holding
from dcp_inspect.live.launcher.protocol import Device
from dcp_inspect.wording import counted

_T = TypeVar("_T")
Build = Callable[[Any], Any]
"""DeviceMesh -> state dict"""
Storage = Callable[[str], Any] | None
"""path -> writer or reader"""


@dataclass(frozen=True)
class TripSide:
    """The saving or the loading half."""

    build: Callable[..., Any] | None  # None for one test tensor of `shape`
    mesh: Mesh
    planner: Any = None  # an instance, or a function that makes one
    storage: Storage = None
    placements: Placements | None = None  # of a matrix entry
    shape: tuple[int, ...] = ()

    @property
    def world_size(self) -> int:
        return int(self.mesh.ranks.max()) + 1

    @property
    def label(self) -> str:
        mesh = self.mesh
        if mesh.names is None and len(mesh.shape) == 1:
            words = [counted(mesh.size, "rank")]
        else:
            words = [str(mesh)]
        if not mesh.is_row_major:
            words.append(str(mesh.ranks.tolist()))
        if self.placements is not None:
            words.append(f"[{', '.join(map(str, self.placements))}]")
        return " ".join(words)


class Training(NamedTuple):
    """The training of `check_resume`: `before` steps, the save, then `after` more."""

    step: Callable[[Any, Any, int], Any]  # (state, mesh, step number) -> loss
    before: int
    after: int


@dataclass(frozen=True)
class TripSettings:
    """The options that saves and loads share. `roundtrip` explains them."""

    timeout: float | None
    device: Device
    in_group: bool | None
    async_save: bool
    use_collectives: bool
    verify: Callable[[Any], object] | None = None
    training: Training | None = None


@dataclass(frozen=True)
class TripPlan:
    """All that a public call asks for: every load is run from every save."""

    saves: Sequence[TripSide]
    loads: Sequence[TripSide]
    path: str | os.PathLike[str] | None  # None for a temporary folder
    settings: TripSettings


@dataclass(frozen=True)
class Phase:
    """One save or one load."""

    name: Literal["save", "load"]
    side: TripSide
    path: Path

    @property
    def truth(self) -> Path:
        """Where the savers write down their values.

        It is inside the checkpoint, which is the one place that all nodes are known to share.
        """
        return self.path / ".truth"


class KeyDifference(NamedTuple):
    """How one rank's part of a key compares with the truth. An object counts as one element."""

    wrong: int = 0
    untouched: int = 0  # of the wrong ones, those that still hold their scrambled value
    max_abs: float = 0.0
    first: tuple[int, ...] | None = None
    rounded: bool = False  # the destination's dtype cannot hold the saved values

    @staticmethod
    def total(parts: Collection[KeyDifference]) -> KeyDifference:
        return KeyDifference(
            sum(part.wrong for part in parts),
            sum(part.untouched for part in parts),
            max((part.max_abs for part in parts), default=0.0),
            min((part.first for part in parts if part.first is not None), default=None),
            any(part.rounded for part in parts),
        )


class Drift(NamedTuple):
    """A rank's part of a key at the end of the resumed run, against the uninterrupted run."""

    gap_squared: float  # infinite where no tolerance applies, such as for a counter
    size_squared: float = 0.0
    elements: int = 0


@dataclass
class RankResult:
    """What one rank reports of one phase."""

    device: str
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False
    holdings: dict[str, Holding] = field(default_factory=dict)
    differences: dict[str, KeyDifference] = field(default_factory=dict)
    unproven: set[str] = field(default_factory=set)  # right even before the load
    seconds: float | None = None
    file_bytes: int | None = None
    losses: list[float | None] = field(default_factory=list)
    final: dict[str, Holding] = field(default_factory=dict)  # after the last training step
    drifts: dict[str, Drift] = field(default_factory=dict)


RankResults = dict[int, RankResult]
"""By rank, for the ranks in the mesh."""


@dataclass(frozen=True)
class Trip:
    """One save and one load of it. `loaded` is empty if the save did not finish."""

    save: TripSide
    load: TripSide
    saved: RankResults
    loaded: RankResults
    checkpoint: Any  # what was saved, opened, or None


def by_key(per_rank: Mapping[int, Mapping[str, _T]]) -> dict[str, dict[int, _T]]:
    """Turn a table by rank and then key into one by key and then rank."""
    table: dict[str, dict[int, _T]] = {}
    for rank, entries in per_rank.items():
        for key, entry in entries.items():
            table.setdefault(key, {})[rank] = entry
    return table
