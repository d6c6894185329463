"""From what a user typed or pasted to a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dcp_inspect.errors import UsageError
from dcp_inspect.storage.store import LocalStore, Store

PathLike = str | os.PathLike[str]


def store_at(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Store:
    """The folder that `path` means. It need not exist."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise UsageError(f"A checkpoint is given by its path or URL, not by {type(path).__name__}.")
    typed = os.fsdecode(path)
    if not os.path.lexists(typed):
        # As pasted from a log or a file manager. A lone quote is part of a name.
        typed = re.sub(r"""^(['"])(.*)\1$""", r"\2", typed.strip())
    if not typed:
        raise UsageError("The path is empty. Give a checkpoint's folder, or '.' for this one.")
    if typed.startswith("file://"):
        typed = typed.removeprefix("file://").removeprefix("localhost")
        typed = typed if os.path.lexists(typed) else unquote(typed)
    elif "://" in typed:
        from dcp_inspect.storage.urls import connect

        return connect(typed, storage_options or {})
    expanded = typed if os.path.lexists(typed) else os.path.expanduser(os.path.expandvars(typed))
    return LocalStore(str(Path(expanded).absolute()), typed.rstrip("/") or "/")
