"""Where soundness is decided. Every feature that calls a step sound or unsound asks here.

`judge_checkpoint` applies the rules that one checkpoint can answer. `judge_step` applies all, to a
step and the steps before it. Neither reads anything: a key that was not measured is not judged.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from dcp_inspect.findings import Finding
from dcp_inspect.soundness import completeness
from dcp_inspect.soundness.counters import disagreeing_counters, misplaced_step
from dcp_inspect.soundness.impossible import impossible_values
from dcp_inspect.soundness.jumps import jumps, weight_falls
from dcp_inspect.soundness.kinds import MOMENTS, Kind
from dcp_inspect.soundness.measures import Measures, StepMeasures
from dcp_inspect.soundness.movement import TrainedWeights, stale_moments, stale_weights
from dcp_inspect.soundness.sightings import Sighting, summarised
from dcp_inspect.soundness.state import Past, State
from dcp_inspect.soundness.wipes import wipes
from dcp_inspect.wording import quoted

_EXPORT = re.compile(r"(?<![a-z])(hf|huggingface|export|consolidated|converted|best)", re.I)

STEPS_FOR_CONTENTS = 3
"""A step must hold what this many steps before it held. Their keys and shapes are enough."""
MOST_STEPS_BACK = 8
"""How far back the values of a key in `Verdict.wanted` are worth looking for."""


class Verdict(NamedTuple):
    """`findings` and `wanted` go by the step's parts.

    `wanted` has the keys that an older step would tell more about: they could not be read in the
    steps that were given, or a jump is still to be confirmed. Measure just those in the next older
    step and judge again. If there is none, the findings stand.
    """

    findings: dict[str, list[Finding]]
    wanted: dict[str, set[str]]

    @property
    def errors(self) -> list[Finding]:
        found = chain.from_iterable(self.findings.values())
        return [finding for finding in found if finding.severity == "error"]


def judge_checkpoint(measures: Measures) -> list[Finding]:
    """What one checkpoint shows, with one finding for each code."""
    return summarised(sightings_in(measures))


def judge_each_key(measures: Measures) -> dict[str, list[Finding]]:
    """The same, but with findings for each key that has any."""
    found: dict[str, list[Finding]] = {}
    for sighting in sightings_in(measures):
        if sighting.key is not None:
            found.setdefault(sighting.key, []).append(sighting.finding())
    return found


def sightings_in(measures: Measures) -> list[Sighting]:
    """The same as the rules give it, with the shards to blame."""
    state, past = State(StepMeasures("", None, {"": measures}), ""), Past([])
    return [*impossible_values(state, past), *disagreeing_counters(state, past)]


def judge_step(step: StepMeasures, earlier: Sequence[StepMeasures]) -> Verdict:
    """`earlier` has the steps before it that could be opened, newest first, sound or not.

    The first should be measured in full. Of the others, keys and shapes are enough until the
    verdict wants more.
    """
    states = _states_by_part(step, {})
    earlier_states = [_states_by_part(old_step, states) for old_step in earlier]
    pasts = {}
    for part in states:
        pasts[part] = Past([old_step[part] for old_step in earlier_states if part in old_step])
    weights = TrainedWeights([(states[part], pasts[part]) for part in states])
    sightings = {}
    for part, state in states.items():
        past = pasts[part]
        sightings[part] = [
            *impossible_values(state, past),
            *wipes(state, past),
            *jumps(state, past),
            *stale_moments(state, past, weights),
            *stale_weights(state, past),
            *disagreeing_counters(state, past),
            *misplaced_step(state, past),
            *completeness.missing_moments(state, past),
        ]
        sightings[part] += _vanished_copies(state, past, sightings[part])
    for part, sighting in _missing_parts(states, earlier_states[:STEPS_FOR_CONTENTS]):
        sightings[part].append(sighting)
        for name, state in states.items():  # a new optimizer would explain lost weights
            if not all(earlier.counters for earlier in pasts[name].states[:STEPS_FOR_CONTENTS]):
                pasts[name].wanted.update(state.counter_keys.values())
    return Verdict(
        {part: summarised(of_part) for part, of_part in sightings.items()},
        {part: past.wanted for part, past in pasts.items() if past.wanted},
    )


def _vanished_copies(state: State, past: Past, seen: Sequence[Sighting]) -> list[Sighting]:
    """Where ranks stored copies, each loads its own, so one that was wiped or shrank counts too."""
    trained = state.measured(Kind.WEIGHT, Kind.AVERAGE, *MOMENTS)
    keys = {key for key, tensor, _ in trained if tensor.has_unlike_copies}
    keys -= {sighting.key for sighting in seen if sighting.severity == "error"}
    if not keys:
        return []
    # The past is seen in the same way, since a rank's copy may always have been zeros.
    faint = state.by_faintest_copies()
    faint_past = Past([old.by_faintest_copies() for old in past.states])
    found = [*wipes(faint, faint_past), *weight_falls(faint, faint_past)]
    past.wanted |= faint_past.wanted & keys
    known = {(sighting.severity, sighting.code, sighting.key) for sighting in seen}
    return [
        sighting
        for sighting in found
        if sighting.key in keys and (sighting.severity, sighting.code, sighting.key) not in known
    ]


def _states_by_part(step: StepMeasures, like: dict[str, State]) -> dict[str, State]:
    return {part: State(step, part, like.get(part)) for part in step.parts}


def _missing_parts(
    states: dict[str, State], earlier: list[dict[str, State]]
) -> Iterator[tuple[str, Sighting]]:
    """The first loss that shows: in one part, of a whole part, or in the step as a whole."""
    if not states:
        return
    contents_of = completeness.contents_of
    due_from = partial(_contents_due, states)
    first_part = next(iter(states))  # which takes the findings about the whole step
    if len(states) > 1:
        for part, state in states.items():
            before = [due_from(old_step, [part]) for old_step in earlier if part in old_step]
            subject = quoted(part) if part else "This step"
            for sighting in completeness.missing_state(contents_of([state]), before, subject):
                yield part, sighting
                return
    for old_step in earlier:
        for part, old in old_step.items():
            # With as many parts as before, one was only renamed.
            is_gone = part and part not in states and len(states) < len(old_step)
            if is_gone and old.slot_keys and not _EXPORT.search(part):
                message = f"This step lacks {quoted(part)}, which {old.title} has."
                yield first_part, Sighting("error", "part-missing", None, message)
                return
    before = [due_from(old_step, list(old_step)) for old_step in earlier if old_step]
    now = contents_of(list(states.values()))
    for sighting in completeness.missing_state(now, before, "This step"):
        yield first_part, sighting


def _contents_due(
    states: dict[str, State], old_step: dict[str, State], parts: list[str]
) -> completeness.Contents:
    """Layers that are taken out of a model need a new optimizer. A save that lost some has none."""
    contents = completeness.contents_of([old_step[part] for part in parts])
    for part, state in states.items():
        old = old_step.get(part)
        has_fewer_parameters = old and 0 < len(state.slot_keys) < len(old.slot_keys)
        if old and has_fewer_parameters and state.has_new_optimizer(old):
            has_weights = bool(completeness.contents_of(list(states.values())).weights)
            return contents._replace(weights={}) if has_weights else contents
    return contents


def has_optimizer(step: StepMeasures) -> bool:
    """Keys and shapes are enough."""
    states = [State(step, part) for part in step.parts]
    return bool(states) and "optimizer" in completeness.contents_of(states).needed


def lack_of_optimizer(holder: str | None) -> Finding:
    """For a step that has none. `holder` names any other step of the run that has one."""
    if holder is None:
        message = "No optimizer state was recognised in any step, so a resume may start it anew."
        return Sighting("warning", "no-optimizer", None, message).finding()
    message = f"This step lacks the optimizer that {quoted(holder)} has."
    return Sighting("error", "part-missing", None, message).finding()
