"""Reads the long, repetitive lists and dicts of a pickle without making an object for each entry.

`dialects/dcp_metadata.py` uses this, since `.metadata` has an entry for every chunk, and there can
be millions. These words are used throughout:

  entry  one element of a list, or one key and its value in a dict
  hole   an integer, a text or a reference inside an entry: what varies between entries
  form   the instructions that like entries share, around their holes
  run    consecutive entries of known forms, which one `Run` stands for in their container
  slot   a position in the pickle's memo, to which references point

The work has three stages:

  1. Learning. The plain interpreter reads the first entries, and those that recur become forms.
  2. Skipping. A regular expression of the forms finds runs. Of each entry in them, only its form
     and its place in the bytes and in the memo are noted, as a row of a table.
  3. Reading. At the end numpy reads each hole as a column. `distinct` makes a value only when it
     is asked for, and only once for all entries in which it is equal.

The result is that of the plain interpreter. Where that is not certain, `InDoubt` is raised. The
loops here run once for each entry, so they use `map` and numpy, and compare opcodes as numbers.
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
from operator import attrgetter, itemgetter
from typing import Any, Literal

import numpy as np

from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import HANDLERS, BadPickle, Deferred, Handler, Machine
from dcp_inspect.geometry.boxes import Ints

PATIENCE = 8
"""Interpreting this many bytes costs as much as compiling one byte of a regular expression.

An expression is compiled only once the interpreter has spent about as long as that will take.
"""

_SMALLEST_EXPRESSION = 1024  # a shorter one is taken to cost as much as this many bytes
_LONGEST_ENTRY = 1024
_MOST_FORMS = 64
_RUN_KEY_BYTES = 256  # earlier runs are looked up by this many of their first bytes
# The fixed cost of using runs at all, in bytes of expression. Small pickles do not repay it.
_LEAST_OUTLAY = 12 * _SMALLEST_EXPRESSION

_Operand = Literal["integer", "reference", "text"]
_OPERANDS: dict[_Operand, bytes] = {
    # BININT1, BININT2, BININT, and LONG1 of 5 or 6 bytes.
    "integer": rb"(?:K.|M..|J....|\x8a(?:\x05.{5}|\x06.{6}))",
    # BINGET and LONG_BINGET.
    "reference": rb"(?:h.|j....)",
    # SHORT_BINUNICODE of ASCII, then MEMOIZE. `_read_holes` verifies the length byte.
    "text": rb"\x8c.[\x00-\x7f]*+\x94",
}
# One instruction that a form may have. Anything else is "other".
_TOKEN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (kind.encode(), text) for kind, text in _OPERANDS.items())
    + rb"|G.{8}|[()\]}NRabestu\x81\x85-\x89\x94]|(?P<other>.+)",
    re.DOTALL,
)
# Finds the opcode of each instruction, without its operand.
_OPCODE = re.compile(b"(?=(.))(?:%b|G.{8}|.)" % b"|".join(_OPERANDS.values()), re.DOTALL)
# Entries that differ only in the width of an integer or a reference have the same form.
_SHORTEST_OPCODE = bytes.maketrans(b"MJ\x8aj", b"KKKh")
# After an entry comes a reference, a text or the end of the batch. A frame may also begin in one.
_AFTER_ENTRY = b"hj\x8ceu"
# By opcode, the bytes of its operand. 0 where a length byte follows the opcode.
_WIDTHS = np.zeros(256, np.int64)
_WIDTHS[list(b"KMJhj")] = 1, 2, 4, 1, 4


class InDoubt(Exception):
    """The forms may have misread the pickle. Read it again with `learns=False`."""


@dataclass(frozen=True, eq=False)
class Run:
    """Stands for consecutive entries. In a dict it is both key and value."""

    rows: range  # in the machine's table of entries
    length: int  # in bytes
    slots: int  # how many values the entries add to the memo


@dataclass(frozen=True)
class _RepeatedRun(Deferred):
    """Stands in the memo for a run whose bytes are those of an earlier one, `shift` slots back."""

    machine: Machine
    shift: int

    def slot(self, index: int) -> Any:
        return self.machine.recall(index - self.shift)


@dataclass(frozen=True)
class _Hole:
    kind: _Operand
    gap: int  # bytes since the end of the hole before
    slot: int  # how many values the entry has added to the memo before it

    # A hole as a dict key would hide a field's name. Being unhashable, it makes such a form fail.
    __hash__ = None  # type: ignore[assignment]


@dataclass(eq=False)
class _Form:
    pieces: tuple[bytes, ...]  # of its regular expression, one for each instruction
    holes: list[_Hole]
    tail: int  # bytes after the last hole
    slots: int  # how many values an entry adds to the memo
    prototype: tuple[Any, ...]  # the element, or the key and the value, with holes in it
    rows: Ints = field(init=False)  # the entries of this form, in the machine's table
    operands: dict[int, Ints] = field(default_factory=dict)  # by the id of the hole


@dataclass
class _Containers:
    """What has been learnt of all lists, or all dicts, under one field name such as "chunks"."""

    entry_counts: Counter[bytes] = field(default_factory=Counter)  # entries, by their opcodes
    forms: dict[tuple[bytes, ...], int] = field(default_factory=dict)  # numbers, by their pieces
    expression: re.Pattern[bytes] | None = None
    # For each group of the expression, its form's number and how many memo entries that makes.
    groups: Ints = field(default_factory=lambda: np.empty((2, 0), np.int64))
    runs: dict[bytes, Run] = field(default_factory=dict)  # the longest, by their first bytes
    interpreted_bytes: int = 0
    # Where the last entry ended: the stack, its height, and the position in the bytes.
    last_boundary: tuple[list[Any] | None, int, int] = (None, 0, 0)


def _ending_an_entry(handler: Handler) -> Handler:
    """Extend the handler of an instruction that may end an entry, to look for a run after it."""

    def hooked(machine: Any, position: int) -> int:
        position = handler(machine, position)
        if machine.data[position] == 0x94:  # MEMOIZE
            machine.memoize(machine.stack[-1])
            position += 1
        if machine.data[position] in _AFTER_ENTRY and machine.outer:
            position = machine.pass_over_entries(position)
        elif machine.data[position] == 0x61:  # APPEND, as after a tensor's only chunk
            machine.note_field_names()
        return position

    return hooked


_OBJECT_MAKERS = (
    pickle.BUILD + pickle.NEWOBJ + pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
)


class RunMachine(Machine, Deferred):
    """An interpreter whose lists and dicts may hold a `Run` in place of entries.

    Read those containers with `distinct` or `expanded`. The machine also stands in the memo for the
    values inside runs, which is why it is a `Deferred`.
    """

    handlers: Sequence[Handler] = tuple(
        _ending_an_entry(handler) if opcode in _OBJECT_MAKERS else handler
        for opcode, handler in enumerate(HANDLERS)
    )

    def __init__(self, data: bytes, learns: bool = True) -> None:
        super().__init__(data)
        if not learns or len(data) < PATIENCE * _LEAST_OUTLAY:
            self.handlers = HANDLERS
        self.runs: list[tuple[Any, Run]] = []  # each with the container that it is meant for
        self._containers_by_field: defaultdict[tuple[str, int], _Containers] = defaultdict(
            _Containers
        )
        self._forms: list[_Form] = []
        self._field_names: set[Any] = set()
        # The table of the entries in runs, as columns.
        self._form = array("i")  # the number of its form
        self._length = array("i")  # in bytes
        self._start = array("q")  # its position in the bytes
        self._slot = array("q")  # its first slot in the memo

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
        """Raise unless each run is in the container that it was meant for, or still on a stack."""
        containers = {id(container): container for container, _ in self.runs}
        held: set[tuple[int, int]] = set()
        for container in containers.values():
            held.update((id(container), id(entry)) for entry in container if type(entry) is Run)
        waiting = set(map(id, chain.from_iterable(unfinished)))
        for container, run in self.runs:
            is_paired = type(container) is list or container.get(run) is run
            if id(run) not in waiting and not (is_paired and (id(container), id(run)) in held):
                raise InDoubt  # what was taken for entries was part of another value

    def remember(self, index: int) -> None:
        if self._forms:
            raise InDoubt  # forms rely on a memo that only grows
        super().remember(index)

    def slot(self, index: int) -> Any:
        """Make a value inside a run that something refers to, by interpreting its entry."""
        row = bisect_right(self._slot, index) - 1
        start = self._start[row]
        slots = count(self._slot[row])
        if index == self._slot[row] and self.data[start] == 0x8C:
            # It is the text with which the entry begins, and needs no interpreter.
            length = self.data[start + 1]
            return self.data[start + 2 : start + 2 + length].decode("latin-1")
        # MARK, the entry, TUPLE and STOP make a whole pickle.
        entry = b"(%bt." % self.data[start : start + self._length[row]]
        try:
            Machine(entry, self.memo, lambda value: self.memo.__setitem__(next(slots), value)).run()
        except (BadPickle, RecursionError):
            raise InDoubt from None
        return self.memo[index]

    def note_field_names(self) -> None:
        """Remember the field names of the object just built. In a form they are no holes."""
        last = self.stack[-1]
        if type(last) is Placeholder and type(last.saved_state) is dict:
            self._field_names.update(last.saved_state)

    def pass_over_entries(self, position: int) -> int:
        """Called where an entry may have ended. Learn from it, and skip a run that follows."""
        # The entries so far are on `stack`. Below the mark lie their container and its field name.
        stack, around = self.stack, self.outer[-1]
        self.note_field_names()
        if len(around) < 2 or type(around[-2]) is not str or type(around[-1]) not in (list, dict):
            return position
        width = 1 if type(around[-1]) is list else 2  # stack values for each entry
        if len(stack) % width:
            return position
        containers = self._containers_by_field[around[-2], width]
        last_stack, height, start = containers.last_boundary
        if last_stack is stack and len(stack) == height + width:
            self._learn(containers, start, position, width)
        run = None
        if containers.expression:
            run = self._repeat_of_run(containers, position) or self._match_run(containers, position)
        if run:
            self.runs.append((around[-1], run))
            stack += [run] * width
            position += run.length
        containers.last_boundary = stack, len(stack), position
        return position

    def _repeat_of_run(self, containers: _Containers, position: int) -> Run | None:
        """A run whose bytes repeat an earlier one's, as for all tensors of one shape."""
        run = containers.runs.get(self.data[position : position + _RUN_KEY_BYTES])
        if run is None:
            return None
        start = self._start[run.rows.start]
        if not self.data.startswith(
            memoryview(self.data)[start : start + run.length + 1], position
        ):
            return None
        shift = len(self.memo) - self._slot[run.rows.start]
        self.memo += repeat(_RepeatedRun(self, shift), run.slots)
        return replace(run)

    def _match_run(self, containers: _Containers, position: int) -> Run | None:
        """Match the entries of known forms from `position` on, and add them to the table."""
        assert containers.expression
        found = list(containers.expression.finditer(self.data, position))
        while found and found[-1].lastindex is None:  # these matched the `.*` after the forms
            found.pop()
        if len(found) < 2:
            return None
        groups = np.fromiter(map(attrgetter("lastindex"), found), np.int64, len(found))
        forms, sizes = containers.groups.take(groups - 1, axis=1)
        bounds = np.fromiter(chain([position], map(re.Match.end, found)), np.int64, len(found) + 1)
        slots = sizes.cumsum()
        first = len(self._form)
        run = Run(range(first, first + len(found)), found[-1].end() - position, int(slots[-1]))
        self._form.frombytes(forms.astype(np.int32).tobytes())
        self._length.frombytes(np.diff(bounds).astype(np.int32).tobytes())
        self._start.frombytes(bounds[:-1].tobytes())
        self._slot.frombytes((slots - sizes + len(self.memo)).tobytes())
        self.memo += repeat(self, run.slots)
        key = self.data[position : position + _RUN_KEY_BYTES]
        if run.length >= containers.runs.get(key, run).length:
            containers.runs[key] = run
        return run

    def _learn(self, containers: _Containers, start: int, end: int, width: int) -> None:
        """Take note of an entry that was interpreted, and compile the forms when that is due."""
        is_too_varied = (
            max(len(containers.forms), len(containers.entry_counts) // 16) >= _MOST_FORMS
        )
        if end - start > _LONGEST_ENTRY or is_too_varied:
            return
        containers.interpreted_bytes += end - start
        size = len(containers.expression.pattern) if containers.expression else 0
        due = PATIENCE * max(size, _SMALLEST_EXPRESSION)
        if containers.interpreted_bytes >= due / 2:
            self._count_entry(containers, self.data[start:end], width)
        if containers.interpreted_bytes >= due:
            containers.interpreted_bytes = 0
            if len(containers.forms) > containers.groups.shape[1]:
                self._compile(containers)

    def _count_entry(self, containers: _Containers, entry: bytes, width: int) -> None:
        """Making a form is slow, so it is tried only at the 2nd, 4th, 8th... entry of a kind."""
        opcodes = b"".join(_OPCODE.findall(entry)).translate(_SHORTEST_OPCODE)
        containers.entry_counts[opcodes] += 1
        times = containers.entry_counts[opcodes]
        if times < 2 or times.bit_count() != 1:
            return
        form = self._form_of(entry, width)
        if form and form.pieces not in containers.forms:
            containers.forms[form.pieces] = len(self._forms)
            self._forms.append(form)

    def _compile(self, containers: _Containers) -> None:
        ordered = sorted(containers.forms)
        # At the first thing that is no such entry, the second alternative ends the search.
        containers.expression = re.compile(_any_of(ordered) + b"|.*", re.DOTALL)
        numbers = [containers.forms[pieces] for pieces in ordered]
        containers.groups = np.array([numbers, [self._forms[n].slots for n in numbers]], np.int64)
        containers.entry_counts = Counter(dict.fromkeys(containers.entry_counts, 1))

    def _form_of(self, entry: bytes, width: int) -> _Form | None:
        """The form of an entry, or None if it has instructions that forms do not allow.

        Classes and field names are a part of the form. Other operands become holes. To get the
        prototype, the entry is interpreted with each operand replaced by a reference into `values`.
        """
        pieces, holes, program = [], [], []
        values: list[Any] = []
        last = 0  # where the last hole ends
        slots = 0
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
                if entry.startswith(pickle.BUILD, token.end()):  # an object's whole state
                    return None
                value = _Hole(kind, token.start() - last, slots)
                holes.append(value)
                last = token.end()
            pieces.append(_OPERANDS[kind] if type(value) is _Hole else re.escape(text))
            program.append(b"j" + len(values).to_bytes(4, "little") if kind else text)
            values.append(value)
            if kind == "text" or text == pickle.MEMOIZE:
                slots += 1
        machine = Machine(b"(%bt." % b"".join(program), values, lambda _: None)
        try:
            prototype = machine.run()
        except BadPickle:
            return None
        if machine.outer or len(prototype) != width:
            return None
        # The empty group at the end tells, through `lastindex`, which form has matched.
        pieces.append(b"(?=[%b])()" % _AFTER_ENTRY)
        return _Form(tuple(pieces), holes, len(entry) - last, slots, prototype)

    def _read_holes(self, form: _Form, texts: dict[bytes, int]) -> None:
        """Read each hole of all entries of a form at once, into `form.operands`.

        Integers become columns of values. References and texts become columns of slots.
        """
        octets = np.frombuffer(self.data, np.uint8)
        # An unaligned view, in which `words[n]` is the eight bytes from position n on.
        words: Ints = np.ndarray(len(octets) - 7, "<i8", self.data, strides=1)
        at = np.asarray(self._start)[form.rows]  # each entry's position, which moves hole by hole
        first_slot = np.asarray(self._slot)[form.rows]
        for hole in form.holes:
            at += hole.gap + 1  # past the opcode
            length = _WIDTHS[octets[at - 1]]
            # Where a length byte comes first, take it and step over it. The mask counts as 0 or 1.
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
                if hole.kind == "integer":  # only those of more than two bytes have a sign
                    operand = np.where(length > 2, word >> shift, operand)
                elif (operand >= first_slot + hole.slot).any():
                    raise BadPickle("it refers to a value that was never stored")
            at += length
            form.operands[id(hole)] = narrowed(operand)
        lengths = at + form.tail - np.asarray(self._start)[form.rows]
        if (lengths != np.asarray(self._length)[form.rows]).any():
            raise InDoubt

    def _read_texts(self, starts: Ints, ends: Ints, slots: Ints, texts: dict[bytes, int]) -> Ints:
        """Put texts in the memo, equal ones as one object. Gives the first slot of each text."""
        memo, known = self.memo, len(texts)
        raws = map(self.data.__getitem__, map(slice, starts.data, ends.data))
        firsts = np.fromiter(map(texts.setdefault, raws, slots.data), np.int64, len(slots))
        for raw, slot in islice(texts.items(), known, None):
            memo[slot] = raw.decode("latin-1")
        # This is `memo[slot] = memo[first]` for each pair, without a loop in Python.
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
        values = list(map(part, plain.values()))
        row_of = dict(zip(plain, count(len(self._form))))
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
                # If the entry is more than one hole, only the holes in `part` of it are read.
                template = whole if type(whole) is _Hole else part(whole)
                columns = [form.operands[id(hole)][wanted] for hole in _holes_in(template)]
                examples, alike = _distinct_rows(columns)
                places[form.rows[wanted]] = len(values) + alike
                made = self._filled(template, form, wanted[examples])
                values += map(part, made) if template is whole else made
        return values, places[rows]

    def expanded(self, entries: Collection[Any], side: int = 0) -> list[Any]:
        """The entries as the plain interpreter would have made them. See `distinct`."""
        values, places = self.distinct(entries, side)
        return list(map(values.__getitem__, places.tolist()))

    def _filled(self, template: Any, form: _Form, rows: Ints) -> list[Any]:
        """A part of a prototype with its holes filled, once for each of these rows of its form."""
        if type(template) is _Hole:
            operands: list[int] = form.operands[id(template)][rows].tolist()
            if template.kind == "integer":
                return operands
            # Most are texts, which are in the memo already, and need no call.
            memo = self.memo
            return [memo[at] if type(memo[at]) is str else self.recall(at) for at in operands]
        if not _holes_in(template):
            return [template] * len(rows)
        parts = zip(*(self._filled(part, form, rows) for part in _parts(template)), strict=True)
        if type(template) is dict:
            return [dict(zip(template, values, strict=True)) for values in parts]
        if type(template) is Placeholder:
            return [Placeholder(template.class_name, *values) for values in parts]
        return list(map(type(template), parts))


def spans(firsts: Ints, counts: Ints) -> Ints:
    """The numbers of several ranges, one range after another."""
    shifts: Ints = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    return np.arange(len(shifts)) + shifts


def narrowed(column: Ints) -> Ints:
    """In the smallest signed type that holds it. Widen it before any arithmetic."""
    largest = max(abs(column.min(initial=0)), abs(column.max(initial=0)))
    kind = np.min_scalar_type(-1 - largest)  # a negative number, to get a signed type
    return column.astype(kind)


def _parts(value: Any) -> Iterable[Any]:
    if type(value) is Placeholder:
        return value.call_args, value.saved_state, value.contents
    if type(value) is dict:
        return value.values()
    return value if type(value) in (tuple, list) else ()


def _holes_in(value: Any) -> list[_Hole]:
    if type(value) is _Hole:
        return [value]
    holes = []
    for part in _parts(value):
        holes += _holes_in(part)
    return holes


def _distinct_rows(columns: list[Ints]) -> tuple[Ints, Ints | int]:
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
    # As they are sorted, what the first and the last have in common, all have.
    common = 0
    while forms[0][common] == forms[-1][common]:
        common += 1
    rests = [form[common:] for form in forms]
    branches = [_any_of(list(group)) for _, group in groupby(rests, key=itemgetter(0))]
    return b"%b(?:%b)" % (b"".join(forms[0][:common]), b"|".join(branches))
