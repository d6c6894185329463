"""The one place where a live state dict becomes a `Holdings` record.

Callers call the Statefuls themselves, since each does that differently: a save in the dict's
order, a load in sorted order, and `check_state` under a guard against hanging. Nothing here
reads a tensor's values, allocates memory or communicates.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.formats.index_builder import NO_BOX
from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.holdings.layouts import layouts_of
from dcp_inspect.holdings.leaves import Leaf, leaves
from dcp_inspect.holdings.memory import own_memory, shared_memory
from dcp_inspect.holdings.pieces import global_shape, local_part
from dcp_inspect.holdings.record import Defect, Holding, Holdings
from dcp_inspect.holdings.statefuls import is_stateful
from dcp_inspect.holdings.torch_private import ShardedTensor, local_tensor, own_hooks
from dcp_inspect.wording import describe_error

_PLAIN_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_PLAIN_COLLECTIONS = (list, tuple, set, frozenset)
_MAX_PLAIN_DEPTH = 8
_DUPLICATE = Defect("duplicate-key", "is the name of two values")


def holdings_of(
    state: Mapping[Any, Any],
    resolved: Mapping[Any, Any],
    flattened: Iterable[Leaf] | None = None,
) -> Holdings:
    """What this rank holds.

    Args:
        state: What the user passes to DCP.
        resolved: The same, with each top-level Stateful replaced by its state dict.
        flattened: The leaves of `resolved`, if it is not flattened as torch now does it.
    """
    statefuls = {}
    for key, value in state.items():
        if is_stateful(value):
            statefuls[str(key)] = type(value).__name__

    found = list(leaves(resolved) if flattened is None else flattened)
    values = {leaf.key: leaf.value for leaf in found}
    layouts = layouts_of(values)
    entries: dict[str, Holding] = {}
    for leaf in found:
        key, top_key = leaf.key, str(leaf.path[0])
        holding = holding_of(leaf, layouts.get(key))
        if top_key in statefuls:
            holding = holding._replace(owner=top_key)
        if key in entries:
            holding = holding._replace(defects=(_DUPLICATE, *holding.defects))
        entries[key] = holding

    memories = {}
    for key, holding in entries.items():
        memory = own_memory(values[key]) if holding.shape is not None and holding.boxes else None
        if memory is not None:
            memories[key] = memory

    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    else:
        rank, world_size = 0, None
    return Holdings(entries, shared_memory(memories), statefuls, rank, world_size)


def holding_of(leaf: Leaf, layout: RecordedLayout | None = None) -> Holding:
    """Of one leaf. `layout` is what `layouts_of` gave for it."""
    if not isinstance(leaf.value, torch.Tensor):
        return _object_holding(leaf)
    try:
        return _tensor_holding(leaf, layout)
    except Exception as error:  # a subclass can refuse any operation
        defect = Defect("unreadable-value", f"cannot be read ({describe_error(error)})")
        return _without_shape(leaf, type(leaf.value).__name__, defect)


def _tensor_holding(leaf: Leaf, layout: RecordedLayout | None) -> Holding:
    tensor = leaf.value
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if is_lazy(local):
        defect = Defect("lazy-tensor", "is a lazy parameter that has no shape yet")
        return _without_shape(leaf, "lazy", defect)
    lists_own_chunks = isinstance(local, ShardedTensor) or bool(own_hooks(local))
    if not lists_own_chunks and local.is_nested:
        return _without_shape(leaf, "nested", Defect("nested-tensor", "is a nested tensor"))

    part = local_part(leaf.key, tensor)
    defects = [part.defect] if part.defect else []
    if not lists_own_chunks and local.layout != torch.strided:
        defects.append(Defect("sparse-tensor", "is a sparse tensor"))
    elif not lists_own_chunks and _is_expanded(local):
        defects.append(Defect("expanded-tensor", "is expanded, so its elements share memory"))
    # A LocalShardsWrapper without shards says that it is on the meta device, but lacks no values.
    has_no_shards = lists_own_chunks and not part.pieces
    return Holding(
        part.kind,
        part.form,
        global_shape(tensor),
        dtype_name(tensor.dtype),
        part.chunks,
        tuple(piece.box for piece in part.pieces),
        layout,
        is_meta=not has_no_shards and not isinstance(local, ShardedTensor) and local.is_meta,
        defects=tuple(defects),
        path=leaf.stored_path,
    )


def _is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    return any(step == 0 and size > 1 for step, size in dimensions)


def _without_shape(leaf: Leaf, form: str, defect: Defect) -> Holding:
    dtype = dtype_name(leaf.value.dtype)
    return Holding("plain", form, (), dtype, defects=(defect,), path=leaf.stored_path)


def _object_holding(leaf: Leaf) -> Holding:
    value, class_name = leaf.value, type(leaf.value).__name__
    defects = []
    if is_stateful(value) and not isinstance(value, type):
        defects.append(Defect("nested-stateful", f"is a {class_name} below the top level"))
    if leaf.odd_key:
        defects.append(Defect("non-string-key", "lies under a dict key that is not a string"))
    return Holding(
        "object",
        class_name,
        chunks=(NO_BOX,),
        boxes=(NO_BOX,),
        defects=tuple(defects),
        path=leaf.stored_path,
        value=value if _is_plain_data(value, _MAX_PLAIN_DEPTH) else None,
    )


def _is_plain_data(value: Any, depth: int) -> bool:
    if type(value) in _PLAIN_ATOMS:
        return True
    if depth and type(value) is dict:
        return all(_is_plain_data(item, depth - 1) for item in value.items())
    if depth and type(value) in _PLAIN_COLLECTIONS:
        return all(_is_plain_data(member, depth - 1) for member in value)
    return False
