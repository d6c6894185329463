"""Which rank's file gets which chunk in a `dcp` export: as it was stored, or for a new mesh."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.export.exported_tensor import ExportedTensor
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.formats import names, recorded
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Box, Boxes, Ints, coverage
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import (
    PlacementsSpec,
    format_placements,
    is_scattered,
    resolve_placements,
    shard_boxes,
)
from dcp_inspect.holdings.job import JobHoldings, SimulatedRanks
from dcp_inspect.wording import quoted, shape_text


class Sharding(NamedTuple):
    holders: Mapping[str, tuple[Boxes, Ints]]  # by key: boxes, which may repeat, and their ranks
    layouts: Mapping[str, Sequence[recorded.RecordedLayout]]  # by key
    ranks: Sequence[int]  # that get a file, which may stay empty

    def chunks(self, tensor: ExportedTensor, load: Counter[int]) -> list[tuple[Box, int]]:
        """One chunk for each offset, as DCP requires, with the rank that writes it.

        That is the holder with the fewest bytes so far, which `load` counts.
        """
        boxes, ranks = self.holders[tensor.key]
        by_offsets: dict[tuple[int, ...], list[tuple[Box, int]]] = {}
        for box, rank in zip(boxes, ranks.tolist(), strict=True):
            by_offsets.setdefault(box[0], []).append((box, rank))

        def largest_then_least_loaded(candidate: tuple[Box, int]) -> tuple[int, int]:
            (_, sizes), rank = candidate
            return -prod(sizes), load[rank]  # an empty box may share its offsets with a full one

        chosen = []
        for candidates in by_offsets.values():
            box, rank = min(candidates, key=largest_then_least_loaded)
            load[rank] += prod(box[1]) * item_size(tensor.dtype)
            chosen.append((box, rank))
        return chosen


def sharding_of(contents: ExportContents) -> Sharding:
    mesh, placements = contents.options.mesh, contents.options.placements
    if isinstance(mesh, SimulatedRanks):
        return _for_job(contents.planned, mesh._holdings)
    if mesh is None or placements is None:
        return _as_stored(contents)
    return _for_mesh(contents.planned, Mesh.parse(mesh), placements)


def _as_stored(contents: ExportContents) -> Sharding:
    index = contents.reader.index
    ranks = {0, *np.maximum(index.file_ranks, 0).tolist()}
    for name in index.listing:
        rank = names.writing_rank(name) or 0
        if rank < (index.world_size or 0):
            ranks.add(rank)  # also one that had nothing to write
    holders = {tensor.key: _stored_holders(contents, tensor) for tensor in contents.tensors()}
    try:
        layouts = recorded.decode(index.recorded) if index.recorded else {}
    except CheckpointError:
        layouts = {}  # they only describe the chunks, and `check` reports them
    return Sharding(holders, layouts, sorted(ranks))


def _stored_holders(contents: ExportContents, tensor: ExportedTensor) -> tuple[Boxes, Ints]:
    index = contents.reader.index_for(tensor.key, contents.options.rank)
    stored = index.tensors[tensor.key]
    boxes, writers = stored.chunks, np.maximum(index.rank[stored.rows], 0)
    # Only empty chunks can be out of bounds here, and only an empty tensor can have none.
    inside = ((boxes.offsets >= 0) & (boxes.ends <= np.array(tensor.shape))).all(axis=1)
    if not inside.any():
        return Boxes.whole(tensor.shape), np.zeros(1, np.int64)
    return boxes[inside], writers[inside]


def _for_mesh(tensors: Sequence[ExportedTensor], mesh: Mesh, given: PlacementsSpec) -> Sharding:
    placements = resolve_placements(given, {t.name: t.shape for t in tensors}, mesh)
    holders, layouts = {}, {}
    for tensor in tensors:
        chosen = placements[tensor.name]
        if is_scattered(tensor.shape, mesh.shape, chosen):
            raise UsageError(
                f"[{', '.join(map(str, chosen))}] gives a rank elements of {quoted(tensor.name)} "
                "that are not one box, which DCP cannot store. Use Shard(dim) for it."
            )
        holders[tensor.key] = shard_boxes(tensor.shape, mesh.shape, chosen), mesh.ranks.ravel()
        spelled = format_placements(chosen)
        layouts[tensor.key] = [recorded.RecordedLayout(mesh.ranks, mesh.names, spelled)]
    return Sharding(holders, layouts, sorted(mesh.ranks.ravel().tolist()))


def _for_job(tensors: Sequence[ExportedTensor], job: JobHoldings) -> Sharding:
    """As the job's ranks hold each tensor. One that the job does not have is stored whole."""
    holders, layouts = {}, {}
    for tensor in tensors:
        spread = job.keys.get(tensor.name)
        if spread is None:
            holders[tensor.key] = Boxes.whole(tensor.shape), np.zeros(1, np.int64)
            continue
        if any(variant.example.shape != tensor.shape for variant in spread.variants):
            raise UsageError(
                f"{quoted(tensor.name)} is {shape_text(tensor.shape)}, which is not its shape on "
                "every rank of the simulated job. preflight(job) says what to do."
            )
        ranks, boxes = spread.held
        gaps, overlaps = coverage(boxes[boxes.distinct()], (0,) * len(tensor.shape), tensor.shape)
        if len(gaps) or len(overlaps) or len(spread.misplaced_ranks):
            raise UsageError(
                f"The simulated job's shards of {quoted(tensor.name)} do not make up the tensor, "
                "so it cannot be cut as they are. The job's findings say why."
            )
        holders[tensor.key], layouts[tensor.key] = (boxes, ranks), spread.layouts
    return Sharding(holders, layouts, range(job.world_size))
