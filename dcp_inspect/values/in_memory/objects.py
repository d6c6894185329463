"""Objects in memory: what tells one from another, and the bytes that DCP would store for one."""

from __future__ import annotations

import hashlib
import io
import pickle
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.holdings.pieces import on_cpu, raw_bytes


class Likeness(NamedTuple):
    digest: bytes
    """Changes with any change to the object."""
    placeholders: list[str]
    """The classes of the placeholders in it."""


def likeness(value: Any) -> Likeness:
    digest, names = hashlib.sha256(), dict[str, None]()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if type(part) is Placeholder:
                names[part.class_name] = None
            elif type(part) in (set, frozenset):  # a copy may have another order
                members = sorted(map(likeness, part))
                names.update({name: None for member in members for name in member.placeholders})
                return type(part).__name__, b"".join(member.digest for member in members)
            elif isinstance(part, torch.Tensor):
                digest.update(raw_bytes(on_cpu(part)).data if part.numel() else b"")
                return f"{part.dtype} {part.shape}"
            return None

    Pickler(SimpleNamespace(write=digest.update), 4).dump(value)
    return Likeness(digest.digest(), list(names))


def serialized(value: Any) -> io.BytesIO:
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return stream
