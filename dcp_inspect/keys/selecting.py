"""What `keys=` selects, and how flat keys nest."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, MissingKeyError, UsageError
from dcp_inspect.wording import near_names, quoted, some


class IntegerKey(str):
    """A dict's integer key in a path, where an `int` is a position in a list."""


KeyPath = tuple[str | int, ...]
Keys = str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None
Rename = Mapping[str, str] | Callable[[str], str] | None
WRAPPERS = frozenset(
    {
        "module",
        "_module",
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_fsdp_wrapped_module",
        "_fpw_module",
        "_forward_module",
        "_dmp_wrapped_module",
    }
)
"""What DDP, FSDP, torch.compile and their like put into a model's keys."""


def unwrapped(key: str) -> tuple[str, ...]:
    *path, last = key.split(".")
    return (*filterfalse(WRAPPERS.__contains__, path), last)


def select(names: Sequence[str], keys: Keys) -> list[str]:
    """The names that match, in their own order. Every pattern must match something."""
    if keys is None:
        return list(names)
    patterns = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not patterns:
        raise MissingKeyError("`keys` is empty, so it selects nothing. Leave it out to take all.")
    known = dict.fromkeys(names)
    chosen = {name for pattern in patterns for name in matches(known, pattern)}
    return [name for name in names if name in chosen]


def matches(names: Mapping[str, object], pattern: object) -> list[str]:
    """What one key, glob or compiled regex selects, which must be something."""
    if isinstance(pattern, re.Pattern):
        found, text = list(filter(pattern.search, names)), pattern.pattern
    elif not isinstance(pattern, str):
        raise UsageError(
            f"Keys are chosen by globs and compiled regexes, not {type(pattern).__name__}."
        )
    elif pattern in names:
        return [pattern]
    else:
        found, text = list(filter(re.compile(fnmatch.translate(pattern)).match, names)), pattern
    if found:
        return found
    if any(name.startswith(f"{text}.") for name in names):
        hint = f"For every key below it, use {quoted(f'{text}.*')}."
    elif outer := _outer_levels(names, text):
        hint = f"Did you mean {some([f'{prefix}{text}' for prefix in outer], 3)}?"
    else:
        near = near_names(text, names)
        hint = f"Did you mean {some(near)}?" if near else f"The keys are {some(names) or 'none'}."
    raise MissingKeyError(f"No key matches {quoted(text)}. {hint}")


def _outer_levels(names: Iterable[str], glob: str) -> list[str]:
    """What is to be put before a glob such as "model.*", where the keys are nested deeper."""
    start = glob.removesuffix("*")
    parts = (name.partition(f".{start}") for name in names if glob.endswith(".*"))
    return list(dict.fromkeys(f"{before}." for before, found, _ in parts if found))


def renamed(keys: Sequence[str], rename: Rename, known: Collection[str]) -> dict[str, str]:
    """The new name of each key. A mapping may hold only `known` keys, and no two may collide."""
    if isinstance(rename, Mapping):
        if unknown := [key for key in rename if key not in known]:
            near = near_names(str(unknown[0]), known)
            raise MissingKeyError(
                f"`rename` maps whole keys of the checkpoint, which has no {some(unknown)}. "
                + (f"Did you mean {some(near)}? " if near else "")
                + "To change a part of many keys, pass a function."
            )
        names = {key: rename.get(key, key) for key in keys}
    elif rename is None or callable(rename):
        names = {key: rename(key) if rename else key for key in keys}
    else:
        raise UsageError(f"`rename` takes a mapping or a function, not {type(rename).__name__}.")
    owners: dict[str, str] = {}
    for key, name in names.items():
        if not isinstance(name, str) or (key and not name):
            raise UsageError(f"`rename` gives {name!r} for {quoted(key)}, and not a key.")
        if owners.setdefault(name, key) != key:
            raise UsageError(
                f"`rename` makes {some([owners[name], key])} collide: both become {quoted(name)}. "
                "Leave one out with `keys`, or give it another name."
            )
    return names


def nest(values: Mapping[str, Any], paths: Mapping[str, KeyPath]) -> dict[str, Any]:
    """Undo DCP's flattening. List positions that are not given hold None."""
    root: dict[str, Any] = {}
    branches = {id(root)}
    padding = 0
    for key, value in values.items():
        path = paths.get(key, (key,))
        container: Any = root
        for depth, part in enumerate(path):
            if id(container) not in branches or (type(part) is int) != (type(container) is list):
                raise _clash(key)
            if isinstance(part, int):
                padding += max(0, part + 1 - len(container))
                if part < 0 or padding > limits.LIST_POSITION:
                    raise _clash(key)
                container += [None] * (part + 1 - len(container))
            elif type(part) is IntegerKey:
                part = int(part)
            is_list = type(container) is list
            present = container[part] if is_list else container.get(part)
            if depth + 1 == len(path):
                if present is not None:
                    raise _clash(key)
                container[part] = value
            elif present is None:
                present = container[part] = [] if type(path[depth + 1]) is int else {}
                branches.add(id(present))
            container = present
    return root


def _clash(key: str) -> DamageError:
    return DamageError(
        f"The nested path that the metadata records for {quoted(key)} is impossible, or collides "
        "with another key's. Use state_dict(flat=True), or read(key).",
        "metadata-corrupt",
    )
