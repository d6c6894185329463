"""Keys that differ only in their numbers, as the layers of a model do, folded into one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from dcp_inspect.wording import number_runs

# The 3 of `layers.3.` or `expert_3`, but not that of `w3`, which is part of a name.
_NUMBER = re.compile(r"(?<![A-Za-z0-9])(0|[1-9][0-9]{0,8})(?![A-Za-z0-9])")


@dataclass(frozen=True)
class Fold:
    """Each member's key is `pieces` with its `numbers` between them."""

    pieces: tuple[str, ...]
    members: list[int] = field(default_factory=list)  # positions among the keys
    numbers: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def layers(self) -> list[int | None]:
        """Each member's layer, which is its first number."""
        return [numbers[0] if numbers else None for numbers in self.numbers]

    @property
    def label(self) -> str:
        """Such as 'layers.{0..31}.attn.wq'."""
        slots = [_slot_label(set(values)) for values in zip(*self.numbers, strict=True)]
        return "".join(piece + slot for piece, slot in zip(self.pieces, [*slots, ""], strict=True))


def fold_keys(keys: Iterable[str]) -> list[Fold]:
    """In the order of each fold's first key."""
    folds: dict[tuple[str, ...], Fold] = {}
    for position, key in enumerate(keys):
        parts = _NUMBER.split(key)
        pieces = tuple(parts[::2])
        if pieces not in folds:
            folds[pieces] = Fold(pieces)
        fold = folds[pieces]
        fold.members.append(position)
        fold.numbers.append(tuple(map(int, parts[1::2])))
    return list(folds.values())


def masked_parts(parts: Iterable[str], mask: str = "N") -> tuple[str, ...]:
    """A key's dotted parts, alike for all layers. Unlike a fold, this keeps `model_0` as a name."""
    return tuple(mask if part.isdecimal() else part for part in parts)


def _slot_label(values: set[int]) -> str:
    runs = number_runs(values, 3).replace("-", "..").replace(" ", "")
    return runs if len(values) == 1 else f"{{{runs}}}"


_MOST_WRAPPERS = 5
_STACK = re.compile(r"(?:^|.*?\.)layers(?=\.\D)", re.DOTALL)
EXPERT = re.compile(r"(?<!shared_)(?<![^._])experts?[._]")
"""Marks the keys of routed experts, which may be spread in a way of their own."""

Layer = tuple[str, int]
"""The name of a sequence of layers, such as "model.layers", and a number in it."""


def stack_name(key: str) -> str | None:
    """With "layers" but no number, a tensor's first dimension may count them, as in Megatron."""
    found = _STACK.match(key)
    return found[0] if found else None


def layers_of(roles: Mapping[str, str]) -> dict[str, Layer]:
    """The layer of each model and optimizer key that is in one. State goes with its parameter.

    A key's first number that varies among the keys counts, but not an expert's or a parameter's.
    """
    numbers = {key: _numbers_in(key) for key, role in roles.items() if role != "other"}
    stacks = set()
    for name, count in Counter(name for name, _ in set(chain(*numbers.values()))).items():
        varies = count > 1 and not name.endswith(("experts", "state", "_idx"))
        if varies or name.endswith(("layers", "blocks")):
            stacks.add(name)
    layers: dict[str, Layer] = {}
    for key, found in numbers.items():
        for layer in found:
            if layer[0] in stacks:
                layers[key] = layer
                break

    # "optim.state.layers" is the same stack as "model.layers", and takes its name.
    of_model = {name for key, (name, _) in layers.items() if roles[key] == "model"}
    endings = _by_ending(of_model)
    in_model = {name: _ending_of(name, endings) for name in stacks - of_model}
    return {key: (in_model.get(name) or name, number) for key, (name, number) in layers.items()}


def _numbers_in(key: str) -> list[Layer]:
    """Each number in a key, with the part of the key before it."""
    return [(key[: max(at.start() - 1, 0)], int(at[0])) for at in _NUMBER.finditer(key)]


def module_names(roles: Mapping[str, str]) -> dict[str, str]:
    """Each tensor's module. Optimizer state goes with the parameter whose name it contains."""
    endings = _by_ending(key for key, role in roles.items() if role == "model")
    modules = {}
    for key, role in roles.items():
        parameter = _ending_of(key, endings) if role == "optimizer" else None
        modules[key] = _without_leaf(parameter or key)
    return modules


def _by_ending(names: Iterable[str]) -> dict[tuple[str, ...], str | None]:
    endings: dict[tuple[str, ...], str | None] = {}
    for name in names:
        parts = tuple(name.split("."))
        for start in range(min(len(parts), _MOST_WRAPPERS)):
            # An ending that two names share stands for neither.
            endings[parts[start:]] = None if parts[start:] in endings else name
    return endings


def _ending_of(key: str, endings: Mapping[tuple[str, ...], str | None]) -> str | None:
    """The name that a key contains, after its wrappers and perhaps before one last part."""
    parts = tuple(key.split("."))
    for start in range(1, min(len(parts), _MOST_WRAPPERS)):
        for name in (parts[start:], parts[start:-1]):
            found = endings.get(name)
            if found:
                return found
    return None


def _without_leaf(key: str) -> str:
    module, _, leaf = key.rpartition(".")
    return module if module and leaf in ("weight", "bias") else key
