"""The statistics of a checkpoint's tensors or shards, as frames and as a page.

`Checkpoint.stats` calls `stats`, and the command line `review`. The verdicts are survey.py's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dcp_inspect.compare.survey import FAULTS, WORST_FIRST, Surveyed, Verdict, survey, tensor_keys
from dcp_inspect.compare.tally import Tally
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Note, Page, Table, Tone
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, region

if TYPE_CHECKING:
    import pandas as pd

NUMBERS = {
    **dict.fromkeys(("min", "max", "mean", "std", "norm"), "float64"),
    **dict.fromkeys(("nan", "inf", "zeros", "denormals"), "Int64"),
}
_SHARD = {"rank": RANK, "offsets": "object", "sizes": "object"}
_VERDICT = {"status": TEXT, **NUMBERS, "first_bad": "object"}
_REST = {"file": TEXT, "dtype": TEXT, "numel": "Int64"}
BY_TENSOR = {"key": TEXT, **_VERDICT, **_SHARD, **_REST, "shape": "object", "detail": TEXT}
BY_SHARD = {"key": TEXT, **_SHARD, **_VERDICT, **_REST, "replica": "bool", "detail": TEXT}
_MAX_NOTES = 5
_ORDINARY = ("ok", "zero")


def stats(
    reader: Reader, keys: Keys, by: Literal["tensor", "shard"], executor: Executor | None
) -> pd.DataFrame:
    """By shard, the rows are those of `Checkpoint.shards` for these keys, in the same order."""
    if by not in ("tensor", "shard"):
        raise UsageError(f"`by` is 'tensor' or 'shard', not {quoted(by)}.")
    chosen = tensor_keys(reader.index, keys)
    if by == "tensor":
        rows = survey(reader, chosen, executor, partial(tensor_row, reader.index))
        return rows_frame(BY_TENSOR, rows)
    tensors = survey(reader, chosen, executor, lambda one: list(shard_rows(one)))
    return rows_frame(BY_SHARD, chain.from_iterable(tensors))


def number_cells(tally: Tally | None) -> tuple[Any, ...]:
    """In the order of NUMBERS."""
    if tally is None:
        return (math.nan,) * 5 + (None,) * 4
    return (*tally.moments.summary(), tally.nan, tally.inf, tally.zeros, tally.denormals)


def tensor_row(index: Index, surveyed: Surveyed) -> tuple[Any, ...]:
    key, whole, _ = surveyed
    item, tensor = whole.item, index.tensors.get(key)
    blamed = (item.rank, item.offsets, item.sizes, item.file) if item else (None,) * 4
    declared = (tensor.dtype, tensor.numel, tensor.shape) if tensor else (None,) * 3
    return (key, *_verdict_cells(whole), *blamed, *declared, whole.detail)


def shard_rows(surveyed: Surveyed) -> Iterator[tuple[Any, ...]]:
    seen = set()
    for shard in surveyed.shards:
        item = shard.item
        assert item is not None
        box, numel = (item.offsets, item.sizes), math.prod(item.sizes)
        rest = (item.file, item.dtype, numel, box in seen, shard.detail)
        seen.add(box)
        yield (item.key, item.rank, *box, *_verdict_cells(shard), *rest)


def _verdict_cells(verdict: Verdict) -> tuple[Any, ...]:
    return (verdict.status, *number_cells(verdict.tally), verdict.first_bad)


class Review(NamedTuple):
    """Statistics with a verdict, for the command line. `faults` names the keys at fault."""

    ok: bool
    faults: list[str]
    rows: pd.DataFrame
    page: Page


def review(reader: Reader, keys: Keys, by: Literal["tensor", "shard"]) -> Review:
    """A gap shows only by tensor, and a damaged replica only by shard, so both are judged."""
    index, faults = reader.index, []
    shards: list[tuple[Any, ...]] = []
    damage = [str(error) for error in index.unreadable_files.values()]

    def judged(one: Surveyed) -> tuple[Any, ...]:
        if by == "shard":
            shards.extend(shard_rows(one))
        if any(verdict.status in FAULTS for verdict in (one.whole, *one.shards)):
            faults.append(one.key)
        if one.whole.status != "damaged":
            damage.extend(str(shard.detail) for shard in one.shards if shard.status == "damaged")
        return tensor_row(index, one)

    tensors = rows_frame(BY_TENSOR, survey(reader, tensor_keys(index, keys), None, judged))
    rows = rows_frame(BY_SHARD, shards) if by == "shard" else tensors
    ok = not faults and not damage
    return Review(ok, faults, rows, _page(reader.label, tensors, rows, damage, ok))


def _page(
    label: str, tensors: pd.DataFrame, rows: pd.DataFrame, damage: list[str], ok: bool
) -> Page:
    """`rows` are listed. `damage` is what the statuses of `tensors` do not show."""
    counts = tensors["status"].value_counts()
    odd = [status for status in WORST_FIRST if status in counts and status not in _ORDINARY]
    listed = ", ".join(f"{counts[status]:,} {status}" for status in odd)
    tone: Tone
    if not ok:
        verdict, tone = "FAULTS", "error"
    elif "unsupported" in odd:
        verdict, tone = "OK, as far as read", "warning"
    else:
        verdict, tone = "OK", "warning" if odd else "good"
    headline = f"{verdict}: {counted(len(tensors), 'tensor')} of {label}"
    notes = [Note("damaged", text, "error") for text in damage[:_MAX_NOTES]]
    for status in odd:
        notes.extend(_notes(status, tensors))
    place = ["rank", "offsets", "sizes"] if "replica" in rows.columns else []
    table = Table.of("", rows[["key", *place, "status", *NUMBERS]], len(rows))
    meaning = Note("Numbers", "min, max, mean, std and norm leave out NaN and Inf.")
    return Page(headline + (f" ({listed})" if listed else ""), tone, (), [*notes, table, meaning])


def _notes(status: str, tensors: pd.DataFrame) -> Iterator[Note]:
    rows = tensors[tensors["status"] == status]
    tone: Tone = "error" if status in FAULTS else "warning"
    head = rows.head(_MAX_NOTES).astype(object)
    for row in head.where(head.notna(), None).to_dict("records"):
        yield Note(status, _explained(status, row), tone)
    if len(rows) > _MAX_NOTES:
        yield Note(status, f"{len(rows) - _MAX_NOTES:,} more are listed below.", tone)


def _explained(status: str, row: Mapping[Any, Any]) -> str:
    if row["first_bad"] is None:
        return f"{quoted(row['key'])}: {row['detail']}"
    writer = quoted(row["file"]) + ("" if row["rank"] is None else f" (rank {row['rank']})")
    shard = f"the shard {region(row['offsets'], row['sizes'])} in {writer}"
    if status == "zero-shard":
        return f"{quoted(row['key'])}: {shard} is all zeros, and others are not."
    if status == "zero-tail":
        return (
            f"{quoted(row['key'])}: {shard} is dense, but zeros from {list(row['first_bad'])} on."
        )
    if status == "denormal":
        return f"{quoted(row['key'])}: {shard} is mostly denormal, from {list(row['first_bad'])}."
    return (
        f"{quoted(row['key'])} has {row['nan']:,} NaN and {row['inf']:,} Inf, the first at "
        f"{list(row['first_bad'])}, of {shard}."
    )
