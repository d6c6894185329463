"""The lazy tensor: torch's operators become sources, and torch's meta device gives their shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values import torch_private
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
from dcp_inspect.values.reader import Origin, read_tensors
from dcp_inspect.values.source import Source
from dcp_inspect.values.torch_values import dtype_name, plain_dtype
from dcp_inspect.wording import counted, printable, quoted, shape_text

_ALIASES = {"alias", "detach", "lift_fresh"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"}
_CONSTANTS = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "zero_": 0}
_CONSTANTS |= {"new_empty_strided": 0, "ones_like": 1, "new_ones": 1}
_FILLS = {"full_like", "new_full", "fill_"}
# Element-wise, though torch does not tag them so.
_ELEMENTWISE = {"_to_copy", "floor_divide", "floor_divide_", "masked_fill_", "rsub", "_conj"}
_SLICE_DEFAULTS: list[Any] = [0, None, None, 1]
_RANDOM_LIKES = {"rand_like", "randn_like", "randint_like"}
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _View(NamedTuple):
    """`undo` takes the base and the view's new values, and gives the base's new values."""

    apply: Callable[[Source], Source]
    undo: Callable[[Source, Source], Source] | None = None


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views share. Without a source, it is still its one origin as stored."""

    source: Source | None
    origins: tuple[Origin, ...]


class LazyTensor(torch.Tensor):
    """A tensor of `Checkpoint.state_dict(lazy=True)`, or one computed from such tensors."""

    _memory: _Memory
    _views: tuple[_View, ...]
    _seen: tuple[Source | None, Source] | None
    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def __new__(cls, like: torch.Tensor, memory: _Memory, views: Sequence[_View] = ()) -> Any:
        tensor = torch_private.wrapper_tensor(cls, like)
        tensor._memory, tensor._views, tensor._seen = memory, tuple(views), None
        return tensor

    def __init__(self, like: torch.Tensor, memory: _Memory, views: Sequence[_View] = ()) -> None:
        pass

    @staticmethod
    def stored(origin: Origin) -> LazyTensor:
        entry = origin.reader.index_for(origin.key, origin.rank).tensors[origin.key]
        like = torch.empty(entry.shape, dtype=plain_dtype(entry.dtype), device="meta")
        return LazyTensor(like, _Memory(None, (origin,)))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _Dispatch(operator, args, kwargs or {}).result()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        _refuse("Assigning to `.data`", "state[key] = new_tensor")

    def tolist(self) -> Any:
        return _values(self).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        # Writing into the array could not reach the tensor, so it must not seem to.
        array = _values(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> NoReturn:
        raise UsageError(
            "A lazy tensor has no memory yet. To write a state dict of them, use "
            "di.open(state).export(dest); to read one, di.open(state).read(key)."
        )

    untyped_storage = storage = share_memory_ = data_ptr

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _values(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        origins = origins_of(self)
        made = f"from {counted(len(origins), 'stored tensor')}"
        what = quoted(origins[0].key) if is_untouched(self) else made
        return f"<lazy {dtype_name(self.dtype)} tensor {shape_text(self.shape)}, {what}>"


def origins_of(tensor: torch.Tensor) -> tuple[Origin, ...]:
    return tensor._memory.origins if isinstance(tensor, LazyTensor) else ()


def is_untouched(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, LazyTensor) and tensor._memory.source is None and not tensor._views


def source_of(tensor: torch.Tensor) -> Source:
    """Its values as they are now. A later change in place does not reach the result."""
    if not isinstance(tensor, LazyTensor):
        return source_of_values(tensor.detach().clone(), "An operand of a lazy tensor")
    if tensor._seen is None or tensor._seen[0] is not tensor._memory.source:
        tensor._seen = tensor._memory.source, _bases(tensor)[-1]
    return tensor._seen[1]


def _bases(tensor: LazyTensor) -> list[Source]:
    """Its memory's values, and what each of its views makes of them in turn."""
    memory = tensor._memory
    sources = [memory.source or memory.origins[0].source]
    for view in tensor._views:
        sources.append(view.apply(sources[-1]))
    return sources


def _values(tensor: LazyTensor) -> torch.Tensor:
    what = ", ".join(origin.key for origin in origins_of(tensor)[:3])
    return read_tensors({what: source_of(tensor)})[what]


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _constant(value: Any, like: torch.Tensor) -> Source:
    return InMemory.of(torch.full((), value, dtype=like.dtype).expand(like.shape))


def _refuse(what: str, line: str) -> NoReturn:
    raise UsageError(f"{what} does not work on a lazy tensor. Write this instead: {line}")


class _Dispatch:
    """One call of one of torch's operators, with a lazy tensor among its arguments."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name: str = operator.overloadpacket.__name__
        self.tensors: list[Any] = []
        self.changed = torch_private.changed_arguments(operator, args, kwargs)
        numbered = replaced((args, kwargs), torch.Tensor, self._numbered)
        self.call = TorchCall(str(operator), numbered[0], numbered[1], bool(self.changed))
        self.origins = tuple(dict.fromkeys(o for t in self.tensors for o in origins_of(t)))

    def _numbered(self, tensor: torch.Tensor) -> Operand:
        self.tensors.append(tensor)
        return Operand(len(self.tensors) - 1)

    def result(self) -> Any:
        if any(isinstance(tensor, LazyTensor) for tensor in self.changed):
            return self._change_in_place()
        devices = {self.kwargs.get("device"), *(tensor.device for tensor in self.tensors)}
        kinds = {device.type for device in devices if device} - {"cpu"}
        if kinds == {"meta"}:
            return self._on_meta()
        if self.changed or kinds or (self._is_random and self.name not in _RANDOM_LIKES):
            return self._now()
        try:
            like = self._on_meta()
        except (NotImplementedError, RuntimeError) as error:
            needs_values = _DEPENDS_ON_VALUES & {*self.operator.tags}
            if not needs_values and not isinstance(error, NotImplementedError):
                raise
            return self._now()
        likes = [like] if isinstance(like, torch.Tensor) else like
        is_dense = isinstance(likes, list | tuple) and all(
            isinstance(one, torch.Tensor) and one.layout == torch.strided for one in likes
        )
        if not is_dense or self.name in _RANDOM_LIKES:
            return self._now()
        results = self._lazy_results(likes)
        return results[0] if isinstance(like, torch.Tensor) else type(like)(results)

    @property
    def _is_random(self) -> bool:
        """Then it runs at once, so that its result is one, and follows the seed."""
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    def _on_meta(self) -> Any:
        args, kwargs = replaced((self.args, self.kwargs), torch.Tensor, _on_meta)
        return self.operator(*args, **kwargs | {"device": "meta"} if "device" in kwargs else kwargs)

    def _now(self) -> Any:
        def real(tensor: LazyTensor) -> torch.Tensor:
            if self.name in _RANDOM_LIKES:
                return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            return _values(tensor)

        args, kwargs = replaced((self.args, self.kwargs), LazyTensor, real)
        return self.operator(*args, **kwargs)

    def _lazy_results(self, likes: Sequence[torch.Tensor]) -> list[LazyTensor]:
        first = self.tensors[0]
        is_copy = self.name in ("clone", "_to_copy") and likes[0].dtype == first.dtype
        if is_copy and is_untouched(first):
            return [LazyTensor(likes[0], _Memory(None, self.origins))]
        if self.operator.is_view and isinstance(first, LazyTensor):
            pairs = zip(likes, self._views(likes), strict=True)
            return [LazyTensor(like, first._memory, first._views + views) for like, views in pairs]
        sources = [source_of(first)] if is_copy else self._sources(likes)
        made = zip(likes, sources, strict=True)
        return [LazyTensor(like, _Memory(source, self.origins)) for like, source in made]

    def _sources(self, likes: Sequence[torch.Tensor]) -> list[Source]:
        name, like = self.name, likes[0] if likes else self.tensors[0]
        shape, dtype = tuple(like.shape), dtype_name(like.dtype)
        if name in _CONSTANTS or (name in _FILLS and len(self.tensors) == 1):
            return [_constant(_CONSTANTS.get(name, self.args[-1]), like)]
        operands = [source_of(tensor) for tensor in self.tensors]
        if name in ("copy_", "fill_"):
            return [moves.broadcast(_cast(operands[1], like), shape)]
        if name == "cat" and like.numel():
            dim = (*self.args, 0)[1] % like.ndim
            return [moves.joined([_cast(operand, like) for operand in operands], dim, shape)]
        if name == "stack" and like.numel():
            dim = (*self.args, 0)[1] % like.ndim
            layer = (*shape[:dim], 1, *shape[dim + 1 :])
            layers = [moves.reshaped(_cast(operand, like), layer) for operand in operands]
            return [moves.joined(layers, dim, shape)]
        if name in _RESHAPES | _SPLITS:  # those that torch does not call views
            return [_applied(views, operands[0]) for views in self._views(likes)]
        return self._computed(operands, likes) or [
            Elementwise.of(self.call, operands, shape, dtype)
        ]

    def _computed(self, operands: list[Source], likes: Sequence[torch.Tensor]) -> list[Source]:
        """Nothing for a call that is element-wise."""
        is_tagged = torch.Tag.pointwise in self.operator.tags or self.name in _ELEMENTWISE
        if len(likes) == 1 and (is_tagged or self._is_bit_cast(likes[0])):
            return []
        computation = Computation(self.call, operands)
        return [
            Computed(
                (*like.shape,), dtype_name(like.dtype), computation, n, Selection.whole(like.shape)
            )
            for n, like in enumerate(likes)
        ]

    def _is_bit_cast(self, like: torch.Tensor) -> bool:
        is_cast = self.operator is torch.ops.aten.view.dtype
        return is_cast and like.shape == self.tensors[0].shape

    def _views(self, likes: Sequence[torch.Tensor]) -> list[tuple[_View, ...]]:
        """For each result, the steps from the first argument to it."""
        name, (base, *rest) = self.name, self.args
        shapes = [tuple(like.shape) for like in likes]
        if name in _ALIASES:
            return [()]
        if not all(like.numel() for like in likes) and len(likes) == 1:
            return [(_View(lambda _: _constant(0, likes[0]), lambda base, _: base),)]
        if name in _RESHAPES and self.operator is not torch.ops.aten.view.dtype:
            return [(_reshape(shapes[0]),)]
        if name == "expand":
            return [(_View(lambda source: moves.broadcast(source, shapes[0])),)]
        if name in ("permute", "transpose", "t"):
            return [(_permutation(name, base.ndim, rest),)]
        if name == "slice":
            dim, start, end, step = [*rest, *_SLICE_DEFAULTS[len(rest) :]]
            return [(_rows(dim % base.ndim, range(base.shape[dim])[start:end:step]),)]
        if name == "select":
            at = range(base.shape[rest[0]])[rest[1]]
            return [(_rows(rest[0] % base.ndim, range(at, at + 1)), _reshape(shapes[0]))]
        if name == "unbind":
            dim = (*rest, 0)[0] % base.ndim
            return [(_rows(dim, range(n, n + 1)), _reshape(s)) for n, s in enumerate(shapes)]
        if name in _SPLITS:
            dim = (*rest, 0)[1] % base.ndim
            ends = np.cumsum([shape[dim] for shape in shapes]).tolist()
            return [(_rows(dim, range(a, b)),) for a, b in zip([0, *ends], ends, strict=False)]
        if name == "as_strided" and (base._views or not base.is_contiguous()):
            _refuse("`as_strided` of a view", "x.clone(memory_format=torch.contiguous_format)")
        return [(self._other_view(likes, number),) for number in range(len(likes))]

    def _other_view(self, likes: Sequence[torch.Tensor], number: int) -> _View:
        def apply(source: Source) -> Source:
            found, like = self._computed([source], likes), likes[number]
            if found:
                return found[number]
            return Elementwise.of(self.call, [source], source.shape, dtype_name(like.dtype))

        return _View(apply)

    def _change_in_place(self) -> Any:
        target, name = self.tensors[0], self.name
        plain = name.removeprefix("_foreach_").removesuffix("_")
        if len(self.changed) > 1 or self.changed[0] is not self.args[0]:
            _refuse(f"`{name}` with `out=` or with a list", f"x = torch.{printable(plain)}(...)")
        if torch.Tag.inplace_view in self.operator.tags:
            _refuse(f"`{name}`", f"x = x.{'reshape' if plain == 'resize' else plain}(...)")
        undos = [view.undo for view in target._views]
        if None in undos:
            line = (
                "x = torch.where(mask, new_values, x), or torch.slice_scatter(x, new_values, ...)"
            )
            _refuse("Writing into a view with steps, repeats or another dtype", line)
        self._on_meta()
        if not target.numel():
            return target
        now = self._is_random or any(not tensor.is_cpu for tensor in self.tensors)
        source: Source = InMemory.of(self._now()) if now else self._sources([target])[0]
        for undo, base in zip(undos[::-1], _bases(target)[-2::-1], strict=True):
            source = undo(base, source)
        target._memory.source, target._memory.origins = source, self.origins
        return target


def _applied(views: Sequence[_View], source: Source) -> Source:
    for view in views:
        source = view.apply(source)
    return source


def _cast(source: Source, like: torch.Tensor) -> Source:
    if source.dtype == dtype_name(like.dtype):
        return source
    call = TorchCall("aten._to_copy.default", (Operand(0),), {"dtype": like.dtype})
    return Elementwise.of(call, [source], source.shape, dtype_name(like.dtype))


def _reshape(shape: tuple[int, ...]) -> _View:
    return _View(
        lambda source: moves.reshaped(source, shape),
        lambda base, values: moves.reshaped(values, base.shape),
    )


def _permutation(name: str, ndim: int, rest: Sequence[Any]) -> _View:
    order = [dim % ndim for dim in rest[0]] if name == "permute" else list(range(ndim))
    if name != "permute" and ndim > 1:
        a, b = rest or (0, 1)
        order[a], order[b] = order[b], order[a]
    return _View(
        lambda source: moves.permuted(source, order),
        lambda _, values: moves.permuted(values, np.argsort(order).tolist()),
    )


def _rows(dim: int, rows: range) -> _View:
    def undo(base: Source, values: Source) -> Source:
        sides = range(rows.start), range(rows.start + len(rows), base.shape[dim])
        before, after = ([moves.narrowed(base, dim, side)] if side else [] for side in sides)
        return moves.joined([*before, values, *after], dim, base.shape)

    is_dense = rows.step == 1 or len(rows) < 2
    return _View(lambda source: moves.narrowed(source, dim, rows), undo if is_dense else None)
