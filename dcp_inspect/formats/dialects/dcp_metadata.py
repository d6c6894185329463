"""DCP: `.metadata`, or the `__N.metadata` files of a rank-local save.

This module picks the metadata files and reads them. `dcp_rows` turns their tables into rows, and
`dcp_audit` judges whether torch would take them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from dcp_inspect import limits, mention
from dcp_inspect.errors import CheckpointError, DamageError, MissingFileError, UnsupportedError
from dcp_inspect.formats import names, recorded
from dcp_inspect.formats.dialect import COPY_AGAIN, Dialect, Flaw, Review
from dcp_inspect.formats.dialects.dcp_audit import audit
from dcp_inspect.formats.dialects.dcp_rows import Rows
from dcp_inspect.formats.index import IN_SAFETENSORS, Index, Recovery
from dcp_inspect.formats.index_builder import IndexBuilder, Malformed, is_key_path
from dcp_inspect.formats.leftovers import leftovers
from dcp_inspect.formats.names import METADATA
from dcp_inspect.formats.pickle.placeholder import Placeholder, contents, field_of
from dcp_inspect.formats.pickle.runs import InDoubt, RunMachine
from dcp_inspect.formats.pickle.unpickle import BadPickle, collector_paused, loads
from dcp_inspect.formats.signatures import POINTER_BYTES, refuse_pointer
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.progress import progress
from dcp_inspect.storage.read_ahead import ExpectedRead, expecting
from dcp_inspect.storage.store import BLOCK_BYTES, FileInfo, Store, with_subfolders
from dcp_inspect.wording import byte_size, counted, quoted, rank_list, some

IS_FIRM = True
RANKS_ATTRIBUTE = "dcp_inspect_ranks"
"""Under this name `SealingWriter` records in `.metadata` how many ranks saved."""
_OTHER_METADATA_NAMES = ("metadata", "_metadata", ".metadata.txt", "metadata.txt")
# The fields that releases of torch added to the metadata, newest first.
_RELEASE_BY_FIELD = {"version": "2.9 or newer", "modules": "2.8", "storage_meta": "2.4 to 2.7"}


@dataclass(frozen=True)
class Dcp(Dialect):
    """One `.metadata` describes what all ranks wrote."""

    def describe(self, index: Index) -> str:
        if not index.metadata_files:  # it was recovered without them
            return self.title
        transforms = set[str]().union(*index.transform_sets)
        encodings = ["safetensors inside" if n == IN_SAFETENSORS else n for n in transforms]
        return ", ".join([self._heading(index), *sorted(encodings)])

    def _heading(self, index: Index) -> str:
        return "DCP"

    def writer(self, index: Index) -> str:
        if any("._shard.checkpoint." in name for name in index.classes):
            return "torch 1.13 or older (from its class paths)"
        if not any(name.startswith("torch.distributed.checkpoint.") for name in index.classes):
            return super().writer(index)
        fields = index.attributes.get("fields")
        for name, release in _RELEASE_BY_FIELD.items():
            if isinstance(fields, frozenset) and name in fields:
                return f"torch {release} (from the metadata's fields)"
        return "torch 2.0 to 2.3 (from the metadata's fields)"

    def cautions(self, index: Index) -> list[str]:
        if index.metadata_files != (METADATA,) or not _rank_files(index.listing):
            return super().cautions(index)
        return [
            "There is rank-local metadata too, so two saves went to this folder. `.metadata` is "
            "shown, as torch would use it; open `__0.metadata` for the other save.",
            *super().cautions(index),
        ]

    def review_folder(self, store: Store, index: Index) -> Review:
        rank_files = _rank_files(index.listing)
        if rank_files and METADATA in index.listing:
            return Review([_two_saves(store, index, rank_files)])
        return Review()

    def review_metadata(self, store: Store, index: Index, deep: bool) -> Review:
        return audit(store, index, deep)

    def last_written(self, index: Index) -> str | None:
        return METADATA if index.metadata_files == (METADATA,) else None

    def unfinished_save(self, index: Index, listing: Mapping[str, FileInfo]) -> str | None:
        unfinished = f"{METADATA}.tmp"
        return unfinished if unfinished in listing else None

    def shadowed_metadata(self, index: Index) -> tuple[str, list[str]] | None:
        rank_files = _rank_files(index.listing)
        if rank_files and METADATA in index.listing:
            return METADATA, rank_files
        return None

    def can_guide_recovery(self, index: Index) -> bool:
        return any(map(names.is_dcp_metadata, index.metadata_files))


@dataclass(frozen=True)
class RankLocalDcp(Dcp):
    """Each rank describes its own items, and torch shows a loading rank only those."""

    def _heading(self, index: Index) -> str:
        return f"DCP, rank-local ({counted(len(index.metadata_files), 'metadata file')} merged)"

    def source_files(self, index: Index, listing: Mapping[str, FileInfo]) -> list[str]:
        return [*index.metadata_files, *filter(names.is_rank_metadata, listing)]

    def conflict(self, key: str, files: tuple[str, ...]) -> Flaw:
        fix = (
            f"Each rank can still load its own; {mention.call('read', 'key', rank=...)} gives "
            "one. To load it on any other layout, save it under one key for each rank."
        )
        return replace(super().conflict(key, files), fix=fix, severity="warning", lost_keys=())

    def review_folder(self, store: Store, index: Index) -> Review:
        described = {names.writing_rank(name.removesuffix(".tmp")) for name in index.metadata_files}
        traces = [name for name in index.listing if name.endswith((".distcp", ".metadata.tmp"))]
        last = max(rank or 0 for rank in (*described, *map(names.writing_rank, traces)))
        absent = sorted(set(range(last + 1)) - described)
        flaws = [_ranks_undescribed(absent)] if absent else []
        what = (
            f"This is a rank-local save (use_collectives=False) of {counted(last + 1, 'rank')}. "
            "torch gives each rank only its own metadata, so on any other layout or world size a "
            "load leaves holes without a word."
        )
        fix = (
            f"{mention.call('ckpt.export', 'dest', format='dcp')} writes an ordinary checkpoint, "
            "which loads on any mesh."
        )
        flaws.append(Flaw("rank-local-save", what, fix))
        flaws += super().review_folder(store, index).flaws
        later_ranks = (
            f"whether ranks after {last} took part, which shows only if they leave a tensor "
            "unfilled"
        )
        return Review(flaws, {"later-ranks": later_ranks})

    def unused_data_files(self, index: Index, is_damaged: bool) -> list[str]:
        # They may then belong to a rank whose metadata is lost.
        return [] if is_damaged else super().unused_data_files(index, is_damaged)

    def rank_metadata(self, rank: int | None) -> str:
        return f"__{rank}.metadata"

    def read_part(self, store: Store, index: Index, source: str) -> Index:
        return read_index(store, index.listing, [source])

    def index_seen_by(self, store: Store, index: Index, rank: int) -> Index:
        source = METADATA if METADATA in index.listing else self.rank_metadata(rank)
        is_readable = source in index.listing and source not in index.unreadable_files
        if not is_readable or index.metadata_files == (source,):
            return index
        return self.read_part(store, index, source)

    def without_metadata(self) -> Dialect:
        return Dcp(**asdict(self))


DCP = Dcp("DCP", torch_reader="FileSystemReader")
RANK_LOCAL = RankLocalDcp(
    "rank-local DCP", repeats_replicas=True, deduplicated=False, torch_reader="FileSystemReader"
)


def _rank_files(listing: Mapping[str, FileInfo]) -> list[str]:
    return sorted(filter(names.is_rank_metadata, listing), key=names.natural_order)


def _ranks_undescribed(ranks: list[int]) -> Flaw:
    files = [RANK_LOCAL.rank_metadata(rank) for rank in ranks]
    what = (
        f"The metadata of {rank_list(ranks)} is absent ({some(files, 3)}), so nothing that "
        "was written there can be found, and keys that no other rank had are not even listed."
    )
    fix = "Gather every rank's files from its node. If its save failed, use another checkpoint."
    if len(ranks) > 1:
        return Flaw("rank-metadata-missing", what, fix)
    return Flaw("rank-metadata-missing", what, fix, file=files[0], rank=ranks[0])


def _two_saves(store: Store, index: Index, rank_files: list[str]) -> Flaw:
    """`.metadata` lies beside `__N.metadata`, and torch always reads the former."""
    listing = index.listing
    fits = index.metadata_files == (METADATA,) and _fits_data_files(index)
    newest_rank_file = max(listing[name].modified or 0 for name in rank_files)
    is_newer = (listing[METADATA].modified or 0) > newest_rank_file
    if fits and (is_newer or not _rank_files_fit(store, listing, rank_files)):
        what = (
            f"{some(rank_files, 3)} seem to be left from an earlier, rank-local save. The data "
            "files fit `.metadata`, which is the one that torch reads."
        )
        file = rank_files[0] if len(rank_files) == 1 else None
        return Flaw("unreferenced-files", what, "Save into an empty folder.", file=file)
    what = (
        f"A stale `.metadata` hides a rank-local save ({some(rank_files, 3)}). torch prefers it, "
        "and so reads that save's data files by an earlier save's description."
    )
    fix = f"Move `.metadata` out of the folder. To look first, open {quoted(rank_files[0])}."
    return Flaw("metadata-stale", what, fix, file=METADATA)


def _rank_files_fit(store: Store, listing: Mapping[str, FileInfo], rank_files: list[str]) -> bool:
    try:
        return _fits_data_files(read_index(store, listing, rank_files))
    except (DamageError, UnsupportedError):
        return False


def _fits_data_files(index: Index) -> bool:
    """Whether each data file ends just where its last item does."""
    ends = np.zeros(len(index.file_names) + 1, np.int64)  # the last is for rows without a file
    np.maximum.at(ends, index.file, index.file_offset + index.file_length)
    sizes = [index.listing[n].size if n in index.listing else -1 for n in index.file_names]
    return bool(sizes == ends[:-1].tolist())


def owns(name: str) -> bool:
    return names.is_dcp_data(name) or names.is_dcp_metadata(name)


def read(store: Store, files: Mapping[str, FileInfo], chosen: str | None) -> Index:
    """Pick the metadata as torch would, unless the user pointed at a rank's own."""
    rank_local = _rank_files(files)
    if METADATA in files and chosen not in rank_local:
        return read_index(store, files, [METADATA])
    if rank_local:
        return read_index(store, files, rank_local)
    error = _no_metadata(store, files)
    error.file = METADATA
    raise error


def read_unfinished(store: Store, files: Mapping[str, FileInfo]) -> Index | None:
    """For `recover`: from the save's own metadata, if all of it was written, under any name."""
    ranks = sorted({names.writing_rank(name) or 0 for name in files if name.endswith(".distcp")})
    rank_files = [RANK_LOCAL.rank_metadata(rank) for rank in ranks]
    for dialect, wanted in ((DCP, [METADATA]), (RANK_LOCAL, rank_files)):
        # A temporary file is newer than the one that it was about to replace.
        sources = [f"{name}.tmp" if f"{name}.tmp" in files else name for name in wanted]
        if not sources or not files.keys() >= set(sources):
            continue
        try:
            index = read_index(store, files, sources)
        except DamageError:
            continue
        if not index.unreadable_files:
            temporary = [name for name in sources if name.endswith(".tmp")]
            evidence = f"Recovered from the save's own {some(temporary, 3)}, written in full."
            recovery = Recovery(evidence, {}, {}) if temporary else None
            return replace(index, dialect=dialect, recovery=recovery)
    return None


def _no_metadata(store: Store, files: Mapping[str, FileInfo]) -> DamageError:
    unfinished = [name for name in files if names.is_metadata(name) and name.endswith(".tmp")]
    if unfinished:
        return MissingFileError(
            f"{store.quoted()} has only {some(unfinished)} and no `.metadata`: the save was "
            "killed in its last step, while it wrote the metadata, or is still running. Once it "
            f"has ended, {mention.call('recover', 'path')} opens it.",
            "metadata-unfinished",
        )
    data_files = counted(sum(map(names.is_data, files)), "data file")
    renamed = [name for name in _OTHER_METADATA_NAMES if name in files]
    cause = (
        f"A download seems to have renamed it to {quoted(renamed[0])}: give it its name back."
        if renamed
        else (
            "Either the save failed or is still running, since it is written last, or a copy left "
            "out hidden files (`cp dir/*` does; copy the folder itself), or it is on rank 0's own "
            f"disk. If it is gone, {mention.call('recover', 'path')} can rebuild the list of "
            "keys."
        )
    )
    found = None if renamed else leftovers(METADATA, None, files)
    if found:
        cause = f"{found.what} {found.fix}"
    return MissingFileError(
        f"{store.quoted()} has {data_files}, but `.metadata` is missing. {cause}",
        "metadata-missing",
    )


@dataclass
class _MetadataFacts:
    paths: dict[str, KeyPath] = field(default_factory=dict)
    classes: set[str] = field(default_factory=set)
    attributes: dict[str, object] = field(default_factory=dict)
    recorded: list[str] = field(default_factory=list)


def read_index(store: Store, listing: Mapping[str, FileInfo], sources: Sequence[str]) -> Index:
    """Merge the metadata files `sources`. Of several, some may be damaged."""
    builder, facts = IndexBuilder(), _MetadataFacts()
    unreadable: dict[str, DamageError] = {}
    total = sum(listing[name].size for name in sources)
    whole_files = [ExpectedRead(store, name, 0, listing[name].size) for name in sources]
    within_limit = [read for read in whole_files if read.length <= limits.METADATA_BYTES]
    with (
        collector_paused(),
        progress("Reading metadata", total) as advance,
        expecting(within_limit),
    ):
        for name in sources:
            try:
                _add_file(builder, facts, store, name, listing[name].size)
            except DamageError as error:
                error.file = name
                unreadable[name] = error
            advance(listing[name].size)
        if len(unreadable) == len(sources):
            raise unreadable[sources[0]]
        index = builder.build(
            with_subfolders(store, listing, builder.files),
            dialect=DCP if list(sources) == [METADATA] else RANK_LOCAL,
            metadata_files=tuple(sources),
            paths=facts.paths,
            recorded=_merged_records(facts.recorded),
            classes=frozenset(facts.classes),
            attributes=facts.attributes,
            unreadable_files=unreadable,
        )
    ranks = facts.attributes.get(RANKS_ATTRIBUTE)
    if type(ranks) is int and (index.world_size or 1) <= ranks <= limits.RANKS:
        return replace(index, world_size=ranks)
    return index


def _add_file(
    builder: IndexBuilder, facts: _MetadataFacts, store: Store, name: str, size: int
) -> None:
    where = store.quoted(name)
    try:
        if size > limits.METADATA_BYTES:
            raise UnsupportedError(f"it is past the limit of {byte_size(limits.METADATA_BYTES)}")
        try:
            _add_metadata(builder, facts, RunMachine(_pickle(store, name, size)), name)
        except InDoubt:  # the fast way of reading repeated records does not suit this pickle
            _add_metadata(builder, facts, RunMachine(_pickle(store, name, size), False), name)
    except BadPickle as error:
        if error.truncated:
            raise DamageError(
                f"{where} is truncated: {error}. The likely cause is a copy or a download that "
                f"was cut off, or a full disk. {COPY_AGAIN}",
                "metadata-truncated",
            ) from None
        message = f"{where} is corrupt, or is no pickle: {error}. {COPY_AGAIN}"
        raise DamageError(message, "metadata-corrupt") from None
    except Malformed as error:
        message = f"{where} is corrupt, or is not DCP metadata: {error}. {COPY_AGAIN}"
        raise DamageError(message, "metadata-corrupt") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{where} cannot be read: {error}.") from None


def _pickle(store: Store, name: str, size: int) -> bytes:
    if size > BLOCK_BYTES:
        try:  # spare the reading of a large file whose first bytes already make no sense
            loads(store.read(name, 0, POINTER_BYTES).rstrip(b"."))
        except BadPickle as error:
            if not error.truncated:
                raise
    data = store.read(name, 0, size)
    refuse_pointer(data, store.quoted(name))
    return data


def _add_metadata(
    builder: IndexBuilder, facts: _MetadataFacts, machine: RunMachine, source: str
) -> None:
    top = machine.run()
    entries = _table(field_of(top, "state_dict_metadata", 0), "table of tensors")
    storage = _table(field_of(top, "storage_data", 2), "table of storage entries")
    keys = machine.expanded(entries)
    if set(map(type, keys)) - {str}:
        raise Malformed("a key of its table of tensors is not text")
    planner_data = contents(field_of(top, "planner_data", 1))
    if type(planner_data) is not dict:
        planner_data = {}
    pairs = zip(
        machine.expanded(planner_data), machine.expanded(planner_data.values(), 1), strict=True
    )
    planner_data = {key: value for key, value in pairs if type(key) is str}
    rows = Rows(builder, machine, keys, entries)
    facts.classes |= machine.names
    rows.add(storage, source)
    facts.paths |= _paths(planner_data, rows.positions)
    facts.attributes = _attributes(top) | facts.attributes
    # torch reads storage entries by attribute, so preflight needs their class and their fields.
    record = next(iter(storage.values()), None)
    if type(record) is Placeholder:
        facts.attributes["storage_record"] = record.class_name, frozenset(map(str, record.fields))
    elif record is not None:
        facts.attributes["storage_record"] = "dict", frozenset()
    # Where torch's writer drops attributes, RecordingPlanner uses an entry of planner_data.
    entry = planner_data.get(recorded.ATTRIBUTE)
    texts = (field_of(top, recorded.ATTRIBUTE), *(entry if type(entry) is tuple else ()))
    facts.recorded += [text for text in texts if type(text) is str][:1]


def _table(value: Any, what: str) -> dict[Any, Any]:
    items = contents(value)
    if type(items) is not dict:
        raise Malformed(f"it has no {what}")
    return items


def _merged_records(texts: list[str]) -> str | None:
    if len(set(texts)) > 1:
        with suppress(CheckpointError):
            return recorded.merge(texts)
    return texts[0] if texts else None


def _paths(planner_data: dict[str, Any], keys: Mapping[str, int]) -> dict[str, KeyPath]:
    """A planner may store anything here. Keep what is a flat key's nested path."""
    pairs = planner_data.items()
    return {key: tuple(path) for key, path in pairs if key in keys and is_key_path(path)}


def _attributes(top: Any) -> dict[str, object]:
    storage_meta = field_of(top, "storage_meta", 3)
    found = {
        "version": field_of(top, "version", 4),
        "save_id": field_of(storage_meta, "save_id", 1),
    }
    attributes: dict[str, object] = {k: v for k, v in found.items() if type(v) is str}
    fields: set[str] = set()
    for record in (top, storage_meta):
        if type(record) is Placeholder:
            fields.update(name for name in record.fields if type(name) is str)
    attributes["fields"] = frozenset(fields)
    if RANKS_ATTRIBUTE in fields:
        attributes[RANKS_ATTRIBUTE] = field_of(top, RANKS_ATTRIBUTE)
    return attributes
