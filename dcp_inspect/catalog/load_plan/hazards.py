"""Reasons why the real load would not go as a plan's figures suggest."""

from __future__ import annotations

import numpy as np

from dcp_inspect.catalog.load_plan.destinations import Destination
from dcp_inspect.catalog.load_plan.planning import Plan
from dcp_inspect.formats.index import IN_SAFETENSORS
from dcp_inspect.wording import rank_list, some


def hazards(plan: Plan) -> list[str]:
    return [*_of_the_job(plan), *_of_misplaced_shards(plan), *_of_the_checkpoint(plan)]


def _of_the_job(plan: Plan) -> list[str]:
    found = []
    missing, other_shape = plan.destinations.missing, plan.destinations.other_shape
    if missing:
        found.append(f"The checkpoint lacks {some(missing, 3)}, so the load would raise.")
    if other_shape:
        found.append(
            f"The job has another shape for {some(other_shape, 3)}, so the load would raise."
        )
    if found:
        found[-1] += " These figures leave such keys out. preflight(job) says what to do."
    return found


def _of_misplaced_shards(plan: Plan) -> list[str]:
    keys_of: dict[Destination, list[str]] = {}
    for key, destination in plan.destinations.by_key.items():
        if len(destination.misplaced_ranks):
            keys_of.setdefault(destination, []).append(key)
    found = []
    for destination, keys in keys_of.items():
        cure = destination.cure or (
            "A StridedShard needs later Shards of the same dimension, whose mesh sizes multiply to "
            "its split factor, and a local tensor needs the size that its placements give it."
        )
        found.append(
            f"On {rank_list(destination.misplaced_ranks)}, the shard of {some(keys, 3)} is not the "
            f"box that torch takes it for, so torch raises or silently loads wrong data. {cure}"
        )
    return found


def _of_the_checkpoint(plan: Plan) -> list[str]:
    index, found = plan.index, []
    with_gaps = [key for key, one in plan.tensors.items() if one.reads.has_gaps]
    if with_gaps:
        found.append(f"No chunk covers parts of {some(with_gaps, 3)}; torch leaves those unfilled.")
    # The last entry is for chunks that name no file.
    is_absent = np.array([*(name not in index.listing for name in index.file_names), True])
    lost = [
        key for key, one in plan.tensors.items() if is_absent[index.file[one.tensor.rows]].any()
    ]
    if lost:
        found.append(f"Data for {some(lost, 3)} is missing, so the load would fail. Run check().")
    if index.dialect.rank_metadata(0) is not None:
        found.append(
            "torch loads a rank-local checkpoint only onto the layout that saved it. These "
            "figures take the ranks' metadata as merged; export(format='dcp') can reshard it."
        )
    if any(IN_SAFETENSORS in transforms for transforms in index.transform_sets):
        found.append(
            "torch's FileSystemReader cannot read tensors that were saved with "
            "SerializationFormat.SAFETENSORS. Convert them with export(format='dcp')."
        )
    return found
