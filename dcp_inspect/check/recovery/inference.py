"""Prove items that their values alone do not: noise, counters and settings.

`evidence` calls `infer` after it has compared all values, unless a tensor was seen to have moved.
The rules rest on one fact: torch writes the state of one parameter, layer, parameter group or
scheduler together and in a fixed order, so a change to the job moves such a set as a whole.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import prod

from dcp_inspect.check.recovery.samples import FLOATS
from dcp_inspect.formats.index import Item
from dcp_inspect.keys.optimizer_keys import group_prefix, prefixes, state_keys

Steps = tuple[float, float]
"""The step of `like`, and that of the recovered save."""

_LAYER_MEMBERS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_SCHEDULER_COUNTERS = ("last_epoch", "_step_count")
# All else in a parameter group or a scheduler stays the same during a run.
_SCHEDULED = ("lr", "betas", "momentum", "_last_lr", *_SCHEDULER_COUNTERS)
_LEAST_FIXED_SETTINGS = 2
_LEAST_MAJORITY = 8
_LEAST_SIGNS = 8
_LEAST_MOMENT_ELEMENTS = 32


@dataclass(slots=True)
class Place:
    """What the values showed about one place. The fields from `is_found` on are the new item's."""

    item: Item
    old_form: str
    old_contents: int  # equal for equal bytes, among items of one dtype and shape
    old_number: float | None
    is_found: bool = False
    form: str = ""
    contents: int = -1
    number: float | None = None
    recognised: bool = False
    resembles: bool = False
    contested: bool = False
    keeps_signs: bool = False
    # Nothing is lost, or a recognised item follows in its file, so no new key has shifted it.
    is_enclosed: bool = False
    proven: bool = False

    @property
    def is_unchanged(self) -> bool:
        return self.contents == self.old_contents

    @property
    def parent(self) -> str:
        return self.item.key.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.item.key.rpartition(".")[2]

    def prove(self) -> None:
        """A rule's proof stands unless the values speak against it."""
        if self.is_found and not self.contested:
            self.proven = True


def infer(places: Sequence[Place], named_steps: Steps | None) -> None:
    """Sets `proven`. `named_steps` are those in the names of the two folders."""
    keys = {place.item.key for place in places}
    optimizer_state = state_keys(keys, prefixes(keys)).keys()
    tensors = [place for place in places if place.item.dtype]
    _prove_by_layer(tensors, optimizer_state)
    _prove_by_other_shards(tensors)
    _prove_moments(tensors, optimizer_state)
    _prove_settings([place for place in places if not place.item.dtype])
    counters = [p for p in places if p.item.key in optimizer_state and p.name == "step"]
    for steps in (_optimizer_steps(counters), named_steps):
        if steps:
            _prove_counters(places, steps)
    for rivals in _grouped(places, (_kind(place) for place in places)):
        _prove_majority(rivals)
        _prove_interchangeable(rivals)


def _grouped(places: Sequence[Place], labels: Iterable[Hashable]) -> Iterable[list[Place]]:
    groups = defaultdict(list)
    for place, label in zip(places, labels, strict=True):
        groups[label].append(place)
    return groups.values()


def _kind(place: Place) -> Hashable:
    return place.item.dtype, place.item.sizes, place.old_form


def _prove_by_other_shards(tensors: Sequence[Place]) -> None:
    """All ranks run one program, so a key that moved has moved in all their files."""
    for shards in _grouped(tensors, (place.item.key for place in tensors)):
        proven = sum(shard.proven for shard in shards)
        if 4 * proven >= len(shards) and not any(shard.contested for shard in shards):
            for shard in shards:
                shard.prove()


def _prove_moments(tensors: Sequence[Place], optimizer_state: Container[str]) -> None:
    """Adam's first moment is noise after a few dozen steps, but lies beside the second."""
    state = [place for place in tensors if place.item.key in optimizer_state]
    unproven = Counter(_kind(place) for place in tensors if not place.proven)
    elements: Counter[str] = Counter()
    for place in state:
        elements[place.item.key] += prod(place.item.sizes)
    boxes = ((place.parent, place.item.offsets, place.item.sizes) for place in state)
    for moments in _grouped(state, boxes):
        if any(moment.proven for moment in moments):
            for moment in moments:
                # So few values could not show that they go with another second moment.
                is_short = elements[moment.item.key] < _LEAST_MOMENT_ELEMENTS
                may_be_swapped = is_short and not moment.resembles and unproven[_kind(moment)] > 1
                if moment.name != "step" and not may_be_swapped and _has_plausible_signs(moment):
                    moment.prove()


def _has_plausible_signs(moment: Place) -> bool:
    # A few values of a first moment may all have one sign by chance.
    may_lose_signs = not moment.name.endswith("_sq") and prod(moment.item.sizes) < _LEAST_SIGNS
    return moment.keeps_signs or may_lose_signs


def _prove_by_layer(tensors: Sequence[Place], optimizer_state: Container[str]) -> None:
    """A short bias has too few values for a proof, but two hints in one layer make one."""
    layers = defaultdict(list)
    for place in tensors:
        parameter = place.parent if place.item.key in optimizer_state else place.item.key
        layer, _, name = parameter.rpartition(".")
        if place.resembles and name in _LAYER_MEMBERS:
            layers[layer].append(place)
    for members in layers.values():
        if len({member.item.key for member in members}) > 1:
            for member in members:
                member.prove()


def _prove_settings(objects: Sequence[Place]) -> None:
    """A parameter group or a scheduler is recognised by its fixed settings, all of them."""
    twins: dict[Hashable, list[list[Place]]] = defaultdict(list)
    for settings in _grouped(objects, (place.parent for place in objects)):
        is_group = group_prefix(settings[0].item.key) is not None
        is_scheduler = set(_SCHEDULER_COUNTERS) <= {place.name for place in settings}
        if is_group or is_scheduler:
            fixed = [(p.name, p.old_contents) for p in settings if p.name not in _SCHEDULED]
            twins[tuple(fixed)].append(settings)
    for alike in twins.values():
        # Sets with equal fixed settings may have changed places, which is harmless if they agree.
        contents = defaultdict(set)
        for settings in alike:
            for place in settings:
                contents[place.name].add(place.contents)
        for settings in filter(_has_its_fixed_settings, alike):
            is_on_schedule = _is_on_schedule(settings)
            for place in settings:
                is_fixed = place.name not in _SCHEDULED
                if is_fixed or (is_on_schedule and len(contents[place.name]) == 1):
                    place.prove()


def _is_on_schedule(settings: Sequence[Place]) -> bool:
    """None is lost or of another type, and a scheduler's two counters have advanced alike."""
    advances = set()
    for place in settings:
        if not place.is_found or place.form != place.old_form:
            return False
        is_counter = place.name in _SCHEDULER_COUNTERS
        if is_counter and place.number is not None and place.old_number is not None:
            advances.add(place.number - place.old_number)
    return len(advances) <= 1


def _has_its_fixed_settings(settings: Sequence[Place]) -> bool:
    fixed = [place for place in settings if place.is_found and place.name not in _SCHEDULED]
    different = {place.contents for place in fixed}
    return len(different) >= _LEAST_FIXED_SETTINGS and all(place.is_unchanged for place in fixed)


def _optimizer_steps(counters: Sequence[Place]) -> Steps | None:
    """What most of an optimizer's `step` values were and are, if several agree."""
    votes: Counter[Steps] = Counter()
    for place in counters:
        if place.old_number is not None and place.number is not None:
            votes[place.old_number, place.number] += 1
    for steps, count in votes.most_common(1):
        if count >= 2 and 2 * count > votes.total():
            return steps
    return None


def _prove_counters(places: Sequence[Place], steps: Steps) -> None:
    """A number that was the step, or a multiple of it, and still is. Another key's would not be."""
    old_step, step = steps
    if old_step == step:
        return
    for place in places:
        old, new = place.old_number, place.number
        if old is None or new is None or place.form != place.old_form:
            continue
        # Some count from 0 and others from 1. Among the first steps, that could be any number.
        offsets = (-1, 0, 1) if min(steps) > 4 else (0,)
        is_the_step = old - old_step == new - step and old - old_step in offsets
        is_a_multiple = 0 < old_step < old and old % old_step == 0 and old * step == new * old_step
        if (is_the_step or is_a_multiple) and place.is_enclosed:
            place.prove()


def _prove_majority(rivals: Sequence[Place]) -> None:
    """Many that were equal and still are, as layers' batch counts, show any other among them."""
    votes = Counter((place.old_contents, place.contents) for place in rivals if place.is_found)
    for pair, count in votes.most_common(1):
        if count >= _LEAST_MAJORITY and 2 * count > len(rivals) and rivals[0].old_form != FLOATS:
            for place in rivals:
                if (place.old_contents, place.contents) == pair and place.is_enclosed:
                    place.prove()


def _prove_interchangeable(rivals: Sequence[Place]) -> None:
    """Items of one kind whose order cannot matter: none has changed, or there is only one key."""
    left = [place for place in rivals if not place.proven]
    if not all(place.is_found and place.form == place.old_form for place in left):
        return
    none_changed = all(place.is_unchanged for place in left)
    # Weights that do not continue their predecessor are another tensor, rivals or not.
    is_alone = rivals[0].old_form != FLOATS and len(set(map(_key_without_rank, rivals))) == 1
    for place in left:
        if none_changed or (is_alone and place.is_enclosed):
            place.prove()


def _key_without_rank(place: Place) -> str:
    """Each rank writes its own `rng_rank3`, so the others' are no rivals."""
    return re.sub(rf"(?<![0-9]){place.item.rank}(?![0-9])", "#", place.item.key)
