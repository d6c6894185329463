"""A tensor that cannot be read as a whole. It still has a shape, and an edit may cut around it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dcp_inspect.errors import UNREADABLE, CheckpointError, DamageError
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values.reader import Origin
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.source import Source

# After any other fault even the shape is in doubt, and with it the meaning of `w[-1]`.
_OF_A_REGION = ("chunk-gap", "chunk-overlap", "chunk-out-of-bounds")


@dataclass(eq=False)
class UnreadableSource(Source):
    error: CheckpointError
    part_of: tuple[Origin, Selection] | None = None

    def sliced(self, selection: Selection) -> Source:
        if self.part_of:
            return stored_part(self.part_of[0], self.part_of[1].narrowed(selection))
        return UnreadableSource(selection.counts, self.dtype, self.error)

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        raise self.error

    def stored_items(self) -> Iterator[StoredItem]:
        return iter(())


def stored_part(origin: Origin, selection: Selection | None = None) -> Source:
    """What the metadata shows to be wrong raises only once it is read."""
    try:
        if selection is None:
            return origin.source
        return origin.reader.source(origin.key, selection, origin.rank)
    except UNREADABLE as error:
        selection = selection or Selection.whole(origin.entry.shape)
        is_local = isinstance(error, DamageError) and error.code in _OF_A_REGION
        part_of = (origin, selection) if is_local else None
        return UnreadableSource(selection.counts, origin.entry.dtype, error, part_of)


def readable(source: Source) -> Source:
    for part in source.within():
        if isinstance(part, UnreadableSource):
            raise part.error
    return source
