"""Which elements of a tensor this rank holds.

Offsets are worked out here rather than asked of DCP, so that DCP's own can be judged by them.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.distributed.tensor import DTensor, Placement

from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.placements import is_scattered, shard_boxes
from dcp_inspect.holdings.torch_private import (
    ShardedTensor,
    local_chunks,
    local_tensor,
    own_hooks,
    spell_placement,
    write_items,
)
from dcp_inspect.wording import describe_error, region, shape_text

WHOLE = "whole"
"""The layout of a plain tensor."""
Defect = tuple[str, str]
"""What is wrong with a value: a code, and words that complete "the key ..."."""


class LocalPiece(NamedTuple):
    """`tensor` shares memory with the state."""

    offsets: tuple[int, ...]
    tensor: torch.Tensor

    @property
    def box(self) -> Box:
        return self.offsets, tuple(self.tensor.shape)


class LocalPart(NamedTuple):
    layout: str
    pieces: list[LocalPiece]
    defect: Defect | None = None
    exclusive: bool = False  # no other rank holds these pieces, so digests are of no use


def _is_checkpointable(tensor: torch.Tensor) -> bool:
    """From torch 2.14, four attributes make a plain tensor a set of shards."""
    protocol: Any = getattr(dcp, "CheckpointableTensor", ())
    return hasattr(tensor, "global_shape") and isinstance(tensor, protocol)


def global_shape(tensor: Any) -> tuple[int, ...]:
    """The shape that DCP records for the tensor."""
    return tuple(tensor.global_shape if _is_checkpointable(tensor) else tensor.size())


def local_part(key: str, tensor: Any) -> LocalPart:
    is_partial = isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements)
    if isinstance(tensor, ShardedTensor):
        found = LocalPart("ShardedTensor", _shards(tensor, (0,) * len(tensor.size())))
    elif not is_partial and (own_hooks(tensor) or _is_checkpointable(tensor)):
        found = _declared_part(key, tensor)
    elif isinstance(tensor, DTensor):
        found = _dtensor_part(tensor)
    else:
        found = LocalPart(WHOLE, [LocalPiece((0,) * tensor.ndim, tensor)])
    if any(piece.tensor.is_meta for piece in found.pieces):
        return LocalPart(found.layout, [], ("meta-tensor", "is on the meta device"))
    return found._replace(pieces=[piece for piece in found.pieces if piece.tensor.numel()])


def _shards(tensor: Any, origin: tuple[int, ...]) -> list[LocalPiece]:
    if not isinstance(tensor, ShardedTensor):
        return [LocalPiece(origin, tensor)]
    return [
        piece
        for shard in tensor.local_shards()
        for piece in _shards(
            shard.tensor, tuple(map(sum, zip(origin, shard.metadata.shard_offsets, strict=True)))
        )
    ]


def _declared_part(key: str, tensor: Any) -> LocalPart:
    """Of a tensor that tells DCP its chunks. What it leaves unsaid, DCP assumes as usual."""
    hooks = own_hooks(tensor)
    kind = type(local_tensor(tensor) if isinstance(tensor, DTensor) else tensor)
    layout = "chunks of its own" if kind in (torch.Tensor, torch.nn.Parameter) else kind.__name__

    def written() -> list[Any]:
        return [item.tensor_data.chunk for item in write_items(key, tensor) if item.tensor_data]

    try:
        chunks = written() if "save" in hooks and "load" not in hooks else local_chunks(tensor)
        with torch.no_grad():
            pieces = [
                LocalPiece(
                    tuple(c.offsets), find_tensor_shard(tensor, MetadataIndex(key, c.offsets, n))
                )
                for n, c in enumerate(chunks)
                if 0 not in c.sizes
            ]
        assumed = _boxes(written()) if "load" in hooks and "save" not in hooks else None
    except Exception as error:
        detail = f"cannot name its chunks ({describe_error(error)})"
        return LocalPart(layout, [], ("bad-chunks", detail))
    for piece, (_, sizes) in zip(pieces, _boxes(chunks), strict=True):
        if piece.box[1] != sizes:
            return LocalPart(layout, [], _wrong_shape(piece.box[1], sizes))
    if assumed is None or assumed == _boxes(chunks):
        return LocalPart(layout, pieces)
    where = ", ".join(region(*box) for box in assumed) or "nothing"
    detail = f"lists its own chunks but no write items, so it would be saved as {where}"
    return LocalPart(layout, pieces, ("bad-chunks", detail))


def _boxes(chunks: list[Any]) -> list[Box]:
    return [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in chunks if 0 not in chunk.sizes]


def _dtensor_part(tensor: DTensor) -> LocalPart:
    mesh, local = tensor.device_mesh, local_tensor(tensor)
    coordinate = mesh.get_coordinate()
    layout, box, defect = _share(
        tuple(tensor.shape),
        tuple(mesh.shape),
        tensor.placements,
        None if coordinate is None else tuple(coordinate),
    )
    if box is None:
        return LocalPart(layout, [], defect)
    offsets, sizes = box
    if tuple(local.shape) != sizes and (local.numel() or 0 not in sizes):
        return LocalPart(layout, [], _wrong_shape(tuple(local.shape), sizes))
    exclusive = "Replicate()" not in layout and mesh.size() == torch.distributed.get_world_size()
    return LocalPart(layout, [LocalPiece(offsets, local)], defect, exclusive)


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
        return layout, None, ("partial-placement", f"is {layout}")
    row = int(np.ravel_multi_index(coordinate, mesh_shape))
    scattered = is_scattered(shape, mesh_shape, spelled)
    defect = ("strided-shard", f"is {layout}") if scattered else None
    return layout, shard_boxes(shape, mesh_shape, spelled).box(row), defect


def _wrong_shape(actual: tuple[int, ...], declared: tuple[int, ...]) -> Defect:
    sizes = f"{shape_text(actual)} where its layout declares {shape_text(declared)}"
    return ("local-shape", f"has a local tensor of {sizes}")


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, dense, row-major copy."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def raw_bytes(dense: torch.Tensor) -> NDArray[np.uint8]:
    """A view of what `on_cpu` returned, with the shape (elements, bytes of one)."""
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy().reshape(-1, dense.element_size())
