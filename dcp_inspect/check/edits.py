"""Check an edit: a state dict of lazy tensors that was opened as a checkpoint.

An edit has no files. So `run` has this check each of its sources, the checkpoints that its tensors
read from, and pass on the faults that concern it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from dcp_inspect.check.examination import Casualty, Examination, Fault, Mask
from dcp_inspect.values.lazy.unreadable import UnreadableSource
from dcp_inspect.values.reader import Origin, Reader
from dcp_inspect.wording import counted, some

_Users = dict[str, list[tuple[str, Origin]]]
"""By a source's key, the edit's keys that are made from it."""

# These are about how a folder loads with stock torch, which an edit does not go through.
_CURED = ("rank-local-save", "unreferenced-files")


def examine_edit(
    reader: Reader,
    made_from: Mapping[str, Sequence[Origin]],
    examine: Callable[[Reader], Examination],
) -> Examination:
    """A fault of a source is an error here only if the edit reads what it damaged."""
    exam = Examination(reader)
    sources = _users_by_source(made_from)
    all_sealed = True
    harmless: list[str] = []
    for source, users in sources.items():
        source.require_unchanged()
        source_exam = examine(source)
        harmless += _pass_on_faults(exam, source_exam, source, users)
        all_sealed &= "seal" in source_exam.checked
        if len(sources) == 1:
            exam.checked |= source_exam.checked
        exam.not_checked |= source_exam.not_checked
    if len(sources) > 1:
        exam.checked["sources"] = f"the {len(sources)} checkpoints that it is made from"
        if all_sealed:
            exam.checked["seal"] = "each of them against its seal"
    if harmless:
        exam.not_checked["other-faults"] = (
            f"what it does not use of its sources, which have {counted(len(harmless), 'fault')} "
            f"there ({some(dict.fromkeys(harmless))})"
        )
    unreadable: list[str] = []
    for source in sources:
        unreadable += map(source.store.join, source.index.unreadable_files)
    if unreadable:
        exam.not_checked["unlisted-keys"] = f"any keys that only {some(unreadable, 3)} would list"
    if not all(made_from.values()) or not made_from:
        exam.not_checked["in-memory"] = "the values that are in memory, which have no checksums"
    return exam


def _users_by_source(made_from: Mapping[str, Sequence[Origin]]) -> dict[Reader, _Users]:
    sources: dict[Reader, _Users] = {}
    for key, origins in made_from.items():
        for origin in origins:
            users = sources.setdefault(origin.reader, {})
            users.setdefault(origin.key, []).append((key, origin))
    return sources


def _pass_on_faults(
    exam: Examination, source_exam: Examination, source: Reader, users: _Users
) -> list[str]:
    """Returns the codes of the source's errors that do not touch the edit."""
    harmless = []
    lost = source_exam.lost()
    for fault in source_exam.faults:
        hit = _rows_hit(exam, source_exam, fault, lost, users)
        concerns_edit = fault.code not in _CURED and (fault.key is None or fault.key in users)
        if hit or (fault.severity != "error" and concerns_edit):
            exam.add(_passed_on(fault, source, hit))
        elif fault.severity == "error":
            harmless.append(fault.code)
    return harmless


def _rows_hit(
    exam: Examination, source_exam: Examination, fault: Fault, lost: Mask, users: _Users
) -> set[int]:
    """The edit's rows that read what this fault of a source has damaged."""
    hit: set[int] = set()
    index = source_exam.index
    is_in_metadata = fault.severity == "error" and fault.file in index.metadata_files
    if is_in_metadata and fault.file not in index.unreadable_files:
        for key, _ in chain.from_iterable(users.values()):
            hit.update(exam.rows_of(key).tolist())
        return hit
    casualties = [(source_exam.casualty(row), lost[row]) for row in fault.rows.tolist()]
    casualties += [(region, True) for region in fault.regions]
    by_user: dict[str, list[Casualty]] = {}
    for casualty, is_lost in casualties:
        for key, origin in users.get(casualty.key, ()):
            # A rank's own copy counts where it was asked for, whatever other copies survive.
            if is_lost or (origin.rank is not None and origin.rank == casualty.rank):
                by_user.setdefault(key, []).append(casualty)
    for key, of_key in by_user.items():
        hit.update(_rows_that_read(exam, key, source_exam.reader, of_key))
    return hit


def _rows_that_read(
    exam: Examination, key: str, source: Reader, casualties: list[Casualty]
) -> Iterator[int]:
    rows = exam.rows_of(key).tolist()
    if key in exam.index.objects or any(casualty.offsets is None for casualty in casualties):
        yield from rows
        return
    places = {(source.store, casualty.key, casualty.offsets) for casualty in casualties}
    for row, shard in zip(rows, exam.reader.shards(key), strict=True):
        read = ((s.snapshot.store, s.item.key, s.item.offsets) for s in shard.stored_items())
        if isinstance(shard, UnreadableSource) or not places.isdisjoint(read):
            yield row


def _passed_on(fault: Fault, source: Reader, hit: set[int]) -> Fault:
    what = f"In {source.store.quoted()}: {fault.what}"
    return replace(fault, what=what, key=None, rows=np.array(sorted(hit), np.int64), regions=())
