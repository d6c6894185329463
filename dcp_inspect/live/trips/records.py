"""What ranks are asked to do in a round trip, and what they answer. None of it needs torch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dcp_inspect.findings import Finding
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.values.in_memory.records import Holding

Build = Callable[[Any], Any]
"""DeviceMesh -> state dict"""


@dataclass(frozen=True)
class Side:
    """The saving or the loading half."""

    build: Build
    mesh: Mesh
    label: str
    planner: Any = None  # an instance, or a function that makes one
    storage: Callable[[str], Any] | None = None  # path -> writer or reader

    @property
    def world_size(self) -> int:
        return int(self.mesh.ranks.max()) + 1


class Training(NamedTuple):
    step: Callable[[Any, Any, int], Any]  # (state, mesh, step number) -> loss
    before: int
    after: int


@dataclass(frozen=True)
class Options:
    timeout: float | None
    device: str
    in_group: bool | None = None
    async_save: bool = False
    use_collectives: bool = True
    verify: Callable[[Any], object] | None = None
    training: Training | None = None


@dataclass(frozen=True)
class Task:
    phase: Literal["save", "load"]
    side: Side
    path: Path

    @property
    def truth(self) -> Path:
        """Inside the checkpoint, which is the one place that all nodes are known to share."""
        return self.path / ".truth"


class Difference(NamedTuple):
    """How one rank's part of a key compares with the truth. An object counts as one element."""

    wrong: int = 0
    untouched: int = 0  # of the wrong ones, those that still hold their scrambled value
    max_abs: float = 0.0
    first: tuple[int, ...] | None = None
    rounded: bool = False  # the destination's dtype cannot hold the saved values

    @staticmethod
    def total(parts: Collection[Difference]) -> Difference:
        return Difference(
            sum(part.wrong for part in parts),
            sum(part.untouched for part in parts),
            max((part.max_abs for part in parts), default=0.0),
            min((part.first for part in parts if part.first is not None), default=None),
            any(part.rounded for part in parts),
        )


@dataclass
class RankResult:
    device: str
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False
    holdings: dict[str, Holding] = field(default_factory=dict)
    differences: dict[str, Difference] = field(default_factory=dict)
    unproven: set[str] = field(default_factory=set)  # right even before the load
    seconds: float | None = None
    file_bytes: int | None = None
    losses: list[float | None] = field(default_factory=list)


Results = dict[int, RankResult]
"""By rank, for the ranks in the mesh."""


@dataclass(frozen=True)
class Trip:
    """`loaded` is empty if the save did not finish."""

    save: Task
    load: Task
    saved: Results
    loaded: Results
