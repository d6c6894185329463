"""The result of comparing two checkpoints: `Diff`, with its frames and its page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dcp_inspect import mention
from dcp_inspect.compare.pairing import LEAST_ALIKE_FIRST, Comparison, Pair
from dcp_inspect.compare.tensors import weight_keys
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Note, Page, Paged, Table, Tone
from dcp_inspect.hints import DataFrame
from dcp_inspect.keys.renaming import KeySet, rules, search
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.wording import counted, quoted, some

_KEYS = {
    "key": TEXT,
    "status": TEXT,
    **dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64"),
    "differing": "Int64",
    "first_index": "object",
    "detail": TEXT,
    **dict.fromkeys(("shape_a", "shape_b"), "object"),
    **dict.fromkeys(("dtype_a", "dtype_b"), TEXT),
    **dict.fromkeys(("shards_a", "shards_b"), "Int64"),
    "layout_changed": "bool",
    "block_dim": "Int64",
    **dict.fromkeys(("block_sizes", "block_order"), "object"),
    "key_a": TEXT,
    "cast": "bool",
}
_SHARDS = {
    "key": TEXT,
    **dict.fromkeys(("rank_a", "rank_b"), RANK),
    **dict.fromkeys(("offsets", "sizes"), "object"),
    "differing": "int64",
    "max_abs": "float64",
    "first_index": "object",
    **dict.fromkeys(("offsets_a", "offsets_b"), "object"),
    **dict.fromkeys(("file_a", "file_b"), TEXT),
}
_MAX_NOTES = 5
_ROWS_BY_ROLE = {"model": 8, "optimizer": 6, "other": 3}
_TABLES = (
    ("Shapes and dtypes", ("shape", "dtype"), "detail"),
    ("Only in a", ("removed",), "shape_a dtype_a"),
    ("Only in b", ("added",), "shape_b dtype_b"),
)


class Diff(Paged):
    """How checkpoint b differs from checkpoint a. Get one from `diff`."""

    def __init__(self, comparison: Comparison, pairs: list[Pair]) -> None:
        self._comparison, self._pairs = comparison, pairs
        self._readers = comparison.a, comparison.b
        counts = Counter(pair.status for pair in pairs)
        self._counts = {status: counts[status] for status in LEAST_ALIKE_FIRST if counts[status]}

    @property
    def equal(self) -> bool | None:
        """True if every key is `equal`. None if nothing differs, but not all was compared."""
        if self._counts.keys() - {"unchecked", "equal"}:
            return False
        lost = any(reader.index.unreadable_files for reader in self._readers)
        return None if "unchecked" in self._counts or lost else True

    def __bool__(self) -> bool:
        raise TypeError("A Diff is neither true nor false. Ask for its `.equal`.")

    @property
    def keys(self) -> DataFrame:
        """A row for each key of either checkpoint, with its status and the size of the change."""
        return rows_frame(_KEYS, map(self._key_row, self._pairs))

    @property
    def shards(self) -> DataFrame:
        """A row for each shard of a and shard of b that differ where they overlap."""
        return rows_frame(_SHARDS, self._shard_rows())

    @property
    def unchanged_weights(self) -> list[str]:
        """The model's floating-point tensors that are exactly the same in both."""
        return [pair.key for pair in self._weights() if pair.delta and pair.delta.max_abs == 0]

    @property
    def suggested_rename(self) -> dict[str, str] | None:
        """A `rename` that pairs keys only in a with keys only in b, by their names and shapes."""
        if not self._matches:
            return None
        new = {pair.key_a: self._matches.get(pair.key, pair.key) for pair in self._pairs}
        return {old: key for old, key in new.items() if old is not None and old != key}

    @property
    def not_checked(self) -> tuple[str, ...]:
        """What was not compared, in words."""
        phrases = []
        unknown = [pair.key for pair in self._pairs if pair.status in ("unreadable", "unchecked")]
        if self._comparison.metadata_only:
            phrases.append("the values of tensors and objects")
        elif unknown:
            phrases.append(f"the values of {some(unknown, 3)}")
        side_files: set[str] = set()
        for reader in self._readers:
            side_files.update(name for name in reader.side_files() if name[0] != ".")
            lost = [reader.store.join(name) for name in reader.index.unreadable_files]
            if lost:
                phrases.append(f"any keys that only {some(lost, 3)} would list")
        if side_files:
            phrases.append(f"the side files {some(sorted(side_files))}")
        return tuple(phrases)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data."""
        return {
            "equal": self.equal,
            "counts": dict(self._counts),
            "keys": [dict(zip(_KEYS, self._key_row(pair), strict=True)) for pair in self._pairs],
            "shards": [dict(zip(_SHARDS, row, strict=True)) for row in self._shard_rows()],
            "unchanged_weights": self.unchanged_weights,
            "suggested_rename": self.suggested_rename,
            "not_checked": list(self.not_checked),
        }

    @cached_property
    def _matches(self) -> dict[str, str]:
        """For keys that are only in a, the key only in b that each seems to have become."""
        if not self._counts.keys() >= {"removed", "added"}:
            return {}
        a = {p.key: p.a.shape if p.a else None for p in self._pairs if p.status != "added"}
        b = {p.key: p.b.shape if p.b else None for p in self._pairs if p.status != "removed"}
        return search(KeySet(a, {}), KeySet(b, {})).rename

    def _weights(self) -> list[Pair]:
        weights = set(weight_keys(self._comparison.b.index))
        return [pair for pair in self._pairs if pair.delta and pair.key in weights]

    def _key_row(self, pair: Pair) -> tuple[Any, ...]:
        """In the order of `_KEYS`."""
        delta, sides = pair.delta, (pair.a, pair.b)
        sizes = (delta.max_abs, delta.relative_l2, delta.cosine) if delta else (math.nan,) * 3
        return (
            *(pair.key, pair.status, *sizes),
            *((delta.differing, delta.first) if delta else (None, None)),
            pair.detail,
            *(side and side.shape for side in sides),
            *(side and side.dtype for side in sides),
            *(side and len(side.chunks) for side in sides),
            self._layout_changed(pair),
            *(pair.reordering or (None,) * 3),
            pair.key_a,
            pair.is_cast,
        )

    def _layout_changed(self, pair: Pair) -> bool:
        """Other boxes or, for a sharded tensor, the same boxes from other ranks."""
        if not pair.a or not pair.b or pair.a.shape != pair.b.shape:
            return False
        a, b = pair.a.chunks, pair.b.chunks
        if not (np.array_equal(a.offsets, b.offsets) and np.array_equal(a.sizes, b.sizes)):
            return True
        old, new = (reader.index.rank for reader in self._readers)
        return len(a) > 1 and not np.array_equal(old[pair.a.rows], new[pair.b.rows])

    def _shard_rows(self) -> Iterator[tuple[Any, ...]]:
        for pair in self._pairs:
            for a, b, (box, *sizes) in self._comparison.differing_shards(pair):
                yield (pair.key, a.rank, b.rank, *box, *sizes, a.offsets, b.offsets, a.file, b.file)

    def _page(self) -> Page:
        keys, shards, weights = self.keys, self.shards, self._weights()
        changed = [pair.key for pair in weights if pair.status != "equal"]
        lines = [(name, r.label) for name, r in zip("ab", self._readers, strict=True)]
        tolerance = self._comparison.tolerance
        if any(tolerance):
            lines.append(("tolerance", "rtol {:g}, atol {:g}".format(*tolerance)))
        if weights and "different" in self._counts:
            lines.append(
                ("model", f"{len(changed):,} of {counted(len(weights), 'tensor')} changed")
            )
        resharded = int(keys["layout_changed"].sum())
        if resharded:
            lines.append(("layout", f"differs for {counted(resharded, 'tensor')}"))
        parts: list[Table | Note] = [*_notes(keys), *self._rename_notes(), *self._stale_notes()]
        parts += [*self._largest_changes(keys), *_tables(keys)]
        if len(shards):
            columns = ["key", "rank_a", "rank_b", "offsets", "sizes", "differing", "max_abs"]
            ranked = shards.assign(is_weight=shards["key"].isin(changed))
            worst_first = ranked.sort_values(
                ["is_weight", "max_abs"], ascending=False, kind="stable"
            )
            parts.append(Table.of("Shards that differ", worst_first[columns], 10, folded=True))
        not_checked = self.not_checked
        if not_checked:
            parts.append(Note("Not checked", "; ".join(not_checked) + "."))
        return Page(*self._verdict(), lines, parts)

    def _verdict(self) -> tuple[str, Tone]:
        total = counted(len(self._pairs), "key")
        counts = ", ".join(f"{count:,} {status}" for status, count in self._counts.items())
        if self.equal:
            return f"EQUAL: {total} compared", "good"
        if self.equal is None:
            return f"NO DIFFERENCE FOUND, but not all was compared: {total} ({counts})", "info"
        if self._counts.keys() <= {"unreadable", "unchecked", "equal"}:
            return f"DAMAGED, so not all could be compared: {total} ({counts})", "error"
        unequal = [pair for pair in self._pairs if pair.status != "equal"]
        if all(pair.is_cast for pair in unequal):
            casts = {f"{p.a.dtype} → {p.b.dtype}": None for p in unequal if p.a and p.b}
            return f"DIFFERENT only by a cast ({', '.join(casts)}): {total} ({counts})", "info"
        if len(unequal) == 2 * len(self._matches):
            return f"DIFFERENT in names, which a rename pairs: {total} ({counts})", "warning"
        tone: Tone = "error" if "unreadable" in self._counts else "warning"
        return f"DIFFERENT: {total} ({counts})", tone

    def _rename_notes(self) -> Iterator[Note]:
        if self._matches:
            examples = [
                f"{one.change}, as in {one.saved} → {one.target}" for one in rules(self._matches)
            ]
            text = (
                f"{len(self._matches):,} of the {counted(self._counts['removed'], 'key')} only in "
                "a seem to be in b under other names. Their values were not compared: to do so, "
                f"take the names from {mention.attribute('suggested_rename')}, and pass them as "
                f"{mention.parameter('rename')}."
            )
            yield Note("rename", text, "info", examples[:_MAX_NOTES])

    def _largest_changes(self, keys: DataFrame) -> Iterator[Table]:
        """Of each role, or else moments, which change the most, would fill the table."""
        rows = keys[keys["status"].isin(["different", "reordered"]) & keys["differing"].notna()]
        if len(rows):
            roles = rows["key"].map(tensor_roles(self._comparison.b.index))
            rows = rows.assign(role=roles, is_many=rows["shape_b"].map(math.prod) > 1)
            rows = rows.sort_values(["is_many", "rel_l2"], ascending=False, kind="stable")
            shown: list[Any] = []
            for role, count in _ROWS_BY_ROLE.items():
                shown.extend(rows.index[rows["role"] == role][:count])
            columns = ["key", "role", "max_abs", "rel_l2", "cosine", "differing", "first_index"]
            table = Table.of("Values", rows.loc[shown, columns])
            yield replace(table, omitted=len(rows) - len(table.rows))

    def _stale_notes(self) -> Iterator[Note]:
        unchanged, weights = self.unchanged_weights, len(self._weights())
        if not unchanged or "different" not in self._counts:
            return
        if len(unchanged) == weights:
            yield Note(
                "weights did not change",
                f"The model ({counted(weights, 'tensor')}) is exactly the same in both, while "
                "other state differs. If it trained in between, the later save holds stale "
                "weights.",
                "warning",
            )
        else:
            share = f"{len(unchanged):,} of the model's {weights:,} tensors"
            yield Note("unchanged", f"{share} did not change: {some(unchanged, 3)}.", "info")


def _notes(keys: DataFrame) -> Iterator[Note]:
    tones: dict[str, Tone] = {"unreadable": "error", "reordered": "warning", "unchecked": "info"}
    for status, tone in tones.items():
        rows = keys[(keys["status"] == status) & keys["detail"].notna()]
        for key, detail in rows[["key", "detail"]].head(_MAX_NOTES).to_numpy().tolist():
            yield Note(status, f"{quoted(key)}: {detail}", tone)
        if len(rows) > _MAX_NOTES:
            yield Note(
                status, f"{len(rows) - _MAX_NOTES:,} more are in {mention.attribute('keys')}.", tone
            )


def _tables(keys: DataFrame) -> Iterator[Table]:
    measured = keys["differing"].notna()
    for title, statuses, columns in _TABLES:
        rows = keys[keys["status"].isin(statuses)]
        if len(rows):
            yield Table.of(title, rows[["key", *columns.split()]], 15)
    different = keys["status"] == "different"
    recast = measured & (keys["dtype_a"] != keys["dtype_b"])
    for title, rows in (
        ("Other dtypes", keys[different & recast & ~keys["cast"]]),
        ("Only cast", keys[different & keys["cast"]]),
        ("Objects", keys[different & ~measured]),
    ):
        if len(rows):
            yield Table.of(title, rows[["key", "detail"]], 15)
