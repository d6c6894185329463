"""Which module and layer a key belongs to. DCP stores no such thing, so this reads names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from dcp_inspect.wording import number_runs

Pattern = tuple[str | None, ...]
"""The dotted parts of a key, with None for each number."""

_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_MOST_WRAPPERS = 5


def split_numbers(key: str) -> tuple[Pattern, tuple[int, ...]]:
    parts = key.split(".")
    pattern = tuple(None if _NUMBER.fullmatch(part) else part for part in parts)
    return pattern, tuple(int(p) for p, kept in zip(parts, pattern, strict=True) if kept is None)


def folded_name(pattern: Pattern, numbers: Collection[tuple[int, ...]]) -> str:
    """'layers.{0..31}.attn.wq'"""
    places = iter(zip(*numbers, strict=True))
    return ".".join(_number_set(next(places)) if part is None else part for part in pattern)


def _number_set(numbers: Iterable[int]) -> str:
    spelled = number_runs(numbers, 4).replace("-", "..").replace(" ", "")
    return spelled if spelled.isdigit() else f"{{{spelled}}}"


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
