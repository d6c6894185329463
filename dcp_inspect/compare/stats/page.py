"""Statistics as a page, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from dcp_inspect.compare.stats.frames import NUMBERS
from dcp_inspect.compare.stats.survey import FAULTS, STATUSES
from dcp_inspect.display.page import Note, Page, Table, Tone
from dcp_inspect.wording import counted, quoted, region

if TYPE_CHECKING:
    import pandas as pd

_MAX_NOTES = 5
_ORDINARY = ("ok", "zero")


def stats_page(
    label: str, tensors: pd.DataFrame, rows: pd.DataFrame, damage: list[str], ok: bool
) -> Page:
    """`rows` are listed. `damage` is what the statuses of `tensors` do not show."""
    counts = tensors["status"].value_counts()
    odd = [status for status in STATUSES if status in counts and status not in _ORDINARY]
    listed = ", ".join(f"{counts[status]:,} {status}" for status in odd)
    verdict = "FAULTS" if not ok else "OK" if "unsupported" not in odd else "OK, as far as read"
    headline = f"{verdict}: {counted(len(tensors), 'tensor')} of {label}"
    notes = [Note("damaged", text, "error") for text in damage[:_MAX_NOTES]]
    notes += [note for status in odd for note in _notes(status, tensors)]
    place = ["rank", "offsets", "sizes"] if "replica" in rows.columns else []
    table = Table.of("", rows[["key", *place, "status", *NUMBERS]], len(rows))
    meaning = Note("Numbers", "min, max, mean, std and norm leave out NaN and Inf.")
    tone: Tone = "error" if not ok else "warning" if odd else "good"
    return Page(headline + (f" ({listed})" if listed else ""), tone, (), [*notes, table, meaning])


def _notes(status: str, tensors: pd.DataFrame) -> Iterator[Note]:
    rows = tensors[tensors["status"] == status]
    tone: Tone = "error" if status in FAULTS else "warning"
    head = rows.head(_MAX_NOTES).astype(object)
    for row in head.where(head.notna(), None).to_dict("records"):
        yield Note(status, _told(status, row), tone)
    if len(rows) > _MAX_NOTES:
        yield Note(status, f"{len(rows) - _MAX_NOTES:,} more are listed below.", tone)


def _told(status: str, row: Mapping[Any, Any]) -> str:
    if row["first_bad"] is None:
        return f"{quoted(row['key'])}: {row['detail']}"
    writer = quoted(row["file"]) + ("" if row["rank"] is None else f" (rank {row['rank']})")
    shard = f"the shard {region(row['offsets'], row['sizes'])} in {writer}"
    if status == "zero-shard":
        return f"{quoted(row['key'])}: {shard} is all zeros, and others are not."
    if status == "denormal":
        return f"{quoted(row['key'])}: {shard} is mostly denormal, from {list(row['first_bad'])}."
    return (
        f"{quoted(row['key'])} has {row['nan']:,} NaN and {row['inf']:,} Inf, the first at "
        f"{list(row['first_bad'])}, of {shard}."
    )
