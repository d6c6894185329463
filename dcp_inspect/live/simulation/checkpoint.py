"""The checkpoint that a simulated job would save: an index like a real one, and no values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats import recorded
from dcp_inspect.formats.dialect import Dialect
from dcp_inspect.formats.index import Index, Item
from dcp_inspect.formats.index_builder import IndexBuilder
from dcp_inspect.formats.names import METADATA
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.holdings.job import Spread
from dcp_inspect.live.simulation.assembly import Simulation
from dcp_inspect.live.simulation.metadata_size import metadata_size
from dcp_inspect.live.simulation.saving import WrittenKey, object_facts
from dcp_inspect.storage.memory import MemoryStore
from dcp_inspect.storage.store import Range
from dcp_inspect.values.lazy.unreadable import UnreadableSource
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reader import Origin, Provenance, Reader
from dcp_inspect.values.reading import StoredItem
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted

SIMULATED = Dialect("DCP, simulated", torch_reader="FileSystemReader")


def _no_values(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{quoted(name)} has no values, because this checkpoint is only simulated. It has layouts "
        "and sizes. For values, save on real ranks, as roundtrip does."
    )


class _UnwrittenFiles(MemoryStore):
    def read_ranges(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes]:
        raise _no_values(name)


@dataclass(frozen=True, eq=False)
class SimulatedReader(Reader):
    """Users get no value from it. The summary and preflight can read its small plain objects."""

    known_ties: Sequence[Sequence[str]]
    known_objects: Reader  # with a file for each such object, named as its key

    @property
    def provenance(self) -> Provenance:
        return "simulated"

    def origins(self) -> Mapping[str, Sequence[Origin]]:
        return {}

    def require_values(self) -> None:
        raise _no_values(self.label)

    def ties(self) -> Sequence[Sequence[str]]:
        return self.known_ties

    def source(
        self, key: str, selection: Selection | None = None, rank: int | None = None
    ) -> Source:
        self._refuse(key)

    def shards(self, key: str) -> Sequence[Source]:
        tensor = self.index.tensor(key)
        return [
            UnreadableSource(sizes, tensor.dtype, _no_values(key)) for _, sizes in tensor.chunks
        ]

    def object(self, key: str, rank: int | None = None) -> StoredObject:
        if key not in self.known_objects.index.listing:
            self._refuse(key)
        return self.known_objects.file_object(key)

    def located(self, item: Item) -> StoredItem:
        if item.key not in self.known_objects.index.listing:
            self._refuse(item.key)
        return self.known_objects.located(Item.of_file(item.key, item.file_length))

    def read(self, keys: Sequence[str], rank: int | None = None) -> dict[str, Any]:
        for key in keys:
            self._refuse(key)
        return {}

    def stored_bytes(self, key: str, rank: int | None = None) -> bytes:
        self._refuse(key)

    def _refuse(self, key: str) -> NoReturn:
        self.index.require(key)
        raise _no_values(key)


def simulated_checkpoint(
    simulation: Simulation, written: Mapping[str, WrittenKey], remarks: Sequence[str]
) -> Checkpoint:
    job = simulation.holdings
    label = f"<simulated on {job.mesh}>"
    files = [f"__{rank}_0.distcp" for rank in range(job.world_size)]
    builder = IndexBuilder(files)
    # The metadata lists a key when it meets its first item, going through the writers.
    written = dict(sorted(written.items(), key=lambda item: _first_written(item[1])))
    for key, one in written.items():
        example = one.spread.example
        kind = None if example.shape is None else (example.shape, example.dtype or "")
        builder.declare(key, kind, label)
    file_sizes = _add_items(builder, written, job.world_size)

    sizes = dict(zip(files, file_sizes.tolist(), strict=True))
    sizes[METADATA] = metadata_size(written, job.paths, int(file_sizes.mean()))
    store = _UnwrittenFiles({}, label, sizes)
    layouts = {key: one.spread.layouts for key, one in written.items()}
    index = builder.build(
        store.list().files,
        dialect=SIMULATED,
        metadata_files=(METADATA,),
        paths={key: job.paths[key] for key in written},
        recorded=recorded.encode(layouts),
        attributes={"job_mesh": job.mesh},
        remarks=tuple(remarks),
    )
    reader = SimulatedReader(store, index, job.ties, _known_objects(simulation, written, index))
    return Checkpoint(store, index, reader=reader)


def _first_written(key: WrittenKey) -> tuple[int, int]:
    first = key.writers.argmin()
    return key.writers.item(first), key.positions.item(first)


def _add_items(builder: IndexBuilder, written: Mapping[str, WrittenKey], world_size: int) -> Ints:
    """Returns the size of each rank's file."""
    counts = [len(one.rows) for one in written.values()]
    columns = np.zeros((7, sum(counts)), np.int64)
    keys, offsets, sizes, files, starts, lengths, _ = columns
    positions = np.zeros(sum(counts), np.int64)
    pooled: dict[Spread, Ints] = {}
    end = 0
    for number, one in enumerate(written.values()):
        if one.spread not in pooled:
            _, chunks = one.spread.held
            numbers = [(builder.tuples[start], builder.tuples[size]) for start, size in chunks]
            pooled[one.spread] = np.array(numbers, np.int64)
        rows = slice(end, end + len(one.rows))
        end = rows.stop
        keys[rows], files[rows], lengths[rows] = number, one.writers, one.lengths
        offsets[rows], sizes[rows] = pooled[one.spread][one.rows].T
        positions[rows] = one.positions

    # A rank writes its objects first and then its tensors, each in the order of its state dict.
    is_tensor = np.repeat(
        [one.spread.example.shape is not None for one in written.values()], counts
    )
    order = np.lexsort((positions, is_tensor, files))
    file_sizes = np.zeros(world_size, np.int64)
    np.add.at(file_sizes, files, lengths)
    file_starts = file_sizes.cumsum() - file_sizes
    starts[order] = lengths[order].cumsum() - lengths[order] - file_starts[files[order]]
    builder.add_columns(columns)
    return file_sizes


def _known_objects(
    simulation: Simulation, written: Mapping[str, WrittenKey], index: Index
) -> Reader:
    files = {}
    for key in index.objects:
        stored = object_facts(simulation, key, written[key].writers.item(0)).stored
        if stored is not None:
            files[key] = stored
    store = MemoryStore(files, "<simulated>")
    empty = IndexBuilder().build(store.list().files, dialect=SIMULATED, metadata_files=())
    return Reader(store, empty)
