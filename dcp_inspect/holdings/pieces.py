"""Which elements of a tensor this rank holds, and the memory that they lie in.

The walk makes a `Holding` from this. Round trips and `open(state)` also use the memory.
A DTensor's offsets are worked out here as well as asked of DCP, so that DCP's can be judged.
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
from dcp_inspect.holdings.record import Defect, Kind
from dcp_inspect.holdings.torch_private import (
    ShardedTensor,
    local_chunks,
    local_tensor,
    own_hooks,
    spell_placement,
    write_items,
)
from dcp_inspect.wording import describe_error, region, shape_text

# Torch lists every index of a sharded dimension to find a chunk, and most tensors repeat another.
_chunks_by_layout: dict[object, tuple[Box, ...]] = {}
_MAX_REMEMBERED = 1024


class LocalPiece(NamedTuple):
    """A box of the global tensor. `tensor` shares memory with the state."""

    offsets: tuple[int, ...]
    tensor: torch.Tensor

    @property
    def box(self) -> Box:
        return self.offsets, tuple(self.tensor.shape)


class LocalPart(NamedTuple):
    """`kind`, `form` and `chunks` are those of a `Holding`."""

    kind: Kind
    form: str
    chunks: tuple[Box, ...]
    pieces: list[LocalPiece]  # none is empty
    defect: Defect | None = None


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
        shards = _shards(tensor, (0,) * len(tensor.size()))
        part = LocalPart("chunked", "ShardedTensor", tuple(one.box for one in shards), shards)
    elif not is_partial and (own_hooks(tensor) or _is_checkpointable(tensor)):
        part = _declared_part(key, tensor)
    elif isinstance(tensor, DTensor):
        part = _dtensor_part(tensor)
    else:
        whole = LocalPiece((0,) * tensor.ndim, tensor)
        part = LocalPart("plain", "whole", (whole.box,), [whole])
    return part._replace(pieces=[piece for piece in part.pieces if piece.tensor.numel()])


def _shards(tensor: Any, origin: tuple[int, ...]) -> list[LocalPiece]:
    """Under FSDP1 with tensor parallelism, a shard is itself a ShardedTensor."""
    if not isinstance(tensor, ShardedTensor):
        return [LocalPiece(origin, tensor)]
    pieces = []
    for shard in tensor.local_shards():
        pairs = zip(origin, shard.metadata.shard_offsets, strict=True)
        pieces += _shards(shard.tensor, tuple(outer + inner for outer, inner in pairs))
    return pieces


def _declared_part(key: str, tensor: Any) -> LocalPart:
    """Of a tensor that tells DCP its chunks. What it leaves unsaid, DCP assumes as usual."""
    hooks = own_hooks(tensor)
    cls = type(local_tensor(tensor) if isinstance(tensor, DTensor) else tensor)
    form = "chunks of its own" if cls in (torch.Tensor, torch.nn.Parameter) else cls.__name__
    try:
        if "save" in hooks and "load" not in hooks:
            chunks = _written_chunks(key, tensor)
        else:
            chunks = _boxes(local_chunks(tensor))
        pieces = []
        for number, (offsets, sizes) in enumerate(chunks):
            if 0 not in sizes:
                with torch.no_grad():
                    shard = find_tensor_shard(tensor, MetadataIndex(key, offsets, number))
                pieces.append(LocalPiece(offsets, shard))
        only_loads = "load" in hooks and "save" not in hooks
        written = _written_chunks(key, tensor) if only_loads else chunks
    except Exception as error:
        defect = Defect("bad-chunks", f"cannot name its chunks ({describe_error(error)})")
        return LocalPart("chunked", form, (), [], defect)

    for piece, (_, sizes) in zip(pieces, _not_empty(chunks), strict=True):
        if piece.box[1] != sizes:
            return LocalPart("chunked", form, chunks, [], _wrong_shape(piece.box[1], sizes))
    if _not_empty(written) == _not_empty(chunks):
        return LocalPart("chunked", form, chunks, pieces)
    where = ", ".join(region(*box) for box in _not_empty(written)) or "nothing"
    detail = f"lists its own chunks but no write items, so it would be saved as {where}"
    return LocalPart("chunked", form, chunks, pieces, Defect("bad-chunks", detail))


def _written_chunks(key: str, tensor: Any) -> tuple[Box, ...]:
    return _boxes([item.tensor_data.chunk for item in write_items(key, tensor) if item.tensor_data])


def _boxes(chunks: list[Any]) -> tuple[Box, ...]:
    return tuple((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in chunks)


def _not_empty(boxes: tuple[Box, ...]) -> list[Box]:
    return [(offsets, sizes) for offsets, sizes in boxes if 0 not in sizes]


def _dtensor_part(tensor: DTensor) -> LocalPart:
    mesh, local = tensor.device_mesh, local_tensor(tensor)
    coordinate = mesh.get_coordinate()
    layout = (
        tuple(tensor.shape),
        tuple(mesh.shape),
        tensor.placements,
        None if coordinate is None else tuple(coordinate),
    )
    form, box, defect = _share(*layout)
    if box is None:
        return LocalPart("dtensor", form, (), [], defect)
    if layout not in _chunks_by_layout:
        if len(_chunks_by_layout) >= _MAX_REMEMBERED:
            _chunks_by_layout.clear()
        _chunks_by_layout[layout] = _boxes(local_chunks(tensor))
    chunks = _chunks_by_layout[layout]
    offsets, sizes = box
    both_empty = local.numel() == 0 and 0 in sizes
    if tuple(local.shape) != sizes and not both_empty:
        return LocalPart("dtensor", form, chunks, [], _wrong_shape(tuple(local.shape), sizes))
    return LocalPart("dtensor", form, chunks, [LocalPiece(offsets, local)], defect)


@lru_cache(maxsize=_MAX_REMEMBERED)
def _share(
    shape: tuple[int, ...],
    mesh_shape: tuple[int, ...],
    placements: tuple[Placement, ...],
    coordinate: tuple[int, ...] | None,
) -> tuple[str, Box | None, Defect | None]:
    """The layout in words, and the box of the rank at `coordinate`."""
    spelled = tuple(spell_placement(placement, len(shape)) for placement in placements)
    form = f"[{', '.join(spelled)}] on mesh {shape_text(mesh_shape)}"
    if coordinate is None:
        return form, None, None
    if any(placement.is_partial() for placement in placements):
        return form, None, Defect("partial-placement", f"is {form}")
    row = int(np.ravel_multi_index(coordinate, mesh_shape))
    scattered = is_scattered(shape, mesh_shape, spelled)
    defect = Defect("strided-shard", f"is {form}") if scattered else None
    return form, shard_boxes(shape, mesh_shape, spelled).box(row), defect


def _wrong_shape(actual: tuple[int, ...], declared: tuple[int, ...]) -> Defect:
    sizes = f"{shape_text(actual)} where its layout declares {shape_text(declared)}"
    return Defect("local-shape", f"has a local tensor of {sizes}")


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
