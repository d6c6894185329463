"""A pickle interpreter that builds only plain containers and placeholders, and runs nothing.

Every pickle of a checkpoint is read with this: the metadata, `torch.save` files and objects.

A restricted `pickle.Unpickler` would stop imports, but not the rest: one flipped bit can make it
allocate gigabytes for its memo, and a nested tuple used as a key overflows the C stack.
"""

from __future__ import annotations

import gc
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.pickle.placeholder import Placeholder

STORAGE = "persistent_id"
"""The class name given to a persistent id, which is how `torch.save` refers to a storage."""

_UNSET = object()
# Each use of a name, and each call with keywords, makes a copy, so these must be small.
_LONGEST_NAME = 512
_MOST_ARGUMENTS = 64


class BadPickle(Exception):
    """The bytes are no pickle. `truncated` says that they were one until they ran out."""

    def __init__(self, reason: str, truncated: bool = False) -> None:
        super().__init__(reason)
        self.truncated = truncated


class Deferred:
    """A stretch of the memo whose values are made only if something refers to them."""

    def slot(self, index: int) -> Any:
        raise NotImplementedError


class Machine:
    """Pickle's stack machine. `run` interprets `data`, and returns its value.

    `handlers` has a function for each opcode. It takes the position after the opcode, and returns
    that of the next instruction.
    """

    handlers: Sequence[Handler]

    def __init__(
        self,
        data: bytes,
        memo: list[Any] | None = None,
        memoize: Callable[[Any], None] | None = None,
    ) -> None:
        """A fragment of a pickle is given the whole one's memo, and a way to add to it."""
        self.data = data
        self.stack: list[Any] = []  # the values since the last MARK
        self.outer: list[list[Any]] = []  # the stacks that each open MARK has set aside
        self.memo = [] if memo is None else memo
        self.memoize = memoize or self.memo.append
        self.names: set[str] = set()  # of all classes and functions that it refers to
        self.persistent_ids: list[Placeholder] = []
        self.end = 0  # the position after STOP
        self._early: dict[int, Any] = {}  # a cache of `recall` for the first 256 places of the memo

    def run(self, position: int = 0) -> Any:
        data, handlers, memoize = self.data, self.handlers, self.memoize
        early = self._early
        try:
            # The commonest instructions are inline. A call for each would take most of the time.
            while True:
                code = data[position]
                if code == 0x94:  # MEMOIZE
                    memoize(self.stack[-1])
                    position += 1
                elif code == 0x68:  # BINGET
                    at = data[position + 1]
                    self.stack.append(early[at] if at in early else self._recall_early(at))
                    position += 2
                elif code == 0x4B:  # BININT1
                    self.stack.append(data[position + 1])
                    position += 2
                elif code == 0x2E:  # STOP
                    break
                else:
                    position = handlers[code](self, position + 1)
            (result,) = self.stack
        except (LookupError, TypeError, ValueError, RecursionError, struct.error) as error:
            if position >= len(data) - 8 and not data.endswith(pickle.STOP):
                raise _cut_short(self) from None
            reason = error if type(error) is ValueError else "an instruction makes no sense"
            raise BadPickle(f"at byte {position:,}, {reason}") from None
        self.end = position + 1
        return result

    def recall(self, index: int) -> Any:
        """The value at this place in the memo."""
        value = self.memo[index]
        if isinstance(value, Deferred):
            value = self.memo[index] = value.slot(index)
        elif value is _UNSET:
            raise ValueError("it refers to a value that was never stored")
        return value

    def _recall_early(self, index: int) -> Any:
        value = self._early[index] = self.recall(index)
        return value

    def remember(self, index: int) -> None:
        """Put the top of the stack at this place in the memo."""
        self._early.pop(index, None)
        if not 0 <= index <= len(self.data):
            raise ValueError("it stores a value at an impossible place")
        self.memo += [_UNSET] * (index + 1 - len(self.memo))
        self.memo[index] = self.stack[-1]

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items

    def take(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise ValueError("an instruction lacks its operands")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def name(self, module: Any, name: Any) -> Placeholder:
        if type(module) is not str or type(name) is not str:
            raise ValueError("a class name is not a name")
        if len(module) + len(name) > _LONGEST_NAME:
            # A damaged length makes a long name too, out of whatever bytes follow.
            if not f"{module}{name}".replace(".", "").isidentifier():
                raise ValueError("a class name is not a name")
            raise UnsupportedError(f"a class name is past the limit of {_LONGEST_NAME} characters")
        self.names.add(f"{module}.{name}")
        return Placeholder(f"{module}.{name}", _origin=(pickle.GLOBAL, module))


def loads(data: bytes) -> Any:
    return Machine(data).run()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off for a while.

    Making many small objects starts it again and again, and it then also visits all that torch
    holds.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _cut_short(machine: Machine) -> BadPickle:
    return BadPickle(f"it ends too early, after {len(machine.data):,} bytes", truncated=True)


def hashable(keys: list[Any]) -> list[Any]:
    """Return `keys`, unless one of them is too large to hash.

    Hashing a tuple recurses with no limit, and takes exponential time if its parts are shared.
    """
    for key in keys:
        if type(key) is tuple or type(key) is frozenset:
            pending, seen = [key], 0
            while pending:
                part = pending.pop()
                seen += len(part)
                if seen > limits.KEY_VALUES:
                    raise UnsupportedError(
                        f"a dictionary key is past the limit of {limits.KEY_VALUES} nested values"
                    )
                pending += [inner for inner in part if type(inner) in (tuple, frozenset)]
    return keys


def _call(opcode: bytes, function: Any, arguments: Any, keywords: Any = None) -> Placeholder:
    """The placeholder for the result of a call, which is not made."""
    if type(function) is not Placeholder or type(arguments) is not tuple:
        raise ValueError("it calls something that is not a class or a function")
    origin = opcode, function, arguments, keywords
    if function.call_args is not None:
        return Placeholder("call", (function, arguments), None, None, origin)
    if keywords and len(arguments) > _MOST_ARGUMENTS:
        raise UnsupportedError(
            f"a call with keywords is past the limit of {_MOST_ARGUMENTS} arguments"
        )
    shown = (*arguments, keywords) if keywords else arguments
    return Placeholder(function.class_name, shown, None, None, origin)


def _persistent(machine: Machine) -> Placeholder:
    value = Placeholder(STORAGE, (machine.stack.pop(),), _origin=(pickle.BINPERSID,))
    machine.persistent_ids.append(value)
    return value


def storage_of(persistent_id: Placeholder) -> tuple[str, int] | None:
    """The name and the bytes of a `torch.save` storage. None for another kind of persistent id."""
    match persistent_id.call_args:
        case (("storage", Placeholder(class_name=kind), str(name), _, int(numel), *_),):
            dtype = dtypes.BY_STORAGE_CLASS.get(kind.rpartition(".")[2], "uint8")
            return name, max(0, numel) * dtypes.item_size(dtype)
    return None


def _contents(target: Any, kind: type) -> Any:
    """The list or dict to add items to. For a placeholder of a subclass, that is its contents."""
    if type(target) is Placeholder:
        if target.contents is None:
            target.contents = kind()
        target = target.contents
    if type(target) is not kind:
        raise ValueError(f"it adds items to something that is not a {kind.__name__}")
    return target


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(hashable(items[::2]), items[1::2], strict=True)


def _integer(raw: bytes) -> int:
    if len(raw) > limits.INTEGER_BYTES:
        raise UnsupportedError(f"an integer is past the limit of {limits.INTEGER_BYTES} bytes")
    return int.from_bytes(raw, "little", signed=True)


def _text(raw: bytes) -> str:
    return str(raw, "utf-8", "surrogatepass")


Handler = Callable[[Machine, int], int]


def _push(make: Callable[[Machine], Any]) -> Handler:
    """A handler that pushes what `make` takes from the machine."""

    def handler(machine: Machine, position: int) -> int:
        value = make(machine)
        machine.stack.append(value)
        return position

    return handler


def _push_new(make: Callable[[], Any]) -> Handler:
    """A handler that pushes a new value, such as an empty list."""

    def handler(machine: Machine, position: int) -> int:
        machine.stack.append(make())
        return position

    return handler


def _reduce(machine: Machine, position: int) -> int:
    arguments = machine.stack.pop()
    machine.stack[-1] = _call(machine.data[position - 1 : position], machine.stack[-1], arguments)
    return position


def _add(count: int | None, add: Callable[[Any, list[Any]], object]) -> Handler:
    """A handler that adds `count` values, or all since the mark, to the container below them."""

    def handler(machine: Machine, position: int) -> int:
        items = machine.since_mark() if count is None else machine.take(count)
        add(machine.stack[-1], items)
        return position

    return handler


def _number(layout: str, use: Callable[[Machine, Any], Any] | None = None) -> Handler:
    """A handler for an instruction that is followed by a number in this `struct` layout."""
    unpack, width = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def handler(machine: Machine, position: int) -> int:
        (value,) = unpack(machine.data, position)
        machine.stack.append(value if use is None else use(machine, value))
        return position + width

    return handler


def _put(layout: str) -> Handler:
    """A handler that stores the top of the stack at the place in the memo that follows it."""
    unpack, width = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def handler(machine: Machine, position: int) -> int:
        machine.remember(unpack(machine.data, position)[0])
        return position + width

    return handler


def _sized(layout: str, convert: Callable[[bytes], Any]) -> Handler:
    """A handler for an instruction that is followed by a length, and then that many bytes."""
    unpack, width = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def handler(machine: Machine, position: int) -> int:
        end: int = position + width + unpack(machine.data, position)[0]
        if end > len(machine.data):
            raise _cut_short(machine)
        data: Any = machine.data if width == 1 else memoryview(machine.data)  # it may be huge
        machine.stack.append(convert(data[position + width : end]))
        return end

    return handler


def _global(machine: Machine, position: int) -> int:
    stream = BytesIO(machine.data)
    stream.seek(position)
    module = _text(stream.readline(_LONGEST_NAME + 1)).removesuffix("\n")
    name = _text(stream.readline(_LONGEST_NAME + 1)).removesuffix("\n")
    machine.stack.append(machine.name(module, name))
    return stream.tell()


def _mark(machine: Machine, position: int) -> int:
    machine.outer.append(machine.stack)
    machine.stack = []
    return position


def _pop(machine: Machine, position: int) -> int:
    if not machine.stack:
        return _pop_mark(machine, position)
    machine.stack.pop()
    return position


def _pop_mark(machine: Machine, position: int) -> int:
    machine.since_mark()
    return position


def _build(machine: Machine, position: int) -> int:
    state, target = machine.stack.pop(), machine.stack[-1]
    if type(target) is not Placeholder or target.call_args is None:
        raise ValueError("it gives state to something that is not an object")
    target.saved_state = state
    return position


def _unknown(machine: Machine, position: int) -> int:
    raise ValueError(f"{machine.data[position - 1]:#04x} is no instruction of a binary pickle")


_BY_OPCODE: dict[bytes, Handler] = {
    pickle.PROTO: lambda _, position: position + 1,
    pickle.FRAME: lambda _, position: position + 8,
    pickle.MARK: _mark,
    pickle.POP: _pop,
    pickle.POP_MARK: _pop_mark,
    pickle.DUP: _push(lambda m: m.stack[-1]),
    pickle.LONG_BINGET: _number("<I", Machine.recall),
    pickle.BINPUT: _put("B"),
    pickle.LONG_BINPUT: _put("<I"),
    pickle.NONE: _push_new(type(None)),
    pickle.NEWTRUE: _push(lambda _: True),
    pickle.NEWFALSE: _push_new(bool),
    pickle.BININT2: _number("<H"),
    pickle.BININT: _number("<i"),
    pickle.BINFLOAT: _number(">d"),
    pickle.LONG1: _sized("B", _integer),
    pickle.LONG4: _sized("<I", _integer),
    pickle.SHORT_BINUNICODE: _sized("B", _text),
    pickle.BINUNICODE: _sized("<I", _text),
    pickle.BINUNICODE8: _sized("<Q", _text),
    pickle.SHORT_BINSTRING: _sized("B", _text),
    pickle.BINSTRING: _sized("<I", _text),
    pickle.SHORT_BINBYTES: _sized("B", bytes),
    pickle.BINBYTES: _sized("<I", bytes),
    pickle.BINBYTES8: _sized("<Q", bytes),
    pickle.BYTEARRAY8: _sized("<Q", bytearray),
    pickle.EMPTY_TUPLE: _push_new(tuple),
    pickle.EMPTY_LIST: _push_new(list),
    pickle.EMPTY_DICT: _push_new(dict),
    pickle.EMPTY_SET: _push_new(set),
    pickle.TUPLE1: _push(lambda m: (m.stack.pop(),)),
    pickle.TUPLE2: _push(lambda m: tuple(m.take(2))),
    pickle.TUPLE3: _push(lambda m: tuple(m.take(3))),
    pickle.TUPLE: _push(lambda m: tuple(m.since_mark())),
    pickle.LIST: _push(Machine.since_mark),
    pickle.DICT: _push(lambda m: dict(_pairs(m.since_mark()))),
    pickle.FROZENSET: _push(lambda m: frozenset(hashable(m.since_mark()))),
    pickle.APPEND: _add(1, lambda target, items: _contents(target, list).extend(items)),
    pickle.APPENDS: _add(None, lambda target, items: _contents(target, list).extend(items)),
    pickle.SETITEM: _add(2, lambda target, items: _contents(target, dict).update(_pairs(items))),
    pickle.SETITEMS: _add(None, lambda to, items: _contents(to, dict).update(_pairs(items))),
    pickle.ADDITEMS: _add(None, lambda target, items: set.update(target, hashable(items))),
    pickle.GLOBAL: _global,
    pickle.STACK_GLOBAL: _push(lambda m: m.name(*m.take(2))),
    pickle.REDUCE: _reduce,
    pickle.NEWOBJ: _reduce,
    pickle.NEWOBJ_EX: _push(lambda m: _call(pickle.NEWOBJ_EX, *m.take(3))),
    pickle.BUILD: _build,
    pickle.BINPERSID: _push(_persistent),
}
HANDLERS = Machine.handlers = [_BY_OPCODE.get(bytes([code]), _unknown) for code in range(256)]
