"""The list of its items with which `SealingWriter` begins each data file.

It is written before the data, so `recover` knows what a killed save had put where. No metadata
refers to it, so torch never sees it. docs/formats.md describes the format.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.index_builder import (
    BAD_JSON,
    dimensions,
    is_key_path,
    shape_of,
    whole_number,
)
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.storage.store import Store

VERSION = 1

_MARK = b"dcp_inspect manifest"
_HEAD = struct.Struct(f"<{len(_MARK)}sQI")  # the mark, and the length and CRC-32 of the JSON


class PlannedItem(NamedTuple):
    """`length` is certain for an object, and None if unknown. For a tensor it is the usual one."""

    key: str
    length: int | None
    dtype: str | None = None  # None for an object
    shape: tuple[int, ...] = ()  # of the whole tensor
    box: Box = ((), ())


class Manifest(NamedTuple):
    save_id: str
    rank: int
    ranks: int
    is_rank_local: bool
    items: Sequence[PlannedItem]  # in the order in which they follow, without gaps
    paths: Mapping[str, KeyPath]  # of all keys of the rank's state dict, whoever writes them
    layouts: str  # as `recorded.encode` gives them


def encode(manifest: Manifest) -> bytes:
    text = json.dumps({"version": VERSION, **manifest._asdict()}, separators=(",", ":")).encode()
    return _HEAD.pack(_MARK, len(text), crc32(text)) + text


def read_manifest(store: Store, name: str) -> tuple[Manifest, int] | None:
    """With where the first item begins. None if the file does not begin with a manifest."""
    head = store.read(name, 0, _HEAD.size)
    if len(head) < _HEAD.size or not head.startswith(_MARK):
        return None
    _, length, crc = _HEAD.unpack(head)
    text = store.read(name, _HEAD.size, min(length, limits.METADATA_BYTES))
    where = f"The list of items at the start of {store.quoted(name)}"
    if len(text) < length:
        raise DamageError(f"{where} is cut short.", "file-truncated")
    if crc32(text) != crc:
        raise DamageError(f"{where} does not have its CRC-32.", "checksum-mismatch")
    try:
        document = json.loads(text)
        if document["version"] != VERSION:
            raise UnsupportedError(f"{where} is from a later release. Upgrade dcp-inspect.")
        return _manifest(document), _HEAD.size + length
    except BAD_JSON:
        raise DamageError(f"{where} is malformed.", "corrupt-item") from None


def _manifest(document: dict[str, Any]) -> Manifest:
    rank, ranks = whole_number(document["rank"]), whole_number(document["ranks"])
    if not 0 <= rank < ranks <= limits.RANKS:
        raise ValueError("the rank is not among the ranks")
    return Manifest(
        save_id=_text(document["save_id"]),
        rank=rank,
        ranks=ranks,
        is_rank_local=bool(document["is_rank_local"]),
        items=[_item(*fields) for fields in document["items"]],
        paths={key: _path(path) for key, path in document["paths"].items()},
        layouts=_text(document["layouts"]),
    )


def _item(key: Any, length: Any, dtype: Any, shape: Any, box: Any) -> PlannedItem:
    if length is not None and whole_number(length) < 0:
        raise ValueError("a length is negative")
    offsets, sizes = dimensions(box[0]), shape_of(box[1])
    if not len(offsets) == len(sizes) == len(shape):
        raise ValueError("a box does not have its tensor's dimensions")
    dtype = None if dtype is None else _text(dtype)
    return PlannedItem(_text(key), length, dtype, shape_of(shape), (offsets, sizes))


def _path(parts: Any) -> KeyPath:
    if not is_key_path(parts):
        raise ValueError("a path has other parts than names and numbers")
    return tuple(parts)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("expected text")
    return value
