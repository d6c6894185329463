"""An index for a killed save of `SealingWriter`, from the manifests that begin its data files.

`rebuild.own_index` calls it. Each rank has said what it was about to write, so nothing is inferred.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dcp_inspect.check.recovery.walking import DataFile
from dcp_inspect.errors import CheckpointError, DamageError, MissingFileError
from dcp_inspect.formats import names, recorded
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.index import Index, Recovery
from dcp_inspect.formats.index_builder import IndexBuilder
from dcp_inspect.formats.manifest import Manifest, PlannedItem, read_manifest
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.wording import counted


class _RankFile(NamedTuple):
    name: str
    manifest: Manifest
    items_start: int


def index_from_manifests(
    store: Store, files: Mapping[str, FileInfo], finished: Index | None
) -> Index | None:
    """Of the newest save that has manifests. None if none is newer than the `finished` one."""
    rank_files = _newest_save(store, files, finished)
    if not rank_files:
        return None
    first = rank_files[0].manifest
    paths: dict[str, KeyPath] = {}
    for file in rank_files:
        paths.update(file.manifest.paths)

    builder = IndexBuilder()
    _declare_in_saved_order(builder, rank_files, paths)
    whole = sum(_add_items(builder, store, file, files[file.name].size) for file in rank_files)
    lost_files = _lost_files(store, rank_files)
    lost_keys = {}
    if lost_files:
        lost_keys = {key: next(iter(lost_files)) for key in paths if key not in builder.kinds}

    planned = sum(len(file.manifest.items) for file in rank_files)
    evidence = (
        f"Recovered from the lists of items that {len(rank_files):,} of "
        f"{counted(first.ranks, 'rank')} stored before their data, so every key is certain. "
        f"{whole:,} of their {counted(planned, 'item')} were written in full."
    )
    if finished is not None:
        evidence += " The checkpoint that this save was to replace is still there, for open()."
    dialect = dcp_metadata.RANK_LOCAL if first.is_rank_local else dcp_metadata.DCP
    index = builder.build(
        files,
        dialect=dialect.without_metadata(),
        metadata_files=(),
        paths={key: path for key, path in paths.items() if key in builder.kinds},
        recorded=_layouts(rank_files),
        attributes={"save_id": first.save_id},
        unreadable_files=lost_files,
        lost_keys=lost_keys,
        recovery=Recovery(evidence, {}, {}),
    )
    return replace(index, world_size=first.ranks)


def _newest_save(
    store: Store, files: Mapping[str, FileInfo], finished: Index | None
) -> list[_RankFile]:
    """Its files, by rank. A later save into a folder has higher numbers in its files' names."""
    used = names.data_file_numbers(finished.file_names if finished else ())
    last_finished = max(used.values(), default=-1)
    numbers = names.data_file_numbers(files)
    newer = [name for name, number in numbers.items() if number > last_finished]

    def read(name: str) -> _RankFile | None:
        try:
            found = read_manifest(store, name)
        except DamageError:
            return None  # its rank counts as lost
        if found is None or found[0].rank != names.writing_rank(name):
            return None
        return _RankFile(name, *found)

    newest_first = sorted(newer, key=lambda name: (-numbers[name], names.writing_rank(name)))
    readable = [file for file in store.map(read, newest_first) if file is not None]
    by_rank: dict[int, _RankFile] = {}
    for file in readable:
        if file.manifest.save_id == readable[0].manifest.save_id:
            by_rank.setdefault(file.manifest.rank, file)
    return [by_rank[rank] for rank in sorted(by_rank)]


def _declare_in_saved_order(
    builder: IndexBuilder, rank_files: list[_RankFile], paths: Mapping[str, KeyPath]
) -> None:
    """A file has its objects first, and only its rank's share. `paths` is in the original order."""
    first_seen: dict[str, tuple[PlannedItem, str]] = {}
    for file in rank_files:
        for item in file.manifest.items:
            first_seen.setdefault(item.key, (item, file.name))
    for key in paths:
        if key in first_seen:
            _declare(builder, *first_seen[key])


def _declare(builder: IndexBuilder, item: PlannedItem, file: str) -> bool:
    kind = None if item.dtype is None else (item.shape, item.dtype)
    return builder.declare(item.key, kind, file)


def _add_items(builder: IndexBuilder, store: Store, file: _RankFile, size: int) -> int:
    """Returns how many are there in full. The others get places that end past the file's end."""
    data = DataFile(store, file.name, size)
    start, whole = file.items_start, 0
    # Only a file of another size than was planned has to be searched for the ends of its items.
    is_as_planned = size == start + sum(item.length or 0 for item in file.manifest.items)
    for item in file.manifest.items:
        length = item.length
        if length is None or (item.dtype is not None and not is_as_planned):
            found = data.item_at(start, length or 0)
            length = found.length if found else length
        if length is None:
            length = max(size - start, 0) + 1
        if _declare(builder, item, file.name):
            builder.add(item.key, item.box, file.name, start, length, builder.transforms[()])
        start += length
        if start <= size:
            whole += 1
    return whole


def _lost_files(store: Store, rank_files: list[_RankFile]) -> dict[str, DamageError]:
    """The files of the ranks that left no manifest."""
    present = {file.manifest.rank for file in rank_files}
    (number,) = names.data_file_numbers([rank_files[0].name]).values()
    lost: dict[str, DamageError] = {}
    for rank in range(rank_files[0].manifest.ranks):
        if rank not in present:
            name = names.data_file(rank, number)
            lost[name] = MissingFileError(
                f"{store.quoted(name)} is missing, or does not begin with this save's list of "
                f"items, so what rank {rank} was to write is lost. If that rank wrote to a disk "
                "of its own, copy the file from there.",
                "file-missing",
            )
    return lost


def _layouts(rank_files: list[_RankFile]) -> str | None:
    with suppress(CheckpointError):  # they only describe the chunks
        return recorded.merge(file.manifest.layouts for file in rank_files)
    return None
