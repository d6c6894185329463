"""The tensor source: all that read, stats, diff, export and the viewer know of a tensor.

The package's docstring says how `Source`, `Reading` and `scan` divide the work. Values come as
`Raw` arrays: numpy arrays with elements of the dtype's width, which keep every bit.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.geometry.boxes import Box, Boxes, clip, intersect, slabs
from dcp_inspect.geometry.selection import Selection, moved, relative, slices_from
from dcp_inspect.storage.store import BLOCK_BYTES, BLOCKS_PER_SLAB, LocalStore
from dcp_inspect.values.cached import cached_property
from dcp_inspect.values.reading import Reading, StoredItem

_MOST_REMOTE_PARTS_ACROSS = 4


@dataclass(eq=False)
class Source(ABC):
    """A tensor whose values can be read by boxes: stored, in memory, or computed from others.

    The methods without a `reading` only plan, and may be called anywhere. Those with one read, and
    are called by the `work` of a `scan`. Any box may be read at any time. If the boxes come in
    row-major order, each stored byte is read only once.
    """

    shape: tuple[int, ...]
    dtype: str

    @abstractmethod
    def sliced(self, selection: Selection) -> Source:
        """A source of just these elements, which holds no more than it needs for them."""

    @abstractmethod
    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        """Fill an array of the box's sizes, which may be strided."""

    @abstractmethod
    def stored_items(self) -> Iterator[StoredItem]:
        """The items that reading it may touch."""

    @property
    def boxes(self) -> Boxes:
        """Its natural parts, which tile it. Work that is cut along them reads nothing twice."""
        return Boxes.whole(self.shape)

    @property
    def whole(self) -> Box:
        return (0,) * len(self.shape), self.shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * item_size(self.dtype)

    @property
    def parts_across(self) -> int:
        """How many of its parts lie side by side, so that one row-major slab may cross them."""
        return 1

    @property
    def cuts_freely(self) -> bool:
        """Whether any box is as cheap as any other, as in memory."""
        return False

    @property
    def inputs(self) -> Sequence[Source]:
        """The sources that it joins, moves or computes from."""
        return ()

    def within(self) -> Iterator[Source]:
        """Itself and all that it is made of, each once."""
        found, seen = [self], {self}
        for source in found:
            yield source
            for one in source.inputs:
                if one not in seen:
                    seen.add(one)
                    found.append(one)

    @cached_property
    def depth(self) -> int:
        """How deeply its inputs are nested."""
        return 1 + max((one.depth for one in self.inputs), default=0)

    @cached_property
    def reads_per_element(self) -> int:
        """How many elements of stored tensors, at most, are fetched to give one of its own."""
        return max((one.reads_per_element for one in self.inputs), default=1)

    def split(self, boxes: Boxes) -> Iterator[Source]:
        """A source for each of these boxes."""
        return (self.within_box(box) for box in boxes)

    def within_box(self, box: Box) -> Source:
        return self if box == self.whole else self.sliced(Selection.box(*box))

    def read(self, box: Box, reading: Reading) -> Raw:
        """A new, contiguous array."""
        values = np.empty(box[1], raw_dtype(self.dtype))
        self.read_into(values, box, reading)
        return values

    def slabs(self, reading: Reading, max_numel: int | None = None) -> Iterator[tuple[Box, Raw]]:
        """All values, in the order that suits the source. Each array is dense in some order."""
        for box in row_major_slabs([self], max_numel):
            yield box, self.read(box, reading)

    def claim(self, reading: Reading) -> Hashable | None:
        """What its recorded checksums claim about its values, or None. No value is read.

        Two sources with the same claim are equal, unless one of them is damaged.
        """
        return None

    def is_copy_of(self, other: Source, reading: Reading) -> bool:
        """A quick proof that both are intact and the same, byte for byte. False proves nothing."""
        return False

    def alternatives(self, reading: Reading) -> Sequence[Source]:
        """Itself or, where ranks stored different copies, what each rank stored, in their order."""
        return [self]


def slab_numel(sources: Sequence[Source]) -> int:
    """How many elements to read at once, so that each part that a slab crosses gives a block."""
    block_sizes: set[int] = set()
    for source in sources:
        block_sizes.update(stored.snapshot.store.block_bytes for stored in source.stored_items())
    block = max(block_sizes, default=LocalStore.block_bytes)
    blocks = max(BLOCKS_PER_SLAB, *(source.parts_across for source in sources))
    width = max(1, *(item_size(source.dtype) for source in sources))
    return min(BLOCK_BYTES, block * blocks) // width


def row_major_slabs(sources: Sequence[Source], max_numel: int | None = None) -> Iterable[Box]:
    """Boxes in which to read sources of one shape side by side."""
    numel = slab_numel(sources) if max_numel is None else max_numel
    return slabs(*sources[0].whole, max(1, numel)) if all(sources[0].shape) else ()


def staged_read(source: Source, output: Raw, box: Box, reading: Reading) -> None:
    """For a source that is slow to read by rows: go through its own slabs once, and keep them."""
    numel = BLOCK_BYTES // output.itemsize
    staged = reading.kept(source, "staged", lambda: reading.stage(source.slabs(reading, numel)))
    staged.read_into(output, box)


@dataclass(eq=False)
class Tiled(Source):
    """Parts that lie side by side, each in its box of `places`: stored chunks, or a `cat`."""

    parts: Sequence[Source]
    places: Boxes

    @staticmethod
    def of(shape: tuple[int, ...], dtype: str, parts: Sequence[Source], places: Boxes) -> Source:
        return parts[0] if len(parts) == 1 else Tiled(shape, dtype, parts, places)

    @property
    def inputs(self) -> Sequence[Source]:
        return self.parts

    def sliced(self, selection: Selection) -> Source:
        places = selection.project(self.places)
        rows = np.flatnonzero(places.sizes.all(axis=1))
        parts = []
        for row, place in zip(rows.tolist(), places[rows], strict=True):
            origin, _ = self.places.box(row)
            parts.append(self.parts[row].sliced(selection.within(place, origin)))
        return Tiled.of(selection.counts, self.dtype, parts, places[rows])

    def split(self, boxes: Boxes) -> Iterator[Source]:
        # One intersection serves all boxes, of which there may be as many as there are parts.
        owners, rows, shared = intersect(boxes, self.places)
        bounds = owners.searchsorted(np.arange(len(boxes) + 1)).tolist()
        within = Boxes(shared.offsets - self.places.offsets[rows], shared.sizes)
        pairs = zip(rows.tolist(), within, strict=True)
        parts = [self.parts[row].within_box(box) for row, box in pairs]
        places = Boxes(shared.offsets - boxes.offsets[owners], shared.sizes)
        for (_, sizes), first, last in zip(boxes, bounds, bounds[1:], strict=False):
            yield Tiled.of(sizes, self.dtype, parts[first:last], places[first:last])

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        rows, shared = clip(self.places, *box)
        for row, place in zip(rows.tolist(), shared, strict=True):
            part, target = self.parts[row], output[slices_from(box[0], place)]
            within = relative(self.places.offsets[row].tolist(), place)
            if within != part.whole and self._needs_staging:
                staged_read(part, target, within, reading)
            else:
                part.read_into(target, within, reading)

    def slabs(self, reading: Reading, max_numel: int | None = None) -> Iterator[tuple[Box, Raw]]:
        for part, (origin, _) in zip(self.parts, self.places, strict=True):
            for (offsets, sizes), values in part.slabs(reading, max_numel):
                yield (moved(origin, offsets), sizes), values

    def stored_items(self) -> Iterator[StoredItem]:
        for part in self.parts:
            yield from part.stored_items()

    def claim(self, reading: Reading) -> Hashable | None:
        claims = tuple(part.claim(reading) for part in self.parts)
        return None if None in claims else (tuple(self.places), claims)

    def alternatives(self, reading: Reading) -> Sequence[Source]:
        choices = [part.alternatives(reading) for part in self.parts]
        versions = []
        for turn in range(max(map(len, choices), default=1)):
            # A part with fewer copies repeats its last.
            parts = [copies[min(turn, len(copies) - 1)] for copies in choices]
            versions.append(Tiled(self.shape, self.dtype, parts, self.places))
        return versions

    @cached_property
    def boxes(self) -> Boxes:
        if all(type(part).boxes is Source.boxes for part in self.parts):
            return self.places
        found = []
        for part, (origin, _) in zip(self.parts, self.places, strict=True):
            found += [(moved(origin, offsets), sizes) for offsets, sizes in part.boxes]
        return Boxes.of(found, len(self.shape))

    @cached_property
    def parts_across(self) -> int:
        if not self.parts:
            return 1
        starts, ends = np.sort(self.places.offsets[:, 0]), np.sort(self.places.ends[:, 0])
        # At each row where a part starts, count the parts that have begun and not ended.
        begun, ended = starts.searchsorted(starts, "right"), ends.searchsorted(starts, "right")
        return int((begun - ended).max()) * max(part.parts_across for part in self.parts)

    @cached_property
    def _needs_staging(self) -> bool:
        """Half-read parts would each cost a decompressed copy, or a small request for each slab."""
        if self.parts_across == 1:
            return False
        is_wide = self.parts_across > _MOST_REMOTE_PARTS_ACROSS
        return any(
            is_encoded(stored.item) or (is_wide and stored.snapshot.store.is_remote)
            for stored in self.stored_items()
        )
