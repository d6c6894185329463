"""What all ranks of a job hold, key by key.

`simulate` builds it from the `Holdings` of the ranks that it ran. A load plan, preflight and the
simulated checkpoint read it. A large job has millions of chunks, so they are kept in columns, and
keys that lie alike share one `Spread`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from dcp_inspect.findings import Finding
from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.strided import misplaced
from dcp_inspect.holdings.record import DefectCode, Holding

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Share:
    """Ranks that hold a key alike: their `Holding`s differ at most in offsets and sub-meshes."""

    ranks: Ints  # ascending
    example: Holding  # that of one of these ranks
    chunks: Boxes  # of all these ranks, as DCP takes them
    holders: Ints  # the rank of each chunk
    layouts: tuple[RecordedLayout, ...]  # each sub-mesh that these ranks have it on


@dataclass(frozen=True, eq=False)
class Spread:
    """How one key lies over the ranks. The share with the lowest rank comes first."""

    shares: tuple[Share, ...]

    @property
    def example(self) -> Holding:
        return self.shares[0].example

    @cached_property
    def ranks(self) -> Ints:
        """Those that have the key in their state dict, ascending."""
        return np.sort(np.concatenate([share.ranks for share in self.shares]))

    @cached_property
    def layouts(self) -> tuple[RecordedLayout, ...]:
        return tuple(dict.fromkeys(one for share in self.shares for one in share.layouts))

    @cached_property
    def variants(self) -> tuple[Spread, ...]:
        """One for each shape and dtype that ranks give the key. There should be just one."""
        by_type: dict[str, list[Share]] = {}
        for share in self.shares:
            by_type.setdefault(share.example.type_text, []).append(share)
        if len(by_type) == 1:
            return (self,)
        return tuple(Spread(tuple(shares)) for shares in by_type.values())

    @cached_property
    def held(self) -> tuple[Ints, Boxes]:
        """Each chunk's rank and box, by rank. Ask this of one of the `variants`."""
        holders = np.concatenate([share.holders for share in self.shares])
        offsets = np.concatenate([share.chunks.offsets for share in self.shares])
        sizes = np.concatenate([share.chunks.sizes for share in self.shares])
        order = np.argsort(holders, kind="stable")
        return holders[order], Boxes(offsets[order], sizes[order])

    def ranks_with(self, code: DefectCode) -> Ints:
        """The ranks whose holding has this defect."""
        found = [share.ranks for share in self.shares if share.example.defect(code)]
        return np.sort(np.concatenate([np.empty(0, np.int64), *found]))

    @cached_property
    def misplaced_ranks(self) -> Ints:
        """The ranks whose local tensor is not the chunk that DCP takes it for."""
        misshapen = self.ranks_with("local-shape")
        found = [misshapen]
        if len(misshapen) or len(self.ranks_with("strided-shard")):
            for share in self.shares:
                for layout in share.layouts:
                    shape = share.example.shape or ()
                    wrong = misplaced(
                        shape, layout.ranks.shape, layout.placements, by_fsdp=len(misshapen) > 0
                    )
                    found.append(np.intersect1d(layout.ranks.ravel()[wrong], share.ranks))
        return np.unique(np.concatenate(found))


@dataclass(frozen=True, eq=False)
class JobHoldings:
    mesh: Mesh
    keys: Mapping[str, Spread]
    """In the order in which a walk over the ranks, and over each one's dict, first meets them."""
    paths: Mapping[str, tuple[str | int, ...]]
    ties: Sequence[Sequence[str]]
    """Keys that share memory on some rank."""
    ranks_run: Ints
    """The others were derived."""
    groups: Sequence[Ints]
    """The ranks in each differ only in their offsets, and in the numbers in their keys."""
    not_run: str | None
    """For the "not checked" of any verdict on this job. None if all ranks were run."""

    @property
    def world_size(self) -> int:
        return int(self.mesh.ranks.max()) + 1


class BuiltRank(Protocol):
    """A simulated rank after its `build`, in that rank's own process."""

    state: Mapping[Any, Any]
    made_from: Sequence[Any]  # the modules and optimizers that its state dict may come from

    def without_memory(self) -> AbstractContextManager[Any]:
        """Its Statefuls may be called only inside this."""


class SimulatedRanks:
    """What the layers below `live` know of a `SimulatedJob`."""

    _holdings: JobHoldings
    _hangs: Sequence[Finding]
    """Statefuls whose collectives would stop a save and a load alike."""

    def _on_ranks(self, ranks: Sequence[int], look: Callable[[BuiltRank], _T]) -> dict[int, _T]:
        """Build these ranks again, and give what `look` makes of each."""
        raise NotImplementedError
