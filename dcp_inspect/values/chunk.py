"""One stored chunk: find its values, then read all of them, a part, or block by block."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import prod

import numpy as np

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index import IN_SAFETENSORS, RAW, Item
from dcp_inspect.formats.index_builder import Malformed
from dcp_inspect.formats.item_bytes import ItemBytes, untransformed
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import BadPickle, loads
from dcp_inspect.formats.safetensors_header import Stored, read_header
from dcp_inspect.formats.torchzip.archive import Archive, Record
from dcp_inspect.formats.torchzip.tensor_spec import (
    Raw,
    TensorSpec,
    raw_dtype,
    resolve,
    row_major_strides,
    tensor_spec,
)
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import Selection, compact_parts, slices, span
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.wording import printable, quoted, shape_text

Headers = dict[tuple[str, int], dict[str, Stored]]
"""Safetensors headers by file and offset. Share one for the length of a job, and no longer."""

_SMALL_ITEM_BYTES = 256 * 1024
_RANGES_AT_ONCE = 256


@dataclass(frozen=True)
class Chunk:
    """The storage is `length` bytes of `source`, from `start`. Only an archive has checksums."""

    source: ItemBytes
    spec: TensorSpec
    start: int
    length: int
    archive: Archive | None = None
    record: Record | None = None
    big_endian: bool = False

    @property
    def crc(self) -> int | None:
        """The recorded CRC-32 of the storage, if there is one."""
        return self.record.crc if self.archive and self.archive.has_crcs and self.record else None

    def read_into(self, output: Raw, selection: Selection | None = None) -> None:
        """The CRC is verified if all of the chunk is selected, or its item is in memory anyway."""
        if selection is not None and selection.counts != self.spec.shape:
            if self.source.held is not None:
                self.verify()
            self._read_part(output, selection)
        elif output.flags.c_contiguous and self.is_row_major():
            buffer = output.reshape(-1).view(np.uint8).data
            crc = 0
            for at in range(0, self.length, BLOCK_BYTES):
                self.source.read_into(self.start + at, buffer[at : at + BLOCK_BYTES])
                crc = self._update(crc, buffer[at : at + BLOCK_BYTES])
            self._compare(crc)
            resolve(output, self.spec, self.big_endian)
        else:
            for box, values in self.blocks():
                output[slices(box)] = values

    def is_held_plainly(self) -> bool:
        """Whether this is a checksummed archive in memory whose storage is just its values."""
        flags = (self.spec.conjugate, self.spec.negative, self.big_endian)
        return bool(self.source.held and self.crc and self.is_row_major() and not any(flags))

    def read_twin(self, other: ItemBytes, output: Raw) -> bool:
        """Read an item that begins just as this plain one does, without parsing its archive.

        Parsing is most of the cost of a small tensor. False if anything is not as expected.
        """
        if other.held is None or self.source.held is None:
            return False
        end = self.start + self.length
        values = other.held[self.start : end]
        descriptor = b"PK\x07\x08" + zlib.crc32(values).to_bytes(4, "little")
        same_head = bytes(other.held[: self.start]) == bytes(self.source.held[: self.start])
        if not same_head or other.held[end : end + 8] != descriptor:
            return False
        output[...] = np.ndarray(output.shape, output.dtype, values)
        return True

    def blocks(self, max_bytes: int = BLOCK_BYTES) -> Iterator[tuple[Box, Raw]]:
        """All values in storage order, as boxes within the chunk, in arrays that may be strided.

        A wrong CRC raises at the latest after the last block.
        """
        spec, dtype = self.spec, raw_dtype(self.spec.dtype)
        dense = self._is_dense()
        if not dense:
            self.verify()
        if not all(spec.shape):
            return
        strides = spec.strides if dense else row_major_strides(spec.shape)
        crc = 0
        for box in compact_parts(spec.shape, strides, 0, max(1, max_bytes // dtype.itemsize)):
            if dense:
                flat = np.empty(prod(box[1]) * dtype.itemsize, np.uint8)
                self.source.read_into(self._position(box[0]), flat.data)
                crc = self._update(crc, flat.data)
                values = self._view(flat.data, box[1], strides)
                resolve(values, spec, self.big_endian)
            else:
                values = np.empty(box[1], dtype)
                self._read_part(values, Selection.box(*box))
            yield box, values
        if dense:
            self._compare(crc)

    def verify(self) -> None:
        if self.crc is not None:
            crc = 0
            for at in range(0, self.length, BLOCK_BYTES):
                block = self.source.read(self.start + at, min(BLOCK_BYTES, self.length - at))
                crc = self._update(crc, block)
            self._compare(crc)

    def _read_part(self, output: Raw, selection: Selection) -> None:
        width, origin = output.itemsize, (0,) * output.ndim
        strides = [a * b for a, b in zip(self.spec.strides, selection.steps, strict=True)]
        max_gap = self.source.store.gap_bytes // width
        parts = compact_parts(selection.counts, strides, max_gap, BLOCK_BYTES // width)
        for first in parts:
            at_once = min(_RANGES_AT_ONCE, 2 * BLOCK_BYTES // (span(first[1], strides) * width))
            batch = [first, *islice(parts, at_once - 1)]
            ranges = [
                (
                    self._position(selection.within(box, origin).starts),
                    span(box[1], strides) * width,
                )
                for box in batch
            ]
            for box, data in zip(batch, self.source.read_ranges(ranges), strict=True):
                output[slices(box)] = self._view(data, box[1], tuple(strides))
        resolve(output, self.spec, self.big_endian)

    def _view(
        self, data: bytes | memoryview, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Raw:
        dtype = raw_dtype(self.spec.dtype)
        steps = [s * dtype.itemsize if n > 1 else 0 for n, s in zip(shape, strides, strict=True)]
        return np.ndarray(shape, dtype, data, strides=steps)

    def _position(self, offsets: tuple[int, ...]) -> int:
        elements = sum(o * s for o, s in zip(offsets, self.spec.strides, strict=True))
        return self.start + (self.spec.storage_offset + elements) * dtypes.item_size(
            self.spec.dtype
        )

    def is_row_major(self) -> bool:
        """Whether the storage is exactly the values, in row-major order."""
        return self._fills_storage(zip(self.spec.strides[::-1], self.spec.shape[::-1], strict=True))

    def _is_dense(self) -> bool:
        return self._fills_storage(
            iter(sorted(zip(self.spec.strides, self.spec.shape, strict=True)))
        )

    def _fills_storage(self, innermost_first: Iterator[tuple[int, int]]) -> bool:
        elements = 1
        for stride, size in innermost_first:
            if size > 1 and stride != elements:
                return False
            elements *= size
        return elements * dtypes.item_size(self.spec.dtype) == self.length

    def _update(self, crc: int, data: bytes | memoryview) -> int:
        return crc if self.crc is None else zlib.crc32(data, crc)

    def _compare(self, crc: int) -> None:
        if self.archive and self.record:
            self.archive.verify(self.record, crc)


def open_chunk(stored: ItemBytes, headers: Headers | None = None, whole: bool = True) -> Chunk:
    """Parse an item and require it to be the chunk that the metadata describes.

    `whole` says that all of it will be read, so that a small item is fetched in one go.
    """
    item = stored.item
    if item.dtype not in dtypes.NAMES:
        raise stored.unsupported(f"the dtype {quoted(item.dtype)} is unknown to this release")
    if item.transforms == (IN_SAFETENSORS,):
        stored = _in_safetensors(stored, {} if headers is None else headers)
    if stored.item.transforms == (RAW,):
        spec = TensorSpec(item.dtype, item.sizes, row_major_strides(item.sizes))
        return Chunk(stored, spec, 0, stored.length)
    source = untransformed(stored)
    if whole and source.length <= _SMALL_ITEM_BYTES:
        source.hold()
    archive = Archive(source)
    spec = _describe(archive)
    _require_declared(source, spec.dtype, spec.shape)
    if spec.shape != item.sizes:  # an empty shard may be saved with any empty shape
        spec = spec._replace(shape=item.sizes, strides=row_major_strides(item.sizes))
    return stored_tensor(archive, spec)


def stored_tensor(archive: Archive, spec: TensorSpec) -> Chunk:
    record = archive.record(b"data/" + spec.storage.encode("utf-8", "replace"))
    if spec.reach > record.length:
        raise archive.source.damage("a tensor needs more bytes than its storage has")
    start = archive.start(record)
    return Chunk(
        archive.source, spec, start, record.length, archive, record, archive.is_big_endian()
    )


def _describe(archive: Archive) -> TensorSpec:
    source = archive.source
    if archive.record(b"data.pkl").length > 2**16:
        raise source.damage("it holds a large object, and no tensor", "item-mismatch")
    pickled = archive.read(b"data.pkl")
    try:
        found = _parse_description(pickled)
    except (BadPickle, Malformed) as error:
        raise source.damage(f"its description is corrupt: {error}") from None
    except UnsupportedError as error:
        raise source.unsupported(error) from None
    if isinstance(found, TensorSpec):
        return found
    if found.startswith("torch._") and "rebuild" in found:
        raise source.unsupported(
            f"it is no plain dense tensor, but one made by {printable(found, 200)}. "
            "It needs the library that wrote it"
        )
    raise source.damage(f"it holds {printable(found, 200)}, and no tensor", "item-mismatch")


@lru_cache(maxsize=512)
def _parse_description(pickled: bytes) -> TensorSpec | str:
    """The tensor, or else the name of what is there. Chunks of one shape have the same bytes."""
    value = loads(pickled)
    name = value.class_name if type(value) is Placeholder else f"an object ({type(value).__name__})"
    return tensor_spec(value) or name


def _require_declared(source: ItemBytes, dtype: str, shape: tuple[int, ...]) -> None:
    item = source.item
    both_empty = not all(shape) and not all(item.sizes)
    if dtype != item.dtype or (shape != item.sizes and not both_empty):
        raise source.damage(
            f"it holds {printable(dtype)} {shape_text(shape)}, but the metadata declares "
            f"{item.dtype} {shape_text(item.sizes)}",
            "item-mismatch",
        )


def _in_safetensors(stored: ItemBytes, headers: Headers) -> ItemBytes:
    item, store = stored.item, stored.store
    place = (str(item.file), item.file_offset)
    if place not in headers:
        if store.read(*place, 8).startswith(b"PK\x03\x04\x00\x00\x08\x08"):
            # An expanded tensor's archive, which happens to be just as long as its values.
            return ItemBytes(store, item._replace(transforms=()))
        headers[place] = read_header(store, *place)
    entry = headers[place].get(item.key)
    if entry is None or entry.offsets not in (None, item.offsets):
        raise stored.damage(
            "the safetensors blob there does not hold it (one blob keeps only one chunk for each "
            "key)",
            "item-mismatch",
        )
    _require_declared(stored, entry.dtype, entry.sizes)
    exact = Item(item.key, item.file, item.rank, entry.start, entry.length, (RAW,), *item[6:])
    return ItemBytes(store, exact)
