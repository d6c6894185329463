"""What a load would ask of one tensor of its target, and what would stop it."""

from __future__ import annotations

import torch
from torch.distributed.tensor import DTensor

from dcp_inspect.findings import Finding
from dcp_inspect.geometry.placements import is_scattered
from dcp_inspect.preflight.records import Wanted
from dcp_inspect.values.in_memory.pieces import describe_error
from dcp_inspect.values.torch_private import (
    ShardedTensor,
    local_chunks,
    local_tensor,
    spell_placement,
)
from dcp_inspect.wording import quoted, shape_text


def invalid(message: str, fix: str, key: str | None = None) -> Finding:
    return Finding("error", "target-invalid", message, fix, key)


def describe_tensor(key: str, tensor: torch.Tensor) -> Wanted:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if torch.nn.parameter.is_lazy(tensor):
        message = f"{quoted(key)} belongs to a lazy module, and has no shape yet."
        return Wanted((), dtype, defect=invalid(message, "Run a batch through it first.", key))
    shape = tuple(tensor.size())
    try:
        outside = isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None
        chunks = [] if outside else local_chunks(tensor)
        boxes = tuple((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in chunks)
        fault = _fault(tensor, [sizes for _, sizes in boxes]) if boxes else None
    except Exception as error:  # a subclass can refuse anything
        boxes, fault = (), (f"cannot say what it holds ({describe_error(error)})", "Repair it.")
    if isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements):
        fault = "has a Partial placement", "Redistribute it to Replicate() or Shard()."
    defect = fault and invalid(f"{quoted(key)} {fault[0]}.", fault[1], key)
    return Wanted(shape, dtype, boxes, defect=defect)


def _fault(tensor: torch.Tensor, sizes: list[tuple[int, ...]]) -> tuple[str, str] | None:
    """Why copying into a tensor would raise or go wrong, and the cure."""
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if isinstance(local, ShardedTensor) or hasattr(local, "__create_chunk_list__"):
        return None
    if isinstance(tensor, DTensor):
        placements = [spell_placement(placement, tensor.ndim) for placement in tensor.placements]
        strided = any(placement.startswith("Strided") for placement in placements)
        if strided and is_scattered(tensor.shape, tensor.device_mesh.shape, placements):
            fix = "Load it as Shard() or Replicate(), and redistribute it afterwards."
            return "has a strided shard, into which torch silently loads the wrong elements", fix
        if tuple(local.shape) != sizes[0] and (local.numel() or 0 not in sizes[0]):
            shapes = f"{shape_text(local.shape)} where its layout declares {shape_text(sizes[0])}"
            return f"has a local tensor of {shapes}", "Give from_local the true shape and stride."
    if local.layout != torch.strided:
        return "is sparse, and torch copies only into dense tensors", "Use to_dense()."
    if local.is_meta or not local.numel():
        return None
    if any(step == 0 and n > 1 for step, n in zip(local.stride(), local.shape, strict=True)):
        return "is expanded, so its elements share memory and cannot be filled", "Use clone()."
    return None
