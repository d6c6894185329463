"""Whether the loaded parameter groups line up with the optimizer's. For `review.py`.

torch decides, in a rehearsal. This module says what the outcome means, and how to cure it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dcp_inspect.findings import Finding, Severity
from dcp_inspect.keys.optimizer_keys import members
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.optimizers.pairing import AS_SAVED, OptimizerLoad
from dcp_inspect.preflight.planner import translated
from dcp_inspect.preflight.rehearsal.optimizer_groups import StandInOptimizer
from dcp_inspect.wording import counted, describe_error, printable, some

_NOT_EMPTY = "Build the optimizer without its empty parameter groups."
_NOT_FLATTENED = "Use a later torch, or save and load without flatten_optimizer_state_dict."
_TRANSLATE = (
    "If that is the same group under other names, load with "
    "planner=dcp_inspect.RenamingPlanner(report.rename), which puts the target's names in it."
)

_Lists = dict[str, list[Any]]
"""Each group's parameters, by the group's number."""


def review_groups(optimizer: OptimizerLoad) -> Iterator[Finding]:
    return _review_lists(optimizer) if optimizer.groups else _review_flattened(optimizer)


def _mismatch(
    optimizer: OptimizerLoad, entry: str, what: str, fix: str, severity: Severity = "error"
) -> Finding:
    """`entry` is the part of the key after `param_groups`, if the finding is about one."""
    key = f"{optimizer.prefix}param_groups.{entry}".removesuffix(".")
    message = f"In {optimizer.label}, {what}."
    return CODES.finding("parameter-group-mismatch", message, fix, key, severity=severity)


def _raises(error: Exception) -> str:
    return f"torch raises {describe_error(error)}".rstrip(".")


def _review_flattened(optimizer: OptimizerLoad) -> Iterator[Finding]:
    """As flatten_optimizer_state_dict saves them, with each parameter's options."""
    target = optimizer.load.target
    live_groups = [list(group) for group in target.optimizers.get(optimizer.prefix, ())]
    groups = live_groups or [target.parameters.get(optimizer.prefix, [])]
    if any(groups) and ([] in groups or target.ties):
        try:
            _stand_in(optimizer, _thinned(optimizer, groups)).load_flattened()
        except Exception as error:
            if [] in groups:
                cause, fix = f"group {groups.index([])} has no parameters", _NOT_EMPTY
            else:
                cause, fix = "parameters are tied", _NOT_FLATTENED
            what = f"{cause}, which the flattened form cannot restore: {_raises(error)}"
            yield _mismatch(optimizer, "", what, fix)
            return
    for number, names in enumerate(live_groups):
        if names:  # a group takes the options of its first parameter
            saved_in = {name: name for name in names}
            yield from _review_options(optimizer, str(number), saved_in, names[0])


def _review_lists(optimizer: OptimizerLoad) -> Iterator[Finding]:
    wanted = members(optimizer.groups)
    saved = _saved_lists(optimizer, wanted)
    if not saved or not wanted:
        return
    loaded = saved
    if f"{optimizer.prefix}param_groups" not in optimizer.load.wanted:
        # Unless the groups are one object, torch reads only as many as the target has.
        loaded = {number: saved.get(number, wanted[number]) for number in wanted}
    if saved == wanted:
        if not optimizer.live and all(wanted.values()):
            return  # a stand-in would know nothing that torch could object to
        # torch's pairing is quadratic, and equal lists pair alike however long they are.
        thinned = _thinned(optimizer, list(wanted.values()))
        wanted = loaded = saved = dict(zip(wanted, thinned, strict=True))
    try:
        arrivals = _stand_in(optimizer, list(wanted.values())).load(loaded, optimizer.wanted)
    except Exception as error:
        yield _refusal(optimizer, wanted, loaded, error)
        return

    saved_in: dict[Any, str] = {}
    for number, names in saved.items():
        saved_in.update(dict.fromkeys(names, number))
    for number, (origin, lost_state) in zip(wanted, arrivals, strict=True):
        if origin is None:
            yield _without_options(optimizer, number, wanted, saved.get(number, []))
        elif any(str(parameter) in optimizer.saved for parameter in lost_state):
            what = (
                f"group {number} is saved with the parameters {some(loaded[origin], 3)}, so that "
                f"load_state_dict gives the state of {some(lost_state, 3)} to no parameter"
            )
            yield _mismatch(optimizer, f"{number}.params", what, _TRANSLATE)
        else:
            known = {name: saved_in[name] for name in wanted[number] if name in saved_in}
            yield from _review_options(optimizer, number, known, origin)


def _saved_lists(optimizer: OptimizerLoad, wanted: _Lists) -> _Lists:
    """As the planner leaves them."""
    saved = members(optimizer.saved_groups)
    if optimizer.load.translates:
        names = optimizer.among.translations.get(optimizer.prefix, {})
        for number in saved.keys() & wanted.keys():
            saved[number] = translated(saved[number], wanted[number], names)
    return saved


def _stand_in(optimizer: OptimizerLoad, groups: Sequence[Sequence[Any]]) -> StandInOptimizer:
    trainable = {*optimizer.wanted, *_trainable_without_state(optimizer)}
    return StandInOptimizer(groups, trainable, optimizer.among.twins)


def _thinned(optimizer: OptimizerLoad, groups: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """One parameter of each kind that torch tells apart, and all that are tied."""
    stateless = set(_trainable_without_state(optimizer))
    thinned = []
    for group in groups:
        by_kind: dict[object, Any] = {}
        for label in group:
            tie = label if label in optimizer.among.twins else None
            by_kind.setdefault((str(label) in optimizer.wanted, label in stateless, tie), label)
        thinned.append(list(by_kind.values()))
    return thinned


def _trainable_without_state(optimizer: OptimizerLoad) -> list[str]:
    """Named parameters only, and none if the whole optimizer has no state."""
    if not optimizer.wanted:
        return []
    names = []
    for name, parameter in optimizer.live.items():
        has_state = name in optimizer.wanted or name in optimizer.saved
        if parameter.trainable and not has_state and not name.isdecimal():
            names.append(name)
    return names


def _refusal(optimizer: OptimizerLoad, wanted: _Lists, loaded: _Lists, error: Exception) -> Finding:
    """The likeliest cause of what torch raised."""
    stateless, raises = _trainable_without_state(optimizer), _raises(error)
    if stateless and not isinstance(error, ValueError):
        what = f"{some(stateless)} can be trained but has no state, which set_state_dict refuses"
        fix = f"Freeze it. Or load into a new optimizer, with {optimizer.load.partial_planner}."
        return _mismatch(optimizer, "", what, fix)
    for number in dict.fromkeys([*wanted, *loaded]):
        now, before = len(wanted.get(number, [])), len(loaded.get(number, []))
        if now != before:
            what = f"group {number} has {counted(now, 'parameter')} and was saved with {before:,}"
            return _mismatch(optimizer, f"{number}.params", f"{what}, so {raises}", AS_SAVED)
    if not all(wanted.values()):
        what = f"several groups have no parameters, so {raises}"
        return _mismatch(optimizer, "", what, _NOT_EMPTY)
    what = f"the groups hold other parameters than were saved, so {raises}"
    return _mismatch(optimizer, "", what, AS_SAVED)


def _without_options(
    optimizer: OptimizerLoad, number: str, wanted: _Lists, saved_names: list[Any]
) -> Finding:
    names = wanted[number]
    what = (
        f"group {number} ({some(names, 3) or 'which is empty'}) gets no options, not even a "
        "learning rate, so that step() raises KeyError. It was saved with "
        f"{some(saved_names, 3) or 'no parameters'}"
    )
    all_names = set().union(*wanted.values())
    if not names:
        fix = _NOT_EMPTY
    elif len(saved_names) == len(names) and all_names.isdisjoint(saved_names):
        fix = _TRANSLATE
    else:
        fix = AS_SAVED
    return _mismatch(optimizer, f"{number}.params", what, fix)


def _review_options(
    optimizer: OptimizerLoad, number: str, saved_in: Mapping[Any, str], origin: str
) -> Iterator[Finding]:
    """The group gets the options of `origin`. `saved_in` says whose each parameter had."""
    changes = {}
    for name, home in saved_in.items():
        change = _changed_option(optimizer, home, origin) if home != origin else None
        if change:
            changes[name] = change
    if changes:
        first = next(iter(changes))
        what = (
            f"group {number} gets other options than were saved for {some(changes)}: "
            f"{changes[first]}"
        )
        entry = f"{number}.params" if optimizer.groups else first
        yield _mismatch(optimizer, entry, what, f"If that is not meant: {AS_SAVED}", "warning")


def _changed_option(optimizer: OptimizerLoad, before: str, now: str) -> str | None:
    """One option that differs between two saved groups, in words."""
    new_options = optimizer.options.get(now, {})
    for option, old in optimizer.options.get(before, {}).items():
        if option in new_options and option not in ("params", "param_names"):
            new = new_options[option]
            if repr(old) != repr(new):
                return f"{printable(option)} {printable(new, 40)} in place of {printable(old, 40)}"
    return None
