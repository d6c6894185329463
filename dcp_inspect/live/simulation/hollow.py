"""Tensors that have a shape and an address, but take no memory and have no values.

A simulated rank runs `build` inside `HollowTensors`. Small tensors are computed as usual, since
torch keeps meshes and step counts in them. A large result is hollow instead: an ordinary CPU tensor
on addresses that are reserved and never touched. Whatever is computed from a hollow tensor, or
comes out of a collective, is hollow too, and asking for its values raises `ValuesNeeded`.

Torch's FakeTensorMode will not do here. Under it a mesh cannot be made or sliced, and
`module.to(dtype)` and DistributedDataParallel fail. Meta tensors change what torch itself does.
"""

from __future__ import annotations

import mmap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from dcp_inspect.geometry.selection import span
from dcp_inspect.holdings import torch_private
from dcp_inspect.live.simulation.records import Collective

Cause = Literal["size", "collective"]
"""Why a tensor is hollow."""

_MAX_COMPUTED_BYTES = 2**16
_MAX_COMPUTED_INDEX_BYTES = 2**23  # a mesh of a million ranks
_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)
_MIN_MAPPED_BYTES = 2**20  # below this, untouched memory from the allocator is as good
# Attributes that we put on a storage, which all views of it share.
_CAUSE, _RESIZED_TO = "dcp_inspect_hollow", "dcp_inspect_nbytes"
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_ONLY_COPY_A_FORM = ("_like", "new_empty", "new_zeros", "new_ones", "new_full")


class ValuesNeeded(BaseException):
    """Not an Exception, so that it passes through the handlers of the code that asked."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class _Form(NamedTuple):
    """All that an operator needs of a tensor to say what it returns."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> _Form:
        return _Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return 0 if 0 in self.shape else span(self.shape, self.strides) * self.dtype.itemsize

    @property
    def is_small(self) -> bool:
        is_index = self.dtype in _INDEX_DTYPES
        return self.nbytes <= (_MAX_COMPUTED_INDEX_BYTES if is_index else _MAX_COMPUTED_BYTES)


def hollow_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return _hollow(_Form.of(torch.empty(shape, dtype=dtype, device="meta")), "size")


def _hollow(form: _Form, cause: Cause) -> torch.Tensor:
    if form.nbytes < _MIN_MAPPED_BYTES:
        storage = torch.UntypedStorage(form.nbytes)
    else:
        # A mapping that cannot be written is not counted against the machine's memory.
        addresses = mmap.mmap(-1, form.nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            storage = torch.frombuffer(addresses, dtype=torch.uint8).untyped_storage()
        setattr(storage, _RESIZED_TO, form.nbytes)
    setattr(storage, _CAUSE, cause)
    return torch.empty(0, dtype=form.dtype, device="cpu").set_(storage, 0, form.shape, form.strides)


def _cause_among(tensors: list[torch.Tensor]) -> Cause | None:
    """Why one of these is hollow, or None if all have their values."""
    causes = {getattr(tensor.untyped_storage(), _CAUSE, None) for tensor in tensors}
    if "collective" in causes:
        return "collective"
    return "size" if "size" in causes else None


def _make_hollow(tensors: list[torch.Tensor], cause: Cause) -> None:
    for tensor in tensors:
        setattr(tensor.untyped_storage(), _CAUSE, cause)


def _members(value: Any, kind: type) -> Iterator[Any]:
    """Each instance of `kind` in an operator's arguments or results."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _members(member, kind)


def _replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_replaced(member, kind, change) for member in value)
    return value


class HollowTensors(torch_private.TorchDispatchMode):
    """Decides for each operator whether to compute it. `collectives` lists those that were met."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.collectives: list[Collective] = []
        self._results: dict[str, Any] = {}  # layers repeat each other's operators

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch_private.in_fake_mode():  # DTensor works out shapes in one
            return operator(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass turns it into plain operators, which come back here
        tensors = list(_members([*args, *kwargs.values()], torch.Tensor))
        group = torch_private.collective_group(operator, args)
        if group is not None:
            name = operator.__name__.partition(".")[0].strip("_")
            self.collectives.append(Collective(name, tuple(dist.get_process_group_ranks(group))))
        if _touches_no_memory(operator, tensors, kwargs):
            return operator(*args, **kwargs)
        if group is not None and operator.namespace == "c10d":
            return _collective_in_place(operator, args, kwargs)
        only_copies_form = any(part in operator.__name__ for part in _ONLY_COPY_A_FORM)
        cause = None if only_copies_form else _cause_among(tensors)
        if group is not None:
            cause = "collective"
        return self._compute(operator, args, kwargs, cause)

    def _compute(
        self, operator: Any, args: Any, kwargs: dict[str, Any], cause: Cause | None
    ) -> Any:
        written = torch_private.changed_arguments(operator, args, kwargs)
        if written and cause is None:
            return operator(*args, **kwargs)
        if cause is not None:
            _make_hollow(written, cause)
        if written and torch_private.result_count(operator) == 0:
            return None
        if written and operator.__name__.partition(".")[0].endswith("_"):
            return args[0]
        if any(tag in operator.tags for tag in _READS_VALUES) and cause is None:
            return operator(*args, **kwargs)
        try:
            forms = self._result_forms(operator, args, kwargs)
        except Exception:
            if cause is None:  # torch has no rule for its shapes, or it is about to raise anyway
                return operator(*args, **kwargs)
            if any(tag in operator.tags for tag in _READS_VALUES):
                raise ValuesNeeded(cause) from None
            raise
        if cause is None and all(form.is_small for form in _members(forms, _Form)):
            return operator(*args, **kwargs)
        results = _replaced(forms, _Form, lambda form: _hollow(form, cause or "size"))
        outputs = torch_private.out_arguments(operator, kwargs)
        if not outputs:
            return results
        for output, result in zip(outputs, _members(results, torch.Tensor), strict=True):
            if output.shape != result.shape:
                output.set_(result)
        return outputs[0] if torch_private.result_count(operator) == 1 else tuple(outputs)

    def _result_forms(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What the operator returns, with a form for each tensor. Torch's meta device says."""
        call = _replaced((args, tuple(kwargs.items())), torch.Tensor, _Form.of)
        signature = f"{operator} {call} {torch.get_default_dtype()}"
        if signature not in self._results:
            meta_args, meta_items = _replaced(call, _Form, _on_meta)
            meta_kwargs = dict(meta_items)
            if "device" in meta_kwargs:
                meta_kwargs["device"] = torch.device("meta")
            results = operator(*meta_args, **meta_kwargs)
            self._results[signature] = _replaced(results, torch.Tensor, _Form.of)
        return self._results[signature]


def _on_meta(form: _Form) -> torch.Tensor:
    return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta")


def _touches_no_memory(operator: Any, tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """Views and work on the meta device. Also sparse and quantized tensors, which stay real."""
    if torch_private.is_view_or_bookkeeping(operator):
        return True
    if any(tensor.layout != torch.strided or tensor.is_quantized for tensor in tensors):
        return True
    device = kwargs.get("device")
    if device is not None and any(part in operator.__name__ for part in _ONLY_COPY_A_FORM):
        return bool(device.type == "meta")  # `to_empty` leaves the meta device like this
    return any(tensor.is_meta for tensor in tensors) or getattr(device, "type", "") == "meta"


def _collective_in_place(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake group may copy between its tensors, so it is given empty ones in their place."""
    originals = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        originals[id(empty)] = tensor
        return empty

    stand_ins = _replaced(args, torch.Tensor, stand_in)
    if operator.__name__.startswith("alltoall_base"):  # its split sizes would not fit them
        stand_ins = (*stand_ins[:3], [], [], *stand_ins[5:])
    results = operator(*stand_ins, **kwargs)
    if not operator.__name__.startswith("send"):
        _make_hollow(list(_members(args[0], torch.Tensor)), "collective")
    if operator.__name__.startswith("allreduce_."):  # DistributedDataParallel reads its future
        return args[0], torch_private.finished_work(args[0])
    return _replaced(results, torch.Tensor, lambda tensor: originals.get(id(tensor), tensor))


def guard_direct_access() -> None:
    """Mend, for the rest of this process, what reaches a tensor's memory without an operator."""
    for name in ("tolist", "numpy"):
        setattr(torch.Tensor, name, _refusing_hollow(getattr(torch.Tensor, name)))

    # FSDP frees and regains its buffers by resizing them, which a mapping does not allow.
    storage_class: Any = torch.UntypedStorage
    real_resize, real_nbytes = storage_class.resize_, storage_class.nbytes

    def resize(storage: Any, nbytes: int) -> Any:
        if not hasattr(storage, _RESIZED_TO) or nbytes > real_nbytes(storage):
            return real_resize(storage, nbytes)
        setattr(storage, _RESIZED_TO, nbytes)
        return storage

    def size(storage: Any) -> Any:
        return getattr(storage, _RESIZED_TO, real_nbytes(storage))

    storage_class.resize_, storage_class.nbytes, storage_class.size = resize, size, size
    torch_private.skip_value_checks()


def _refusing_hollow(method: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        cause = _cause_among([tensor]) if is_plain and tensor.layout == torch.strided else None
        if cause is not None:
            raise ValuesNeeded(cause)
        return method(tensor, *args, **kwargs)

    return guarded
