"""The check of a state dict that was opened as a checkpoint: that of what it was made from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dcp_inspect.check.examination import Casualty, Examination, Fault, Mask
from dcp_inspect.errors import UNREADABLE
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
            hit = _keys_hit(reader, own, fault, lost, used)
            is_of_others = fault.key is not None and fault.key not in used
            if hit or (fault.severity != "error" and fault.code not in _CURED and not is_of_others):
                exam.add(_passed_on(exam, fault, source, hit))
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


def _keys_hit(reader: Reader, own: Examination, fault: Fault, lost: Mask, used: _Users) -> set[str]:
    """The edit's keys that read what this fault of a source has damaged."""
    is_in_metadata = fault.severity == "error" and fault.file in own.index.metadata_files
    if is_in_metadata and fault.file not in own.index.unreadable_files:
        return {key for of_key in used.values() for key, _ in of_key}
    casualties = [(own.casualty(row), lost[row]) for row in fault.rows.tolist()]
    casualties += [(region, True) for region in fault.regions]
    return {
        key
        for casualty, is_lost in casualties
        for key, origin in used.get(casualty.key, ())
        # A rank's own copy counts where it was asked for, whatever other copies survive.
        if is_lost or (origin.rank is not None and origin.rank == casualty.rank)
        if _reads(reader, key, own.reader, casualty)
    }


def _reads(reader: Reader, key: str, source: Reader, casualty: Casualty) -> bool:
    if casualty.offsets is None or key in reader.index.objects:
        return True
    try:
        items = reader.source(key).stored_items()
    except UNREADABLE:
        return True
    place = source.store, casualty.key, casualty.offsets
    return any((snapshot.store, item.key, item.offsets) == place for snapshot, item, _ in items)


def _passed_on(exam: Examination, fault: Fault, source: Reader, hit: set[str]) -> Fault:
    rows = np.flatnonzero(exam.holds(hit))
    what = f"In {source.store.quoted()}: {fault.what}"
    return replace(fault, what=what, key=None, rows=rows, regions=())
