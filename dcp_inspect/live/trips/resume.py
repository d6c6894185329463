"""Compares a resumed run with the run that was never interrupted."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import Table
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.live.codes import CODES
from dcp_inspect.live.launcher.protocol import DEFAULT_TIMEOUT, Device
from dcp_inspect.live.records import (
    Build,
    RankResults,
    Storage,
    Training,
    Trip,
    TripSettings,
    TripSide,
    by_key,
)
from dcp_inspect.live.trips.roundtrip import RoundTripReport, as_dicts
from dcp_inspect.live.trips.runner import run_trips
from dcp_inspect.wording import counted, some

_LOSSES = {
    "step": "int64",
    "uninterrupted": "float64",
    "resumed": "float64",
    "difference": "float64",
    "close": "bool",
}
_FINAL = {"key": TEXT, "difference": "float64", "status": TEXT}
_FinalRow = tuple[str, float, str]
_UNJUDGED = {
    "rounding": "on another mesh or a GPU, rounding can explain the difference",
    "ignored": "ignored",
    "not-compared": "not in both runs, or unreadable",
}
_ROUNDING_ALLOWANCE = 10


class LossRow(NamedTuple):
    step: int
    uninterrupted: float
    resumed: float
    difference: float
    close: bool


def check_resume(
    build: Build,
    step: Callable[[Any, Any, int], Any],
    save_mesh: MeshSpec,
    load_mesh: MeshSpec | None = None,
    *,
    steps_before: int = 3,
    steps_after: int = 3,
    rtol: float = 1e-5,
    atol: float = 0.0,
    ignore: Keys = None,
    load_build: Build | None = None,
    planner: Any = None,
    load_planner: Any = None,
    writer: Storage = None,
    reader: Storage = None,
    async_save: bool = False,
    use_collectives: bool = True,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    device: Device = "auto",
    in_group: bool | None = None,
) -> ResumeReport:
    """Train, save and train on; then resume on the other mesh, and compare losses and states.

        report = di.check_resume(build, step, save_mesh=4, load_mesh=2)

    Args:
        step: `step(state, mesh, number)` trains what `build` returned for one step, and returns
            the loss, or None on a rank that has none. Losses are averaged over ranks, so the
            global batch must not depend on the mesh.
        steps_before, steps_after: Steps before the save, and at least two after it.
        rtol, atol: How far the runs may differ. Raise them for low precision.
        ignore: Keys, globs or regexes that may end differently in the two runs, such as a timer.

    `build`, `save_mesh`, `load_mesh`, `load_build`, `planner`, `load_planner`, `writer`, `reader`,
    `async_save`, `use_collectives`, `path`, `timeout`, `device` and `in_group` are as in
    `roundtrip`.
    """
    if not callable(step):
        raise UsageError(
            "The second argument is step(state, mesh, number), which returns the loss."
        )
    if steps_before < 1 or steps_after < 2:
        raise UsageError(
            "steps_before must be at least 1, and steps_after at least 2: when optimizer state is "
            "lost, the first resumed loss still matches."
        )
    save = TripSide(build, Mesh.parse(save_mesh), planner, writer)
    mesh = save.mesh if load_mesh is None else Mesh.parse(load_mesh)
    load = TripSide(load_build or build, mesh, load_planner, reader)
    training = Training(step, steps_before, steps_after)
    settings = TripSettings(timeout, device, in_group, async_save, use_collectives, None, training)
    (trip,) = run_trips([save], [load], path, settings)
    return ResumeReport(trip, steps_before, rtol, atol, ignore)


class ResumeReport(RoundTripReport):
    """What `check_resume` returns: the report of a round trip, `losses` and `final`."""

    def __init__(self, trip: Trip, first_step: int, rtol: float, atol: float, ignore: Keys) -> None:
        super().__init__(trip)
        pairs = zip(_mean_losses(trip.saved), _mean_losses(trip.loaded), strict=False)
        self._losses = rows = [
            LossRow(step, old, new, new - old, abs(new - old) <= atol + rtol * abs(old) < math.inf)
            for step, (old, new) in enumerate(pairs, first_step)
            if old is not None and new is not None
        ]
        outcome, trained = self._outcome, any(result.losses for result in trip.loaded.values())
        self._final = list(_final_rows(trip, rtol, atol, ignore)) if trained else []
        findings, checked, not_checked = [*outcome.findings], [*outcome.checked], []
        if trained:
            findings += _loss_findings(rows, outcome.ok)
            steps = counted(len(rows), "later step")
            checked.append(Aspect("losses", f"the losses of {steps}, with rtol={rtol:g}"))
            checked.append(Aspect("final", "the whole state at the end of both runs"))
        else:
            not_checked.append(Aspect("losses", "the losses"))
        for status, why in _UNJUDGED.items():
            if keys := [key for key, _, found in self._final if found == status]:
                not_checked.append(Aspect("final", f"the final {some(keys, 3)} ({why})"))
        # After any other error, different states are only its consequence.
        if all(finding.severity != "error" for finding in findings):
            findings += _final_findings(self._final)
        self._outcome = replace(
            outcome,
            title=outcome.title.replace("round trip", "resume", 1),
            findings=tuple(findings),
            checked=tuple(checked),
            not_checked=(*outcome.not_checked, *not_checked),
        )

    @property
    def final(self) -> pd.DataFrame:
        """One row for each key at the end of the two runs: key, difference (relative), status."""
        return rows_frame(_FINAL, self._final)

    @property
    def losses(self) -> pd.DataFrame:
        """One row for each step after the save: step, uninterrupted, resumed, difference, close."""
        return rows_frame(_LOSSES, self._losses)

    def to_dict(self) -> dict[str, Any]:
        rows = {"losses": as_dicts(_LOSSES, self._losses), "final": as_dicts(_FINAL, self._final)}
        return super().to_dict() | rows

    def _tables(self) -> list[Table]:
        rows = [(row.step, row.uninterrupted, row.resumed, row.close) for row in self._losses]
        return (
            [Table("Losses", ("step", "uninterrupted", "resumed", "close"), rows)] if rows else []
        )


def _final_rows(trip: Trip, rtol: float, atol: float, ignore: Keys) -> Iterator[_FinalRow]:
    old, new = (
        by_key({rank: result.final for rank, result in results.items()})
        for results in (trip.saved, trip.loaded)
    )
    drifts = by_key({rank: result.drifts for rank, result in trip.loaded.items()})
    ignored = set(select([*(old | new)], ignore) if ignore else ())
    never_saved = {key for result in trip.loaded.values() for key in result.holdings} - old.keys()
    # Otherwise sums are taken in another order, so the two runs round differently.
    on_cpu = all(result.device == "cpu" for result in trip.loaded.values())
    repeatable = on_cpu and trip.save.mesh == trip.load.mesh
    # The gradient of a bias before a softmax or a normalisation is nothing but rounding noise,
    # which Adam scales up to whole steps. Its moments and averages have its shape.
    bias_shapes = {h.shape for key in old if key.endswith("bias") for h in old[key].values()}
    for key in old | new:
        shapes = [{holding.shape for holding in side.get(key, {}).values()} for side in (old, new)]
        parts = drifts.get(key, {}).values()
        gap, size, root_count = (math.sqrt(sum(part[n] for part in parts)) for n in range(3))
        # A key that only the destination was built with has a finding of its own.
        if not shapes[1] or not (shapes[1] <= shapes[0] or key in never_saved):
            gap = math.inf
        allowed = atol * root_count + rtol * size
        noisy = gap <= _ROUNDING_ALLOWANCE * allowed or (
            shapes[0] <= bias_shapes and gap < math.inf
        )
        if key in ignored:
            status = "ignored"
        elif gap <= allowed:
            empty = all(0 in (shape or ()) for shape in shapes[1])
            status = "close" if parts or empty else "not-compared"
        else:
            status = "rounding" if noisy and not repeatable else "differs"
        yield key, gap / size if size else math.inf if gap else 0.0, status


def _final_findings(rows: list[_FinalRow]) -> Iterator[Finding]:
    wrong = sorted((row for row in rows if row[2] == "differs"), key=lambda row: -row[1])
    if not wrong:
        return
    key, difference, _ = wrong[0]
    amount = f" by up to {difference:.2g} of its size" if difference < math.inf else ""
    message = (
        f"The losses agree, but at the end of the two runs the state differs{amount}, in "
        f"{counted(len(wrong), 'key')}: {some([row[0] for row in wrong], 3)}."
    )
    fix = (
        "What updates these keys depends on state that build does not return (a counter, a "
        "scheduler, an RNG) or on the mesh: save it too. Pass ignore= for a key that may differ, "
        "such as a timer, and raise rtol for low precision."
    )
    yield CODES.finding("state-diverges", message, fix, key)


def _mean_losses(results: RankResults) -> list[float | None]:
    """Over the ranks that have a loss, which in a pipeline is the last stage."""
    steps = zip(*(result.losses for result in results.values()), strict=False)
    known = [[loss for loss in losses if loss is not None] for losses in steps]
    return [sum(losses) / len(losses) if losses else None for losses in known]


def _loss_findings(rows: list[LossRow], state_is_right: bool) -> list[Finding]:
    if not rows:
        fix = "Return the loss from step on at least one rank."
        return [CODES.finding("no-loss", "step returned None on every rank.", fix)]
    bad = next((row for row in rows if not row.close), None)
    if bad is None:
        return []
    if not math.isfinite(bad.uninterrupted):
        message = f"The uninterrupted run's loss is {bad.uninterrupted} at step {bad.step}."
        return [CODES.finding("no-loss", message, "Use a step that trains stably.")]
    message = (
        f"At step {bad.step} the resumed loss is {bad.resumed:.7g}, and the uninterrupted one "
        f"{bad.uninterrupted:.7g}."
    )
    if bad is not rows[0]:
        message += " The first loss matched, which points to optimizer or scheduler state."
    fix = (
        "Everything saved came back, so step uses state that build does not return (a scheduler, "
        "an RNG, the data order), or its batch depends on the mesh. For low precision, raise rtol."
        if state_is_right
        else "Mend the other errors first."
    )
    return [CODES.finding("loss-diverges", message, fix)]
