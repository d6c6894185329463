"""Look into single items. This is the part of a check that runs on the executor."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.index import UNKNOWN, Item
from dcp_inspect.formats.item_bytes import ItemBytes, untransformed
from dcp_inspect.formats.pickle.unpickle import BadPickle, loads
from dcp_inspect.formats.torchzip.archive import END, Archive
from dcp_inspect.formats.torchzip.framing import promised_crc
from dcp_inspect.formats.torchzip.tensor_spec import raw_dtype
from dcp_inspect.storage.store import BLOCK_BYTES, Store
from dcp_inspect.values.chunk import Chunk, Headers, open_chunk
from dcp_inspect.values.prefetch import Prefetch
from dcp_inspect.values.template import Template, template_of

WHOLE_ITEM_BYTES = 2**20
"""A larger item has only its edges read here, and its values summed in pieces afterwards."""

WRONG_CRC = "its bytes do not have the CRC-32 that was recorded when it was written"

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


@dataclass
class Inspector:
    """Keep one for a batch of items: it remembers safetensors headers and sound archives."""

    headers: Headers = field(default_factory=dict)
    templates: dict[tuple[object, ...], Template | None] = field(default_factory=dict)

    def inspect(self, stored: ItemBytes) -> Sound | Flawed:
        try:
            return self._inspect_chunk(stored) if stored.item.dtype else _inspect_object(stored)
        except (DamageError, UnsupportedError) as error:
            reason = (error.reason or str(error)).removesuffix(".")
            return Flawed(error.code if isinstance(error, DamageError) else None, reason)

    def _inspect_chunk(self, stored: ItemBytes) -> Sound:
        item, held = stored.item, stored.held
        is_step = item.dtype in _STEP_DTYPES and prod(item.sizes) == 1 and _is_step(item.key)
        form = (item.dtype, item.sizes, item.file_length, item.transforms)
        template = None if is_step else self.templates.get(form)
        if template and held is not None and (crcs := template.match(held)):
            return Sound(item.file_offset, crcs[1], UNKNOWN, crcs[0])
        chunk = open_chunk(stored, self.headers)
        if chunk.archive is None:
            sound = _unverifiable(chunk.source)
        else:
            sound = _inspect_archive(stored, chunk.archive, chunk.crc or 0)
        if form not in self.templates and not item.transforms:
            self.templates[form] = template_of(chunk)
        return sound._replace(step=_only_value(chunk)) if is_step else sound


def inspect_items(task: tuple[Store, list[Item]]) -> list[Sound | Flawed]:
    store, items = task
    fetched, inspector = Prefetch(store, items), Inspector()
    return [inspector.inspect(fetched.bytes_of(item)) for item in items]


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


def _is_step(key: str) -> bool:
    return key.endswith(".step") and ".state." in f".{key}"


def _only_value(chunk: Chunk) -> float:
    value = np.empty(chunk.spec.shape, raw_dtype(chunk.spec.dtype))
    chunk.read_into(value)
    return float(value.view(chunk.spec.dtype).item())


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
    # Some releases add a random id, so only the pickle and its tensors tell copies apart.
    crcs = [record.crc for name, record in archive.records.items() if name.startswith(b"data")]
    sound = _inspect_archive(stored, archive, zlib.crc32(repr(crcs).encode()))
    if small and _is_step(stored.item.key):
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


def _inspect_archive(stored: ItemBytes, archive: Archive, content: int) -> Sound:
    promised = promised_crc(archive)
    if not archive.has_crcs:
        return _unverifiable(stored)
    source, start = archive.source, stored.item.file_offset
    compressed = source.item.transforms != ()
    if source.held is None and not compressed:
        return Sound(start, UNKNOWN, promised, content)
    crc = 0
    for at in range(0, source.length, BLOCK_BYTES):
        crc = zlib.crc32(source.read(at, min(BLOCK_BYTES, source.length - at)), crc)
    if crc != promised:
        raise source.damage(WRONG_CRC, "checksum-mismatch")
    return Sound(start, _unverifiable(stored).crc if compressed else crc, UNKNOWN, content)
