"""Whether torch could import what a pickle names, found out without importing it."""

from __future__ import annotations

import importlib.util
import os
import sys
from _compat_pickle import IMPORT_MAPPING
from collections.abc import Iterable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from dcp_inspect.formats.pickle.placeholder import Placeholder

_FOREIGN_PATH = "PosixPath" if os.name == "nt" else "WindowsPath"


def unimportable(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if "." in name and not _importable(name))


def _importable(name: str) -> bool:
    top, *rest = name.split(".")
    if top in IMPORT_MAPPING:  # pickle's own table of Python 2 names
        return True
    if top == "pathlib" and rest[-1] == _FOREIGN_PATH:
        return False
    if top in sys.modules:
        return _inside(top, getattr(sys.modules[top], "__path__", None), rest)
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    return spec is not None and _inside(top, spec.submodule_search_locations, rest)


def _inside(module: str, folders: Iterable[str] | None, rest: list[str]) -> bool:
    """What a module defines can be seen only if it is loaded. Otherwise it is taken on trust."""
    for part in rest[:-1]:
        child = f"{module}.{part}"
        if child in sys.modules:
            module, folders = child, getattr(sys.modules[child], "__path__", None)
        elif folders and part.isidentifier() and (spec := PathFinder.find_spec(part, [*folders])):
            module, folders = child, spec.submodule_search_locations
        elif module in sys.modules:
            return part in vars(sys.modules[module])  # a class inside a class
        else:
            return not folders
    loaded = sys.modules.get(module)
    return type(loaded) is not ModuleType or not {rest[-1], "__getattr__"}.isdisjoint(vars(loaded))


def class_names(value: Any) -> set[str]:
    """The classes that a decoded object would need."""
    names, seen, pending = set(), set(), [value]
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, Placeholder):
            names.add(part.class_name)
            pending += [part.call_args, part.saved_state, part.contents]
        elif isinstance(part, dict):
            pending += [*part, *part.values()]
        elif isinstance(part, list | tuple | set | frozenset):
            pending += part
    return names
