"""Finds where a renamed key goes in the nested state dict, for `ExportContents`.

DCP flattens {"model": {"head.weight": ...}} to the key "model.head.weight", and records its path,
("model", "head.weight"). `rename` gives only a new flat key, so the new path has to be inferred.
"""

from __future__ import annotations

from collections.abc import Mapping

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.keys.selecting import KeyPath, nest
from dcp_inspect.wording import some


def new_paths(names: Mapping[str, str], paths: Mapping[str, KeyPath]) -> dict[str, KeyPath]:
    """Paths by new name. Renamed keys go to the top level if they cannot stay nested."""
    unchanged = {key: paths.get(key, (key,)) for key, name in names.items() if key == name}
    if len(unchanged) == len(names):
        return unchanged
    nested, flat = {}, {}
    for key, name in names.items():
        nested[name] = unchanged.get(key) or _moved(paths.get(key, (key,)), name)
        flat[name] = unchanged.get(key) or (name,)
    for candidate in (nested, flat):
        try:
            _require_nestable(candidate)
        except DamageError:
            continue
        return candidate
    _require_nestable(unchanged)  # or the checkpoint is at fault, and not the rename
    top_level = {path[0] for path in unchanged.values()}
    colliding = [name for name in flat if name in top_level and name not in unchanged]
    raise UsageError(
        f"{mention.given('rename')} makes {some(colliding)} collide with the dictionary of that "
        "name, which holds other keys. Give another name."
    )


def _require_nestable(paths: Mapping[str, KeyPath]) -> None:
    nest(dict.fromkeys(paths, True), paths)


def _moved(path: KeyPath, name: str) -> KeyPath:
    first, *rest = _levels(path, name)
    return (str(first), *rest)  # the top level is a dict, and never a list


def _levels(path: KeyPath, name: str) -> KeyPath:
    """Keep the levels that the new name still has. Each stretch that changed becomes one level."""
    first, last = str(path[0]), str(path[-1])
    if len(path) == 1:
        return path if name == first else (name,)
    # The first level was stripped. This is tried first because, if ("model", "model.norm")
    # becomes "model.norm", it is the outer "model" that went.
    below_first = "".join(f".{part}" for part in path[1:])
    if below_first.endswith(f".{name}"):
        return _levels(path[1:], name)
    # The first level stayed, or the last.
    if name.startswith(f"{first}."):
        return (path[0], *_levels(path[1:], name.removeprefix(f"{first}.")))
    if name.endswith(f".{last}"):
        return (*_levels(path[:-1], name.removesuffix(f".{last}")), path[-1])
    # One between them stayed.
    for middle in range(1, len(path) - 1):
        before, found, after = f".{name}".partition(f".{path[middle]}.")
        if found:
            outer = _levels(path[:middle], before[1:]) if before else ()
            return (*outer, path[middle], *_levels(path[middle + 1 :], after))
    return (name,)
