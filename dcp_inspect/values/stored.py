"""A stored tensor as a source: its chunks side by side, each stored once or by several ranks.

`Reader.source` calls `stored_source`, which builds a `Tiled` of `Shard`s and `Replicated`s.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, NoOneValueError
from dcp_inspect.formats.index import Index, Item, TensorEntry
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.geometry.boxes import Box, Boxes, coverage, slabs
from dcp_inspect.geometry.selection import Selection, moved
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.values.chunk import Chunk
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.replicas import Agreement, judge, preferred
from dcp_inspect.values.source import Source, Tiled, row_major_slabs, slab_numel, staged_read
from dcp_inspect.wording import quoted, region, shape_text, some

_whole_selection = lru_cache(maxsize=512)(Selection.whole)


@dataclass(eq=False)
class Shard(Source):
    """One stored copy of one chunk, or the `selection` of it."""

    stored: StoredItem
    selection: Selection

    @staticmethod
    def of(stored: StoredItem, selection: Selection | None = None) -> Shard:
        selection = selection or _whole_selection(stored.item.sizes)
        return Shard(selection.counts, str(stored.item.dtype), stored, selection)

    @property
    def is_whole(self) -> bool:
        return self.shape == self.stored.item.sizes

    def sliced(self, selection: Selection) -> Shard:
        return Shard.of(self.stored, self.selection.narrowed(selection))

    def stored_items(self) -> Iterator[StoredItem]:
        yield self.stored

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        if box[1] == self.shape:
            # This is its last use, so a chunk that is open already need not be kept.
            chunk = reading.forget(self, "chunk") or reading.chunk(self.stored, self.is_whole)
            self._read(chunk, output, self.selection, reading)
            return
        if reading.kept(self, "by rows", lambda: self._reads_by_rows(reading)):
            part = self.selection.narrowed(Selection.box(*box))
            self._read(self._chunk(reading), output, part, reading)
        else:
            staged_read(self, output, box, reading)
        is_last_box = moved(*box) == self.shape
        if is_last_box:
            reading.forget(self, "chunk")

    def slabs(self, reading: Reading, max_numel: int | None = None) -> Iterator[tuple[Box, Raw]]:
        if not all(self.shape):
            return
        chunk, dtype = self._chunk(reading, self.is_whole), raw_dtype(self.dtype)
        order = chunk.storage_order()
        inverse = sorted(range(len(order)), key=order.__getitem__)
        numel = max(1, max_numel or slab_numel([self]))
        for offsets, sizes in slabs(self.whole[0], [self.shape[dim] for dim in order], numel):
            values = np.empty(sizes, dtype).transpose(inverse)
            box = tuple(offsets[dim] for dim in inverse), values.shape
            self._read(chunk, values, self.selection.narrowed(Selection.box(*box)), reading)
            yield box, values
        reading.forget(self, "chunk")

    def claim(self, reading: Reading) -> Hashable | None:
        claim = self._recorded_checksum(reading)
        if is_encoded(self.stored.item):
            reading.forget(self, "chunk")  # or the copies of all ranks would stay decompressed
        return claim

    def is_copy_of(self, other: Source, reading: Reading) -> bool:
        if not (self.is_whole and isinstance(other, Shard)):
            return False
        recorded = self._recorded_checksum(reading)
        if recorded is None or recorded != other._recorded_checksum(reading):
            return False
        return _have_same_intact_bytes(self._chunk(reading), other._chunk(reading))

    def _recorded_checksum(self, reading: Reading) -> Hashable | None:
        chunk = self._chunk(reading)
        form = chunk.spec._replace(storage=""), chunk.big_endian, self.selection
        return None if chunk.crc is None else (chunk.crc, chunk.length, form)

    def fingerprint(self, reading: Reading) -> Hashable:
        """The CRC of its values in row-major order, however they are stored."""
        chunk = self._chunk(reading)
        if self.is_whole or reading.must_verify(self.stored):
            chunk.verify()
        if self.is_whole and chunk.crc is not None and chunk.is_plain():
            return chunk.crc
        crc = 0
        for box in row_major_slabs([self]):
            crc = crc32(self.read(box, reading).reshape(-1).view(np.uint8).data, crc)
        return crc

    def _chunk(self, reading: Reading, whole: bool = False) -> Chunk:
        return reading.kept(self, "chunk", lambda: reading.chunk(self.stored, whole))

    def _reads_by_rows(self, reading: Reading) -> bool:
        """Whether rows are cheap to read. Those of a transposed chunk are all over its storage."""
        chunk = self._chunk(reading)
        return chunk.source.held is not None or chunk.storage_order() == [*range(len(self.shape))]

    def _read(self, chunk: Chunk, output: Raw, part: Selection, reading: Reading) -> None:
        """Read a part, and add its bytes to the running checksum. `scan` reads what that lacks."""
        if chunk.crc is None:
            reading.unverified.add(self.stored.item)
        elif chunk.source.held is not None or is_encoded(self.stored.item):
            chunk.verify()  # all of it is at hand
        is_to_be_summed = self.is_whole or reading.must_verify(self.stored)
        summed = None
        if is_to_be_summed and chunk.crc is not None and not chunk.is_verified:
            summed = reading.summed(self.stored, chunk)
        if reading.verified is not None:
            reading.verified.note_read(self.stored)
        if summed and not summed.is_complete:
            chunk.read_into(output, part, summed)
        else:
            chunk.read_into(output, part)
        if summed and summed.is_complete:
            _, _, whole_crc = summed.runs[-1]
            chunk.require_crc(whole_crc)


def _have_same_intact_bytes(first: Chunk, second: Chunk) -> bool:
    """Of two chunks of one length and recorded CRC. One sum verifies both."""
    block_bytes = max(first.source.store.block_bytes, second.source.store.block_bytes)
    step = min(BLOCK_BYTES, 2 * block_bytes)
    left, right, crc = bytearray(), bytearray(), 0
    for at in range(0, first.length, step):
        length = min(step, first.length - at)
        if length != len(left):
            left, right = bytearray(length), bytearray(length)
        first.source.read_into(first.start + at, memoryview(left))
        second.source.read_into(second.start + at, memoryview(right))
        if left != right:
            return False
        crc = crc32(left, crc)
    return crc == first.crc


@dataclass(eq=False)
class Replicated(Source):
    """A chunk that several ranks stored, in their order."""

    copies: Sequence[Shard]

    def agreement(self, reading: Reading) -> Agreement[Shard]:
        return reading.kept(self, "agreement", lambda: judge(self.copies, reading))

    def sliced(self, selection: Selection) -> Source:
        copies = [copy.sliced(selection) for copy in self.copies]
        return Replicated(selection.counts, self.dtype, copies)

    def stored_items(self) -> Iterator[StoredItem]:
        return (copy.stored for copy in self.copies)

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        self.agreement(reading).the_one().read_into(output, box, reading)

    def slabs(self, reading: Reading, max_numel: int | None = None) -> Iterator[tuple[Box, Raw]]:
        return self.agreement(reading).the_one().slabs(reading, max_numel)

    def claim(self, reading: Reading) -> Hashable | None:
        try:
            claims = {copy.claim(reading) for copy in self.copies}
        except DamageError:
            return None
        return claims.pop() if len(claims) == 1 else None

    def alternatives(self, reading: Reading) -> Sequence[Source]:
        agreement = self.agreement(reading)
        return self.copies if agreement.copies_differ else [agreement.the_one()]


def stored_source(
    index: Index,
    key: str,
    locate: Callable[[Item], StoredItem],
    selection: Selection | None = None,
    rank: int | None = None,
) -> Source:
    """Raises unless the chunks cover the selection exactly once. `rank` chooses among copies."""
    tensor = index.tensor(key)
    index.require_values(key)
    if selection is None:
        selection = _whole_selection(tensor.shape)
        if len(tensor.chunks) == 1 and all(tensor.shape):
            only = index.chunk_item(tensor, 0)
            if only.sizes == tensor.shape and not any(only.offsets):
                return Shard(tensor.shape, tensor.dtype, locate(only), selection)
    projected = selection.project(tensor.chunks)
    rows = np.flatnonzero(projected.sizes.all(axis=1)).tolist()
    # By a chunk's box in the tensor: its place in the selection, and the items that store it.
    chunks: dict[Box, tuple[Box, list[Item]]] = {}
    for row, place in zip(rows, projected[rows], strict=True):
        item = index.chunk_item(tensor, row)
        chunks.setdefault((item.offsets, item.sizes), (place, []))[1].append(item)
    parts: list[Source] = []
    places = []
    for (offsets, sizes), (place, items) in chunks.items():
        _require_in_bounds(tensor, offsets, sizes)
        within = selection.within(place, offsets)
        copies = [Shard.of(locate(item), within) for item in preferred(items, rank)]
        parts.append(copies[0] if len(copies) == 1 else Replicated(place[1], tensor.dtype, copies))
        places.append(place)
    _require_covered(index, tensor, selection, places)
    return Tiled.of(selection.counts, tensor.dtype, parts, Boxes.of(places, len(tensor.shape)))


def conflict_error(index: Index, key: str) -> NoOneValueError:
    is_per_rank = index.dialect.rank_metadata(0) is not None
    cure = "Open one file."
    if is_per_rank:
        cure = f"Use {mention.option('rank', of='read')} to read one rank's."
    return NoOneValueError(
        f"{quoted(key)} has no one value: {some(index.conflicts[key])} and an earlier file "
        f"give it different shapes or dtypes. {cure}"
    )


def require_known_shape(index: Index, key: str, lost_files: Mapping[str, DamageError]) -> None:
    """Safetensors shards do not say how large the tensor is, so a lost one may hide its end."""
    tensor = index.tensor(key)
    for name, cause in lost_files.items():
        if index.dialect.may_continue_in(index, tensor, name):
            raise DamageError(
                f"{quoted(tensor.key)} may be larger than the {shape_text(tensor.shape)} that can "
                f"be seen; a slice with explicit bounds still reads. {cause}",
                cause.code,
            )


def _require_in_bounds(tensor: TensorEntry, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    if any(o < 0 or o + n > end for o, n, end in zip(offsets, sizes, tensor.shape, strict=True)):
        raise DamageError(
            f"Cannot read {quoted(tensor.key)}: its chunk {region(offsets, sizes)} lies outside "
            f"its shape {shape_text(tensor.shape)}. Run {mention.call('check')} for what is "
            "affected.",
            "chunk-out-of-bounds",
        )


def _require_covered(
    index: Index, tensor: TensorEntry, selection: Selection, parts: list[Box]
) -> None:
    ndim = len(tensor.shape)
    gaps, overlaps = coverage(Boxes.of(parts, ndim), (0,) * ndim, selection.counts)
    faults = (
        (gaps, "no chunk covers", "chunk-gap"),
        (overlaps, "several chunks claim", "chunk-overlap"),
    )
    for regions, verb, code in faults:
        if len(regions):
            more = f" and {len(regions) - 1:,} more regions" if len(regions) > 1 else ""
            cause = next(
                iter(index.unreadable_files.values()),
                f"Run {mention.call('check')} for the likely cause.",
            )
            raise DamageError(
                f"Cannot read {quoted(tensor.key)}: {verb} "
                f"{region(*selection.bounds(regions.box(0)))}{more}. Slices elsewhere still read. "
                f"{cause}",
                code,
            )
