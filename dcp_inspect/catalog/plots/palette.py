"""The colour of each stored box of a tensor, which the ranks that hold it get as well.

A few boxes have their writers' colours, as in every other view. Of hundreds, nine repeating colours
say nothing. So there the hue shows the coordinate along one mesh dimension, and the shade that
along another: the picture then shows how the mesh cuts the tensor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from dcp_inspect.catalog.shard_map import ShardMap
from dcp_inspect.display.colors import RANK_COLORS, rank_color, tint
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.placements import parse_placement

MOST_RANK_COLORED = 64
_PALEST = 0.3


class Palette(NamedTuple):
    colors: list[str]  # of each box
    meaning: str | None  # None for the writers' colours


class _Cut(NamedTuple):
    """A mesh dimension that cuts the tensor."""

    name: str
    size: int
    dim: int
    coordinates: Ints  # of each box's owner


def owners(tensor: ShardMap) -> Ints:
    """Whose box each is: its writer's or, if that is unknown, its first holder's."""
    held = tensor.holders
    first_holder = np.full(len(tensor.boxes) + 1, -1, np.int64)
    first_holder[held.boxes[::-1]] = held.ranks[::-1]
    return np.where(tensor.writers >= 0, tensor.writers, first_holder[:-1])


def palette_of(tensor: ShardMap) -> Palette:
    owner = owners(tensor)
    if len(owner) <= MOST_RANK_COLORED or owner.min() < 0:
        return Palette([rank_color(rank) for rank in owner.tolist()], None)
    cuts = sorted(_cuts(tensor, owner), key=lambda cut: cut.size)
    banded = [cut for cut in cuts if _makes_bands(cut, tensor.boxes)]
    if len(cuts) > 1 and banded and banded[0].size <= len(RANK_COLORS):
        hue = banded[0]
        shade = next(cut for cut in reversed(cuts) if cut is not hue)
        strengths = 1 - (1 - _PALEST) * shade.coordinates / (shade.size - 1)
        pairs = zip(hue.coordinates.tolist(), strengths.tolist(), strict=True)
        colors = [tint(RANK_COLORS[number], strength) for number, strength in pairs]
        return Palette(colors, f"A colour for each {hue.name}, paler as {shade.name} grows.")
    name, along = (banded[-1].name, banded[-1].coordinates) if banded else ("the rank", owner)
    colors = [to_hex(color) for color in colormaps["viridis"](along / max(along.max(), 1))]
    return Palette(colors, f"From purple to yellow as {name} grows.")


def _cuts(tensor: ShardMap, owner: Ints) -> list[_Cut]:
    mesh = tensor.mesh.mesh
    if mesh is None or not np.isin(owner, mesh.ranks).all():
        return []
    ranks = mesh.ranks.ravel()
    by_rank = np.argsort(ranks)
    places = by_rank[np.searchsorted(ranks, owner, sorter=by_rank)]
    cuts = []
    for axis, coordinates in enumerate(np.unravel_index(places, mesh.shape)):
        spelled = tensor.placements[axis]
        dim = None if spelled is None else parse_placement(spelled).dim
        if dim is not None and mesh.shape[axis] > 1:
            cuts.append(_Cut(tensor.mesh.axis_names[axis], mesh.shape[axis], dim, coordinates))
    return cuts


def _makes_bands(cut: _Cut, boxes: Boxes) -> bool:
    """Whether each coordinate's boxes lie together, and not between those of the others."""
    has_elements = boxes.numel > 0
    order = np.argsort(boxes.offsets[has_elements, cut.dim], kind="stable")
    return bool((np.diff(cut.coordinates[has_elements][order]) >= 0).all())
