"""Adds to a rank's holdings what takes a look at the values, for `check_state` and round trips.

Digests are equal exactly when values are, whichever process computed them.
"""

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
from torch.distributed.tensor import DTensor

from dcp_inspect.holdings.leaves import Leaf, leaves
from dcp_inspect.holdings.pieces import local_part, on_cpu, raw_bytes
from dcp_inspect.holdings.record import Defect, Holding, Holdings
from dcp_inspect.holdings.torch_private import local_tensor
from dcp_inspect.wording import describe_error

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def examined_entries(
    holdings: Holdings, resolved: Mapping[Any, Any], digests: bool
) -> dict[str, Holding]:
    """`examined` for each key of a state dict."""
    world_size = holdings.world_size
    entries = {}
    for leaf in leaves(resolved):
        holding = holdings.entries[leaf.key]
        entries[leaf.key] = examined(leaf, holding, digests and _may_be_copied(holding, world_size))
    return entries


def examined(leaf: Leaf, holding: Holding, digests: bool = False) -> Holding:
    """The holding as a save meets it. It keeps only the boxes whose values can be read.

    An object always gets its digest, and the start of its repr as its `form`. A tensor's digests
    are None unless they are asked for.
    """
    if holding.kind == "object":
        return _examined_object(leaf.value, holding._replace(value=None))
    unwritable = holding.defect("lazy-tensor", "nested-tensor", "sparse-tensor")
    if unwritable:
        detail = f"{unwritable.detail}, which DCP cannot write,"
        return _without_values(holding, Defect("unpicklable-value", detail))
    if holding.is_meta:
        return _without_values(holding, Defect("meta-tensor", "is on the meta device"))
    if not digests or not holding.boxes:
        return holding._replace(digests=(None,) * len(holding.boxes))
    try:
        pieces = local_part(leaf.key, leaf.value).pieces
        return holding._replace(digests=tuple(tensor_digest(piece.tensor) for piece in pieces))
    except Exception as error:  # a subclass can refuse any operation
        return _without_values(holding, _unreadable(error))


def pickling_defect(value: Any) -> Defect | None:
    try:
        pickle.dumps(value)
    except Exception as error:
        return Defect("unpicklable-value", f"cannot be pickled ({describe_error(error)})")
    return None


def _may_be_copied(holding: Holding, world_size: int | None) -> bool:
    """Whether another rank could hold the same box. If not, a digest is of no use."""
    layout = holding.layout
    return layout is None or "Replicate()" in layout.placements or layout.ranks.size != world_size


def _examined_object(value: Any, holding: Holding) -> Holding:
    defect = pickling_defect(value)
    if defect:
        return _without_values(holding, defect)
    has_default_repr = object.__repr__ is type(value).__repr__  # type: ignore[comparison-overlap]
    try:
        form = f"a {holding.form}" if has_default_repr else reprlib.repr(value)
        return holding._replace(form=form, digests=(object_digest(value),))
    except Exception as error:
        return _without_values(holding, _unreadable(error))


def _without_values(holding: Holding, defect: Defect) -> Holding:
    return holding._replace(boxes=(), defects=(*holding.defects, defect))


def _unreadable(error: Exception) -> Defect:
    return Defect("unreadable-value", f"cannot be read ({describe_error(error)})")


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
