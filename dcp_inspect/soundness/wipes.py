"""The rules on zeros: weights and moments that had values do not lose them.

Pruning, an optimizer's reset, an adapter that starts anew and a moment that fades away also leave
zeros, so each of those is looked for before a step is rejected.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from dcp_inspect.findings import Severity
from dcp_inspect.soundness.kinds import MOMENTS, Kind, is_adapter, is_expert
from dcp_inspect.soundness.measures import ShardMeasures, TensorMeasures
from dcp_inspect.soundness.sightings import Sighting, place
from dcp_inspect.soundness.state import Earlier, Past, State, adapters_restarted

_FEW_VALUES = 4
_PRUNED_SHARE = 0.05
_FADED_WEIGHT = 1e-6
_FADED_MOMENT = 1e-30
_USUAL_DECAY = 0.9


class Wipe(NamedTuple):
    key: str
    shard: ShardMeasures  # or the whole tensor, if all of it is zeros
    before: Earlier


def wipes(state: State, past: Past) -> Iterator[Sighting]:
    weights = list(_wipes_among(state, past, Kind.WEIGHT, Kind.AVERAGE))
    is_pruned = bool(weights) and _is_pruned(state)
    restarted = adapters_restarted(state, past)
    for wipe in weights:
        if is_adapter(wipe.key) and restarted:
            continue
        is_explained = (
            is_pruned
            or _is_pruned_itself(state, wipe)
            or _starts_anew(state, wipe)
            or wipe.shard.numel < _FEW_VALUES
            or wipe.before.whole.max_abs < _FADED_WEIGHT
        )
        yield _sighting("warning" if is_explained else "error", state, wipe)

    moments = [one for one in _wipes_among(state, past, *MOMENTS) if not _is_new(state, one)]
    emptied_ranks = _emptied_ranks(state, moments)
    alive = {state.slots[key].optimizer for key, _, whole in state.measured(*MOMENTS) if whole.norm}
    for wipe in moments:
        if is_adapter(wipe.key) and restarted:
            continue
        optimizer = state.slots[wipe.key].optimizer
        if optimizer not in alive:
            is_explained = _has_only_momentum(state, optimizer)
        elif wipe.shard.rank in emptied_ranks:
            is_explained = False
        elif _was_reset(state, wipe) and not _had_a_gradient(state, wipe):
            continue
        else:
            is_explained = _may_have_faded(state, wipe) or _is_pruned_itself(state, wipe)
        yield _sighting("warning" if is_explained else "error", state, wipe)


def _sighting(severity: Severity, state: State, wipe: Wipe) -> Sighting:
    where = place(wipe.key, state.tensors[wipe.key], wipe.shard)
    message = f"{where} is all zeros, but had values at {wipe.before.state.title}."
    return Sighting(severity, "values-wiped", wipe.key, message, wipe.shard)


def _wipes_among(state: State, past: Past, *kinds: Kind) -> Iterator[Wipe]:
    """For each tensor, a part that is zeros now and was not in an earlier step."""
    for key, tensor, whole in state.measured(*kinds):
        zero = [whole] if whole.is_zero else [one for one in tensor.by_box.values() if one.is_zero]
        if not zero:
            continue
        # A wipe may have lasted for some saves. Biases of zeros are too common to follow back.
        look_further = (len(tensor.shape) > 1 or key.endswith("weight")) and not is_adapter(key)
        earlier = past.of(key, tensor)
        for before in earlier if look_further else earlier[:1]:
            wiped = next((shard for shard in zero if _had_values(before, shard)), None)
            if wiped is not None:
                yield Wipe(key, wiped, before)
                break
        else:
            if look_further:
                past.wanted.add(key)


def _had_values(before: Earlier, shard: ShardMeasures) -> bool:
    """Whether this box surely held more than zeros, however the earlier step was sharded."""
    if before.whole.is_zero:
        return False
    if shard.sizes == before.tensor.shape:
        return True
    if shard.box in before.tensor.by_box:
        return not before.tensor.by_box[shard.box].is_zero
    for old in before.tensor.by_box.values():
        most_zeros = old.numel - 1 if old.zeros is None else old.zeros
        if not old.is_zero and _shared_elements(old, shard) > most_zeros:
            return True
    return False


def _shared_elements(a: ShardMeasures, b: ShardMeasures) -> int:
    count = 1
    for a_start, a_size, b_start, b_size in zip(*a.box, *b.box, strict=True):
        count *= max(0, min(a_start + a_size, b_start + b_size) - max(a_start, b_start))
    return count


def _share_of_zeros(tensors: list[TensorMeasures]) -> float:
    """Among the shards that also hold other values."""
    zeros = numel = 0
    for tensor in tensors:
        for shard in tensor.by_box.values():
            if shard.zeros is not None and not shard.is_zero:
                zeros += shard.zeros
                numel += shard.numel
    return zeros / numel if numel else 0


def _is_pruned_itself(state: State, wipe: Wipe) -> bool:
    """Its other shards have many more zeros than they had."""
    now, before = state.tensors[wipe.key], wipe.before.tensor
    return _share_of_zeros([now]) > _share_of_zeros([before]) + _PRUNED_SHARE


def _is_pruned(state: State) -> bool:
    weights = [tensor for _, tensor, _ in state.measured(Kind.WEIGHT)]
    return _share_of_zeros(weights) > _PRUNED_SHARE


def _is_new(state: State, wipe: Wipe) -> bool:
    """The optimizer has only just started again. torch makes new state by one step of nothing."""
    now, then = state.count_of(wipe.key), wipe.before.state.count_of(wipe.key)
    if now is None or then is None:
        return not state.counters and state.has_new_optimizer(wipe.before.state)
    return now <= 1


def _was_reset(state: State, wipe: Wipe) -> bool:
    """The counter started again at some time since the earlier step."""
    now, then = state.count_of(wipe.key), wipe.before.state.count_of(wipe.key)
    return now is not None and then is not None and now < then


def _had_a_gradient(state: State, wipe: Wipe) -> bool:
    """Whether another moment of the same parameter has values where this one has none."""
    slot, shape = state.slots[wipe.key], state.tensors[wipe.key].shape
    for key in state.slot_keys.get((slot.optimizer, slot.parameter), {}).values():
        other = state.tensors[key]
        if key == wipe.key or state.kinds[key] not in MOMENTS or other.shape != shape:
            continue
        same_box = other.whole if wipe.shard.sizes == shape else other.by_box.get(wipe.shard.box)
        if same_box is not None and not same_box.is_zero:
            return True
    return False


def _has_only_momentum(state: State, optimizer: str) -> bool:
    """SGD and Muon count no steps, so zeros throughout are just what their reset looks like."""
    kinds = {state.kinds[key] for key, slot in state.slots.items() if slot.optimizer == optimizer}
    has_counter = any(name == optimizer for name, _ in state.counters)
    return not has_counter and Kind.SECOND_MOMENT not in kinds


def _starts_anew(state: State, wipe: Wipe) -> bool:
    """A layer was replaced by one that starts from zero, so its optimizer state is new too."""
    if wipe.shard.sizes != state.tensors[wipe.key].shape:
        return False
    earlier = wipe.before.state
    if earlier.trained and wipe.key not in earlier.trained:
        return False  # it is frozen
    if state.trained and earlier.trained and wipe.key not in state.trained:
        return True
    is_untrained = max(state.counters.values(), default=0) <= 1  # a step would have left values
    return is_untrained and state.has_new_optimizer(earlier)


def _emptied_ranks(state: State, moments: list[Wipe]) -> set[int]:
    """Those whose moments are all zeros, for several parameters that always get a gradient."""
    parameters: dict[int, set[str]] = {}
    for wipe in moments:
        if wipe.shard.rank is not None and not is_expert(wipe.key):
            parameters.setdefault(wipe.shard.rank, set()).add(state.slots[wipe.key].parameter)
    ranks = {rank for rank, names in parameters.items() if len(names) > 1}
    for _, tensor, _ in state.measured(*MOMENTS) if ranks else ():
        ranks -= {shard.rank for shard in tensor.shards if shard.max_abs}
    return ranks


def _may_have_faded(state: State, wipe: Wipe) -> bool:
    """Whether so many steps without a gradient can have taken this moment to zero."""
    key, shard, before = wipe
    if state.tensors[key].dtype not in ("float32", "float64", "bfloat16"):
        return True
    steps = state.count_of(key) if _was_reset(state, wipe) else state.steps_taken(before.state, key)
    if steps is None:
        return True
    if state.kinds[key] is Kind.FIRST_MOMENT:
        decays = state.settings("betas.0", "momentum")
    else:
        decays = state.settings("betas.1", "alpha", "rho")
    decay = min((one for one in decays if 0 <= one < 1), default=_USUAL_DECAY)
    old = before.tensor.by_box.get(shard.box, before.whole)
    return old.max_abs * math.pow(decay, steps) < _FADED_MOMENT
