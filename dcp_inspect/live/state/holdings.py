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

from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.holdings.leaves import Leaf
from dcp_inspect.holdings.pieces import Defect, global_shape, local_part, on_cpu, raw_bytes
from dcp_inspect.holdings.torch_private import ShardedTensor, local_tensor, own_hooks
from dcp_inspect.live.records import Holding
from dcp_inspect.wording import describe_error

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def holding(leaf: Leaf, digests: bool) -> Holding:
    if isinstance(leaf.value, torch.Tensor):
        return _tensor_holding(leaf.key, leaf.value, digests)
    return _object_holding(leaf)


def _tensor_holding(key: str, tensor: torch.Tensor, digests: bool) -> Holding:
    shape: tuple[int, ...] = ()
    dtype = dtype_name(tensor.dtype)
    try:
        if form := _unwritable_form(tensor):
            defect = "unpicklable-value", f"is {form}, which DCP cannot write,"
            return Holding(shape, dtype, form, defect=defect)
        shape = global_shape(tensor)
        local = local_part(key, tensor)
        wanted = digests and not local.exclusive
        sums = tuple(tensor_digest(piece.tensor) if wanted else None for piece in local.pieces)
    except Exception as error:  # a subclass can refuse any operation
        return Holding(shape, dtype, type(tensor).__name__, defect=_unreadable(error))
    boxes = tuple(piece.box for piece in local.pieces)
    return Holding(shape, dtype, local.layout, boxes, sums, local.defect)


def _unreadable(error: Exception) -> Defect:
    return "unreadable-value", f"cannot be read ({describe_error(error)})"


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
    value, kind = leaf.value, type(leaf.value).__name__
    try:
        pickle.dumps(value)
    except Exception as error:
        detail = f"cannot be pickled ({describe_error(error)})"
        return Holding(None, None, kind, defect=("unpicklable-value", detail))
    defect = None
    if isinstance(value, Stateful):
        defect = "nested-stateful", f"is a {kind} below the top level"
    elif leaf.odd_key:
        defect = "non-string-key", "lies under a dict key that is not a string"
    plain = object.__repr__ is type(value).__repr__  # type: ignore[comparison-overlap]
    try:
        brief, digest = f"a {kind}" if plain else reprlib.repr(value), object_digest(value)
    except Exception as error:
        return Holding(None, None, kind, defect=_unreadable(error))
    return Holding(None, None, brief, (((), ()),), (digest,), defect)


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
