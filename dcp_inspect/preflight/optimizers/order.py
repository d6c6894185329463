"""Numbered optimizer state that would reach another parameter than the one it was saved for.

`optimizer.state_dict()` knows a parameter only by its position, so two of one shape can change
places without any error. The evidence is the saved `param_names` or, without those, the order in
which the model's keys were saved: `model.parameters()` has that order too. For `review.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from dcp_inspect.findings import Finding, Severity
from dcp_inspect.keys.matching import Shape
from dcp_inspect.keys.optimizer_keys import is_of_optimizer, members, recorded_names
from dcp_inspect.keys.selecting import KeyPath, unwrapped
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.optimizers.pairing import AS_SAVED, OptimizerLoad, keys_of
from dcp_inspect.wording import quoted, some

_Model = dict[Shape, list[str]]
"""The keys of one module's state dict by their shapes, in the target's order."""


class SavedOrder:
    """The order of the state dict that was saved, for the models that still show it."""

    def __init__(self, load: Load) -> None:
        self._load = load

    @cached_property
    def _positions(self) -> dict[str, int]:
        # The paths are in the state dict's order. The keys are in that of the writing ranks.
        return {key: position for position, key in enumerate(self._load.index.paths)}

    def position(self, key: str) -> int:
        return self._positions.get(self._load.source[key], -1)

    def is_unbroken(self, keys: Collection[str]) -> bool:
        """Whether they were saved in one run. If not, something has reordered the keys since."""
        positions = [self.position(key) for key in keys]
        return min(positions) >= 0 and max(positions) - min(positions) < len(positions)

    def is_reordered(self, keys: list[str]) -> bool:
        return keys != sorted(keys, key=self.position)

    @cached_property
    def models(self) -> list[_Model]:
        load = self._load
        by_dict: dict[KeyPath, list[str]] = defaultdict(list)
        for key in load.matched:
            if not is_of_optimizer(key):
                by_dict[load.wanted[key].path[:-1]].append(key)
        # Ranks that hold different keys leave an order which none of them had.
        partly_read = set(map(self._saved_dict, load.unread))
        models = []
        for keys in by_dict.values():
            if self._saved_dict(keys[0]) not in partly_read and self.is_unbroken(keys):
                models.append(self._by_shape(keys))
        return models

    @cached_property
    def reordered_models(self) -> list[_Model]:
        """Those in which two tensors of one shape have changed places."""
        return [model for model in self.models if any(map(self.is_reordered, model.values()))]

    def _saved_dict(self, key: str) -> KeyPath:
        return self._load.index.paths.get(self._load.source[key], ())[:-1]

    def _by_shape(self, keys: Sequence[str]) -> _Model:
        """Tied keys are one parameter, which has the place of the first of them on each side."""
        tie_of = self._load.target.tie_of
        first_saved: dict[int | None, str] = {}
        for key in sorted(keys, key=self.position):
            first_saved.setdefault(tie_of.get(key), key)
        model: dict[Shape, dict[str, None]] = defaultdict(dict)
        for key in keys:
            shape = self._load.wanted[key].shape
            if shape:
                model[shape].setdefault(first_saved[tie_of[key]] if key in tie_of else key)
        return {shape: list(parameters) for shape, parameters in model.items()}


class _Peers(NamedTuple):
    """Parameters of one shape, which get each other's state if their order changed."""

    group: str
    keys: list[str]  # in the optimizer's order
    is_certain: bool  # that they are all in that group


def review_order(optimizer: OptimizerLoad, order: SavedOrder) -> Iterator[Finding]:
    if recorded_names(optimizer.saved_groups):
        yield from _review_by_names(optimizer)
    elif optimizer.wanted and all(map(str.isdecimal, [*optimizer.wanted, *optimizer.saved])):
        yield from _review_by_saved_order(optimizer, order)


def _review_by_names(optimizer: OptimizerLoad) -> Iterator[Finding]:
    before, now = recorded_names(optimizer.saved_groups), optimizer.names

    def gets_anothers_state(number: str) -> bool:
        if number not in before or number not in now:
            return False
        old = unwrapped(before[number])
        if unwrapped(now[number])[-len(old) :] == old:
            return False  # it is the same, or only wrapped
        # A name that the target does not know at all may just be the parameter's old one.
        return old in optimizer.among.parameter_endings and optimizer.keeps_its_number(number)

    for group, parameters in members(optimizer.groups).items():
        wrong = next(filter(gets_anothers_state, map(str, parameters)), None)
        if wrong is not None:
            message = (
                f"In {optimizer.label}, group {group} has other parameters, or has them in another "
                f"order, so that {quoted(now[wrong])} gets the state of {quoted(before[wrong])}."
            )
            key = f"{optimizer.prefix}param_groups.{group}.params"
            yield CODES.finding("parameter-group-mismatch", message, AS_SAVED, key)


def _review_by_saved_order(optimizer: OptimizerLoad, order: SavedOrder) -> Iterator[Finding]:
    if not order.reordered_models or not _was_saved_in_order(optimizer, order):
        return
    find_peers = _live_peers if optimizer.live else _presumed_peers
    for model in order.reordered_models:
        shifted = [one for one in find_peers(optimizer, model) if order.is_reordered(one.keys)]
        if not shifted:
            continue
        peers = max(shifted, key=lambda one: one.is_certain)
        is_certain = peers.is_certain and not _may_be_sorted(optimizer.load, model, order)
        if not optimizer.live:  # with several such models, it may be another's optimizer
            fitting = [other for other in order.models if _presumed_peers(optimizer, other)]
            is_certain = is_certain and len(fitting) == 1
        yield _shifted(optimizer, peers, sorted(peers.keys, key=order.position), is_certain)
        return


def _was_saved_in_order(optimizer: OptimizerLoad, order: SavedOrder) -> bool:
    """torch puts the state before the groups. Whatever sorts or scatters the keys breaks that."""
    state = keys_of(optimizer.saved)
    options = optimizer.among.saved_options.get(optimizer.prefix, [])
    if not state or not options or not order.is_unbroken(state + options):
        return False
    if not all(map(optimizer.keeps_its_number, optimizer.wanted.keys() & optimizer.saved.keys())):
        return False
    return max(map(order.position, state)) < min(map(order.position, options))


def _may_be_sorted(load: Load, model: _Model, order: SavedOrder) -> bool:
    """Code that sorts a model's keys before the save leaves its parameters as they were."""
    keys = sorted(set().union(*model.values()), key=order.position)
    saved_keys = [load.source[key] for key in keys]
    return saved_keys == sorted(saved_keys)


def _live_peers(optimizer: OptimizerLoad, model: _Model) -> list[_Peers]:
    places: dict[str, tuple[Shape, int]] = {}
    for shape, keys in model.items():
        places.update((key, (shape, position)) for position, key in enumerate(keys))
    found = []
    for group, parameters in enumerate(optimizer.load.target.optimizers[optimizer.prefix]):
        by_shape, with_state = defaultdict(list), set()
        for number, parameter in parameters.items():
            if parameter.key and parameter.key in places:
                shape, _ = places[parameter.key]
                by_shape[shape].append(parameter.key)
                if number in optimizer.saved:
                    with_state.add(shape)
        for shape, keys in by_shape.items():
            # An optimizer that does not follow its model's order now may not have done so then.
            if shape in with_state and keys == sorted(keys, key=places.__getitem__):
                found.append(_Peers(str(group), keys, is_certain=True))
    return found


def _presumed_peers(optimizer: OptimizerLoad, model: _Model) -> list[_Peers]:
    """Without the live optimizer, only the shapes of its state show what is in it."""
    found = []
    for shape, groups in _groups_by_shape(optimizer, model).items():
        if len(groups) > len(model[shape]):
            return []  # it is another model's optimizer
        if len(set(groups)) < len(groups):
            is_certain = len(groups) == len(model[shape]) and len(set(groups)) == 1
            found.append(_Peers(groups[0], model[shape], is_certain))
    return found


def _groups_by_shape(optimizer: OptimizerLoad, model: _Model) -> Mapping[Shape, list[str]]:
    """For each of the model's shapes, the group of each parameter that has such state."""
    groups = defaultdict(list)
    for group, numbers in members(optimizer.groups).items():
        for number in numbers:
            keys = optimizer.wanted.get(str(number), {}).values()
            for shape in {optimizer.load.wanted[key].shape for key in keys}:
                if shape and shape in model:
                    groups[shape].append(group)
    return groups


def _shifted(
    optimizer: OptimizerLoad, peers: _Peers, saved_keys: list[str], is_certain: bool
) -> Finding:
    pairs = zip(peers.keys, saved_keys, strict=True)
    state_from = {now: before for now, before in pairs if now != before}
    key, source = next(iter(state_from.items()))
    message = (
        f"{quoted(key)} {'gets' if is_certain else 'may get'} the state of {quoted(source)}, since "
        f"{optimizer.label} numbers its parameters, and the model has changed their order. It was "
        f"saved with {some(state_from.values(), 3)}, and now has {some(state_from, 3)}. This is "
        "inferred from the order of the saved keys, which model.parameters() follows."
    )
    fix = (
        "Define the modules in the saved order. Or give the optimizer its parameters in that "
        "order, and let preflight see it: in the target, or in made_from=."
    )
    group_key = f"{optimizer.prefix}param_groups.{peers.group}.params"
    severity: Severity = "error" if is_certain else "warning"
    return CODES.finding("parameter-group-mismatch", message, fix, group_key, severity=severity)
