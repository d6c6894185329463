"""Plain records of a mesh (`RankGrid`) and of a tensor's shards (`ShardMap`), ready to be drawn.

The plots, the widget and the HTML page all draw these, so they show the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import ceil, log2, prod
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.layout import Evidence, TensorLayout
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index, TensorEntry
from dcp_inspect.geometry.boxes import Boxes, Ints, ceil_div, coverage
from dcp_inspect.geometry.candidates import HeldBoxes, written_boxes
from dcp_inspect.geometry.mesh import MAX_RANKS, Mesh
from dcp_inspect.wording import counted, printable, quoted

Bools = NDArray[np.bool_]
NO_RANK = -1
_LONGEST_ROW = 8


@dataclass(frozen=True, eq=False)
class RankGrid:
    """Ranks in cells. The last two mesh dimensions are rows and columns; the rest make facets."""

    mesh: Mesh | None  # None: no mesh is known, and the ranks are simply in order
    cells: Ints  # (facets, rows, columns); NO_RANK pads a wrapped last row
    axis_names: tuple[str, ...]  # printable, one for each mesh dimension
    facet_labels: tuple[str, ...]  # such as "pp=1"; a single facet has ""
    row_axis: int | None  # None: one long row was wrapped, so rows mean nothing
    column_axis: int | None

    @property
    def ranks(self) -> Ints:
        return np.asarray(self.cells[self.cells != NO_RANK])


class Holders(NamedTuple):
    """One row for each box that a rank holds, sorted by rank."""

    ranks: Ints  # negative for a writer that is unknown
    boxes: Ints  # position in `ShardMap.boxes`; -1 for an empty box that was not stored
    wrote: Bools  # True is a fact. False is a replica that the candidate implies


class Slab(NamedTuple):
    """A part of a tensor within which no box begins or ends in the dimensions not displayed."""

    label: str  # such as "[0:2, :, :]"; a single slab has ""
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ShardMap:
    """A tensor's stored boxes, and who holds them under one candidate."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    evidence: Evidence
    note: str
    candidate: int
    mesh: RankGrid  # with the whole job where that is known, so that idle ranks show too
    placements: tuple[str | None, ...]  # by dimension of `mesh`; None where it only stacks slices
    dims: tuple[int, ...]  # the displayed dimensions, at most two: down, then across

    boxes: Boxes  # each different stored box once, empty ones included
    rows: Ints  # for each box, the index row of its first readable copy, or else its first copy
    writers: Ints  # the rank of that row; negative if unknown
    lost: Bools  # by the file listing alone, every copy's file is absent or too short
    holders: Holders
    gaps: Boxes
    overlaps: Boxes

    @property
    def nbytes(self) -> Ints:
        return self.boxes.numel * item_size(self.dtype)

    @property
    def slab_count(self) -> int:
        return prod(len(spans) for spans in self._spans())

    def slabs(self) -> Iterator[Slab]:
        """The panels that show every box. Clip boxes to one with `geometry.boxes.clip`."""
        spans = self._spans()
        for choice in product(*spans):
            parts = []
            for (low, high), options in zip(choice, spans, strict=True):
                parts.append(":" if len(options) == 1 else f"{low}:{high}")
            label = "" if set(parts) <= {":"} else f"[{', '.join(parts)}]"
            offsets = tuple(low for low, _ in choice)
            sizes = tuple(high - low for low, high in choice)
            yield Slab(label, offsets, sizes)

    def _spans(self) -> list[list[tuple[int, int]]]:
        """For each dimension, the ranges between its cuts. A displayed one is a single range."""
        spans = []
        for dim, length in enumerate(self.shape):
            if dim in self.dims or not length:
                spans.append([(0, length)])
            else:
                spans.append(list(pairwise(cut_points(self.boxes, dim, length).tolist())))
        return spans


def rank_grid(mesh: Mesh | None, world_size: int = 0) -> RankGrid:
    """A mesh laid out in cells. With no mesh, `world_size` ranks in order."""
    if mesh is None:
        return RankGrid(None, _wrapped(np.arange(world_size)), (), ("",), None, None)
    shape = mesh.shape
    names = tuple(printable(name, 24) for name in mesh.names or ())
    names = names or tuple(f"mesh dim {axis}" for axis in range(len(shape)))
    long_axes = [axis for axis, size in enumerate(shape) if size > 1] or [len(shape) - 1]
    if len(long_axes) == 1:
        return RankGrid(mesh, _wrapped(mesh.ranks.ravel()), names, ("",), None, long_axes[0])
    *outer, row_axis, column_axis = long_axes
    joint = "=" if mesh.names else ": "
    labels = []
    for place in np.ndindex(*(shape[axis] for axis in outer)):
        parts = [f"{names[axis]}{joint}{at}" for axis, at in zip(outer, place, strict=True)]
        labels.append(", ".join(parts))
    cells = mesh.ranks.reshape(-1, shape[row_axis], shape[column_axis])
    return RankGrid(mesh, cells, names, tuple(labels), row_axis, column_axis)


def job_grid(inventory: Inventory) -> RankGrid:
    """The likeliest mesh of the whole job. It has no cells if the files name no ranks."""
    layouts = inventory.layouts
    mesh = None if layouts.evidence == "unsharded" else layouts.mesh
    return rank_grid(mesh, _world_size(inventory.index))


def shard_map(
    inventory: Inventory, key: str, candidate: int = 0, dims: Sequence[int] | int | None = None
) -> ShardMap:
    index = inventory.index
    tensor, layout = index.tensor(key), inventory.layouts[key]
    mesh, placements, held = _explanation(index, layout, candidate)
    if layout.evidence == "recorded":
        mesh, placements = _on_job_mesh(mesh, placements, inventory.layouts.mesh)
    lost = index.lost_rows(tensor.rows)
    first, box_of_chunk = _distinct_boxes(tensor.chunks, lost)
    boxes = tensor.chunks[first]
    # Other dialects store replicas repeatedly. In plain DCP, a repeat is an overlap.
    covering = tensor.chunks if not index.dialect.repeats_replicas else boxes
    gaps, overlaps = coverage(covering, [0] * len(tensor.shape), tensor.shape)
    return ShardMap(
        key=key,
        shape=tensor.shape,
        dtype=tensor.dtype,
        evidence=layout.evidence,
        note=layout.note,
        candidate=int(candidate),
        mesh=mesh,
        placements=placements,
        dims=default_dims(tensor.shape, boxes) if dims is None else _checked_dims(tensor, dims),
        boxes=boxes,
        rows=tensor.first_row + first,
        writers=index.rank[tensor.first_row + first],
        lost=lost[first],
        holders=Holders(held.ranks, np.append(box_of_chunk, -1)[held.chunks], held.wrote),
        gaps=gaps,
        overlaps=overlaps,
    )


def default_dims(shape: Sequence[int], boxes: Boxes) -> tuple[int, ...]:
    """The two dimensions with the most cuts or, failing that, the longest."""
    merit = [(len(cut_points(boxes, dim, length)), length) for dim, length in enumerate(shape)]
    best_first = sorted(range(len(shape)), key=lambda dim: merit[dim], reverse=True)
    return tuple(sorted(best_first[:2]))


def cut_points(boxes: Boxes, dim: int, length: int) -> Ints:
    """Where boxes with elements begin or end along one dimension, with 0 and `length`."""
    nonempty = boxes[(boxes.sizes > 0).all(axis=1)]
    edges = np.concatenate([nonempty.offsets[:, dim], nonempty.ends[:, dim], [0, length]])
    return np.unique(edges.clip(0, length))


def _distinct_boxes(chunks: Boxes, lost: Bools) -> tuple[Ints, Ints]:
    """One chunk for each different box, a readable one if there is any, and each chunk's box."""
    table = np.hstack([chunks.offsets, chunks.sizes])
    order = np.lexsort([lost, *table.T[::-1]])
    starts = np.ones(len(order), bool)
    starts[1:] = (table[order[1:]] != table[order[:-1]]).any(axis=1)
    box_of_chunk = np.empty(len(order), np.int64)
    box_of_chunk[order] = starts.cumsum() - 1
    return order[starts], box_of_chunk


def _explanation(
    index: Index, layout: TensorLayout, number: int
) -> tuple[RankGrid, tuple[str | None, ...], HeldBoxes]:
    """The mesh, the placements and the held boxes under the candidate of this number."""
    chosen = layout.candidate(number)
    no_mesh = rank_grid(None, _world_size(index))
    if chosen is None:
        return no_mesh, (), layout.held_boxes()
    if index.world_size is None and layout.evidence == "unsharded":
        # With neither cuts nor writers to go by, any mesh would be invented.
        return no_mesh, (), written_boxes(chosen.observation)
    mesh = chosen.job.mesh
    placements = tuple(
        str(placement) if axis in chosen.axes else None
        for axis, placement in enumerate(chosen.job_placements)
    )
    if chosen.job.stacked and mesh.shape[0] == 1:
        mesh = Mesh(mesh.ranks[0], mesh.names and mesh.names[1:])
        placements = placements[1:]
    return rank_grid(mesh), placements, chosen.held_boxes()


def _on_job_mesh(
    grid: RankGrid, placements: tuple[str | None, ...], job: Mesh | None
) -> tuple[RankGrid, tuple[str | None, ...]]:
    """Where a tensor's sub-meshes are slices of the job's mesh, that one is drawn."""
    drawn = grid.mesh
    if job is None or drawn is None or drawn == job or not job.names or not drawn.names:
        return grid, placements
    by_name = {name: one for name, one in zip(drawn.names, placements, strict=True) if one}
    if not by_name or not by_name.keys() <= set(job.names):
        return grid, placements
    axes = [job.names.index(name) for name in by_name]
    slices = np.moveaxis(job.ranks, axes, range(-len(axes), 0))
    shape = drawn.shape[-len(axes) :]
    if slices.shape[-len(axes) :] != shape:
        return grid, placements
    known = set(map(tuple, slices.reshape(-1, prod(shape)).tolist()))
    if not known.issuperset(map(tuple, drawn.ranks.reshape(-1, prod(shape)).tolist())):
        return grid, placements
    return rank_grid(job), tuple(by_name.get(name) for name in job.names)


def _world_size(index: Index) -> int:
    return index.world_size if index.world_size and index.world_size <= MAX_RANKS else 0


def _wrapped(ranks: Ints) -> Ints:
    """Rows as long as a power of two, so that a host's ranks stay together."""
    count = len(ranks)
    width = count if count <= _LONGEST_ROW else max(_LONGEST_ROW, 2 ** ceil(log2(count) / 2))
    cells = np.full(ceil_div(count, max(width, 1)) * width, NO_RANK, np.int64)
    cells[:count] = ranks
    return cells.reshape(1, len(cells) // max(width, 1), width)


def _checked_dims(tensor: TensorEntry, dims: Sequence[int] | int) -> tuple[int, ...]:
    ndim = len(tensor.shape)
    given = list(dims) if isinstance(dims, Sequence) else [dims]
    chosen = tuple(int(d) % ndim for d in given if isinstance(d, Integral) and -ndim <= d < ndim)
    if len(set(chosen)) != len(given) or not min(ndim, 1) <= len(given) <= 2:
        raise UsageError(
            f"Cannot display dims={printable(dims, 60)} of {quoted(tensor.key)}, which has "
            f"{counted(ndim, 'dimension')}. Give one or two different dimensions, counted from 0."
        )
    return chosen
