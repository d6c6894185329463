"""Look into single items, for `deep`. This is the part of a check that runs on the executor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from dcp_inspect.compare.measuring import ExtremesMeter, Meter, is_judged
from dcp_inspect.errors import CheckpointError, DamageError, UnsupportedError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import UNKNOWN, Item
from dcp_inspect.formats.item_bytes import ItemBytes, is_encoded, untransformed
from dcp_inspect.formats.pickle.imports import NOTHING, Imports
from dcp_inspect.formats.pickle.unpickle import BadPickle, Machine, storage_of
from dcp_inspect.formats.signatures import ZSTD_START
from dcp_inspect.formats.torchzip.archive import Archive, promised_crc
from dcp_inspect.formats.torchzip.tensor_spec import raw_dtype
from dcp_inspect.formats.torchzip.zip_records import END
from dcp_inspect.soundness.measures import ShardMeasures
from dcp_inspect.storage.checksums import PIECE_BYTES, SUMMED_BYTES, crc32, joined_crc
from dcp_inspect.storage.store import BLOCK_BYTES, Store
from dcp_inspect.tasks import stop_if_abandoned
from dcp_inspect.values.chunk import Chunk, open_chunk
from dcp_inspect.values.imports import (
    has_its_own_pickle,
    imports_in,
    imports_in_archive,
    imports_in_chunk,
)
from dcp_inspect.values.objects import ObjectCopy, decode, object_form, verified_fingerprint
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.replicas import judge
from dcp_inspect.values.scanning import Unit
from dcp_inspect.values.stored import Shard
from dcp_inspect.values.template import edges

WRONG_CRC = "its bytes do not have the CRC-32 that was recorded when it was written"

_STEP_DTYPES = ("float32", "float64", "int32", "int64")
_ARCHIVE_TRACE = re.compile(rb"\APK|PK\x05\x06|/data\.pkl|/\.data/serialization_id")
_TRACE_BYTES = 512
_NUMBER_PICKLE_BYTES = 32


class Sound(NamedTuple):
    """Nothing is wrong so far. The sums are UNKNOWN where there is none."""

    start: int
    crc: int  # of the stored bytes, if they were all read
    has_crcs: bool = True  # of its own
    promised: int = UNKNOWN  # what `crc` must be, if it is still to be summed
    step: float | None = None
    other_dtype: str | None = None  # the stored one, if the metadata declares another
    measures: ShardMeasures | None = None
    imports: Imports = NOTHING  # of its own pickle


class Flawed(NamedTuple):
    """With no code, the item is not damaged, but of a form that cannot be read."""

    code: str | None
    reason: str
    # An object with no trace of an archive, which a planner may have written so on purpose.
    is_opaque: bool = False

    @classmethod
    def of(cls, error: CheckpointError) -> Flawed:
        code = error.code if isinstance(error, DamageError) else None
        reason = WRONG_CRC if code == "checksum-mismatch" else error.reason or str(error)
        return cls(code, reason.removesuffix("."))


@dataclass(slots=True)
class Inspected:
    """An item as the input of a scan."""

    stored: StoredItem
    meter: Meter | None = None  # measures its values while its bytes pass

    @property
    def nbytes(self) -> int:
        item = self.stored.item
        return item.file_length if self.meter or _is_summed_at_once(item) else 0

    def stored_items(self) -> Iterator[StoredItem]:
        yield self.stored


def inspect_item(unit: Unit[Inspected, int], reading: Reading) -> Sound | Flawed:
    stored = unit.inputs[0].stored
    item, data = stored.item, reading.bytes_of(stored)
    if not item.dtype:
        return _inspect_object(data, reading)
    chunk = reading.chunk(stored, True)
    meter = unit.inputs[0].meter
    if meter is not None and _can_be_measured(item, chunk):
        sound = _summed_and_measured(data, chunk, meter(item, chunk.spec.dtype))
    elif item.fills_storage and chunk.crc is not None:
        sound = _summed(data, chunk.source, chunk.crc)
    elif item.inside:  # its file has been summed as a whole
        sound = Sound(item.file_offset, UNKNOWN, chunk.crc is not None)
    elif chunk.archive:
        sound = _inspect_archive(data, chunk.archive)
    elif chunk.crc is None:
        sound = _unverifiable(chunk.source)
    else:  # it matched a template
        head, tail = edges(chunk.source, chunk.start, chunk.length)
        promised = crc32(tail, joined_crc(crc32(head), chunk.crc, chunk.length))
        sound = _summed(data, chunk.source, promised)
    if has_its_own_pickle(item):
        imports = imports_in_chunk(chunk)
        if imports != NOTHING:
            sound = sound._replace(imports=imports)
    if chunk.spec.dtype != item.dtype and all(item.sizes):
        return sound._replace(other_dtype=chunk.spec.dtype)
    is_step = item.dtype in _STEP_DTYPES and prod(item.sizes) == 1 and _is_step(item.key)
    return sound._replace(step=_only_value(chunk)) if is_step else sound


def odd_copies(unit: Unit[Inspected, int], reading: Reading) -> Sequence[Item]:
    """Of one item's copies, those that hold another value than the first."""
    stored = [copy.stored for copy in unit.inputs]
    copies = [Shard.of(one) if one.item.dtype else ObjectCopy(one) for one in stored]
    odd: list[Item] = []
    for group in judge(copies, reading).groups[1:]:
        odd += [copy.stored.item for copy in group]
    return odd


def _inspect_archive(stored: ItemBytes, archive: Archive) -> Sound:
    promised = promised_crc(archive)
    return _summed(stored, archive.source, promised) if archive.has_crcs else _unverifiable(stored)


def _summed(stored: ItemBytes, decoded: ItemBytes, promised: int) -> Sound:
    item = stored.item
    if not _is_summed_at_once(item):
        return Sound(item.file_offset, UNKNOWN, promised=promised)
    if decoded.crc() != promised:
        raise stored.damage(WRONG_CRC, "checksum-mismatch")
    return Sound(item.file_offset, _unverifiable(stored).crc if is_encoded(item) else promised)


def _can_be_measured(item: Item, chunk: Chunk) -> bool:
    """Whether its bytes are just its values, between edges that belong to it alone."""
    if item.inside or item.transforms or chunk.crc is None or not chunk.is_plain_as_stored():
        return False
    return is_judged(chunk.spec.dtype, prod(item.sizes)) and "complex" not in chunk.spec.dtype


def _summed_and_measured(stored: ItemBytes, chunk: Chunk, meter: ExtremesMeter) -> Sound:
    assert chunk.crc is not None
    source = chunk.source
    head, tail = edges(source, chunk.start, chunk.length)
    crc = crc32(head)
    if chunk.archive:
        promised = promised_crc(chunk.archive)
    else:  # it matched a template
        promised = crc32(tail, joined_crc(crc, chunk.crc, chunk.length))
    with np.errstate(all="ignore"):
        for block in _blocks_of_values(chunk):
            crc = crc32(block, crc)
            meter.add(block)
    if crc32(tail, crc) != promised:
        raise stored.damage(WRONG_CRC, "checksum-mismatch")
    return Sound(stored.item.file_offset, promised, measures=meter.result(chunk.crc))


def _blocks_of_values(chunk: Chunk) -> Iterator[bytes | memoryview]:
    """Each is valid until the next is taken."""
    source = chunk.source
    if source.held is not None:
        yield source.read(chunk.start, chunk.length)
        return
    step = max(source.store.block_bytes, SUMMED_BYTES)
    step -= step % item_size(chunk.spec.dtype)
    buffer = memoryview(np.empty(min(step, chunk.length), np.uint8).data)
    for at in range(0, chunk.length, step):
        stop_if_abandoned()
        block = buffer[: chunk.length - at]
        source.read_into(chunk.start + at, block)
        yield block


def is_misplaced(store: Store, item: Item) -> bool:
    """Whether something else stands where this item should. Reads only its edges."""
    stored = ItemBytes(store, item)
    try:
        if item.transforms:
            is_zstd = item.transforms[0].startswith("stream.zstd")
            return is_zstd and stored.read(0, len(ZSTD_START)) != ZSTD_START
        if item.dtype:
            return open_chunk(stored, whole=False).spec.dtype != item.dtype
        if object_form(stored) == "archive":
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


def _is_summed_at_once(item: Item) -> bool:
    """A larger item has only its edges read here, and is summed in pieces afterwards."""
    return item.file_length <= PIECE_BYTES or is_encoded(item)


def _inspect_object(stored: ItemBytes, reading: Reading) -> Sound | Flawed:
    source = untransformed(stored)
    form = object_form(source)
    if form == "json":
        return Flawed(None, "a planner stored it as JSON")
    if form != "archive":
        verified_fingerprint(source, reading)  # which raises for a corrupt pickle
        return _unverifiable(stored)._replace(imports=imports_in(source))
    edge = min(_TRACE_BYTES, source.length)
    head = source.read_near_edge(0, edge)
    tail = source.read_near_edge(source.length - edge, edge)
    if any(head[: END.size]) and not _ARCHIVE_TRACE.search(head + tail):
        return Flawed("item-mismatch", "it is no torch.save archive", is_opaque=True)
    archive = Archive(source)
    is_short = archive.record(b"data.pkl").length < _NUMBER_PICKLE_BYTES
    if stored.item.inside:  # its file has been summed as a whole
        sound = Sound(stored.item.file_offset, UNKNOWN)
    else:
        sound = _inspect_archive(stored, archive)._replace(imports=imports_in_archive(archive))
    _require_storages(archive)
    if is_short and _is_step(stored.item.key):
        value = decode(source)
        if type(value) in (int, float):
            return sound._replace(step=float(value))
    return sound


def _require_storages(archive: Archive) -> None:
    """Each tensor inside an object names the record that has its bytes."""
    if archive.record(b"data.pkl").length > BLOCK_BYTES:
        return
    pickled = archive.read(b"data.pkl")
    if b"storage" not in pickled:
        return
    machine = Machine(pickled)
    with suppress(BadPickle, UnsupportedError):  # its CRC has shown that it was saved so
        machine.run()
    for name, needed in filter(None, map(storage_of, machine.persistent_ids)):
        if archive.storage(name).length < needed:
            raise archive.source.damage("a tensor needs more bytes than its storage has")


def _unverifiable(stored: ItemBytes) -> Sound:
    crc = UNKNOWN if stored.held is None else stored.crc()
    return Sound(stored.item.file_offset, crc, has_crcs=False)
