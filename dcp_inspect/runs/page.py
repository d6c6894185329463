"""The page of a run's checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dcp_inspect.display.page import MAX_ROWS, Note, Page, Table, Tone
from dcp_inspect.wording import byte_size, counted, some

if TYPE_CHECKING:
    import pandas as pd

_MAX_NOTES = 8
_NOT_SHOWN = ["path", "errors", "modified", "codes", "detail"]


@dataclass(frozen=True, eq=False)
class ScanFacts:
    label: str
    newest_path: str | None
    newest_names: tuple[str, ...]
    newest_step: int | None
    count: int
    faulty: int
    deep: bool
    checked: tuple[str, ...]
    not_checked: tuple[str, ...]
    findings: pd.DataFrame
    stats: pd.DataFrame


def scan_page(facts: ScanFacts, rows: pd.DataFrame, limit: int = MAX_ROWS) -> Page:
    """`rows` may have been edited since the scan, so no column is counted on."""
    shown = rows.drop(columns=_NOT_SHOWN, errors="ignore").tail(limit)
    if "nbytes" in shown.columns and shown["nbytes"].dtype == "int64":
        shown = shown.assign(nbytes=shown["nbytes"].map(byte_size)).rename(
            columns={"nbytes": "size"}
        )
    title = f"The last {len(shown):,} of {len(rows):,}" if len(shown) < len(rows) else ""
    parts: list[Table | Note] = [Table.of(title, shown, limit), *_notes(facts.findings)]
    for label, phrases in (("Checked", facts.checked), ("Not checked", facts.not_checked)):
        if phrases:
            parts.append(Note(label, "; ".join(phrase.rstrip(".") for phrase in phrases) + "."))
    health = f"{facts.faulty:,} not sound" if facts.faulty else "all sound"
    lines = [("run", facts.label), ("found", f"{counted(facts.count, 'checkpoint')}, {health}")]
    return Page(*_verdict(facts), lines, parts)


def _verdict(facts: ScanFacts) -> tuple[str, Tone]:
    if facts.newest_path is None:
        return ("NO SOUND STEP" if facts.faulty < facts.count else "NO SOUND CHECKPOINT"), "error"
    findings = facts.findings
    own = findings["name"].isin(facts.newest_names) & (findings["severity"] == "warning")
    step = "" if facts.newest_step is None else f" (step {facts.newest_step})"
    depth = "a deep check" if facts.deep else "its metadata and file listing"
    text = f"Newest sound: {some(facts.newest_names)}{step}, going by {depth}"
    text += ", and by the followed values" if len(facts.stats) else ""
    text += f", with {counted(int(own.sum()), 'warning')}" if own.any() else ""
    return text, "warning" if facts.faulty or own.any() else "good"


def _notes(findings: pd.DataFrame) -> Iterator[Note]:
    """For each code, where it first appears. A fault often repeats at every later step."""
    serious = findings[findings["severity"] != "info"].sort_values("severity", kind="stable")
    groups = list(serious.groupby(["severity", "code"], sort=False))
    for _, group in groups[:_MAX_NOTES]:
        first, others = group.iloc[0], list(dict.fromkeys(group["name"]))[1:]
        details = [f"Also in {some(others)}."] if others else []
        label = f"{first['severity']} {first['code']} in {first['name']}"
        yield Note(label, first["message"], first["severity"], details)
    if len(groups) > _MAX_NOTES:
        yield Note("More", "Other findings are in `.findings`.")
