"""Rehearse an optimizer's `load_state_dict` on its state, which torch does not take as it is.

torch casts the state to its parameter's dtype, and rebuilds whatever can be iterated. `report.py`
calls `rehearse_optimizers`. Parameters that are alike in dtypes and entries are rehearsed once, as
tensors of no elements on a stand-in of the optimizer's class.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from dcp_inspect.findings import Aspect, Severity
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.holdings.leaves import leaves
from dcp_inspect.holdings.torch_private import has_load_hooks
from dcp_inspect.keys.matching import Shape, ancestors
from dcp_inspect.keys.optimizer_keys import group_prefix, is_of_optimizer
from dcp_inspect.preflight.load import Explained, Load, explained, optimizer_label
from dcp_inspect.preflight.rehearsal.verdict import CannotRehearse, Verdict, is_raised_by_torch
from dcp_inspect.preflight.target.describe import LiveTarget
from dcp_inspect.preflight.target.live_optimizers import LiveOptimizer
from dcp_inspect.preflight.tensors import loss_of_cast
from dcp_inspect.wording import describe_error, some

_Slots = dict[str, str]
"""One parameter's state: the target's key for each entry. A nested entry's name has dots."""

_TRAINED_DTYPES = ("float16", "bfloat16", "float32", "float64")
_OWN_LOAD = (
    "Give the optimizer's class a load_state_dict that calls torch's, and then puts these entries "
    "of the given state dict back into self.state as they are."
)


class _Sample(NamedTuple):
    """A parameter to rehearse."""

    optimizer_class: type[Optimizer]
    options: Mapping[str, Any]
    dtype: torch.dtype
    slots: _Slots


class _Change(NamedTuple):
    old: str
    new: str
    is_harmful: bool


@dataclass(frozen=True)
class _Subject:
    """The optimizer that the findings are about."""

    load: Load
    values: Mapping[str, Any]
    label: str
    live: LiveOptimizer | None


def rehearse_optimizers(load: Load, live: LiveTarget) -> Verdict:
    verdict = Verdict()
    states = _states(load)
    dtypes_by_shape = _model_dtypes(load) if states.keys() - live.optimizers.keys() else {}
    loaded_prefixes = set(map(group_prefix, load.matched))
    for prefix in load.target.parameters:
        if prefix not in loaded_prefixes:
            continue
        state, label = states.get(prefix, {}), optimizer_label(prefix)
        subject = _Subject(load, live.values, label, live.optimizers.get(prefix))
        if subject.live is None:
            text = f"the live groups and load_state_dict of {label} (pass it in made_from=)"
            verdict.not_checked.append(Aspect("groups", text))
            samples = _presumed_samples(load, state, dtypes_by_shape)
        elif all(_loads_as_torch_does(group.optimizer) for group in subject.live.groups):
            samples = _live_samples(subject.live, state)
        else:
            text = f"what {label} does in a load_state_dict or load hooks of its own"
            verdict.not_checked.append(Aspect("rehearsal", text))
            continue
        try:
            verdict.faults += _review(subject, samples)
        except CannotRehearse:
            text = f"load_state_dict of {label}, which it takes the real state to try"
            verdict.not_checked.append(Aspect("rehearsal", text))
    return verdict


def _loads_as_torch_does(optimizer: Optimizer) -> bool:
    """Other code might communicate, or change the objects that it can reach."""
    method = getattr(optimizer.load_state_dict, "__func__", None)
    return method is Optimizer.load_state_dict and not has_load_hooks(optimizer)


def _states(load: Load) -> dict[str, dict[str, _Slots]]:
    """The target's optimizer state, by prefix and parameter."""
    owners: dict[str, tuple[str, str]] = {}
    for prefix, labels in load.target.parameters.items():
        owners.update((f"{prefix}state.{label}", (prefix, str(label))) for label in labels)
    states: dict[str, dict[str, _Slots]] = defaultdict(lambda: defaultdict(dict))
    for key in load.wanted:
        for parent in ancestors(key) if "state." in key else ():
            if parent in owners:
                prefix, label = owners[parent]
                states[prefix][label][key[len(parent) + 1 :]] = key
                break
    return states


def _live_samples(live: LiveOptimizer, state: Mapping[str, _Slots]) -> Iterator[_Sample]:
    for optimizer, options, parameters in live.groups:
        # torch makes a deep copy of the options, which must not reach the user's objects.
        switches = {name: value for name, value in options.items() if type(value) is bool}
        for label, parameter in parameters.items():
            if label in state:
                yield _Sample(type(optimizer), switches, parameter.dtype, state[label])


def _model_dtypes(load: Load) -> dict[Shape, set[str]]:
    """The dtypes that the model's tensors of each shape have."""
    dtypes = defaultdict(set)
    for key, entry in load.wanted.items():
        if entry.shape and entry.dtype in _TRAINED_DTYPES and not is_of_optimizer(key):
            dtypes[entry.shape].add(str(entry.dtype))
    return dtypes


def _presumed_samples(
    load: Load, state: Mapping[str, _Slots], dtypes_by_shape: Mapping[Shape, set[str]]
) -> Iterator[_Sample]:
    """Without the live optimizer, the model's tensors of the state's shape show the dtype."""
    for slots in state.values():
        for slot, key in slots.items():
            entry = load.wanted[key]
            dtypes = dtypes_by_shape.get(entry.shape or (), set())
            if len(dtypes) == 1 and entry.dtype not in dtypes:
                (dtype,) = dtypes
                yield _Sample(Optimizer, {}, getattr(torch, dtype), {slot: key})


def _review(subject: _Subject, samples: Iterator[_Sample]) -> list[Explained]:
    alike: dict[Hashable, list[_Sample]] = defaultdict(list)
    for sample in samples:
        entries = []
        for slot, key in sample.slots.items():
            wanted = subject.load.wanted[key]
            entries.append((slot, wanted.dtype or wanted.form, wanted.shape == ()))
        options = tuple(sample.options.items())
        alike[sample.optimizer_class, options, sample.dtype, *entries].append(sample)

    errors: dict[str, list[str]] = defaultdict(list)
    changes: dict[_Change, list[str]] = defaultdict(list)
    for group in alike.values():
        given = {slot: _stand_in(_after_load(subject, key)) for slot, key in group[0].slots.items()}
        try:
            loaded = _load_state(group[0], given)
        except Exception as error:
            is_incomplete = any(value is None for value in given.values())
            if is_incomplete or not is_raised_by_torch(error):
                raise CannotRehearse from error
            for sample in group:
                errors[describe_error(error)] += sample.slots.values()
            continue
        for slot, value in given.items():
            change = _change(slot, value, loaded.get(slot))
            if change:
                changes[change] += [sample.slots[slot] for sample in group]
    faults = [_raises(subject, text, keys) for text, keys in errors.items()]
    return faults + [_changed(subject, change, keys) for change, keys in changes.items()]


def _after_load(subject: _Subject, key: str) -> Any:
    """A value of the type that dcp.load leaves at the key."""
    wanted = subject.load.wanted[key]
    if wanted.defect("non-string-key"):
        return wanted.value  # it is not loaded, and the planner clears it unless it is plain
    return subject.values[key]


def _stand_in(value: Any) -> Any:
    """Of the same type, without the data. None if there is no such thing."""
    if isinstance(value, torch.Tensor):
        return torch.empty(0 if value.size() else (), dtype=value.dtype, device="cpu")
    if type(value) is np.ndarray:
        return np.zeros(0, value.dtype)
    if type(value) in (list, tuple):
        return type(value)(map(_stand_in, value))
    return value if type(value) in (bool, int, float, str, bytes) else None


def _load_state(sample: _Sample, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a parameter's state is after `load_state_dict`, by the same names as `given`."""
    parameter = torch.empty(0, dtype=sample.dtype, device="cpu")
    optimizer = object.__new__(sample.optimizer_class)  # its __init__ could do anything
    group = {**sample.options, "params": [parameter]}
    Optimizer.__setstate__(optimizer, {"defaults": {}, "state": {}, "param_groups": [group]})
    nested: dict[str, Any] = {}
    for slot, value in given.items():
        *parents, name = slot.split(".")
        branch = nested
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer.load_state_dict({"state": {0: nested}, "param_groups": [group | {"params": [0]}]})
    return {leaf.key: leaf.value for leaf in leaves(optimizer.state.get(parameter, {}))}


def _change(slot: str, before: Any, after: Any) -> _Change | None:
    if isinstance(before, str) and after != before:
        return _Change("the saved text", "another text", is_harmful=True)
    if not isinstance(before, torch.Tensor) or not isinstance(after, torch.Tensor):
        return None
    if before.dtype == after.dtype or slot == "step":  # torch gives that the dtype that it needs
        return None
    old, new = dtype_name(before.dtype), dtype_name(after.dtype)
    loss = loss_of_cast(old, new)
    # torch's own NAdam and ASGD have such single numbers, and train on with them rounded.
    is_harmful = loss != "" and before.ndim > 0
    effect = f": {loss}" if loss else ""
    return _Change(old, f"{new}, the parameter's dtype{effect}", is_harmful)


def _raises(subject: _Subject, error: str, keys: list[str]) -> Explained:
    message = (
        f"In a rehearsal, load_state_dict of {subject.label} raises for {some(keys, 3)}: {error}"
    )
    fix = "Keep only tensors and numbers in its state, or give it a load_state_dict of its own."
    return explained("optimizer-load-raises", message, fix, keys)


def _changed(subject: _Subject, change: _Change, keys: list[str]) -> Explained:
    message = (
        f"After the load, torch's load_state_dict silently turns {some(keys, 3)} from "
        f"{change.old} into {change.new}."
    )
    severity: Severity = "warning"
    if subject.live is None:
        message += f" That is no matter if {subject.label} has its own: pass it in made_from=."
    elif not subject.live.is_called_by_dcp:
        message += f" That is no matter if your own code restores {subject.label} in another way."
    elif change.is_harmful:
        severity = "error"
    return explained("optimizer-state-changed", message, _OWN_LOAD, keys, severity)
