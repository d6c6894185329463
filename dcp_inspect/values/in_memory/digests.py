"""Digests that are equal exactly when values are, whichever process computed them."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor

from dcp_inspect.values.torch_private import local_tensor

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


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


def tensor_digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(raw_bytes(on_cpu(tensor)).ravel().data).hexdigest()[:32]


def object_digest(value: object) -> str:
    """Pickles will not do: they differ with string identity, set order and storage addresses."""
    return hashlib.sha256(repr(_canonical(value, ())).encode()).hexdigest()[:32]


def _canonical(value: Any, inside: tuple[int, ...]) -> object:
    if type(value) in _ATOMS:
        return value
    if id(value) in inside:
        return ("cycle", inside.index(id(value)))
    inside = (*inside, id(value))
    if isinstance(value, torch.Tensor):
        local = local_tensor(value) if isinstance(value, DTensor) else value
        return ("tensor", value.dtype, tuple(value.shape), tensor_digest(local))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ("array", value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest())
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return ("global", value.__module__, value.__qualname__)
    if isinstance(value, io.BytesIO):
        return ("stream", hashlib.sha256(value.getvalue()).digest())
    if isinstance(value, Mapping | set | frozenset):
        members = value.items() if isinstance(value, Mapping) else value
        return (type(value).__name__, sorted(repr(_canonical(one, inside)) for one in members))
    if isinstance(value, list | tuple):
        return (isinstance(value, list), [_canonical(one, inside) for one in value])
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, tuple):  # its fourth and fifth parts are iterators over the contents
        recipe = (*recipe[:3], *(list(part or ()) for part in recipe[3:5]))
    return _canonical(recipe, inside)
