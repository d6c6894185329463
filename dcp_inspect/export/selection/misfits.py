"""Notices optimizer state that no longer fits the exported weights, for the export's report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from dcp_inspect import mention
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.selection.optimizers import Optimizers
from dcp_inspect.export.selection.parameter_fates import by_ending
from dcp_inspect.findings import Finding
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.optimizer_keys import Groups, parameter_groups
from dcp_inspect.keys.selecting import without_wrappers
from dcp_inspect.wording import quoted, shape_text, some

# Others may have any shape: a step counter, or one factor of a second moment.
_PARAMETER_SHAPED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"}

Shape = tuple[int, ...]


class _Moment(NamedTuple):
    """A tensor of optimizer state that should have its parameter's shape."""

    key: str
    state: optimizer_keys.StateKey
    parameter: str  # its name if that is known, and else its number
    shape: Shape


def misfits(optimizers: Optimizers, shapes: Mapping[str, Shape]) -> Iterator[Finding]:
    """`shapes` has the tensors that are exported, by their old keys."""
    names = optimizers.names
    weights: dict[str, Shape] = {}  # by new name
    for key in optimizers.weights:
        if key in shapes:
            weights[without_wrappers(names[key])] = shapes[key]
    if not weights:
        return
    weights_named = by_ending(weights)
    groups = parameter_groups({names[key]: value for key, value in optimizers.lists.items()})
    moments = list(_moments(optimizers, shapes, groups))

    parameters = _parameter_names(groups, moments)
    strays = [name for name in parameters if without_wrappers(name) not in weights_named]
    if strays:
        yield CODES.finding(
            "optimizer-misfit",
            f"The optimizer has {some(strays)} among its parameters, but the export has no "
            "weight of such a name. A job that resumes from it would not find its state.",
            "Rename or drop the optimizer's state together with the weights, and the names in "
            f"`param_groups` with it. {_advice_to_start_afresh()}",
        )

    reported = set()
    for moment, cause in _misshapen(moments, weights, weights_named):
        if moment.parameter not in reported:
            reported.add(moment.parameter)
            yield CODES.finding(
                "optimizer-misfit",
                f"{quoted(moment.key)} is {shape_text(moment.shape)}, but {cause}.",
                f"Edit the parameter's state as you edited the weight. {_advice_to_start_afresh()}",
                moment.key,
            )


def _moments(
    optimizers: Optimizers, shapes: Mapping[str, Shape], groups: Mapping[str, Groups]
) -> Iterator[_Moment]:
    recorded = {prefix: optimizer_keys.recorded_names(groups[prefix]) for prefix in groups}
    for key, shape in shapes.items():
        state = optimizers.new_states.get(optimizers.names[key])
        if state and state.slot in _PARAMETER_SHAPED:
            parameter = recorded.get(state.prefix, {}).get(state.parameter, state.parameter)
            yield _Moment(optimizers.names[key], state, parameter, shape)


def _parameter_names(groups: Mapping[str, Groups], moments: Iterable[_Moment]) -> list[str]:
    """Each name that the optimizers have for a parameter, once. Numbers are left out."""
    names: list[str] = []
    for optimizer in groups.values():
        for group in optimizer.values():
            names += [member for member in chain(*group.values()) if isinstance(member, str)]
    names += [moment.parameter for moment in moments if not moment.parameter.isdecimal()]
    return list(dict.fromkeys(names))


def _misshapen(
    moments: Iterable[_Moment], weights: Mapping[str, Shape], weights_named: Mapping[str, list[str]]
) -> Iterator[tuple[_Moment, str]]:
    """Each moment whose shape is not its weight's, with the end of a sentence that says so."""
    weight_counts = Counter(weights.values())
    moment_counts = Counter[tuple[str, str, Shape]]()
    for moment in moments:
        if not moment.parameter.isdecimal():
            matches = weights_named.get(without_wrappers(moment.parameter), [])
            expected = [weights[name] for name in matches]
            if expected and moment.shape not in expected:
                yield moment, f"its parameter is {shape_text(expected[0])}"
        elif len(moment.shape) > 1:  # flat state never has a weight's shape
            # A number does not say which weight it means, so only the count of each shape tells.
            kind = (moment.state.prefix, moment.state.slot, moment.shape)
            moment_counts[kind] += 1
            if moment_counts[kind] > weight_counts[moment.shape]:
                further = "further " if moment.shape in weight_counts else ""
                yield moment, f"no {further}weight has that shape"


def _advice_to_start_afresh() -> str:
    return f"To start the optimizer afresh, {mention.parameter('exclude')} all of its keys."
