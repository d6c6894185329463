"""What torch's own reader cannot take: kinds of checkpoint, and classes that it cannot import."""

from __future__ import annotations

import importlib.util
import os
import sys
from _compat_pickle import IMPORT_MAPPING
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from dcp_inspect.findings import Finding
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, some

EXPORT = 'Make an ordinary checkpoint of it with export(dest, format="dcp"), and load that.'
_FOREIGN_PATH = "PosixPath" if os.name == "nt" else "WindowsPath"
_TORCH_1_13 = "torch.distributed._shard.checkpoint."


def index_for_rank(reader: Reader, rank: int) -> Index:
    """What torch will see: `.metadata` if there is one, and otherwise only the rank's own."""
    index = reader.index
    if not index.dialect.metadata_per_rank:
        return index
    own = names.METADATA if names.METADATA in index.listing else f"__{rank}.metadata"
    if own not in index.listing or own in index.unreadable_files or index.metadata_files == (own,):
        return index
    return dcp_metadata.read_index(reader.store, index.listing, [own])


def review_dialect(index: Index, rank: int) -> Iterator[Finding]:
    if index.dialect.needs_hugging_face_reader:
        yield from _hugging_face(index)
    elif index.dialect.metadata_per_rank:
        yield _rank_local(index, rank)
    elif others := sorted(filter(names.is_rank_metadata, index.listing)):
        times = [index.listing[name].modified or 0 for name in (names.METADATA, others[0])]
        yield CODES.finding(
            "metadata-stale",
            f"torch will read `.metadata` and ignore {some(others, 2)}, which a rank-local save "
            "wrote to the same folder. Only the later save's metadata describes the data files.",
            "Move the earlier save's metadata out of the folder.",
            file=names.METADATA,
            severity="error" if times[0] < times[1] else "warning",
        )
    if any(name.startswith(_TORCH_1_13) for name in index.classes):
        message = "torch 1.13 wrote this checkpoint, with classes that today's torch cannot use."
        yield CODES.finding("format-unloadable", message, EXPORT)
    elif absent := unimportable(index.classes):
        yield CODES.finding(
            "module-missing",
            f"The metadata names {some(absent)}, which this Python cannot import, so torch will "
            'fail to unpickle it ("metadata is None").',
            f"Load it with the packages and the Python release that saved it. Or: {EXPORT}",
            file=index.metadata_files[0],
        )


def _hugging_face(index: Index) -> Iterator[Finding]:
    yield CODES.finding(
        "reader-needed",
        "This is a folder of safetensors files, which dcp.load(checkpoint_id=...) cannot read. "
        "The rest of this report assumes Hugging Face's reader.",
        "Pass storage_reader=dcp.HuggingFaceStorageReader(path), which needs torch 2.8.",
    )
    for file, error in index.unreadable_files.items():
        yield CODES.finding(error.code, str(error), "Run check() to see what is lost.", file=file)
    for key, files in index.conflicts.items():
        message = (
            f"{some(files)} and an earlier file give {quoted(key)} different shapes or dtypes."
        )
        yield CODES.finding("key-conflict", message, "Keep one model in the folder.", key)


def _rank_local(index: Index, rank: int) -> Finding:
    own = f"__{rank}.metadata"
    if index.metadata_files != (own,):
        state = "unreadable" if own in index.listing else "absent"
        message = f"Rank {rank} loads this rank-local save from {quoted(own)}, which is {state}."
        return CODES.finding("rank-metadata-missing", message, EXPORT, file=own, rank=rank)
    return CODES.finding(
        "rank-local-save",
        f"This is a rank-local save: rank {rank} sees only what rank {rank} wrote, and this report "
        "is about that part. Any other layout or world size loads with silent holes.",
        f"Keep the layout and the world size, and use torch 2.9 or later. Or: {EXPORT}",
        file=own,
        rank=rank,
    )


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
