"""The checkpoints of a run, as a frame that also knows the newest sound one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from dcp_inspect.compare.stats import BY_TENSOR, NUMBERS, number_cells
from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Note, Page, Table, Tone
from dcp_inspect.display.report import FINDINGS
from dcp_inspect.errors import NotFoundError, UsageError
from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.progress import progress
from dcp_inspect.runs.discover import Place, below, discover, saves
from dcp_inspect.runs.resuming import Tracker, is_unused, trackers
from dcp_inspect.runs.visit import Followed, Visit, Visitor
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import byte_size, counted, some

_WHERE = {"path": TEXT, "name": TEXT, "step": "Int64"}
_HEALTH = {
    "ok": "bool",
    "status": TEXT,
    "nbytes": "int64",
    **dict.fromkeys(("tensors", "world_size"), "Int64"),
    **dict.fromkeys(("errors", "warnings"), "int64"),
    **dict.fromkeys(("weights", "unchanged"), "Int64"),
}
_REST = {"modified": "datetime64[ns, UTC]", "codes": "object", "detail": TEXT}
_USUAL_STATS = ("norm", "nan", "inf")
_MAX_NOTES = 8
_NOT_SHOWN = ["path", "errors", "modified", "codes", "detail"]


@dataclass(frozen=True, eq=False)
class _Facts:
    """What a scan knows beside its rows."""

    root: Store
    newest: Sequence[Place]  # the parts of the newest sound save
    count: int
    faulty: int
    depth: str
    checked: tuple[Aspect, ...]
    not_checked: tuple[Aspect, ...]
    findings: pd.DataFrame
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
        """The folder of the highest step whose checkpoints are all `ok`. See `checked`."""
        return _folder(self._facts.root, self._facts.newest)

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

    def _page(self, limit: int = MAX_ROWS) -> Page:
        """The rows may have been edited since the scan, so no column is counted on."""
        facts, rows = self._facts, pd.DataFrame(self)
        shown = rows.drop(columns=_NOT_SHOWN, errors="ignore").tail(limit)
        if "nbytes" in shown.columns and shown["nbytes"].dtype == "int64":
            shown = shown.assign(nbytes=shown["nbytes"].map(byte_size)).rename(
                columns={"nbytes": "size"}
            )
        title = f"The last {len(shown):,} of {len(rows):,}" if len(shown) < len(rows) else ""
        parts: list[Table | Note] = [Table.of(title, shown, limit), *_notes(facts.findings)]
        for label, aspects in (("Checked", facts.checked), ("Not checked", facts.not_checked)):
            if aspects:
                parts.append(
                    Note(label, "; ".join(aspect.text.rstrip(".") for aspect in aspects) + ".")
                )
        health = f"{facts.faulty:,} not sound" if facts.faulty else "all sound"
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
    executor: Executor | None,
) -> Scan:
    columns = _stats_columns(keys, stats)
    places, visits = discover(root), {}
    visitor = Visitor(places, deep, strict, Followed(keys) if columns else None, True, executor)
    with progress("Scanning", len(places), " checkpoints") as advance:
        for place in places:
            visits[place.name] = visitor.visit(place)
            advance(1)
    if visitor.followed:
        visitor.followed.require_matches()
    rows = rows_frame(_WHERE | _HEALTH | NUMBERS | _REST, map(_row, visits.values()))
    result = Scan(rows[[*_WHERE, *_HEALTH, *columns, *_REST]])
    newest = _newest(places, lambda place: visits[place.name].ok)
    result._facts = _facts(root, visitor, list(visits.values()), newest)
    return result


class Newest(NamedTuple):
    """`skipped` and `warnings` have the name of a checkpoint or tracker, and what is wrong."""

    path: str | None
    skipped: list[tuple[str, str]]
    warnings: list[tuple[str, str]]
    is_empty: bool = False


def newest_sound(
    root: Store, deep: bool, strict: bool, keys: Keys, stats: Iterable[str] | None, empty_ok: bool
) -> Newest:
    """What `scan` would name, but reading the data of no older step."""
    followed = Followed(keys) if _stats_columns(keys, stats) else None
    try:
        places = discover(root)
    except NotFoundError:
        if empty_ok and is_unused(root):
            return Newest(None, [], [], is_empty=True)
        raise
    visitor, visits = Visitor(places, deep, strict, followed, False, None), list[Visit]()

    def is_sound(place: Place) -> bool:
        visits.append(visitor.visit(place))
        return visits[-1].ok

    newest = _newest(places, is_sound)
    if followed:
        followed.require_matches()
    skipped = [(v.place.name, v.of("error")[0].message) for v in visits if not v.ok]
    chosen = [visit for visit in visits if visit.place in newest]
    warnings = [(v.place.name, found.message) for v in chosen for found in v.of("warning")]
    warnings += [(one.name, found.message) for one, found in _wrong_trackers(root, places, visits)]
    return Newest(_folder(root, newest), skipped, warnings)


def _wrong_trackers(
    root: Store, places: list[Place], visits: list[Visit]
) -> list[tuple[Tracker, Finding]]:
    unsound = [visit.place for visit in visits if not visit.ok]
    return [(one, found) for one in trackers(root, places) if (found := one.finding(unsound))]


def _stats_columns(keys: Keys, stats: str | Iterable[str] | None) -> list[str]:
    if stats is None:
        return [] if keys is None else list(_USUAL_STATS)
    several = isinstance(stats, Iterable) and not isinstance(stats, str)
    names = list(stats) if several else [str(stats)]
    if unknown := [name for name in names if name not in NUMBERS]:
        raise UsageError(
            f"`stats` takes some of {some(NUMBERS, 9)}, not {some(unknown)}. "
            "Tensors are chosen with `keys`."
        )
    return list(dict.fromkeys(names or _stats_columns(keys, None)))


def _newest(places: list[Place], is_sound: Callable[[Place], bool]) -> Sequence[Place]:
    return next((parts for parts in reversed(saves(places)) if all(map(is_sound, parts))), ())


def _folder(root: Store, parts: Sequence[Place]) -> str | None:
    if not parts:
        return None
    return parts[0].location if len(parts) == 1 else below(root, parts[0].save).location


def _where(visit: Visit) -> tuple[str, str, int | None]:
    return visit.place.location, visit.place.name, visit.place.step


def _row(visit: Visit) -> tuple[Any, ...]:
    errors, warnings = visit.of("error"), visit.of("warning")
    times = [info.modified for info in visit.files.values() if info.modified is not None]
    return (
        *_where(visit),
        *(visit.ok, visit.status, sum(info.size for info in visit.files.values())),
        *(visit.tensors, visit.world_size, len(errors), len(warnings)),
        *(visit.weights, visit.unchanged, *number_cells(visit.pooled)),
        pd.Timestamp(int(max(times)), unit="s", tz="UTC") if times else None,
        tuple(dict.fromkeys(finding.code for finding in (*errors, *warnings))),
        next((finding.message for finding in (*errors, *warnings)), None),
    )


def _facts(root: Store, visitor: Visitor, visits: list[Visit], newest: Sequence[Place]) -> _Facts:
    found = [(_where(visit), finding) for visit in visits for finding in visit.findings]
    found += [
        ((one.location, one.name, one.places[0].step if one.places else None), finding)
        for one, finding in _wrong_trackers(root, visitor.places, visits)
    ]
    findings = [(*where, *(getattr(one, name) for name in FINDINGS)) for where, one in found]
    stats = [(*_where(visit), *row) for visit in visits for row in visit.stats_rows]
    strict, followed = visitor.strict, visitor.followed is not None
    checked = [Aspect("files", "the metadata and the file listing of each checkpoint")]
    checked += [Aspect("crcs", "the structure and CRC of every item")] * (visitor.deep or strict)
    depth = "a deep check" if visitor.deep else "its metadata and file listing"
    if strict:
        checked.append(Aspect("values", "every tensor for NaN and Inf"))
        checked.append(Aspect("parts", "that no step lacks a part of the others"))
        depth = "a deep check, its values and what the other steps hold"
    elif followed:
        checked.append(Aspect("values", "the followed tensors for NaN and Inf"))
        depth += ", and by the followed values" if stats else ""
    return _Facts(
        root=root,
        newest=newest,
        count=len(visits),
        faulty=sum(not visit.ok for visit in visits),
        depth=depth,
        checked=tuple(checked),
        not_checked=tuple(dict.fromkeys(_not_checked(visits, followed, strict))),
        findings=rows_frame(_WHERE | FINDINGS, findings),
        stats=rows_frame(_WHERE | BY_TENSOR, stats),
    )


def _not_checked(visits: list[Visit], followed: bool, strict: bool) -> Iterator[Aspect]:
    # What `check` says of values is told below, and the folders that it left out have been seen.
    aspects = (aspect for visit in visits if visit.ok for aspect in visit.not_checked)
    yield from (aspect for aspect in aspects if aspect.id not in ("values", "subfolders"))
    if not followed and not strict:
        yield Aspect("values", "whether the values hold NaN or Inf (strict=True looks)")
    elif not strict and any(len(visit.stats_rows) < (visit.tensors or 0) for visit in visits):
        yield Aspect("values", "the values of the tensors that were not followed")
    places = [visit.place for visit in visits]
    unnumbered = [place.name for place in places if place.step is None]
    if len(unnumbered) < len(places) and unnumbered:
        yield Aspect("order", f"whether {some(unnumbered, 3)}, with no step in the name, is newer")
    elif len(saves(places)) > 1 and unnumbered:
        yield Aspect("order", "the order of steps: no name holds one, so file times stand in")
    if len(runs := {place.save[:-1] for place in places if place.step is not None}) > 1:
        yield Aspect(
            "one-run", f"whether the steps in {counted(len(runs), 'folder')} are of one run"
        )


def _verdict(facts: _Facts) -> tuple[str, Tone]:
    if not facts.newest:
        return ("NO SOUND STEP" if facts.faulty < facts.count else "NO SOUND CHECKPOINT"), "error"
    findings, names = facts.findings, [place.name for place in facts.newest]
    own = findings["name"].isin(names) & (findings["severity"] == "warning")
    step = "" if facts.newest[0].step is None else f" (step {facts.newest[0].step})"
    text = f"Newest sound: {some(names)}{step}, going by {facts.depth}"
    text += f", with {counted(int(own.sum()), 'warning')}" if own.any() else ""
    return text, "warning" if own.any() or (findings["severity"] == "error").any() else "good"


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
