"""What a pickled tensor says about itself, and how its stored bytes become its values."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index_builder import Malformed, dimensions, shape_of, whole_number
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import STORAGE
from dcp_inspect.geometry.selection import span

Raw = NDArray[Any]
"""A tensor's elements as unsigned integers of their width, so that every bit is kept."""

_REBUILDERS = {f"torch._utils._rebuild_tensor{suffix}" for suffix in ("", "_v2", "_v3")}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"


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


def raw_dtype(dtype: str) -> np.dtype[Any]:
    size = dtypes.item_size(dtype)
    return np.dtype("V16" if size == 16 else f"u{size}")


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def tensor_spec(value: Any) -> TensorSpec | None:
    """None if `value` is no plain dense tensor, Parameter, or subclass with plain storage."""
    name, arguments = _as_call(value)
    if name in _PARAMETERS and arguments:
        name, arguments = _as_call(arguments[0])
    if name == _SUBCLASS and len(arguments) > 2 and type(arguments[2]) is tuple:
        name, arguments = _as_call(arguments[0])[0], arguments[2]
    if name not in _REBUILDERS:
        return None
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
    offset, shape, strides = (
        whole_number(arguments[1]),
        shape_of(arguments[2]),
        dimensions(arguments[3]),
    )
    if len(shape) != len(strides) or min((offset, *strides)) < 0:
        raise Malformed("a tensor's strides do not fit its shape")
    flags = extras[0] if extras and type(extras[0]) is dict else {}
    return TensorSpec(dtype, shape, strides, identity[2], offset, "conj" in flags, "neg" in flags)


def _as_call(value: Any) -> tuple[str, tuple[Any, ...]]:
    return (value.class_name, value.call_args or ()) if type(value) is Placeholder else ("", ())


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
