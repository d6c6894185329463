"""`di.check_resume`: compares a resumed run with the run that was never interrupted.

It is a round trip in which both sides train. The saving side trains on after its save, and the
loading side repeats those steps. The report compares their losses and their final states.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
    TripPlan,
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
_WHY_NOT_JUDGED = {
    "rounding": "on another mesh or a GPU, rounding can explain the difference",
    "ignored": "ignored",
    "not-compared": "not in both runs, or unreadable",
}
_ROUNDING_ALLOWANCE = 10  # rounding may explain a difference of this many tolerances


@dataclass(frozen=True)
class Tolerance:
    """How far the two runs may differ. `check_resume` explains the fields."""

    rtol: float
    atol: float
    ignore: Keys


class _FinalRow(NamedTuple):
    key: str
    difference: float  # relative to the size of the uninterrupted run's value
    status: str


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
    settings = TripSettings(
        timeout=timeout,
        device=device,
        in_group=in_group,
        async_save=async_save,
        use_collectives=use_collectives,
        training=Training(step, steps_before, steps_after),
    )
    (trip,) = run_trips(TripPlan([save], [load], path, settings))
    return ResumeReport(trip, steps_before, Tolerance(rtol, atol, ignore))


class ResumeReport(RoundTripReport):
    """What `check_resume` returns: the report of a round trip, `losses` and `final`."""

    def __init__(self, trip: Trip, first_step: int, tolerance: Tolerance) -> None:
        super().__init__(trip)
        self._losses = _loss_rows(trip, first_step, tolerance)
        self._final: list[_FinalRow] = []
        outcome = self._outcome
        findings = list(outcome.findings)
        checked = list(outcome.checked)
        not_checked = []
        resumed_run_trained = any(result.losses for result in trip.loaded.values())
        if resumed_run_trained:
            self._final = list(_final_rows(trip, tolerance))
            findings += _loss_findings(self._losses, outcome.ok)
            steps = counted(len(self._losses), "later step")
            checked.append(Aspect("losses", f"the losses of {steps}, with rtol={tolerance.rtol:g}"))
            checked.append(Aspect("final", "the whole state at the end of both runs"))
        else:
            not_checked.append(Aspect("losses", "the losses"))
        for status, why in _WHY_NOT_JUDGED.items():
            keys = [row.key for row in self._final if row.status == status]
            if keys:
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
        if not self._losses:
            return []
        rows = [(row.step, row.uninterrupted, row.resumed, row.close) for row in self._losses]
        return [Table("Losses", ("step", "uninterrupted", "resumed", "close"), rows)]


def _loss_rows(trip: Trip, first_step: int, tolerance: Tolerance) -> list[LossRow]:
    rows = []
    pairs = zip(_mean_losses(trip.saved), _mean_losses(trip.loaded), strict=False)
    for step, (uninterrupted, resumed) in enumerate(pairs, first_step):
        if uninterrupted is None or resumed is None:
            continue
        difference = resumed - uninterrupted
        allowed = tolerance.atol + tolerance.rtol * abs(uninterrupted)
        close = math.isfinite(allowed) and abs(difference) <= allowed
        rows.append(LossRow(step, uninterrupted, resumed, difference, close))
    return rows


def _final_shapes(results: RankResults) -> dict[str, set[tuple[int, ...] | None]]:
    """For each key at the end of a run, the shapes that its ranks hold. An object has None."""
    shapes: dict[str, set[tuple[int, ...] | None]] = {}
    for result in results.values():
        for key, holding in result.final.items():
            shapes.setdefault(key, set()).add(holding.shape)
    return shapes


def _final_rows(trip: Trip, tolerance: Tolerance) -> Iterator[_FinalRow]:
    """Compare each key at the end of the two runs, by the L2 norm of its difference."""
    uninterrupted = _final_shapes(trip.saved)
    resumed = _final_shapes(trip.loaded)
    keys = list(uninterrupted | resumed)
    drifts = by_key({rank: result.drifts for rank, result in trip.loaded.items()})
    ignored = set(select(keys, tolerance.ignore) if tolerance.ignore else ())
    never_saved: set[str] = set()
    for result in trip.loaded.values():
        never_saved |= result.holdings.keys() - uninterrupted.keys()
    # On a GPU or another mesh, sums are taken in another order, so the runs round differently.
    on_cpu = all(result.device == "cpu" for result in trip.loaded.values())
    repeatable = on_cpu and trip.save.mesh == trip.load.mesh
    # The gradient of a bias before a softmax or a normalisation is nothing but rounding noise,
    # which Adam scales up to whole steps. Its moments and averages have its shape.
    bias_shapes = set()
    for key, shapes in uninterrupted.items():
        if key.endswith("bias"):
            bias_shapes |= shapes

    for key in keys:
        expected_shapes = uninterrupted.get(key, set())
        resumed_shapes = resumed.get(key, set())
        parts = drifts.get(key, {}).values()
        gap = math.sqrt(sum(part.gap_squared for part in parts))
        size = math.sqrt(sum(part.size_squared for part in parts))
        elements = sum(part.elements for part in parts)
        # A key that only the destination was built with has a finding of its own.
        shape_changed = not resumed_shapes <= expected_shapes and key not in never_saved
        if not resumed_shapes or shape_changed:
            gap = math.inf
        allowed = tolerance.atol * math.sqrt(elements) + tolerance.rtol * size
        may_be_bias = expected_shapes <= bias_shapes and gap < math.inf
        may_be_rounding = gap <= _ROUNDING_ALLOWANCE * allowed or may_be_bias

        if key in ignored:
            status = "ignored"
        elif gap <= allowed:
            empty = all(0 in (shape or ()) for shape in resumed_shapes)
            status = "close" if parts or empty else "not-compared"
        elif may_be_rounding and not repeatable:
            status = "rounding"
        else:
            status = "differs"
        yield _FinalRow(key, _relative(gap, size), status)


def _relative(gap: float, size: float) -> float:
    if size:
        return gap / size
    return math.inf if gap else 0.0


def _final_findings(rows: list[_FinalRow]) -> Iterator[Finding]:
    wrong = [row for row in rows if row.status == "differs"]
    wrong.sort(key=lambda row: -row.difference)
    if not wrong:
        return
    key, difference, _ = wrong[0]
    amount = f" by up to {difference:.2g} of its size" if difference < math.inf else ""
    message = (
        f"The losses agree, but at the end of the two runs the state differs{amount}, in "
        f"{counted(len(wrong), 'key')}: {some([row.key for row in wrong], 3)}."
    )
    fix = (
        "What updates these keys depends on state that build does not return (a counter, a "
        "scheduler, an RNG) or on the mesh: save it too. Pass ignore= for a key that may differ, "
        "such as a timer, and raise rtol for low precision."
    )
    yield CODES.finding("state-diverges", message, fix, key)


def _mean_losses(results: RankResults) -> list[float | None]:
    """Each step's mean over the ranks that have a loss, which in a pipeline is the last stage."""
    means = []
    for losses in zip(*(result.losses for result in results.values()), strict=False):
        known = [loss for loss in losses if loss is not None]
        means.append(sum(known) / len(known) if known else None)
    return means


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
