"""Whether the loaded parameter groups line up with the optimizer's.

torch's own `set_optimizer_state_dict` and `load_state_dict` decide, on a stand-in with the same
groups. Each loaded group carries a mark, which shows whose options a live group ends up with.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from os.path import commonprefix
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

from dcp_inspect.findings import Finding, Severity
from dcp_inspect.keys.matching import endings
from dcp_inspect.keys.optimizer_keys import Groups, members, recorded_names
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load, Parameter
from dcp_inspect.preflight.planner import parameter_names, translated
from dcp_inspect.wording import counted, describe_error, printable, quoted, some

Slots = Mapping[str, Mapping[str, str]]
"""parameter -> slot -> key"""

AS_SAVED = "Build the optimizer with the parameters, groups and order of the run that saved."
_NOT_EMPTY = "Build the optimizer without its empty parameter groups."
_TRANSLATE = (
    "If that is the same group under other names, load with "
    "planner=dcp_inspect.RenamingPlanner(report.rename), which puts the target's names in it."
)
_Fault = tuple[str, str, str, Severity]
"""The end of a key, what is wrong, the fix and the severity."""


@dataclass(frozen=True)
class OptimizerLoad:
    """One optimizer of the target, and the saved one whose keys it gets."""

    load: Load
    prefix: str
    saved: Slots
    wanted: Slots
    saved_groups: Groups

    @property
    def label(self) -> str:
        return f"the optimizer {quoted(self.prefix[:-1])}" if self.prefix else "the optimizer"

    @property
    def groups(self) -> Groups:
        return self.load.target.groups.get(self.prefix, {})

    @cached_property
    def live(self) -> dict[str, Parameter]:
        return self.load.target.live_parameters(self.prefix)

    @cached_property
    def names(self) -> dict[str, str]:
        """Of numbered parameters."""
        return recorded_names(self.groups) | self.load.target.live_names(self.prefix)

    @cached_property
    def options(self) -> dict[str, dict[str, Any]]:
        """The saved ones, by a group's number or, if they are flattened, a parameter's name."""
        found: dict[str, dict[str, Any]] = defaultdict(dict)
        start = f"{self.prefix}param_groups"
        for key, saved in self.load.source.items():
            if key.startswith(start) and saved in self.load.objects:
                owner, _, option = key[len(start) + 1 :].rpartition(".")
                found[owner][option] = self.load.objects[saved]
        if isinstance(whole := found.pop("", {}).get(""), list):  # up to torch 2.3
            found |= {str(n): group for n, group in enumerate(whole) if isinstance(group, dict)}
        return found


def review_groups(optimizer: OptimizerLoad) -> Iterator[Finding]:
    review = _nested if optimizer.groups else _flat
    for ending, what, fix, severity in review(optimizer):
        key = f"{optimizer.prefix}param_groups{ending}"
        message = f"In {optimizer.label}, {what}."
        yield CODES.finding("parameter-group-mismatch", message, fix, key, severity=severity)


def _flat(optimizer: OptimizerLoad) -> Iterator[_Fault]:
    """As flatten_optimizer_state_dict saves them, with each parameter's options."""
    own = [list(group) for group in optimizer.load.target.optimizers.get(optimizer.prefix, ())]
    if [] in own:
        try:
            _rehearse(optimizer, own, None)
        except Exception as error:
            what = (
                f"group {own.index([])} has no parameters, which the flattened form cannot restore"
            )
            yield "", f"{what}: torch raises {describe_error(error)}", _NOT_EMPTY, "error"
            return
    for number, names in enumerate(own):
        yield from _changed_options(optimizer, number, {name: name for name in names}, names[:1])


def _nested(optimizer: OptimizerLoad) -> Iterator[_Fault]:
    own, saved = members(optimizer.groups), members(optimizer.saved_groups)
    if not saved or not own:
        return
    if optimizer.load.translates:
        names = parameter_names(optimizer.load.source, optimizer.load.wanted, optimizer.prefix)
        saved = {n: translated(old, own[n], names) if n in own else old for n, old in saved.items()}
    whole = f"{optimizer.prefix}param_groups" in optimizer.load.wanted
    # torch reads only as many groups as the target has, unless they are one object.
    loaded = saved if whole else {number: saved.get(number, own[number]) for number in own}
    yield from _other_parameters(optimizer)
    stateless = _trainable_without_state(optimizer)
    if saved == own and all(own.values()) and not stateless:
        return
    try:
        origins = _rehearse(optimizer, list(own.values()), loaded)
    except Exception as error:
        yield _refusal(optimizer, own, loaded, stateless, error)
        return
    present = {name for names in own.values() for name in names}
    homes = {name: number for number, names in saved.items() for name in names}
    for (number, listed), origin in zip(own.items(), origins, strict=True):
        if origin is None:
            before = some(saved.get(number, []), 3) or "no parameters"
            what = (
                f"group {number} ({some(listed, 3) or 'which is empty'}) gets no options, not even "
                f"a learning rate, so that step() raises KeyError. It was saved with {before}"
            )
            theirs = saved.get(number, [])
            stale = len(theirs) == len(listed) and present.isdisjoint(theirs)
            fix = _NOT_EMPTY if not listed else _TRANSLATE if stale else AS_SAVED
            yield f".{number}.params", what, fix, "error"
        elif _is_numbered_state_lost(optimizer, listed, loaded[origin]):
            what = (
                f"group {number} is saved with the names {some(loaded[origin], 3)}, and its state "
                "with numbers, so that load_state_dict gives that state to no parameter"
            )
            yield f".{number}.params", what, _TRANSLATE, "error"
        else:
            own_homes = {name: homes[name] for name in listed if name in homes}
            yield from _changed_options(optimizer, number, own_homes, [origin])


def _is_numbered_state_lost(optimizer: OptimizerLoad, own: list[Any], loaded: list[Any]) -> bool:
    """torch looks for a parameter's state under what the loaded group has in its position."""
    return any(
        type(number) is int and type(name) is str and str(number) in optimizer.saved
        for number, name in zip(own, loaded, strict=False)
    )


def _trainable_without_state(optimizer: OptimizerLoad) -> list[str]:
    return [
        name
        for name, parameter in (optimizer.live.items() if optimizer.wanted else ())
        if parameter.trainable
        and not name.isdecimal()
        and name not in optimizer.wanted
        and name not in optimizer.saved
    ]


def _rehearse(
    optimizer: OptimizerLoad, own: Sequence[Sequence[Any]], loaded: Mapping[str, list[Any]] | None
) -> list[str | None]:
    """For each live group, the loaded group whose options it gets. Raises what torch raises."""
    serial = count()
    alias: dict[Any, str] = defaultdict(lambda: f"p{next(serial)}")  # names may not have dots
    trainable = {*optimizer.wanted, *_trainable_without_state(optimizer)}
    model = torch.nn.ParameterDict()
    for name in (name for group in own for name in group):
        model[alias[name]] = torch.nn.Parameter(
            torch.empty(0, device="cpu"), str(name) in trainable
        )
    for name, twin in _twins(optimizer):  # torch treats a tied parameter in its own way
        if name in alias and twin not in alias:
            model.add_module(alias[twin], torch.nn.ParameterList([model[alias[name]]]))
            alias[twin] += ".0"
    groups = [{"params": [model[alias[name]] for name in group]} for group in own]
    stand_in = torch.optim.Optimizer(groups, {"mark": None})
    stand_in.state.update({parameter: {} for parameter in model.values()})  # or torch would step
    if loaded is None:
        state: Any = {f"param_groups.{name}.mark": None for name in model}
    else:
        numbered = all(type(name) is int for group in own for name in group)
        state = {
            "state": {} if numbered else {alias[name]: {} for name in optimizer.wanted},
            "param_groups": [
                {"params": [alias[name] for name in names], "mark": number}
                for number, names in loaded.items()
            ],
        }
    # Without named state, this goes straight to load_state_dict.
    set_optimizer_state_dict(model, stand_in, state)
    return [group.get("mark") for group in stand_in.param_groups]


def _twins(optimizer: OptimizerLoad) -> Iterator[tuple[str, str]]:
    """Each name that a tied key may have inside its model, with the other key's name there."""
    for first, *others in optimizer.load.target.ties:
        for other in others:
            start = len(commonprefix([first.split("."), other.split(".")]))  # noqa: RUF071
            for depth in range(start + 1):
                one, two = (".".join(key.split(".")[depth:]) for key in (first, other))
                yield from ((one, two), (two, one))


def _refusal(
    optimizer: OptimizerLoad,
    own: Mapping[str, list[Any]],
    loaded: Mapping[str, list[Any]],
    stateless: list[str],
    error: Exception,
) -> _Fault:
    if stateless and not isinstance(error, ValueError):
        what = f"{some(stateless)} can be trained but has no state, which set_state_dict refuses"
        fix = f"Freeze it. Or load into a new optimizer, with {optimizer.load.partial_planner}."
        return "", what, fix, "error"
    raises = f"torch raises {describe_error(error)}".rstrip(".")
    for number in dict.fromkeys([*own, *loaded]):
        now, before = own.get(number, []), loaded.get(number, [])
        if len(now) != len(before):
            what = (
                f"group {number} has {counted(len(now), 'parameter')} and was saved with "
                f"{len(before):,}"
            )
            return f".{number}.params", f"{what}, so {raises}", AS_SAVED, "error"
    if not all(own.values()):
        return "", f"several groups have no parameters, so {raises}", _NOT_EMPTY, "error"
    return "", f"the groups hold other parameters than were saved, so {raises}", AS_SAVED, "error"


def _changed_options(
    optimizer: OptimizerLoad, number: object, homes: Mapping[Any, str], origin: Sequence[str]
) -> Iterator[_Fault]:
    """`homes` says where each parameter's options were saved, and `origin` whose it will get."""
    options = optimizer.options
    new = options.get(origin[0], {}) if origin else {}
    changes = {
        name: f"{printable(option)} {printable(new[option], 40)} in place of {printable(old, 40)}"
        for name, home in homes.items()
        if home not in origin
        for option, old in options.get(home, {}).items()
        if option in new
        and option not in ("params", "param_names")
        and repr(old) != repr(new[option])
    }
    if changes:
        what = (
            f"group {number} gets other options than were saved for {some(changes)}: "
            f"{next(iter(changes.values()))}"
        )
        ending = f".{number}.params" if optimizer.groups else f".{next(iter(changes))}"
        yield ending, what, f"If that is not meant: {AS_SAVED}", "warning"


def _other_parameters(optimizer: OptimizerLoad) -> Iterator[_Fault]:
    """A number gets the state of that number, whichever parameter had it."""
    before, now = recorded_names(optimizer.saved_groups), optimizer.names
    changed = [n for n in now if n in before and unwrapped(before[n]) != unwrapped(now[n])]
    # A name that the target does not know at all may just be the parameter's old one.
    known = endings([*optimizer.load.wanted, *now.values()]) if changed else set()

    def gets_anothers_state(n: str) -> bool:
        old, keys = unwrapped(before[n]), optimizer.wanted.get(n, {}).values()
        keeps_number = all(f"state.{n}." in optimizer.load.source.get(key, "") for key in keys)
        is_only_wrapped = unwrapped(now[n])[-len(old) :] == old
        return old in known and bool(keys) and keeps_number and not is_only_wrapped

    for number, parameters in members(optimizer.groups).items():
        listed = set(map(str, parameters))
        if wrong := next((n for n in changed if n in listed and gets_anothers_state(n)), None):
            what = (
                f"group {number} has other parameters, or has them in another order, so that "
                f"{quoted(now[wrong])} gets the state of {quoted(before[wrong])}"
            )
            yield f".{number}.params", what, AS_SAVED, "error"
