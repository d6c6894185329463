"""The measures that a save recorded in its seal, so that a step is judged without reading it.

`scan` and `SealingWriter.verdict` take them from here, and read only the tensors that have none.
"""

from __future__ import annotations

import numpy as np

from dcp_inspect.formats.index import Index, TensorEntry
from dcp_inspect.formats.seal_file import Seal
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.soundness.measures import ShardMeasures
from dcp_inspect.values.reader import Reader

StatisticsRow = tuple[float, float, float, int, int, int]
"""One row of `seal_file.STATISTICS`, as `item()` or `tolist()` gives it."""


def shard_measures(
    statistics: StatisticsRow, box: Box, rank: int | None, file: str | None = None
) -> ShardMeasures | None:
    """None if the shard was not measured."""
    norm, max_abs, low, nan, inf, zeros = statistics
    if nan < 0:
        return None
    return ShardMeasures(*box, rank, norm, max_abs, low, nan, inf, zeros, file=file)


def recorded_shards(reader: Reader) -> dict[str, list[ShardMeasures]]:
    """By key, for the tensors of which the save measured every chunk that holds values.

    They tell what was written, and not whether the files still hold it.
    """
    seal = reader.matching_seal()
    by_row = _statistics_by_row(reader.index, seal) if seal else {}
    found = {}
    for key, tensor in reader.index.tensors.items() if by_row else ():
        shards = _shards_of(reader.index, tensor, by_row)
        if shards:
            found[key] = shards
    return found


def _shards_of(
    index: Index, tensor: TensorEntry, by_row: dict[int, StatisticsRow]
) -> list[ShardMeasures]:
    """All of them, or none."""
    shards = []
    for row, box in enumerate(tensor.chunks, tensor.first_row):
        if not all(box[1]):
            continue
        if row not in by_row:
            return []
        file = index.file_names[index.file.item(row)]
        shard = shard_measures(by_row[row], box, index.rank.item(row), file)
        if shard is None:
            return []
        shards.append(shard)
    return shards


def _statistics_by_row(index: Index, seal: Seal) -> dict[int, StatisticsRow]:
    """For the rows of the index whose items are each exactly one part of the seal."""
    by_row: dict[int, StatisticsRow] = {}
    by_file = np.argsort(index.file, kind="stable")
    bounds = np.searchsorted(index.file[by_file], np.arange(len(index.file_names) + 1))
    for number, name in enumerate(index.file_names):
        sealed = seal.files.get(name)
        if sealed is None or sealed.statistics is None or not sealed.size:
            continue
        rows = by_file[bounds[number] : bounds[number + 1]]
        starts = index.file_offset[rows]
        ends = starts + index.file_length[rows]
        parts = np.searchsorted(sealed.ends, ends).clip(max=len(sealed.ends) - 1)
        is_part = (sealed.ends[parts] == ends) & (np.append(0, sealed.ends)[parts] == starts)
        statistics = sealed.statistics[parts[is_part]].tolist()
        by_row.update(zip(rows[is_part].tolist(), statistics, strict=True))
    return by_row
