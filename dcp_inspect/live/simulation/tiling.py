"""The sub-meshes of a job that are like one that a rank has.

Rank 9 of a mesh of 128×8 has the sub-mesh [8, ..., 15] along its second dimension. The other ranks'
are that one shifted, until all are covered. The same holds for a mesh of its own, as experts have.
"""

from __future__ import annotations

import numpy as np

from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import Mesh


def tiles_like(sub_mesh: Ints, job: Mesh) -> Ints | None:
    """Disjoint sub-meshes, stacked, of which `sub_mesh` is one. None if it fits no such tiling.

    Where they do not divide the job, its last ranks are in none.
    """
    if sub_mesh.min() < 0 or sub_mesh.max() >= job.size:
        return None
    # In a job whose ranks are permuted, it is the places in its mesh that are shifted.
    for rank_at in (job.ranks.ravel(), np.arange(job.size)):
        places = np.argsort(rank_at)[sub_mesh]
        pattern = places - places.min()
        starts = _starts(pattern.ravel(), job.size)
        if places.min() in starts:
            tiles: Ints = rank_at[np.add.outer(starts, pattern)]
            return tiles
    return None


def _starts(pattern: Ints, size: int) -> Ints:
    """Each tile starts at the first place that the earlier ones leave free."""
    taken = np.zeros(size, bool)
    starts = []
    for start in range(size - int(pattern.max())):
        if taken[start]:
            continue
        if taken[start + pattern].any():
            break
        taken[start + pattern] = True
        starts.append(start)
    return np.array(starts, np.int64)


def places_in(tiles: Ints, world_size: int) -> tuple[Ints, Ints]:
    """For each rank, the number of its tile and its row-major place there. Both are -1 if none."""
    flat = np.full(world_size, -1, np.int64)
    flat[tiles.ravel()] = np.arange(tiles.size)
    numbers, places = np.divmod(flat, tiles[0].size)
    return numbers, np.where(flat < 0, -1, places)
