"""Read long runs of like records in a pickle as columns, without making their objects.

Large metadata is nearly all chunk records and storage entries. The interpreter reads one of a
run, a regular expression takes the rest, and each distinct field value is decoded only once.
Whatever the expression does not match is left to the interpreter, so results never depend on it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, takewhile
from operator import attrgetter
from typing import Any

import numpy as np

from dcp_inspect.format.placeholder import Placeholder
from dcp_inspect.format.unpickle import Deferred, Machine
from dcp_inspect.geometry.boxes import Ints

# Below this, compiling the expressions costs more than they save.
WORTHWHILE_BYTES = 500_000
_MAX_TEMPLATES = 32

_REF = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a(?:\x05.{5}|\x06.{6}))"
_LENGTH_AND_TEXT = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(256))
_STRING = rb"\x8c(?:%b)\x94" % _LENGTH_AND_TEXT
_TUPLE = rb"(?:%b\x85|%b{2}\x86|%b{3}\x87|\(%b++t)\x94" % (_INT, _INT, _INT, _INT)
_SIZE_ARGUMENTS = rb"(?:%b|\))\x85\x94R\x94" % _TUPLE
_LIST_OF_ONE = rb"\]\x94(?:%b|%b)a" % (_REF, _STRING)
_VALUE = rb"(?>%b(?:%b)?|%b|%b|N|%b)" % (_REF, _SIZE_ARGUMENTS, _INT, _STRING, _LIST_OF_ONE)
_OPEN, _CLOSE = b")\x81\x94}\x94(", b"ub"
_SLOTS_OF_OPEN = 2

# A record's class and field names, each as the bytes of its memo reference.
_Template = tuple[bytes, tuple[bytes, ...]]


@cache
def _any_record() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    head = re.compile(b"(%b)%b" % (_REF, re.escape(_OPEN)), re.DOTALL)
    return head, re.compile(b"(%b)%b" % (_REF, _VALUE), re.DOTALL)


def _expression(templates: Sequence[_Template]) -> re.Pattern[bytes]:
    records = (
        re.escape(cls + _OPEN)
        + b"".join(b"%b(%b)" % (re.escape(n), _VALUE) for n in names)
        + _CLOSE
        for cls, names in templates
    )
    # Optional, so that the search stops with an empty match instead of skipping ahead.
    return re.compile(b"(?:%b)?" % b"".join(records), re.DOTALL)


class Cells(dict[bytes, int]):
    """Numbers the distinct field values by their bytes, and decodes them on demand."""

    def __init__(self, memo: list[Any]) -> None:
        self.memo = memo
        self.slot_counts = bytearray()
        self._raw: list[bytes] = []
        self._decoded: dict[int, tuple[Any, list[Any]]] = {}

    def __missing__(self, raw: bytes) -> int:
        code = self[raw] = len(self._raw)
        self._raw.append(raw)
        self.slot_counts.append(_slot_count(raw))
        return code

    def value(self, code: int) -> Any:
        raw = self._raw[code]
        if raw[0] in b"KMJ":  # file offsets can all differ, so these skip the interpreter
            return int.from_bytes(raw[1:], "little", signed=len(raw) == 5)
        return self.decode(code)[0]

    def decode(self, code: int) -> tuple[Any, list[Any]]:
        """The value, and what its bytes add to the memo."""
        if code not in self._decoded:
            machine = Machine(self._raw[code] + b".", self.memo)
            self._decoded[code] = machine.run(), machine.memoized
        return self._decoded[code]


def _slot_count(raw: bytes) -> int:
    if raw[0] in b"hj":
        arguments = raw[2 if raw[0] == ord("h") else 5 :]
        return 0 if not arguments else 2 if arguments[0] == ord(")") else 3
    if raw[0] == ord("]"):
        return 1 + _slot_count(raw[2:-1])
    return int(raw[0] == 0x8C)


@dataclass(frozen=True, eq=False)
class Records:
    """Many records of one class. In a list or a dict, it stands where they would have stood."""

    class_name: str
    columns: dict[Any, Ints]
    cells: Cells

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def record(self, row: int) -> Placeholder:
        fields = {name: self.cells.value(int(codes[row])) for name, codes in self.columns.items()}
        return Placeholder(self.class_name, (), fields)


class _Slots(Deferred):
    """The memo entries that a run's records would have made."""

    def __init__(self, first: int, sides: list[Records]) -> None:
        self.first, self.sides = first, sides

    def counts(self) -> Ints:
        known = np.frombuffer(self.sides[0].cells.slot_counts, np.uint8)
        columns: list[Any] = []
        for side in self.sides:
            columns.append(np.full(len(side), _SLOTS_OF_OPEN))
            columns += [known[codes] for codes in side.columns.values()]
        return np.stack(columns, axis=1)

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum(np.append(self.first, self.counts()))

    def slot(self, index: int) -> Any:
        cell = int(self._starts.searchsorted(index, "right")) - 1
        within = index - int(self._starts[cell])
        owners = [(side, codes) for side in self.sides for codes in (None, *side.columns.values())]
        row, column = divmod(cell, len(owners))
        side, codes = owners[column]
        if codes is not None:
            return side.cells.decode(int(codes[row]))[1][within]
        return side.record(row).saved_state if within else side.record(row)


class RunMachine(Machine):
    """An interpreter whose lists and dicts may hold `Records` in place of runs of records."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._cells = Cells(self.memo)
        self._expressions: dict[tuple[_Template, ...], re.Pattern[bytes]] = {}

    def built(self, position: int) -> int:
        container = self.outer[-1][-1] if self.outer and self.outer[-1] else None
        period = 1 if type(container) is list else 2 if type(container) is dict else 0
        if not period or len(self.stack) % period or type(self.stack[-period]) is not Placeholder:
            return position
        templates = self._templates(position, period)
        if templates not in self._expressions:
            if not templates or len(self._expressions) >= _MAX_TEMPLATES:
                return position
            self._expressions[templates] = _expression(templates)
        found = self._expressions[templates].finditer(self.data, position)
        matches = list(takewhile(attrgetter("lastindex"), found))
        self._push(templates, matches)
        return matches[-1].end()

    def _templates(self, position: int, period: int) -> tuple[_Template, ...]:
        head, field = _any_record()
        templates = []
        for _ in range(period):
            if not (opening := head.match(self.data, position)):
                return ()
            position, names = opening.end(), []
            while len(names) < 6 and (found := field.match(self.data, position)):
                position = found.end()
                names.append(found[1])
            if not names or not self.data.startswith(_CLOSE, position):
                return ()
            position += len(_CLOSE)
            templates.append((opening[1], tuple(names)))
        return tuple(templates)

    def _push(self, templates: Sequence[_Template], matches: list[re.Match[bytes]]) -> None:
        cells = self._cells
        raw = chain.from_iterable(map(re.Match.groups, matches))
        codes = np.fromiter(map(cells.__getitem__, raw), np.int64).reshape(len(matches), -1)
        columns = iter(codes.T)
        sides = []
        for cls, names in templates:
            owner, *fields = (cells.value(cells[reference]) for reference in (cls, *names))
            named = all(type(field) is str for field in fields) and len(set(fields)) == len(fields)
            if type(owner) is not Placeholder or not named:
                raise ValueError("a record's class or field names are not names")
            sides.append(Records(owner.class_name, {f: next(columns) for f in fields}, cells))
        slots = _Slots(len(self.memo), sides)
        self.memo += [slots] * int(slots.counts().sum())
        self.stack += sides


def column(
    records: Iterable[Any], name: str, single: Callable[[Any], Any], number: Callable[[Any], int]
) -> Ints:
    """One field of records and `Records`, with `number` applied once to each distinct cell.

    `single` takes the field from a lone record. A run that lacks the field gives None.
    """
    parts: list[Any] = []
    lone: list[int] = []
    cells = None
    for entry in records:
        if type(entry) is not Records:
            lone.append(number(single(entry)))
            parts.append(-1)
        elif name in entry.columns:
            cells = entry.cells
            parts.append(entry.columns[name])
        else:
            lone += [number(None)] * len(entry)
            parts.append(np.full(len(entry), -1))
    if cells is None:
        return np.array(lone, np.int64)
    codes = np.hstack(parts)
    in_runs = codes >= 0
    used = np.flatnonzero(np.bincount(codes[in_runs]))
    numbers = np.zeros(used[-1] + 1, np.int64)
    numbers[used] = [number(cells.value(code)) for code in used.tolist()]
    result: Ints = numbers[codes]
    result[~in_runs] = lone
    return result
