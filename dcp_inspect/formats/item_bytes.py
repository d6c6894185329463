"""The bytes of one item. Nothing above this module can read past the item's range."""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import IO

import numpy as np

from dcp_inspect import limits, mention
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import (
    IN_SAFETENSORS,
    MOVED,
    RAW,
    UNPROVEN,
    Embedded,
    Item,
    Storage,
    Unreadable,
    advice_on_unproven,
)
from dcp_inspect.formats.signatures import POINTER_BYTES, refuse_pointer
from dcp_inspect.storage.checksums import SUMMED_BYTES, crc32
from dcp_inspect.storage.store import BLOCK_BYTES, Range, Store
from dcp_inspect.tasks import stop_if_abandoned
from dcp_inspect.wording import byte_size, quoted, region, some

# An archive's description is at its start and its directory at its end.
EDGE_BYTES = 1024


class ItemBytes:
    """A byte range of a file. `held` is the whole of it, where it has been read already."""

    def __init__(self, store: Store, item: Item, held: bytes | memoryview | None = None) -> None:
        self.store, self.item = store, item
        self.length = item.file_length
        self.held = held
        self._edges: Sequence[bytes | memoryview] = ()
        if item.file is None:
            raise self.damage("the metadata has no storage entry for it", "no-storage-entry")
        if item.file_offset < 0 or item.file_length < 0:
            raise self.damage("the metadata gives it a negative byte range", "metadata-corrupt")
        if item.transforms == (MOVED,):
            raise self.damage("the bytes recovered for it may be another key's", "key-withheld")
        if item.transforms == (UNPROVEN,):
            raise DamageError(
                f"{quoted(item.key)} is withheld: nothing proves that the bytes recovered for it "
                f"are not another key's. {advice_on_unproven()}",
                "key-withheld",
            )
        if type(item.inside) is Unreadable:
            reason, code = item.inside
            raise self.damage(reason, code) if code else self.unsupported(reason)
        if type(item.inside) is Embedded:
            self.held, self.length = item.inside.data, len(item.inside.data)
        self._file = item.file

    def hold(self) -> None:
        """Read all of the item at once."""
        if self.held is None:
            self.held = self.read(0, self.length)

    def read_near_edge(self, start: int, length: int) -> bytes:
        """Like `read`, but both ends of the item are fetched together and kept."""
        if self.held is None and self.length <= 2 * EDGE_BYTES:
            self.hold()
        elif self.held is None:
            tail = self.length - EDGE_BYTES
            self._edges = self._edges or self.read_ranges([(0, EDGE_BYTES), (tail, EDGE_BYTES)])
            for at, edge in zip((0, tail), self._edges, strict=True):
                if at <= start and start + length <= at + EDGE_BYTES:
                    return bytes(edge[start - at : start - at + length])
        return bytes(self.read(start, length))

    def read(self, start: int, length: int) -> bytes | memoryview:
        if self.held is not None:
            self._require_inside(start, length)
            return memoryview(self.held)[start : start + length]
        return self.read_ranges([(start, length)])[0]

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        if self.held is not None:
            return [self.read(*part) for part in ranges]
        for part in ranges:
            self._require_inside(*part)
        parts = self._fetch(ranges)
        if any(len(part) != length for part, (_, length) in zip(parts, ranges, strict=True)):
            raise self.cut_short()
        return parts

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._require_inside(start, len(buffer))
        if self.held is not None:
            buffer[:] = self.read(start, len(buffer))
        elif self._fetch_into(start, buffer) != len(buffer):
            raise self.cut_short()

    def blocks(self, start: int = 0, length: int | None = None) -> Iterator[bytes | memoryview]:
        """A range, or all of the item, a block at a time."""
        end, step = self.length if length is None else start + length, self.store.block_bytes
        return (self.read(at, min(step, end - at)) for at in range(start, end, step))

    def crc(self, start: int = 0, length: int | None = None) -> int:
        end, crc = self.length if length is None else start + length, 0
        if self.held is not None:
            return crc32(self.read(start, end - start))
        step = max(self.store.block_bytes, SUMMED_BYTES)
        buffer = memoryview(np.empty(min(step, end - start), np.uint8).data)
        for at in range(start, end, step):
            block = buffer[: end - at]
            self.read_into(at, block)
            crc = crc32(block, crc)
        return crc

    def describe(self) -> str:
        item = self.item
        what = quoted(item.key) + (f" {region(item.offsets, item.sizes)}" if item.sizes else "")
        where = f" in {self.store.quoted(item.file)}" if item.file else ""
        return what + where + ("" if item.rank is None else f" (rank {item.rank})")

    def damage(self, reason: str, code: str = "corrupt-item") -> DamageError:
        error = DamageError(
            f"Cannot read {self.describe()}: {reason}. Restore the file from a copy, or run "
            f"{mention.call('check', deep=True)} to see what is intact.",
            code,
        )
        error.reason, error.file = reason, self.item.file
        return error

    def unsupported(self, reason: object) -> UnsupportedError:
        error = UnsupportedError(f"Cannot read {self.describe()}: {reason}.")
        error.reason = str(reason)
        return error

    def _fetch(self, ranges: Sequence[Range]) -> Sequence[bytes]:
        base = self.item.file_offset
        return self.store.read_ranges(self._file, [(base + at, length) for at, length in ranges])

    def _fetch_into(self, start: int, buffer: memoryview) -> int:
        return self.store.read_into(self._file, self.item.file_offset + start, buffer)

    def _require_inside(self, start: int, length: int) -> None:
        if start < 0 or length < 0 or start + length > self.length:
            raise self.damage("its archive points outside the item")

    def cut_short(self) -> DamageError:
        refuse_pointer(self.store.read(self._file, 0, POINTER_BYTES), self.store.quoted(self._file))
        end = self.item.file_offset + self.item.file_length
        return self.damage(f"the file is truncated: it ends before byte {end:,}", "file-truncated")


class _Decoded(ItemBytes):
    """A zip is read from its end, so a large one that `decode` makes goes through a file."""

    def __init__(self, stored: ItemBytes, decode: Callable[[ItemBytes, IO[bytes]], None]) -> None:
        super().__init__(stored.store, stored.item)
        self.held = None
        self._spool: IO[bytes] = tempfile.SpooledTemporaryFile(2 * BLOCK_BYTES)  # noqa: SIM115
        decode(stored, self._spool)
        self.length = self._spool.tell()

    def __del__(self) -> None:
        self._spool.close()

    def _fetch(self, ranges: Sequence[Range]) -> Sequence[bytes]:
        stop_if_abandoned()
        parts = []
        for start, length in ranges:
            self._spool.seek(start)
            parts.append(self._spool.read(length))
        return parts

    def _fetch_into(self, start: int, buffer: memoryview) -> int:
        stop_if_abandoned()
        self._spool.seek(start)
        return int(self._spool.readinto(buffer))  # type: ignore[attr-defined]


class _Forward:
    """An item as the stream that zstandard reads."""

    def __init__(self, stored: ItemBytes) -> None:
        self.stored, self.position = stored, 0

    def read(self, size: int) -> bytes:
        data = self.stored.read(self.position, min(size, self.stored.length - self.position))
        self.position += len(data)
        return bytes(data)


def _decompress(stored: ItemBytes, output: IO[bytes]) -> None:
    import zstandard

    item = stored.item
    expected = prod(item.sizes) * item_size(item.dtype) if item.dtype else 0
    allowance = 2 * expected if item.dtype else limits.DECOMPRESSION_RATIO * stored.length
    limit = max(limits.DECOMPRESSED_BYTES, allowance)
    decompressor = zstandard.ZstdDecompressor()
    try:
        with decompressor.stream_reader(_Forward(stored), BLOCK_BYTES, True) as stream:  # type: ignore[arg-type]
            for block in iter(lambda: stream.read(2**20), b""):
                if output.tell() + len(block) > limit:
                    raise stored.unsupported(
                        f"it decompresses past its limit of {byte_size(limit)}"
                    )
                output.write(block)
                stop_if_abandoned()
    except zstandard.ZstdError as error:
        raise stored.damage(f"it does not decompress ({error})") from None


def _archive(stored: ItemBytes, output: IO[bytes]) -> None:
    """An object that was part of a larger archive, as `torch.save` would store it by itself."""
    item, inside = stored.item, stored.item.inside
    assert type(inside) is Embedded
    order = b"big" if any(storage.big_endian for storage in inside.storages) else b"little"
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in (("data.pkl", inside.data), ("byteorder", order), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for number, storage in enumerate(inside.storages):
            info = zipfile.ZipInfo(f"archive/data/{number}")
            info.file_size = storage.length
            with archive.open(info, "w") as record:
                for block in storage_bytes(stored.store, item, storage).blocks():
                    record.write(block)
            if storage.crc not in (None, info.CRC):
                raise stored.damage("a tensor in it has another CRC-32", "checksum-mismatch")


def storage_bytes(store: Store, item: Item, storage: Storage) -> ItemBytes:
    """All of the storage that an item has a part of."""
    place = item._replace(file_offset=storage.start, file_length=storage.length, inside=storage)
    return ItemBytes(store, place)


def is_encoded(item: Item) -> bool:
    """Whether the item must be decoded as a whole, as a compressed one must."""
    if type(item.inside) is Embedded:
        return item.dtype is None
    return item.transforms not in ((), (RAW,), (IN_SAFETENSORS,))


def untransformed(stored: ItemBytes) -> ItemBytes:
    """The item with its stream transforms undone."""
    transforms = stored.item.transforms
    if not transforms:
        return stored
    if type(stored.item.inside) is Embedded:
        return _Decoded(stored, _archive)
    if [name.partition("/1")[0] for name in transforms] != ["stream.zstd"]:
        raise stored.unsupported(
            f"it was written through {some(transforms)}, and only stream.zstd/1 can be undone here"
        )
    return _Decoded(stored, _decompress)
