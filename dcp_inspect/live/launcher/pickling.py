"""Pickles a function for the ranks, and their results for the caller.

The caller uses `write_call` and `read_result`; a rank uses `read_call` and `write_result`. What a
rank cannot import, such as a notebook cell's functions and classes, is sent by value.
"""

from __future__ import annotations

import io
import linecache
import marshal
import os
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

Definitions = dict[int, Any]
"""The caller's classes and functions, by their `id` in the caller."""
_CACHED_FUNCTION = type(lru_cache(print))
# Tensors of these dtypes survive torch.save, but not plain pickle.
_UNPICKLED_BADLY = re.compile(r"float[48]_|uint(16|32|64)|complex32|bits")


def _torch_load(data: bytes, to_gpu: bool) -> Any:
    """Load a tensor or storage onto the receiver's own device.

    By default torch would use the sender's GPU, which would be the same for all ranks, and which
    the caller may not have.
    """
    import torch

    def place(storage: Any, location: str) -> Any:
        # Only ranks that were given a GPU have started CUDA, and it is their current device.
        on_gpu = to_gpu and location.startswith("cuda") and torch.cuda.is_initialized()
        return storage.cuda() if on_gpu else storage

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What calls and results share: code keeps its file name, and tensors their dtype."""

    to_gpu = False

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.code_files: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file name, and with it the source lines.
            self.code_files.add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            return pkgutil.resolve_name, (obj.__name__,)  # torch.ops, torch.backends.cudnn
        torch = sys.modules.get("torch")
        if torch and type(obj) is torch.Tensor and _UNPICKLED_BADLY.search(str(obj.dtype)):
            saved = io.BytesIO()
            torch.save(obj, saved)
            return _torch_load, (saved.getvalue(), self.to_gpu)
        if torch and torch.is_storage(obj):
            _, (saved_bytes,) = obj.__reduce__()  # a storage pickles itself with torch.save
            return _torch_load, (saved_bytes, self.to_gpu)
        return super().reducer_override(obj)


def _cached(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


class _CallPickler(_CodePickler):
    """Pickles a call, and notes the definitions that it sends by value."""

    to_gpu = True

    def __init__(self, file: IO[bytes], cleanup: ExitStack) -> None:
        super().__init__(file)
        self.definitions: Definitions = {}
        self._cleanup = cleanup
        self._by_value: dict[str, bool] = {"__main__": True}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType):
            if self._is_local(obj):
                self.definitions[id(obj)] = obj
        elif type(obj) is ModuleType:
            self._goes_by_value(obj.__name__)  # registers the module if need be
        elif type(obj) is _CACHED_FUNCTION and self._is_local(obj):
            # Pickle would send a cached function by name, and a rank would not find it.
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)

    def _is_local(self, obj: Any) -> bool:
        return self._goes_by_value(obj.__module__) or "<locals>" in obj.__qualname__

    def _goes_by_value(self, name: str) -> bool:
        """Whether a rank cannot import this module. If so, have cloudpickle send it by value.

        That is the case for a module that was loaded from a path, as pytest can do.
        """
        if name not in self._by_value:
            module = sys.modules.get(name)
            self._by_value[name] = module is not None and not _importable(module)
            if self._by_value[name] and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        return self._by_value[name]


def _importable(module: ModuleType) -> bool:
    """Whether importing the module's name afresh would find the same file."""
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return True
    package = module.__name__.partition(".")[0]
    for finder in sys.meta_path:
        spec = finder.find_spec(package, None)
        if spec is not None:
            locations = spec.submodule_search_locations or [spec.origin or ""]
            is_same_file = any(Path(file).is_relative_to(location) for location in locations)
            return spec.origin == "frozen" or is_same_file
    return False


def write_call(file: IO[bytes], fn: Callable[..., Any], args: tuple[Any, ...]) -> Definitions:
    with ExitStack() as cleanup:
        pickler = _CallPickler(file, cleanup)
        pickler.dump((fn, args))
        sources = {}
        for name in pickler.code_files:
            if not os.path.exists(name):  # a notebook cell, whose lines a traceback needs
                sources[name] = linecache.getlines(name)
        # The second pickle shares the first one's memo, so it names the very same objects.
        pickler.dump((dict(pickler.definitions), sources))
    return pickler.definitions


def read_call(file: IO[bytes]) -> tuple[Callable[..., Any], tuple[Any, ...], Definitions]:
    unpickler = pickle.Unpickler(file)
    fn, args = unpickler.load()
    definitions, sources = unpickler.load()
    for name, lines in sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    for definition in definitions.values():
        # Plain pickle, which DCP uses for objects, looks a cell's class up in `__main__`.
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)
    return fn, args, definitions


def _definition(identity: int) -> Any:
    """Stands in a result for one of the caller's definitions. `read_result` resolves it."""
    raise pickle.UnpicklingError(f"Definition {identity} is known only to the launching process.")


def write_result(file: IO[bytes], value: object, definitions: Definitions) -> None:
    # Sent back by value, a class would overwrite the methods of the caller's original.
    identities = {id(definition): identity for identity, definition in definitions.items()}

    class ResultPickler(_CodePickler):
        def reducer_override(self, obj: Any) -> Any:
            if id(obj) in identities:
                return _definition, (identities[id(obj)],)
            return super().reducer_override(obj)

    ResultPickler(file).dump(value)


def read_result(file: IO[bytes], definitions: Mapping[int, Any]) -> Any:
    class ResultUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return definitions.__getitem__ if found is _definition else found

    return ResultUnpickler(file).load()


def unpicklable_part(fn: Callable[..., Any], args: tuple[Any, ...]) -> str:
    """Name the argument, global or variable that cannot be pickled.

    A cell's function takes along every global that it mentions, so the cause is often not obvious.
    """
    suspects = {f"args[{position}]": value for position, value in enumerate(args)}
    if isinstance(fn, FunctionType):
        used = _names_used(fn.__code__) & fn.__globals__.keys()
        suspects |= {f"the global '{name}'": fn.__globals__[name] for name in sorted(used)}
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            suspects[f"the variable '{name}'"] = cell
    with open(os.devnull, "wb") as nowhere:
        for name, value in suspects.items():
            try:
                write_call(nowhere, print, (value,))
            except Exception:
                return name
    return "the function"


def _names_used(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # an inner function or class
            names |= _names_used(constant)
    return names
