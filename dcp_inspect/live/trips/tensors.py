"""Test tensors whose elements show where they belong, for `roundtrip_matrix` and scenarios."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from dcp_inspect.geometry.placements import parse_placements
from dcp_inspect.holdings.torch_private import StridedShard


def counting(shape: Sequence[int], start: int = 0) -> torch.Tensor:
    """A tensor that counts up from `start`, in a dtype that holds each number exactly."""
    exact = torch.float32 if start + prod(shape) <= 2**24 else torch.float64
    return torch.arange(start, start + prod(shape), dtype=exact).reshape(tuple(shape))


def torch_placements(spec: object) -> list[Any]:
    """torch's own objects for placements in any form that `parse_placements` accepts."""
    placements: list[Any] = []
    for dim, split_factor in parse_placements(spec):
        if dim is None:
            placements.append(Replicate())
        elif split_factor == 1:
            placements.append(Shard(dim))
        else:
            placements.append(StridedShard(dim, split_factor=split_factor))
    return placements


def distributed(whole: torch.Tensor, mesh: DeviceMesh, spec: object) -> DTensor:
    """`whole` as a DTensor. Each rank cuts out its own part, so no collective is needed."""
    local, placements = whole, parse_placements(spec)
    coordinate = mesh.get_coordinate() or ()
    for (dim, factor), count, position in zip(placements, mesh.shape, coordinate, strict=True):
        if dim is not None:
            groups = local.chunk(factor, dim)
            local = torch.cat([_chunk(group, count, dim, position) for group in groups], dim)
    return DTensor.from_local(
        local.to(mesh.device_type, copy=True),
        mesh,
        torch_placements(placements),
        shape=whole.shape,
        stride=whole.stride(),
    )


def _chunk(tensor: torch.Tensor, count: int, dim: int, position: int) -> torch.Tensor:
    chunks = tensor.chunk(count, dim)
    return chunks[position] if position < len(chunks) else tensor.narrow(dim, 0, 0)
