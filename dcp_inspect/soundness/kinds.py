"""Which keys are training state, and so can make a step unsound. Every rule starts from this.

A tensor that an optimizer has state for is a weight, whatever it is called. For the rest, a
checkpoint stores nothing but names, so those decide.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from dcp_inspect.keys.roles import KeyedTensors, tensor_roles
from dcp_inspect.keys.selecting import unwrapped


class Kind(Enum):
    WEIGHT = "weight"  # trained or frozen, or an optimizer's master copy
    AVERAGE = "average"  # a moving average of weights
    BUFFER = "buffer"  # part of the model, but set by the data, as running statistics are
    FIRST_MOMENT = "first moment"
    SECOND_MOMENT = "second moment"
    COUNTER = "counter"  # of the optimizer's steps
    OPTIMIZER_STATE = "optimizer state"  # any other
    SETTING = "setting"  # of an optimizer or its schedule, such as the learning rate
    MASK = "mask"  # or a bound: infinite by design
    OTHER = "other"  # metrics, loss scales, random state and whatever is not recognised

    @property
    def is_training_state(self) -> bool:
        return self not in (Kind.MASK, Kind.OTHER)


MOMENTS = (Kind.FIRST_MOMENT, Kind.SECOND_MOMENT)

_SLOTS = {
    **dict.fromkeys(("exp_avg", "momentum_buffer", "momentum", "grad_avg"), Kind.FIRST_MOMENT),
    **dict.fromkeys(
        (
            *("exp_avg_sq", "max_exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_var"),
            *("row_var", "col_var", "variance", "square_avg", "acc_delta", "exp_inf", "sum"),
        ),
        Kind.SECOND_MOMENT,
    ),
    "step": Kind.COUNTER,
    **dict.fromkeys(("param", "fp32_param", "master_param", "master_weight"), Kind.WEIGHT),
}
# Megatron puts these before the parameter's name, and torch after it.
_LEADING_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "param", "fp32_param")


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])", re.IGNORECASE)


_METRIC = _words(
    "loss(?:es)?|metrics?|best|acc|accuracy|perplexity|ppl|scores?|eval|val|valid|validation"
    "|logs?|history|grad_norm|rng|random"
)
_LOSS_SCALE = _words("(?:grad|loss)?_?scaler|loss_scale|found_inf")
_CONFIGURATION = _words("args|config|cfg|hparams|hyper_parameters")
_MASK = re.compile(r"(masks?|causal|masked_bias|(attn|attention)_bias|(min|max)_vals?)$", re.I)
_BUFFER = _words(
    "running|amax|scales?|scale_inv|inv_freq|freqs|cached?|queue|counts?|tokens|usage|observer"
    "|extra_state|expert_bias|correction_bias|cluster_size|u|v"
)
_PARAMETER = re.compile(r"(^|_)(weight|bias|kernel)(_orig|_[gv]|_[ih][hr]_l\d+\w*|\d*)$")
_AVERAGE = _words("ema|swa|shadow(?:_params)?|averaged")
_ADAPTER = _words("lora|adapters?|dora")
_EXPERT = _words("experts?|moe")
_LEARNING_RATE = re.compile(r"(^|[.:])(lr|learning_rate|_last_lr(\.\d+)?)$")
_RANK_SUFFIX = re.compile(r"\.rank_\d+(?=\.|$)")


class Slot(NamedTuple):
    """Where a key lies in an optimizer: `optim.state.head.weight.exp_avg`."""

    optimizer: str  # "optim"
    parameter: str  # "head.weight", or its number
    name: str  # "exp_avg"


class Classified(NamedTuple):
    """`kinds` has every tensor, and `slots` those that belong to an optimizer."""

    kinds: dict[str, Kind]
    slots: dict[str, Slot]
    weight_of: dict[tuple[str, str], str]  # by optimizer and parameter, where only one fits
    trained: set[str]  # the tensors that some optimizer state is named after


def classify(state: KeyedTensors, is_whole_step: bool = True) -> Classified:
    """`state` is a `Measures`, an `Index`, or anything else with `keys` and shaped `tensors`.

    If no name in a whole step says what the model is, all of its tensors are taken for the model.
    """
    roles = tensor_roles(state)
    slots = {key: slot_of(key) for key, role in roles.items() if role == "optimizer"}
    named_after = _tensors_named_by(slots, state.tensors)
    trained = {key for keys in named_after.values() for key in keys}
    has_model = bool(trained) or "model" in roles.values() or not is_whole_step
    trained_shapes = _shapes_with_state(slots, state.tensors)
    kinds = {}
    for key, role in roles.items():
        if role == "optimizer":
            kinds[key] = _kind_in_optimizer(key, slots[key])
        elif key in trained:
            kinds[key] = Kind.WEIGHT
        else:
            is_single = all(size == 1 for size in state.tensors[key].shape)
            in_model = role == "model" or (not has_model and not is_single)
            if has_model and not slots and "." not in key and role == "model":
                # A lone name beside a model's dotted keys may be anything that was saved with it.
                in_model = False
            is_untrained = bool(trained) or (
                bool(trained_shapes) and state.tensors[key].shape not in trained_shapes
            )
            kinds[key] = _kind_by_name(key, in_model, is_single, is_untrained)
    weight_of = {parameter: keys[0] for parameter, keys in named_after.items() if len(keys) == 1}
    return Classified(kinds, slots, weight_of, trained)


def slot_of(key: str) -> Slot:
    """State that each rank keeps for itself counts as a parameter of its own."""
    rank = "".join(_RANK_SUFFIX.findall(key))
    path = _RANK_SUFFIX.sub("", key).split(".")
    if "state" not in path[:-1]:
        return Slot(path[0], ".".join(path[1:-1]) + rank, path[-1])
    at = path.index("state")
    optimizer, inner = ".".join(path[:at]), path[at + 1 :]
    if inner[0] in _LEADING_SLOTS and inner[-1] not in _SLOTS:
        return Slot(optimizer, ".".join(inner[1:]) + rank, inner[0])
    return Slot(optimizer, ".".join(inner[:-1]) + rank, inner[-1])


def kind_of_number(key: str) -> Kind:
    """For a plain number inside an object."""
    if _LOSS_SCALE.search(key):
        return Kind.OTHER
    if "param_groups" in key or "base_lrs" in key:
        return Kind.SETTING
    if is_learning_rate(key) and not _METRIC.search(key) and not _CONFIGURATION.search(key):
        return Kind.SETTING
    if key.endswith(".step") and ".state." in f".{key}" and slot_of(key).parameter:
        return Kind.COUNTER
    return Kind.OTHER


def is_learning_rate(key: str) -> bool:
    return _LEARNING_RATE.search(key) is not None


def is_adapter(key: str) -> bool:
    """Adapters start at zero, and may be merged, dropped or set to zero again."""
    return _ADAPTER.search(key) is not None


def is_expert(key: str) -> bool:
    """Experts that get no tokens get no gradient, so they may lag behind or stand still."""
    return _EXPERT.search(key) is not None


def _tensors_named_by(
    slots: Mapping[str, Slot], tensors: Mapping[str, Any]
) -> dict[tuple[str, str], list[str]]:
    """For each optimizer and parameter, the tensors whose keys end in the parameter's name."""
    parameters = defaultdict(set)
    for slot in slots.values():
        if slot.parameter and not slot.parameter.isdecimal():
            parameters[unwrapped(slot.parameter)].add((slot.optimizer, slot.parameter))
    found = defaultdict(list)
    for key in tensors if parameters else ():
        if key in slots:
            continue
        path = unwrapped(key)
        # The longest name wins: "model.a.b.weight" is the parameter "a.b.weight", not "b.weight".
        for start in range(len(path)):
            if path[start:] not in parameters:
                continue
            if not _AVERAGE.search(".".join(path[:start])):
                for parameter in parameters[path[start:]]:
                    found[parameter].append(key)
            break
    return found


def _shapes_with_state(slots: Mapping[str, Slot], tensors: Mapping[str, Any]) -> set[Any]:
    """The shapes of numbered parameters. Empty if the optimizer flattens them or has no state."""
    shapes = set()
    for key, slot in slots.items():
        if _SLOTS.get(slot.name) is Kind.FIRST_MOMENT:
            shapes.add(tensors[key].shape)
    of_others = {tensor.shape for key, tensor in tensors.items() if key not in slots}
    return shapes if shapes <= of_others else set()


def _kind_in_optimizer(key: str, slot: Slot) -> Kind:
    if "param_groups" in key:
        return kind_of_number(key)
    if slot.name in _SLOTS:
        return _SLOTS[slot.name]
    is_of_parameter = ".state." in f".{key}" and slot.parameter
    if _LOSS_SCALE.search(key) or (_METRIC.search(key) and not is_of_parameter):
        return Kind.OTHER
    return Kind.OPTIMIZER_STATE


def _kind_by_name(key: str, in_model: bool, is_single: bool, is_untrained: bool) -> Kind:
    """For a tensor that no optimizer state is named after."""
    name = key.rpartition(".")[2]
    if _MASK.search(name):
        return Kind.MASK
    is_parameter = _PARAMETER.search(name) and not name.endswith(("expert_bias", "correction_bias"))
    is_model_parameter = is_parameter and in_model and not is_single
    if not is_model_parameter and (_METRIC.search(key) or _LOSS_SCALE.search(key)):
        return Kind.OTHER
    if is_learning_rate(key) or "base_lrs" in key:
        return Kind.SETTING
    if _AVERAGE.search(key):
        return Kind.AVERAGE if is_parameter else Kind.BUFFER
    if is_parameter:
        return Kind.WEIGHT
    if not in_model:
        return Kind.OTHER
    if is_untrained or is_single or _BUFFER.search(name):
        return Kind.BUFFER
    return Kind.WEIGHT
