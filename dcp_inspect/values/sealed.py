"""Hold what is read against the checkpoint's seal.

A seal cuts each file into consecutive *parts*, as a rule one for each item, and has a CRC for each.
It also has each file's *sample*: the CRC of a few stretches, which is quick to take again.

`Reader` makes one `SealBinding` at its first read. That compares the bytes from which the index was
made with the seal, and from then on gives each item its `SealedParts`. These travel with the item
to whichever worker reads it, where it is opened with `sealed_chunk` or `sealed_bytes`.

No tensor is read twice for this. From the sealed CRC of an item and the few bytes around its values
follows the CRC that the values must have, and every read is summed anyway.
"""

from __future__ import annotations

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, MissingFileError, UnsupportedError
from dcp_inspect.formats.index import IN_SAFETENSORS, Embedded, Index, Item, Storage
from dcp_inspect.formats.item_bytes import ItemBytes, is_encoded
from dcp_inspect.formats.seal_file import Seal, SealedFile, read_seal, save_id, seal_names
from dcp_inspect.storage.checksums import (
    PartialCrc,
    Span,
    crc32,
    joined_crc,
    middle_crc,
    sample_crc,
)
from dcp_inspect.storage.snapshot import require_unchanged
from dcp_inspect.storage.store import BLOCK_BYTES, Range, Store
from dcp_inspect.values.chunk import Chunk, Headers, open_chunk
from dcp_inspect.values.template import edges, open_like_others
from dcp_inspect.wording import quoted

_OTHER_BYTES = "these are not the bytes that were sealed, but were changed or are from another save"
_HELD_BYTES = 4 * BLOCK_BYTES


@dataclass(frozen=True, eq=False, slots=True)
class SealedParts:
    """Consecutive parts of a sealed file: part `i` is from `edges[i]` to `edges[i + 1]`.

    `mismatch` says why nothing there can be trusted, if that is known before it is read.
    """

    edges: Sequence[int] = ()
    crcs: Sequence[int] = ()
    mismatch: str | None = None

    @staticmethod
    def of(file: SealedFile) -> SealedParts:
        return SealedParts([0, *file.ends.tolist()], file.crcs.tolist())

    def around(self, start: int, length: int) -> SealedParts:
        """The fewest parts that hold these bytes."""
        if self.mismatch:
            return self
        first = bisect_right(self.edges, start) - 1
        last = bisect_left(self.edges, start + length)
        if first < 0 or last == len(self.edges):
            return SealedParts(mismatch="it lies beyond the end of the file that was sealed")
        return SealedParts(self.edges[first : last + 1], self.crcs[first:last])

    @property
    def crc(self) -> int:
        """Of all these parts in a row."""
        crc = 0
        for number, part_crc in enumerate(self.crcs):
            crc = joined_crc(crc, part_crc, self.edges[number + 1] - self.edges[number])
        return crc


def seal_mismatch(stored: ItemBytes, reason: str = _OTHER_BYTES) -> DamageError:
    error = DamageError(f"Cannot read {stored.describe()}: {reason}. {_advice()}", "seal-mismatch")
    error.reason, error.file = reason, stored.item.file
    return error


def is_left_over(store: Store, index: Index, seal: Seal, differing: Collection[str]) -> bool:
    """Whether the seal is of an earlier save into this folder, and so says nothing of this one.

    `differing` has the sealed metadata files that are now changed or gone.
    """
    sealed_metadata = [name for name, file in seal.files.items() if file.role == "metadata"]
    has_other_id = seal.save_id != save_id(index)
    if has_other_id and all(name in differing for name in sealed_metadata):
        # Another save's metadata, copied in beside the sealed data files, is no new save.
        return not (index.metadata_files and _has_sealed_data(store, index, seal))
    # Where saves have no ids, only the times and samples of the files can show a new one.
    return seal.save_id is None and _was_rewritten(store, index, seal)


def _sealed_at(index: Index) -> float:
    times = [index.listing[name].modified or 0 for name in seal_names(index, index.listing)]
    return max(times, default=0)


def _has_sealed_data(store: Store, index: Index, seal: Seal) -> bool:
    """The times count too, since a new save of the same state writes the same bytes."""
    sealed_at = _sealed_at(index)
    data = {name: file for name, file in seal.files.items() if file.role == "data"}
    if data.keys().isdisjoint(index.file_names):
        return False  # a save under other file names has left them lying there
    for name, file in data.items():
        listed = index.listing.get(name)
        if listed is None or listed.size != file.size or (listed.modified or 0) > sealed_at:
            return False
    samples = _samples(store, index, data)
    return bool(data) and samples == [file.sample for file in data.values()]


def _was_rewritten(store: Store, index: Index, seal: Seal) -> bool:
    """Before torch 2.4 a save has no id. A whole new one replaces all data, then the metadata."""
    listing = index.listing
    data = [index.file_names[file] for file in np.unique(index.file).tolist() if file >= 0]
    if not index.metadata_files or not data:
        return False
    if any(name not in listing for name in (*data, *index.metadata_files)):
        return False
    data_times = [listing[name].modified or 0 for name in data]
    metadata_time = max(listing[name].modified or 0 for name in index.metadata_files)
    sealed_at = _sealed_at(index)
    if min(data_times) <= sealed_at or max(data_times) > metadata_time:
        return False
    sealed_samples = {file.sample for file in seal.files.values()}
    return sealed_samples.isdisjoint(_samples(store, index, data))


def _samples(store: Store, index: Index, names: Iterable[str]) -> list[int]:
    def sample(name: str) -> int:
        return sample_crc(store, name, index.listing[name].size)

    return list(store.map(sample, names))


class SealBinding:
    """A seal, with what is known so far of how one open checkpoint departs from it."""

    def __init__(self, store: Store, index: Index, seal: Seal) -> None:
        self._store, self._index, self._seal = store, index, seal
        self._parts: dict[str, SealedParts] = {}
        self._described_as_sealed: set[str] = set()
        # If the metadata is not what was sealed, this mismatch stands for every item.
        self._wrong_metadata: SealedParts | None = None

    @staticmethod
    def of(store: Store, index: Index) -> SealBinding | None:
        """None if there is no seal that speaks of this save."""
        seal = _usable_seal(store, index)
        if seal is None:
            return None
        binding = SealBinding(store, index, seal)
        differing = binding._differing_metadata()
        if is_left_over(store, index, seal, differing):
            return None
        for name in index.metadata_files:
            # A file that could not be read gave the index nothing that could be wrong.
            is_used = name in index.listing and name not in index.unreadable_files
            if is_used and (name in differing or name not in seal.files):
                reason = f"{quoted(name)}, which says what is where, is not the one that was sealed"
                binding._wrong_metadata = SealedParts(mismatch=reason)
        if index.dialect.files_describing_themselves(index):
            binding._compare_descriptions()
        return binding

    def matching_seal(self) -> Seal | None:
        """The seal, unless the metadata is not what was sealed."""
        return None if self._wrong_metadata else self._seal

    def for_item(self, item: Item) -> SealedParts | None:
        """None if the seal has nothing to add to the item's own checksum."""
        if self._wrong_metadata:
            return self._wrong_metadata
        if item.file is None:
            return None
        parts = self._of_file(item.file)
        if parts.mismatch or item.transforms == (IN_SAFETENSORS,):
            return parts  # only the blob's header says where in the file the item is
        if type(item.inside) is Embedded:
            return None  # it was taken from the file's description
        if type(item.inside) is Storage:
            if item.inside.crc is not None and item.file in self._described_as_sealed:
                return None
            return parts.around(item.inside.start, item.inside.length)
        return parts.around(item.file_offset, item.file_length)

    def for_side_file(self, name: str) -> SealedParts | None:
        """None for one that was added after the seal."""
        if name not in self._seal.files:
            return None
        if self._index.listing[name].size != self._seal.files[name].size:
            return SealedParts(mismatch=_OTHER_BYTES)
        return self._of_file(name)

    def lost_files(self) -> dict[str, DamageError]:
        """The sealed data files that are gone."""
        lost = {}
        for name, file in self._seal.files.items():
            if file.role == "data" and name not in self._index.listing:
                message = f"{self._store.quoted(name)} was sealed, and is gone. {_advice()}"
                lost[name] = DamageError(message, "seal-mismatch")
        return lost

    def _of_file(self, name: str) -> SealedParts:
        if name not in self._parts:
            if name in self._seal.files:
                self._parts[name] = SealedParts.of(self._seal.files[name])
            else:
                reason = "the file was no part of the checkpoint when that was sealed"
                self._parts[name] = SealedParts(mismatch=reason)
        return self._parts[name]

    def _differing_metadata(self) -> set[str]:
        differing, stretches = set(), []
        for name, file in self._seal.files.items():
            if file.role != "metadata":
                continue
            listed = self._index.listing.get(name)
            if listed is None or listed.size != file.size:
                differing.add(name)
            else:
                stretches.append((name, self._of_file(name)))
        return differing | self._differing(stretches)

    def _compare_descriptions(self) -> None:
        """Where files describe themselves, the index is from the bytes before and after the values.

        Those hold the keys, the shapes and any checksums.
        """
        stretches, whole_files = [], set()
        for name, (start, end) in _extents_of_values(self._index).items():
            listed, parts = self._index.listing.get(name), self._of_file(name)
            if listed is None or parts.mismatch:
                continue
            size = parts.edges[-1]
            head = parts.around(0, min(start, size))
            if head.edges[-1] <= listed.size:
                stretches.append((name, head))
            if listed.size == size:
                whole_files.add(name)
                if start <= end < size:
                    stretches.append((name, parts.around(end, size - end)))
        differing = self._differing(stretches)
        self._described_as_sealed = whole_files - differing
        for name in differing:
            self._parts[name] = SealedParts(mismatch=_OTHER_BYTES)

    def _differing(self, stretches: Sequence[tuple[str, SealedParts]]) -> set[str]:
        """The files in which one of these stretches is not as it was sealed."""

        def is_sealed(stretch: tuple[str, SealedParts]) -> bool:
            name, parts = stretch
            length = parts.edges[-1] - parts.edges[0]
            stored = ItemBytes(self._store, Item(name, name, None, parts.edges[0], length))
            try:
                return stored.crc() == parts.crc
            except DamageError:
                return False

        verdicts = list(self._store.map(is_sealed, stretches))
        differing = {
            name for (name, _), sound in zip(stretches, verdicts, strict=True) if not sound
        }
        # What changed since `open` says nothing about the bytes that the index was made from.
        require_unchanged(self._store, {name: self._index.listing[name] for name in differing})
        return differing


def _usable_seal(store: Store, index: Index) -> Seal | None:
    files = index.listing
    found = seal_names(index, files)
    if not found or index.dialect.shares_folder:
        return None
    if store.changed({found[0]: files[found[0]]}):  # it was replaced or removed after `open`
        listing = store.list()
        files = listing.files if listing else {}
    try:
        return read_seal(store, index, files)
    except MissingFileError:
        return None
    except (DamageError, UnsupportedError) as error:
        warnings.warn(
            f"The seal {store.quoted(found[0])} {error}, so values are verified only by their own "
            f"checksums. {mention.call('check')} says what to do.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def _extents_of_values(index: Index) -> dict[str, tuple[int, int]]:
    """For each data file, where its first stored value begins and where its last one ends."""
    is_stored = (index.file >= 0) & (index.file_length > 0)
    if index.container is not None:
        kinds = [inside is None or type(inside) is Storage for inside in index.containers]
        is_stored &= np.array(kinds, bool)[index.container]
    files, starts = index.file[is_stored], index.file_offset[is_stored]
    first = np.full(len(index.file_names), np.iinfo(np.int64).max)
    last = np.zeros(len(index.file_names), np.int64)
    np.minimum.at(first, files, starts)
    np.maximum.at(last, files, starts + index.file_length[is_stored])
    extents = zip(first.tolist(), last.tolist(), strict=True)
    return dict(zip(index.file_names, extents, strict=True))


def sealed_chunk(stored: ItemBytes, sealed: SealedParts, headers: Headers, whole: bool) -> Chunk:
    """Open a chunk, and require of its values the CRC that follows from the seal."""
    if is_encoded(stored.item):
        summing = _Summing(stored)
        chunk = open_chunk(summing, headers, whole)
        _require_sealed(stored, sealed, summing.whole_crc())
        return chunk
    chunk = open_like_others(stored, headers, whole)
    source = chunk.source
    if sealed.mismatch:
        raise seal_mismatch(source, sealed.mismatch)
    if not chunk.length:
        return chunk
    required = _sealed_crc(source, sealed)
    if chunk.length < source.length:
        head, tail = edges(source, chunk.start, chunk.length)
        required = middle_crc(required, crc32(head), chunk.length, crc32(tail), len(tail))
    if chunk.crc is None:
        chunk.crc, chunk.wrong_crc = required, _values_not_sealed
    elif chunk.crc != required:
        raise seal_mismatch(source)
    return chunk


def sealed_bytes(stored: ItemBytes, sealed: SealedParts) -> ItemBytes:
    """An object or a side file, which is kept in memory for its reader unless it is very large."""
    if stored.length <= _HELD_BYTES:
        stored.hold()
    _require_sealed(stored, sealed, stored.crc())
    return stored


def _values_not_sealed(source: ItemBytes, found: int, required: int) -> DamageError:
    return seal_mismatch(source)


def _require_sealed(stored: ItemBytes, sealed: SealedParts, crc: int) -> None:
    if sealed.mismatch:
        raise seal_mismatch(stored, sealed.mismatch)
    if stored.length and crc != _sealed_crc(stored, sealed):
        raise seal_mismatch(stored)


def _sealed_crc(stored: ItemBytes, sealed: SealedParts) -> int:
    """What all of the item's bytes summed to when they were sealed."""
    start, end = stored.item.file_offset, stored.item.file_offset + stored.length
    parts = sealed.around(start, stored.length)
    if parts.mismatch:
        raise seal_mismatch(stored, parts.mismatch)
    if (parts.edges[0], parts.edges[-1]) == (start, end):
        return parts.crc
    # It shares a part with other bytes, as a storage does of which tensors use only a stretch.
    file = str(stored.item.file)
    before = Span(file, parts.edges[0], start - parts.edges[0])
    after = Span(file, end, parts.edges[-1] - end)
    crc_before, crc_after = _span_crc(stored, before), _span_crc(stored, after)
    return middle_crc(parts.crc, crc_before, stored.length, crc_after, after.length)


def _span_crc(stored: ItemBytes, span: Span) -> int:
    place = stored.item._replace(file_offset=span.start, file_length=span.length)
    return ItemBytes(stored.store, place).crc() if span.length else 0


class _Summing(ItemBytes):
    """Sums a compressed item's bytes while the decompressor reads them."""

    def __init__(self, stored: ItemBytes) -> None:
        super().__init__(stored.store, stored.item, stored.held)
        self._summed = PartialCrc(self.length)

    def _fetch(self, ranges: Sequence[Range]) -> Sequence[bytes]:
        parts = super()._fetch(ranges)
        for (start, _), part in zip(ranges, parts, strict=True):
            self._summed.add(start, part)
        return parts

    def whole_crc(self) -> int:
        gaps = self._summed.gaps()
        return self._summed.completed((*gap, self.crc(*gap)) for gap in gaps)


def _advice() -> str:
    return (
        f"Restore the file from a copy, or run {mention.call('check', deep=True)} to see what is "
        f"intact. If you changed it on purpose, call {mention.call('seal', overwrite=True)}."
    )
