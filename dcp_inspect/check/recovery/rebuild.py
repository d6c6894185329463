"""An index for data files that have none, from the index of another step of the same job."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dcp_inspect.check.examination import Examination, Fault, Mask
from dcp_inspect.check.recovery.evidence import mismatch, weigh
from dcp_inspect.check.recovery.walking import DataFile
from dcp_inspect.errors import DamageError, UnsupportedError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata, read_index
from dcp_inspect.formats.index import WITHHELD, Index, Recovery
from dcp_inspect.formats.index_builder import Pool
from dcp_inspect.storage.store import FileInfo, Store, stays_inside, with_subfolders
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, some

Files = Mapping[str, FileInfo]


def own_index(store: Store, files: Files) -> Index | None:
    """From the save's own metadata, if all of that was written, under whichever name."""
    if not any(map(dcp_metadata.owns, files)):
        return read_index(store, files)
    ranks = sorted({names.writing_rank(name) or 0 for name in files if name.endswith(".distcp")})
    for dialect, wanted in (
        (dcp_metadata.DCP, [names.METADATA]),
        (dcp_metadata.RANK_LOCAL, [f"__{rank}.metadata" for rank in ranks]),
    ):
        # A temporary file is newer than the one that it was about to replace.
        sources = [f"{name}.tmp" if f"{name}.tmp" in files else name for name in wanted]
        if not sources or not files.keys() >= {*sources}:
            continue
        with suppress(DamageError):
            index = dcp_metadata.read_index(store, files, sources)
            if not index.unreadable_files:
                temporary = [name for name in sources if name.endswith(".tmp")]
                evidence = f"Recovered from the save's own {some(temporary, 3)}, written in full."
                recovery = Recovery(evidence, {}, {}) if temporary else None
                return replace(index, dialect=dialect, recovery=recovery)
    return None


def index_like(
    store: Store, files: Files, like: Reader, keep_unproven: bool | None, executor: Executor | None
) -> Index:
    before = Examination(like)
    index, found = _walked(store, files, before)
    now = Examination(Reader(store, index))
    evidence = weigh(now, before, np.flatnonzero(found), executor)

    others = f"from the others of its shape in {like.store.quoted()}"
    doubts = {
        key: f"Its values do not tell {quoted(key)} {others}."
        for key in now.keys_of(evidence.unproven)
    }
    keep = not evidence.is_order_in_doubt if keep_unproven is None else keep_unproven
    withheld = {} if keep else dict(doubts)
    for row, other in evidence.moved.items():
        key, owner = now.key(row), now.key(other)
        what = f"The bytes in the place of {quoted(key)} continue the values of {quoted(owner)}"
        withheld |= dict.fromkeys([owner, key], f"{what}: items have changed places.")
    unproven = {key: why for key, why in doubts.items() if key not in withheld}
    transforms = Pool(*index.transform_sets)
    if withheld:
        marked = np.where(now.holds(withheld) & found, transforms[(WITHHELD,)], index.transform)
        index = replace(index, transform=marked)

    named = int(before.in_blob.sum())
    sentences = (
        f"Recovered without metadata, in the order of {like.store.quoted()}: {found.sum():,} of "
        f"{counted(len(found) - named, 'item')} were found, and their kinds, shapes and dtypes "
        "line up in every file.",
        f"Safetensors blobs name {counted(named, 'other item')}." if named else "",
        f"{evidence.rivals:,} share their shape with others, and {evidence.proven:,} of those are "
        "shown by their values to be in their own places.",
        f"Unproven: {some(unproven)}." if unproven else "",
        f"Withheld: {some(withheld)}." if withheld else "",
    )
    recovery = Recovery(" ".join(filter(None, sentences)), unproven, withheld)
    return replace(index, transform_sets=tuple(transforms), recovery=recovery)


def _walked(store: Store, files: Files, before: Examination) -> tuple[Index, Mask]:
    """The older index with this save's byte ranges, and the rows whose items were found."""
    old = before.index
    if not any(map(dcp_metadata.owns, old.metadata_files)):
        raise UsageError(
            f"`like` takes a DCP save of the job, and {before.store.quoted()} is none."
        )
    files = with_subfolders(store, files, old.file_names)
    data = [name for name, info in files.items() if names.is_data(name) and info.size]
    if strange := [name for name in data if dcp_metadata.owns(name) and name not in old.listing]:
        raise mismatch(store, before.store, f"only it has {some(strange, 3)}")
    offset, length = old.file_offset.astype(np.int64), old.file_length.astype(np.int64)
    transform, transforms = old.transform.astype(np.int64), Pool(*old.transform_sets)
    found = np.zeros(len(offset), bool)
    for name, rows in before.file_rows.items():
        if name not in files or not stays_inside(name):
            continue
        file, at = DataFile(store, name, files[name].size), 0
        loose = rows[~before.in_blob[rows]]
        # Tied weights may share one item.
        places = np.split(loose, np.flatnonzero(np.diff(old.file_offset[loose])) + 1)
        for same in places if len(loose) else ():
            offset[same] = at
            if item := file.item_at(at, old.file_length.item(same[0])):
                length[same], transform[same] = item.length, transforms[item.transforms]
                found[same] = True
            elif at < file.size:
                _require_walkable(before, same.item(0))
                length[same] = max(length.item(same[0]), file.size - at + 1)
            at += length.item(same[0])
        if file.item_at(at, 0):
            raise mismatch(store, before.store, f"it has more items in {quoted(name)}")
        offset[rows[before.in_blob[rows]]] = at  # a safetensors blob names its own keys
    if not found.any() and not (data and before.in_blob.any()):
        raise DamageError(
            f"No file in {store.quoted()} begins with a whole item, so there is nothing to "
            f"recover. Use {before.store.quoted()}.",
            "file-truncated",
        )
    index = replace(
        old,
        dialect=replace(old.dialect, metadata_per_rank=False),
        file_offset=offset,
        file_length=length,
        transform=transform,
        transform_sets=tuple(transforms),
        listing=files,
        metadata_files=(),
        attributes={name: value for name, value in old.attributes.items() if name != "save_id"},
    )
    return index, found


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
    index = exam.index
    if not (recovery := index.recovery):
        return
    fix = 'torch loads it only as a copy: export(dest, format="dcp", salvage=True).'
    exam.add(Fault("recovered", recovery.evidence, fix))
    fix = "It is right if the job's state dict kept its order. If not, `exclude` this key."
    for key, why in recovery.unproven.items():
        exam.add(Fault("key-unproven", why, fix, key=key))
    fix = (
        "Give recover() a `like` that saved the same keys in the same order. With "
        "keep_unproven=True, it withholds only the keys that are seen to have moved."
    )
    for key, why in recovery.withheld.items():
        rows = index.objects[key] if key in index.objects else index.tensors[key].rows
        exam.add(Fault("key-withheld", why, fix, key=key, rows=np.arange(rows.start, rows.stop)))
    if not index.metadata_files:
        exam.not_checked["renames"] = "whether a key was renamed since the step that gave the names"
