"""Turn the placeholders of well-known value types into values. All others stay placeholders.

The table below is the whole of what can be built. Its makers get plain values and run no code
that a checkpoint chose. `objects.decode` calls `Reviver` on what the inert unpickler gave.
"""

from __future__ import annotations

import collections
import datetime
import io
import pathlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index_builder import Malformed, dimensions, shape_of
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import hashable
from dcp_inspect.formats.torchzip.tensor_spec import TensorSpec, tensor_spec

_CONTAINERS = (list, dict, tuple, set, frozenset, Placeholder)
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str)}
_BYTES_PER_VALUE = 64
"""For the size limit, this much text counts as one value."""
_WRONG_FORM = (ValueError, TypeError, LookupError, AttributeError, OverflowError, Malformed)


class Reviver:
    """Walks a value once. Shared parts stay shared, and count each time towards the size limit.

    Without `with_torch`, torch's own values stay placeholders, and torch is not imported.
    """

    def __init__(
        self, make_tensor: Callable[[TensorSpec], Any] | None, pickle_bytes: int, with_torch: bool
    ) -> None:
        self._with_torch = with_torch
        self._make_tensor = make_tensor
        self._limit = max(limits.EXPANDED_VALUES, 2 * pickle_bytes)
        self._count = 0
        self._deepest = 0
        # By id: the original (kept alive), its result, its expanded size and its height.
        self._done: dict[int, tuple[Any, Any, int, int]] = {}

    def revive(self, value: Any, depth: int = 0) -> Any:
        if type(value) not in _CONTAINERS:
            self._count += 1
            if type(value) in (str, bytes):
                self._count += len(value) // _BYTES_PER_VALUE
            return value
        if id(value) in self._done:
            _, result, size, height = self._done[id(value)]
            self._count += size
            self._require_within_limits(depth + height)
            return result
        before, outer_deepest = self._count, self._deepest
        self._deepest = 0
        self._require_within_limits(depth)
        self._count += 1
        if type(value) in (list, dict, Placeholder):  # changed in place, so cycles survive
            self._done[id(value)] = (value, value, 1, 0)
        result = self._rebuild(value, depth + 1)
        self._require_within_limits(depth)
        self._done[id(value)] = (value, result, self._count - before, self._deepest - depth)
        self._deepest = max(self._deepest, outer_deepest)
        return result

    def _require_within_limits(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > limits.NESTING:
            raise UnsupportedError(f"it is nested past the limit of {limits.NESTING} levels")
        if self._count > self._limit:
            raise UnsupportedError(f"it expands past the limit of {self._limit:,} values")

    def _rebuild(self, value: Any, depth: int) -> Any:
        if type(value) is Placeholder:
            return self._instance(value, depth)
        is_dict = type(value) is dict
        parts = [*value, *value.values()] if is_dict else list(value)
        for at, part in enumerate(parts):
            parts[at] = self.revive(part, depth)
        if type(value) is list:
            value[:] = parts
        elif is_dict:
            keys, values = parts[: len(value)], parts[len(value) :]
            items = _or_original(lambda: dict(zip(keys, values, strict=True)), None)
            if items is not None:
                value.clear()
                value.update(items)
        else:
            return _or_original(lambda: type(value)(parts), value)
        return value

    def _instance(self, value: Placeholder, depth: int) -> Any:
        name = _usual_name(value.class_name)
        if name.startswith("torch.") and not self._with_torch:
            return value
        if value.call_args is None:
            return _or_original(lambda: _constant(name), None) or value
        spec = _or_original(lambda: tensor_spec(value), None) if self._make_tensor else None
        if spec and self._make_tensor:
            return self._make_tensor(spec)
        data = _or_original(lambda: _latin1(value), None) if name == "_codecs.encode" else None
        if data is not None:
            value.call_args, value._origin = (), None  # its text is as large as the bytes
            return self.revive(data)
        value.call_args, value._origin = self.revive(value.call_args, depth), None
        value.saved_state = self.revive(value.saved_state, depth)
        value.contents = self.revive(value.contents, depth)
        if name == "copyreg._reconstructor" and value.call_args:
            owner, *rest = value.call_args
            if type(owner) is Placeholder:
                value.class_name = owner.class_name
                value.call_args = tuple(part for part in rest[1:] if part is not None)
        maker = _MAKERS.get(name)
        if maker is None:
            return value
        arguments = value.call_args or ()
        return _or_original(lambda: maker(value, *arguments), value)


def _or_original(make: Callable[[], Any], original: Any) -> Any:
    """A known name in an unknown form is no fault: it stays a placeholder."""
    try:
        return make()
    except _WRONG_FORM:
        return original


def _usual_name(name: str) -> str:
    """One spelling for what releases of Python and numpy name differently."""
    renamed = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}
    module, _, last = name.replace("numpy._core.", "numpy.core.").rpartition(".")
    if last == "long" and "builtin" in module:  # as protocol 2 spells int
        last = "int"
    return f"{renamed.get(module, module)}.{last}"


def _constant(name: str) -> Any:
    if name.removeprefix("torch.") not in dtypes.NAMES or not name.startswith("torch."):
        return None
    import torch

    return getattr(torch, name.removeprefix("torch."))


def _exactly(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError
    return value


def _latin1(value: Placeholder) -> bytes:
    text, encoding = value.call_args or ()
    if _exactly(encoding, str) != "latin1":
        raise ValueError
    return str.encode(text, "latin-1")


def _ordered_dict(value: Placeholder) -> Any:
    result = collections.OrderedDict(_exactly(value.contents or {}, dict))
    if "_metadata" in value.fields:  # a module's state dict carries its versions here
        result._metadata = value.fields["_metadata"]  # type: ignore[attr-defined]
    return result


def _default_dict(value: Placeholder, factory: Any = None) -> Any:
    kind = None if factory is None else _FACTORIES[_usual_name(factory.class_name)]
    return collections.defaultdict(kind, _exactly(value.contents or {}, dict))


def _bytes_io(value: Placeholder) -> io.BytesIO:
    content, position, _ = _exactly(value.saved_state, tuple)
    stream = io.BytesIO(_exactly(content, bytes))
    stream.seek(position)
    return stream


def _torch_size(_: Placeholder, sizes: Any) -> Any:
    import torch

    return torch.Size(dimensions(sizes))


def _torch_device(value: Placeholder, kind: Any, index: Any = None) -> Any:
    import torch

    try:
        return torch.device(_exactly(kind, str), index)
    except RuntimeError:
        return value


def _numpy_dtype(value: Placeholder, code: Any, *_: Any) -> Any:
    order = _exactly(value.saved_state, tuple)[1]
    # Neither objects nor structures: only types whose bytes are their value.
    if not re.fullmatch(r"[<>|=][biufcSU][0-9]{1,6}", _exactly(order, str) + code):
        raise ValueError
    return np.dtype(order + code)


def _numpy_array(dtype: Any, shape: Any, data: Any, fortran: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        raise TypeError
    flat = np.frombuffer(_exactly(data, bytes, bytearray), dtype)
    return flat.reshape(shape_of(shape), order="F" if fortran is True else "C").copy("K")


def _numpy_reconstruct(value: Placeholder, cls: Any, *_: Any) -> Any:
    if cls.class_name != "numpy.ndarray":
        raise ValueError
    _version, shape, dtype, fortran, data = _exactly(value.saved_state, tuple)
    return _numpy_array(dtype, shape, data, fortran)


def _of(kind: Any, *allowed: type) -> Callable[..., Any]:
    """A maker that calls `kind` with arguments of these exact types."""
    return lambda _, *arguments: kind(*(_exactly(part, *allowed) for part in arguments))


_MAKERS: dict[str, Callable[..., Any]] = {
    "_io.BytesIO": _bytes_io,
    "builtins.bytearray": _of(bytearray, bytes),
    "builtins.bytes": _of(bytes, bytes),
    "builtins.complex": _of(complex, float),
    "builtins.frozenset": lambda _, items: frozenset(hashable(_exactly(items, list))),
    "builtins.set": lambda _, items: set(hashable(_exactly(items, list))),
    "builtins.range": _of(range, int),
    "builtins.xrange": _of(range, int),
    "builtins.slice": _of(slice, int, type(None)),
    "collections.Counter": _of(collections.Counter, dict),
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": _default_dict,
    "collections.deque": lambda v, _=(), limit=None: collections.deque(v.contents or (), limit),
    "datetime.date": _of(datetime.date, bytes),
    "datetime.datetime": _of(datetime.datetime, bytes, datetime.timezone),
    "datetime.time": _of(datetime.time, bytes, datetime.timezone),
    "datetime.timedelta": _of(datetime.timedelta, int),
    "datetime.timezone": _of(datetime.timezone, datetime.timedelta, str),
    "numpy.dtype": _numpy_dtype,
    "numpy.core.multiarray._reconstruct": _numpy_reconstruct,
    "numpy.core.multiarray.scalar": lambda _, dtype, data: _numpy_array(dtype, (), data, False)[()],
    "pathlib.PosixPath": _of(pathlib.Path, str),
    "pathlib.PurePosixPath": _of(pathlib.PurePosixPath, str),
    "torch.Size": _torch_size,
    "torch.device": _torch_device,
}
