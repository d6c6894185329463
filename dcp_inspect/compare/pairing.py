"""Pair the keys of two checkpoints, and give each pair a status.

`diff` and the viewer make a `Comparison`, and `run` it. What the metadata can settle comes first.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Literal, get_args

from dcp_inspect.compare.copies import in_turns
from dcp_inspect.compare.delta import NO_DELTA, Delta, Tolerance
from dcp_inspect.compare.numbers import NUMERIC
from dcp_inspect.compare.objects import compare_objects
from dcp_inspect.compare.reorder import Reordering, find_reordering
from dcp_inspect.compare.tensors import (
    Cell,
    Mismatch,
    cell_units,
    compare_cell,
    equal_part,
)
from dcp_inspect.errors import UNREADABLE, CheckpointError, DamageError
from dcp_inspect.formats.index import Item, TensorEntry
from dcp_inspect.geometry.boxes import Boxes, intersect
from dcp_inspect.keys.selecting import Keys, Rename, renamed, select
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted, shape_text

Likeness = Literal[
    "unreadable",
    "different",
    "reordered",
    "shape",
    "dtype",
    "removed",
    "added",
    "unchecked",
    "equal",
]
LEAST_ALIKE_FIRST: tuple[Likeness, ...] = get_args(Likeness)


@dataclass(slots=True)
class Pair:
    """A key under its name in b. `key_a` is its name in a, if a has it."""

    key: str
    key_a: str | None
    a: TensorEntry | None
    b: TensorEntry | None
    status: Likeness = "unchecked"
    detail: str | None = None
    delta: Delta | None = None
    # Each with the turns of the copies that it holds for. `copies.py` explains turns.
    mismatches: list[tuple[Mismatch, slice]] = field(default_factory=list)
    reordering: Reordering | None = None

    def fail(self, error: CheckpointError) -> None:
        if self.status != "unreadable":
            self.status = "unreadable" if isinstance(error, DamageError) else "unchecked"
            self.detail, self.delta = str(error), None

    @property
    def is_cast(self) -> bool:
        """Whether the dtypes differ, and one side's values are the other's, rounded."""
        if not (self.a and self.b and self.delta) or self.a.dtype == self.b.dtype:
            return False
        return any(self.delta.is_cast)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.a, self.b) if tensor)


@dataclass(frozen=True)
class Comparison:
    """Two open checkpoints, and the options of `diff`."""

    a: Reader
    b: Reader
    tolerance: Tolerance = Tolerance()  # noqa: RUF009
    metadata_only: bool = False
    check_dtype: bool = True
    executor: Executor | None = None

    def run(self, keys: Keys, rename: Rename = None) -> list[Pair]:
        pairs = self._pairs(keys, rename)
        alike = [pair for pair in pairs if self._agree_in_form(pair)]
        if not self.metadata_only:
            tensors = [pair for pair in alike if pair.a]
            self._compare_values(tensors)
            self._find_reorderings([p for p in tensors if p.delta and p.delta.may_be_reordered])
            self._compare_objects([pair for pair in alike if not pair.a])
        for pair in alike:
            self._note_dtype(pair)
        return pairs

    def differing_shards(self, pair: Pair) -> Iterator[tuple[Item, Item, Mismatch]]:
        """Each mismatch, with the stored shards on both sides of it."""
        if not (pair.a and pair.b and pair.mismatches):
            return
        ordered = sorted(pair.mismatches, key=lambda found: found[0].box)
        boxes = Boxes.of((mismatch.box for mismatch, _ in ordered), len(pair.a.shape))
        # For each mismatch, the copies that store its box in a, and those in b.
        holders: list[tuple[list[Item], list[Item]]] = [([], []) for _ in ordered]
        for side, (reader, tensor) in enumerate(((self.a, pair.a), (self.b, pair.b))):
            items = reader.index.items(tensor.key)
            numbers, rows, _ = intersect(boxes, tensor.chunks)
            for number, row in zip(numbers.tolist(), rows.tolist(), strict=True):
                holders[number][side].append(items[row])
        for (mismatch, turns), copies in zip(ordered, holders, strict=True):
            for a, b in in_turns(copies)[turns]:
                yield a, b, mismatch

    def _pairs(self, keys: Keys, rename: Rename) -> list[Pair]:
        a, b = self.a.index, self.b.index
        in_a, in_b = [*a.keys, *a.lost_keys], [*b.keys, *b.lost_keys]
        old_names = {new: old for old, new in renamed(in_a, rename, set(in_a)).items()}
        chosen = set(select(list(dict.fromkeys([*old_names, *in_b, *in_a])), keys))
        pairs = []
        for key in dict.fromkeys([*old_names, *in_b]):
            old = old_names.get(key)
            if key in chosen or old in chosen:
                tensor_a = None if old is None else a.tensors.get(old)
                pairs.append(Pair(key, old, tensor_a, b.tensors.get(key)))
        return pairs

    def _agree_in_form(self, pair: Pair) -> bool:
        """Settle what the metadata can. True if the values are left to compare."""
        b = self.b.index
        in_b = pair.key in b.tensors or pair.key in b.objects or pair.key in b.lost_keys
        try:
            _require_known(self.a, pair.key_a)
            _require_known(self.b, pair.key if in_b else None)
        except UNREADABLE as error:
            pair.fail(error)
            return False
        if pair.key_a is None or not in_b:
            pair.status = "added" if in_b else "removed"
        elif (pair.a is None) != (pair.b is None):
            pair.status = "different"
            pair.detail = "A tensor became an object." if pair.a else "An object became a tensor."
        elif pair.a and pair.b and pair.a.shape != pair.b.shape:
            pair.status = "shape"
            pair.detail = f"{shape_text(pair.a.shape)} → {shape_text(pair.b.shape)}"
        else:
            return True
        return False

    def _compare_values(self, pairs: list[Pair]) -> None:
        by_key, total = {pair.key: pair for pair in pairs}, sum(pair.nbytes for pair in pairs)
        identical: list[Unit[Source, Cell]] = []
        with scan(compare_cell, self._cells(pairs), "Comparing", total, self.executor) as answers:
            for unit, compared in answers:
                pair = by_key[unit.detail.key]
                if isinstance(compared, CheckpointError):
                    pair.fail(compared)
                    continue
                for turn, (_, mismatches) in enumerate(compared):
                    # Copies that agree are compared once, which stands for all their turns.
                    turns = slice(turn, turn + 1 if turn + 1 < len(compared) else None)
                    pair.mismatches += [(mismatch, turns) for mismatch in mismatches]
                if not compared:
                    identical.append(Unit(unit.inputs[:1], unit.detail))
                elif pair.delta is not None:
                    worst = max(compared, key=lambda one: (one.delta.differing, one.delta.max_abs))
                    pair.delta = pair.delta.plus(worst.delta)
        self._complete_norms(identical, by_key)
        for pair in pairs:
            if pair.delta is not None:
                pair.status = "different" if pair.delta.differing else "equal"
            elif pair.mismatches and pair.status == "unchecked":
                pair.status = "different"

    def _complete_norms(self, identical: list[Unit[Source, Cell]], pairs: dict[str, Pair]) -> None:
        """Cells of the same bytes were not measured. They count if the rest differs."""
        units = []
        for unit in identical:
            delta = pairs[unit.detail.key].delta
            if delta is not None and delta.max_abs > 0:
                units.append(unit)
        total = sum(unit.nbytes for unit in units)
        with scan(equal_part, units, "Measuring", total, self.executor) as answers:
            for unit, part in answers:
                pair = pairs[unit.detail.key]
                if isinstance(part, CheckpointError):
                    pair.fail(part)
                elif pair.delta is not None:
                    pair.delta = pair.delta.plus(part)

    def _cells(self, pairs: list[Pair]) -> Iterator[Unit[Source, Cell]]:
        for pair in pairs:
            try:
                a, b = self._sources(pair)
            except UNREADABLE as error:
                pair.fail(error)
                continue
            if a.dtype == b.dtype or {a.dtype, b.dtype} <= NUMERIC:
                pair.delta = NO_DELTA
                yield from cell_units(pair.key, a, b, self.tolerance)

    def _sources(self, pair: Pair) -> tuple[Source, Source]:
        return self.a.source(str(pair.key_a)), self.b.source(pair.key)

    def _find_reorderings(self, pairs: list[Pair]) -> None:
        units = (Unit(self._sources(pair), pair.key) for pair in pairs)
        label, total = "Looking for reordered blocks", sum(pair.nbytes for pair in pairs)
        with scan(find_reordering, units, label, total, self.executor) as answers:
            for pair, (_, found) in zip(pairs, answers, strict=True):
                if isinstance(found, Reordering):
                    pair.status, pair.reordering, pair.detail = "reordered", found, found.text

    def _compare_objects(self, pairs: list[Pair]) -> None:
        units = [
            Unit((self.a.object(str(pair.key_a)), self.b.object(pair.key)), self.tolerance)
            for pair in pairs
        ]
        total = sum(unit.nbytes for unit in units)
        with scan(compare_objects, units, "Comparing objects", total, self.executor) as answers:
            for pair, (_, found) in zip(pairs, answers, strict=True):
                if isinstance(found, CheckpointError):
                    pair.fail(found)
                else:
                    pair.status = "different" if found else "equal"
                    pair.detail = found

    def _note_dtype(self, pair: Pair) -> None:
        if not pair.a or not pair.b or pair.a.dtype == pair.b.dtype:
            return
        remarks = {"equal": "; the values match", "unchecked": "; the values were not compared"}
        change = f"{pair.a.dtype} → {pair.b.dtype}{remarks.get(pair.status, '')}."
        pair.detail = f"{change} {pair.detail}" if pair.detail else change
        if self.check_dtype and pair.status in remarks:
            pair.status = "dtype"


def _require_known(reader: Reader, key: str | None) -> None:
    """A key that seems absent, or smaller, may be so only because a part of the index is lost."""
    index = reader.index
    if key is None:
        if index.unreadable_files:
            name, cause = next(iter(index.unreadable_files.items()))
            raise DamageError(f"It may be in {quoted(name)}. {cause}", cause.code)
    elif key in reader.index_for(key, None).tensors and index.unreadable_files:
        reader.source(key)  # which raises if a lost file may have held its end
