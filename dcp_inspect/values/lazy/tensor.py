"""The lazy tensor: torch's operators become sources, and torch's meta device gives their shapes.

torch calls `LazyTensor.__torch_dispatch__` for each operator, and `_Dispatch` turns that call into
a view, a new source, a write into a `Memory`, or a read right now. state.py asks `source_of`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import torch

from dcp_inspect.errors import UsageError
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.holdings import torch_private
from dcp_inspect.values.in_memory.tensors import InMemory, source_of_values
from dcp_inspect.values.lazy import moves
from dcp_inspect.values.lazy.calls import (
    Computation,
    Computed,
    Elementwise,
    Operand,
    TorchCall,
    replaced,
)
from dcp_inspect.values.lazy.memory import Memory, read_now, refuse
from dcp_inspect.values.lazy.views import (
    RESHAPES,
    SPLITS,
    View,
    can_write_through,
    dim_argument,
    moving_views,
    viewed,
    written_through,
)
from dcp_inspect.values.reader import Origin
from dcp_inspect.values.source import Source
from dcp_inspect.values.torch_values import plain_dtype
from dcp_inspect.wording import counted, printable, quoted, shape_text

_CONSTANTS = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "zero_": 0}
_CONSTANTS |= {"new_empty_strided": 0, "ones_like": 1, "new_ones": 1}
_FILLS = {"full_like", "new_full", "fill_"}
# Element-wise, though torch does not tag them so.
_ELEMENTWISE = {"_to_copy", "floor_divide", "floor_divide_", "masked_fill_", "rsub", "_conj"}
_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
_RANDOM_LIKES = {"rand_like", "randn_like", "randint_like"}
_RANDOM_FILLS = {"normal_", "uniform_", "random_"}
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Past these, a loop's expression would overflow the stack, or double its cost with each turn.
_MOST_DEPTH, _MOST_READS = 48, 256


def _of_values(name: str) -> Callable[..., Any]:
    """Torch calls such a method also where it dispatches nothing, as in `torch.tensor([x, y])`."""
    return lambda tensor, *args: getattr(_values(tensor), name)(*args)


class LazyTensor(torch.Tensor):
    """A tensor of `Checkpoint.state_dict(lazy=True)`, or one computed from such tensors."""

    _memory: Memory
    _views: tuple[View, ...]
    _last_source: tuple[Source | None, Source] | None  # its memory's source, and its own from that
    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def stored(origin: Origin, memory: Memory) -> LazyTensor:
        torch_private.watch_data_assignments(_before_data_assignment)
        entry = origin.entry
        like = torch.empty(entry.shape, dtype=plain_dtype(entry.dtype), device="meta")
        return _lazy(like, memory)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator is torch_private.DATA_ASSIGNMENT:
            _before_data_assignment(*args)
        if torch.is_inference_mode_enabled():
            # Outside it, autograd has already taken `reshape`, `to` and their like apart.
            decomposed = operator.decompose(*args, **kwargs)
            if decomposed is not NotImplemented:
                return decomposed
        return _Dispatch(operator, args, kwargs).result()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if not new.is_cpu:
            refuse("Assigning another device's tensor to `.data`", "state[key] = new_tensor")
        lazy = new if isinstance(new, LazyTensor) else _lazy(new, Memory.of_real(new))
        torch_private.take_form(self, lazy)
        self._memory, self._views, self._last_source = lazy._memory, lazy._views, None

    tolist, __reduce_ex__ = _of_values("tolist"), _of_values("__reduce_ex__")
    __float__, __int__ = _of_values("__float__"), _of_values("__int__")
    __bool__, __complex__ = _of_values("__bool__"), _of_values("__complex__")

    def __index__(self) -> int:
        # Torch tries this on any tensor that is used as an index.
        if self.numel() != 1 or self.is_floating_point():
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self)

    def apply_(self, *_: Any) -> NoReturn:
        refuse("A Python function for each element", "x = torch.tensor(x.numpy()).apply_(...)")

    map_ = map2_ = apply_  # type: ignore[assignment]

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        # Writing into the array could not reach the tensor, so it must not seem to.
        array = _values(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self, **_: Any) -> NoReturn:
        raise UsageError(
            "A lazy tensor has no memory yet. To write a state dict of them, use "
            "di.open(state).export(dest); to read one, di.open(state).read(key)."
        )

    untyped_storage = storage = share_memory_ = __dlpack__ = data_ptr

    def __copy__(self) -> torch.Tensor:
        return self._marked_alike(self.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        # Tensors that are copied together share their new memory, as they did the old one.
        if id(self._memory) not in memo:
            memo[id(self._memory)] = self._memory.copy()
        return self._marked_alike(_lazy(self, memo[id(self._memory)], self._views))

    def _marked_alike(self, copy: torch.Tensor) -> torch.Tensor:
        copy = torch.nn.Parameter(copy, False) if isinstance(self, torch.nn.Parameter) else copy
        return copy.requires_grad_(self.requires_grad)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        origins = origins_of(self)
        made = f"from {counted(len(origins), 'stored tensor')}"
        what = quoted(origins[0].key) if is_untouched(self) else made
        return f"<lazy {dtype_name(self.dtype)} tensor {shape_text(self.shape)}, {what}>"


def _lazy(like: torch.Tensor, memory: Memory, views: tuple[View, ...] = ()) -> LazyTensor:
    tensor: LazyTensor = torch_private.wrapper_tensor(LazyTensor, like)
    tensor._memory, tensor._views, tensor._last_source = memory, views, None
    return tensor


def _before_data_assignment(old: torch.Tensor, new: torch.Tensor) -> None:
    """In `parameter.data = lazy`, torch hands over the memory. Without any, the process crashes."""
    if isinstance(new, LazyTensor) and not isinstance(old, LazyTensor):
        with torch.inference_mode(False):
            torch_private.take_form(new, new._memory.real_alias(new._views, _on_meta(new)))


def origins_of(tensor: torch.Tensor) -> tuple[Origin, ...]:
    return tensor._memory.origins if isinstance(tensor, LazyTensor) else ()


def is_untouched(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, LazyTensor) and tensor._memory.is_untouched and not tensor._views


def source_of(tensor: torch.Tensor) -> Source:
    """Its values as they are now. A later change in place does not reach the result."""
    if not isinstance(tensor, LazyTensor):
        return source_of_values(tensor.detach().clone(), "An operand of a lazy tensor")
    memory = tensor._memory
    if memory.real_aliases:  # which change without notice
        return viewed(tensor._views, memory.values())
    # The same source for the same values lets an expression read each of its operands once.
    if tensor._last_source is None or tensor._last_source[0] is not memory.source:
        tensor._last_source = memory.source, viewed(tensor._views, memory.values())
    return tensor._last_source[1]


def _values(tensor: LazyTensor) -> torch.Tensor:
    return read_now(source_of(tensor), origins_of(tensor))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _constant(value: Any, like: torch.Tensor) -> Source:
    return InMemory.of(torch.full((), value, dtype=like.dtype, device="cpu").expand(like.shape))


class _Dispatch:
    """One call of one of torch's operators, with a lazy tensor among its arguments."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name: str = operator.overloadpacket.__name__
        self.tensors: list[Any] = []
        self.changed = torch_private.changed_arguments(operator, args, kwargs)
        numbered = replaced((args, kwargs), torch.Tensor, self._numbered)
        self.call = TorchCall(str(operator), numbered[0], numbered[1], bool(self.changed))
        self.origins = tuple(dict.fromkeys(chain.from_iterable(map(origins_of, self.tensors))))

    def _numbered(self, tensor: torch.Tensor) -> Operand:
        self.tensors.append(tensor)
        return Operand(len(self.tensors) - 1)

    def result(self) -> Any:
        if any(isinstance(tensor, LazyTensor) for tensor in self.changed):
            return self._change_in_place()
        devices = {self.kwargs.get("device"), *(tensor.device for tensor in self.tensors)}
        other_devices = {device.type for device in devices if device} - {"cpu"}
        if other_devices == {"meta"}:
            return self._run_on_meta()
        is_drawn = self._is_random and self.name not in _RANDOM_LIKES
        if self.changed or other_devices or is_drawn or self.name.startswith("quantize_per_"):
            return self._run_now()
        try:
            like = self._run_on_meta()
        except (NotImplementedError, RuntimeError) as error:
            needs_values = _DEPENDS_ON_VALUES & {*self.operator.tags}
            if not needs_values and not isinstance(error, NotImplementedError):
                raise
            return self._run_now()
        likes = [like] if isinstance(like, torch.Tensor) else like
        is_dense = isinstance(likes, list | tuple) and all(
            isinstance(one, torch.Tensor) and one.layout == torch.strided for one in likes
        )
        if not is_dense or self.name in _RANDOM_LIKES:
            return self._run_now()
        results = self._lazy_results(likes)
        return results[0] if isinstance(like, torch.Tensor) else type(like)(results)

    @property
    def _is_random(self) -> bool:
        """Then it runs at once, so that its result is one, and follows the seed."""
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    def _run_on_meta(self) -> Any:
        """This gives the results' shapes and dtypes, or torch's own error."""
        args, kwargs = replaced((self.args, self.kwargs), torch.Tensor, _on_meta)
        if "device" in kwargs:
            kwargs["device"] = "meta"
        return self.operator(*args, **kwargs)

    def _run_now(self) -> Any:
        """Read the lazy arguments, and call the operator on real tensors."""

        def real(tensor: LazyTensor) -> torch.Tensor:
            if self.name in _RANDOM_LIKES | _RANDOM_FILLS:
                return torch.empty_like(_on_meta(tensor), device="cpu")
            return _values(tensor)

        args, kwargs = replaced((self.args, self.kwargs), LazyTensor, real)
        return self.operator(*args, **kwargs)

    def _lazy_results(self, likes: Sequence[torch.Tensor]) -> list[LazyTensor]:
        first = self.tensors[0]
        is_copy = self.name in ("clone", "_to_copy") and likes[0].dtype == first.dtype
        if is_copy and is_untouched(first):
            return [_lazy(likes[0], Memory(None, self.origins))]
        if self.operator.is_view and isinstance(first, LazyTensor):
            pairs = zip(likes, self._views(likes), strict=True)
            return [_lazy(like, first._memory, first._views + views) for like, views in pairs]
        sources = [source_of(first)] if is_copy else self._sources(likes)
        made = zip(likes, sources, strict=True)
        return [_lazy(like, Memory(self._bounded(one), self.origins)) for like, one in made]

    def _bounded(self, source: Source) -> Source:
        """An expression that has grown too large is computed now."""
        is_tangled = source.depth > _MOST_DEPTH or source.reads_per_element > _MOST_READS
        return InMemory.of(read_now(source, self.origins)) if is_tangled else source

    def _sources(self, likes: Sequence[torch.Tensor]) -> list[Source]:
        """A source for each result. `likes` have the results' shapes and dtypes."""
        name, like = self.name, likes[0] if likes else self.tensors[0]
        shape = tuple(like.shape)
        if name in _CONSTANTS or (name in _FILLS and len(self.tensors) == 1):
            return [_constant(_CONSTANTS.get(name, self.args[-1]), like)]
        operands = [source_of(tensor) for tensor in self.tensors]
        if name in ("copy_", "fill_"):
            return [moves.broadcast(_cast(operands[1], like), shape)]
        if name == "cat" and like.numel():
            dim = dim_argument(self.args, 1) % like.ndim
            return [moves.joined([_cast(operand, like) for operand in operands], dim, shape)]
        if name == "stack" and like.numel():
            dim = dim_argument(self.args, 1) % like.ndim
            layer = (*shape[:dim], 1, *shape[dim + 1 :])
            layers = [moves.reshaped(_cast(operand, like), layer) for operand in operands]
            return [moves.joined(layers, dim, shape)]
        if name in RESHAPES | SPLITS:  # those that torch does not call views
            return [viewed(views, operands[0]) for views in self._views(likes)]
        return self._called(operands, likes)

    def _called(self, operands: list[Source], likes: Sequence[torch.Tensor]) -> list[Source]:
        """Sources that call the operator itself when they are read."""
        kinds = [(tuple(like.shape), dtype_name(like.dtype)) for like in likes]
        is_pointwise = torch.Tag.pointwise in self.operator.tags
        is_tagged = is_pointwise or self.name in _ELEMENTWISE
        if len(likes) != 1 or not (is_tagged or self._is_bit_cast(likes[0])):
            computation = Computation(self.call, operands)
            return [
                Computed(shape, dtype, computation, number, Selection.whole(shape))
                for number, (shape, dtype) in enumerate(kinds)
            ]
        # The meta device lets much pass, such as adding float8, so one element is tried.
        self.call([_one_element(tensor) for tensor in self.tensors])
        is_whole_numbers = not any(t.is_floating_point() or t.is_complex() for t in self.tensors)
        if is_pointwise and is_whole_numbers and likes[0].is_floating_point():
            # Or the result would follow the default dtype of whoever reads it.
            operands = [_cast(operand, likes[0]) for operand in operands]
        return [Elementwise.of(self.call, operands, *kinds[0])]

    def _is_bit_cast(self, like: torch.Tensor) -> bool:
        is_cast = self.operator is torch.ops.aten.view.dtype
        return is_cast and like.shape == self.tensors[0].shape

    def _views(self, likes: Sequence[torch.Tensor]) -> list[tuple[View, ...]]:
        """For each result, the steps from the first argument to it."""
        base, *rest = self.args
        if len(likes) == 1 and not likes[0].numel():
            return [(View(lambda _: _constant(0, likes[0])),)]
        if self.operator is not torch.ops.aten.view.dtype:
            shapes = [tuple(like.shape) for like in likes]
            views = moving_views(self.name, tuple(base.shape), rest, shapes)
            if views is not None:
                return views
        if self.name == "as_strided" and (base._views or not base.is_contiguous()):
            refuse("`as_strided` of a view", "x.clone(memory_format=torch.contiguous_format)")
        return [(self._other_view(likes, number),) for number in range(len(likes))]

    def _other_view(self, likes: Sequence[torch.Tensor], number: int) -> View:
        return View(lambda source: self._called([source], likes)[number])

    def _change_in_place(self) -> Any:
        target, name = self.tensors[0], self.name
        plain = name.removeprefix("_foreach_").removesuffix("_")
        if len(self.changed) > 1 or self.changed[0] is not self.args[0]:
            refuse(f"`{name}` with `out=` or with a list", f"x = torch.{printable(plain)}(...)")
        if name in _RESHAPES_IN_PLACE:
            target.data = getattr(torch.ops.aten, plain)(*self.args, **self.kwargs)
            return target
        if torch.Tag.inplace_view in self.operator.tags:
            refuse(f"`{name}`", "x = x.reshape(...), or x = new_tensor")
        self._run_on_meta()
        if not target.numel():
            return target
        if not can_write_through(target._views):
            line = "x = torch.where(mask, new_values, x)"
            refuse("Writing into a diagonal, or a view with repeats or another dtype,", line)
        is_run_now = self._is_random or any(not tensor.is_cpu for tensor in self.tensors)
        values: Source = InMemory.of(self._run_now()) if is_run_now else self._sources([target])[0]
        memory = target._memory
        changed = written_through(target._views, memory.values(), values)
        memory.write(self._bounded(changed), self.origins)
        return target


def _cast(source: Source, like: torch.Tensor) -> Source:
    if source.dtype == dtype_name(like.dtype):
        return source
    call = TorchCall("aten._to_copy.default", (Operand(0),), {"dtype": like.dtype})
    return Elementwise.of(call, [source], source.shape, dtype_name(like.dtype))


def _one_element(like: torch.Tensor) -> torch.Tensor:
    ones = torch.ones(like.dtype.itemsize, dtype=torch.uint8, device="cpu")
    return ones.view(like.dtype).reshape([1] * like.ndim)
