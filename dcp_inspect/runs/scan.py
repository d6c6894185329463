"""`di.scan`: the checkpoints of a run, as a frame that also knows the newest sound one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar

import pandas as pd

from dcp_inspect import mention
from dcp_inspect.compare.stats import BY_TENSOR, NUMBERS, number_cells
from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Note, Page, Table, Tone
from dcp_inspect.display.report import FINDINGS
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.progress import progress
from dcp_inspect.runs.examining import Examiner, Row, set_aside_row
from dcp_inspect.runs.followed import Followed
from dcp_inspect.runs.newest import is_newer
from dcp_inspect.runs.places import Place
from dcp_inspect.runs.steps import Run, Step
from dcp_inspect.runs.trackers import wrong_trackers
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import byte_size, counted, some

_WHERE = {"path": TEXT, "name": TEXT, "step": "Int64"}
_HEALTH = {
    "ok": "bool",
    "status": TEXT,
    "examined": TEXT,
    "nbytes": "int64",
    **dict.fromkeys(("tensors", "world_size"), "Int64"),
    **dict.fromkeys(("errors", "warnings"), "int64"),
    **dict.fromkeys(("weights", "unchanged"), "Int64"),
}
_REST = {"modified": "datetime64[ns, UTC]", "codes": "object", "detail": TEXT}
_USUAL_STATS = ("norm", "nan", "inf")
_MAX_NOTES = 8
_STEPS_AT_ONCE = 32
_NOT_SHOWN = ["path", "errors", "modified", "codes", "detail"]


@dataclass(frozen=True, eq=False)
class _Facts:
    """What a scan knows beside its rows."""

    root: Store
    newest: Sequence[Place]  # the parts of the newest sound save
    newest_location: str | None
    count: int
    faulty: int
    checked: tuple[Aspect, ...]
    not_checked: tuple[Aspect, ...]
    findings: pd.DataFrame
    skipped: pd.DataFrame
    stats: pd.DataFrame


class _ScanPlot(pd.plotting.PlotAccessor):
    """pandas' own, except when it is not told what to draw."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        rows: Scan = self._parent  # type: ignore[attr-defined]
        if args or options.keys() - {"ax"}:
            return super().__call__(*args, **options)
        from dcp_inspect.runs.plots import scan_axes

        return scan_axes(rows, [place.name for place in rows._facts.newest], options.get("ax"))


class Scan(pd.DataFrame):
    """A row for each checkpoint of a run. Whatever is derived from it is a plain DataFrame."""

    __no_type_check__ = True  # `get_type_hints` fails on pandas' own class annotations
    _metadata: ClassVar[list[str]] = ["_facts"]
    _facts: _Facts

    @property
    def newest_sound(self) -> str | None:
        """The folder of the highest step that training can go on from. It was read in full."""
        return self._facts.newest_location

    @property
    def skipped(self) -> pd.DataFrame:
        """The newer checkpoints that were passed over, with a `status` and the `detail` of why."""
        return self._facts.skipped.copy()

    @property
    def plot(self) -> _ScanPlot:
        """`plot()` draws the first followed statistic, or else the size, and marks unsound steps.

        It takes `ax=` and gives the axes. With any other argument it is pandas' `plot`.
        """
        return _ScanPlot(self)

    @property
    def checked(self) -> tuple[str, ...]:
        """What was looked at, in words."""
        return tuple(map(str, self._facts.checked))

    @property
    def not_checked(self) -> tuple[str, ...]:
        """What a sound step may still have wrong, in words."""
        return tuple(map(str, self._facts.not_checked))

    @property
    def findings(self) -> pd.DataFrame:
        """The findings of every checkpoint, and tracker, with its `path`, `name` and `step`."""
        return self._facts.findings.copy()

    @property
    def stats(self) -> pd.DataFrame:
        """The statistics of each followed tensor in each checkpoint."""
        return self._facts.stats.copy()

    def to_text(self) -> str:
        """What it prints, with every row."""
        return self._page(len(self)).text()

    def _page(self, limit: int = MAX_ROWS) -> Page:
        """The rows may have been edited since the scan, so no column is counted on."""
        facts, rows = self._facts, pd.DataFrame(self)
        shown = rows.drop(columns=_NOT_SHOWN, errors="ignore").tail(limit)
        if "nbytes" in shown.columns and shown["nbytes"].dtype == "int64":
            shown = shown.assign(nbytes=shown["nbytes"].map(byte_size)).rename(
                columns={"nbytes": "size"}
            )
        title = f"The last {len(shown):,} of {len(rows):,}" if len(shown) < len(rows) else ""
        parts: list[Table | Note] = [Table.of(title, shown, limit), *_notes(facts)]
        for label, aspects in (("Checked", facts.checked), ("Not checked", facts.not_checked)):
            phrases = [aspect.text.rstrip(".") for aspect in aspects]
            if phrases:
                parts.append(Note(label, "; ".join(phrases) + "."))
        health = f"{facts.faulty:,} not sound" if facts.faulty else "no fault found"
        lines = [
            ("run", facts.root.label),
            ("found", f"{counted(facts.count, 'checkpoint')}, {health}"),
        ]
        return Page(*_verdict(facts), lines, parts)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def scan(
    root: Store,
    deep: bool,
    strict: bool,
    keys: Keys,
    stats: str | Iterable[str] | None,
    exclude: Keys,
    executor: Executor | None,
) -> Scan:
    columns = _stats_columns(keys, stats)
    followed = Followed(keys) if columns else None
    run = Run(root, executor)
    rows, newest, skipped = _examine(run, Examiner(run, exclude, deep, followed), strict)
    if followed:
        followed.require_matches()
    frame = rows_frame(_WHERE | _HEALTH | NUMBERS | _REST, map(_cells, rows))
    result = Scan(frame[[*_WHERE, *_HEALTH, *columns, *_REST]])
    stats_rows = []
    for row in rows:
        stats_rows += [(*_where(row.place), *cells) for cells in row.stats_rows]
    reasons = [(*_where(row.place), row.status, row.reason) for row in skipped]
    result._facts = _Facts(
        root=root,
        newest=newest.places if newest else (),
        newest_location=newest.location if newest else None,
        count=len(rows),
        faulty=sum(not row.ok for row in rows),
        checked=_checked(strict, deep, followed is not None),
        not_checked=tuple(dict.fromkeys(_not_checked(run, rows, exclude is not None))),
        findings=_findings(run, rows),
        skipped=rows_frame(_WHERE | {"status": TEXT, "detail": TEXT}, reasons),
        stats=rows_frame(_WHERE | BY_TENSOR, stats_rows),
    )
    return result


def _examine(
    run: Run, examiner: Examiner, strict: bool
) -> tuple[list[Row], Step | None, list[Row]]:
    """The rows in the run's order, the newest sound step, and the rows that it is chosen over."""
    found: dict[str, Row] = {}
    newest, skipped = None, []
    with progress("Scanning", len(run.places), " checkpoints") as advance:
        for step in run.opened_ahead(_STEPS_AT_ONCE):
            rows = examiner.rows(step, strict or newest is None, even_if_rejected=strict)
            found |= {row.place.name: row for row in rows}
            if newest is None:
                skipped += [row for row in rows if not row.ok]
                newest = step if all(row.ok for row in rows) else None
            advance(len(rows))
        for place in run.places:
            if place.set_aside is not None:
                found[place.name] = set_aside_row(place)
                if is_newer(place, newest):
                    skipped.insert(0, found[place.name])
                advance(1)
            elif place.name not in found:  # it has no step, unlike others
                step = Step(run.root, [place], run.executor)
                (found[place.name],) = examiner.rows(step, strict, even_if_rejected=True)
                advance(1)
    return [found[place.name] for place in run.places], newest, skipped


def _stats_columns(keys: Keys, stats: str | Iterable[str] | None) -> list[str]:
    if stats is None:
        return [] if keys is None else list(_USUAL_STATS)
    several = isinstance(stats, Iterable) and not isinstance(stats, str)
    names = list(stats) if several else [str(stats)]
    unknown = [name for name in names if name not in NUMBERS]
    if unknown:
        raise UsageError(
            f"{mention.parameter('stats')} takes some of {some(NUMBERS, 9)}, not {some(unknown)}. "
            f"Tensors are chosen with {mention.parameter('keys')}."
        )
    return list(dict.fromkeys(names or _stats_columns(keys, None)))


def _where(place: Place) -> tuple[str, str, int | None]:
    return place.location, place.name, place.step


def _cells(row: Row) -> tuple[Any, ...]:
    """In the order of the frame's columns."""
    errors, warnings = row.of("error"), row.of("warning")
    serious = [*errors, *warnings]
    times = [info.modified for info in row.files.values() if info.modified is not None]
    return (
        *_where(row.place),
        row.ok,
        row.status,
        row.examined,
        sum(info.size for info in row.files.values()),
        row.tensors,
        row.world_size,
        len(errors),
        len(warnings),
        row.weights,
        row.unchanged,
        *number_cells(row.pooled),
        pd.Timestamp(int(max(times)), unit="s", tz="UTC") if times else None,
        tuple(dict.fromkeys(finding.code for finding in serious)),
        serious[0].message if serious else None,
    )


def _findings(run: Run, rows: list[Row]) -> pd.DataFrame:
    found = []
    for row in rows:
        found += [(_where(row.place), finding) for finding in row.findings]
    unsound = {row.place for row in rows if not row.ok}
    for tracker, finding in wrong_trackers(run.root, run.places, unsound):
        step = tracker.places[0].step if tracker.places else None
        found.append(((tracker.location, tracker.name, step), finding))
    cells = attrgetter(*FINDINGS)
    return rows_frame(_WHERE | FINDINGS, [(*where, *cells(finding)) for where, finding in found])


def _checked(strict: bool, deep: bool, follows: bool) -> tuple[Aspect, ...]:
    steps = "every step" if strict else "each step from the newest back to the first sound one"
    checked = [
        Aspect("files", "the metadata and the file listing of each checkpoint"),
        Aspect("values", f"every byte and value of {steps}, also against the steps before"),
    ]
    if deep and not strict:
        checked.append(Aspect("crcs", "the structure and CRC of every item in every step"))
    if follows and not strict:
        checked.append(Aspect("followed", "the followed tensors in every step"))
    return tuple(checked)


def _not_checked(run: Run, rows: list[Row], excludes: bool) -> Iterator[Aspect]:
    # What `check` leaves out of older steps is told below, and its subfolders have rows.
    for row in rows:
        if row.ok and row.examined == "full":
            yield from (one for one in row.not_checked if one.id not in ("values", "subfolders"))
    unread = sum(row.ok and row.examined != "full" for row in rows)
    if unread:
        others = counted(unread, "other checkpoint")
        yield Aspect(
            "values",
            f"whether {others} would be sound too ({mention.option('strict', True)} judges all)",
        )
    if excludes:
        yield Aspect("excluded", f"the values of the keys in {mention.parameter('exclude')}")
    places = [place for place in run.places if place.set_aside is None]
    unnumbered = [place.name for place in places if place.step is None]
    if unnumbered and len(unnumbered) < len(places):
        yield Aspect("order", f"whether {some(unnumbered, 3)}, with no step in the name, is newer")
    elif unnumbered and len(run.steps) > 1:
        yield Aspect("order", "the order of steps: no name holds one, so file times stand in")
    folders = {place.save[:-1] for place in places if place.step is not None}
    if len(folders) > 1:
        text = f"whether the steps in {counted(len(folders), 'folder')} are of one run"
        yield Aspect("one-run", text)


def _verdict(facts: _Facts) -> tuple[str, Tone]:
    if not facts.newest:
        return ("NO SOUND STEP" if facts.faulty < facts.count else "NO SOUND CHECKPOINT"), "error"
    findings, names = facts.findings, [place.name for place in facts.newest]
    warnings = int((findings["name"].isin(names) & (findings["severity"] == "warning")).sum())
    step = "" if facts.newest[0].step is None else f" (step {facts.newest[0].step})"
    text = f"Newest sound: {some(names)}{step}, read in full"
    if warnings:
        text += f", with {counted(warnings, 'warning')}"
    if len(facts.skipped):
        text += f". Passed over: {some(list(facts.skipped['name']), 3)}"
    is_calm = not warnings and not (findings["severity"] == "error").any()
    return text, "good" if is_calm else "warning"


def _notes(facts: _Facts) -> Iterator[Note]:
    """For each code, where it first appears. A fault often repeats at every later step."""
    findings = facts.findings
    serious = findings[findings["severity"] != "info"].sort_values("severity", kind="stable")
    groups = list(serious.groupby(["severity", "code"], sort=False))
    for _, group in groups[:_MAX_NOTES]:
        first, others = group.iloc[0], list(dict.fromkeys(group["name"]))[1:]
        details = [f"Also in {some(others)}."] if others else []
        label = f"{first['severity']} {first['code']} in {first['name']}"
        yield Note(label, first["message"], first["severity"], details)
    if len(groups) > _MAX_NOTES:
        yield Note("More", f"Other findings are in {mention.attribute('findings')}.")
