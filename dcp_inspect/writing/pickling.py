"""Write pickles without torch, in instructions that `torch.load(weights_only=True)` accepts.

`archives` and `dcp_metadata` build their pickles from these pieces.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable
from itertools import chain
from math import prod
from typing import Any

from dcp_inspect.formats import dtypes
from dcp_inspect.formats.torchzip.tensor_spec import row_major_strides

START, STOP = pickle.PROTO + b"\x02", pickle.STOP

_STORAGE_CLASSES = {dtype: name for name, dtype in dtypes.BY_STORAGE_CLASS.items()}


class Pickled(bytes):
    """Instructions that push one value."""


def dump(value: Any) -> bytes:
    """None, bools, numbers, text, and tuples, lists and dicts of those and of `Pickled`."""
    if isinstance(value, Pickled):
        return value
    if value is None or isinstance(value, bool):
        return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
    if isinstance(value, int):
        return _dump_int(value)
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    if isinstance(value, tuple):
        return _marked(value, pickle.TUPLE) if value else pickle.EMPTY_TUPLE
    if isinstance(value, list):
        return pickle.EMPTY_LIST + (_marked(value, pickle.APPENDS) if value else b"")
    if not isinstance(value, dict):
        raise TypeError(f"{type(value).__name__} is no plain value")
    keys_and_values = chain.from_iterable(value.items())
    return pickle.EMPTY_DICT + (_marked(keys_and_values, pickle.SETITEMS) if value else b"")


def _dump_int(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if 0 <= value < 2**31:
        return pickle.BININT + struct.pack("<i", value)
    length = max(8, value.bit_length() // 8 + 1)
    return pickle.LONG1 + bytes([length]) + value.to_bytes(length, "little", signed=True)


def whole_pickle(value: Any) -> bytes:
    return START + dump(value) + STOP


def _marked(values: Iterable[Any], closing: bytes) -> bytes:
    return b"".join([pickle.MARK, *map(dump, values), closing])


def named(dotted: str) -> Pickled:
    """A class or function, by its import path."""
    module, _, name = dotted.rpartition(".")
    return Pickled(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def call(function: Pickled, *arguments: Any) -> Pickled:
    return Pickled(function + dump(arguments) + pickle.REDUCE)


def instance(cls: Pickled, state: Any = None) -> Pickled:
    """Made without `__init__`, and then given `state` as by `__setstate__`."""
    built = b"" if state is None else dump(state) + pickle.BUILD
    return Pickled(cls + pickle.EMPTY_TUPLE + pickle.NEWOBJ + built)


def byte_string(data: bytes | memoryview) -> Pickled:
    """Protocol 2 has no instruction for bytes."""
    return call(named("_codecs.encode"), str(data, "latin-1"), "latin1")


def pickled_tensor(dtype: str, shape: tuple[int, ...], storage: str) -> Pickled:
    """A row-major tensor whose bytes are the archive's record `data/<storage>`."""
    if dtype in _STORAGE_CLASSES:
        kind, count = f"torch.{_STORAGE_CLASSES[dtype]}", prod(shape)
        version, extra = 2, []
    else:
        kind, count = "torch.storage.UntypedStorage", prod(shape) * dtypes.item_size(dtype)
        version, extra = 3, [named(f"torch.{dtype}")]
    stored = Pickled(dump(("storage", named(kind), storage, "cpu", count)) + pickle.BINPERSID)
    strides = row_major_strides(tuple(max(size, 1) for size in shape))
    hooks = call(named("collections.OrderedDict"))
    rebuild = named(f"torch._utils._rebuild_tensor_v{version}")
    return call(rebuild, stored, 0, shape, strides, False, hooks, *extra)
