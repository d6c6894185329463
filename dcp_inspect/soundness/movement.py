"""The rule on movement: when weights were trained, their optimizer's moments changed too.

The reverse does not hold. Weights stand still at a learning rate of 0, or when their dtype rounds
each update away. But they do not stand still on just one rank.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dcp_inspect.soundness.kinds import MOMENTS, Kind, is_expert
from dcp_inspect.soundness.measures import ShardMeasures, TensorMeasures
from dcp_inspect.soundness.sightings import Sighting, place
from dcp_inspect.soundness.state import Earlier, Past, State, is_same

_NOT_DECAYING = ("sum", "max_exp_avg_sq")
# In a narrower dtype, rounding can undo a step's decay.
_DECAYS_IN = {
    Kind.FIRST_MOMENT: ("float32", "float64", "bfloat16"),
    Kind.SECOND_MOMENT: ("float32", "float64"),
}
_FADED = 1e-20
_JUMP = 10
_WIDE = ("float32", "float64")
_LEAST_BFLOAT16_DECAY = 0.999  # a factor that is nearer to 1 is rounded away
_LARGE_SHARD = 1024
_SEVERAL_WEIGHTS = 4  # more than the rows of a vocabulary have, which may be frozen by a mask

Shape = tuple[int, ...]


class Moment(NamedTuple):
    """A moment that any step of its optimizer changes, with the shards that did and did not."""

    key: str
    before: Earlier
    still: list[ShardMeasures]
    moved: list[ShardMeasures]


class TrainedWeights:
    """Which weights of a step were trained since the last step in which they could be read.

    It takes all parts of the step, since an optimizer may be saved apart from its model.
    """

    def __init__(self, parts: Sequence[tuple[State, Past]]) -> None:
        self._weights, self._trained = Counter[Shape](), Counter[Shape]()
        self._unchanged_in_size: list[tuple[TensorMeasures, TensorMeasures]] = []
        parameters = set()
        for state, past in parts:
            for key, tensor, whole in state.measured(Kind.WEIGHT):
                before = past.last(key, tensor)
                if before is not None:
                    self._weights[tensor.shape] += 1
                    if _was_trained(tensor, before.tensor, whole, before.whole):
                        self._trained[tensor.shape] += 1
                    elif tensor.dtype == before.tensor.dtype and is_same(whole, before.whole):
                        self._unchanged_in_size.append((tensor, before.tensor))
            for key, tensor, _ in state.measured(*MOMENTS):
                optimizer, parameter, _ = state.slots[key]
                parameters.add(((id(state), optimizer), parameter, tensor.shape))
        self._with_moments = Counter(shape for _, _, shape in parameters)
        self._has_one_optimizer = len({optimizer for optimizer, _, _ in parameters}) == 1

    def all_of_shape(self, shape: Shape) -> bool:
        """All, or as many as have moments. So also the one that a numbered moment belongs to."""
        trained = self._trained[shape]
        return trained > 0 and trained in (self._weights[shape], self._with_moments[shape])

    def by_the_only_optimizer(self) -> bool:
        return self._has_one_optimizer and (self._trained.total() > 0 or self._a_few_values_changed)

    @cached_property
    def _a_few_values_changed(self) -> bool:
        """At a low learning rate in bfloat16, too few do for the norm to show it."""
        for tensor, old in self._unchanged_in_size:
            crcs = {tensor.crc, old.crc}
            if None not in crcs and len(crcs) > 1:
                return True
        return False


def stale_moments(state: State, past: Past, weights: TrainedWeights) -> Iterator[Sighting]:
    moments = list(_compared_moments(state, past))
    none_moved = not any(moment.moved for moment in moments)
    stale_ranks = _stale_ranks(state, moments)
    for moment in moments:
        for shard in moment.still:
            if shard.rank in stale_ranks:
                reason = "the other ranks' parts have changed"
            elif _its_weight_was_trained(state, past, weights, moment, shard):
                reason = "its weight has been trained since"
            elif none_moved and weights.by_the_only_optimizer():
                reason = "the weights have been trained since"
            else:
                continue
            where = place(moment.key, state.tensors[moment.key], shard)
            message = f"{where} is the same as at {moment.before.state.title}, but {reason}."
            yield Sighting("error", "optimizer-stale", moment.key, message, shard)
            break


def stale_weights(state: State, past: Past) -> Iterator[Sighting]:
    """One rank's part of every weight is as before, while the parts of all others were trained."""
    still: dict[int, list[tuple[str, ShardMeasures, Earlier]]] = {}
    active: set[int | None] = set()
    for key, tensor, whole in state.measured(Kind.WEIGHT):
        before = past.last(key, tensor) if whole.is_finite else None
        if before is None or tensor.by_box.keys() != before.tensor.by_box.keys():
            continue
        same, moved = [], []
        for box, shard in tensor.by_box.items():
            old = before.tensor.by_box[box]
            if is_same(shard, old):
                same.append(shard)
                continue
            active.add(shard.rank)
            if not math.isclose(shard.norm, old.norm, rel_tol=1e-5):
                moved.append(shard)
        if len(moved) < len(same) or is_expert(key) or _has_jumped(tensor, before.tensor):
            continue
        for shard in same:
            if shard.rank is not None and not shard.is_zero:
                still.setdefault(shard.rank, []).append((key, shard, before))
    for rank, found in still.items():
        if rank not in active and len({key for key, _, _ in found}) >= _SEVERAL_WEIGHTS:
            key, shard, before = found[0]
            message = (
                f"Rank {rank}'s part of every weight is the same as at {before.state.title}, but "
                "the parts of other ranks have been trained since."
            )
            # Rounding may have kept the few values of a small shard as they were.
            is_sure = state.tensors[key].dtype in _WIDE or shard.numel >= _LARGE_SHARD
            yield Sighting("error" if is_sure else "warning", "weights-stale", key, message, shard)


def _compared_moments(state: State, past: Past) -> Iterator[Moment]:
    for key, tensor, whole in state.measured(*MOMENTS):
        if state.slots[key].name in _NOT_DECAYING or not whole.is_finite:
            continue
        before = past.last(key, tensor)
        if before is None or tensor.dtype not in _DECAYS_IN[state.kinds[key]]:
            continue
        pairs = [(whole, before.whole)]
        if tensor.by_box.keys() == before.tensor.by_box.keys() and not is_same(*pairs[0]):
            pairs = [(shard, before.tensor.by_box[box]) for box, shard in tensor.by_box.items()]
        moment = Moment(key, before, [], [])
        for shard, old in pairs:
            if not is_same(shard, old):
                moment.moved.append(shard)
            elif not _is_at_rest(shard):
                moment.still.append(shard)
        yield moment


def _is_at_rest(shard: ShardMeasures) -> bool:
    """It has faded away, or is one value throughout, as a gradient that never changes leaves it."""
    return shard.max_abs < _FADED or math.isclose(shard.rms, shard.max_abs, rel_tol=1e-3)


def _stale_ranks(state: State, moments: list[Moment]) -> set[int]:
    """Those that changed nothing, in several tensors of which other ranks changed their parts."""
    parameters: dict[int, set[str]] = {}
    active: set[int | None] = set()
    for moment in moments:
        active.update(shard.rank for shard in moment.moved)
        for shard in moment.still if moment.moved and not is_expert(moment.key) else ():
            if shard.rank is not None:
                parameters.setdefault(shard.rank, set()).add(state.slots[moment.key].parameter)
    return {rank for rank, names in parameters.items() if len(names) > 1 and rank not in active}


def _its_weight_was_trained(
    state: State, past: Past, weights: TrainedWeights, moment: Moment, shard: ShardMeasures
) -> bool:
    now, then = state.count_of(moment.key), moment.before.state.count_of(moment.key)
    has_stepped = now is not None and then is not None and now > then
    is_whole = shard.sizes == state.tensors[moment.key].shape
    if has_stepped and is_whole:
        return True
    key = state.weight_of.get(state.slots[moment.key][:2])
    if key is None:
        return has_stepped or (is_whole and weights.all_of_shape(shard.sizes))
    weight, old = state.tensors[key], moment.before.state.tensor_like(key)
    if old is None or old.whole is None or weight.whole is None:
        past.wanted.add(key)
        return False
    if is_whole:
        return _was_trained(weight, old, weight.whole, old.whole)
    # A sparse optimizer leaves the rows that got no gradient alone, in the weight as in its state.
    if shard.box in weight.by_box and shard.box in old.by_box:
        return _was_trained(weight, old, weight.by_box[shard.box], old.by_box[shard.box])
    return False


def _was_trained(
    tensor: TensorMeasures, old: TensorMeasures, now: ShardMeasures, before: ShardMeasures
) -> bool:
    """Whether a box changed in the way that training changes it.

    A cast, pruning and a decay without a gradient change a weight without its moments. And a jump
    may be a fault of the earlier step.
    """
    pairs = [(now, before)]
    if now.sizes == tensor.shape and tensor.by_box.keys() == old.by_box.keys():
        pairs = [(shard, old.by_box[box]) for box, shard in tensor.by_box.items()]
    if all(is_same(*pair) for pair in pairs):
        return False
    if tensor.dtype != old.dtype or not before.is_finite or _has_jumped(tensor, old):
        return False
    if now.zeros is not None and before.zeros is not None and now.zeros > before.zeros:
        return False
    if now.max_abs >= before.max_abs or now.norm >= before.norm:
        return True
    scale = now.norm / before.norm
    is_narrow = tensor.dtype not in _WIDE
    if tensor.dtype == "bfloat16" and scale > _LEAST_BFLOAT16_DECAY:
        return True
    tolerance = 2e-2 if is_narrow else 1e-4
    extremes = ((now.max_abs, before.max_abs), (now.min, before.min))
    return not all(math.isclose(new, scale * was, rel_tol=tolerance) for new, was in extremes)


def _has_jumped(tensor: TensorMeasures, old: TensorMeasures) -> bool:
    """Going by the smallest and the largest shard, which works across any two shardings."""
    for extreme in (min, max):
        sizes = [extreme(shard.max_abs for shard in one.by_box.values()) for one in (tensor, old)]
        if max(sizes) > _JUMP * min(sizes):
            return True
    return False
