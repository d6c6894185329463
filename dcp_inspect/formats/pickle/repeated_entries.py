"""Skip the entries of a pickled dict whose values are, byte for byte, those of an earlier one.

Tensors of one shape and layout pickle alike, so most of a table of tensors repeats itself.
"""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

from dcp_inspect.formats.pickle.unpickle import Deferred, Machine

_LOOKUP_BYTES = 64
_MAX_ENTRY_BYTES = 4096


class _Entry(NamedTuple):
    text: bytes
    value: Any
    memoized: list[Any]


class _Watch(NamedTuple):
    """Where the value that the interpreter is reading began."""

    stack: list[Any]
    height: int
    start: int
    memo_size: int


class RepeatedEntries:
    def __init__(self) -> None:
        self._known: dict[bytes, _Entry] = {}
        self._watch: _Watch | None = None

    def skip(self, machine: Machine, position: int) -> int:
        """Called at the end of an entry. Takes the known ones that follow, and the next key."""
        data, stack, memo = machine.data, machine.stack, machine.memo
        self._learn(machine, position)
        while data.startswith(pickle.SHORT_BINUNICODE, position):
            key_end = position + 2 + data[position + 1]
            if not data.startswith(pickle.MEMOIZE, key_end):
                break
            key = data[position + 2 : key_end].decode("utf-8", "surrogatepass")
            stack.append(key)
            memo.append(key)
            position = key_end + 1
            entry = self._known.get(data[position : position + _LOOKUP_BYTES])
            if entry is None or not data.startswith(entry.text, position):
                self._watch = _Watch(stack, len(stack), position, len(memo))
                break
            stack.append(entry.value)
            memo += entry.memoized
            position += len(entry.text)
        return position

    def _learn(self, machine: Machine, end: int) -> None:
        watch, self._watch = self._watch, None
        if not watch or watch.stack is not machine.stack or len(watch.stack) != watch.height + 1:
            return
        if _LOOKUP_BYTES <= end - watch.start <= _MAX_ENTRY_BYTES:
            text, memoized = machine.data[watch.start : end], machine.memo[watch.memo_size :]
            if not any(isinstance(value, Deferred) for value in memoized):
                self._known[text[:_LOOKUP_BYTES]] = _Entry(text, watch.stack[-1], memoized)
