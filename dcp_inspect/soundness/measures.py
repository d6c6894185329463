"""What is known about a step, as plain records that can be pickled.

`check`, `stats`, `scan` and `history` fill them by reading. They hold nothing but a few numbers for
each shard, so they can also be recorded during a save, or gathered from ranks that load.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.storage.checksums import joined_crc


class ShardMeasures(NamedTuple):
    """One box of a tensor. `norm`, `max_abs` and `min` are of its finite values, or 0 if none is.

    The fields after `inf` are optional. They make the verdict surer, or its message more exact.
    """

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int | None
    norm: float
    max_abs: float
    min: float
    nan: int
    inf: int
    zeros: int | None = None  # tells pruning from a wiped shard
    crc: int | None = None  # the CRC-32 of its values' bytes, which shows the least change
    file: str | None = None
    first_not_finite: tuple[int, ...] | None = None  # an index of the whole tensor

    @property
    def box(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.offsets, self.sizes

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def rms(self) -> float:
        """The root of the mean square, which does not depend on the size of the box."""
        return self.norm / math.sqrt(max(self.numel, 1))

    @property
    def is_finite(self) -> bool:
        return not self.nan and not self.inf

    @property
    def is_zero(self) -> bool:
        return self.is_finite and self.max_abs == 0


@dataclass(frozen=True)
class TensorMeasures:
    """A tensor, with the shards that were measured. It has none if it was not or could not be read.

    The shards may be cut in any way, and a box may repeat where ranks hold copies.
    """

    shape: tuple[int, ...]
    dtype: str
    shards: Sequence[ShardMeasures] = ()
    by_faintest_copy: bool = False  # see `by_box`

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @cached_property
    def by_box(self) -> dict[tuple[tuple[int, ...], tuple[int, ...]], ShardMeasures]:
        """The shards that hold values, with one copy of each box.

        That is the copy with NaN or Inf, or else with the largest value. With `by_faintest_copy`
        it is the one at the other end of that order, for the rules on values that vanish.
        """
        found = {}
        ordered = sorted(self.shards, key=lambda one: (one.nan, one.inf, one.max_abs))
        for shard in reversed(ordered) if self.by_faintest_copy else ordered:
            if shard.numel:
                found[shard.box] = shard
        return found

    @property
    def has_unlike_copies(self) -> bool:
        """Whether the copies of some box differ in their largest value."""
        held = (shard for shard in self.shards if shard.numel)
        return any(shard.max_abs != self.by_box[shard.box].max_abs for shard in held)

    @property
    def crc(self) -> int | None:
        """Of all its values, so it is the same for any cut into rows. None for other cuts."""
        crc = rows = 0
        for shard in sorted(self.by_box.values(), key=lambda one: one.offsets):
            if shard.crc is None or not self.shape or shard.sizes[1:] != self.shape[1:]:
                return None
            crc = joined_crc(crc, shard.crc, shard.numel * item_size(self.dtype))
            rows += shard.sizes[0]
        return crc if (rows,) == self.shape[:1] else None

    @cached_property
    def whole(self) -> ShardMeasures | None:
        """The shards as one, or None if there is none."""
        shards = list(self.by_box.values())
        if not shards:
            return None
        if len(shards) == 1 and shards[0].sizes == self.shape:
            return shards[0]
        zeros = [shard.zeros for shard in shards if shard.zeros is not None]
        return ShardMeasures(
            offsets=(0,) * len(self.shape),
            sizes=self.shape,
            rank=None,
            norm=math.hypot(*(shard.norm for shard in shards)),
            max_abs=max(shard.max_abs for shard in shards),
            min=min(shard.min for shard in shards),
            nan=sum(shard.nan for shard in shards),
            inf=sum(shard.inf for shard in shards),
            zeros=sum(zeros) if len(zeros) == len(shards) else None,
        )


@dataclass(frozen=True)
class Measures:
    """One checkpoint, or one state dict.

    `keys` has all flat keys in saved order, and `tensors` every tensor, measured or not. `numbers`
    has the plain numbers in objects, under paths such as "optim.param_groups.0.betas.1".
    `side_files` names the files of state that lie beside it, such as "scheduler.pt".
    """

    keys: Sequence[str]
    tensors: Mapping[str, TensorMeasures]
    numbers: Mapping[str, float] = field(default_factory=dict)
    side_files: Sequence[str] = ()

    def without(self, is_excluded: Callable[[str], bool]) -> Measures:
        return replace(
            self,
            keys=[key for key in self.keys if not is_excluded(key)],
            tensors={key: one for key, one in self.tensors.items() if not is_excluded(key)},
            numbers={key: one for key, one in self.numbers.items() if not is_excluded(key)},
            side_files=[name for name in self.side_files if not is_excluded(name)],
        )


@dataclass(frozen=True)
class StepMeasures:
    """One step of a run. `number` is the step in the name of its folder, if that has one.

    `parts` has its checkpoints, by names that are the same in every step, such as "optimizer_0".
    Most steps have only one, under "".
    """

    name: str
    number: int | None
    parts: Mapping[str, Measures]
    counts_epochs: bool = False  # `number` is an epoch, so it does not tell how many steps passed
