"""How the tensors of a live state dict lie over the ranks, for the index of `open(state)`.

One rank can tell that without communicating: a DTensor's placements give every rank's box, and a
ShardedTensor lists its shards.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.holdings.record import DefectCode, Holding, Holdings
from dcp_inspect.holdings.torch_private import ShardedTensor
from dcp_inspect.wording import quoted

_MAX_REMARKS = 5
_REMARKED_DEFECTS: tuple[DefectCode, ...] = (
    "nested-stateful",
    "partial-placement",
    "strided-shard",
    "local-shape",
    "bad-chunks",
)


def is_distributed(holdings: Holdings) -> bool:
    return any(holding.kind in ("dtensor", "chunked") for holding in holdings.entries.values())


def has_boxes_everywhere(holding: Holding) -> bool:
    """Whether its layout gives each rank of its mesh a box. A Partial placement does not."""
    if holding.layout is None:
        return False
    return all("Partial" not in placement for placement in holding.layout.placements)


def held_chunks(holding: Holding, tensor: Any, rank: int, load: Ints) -> tuple[Boxes, Ints]:
    """Each different chunk, and a rank that holds it: of several, the one with the least `load`."""
    shape = holding.shape or ()
    if holding.layout is not None and has_boxes_everywhere(holding):
        layout = holding.layout
        boxes = shard_boxes(shape, layout.ranks.shape, layout.placements)
        by_load = np.argsort(load[layout.ranks.ravel()], kind="stable")
        chosen = by_load[boxes[by_load].distinct()]
        return boxes[chosen], layout.ranks.ravel()[chosen]
    if isinstance(tensor, ShardedTensor):
        shards: Any = tensor.metadata().shards_metadata
        boxes = Boxes.of([(one.shard_offsets, one.shard_sizes) for one in shards], len(shape))
        return boxes, np.array([one.placement.rank() or 0 for one in shards], np.int64)
    boxes = (
        Boxes.of(holding.chunks, len(shape)) if holding.kind == "chunked" else Boxes.whole(shape)
    )
    return boxes, np.full(len(boxes), rank, np.int64)


def remarks_on(holdings: Holdings) -> tuple[str, ...]:
    """What a reader of the summary must know about this view of the state."""
    remarks: list[str] = []
    for key, holding in holdings.entries.items():
        defect = holding.defect(*_REMARKED_DEFECTS)
        if defect and len(remarks) < _MAX_REMARKS:
            remarks.append(
                f"{quoted(key)} {defect.detail}, so a save would not store it as you expect. "
                f"check_state reports this as {defect.code}."
            )
    if is_distributed(holdings):
        remarks.append(
            f"This is the state dict of rank {holdings.rank}. The keys, sub-meshes and chunks that "
            "only other ranks know of are not shown, and a save may choose other writers."
        )
    return tuple(remarks)
