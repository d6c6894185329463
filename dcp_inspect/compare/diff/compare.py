"""Pair the keys of two checkpoints, and give each pair a status."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dcp_inspect.compare.diff.cells import Cell, cells
from dcp_inspect.compare.diff.delta import NO_DELTA, Delta, Tolerance
from dcp_inspect.compare.diff.objects import ObjectJob, compare_objects
from dcp_inspect.compare.diff.reorder import Reordering, Search, find_reordering
from dcp_inspect.compare.diff.values import Job, Mismatch, Stores, compare_cells
from dcp_inspect.compare.stats.numbers import NUMERIC
from dcp_inspect.compare.stats.survey import Trouble
from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.formats.index import Index, Item, TensorEntry
from dcp_inspect.keys.selecting import Keys, Rename, renamed, select
from dcp_inspect.progress import progress
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.tasks import batched_by_weight, run_tasks
from dcp_inspect.values.stored import require_agreed
from dcp_inspect.values.tensors import plan_read
from dcp_inspect.wording import quoted, shape_text

DIFFERENCES = ("different", "reordered", "shape", "dtype", "removed", "added")
STATUSES = ("unreadable", *DIFFERENCES, "unchecked", "equal")


class Options(NamedTuple):
    tolerance: Tolerance
    metadata_only: bool
    check_dtype: bool


@dataclass(slots=True)
class Pair:
    """A key under its name in b. `key_a` is its name in a, if a has it."""

    key: str
    key_a: str | None
    a: TensorEntry | None
    b: TensorEntry | None
    status: str = "unchecked"
    detail: str | None = None
    delta: Delta | None = None
    mismatches: list[Mismatch] = field(default_factory=list)
    reordering: Reordering | None = None

    def fail(self, trouble: Trouble) -> None:
        if self.status != "unreadable":
            self.status = "unreadable" if trouble.status == "damaged" else "unchecked"
            self.detail, self.delta = trouble.message, None


@dataclass(frozen=True)
class Comparison:
    stores: Stores
    a: Index
    b: Index
    options: Options
    executor: Executor | None

    def run(self, keys: Keys, rename: Rename) -> list[Pair]:
        pairs = self._pairs(keys, rename)
        alike = [pair for pair in pairs if self._agree_in_form(pair)]
        if not self.options.metadata_only:
            tensors = [pair for pair in alike if pair.a]
            self._compare_values(tensors)
            self._find_reorderings([p for p in tensors if p.delta and p.delta.may_be_reordered])
            self._compare_objects([pair for pair in alike if not pair.a])
        for pair in alike:
            self._note_dtype(pair)
        return pairs

    def _pairs(self, keys: Keys, rename: Rename) -> list[Pair]:
        in_a, in_b = ([*index.keys, *index.lost_keys] for index in (self.a, self.b))
        old_names = {new: old for old, new in renamed(in_a, rename, set(in_a)).items()}
        chosen = set(select(list(dict.fromkeys([*old_names, *in_b, *in_a])), keys))
        found = ((key, old_names.get(key)) for key in dict.fromkeys([*old_names, *in_b]))
        return [
            Pair(
                key, old, None if old is None else self.a.tensors.get(old), self.b.tensors.get(key)
            )
            for key, old in found
            if key in chosen or old in chosen
        ]

    def _agree_in_form(self, pair: Pair) -> bool:
        """Settle what the metadata can. True if the values are left to compare."""
        in_b = (
            pair.key in self.b.tensors or pair.key in self.b.objects or pair.key in self.b.lost_keys
        )
        try:
            for index, key in ((self.a, pair.key_a), (self.b, pair.key if in_b else None)):
                _require_known(index, key)
        except (DamageError, UsageError) as error:
            pair.fail(Trouble.of(error))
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
        by_key = {pair.key_a: pair for pair in pairs}
        batches = batched_by_weight(self._cells(pairs), lambda c: c.stored_bytes, 2 * BLOCK_BYTES)
        jobs = (Job(self.stores, batch, self.options.tolerance) for batch in batches)
        with progress("Comparing", sum(map(self._stored_bytes, pairs))) as advance:
            answers = run_tasks(
                compare_cells, jobs, lambda j: j.stored_bytes, self.executor, advance
            )
            for key, delta, mismatches in (found for answer in answers for found in answer):
                pair = by_key[key]
                pair.mismatches += mismatches
                if isinstance(delta, Trouble):
                    pair.fail(delta)
                elif pair.delta is not None:
                    pair.delta = pair.delta.plus(delta)
        for pair in pairs:
            if pair.delta is not None:
                pair.status = "different" if pair.delta.differing else "equal"
            elif pair.mismatches and pair.status == "unchecked":
                pair.status = "different"

    def _cells(self, pairs: list[Pair]) -> Iterator[Cell]:
        for pair in pairs:
            try:
                a, b = plan_read(self.a, str(pair.key_a)), plan_read(self.b, pair.key)
            except DamageError as error:
                pair.fail(Trouble.of(error))
                continue
            if a.dtype == b.dtype or {a.dtype, b.dtype} <= NUMERIC:
                pair.delta = NO_DELTA
                yield from cells(a, b)

    def _stored_bytes(self, pair: Pair) -> int:
        sides = ((self.a, pair.a), (self.b, pair.b))
        return sum(int(index.file_length[tensor.rows].sum()) for index, tensor in sides if tensor)

    def _find_reorderings(self, pairs: list[Pair]) -> None:
        searches = (
            Search(self.stores, (_once(self.a, pair.a), _once(self.b, pair.b)), pair.a.shape)
            for pair in pairs
            if pair.a and pair.b
        )
        with progress("Looking for reordered blocks", len(pairs), " tensors") as advance:
            answers = run_tasks(find_reordering, searches, lambda _: 1, self.executor, advance)
            for pair, found in zip(pairs, answers, strict=True):
                if found:
                    pair.status, pair.reordering = "reordered", found
                    pair.detail = _reordering_text(found)

    def _compare_objects(self, pairs: list[Pair]) -> None:
        def length(copies: tuple[list[Item], list[Item]]) -> int:
            return sum(item.file_length for side in copies for item in side)

        stored = [(self.a.items(str(pair.key_a)), self.b.items(pair.key)) for pair in pairs]
        batches = batched_by_weight(stored, length, BLOCK_BYTES)
        jobs = (ObjectJob(self.stores, batch, self.options.tolerance) for batch in batches)
        with progress("Comparing objects", len(pairs), " objects") as advance:
            answers = run_tasks(
                compare_objects, jobs, lambda j: len(j.pairs), self.executor, advance
            )
            for pair, found in zip(pairs, (f for answer in answers for f in answer), strict=True):
                if isinstance(found, Trouble):
                    pair.fail(found)
                else:
                    pair.status, pair.detail = "different" if found else "equal", found

    def _note_dtype(self, pair: Pair) -> None:
        if not pair.a or not pair.b or pair.a.dtype == pair.b.dtype:
            return
        told = {"equal": "; the values match", "unchecked": "; the values were not compared"}
        change = f"{pair.a.dtype} → {pair.b.dtype}{told.get(pair.status, '')}."
        pair.detail = f"{change} {pair.detail}" if pair.detail else change
        if self.options.check_dtype and pair.status in told:
            pair.status = "dtype"


def _require_known(index: Index, key: str | None) -> None:
    """A key that seems absent, or smaller, may be so only because a part of the index is lost."""
    if key is not None:
        index.require(key)
        require_agreed(index, key)
        if index.unreadable_files and key in index.tensors:
            plan_read(index, key)
        return
    for name, cause in index.unreadable_files.items():
        raise DamageError(f"It may be in {quoted(name)}. {cause}", cause.code)


def _once(index: Index, tensor: TensorEntry) -> list[Item]:
    return [piece.copies[0] for piece in plan_read(index, tensor.key).pieces]


def _reordering_text(found: Reordering) -> str:
    def listed(values: tuple[int, ...]) -> str:
        return ", ".join(map(str, values[:16])) + (", …" if len(values) > 16 else "")

    text = f"Same values, blocks reordered along dim {found.dim}"
    if found.sizes is None or found.order is None:
        return f"{text}: too many blocks to list."
    alike = len(set(found.sizes)) == 1
    sizes = f"{found.sizes[0]} each" if alike else f"sizes {listed(found.sizes)}"
    blocks = f"{len(found.order):,} blocks ({sizes})"
    return f"{text}: b holds a's {blocks} in the order {listed(found.order)}."


def layout_changed(a: Index, b: Index, pair: Pair) -> bool:
    """Other boxes or, for a sharded tensor, the same boxes from other ranks."""
    if not pair.a or not pair.b or pair.a.shape != pair.b.shape:
        return False
    one, other = pair.a.chunks, pair.b.chunks
    if not (np.array_equal(one.offsets, other.offsets) and np.array_equal(one.sizes, other.sizes)):
        return True
    return len(one) > 1 and not np.array_equal(a.rank[pair.a.rows], b.rank[pair.b.rows])
