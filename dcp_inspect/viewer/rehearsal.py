"""A save and a load of one imagined tensor, worked out from their meshes and placements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dcp_inspect.catalog.shard_map import Holders, ShardMap, default_dims, rank_grid
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import Placements, is_scattered, shard_boxes
from dcp_inspect.geometry.reads import transfers

DTYPE = "float32"


class Spread(NamedTuple):
    mesh: Mesh
    placements: Placements


class Flows(NamedTuple):
    """One row for each saving and loading rank between which bytes move."""

    saving_ranks: Ints
    loading_ranks: Ints
    needed: Ints
    read: Ints  # torch reads a stored chunk whole, however little of it is needed


@dataclass(frozen=True, eq=False)
class Rehearsal:
    saved: ShardMap
    loaded: ShardMap
    flows: Flows
    cautions: tuple[str, ...]


def rehearse(shape: Sequence[int], save: Spread, load: Spread) -> Rehearsal:
    saved, loaded = _scene("As saved", shape, save), _scene("As loaded", shape, load)
    dims = default_dims(shape, _joined(saved.boxes, loaded.boxes))
    # Replicas matter to a save only: in a load, every rank reads for itself.
    readers = loaded.holders._replace(wrote=np.ones(load.mesh.size, bool))
    moved = transfers(shape, saved.boxes, saved.writers, load.mesh, load.placements)
    needed = moved.parts.numel * item_size(DTYPE)
    flows = Flows(moved.saving_ranks, moved.loading_ranks, needed, saved.nbytes[moved.chunks])
    cautions = tuple(
        f"Under the {name} placements, some rank's elements do not form one box. torch treats "
        "them as the box that is drawn, so it may move the wrong elements."
        for name, side in (("saving", save), ("loading", load))
        if is_scattered(shape, side.mesh.shape, side.placements)
    )
    return Rehearsal(
        replace(saved, dims=dims), replace(loaded, dims=dims, holders=readers), flows, cautions
    )


def _joined(first: Boxes, second: Boxes) -> Boxes:
    return Boxes(np.vstack([first.offsets, second.offsets]), np.vstack([first.sizes, second.sizes]))


def _scene(title: str, shape: Sequence[int], side: Spread) -> ShardMap:
    """The lowest rank that holds a box writes it."""
    order = np.argsort(side.mesh.ranks.ravel())
    ranks = side.mesh.ranks.ravel()[order]
    held = shard_boxes(shape, side.mesh.shape, side.placements)[order]
    table = np.hstack([held.offsets, held.sizes])
    _, first, box_of_rank = np.unique(table, axis=0, return_index=True, return_inverse=True)
    nothing = Boxes.of([], len(shape))
    return ShardMap(
        key=title,
        shape=tuple(shape),
        dtype=DTYPE,
        evidence="declared",
        note="",
        candidate=0,
        mesh=rank_grid(side.mesh),
        placements=tuple(map(str, side.placements)),
        dims=(),
        boxes=held[first],
        rows=first,
        writers=ranks[first],
        lost=np.zeros(len(first), bool),
        holders=Holders(ranks, box_of_rank.ravel(), np.isin(np.arange(len(ranks)), first)),
        gaps=nothing,
        overlaps=nothing,
    )
