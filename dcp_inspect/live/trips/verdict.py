"""Turns the ranks' answers in a round trip into findings, and a row for each key.

`RoundTripReport` calls `judge`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.holdings.record import Holding
from dcp_inspect.live.codes import CODES
from dcp_inspect.live.records import KeyDifference, RankResults, Trip, by_key
from dcp_inspect.wording import counted, quoted, rank_list, some

BIT_FOR_BIT = "bit for bit, against the saving ranks' memory"


class TripKeyRow(NamedTuple):
    key: str
    status: str
    shape: tuple[int, ...] | None
    dtype: str | None
    saved_as: str | None
    loaded_as: str | None
    wrong: int | None
    max_abs: float | None
    wrong_ranks: tuple[int, ...]
    proven: bool


class _BothSides(NamedTuple):
    """One key: what each rank saved, what each loaded, and how that differs from the truth."""

    name: str
    saved: Mapping[int, Holding]
    loaded: Mapping[int, Holding]
    differences: Mapping[int, KeyDifference]

    @property
    def wrong_ranks(self) -> tuple[int, ...]:
        return tuple(rank for rank, difference in self.differences.items() if difference.wrong)


def judge(trip: Trip) -> tuple[Outcome, list[TripKeyRow]]:
    findings = [*_from_ranks(trip.saved), *_from_ranks(trip.loaded)]
    faulted = {finding.key for finding in findings if finding.severity == "error"}
    finished = bool(trip.loaded) and all(rank.finished for rank in trip.loaded.values())
    # If the load never reached its tensors, the keys that it lacks mean nothing.
    load_was_tried = finished or any(finding.code == "load-failed" for finding in findings)
    unproven: set[str] = set()  # keys that were right even before the load
    for result in trip.loaded.values():
        unproven |= result.unproven
    rows = []
    for key in _keys(trip):
        status = _status(key, finished) if load_was_tried else "not-compared"
        if key.name in faulted and status in ("equal", "cast", "not-compared"):
            status = "faulty"
        rows.append(_row(key, status, wrong_before_load=key.name not in unproven))
        findings += _key_findings(key, status)
    findings += _unmatched(rows, finished)
    return _outcome(trip, findings, rows), rows


def _from_ranks(results: RankResults) -> Iterator[Finding]:
    """The ranks' findings, each only once. It names the ranks if not all of them found it."""
    ranks_by_finding: dict[Finding, list[int]] = {}
    for rank, result in results.items():
        for finding in result.findings:
            ranks_by_finding.setdefault(finding, []).append(rank)
    for finding, ranks in ranks_by_finding.items():
        if len(ranks) < len(results):
            finding = replace(
                finding, message=f"{finding.message} ({rank_list(ranks)})", rank=ranks[0]
            )
        yield finding


def _keys(trip: Trip) -> list[_BothSides]:
    saved = by_key({rank: result.holdings for rank, result in trip.saved.items()})
    loaded = by_key({rank: result.holdings for rank, result in trip.loaded.items()})
    compared = by_key({rank: result.differences for rank, result in trip.loaded.items()})
    return [
        _BothSides(name, saved.get(name, {}), loaded.get(name, {}), compared.get(name, {}))
        for name in saved | loaded
    ]


def _status(key: _BothSides, finished: bool) -> str:
    if not key.saved or not key.loaded:
        return "not-loaded" if key.saved else "not-saved"
    shapes = {holding.shape for holding in key.saved.values()}
    if any(holding.shape not in shapes for holding in key.loaded.values()):
        return "shape-differs"
    if key.wrong_ranks:
        return "differs"
    empty = all(0 in (shape or ()) for shape in shapes)
    if not finished or not (key.differences or empty):
        return "not-compared"
    return "cast" if any(part.rounded for part in key.differences.values()) else "equal"


def _row(key: _BothSides, status: str, wrong_before_load: bool) -> TripKeyRow:
    saved = next(iter(key.saved.values()), None)
    loaded = next(iter(key.loaded.values()), None)
    either = saved or loaded
    assert either
    total = KeyDifference.total(key.differences.values())
    has_max_abs = bool(key.differences) and either.shape is not None and not total.untouched
    return TripKeyRow(
        key=key.name,
        status=status,
        shape=either.shape,
        dtype=either.dtype,
        saved_as=saved.form if saved else None,
        loaded_as=loaded.form if loaded else None,
        wrong=total.wrong if key.differences else None,
        max_abs=total.max_abs if has_max_abs else None,
        wrong_ranks=key.wrong_ranks,
        proven=wrong_before_load and status in ("equal", "cast"),
    )


def _key_findings(key: _BothSides, status: str) -> Iterator[Finding]:
    if status not in ("differs", "shape-differs", "cast"):
        return
    rank = (key.wrong_ranks or tuple(key.loaded))[0]
    saved = key.saved.get(rank) or key.saved[min(key.saved)]
    loaded = key.loaded[rank]
    name = quoted(key.name)
    if status == "differs":
        yield _differs(key, saved, loaded)
    elif status == "cast":
        message = f"{name} was saved as {saved.dtype}; loading it as {loaded.dtype} changed values."
        yield CODES.finding("values-cast", message, "Load into the saved dtype.", key.name)
    else:
        message = (
            f"{name} was saved as {saved.type_text}, but the destination is {loaded.type_text}."
        )
        fix = "Build the same global shape on both meshes."
        yield CODES.finding("shape-changed", message, fix, key.name)


def _differs(key: _BothSides, saved: Holding, loaded: Holding) -> Finding:
    total = KeyDifference.total(key.differences.values())
    ranks = key.wrong_ranks
    start = f"{quoted(key.name)} is wrong on {rank_list(ranks)}"
    first = f", first at {list(total.first)}" if total.first else ""
    elements = counted(total.wrong, "element")
    code = "wrong-values"
    fix = "Look at the saved values with `report.checkpoint.read(key)`."
    if saved.shape is None:
        message = f"{start}: saved {saved.form}, loaded {loaded.form}."
    elif total.untouched == total.wrong:
        code = "not-restored"
        message = f"{start}: the load never wrote {elements}{first}."
        fix = "Check that the planner reads this key, and that the saved chunks cover this layout."
    else:
        message = f"{start}: {elements} off by up to {total.max_abs:.3g}{first}."
    return CODES.finding(code, message, fix, key.name, rank=ranks[0])


def _unmatched(rows: list[TripKeyRow], finished: bool) -> Iterator[Finding]:
    """Findings for the keys that only one side has.

    There is one for each top-level key, since lost optimizer state is thousands of keys.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row.status in ("not-loaded", "not-saved"):
            groups.setdefault((row.status, row.key.partition(".")[0]), []).append(row.key)
    for (status, _), keys in groups.items():
        listed = f"{counted(len(keys), 'key')} ({some(keys, 3)})"
        if status == "not-saved":
            message = f"The destination has {listed} that no rank saved."
            fix = "Build the same keys on both sides."
            yield CODES.finding(
                status, message, fix, keys[0], severity="warning" if finished else "error"
            )
            continue
        fix = "Give the destination these keys: DCP loads only what is already there."
        if any(".state." in key for key in keys):
            fix += " A new optimizer has no state until `get_state_dict` or a step creates it."
        yield CODES.finding(status, f"No rank loaded {listed} of those saved.", fix, keys[0])


def _outcome(trip: Trip, findings: list[Finding], rows: list[TripKeyRow]) -> Outcome:
    right = [row for row in rows if row.status in ("equal", "cast")]
    compared = [row for row in rows if row.wrong is not None]
    skipped = [row.key for row in rows if row.status == "not-compared"]
    checked = Aspect("values", f"{counted(len(compared), 'key')}, {BIT_FOR_BIT}")
    not_checked = []
    if skipped:
        not_checked.append(Aspect("values", f"the values of {counted(len(skipped), 'key')}"))
    unproven = [row.key for row in right if not row.proven and 0 not in (row.shape or ())]
    if unproven:
        text = (
            f"that {counted(len(unproven), 'key')} came from the checkpoint, since the destination "
            f"already had the saved value ({some(unproven, 2)})"
        )
        not_checked.append(Aspect("origin", text))
    if not rows and not findings:
        fix = "Return the state from build, as in {'model': model}."
        findings.append(CODES.finding("nothing-saved", "The state dict is empty.", fix))
    facts = [("keys", f"{len(right):,} of {len(rows):,} came back right")]
    for phase, results in (("save", trip.saved), ("load", trip.loaded)):
        if results:
            devices = "/".join(sorted({result.device for result in results.values()}))
            facts.append((phase, f"{counted(len(results), 'rank')} on {devices}"))
        else:
            facts.append((phase, "not run"))
    return Outcome(
        f"round trip from {trip.save.label} to {trip.load.label}",
        tuple(dict.fromkeys(findings)),
        (checked,) if compared else (),
        tuple(not_checked),
        tuple(facts),
    )
