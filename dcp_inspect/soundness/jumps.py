"""The rules on size: weights and moments do not change by orders of magnitude between two saves.

The bounds leave room for what healthy runs do: tensors that start from zero, warm-ups, gradient
spikes, and unused weights that decay. benchmarks/soundness measures both kinds of error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

from dcp_inspect.findings import Severity
from dcp_inspect.soundness.kinds import MOMENTS, Kind, is_adapter
from dcp_inspect.soundness.measures import ShardMeasures, TensorMeasures
from dcp_inspect.soundness.sightings import Sighting, place
from dcp_inspect.soundness.state import Earlier, Past, State, adapters_restarted

_GROSS, _UNUSUAL = 50, 10  # factors, for the root mean square of a weight
_GROSS_OUTLIER = 500  # for its largest value
_GROSS_GRADIENT, _UNUSUAL_GRADIENT = 200, 30  # for a first moment, or the root of a second
# A weight below these sizes may just have started from zero, so it counts as being that large.
_SMALL_WEIGHT, _SMALL_YOUNG_WEIGHT, _SMALL_SCALAR = 0.005, 0.05, 0.5
_SMALL_GRADIENT = 1e-6
_ORDINARY_WEIGHT = 2  # no jump that ends below this is gross
_RARE_WEIGHT = 100  # above this, a jump is also looked for further back
_FAINT_WEIGHT = 3e-3  # nor is a fall that ends above this root mean square
_RARE_MATRIX = 5e-4  # below this root mean square, a fall is also looked for further back
_FEW_VALUES, _LONG_VECTOR = 16, 2**16
_STEPS_TO_DECAY = 100
# With the usual betas, Adam's first moment is at most 7.3 times the root of its second.
_USUAL_ADAM_RATIO, _GROSS_ADAM_RATIO = 10, 50

Jump = tuple[ShardMeasures, float]
"""The shard that jumped, and the factor."""
JumpTest = Callable[[TensorMeasures, Earlier], Jump | None]


def jumps(state: State, past: Past) -> Iterator[Sighting]:
    for key, _, whole in state.measured(Kind.WEIGHT, Kind.AVERAGE):
        if whole.is_finite:
            yield from _weight_growth(state, past, key, whole)
    yield from weight_falls(state, past)
    largest_of = cache(_largest_moments)
    for key, _, whole in state.measured(*MOMENTS):
        if whole.is_finite:
            yield from _moment_growth(state, past, key, largest_of)
    yield from _adam_out_of_balance(state, past)


def weight_falls(state: State, past: Past) -> Iterator[Sighting]:
    restarted = adapters_restarted(state, past)
    for key, tensor, whole in state.measured(Kind.WEIGHT, Kind.AVERAGE):
        if whole.is_finite and not (restarted and is_adapter(key)):
            yield from _weight_fall(state, past, key, tensor)


def _confirmed(
    past: Past,
    key: str,
    tensor: TensorMeasures,
    test: JumpTest,
    look_further: bool = False,
    confirms: JumpTest | None = None,
) -> tuple[Jump, Earlier] | None:
    """A jump from the step before, unless that step is the odd one out.

    With `look_further`, it may also have happened some saves ago, and have lasted since.
    `confirms` is the test for the step before that one, if it is another.
    """
    earlier = past.of(key, tensor)
    later = tensor
    for at, before in enumerate(earlier):
        jump = test(tensor, before)
        if jump is not None and test(later, before) is not None:
            if at + 1 == len(earlier):
                past.wanted.add(key)
            elif (confirms or test)(tensor, earlier[at + 1]) is None:
                return None
            return jump, before
        if not look_further:
            return None
        later = before.tensor
    past.wanted.add(key)
    return None


def _sighting(
    severity: Severity, key: str, tensor: TensorMeasures, verb: str, found: tuple[Jump, Earlier]
) -> Sighting:
    (shard, factor), before = found
    times = f"{factor:,.0f}" if factor < 1e6 else f"{factor:.0e}"
    message = (
        f"{place(key, tensor, shard)} {verb} {times}-fold since {before.state.title}. Its largest "
        f"value is now {shard.max_abs:.3g}."
    )
    return Sighting(severity, "values-jumped", key, message, shard)


def _age_ratio(state: State, earlier: State, key: str) -> float:
    """How many times as long a tensor has been trained as it had been. 1 if that is unknown."""
    now, then = state.count_of(key), earlier.count_of(key)
    if now is None:
        now, then = state.step.number, earlier.step.number
        if now is None or then is None:
            return 1
    return max(1, now / then) if then else math.inf


def _factor(now: float, before: float) -> float:
    return now / before if before else math.inf


def _weight_growth(state: State, past: Past, key: str, whole: ShardMeasures) -> Iterator[Sighting]:
    tensor = state.tensors[key]
    if whole.max_abs < _ORDINARY_WEIGHT / _UNUSUAL:
        return

    def growth(now: TensorMeasures, before: Earlier, gross: bool = True) -> Jump | None:
        small = _SMALL_WEIGHT
        if now.numel < _FEW_VALUES:
            small = _SMALL_SCALAR
        elif before.whole.is_zero or _age_ratio(state, before.state, key) > 3:
            small = _SMALL_YOUNG_WEIGHT
        least = _GROSS if gross else _UNUSUAL
        for box, shard in now.by_box.items():
            old = before.tensor.by_box.get(box, before.whole)
            if gross and shard.max_abs < _ORDINARY_WEIGHT:
                continue
            bulk = shard.rms / max(old.rms, before.whole.rms, small)
            peak = shard.max_abs / max(old.max_abs, small)
            outlier = shard.max_abs / max(before.whole.max_abs, 4 * small)
            if (bulk >= least and peak >= least / 2) or outlier >= _GROSS_OUTLIER * least / _GROSS:
                return shard, _factor(shard.max_abs, old.max_abs or before.whole.max_abs or small)
        return None

    found = _confirmed(past, key, tensor, growth, look_further=_is_rarely_so_large(tensor))
    if found:
        yield _sighting("error", key, tensor, "grew", found)
        return
    found = _confirmed(past, key, tensor, lambda now, before: growth(now, before, gross=False))
    if found:
        yield _sighting("warning", key, tensor, "grew", found)


def _is_rarely_so_large(tensor: TensorMeasures) -> bool:
    """Only such weights are worth reading in older steps, for a jump that has lasted."""
    shards = tensor.by_box.values()
    if any(shard.max_abs > _RARE_WEIGHT for shard in shards):
        return True
    largest = max(shard.rms for shard in shards)
    if len(tensor.shape) < 2:
        return largest > _RARE_WEIGHT / 5
    return largest > _ORDINARY_WEIGHT or _has_unlike_shards(tensor)


def _is_rarely_so_small(key: str, tensor: TensorMeasures) -> bool:
    """The same for a fall. Biases and adapters start from zero, and many stay near it."""
    if is_adapter(key) or (len(tensor.shape) < 2 and not key.endswith("weight")):
        return False
    rare = _RARE_MATRIX if len(tensor.shape) > 1 else _FAINT_WEIGHT
    is_faint = any(0 < shard.rms < rare for shard in tensor.by_box.values())
    return is_faint or _has_unlike_shards(tensor)


def _has_unlike_shards(tensor: TensorMeasures) -> bool:
    sizes = [shard.rms for shard in tensor.by_box.values() if shard.rms]
    return bool(sizes) and max(sizes) >= _GROSS / 2 * min(sizes)


def _weight_fall(state: State, past: Past, key: str, tensor: TensorMeasures) -> Iterator[Sighting]:
    """Zeros are left to the rules on wiping."""
    if tensor.numel < _FEW_VALUES:
        return

    def fall(now: TensorMeasures, before: Earlier, least: float = _SMALL_WEIGHT / 5) -> Jump | None:
        for box, shard in now.by_box.items():
            # A flat buffer joins tensors of unlike sizes, so its whole is no measure for a part.
            is_comparable = (
                len(now.shape) > 1 or now.numel <= _LONG_VECTOR or shard.sizes == now.shape
            )
            old = before.tensor.by_box.get(box, before.whole if is_comparable else None)
            if old is None or shard.numel < _FEW_VALUES / 4 or not 0 < shard.rms < _FAINT_WEIGHT:
                continue
            if old.rms > least and old.max_abs >= _GROSS * shard.max_abs:
                return shard, old.max_abs / shard.max_abs
        return None

    # A weight that grows from zero was smaller still in the step that confirms its fall.
    confirms = partial(fall, least=0)
    found = _confirmed(past, key, tensor, fall, _is_rarely_so_small(key, tensor), confirms)
    if found:
        may_have_decayed = _may_have_decayed(state, found[1].state, key)
        yield _sighting("warning" if may_have_decayed else "error", key, tensor, "shrank", found)


def _may_have_decayed(state: State, earlier: State, key: str) -> bool:
    """Adam with an L2 penalty takes a weight that the loss ignores to nothing in 100 steps."""
    decays = state.settings("weight_decay")
    if decays and not any(decays):
        return False
    steps = state.steps_taken(earlier, key)
    if steps is not None and steps < _STEPS_TO_DECAY:
        return False
    # If the penalty was all of its gradient, the first moment has faded with the weight.
    moments = state.first_moments_of(key)
    for moment in moments:
        old = earlier.tensor_like(moment)
        if old is None or old.whole is None:
            return True
        for box, shard in state.tensors[moment].by_box.items():
            if _UNUSUAL * shard.max_abs <= old.by_box.get(box, old.whole).max_abs:
                return True
    return not moments


def _as_gradient(size: float, kind: Kind) -> float:
    return math.sqrt(size) if kind is Kind.SECOND_MOMENT else size


def _largest_moments(state: State) -> dict[tuple[str, str], float]:
    """By optimizer and slot, over all parameters."""
    largest: dict[tuple[str, str], float] = {}
    for key, _, whole in state.measured(*MOMENTS):
        optimizer, _, name = state.slots[key]
        largest[optimizer, name] = max(whole.max_abs, largest.get((optimizer, name), 0))
    return largest


def _moment_growth(
    state: State, past: Past, key: str, largest_of: Callable[[State], dict[tuple[str, str], float]]
) -> Iterator[Sighting]:
    """A moment fades when its layer is idle and then comes back, so it must also top the others."""
    tensor, kind, slot = state.tensors[key], state.kinds[key], state.slots[key]

    def growth(now: TensorMeasures, before: Earlier, least: float) -> Jump | None:
        shard = max(now.by_box.values(), key=lambda one: one.max_abs)
        size = _as_gradient(shard.max_abs, kind)
        own = max(_as_gradient(before.whole.max_abs, kind), _SMALL_GRADIENT)
        if size < least * own:
            return None
        largest = largest_of(before.state).get((slot.optimizer, slot.name), 0)
        if not largest or size < least / 40 * _as_gradient(largest, kind):
            return None
        # Behind a layer that starts from zero, gradients grow as fast as that layer does.
        head_start = max(1, _age_ratio(state, before.state, key) / 2) ** 2
        if size < least * own * min(head_start, 1e4):
            return None
        return shard, _factor(shard.max_abs, before.whole.max_abs or largest)

    bounds: dict[Severity, float] = {"error": _GROSS_GRADIENT, "warning": _UNUSUAL_GRADIENT}
    for severity, least in bounds.items():
        is_rare = severity == "error" and _as_gradient(_size(tensor), kind) > _RARE_WEIGHT

        def test(now: TensorMeasures, before: Earlier, least: float = least) -> Jump | None:
            return growth(now, before, least)

        found = _confirmed(past, key, tensor, test, look_further=is_rare)
        if found:
            yield _sighting(severity, key, tensor, "grew", found)
            return


def _size(tensor: TensorMeasures) -> float:
    return tensor.whole.max_abs if tensor.whole else 0


def _adam_ratios(state: State) -> Iterator[tuple[str, ShardMeasures, float]]:
    """For each shard of a first moment, its size against the root of the second moment's."""
    for slots in state.slot_keys.values():
        if "exp_avg" not in slots or "exp_avg_sq" not in slots:
            continue
        first, second = state.tensors[slots["exp_avg"]], state.tensors[slots["exp_avg_sq"]]
        if not first.is_floating or second.dtype not in ("float32", "float64", "bfloat16"):
            continue
        for box, shard in first.by_box.items():
            partner = second.by_box.get(box)
            if partner and partner.is_finite and partner.max_abs > 1e-30:
                yield slots["exp_avg"], shard, shard.max_abs / math.sqrt(partner.max_abs)


def _adam_out_of_balance(state: State, past: Past) -> Iterator[Sighting]:
    """Other optimizers borrow these names, so the past must show that this one is Adam."""
    odd = [one for one in _adam_ratios(state) if one[2] > _GROSS_ADAM_RATIO]
    if not odd:
        return
    for earlier in past.states:
        ratios = [ratio for _, _, ratio in _adam_ratios(earlier)]
        if ratios and max(ratios) < _USUAL_ADAM_RATIO:
            for key, shard, ratio in odd:
                message = (
                    f"{place(key, state.tensors[key], shard)} is {ratio:,.0f} times the root of "
                    f"its second moment, which Adam cannot reach. At {earlier.title} no first "
                    f"moment was above {max(ratios):.2g} times."
                )
                yield Sighting("error", "values-jumped", key, message, shard)
            return
    for key, _, _ in odd:
        past.wanted.update(state.slot_keys[state.slots[key][:2]].values())
