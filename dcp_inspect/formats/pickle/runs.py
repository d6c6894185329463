"""Pass over the like entries of a pickle's large lists and dicts without making their objects.

Entries of one *form* differ only in their integers, texts and references, the form's *holes*. Forms
are learnt from entries that the interpreter has read. From then on a regular expression finds such
entries, and a `Run` stands in their place. numpy reads the holes at the end, and a field is made
when somebody asks for it, once for each distinct value. The result is the plain interpreter's, or
else `InDoubt` is raised.
"""

from __future__ import annotations

import pickle
import re
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, groupby, islice, repeat
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import HANDLERS, BadPickle, Deferred, Handler, Machine
from dcp_inspect.geometry.boxes import Ints

PATIENCE = 8
"""Bytes to interpret for each byte of expression to compile, at which the two cost the same."""

_SMALLEST_EXPRESSION, _LONGEST_ENTRY, _MOST_FORMS, _RUN_KEY_BYTES = 1024, 1024, 64, 256
# All that a pickle's runs cost, however short they are, in bytes of expression.
_LEAST_OUTLAY = 12 * _SMALLEST_EXPRESSION

_Operand = Literal["integer", "reference", "text"]
_OPERANDS: dict[_Operand, bytes] = {
    "integer": rb"(?:K.|M..|J....|\x8a(?:\x05.{5}|\x06.{6}))",
    "reference": rb"(?:h.|j....)",
    "text": rb"\x8c.[\x00-\x7f]*+\x94",  # whether its length byte is right is seen at the end
}
_TOKEN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (kind.encode(), text) for kind, text in _OPERANDS.items())
    + rb"|G.{8}|[()\]}NRabestu\x81\x85-\x89\x94]|(?P<other>.+)",
    re.DOTALL,
)
_OPCODE = re.compile(b"(?=(.))(?:%b|G.{8}|.)" % b"|".join(_OPERANDS.values()), re.DOTALL)
_SHORTEST_OPCODE = bytes.maketrans(b"MJ\x8aj", b"KKKh")
# After an entry comes a reference, a text or the end of the batch. A frame may also begin in one.
_AFTER_ENTRY = b"hj\x8ceu"
_WIDTHS = np.zeros(256, np.int64)
_WIDTHS[list(b"KMJhj")] = 1, 2, 4, 1, 4


class InDoubt(Exception):
    """The forms misled. Read the pickle again, and do not let the machine learn."""


@dataclass(frozen=True, eq=False)
class Run:
    """Rows of the machine's table of entries. In a dict it is both key and value."""

    rows: range
    length: int
    slots: int


@dataclass(frozen=True)
class _Echo(Deferred):
    """The memo entries of a run whose bytes are those of an earlier one."""

    machine: Machine
    shift: int

    def slot(self, index: int) -> Any:
        return self.machine.recall(index - self.shift)


@dataclass(frozen=True)
class _Hole:
    kind: _Operand
    gap: int  # bytes since the hole before
    slot: int  # memo entries that the entry has made before it

    __hash__ = None  # type: ignore[assignment]  # as a key, it would hide a field's name


@dataclass(eq=False)
class _Form:
    pieces: tuple[bytes, ...]  # of its expression
    holes: list[_Hole]
    tail: int
    slots: int
    prototype: tuple[Any, ...]  # the element, or the key and the value, with holes in it
    rows: Ints = field(init=False)
    operands: dict[int, Ints] = field(default_factory=dict)  # by the id of the hole


@dataclass
class _Place:
    """What is known of the containers under one field name."""

    seen: Counter[bytes] = field(default_factory=Counter)  # entries, by their opcodes
    forms: dict[tuple[bytes, ...], int] = field(default_factory=dict)
    expression: re.Pattern[bytes] | None = None
    # For each group of the expression, its form's number and how many memo entries that makes.
    groups: Ints = field(default_factory=lambda: np.empty((2, 0), np.int64))
    runs: dict[bytes, Run] = field(default_factory=dict)  # the longest, by their first bytes
    interpreted_bytes: int = 0
    last_boundary: tuple[list[Any] | None, int, int] = (None, 0, 0)  # stack, height, position


def _ending_an_entry(handler: Handler) -> Handler:
    def hooked(machine: Any, position: int) -> int:
        position = handler(machine, position)
        if machine.data[position] == 0x94:
            machine.memoize(machine.stack[-1])
            position += 1
        if machine.data[position] in _AFTER_ENTRY and machine.outer:
            position = machine.pass_over_entries(position)
        elif machine.data[position] == 0x61:  # APPEND, as after a tensor's only chunk
            machine.note_field_names()
        return position

    return hooked


_MAKERS = pickle.BUILD + pickle.NEWOBJ + pickle.TUPLE + b"\x85\x86\x87"


class RunMachine(Machine, Deferred):
    """An interpreter whose lists and dicts may hold a `Run` in place of entries."""

    handlers: Sequence[Handler] = tuple(
        _ending_an_entry(h) if n in _MAKERS else h for n, h in enumerate(HANDLERS)
    )

    def __init__(self, data: bytes, learns: bool = True) -> None:
        super().__init__(data)
        if not learns or len(data) < PATIENCE * _LEAST_OUTLAY:
            self.handlers = HANDLERS
        self.runs: list[tuple[Any, Run]] = []  # each with the container that it is meant for
        self._places: defaultdict[tuple[str, int], _Place] = defaultdict(_Place)
        self._forms: list[_Form] = []
        self._field_names: set[Any] = set()
        # The table of entries: each one's form, bytes, and first entry in the memo.
        self._form, self._length, self._start, self._slot = (array(code) for code in "iiqq")

    def run(self, position: int = 0) -> Any:
        try:
            top = super().run(position)
        except BadPickle:
            self._require_runs_in_place(*self.outer, self.stack[:-2])
            raise
        self._require_runs_in_place()
        texts: dict[bytes, int] = {}
        for number, form in enumerate(self._forms):
            form.rows = np.flatnonzero(np.asarray(self._form) == number)
            try:
                self._read_holes(form, texts)
            except IndexError:
                raise InDoubt from None
        return top

    def _require_runs_in_place(self, *unfinished: list[Any]) -> None:
        containers = {id(container): container for container, _ in self.runs}
        held = {(at, id(e)) for at, c in containers.items() for e in c if type(e) is Run}
        waiting = {id(entry) for stack in unfinished for entry in stack}
        for container, run in self.runs:
            is_paired = type(container) is list or container.get(run) is run
            if id(run) not in waiting and not (is_paired and (id(container), id(run)) in held):
                raise InDoubt  # what was taken for entries was part of another value

    def remember(self, index: int) -> None:
        if self._forms:
            raise InDoubt  # forms rely on a memo that only grows
        super().remember(index)

    def slot(self, index: int) -> Any:
        """Something refers to a part of an entry, so the interpreter reads that entry after all."""
        row = bisect_right(self._slot, index) - 1
        start, slots = self._start[row], count(self._slot[row])
        if index == self._slot[row] and self.data[start] == 0x8C:  # its key, which stands alone
            return self.data[start + 2 : start + 2 + self.data[start + 1]].decode("latin-1")
        entry = b"(%bt." % self.data[start : start + self._length[row]]
        try:
            Machine(entry, self.memo, lambda value: self.memo.__setitem__(next(slots), value)).run()
        except (BadPickle, RecursionError):
            raise InDoubt from None
        return self.memo[index]

    def note_field_names(self) -> None:
        last = self.stack[-1]
        if type(last) is Placeholder and type(last.saved_state) is dict:
            self._field_names.update(last.saved_state)

    def pass_over_entries(self, position: int) -> int:
        stack, around = self.stack, self.outer[-1]
        self.note_field_names()
        if len(around) < 2 or type(around[-2]) is not str or type(around[-1]) not in (list, dict):
            return position
        width = 1 if type(around[-1]) is list else 2
        if len(stack) % width:
            return position
        place = self._places[around[-2], width]
        last_stack, height, start = place.last_boundary
        if last_stack is stack and len(stack) == height + width:
            self._learn(place, start, position, width)
        run = None
        if place.expression:
            run = self._echo(place, position) or self._scan(place, position)
        if run:
            self.runs.append((around[-1], run))
            stack += [run] * width
            position += run.length
        place.last_boundary = stack, len(stack), position
        return position

    def _echo(self, place: _Place, position: int) -> Run | None:
        """Tensors of one shape have the same list of chunks, byte for byte."""
        run = place.runs.get(self.data[position : position + _RUN_KEY_BYTES])
        if run is None:
            return None
        start = self._start[run.rows.start]
        if not self.data.startswith(
            memoryview(self.data)[start : start + run.length + 1], position
        ):
            return None
        shift = len(self.memo) - self._slot[run.rows.start]
        self.memo += repeat(_Echo(self, shift), run.slots)
        return replace(run)

    def _scan(self, place: _Place, position: int) -> Run | None:
        assert place.expression
        found = list(place.expression.finditer(self.data, position))
        while found and found[-1].lastindex is None:
            found.pop()
        if len(found) < 2:
            return None
        groups = np.fromiter(map(attrgetter("lastindex"), found), np.int64, len(found))
        forms, sizes = place.groups.take(groups - 1, axis=1)
        bounds = np.fromiter(chain([position], map(re.Match.end, found)), np.int64, len(found) + 1)
        slots, first = sizes.cumsum(), len(self._form)
        run = Run(range(first, first + len(found)), found[-1].end() - position, int(slots[-1]))
        self._form.frombytes(forms.astype(np.int32).tobytes())
        self._length.frombytes(np.diff(bounds).astype(np.int32).tobytes())
        self._start.frombytes(bounds[:-1].tobytes())
        self._slot.frombytes((slots - sizes + len(self.memo)).tobytes())
        self.memo += repeat(self, run.slots)
        key = self.data[position : position + _RUN_KEY_BYTES]
        if run.length >= place.runs.get(key, run).length:
            place.runs[key] = run
        return run

    def _learn(self, place: _Place, start: int, end: int, width: int) -> None:
        if (
            end - start > _LONGEST_ENTRY
            or max(len(place.forms), len(place.seen) // 16) >= _MOST_FORMS
        ):
            return
        place.interpreted_bytes += end - start
        size = len(place.expression.pattern) if place.expression else 0
        due = PATIENCE * max(size, _SMALLEST_EXPRESSION)
        if place.interpreted_bytes >= due / 2:
            self._note(place, self.data[start:end], width)
        if place.interpreted_bytes >= due:
            place.interpreted_bytes = 0
            if len(place.forms) > place.groups.shape[1]:
                self._compile(place)

    def _note(self, place: _Place, entry: bytes, width: int) -> None:
        """Making a form takes long, so it waits for like entries to come 2, 4, 8... times."""
        opcodes = b"".join(_OPCODE.findall(entry)).translate(_SHORTEST_OPCODE)
        times = place.seen[opcodes] = place.seen[opcodes] + 1
        form = self._form_of(entry, width) if times > 1 and times.bit_count() == 1 else None
        if form and form.pieces not in place.forms:
            place.forms[form.pieces] = len(self._forms)
            self._forms.append(form)

    def _compile(self, place: _Place) -> None:
        ordered = sorted(place.forms)
        # At the first thing that is no such entry, the second alternative ends the search.
        place.expression = re.compile(_any_of(ordered) + b"|.*", re.DOTALL)
        numbers = [place.forms[pieces] for pieces in ordered]
        place.groups = np.array([numbers, [self._forms[n].slots for n in numbers]], np.int64)
        place.seen = Counter(dict.fromkeys(place.seen, 1))

    def _form_of(self, entry: bytes, width: int) -> _Form | None:
        """Classes and field names belong to the form. Any value can stand in a hole."""
        pieces, holes, program = [], [], []
        values: list[Any] = []
        last = slots = 0
        for token in _TOKEN.finditer(entry):
            kind: Any = token.lastgroup
            text, value = token[0], None
            if kind == "other":
                return None
            if kind == "reference":
                value = self.memo[int.from_bytes(text[1:], "little")]
                is_class = type(value) is Placeholder and value.call_args is None
                if not is_class and not (type(value) is str and value in self._field_names):
                    value = None
            if kind and value is None:
                if entry.startswith(pickle.BUILD, token.end()):
                    return None
                value = _Hole(kind, token.start() - last, slots)
                holes.append(value)
                last = token.end()
            pieces.append(_OPERANDS[kind] if type(value) is _Hole else re.escape(text))
            program.append(b"j" + len(values).to_bytes(4, "little") if kind else text)
            values.append(value)
            slots += kind == "text" or text == pickle.MEMOIZE
        machine = Machine(b"(%bt." % b"".join(program), values, lambda _: None)
        try:
            prototype = machine.run()
        except BadPickle:
            return None
        if machine.outer or len(prototype) != width:
            return None
        pieces.append(b"(?=[%b])()" % _AFTER_ENTRY)
        return _Form(tuple(pieces), holes, len(entry) - last, slots, prototype)

    def _read_holes(self, form: _Form, texts: dict[bytes, int]) -> None:
        """Integers become columns of values, references and texts columns of places in the memo."""
        octets = np.frombuffer(self.data, np.uint8)
        words: Ints = np.ndarray(len(octets) - 7, "<i8", self.data, strides=1)
        at, first_slot = np.asarray(self._start)[form.rows], np.asarray(self._slot)[form.rows]
        for hole in form.holes:
            at += hole.gap + 1
            length = _WIDTHS[octets[at - 1]]
            is_counted = length == 0
            length += octets[at] * is_counted
            at += is_counted
            if hole.kind == "text":
                if (octets[at + length] != 0x94).any():
                    raise InDoubt
                operand = self._read_texts(at, at + length, first_slot + hole.slot, texts)
                at += 1
            else:
                # Eight bytes that end with the operand, shifted down to it.
                word, shift = words[at + length - 8], 64 - 8 * length
                operand = (word.view(np.uint64) >> shift.view(np.uint64)).view(np.int64)
                if hole.kind == "integer":
                    operand = np.where(length > 2, word >> shift, operand)
                elif (operand >= first_slot + hole.slot).any():
                    raise BadPickle("it refers to a value that was never stored")
            at += length
            form.operands[id(hole)] = narrowed(operand)
        if (
            at + form.tail - np.asarray(self._start)[form.rows]
            != np.asarray(self._length)[form.rows]
        ).any():
            raise InDoubt

    def _read_texts(self, starts: Ints, ends: Ints, slots: Ints, texts: dict[bytes, int]) -> Ints:
        """Put texts in the memo, equal ones as one object. Gives where each first stood."""
        memo, known = self.memo, len(texts)
        raws = map(self.data.__getitem__, map(slice, starts.data, ends.data))
        firsts = np.fromiter(map(texts.setdefault, raws, slots.data), np.int64, len(slots))
        for raw, slot in islice(texts.items(), known, None):
            memo[slot] = raw.decode("latin-1")
        deque(map(memo.__setitem__, slots.data, map(memo.__getitem__, firsts.data)), 0)
        return firsts

    def distinct(
        self, entries: Collection[Any], side: int = 0, part: Callable[[Any], Any] = lambda v: v
    ) -> tuple[list[Any], Ints]:
        """`part` of each entry: a list of values with few repeats, and each entry's place in it.

        `entries` are a list's elements, a dict's keys, or a dict's values with `side` 1.
        `part` may look at a record's fields, but not into them.
        """
        # Entries that the interpreter has read get rows after those of the table.
        plain = {id(entry): entry for entry in entries if type(entry) is not Run}
        values, row_of = [*map(part, plain.values())], dict(zip(plain, count(len(self._form))))
        firsts = [e.rows.start if type(e) is Run else row_of[id(e)] for e in entries]
        if not self.runs:
            return values, np.array(firsts, np.int64)
        counts = [len(entry.rows) if type(entry) is Run else 1 for entry in entries]
        rows = spans(np.array(firsts, np.int64), np.array(counts, np.int64))
        places = np.arange(len(self._form) + len(values)) - len(self._form)
        is_wanted = np.zeros(len(places), bool)
        is_wanted[rows] = True
        for form in self._forms:
            wanted = np.flatnonzero(is_wanted[form.rows])
            if len(wanted):
                whole = form.prototype[side]
                shape = whole if type(whole) is _Hole else part(whole)
                examples, alike = _alike([form.operands[id(h)][wanted] for h in _holes_in(shape)])
                places[form.rows[wanted]] = len(values) + alike
                made = self._filled(shape, form, wanted[examples])
                values += map(part, made) if shape is whole else made
        return values, places[rows]

    def expanded(self, entries: Collection[Any], side: int = 0) -> list[Any]:
        values, places = self.distinct(entries, side)
        return list(map(values.__getitem__, places.tolist()))

    def _filled(self, shape: Any, form: _Form, rows: Ints) -> list[Any]:
        """Part of a prototype, once for each of these rows of its form."""
        if type(shape) is _Hole:
            operands: list[int] = form.operands[id(shape)][rows].tolist()
            if shape.kind == "integer":
                return operands
            return [v if type(v := self.memo[at]) is str else self.recall(at) for at in operands]
        if not _holes_in(shape):
            return [shape] * len(rows)
        parts = zip(*(self._filled(part, form, rows) for part in _parts(shape)), strict=True)
        if type(shape) is dict:
            return [dict(zip(shape, values, strict=True)) for values in parts]
        if type(shape) is Placeholder:
            return [Placeholder(shape.class_name, *values) for values in parts]
        return list(map(type(shape), parts))


def spans(firsts: Ints, counts: Ints) -> Ints:
    """The numbers of several ranges, one range after another."""
    shifts: Ints = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    return np.arange(len(shifts)) + shifts


def narrowed(column: Ints) -> Ints:
    """In the smallest signed type that holds it. Widen it before any arithmetic."""
    extremes = column.min(initial=0), column.max(initial=0)
    kind = np.min_scalar_type(-1 - max(map(abs, extremes)))
    return column.astype(kind)


def _parts(value: Any) -> Iterable[Any]:
    if type(value) is Placeholder:
        return value.call_args, value.saved_state, value.contents
    return value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()


def _holes_in(value: Any) -> list[_Hole]:
    return [value] if type(value) is _Hole else [h for p in _parts(value) for h in _holes_in(p)]


def _alike(columns: list[Ints]) -> tuple[Ints, Ints | int]:
    """One example of each distinct row of these columns, and which of them each row is like."""
    varying = [column for column in columns if column.min() < column.max()]
    if not varying:
        return np.zeros(1, np.int64), 0
    order = np.lexsort(varying)
    is_new = np.append(True, np.any([np.diff(column[order]) != 0 for column in varying], axis=0))
    alike = np.empty(len(order), np.int64)
    alike[order] = np.cumsum(is_new) - 1
    return order[is_new], alike


def _any_of(forms: Sequence[tuple[bytes, ...]]) -> bytes:
    """An expression for sorted forms, in which what they begin with is matched only once."""
    if len(forms) == 1:
        return b"".join(forms[0])
    shared = forms[0][: next(at for at in count() if forms[0][at] != forms[-1][at])]
    rests = groupby((form[len(shared) :] for form in forms), key=lambda rest: rest[0])
    return b"%b(?:%b)" % (b"".join(shared), b"|".join(_any_of(list(r)) for _, r in rests))
