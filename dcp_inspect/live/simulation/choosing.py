"""Which ranks to run, so that the others can be derived.

Ranks start as one group. Whatever a rank that was run shows to differ between ranks splits the
groups: a branch on the rank in `build`, or shards of different sizes. Each group has several of its
ranks run, and is derived only if they all bear the derivation out. If one does not, all ranks of
the job are run, since `build` then depends on its rank in a way that we cannot see.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.geometry.strided import fsdp_boxes, misplaced
from dcp_inspect.holdings.record import Holding
from dcp_inspect.live.simulation.deriving import Deriver, Group, UnderivableError
from dcp_inspect.live.simulation.records import RankRecord

RunRanks = Callable[[Sequence[int]], Iterable[RankRecord]]

_ALL_RUN_UP_TO = 16
_RUNS_PER_GROUP = 2
_RUNS_PER_GROUP_WITH_NUMBERED_KEYS = 5  # two to fit a number, and three to check it
_FIRST_RUNS = 8
_MAX_SHORT_AXIS = 32


def run_and_derive(
    job: Mesh, run: RunRanks, every_rank: bool
) -> tuple[list[Group], dict[int, RankRecord]]:
    """The groups, by their first rank, and the record of each rank that was run."""
    chooser = _Chooser(job, run)
    groups = None
    if not every_rank and job.size > _ALL_RUN_UP_TO:
        groups = chooser.derived_groups()
    if groups is None:
        groups = chooser.every_rank()
    return groups, dict(sorted(chooser.records.items()))


class _Chooser:
    def __init__(self, job: Mesh, run: RunRanks) -> None:
        self._job, self._run = job, run
        self._deriver = Deriver(job)
        self._random = random.Random(0)
        self.records: dict[int, RankRecord] = {}
        self._labels = np.zeros(job.size, np.int64)  # equal within a group
        self._sized: set[tuple[object, ...]] = set()
        places = np.argsort(job.ranks, axis=None)
        self._coordinates: list[Ints] = list(np.unravel_index(places, job.shape))
        self._numbers: dict[bytes, Ints] = {}
        for number in [np.arange(job.size), *self._coordinates]:
            self._numbers[number.tobytes()] = number

    def every_rank(self) -> list[Group]:
        self._run_new(range(self._job.size))
        ranks = np.arange(self._job.size)
        return [self._derive(ranks[rank : rank + 1]) for rank in ranks]

    def derived_groups(self) -> list[Group] | None:
        """None if the job cannot be derived."""
        self._learn_from(self._run_new(self._first_ranks()))
        short_axes = [c for c in self._coordinates if 0 < c.max() < _MAX_SHORT_AXIS]
        while True:
            wanted = [rank for ranks in self._groups() for rank in self._further_ranks(ranks)]
            if wanted:
                self._learn_from(self._run_new(wanted))
                continue
            try:
                return [self._derive(ranks) for ranks in self._groups()]
            except UnderivableError:
                # `build` may have learned its pipeline stage in a way that was not seen.
                telling = [c for c in short_axes if self._may_explain_keys(c)]
                if not telling:
                    return None
                self._split(telling[0])
                short_axes = [c for c in short_axes if c is not telling[0]]

    def _first_ranks(self) -> list[int]:
        """The ends of the job, and between them each coordinate of every short mesh dimension."""
        shape = self._job.shape
        count = max([_FIRST_RUNS, *(size for size in shape if size <= _MAX_SHORT_AXIS)])
        columns = []
        for size in shape:
            coordinates = self._random.sample(range(size), min(size, count))
            columns.append([coordinates[number % len(coordinates)] for number in range(count)])
        return [0, 1, self._job.size - 1, *self._job.ranks[tuple(columns)].tolist()]

    def _further_ranks(self, group: Ints) -> list[int]:
        records = self._records_among(group)
        has_numbered_keys = any(record.paths != records[0].paths for record in records)
        enough = _RUNS_PER_GROUP_WITH_NUMBERED_KEYS if has_numbered_keys else _RUNS_PER_GROUP
        others = [rank for rank in group.tolist() if rank not in self.records]
        if has_numbered_keys and group[0] == next(iter(others), None):
            return [others[0]]  # its number shows best whether numbers are padded with zeros
        return self._random.sample(others, max(0, min(enough - len(records), len(others))))

    def _may_explain_keys(self, coordinate: Ints) -> bool:
        """Whether the ranks that were run have different keys, but as many at each coordinate."""
        keys_at: dict[int, set[object]] = {}
        for rank, record in self.records.items():
            keys_at.setdefault(int(coordinate[rank]), set()).add(len(record.paths))
        if any(len(found) > 1 for found in keys_at.values()):
            return False
        return len({tuple(record.paths) for record in self.records.values()}) > 1

    def _run_new(self, ranks: Iterable[int]) -> list[RankRecord]:
        new = list(self._run(sorted(set(ranks) - self.records.keys())))
        self.records.update((record.rank, record) for record in new)
        return new

    def _learn_from(self, records: list[RankRecord]) -> None:
        for record in records:
            for branch in record.uses.branches:
                self._split(branch)
            for number in record.uses.numbers:
                self._numbers.setdefault(number.tobytes(), number)
            for holding in {id(holding): holding for holding in record.holdings}.values():
                self._split_by_sizes(holding, record.rank)

    def _split_by_sizes(self, holding: Holding, rank: int) -> None:
        """A rank with a short, empty or misplaced shard may fare differently from the others."""
        layout, shape = holding.layout, holding.shape
        if layout is None or shape is None or holding.defect("partial-placement"):
            return
        sub_meshes = self._deriver.sub_meshes(layout, rank)
        signature = (shape, sub_meshes.layouts[0], len(sub_meshes.layouts))
        if signature in self._sized:
            return
        self._sized.add(signature)
        self._split(sub_meshes.place < 0)
        if not holding.chunks:
            return
        cut = (shape, layout.ranks.shape, layout.placements)
        by_place = [*shard_boxes(*cut).sizes.T, misplaced(*cut, by_fsdp=True)]
        real_boxes = fsdp_boxes(*cut)
        if real_boxes is not None:
            by_place += list(real_boxes.sizes.T)
        for values in by_place:
            self._split(values[sub_meshes.place])

    def _split(self, values: np.ndarray) -> None:
        """Part the ranks of each group that have different values."""
        _, numbered = np.unique(values, return_inverse=True)
        _, self._labels = np.unique(self._labels * self._job.size + numbered, return_inverse=True)

    def _groups(self) -> list[Ints]:
        by_label = np.argsort(self._labels, kind="stable")
        groups = np.split(by_label, np.flatnonzero(np.diff(self._labels[by_label])) + 1)
        return sorted(groups, key=lambda ranks: int(ranks[0]))

    def _records_among(self, ranks: Ints) -> list[RankRecord]:
        return [self.records[rank] for rank in ranks.tolist() if rank in self.records]

    def _derive(self, ranks: Ints) -> Group:
        return self._deriver.derive(ranks, self._records_among(ranks), list(self._numbers.values()))
