"""Keys that differ only in their numbers, as the layers of a model do, folded into one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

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
        fold = folds.get(pieces) or folds.setdefault(pieces, Fold(pieces))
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


def module_names(roles: Mapping[str, str]) -> dict[str, str]:
    """Each tensor's module. Optimizer state goes with the parameter whose name it contains."""
    parameters: dict[tuple[str, ...], str | None] = {}
    for key in (key for key, role in roles.items() if role == "model"):
        parts = tuple(key.split("."))
        for start in range(min(len(parts), _MOST_WRAPPERS)):
            # An ending that two parameters share names neither.
            parameters[parts[start:]] = None if parts[start:] in parameters else key
    return {
        key: _without_leaf((_parameter_of(key, parameters) if role == "optimizer" else None) or key)
        for key, role in roles.items()
    }


def _parameter_of(key: str, parameters: Mapping[tuple[str, ...], str | None]) -> str | None:
    parts = tuple(key.split("."))
    for start in range(1, min(len(parts), _MOST_WRAPPERS)):
        for name in (parts[start:], parts[start:-1]):
            if found := parameters.get(name):
                return found
    return None


def _without_leaf(key: str) -> str:
    module, _, leaf = key.rpartition(".")
    return module if module and leaf in ("weight", "bias") else key
