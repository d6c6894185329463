"""From a few ranks of a group to all of it, or the verdict that this cannot be done.

`choosing` forms groups whose ranks should differ only in offsets, sub-meshes and the numbers in
their keys. `derive` works those out from the group's first rank, and then holds every rank that
was run against the result.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.holdings.job import Share
from dcp_inspect.holdings.record import Holding
from dcp_inspect.live.simulation.records import Path, RankRecord
from dcp_inspect.live.simulation.tiling import places_in, tiles_like

_DIGITS = re.compile(r"(\d{1,15})")


class UnderivableError(Exception):
    """The ranks that were run differ in a way that we have no rule for."""


@dataclass(frozen=True, eq=False)
class Group:
    """Ranks that are alike. `shares` and the keys of `paths` go by position in the state dict."""

    ranks: Ints  # ascending
    example: RankRecord
    shares: Sequence[Share]
    paths: dict[int, list[Path]]  # each rank's own, for the keys that carry a number


class SubMeshes(NamedTuple):
    """All that are like one layout's mesh."""

    layouts: list[RecordedLayout]
    number: Ints  # for each rank of the job, which of them it is in, or -1
    place: Ints  # and where


class Deriver:
    def __init__(self, job: Mesh) -> None:
        self._job = job
        self._sub_meshes: dict[RecordedLayout, SubMeshes] = {}

    def sub_meshes(self, layout: RecordedLayout, rank: int) -> SubMeshes:
        """A mesh that lacks the rank which has it is no sub-mesh of a tiling, and stands alone."""
        if rank not in layout.ranks:
            return SubMeshes([layout], *places_in(layout.ranks[None], self._job.size))
        if layout not in self._sub_meshes:
            tiles = tiles_like(layout.ranks, self._job)
            tiles = layout.ranks[None] if tiles is None else tiles
            layouts = [RecordedLayout(tile, layout.dim_names, layout.placements) for tile in tiles]
            found = SubMeshes(layouts, *places_in(tiles, self._job.size))
            self._sub_meshes.update(dict.fromkeys(layouts, found))
        return self._sub_meshes[layout]

    def derive(self, ranks: Ints, records: Sequence[RankRecord], numbers: Sequence[Ints]) -> Group:
        """`records` are of some of `ranks`. `numbers` are those that a key may carry."""
        example = records[0]
        if any(_outline(record) != _outline(example) for record in records):
            raise UnderivableError
        share_of: dict[int, Share] = {}
        for holding in example.holdings:
            if id(holding) not in share_of:
                share_of[id(holding)] = self._share(ranks, holding, example.rank)
        shares = [share_of[id(holding)] for holding in example.holdings]
        for record in records:
            pairs = {
                (share, id(held)): held for share, held in zip(shares, record.holdings, strict=True)
            }
            for (share, _), holding in pairs.items():
                if not _predicts(share, record.rank, holding):
                    raise UnderivableError
        paths = {}
        for position, path in enumerate(example.paths):
            if any(record.paths[position] != path for record in records):
                seen = {record.rank: record.paths[position] for record in records}
                paths[position] = _paths_of(ranks, seen, numbers)
        return Group(ranks, example, shares, paths)

    def _share(self, ranks: Ints, holding: Holding, rank: int) -> Share:
        layout, ndim = holding.layout, len(holding.shape or ())
        if layout is None or not holding.chunks or len(ranks) == 1:
            # Every rank has the example's chunks: the whole tensor, an object, or nothing.
            own = Boxes.of(holding.chunks, ndim)
            chunks = own[np.tile(np.arange(len(own)), len(ranks))]
            return Share(
                ranks, holding, chunks, ranks.repeat(len(own)), (layout,) if layout else ()
            )
        sub_meshes = self.sub_meshes(layout, rank)
        if (sub_meshes.number[ranks] < 0).any():
            raise UnderivableError
        boxes = shard_boxes(holding.shape or (), layout.ranks.shape, layout.placements)
        layouts = tuple(sub_meshes.layouts[n] for n in np.unique(sub_meshes.number[ranks]))
        return Share(ranks, holding, boxes[sub_meshes.place[ranks]], ranks, layouts)


def _outline(record: RankRecord) -> tuple[object, ...]:
    """What the ranks of a group must have in common, besides what `_predicts` compares."""
    operations = [[one.operation for one in met] for met in record.collectives.values()]
    return len(record.paths), operations, list(record.raised.values())


def _predicts(share: Share, rank: int, holding: Holding) -> bool:
    example = share.example
    if _constant_part(holding) != _constant_part(example):
        return False
    if tuple(share.chunks[share.holders == rank]) != holding.chunks:
        return False
    return holding.layout is None or not holding.chunks or holding.layout in share.layouts


def _constant_part(holding: Holding) -> tuple[object, ...]:
    sizes = [sizes for _, sizes in holding.chunks]
    facts = holding.kind, holding.form, holding.shape, holding.dtype, holding.is_meta
    return *facts, holding.defects, sizes


def _paths_of(ranks: Ints, seen: dict[int, Path], numbers: Sequence[Ints]) -> list[Path]:
    """Each rank's path, where those that were `seen` differ only in their numbers."""
    if len({len(path) for path in seen.values()}) > 1:
        raise UnderivableError
    columns: list[Sequence[str | int]] = []
    for parts in zip(*seen.values(), strict=True):
        if len(set(parts)) == 1:
            columns.append([parts[0]] * len(ranks))
        elif all(isinstance(part, str) for part in parts):
            columns.append(_texts_of(ranks, dict(zip(seen, parts, strict=True)), numbers))
        else:
            raise UnderivableError
    return list(zip(*columns, strict=True))


def _texts_of(ranks: Ints, seen: dict[int, str], numbers: Sequence[Ints]) -> list[str]:
    # Split at a group, so every second piece is a number.
    split = [_DIGITS.split(text) for text in seen.values()]
    if len({tuple(pieces[::2]) for pieces in split}) > 1:
        raise UnderivableError
    columns = []
    for pieces in zip(*split, strict=True):
        if len(set(pieces)) == 1:
            columns.append([pieces[0]] * len(ranks))
            continue
        everywhere = _fitted(list(seen), np.array([int(piece) for piece in pieces]), numbers)
        padded = [len(piece) for piece in pieces if len(piece) > 1 and piece.startswith("0")]
        width = min(padded, default=0)
        if [str(everywhere[rank]).zfill(width) for rank in seen] != list(pieces):
            raise UnderivableError
        columns.append([str(value).zfill(width) for value in everywhere[ranks].tolist()])
    return ["".join(pieces) for pieces in zip(*columns, strict=True)]


def _fitted(ranks: list[int], values: Ints, numbers: Sequence[Ints]) -> Ints:
    """For each rank of the job, `factor * number + constant`, such that `ranks` get `values`."""
    for number in numbers:
        known = number[ranks]
        low, high = known.argmin(), known.argmax()
        if known[low] == known[high]:
            continue
        factor = (values[high] - values[low]) // (known[high] - known[low])
        everywhere: Ints = factor * (number - known[low]) + values[low]
        if (everywhere[ranks] == values).all():
            return everywhere
    raise UnderivableError
