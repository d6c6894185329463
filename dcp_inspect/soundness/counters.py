"""The rules on counting: an optimizer's counters stay together, and the stored step goes forward.

A counter may lag for good reasons: its layer was frozen, or is an expert that got no tokens. It may
also start again, and it may count in other units than the folder's name. Only what none of these
can explain is an error.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from dcp_inspect.findings import Severity
from dcp_inspect.soundness.kinds import MOMENTS, Kind, is_expert
from dcp_inspect.soundness.sightings import Sighting
from dcp_inspect.soundness.state import Parameter, Past, State, is_same
from dcp_inspect.wording import quoted

_STORED_STEP = re.compile(
    r"(^|[.:])_?((global|train|training|current|completed|num|optimizer)_)?"
    r"(steps?|it|itr|iter|iteration|iter_num|updates)$"
)
_OWN_CLOCK = re.compile(r"sched|loader|sampler|dataset|args|config|cfg|param|best|val|metric|log")
_COUNTER_IN_SIDE_FILE = re.compile(r":(.*\.)?state\..+\.step$")
_EPOCH = re.compile(r"(^|[.:])_?(current_)?epochs?$")
_RAN_AHEAD = "The save ran while the optimizer took its next step, or mixes two saves."
_LEAST_INTERVAL = 5  # steps, for "one more than the folders' names say" to be no chance


class Count(NamedTuple):
    parameter: Parameter
    key: str
    before: float
    now: float

    @property
    def advance(self) -> float:
        return self.now - self.before


def disagreeing_counters(state: State, past: Past) -> Iterator[Sighting]:
    earlier = next((one for one in past.states if one.counters), None)
    if earlier is None:
        past.wanted.update(state.counter_keys.values())
    by_optimizer: dict[str, list[Count]] = {}
    for parameter, now in state.counters.items():
        before = 0.0 if earlier is None else earlier.counters.get(parameter)
        if before is not None:
            count = Count(parameter, state.counter_keys[parameter], before, now)
            by_optimizer.setdefault(parameter[0], []).append(count)
    for counts in by_optimizer.values():
        # Only those that have taken every step so far can be expected to stay together.
        usual = _usual_count([count.before for count in counts if not is_expert(count.key)] or [0])
        agreed = [count for count in counts if count.before == usual]
        if len({count.now for count in agreed}) > 1:
            yield from _judge_group(state, earlier, agreed)
        if earlier is not None:
            yield from _raced_again(state, past, counts)
    if earlier is not None:
        yield from _differing_copies(state, earlier)


def _usual_count(values: list[float]) -> float:
    """The highest value, or the one below it if more have that: that step may have raced."""
    highest = max(values)
    return max((highest, highest - 1), key=values.count)


def _judge_group(state: State, earlier: State | None, counts: list[Count]) -> Iterator[Sighting]:
    highest = max(count.now for count in counts)
    leading = [count for count in counts if count.now == highest]
    lagging = [count for count in counts if count.now < highest]

    sighting = partial(_disagreement, state, earlier)
    on_time = _on_time_while_others_ran_ahead(state, earlier, counts)
    if on_time is not None:
        yield sighting("error", leading, on_time, _RAN_AHEAD)
        return
    if earlier is not None:
        left_behind = [one for one in lagging if _is_left_behind(state, earlier, one, leading[0])]
        if left_behind:
            cause = "Neither a reset nor freezing explains that, so the save mixes two steps."
            yield sighting("error", left_behind, leading[0], cause)
            return
    dense = [count for count in lagging if not _may_be_an_expert(state, count)]
    one_short = [count for count in dense if count.now == highest - 1 and count.advance != 0]
    # Layers that were frozen stopped together. Where they stop at any time, one short is chance.
    stopped = {count.now for count in dense} - {highest - 1}
    if one_short and len(stopped) <= 1:
        running = [count for count in counts if count.now >= highest - 1]
        if earlier is None or _looks_frozen(state, running, one_short):
            cause = "Unless some layers sat out one step, the save raced with optimizer.step()."
            yield sighting("warning", one_short, leading[0], cause)
        else:
            yield sighting("error", one_short, leading[0], "The save raced with optimizer.step().")


def _disagreement(
    state: State,
    earlier: State | None,
    severity: Severity,
    odd: list[Count],
    other: Count,
    cause: str,
) -> Sighting:
    past = "" if earlier is None else f" At {earlier.title} both were {other.before:,.10g}."
    alike = f" (one of {len(odd):,} such counters)" if len(odd) > 1 else ""
    message = (
        f"{quoted(odd[0].key)} is {odd[0].now:,.10g}{alike}, but {quoted(other.key)} is "
        f"{other.now:,.10g}.{past} {cause}"
    )
    tensor = state.tensors.get(odd[0].key)
    shard = tensor.shards[0] if tensor else None
    return Sighting(severity, "counters-disagree", odd[0].key, message, shard)


def _raced_again(state: State, past: Past, counts: list[Count]) -> Iterator[Sighting]:
    """A job that races does so at most saves, and then the step before is no measure."""
    dense = [count for count in counts if not _may_be_an_expert(state, count)]
    highest = max((count.now for count in dense), default=0)
    # Folders count from 0 or from 1, and a race adds one to that.
    if state.step.number is None or highest - state.step.number not in (1, 2):
        return
    running = [count for count in dense if count.now >= highest - 1]
    lagging = [count for count in running if count.now < highest]
    if not lagging or len({count.before for count in running}) == 1:
        return
    agreed_at, start = None, 0.0
    for earlier in past.states:
        values = {earlier.counters.get(count.parameter) for count in running}
        if len(values) == 1 and None not in values:
            agreed_at, start = earlier, earlier.counters[running[0].parameter]
            break
    else:
        past.wanted.update(count.key for count in running)
        kept_their_distance = len({count.advance for count in running}) == 1
        if kept_their_distance and _looks_frozen(state, running, lagging):
            return  # some layers may have joined one step late
    running = [count._replace(before=start) for count in running]
    on_time = _on_time_while_others_ran_ahead(state, agreed_at, running)
    if on_time is not None:
        leading = [count for count in running if count.now == highest]
        yield _disagreement(state, agreed_at, "error", leading, on_time, _RAN_AHEAD)


def _on_time_while_others_ran_ahead(
    state: State, earlier: State | None, counts: list[Count]
) -> Count | None:
    """A counter that kept pace with the folders' names, if another took more steps than passed."""
    if earlier is None:
        earlier_number = 0
        passed = None if state.step.counts_epochs else state.step.number
    else:
        earlier_number = earlier.step.number or 0
        passed = state.steps_since(earlier)
    if passed is None:
        return None
    furthest = max(count.advance for count in counts)
    before = counts[0].before  # all of them agreed then
    counts_as_folders_do = earlier is not None and before == earlier_number > 0
    # With gradient accumulation, a folder's name may count several steps for each of the counter.
    in_its_own_units = passed * before / earlier_number if earlier_number else passed
    for due in (passed, in_its_own_units):
        is_one_ahead = furthest == due + 1 and due >= _LEAST_INTERVAL
        if is_one_ahead or (furthest > due and counts_as_folders_do):
            for count in counts:
                if count.advance == due and not _may_be_an_expert(state, count):
                    return count
    return None


def _is_left_behind(state: State, earlier: State, count: Count, leader: Count) -> bool:
    """It went back, or stood still while its moments changed."""
    may_have_been_reset = count.now <= leader.advance or leader.advance <= 0
    if may_have_been_reset or count.advance > 0:
        return False
    if count.advance < 0:
        return True
    for key in state.slot_keys.get(count.parameter, {}).values():
        now, old = state.tensors[key].whole, earlier.tensor_like(key)
        if state.kinds[key] not in MOMENTS or now is None or old is None or old.whole is None:
            continue
        # Casting and pruning change moments too, but never make them larger.
        if not is_same(now, old.whole) and now.norm > 1.01 * old.whole.norm > 0:
            return not _weight_stood_still(state, earlier, count, now.sizes)
    return False


def _weight_stood_still(state: State, earlier: State, count: Count, shape: tuple[int, ...]) -> bool:
    """Then the layer is frozen, and it is the earlier step that had the wrong moments."""
    named = state.weight_of.get(count.parameter)
    for key, tensor, whole in state.measured(Kind.WEIGHT):
        may_be_its_weight = key == named if named else tensor.shape == shape
        old = earlier.tensor_like(key) if may_be_its_weight else None
        if old is not None and old.whole is not None and is_same(whole, old.whole):
            return True
    return False


def _may_be_an_expert(state: State, count: Count) -> bool:
    if count.parameter[1].isdecimal():
        keys = state.slot_keys.get(count.parameter, {}).values()
        shapes = {state.tensors[key].shape for key in keys if state.kinds[key] is Kind.FIRST_MOMENT}
        return bool(shapes & state.expert_shapes if shapes else state.expert_shapes)
    return is_expert(count.key)


def _looks_frozen(state: State, counts: list[Count], lagging: list[Count]) -> bool:
    """People freeze whole layers: a few, some in a row, or the same ones in every block."""
    behind = {count.key for count in lagging}
    layers = _layers(state, counts)
    frozen = {layers[key] for key in behind}
    running = {layer for key, layer in layers.items() if key not in behind}
    if frozen & running:
        return False
    positions = [at for at, count in enumerate(counts) if count.key in behind]
    is_one_run = positions[-1] - positions[0] + 1 == len(positions)
    is_in_every_block = _without_numbers(frozen).isdisjoint(_without_numbers(running))
    return is_one_run or is_in_every_block or 3 * len(lagging) < len(counts)


def _without_numbers(layers: set[str]) -> set[str]:
    return {re.sub(r"\d+", "", layer) for layer in layers}


def _layers(state: State, counts: list[Count]) -> dict[str, str]:
    """By the counters' keys. Of numbered parameters, a bias is known by following its matrix."""
    layers = {}
    layer, shape_before = "", tuple[int, ...]()
    for count in counts:
        name = count.parameter[1]
        keys = state.slot_keys.get(count.parameter, {}).values()
        moments = [key for key in keys if state.kinds[key] is Kind.FIRST_MOMENT]
        shape = state.tensors[moments[0]].shape if moments else ()
        is_its_bias = name.isdecimal() and len(shape_before) > 1 and shape == shape_before[:1]
        if not is_its_bias:
            layer = name.rpartition(".")[0] or name
        layers[count.key], shape_before = layer, shape
    return layers


def _differing_copies(state: State, earlier: State) -> Iterator[Sighting]:
    """Where each rank stores its own copy of a counter."""
    for key in state.counter_keys.values():
        now, old = state.tensors.get(key), earlier.tensor_like(key)
        if now is None or old is None or len(old.shards) < 2 or is_expert(key):
            continue
        values = sorted({shard.min for shard in now.shards})
        if len(values) > 1 and len({shard.min for shard in old.shards}) == 1:
            message = (
                f"The ranks' copies of {quoted(key)} run from {values[0]:,.10g} to "
                f"{values[-1]:,.10g}. At {earlier.title} they agreed."
            )
            lowest = min(now.shards, key=lambda shard: shard.min)
            yield Sighting("error", "counters-disagree", key, message, lowest)


def misplaced_step(state: State, past: Past) -> Iterator[Sighting]:
    """Whether what is stored inside went forward as the folder's name did."""
    number = state.step.number
    if number is None:
        return
    lower = [one for one in past.states if (one.step.number or 0) < number]
    stored = _stored_steps(state)
    agrees = any(_is_near(value, number) for value in stored.values())
    for key, value in stored.items():
        history = [(one, one.scalars[key]) for one in lower if key in one.scalars]
        if _is_near(value, number):
            continue
        if not history:
            past.wanted.add(key)
            continue
        last, last_value = history[0]
        named_it = [one for one, old in history if old > 1 and _is_near(old, one.step.number)]
        if value > last_value:
            if last in named_it:
                is_copy = not agrees and value in _numbers_between(past, last)
                yield _mismatch("error" if is_copy else "warning", state, key, last)
            continue
        if _is_new_epoch(state, last):
            continue
        values = [old for _, old in history]
        is_repeated = value in values and max(values) > min(values)
        if named_it or is_repeated:
            yield _mismatch("warning" if agrees else "error", state, key, last)
        elif value > 1:
            past.wanted.add(key)  # it may be a constant, or count in other units
    if not stored:
        yield from _rewound_optimizer(state, past)
    yield from _optimizer_of_a_lost_step(state, past)


def _numbers_between(past: Past, last: State) -> list[int | None]:
    """Of the steps after `last`, which had nothing to compare with since they are damaged."""
    return [one.step.number for one in past.states[: past.states.index(last)]]


def _stored_steps(state: State) -> dict[str, float]:
    counters = set(state.counter_keys.values())
    found = {}
    for key, value in state.scalars.items():
        is_step = _STORED_STEP.search(key) and not _OWN_CLOCK.search(key)
        is_counter = key in counters or _COUNTER_IN_SIDE_FILE.search(key)
        if is_step and not is_counter and math.isfinite(value):
            found[key] = value
    return found


def _is_near(value: float, number: int | None) -> bool:
    """Trainers differ in whether they count from 0 or from 1."""
    return number is not None and abs(value - number) <= 1


def _is_new_epoch(state: State, earlier: State) -> bool:
    for key, value in state.scalars.items():
        if _EPOCH.search(key) and value // 1 > earlier.scalars.get(key, math.inf):
            return True
    return False


def _mismatch(severity: Severity, state: State, key: str, last: State) -> Sighting:
    message = (
        f"The folder's name says step {state.step.number}, but {quoted(key)} is "
        f"{state.scalars[key]:,.10g}. At {last.title} it was {last.scalars[key]:,.10g}."
    )
    return Sighting(severity, "step-mismatch", key, message)


def _rewound_optimizer(state: State, past: Past) -> Iterator[Sighting]:
    """With no stored step, the counters stand in. After a reset they could not be this high."""
    earlier = next((one for one in past.states if one.counters), None)
    passed = state.steps_since(earlier) if earlier else None
    if earlier is None or passed is None or not state.counters:
        return
    parameter = max(state.counters, key=state.counters.__getitem__)
    key, now = state.counter_keys[parameter], state.counters[parameter]
    before = earlier.scalars.get(key)
    if before is not None and _is_near(before, earlier.step.number) and passed + 1 < now < before:
        yield _mismatch("error", state, key, earlier)


def _optimizer_of_a_lost_step(state: State, past: Past) -> Iterator[Sighting]:
    """Its moments cannot be compared with those of a damaged step, but its counters name it."""
    earlier = next((one for one in past.states if one.counters), None)
    if earlier is None or not state.counters:
        return
    parameter = max(state.counters, key=state.counters.__getitem__)
    key, now = state.counter_keys[parameter], state.counters[parameter]
    went_with_names = earlier.scalars.get(key) == earlier.step.number
    # A reset, or a few skipped steps, can leave a lower count too.
    is_beyond_a_reset = now > (state.steps_since(earlier) or math.inf)
    is_far_behind = now + _LEAST_INTERVAL <= (state.step.number or 0)
    if (
        went_with_names
        and is_beyond_a_reset
        and is_far_behind
        and now in _numbers_between(past, earlier)
    ):
        message = (
            f"{quoted(key)} is {now:,.10g}, so the optimizer is that of an earlier save. "
            f"At {earlier.title} it equalled the folder's name."
        )
        yield Sighting("error", "optimizer-stale", key, message)
