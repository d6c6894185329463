"""What `keys=` selects, what `rename=` gives, and how flat keys nest.

Every feature that takes those arguments calls `select` and `renamed`, so that they mean the same
everywhere. `nest` makes a state dict of flat keys again.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from dcp_inspect import limits, mention
from dcp_inspect.errors import DamageError, MissingKeyError, UnsupportedError, UsageError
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
    """A key's dotted parts, without the wrappers."""
    *path, last = key.split(".")
    return (*filterfalse(WRAPPERS.__contains__, path), last)


def without_wrappers(key: str) -> str:
    return ".".join(unwrapped(key))


def select(names: Sequence[str], keys: Keys) -> list[str]:
    """The names that match, in their own order. Every pattern must match something."""
    if keys is None:
        return list(names)
    patterns = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not patterns:
        raise MissingKeyError(
            f"{mention.parameter('keys')} is empty, so it selects nothing. Leave it out to take "
            "all."
        )
    known = dict.fromkeys(names)
    chosen: set[str] = set()
    for pattern in patterns:
        chosen.update(matches(known, pattern))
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
    raise MissingKeyError(f"No key matches {quoted(text)}. {_hint(names, text)}")


def _hint(names: Collection[str], pattern: str) -> str:
    if any(name.startswith(f"{pattern}.") for name in names):
        return f"For every key below it, use {quoted(f'{pattern}.*')}."
    deeper = [prefix + pattern for prefix in _outer_levels(names, pattern)]
    if deeper:
        return f"Did you mean {some(deeper, 3)}?"
    similar = near_names(pattern, names)
    if similar:
        return f"Did you mean {some(similar)}?"
    return f"The keys are {some(names) or 'none'}."


def _outer_levels(names: Iterable[str], glob: str) -> list[str]:
    """What is to be put before a glob such as "model.*", where the keys are nested deeper."""
    if not glob.endswith(".*"):
        return []
    inner = "." + glob.removesuffix("*")
    prefixes = (name.partition(inner)[0] + "." for name in names if inner in name)
    return list(dict.fromkeys(prefixes))


def renamed(keys: Sequence[str], rename: Rename, known: Collection[str]) -> dict[str, str]:
    """The new name of each key. A mapping may hold only `known` keys, and no two may collide."""
    if isinstance(rename, Mapping):
        unknown = [key for key in rename if key not in known]
        if unknown:
            similar = near_names(str(unknown[0]), known)
            raise MissingKeyError(
                f"{mention.parameter('rename')} maps whole keys of the checkpoint, which has no "
                f"{some(unknown)}. "
                + (f"Did you mean {some(similar)}? " if similar else "")
                + "To change a part of many keys, pass a function."
            )
        names = {key: rename.get(key, key) for key in keys}
    elif rename is None or callable(rename):
        names = {key: rename(key) if rename else key for key in keys}
    else:
        raise UsageError(
            f"{mention.parameter('rename')} takes a mapping or a function, not "
            f"{type(rename).__name__}."
        )
    owners: dict[str, str] = {}
    for key, name in names.items():
        if not isinstance(name, str) or (key and not name):
            raise UsageError(
                f"{mention.given('rename')} gives {name!r} for {quoted(key)}, and not a key."
            )
        if owners.setdefault(name, key) != key:
            raise UsageError(
                f"{mention.given('rename')} makes {some([owners[name], key])} collide: both "
                f"become {quoted(name)}. Leave one out with {mention.parameter('keys')}, or give "
                "it another name."
            )
    return names


def nest(values: Mapping[str, Any], paths: Mapping[str, KeyPath]) -> dict[str, Any]:
    """Undo DCP's flattening. List positions that are not given hold None."""
    root: dict[str, Any] = {}
    branches = {id(root)}  # the containers made here, as opposed to values that are dicts or lists
    list_positions = 0
    for key, value in values.items():
        path = paths.get(key, (key,))
        # Walk down the path, and make the dicts and lists that are not there yet.
        container: Any = root
        for depth, part in enumerate(path):
            is_list = type(container) is list
            if id(container) not in branches or is_list != (type(part) is int):
                raise _clash(key)
            if isinstance(part, int):
                if part < 0:
                    raise _clash(key)
                added = max(0, part + 1 - len(container))
                list_positions += added
                if list_positions > limits.LIST_POSITION:
                    raise _too_many_positions(key)
                container += [None] * added
            elif type(part) is IntegerKey:
                part = int(part)
            present = container[part] if is_list else container.get(part)
            if depth + 1 == len(path):
                if present is not None:
                    raise _clash(key)
                container[part] = value
            elif present is None:
                next_is_position = type(path[depth + 1]) is int
                present = [] if next_is_position else {}
                container[part] = present
                branches.add(id(present))
            container = present
    return root


def _too_many_positions(key: str) -> UnsupportedError:
    return UnsupportedError(
        f"Nesting {quoted(key)} goes past the limit of {limits.LIST_POSITION:,} list positions. "
        f"Use state_dict(flat=True), or {mention.call('read', 'key')}."
    )


def _clash(key: str) -> DamageError:
    return DamageError(
        f"The nested path that the metadata records for {quoted(key)} is impossible, or collides "
        f"with another key's. Use state_dict(flat=True), or {mention.call('read', 'key')}.",
        "metadata-corrupt",
    )
