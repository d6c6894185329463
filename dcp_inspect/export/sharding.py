"""The chunks of a DCP export, and the rank whose file gets each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.export.job import Tensor
from dcp_inspect.export.options import Options
from dcp_inspect.formats import recorded
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.names import writing_rank
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import (
    Placements,
    format_placements,
    is_scattered,
    resolve_placements,
    shard_boxes,
)
from dcp_inspect.wording import quoted


@dataclass(frozen=True)
class Sharding:
    chunks: Mapping[str, tuple[Boxes, Ints]]  # by key: the boxes and their writers
    layouts: Mapping[str, Sequence[recorded.RecordedLayout]]  # by key
    ranks: Sequence[int]  # that get a file, which may stay empty


def sharding(index: Index, tensors: Sequence[Tensor], options: Options) -> Sharding:
    if options.mesh is None or options.placements is None:
        return _as_stored(index, tensors)
    mesh = Mesh.parse(options.mesh)
    placements = resolve_placements(options.placements, {t.name: t.shape for t in tensors}, mesh)
    load = np.zeros(int(mesh.ranks.max()) + 1, np.int64)
    chunks, layouts = {}, {}
    for tensor in tensors:
        chosen = placements[tensor.name]
        boxes = _placed(tensor, mesh, chosen)
        chunks[tensor.key] = _deduplicated(tensor, boxes, mesh.ranks.ravel(), load)
        spelled = format_placements(chosen)
        layouts[tensor.key] = [recorded.RecordedLayout(mesh.ranks, mesh.names, spelled)]
    return Sharding(chunks, layouts, sorted(mesh.ranks.ravel().tolist()))


def _as_stored(index: Index, tensors: Sequence[Tensor]) -> Sharding:
    present = (writing_rank(name) or 0 for name in index.listing)
    ranks = {0, *np.maximum(index.file_ranks, 0).tolist()}
    ranks |= {rank for rank in present if rank < (index.world_size or 0)}
    load = np.zeros(max(ranks) + 1, np.int64)
    chunks = {}
    for tensor in tensors:
        stored = tensor.index.tensors[tensor.key]
        boxes, writers = stored.chunks, np.maximum(tensor.index.rank[stored.rows], 0)
        # Only empty chunks can be out of bounds here, and only an empty tensor can have none.
        inside = ((boxes.offsets >= 0) & (boxes.ends <= np.array(tensor.shape))).all(axis=1)
        if not inside.any():
            boxes, writers = Boxes.whole(tensor.shape), np.zeros(1, np.int64)
        else:
            boxes, writers = boxes[inside], writers[inside]
        chunks[tensor.key] = _deduplicated(tensor, boxes, writers, load)
    try:
        layouts = recorded.decode(index.recorded) if index.recorded else {}
    except CheckpointError:
        layouts = {}  # they only describe the chunks, and `check` reports them
    return Sharding(chunks, layouts, sorted(ranks))


def _placed(tensor: Tensor, mesh: Mesh, placements: Placements) -> Boxes:
    if is_scattered(tensor.shape, mesh.shape, placements):
        raise UsageError(
            f"[{', '.join(map(str, placements))}] gives a rank elements of {quoted(tensor.name)} "
            "that are not one box, which DCP cannot store. Use Shard(dim) for it."
        )
    return shard_boxes(tensor.shape, mesh.shape, placements)


def _deduplicated(tensor: Tensor, boxes: Boxes, holders: Ints, load: Ints) -> tuple[Boxes, Ints]:
    """One chunk for each offset, as DCP requires, which its least loaded holder writes."""
    numel = boxes.numel
    groups: dict[tuple[int, ...], list[int]] = {}
    for row, offsets in enumerate(map(tuple, boxes.offsets.tolist())):
        groups.setdefault(offsets, []).append(row)
    rows = []
    for group in groups.values():
        row = min(group, key=lambda row: (-numel.item(row), load.item(holders.item(row))))
        load[holders[row]] += numel[row] * item_size(tensor.dtype)
        rows.append(row)
    return boxes[rows], holders[rows]
