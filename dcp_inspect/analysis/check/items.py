"""Look into single items. This is the part of a check that runs on the executor."""

from __future__ import annotations

import re
import zlib
from math import prod
from typing import NamedTuple

import numpy as np

from dcp_inspect.analysis.check.framing import promised_crc
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.format.archive import END, Archive
from dcp_inspect.format.chunk import Chunk, Headers, open_chunk
from dcp_inspect.format.index import UNKNOWN, Item
from dcp_inspect.format.item_bytes import BLOCK_BYTES, ItemBytes, untransformed
from dcp_inspect.format.prefetch import Prefetch
from dcp_inspect.format.store import Store
from dcp_inspect.format.tensor_spec import raw_dtype
from dcp_inspect.format.unpickle import BadPickle, loads

WHOLE_ITEM_BYTES = 2**20
"""A larger item has only its edges read here, and its values summed in pieces afterwards."""

WRONG_CRC = "its bytes do not have the CRC-32 that was recorded when it was written"

_OPTIMIZER_STEP = re.compile(r"(^|\.)state\..+\.step$")
_STEP_DTYPES = ("float32", "float64", "int32", "int64")
_PICKLE_START = re.compile(b"\x80[\x02-\x05]")
_ZSTD_START = b"\x28\xb5\x2f\xfd"


class Sound(NamedTuple):
    """Nothing is wrong so far. The sums are UNKNOWN where there is none."""

    start: int
    crc: int  # of the stored bytes, if they were all read
    promised: int  # what `crc` must be, if it is still to be compared
    content: int  # equal for equal values
    step: float | None = None


class Flawed(NamedTuple):
    """With no code, the item is not damaged, but of a form that cannot be read."""

    code: str | None
    reason: str
    # An object with no trace of an archive, which a planner may have written so on purpose.
    is_opaque: bool = False


def inspect_items(task: tuple[Store, list[Item]]) -> list[Sound | Flawed]:
    store, items = task
    fetched = Prefetch(store, items)
    headers: Headers = {}
    return [inspect_item(fetched.bytes_of(item), headers) for item in items]


def inspect_item(stored: ItemBytes, headers: Headers) -> Sound | Flawed:
    try:
        if stored.item.dtype is None:
            return _inspect_object(stored)
        return _inspect_chunk(stored, open_chunk(stored, headers))
    except (DamageError, UnsupportedError) as error:
        reason = str(error).removeprefix(f"Cannot read {stored.describe()}: ")
        reason = reason.partition(". Restore the file")[0].removesuffix(".")
        return Flawed(error.code if isinstance(error, DamageError) else None, reason)


def is_misplaced(store: Store, item: Item) -> bool:
    """Whether something else stands where this item should. Reads only its edges."""
    stored = ItemBytes(store, item)
    try:
        if item.transforms:
            is_zstd = item.transforms[0].startswith("stream.zstd")
            return is_zstd and stored.read(0, len(_ZSTD_START)) != _ZSTD_START
        if item.dtype:
            open_chunk(stored, whole=False)
        elif not _is_bare_pickle(stored):
            Archive(stored)
    except DamageError as error:
        return error.code == "item-mismatch"
    except UnsupportedError:
        pass
    return False


def _inspect_chunk(stored: ItemBytes, chunk: Chunk) -> Sound:
    item = stored.item
    if chunk.archive is None:
        sound = _unverifiable(chunk.source)
    else:
        sound = _inspect_archive(stored, chunk.archive)
    if item.dtype in _STEP_DTYPES and prod(item.sizes) == 1 and _OPTIMIZER_STEP.search(item.key):
        value = np.empty(item.sizes, raw_dtype(item.dtype))
        chunk.read_into(value)
        return sound._replace(step=float(value.view(item.dtype).item()))
    return sound


def _inspect_object(stored: ItemBytes) -> Sound | Flawed:
    source = untransformed(stored)
    if _is_bare_pickle(source):
        return _unverifiable(stored)
    edge = min(END.size, source.length)
    head, tail = (source.read_near_edge(at, edge) for at in (0, source.length - edge))
    if any(head) and b"PK" not in (head[:2], tail[:2]):
        return Flawed("item-mismatch", "it is no torch.save archive", is_opaque=True)
    archive = Archive(source)
    small = archive.record(b"data.pkl").length < 32
    sound = _inspect_archive(stored, archive)
    if small and _OPTIMIZER_STEP.search(stored.item.key):
        try:
            value = loads(archive.read(b"data.pkl"))
        except BadPickle as error:
            raise source.damage(f"its pickle is corrupt: {error}") from None
        return sound._replace(step=float(value) if type(value) in (int, float) else None)
    return sound


def _is_bare_pickle(source: ItemBytes) -> bool:
    """Some planners, and torch's format before 1.6, write no archive."""
    return bool(_PICKLE_START.match(source.read_near_edge(0, min(2, source.length))))


def _unverifiable(stored: ItemBytes) -> Sound:
    crc = UNKNOWN if stored.held is None else zlib.crc32(stored.held)
    return Sound(stored.item.file_offset, crc, UNKNOWN, UNKNOWN)


def _inspect_archive(stored: ItemBytes, archive: Archive) -> Sound:
    promised = promised_crc(archive)
    if not archive.has_crcs:
        return _unverifiable(stored)
    source, start = archive.source, stored.item.file_offset
    # A chunk's description names its device, and some releases add a random id.
    telling = b"data/" if stored.item.dtype else b"data"
    crcs = [record.crc for name, record in archive.records.items() if name.startswith(telling)]
    content = zlib.crc32(repr(crcs).encode())
    compressed = source.item.transforms != ()
    if source.held is None and not compressed:
        return Sound(start, UNKNOWN, promised, content)
    crc = 0
    for at in range(0, source.length, BLOCK_BYTES):
        crc = zlib.crc32(source.read(at, min(BLOCK_BYTES, source.length - at)), crc)
    if crc != promised:
        raise source.damage(WRONG_CRC, "checksum-mismatch")
    return Sound(start, _unverifiable(stored).crc if compressed else crc, UNKNOWN, content)
