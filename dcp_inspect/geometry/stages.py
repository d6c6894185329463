"""Infers pipeline stages from which ranks wrote which layers.

`catalog/layouts.py` calls `find_stages`, and gives the result to the search for the mesh.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import isqrt
from typing import NamedTuple

import numpy as np

from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.candidates import Observation
from dcp_inspect.keys.folding import layers_of, module_names, stack_name

_STRAY_LAYERS = 0.1  # the share of layers that may have writers in several stages
_LEAST_EVIDENCE = 3  # so many tensors must be in the same stage as the first one of their layer


class Stages(NamedTuple):
    """A rank's stage is `rank // stride % size`."""

    size: int
    stride: int


def divisors(number: int) -> list[int]:
    """The divisors above 1, in rising order."""
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)} - {1})


def stacks_layers(key: str, observation: Observation) -> bool:
    """Whether the tensor holds all layers along its first dimension, in chunks of one layer."""
    if observation.grid is None or not observation.shape or stack_name(key) is None:
        return False
    return bool((observation.chunks.sizes[:, 0] == 1).all())


def find_stages(
    keys: Mapping[str, Observation], roles: Mapping[str, str], world_size: int, stacked: bool
) -> Stages:
    """The most stages that the writers allow, or a single one.

    Under HSDP too, one group of ranks writes each tensor. But deduplication deals a layer's tensors
    and their optimizer state out among the replicas, whereas a stage writes all of them, and every
    stage has layers. `stacked` says that the saver is known to stack layers.
    """
    layers = _writers_by_layer(keys, roles, stacked) if world_size > 1 else []
    if not layers:
        return Stages(1, world_size)
    for count in reversed(divisors(world_size)):
        for stride in reversed([1, *divisors(world_size // count)]):
            if _are_confined(layers, Stages(count, stride)):
                return Stages(count, stride)
    return Stages(1, world_size)


def _writers_by_layer(
    keys: Mapping[str, Observation], roles: Mapping[str, str], stacked: bool
) -> list[list[Ints]]:
    """The writers of each tensor of each layer or, where none is numbered, of each module."""
    present = set(roles.values())
    if present == {"other"}:
        roles = dict.fromkeys(roles, "model")
    layer_of_key: Mapping[str, object] = layers_of(roles)
    stacks = set()
    for key, observation in keys.items():
        if (stacked or observation.some_wrote_several) and stacks_layers(key, observation):
            stacks.add(key)
    if not layer_of_key and not stacks and "model" in roles.values():
        modules = module_names(roles)
        layer_of_key = {key: name for key, name in modules.items() if roles[key] != "other"}
    layers: dict[object, list[Ints]] = {}
    for key, observation in keys.items():
        if key in stacks:
            # Chunks are sorted by their offsets.
            starts = np.searchsorted(
                observation.chunks.offsets[:, 0], np.arange(1, observation.shape[0])
            )
            for number, writers in enumerate(np.split(observation.writers, starts)):
                layers.setdefault((observation.shape[0], number), []).append(writers[writers >= 0])
        elif key in layer_of_key:
            layers.setdefault(layer_of_key[key], []).append(observation.known_writers)
    usable = []
    for layer in layers.values():
        known = [writers for writers in layer if len(writers)]
        if len(known) > 1:
            usable.append(known)
    return usable


def _are_confined(layers: list[list[Ints]], stages: Stages) -> bool:
    """Whether nearly every layer was written within one stage, and every stage has a layer."""
    known: dict[int, int | None] = {}  # by identity, since tensors that are alike share an array

    def stage_of(tensors: Iterable[Ints]) -> int | None:
        found = set()
        for writers in tensors:
            if id(writers) not in known:
                each = writers // stages.stride % stages.size
                known[id(writers)] = int(each[0]) if (each == each[0]).all() else None
            found.add(known[id(writers)])
            if len(found) > 1 or None in found:
                return None
        return found.pop()

    strays = 0
    evidence = 0
    used = set()
    for layer in layers:
        stage = stage_of(layer)
        if stage is None:
            strays += 1
            if strays > _STRAY_LAYERS * len(layers):
                return False
        else:
            evidence += len(layer) - 1
            used.add(stage)
    return evidence >= _LEAST_EVIDENCE and len(used) == stages.size
