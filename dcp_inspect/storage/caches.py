"""Read through fsspec's caches (`filecache::` and its kin) without ever getting an older save.

Those caches know a file by its path alone, so they go on serving it after it was saved over.
Here each version of a file is cached in a folder of its own, inside the cache's folder.
"""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path
from typing import Any

from fsspec.implementations.cached import CachingFileSystem

from dcp_inspect.storage.store import FileInfo

_NAMES_THE_TARGET = ("fs", "fo", "target_protocol", "target_options")


def is_cache(filesystem: Any) -> bool:
    return isinstance(filesystem, CachingFileSystem)


def has_version(cache: Any, path: str, info: FileInfo) -> bool:
    return _folder(cache, path, info).exists()


def folder_for_version(cache: Any, path: str, info: FileInfo) -> str:
    """Where to cache this version of a file. The copies of its other versions are removed."""
    current = _folder(cache, path, info)
    for other in current.parent.glob("*"):
        if other != current:
            shutil.rmtree(other, ignore_errors=True)
    return str(current)


def cache_for_version(cache: Any, path: str, info: FileInfo) -> Any:
    """A cache of the same kind and settings, which holds only this version of the file."""
    settings = {
        name: value
        for name, value in cache.storage_options.items()
        if name not in _NAMES_THE_TARGET
    }
    settings["cache_storage"] = folder_for_version(cache, path, info)
    return type(cache)(fs=cache.fs, skip_instance_cache=True, **settings)


def _folder(cache: Any, path: str, info: FileInfo) -> Path:
    url = cache.fs.unstrip_protocol(path)
    return Path(cache.storage[-1], "dcp_inspect", _digest(url), _digest(repr(tuple(info))))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
