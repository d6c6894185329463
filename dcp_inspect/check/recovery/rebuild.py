"""An index for data files that have none.

`di.recover` tries `own_index`, and then `index_like` with another step of the same job.
"""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dcp_inspect import mention
from dcp_inspect.check.examination import Examination, Fault, Mask
from dcp_inspect.check.recovery.evidence import Evidence, mismatch, weigh
from dcp_inspect.check.recovery.manifests import index_from_manifests
from dcp_inspect.check.recovery.walking import DataFile
from dcp_inspect.check.suspicions import suspect_killed_overwrite
from dcp_inspect.errors import DamageError, UnsupportedError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata, read_index
from dcp_inspect.formats.index import MOVED, UNPROVEN, Index, Recovery, advice_on_unproven
from dcp_inspect.formats.index_builder import Pool
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.store import FileInfo, Store, stays_inside, with_subfolders
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, some

Files = Mapping[str, FileInfo]


def own_index(store: Store, files: Files) -> Index | None:
    """From what the save itself wrote: all of its metadata under any name, or its manifests."""
    index: Index | None
    if any(map(dcp_metadata.owns, files)):
        described = dcp_metadata.read_unfinished(store, files)
        index = index_from_manifests(store, files, described) or described
    else:
        index = read_index(store, files)
    if index is not None and index.recovery is None:
        _refuse_a_mix(store, index)
    return index


def _refuse_a_mix(store: Store, index: Index) -> None:
    """A save that is killed over an older one leaves that one's metadata, and files of both."""
    exam = Examination(Reader(store, index))
    suspect_killed_overwrite(exam)
    if exam.faults:
        fault = exam.faults[0]
        raise DamageError(
            f"{store.quoted()} seems to mix two saves, and neither can be recovered whole. "
            f"{fault.what} Use another step. If you know that the files are from one save, they "
            f"need no recovery: {mention.call('check')} and {mention.call('export')} take them as "
            "they are.",
            fault.code,
        )


def index_like(
    store: Store, files: Files, like: Reader, keep_unproven: bool, executor: Executor | None
) -> Index:
    """The index of `like` with this save's byte ranges. Items that may be wrong do not read."""
    before = Examination(like)
    index, found = _walked(store, files, before)
    now = Examination(Reader(store, index))
    evidence = weigh(now, before, found, executor)

    moved = {}
    for row, other in evidence.moved.items():
        key, owner = now.key(row), now.key(other)
        moved[key] = moved[owner] = (
            f"The bytes in the place of {quoted(key)} continue the values of {quoted(owner)}: "
            "items have changed places."
        )
    unproven = {}
    for key in now.keys_of(evidence.unproven):
        if key not in moved:
            unproven[key] = (
                f"Nothing proves that the item in the place of {quoted(key)} is still that key's, "
                f"as it was in {like.store.quoted()}."
            )

    transforms = Pool(*index.transform_sets)
    transform = index.transform.copy()
    if moved:
        transform[now.holds(moved) & found] = transforms[(MOVED,)]
    if unproven and not keep_unproven:
        transform[now.holds(unproven) & found] = transforms[(UNPROVEN,)]
    summary = _summary(before, found, evidence)
    if unproven:
        summary += f" Unproven, and {'kept' if keep_unproven else 'withheld'}: {some(unproven)}."
    if moved:
        summary += f" Moved, and withheld: {some(moved)}."
    recovery = Recovery(summary, unproven, moved, keep_unproven)
    return replace(index, transform=transform, transform_sets=tuple(transforms), recovery=recovery)


def _summary(before: Examination, found: Mask, evidence: Evidence) -> str:
    named = int(before.in_blob.sum())
    recognised = sum(place.recognised for place in evidence.places.values())
    inferred = sum(place.proven for place in evidence.places.values()) - recognised
    summary = (
        f"Recovered without metadata, in the order of {before.store.quoted()}: {found.sum():,} of "
        f"{counted(len(found) - named, 'item')} were found, and their kinds, shapes and dtypes "
        f"line up in every file. Their values prove the keys of {recognised:,}, and the items "
        f"around them those of {inferred:,} more."
    )
    if named:
        summary += f" Safetensors blobs name {counted(named, 'other item')}."
    return summary


def _walked(store: Store, files: Files, before: Examination) -> tuple[Index, Mask]:
    """The older index with this save's byte ranges, and the rows whose items were found."""
    old = before.index
    if not old.dialect.can_guide_recovery(old):
        raise UsageError(
            f"{mention.parameter('like')} takes a DCP save of the job, and "
            f"{before.store.quoted()} is none."
        )
    files = with_subfolders(store, files, old.file_names)
    data = [name for name, info in files.items() if names.is_data(name) and info.size]
    unknown = [name for name in data if names.is_dcp_data(name) and name not in old.listing]
    if unknown:
        raise mismatch(store, before.store, f"only it has {some(unknown, 3)}")
    offset, length = old.file_offset.astype(np.int64), old.file_length.astype(np.int64)
    transform, transforms = old.transform.astype(np.int64), Pool(*old.transform_sets)
    found = np.zeros(len(offset), bool)
    for name, rows in before.file_rows.items():
        if name not in files or not stays_inside(name):
            continue
        file = DataFile(store, name, files[name].size)
        position = 0
        for place in _places(old, rows[~before.in_blob[rows]]):
            first = place.item(0)
            offset[place] = position
            item = file.item_at(position, old.file_length.item(first))
            if item:
                length[place], transform[place] = item.length, transforms[item.transforms]
                found[place] = True
            elif position < file.size:
                _require_walkable(before, first)
                # It reaches past the end of the file, so that a check finds it cut.
                length[place] = max(length.item(first), file.size - position + 1)
            position += length.item(first)
        if file.item_at(position, 0):
            raise mismatch(store, before.store, f"it has more items in {quoted(name)}")
        offset[rows[before.in_blob[rows]]] = position  # a safetensors blob names its own keys
    if not found.any() and not (data and before.in_blob.any()):
        raise DamageError(
            f"No file in {store.quoted()} begins with a whole item, so there is nothing to "
            f"recover. Use {before.store.quoted()}.",
            "file-truncated",
        )
    index = replace(
        old,
        dialect=old.dialect.without_metadata(),
        file_offset=offset,
        file_length=length,
        transform=transform,
        transform_sets=tuple(transforms),
        listing=files,
        metadata_files=(),
        attributes={name: value for name, value in old.attributes.items() if name != "save_id"},
    )
    return index, found


def _places(index: Index, rows: Ints) -> list[Ints]:
    """A file's rows, split by the item that they refer to. Tied weights may share one."""
    if not len(rows):
        return []
    return np.split(rows, np.flatnonzero(np.diff(index.file_offset[rows])) + 1)


def _require_walkable(before: Examination, row: int) -> None:
    """An item whose end cannot be found is cut, unless it never had an end that can be found."""
    item = before.item(row)
    if item.file and not before.index.lost_rows(np.array([row])).any():
        file = DataFile(before.store, item.file, before.listing[item.file].size)
        if file.item_at(item.file_offset, item.file_length) is None:
            raise UnsupportedError(
                f"{quoted(item.key)} in {before.store.quoted()} is neither a torch.save archive "
                "nor a zstd frame, and only the ends of those can be found without metadata."
            )


def report_recovery(exam: Examination) -> None:
    """Add what `recover` concluded to the findings of a check."""
    index = exam.index
    recovery = index.recovery
    if not recovery:
        return
    fix = (
        "torch loads it only as a copy: "
        f"{mention.call('export', 'dest', format='dcp', salvage=True)}."
    )
    exam.add(Fault("recovered", recovery.evidence, fix))
    for key, why in recovery.unproven.items():
        if recovery.keeps_unproven:
            fix = (
                "It is right if the code did not change between the two saves. Otherwise, leave "
                f"it out with {mention.parameter('exclude', of='export')}."
            )
            exam.add(Fault("key-unproven", why, fix, key=key))
        else:
            fix = advice_on_unproven()
            exam.add(Fault("key-withheld", why, fix, key=key, rows=exam.rows_of(key)))
    fix = (
        f"Give {mention.call('recover')} a {mention.parameter('like')} that saved the same keys "
        "in the same order."
    )
    for key, why in recovery.moved.items():
        exam.add(Fault("key-withheld", why, fix, key=key, rows=exam.rows_of(key)))
    if not index.metadata_files:
        exam.not_checked["renames"] = "whether a key was renamed since the step that gave the names"
