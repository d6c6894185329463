"""What a pickled tensor says about itself, and how its stored bytes become its values.

torch pickles a tensor as a call of one of its `_rebuild` functions. This reads the placeholder of
that call, for every reader of items and of `torch.save` files.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect import limits
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index_builder import Malformed, dimensions, shape_of, whole_number
from dcp_inspect.formats.pickle.placeholder import Placeholder, contents
from dcp_inspect.formats.pickle.unpickle import STORAGE
from dcp_inspect.geometry.selection import span
from dcp_inspect.wording import printable

Raw = NDArray[Any]
"""A tensor's elements as unsigned integers of their width, so that every bit is kept."""

_REBUILDERS = {f"torch._utils._rebuild_tensor{suffix}" for suffix in ("", "_v2", "_v3")}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
# torchao keeps a scale beside the weight, for its all-gather. The weight is not scaled by it.
_CACHES = ("_precomputed_scale", "_amax_buffer", "_amax_history_buffer", "_scale_buffer")


class TensorSpec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: str = ""  # the name of the record that holds the bytes
    storage_offset: int = 0
    conjugate: bool = False
    negative: bool = False

    @property
    def reach(self) -> int:
        """How many bytes the storage must have."""
        elements = self.storage_offset + span(self.shape, self.strides) if all(self.shape) else 0
        return elements * dtypes.item_size(self.dtype)


class Wrapper(NamedTuple):
    """A tensor subclass with no storage of its own, whose attributes hold its values."""

    class_name: str
    dtype: str
    shape: tuple[int, ...]
    state: Any

    @property
    def fields(self) -> dict[Any, Any]:
        return Placeholder("", (), self.state).fields


@lru_cache
def raw_dtype(dtype: str) -> np.dtype[Any]:
    size = dtypes.item_size(dtype)
    return np.dtype("V16" if size == 16 else f"u{size}")


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@lru_cache(maxsize=512)
def is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    pairs = zip(shape, strides, row_major_strides(shape), strict=True)
    return all(size < 2 or stride == dense for size, stride, dense in pairs)


def tensor_spec(value: Any) -> TensorSpec | None:
    """None unless `value` is a dense tensor, or a subclass that only wraps one."""
    for _ in range(limits.DIMENSIONS):
        wrapped = wrapper(value)
        if wrapped is None:
            return _plain_spec(value)
        is_torchao = wrapped.class_name.startswith("torchao.float8.")
        parts = {k: v for k, v in wrapped.fields.items() if not (is_torchao and k in _CACHES)}
        tensors = [part for part in parts.values() if _holds_tensor(part)]
        if len(tensors) != 1 or "_spec" in parts:  # a DTensor is one rank's part
            return None
        (value,) = tensors
        inner = wrapper(value) or _plain_spec(value)
        if inner is None or (inner.dtype, inner.shape) != (wrapped.dtype, wrapped.shape):
            return None
    return None


def wrapper(value: Any) -> Wrapper | None:
    """None unless `value` is a tensor subclass that has no storage of its own."""
    name, arguments = _without_parameter(value)
    if name != _SUBCLASS:
        return None
    match arguments:
        case (Placeholder() as maker, cls, (_, dtype, shape, *_), state):
            if maker.class_name == _WRAPPER:
                dtype = _as_call(dtype)[0].removeprefix("torch.")
                return Wrapper(_as_call(cls)[0], dtype, shape_of(contents(shape)), state)
    return None


def refusal(value: Any) -> str:
    """Why something that should be a tensor has no `tensor_spec`."""
    name, arguments = _without_parameter(value)
    if name == _SUBCLASS and len(arguments) > 1:
        what = f"a {printable(_as_call(arguments[1])[0], 200)}, which does not just wrap one tensor"
    else:
        what = f"no plain dense tensor, but one made by {printable(name, 200)}"
    return f"it is {what}. It needs the library that wrote it"


def _holds_tensor(value: Any) -> bool:
    """Whether there is a storage anywhere in the value. True also if it is too large to search."""
    pending = [value]
    for _ in range(limits.KEY_VALUES):
        if not pending:
            return False
        part = pending.pop()
        if type(part) is Placeholder:
            if part.class_name == STORAGE:
                return True
            pending += filter(None, (part.call_args, part.saved_state, part.contents))
        elif type(part) in (dict, list, tuple):
            pending += islice(part.values() if type(part) is dict else part, limits.KEY_VALUES)
    return True


def _without_parameter(value: Any) -> tuple[str, tuple[Any, ...]]:
    """As `_as_call`, but for a Parameter the call that makes its tensor."""
    name, arguments = _as_call(value)
    return _as_call(arguments[0]) if name in _PARAMETERS and arguments else (name, arguments)


def _plain_spec(value: Any) -> TensorSpec | None:
    name, arguments = _without_parameter(value)
    if name == _SUBCLASS and len(arguments) > 2 and type(arguments[2]) is tuple:
        name, arguments = _as_call(arguments[0])[0], arguments[2]
    if name not in _REBUILDERS:
        return None
    # The arguments are the storage, offset, shape, strides, requires_grad and hooks. Version 3 then
    # has the dtype, and last may come the flags for lazy conjugation and negation.
    if len(arguments) < 4 or _as_call(arguments[0])[0] != STORAGE:
        return None
    (identity,) = _as_call(arguments[0])[1] or (None,)
    if type(identity) is not tuple or len(identity) < 5 or type(identity[2]) is not str:
        raise Malformed("a tensor does not name its storage")
    extras = list(arguments[6:])
    if name.endswith("_v3"):
        dtype = _as_call(extras.pop(0) if extras else None)[0].removeprefix("torch.")
    else:
        dtype = dtypes.BY_STORAGE_CLASS.get(_as_call(identity[1])[0].rpartition(".")[2], "")
    if dtype not in dtypes.NAMES:
        return None
    offset = whole_number(arguments[1])
    shape = shape_of(arguments[2])
    strides = dimensions(arguments[3])
    if len(shape) != len(strides) or min((offset, *strides)) < 0:
        raise Malformed("a tensor's strides do not fit its shape")
    flags = extras[0] if extras and type(extras[0]) is dict else {}
    return TensorSpec(dtype, shape, strides, identity[2], offset, "conj" in flags, "neg" in flags)


def _as_call(value: Any) -> tuple[str, tuple[Any, ...]]:
    """The name and the arguments of a placeholder. Both are empty for any other value."""
    if type(value) is not Placeholder:
        return "", ()
    return value.class_name, value.call_args or ()


def resolve(values: Raw, spec: TensorSpec, big_endian: bool) -> None:
    """Apply, in place, the byte order and the lazy conjugate and negative flags."""
    if not (spec.conjugate or spec.negative or big_endian):
        return
    parts = 2 if spec.dtype.startswith("complex") else 1
    components = values[..., None].view(f"u{values.itemsize // parts}")
    if big_endian:
        components.byteswap(inplace=True)
    sign = components.dtype.type(1 << (8 * components.itemsize - 1))
    if spec.conjugate and parts == 2:
        components[..., 1] ^= sign
    if spec.negative and "int" in spec.dtype:
        np.negative(components, out=components)
    elif spec.negative:
        components ^= sign
