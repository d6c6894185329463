"""Joins the groups of ranks into one table by key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.holdings.job import JobHoldings, Share, Spread
from dcp_inspect.live.simulation.deriving import Group
from dcp_inspect.live.simulation.records import Path, RankRecord, key_of
from dcp_inspect.wording import counted


class Entry(NamedTuple):
    """Where a share of a key stands: in which group's state dict, and at which position."""

    share: Share
    group: Group
    position: int


@dataclass(frozen=True, eq=False)
class Simulation:
    holdings: JobHoldings
    entries: Mapping[str, Sequence[Entry]]  # for each share of a key's spread
    groups: Sequence[Group]
    records: Mapping[int, RankRecord]  # of the ranks that were run


def assemble(mesh: Mesh, groups: Sequence[Group], records: Mapping[int, RankRecord]) -> Simulation:
    entries: dict[Path, list[Entry]] = {}
    for group in groups:
        narrowed: dict[tuple[Share, bytes], Share] = {}
        for position, share in enumerate(group.shares):
            if position not in group.paths:
                path = group.example.paths[position]
                entries.setdefault(path, []).append(Entry(share, group, position))
                continue
            for path, ranks in _ranks_by_path(group.ranks, group.paths[position]).items():
                signature = (share, ranks.tobytes())
                if signature not in narrowed:
                    narrowed[signature] = _narrowed(share, ranks)
                entries.setdefault(path, []).append(Entry(narrowed[signature], group, position))

    by_key: dict[str, list[Entry]] = {}
    paths: dict[str, Path] = {}
    for path, found in entries.items():
        key = key_of(path)
        paths.setdefault(key, path)
        by_key.setdefault(key, []).extend(found)
    for found in by_key.values():
        found.sort(key=_first_met)
    by_key = dict(sorted(by_key.items(), key=lambda item: _first_met(item[1][0])))

    known: dict[tuple[Share, ...], Spread] = {}
    spreads = {}
    for key, found in by_key.items():
        shares = tuple(entry.share for entry in found)
        spreads[key] = known.setdefault(shares, Spread(shares))

    ties = {tuple(tie): None for record in records.values() for tie in record.ties}
    ranks_run = np.array(list(records), np.int64)
    alike = [group.ranks for group in groups]
    holdings = JobHoldings(
        mesh, spreads, paths, list(ties), ranks_run, alike, _not_run(mesh, records)
    )
    return Simulation(holdings, by_key, groups, records)


def _not_run(mesh: Mesh, records: Mapping[int, RankRecord]) -> str | None:
    if len(records) == mesh.size:
        return None
    text = (
        f"{counted(mesh.size - len(records), 'rank')} that were derived from the "
        f"{len(records):,} that were run"
    )
    for record in records.values():
        if record.uses.line:
            text += f", though {record.uses.line} asks for its rank, so that any could differ"
            break
    return f"{text} (every_rank=True runs all)"


def _first_met(entry: Entry) -> tuple[int, int]:
    return entry.share.ranks.item(0), entry.position


def _ranks_by_path(ranks: Ints, paths: list[Path]) -> dict[Path, Ints]:
    found: dict[Path, list[int]] = {}
    for rank, path in zip(ranks.tolist(), paths, strict=True):
        found.setdefault(path, []).append(rank)
    return {path: np.array(some, np.int64) for path, some in found.items()}


def _narrowed(share: Share, ranks: Ints) -> Share:
    """The part of a share that some of its ranks have."""
    rows = np.isin(share.holders, ranks)
    layouts = tuple(layout for layout in share.layouts if np.isin(ranks, layout.ranks).any())
    return Share(ranks, share.example, share.chunks[rows], share.holders[rows], layouts)
