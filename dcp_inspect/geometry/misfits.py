"""Why no mesh, or not a given one, explains a tensor's chunks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from dcp_inspect.geometry.boxes import coverage
from dcp_inspect.geometry.candidates import JobMesh, Observation
from dcp_inspect.geometry.grid import Grid
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.wording import counted, region, shape_text

_MAX_SPELLED_RANKS = 32


def why_irregular(seen: Observation, jobs: Sequence[JobMesh]) -> str:
    """For a tensor that fits none of `jobs`, which are all the row-major meshes."""
    grid = seen.grid
    if grid is None or not seen.could_be_dtensor:
        return _why_no_dtensor(seen)
    if grid.is_whole:
        return "It is stored whole, by ranks that form no slice of a mesh."
    if not any(grid.arrangements(job.shape) for job in jobs):
        return (
            f"Its chunks form {_described(grid)}, but DTensor does not cut a tensor of this shape "
            f"so on {counted(jobs[0].mesh.size, 'rank')}, as far as the meshes searched go."
        )
    return (
        f"Its chunks form {_described(grid)}, as a DTensor's would, but their writers follow no "
        f"row-major mesh. If the mesh's ranks were permuted, pass them as mesh={_example(seen, grid)}."
    )


def why_not_on(seen: Observation, job: JobMesh) -> str:
    """For a tensor that does not fit one mesh. The text continues a sentence."""
    if seen.grid is None or not seen.could_be_dtensor:
        return "it is not laid out as a DTensor"
    for arrangement in seen.grid.arrangements(job.shape)[:1]:
        boxes = shard_boxes(seen.shape, job.shape, arrangement.placements)
        held, written = boxes[job.positions(seen.known_writers)], seen.chunks[seen.known]
        moved = (held.offsets != written.offsets) & (held.sizes > 0)
        for row in np.flatnonzero((moved | (held.sizes != written.sizes)).any(axis=1))[:1]:
            return (
                f"[{', '.join(map(str, arrangement.placements))}] gives the right chunks, but rank "
                f"{seen.known_writers[row]} wrote {region(*written.box(row))} and would hold "
                f"{region(*held.box(row))}; the order of the dimensions or of the ranks may differ"
            )
    return (
        f"its chunks form {_described(seen.grid)}, and no placements on that mesh cut the shape "
        f"{seen.shape} at the same offsets"
    )


def _why_no_dtensor(seen: Observation) -> str:
    if len(seen.chunks) == 0:
        return "It has no chunks."
    if seen.grid is not None:
        counts = np.bincount(seen.known_writers)
        return (
            f"Its chunks form {_described(seen.grid)}, but rank {counts.argmax()} wrote "
            f"{counts.max()} of them, and placements give each rank one. LocalShardsWrapper, "
            "ShardedTensor and Megatron's stacked layers are saved like this."
        )
    if not _tiles(seen):
        return "Its chunks leave gaps, overlap or pass its bounds; check() says where."
    return (
        "Its chunks cover it but form no grid, which a ShardedTensor allows and DTensor does not."
    )


def _tiles(seen: Observation) -> bool:
    chunks = seen.chunks
    if chunks.ndim != len(seen.shape):
        return False
    if (chunks.offsets < 0).any() or (chunks.sizes < 0).any() or (chunks.ends > seen.shape).any():
        return False
    distinct = chunks[chunks.distinct()] if seen.every_holder_wrote else chunks
    return not any(map(len, coverage(distinct, [0] * chunks.ndim, seen.shape)))


def _described(grid: Grid) -> str:
    return (
        f"a {shape_text(grid.shape)} grid"
        if len(grid.shape) > 1
        else counted(prod(grid.shape), "piece")
    )


def _example(seen: Observation, grid: Grid) -> str:
    """The writers in the order of the grid, where they can be the whole of a small mesh."""
    count = len(seen.writers)
    complete = count == prod(grid.shape) and sorted(seen.writers.tolist()) == list(range(count))
    if not complete or count > _MAX_SPELLED_RANKS:
        return "[[...], [...]]"
    order = np.lexsort(seen.chunks.offsets.T[::-1])
    return f"{seen.writers[order].reshape([n for n in grid.shape if n > 1]).tolist()} or the like"
