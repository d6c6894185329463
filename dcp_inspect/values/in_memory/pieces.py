"""Which elements of a tensor this rank holds.

Offsets are worked out here rather than asked of DCP, so that DCP's own can be judged by them.
"""

from __future__ import annotations

import pickle
import reprlib
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor, Placement

from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.placements import is_scattered, shard_boxes
from dcp_inspect.values.in_memory.digests import object_digest, tensor_digest
from dcp_inspect.values.in_memory.leaves import Leaf
from dcp_inspect.values.in_memory.records import Defect, Holding
from dcp_inspect.values.torch_private import (
    ShardedTensor,
    local_chunks,
    local_tensor,
    spell_placement,
)
from dcp_inspect.wording import shape_text


class Piece(NamedTuple):
    """`tensor` shares memory with the state."""

    offsets: tuple[int, ...]
    tensor: torch.Tensor

    @property
    def box(self) -> Box:
        return self.offsets, tuple(self.tensor.shape)


class Local(NamedTuple):
    layout: str
    pieces: list[Piece]
    defect: Defect | None = None
    exclusive: bool = False  # no other rank holds these pieces, so digests are of no use


def local_part(key: str, tensor: Any) -> Local:
    if isinstance(tensor, ShardedTensor):
        found = Local("ShardedTensor", _shards(tensor, (0,) * len(tensor.size())))
    elif isinstance(tensor, DTensor) and not _has_own_chunks(local_tensor(tensor)):
        found = _dtensor_part(tensor)
    elif _has_own_chunks(tensor):
        found = _checkpointable_part(key, tensor)
    else:
        found = Local("whole", [Piece((0,) * tensor.ndim, tensor)])
    if any(piece.tensor.is_meta for piece in found.pieces):
        return Local(found.layout, [], Defect("meta-tensor", "is on the meta device"))
    return found._replace(pieces=[piece for piece in found.pieces if piece.tensor.numel()])


def _has_own_chunks(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__create_chunk_list__")


def _shards(tensor: Any, origin: tuple[int, ...]) -> list[Piece]:
    if not isinstance(tensor, ShardedTensor):
        return [Piece(origin, tensor)]
    return [
        piece
        for shard in tensor.local_shards()
        for piece in _shards(
            shard.tensor, tuple(map(sum, zip(origin, shard.metadata.shard_offsets, strict=True)))
        )
    ]


def _checkpointable_part(key: str, tensor: Any) -> Local:
    owner: Any = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    layout, pieces = type(owner).__name__, []
    for position, chunk in enumerate(local_chunks(owner)):
        if 0 in chunk.sizes:
            continue
        shard = owner.__get_tensor_shard__(MetadataIndex(key, chunk.offsets, position))
        if shard.shape != chunk.sizes:
            return Local(layout, [], _wrong_shape(tuple(shard.shape), tuple(chunk.sizes)))
        pieces.append(Piece(tuple(chunk.offsets), shard))
    return Local(layout, pieces)


def _dtensor_part(tensor: DTensor) -> Local:
    mesh, local = tensor.device_mesh, local_tensor(tensor)
    coordinate = mesh.get_coordinate()
    layout, box, defect = _share(
        tuple(tensor.shape),
        tuple(mesh.shape),
        tensor.placements,
        None if coordinate is None else tuple(coordinate),
    )
    if box is None:
        return Local(layout, [], defect)
    offsets, sizes = box
    if tuple(local.shape) != sizes and (local.numel() or 0 not in sizes):
        return Local(layout, [], _wrong_shape(tuple(local.shape), sizes))
    exclusive = "Replicate()" not in layout and mesh.size() == torch.distributed.get_world_size()
    return Local(layout, [Piece(offsets, local)], defect, exclusive)


@lru_cache(maxsize=1024)
def _share(
    shape: tuple[int, ...],
    mesh_shape: tuple[int, ...],
    placements: tuple[Placement, ...],
    coordinate: tuple[int, ...] | None,
) -> tuple[str, Box | None, Defect | None]:
    """The layout in words, and the box of the rank at `coordinate`."""
    spelled = tuple(spell_placement(placement, len(shape)) for placement in placements)
    layout = f"[{', '.join(spelled)}] on mesh {shape_text(mesh_shape)}"
    if coordinate is None:
        return layout, None, None
    if any(placement.is_partial() for placement in placements):
        return layout, None, Defect("partial-placement", f"is {layout}")
    row = int(np.ravel_multi_index(coordinate, mesh_shape))
    scattered = is_scattered(shape, mesh_shape, spelled)
    defect = Defect("strided-shard", f"is {layout}") if scattered else None
    return layout, shard_boxes(shape, mesh_shape, spelled).box(row), defect


def _wrong_shape(actual: tuple[int, ...], declared: tuple[int, ...]) -> Defect:
    sizes = f"{shape_text(actual)} where its layout declares {shape_text(declared)}"
    return Defect("local-shape", f"has a local tensor of {sizes}")


def holding(leaf: Leaf, digests: bool) -> Holding:
    value = leaf.value
    if not isinstance(value, torch.Tensor):
        return _object_holding(leaf)
    shape, dtype = tuple(value.size()), str(value.dtype).removeprefix("torch.")
    try:
        local = local_part(leaf.key, value)
        wanted = digests and not local.exclusive
        sums = tuple(tensor_digest(piece.tensor) if wanted else None for piece in local.pieces)
    except Exception as error:  # a subclass can refuse any operation
        defect = Defect("unreadable-value", f"cannot be read ({describe_error(error)})")
        return Holding(shape, dtype, type(value).__name__, defect=defect)
    boxes = tuple(piece.box for piece in local.pieces)
    return Holding(shape, dtype, local.layout, boxes, sums, local.defect)


def _object_holding(leaf: Leaf) -> Holding:
    value, defect = leaf.value, None
    try:
        pickle.dumps(value)
    except Exception as error:
        defect = Defect("unpicklable-value", f"cannot be pickled ({describe_error(error)})")
        return Holding(None, None, type(value).__name__, defect=defect)
    try:
        digest = object_digest(value)
    except Exception as error:
        defect = Defect("unreadable-value", f"cannot be read ({describe_error(error)})")
        return Holding(None, None, type(value).__name__, defect=defect)
    if isinstance(value, Stateful):
        defect = Defect("nested-stateful", f"is a {type(value).__name__} below the top level")
    elif leaf.odd_key:
        defect = Defect("non-string-key", "lies under a dict key that is not a string")
    return Holding(None, None, brief(value), (((), ()),), (digest,), defect)


def brief(value: object) -> str:
    plain = type(value).__repr__ is object.__repr__
    return f"a {type(value).__name__}" if plain else reprlib.repr(value)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
