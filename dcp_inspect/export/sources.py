"""Find the one sound copy of a stored chunk or object."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes, untransformed
from dcp_inspect.formats.pickle.unpickle import BadPickle, Machine
from dcp_inspect.formats.signatures import is_legacy_torch_save
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.storage.store import BLOCK_BYTES, Store
from dcp_inspect.values.chunk import Chunk, Headers, open_chunk
from dcp_inspect.values.objects import is_json
from dcp_inspect.values.prefetch import Prefetch
from dcp_inspect.values.replicas import copies_differ

T = TypeVar("T")
_Fingerprint = list[tuple[bytes, int, int]]


class Sources:
    """Reads a batch of items. `unverified` counts those that had no checksum."""

    def __init__(self, store: Store, items: Iterable[Item]) -> None:
        self.store = store
        self.unverified = 0
        self._fetched = Prefetch(store, items)
        self._headers: Headers = {}

    def chunk(self, copies: Sequence[Item], whole: bool = True) -> Chunk:
        """Reading all of the result verifies it. Replicas are compared here."""

        def opened(copy: Item) -> Chunk:
            chunk = open_chunk(self._fetched.bytes_of(copy), self._headers, whole)
            if len(copies) > 1:
                chunk.verify()
            return chunk

        chunk = _agreed(copies, opened, _same_values)
        self.unverified += chunk.crc is None
        return chunk

    def object(self, copies: Sequence[Item]) -> ItemBytes:
        """An object's bytes, decompressed and verified, but not decoded."""

        def opened(copy: Item) -> tuple[ItemBytes, _Fingerprint, bool]:
            source = untransformed(self._fetched.bytes_of(copy))
            if is_json(source):
                return source, *_unverified(source)
            return source, *(_parsed(source) if is_bare_pickle(source) else _verified(source))

        source, _, has_crcs = _agreed(copies, opened, lambda first, other: first[1] == other[1])
        self.unverified += not has_crcs
        return source


def blocks(source: ItemBytes, start: int, length: int) -> Iterator[bytes | memoryview]:
    for at in range(0, length, BLOCK_BYTES):
        yield source.read(start + at, min(BLOCK_BYTES, length - at))


def is_bare_pickle(source: ItemBytes) -> bool:
    return source.read_near_edge(0, min(1, source.length)) == b"\x80"


def _agreed(copies: Sequence[Item], opened: Callable[[Item], T], same: Callable[[T, T], bool]) -> T:
    """The first intact copy, which every other intact one must equal."""
    first: list[T] = []
    errors = []
    for copy in copies:
        try:
            found = opened(copy)
            if not first:
                first.append(found)
            elif not same(first[0], found):
                raise copies_differ(copies)
        except DamageError as error:
            errors.append(error)
    if not first:
        raise errors[0]
    return first[0]


def _same_values(first: Chunk, other: Chunk) -> bool:
    if first.crc is not None and (first.crc, first.spec) == (other.crc, other.spec):
        return True
    for box, values in other.blocks():
        expected = np.empty(values.shape, values.dtype)
        first.read_into(expected, Selection.box(*box))
        if not np.array_equal(expected, values):
            return False
    return True


def _crc(source: ItemBytes, start: int, length: int) -> int:
    crc = 0
    for block in blocks(source, start, length):
        crc = zlib.crc32(block, crc)
    return crc


def _verified(source: ItemBytes) -> tuple[_Fingerprint, bool]:
    archive = Archive(source)
    archive.record(b"data.pkl")
    fingerprint = []
    for name, record in archive.records.items():
        crc = _crc(source, archive.start(record), record.length)
        archive.verify(record, crc)
        if name.startswith(b"data"):  # some releases put a random id in another record
            fingerprint.append((name, record.length, crc))
    return fingerprint, archive.has_crcs


def _parsed(source: ItemBytes) -> tuple[_Fingerprint, bool]:
    """A bare pickle has no checksum. That a small one parses is all that can be known."""
    head = source.read_near_edge(0, min(16, source.length))
    if source.length <= BLOCK_BYTES and not is_legacy_torch_save(head):
        try:
            Machine(bytes(source.read(0, source.length))).run()
        except BadPickle as error:
            raise source.damage(f"its pickle is corrupt: {error}") from None
        except UnsupportedError:
            pass  # past a limit of our reader, which does not stop a copy
    return _unverified(source)


def _unverified(source: ItemBytes) -> tuple[_Fingerprint, bool]:
    return [(b"", source.length, _crc(source, 0, source.length))], False
