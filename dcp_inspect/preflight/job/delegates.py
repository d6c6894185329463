"""Which simulated ranks are judged, and how one of them stands for others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.holdings.job import JobHoldings, Spread
from dcp_inspect.holdings.record import Holding
from dcp_inspect.keys.optimizer_keys import is_of_optimizer
from dcp_inspect.preflight.target.record import Target


@dataclass(frozen=True)
class Delegation:
    """What each judged rank must know of the job. It is small, since it is sent to them."""

    job_keys: frozenset[str]
    extra_entries: Mapping[int, Mapping[str, Holding]]
    """For each judged rank, the keys that only the others of its group have, such as `rng.17`."""
    widens: bool
    """False where ranks see different files, so that each answers only for its own boxes."""

    def widened(self, target: Target) -> Target:
        """The target with its group's keys, and with each tensor whole.

        The ranks of a job read all of a tensor between them, so a hole or a lost file anywhere in
        it fails the load.
        """
        extra = self.extra_entries[target.rank]
        entries, old_entries = dict(target.entries), dict(target.old_entries)
        for flattening in (entries, old_entries):
            flattening.update(extra)
            for key, entry in flattening.items():
                if self.widens and entry.shape is not None and not _is_partly_tied(key, target):
                    flattening[key] = entry._replace(
                        chunks=(((0,) * len(entry.shape), entry.shape),)
                    )
        return replace(target, entries=entries, old_entries=old_entries, job_keys=self.job_keys)


def _is_partly_tied(key: str, target: Target) -> bool:
    """Different views of one memory are tried out in their local shapes."""
    if key not in target.tie_of:
        return False
    return len({target.views[other] for other in target.ties[target.tie_of[key]]}) > 1


def delegate(job: JobHoldings, each_rank: bool) -> tuple[dict[int, Ints], Delegation]:
    """The ranks that each judged rank stands for, and what it is told."""
    groups = [np.array([rank]) for rank in range(job.world_size)] if each_rank else job.groups
    groups = _parted_by_optimizer_keys(job, list(groups))
    group_of = np.zeros(job.world_size, np.int64)
    for ranks in groups:
        group_of[ranks] = ranks[0]

    extra: dict[int, dict[str, Holding]] = {int(ranks[0]): {} for ranks in groups}
    lacking: dict[Spread, list[tuple[int, Holding]]] = {}
    for key, spread in job.keys.items():
        if spread not in lacking:
            lacking[spread] = []
            for share in spread.shares:
                judged = np.setdiff1d(group_of[share.ranks], spread.ranks)
                lacking[spread] += [(rank, share.example) for rank in judged.tolist()]
        for rank, example in lacking[spread]:
            extra[rank][key] = example._replace(path=job.paths[key])
    stands_for = {int(ranks[0]): ranks for ranks in groups}
    return stands_for, Delegation(frozenset(job.keys), extra, widens=not each_rank)


def _parted_by_optimizer_keys(job: JobHoldings, groups: list[Ints]) -> list[Ints]:
    """Optimizer state is judged with the live optimizer, so its own rank must be the judge."""
    labels = np.zeros(job.world_size, np.int64)
    for number, ranks in enumerate(groups):
        labels[ranks] = number
    for spread in {spread: None for key, spread in job.keys.items() if is_of_optimizer(key)}:
        labels *= 2
        labels[spread.ranks] += 1
        _, labels = np.unique(labels, return_inverse=True)
    parts = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    return sorted(parts, key=lambda ranks: int(ranks[0]))
