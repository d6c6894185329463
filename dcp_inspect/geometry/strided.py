"""Finds where a strided shard is not what DCP takes it for, and the size at which it would be.

Under tensor parallelism, FSDP2 cuts each rank's part of a weight again, and describes the result
with a StridedShard. If those parts differ in length, the description is wrong for some ranks. DCP
goes by the description, so it saves and loads the wrong elements there, or raises. Load plans and
`simulate` call this to warn of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.geometry.boxes import Boxes
from dcp_inspect.geometry.placements import (
    Placement,
    parse_placements,
    scattered_places,
    shard_boxes,
)


def fsdp_boxes(shape: Sequence[int], mesh_shape: Sequence[int], placements: object) -> Boxes | None:
    """The box that FSDP2 gives each mesh coordinate, in row-major order.

    None unless the placements are such as FSDP2 makes: each StridedShard is followed by shards of
    the same dimension, whose mesh sizes multiply to its split factor.
    """
    parsed = parse_placements(placements)
    strided = [axis for axis, placement in enumerate(parsed) if placement.split_factor > 1]
    if not strided:
        return None
    for axis in strided:
        later = [a for a in range(axis + 1, len(parsed)) if parsed[a].dim == parsed[axis].dim]
        if prod(mesh_shape[a] for a in later) != parsed[axis].split_factor:
            return None
    cutting_order = [axis for axis in range(len(parsed)) if axis not in strided] + strided[::-1]
    sizes = [mesh_shape[axis] for axis in cutting_order]
    boxes = shard_boxes(shape, sizes, [Placement(parsed[axis].dim) for axis in cutting_order])
    rows = np.arange(len(boxes)).reshape(sizes).transpose(np.argsort(cutting_order))
    return boxes[rows.ravel()]


def misplaced(
    shape: Sequence[int], mesh_shape: Sequence[int], placements: object, by_fsdp: bool
) -> NDArray[np.bool_]:
    """For each mesh coordinate, whether its elements are not the box that torch reports.

    `by_fsdp` says that FSDP2 cut the tensor, and not `distribute_tensor`.
    """
    real = fsdp_boxes(shape, mesh_shape, placements) if by_fsdp else None
    if real is None:
        return scattered_places(shape, mesh_shape, placements)
    reported = shard_boxes(shape, mesh_shape, placements)
    differs = ((real.offsets != reported.offsets) | (real.sizes != reported.sizes)).any(axis=1)
    both_empty = (real.numel == 0) & (reported.numel == 0)
    wrong: NDArray[np.bool_] = differs & ~both_empty
    return wrong


def fsdp_cure(shape: Sequence[int], mesh_shape: Sequence[int], placements: object) -> str | None:
    """What to do if FSDP2 would misplace some rank's shard. None if it would not."""
    parsed = parse_placements(placements)
    if fsdp_boxes(shape, mesh_shape, parsed) is None:
        return None
    if not misplaced(shape, mesh_shape, parsed, by_fsdp=True).any():
        return None
    strided = next(placement for placement in parsed if placement.split_factor > 1)
    dim, parts = strided.dim or 0, strided.split_factor
    padded = -(-shape[dim] // parts) * parts
    return (
        f"Pad dimension {dim} from {shape[dim]:,} to {padded:,}, a multiple of {parts}, in the "
        "model and in any checkpoint that it loads. Or leave this weight out of the "
        f"tensor-parallel plan, or use a tensor-parallel size that divides {shape[dim]:,}."
    )
