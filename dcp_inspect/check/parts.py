"""Saves whose index is put together from several files: rank-local ones, and safetensors."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dcp_inspect.check.files import RESTORE
from dcp_inspect.check.ledger import Casualty, Fault, Ledger
from dcp_inspect.check.messages import only
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.findings import Severity
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.wording import counted, quoted, rank_list, some


def fault_of(error: DamageError, file: str | None, regions: tuple[Casualty, ...] = ()) -> Fault:
    """The error's own message has the cause and the particular cure."""
    fix = "Run `git lfs pull` in the clone." if error.code == "lfs-pointer" else RESTORE
    return Fault(error.code, str(error), fix, file=file, regions=regions)


def check_parts(ledger: Ledger) -> None:
    index = ledger.index
    _report_unreadable(ledger)
    _report_conflicts(ledger)
    if index.dialect.metadata_per_rank:
        _check_rank_local(ledger)
    if not index.dialect.self_describing_files:
        _check_rival_metadata(ledger)
    elif any(map(names.shard_group, index.file_names)):
        ledger.not_checked.append(
            "whether the last ranks' shards are here, since safetensors shards record neither the "
            "world size nor a tensor's full shape"
        )


def _report_unreadable(ledger: Ledger) -> None:
    index = ledger.index
    keys_by_file: dict[str, list[str]] = {name: [] for name in index.unreadable_files}
    for key, name in index.lost_keys.items():
        keys_by_file.setdefault(name, []).append(key)
    for name, keys in keys_by_file.items():
        error = index.unreadable_files.get(name) or DamageError(
            f"{quoted(name)} does not hold what the index file says it does.", "item-mismatch"
        )
        if name in index.unreadable_files:
            keys += keys_of_unknown_extent(ledger, name)
        rank = names.writing_rank(name)
        regions = tuple(Casualty(key, None, None, error.code, name, rank) for key in keys)
        ledger.add(fault_of(error, name, regions))


def keys_of_unknown_extent(ledger: Ledger, lost: str) -> list[str]:
    """A tensor is as large as its shards reach, so a lost shard file may have held its end."""
    index, group = ledger.index, names.shard_group(lost)
    if group is None:
        return []
    siblings = [rows for name, rows in ledger.file_rows.items() if names.shard_group(name) == group]
    numbers = np.unique(ledger.key_of_row[np.concatenate(siblings)]).tolist() if siblings else []
    return [key for number in numbers if index.tensors[key := ledger.row_keys[number]].shape]


def _report_conflicts(ledger: Ledger) -> None:
    rank_local = ledger.index.dialect.metadata_per_rank
    fix = (
        "Each rank can still load its own; read(key, rank=) gives one. To load it on any other "
        "layout, save it under one key for each rank."
        if rank_local
        else "The folder holds files of different models or saves. Keep each in its own folder."
    )
    for key, files in ledger.index.conflicts.items():
        what = f"{some(files)} and an earlier file give {quoted(key)} different shapes or dtypes."
        regions = () if rank_local else (Casualty(key, None, None, "key-conflict"),)
        severity: Severity = "warning" if rank_local else "error"
        ledger.add(Fault("key-conflict", what, fix, severity, key, only(files), regions=regions))


def _check_rank_local(ledger: Ledger) -> None:
    described = {names.writing_rank(name) for name in ledger.index.metadata_files}
    traces = [name for name in ledger.listing if name.endswith((".distcp", ".metadata.tmp"))]
    last = max(rank or 0 for rank in (*described, *map(names.writing_rank, traces)))
    if absent := sorted(set(range(last + 1)) - described):
        files = [f"__{rank}.metadata" for rank in absent]
        what = (
            f"The metadata of {rank_list(absent)} is absent ({some(files, 3)}), so nothing that "
            "was written there can be found, and keys that no other rank had are not even listed."
        )
        fix = "Gather every rank's files from its node. If its save failed, use another checkpoint."
        ledger.add(Fault("rank-metadata-missing", what, fix, file=only(files), rank=only(absent)))
    what = (
        f"This is a rank-local save (use_collectives=False) of {counted(last + 1, 'rank')}. torch "
        "gives each rank only its own metadata, so on any other layout or world size a load "
        "leaves holes without a word."
    )
    fix = 'ckpt.export(dest, format="dcp") writes an ordinary checkpoint, which loads on any mesh.'
    ledger.add(Fault("rank-local-save", what, fix, "warning"))
    ledger.not_checked.append(
        f"whether ranks after {last} took part, which shows only if they leave a tensor unfilled"
    )


def _check_rival_metadata(ledger: Ledger) -> None:
    """`.metadata` beside `__N.metadata`: two saves, and torch always reads the former."""
    listing = ledger.listing
    rank_files = sorted(filter(names.is_rank_metadata, listing), key=names.natural_order)
    if not rank_files or names.METADATA not in listing:
        return
    fits = ledger.index.metadata_files == (names.METADATA,) and _fits(ledger.index, listing)
    written_last = (listing[names.METADATA].modified or 0) > max(
        listing[name].modified or 0 for name in rank_files
    )
    if fits and (written_last or not _rank_files_fit(ledger, rank_files)):
        what = (
            f"{some(rank_files, 3)} seem to be left from an earlier, rank-local save. The data "
            "files fit `.metadata`, which is the one that torch reads."
        )
        fix = "Save into an empty folder."
        ledger.add(Fault("unreferenced-files", what, fix, "info", file=only(rank_files)))
        return
    what = (
        f"A stale `.metadata` hides a rank-local save ({some(rank_files, 3)}). torch prefers it, "
        "and so reads that save's data files by an earlier save's description."
    )
    fix = f"Move `.metadata` out of the folder. To look first, open {quoted(rank_files[0])}."
    ledger.add(Fault("metadata-stale", what, fix, file=names.METADATA))


def _rank_files_fit(ledger: Ledger, rank_files: list[str]) -> bool:
    try:
        rival = dcp_metadata.read_index(ledger.store, ledger.listing, rank_files)
    except (DamageError, UnsupportedError):
        return False
    return _fits(rival, ledger.listing)


def _fits(index: Index, listing: Mapping[str, FileInfo]) -> bool:
    ends = np.zeros(len(index.file_names) + 1, np.int64)
    np.maximum.at(ends, index.file, index.file_offset + index.file_length)
    sizes = [listing[name].size if name in listing else -1 for name in index.file_names]
    return bool(sizes == ends[:-1].tolist())
