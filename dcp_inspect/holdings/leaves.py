"""The leaves of a nested state dict, under the keys that DCP gives them.

torch's own flattening forgets that a dict key was not a string, and cannot put leaves back.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    value: Any
    odd_key: bool  # a dict key on the way to it is not a string
    stored_path: tuple[str | int, ...] = ()
    """As DCP records it: only list positions are numbers."""

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))


def _is_branch(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(entry, torch.Tensor) or _is_branch(entry) for entry in value)
    return isinstance(value, Mapping)


def _children(branch: Leaf) -> Iterator[Leaf]:
    is_list = isinstance(branch.value, list)
    for name, child in enumerate(branch.value) if is_list else branch.value.items():
        odd = branch.odd_key or not (is_list or isinstance(name, str))
        yield Leaf(
            (*branch.path, name), child, odd, (*branch.stored_path, name if is_list else str(name))
        )


def leaves(
    state: Mapping[Any, Any], stays_whole: Callable[[Leaf], bool] = lambda _: False
) -> Iterator[Leaf]:
    def below(node: Leaf) -> Iterator[Leaf]:
        for child in _children(node):
            yield from (
                below(child) if _is_branch(child.value) and not stays_whole(child) else [child]
            )

    return below(Leaf((), state, False))


def rebuilt(state: Mapping[Any, Any], change: Callable[[Leaf], Any]) -> Any:
    """The same nesting in new containers, with each leaf replaced by what `change` returns."""

    def below(node: Leaf) -> Any:
        # A copy keeps the container's class and attributes, such as a module's `_metadata`.
        mutable = isinstance(node.value, list | MutableMapping)
        fresh = copy.copy(node.value) if mutable else dict(node.value)
        for child in list(_children(node)):
            fresh[child.path[-1]] = below(child) if _is_branch(child.value) else change(child)
        return fresh

    return below(Leaf((), state, False))
