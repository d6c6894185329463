"""Notice optimizer state that no longer fits the exported weights, by name or by shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dcp_inspect.export.codes import CODES
from dcp_inspect.export.selection.optimizers import Optimizers, by_ending
from dcp_inspect.findings import Finding
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.optimizer_keys import Groups, parameter_groups
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.wording import quoted, shape_text, some

# Others may have any shape: a step counter, or one factor of a second moment.
_PARAMETER_SHAPED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"}

Shape = tuple[int, ...]


class _Slot(NamedTuple):
    """A tensor of optimizer state that should have its parameter's shape."""

    key: str
    state: optimizer_keys.StateKey
    parameter: str  # its name if that is known, and else its number
    shape: Shape


def misfits(optimizers: Optimizers, shapes: Mapping[str, Shape]) -> Iterator[Finding]:
    """`shapes` has the tensors that are exported, by their old keys."""
    names = optimizers.names
    weights = {_plain(names[key]): shapes[key] for key in optimizers.weights if key in shapes}
    if not weights:
        return
    shapes_of = {end: [weights[key] for key in keys] for end, keys in by_ending(weights).items()}
    groups = parameter_groups({names[key]: value for key, value in optimizers.lists.items()})
    slots = list(_slots(optimizers, shapes, groups))
    lists = (own for g in groups.values() for group in g.values() for own in group.values())
    wanted = [name for own in lists for name in own if isinstance(name, str)]
    wanted += [slot.parameter for slot in slots if not slot.parameter.isdecimal()]
    if strays := [name for name in dict.fromkeys(wanted) if _plain(name) not in shapes_of]:
        yield CODES.finding(
            "optimizer-misfit",
            f"The optimizer has {some(strays)} among its parameters, but the export has no "
            "weight of such a name. A job that resumes from it would not find its state.",
            "Rename or drop the optimizer's state together with the weights, and the names in "
            "`param_groups` with it. To start the optimizer afresh, `exclude` all of its keys.",
        )
    first: dict[str, tuple[_Slot, str]] = {}
    for slot, cause in _reshaped(slots, shapes_of, Counter(weights.values())):
        first.setdefault(slot.parameter, (slot, cause))
    for slot, cause in first.values():
        yield CODES.finding(
            "optimizer-misfit",
            f"{quoted(slot.key)} is {shape_text(slot.shape)}, but {cause}.",
            "Edit the parameter's state as you edited the weight. To start the optimizer "
            "afresh, `exclude` all of its keys.",
            slot.key,
        )


def _slots(
    optimizers: Optimizers, shapes: Mapping[str, Shape], groups: Mapping[str, Groups]
) -> Iterator[_Slot]:
    recorded = {prefix: optimizer_keys.recorded_names(own) for prefix, own in groups.items()}
    for key, shape in shapes.items():
        state = optimizers.new_states.get(optimizers.names[key])
        if state and state.slot in _PARAMETER_SHAPED:
            parameter = recorded.get(state.prefix, {}).get(state.parameter, state.parameter)
            yield _Slot(optimizers.names[key], state, parameter, shape)


def _reshaped(
    slots: Iterable[_Slot], shapes_of: Mapping[str, list[Shape]], of_shape: Counter[Shape]
) -> Iterator[tuple[_Slot, str]]:
    claimed = Counter[tuple[str, str, Shape]]()
    for slot in slots:
        if slot.parameter.isdecimal():
            # Only the count of each shape tells. Flat state never has a weight's shape.
            claimed[kind := (slot.state.prefix, slot.state.slot, slot.shape)] += 1
            if len(slot.shape) > 1 and claimed[kind] > of_shape[slot.shape]:
                further = "further " if slot.shape in of_shape else ""
                yield slot, f"no {further}weight has that shape"
        elif (own := shapes_of.get(_plain(slot.parameter))) and slot.shape not in own:
            yield slot, f"its parameter is {shape_text(own[0])}"


def _plain(key: str) -> str:
    return ".".join(unwrapped(key))
