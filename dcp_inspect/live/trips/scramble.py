"""Makes the destination wrong everywhere, so that only a real load can make it right."""

from __future__ import annotations

import random
from collections.abc import MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.stateful import Stateful

from dcp_inspect.holdings.leaves import Leaf, leaves, rebuilt
from dcp_inspect.holdings.pieces import local_part
from dcp_inspect.live.state.digests import object_digest
from dcp_inspect.live.trips.truth import Truth, comparable, scrambled

_NOT_LOADED = "<not loaded>"


def scramble(state: MutableMapping[Any, Any], truth: Truth) -> dict[str, Any]:
    """Returns the keys that a Stateful was handed a wrong value for, each with that Stateful."""
    # A generator refuses a made-up state, but drawing from it changes it just as well.
    random.random(), np.random.random(), torch.rand(1)
    offered: dict[str, Any] = {}
    for name in sorted(state, key=str):  # one order on all ranks, for the sake of collectives
        if isinstance(state[name], Stateful):
            offered |= dict.fromkeys(_scramble_stateful(name, state[name], truth), state[name])
        else:
            state[name] = rebuilt({name: state[name]}, partial(_plain, truth))[name]
    return offered


def _plain(truth: Truth, leaf: Leaf) -> Any:
    if isinstance(leaf.value, torch.Tensor):
        _overwrite(leaf, truth)
    elif _already_right(leaf, truth):
        other = _perturbed(leaf.value, floats_only=False)
        return other if object_digest(other) != object_digest(leaf.value) else _NOT_LOADED
    return leaf.value


def _scramble_stateful(name: Any, stateful: Stateful, truth: Truth) -> set[str]:
    """Through `load_state_dict`, since `state_dict` may return copies. If the Stateful validates
    what it is given, only its floating-point tensors are scrambled, or else nothing."""
    original = {name: stateful.state_dict()}
    floats = {leaf.key for leaf in leaves(original) if _is_float_tensor(leaf.value)}
    backups = [
        (piece.tensor, piece.tensor.detach().clone())
        for leaf in leaves(original)
        if isinstance(leaf.value, torch.Tensor)
        and leaf.key not in floats
        and comparable(leaf, truth)
        for piece in local_part(leaf.key, leaf.value).pieces
    ]
    offered: set[str] = set()
    with suppress(Exception):
        stateful.load_state_dict(rebuilt(original, partial(_inside, truth, offered))[name])
        stateful.state_dict()
        return offered
    with suppress(Exception), torch.no_grad():
        for tensor, backup in backups:
            tensor.copy_(backup)
        stateful.load_state_dict(original[name])
        return offered & floats
    return set()


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype.is_floating_point


def _inside(truth: Truth, offered: set[str], leaf: Leaf) -> Any:
    if isinstance(leaf.value, torch.Tensor):
        if _overwrite(leaf, truth):
            offered.add(leaf.key)
    elif _already_right(leaf, truth):
        # The rest of an optimizer's groups says which state belongs to which parameter.
        other = _perturbed(leaf.value, floats_only="param_groups" in leaf.key)
        if object_digest(other) != object_digest(leaf.value):
            offered.add(leaf.key)
            return other
    return leaf.value


def _already_right(leaf: Leaf, truth: Truth) -> bool:
    if leaf.odd_key or not comparable(leaf, truth):  # a load never writes under an odd key
        return False
    return object_digest(leaf.value) == truth.object_digest(leaf.key)


def _overwrite(leaf: Leaf, truth: Truth) -> bool:
    if not comparable(leaf, truth):
        return False
    # A tensor that cannot be written to will fail the load too, with torch's own message.
    with suppress(RuntimeError), torch.no_grad():
        for piece in local_part(leaf.key, leaf.value).pieces:
            piece.tensor.copy_(scrambled(truth.tensor(leaf.key, piece.box).to(piece.tensor.dtype)))
        return True
    return False


def _perturbed(value: Any, floats_only: bool) -> Any:
    """Another value of the same type, where the type is simple enough to make one."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(_perturbed(entry, floats_only) for entry in value)
    if kind is float or (kind is int and not floats_only):
        return value + 1
    if floats_only or kind not in (bool, str):
        return value
    return not value if kind is bool else value + "~"
