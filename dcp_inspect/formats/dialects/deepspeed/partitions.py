"""Where each parameter lies in ZeRO's flat buffers. This is arithmetic only; `assembly` calls it.

The files do not record how an optimizer arranged its state. The lengths of the ranks' tensors are
the evidence, so state is read only where they fit exactly one known arrangement.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from dcp_inspect.formats.dialects.deepspeed.saved_files import Shapes

_MOST_PADDING = 256  # elements for each rank, at the end of a flat buffer


class Stretch(NamedTuple):
    """`numel` row-major elements of a parameter from `start` on, in one rank's flat tensor."""

    rank: int
    start: int
    numel: int
    flat_offset: int


Stretches = dict[str, list[Stretch]]
"""By the parameter's name."""


@dataclass(frozen=True)
class FlatBuffer:
    """Some parameters, flattened and cut into one partition for each rank."""

    shapes: Shapes
    stretches: Stretches
    numel: int  # over all ranks, without the padding at the end
    partition_numel: int
    padded_numel: int  # the longest that a partition may be

    def fits(self, rank: int, length: int | None) -> bool:
        """Whether a tensor can be this rank's partition. It may lack the padding at the end."""
        used = min(self.partition_numel, self.numel - rank * self.partition_numel)
        return length is not None and max(0, used) <= length <= self.padded_numel

    def place_state(self, lengths: Mapping[int, int | None], is_momentum: bool) -> Stretches | None:
        """The stretches of one slot, from its tensor's length on each rank. None if unknown."""
        arrangements = []
        if all(self.fits(rank, length) for rank, length in lengths.items()):
            arrangements.append(self.stretches)
        if is_momentum:
            stretches, totals = self._whole_matrices()
            if all(length == totals.get(rank, 0) for rank, length in lengths.items()):
                arrangements.append(stretches)
        if not arrangements:
            return None
        # With files lost, the rest may fit both, and then the two must agree about those ranks.
        first, last = (_of_ranks(arrangements[at], lengths) for at in (0, -1))
        return arrangements[0] if first == last else None

    def _whole_matrices(self) -> tuple[Stretches, dict[int, int]]:
        """Muon's momentum in stages 1 and 2, and the length of each rank's tensor.

        A rank keeps all of every matrix that its partition touches, one after another. Of a matrix
        that several ranks share, each is taken for the part whose weights it updates.
        """
        placed: Stretches = {}
        totals: dict[int, int] = {}
        for name, stretches in self.stretches.items():
            placed[name] = []
            for stretch in stretches:
                matrix_offset = totals.get(stretch.rank, 0)
                placed[name].append(stretch._replace(flat_offset=matrix_offset + stretch.start))
                totals[stretch.rank] = matrix_offset + prod(self.shapes[name])
        return placed, totals


def _of_ranks(placed: Stretches, ranks: Mapping[int, object]) -> list[Stretch]:
    found: list[Stretch] = []
    for stretches in placed.values():
        found += [stretch for stretch in stretches if stretch.rank in ranks]
    return found


def cut_each_parameter(shapes: Shapes, ranks: int) -> FlatBuffer:
    """Stage 3 gives each rank an equal share of every parameter, and pads the last share."""
    placed: Stretches = {}
    offset = 0
    for name, shape in shapes.items():
        numel = prod(shape)
        share = _divided_up(numel, ranks)
        placed[name] = []
        for rank, start in enumerate(range(0, numel, max(share, 1))):
            placed[name].append(Stretch(rank, start, min(share, numel - start), offset))
        offset += share
    return FlatBuffer(shapes, placed, offset * ranks, offset, offset)


def cut_whole_buffer(
    shapes: Shapes, ranks: int, paddings: Sequence[int], saved_length: int
) -> FlatBuffer:
    """Stages 1 and 2 join the parameters first. `saved_length` is that of one rank's weights."""
    gaps = dict(zip(shapes, map(abs, paddings), strict=False))
    total = sum(map(prod, shapes.values())) + sum(gaps.values())
    aligned = 2 * _divided_up(total, 2 * ranks)  # DeepSpeed aligns partitions to two elements
    is_full_partition = total <= saved_length * ranks < total + _MOST_PADDING * ranks
    size = saved_length if is_full_partition else aligned
    placed: Stretches = {}
    offset = 0
    for name, shape in shapes.items():
        placed[name] = []
        position, end = offset, offset + prod(shape)
        while position < end:
            rank, flat_offset = divmod(position, size)
            numel = min(end - position, size - flat_offset)
            placed[name].append(Stretch(rank, position - offset, numel, flat_offset))
            position += numel
        offset = end + gaps.get(name, 0)
    return FlatBuffer(shapes, placed, total, size, max(size, aligned))


def _divided_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
