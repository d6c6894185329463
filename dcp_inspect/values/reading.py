"""What a worker keeps while it reads: fetched items, open chunks, running checksums and scratch.

`scan` makes one `Reading` for each batch, and calls `end_unit` after each unit of work in it.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from dcp_inspect.formats.index import Item, Storage
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, clip, slabs
from dcp_inspect.geometry.selection import relative, slices_from
from dcp_inspect.storage.checksums import PartialCrc, Span
from dcp_inspect.storage.snapshot import Snapshot
from dcp_inspect.storage.store import BLOCK_BYTES, FileInfo
from dcp_inspect.tasks import stop_if_abandoned
from dcp_inspect.values.chunk import Chunk, Headers
from dcp_inspect.values.open_checksums import OpenChecksum
from dcp_inspect.values.prefetch import Prefetch
from dcp_inspect.values.sealed import SealedParts, sealed_chunk
from dcp_inspect.values.template import open_like_others

T = TypeVar("T")

_STAGED_READ_BYTES = 2**17


class StoredItem(NamedTuple):
    """An item, with what the listing said of its file when the checkpoint was opened."""

    snapshot: Snapshot
    item: Item
    listed: FileInfo | None
    sealed: SealedParts | None = None
    """What the checkpoint's seal requires of its bytes."""


class VerifiedItems:
    """The items that one handle's slices have verified, so that later slices need not."""

    def __init__(self, known: set[tuple[Snapshot, object]]) -> None:
        self._known = known
        self._being_read: set[tuple[Snapshot, object]] = set()

    def __contains__(self, stored: StoredItem) -> bool:
        return self._checksummed_place(stored) in self._known

    def note_read(self, stored: StoredItem) -> None:
        self._being_read.add(self._checksummed_place(stored))

    def commit(self) -> None:
        """Call it once the scan has ended without a fault."""
        self._known |= self._being_read

    @staticmethod
    def _checksummed_place(stored: StoredItem) -> tuple[Snapshot, object]:
        item = stored.item
        if type(item.inside) is Storage:  # which has one checksum for all of its tensors
            return stored.snapshot, (item.file, item.inside.start)
        return stored.snapshot, (item.file, item.file_offset, item.key)


@dataclass
class _Folder:
    """What a batch has fetched from one checkpoint."""

    fetched: Prefetch
    headers: Headers


class Reading:
    """The state that sources may not hold themselves. Fetched bytes last for a batch, and the rest
    for one unit of work.

    `ahead` are the items worth fetching together. With `verify` off, an item's checksum counts only
    if all of the item is read anyway. The same goes for those in `verified`. `scratch` is a folder
    for temporary files.
    """

    def __init__(
        self,
        ahead: Iterable[StoredItem] = (),
        verify: bool = True,
        scratch: str | None = None,
        verified: VerifiedItems | None = None,
    ) -> None:
        self.verify = verify
        self.verified = verified
        self.unverified: set[Item] = set()
        """The items read in this unit of work that have no checksum."""
        self._scratch_folder = scratch
        self._scratch: IO[bytes] | None = None
        self._kept: dict[tuple[int, str], tuple[object, Any]] = {}
        self._open: dict[tuple[int, Span], OpenChecksum] = {}
        wanted: dict[Snapshot, list[Item]] = {}
        for stored in ahead:
            wanted.setdefault(stored.snapshot, []).append(stored.item)
        self._folders = {s: _Folder(Prefetch(s.store, items), {}) for s, items in wanted.items()}

    def kept(self, owner: object, name: str, make: Callable[[], T]) -> T:
        """What a source has worked out, made once for this unit of work."""
        if (id(owner), name) not in self._kept:
            self._kept[id(owner), name] = owner, make()
        value: T = self._kept[id(owner), name][1]
        return value

    def forget(self, owner: object, name: str) -> Any:
        """Returns what was kept, or None."""
        return self._kept.pop((id(owner), name), (None, None))[1]

    def bytes_of(self, stored: StoredItem) -> ItemBytes:
        """An item as it is stored. Nothing is verified yet."""
        return self._folder(stored.snapshot).fetched.bytes_of(stored.item)

    def chunk(self, stored: StoredItem, whole: bool) -> Chunk:
        """Open a tensor's item. `whole` says that all of its values will be read."""
        fetched, headers = self.bytes_of(stored), self._folder(stored.snapshot).headers
        if stored.sealed is None:
            return open_like_others(fetched, headers, whole)
        return sealed_chunk(fetched, stored.sealed, headers, whole)

    def must_verify(self, stored: StoredItem) -> bool:
        """Whether the rest of an item is to be read for its checksum, if only a part is wanted."""
        return self.verify and (self.verified is None or stored not in self.verified)

    def summed(self, stored: StoredItem, chunk: Chunk) -> PartialCrc:
        """Where the reads of a chunk's storage are added up."""
        assert chunk.crc is not None
        store, item = chunk.source.store, chunk.source.item
        place = Span(str(item.file), item.file_offset + chunk.start, chunk.length)
        if (id(store), place) not in self._open:
            if stored.listed and place.start + place.length > stored.listed.size:
                raise chunk.source.cut_short()  # though the part that is wanted may be there
            summed = PartialCrc(chunk.length)
            self._open[id(store), place] = OpenChecksum(
                store, item, place, chunk.crc, summed, chunk.wrong_crc, stored.listed
            )
        return self._open[id(store), place].summed

    def stage(self, tiles: Iterable[tuple[Box, Raw]]) -> Staged:
        """Write values to the scratch file, from which they can be read in another order."""
        if self._scratch is None:
            self._scratch = tempfile.SpooledTemporaryFile(  # noqa: SIM115
                BLOCK_BYTES // 2, dir=self._scratch_folder
            )
        return Staged(tiles, self._scratch)

    @property
    def has_open_checksums(self) -> bool:
        return not all(one.summed.is_complete for one in self._open.values())

    def end_unit(self) -> list[OpenChecksum]:
        """Drop what one unit of work has kept. Returns the checksums that it left open."""
        left = [one for one in self._open.values() if self.verify and not one.summed.is_complete]
        if self._scratch:
            self._scratch.close()
        self._open = {}
        self._kept = {}
        self._scratch = None
        self.unverified = set()
        return left

    def _folder(self, snapshot: Snapshot) -> _Folder:
        if snapshot not in self._folders:
            self._folders[snapshot] = _Folder(Prefetch(snapshot.store, ()), {})
        return self._folders[snapshot]


class Staged:
    """Tiles that came in any order, in a scratch file, to be read back by rows."""

    def __init__(self, tiles: Iterable[tuple[Box, Raw]], file: IO[bytes]) -> None:
        self._file = file
        self._starts = []
        boxes = []
        for box, values in tiles:
            boxes.append(box)
            self._starts.append(file.seek(0, 2))
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self._tiles = Boxes.of(boxes, values.ndim)
        # A small slab may cross every tile, so enough rows are fetched to make each read count.
        numel = min(BLOCK_BYTES, len(boxes) * _STAGED_READ_BYTES) // values.itemsize
        shape = self._tiles.ends.max(axis=0).tolist()
        self._windows = Boxes.of(slabs([0] * values.ndim, shape, max(1, numel)), values.ndim)
        self._last: tuple[Box, Raw] | None = None

    def read_into(self, output: Raw, box: Box) -> None:
        rows, shared = clip(self._windows, *box)
        for window, part in zip(self._windows[rows], shared, strict=True):
            if self._last is None or self._last[0] != window:
                self._last = window, self._load(window, output.dtype)
            output[slices_from(box[0], part)] = self._last[1][slices_from(window[0], part)]

    def _load(self, window: Box, dtype: np.dtype[Any]) -> Raw:
        stop_if_abandoned()
        values = np.empty(window[1], dtype)
        rows, shared = clip(self._tiles, *window)
        for row, part in zip(rows.tolist(), shared, strict=True):
            # A row-major slab meets a row-major tile in one run of its bytes.
            origin, sizes = self._tiles.box(row)
            first = int(np.ravel_multi_index(relative(origin, part)[0], sizes))
            target = values[slices_from(window[0], part)]
            self._file.seek(self._starts[row] + first * dtype.itemsize)
            target[...] = np.ndarray(part[1], dtype, self._file.read(target.nbytes))
        return values
