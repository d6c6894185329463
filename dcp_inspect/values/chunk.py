"""One stored chunk: find its values, then read any selection of them.

`open_chunk` parses an item into a `Chunk`, which a `Shard` then reads. This is the lowest layer
that knows about shapes and strides.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import prod

import numpy as np

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.dialects.safetensors_files import Stored, read_header
from dcp_inspect.formats.index import IN_SAFETENSORS, RAW, Embedded, Storage
from dcp_inspect.formats.index_builder import Malformed
from dcp_inspect.formats.item_bytes import ItemBytes, storage_bytes, untransformed
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import BadPickle, loads
from dcp_inspect.formats.torchzip.archive import Archive, Record, wrong_crc
from dcp_inspect.formats.torchzip.tensor_spec import (
    Raw,
    TensorSpec,
    is_row_major,
    raw_dtype,
    refusal,
    resolve,
    row_major_strides,
    tensor_spec,
)
from dcp_inspect.formats.torchzip.zip_records import LOCAL_HEADER_MARK
from dcp_inspect.geometry.selection import Selection, compact_parts, slices, span
from dcp_inspect.storage.checksums import PartialCrc, crc32
from dcp_inspect.storage.store import BLOCK_BYTES, BLOCKS_PER_SLAB
from dcp_inspect.values.torch_values import as_tensor, torch_dtype
from dcp_inspect.wording import printable, quoted, shape_text

Headers = dict[tuple[str, int], dict[str, Stored]]
"""Safetensors headers by file and offset. Share one for the length of a job, and no longer."""

SMALL_ITEM_BYTES = 256 * 1024
_RANGES_AT_ONCE = 256


@dataclass(slots=True)
class Chunk:
    """An item that was parsed. `spec` says how its values lie in its storage.

    The storage is `length` bytes of `source`, from `start`. `crc` is the one that it must have.
    """

    source: ItemBytes
    spec: TensorSpec
    start: int
    length: int
    crc: int | None = None
    archive: Archive | None = None
    record: Record | None = None
    big_endian: bool = False
    is_verified: bool = False
    wrong_crc: Callable[[ItemBytes, int, int], DamageError] = wrong_crc
    """Makes the error from the found and the recorded CRC. One from a seal has its own."""

    def verify(self) -> None:
        if self.crc is not None and not self.is_verified:
            self.require_crc(self.source.crc(self.start, self.length))

    def require_crc(self, found: int) -> None:
        if self.crc is not None and found != self.crc:
            raise self.wrong_crc(self.source, found, self.crc)
        self.is_verified = True

    def read_into(
        self, output: Raw, selection: Selection | None = None, summed: PartialCrc | None = None
    ) -> None:
        """All values, verified; or a selection, whose bytes are added to `summed`."""
        if selection is None:
            self.verify()
            selection = Selection.whole(self.spec.shape)
        if not output.size:
            return
        if self.source.held is not None and output.shape == self.spec.shape and self.is_plain():
            output[...] = np.ndarray(output.shape, output.dtype, self.source.held, self.start)
            return
        if self.spec.dtype == self.source.item.dtype:
            self.read_as_stored(output, selection, summed)
        else:
            stored = np.empty(output.shape, raw_dtype(self.spec.dtype))
            self.read_as_stored(stored, selection, summed)
            output[...] = _as_declared(stored, self.spec.dtype, self.source)

    def read_as_stored(
        self, output: Raw, selection: Selection, summed: PartialCrc | None = None
    ) -> None:
        """In the dtype of `spec`, which is not always the one that the metadata declares."""
        strides = [a * b for a, b in zip(self.spec.strides, selection.steps, strict=True)]
        first = self.spec.storage_offset + _dot(selection.starts, self.spec.strides)
        if self.source.held is not None:
            start = self.start + first * output.itemsize
            output[...] = _view(memoryview(self.source.held)[start:], output, strides)
        else:
            order = self.storage_order()
            self._fill(output.transpose(order), first, [strides[dim] for dim in order], summed)
        resolve(output, self.spec, self.big_endian)

    def storage_order(self) -> list[int]:
        """The dimensions, from the outermost to the innermost."""
        moving = [dim for dim, size in enumerate(self.spec.shape) if size > 1]
        by_stride = sorted(moving, key=lambda dim: -self.spec.strides[dim])
        # The stride of a dimension of size 1 means nothing, so that one keeps its place.
        order = list(range(len(self.spec.shape)))
        for place, dim in zip(moving, by_stride, strict=True):
            order[place] = dim
        return order

    def is_plain(self) -> bool:
        """Whether the storage is exactly the values, row-major and little-endian."""
        return self.spec.dtype == self.source.item.dtype and self.is_plain_as_stored()

    def is_plain_as_stored(self) -> bool:
        """The same, but in the dtype of `spec`, which the metadata need not declare."""
        spec = self.spec
        return (
            prod(spec.shape) * dtypes.item_size(spec.dtype) == self.length
            and is_row_major(spec.shape, spec.strides)
            and not (spec.conjugate or spec.negative or self.big_endian)
        )

    def _fill(self, output: Raw, first: int, strides: list[int], summed: PartialCrc | None) -> None:
        """`first` and `strides` count elements of the storage."""
        if output.flags.c_contiguous and is_row_major(output.shape, tuple(strides)):
            self._fill_from_run(output, first, summed)
        else:
            self._fill_from_ranges(output, first, strides, summed)

    def _fill_from_run(self, output: Raw, first: int, summed: PartialCrc | None) -> None:
        """The values are consecutive in the file, and go straight into `output`."""
        start = first * output.itemsize
        buffer = output.reshape(-1).view(np.uint8).data
        step = min(BLOCK_BYTES, BLOCKS_PER_SLAB * self.source.store.block_bytes)
        for at in range(0, len(buffer), step):
            block = buffer[at : at + step]
            self.source.read_into(self.start + start + at, block)
            if summed:
                summed.add(start + at, block)

    def _fill_from_ranges(
        self, output: Raw, first: int, strides: list[int], summed: PartialCrc | None
    ) -> None:
        """The values are scattered. Those that lie close together are fetched as one range."""
        width, store = output.itemsize, self.source.store
        # What a checksum covers has to be read anyway, so then no gap is worth skipping.
        max_gap = (store.block_bytes if summed else store.gap_bytes) // width
        parts = compact_parts(output.shape, strides, max_gap, max(1, store.block_bytes // width))
        for part in parts:
            at_once = 2 * store.block_bytes // (span(part[1], strides) * width)
            batch = [part, *islice(parts, max(0, min(_RANGES_AT_ONCE, at_once) - 1))]
            ranges = [
                (self.start + (first + _dot(at, strides)) * width, span(sizes, strides) * width)
                for at, sizes in batch
            ]
            found = zip(batch, ranges, self.source.read_ranges(ranges), strict=True)
            for box, (start, _), data in found:
                target = output[slices(box)]
                target[...] = _view(data, target, strides)
                if summed:
                    summed.add(start - self.start, data)


def _as_declared(stored: Raw, dtype: str, source: ItemBytes) -> Raw:
    """Convert as `dcp.load` does, into a target that was made from the metadata."""
    import torch

    declared = str(source.item.dtype)
    values = as_tensor(stored, dtype)
    converted = values.to(torch_dtype(declared)).contiguous()
    if "int" in dtype and not torch.equal(converted.to(values.dtype), values):
        raise source.unsupported(f"its {dtype} values do not fit the declared {declared}")
    warnings.warn(
        f"{source.store.quoted()} stores some tensors as {dtype}, but its metadata declares the "
        f"dtype {declared}, to which they are converted. {mention.call('check', deep=True)} names "
        "them.",
        RuntimeWarning,
        stacklevel=1,
    )
    raw: Raw = converted.reshape(-1).view(torch.uint8).numpy().view(raw_dtype(declared))
    return raw.reshape(stored.shape)


def _dot(offsets: Sequence[int], strides: Sequence[int]) -> int:
    return sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))


def _view(data: bytes | memoryview, like: Raw, strides: Sequence[int]) -> Raw:
    steps = [s * like.itemsize if n > 1 else 0 for n, s in zip(like.shape, strides, strict=True)]
    return np.ndarray(like.shape, like.dtype, data, strides=steps)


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
        if type(item.inside) is Storage:
            return _in_storage(stored, spec, item.inside)
        crc = crc32(item.inside.data) if type(item.inside) is Embedded else None
        return Chunk(stored, spec, 0, stored.length, crc)
    source = untransformed(stored)
    if whole and source.length <= SMALL_ITEM_BYTES:
        source.hold()
    archive = Archive(source)
    spec = _describe(archive)
    # With plan caching, a save keeps the first save's metadata, even if its dtypes have changed.
    is_alike = dtypes.are_one_kind(spec.dtype, item.dtype) and spec.shape == item.sizes
    _require_declared(source, item.dtype if is_alike else spec.dtype, spec.shape)
    if spec.shape != item.sizes:  # an empty shard may be saved with any empty shape
        spec = spec._replace(shape=item.sizes, strides=row_major_strides(item.sizes))
    return stored_tensor(archive, spec)


def _in_storage(stored: ItemBytes, spec: TensorSpec, storage: Storage) -> Chunk:
    item = stored.item
    spec = spec._replace(
        strides=storage.strides or spec.strides,
        storage_offset=(item.file_offset - storage.start) // dtypes.item_size(spec.dtype),
        conjugate=storage.conjugate,
        negative=storage.negative,
    )
    source = stored if item.fills_storage else storage_bytes(stored.store, item, storage)
    return Chunk(source, spec, 0, storage.length, storage.crc, big_endian=storage.big_endian)


def stored_tensor(archive: Archive, spec: TensorSpec) -> Chunk:
    record = archive.storage(spec.storage)
    if spec.reach > record.length:
        raise archive.source.damage("a tensor needs more bytes than its storage has")
    start = archive.start(record)
    crc = record.crc if archive.has_crcs else None
    big_endian = archive.is_big_endian()
    return Chunk(archive.source, spec, start, record.length, crc, archive, record, big_endian)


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
    raise source.damage(f"it holds {printable(found, 200)}, and no tensor", "item-mismatch")


@lru_cache(maxsize=512)
def _parse_description(pickled: bytes) -> TensorSpec | str:
    """The tensor, or else the name of what is there. Chunks of one shape have the same bytes."""
    value = loads(pickled)
    name = value.class_name if type(value) is Placeholder else f"an object ({type(value).__name__})"
    spec = tensor_spec(value)
    if spec is None and name.startswith("torch._") and "rebuild" in name:
        raise UnsupportedError(refusal(value))
    return spec or name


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
        if store.read(*place, 8).startswith(LOCAL_HEADER_MARK + b"\x00\x00\x08\x08"):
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
    exact = item._replace(file_offset=entry.start, file_length=entry.length, transforms=(RAW,))
    return ItemBytes(store, exact)
