"""Which stored chunks a resharded load reads, and what travels from saving to loading ranks.

Load plans use a `ReadFinder`, and the playground draws `transfers`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dcp_inspect.geometry.boxes import Boxes, Ints, coverage, intersect
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import shard_boxes


class Transfers(NamedTuple):
    """One row for each part of a stored chunk that a loading rank needs."""

    saving_ranks: Ints
    loading_ranks: Ints
    chunks: Ints
    parts: Boxes


def transfers(
    shape: Sequence[int], chunks: Boxes, writers: Ints, mesh: Mesh, placements: object
) -> Transfers:
    """Every part that moves, in row-major order of the loading mesh.

    Of a chunk that is stored several times, the first copy is read.
    """
    distinct = chunks.distinct()
    places, rows, parts = intersect(shard_boxes(shape, mesh.shape, placements), chunks[distinct])
    return Transfers(writers[distinct[rows]], mesh.ranks.ravel()[places], distinct[rows], parts)


@dataclass(frozen=True, eq=False)
class Reads:
    """The chunks that each wanted box reads. Boxes that read the same chunks form one group.

    A list of all pairs could be huge: in a load from rows to columns, every rank reads every chunk.
    Those ranks are one group here.
    """

    group_of_box: Ints
    chunks: Ints  # each group's chunks, one group after another
    bounds: Ints  # where each group starts in `chunks`, and where the last ends
    has_gaps: bool

    @cached_property
    def groups(self) -> Ints:
        """The group of each entry of `chunks`."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    @cached_property
    def counts(self) -> Ints:
        return np.diff(self.bounds)[self.group_of_box]

    def total(self, per_chunk: Ints) -> Ints:
        """For each box, the sum of a quantity over the chunks that it reads."""
        running = np.concatenate([[0], per_chunk[self.chunks].cumsum()])
        return np.diff(running[self.bounds])[self.group_of_box]


@dataclass(frozen=True)
class ReadFinder:
    """Remembers its answers, which hold for all tensors that are cut in the same proportions."""

    _known: dict[tuple[object, ...], Reads] = field(default_factory=dict)

    def find(self, shape: Sequence[int], chunks: Boxes, wanted: Boxes) -> Reads:
        cells, stored, wanted_cells = _in_cells(shape, chunks, wanted)
        signature = (
            len(chunks),
            len(wanted),
            cells.signature,
            stored.signature,
            wanted_cells.signature,
        )
        if signature not in self._known:
            self._known[signature] = _reads(cells, stored, wanted_cells)
        return self._known[signature]


def _in_cells(shape: Sequence[int], chunks: Boxes, wanted: Boxes) -> tuple[Boxes, Boxes, Boxes]:
    """The tensor, its chunks and the wanted boxes, counted in cells between the chunks' edges.

    Wanted boxes grow to whole cells, which does not change the chunks that they touch.
    """
    whole = Boxes.whole(shape)
    starts = np.vstack([whole.offsets, chunks.offsets, wanted.offsets])
    ends = np.vstack([whole.ends, chunks.ends, wanted.ends])
    first_wanted = 1 + len(chunks)
    for dim in range(len(shape)):
        edges = np.sort(np.concatenate([starts[:first_wanted, dim], ends[:first_wanted, dim]]))
        edges = edges[np.append(True, edges[1:] != edges[:-1])]
        starts[:, dim] = np.searchsorted(edges, starts[:, dim], "right") - 1
        ends[:, dim] = np.searchsorted(edges, ends[:, dim])
    boxes = Boxes(starts.astype(np.int32), (ends - starts).astype(np.int32))
    return boxes[:1], boxes[1:first_wanted], boxes[first_wanted:]


def _as_int64(boxes: Boxes) -> Boxes:
    return Boxes(boxes.offsets.astype(np.int64), boxes.sizes.astype(np.int64))


def _reads(cells: Boxes, stored: Boxes, wanted_cells: Boxes) -> Reads:
    stored = _as_int64(stored)
    wanted_cells = _as_int64(wanted_cells)
    table = np.hstack(
        [wanted_cells.offsets, wanted_cells.sizes, np.zeros((len(wanted_cells), 1), np.int64)]
    )
    _, firsts, group_of_box = np.unique(table, axis=0, return_index=True, return_inverse=True)
    distinct = stored.distinct()
    groups, rows = _touching(wanted_cells[firsts], stored[distinct])
    bounds = np.searchsorted(groups, np.arange(len(firsts) + 1))
    gaps, _ = coverage(stored, *cells.box(0))
    return Reads(group_of_box.ravel(), distinct[rows], bounds, len(gaps) > 0)


def _touching(wanted: Boxes, stored: Boxes) -> tuple[Ints, Ints]:
    """The rows of each pair that torch takes to overlap.

    Those are the boxes that share an element, and also an empty chunk strictly inside a wanted box.
    """
    wanted_rows, stored_rows, _ = intersect(_interiors(wanted, 0), _interiors(stored, 1))
    return wanted_rows, stored_rows


def _interiors(boxes: Boxes, size_if_empty: int) -> Boxes:
    """The boxes without their edges, counted in half elements. An empty extent keeps its place."""
    empty = boxes.sizes == 0
    offsets = np.where(empty, 2 * boxes.offsets, 2 * boxes.offsets + 1)
    return Boxes(offsets, np.where(empty, size_if_empty, 2 * boxes.sizes - 1))
