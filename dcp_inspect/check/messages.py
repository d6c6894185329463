"""Turn faults into findings: group the repeats, and say what is lost and what is left."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from dcp_inspect.check.ledger import Casualty, Fault, Ledger, Mask
from dcp_inspect.findings import Finding
from dcp_inspect.formats.names import writing_rank
from dcp_inspect.wording import counted, quoted, rank_list, region, some

SEPARATE_FINDINGS = 16
"""More faults of one code than this become one finding."""

NAMED_CASUALTIES = 8
T = TypeVar("T")


def only(things: Collection[T]) -> T | None:
    """The one thing that a finding is about, if there is just one."""
    return next(iter(things)) if len(things) == 1 else None


def file_name(name: str) -> str:
    rank = writing_rank(name)
    return quoted(name) + ("" if rank is None else f" (rank {rank})")


def place(key: str, offsets: tuple[int, ...] | None, sizes: tuple[int, ...] | None) -> str:
    return quoted(key) + (f" {region(offsets, sizes)}" if offsets and sizes else "")


def findings(ledger: Ledger) -> tuple[Finding, ...]:
    lost = ledger.lost()
    keys = len(ledger.index.keys) + len(ledger.index.lost_keys)
    intact = len(ledger.intact_keys())
    remains = f"{intact:,} of {counted(keys, 'key')} {'is' if intact == 1 else 'are'} still whole."
    return tuple(_finding(ledger, fault, lost, remains) for fault in _grouped(ledger.faults))


def _grouped(faults: list[Fault]) -> Iterator[Fault]:
    by_code: dict[tuple[str, str], list[Fault]] = {}
    for fault in faults:
        by_code.setdefault((fault.code, fault.severity), []).append(fault)
    for alike in by_code.values():
        yield from alike if len(alike) <= SEPARATE_FINDINGS else [_merged(alike)]


def _merged(faults: list[Fault]) -> Fault:
    files = dict.fromkeys(fault.file for fault in faults if fault.file)
    ranks = {rank for rank in map(writing_rank, files) if rank is not None}
    keys = dict.fromkeys(fault.key for fault in faults if fault.key)
    where = some(files or keys, 3) + (f", of {rank_list(ranks)}" if ranks else "")
    return replace(
        faults[0],
        what=f"{len(faults):,} faults of this kind, in {where}. The first: {faults[0].what}",
        key=only(keys) if all(fault.key for fault in faults) else None,
        file=only(files),
        rank=None,
        rows=np.concatenate([fault.rows for fault in faults]),
        regions=tuple(chain.from_iterable(fault.regions for fault in faults)),
    )


def _finding(ledger: Ledger, fault: Fault, lost: Mask, remains: str) -> Finding:
    rows = np.sort(fault.rows[lost[fault.rows]])
    count = len(rows) + len(fault.regions)
    casualties = chain(map(ledger.casualty, rows[:NAMED_CASUALTIES].tolist()), fault.regions)
    named = list(islice(casualties, NAMED_CASUALTIES))
    sentences = [fault.what]
    if count and not (count == 1 and place(*named[0][:3]) in fault.what):
        sentences.append(_losses(named, count))
    if copied := int((~lost[fault.rows] & ~ledger.is_empty[fault.rows]).sum()):
        sentences.append(f"Another file has a copy of {counted(copied, 'affected item')}.")
    if count or len(fault.rows):
        sentences.append(remains)
    keys = {ledger.row_keys[key] for key in np.unique(ledger.key_of_row[rows])[:2].tolist()}
    keys |= {casualty.key for casualty in fault.regions}
    key = fault.key or only(keys)
    rank = writing_rank(fault.file) if fault.rank is None and fault.file else fault.rank
    return Finding(
        fault.severity, fault.code, " ".join(sentences), fault.fix, key, fault.file, rank
    )


def _losses(named: list[Casualty], count: int) -> str:
    listed = ", ".join(place(*casualty[:3]) for casualty in named)
    more = (
        f" and {count - len(named):,} more, listed in the report's `casualties`"
        if count > len(named)
        else ""
    )
    return f"Lost: {listed}{more}."
