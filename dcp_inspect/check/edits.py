"""The check of a state dict that was opened as a checkpoint: that of what it was made from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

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
    users: dict[Reader, _Users] = {}
    for key, origins in made_from.items():
        for origin in origins:
            users.setdefault(origin.reader, {}).setdefault(origin.key, []).append((key, origin))
    all_sealed, harmless = True, []
    for source, used in users.items():
        source.require_unchanged()
        own = examine(source)
        lost = own.lost()
        for fault in own.faults:
            hit = _rows_hit(reader, own, fault, lost, used)
            is_of_others = fault.key is not None and fault.key not in used
            if hit or (fault.severity != "error" and fault.code not in _CURED and not is_of_others):
                exam.add(_passed_on(fault, source, hit))
            elif fault.severity == "error":
                harmless.append(fault.code)
        all_sealed &= "seal" in own.checked
        exam.checked |= own.checked if len(users) == 1 else {}
        exam.not_checked |= own.not_checked
    if len(users) > 1:
        exam.checked["sources"] = f"the {len(users)} checkpoints that it is made from"
        exam.checked |= {"seal": "each of them against its seal"} if all_sealed else {}
    if harmless:
        exam.not_checked["other-faults"] = (
            f"what it does not use of its sources, which have {counted(len(harmless), 'fault')} "
            f"there ({some(dict.fromkeys(harmless))})"
        )
    if unlisted := [one.store.join(name) for one in users for name in one.index.unreadable_files]:
        exam.not_checked["unlisted-keys"] = f"any keys that only {some(unlisted, 3)} would list"
    if not all(made_from.values()) or not made_from:
        exam.not_checked["in-memory"] = "the values that are in memory, which have no checksums"
    return exam


def _rows_hit(reader: Reader, own: Examination, fault: Fault, lost: Mask, used: _Users) -> set[int]:
    """The edit's rows that read what this fault of a source has damaged."""
    is_in_metadata = fault.severity == "error" and fault.file in own.index.metadata_files
    if is_in_metadata and fault.file not in own.index.unreadable_files:
        keys = {key for of_key in used.values() for key, _ in of_key}
        return {row for key in keys for row in _rows(reader, key)}
    casualties = [(own.casualty(row), lost[row]) for row in fault.rows.tolist()]
    casualties += [(region, True) for region in fault.regions]
    met: dict[str, list[Casualty]] = {}
    for casualty, is_lost in casualties:
        for key, origin in used.get(casualty.key, ()):
            # A rank's own copy counts where it was asked for, whatever other copies survive.
            if is_lost or (origin.rank is not None and origin.rank == casualty.rank):
                met.setdefault(key, []).append(casualty)
    return {row for key in met for row in _reading(reader, key, own.reader, met[key])}


def _rows(reader: Reader, key: str) -> Sequence[int]:
    tensor = reader.index.tensors.get(key)
    return range(len(reader.index.file))[tensor.rows] if tensor else reader.index.objects[key]


def _reading(reader: Reader, key: str, source: Reader, casualties: list[Casualty]) -> Iterator[int]:
    if key in reader.index.objects or any(one.offsets is None for one in casualties):
        yield from _rows(reader, key)
        return
    places = {(source.store, one.key, one.offsets) for one in casualties}
    for row, shard in zip(_rows(reader, key), reader.shards(key), strict=True):
        read = ((s.snapshot.store, s.item.key, s.item.offsets) for s in shard.stored_items())
        if isinstance(shard, UnreadableSource) or not places.isdisjoint(read):
            yield row


def _passed_on(fault: Fault, source: Reader, hit: set[int]) -> Fault:
    what = f"In {source.store.quoted()}: {fault.what}"
    return replace(fault, what=what, key=None, rows=np.array(sorted(hit), np.int64), regions=())
