"""The nested path of each exported key."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile

from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.format.index import KeyPath
from dcp_inspect.format.keys import nest
from dcp_inspect.wording import some


def new_paths(names: Mapping[str, str], paths: Mapping[str, KeyPath]) -> dict[str, KeyPath]:
    """Paths by new name. Renamed keys go to the top level if they cannot stay nested."""
    kept = {key: paths.get(key, (key,)) for key, name in names.items() if key == name}
    if len(kept) == len(names):
        return kept
    moved = {name: _moved(paths.get(key, (key,)), name) for key, name in names.items()}
    for candidate in (moved | kept, {name: (name,) for name in moved} | kept):
        try:
            nest(dict.fromkeys(candidate, True), candidate)
        except DamageError:
            continue
        return candidate
    nest(dict.fromkeys(kept, True), kept)
    branches = {path[0] for path in kept.values()}
    raise UsageError(
        f"`rename` makes {some([name for name in moved if name in branches and name not in kept])} "
        "collide with the dictionary of that name, which holds other keys. Give another name."
    )


def _moved(path: KeyPath, name: str) -> KeyPath:
    """Keep the outer and inner levels that the new name still has. What changed is one level."""
    words = name.split(".")
    outer = _leading([str(part).split(".") for part in path[:-1]], words[:-1])
    words = words[sum(str(part).count(".") + 1 for part in path[:outer]) :]
    inner = _leading([str(part).split(".")[::-1] for part in path[outer:][::-1]], words[::-1])
    if outer + inner == len(path) and _joined(path) != name:
        inner -= 1  # an insertion, such as "module.", joins the level that follows it
    tail = path[len(path) - inner :]
    middle = words[: len(words) - sum(str(part).count(".") + 1 for part in tail)]
    first, *rest = [*path[:outer], *([".".join(middle)] if middle else []), *tail]
    return (str(first), *rest)


def _leading(levels: list[list[str]], words: list[str]) -> int:
    """How many of the levels `words` starts with."""
    remaining = iter(words)
    matches = ([next(remaining, None) for _ in level] == list(level) for level in levels)
    return sum(takewhile(bool, matches))


def _joined(path: KeyPath) -> str:
    return ".".join(map(str, path))
