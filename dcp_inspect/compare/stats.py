"""The statistics of a checkpoint's tensors or shards, as frames and as a page.

`Checkpoint.stats` and `Checkpoint.stats_report` call this. The verdicts are survey.py's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dcp_inspect import mention
from dcp_inspect.compare import measuring
from dcp_inspect.compare.plain_numbers import plain_numbers
from dcp_inspect.compare.survey import FAULTS, WORST_FIRST, Surveyed, Verdict, survey, tensor_keys
from dcp_inspect.compare.tally import Tally
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Note, Page, Paged, Table, Tone
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.soundness.codes import NOT_FINITE
from dcp_inspect.soundness.judge import judge_each_key
from dcp_inspect.soundness.measures import Measures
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
_IMPOSSIBLE = "impossible"
_STATUSES = (*FAULTS, _IMPOSSIBLE, *WORST_FIRST[len(FAULTS) :])
_ORDINARY = ("ok", "zero")


def stats(
    reader: Reader, keys: Keys, by: Literal["tensor", "shard"], executor: Executor | None
) -> pd.DataFrame:
    """By shard, the rows are those of `Checkpoint.shards` for these keys, in the same order."""
    found = _read(reader, keys, by, executor)
    return found.shards if by == "shard" else found.tensors


class _Statistics(NamedTuple):
    tensors: pd.DataFrame
    shards: pd.DataFrame  # empty unless they were asked for
    findings: dict[str, list[Finding]]  # what soundness says of each key
    damaged_keys: list[str]
    damaged_copies: list[str]  # why, for those of tensors that can still be read


def _read(
    reader: Reader, keys: Keys, by: Literal["tensor", "shard"], executor: Executor | None
) -> _Statistics:
    """A gap shows only by tensor, and a damaged replica only by shard, so both are noted."""
    if by not in ("tensor", "shard"):
        raise UsageError(f"{mention.parameter('by')} is 'tensor' or 'shard', not {quoted(by)}.")
    index = reader.index
    shard_cells: list[tuple[Any, ...]] = []
    measured, damaged_keys, damaged_copies = {}, [], list[str]()

    def note(one: Surveyed) -> tuple[Any, ...]:
        if by == "shard":
            shard_cells.extend(shard_rows(one))
        measured[one.key] = measuring.of_survey(one)
        damaged = [str(shard.detail) for shard in one.shards if shard.status == "damaged"]
        if damaged or one.whole.status == "damaged":
            damaged_keys.append(one.key)
        if one.whole.status != "damaged":
            damaged_copies.extend(damaged)
        return tensor_row(index, one)

    tensors = rows_frame(BY_TENSOR, survey(reader, tensor_keys(index, keys), executor, note))
    shards = rows_frame(BY_SHARD, shard_cells)
    measures = measuring.with_shards(measuring.declared(index), measured)
    findings = judge_each_key(measures)
    _mark_impossible(tensors, findings, by_rank=False)
    _mark_impossible(shards, findings, by_rank=True)
    return _Statistics(tensors, shards, findings, damaged_keys, damaged_copies)


def _mark_impossible(rows: pd.DataFrame, findings: dict[str, list[Finding]], by_rank: bool) -> None:
    """For finite values that no training state holds, such as a negative second moment."""
    errors: dict[str, Finding] = {}
    for key, own in findings.items():
        for finding in own:
            if finding.severity == "error" and finding.code not in NOT_FINITE:
                errors.setdefault(key, finding)
    candidates = rows[rows["key"].isin(errors) & ~rows["status"].isin(FAULTS)]
    for row, key, file in zip(candidates.index, candidates["key"], candidates["file"], strict=True):
        error = errors[key]
        if not by_rank or error.file in (None, file):
            rows.loc[row, ["status", "detail"]] = [_IMPOSSIBLE, error.message]
            if not by_rank:
                rows.loc[row, ["rank", "file"]] = [error.rank, error.file]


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


class StatsReport(Paged):
    """What `Checkpoint.stats_report` gives: `ok`, the keys at fault in `faults`, and `stats`."""

    def __init__(self, ok: bool, faults: list[str], stats: pd.DataFrame, page: Page) -> None:
        self.ok, self.faults, self.stats = ok, faults, stats
        self._shown = page

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, with a dict for each row."""
        return {"ok": self.ok, "faults": self.faults, "stats": self.stats.to_dict("records")}

    def _page(self) -> Page:
        return self._shown


def stats_report(
    reader: Reader, keys: Keys, by: Literal["tensor", "shard"], executor: Executor | None
) -> StatsReport:
    """NaN and Inf are faults only in training state, and not in a mask or a metric."""
    found = _read(reader, keys, by, executor)
    unsound = {key for key, own in found.findings.items() if _has_error(own)}
    at_fault = unsound.union(found.damaged_keys)
    faults = [key for key in found.tensors["key"] if key in at_fault]
    damage = [*map(str, reader.index.unreadable_files.values()), *found.damaged_copies]
    notes = [Note("damaged", text, "error") for text in damage[:_MAX_NOTES]]
    if keys is None:
        numbers, _ = plain_numbers(reader, (), executor)
        settings = judge_each_key(Measures(reader.index.keys, {}, numbers))
        for key, own in settings.items():
            if _has_error(own):
                faults.append(key)
                notes.append(Note(own[0].code, own[0].message, "error"))
    rows = found.shards if by == "shard" else found.tensors
    ok = not faults and not damage
    return StatsReport(
        ok, faults, rows, _page(reader.label, found.tensors, rows, notes, at_fault, ok)
    )


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _page(
    label: str,
    tensors: pd.DataFrame,
    rows: pd.DataFrame,
    other_notes: list[Note],
    at_fault: set[str],
    ok: bool,
) -> Page:
    """`rows` are listed. `other_notes` have what the statuses of `tensors` do not show."""
    counts = tensors["status"].value_counts()
    odd = [status for status in _STATUSES if status in counts and status not in _ORDINARY]
    listed = ", ".join(f"{counts[status]:,} {status}" for status in odd)
    tone: Tone
    if not ok:
        verdict, tone = "FAULTS", "error"
    elif "unsupported" in odd:
        verdict, tone = "OK, as far as read", "warning"
    else:
        verdict, tone = "OK", "warning" if odd else "good"
    headline = f"{verdict}: {counted(len(tensors), 'tensor')} of {label}"
    notes = list(other_notes)
    for status in odd:
        notes.extend(_notes(status, tensors, at_fault))
    place = ["rank", "offsets", "sizes"] if "replica" in rows.columns else []
    table = Table.of("", rows[["key", *place, "status", *NUMBERS]], len(rows))
    meaning = Note("Numbers", "min, max, mean, std and norm leave out NaN and Inf.")
    return Page(headline + (f" ({listed})" if listed else ""), tone, (), [*notes, table, meaning])


def _notes(status: str, tensors: pd.DataFrame, at_fault: set[str]) -> Iterator[Note]:
    rows = tensors[tensors["status"] == status]
    rows = rows.sort_values("key", key=lambda keys: ~keys.isin(at_fault), kind="stable")
    head = rows.head(_MAX_NOTES).astype(object)
    for row in head.where(head.notna(), None).to_dict("records"):
        tone: Tone = "error" if row["key"] in at_fault else "warning"
        yield Note(status, _explained(status, row), tone)
    if len(rows) > _MAX_NOTES:
        yield Note(status, f"{len(rows) - _MAX_NOTES:,} more are listed below.", "warning")


def _explained(status: str, row: Mapping[Any, Any]) -> str:
    if status == _IMPOSSIBLE:
        return str(row["detail"])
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
