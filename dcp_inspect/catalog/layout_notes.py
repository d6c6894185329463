"""Sentences on what is known of a layout, and on why a mesh does not explain one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from dcp_inspect.geometry.boxes import coverage
from dcp_inspect.geometry.candidates import Candidate, JobMesh, Observation
from dcp_inspect.geometry.grid import Grid
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.wording import counted, rank_list, region, shape_text

_MAX_SPELLED_RANKS = 32
_SUPPORT = {
    "declared": "These placements on the declared mesh reproduce the chunks.",
    "inferred": (
        "Only this layout reproduces the chunks, among row-major meshes of up to three "
        "dimensions. A mesh with permuted ranks could look the same."
    ),
    "ambiguous": (
        "Several layouts reproduce the chunks; the first is the plainest that agrees with the "
        "other tensors. Pass mesh= if you know the mesh."
    ),
}


def whole_note(seen: Observation, world_size: int) -> str:
    writers = seen.known_writers.tolist()
    if not writers:
        return "It is stored whole. If it was merged from shards, no trace of them is left."
    if world_size == 1:
        return "It is stored whole, by the only rank that left a file."
    if seen.every_holder_wrote:
        return (
            f"It is stored whole, by {rank_list(writers)}. In a rank-local save all holders write."
        )
    return (
        f"It is stored whole, by {rank_list(writers)}. A tensor that all ranks replicate and one "
        "that a single rank owns look alike."
    )


def candidate_note(likeliest: Candidate, evidence: str) -> Iterator[str]:
    if evidence == "recorded":
        yield "RecordingPlanner stored this layout, and it reproduces the chunks."
        return
    yield _SUPPORT[evidence]
    seen, job_size = likeliest.seen, likeliest.job.mesh.size
    if len(seen.known_writers) < len(seen.writers):
        yield "Not every chunk's writer is known, so which rank held which box is a guess."
    elif seen.every_holder_wrote or len(seen.writers) == job_size:
        yield "Which rank held which box is certain, since each wrote its own."
    else:
        yield "Only the writers are certain: a rank whose box another wrote leaves no trace."
    if likeliest.copies.size < job_size:
        yield f"It seems to live on {rank_list(likeliest.copies.ravel().tolist())} alone."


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
            f"that way on any mesh of {counted(jobs[0].mesh.size, 'rank')} that was tried."
        )
    return (
        f"Its chunks form {_described(grid)}, as a DTensor's would, but their writers follow no "
        f"row-major mesh. If its ranks were permuted, pass them as mesh={_example(seen, grid)}."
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
