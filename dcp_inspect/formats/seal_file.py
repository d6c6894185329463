"""The sidecar that `seal()` writes. docs/formats.md describes version 1."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dcp_inspect.errors import DamageError, StorageError, UnsupportedError, UsageError
from dcp_inspect.formats.index_builder import BAD_JSON
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.store import LocalStore, Store, stays_inside
from dcp_inspect.wording import printable

if TYPE_CHECKING:
    from dcp_inspect.storage.remote_store import RemoteStore

NAME = "dcp_inspect.seal.json"
VERSION = 1
ROLES = ("metadata", "data", "side")

_PACKAGE = Path(__file__).parents[1]
_PART = np.dtype([("end", "<i8"), ("crc", "<u4")])


@dataclass(frozen=True, eq=False)
class SealedFile:
    """A file cut into parts, with the CRC-32 of each. Every item is a part of its own."""

    role: str
    sample: int
    ends: Ints
    crcs: Ints

    @property
    def size(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0


@dataclass(frozen=True, eq=False)
class Seal:
    save_id: str | None
    files: Mapping[str, SealedFile]


def encode(seal: Seal) -> bytes:
    files = {}
    for name, file in seal.files.items():
        parts = np.empty(len(file.ends), _PART)
        parts["end"], parts["crc"] = file.ends, file.crcs
        packed = base64.b64encode(parts.tobytes()).decode()
        files[name] = {"role": file.role, "sample": file.sample, "parts": packed}
    body = {"version": VERSION, "save_id": seal.save_id, "files": files}
    return json.dumps({**body, "sha256": _digest(body)}, indent=1).encode() + b"\n"


def decode(data: bytes) -> Seal:
    """The messages of its errors are clauses, which go on from the file's name."""
    try:
        body = json.loads(data)
        if type(body["version"]) is int and body["version"] > VERSION:
            raise UnsupportedError(
                f"has format version {printable(body['version'], 20)}, and this release reads "
                f"up to {VERSION}"
            )
        if body.pop("sha256") != _digest(body) or body["version"] != VERSION:
            raise DamageError("does not match its own checksum", "seal-corrupt")
        files = {name: _file(name, entry) for name, entry in body["files"].items()}
        return Seal(body["save_id"], files)
    except BAD_JSON:
        raise DamageError("is truncated, or is no seal", "seal-corrupt") from None


def _digest(body: dict[str, Any]) -> str:
    """Of the content, so that a checkout which rewrites line ends does not break the seal."""
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _file(name: str, entry: dict[str, Any]) -> SealedFile:
    parts = np.frombuffer(base64.b64decode(entry["parts"], validate=True), _PART)
    ends, crcs = parts["end"].astype(np.int64), parts["crc"].astype(np.int64)
    ascending = (ends > np.append(0, ends)[:-1]).all()
    if not (ascending and stays_inside(name) and entry["role"] in ROLES):
        raise ValueError(name)
    return SealedFile(entry["role"], entry["sample"], ends, crcs)


def require_writable(store: Store) -> None:
    """Refuse before the checkpoint is read, which may take hours."""
    if store.is_remote:
        return
    if not isinstance(store, LocalStore):
        raise UsageError("A state dict has no folder to seal. Export it, and seal the export.")
    if Path(store.location).resolve().is_relative_to(_PACKAGE.resolve()):
        raise UsageError(
            "The sample is part of the installed package, so it cannot be sealed. Seal a copy: "
            "di.open(di.testing.copy(di.sample(), 'my_sample')).seal()."
        )
    if not os.access(store.location, os.W_OK) and os.path.isdir(store.location):
        raise _refused(store, "the folder is read-only")


def write_seal(store: Store, seal: Seal) -> None:
    """It appears whole or not at all."""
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
