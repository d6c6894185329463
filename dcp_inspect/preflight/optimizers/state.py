"""Optimizer state that will not arrive, parameter by parameter. For `review.py`."""

from __future__ import annotations

from collections.abc import Iterator

from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.load import Explained, explained
from dcp_inspect.preflight.optimizers.pairing import OptimizerLoad, keys_of
from dcp_inspect.wording import byte_size, counted, quoted, some

_CREATE_BY_NAME = (
    "Create the destination first: call optimizer.zero_grad(), since nothing is created while a "
    "parameter has a gradient, then load into get_optimizer_state_dict(model, optimizer) and pass "
    "the result to set_optimizer_state_dict (both in torch.distributed.checkpoint.state_dict)."
)
_CREATE_BY_NUMBER = (
    "Create the destination first: give every parameter a zero gradient and call optimizer.step() "
    "before the load. get_optimizer_state_dict(model, optimizer) also does that, but it names the "
    "parameters, which this checkpoint numbers."
)
_LOAD_BY_NUMBER = (
    "Load into optimizer.state_dict(), after one step with zero gradients, as it was saved."
)


def review_state(optimizer: OptimizerLoad) -> Iterator[Explained]:
    saved, wanted = optimizer.saved, optimizer.wanted
    if saved and not wanted:
        yield _fresh(optimizer)
        return
    spare = [parameter for parameter in saved if parameter not in wanted]
    lacking = [parameter for parameter in wanted if parameter not in saved]
    if spare and lacking and any(map(str.isdecimal, spare)) != any(map(str.isdecimal, lacking)):
        yield _numbers_against_names(optimizer, spare, lacking)
        return
    for parameter, slots in wanted.items():
        if parameter not in saved:
            yield _never_trained(optimizer, parameter)
        elif slots.keys() != saved[parameter].keys():
            yield _partial(optimizer, parameter)
    for parameter in spare:
        # The rest belongs to a part of the model that is elsewhere, such as another stage.
        if parameter.isdecimal() or unwrapped(parameter) in optimizer.among.parameter_endings:
            yield _dropped(optimizer, parameter)


def _title(optimizer: OptimizerLoad, parameter: str) -> str:
    if parameter in optimizer.names:
        return f"parameter {parameter} ({quoted(optimizer.names[parameter])}) of {optimizer.label}"
    return f"parameter {quoted(parameter)} of {optimizer.label}"


def _fresh(optimizer: OptimizerLoad) -> Explained:
    keys = keys_of(optimizer.saved)
    size = byte_size(sum(map(optimizer.load.nbytes, keys)))
    message = (
        f"Nothing will read the saved state of {optimizer.label}: 0 of "
        f"{counted(len(keys), 'state entry', 'state entries')} ({size}) will be restored, and "
        "torch will not say so. It fills only what the target already has, and an optimizer has "
        "no state before its first step."
    )
    slots: dict[str, str] = {}
    for state in optimizer.saved.values():
        slots.update(state)
    fix = _CREATE_BY_NUMBER if all(map(str.isdecimal, optimizer.saved)) else _CREATE_BY_NAME
    fix += f" The optimizer must be of a class, and have options, that keep {some(slots)}."
    return explained("optimizer-state-unread", message, fix, keys)


def _numbers_against_names(
    optimizer: OptimizerLoad, spare: list[str], lacking: list[str]
) -> Explained:
    keys = keys_of(optimizer.saved, spare) + keys_of(optimizer.wanted, lacking)
    if any(map(str.isdecimal, spare)):
        saved_way, wanted_way, fix = "numbers", "names", _LOAD_BY_NUMBER
    else:
        saved_way, wanted_way, fix = "names", "numbers", _CREATE_BY_NAME
    message = (
        f"The checkpoint {saved_way} the parameters of {optimizer.label} and the target "
        f"{wanted_way} them. For {counted(len(keys), 'key')}, nothing proves which number is which "
        "name."
    )
    return explained("optimizer-numbering", message, fix, keys)


def _never_trained(optimizer: OptimizerLoad, parameter: str) -> Explained:
    if optimizer.saved:
        cause = "It never had a gradient before the save: it was frozen or unused, or it is new."
    else:
        cause = "No parameter has any: it was saved before its first step, or keeps no state."
    message = f"The checkpoint has no state at all for {_title(optimizer, parameter)}. {cause}"
    fix = f"To start it afresh, load with {optimizer.load.partial_planner}. Or freeze it."
    keys = list(optimizer.wanted[parameter].values())
    severity = optimizer.load.target.lacking(keys)
    return explained("parameter-state-missing", message, fix, keys, severity)


def _dropped(optimizer: OptimizerLoad, parameter: str) -> Explained:
    trainable = parameter in optimizer.live and optimizer.live[parameter].trainable
    if trainable:
        cause = "It is trainable, but has had no gradient yet, so it has no state to fill."
    else:
        cause = "It is now frozen, has left the optimizer, or has had no gradient yet."
    title = _title(optimizer, parameter)
    message = f"The saved state for {title} will be silently dropped. {cause}"
    fix = "If it is to be trained, let it require a gradient, and create its state before the load."
    keys = list(optimizer.saved[parameter].values())
    return explained("parameter-state-unread", message, fix, keys, "error" if trainable else None)


def _partial(optimizer: OptimizerLoad, parameter: str) -> Explained:
    saved, wanted = optimizer.saved[parameter], optimizer.wanted[parameter]
    lacking = {slot: key for slot, key in wanted.items() if slot not in saved}
    spare = {slot: key for slot, key in saved.items() if slot not in wanted}
    faults = []
    if lacking:
        faults.append(f"the checkpoint lacks {some(lacking)}")
    if spare:
        faults.append(f"nothing will read its {some(spare)}")
    title = _title(optimizer, parameter)
    message = f"The state for {title} matches only in part: {', and '.join(faults)}."
    fix = "Use the optimizer class and options (amsgrad, momentum) of the run that saved."
    keys = [*lacking.values(), *spare.values()]
    severity = None if spare else optimizer.load.target.lacking(keys)
    return explained("parameter-state-partial", message, fix, keys, severity)
