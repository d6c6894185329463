"""The page of a comparison."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dcp_inspect.display.page import Note, Page, Table, Tone
from dcp_inspect.wording import counted, quoted, some

if TYPE_CHECKING:
    import pandas as pd

_MAX_NOTES = 5
_TABLES = (
    ("Values", ("different", "reordered"), "max_abs rel_l2 cosine differing first_index"),
    ("Shapes and dtypes", ("shape", "dtype"), "detail"),
    ("Only in a", ("removed",), "shape_a dtype_a"),
    ("Only in b", ("added",), "shape_b dtype_b"),
)


@dataclass(frozen=True)
class DiffFacts:
    labels: tuple[str, str]
    equal: bool | None
    counts: Mapping[str, int]
    tolerance: tuple[float, float]
    weights: int
    changed_weights: Sequence[str]
    unchanged_weights: Sequence[str]
    not_checked: Sequence[str]


def diff_page(facts: DiffFacts, keys: pd.DataFrame, shards: pd.DataFrame) -> Page:
    lines = [("a", facts.labels[0]), ("b", facts.labels[1])]
    if any(facts.tolerance):
        lines.append(("tolerance", "rtol {:g}, atol {:g}".format(*facts.tolerance)))
    if facts.weights and "different" in facts.counts:
        lines.append(
            (
                "model",
                f"{len(facts.changed_weights):,} of {counted(facts.weights, 'tensor')} changed",
            )
        )
    if relaid := int(keys["layout_changed"].sum()):
        lines.append(("layout", f"differs for {counted(relaid, 'tensor')}"))
    parts: list[Table | Note] = [*_notes(facts, keys), *_tables(facts, keys)]
    if len(shards):
        columns = ["key", "rank_a", "rank_b", "offsets", "sizes", "differing", "max_abs"]
        worst_first = _weights_first(facts, shards, "max_abs")
        parts.append(Table.of("Shards that differ", worst_first[columns], 10, folded=True))
    if facts.not_checked:
        parts.append(Note("Not checked", "; ".join(facts.not_checked) + "."))
    return Page(*_verdict(facts), lines, parts)


def _verdict(facts: DiffFacts) -> tuple[str, Tone]:
    total = counted(sum(facts.counts.values()), "key")
    counts = ", ".join(f"{count:,} {status}" for status, count in facts.counts.items())
    if facts.equal:
        return f"EQUAL: {total} compared", "good"
    if facts.equal is None:
        return f"NO DIFFERENCE FOUND, but not all was compared: {total} ({counts})", "info"
    if facts.counts.keys() <= {"unreadable", "unchecked", "equal"}:
        return f"DAMAGED, so not all could be compared: {total} ({counts})", "error"
    return f"DIFFERENT: {total} ({counts})", "error" if "unreadable" in facts.counts else "warning"


def _notes(facts: DiffFacts, keys: pd.DataFrame) -> Iterator[Note]:
    tones: dict[str, Tone] = {"unreadable": "error", "reordered": "warning", "unchecked": "info"}
    for status, tone in tones.items():
        rows = keys[(keys["status"] == status) & keys["detail"].notna()]
        for key, detail in rows[["key", "detail"]].head(_MAX_NOTES).to_numpy().tolist():
            yield Note(status, f"{quoted(key)}: {detail}", tone)
        if len(rows) > _MAX_NOTES:
            yield Note(status, f"{len(rows) - _MAX_NOTES:,} more are in `.keys`.", tone)
    unchanged = facts.unchanged_weights
    if not unchanged or "different" not in facts.counts:
        return
    if len(unchanged) == facts.weights:
        yield Note(
            "weights did not change",
            f"The model ({counted(facts.weights, 'tensor')}) is exactly the same in both, while "
            "other state differs. If it trained in between, the later save holds stale weights.",
            "warning",
        )
    else:
        share = f"{len(unchanged):,} of the model's {facts.weights:,} tensors"
        yield Note("unchanged", f"{share} did not change: {some(unchanged, 3)}.", "info")


def _weights_first(facts: DiffFacts, rows: pd.DataFrame, size: str) -> pd.DataFrame:
    """Otherwise moments and step counters, which change the most, would fill every table."""
    ranked = rows.assign(is_weight=rows["key"].isin(facts.changed_weights))
    return ranked.sort_values(["is_weight", size], ascending=False, kind="stable")


def _tables(facts: DiffFacts, keys: pd.DataFrame) -> Iterator[Table]:
    measured = keys["differing"].notna()
    for title, statuses, columns in _TABLES:
        rows = keys[keys["status"].isin(statuses) & (measured | (title != "Values"))]
        if title == "Values":
            rows = _weights_first(facts, rows, "rel_l2")
        if len(rows):
            yield Table.of(title, rows[["key", *columns.split()]], 15)
    different = keys["status"] == "different"
    recast = measured & (keys["dtype_a"] != keys["dtype_b"])
    for title, rows in (
        ("Other dtypes", keys[different & recast]),
        ("Objects", keys[different & ~measured]),
    ):
        if len(rows):
            yield Table.of(title, rows[["key", "detail"]], 15)
