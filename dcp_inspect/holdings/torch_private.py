"""Every private name of torch that the package uses, for torch 2.6 to 2.14.

Importing this module imports torch.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import _weights_only_unpickler as weights_only
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import (
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
)
from torch.distributed._shard.sharded_tensor import TensorProperties as ShardedProperties
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._sharded_tensor_utils import (
    _flatten_sharded_tensors as flatten_sharded_tensors,
)
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list as local_chunks
from torch.distributed.checkpoint.planner_helpers import _create_write_items as write_items
from torch.distributed.checkpoint.state_dict import _init_optim_state as create_optimizer_state
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "FakeTensor",
    "LocalShard",
    "LocalShardsWrapper",
    "ShardMetadata",
    "ShardedTensor",
    "StorageInfo",
    "StridedShard",
    "TorchDispatchMode",
    "collective_group",
    "create_optimizer_state",
    "dcp_errors_noted",
    "default_store",
    "flatten_sharded_tensors",
    "flatten_state_dict",
    "flattening_restored",
    "functional_gathers_replaced",
    "has_load_hooks",
    "import_dynamo",
    "local_chunks",
    "local_tensor",
    "own_hooks",
    "sharded_tensor",
    "spell_placement",
    "unsafe_globals",
    "write_items",
]

_HOOKS = {
    "load": "__create_chunk_list__",
    "save": "__create_write_items__",
    "shard": "__get_tensor_shard__",
}
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def import_dynamo() -> None:
    """It takes seconds, and the first optimizer step or DTensor operation would import it."""
    import_module("torch._dynamo")


def spell_placement(placement: Placement, ndim: int | None = None) -> str:
    """'Replicate()', 'Shard(0)' or 'StridedShard(0, 2)'. `ndim` resolves a negative dimension."""
    if isinstance(placement, Replicate):
        return "Replicate()"
    # StridedShard is a subclass of Shard in some releases only.
    if not isinstance(placement, Shard | StridedShard):
        return repr(placement)
    dim = placement.dim % ndim if ndim else placement.dim
    if isinstance(placement, StridedShard):
        return f"StridedShard({dim}, {int(placement.split_factor)})"
    return f"Shard({dim})"


@contextmanager
def flattening_restored() -> Iterator[None]:
    """A load planner switches the whole process to 2.3's flattening, and stays so if it raises."""
    from torch.distributed.checkpoint import _version

    before = _version._derived_version
    try:
        yield
    finally:
        _version._derived_version = before


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer runs hooks before or after its `load_state_dict`."""
    names = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return any(getattr(optimizer, name, None) for name in names)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """A DTensor's own storage. `to_local` uses autograd, which not every subclass allows."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def own_hooks(tensor: torch.Tensor) -> set[str]:
    """Which of DCP's questions ("load", "save", "shard") the tensor answers in a way of its own.

    A DTensor passes each question separately to its local tensor, and else goes by its placements.
    """
    if not isinstance(tensor, DTensor):
        return {role for role, hook in _HOOKS.items() if hasattr(tensor, hook)}
    return own_hooks(local_tensor(tensor)) | {
        role
        for role, hook in _HOOKS.items()
        if getattr(getattr(tensor, hook), "__func__", None) is not getattr(DTensor, hook)
    }


@contextmanager
def dcp_errors_noted(note: Callable[[BaseException], None]) -> Iterator[None]:
    """Call `note` on an error in a save or load, before DCP pickles it and so drops its chain."""
    from torch.distributed.checkpoint import utils

    wrap = utils._wrap_exception

    def noting(error: BaseException) -> Any:
        note(error)
        return wrap(error)

    utils._wrap_exception = noting  # type: ignore[assignment]
    try:
        yield
    finally:
        utils._wrap_exception = wrap


@contextmanager
def functional_gathers_replaced(dispatch_key: str, kernel: Callable[..., Any]) -> Iterator[None]:
    """On one kind of device, DTensor's gathers call `kernel(operator, tensors, *arguments)`."""
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in ("all_gather_into_tensor", "all_gather_into_tensor_coalesced"):
            operator = partial(_awaited, getattr(torch.ops._c10d_functional, name))
            library.impl(name, partial(kernel, operator), dispatch_key)
        yield


def _awaited(operator: Any, *arguments: Any) -> Any:
    wait, result = torch.ops._c10d_functional.wait_tensor, operator(*arguments)
    return list(map(wait, result)) if isinstance(result, list) else wait(result)


def sharded_tensor(
    local: list[LocalShard],
    everywhere: list[ShardMetadata],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    group: dist.ProcessGroup | None = None,
) -> ShardedTensor:
    """Assemble a ShardedTensor without a collective."""
    metadata = ShardedTensorMetadata(everywhere, torch.Size(shape), ShardedProperties(dtype=dtype))
    return ShardedTensor._init_from_local_shards_and_global_metadata(local, metadata, group)


def collective_group(operator: Any, args: tuple[Any, ...]) -> dist.ProcessGroup | None:
    """The group that a dispatched operator communicates on, or None for any other operator."""
    if operator.namespace not in _COLLECTIVE_NAMESPACES:
        return None
    for declared, value in zip(operator._schema.arguments, args, strict=False):
        if declared.name not in ("process_group", "group_name"):
            continue
        if isinstance(value, str):
            return _resolve_process_group(value)  # type: ignore[arg-type]
        return value if isinstance(value, dist.ProcessGroup) else dist.ProcessGroup.unbox(value)
    return None


no_torch_function: Any = torch._C._disabled_torch_function_impl


def wrapper_tensor(cls: type[torch.Tensor], like: torch.Tensor) -> Any:
    """An instance that has this shape, these strides and this dtype, but no memory."""
    make: Any = torch.Tensor._make_wrapper_subclass
    with torch.inference_mode(False):  # or it could not be made a view of an ordinary one
        return make(cls, like.shape, like.stride(), dtype=like.dtype, device="cpu")


DATA_ASSIGNMENT = torch.ops.aten._has_compatible_shallow_copy_type.default
"""What torch asks before `old.data = new`. Outside inference mode, no subclass hears of it."""


@cache
def watch_data_assignments(note: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """From now on, call `note(old, new)` first. Torch's answer stays as it was."""

    def kernel(old: torch.Tensor, new: torch.Tensor) -> Any:
        note(old, new)
        return DATA_ASSIGNMENT.decompose(old, new)

    library = torch.library.Library("aten", "IMPL")
    for dispatch_key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(DATA_ASSIGNMENT, kernel, dispatch_key)
    return library


def take_form(wrapper: torch.Tensor, other: torch.Tensor) -> None:
    """Give a wrapper the shape, strides, dtype and memory of another tensor."""
    torch._C.TensorBase.data.__set__(wrapper, other)  # type: ignore[attr-defined]


def changed_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a dispatched operator writes into."""
    is_training_norm = operator is torch.ops.aten.native_batch_norm.default and args[5]
    changed: list[Any] = [*args[3:5]] if is_training_norm else []  # its schema does not say so
    for position, declared in enumerate(operator._schema.arguments):
        if declared.alias_info and declared.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(declared.name)
            changed += value if isinstance(value, list | tuple) else [value]
    return [value for value in changed if value is not None]


def unsafe_globals(pickled: IO[bytes]) -> list[str]:
    """The names in a pickle that `torch.load(weights_only=True)` refuses. Nothing of it is run."""
    private: Any = weights_only
    allowed = {*private._get_allowed_globals(), *private._get_user_allowed_globals()}
    return sorted(private.get_globals_in_pkl(pickled) - allowed)


def join_fake_group(rank: int, world_size: int) -> None:
    """Become one rank of a process group whose collectives do nothing."""
    import_module("torch.testing._internal.distributed.fake_pg")  # it registers the backend
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


_BOOKKEEPING = (
    "set_",
    "resize_",
    "_has_compatible_shallow_copy_type",
    "wait_tensor",
    "_unsafe_view",
)


def is_view_or_bookkeeping(operator: Any) -> bool:
    """Whether a dispatched operator neither reads nor writes any tensor's elements."""
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return True
    return operator.namespace == "profiler" or operator._opname in _BOOKKEEPING


def result_count(operator: Any) -> int:
    return len(operator._schema.returns)


def out_arguments(operator: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that were passed as `out=`."""
    names = [declared.name for declared in operator._schema.arguments if declared.is_out]
    return [kwargs[name] for name in names if isinstance(kwargs.get(name), torch.Tensor)]


def finished_work(tensors: list[torch.Tensor]) -> Any:
    """What a dispatched collective returns beside its tensors, with those as its future's value."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


parse_module_to: Any = torch._C._nn._parse_to
"""What `Module.to` passes its arguments to."""


def skip_value_checks() -> None:
    """For the rest of this process, skip two steps that look at values but change no layout.

    `trunc_normal_` draws again until all values are in range, and DistributedDataParallel
    compares its parameters' shapes with those of the other ranks.
    """
    init: Any = torch.nn.init
    init._no_grad_trunc_normal_ = lambda tensor, *_, **__: tensor
    distributed: Any = dist
    distributed._verify_params_across_processes = lambda *_: None


def saving_group() -> dist.ProcessGroup | None:
    """The process group of the `dcp.save` that is calling, or None if it saves by itself.

    torch tells a storage writer its rank, but not among whom, so this looks at the callers.
    """
    from torch.distributed.checkpoint.utils import _DistWrapper

    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_save_state_dict":
            wrapper = frame.f_locals.get("distW")
            if isinstance(wrapper, _DistWrapper):
                return (wrapper.group or dist.group.WORLD) if wrapper.use_dist else None
        frame = frame.f_back
    return dist.group.WORLD if dist.is_initialized() else None


def group_store(group: dist.ProcessGroup) -> dist.Store:
    """The key-value store that the ranks of a group share."""
    return dist.distributed_c10d._get_process_group_store(group)


def copied_to_host(tensors: Sequence[torch.Tensor], ahead_bytes: int) -> Iterator[torch.Tensor]:
    """In order. On an accelerator with streams, the next are copied while the caller works."""
    from torch.distributed.checkpoint.filesystem import _OverlappingCpuLoader

    with_streams = ("cuda", torch._C._get_privateuse1_backend_name())
    if not any(tensor.device.type in with_streams for tensor in tensors):
        for tensor in tensors:
            yield tensor.cpu()
        return
    loader = _OverlappingCpuLoader(tensors.__getitem__, inflight_threshhold=ahead_bytes)
    for position in range(len(tensors)):
        loader.add(position, position)  # it sorts by the first, which it takes for the size
    for tensor, _ in loader.values():
        yield tensor.cpu()
