"""Compares a resumed run with the run that was never interrupted."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from dcp_inspect.display.frames import rows_frame
from dcp_inspect.display.page import Table
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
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
)
from dcp_inspect.live.trips.roundtrip import RoundTripReport, as_dicts
from dcp_inspect.live.trips.runner import run_trips
from dcp_inspect.wording import counted

_LOSSES = {
    "step": "int64",
    "uninterrupted": "float64",
    "resumed": "float64",
    "difference": "float64",
    "close": "bool",
}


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
    """Train, save and train on; then resume on the other mesh, and compare the later losses.

        report = di.check_resume(build, step, save_mesh=4, load_mesh=2)

    Args:
        step: `step(state, mesh, number)` trains what `build` returned for one step, and returns
            the loss, or None on a rank that has none. Losses are averaged over ranks, so the
            global batch must not depend on the mesh.
        steps_before, steps_after: Steps before the save, and at least two after it.
        rtol, atol: How far the runs may differ. Raise them for low precision.

    The other arguments are those of `roundtrip`.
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
    return ResumeReport(run_trips([save], [load], path, settings)[0], steps_before, rtol, atol)


class ResumeReport(RoundTripReport):
    """What `check_resume` returns: the report of a round trip, with `losses`."""

    def __init__(self, trip: Trip, first_step: int, rtol: float, atol: float) -> None:
        super().__init__(trip)
        pairs = zip(_mean_losses(trip.saved), _mean_losses(trip.loaded), strict=False)
        self._losses = rows = [
            LossRow(step, old, new, new - old, abs(new - old) <= atol + rtol * abs(old) < math.inf)
            for step, (old, new) in enumerate(pairs, first_step)
            if old is not None and new is not None
        ]
        old = replace(self._outcome, title=self._outcome.title.replace("round trip", "resume", 1))
        if any(result.losses for result in trip.loaded.values()):
            text = f"the losses of {counted(len(rows), 'later step')}, with rtol={rtol:g}"
            findings = (*old.findings, *_loss_findings(rows, old.ok))
            checked = (*old.checked, Aspect("losses", text))
            self._outcome = replace(old, findings=findings, checked=checked)
        else:
            not_checked = (*old.not_checked, Aspect("losses", "the losses"))
            self._outcome = replace(old, not_checked=not_checked)

    @property
    def losses(self) -> pd.DataFrame:
        """One row for each step after the save: step, uninterrupted, resumed, difference, close."""
        return rows_frame(_LOSSES, self._losses)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"losses": as_dicts(_LOSSES, self._losses)}

    def _tables(self) -> list[Table]:
        rows = [(row.step, row.uninterrupted, row.resumed, row.close) for row in self._losses]
        return (
            [Table("Losses", ("step", "uninterrupted", "resumed", "close"), rows)] if rows else []
        )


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
