"""Which stored chunks each loading rank reads. The report and the plots both draw on this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.catalog.load_plan.destinations import Destination, Destinations
from dcp_inspect.display.frames import objects
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import UNKNOWN, Index, TensorEntry
from dcp_inspect.geometry.boxes import Ints, intersect
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.reads import ReadFinder, Reads
from dcp_inspect.progress import progress


@dataclass(frozen=True, eq=False)
class TensorPlan:
    """Each array has an entry for each box of the destination."""

    tensor: TensorEntry
    destination: Destination
    reads: Reads
    bytes_needed: Ints
    bytes_read: Ints
    chunk_bytes: Ints


class Traffic(NamedTuple):
    """Bytes read, by saving rank and loading rank. The last row is for unknown writers."""

    matrix: Ints
    steps: tuple[int, int]  # how many ranks a row and a column stand for


@dataclass(frozen=True, eq=False)
class Plan:
    index: Index
    destinations: Destinations
    tensors: Mapping[str, TensorPlan]

    @staticmethod
    def of(index: Index, destinations: Destinations) -> Plan:
        planner, tensors = _Planner(index), {}
        with progress("Planning", len(destinations.by_key), "tensor") as advance:
            for key, destination in destinations.by_key.items():
                tensors[key] = planner.plan(index.tensors[key], destination)
                advance(1)
        return Plan(index, destinations, tensors)

    @property
    def mesh(self) -> Mesh:
        return self.destinations.mesh

    @cached_property
    def ranks(self) -> Ints:
        """The loading ranks, ascending."""
        return np.sort(self.mesh.ranks, axis=None)

    @cached_property
    def _places(self) -> dict[Destination, Ints]:
        """For each box, its rank's position in `ranks`."""
        destinations = dict.fromkeys(self.destinations.by_key.values())
        return {one: np.searchsorted(self.ranks, one.ranks) for one in destinations}

    @cached_property
    def _with_several_boxes(self) -> set[Destination]:
        """Those in which some rank has more than one box."""
        return {one for one, at in self._places.items() if len(np.unique(at)) < len(at)}

    def columns(self) -> dict[str, Any]:
        """A row for each rank and each key that it has a box of, sorted by rank."""
        plans = self.tensors.values()
        files = _FileLists(self.index)
        columns = {
            "rank": self.ranks.repeat(len(plans)),
            "key": np.tile(objects(self.tensors), len(self.ranks)),
            "bytes_needed": self._column(plan.bytes_needed for plan in plans),
            "bytes_read": self._column(plan.bytes_read for plan in plans),
            "reads": self._column(plan.reads.counts for plan in plans),
            "chunk_bytes": self._column(plan.chunk_bytes for plan in plans),
            "files": self._column(map(files.of, plans), object),
        }
        has_box = np.zeros((len(self.ranks), len(plans)), bool)
        for number, plan in enumerate(plans):
            has_box[self._places[plan.destination], number] = True
        if has_box.all():
            return columns
        return {name: column[has_box.ravel()] for name, column in columns.items()}

    def _column(self, by_box: Iterable[NDArray[Any]], dtype: type = np.int64) -> NDArray[Any]:
        table: NDArray[Any] = np.empty((len(self.tensors), len(self.ranks)), dtype)
        for row, plan, values in zip(table, self.tensors.values(), by_box, strict=True):
            places = self._places[plan.destination]
            if plan.destination not in self._with_several_boxes:
                row[places] = values
            elif dtype is object:
                row.fill(())
                for place, names in zip(places.tolist(), values, strict=True):
                    row[place] = tuple(dict.fromkeys(row[place] + names))
            else:
                row.fill(0)
                np.add.at(row, places, values)
        return table.T.ravel()

    @cached_property
    def read_by_rank(self) -> Ints:
        return self._by_rank(plan.bytes_read for plan in self.tensors.values())

    @cached_property
    def needed_by_rank(self) -> Ints:
        return self._by_rank(plan.bytes_needed for plan in self.tensors.values())

    def _by_rank(self, by_box: Iterable[Ints]) -> Ints:
        totals = np.zeros(len(self.ranks), np.int64)
        for plan, values in zip(self.tensors.values(), by_box, strict=True):
            np.add.at(totals, self._places[plan.destination], values)
        return totals

    @cached_property
    def misplaced_ranks(self) -> Ints:
        """The ranks on which some tensor would be loaded wrongly, or not at all."""
        ranks = [destination.misplaced_ranks for destination in self._places]
        return np.unique(np.concatenate([np.empty(0, np.int64), *ranks]))

    @property
    def rank_counts(self) -> tuple[int, int]:
        """Of the saving job, as far as it wrote anything, and of the loading job."""
        return int(self.index.file_ranks.max(initial=UNKNOWN)) + 1, int(self.ranks[-1]) + 1

    def traffic(self, max_side: int | None = None) -> Traffic:
        """With `max_side`, runs of ranks are summed so that neither side is longer."""
        savers, loaders = self.rank_counts
        down = max(1, _ceiling(savers, max_side)) if max_side else 1
        across = _ceiling(loaders, max_side) if max_side else 1
        matrix = np.zeros((_ceiling(savers, down) + 1, _ceiling(loaders, across)), np.int64)
        traffic = Traffic(matrix, (down, across))
        if self.index.dialect.loads_by_slices:
            _add_parts(traffic, self)
        else:
            _add_items(traffic, self)
        return traffic


def _ceiling(count: int, divisor: int) -> int:
    return -(-count // divisor)


def _stored_lengths(index: Index, tensor: TensorEntry) -> Ints:
    return np.where(index.file[tensor.rows] == UNKNOWN, 0, index.file_length[tensor.rows])


def _add_parts(traffic: Traffic, plan: Plan) -> None:
    """Where a rank reads only the elements that it needs."""
    down, across = traffic.steps
    for one in plan.tensors.values():
        tensor, destination = one.tensor, one.destination
        distinct = tensor.chunks.distinct()
        boxes, chunks, parts = intersect(destination.boxes, tensor.chunks[distinct])
        writers = plan.index.rank[tensor.rows][distinct[chunks]]
        cells = (writers // down, destination.ranks[boxes] // across)
        np.add.at(traffic.matrix, cells, parts.numel * item_size(tensor.dtype))


def _add_items(traffic: Traffic, plan: Plan) -> None:
    """Where a rank reads whole items.

    There can be a billion pairs of box and chunk, so the lengths of tensors with the same reads
    and writers are summed before any pair is looked at.
    """
    down, across = traffic.steps
    sources: dict[tuple[Reads, Destination], dict[bytes, tuple[Ints, Ints]]] = {}
    for one in plan.tensors.values():
        writers = plan.index.rank[one.tensor.rows] // down
        by_writers = sources.setdefault((one.reads, one.destination), {})
        _, lengths = by_writers.setdefault(writers.tobytes(), (writers, np.zeros_like(writers)))
        lengths += _stored_lengths(plan.index, one.tensor)
    for (reads, destination), by_writers in sources.items():
        by_group = np.zeros((len(reads.bounds) - 1, len(traffic.matrix)), np.int64)
        for writers, lengths in by_writers.values():
            np.add.at(by_group, (reads.groups, writers[reads.chunks]), lengths[reads.chunks])
        np.add.at(traffic.matrix.T, destination.ranks // across, by_group[reads.group_of_box])


class _Planner:
    """Does the work once for tensors that are alike, as the layers of a model are."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._finder = ReadFinder()
        self._shapes: dict[tuple[object, ...], tuple[Reads, Ints, Ints]] = {}
        self._totals: dict[tuple[Reads, bytes], Ints] = {}

    def plan(self, tensor: TensorEntry, destination: Destination) -> TensorPlan:
        chunks, width = tensor.chunks, item_size(tensor.dtype)
        signature = (destination, width, *chunks.signature)
        if signature not in self._shapes:
            reads = self._finder.find(tensor.shape, chunks, destination.boxes)
            chunk_bytes = reads.total(chunks.numel * width)
            self._shapes[signature] = (reads, destination.boxes.numel * width, chunk_bytes)
        reads, needed, chunk_bytes = self._shapes[signature]
        read = needed if self._index.dialect.loads_by_slices else self._stored_bytes(tensor, reads)
        return TensorPlan(tensor, destination, reads, needed, read, chunk_bytes)

    def _stored_bytes(self, tensor: TensorEntry, reads: Reads) -> Ints:
        lengths = _stored_lengths(self._index, tensor)
        signature = (reads, lengths.tobytes())
        if signature not in self._totals:
            self._totals[signature] = reads.total(lengths)
        return self._totals[signature]


class _FileLists:
    """The names of the files that each rank touches, as tuples that rows share."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._columns: dict[tuple[Reads, bytes], NDArray[np.object_]] = {}
        self._tuples: dict[bytes, tuple[str, ...]] = {}

    def of(self, plan: TensorPlan) -> NDArray[np.object_]:
        reads, files = plan.reads, self._index.file[plan.tensor.rows]
        signature = (reads, files.tobytes())
        if signature not in self._columns:
            touched, bounds = files[reads.chunks], reads.bounds.tolist()
            by_group = objects(self._named(touched[a:b]) for a, b in pairwise(bounds))
            self._columns[signature] = by_group[reads.group_of_box]
        return self._columns[signature]

    def _named(self, files: Ints) -> tuple[str, ...]:
        signature = files.tobytes()
        if signature not in self._tuples:
            numbers = sorted(set(files.tolist()) - {UNKNOWN})
            self._tuples[signature] = tuple(self._index.file_names[number] for number in numbers)
        return self._tuples[signature]
