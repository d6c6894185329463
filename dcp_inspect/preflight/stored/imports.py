"""Whether this Python could import the classes that a pickle names. Nothing is imported."""

from __future__ import annotations

import importlib.util
import os
import sys
from _compat_pickle import IMPORT_MAPPING
from collections.abc import Iterable
from importlib.machinery import PathFinder
from types import ModuleType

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
    *path, name = rest
    for part in path:
        child = f"{module}.{part}"
        if child in sys.modules:
            module, folders = child, getattr(sys.modules[child], "__path__", None)
            continue
        spec = (
            PathFinder.find_spec(part, list(folders)) if folders and part.isidentifier() else None
        )
        if spec:
            module, folders = child, spec.submodule_search_locations
        elif module in sys.modules:
            return part in vars(sys.modules[module])  # a class inside a class
        else:
            return not folders
    loaded = sys.modules.get(module)
    if type(loaded) is not ModuleType:
        return True
    return name in vars(loaded) or "__getattr__" in vars(loaded)
