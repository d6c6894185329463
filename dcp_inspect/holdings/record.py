"""The record of what one rank's state dict holds. It can be pickled, and refers to no tensor.

`walk.holdings_of` builds it. It states facts, and each reader decides what they mean: a meta
tensor is a fault in a save, and none in a load.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.strided import fsdp_cure
from dcp_inspect.wording import shape_text

Kind = Literal["object", "plain", "dtensor", "chunked"]
"""A "dtensor" is cut by its placements. A "chunked" tensor lists its chunks itself, as a
ShardedTensor does, or a DTensor around a LocalShardsWrapper."""

DefectCode = Literal[
    "partial-placement",
    "strided-shard",  # some rank's elements are no box, though DCP takes them for one
    "local-shape",  # the local tensor is not the size that the placements give this rank
    "bad-chunks",  # a chunked tensor cannot list its chunks, or lists others for a save
    "lazy-tensor",
    "nested-tensor",
    "sparse-tensor",
    "expanded-tensor",  # its elements share memory, so it can be saved but not filled
    "unreadable-value",  # a subclass refused a question
    "nested-stateful",
    "non-string-key",
    "duplicate-key",
    # Only `live.state.digests` adds these two, since they matter only for a save.
    "meta-tensor",
    "unpicklable-value",
]


class Defect(NamedTuple):
    """What DCP cannot handle in a value."""

    code: DefectCode
    detail: str  # completes "The key ...", as in "is a sparse tensor"


class Holding(NamedTuple):
    """One rank's part of one key. An object has no shape or dtype."""

    kind: Kind
    form: str
    """For people: "whole", "[Shard(0)] on mesh 4", or the name of a class."""
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    chunks: tuple[Box, ...] = ()
    """What DCP takes this rank to hold, asked of torch. Empty chunks are included."""
    boxes: tuple[Box, ...] = ()
    """Where this rank's elements really lie. An object has the one box `((), ())`."""
    layout: RecordedLayout | None = None
    """A "dtensor"'s mesh and placements, also on a rank that is outside that mesh."""
    is_meta: bool = False
    defects: tuple[Defect, ...] = ()
    path: tuple[str | int, ...] = ()
    """The way to it in the nested dict, as DCP records it."""
    owner: str | None = None
    """The top-level key of the Stateful that gave it."""
    value: Any = None
    """An object that consists of numbers, strings and containers of them. Otherwise None."""
    digests: tuple[str | None, ...] = ()
    """Of the values in each box. The walk reads no values; `live.state.digests` adds these."""

    def defect(self, *codes: DefectCode) -> Defect | None:
        """The first defect with one of these codes."""
        for defect in self.defects:
            if defect.code in codes:
                return defect
        return None

    @property
    def type_text(self) -> str:
        """Such as "float32 8×4". Ranks must agree on it."""
        return "an object" if self.shape is None else f"{self.dtype} {shape_text(self.shape)}"

    @property
    def fsdp_cure(self) -> str | None:
        """What to do, if this is a weight that FSDP2 and tensor parallelism cut in a way that its
        placements do not describe."""
        if self.layout is None or self.shape is None or self.defect("partial-placement"):
            return None
        return fsdp_cure(self.shape, self.layout.ranks.shape, self.layout.placements)

    @property
    def nbytes(self) -> int:
        """Of this rank's chunks."""
        if self.dtype is None:
            return 0
        return sum(prod(sizes) for _, sizes in self.chunks) * item_size(self.dtype)


@dataclass(frozen=True)
class Holdings:
    """A state dict as one rank has it, flattened as DCP flattens it."""

    entries: Mapping[str, Holding]
    """By flat key, in the dict's order."""
    ties: Sequence[Sequence[str]] = ()
    """Each list has keys whose elements share memory on this rank."""
    statefuls: Mapping[str, str] = field(default_factory=dict)
    """The class of each top-level Stateful, by its key."""
    rank: int = 0
    world_size: int | None = None
    """None outside a process group."""
