"""What a rank holds under a key, with digests that are equal exactly when values are, whichever
process computed them."""

from __future__ import annotations

import hashlib
import io
import pickle
import reprlib
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from dcp_inspect.live.records import Holding
from dcp_inspect.values.in_memory.leaves import Leaf
from dcp_inspect.values.in_memory.pieces import global_shape, local_part, on_cpu, raw_bytes
from dcp_inspect.values.torch_private import ShardedTensor, local_tensor, own_hooks
from dcp_inspect.wording import describe_error

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def holding(leaf: Leaf, digests: bool) -> Holding:
    value = leaf.value
    is_tensor = isinstance(value, torch.Tensor)
    dtype = str(value.dtype).removeprefix("torch.") if is_tensor else None
    if is_tensor and (form := _unwritable_form(value)):
        defect = "unpicklable-value", f"is {form}, which DCP cannot write,"
        return Holding((), dtype, form, defect=defect)
    shape = global_shape(value) if is_tensor else None
    code, failure = "unpicklable-value", "cannot be pickled"
    try:
        if not is_tensor:
            pickle.dumps(value)
        code, failure = "unreadable-value", "cannot be read"
        if not is_tensor:
            return _object_holding(leaf)
        local = local_part(leaf.key, value)
        wanted = digests and not local.exclusive
        sums = tuple(tensor_digest(piece.tensor) if wanted else None for piece in local.pieces)
    except Exception as error:  # a subclass can refuse any operation
        detail = f"{failure} ({describe_error(error)})"
        return Holding(shape, dtype, type(value).__name__, defect=(code, detail))
    boxes = tuple(piece.box for piece in local.pieces)
    return Holding(shape, dtype, local.layout, boxes, sums, local.defect)


def _unwritable_form(tensor: torch.Tensor) -> str | None:
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if is_lazy(local):
        return "a lazy parameter that has no shape yet"
    if isinstance(local, ShardedTensor) or own_hooks(local):
        return None
    if local.is_nested:
        return "a nested tensor"
    return None if local.layout == torch.strided else "a sparse tensor"


def _object_holding(leaf: Leaf) -> Holding:
    value, defect = leaf.value, None
    if isinstance(value, Stateful):
        defect = "nested-stateful", f"is a {type(value).__name__} below the top level"
    elif leaf.odd_key:
        defect = "non-string-key", "lies under a dict key that is not a string"
    plain = object.__repr__ is type(value).__repr__  # type: ignore[comparison-overlap]
    brief = f"a {type(value).__name__}" if plain else reprlib.repr(value)
    return Holding(None, None, brief, (((), ()),), (object_digest(value),), defect)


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
