"""Where a renamed key goes in the nested state dict."""

from __future__ import annotations

from collections.abc import Mapping

from dcp_inspect.errors import (
    DamageError,
    UsageError,
)
from dcp_inspect.keys.selecting import KeyPath, nest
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
    first, *rest = _levels(path, name)
    return (str(first), *rest)


def _levels(path: KeyPath, name: str) -> KeyPath:
    """Keep the levels that the new name still has. Each stretch that changed becomes one level."""
    first, last = str(path[0]), str(path[-1])
    if len(path) == 1:
        return path if name == first else (name,)
    # A stripped prefix comes first: in ("model", "model.norm"), the outer "model" is what went.
    if "".join(f".{part}" for part in path[1:]).endswith(f".{name}"):
        return _levels(path[1:], name)
    if name.startswith(f"{first}."):
        return (path[0], *_levels(path[1:], name.removeprefix(f"{first}.")))
    if name.endswith(f".{last}"):
        return (*_levels(path[:-1], name.removesuffix(f".{last}")), path[-1])
    for at in range(1, len(path) - 1):
        before, found, after = f".{name}".partition(f".{path[at]}.")
        if found:
            outer = _levels(path[:at], before[1:]) if before else ()
            return (*outer, path[at], *_levels(path[at + 1 :], after))
    return (name,)
