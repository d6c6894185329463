"""Writes a part of an interpreted pickle as a pickle of its own. Nothing is run on the way.

`torchzip/leaves.py` uses this to make an item of each object inside a `torch.save` file.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import storage_of

_SHORT = 24  # a text of up to this many bytes is written again, and not referred to
_UNREPORTED_BYTES = 2**16
_EMPTY: dict[type, bytes] = {
    list: pickle.EMPTY_LIST,
    dict: pickle.EMPTY_DICT,
    set: pickle.EMPTY_SET,
}
_TUPLES = pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3


class Repickler:
    """Pickles `value` into `data`.

    Equal values give equal bytes, whichever file they are from, because storages are numbered anew.
    """

    def __init__(self, value: Any, spend: Callable[[int], None] = lambda _: None) -> None:
        """`spend` is called from time to time with the bytes written since, and may raise."""
        self.storages: dict[str, str] = {}  # the new name of each
        self._written = bytearray(pickle.PROTO + b"\x02")
        self._spend, self._reported = spend, 0
        self._memo: dict[int, int] = {}
        self._write(value, 0)
        self._written += pickle.STOP
        self._report_progress()
        self.data = bytes(self._written)

    def _report_progress(self) -> None:
        self._spend(len(self._written) - self._reported)
        self._reported = len(self._written)

    def _write(self, value: Any, depth: int) -> None:
        kind, add = type(value), self._written.extend
        if id(value) in self._memo:
            add(pickle.LONG_BINGET + struct.pack("<I", self._memo[id(value)]))
        elif depth > limits.NESTING:
            raise UnsupportedError(f"it is nested past the limit of {limits.NESTING} levels")
        elif value is None or kind in (bool, int, float):
            add(pickle.dumps(value, 2)[2:-1])  # without PROTO and STOP
        elif kind in (str, bytes, bytearray):
            data = value.encode("utf-8", "surrogatepass") if kind is str else value
            opcode = {str: pickle.BINUNICODE, bytes: pickle.BINBYTES}.get(kind, pickle.BYTEARRAY8)
            if len(data) >= 2**32:
                raise UnsupportedError("it has more than 4 GiB in one text")
            add(opcode + len(data).to_bytes(8 if kind is bytearray else 4, "little"))
            add(data)
            if len(data) > _SHORT:
                self._remember(value)
        elif kind is tuple:
            self._tuple(value, depth)
            if value:
                self._remember(value)
        elif kind is frozenset:
            self._marked(value, pickle.FROZENSET, depth)
            self._remember(value)
        elif kind is Placeholder:
            self._placeholder(value, depth + 1)
        else:
            add(_EMPTY[kind])
            self._remember(value)
            self._items(value, depth)

    def _placeholder(self, value: Placeholder, depth: int) -> None:
        opcode, *operands = value._origin
        if opcode == pickle.GLOBAL:
            (module,) = operands
            name = value.class_name[len(module) + 1 :]
            if name.isidentifier() and "\n" not in module and value.class_name.isascii():
                self._written += b"%b%b\n%b\n" % (opcode, module.encode(), name.encode())
            else:
                self._each((module, name), pickle.STACK_GLOBAL, depth)
            return
        if opcode == pickle.BINPERSID:
            stored = storage_of(value)
            if stored is None:
                raise UnsupportedError("it refers to something outside its file")
            name = self.storages.setdefault(stored[0], str(len(self.storages)))
            (identity,) = value.call_args or ()
            self._marked((*identity[:2], name, *identity[3:5]), pickle.TUPLE, depth)
            self._written += opcode
            return
        function, arguments, keywords = operands
        self._write(function, depth)
        self._tuple(arguments, depth)
        self._each([keywords] if opcode == pickle.NEWOBJ_EX else [], opcode, depth)
        self._remember(value)
        self._items(value.contents, depth)
        if value.saved_state is not None:
            self._each([value.saved_state], pickle.BUILD, depth)

    def _tuple(self, values: tuple[Any, ...], depth: int) -> None:
        if len(values) < len(_TUPLES):
            self._each(values, _TUPLES[len(values)], depth)
        else:
            self._marked(values, pickle.TUPLE, depth)

    def _items(self, items: Any, depth: int) -> None:
        if items and type(items) is dict:
            self._marked(chain.from_iterable(items.items()), pickle.SETITEMS, depth)
        elif items:
            self._marked(items, pickle.APPENDS if type(items) is list else pickle.ADDITEMS, depth)

    def _marked(self, values: Iterable[Any], closing: bytes, depth: int) -> None:
        self._written += pickle.MARK
        self._each(values, closing, depth)

    def _each(self, values: Iterable[Any], closing: bytes, depth: int) -> None:
        """Write each value, and then the instruction that takes them off the stack."""
        for value in values:
            self._write(value, depth + 1)
            if len(self._written) > self._reported + _UNREPORTED_BYTES:
                self._report_progress()
        self._written += closing

    def _remember(self, value: Any) -> None:
        slot = self._memo.setdefault(id(value), len(self._memo))
        self._written += pickle.LONG_BINPUT + struct.pack("<I", slot)
