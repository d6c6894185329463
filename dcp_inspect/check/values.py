"""The measures of a checkpoint that a deep check has read, for `check` and `scan` to judge."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import replace

from dcp_inspect import mention
from dcp_inspect.check.diagnosis import Diagnosis
from dcp_inspect.compare import measuring
from dcp_inspect.compare.plain_numbers import plain_numbers
from dcp_inspect.compare.recorded import recorded_shards
from dcp_inspect.findings import Aspect, Outcome
from dcp_inspect.soundness.judge import judge_checkpoint
from dcp_inspect.soundness.measures import Measures
from dcp_inspect.values.reader import Reader


def measures_after(
    diagnosis: Diagnosis, executor: Executor | None, recorded: measuring.Shards | None = None
) -> Measures:
    """Most shards were measured as their bytes passed. The other intact tensors are read here.

    `recorded` is what `recorded_shards` gives, if the caller has that already.
    """
    reader = diagnosis.reader
    index, lost = reader.index, diagnosis.lost_keys()
    shards = measuring.of_rows(index, diagnosis.measured_rows)
    shards = {key: own for key, own in shards.items() if key not in lost}
    if not diagnosis.measured_rows:  # a quick check
        recorded = recorded or recorded_shards(reader)
        shards = {key: list(own) for key, own in recorded.items() if key not in lost}
    rest = [key for key in index.tensors if key not in shards and key not in lost]
    shards |= measuring.measure_tensors(reader, rest, executor)
    return with_numbers(reader, measuring.with_shards(measuring.declared(index), shards), executor)


def with_numbers(reader: Reader, measures: Measures, executor: Executor | None) -> Measures:
    side_files = () if reader.index.dialect.shares_folder else reader.side_files()
    numbers, _ = plain_numbers(reader, side_files, executor)
    return replace(measures, numbers=numbers)


def with_values_judged(diagnosis: Diagnosis, executor: Executor | None) -> Outcome:
    """The outcome of a deep check, with what its values show about training from it."""
    outcome = diagnosis.outcome
    findings = judge_checkpoint(measures_after(diagnosis, executor))
    if any(finding.code == "steps-disagree" for finding in outcome.findings):
        # That says the same of the counters, and also names the files.
        findings = [finding for finding in findings if finding.code != "counters-disagree"]
    judged = Aspect("values", "that weights and optimizer state hold possible values")
    unjudged = Aspect(
        "earlier-steps",
        f"what only the steps before can show ({mention.call('scan')} compares them)",
    )
    not_checked = [aspect for aspect in outcome.not_checked if aspect.id != "values"]
    return replace(
        outcome,
        findings=(*outcome.findings, *findings),
        checked=(*outcome.checked, judged),
        not_checked=(*not_checked, unjudged),
    )
