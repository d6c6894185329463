"""The rules that need only one checkpoint: values that no training state can hold."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from dcp_inspect.findings import Severity
from dcp_inspect.soundness.kinds import Kind, is_adapter, is_learning_rate, kind_of_number
from dcp_inspect.soundness.measures import ShardMeasures, TensorMeasures
from dcp_inspect.soundness.sightings import Sighting, place
from dcp_inspect.soundness.state import Past, State
from dcp_inspect.wording import counted, quoted

# The largest weights of real models are in the thousands. A second moment is a square.
_HUGE = {Kind.WEIGHT: 1e8, Kind.AVERAGE: 1e8, Kind.FIRST_MOMENT: 1e9, Kind.SECOND_MOMENT: 1e18}
_WIDE_RANGE = ("float32", "float64", "bfloat16")
_LEAST_WITH_A_SQUARE = 1e-12  # a smaller gradient's square may round to zero
_EPSILON = 1e-5  # a norm layer adds this to a variance, which absorbs its rounding
_FEW_TENSORS = 3


def impossible_values(state: State, past: Past) -> Iterator[Sighting]:
    """`past` may be empty. It only helps to tell a mask from a buffer that overflowed."""
    yield from _nan(state)
    yield from _settings(state)
    yield from _inf(state, past)
    yield from _empty_weights(state, past)
    yield from _huge(state)
    yield from _negative_moments(state)
    yield from _negative_variances(state)
    yield from _first_moment_alone(state)
    yield from _only_zeros(state)
    if not past.states:
        yield from _trained_to_zeros(state)


def _nan(state: State) -> Iterator[Sighting]:
    for key, tensor, whole in state.measured(*Kind):
        if whole.nan:
            kind = state.kinds[key]
            # A mask may be infinite, but a NaN in it would spread through the model.
            severity: Severity = "warning" if kind is Kind.OTHER else "error"
            yield _not_finite(severity, key, tensor, "NaN", whole.nan)


def _inf(state: State, past: Past) -> Iterator[Sighting]:
    for key, tensor, whole in state.measured(*Kind):
        if whole.inf and not whole.nan:
            severity = _severity_of_inf(state, past, key, whole)
            if severity is not None:
                yield _not_finite(severity, key, tensor, "Inf", whole.inf)


def _severity_of_inf(state: State, past: Past, key: str, whole: ShardMeasures) -> Severity | None:
    """None for a mask, which may be known by its name, its values or its past."""
    kind, tensor = state.kinds[key], state.tensors[key]
    if kind is Kind.MASK:
        return None
    if kind is Kind.SETTING:
        return "error" if is_learning_rate(key) else None
    if key in state.slots or key in state.trained:
        return "warning" if kind is Kind.OTHER else "error"
    if key.endswith(("weight", "running_mean", "running_var")) and kind is not Kind.OTHER:
        return "error"
    if whole.max_abs == 0 and whole.inf < tensor.numel and len(tensor.shape) > 1:
        return None  # only zeros and infinities
    if kind is Kind.OTHER:
        return "warning"
    # A bias for attention has finite values too, and is infinite above its diagonal.
    may_be_a_mask = len(tensor.shape) > 1 and tensor.numel / 4 <= whole.inf < tensor.numel
    if kind is not Kind.BUFFER and not may_be_a_mask:
        return "error"
    earlier = past.last(key, tensor)
    return "error" if earlier is not None and tensor.numel > 1 else "warning"


def _not_finite(
    severity: Severity, key: str, tensor: TensorMeasures, what: str, count: int
) -> Sighting:
    hit = [shard for shard in tensor.by_box.values() if not shard.is_finite]
    first = min(hit, key=lambda shard: shard.first_not_finite or shard.offsets)
    message = f"{quoted(key)} has {count:,} {what}"
    if first.first_not_finite:
        message += f", the first at {list(first.first_not_finite)}"
    if first.rank is not None:
        message += f", written by rank {first.rank}"
    return Sighting(severity, f"{what.lower()}-values", key, message + ".", first, hit)


def _settings(state: State) -> Iterator[Sighting]:
    for key, value in state.measures.numbers.items():
        if math.isfinite(value) or kind_of_number(key) is Kind.OTHER:
            continue
        if math.isnan(value):
            yield Sighting("error", "nan-values", key, f"{quoted(key)} is NaN.")
        elif is_learning_rate(key):  # other settings may be infinite, as a bound is
            yield Sighting("error", "inf-values", key, f"{quoted(key)} is infinite.")


def _empty_weights(state: State, past: Past) -> Iterator[Sighting]:
    """`check` knows the placeholders of ZeRO-3 and FSDP by themselves. Others need a past."""
    weights = [key for key, kind in state.kinds.items() if kind is Kind.WEIGHT]
    empty = [key for key in weights if not state.tensors[key].numel]
    for key in empty:
        for earlier in past.states:
            old = earlier.tensor_like(key)
            if old is not None and old.numel:
                message = (
                    f"{quoted(key)} has no elements, but had {old.numel:,} at {earlier.title}."
                )
                yield Sighting("error", "no-values", key, message)
                break


def _huge(state: State) -> Iterator[Sighting]:
    for key, tensor, whole in state.measured(*_HUGE):
        if whole.max_abs < _HUGE[state.kinds[key]]:
            continue
        is_surely_trained = key in state.trained or key in state.slots or key.endswith("weight")
        may_be_a_mask = whole.min == -whole.max_abs and not is_surely_trained
        if not may_be_a_mask:
            shard = max(tensor.by_box.values(), key=lambda one: one.max_abs)
            message = f"{place(key, tensor, shard)} holds a value of size {shard.max_abs:.3g}."
            huge = [one for one in tensor.by_box.values() if one.max_abs >= _HUGE[state.kinds[key]]]
            yield Sighting("error", "huge-values", key, message, shard, huge)


def _negative_moments(state: State) -> Iterator[Sighting]:
    for key, tensor, _ in state.measured(Kind.SECOND_MOMENT):
        shard = min(tensor.shards, key=lambda one: one.min)
        if shard.min < 0:
            message = (
                f"{place(key, tensor, shard)} is a second moment, but holds {shard.min:.3g}. "
                "The next step would take its root, and get NaN."
            )
            negative = [one for one in tensor.shards if one.min < 0]
            yield Sighting("error", "negative-moment", key, message, shard, negative)


def _negative_variances(state: State) -> Iterator[Sighting]:
    for key, tensor, whole in state.measured(Kind.BUFFER):
        if key.endswith("running_var") and whole.min < -_EPSILON:
            shard = min(tensor.shards, key=lambda one: one.min)
            message = f"{place(key, tensor, shard)} is a variance, but holds {shard.min:.3g}."
            yield Sighting("error", "negative-moment", key, message, shard)


def _first_moment_alone(state: State) -> Iterator[Sighting]:
    """Both of Adam's moments come from the same gradients, and the second fades more slowly."""
    for slots in state.slot_keys.values():
        if "exp_avg" not in slots or "exp_avg_sq" not in slots:
            continue
        key = slots["exp_avg_sq"]
        first, second = state.tensors[slots["exp_avg"]], state.tensors[key]
        if second.dtype not in _WIDE_RANGE or not first.is_floating:
            continue
        for box, shard in second.by_box.items():
            partner = first.by_box.get(box)
            if shard.is_zero and partner and partner.max_abs > _LEAST_WITH_A_SQUARE:
                message = (
                    f"{place(key, second, shard)} is all zeros, but its first moment is not. "
                    "The next steps would be far too large."
                )
                yield Sighting("error", "values-wiped", key, message, shard)
                break


def _only_zeros(state: State) -> Iterator[Sighting]:
    """Some weights start as zeros, but not all of a model's, nor all that one rank holds."""
    held, zero = Counter[int | None](), Counter[int | None]()
    examples: dict[int | None, tuple[str, ShardMeasures]] = {}
    measured = [one for one in state.measured(Kind.WEIGHT) if not is_adapter(one[0])]
    for key, tensor, whole in measured:
        for shard in tensor.by_box.values():
            if shard.is_zero and whole.is_zero:
                continue  # says nothing about one rank
            held[shard.rank] += 1
            if shard.is_zero:
                zero[shard.rank] += 1
                examples.setdefault(shard.rank, (key, shard))
    declared = sum(kind is Kind.WEIGHT and not is_adapter(key) for key, kind in state.kinds.items())
    matrices = sum(len(tensor.shape) > 1 for _, tensor, _ in measured)
    if not held and matrices > 1 and len(measured) == declared:
        message = f"All {len(measured):,} weights are zeros."
        yield Sighting("error", "values-wiped", measured[0][0], message)
    for rank, (key, shard) in examples.items():
        if rank is not None and zero[rank] == held[rank] >= _FEW_TENSORS:
            message = (
                f"Rank {rank}'s part of every weight is zeros ({counted(zero[rank], 'shard')}), "
                "unlike the parts of other ranks."
            )
            yield Sighting("error", "values-wiped", key, message, shard)


def _trained_to_zeros(state: State) -> Iterator[Sighting]:
    """With no earlier step, it may also have started from zero and had a learning rate of 0."""
    if not any(state.settings("lr")):
        return
    for key, tensor, whole in state.measured(Kind.WEIGHT):
        if not whole.is_zero or len(tensor.shape) < 2 or key not in state.trained:
            continue
        moments = [state.tensors[moment].whole for moment in state.first_moments_of(key)]
        has_gradients = any(moment and moment.max_abs for moment in moments)
        if has_gradients and (state.count_of(key) or 0) > 1:
            message = f"{quoted(key)} is all zeros, though its optimizer has had gradients for it."
            yield Sighting("warning", "values-wiped", key, message, whole)
