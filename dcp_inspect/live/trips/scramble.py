"""Makes the destination of a round trip wrong everywhere, so that only a real load can make it
right.

`phases.py` calls `scramble` on each loading rank, just before `dcp.load`.
"""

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
    """Give every saved key of `state` a wrong value, in place.

    Returns the keys for which a Stateful was offered a wrong value, each with that Stateful.
    """
    # A random generator refuses a made-up state, but drawing from it changes it just as well.
    random.random()
    np.random.random()
    torch.rand(1)
    offered: dict[str, Any] = {}
    for name in sorted(state, key=str):  # one order on all ranks, for the sake of collectives
        if isinstance(state[name], Stateful):
            for key in _scramble_stateful(name, state[name], truth):
                offered[key] = state[name]
        else:
            state[name] = rebuilt({name: state[name]}, partial(_scramble_leaf, truth))[name]
    return offered


def _scramble_leaf(truth: Truth, leaf: Leaf) -> Any:
    """The wrong value for a leaf that belongs to no Stateful."""
    if isinstance(leaf.value, torch.Tensor):
        _overwrite(leaf, truth)
    elif _already_right(leaf, truth):
        other = _perturbed(leaf.value, floats_only=False)
        return other if object_digest(other) != object_digest(leaf.value) else _NOT_LOADED
    return leaf.value


def _scramble_stateful(name: Any, stateful: Stateful, truth: Truth) -> set[str]:
    """Offer a Stateful wrong values, and return the keys that it was offered.

    They go through `load_state_dict`, since `state_dict` may return copies. If the Stateful refuses
    them, only its floating-point tensors are scrambled. If it refuses that too, nothing is offered.
    """
    original = {name: stateful.state_dict()}
    floats = set()
    backups = []
    for leaf in leaves(original):
        if _is_float_tensor(leaf.value):
            floats.add(leaf.key)
        elif isinstance(leaf.value, torch.Tensor) and comparable(leaf, truth):
            for piece in local_part(leaf.key, leaf.value).pieces:
                backups.append((piece.tensor, piece.tensor.detach().clone()))
    offered: set[str] = set()
    with suppress(Exception):
        wrong = rebuilt(original, partial(_scramble_stateful_leaf, truth, offered))
        stateful.load_state_dict(wrong[name])
        stateful.state_dict()  # some Statefuls accept a bad value, and fail only here
        return offered
    with suppress(Exception), torch.no_grad():
        for tensor, backup in backups:
            tensor.copy_(backup)
        stateful.load_state_dict(original[name])
        return offered & floats
    return set()


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype.is_floating_point


def _scramble_stateful_leaf(truth: Truth, offered: set[str], leaf: Leaf) -> Any:
    """The wrong value for a leaf of a Stateful. Adds its key to `offered` if there is one."""
    if isinstance(leaf.value, torch.Tensor):
        if _overwrite(leaf, truth):
            offered.add(leaf.key)
    elif _already_right(leaf, truth):
        # In an optimizer's groups only floats may change: the rest ties state to parameters.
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
    """Fill a tensor with values that all differ from the saved ones. False if it cannot be."""
    if not comparable(leaf, truth):
        return False
    # A tensor that cannot be written to will fail the load too, with torch's own message.
    with suppress(RuntimeError), torch.no_grad():
        for piece in local_part(leaf.key, leaf.value).pieces:
            saved = truth.tensor(leaf.key, piece.box).to(piece.tensor.dtype)
            piece.tensor.copy_(scrambled(saved))
        return True
    return False


def _perturbed(value: Any, floats_only: bool) -> Any:
    """Another value of the same type, where the type is simple enough to make one."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(_perturbed(entry, floats_only) for entry in value)
    if kind is float or (kind is int and not floats_only):
        return value + 1
    if kind is bool and not floats_only:
        return not value
    if kind is str and not floats_only:
        return value + "~"
    return value
