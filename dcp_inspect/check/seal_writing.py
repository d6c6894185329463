"""Write a seal into a checkpoint's folder. It appears whole or not at all."""

from __future__ import annotations

import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, cast

from dcp_inspect.check.seal_file import NAME, Seal, encode
from dcp_inspect.errors import StorageError, UsageError
from dcp_inspect.storage.store import Store

if TYPE_CHECKING:
    from dcp_inspect.storage.remote_store import RemoteStore

_PACKAGE = Path(__file__).parents[1]


def require_writable(store: Store) -> None:
    """Refuse before the checkpoint is read, which may take hours."""
    if store.is_remote:
        return
    if Path(store.location).resolve().is_relative_to(_PACKAGE.resolve()):
        raise UsageError(
            "The sample is part of the installed package, so it cannot be sealed. Seal a copy: "
            "di.open(di.testing.copy(di.sample(), 'my_sample')).seal()."
        )
    if not os.access(store.location, os.W_OK) and os.path.isdir(store.location):
        raise _refused(store, "the folder is read-only")


def write_seal(store: Store, seal: Seal) -> None:
    data = encode(seal)
    if store.is_remote:
        _put(cast("RemoteStore", store), data)
        return
    try:
        _replace(Path(store.location) / NAME, data)
    except OSError as error:
        raise _refused(store, str(error.strerror)) from None


def _put(store: RemoteStore, data: bytes) -> None:
    try:
        store.filesystem.pipe_file(store.child(NAME).root, data)
    except Exception as error:  # each filesystem has its own, whose text may hold credentials
        raise _refused(store, f"the storage answered with {type(error).__name__}") from None


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


def _refused(store: Store, cause: str) -> StorageError:
    return StorageError(
        f"Could not write {store.quoted(NAME)}: {cause}. A seal lives in the checkpoint's own "
        "folder, so seal it as a user who may write there, or seal a copy."
    )
