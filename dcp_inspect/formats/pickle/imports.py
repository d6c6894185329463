"""What Python would import and call to load a pickle. Nothing is imported or called here.

`unpickle.Machine` accepts only what writers of checkpoints produce. Python accepts more, and runs
all that comes before a fault. So this follows every instruction that Python knows, for as long as
Python would. `check` and `export` call it through `values/imports.py`.
"""

from __future__ import annotations

import io
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dcp_inspect import limits
from dcp_inspect.formats.pickle import hazards
from dcp_inspect.formats.signatures import is_legacy_torch_save

_GETATTR = "builtins.getattr"
_LONGEST_NAME = 512
_DEEPEST_NESTING = 4
# The format of torch 1.5 is a magic number, a version, system facts, the value and storage names.
_LEGACY_PICKLES = 5
_MAKES_TUPLE = ("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
_ADDS_ITEMS = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")

# Any number of instructions that name nothing, and then one that the caller has to look at.
_UP_TO_A_NAME = re.compile(
    rb"""(?:[()\]}NRQabestu\x81\x85-\x89\x8f-\x92\x94] | [hqK\x80]. | [jrJ].... | M..
           | [G\x95].{8})*+
         (?:[XB](?P<length>....) | [\x8a\x8cC](?P<short>.)
           | c(?P<module>[\w.]{1,256})\n(?P<name>[\w.]{1,256})\n | (?P<stop>\.))""",
    re.VERBOSE | re.DOTALL,
)


class Imports(NamedTuple):
    """Dotted names. Those of torch, and of Python's plain values, count only as hazards."""

    foreign: frozenset[str] = frozenset()
    hazards_held: frozenset[str] = frozenset()  # imported, and handed to the job uncalled
    hazards_called: frozenset[str] = frozenset()
    is_partial: bool = False  # some of the pickle could not be followed

    def joined(self, other: Imports) -> Imports:
        return Imports(
            self.foreign | other.foreign,
            self.hazards_held | other.hazards_held,
            self.hazards_called | other.hazards_called,
            self.is_partial or other.is_partial,
        )


NOTHING, NOT_FOLLOWED = Imports(), Imports(is_partial=True)


def imports_of(data: bytes, depth: int = 0) -> Imports:
    """Of the pickle, or the file in the format of torch 1.5, with which `data` begins."""
    is_legacy = is_legacy_torch_save(data[:64])
    if not is_legacy:
        names = _plain_names(data)
        evident = None if names is None else imports_by_names(names)
        if evident is not None:
            return evident
    walk = _Walk(depth)
    stream = io.BytesIO(data)
    try:
        for _ in range(_LEGACY_PICKLES if is_legacy else 1):
            walk.follow(stream)
    except (ValueError, LookupError, DeprecationWarning):
        return walk.result().joined(NOT_FOLLOWED)
    return walk.result()


def imports_by_names(names: Iterable[tuple[str, str]]) -> Imports | None:
    """From modules and names alone. None if it matters how the pickle uses them."""
    foreign = set()
    for spelled in names:
        module, name = hazards.usual_name(*spelled)
        if hazards.is_hazardous(module, name) or name.endswith("getattr"):
            return None
        if hazards.is_foreign(module, name):
            foreign.add(f"{module}.{name}")
    return Imports(frozenset(foreign))


def _plain_names(data: bytes) -> set[tuple[str, str]] | None:
    """A quick pass, for the instructions that `torch.save` writes. None if there are others."""
    names: set[tuple[str, str]] = set()
    position = 0
    while True:
        match = _UP_TO_A_NAME.match(data, position)
        if match is None:
            return None
        if match["stop"]:
            return names
        position = match.end()
        if match["module"]:
            names.add((match["module"].decode(), match["name"].decode()))
        else:
            position += int.from_bytes(match["length"] or match["short"], "little")


@dataclass(eq=False, slots=True)
class _Value:
    """Anything on the stack but a text or bytes: a name, a call's result or a container."""

    parts: list[Any] = field(default_factory=list)  # all that it holds, or was made from
    module: str = ""  # with `name`: what it is or, for a result, what was called
    name: str = ""
    is_result: bool = False
    is_hazard: bool = False
    is_tuple: bool = False
    state: _Value | None = None

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.name}"


class _Walk:
    """Builds a graph of what holds what. A hazard counts as called if a call can reach it."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._names: list[_Value] = []
        self._in_calls: list[Any] = []
        self._nested = NOTHING
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def follow(self, stream: io.BytesIO) -> None:
        memo: dict[Any, Any] = {}
        self._stack, self._marks = [], []
        for opcode, argument, _ in pickletools.genops(stream):
            if opcode.name == "MARK":
                self._marks.append(len(self._stack))
            elif opcode.name == "MEMOIZE":
                memo[len(memo)] = self._stack[-1]
            elif opcode.name.endswith("PUT"):
                memo[argument] = self._stack[-1]
            elif opcode.name.endswith("GET"):
                self._stack.append(memo[argument])
            elif opcode.name == "POP" and self._marks[-1:] == [len(self._stack)]:
                self._marks.pop()
            else:
                self._stack += self._step(opcode, argument, self._operands(opcode))

    def result(self) -> Imports:
        called, seen = set(), set()
        pending = list(self._in_calls)
        while pending:
            value = pending.pop()
            if isinstance(value, _Value) and value not in seen:
                seen.add(value)
                pending += value.parts
                if value.is_hazard:
                    called.add(value.dotted)
        foreign, held = set(), set()
        for value in self._names:
            if value.is_hazard and value.dotted not in (_GETATTR, *hazards.UNPICKLERS):
                held.add(value.dotted)
            elif not value.is_hazard and hazards.is_foreign(value.module, value.name):
                foreign.add(value.dotted)
        own = Imports(frozenset(foreign), frozenset(held - called), frozenset(called))
        return own.joined(self._nested)

    def _operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        start = len(self._stack) - len(opcode.stack_before)
        if pickletools.markobject in opcode.stack_before:
            start = self._marks.pop() - opcode.stack_before.index(pickletools.markobject)
        if start < 0:
            raise ValueError("an instruction lacks its operands")
        operands = self._stack[start:]
        del self._stack[start:]
        return operands

    def _step(
        self, opcode: pickletools.OpcodeInfo, argument: Any, operands: list[Any]
    ) -> list[Any]:
        """What the instruction leaves on the stack."""
        match opcode.name:
            case "GLOBAL":
                return [self._name(*argument.split(" ", 1))]
            case "STACK_GLOBAL":
                return [self._name(*operands)]
            case "INST":
                return [self._call(self._name(*argument.split(" ", 1)), _tuple(operands))]
            case "OBJ":
                return [self._call(operands[0], _tuple(operands[1:]))]
            case "REDUCE" | "NEWOBJ":
                return [self._call(operands[0], operands[1])]
            case "NEWOBJ_EX":
                return [self._call(operands[0], _Value(operands[1:]))]
            case "BUILD":
                return [self._change(operands[0], operands[1:], is_state=True)]
            case "DUP":
                return operands * 2
            case name if name in _ADDS_ITEMS:
                return [self._change(operands[0], operands[1:], is_state=False)]
            case name if name in _MAKES_TUPLE:
                return [_tuple(operands)]
        if not opcode.stack_after:
            return []
        return [argument if isinstance(argument, str | bytes) else _Value(operands)]

    def _name(self, module: Any, name: Any) -> _Value:
        if not isinstance(module, str) or not isinstance(name, str):
            # Only a call can have made such a text, so anything could be imported.
            self._in_calls.append(_Value(module="pickle", name="find_class", is_hazard=True))
            return _Value()
        if len(module) + len(name) > _LONGEST_NAME:
            name = name[-_LONGEST_NAME // 2 :]
            module = module[: _LONGEST_NAME // 2]
        value = _Value([], *hazards.usual_name(module, name))
        value.is_hazard = hazards.is_hazardous(value.module, value.name)
        value.is_hazard |= value.name.rpartition(".")[2] == "getattr"
        self._names.append(value)
        return value

    def _call(self, function: Any, arguments: Any) -> Any:
        if not isinstance(function, _Value):
            raise ValueError("it calls a text")
        is_named = bool(function.name) and not function.is_result
        if is_named and isinstance(arguments, _Value) and arguments.is_tuple:
            understood = self._understood_call(function.dotted, arguments.parts)
            if understood is not None:
                return understood
        # A function that is passed to another may be called by it, as by `map`.
        if not (is_named and hazards.STORES_A_FUNCTION.fullmatch(function.dotted)):
            self._in_calls += [function, arguments]
        return _Value([function, arguments], function.module, function.name, is_result=True)

    def _understood_call(self, function: str, arguments: list[Any]) -> Any:
        """The result of a call by which ordinary pickles spell bytes, a name or a tensor."""
        match arguments:
            case [str(text), "latin1"] if function == "_codecs.encode":
                return text.encode("latin1")
            case [_Value() as owner, str(attribute)] if function == _GETATTR and owner.name:
                value = self._name(owner.module, f"{owner.name}.{attribute}")
                value.parts.append(owner)
                return value
            case [bytes(data)] if function in hazards.UNPICKLERS and self._depth < _DEEPEST_NESTING:
                inner = _imports_inside(data, self._depth + 1)
                if not inner.is_partial:
                    self._nested = self._nested.joined(inner)
                    held = [_named_hazard(name) for name in inner.hazards_held]
                    return _Value(held, is_result=True)
        return None

    def _change(self, target: Any, additions: list[Any], is_state: bool) -> Any:
        if not isinstance(target, _Value):
            raise ValueError("it changes a text")
        # Python looks for `__setstate__` and `append` on the object, where a state can put any
        # function. A state that is given to a class or a function changes it for everyone.
        if target.state is not None:
            self._in_calls.append(target.state)
        if is_state and target.name and not target.is_result:
            self._in_calls += additions
        if is_state:
            target.state = _Value(additions)
        target.parts += additions
        return target


def _tuple(parts: list[Any]) -> _Value:
    return _Value(parts, is_tuple=True)


def _named_hazard(dotted: str) -> _Value:
    module, _, name = dotted.rpartition(".")
    return _Value([], module, name, is_hazard=True)


def _imports_inside(data: bytes, depth: int) -> Imports:
    return imports_of_zip(io.BytesIO(data), depth) if data[:2] == b"PK" else imports_of(data, depth)


def imports_of_zip(file: Any, depth: int = 0) -> Imports:
    """Of a `torch.save` archive in any form of zip, which torch reads compressed too."""
    found, budget = NOTHING, limits.AUDITED_BYTES >> 4 * depth
    try:
        with zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if not record.filename.lower().endswith("/data.pkl"):
                    continue
                budget -= record.file_size
                if budget < 0:
                    return found.joined(NOT_FOLLOWED)
                with archive.open(record) as pickled:
                    found = found.joined(imports_of(pickled.read(record.file_size), depth))
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OSError):
        return found.joined(NOT_FOLLOWED)
    return found
