"""Write one rank's data file for `SealingWriter`: the manifest, the objects, then the tensors.

Each block of a tensor is summed, measured and written in one pass.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple, cast

import torch
from torch.distributed.checkpoint import SavePlan, SavePlanner
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from dcp_inspect.formats import manifest
from dcp_inspect.formats.dtypes import NAMES, dtype_name
from dcp_inspect.formats.index_builder import is_key_path
from dcp_inspect.formats.manifest import Manifest, PlannedItem
from dcp_inspect.formats.seal_file import SealedFile
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.training import host_memory
from dcp_inspect.training.host_memory import Piece
from dcp_inspect.training.statistics import Meter
from dcp_inspect.writing.archives import chunk_archive
from dcp_inspect.writing.folders import Folder
from dcp_inspect.writing.seals import SummedFile

# Objects are pickled ahead, so that the manifest has their lengths. Past this, they come last.
_HELD_OBJECT_BYTES = 32 * 2**20


class PlacedItem(NamedTuple):
    """Where one of torch's write items went. `part` is its number in the file's seal."""

    request: WriteItem
    planned: PlannedItem
    offset: int
    length: int
    part: int


def write_data_file(
    folder: Folder, name: str, plan: SavePlan, planner: SavePlanner, heading: Manifest
) -> tuple[list[PlacedItem], SealedFile]:
    """`heading` is the manifest without its items and paths."""
    objects = [item for item in plan.items if item.type == WriteItemType.BYTE_IO]
    tensors = [item for item in plan.items if item.type != WriteItemType.BYTE_IO]
    held = _first_objects(objects, planner)
    # Objects that are pickled already go before the tensors, and the others after them.
    early, late = objects[: len(held)], objects[len(held) :]
    planned = [
        *(PlannedItem(item.index.fqn, len(data)) for item, data in zip(early, held, strict=True)),
        *map(_planned_tensor, tensors),
        *(PlannedItem(item.index.fqn, None) for item in late),
    ]
    start = manifest.encode(heading._replace(items=planned, paths=_nested_paths(plan)))
    expected_size = len(start) + sum(item.length or 0 for item in planned)

    with folder.new_file(name, expected_size) as write:
        file = _DataFile(SummedFile(write, expected_size))
        file.write_bytes(start)
        for data in held:
            file.write_bytes(data)
        resolved = (cast(torch.Tensor, planner.resolve_data(item)) for item in tensors)
        for _, pieces in groupby(host_memory.pieces(resolved), lambda piece: piece.position):
            file.write_tensor(pieces)
        for item in late:
            file.write_bytes(_pickled(item, planner))

    requests = [*early, *tensors, *late]
    item_places = file.places[1:]  # the first is the manifest's
    places = zip(requests, planned, item_places, strict=True)
    stored = [PlacedItem(request, item, *place) for request, item, place in places]
    # The file of a rank with nothing to save is of use only to `recover`.
    role = "data" if stored else "side"
    statistics = file.meter.statistics(file.summed.part_count)
    return stored, file.summed.sealed(folder.store, name, role, statistics)


def _pickled(item: WriteItem, planner: SavePlanner) -> bytes:
    return cast(io.BytesIO, planner.resolve_data(item)).getvalue()


def _first_objects(objects: Sequence[WriteItem], planner: SavePlanner) -> list[bytes]:
    held: list[bytes] = []
    total = 0
    for item in objects:
        if total > _HELD_OBJECT_BYTES:
            break
        held.append(_pickled(item, planner))
        total += len(held[-1])
    return held


def _planned_tensor(item: WriteItem) -> PlannedItem:
    described = item.tensor_data
    assert described is not None
    dtype = dtype_name(described.properties.dtype)
    offsets = tuple(map(int, described.chunk.offsets))
    sizes = tuple(map(int, described.chunk.sizes))
    length = chunk_archive(dtype, sizes).length if dtype in NAMES else None
    shape = tuple(map(int, described.size))
    return PlannedItem(item.index.fqn, length, dtype, shape, (offsets, sizes))


def _nested_paths(plan: SavePlan) -> Mapping[str, KeyPath]:
    """torch's planner keeps each flat key's path in the plan. Others may keep anything there."""
    if not isinstance(plan.planner_data, dict):
        return {}
    return {
        key: path
        for key, path in plan.planner_data.items()
        if isinstance(key, str) and is_key_path(path)
    }


class _DataFile:
    """Appends items. `places` has the offset, length and part of each."""

    def __init__(self, summed: SummedFile) -> None:
        self.summed = summed
        self.meter = Meter()
        self.places: list[tuple[int, int, int]] = []

    def write_bytes(self, data: bytes) -> None:
        start = self.summed.size
        self.summed.write(data)
        self._end_item(start, crc32(data))

    def write_tensor(self, pieces: Iterable[Piece]) -> None:
        pieces = iter(pieces)
        first = next(pieces)
        if first.dtype is None:
            self._write_with_torch(first.values)
            return
        start, part = self.summed.size, self.summed.part_count
        archive = chunk_archive(first.dtype, first.shape)
        self.summed.write(archive.head)
        crc = 0
        for piece in chain([first], pieces):
            for block in piece.blocks():
                crc = crc32(block, crc)
                self.meter.add(part, first.dtype, block)
                self.summed.write(block)
        tail = archive.tail(crc)
        self.summed.write(tail)
        self._end_item(start, archive.item_crc(crc, tail))

    def _write_with_torch(self, tensor: torch.Tensor) -> None:
        """As `FileSystemWriter` would. Its values are not measured."""
        if tensor.layout == torch.strided and tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # or all of the storage that it is a view of would be saved
        start, stream = self.summed.size, _SummingStream(self.summed)
        try:
            torch.save(tensor, cast(Any, stream))
        except RuntimeError:
            if stream.failure is None:
                raise
            raise stream.failure from None  # which torch's zip writer has hidden behind its own
        self._end_item(start, stream.crc)

    def _end_item(self, start: int, crc: int) -> None:
        self.places.append((start, self.summed.size - start, self.summed.part_count))
        self.summed.end_part(crc)


class _SummingStream:
    """The file that `torch.save` writes to."""

    def __init__(self, summed: SummedFile) -> None:
        self._summed = summed
        self.crc = 0
        self.failure: OSError | None = None

    def write(self, data: bytes | memoryview) -> int:
        self.crc = crc32(data, self.crc)
        try:
            self._summed.write(data)
        except OSError as error:
            self.failure = self.failure or error
            raise
        return len(data)

    def flush(self) -> None:
        """The file is flushed when it is closed."""
