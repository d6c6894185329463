"""Fetch what `soundness` needs to judge a step of a run, and no more.

That is the measures of the step before, the keys and shapes of a few more, and single tensors of
older steps where a verdict asks for them. `scan` calls this after it has read a step. A caller that
measured the step in another way, as ranks do while they load it, passes its own measures.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from dcp_inspect.findings import Finding
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.runs.followed import exclusion
from dcp_inspect.runs.places import are_alike, file_sizes
from dcp_inspect.runs.steps import Run, Step
from dcp_inspect.soundness import judge
from dcp_inspect.soundness.codes import CODES as SOUNDNESS_CODES
from dcp_inspect.soundness.measures import StepMeasures

# The first of these codes among a checkpoint's errors gives its status.
_STATUSES = {
    "no-checkpoint": "unfinished",
    "metadata-missing": "unfinished",
    "metadata-unfinished": "unfinished",
    "unsupported": "unsupported",
    "nan-values": "nan",
    "inf-values": "inf",
    "part-missing": "incomplete",
}


def status_of(error: Finding) -> str:
    """The word for a checkpoint whose first error this is."""
    if error.code in _STATUSES:
        return _STATUSES[error.code]
    return "unsound" if error.code in SOUNDNESS_CODES else "damaged"


class Judge:
    """For the steps of one run. Keys in `exclude` count for nothing."""

    def __init__(self, run: Run, exclude: Keys = None) -> None:
        self._run = run
        self._is_excluded = exclusion(exclude)
        self._has_optimizer: dict[str, bool] = {}

    def findings(self, step: Step, measures: StepMeasures) -> dict[str, list[Finding]]:
        """By the names of the step's parts. Any error makes the step unsound."""
        measures = self.included(measures)
        older = self._run.before(step)
        earlier = list(islice(older, self._steps_to_open(step)))
        if earlier and not earlier[0].recall():
            earlier[0].verify()
        verdict = self._verdict(measures, earlier)
        # While the verdict is unsure of some keys, read just those in ever older steps.
        for depth in range(1, judge.MOST_STEPS_BACK):
            if not verdict.wanted:
                break
            if depth == len(earlier):
                earlier += islice(older, 1)
            if depth >= len(earlier):
                break  # the run has no older step
            earlier[depth].read_keys(verdict.wanted)
            verdict = self._verdict(measures, earlier)
        lack = self._lack_of_optimizer(step, measures)
        if lack is not None and not any(error.code == lack.code for error in verdict.errors):
            first_part = next(iter(verdict.findings))
            verdict.findings[first_part].append(lack)
        return verdict.findings

    def _steps_to_open(self, step: Step) -> int:
        """Steps with files like this one's hold no other keys, and opening them is slow."""
        is_one_folder = all(not place.part and not place.file for place in step.places)
        # Remote steps have been opened together.
        if self._run.root.reads_concurrently or not is_one_folder:
            return judge.STEPS_FOR_CONTENTS
        sizes = file_sizes(step.places)
        for other in islice(self._run.listed_before(step), judge.STEPS_FOR_CONTENTS):
            if not are_alike(sizes, file_sizes(other.places)):
                return judge.STEPS_FOR_CONTENTS
        return 1

    def included(self, measures: StepMeasures) -> StepMeasures:
        return without(measures, self._is_excluded)

    def _verdict(self, measures: StepMeasures, earlier: list[Step]) -> judge.Verdict:
        return judge.judge_step(measures, [self.included(one.measures()) for one in earlier])

    def _lack_of_optimizer(self, step: Step, measures: StepMeasures) -> Finding | None:
        """A run may save its optimizer only now and then, so every step is looked into."""
        if not measures.parts or judge.has_optimizer(measures):
            return None
        for other in self._run.beside(step):
            if other.name not in self._has_optimizer:
                was_open = other.is_open
                found = judge.has_optimizer(self.included(other.measures()))
                self._has_optimizer[other.name] = found
                if not was_open:
                    other.close()
            if self._has_optimizer[other.name]:
                return judge.lack_of_optimizer(other.name)
        return judge.lack_of_optimizer(None)


def without(measures: StepMeasures, is_excluded: Callable[[str], bool] | None) -> StepMeasures:
    if is_excluded is None:
        return measures
    kept = {name: part for name, part in measures.parts.items() if not (name and is_excluded(name))}
    return replace(measures, parts={name: part.without(is_excluded) for name, part in kept.items()})
