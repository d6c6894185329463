"""Compares a resumed run's losses with those of the run that was never interrupted."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.live.trips.records import Results, Training, Trip
from dcp_inspect.wording import counted


class LossRow(NamedTuple):
    step: int
    uninterrupted: float
    resumed: float
    difference: float
    close: bool


def _mean_losses(results: Results) -> list[float | None]:
    """Over the ranks that have a loss, which in a pipeline is the last stage."""
    steps = zip(*(result.losses for result in results.values()), strict=False)
    known = [[loss for loss in losses if loss is not None] for losses in steps]
    return [sum(losses) / len(losses) if losses else None for losses in known]


def loss_rows(trip: Trip, training: Training, rtol: float, atol: float) -> list[LossRow]:
    pairs = zip(_mean_losses(trip.saved), _mean_losses(trip.loaded), strict=False)
    return [
        LossRow(step, old, new, new - old, abs(new - old) <= atol + rtol * abs(old) < math.inf)
        for step, (old, new) in enumerate(pairs, training.before)
        if old is not None and new is not None
    ]


def with_losses(outcome: Outcome, trip: Trip, rows: list[LossRow], rtol: float) -> Outcome:
    title = outcome.title.replace("round trip", "resume", 1)
    if not any(result.losses for result in trip.loaded.values()):
        return replace(outcome, title=title, not_checked=(*outcome.not_checked, "the losses"))
    checked = f"the losses of {counted(len(rows), 'later step')}, with rtol={rtol:g}"
    findings = (*outcome.findings, *_loss_findings(rows, outcome.ok))
    return replace(outcome, title=title, findings=findings, checked=(*outcome.checked, checked))


def _loss_findings(rows: list[LossRow], state_is_right: bool) -> list[Finding]:
    if not rows:
        fix = "Return the loss from step on at least one rank."
        return [Finding("error", "no-loss", "step returned None on every rank.", fix)]
    bad = next((row for row in rows if not row.close), None)
    if bad is None:
        return []
    if not math.isfinite(bad.uninterrupted):
        message = f"The uninterrupted run's loss is {bad.uninterrupted} at step {bad.step}."
        return [Finding("error", "no-loss", message, "Use a step that trains stably.")]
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
    return [Finding("error", "loss-diverges", message, fix)]
