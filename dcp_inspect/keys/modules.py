"""Which module a tensor belongs to. DCP stores no such thing, so this reads names."""

from __future__ import annotations

from collections.abc import Mapping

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
