"""Optimizer state that will not arrive, parameter by parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.matching import endings
from dcp_inspect.keys.optimizer_keys import BASE_RATES, group_prefix, is_flat_option
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.load import Explained, Load, explained
from dcp_inspect.preflight.optimizers.groups import AS_SAVED, OptimizerLoad, review_groups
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
# LambdaLR, CosineAnnealingWarmRestarts and CyclicLR. torch's others scale the present rate.
_OF_SCHEDULERS_THAT_USE_BASE_RATES = ("lr_lambdas", "T_0", "max_lrs")


def review_optimizers(load: Load, with_groups: bool) -> Iterator[Explained]:
    """`load` has the found rename applied, so that a wrapper is not taken for lost state."""
    target = load.target
    saved_prefixes = optimizer_keys.prefixes(load.index.keys)
    hollow = {f"{key}.".removesuffix("state.") for key in target.empty_dicts} & saved_prefixes
    prefixes = optimizer_keys.prefixes(target.entries) | hollow
    origins = _origins(load)
    wanted = optimizer_keys.by_parameter(optimizer_keys.state_keys(load.wanted, prefixes))
    saved = optimizer_keys.by_parameter(
        optimizer_keys.state_keys(load.source, prefixes | saved_prefixes)
    )
    for prefix in sorted(prefixes):
        if prefix not in origins and (unpaired := _unpaired(load, prefix, origins)):
            yield unpaired
        origin = origins.get(prefix, prefix)
        if origin not in saved_prefixes and prefix not in saved:
            continue
        stored = saved.get(origin, {}) | saved.get(prefix, {})
        optimizer = OptimizerLoad(
            load, prefix, stored, wanted.get(prefix, {}), load.groups.get(origin, {})
        )
        yield from _review_state(optimizer)
        faults = list(review_groups(optimizer)) if with_groups else []
        # Groups that are refused say more than each of their missing or unread options.
        start, refused = f"{prefix}param_groups.", any(f.severity == "error" for f in faults)
        options = [k for k in (*load.missing, *load.unread) if refused and k.startswith(start)]
        yield from (Explained(finding, options) for finding in faults)
    yield from _review_schedulers(load)


def _origins(load: Load) -> dict[str, str]:
    """The saved prefix of each optimizer whose groups are loaded."""
    pairs = (map(group_prefix, (key, load.source[key])) for key in load.matched)
    return {new: old for new, old in pairs if new is not None and old is not None}


def _unpaired(load: Load, prefix: str, origins: Mapping[str, str]) -> Explained | None:
    """An optimizer that gets no saved options, while some saved options go to no optimizer."""
    wanted = [key for key in load.missing if group_prefix(key) == prefix]
    unread = {key: group_prefix(key) for key in load.unread}
    spare = {key: owner for key, owner in unread.items() if owner not in (None, *origins.values())}
    if not wanted or not spare:
        return None
    saved = [key for key, owner in spare.items() if owner == prefix] or list(spare)
    wants_flat, is_flat = (all(map(is_flat_option, keys)) for keys in (wanted, saved))
    if wants_flat != is_flat:
        sides = ("checkpoint", "target") if is_flat else ("target", "checkpoint")
        message = (
            f"The {sides[0]} has an optimizer's options for each parameter, and the {sides[1]} for "
            f"each group. So nothing reads {some(saved, 2)}, and nothing fills {some(wanted, 2)}."
        )
        fix = (
            f"Get and set the optimizer's state with "
            f"options=StateDictOptions(flatten_optimizer_state_dict={is_flat}), as it was saved."
        )
        return explained("parameter-group-mismatch", message, fix, wanted + saved)
    if prefix in spare.values() or any(key.startswith(f"{prefix}state.") for key in load.matched):
        return None
    names = sorted({str(owner)[:-1] for owner in spare.values()})
    message = (
        f"The checkpoint has nothing for the optimizer {quoted(prefix[:-1])}, and nothing reads "
        f"the saved optimizer {some(names)}. A partial load would start it afresh."
    )
    fix = "Give it the name that it was saved under. If it is new, remove it from the target."
    keys = [key for key in load.missing if key.startswith(f"{prefix}state.")]
    return explained("key-missing", message, fix, wanted + keys)


def _review_schedulers(load: Load) -> Iterator[Explained]:
    """A scheduler lists a rate for each group by position, however the optimizer finds its own."""
    for key in (key for key in load.matched if key.endswith(BASE_RATES)):
        own, saved = load.wanted[key].value, load.objects.get(load.source[key])
        if not (isinstance(own, list) and isinstance(saved, list)) or own == saved:
            continue
        if len(own) != len(saved):
            what = f"{counted(len(saved), 'group')}, and the optimizer now has {len(own):,}"
        elif sorted(map(repr, own)) == sorted(map(repr, saved)):
            what = "the groups in another order"
        else:
            continue
        root = key.removesuffix(BASE_RATES)
        harmed = any(root + entry in load.wanted for entry in _OF_SCHEDULERS_THAT_USE_BASE_RATES)
        message = (
            f"The scheduler's {quoted(key)} was saved for {what}. A step that uses those rates "
            "raises, or gives a group the wrong one."
        )
        yield explained(
            "parameter-group-mismatch", message, AS_SAVED, [key], "error" if harmed else "warning"
        )


def _review_state(optimizer: OptimizerLoad) -> Iterator[Explained]:
    saved, wanted = optimizer.saved, optimizer.wanted
    if saved and not wanted:
        yield _fresh(optimizer)
        return
    spare, lacking = saved.keys() - wanted.keys(), wanted.keys() - saved.keys()
    numbered = any(map(str.isdecimal, spare))
    if spare and lacking and numbered != any(map(str.isdecimal, lacking)):
        yield _numbers_against_names(optimizer, numbered)
        return
    live, names = optimizer.live, optimizer.names

    def title(parameter: str) -> str:
        name = f"{parameter} ({quoted(names[parameter])})" if parameter in names else None
        return f"parameter {name or quoted(parameter)} of {optimizer.label}"

    for parameter, slots in wanted.items():
        if parameter not in saved:
            yield _never_trained(optimizer, title(parameter), list(slots.values()))
        elif slots.keys() != saved[parameter].keys():
            yield _partial(optimizer.load, title(parameter), saved[parameter], slots)
    dropped = [parameter for parameter in saved if parameter not in wanted]
    held = _endings(optimizer.load) if dropped else set()
    for parameter in dropped:
        # The rest belongs to a part of the model that is elsewhere, such as another stage.
        if parameter.isdecimal() or unwrapped(parameter) in held:
            trainable = parameter in live and live[parameter].trainable
            keys = list(saved[parameter].values())
            yield _dropped(title(parameter), keys, trainable)


def _endings(load: Load) -> set[tuple[str, ...]]:
    """Whatever could be the name of a parameter that the target has."""
    names = [key for key, entry in load.wanted.items() if entry.shape is not None]
    for prefix in load.target.groups:
        names += map(str, load.target.listed_parameters(prefix))
    return endings(names)


def _fresh(optimizer: OptimizerLoad) -> Explained:
    keys = [key for slots in optimizer.saved.values() for key in slots.values()]
    size = byte_size(sum(map(optimizer.load.nbytes, keys)))
    message = (
        f"Nothing will read the saved state of {optimizer.label}: 0 of "
        f"{counted(len(keys), 'state entry', 'state entries')} ({size}) will be restored, and "
        "torch will not say so. It fills only what the target already has, and an optimizer has "
        "no state before its first step."
    )
    fix = _CREATE_BY_NUMBER if all(map(str.isdecimal, optimizer.saved)) else _CREATE_BY_NAME
    slots = some({slot: None for own in optimizer.saved.values() for slot in own})
    fix += f" The optimizer must be of a class, and have options, that keep {slots}."
    return explained("optimizer-state-unread", message, fix, keys)


def _numbers_against_names(optimizer: OptimizerLoad, numbered: bool) -> Explained:
    sides = (optimizer.saved, optimizer.wanted)
    keys = [
        key
        for own, other in (sides, sides[::-1])
        for parameter in own
        if parameter not in other
        for key in own[parameter].values()
    ]
    message = (
        f"The checkpoint {'numbers' if numbered else 'names'} the parameters of {optimizer.label} "
        f"and the target {'names' if numbered else 'numbers'} them. For "
        f"{counted(len(keys), 'key')}, nothing proves which number is which name."
    )
    fix = (
        "Load into optimizer.state_dict(), after one step with zero gradients, as it was saved."
        if numbered
        else _CREATE_BY_NAME
    )
    return explained("optimizer-numbering", message, fix, keys)


def _never_trained(optimizer: OptimizerLoad, title: str, keys: list[str]) -> Explained:
    message = f"The checkpoint has no state at all for {title}. " + (
        "It never had a gradient before the save: it was frozen or unused, or it is new."
        if optimizer.saved
        else "No parameter has any: it was saved before its first step, or keeps no state."
    )
    fix = f"To start it afresh, load with {optimizer.load.partial_planner}. Or freeze it."
    return explained(
        "parameter-state-missing", message, fix, keys, optimizer.load.target.lacking(keys)
    )


def _dropped(title: str, keys: list[str], trainable: bool) -> Explained:
    message = f"The saved state for {title} will be silently dropped. " + (
        "It is trainable, but has had no gradient yet, so it has no state to fill."
        if trainable
        else "It is now frozen, has left the optimizer, or has had no gradient yet."
    )
    fix = "If it is to be trained, let it require a gradient, and create its state before the load."
    return explained("parameter-state-unread", message, fix, keys, "error" if trainable else None)


def _partial(
    load: Load, title: str, saved: Mapping[str, str], wanted: Mapping[str, str]
) -> Explained:
    lacking = {slot: key for slot, key in wanted.items() if slot not in saved}
    spare = {slot: key for slot, key in saved.items() if slot not in wanted}
    parts = [f"the checkpoint lacks {some(lacking)}"] if lacking else []
    parts += [f"nothing will read its {some(spare)}"] if spare else []
    message = f"The state for {title} matches only in part: {', and '.join(parts)}."
    fix = "Use the optimizer class and options (amsgrad, momentum) of the run that saved."
    keys = [*lacking.values(), *spare.values()]
    severity = None if spare else load.target.lacking(keys)
    return explained("parameter-state-partial", message, fix, keys, severity)
