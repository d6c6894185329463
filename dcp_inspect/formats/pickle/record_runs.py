"""Read long runs of like records in a pickle as columns, without making their objects.

Large metadata is nearly all chunk records and storage entries. The interpreter reads one of a
run, a regular expression takes the rest, and each distinct field value is decoded only once.
Whatever the expression does not match is left to the interpreter, so results never depend on it.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.repeated_entries import RepeatedEntries
from dcp_inspect.formats.pickle.unpickle import Deferred, Machine
from dcp_inspect.geometry.boxes import Ints

# Below this, compiling the expressions costs more than they save.
WORTHWHILE_BYTES = 200_000
_MAX_TEMPLATES = 32
_RUN_KEY_BYTES = 256

_REF = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a(?:\x05.{5}|\x06.{6}))"
_LENGTH_AND_TEXT = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(256))
_STRING = rb"\x8c(?:%b)\x94" % _LENGTH_AND_TEXT
# Alternatives, and no `?` or `{n}`: inside a repeat, the engine saves every group at each choice.
_MORE = rb"(?:\x85|%b(?:\x86|%b\x87))" % (_INT, _INT)
_TUPLE = rb"(?:%b%b\x94|\(%b++t\x94|\))" % (_INT, _MORE, _INT)
_SIZE_OR_REF = rb"%b(?:%b\x85\x94R\x94|)" % (_REF, _TUPLE)
_LIST_OF_ONE = rb"\]\x94(?:%b|%b)a" % (_REF, _STRING)
_VALUE = b"|".join([_INT, _STRING, _SIZE_OR_REF, b"N", _LIST_OF_ONE])
_OPEN, _CLOSE = b")\x81\x94}\x94(", b"ub"
_SLOTS_OF_OPEN = 2

# A record's class and field names, each as the bytes of its memo reference.
_Template = tuple[bytes, tuple[bytes, ...]]


@cache
def _any_record() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    head = re.compile(b"(%b)%b" % (_REF, re.escape(_OPEN)), re.DOTALL)
    return head, re.compile(b"(%b)(?:%b)" % (_REF, _VALUE), re.DOTALL)


def _expression(templates: Sequence[_Template]) -> re.Pattern[bytes]:
    records = (
        re.escape(cls + _OPEN)
        + b"".join(b"%b(%b)" % (re.escape(n), _VALUE) for n in names)
        + _CLOSE
        for cls, names in templates
    )
    # At the first thing that is no such record, the second alternative ends the search.
    return re.compile(b"%b|.*" % b"".join(records), re.DOTALL)


class Cells(dict[bytes, int]):
    """Numbers the distinct field values by their bytes, and decodes them on demand."""

    def __init__(self, memo: list[Any]) -> None:
        self.memo = memo
        self.slots, self.lengths = array("B"), array("L")
        self._raw: list[bytes] = []
        self._decoded: dict[int, tuple[Any, list[Any]]] = {}

    def __missing__(self, raw: bytes) -> int:
        code = self[raw] = len(self._raw)
        self._raw.append(raw)
        self.slots.append(_slot_count(raw))
        self.lengths.append(len(raw))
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


class _Run(NamedTuple):
    """A list's records, or a dict's keys and values, with the bytes and memo entries they take."""

    sides: list[Records]
    length: int
    slots: int


class _Slots(Deferred):
    """The memo entries that a run's records would have made."""

    def __init__(self, first: int, run: _Run) -> None:
        self.first, self.sides = first, run.sides

    @cached_property
    def _starts(self) -> Ints:
        known = np.asarray(self.sides[0].cells.slots)
        columns: list[Any] = []
        for side in self.sides:
            columns.append(np.full(len(side), _SLOTS_OF_OPEN))
            columns += [known[codes] for codes in side.columns.values()]
        return np.cumsum(np.append(self.first, np.stack(columns, axis=1)))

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
        self._repeats = RepeatedEntries()
        self._runs: dict[bytes, tuple[bytes, _Run]] = {}
        self._expressions: dict[tuple[_Template, ...], re.Pattern[bytes]] = {}

    def built(self, position: int) -> int:
        container = self.outer[-1][-1] if self.outer and self.outer[-1] else None
        period = 1 if type(container) is list else 2 if type(container) is dict else 0
        if not period or len(self.stack) % period:
            return position
        if type(self.stack[-period]) is not Placeholder:
            # Only the table of tensors is this shallow, and has text for keys.
            return self._repeats.skip(self, position) if len(self.outer) == 2 else position
        templates = self._templates(position, period)
        if templates not in self._expressions:
            if not templates or len(self._expressions) >= _MAX_TEMPLATES:
                return position
            self._expressions[templates] = _expression(templates)
        run = self._seen_run(position) or self._new_run(templates, position)
        self.memo += repeat(_Slots(len(self.memo), run), run.slots)
        self.stack += run.sides
        return position + run.length

    def _seen_run(self, position: int) -> _Run | None:
        """Tensors of one shape have the same list of chunks, byte for byte."""
        text, run = self._runs.get(self.data[position : position + _RUN_KEY_BYTES], (b"", None))
        return run if self.data.startswith(text, position) else None

    def _templates(self, position: int, period: int) -> tuple[_Template, ...]:
        head, field = _any_record()
        templates = []
        for _ in range(period):
            if not (opening := head.match(self.data, position)):
                return ()
            position = opening.end()
            names: list[bytes] = []
            while len(names) < 6 and (found := field.match(self.data, position)):
                position = found.end()
                names.append(found[1])
            if len(names) < 2 or not self.data.startswith(_CLOSE, position):
                return ()
            position += len(_CLOSE)
            templates.append((opening[1], tuple(names)))
        return tuple(templates)

    def _new_run(self, templates: tuple[_Template, ...], position: int) -> _Run:
        cells = self._cells
        rows = self._expressions[templates].findall(self.data, position)
        while not rows[-1][0]:
            rows.pop()
        raw = map(cells.__getitem__, chain.from_iterable(rows))
        codes = np.fromiter(raw, np.int32, len(rows) * len(rows[0])).reshape(len(rows), -1)
        columns: Iterator[Any] = iter(codes.T)
        sides = []
        for cls, names in templates:
            owner, *fields = (cells.value(cells[reference]) for reference in (cls, *names))
            named = all(type(field) is str for field in fields) and len(set(fields)) == len(fields)
            if type(owner) is not Placeholder or not named:
                raise ValueError("a record's class or field names are not names")
            sides.append(Records(owner.class_name, {f: next(columns) for f in fields}, cells))
        fixed = sum(len(cls + _OPEN + b"".join(names) + _CLOSE) for cls, names in templates)
        length = fixed * len(rows) + int(np.asarray(cells.lengths)[codes].sum())
        slots = _SLOTS_OF_OPEN * len(sides) * len(rows) + int(np.asarray(cells.slots)[codes].sum())
        run = _Run(sides, length, slots)
        start = self.data[position : position + _RUN_KEY_BYTES]
        if len(sides) == 1 and length > len(self._runs.get(start, [b""])[0]):
            self._runs[start] = self.data[position : position + length], run
        return run


def column(
    records: Iterable[Any], name: str, single: Callable[[Any], Any], number: Callable[[Any], int]
) -> Ints:
    """One field of records and `Records`, with `number` applied once to each distinct cell.

    `single` takes the field from a lone record. A run that lacks the field gives None.
    """
    parts: list[Any] = []
    lone: list[int] = []
    numbered: dict[int, int] = {}
    cells = None
    for entry in records:
        if type(entry) is not Records:
            if id(entry) not in numbered:
                numbered[id(entry)] = number(single(entry))
            lone.append(numbered[id(entry)])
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
