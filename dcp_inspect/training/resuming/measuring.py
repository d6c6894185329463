"""Measure a step whose save recorded no statistics, with the work spread over the ranks.

What the ranks have loaded is measured in their memory, and not read again. The other tensors are
dealt out, and read from the files.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from dcp_inspect.compare import measuring
from dcp_inspect.compare.recorded import shard_measures
from dcp_inspect.compare.survey import survey
from dcp_inspect.findings import Finding
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Box, clip
from dcp_inspect.geometry.selection import slices
from dcp_inspect.runs.codes import CODES
from dcp_inspect.soundness.measures import ShardMeasures, TensorMeasures
from dcp_inspect.training.resuming.parts import SavedKey
from dcp_inspect.training.resuming.share import Share
from dcp_inspect.training.statistics import measure_tensors
from dcp_inspect.values.reader import Reader

Pieces = dict[int, list[ShardMeasures]]
"""By a row of the index, the pieces of that stored chunk which were measured."""


class Surveys(NamedTuple):
    """What one rank found in the tensors that it was dealt."""

    shards: dict[SavedKey, list[ShardMeasures]]
    damage: dict[SavedKey, Finding]


class Collected:
    """What the leader has heard from the ranks, by the names of the step's parts."""

    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers
        self.shards: dict[str, dict[str, list[ShardMeasures]]] = {part: {} for part in readers}
        self.damage: dict[str, list[Finding]] = {part: [] for part in readers}

    def add_loaded(self, by_rank: list[dict[str, Pieces]]) -> list[list[SavedKey]]:
        """Gives each rank its hand of the tensors that are still to be measured."""
        for part, reader in self._readers.items():
            pieces = [of_rank[part] for of_rank in by_rank if part in of_rank]
            if pieces:
                self.shards[part] = _joined(reader.index, pieces)
        return _dealt_out(self._readers, self.shards, len(by_rank))

    def add_stored(self, by_rank: list[Surveys]) -> None:
        for surveys in by_rank:
            for (part, key), shards in surveys.shards.items():
                self.shards[part][key] = shards
            for (part, _), finding in surveys.damage.items():
                self.damage[part].append(finding)


def measure_loaded(share: Share | None) -> dict[str, Pieces]:
    return {part: _loaded_pieces(share, part) for part in share.readers} if share else {}


def _loaded_pieces(share: Share, part: str) -> Pieces:
    """Cut as the chunks are stored, so that the verdict does not depend on the loading mesh."""
    index = share.readers[part].index
    places: list[tuple[int, Box]] = []
    views: list[torch.Tensor] = []
    for item in share.tensor_items(part):
        stored, loaded = index.tensors[item.storage_index.fqn], share.planner.resolve_tensor(item)
        is_cast = dtype_name(loaded.dtype) != stored.dtype  # which may round, or overflow
        if is_cast or stored.key in index.conflicts:
            continue
        if not measuring.is_judged(stored.dtype, stored.numel):
            continue
        chunks, boxes = clip(stored.chunks, item.storage_offsets, item.lengths)
        for chunk, (offsets, sizes) in zip(chunks.tolist(), boxes, strict=True):
            within = tuple(map(operator.sub, offsets, item.storage_offsets))
            places.append((stored.first_row + chunk, (offsets, sizes)))
            views.append(loaded.detach()[slices((within, sizes))])
    pieces: Pieces = {}
    for (row, box), statistics in zip(places, measure_tensors(views).tolist(), strict=True):
        measures = shard_measures(statistics, box, None)
        if measures is not None:
            pieces.setdefault(row, []).append(measures)
    return pieces


def _joined(index: Index, of_ranks: Iterable[Pieces]) -> dict[str, list[ShardMeasures]]:
    """The shards of each tensor that the ranks' pieces cover."""
    pieces: Pieces = {}
    for of_rank in of_ranks:
        for row, found in of_rank.items():
            pieces.setdefault(row, []).extend(found)
    by_row = {}
    for tensor in index.tensors.values():
        for row, (offsets, sizes) in enumerate(tensor.chunks, tensor.first_row):
            chunk = TensorMeasures(sizes, tensor.dtype, pieces.get(row, ()))
            is_covered = sum(piece.numel for piece in chunk.by_box.values()) == chunk.numel
            if is_covered and chunk.whole is not None:
                item = index.chunk_item(tensor, row - tensor.first_row)
                by_row[row] = chunk.whole._replace(offsets=offsets, rank=item.rank, file=item.file)
    return measuring.of_rows(index, by_row)


def _dealt_out(
    readers: Mapping[str, Reader], measured: Mapping[str, measuring.Shards], rank_count: int
) -> list[list[SavedKey]]:
    """For each rank, about as many bytes of the tensors that are still to be measured."""
    waiting = []
    for part, reader in readers.items():
        for key, tensor in reader.index.tensors.items():
            if key not in measured[part] and measuring.is_judged(tensor.dtype, tensor.numel):
                waiting.append((tensor.nbytes, SavedKey(part, key)))
    hands: list[list[SavedKey]] = [[] for _ in range(rank_count)]
    loads = [(0, rank) for rank in range(rank_count)]
    for nbytes, saved in sorted(waiting, key=lambda one: -one[0]):
        load, rank = loads[0]
        hands[rank].append(saved)
        heapq.heapreplace(loads, (load + nbytes, rank))
    return hands


def measure_stored(readers: Mapping[str, Reader], hand: Sequence[SavedKey]) -> Surveys:
    found = Surveys({}, {})
    for part, reader in readers.items():
        keys = [saved.key for saved in hand if saved.part == part]
        for tensor in survey(reader, keys, None, lambda tensor: tensor):
            saved = SavedKey(part, tensor.key)
            found.shards[saved] = measuring.of_survey(tensor)
            if tensor.whole.status == "damaged":
                detail = str(tensor.whole.detail)
                found.damage[saved] = CODES.finding("unreadable-values", detail, "", tensor.key)
    return found
