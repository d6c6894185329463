"""Read a Hugging Face-style folder of safetensors files into the index.

There is no global metadata: a tensor is taken to be as large as its chunks reach.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, MissingFileError, UnsupportedError, UsageError
from dcp_inspect.formats import dtypes, names
from dcp_inspect.formats.dialect import RESTORE_FILE, Flaw, Review, SelfDescribing
from dcp_inspect.formats.dialects.absent_ranks import compare_with_config
from dcp_inspect.formats.index import RAW, Index, Storage, TensorEntry
from dcp_inspect.formats.index_builder import (
    BAD_JSON,
    IndexBuilder,
    Malformed,
    dimensions,
    shape_of,
    whole_number,
)
from dcp_inspect.formats.safetensors_checksums import METADATA_KEY, recorded_crcs
from dcp_inspect.formats.signatures import refuse_pointer
from dcp_inspect.formats.weight_maps import NUMBERED, numbered_files, read_weight_map
from dcp_inspect.storage.store import FileInfo, Store, with_subfolders
from dcp_inspect.wording import byte_size, quoted, some

IS_FIRM = True
_FIRST_READ = 4096


@dataclass(frozen=True)
class Safetensors(SelfDescribing):
    """Whole tensors or, in files named `shard-*`, each rank's chunks."""

    has_offsets: bool = False
    """torch's writer recorded where each chunk lies in its tensor."""
    has_all_ranks: bool = False
    """A configuration beside the shards shows that they reach as far as they should."""

    def describe(self, index: Index) -> str:
        if _has_shards(index):
            return "safetensors shards (shapes are taken from the chunks)"
        return self.title

    def writer(self, index: Index) -> str:
        if self.has_offsets:
            return "torch's Hugging Face writer"
        return "unknown (plain safetensors files)"

    def review_folder(self, store: Store, index: Index) -> Review:
        if self.has_all_ranks or not _has_shards(index):
            return Review()
        text = (
            "whether the last ranks' shards are here, since safetensors shards record neither the "
            "world size nor a tensor's full shape, and no config.json beside them confirms those"
        )
        return Review(not_checked={"last-shards": ". ".join([text, *index.remarks]).rstrip(".")})

    def trailing_bytes(self, name: str, what: str) -> Flaw:
        fix = f"The safetensors library refuses such a file. {RESTORE_FILE}"
        return Flaw("file-too-long", what, fix, severity="error", file=name)

    def may_continue_in(self, index: Index, tensor: TensorEntry, lost_file: str) -> bool:
        group = names.shard_group(lost_file)
        if group is None or not tensor.shape:
            return False
        files = (index.file_names[file] for file in index.file[tensor.rows])
        return any(names.shard_group(name) == group for name in files)


SAFETENSORS = Safetensors(
    "safetensors", idle_ranks_leave_files=False, torch_reader="HuggingFaceStorageReader"
)


def _has_shards(index: Index) -> bool:
    return any(map(names.shard_group, index.file_names))


class Stored(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    offsets: tuple[int, ...] | None  # within the whole tensor, if DCP wrote the blob
    start: int  # within the file
    length: int
    crc: int | None  # only our own exports record one


Header = dict[str, Stored]
"""The tensors of one file, by key."""


def owns(name: str) -> bool:
    return names.is_safetensors(name.removesuffix(".index.json"))


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    index_name, weight_map = _weight_map(store, listing, chosen)
    files = set(weight_map.values()) if index_name else _files_without_index(listing, chosen)
    ordered = sorted(files, key=names.natural_order)
    headers: dict[str, Header] = {}
    unreadable: dict[str, DamageError] = {}
    for name, found in zip(ordered, store.map(partial(_header, store), ordered), strict=True):
        if isinstance(found, DamageError):
            unreadable[name] = found
        else:
            headers[name] = found
    if not headers:
        raise next(iter(unreadable.values()), UsageError(f"{store.quoted()} holds no tensors."))
    dialect = replace(SAFETENSORS, has_offsets=any(map(_has_offsets, headers.values())))

    def build(unreadable: dict[str, DamageError]) -> Index:
        builder = IndexBuilder([*headers, *unreadable])
        try:
            _add_tensors(builder, headers)
        except Malformed as error:
            message = f"The safetensors headers in {store.quoted()} are corrupt: {error}."
            raise DamageError(message, "metadata-corrupt") from None
        except UnsupportedError as error:
            raise UnsupportedError(f"{store.quoted()} cannot be read: {error}.") from None
        return builder.build(
            with_subfolders(store, listing, ordered),
            dialect=dialect,
            metadata_files=(index_name,) if index_name else (),
            unreadable_files=unreadable,
            lost_keys={key: name for key, name in weight_map.items() if key not in builder.kinds},
        )

    index = build(unreadable)
    if _has_shards(index) and not unreadable:
        comparison = compare_with_config(store, index)
        if comparison.loss:
            index = build(_absent_shards(store, index, comparison.loss))
        elif comparison.doubt:
            remark = f"It was pruned, or its last ranks are absent: {comparison.doubt}."
            index = replace(index, remarks=(remark,))
        elif comparison.is_complete:
            index = replace(index, dialect=replace(dialect, has_all_ranks=True))
    return _with_crcs(index, headers)


def _has_offsets(header: Header) -> bool:
    return any(stored.offsets is not None for stored in header.values())


def _absent_shards(store: Store, index: Index, evidence: str) -> dict[str, DamageError]:
    """The first file that is absent from each series of shards, where some are known to be."""
    ranks_by_group: dict[str, set[int]] = {}
    for name in index.file_names:
        group, rank = names.shard_group(name), names.writing_rank(name)
        if group and rank is not None:
            ranks_by_group.setdefault(group, set()).add(rank)
    world_size = index.world_size or 0
    first_absent = {}
    for group, ranks in ranks_by_group.items():
        first_absent[group] = min(set(range(len(ranks) + 1)) - ranks)
    # Where some series lack a rank that others have, those explain the loss.
    incomplete = {group: rank for group, rank in first_absent.items() if rank < world_size}
    absent: dict[str, DamageError] = {}
    for group, rank in (incomplete or first_absent).items():
        name = names.shard_name(rank, group)
        absent[name] = MissingFileError(
            f"{store.quoted(name)} is missing, and perhaps the files of later ranks: {evidence}. "
            "If each node wrote to its own disk, gather all nodes' files into one folder.",
            "file-missing",
        )
    return absent


def _with_crcs(index: Index, headers: Mapping[str, Header]) -> Index:
    """Make each tensor a storage with its recorded CRC, which reads and checks then verify."""
    if all(stored.crc is None for header in headers.values() for stored in header.values()):
        return index
    storages = []
    for key, tensor in index.tensors.items():
        for file in index.file[tensor.rows].tolist():
            stored = headers[index.file_names[file]][key]
            storages.append(Storage(stored.start, stored.length, stored.crc))
    return replace(index, container=np.arange(len(storages)), containers=storages)


def _header(store: Store, name: str) -> Header | DamageError:
    try:
        return read_header(store, name)
    except DamageError as error:
        return error


def _weight_map(
    store: Store, listing: Mapping[str, FileInfo], chosen: str | None
) -> tuple[str | None, dict[str, str]]:
    """The index file that applies, if any, and the file that it names for each key."""
    found = [n for n in listing if n.endswith(names.SAFETENSORS_INDEX) and names.is_metadata(n)]
    if chosen in found:
        found = [chosen]
    maps = {name: read_weight_map(store, name, listing[name].size) for name in sorted(found)}
    if chosen and chosen not in maps:
        maps = {name: weights for name, weights in maps.items() if chosen in weights.values()}
    if len(maps) > 1:
        raise UsageError(f"{store.quoted()} holds several models: {some(maps)}. Open one of those.")
    return next(iter(maps.items()), (None, {}))


def _files_without_index(listing: Mapping[str, FileInfo], chosen: str | None) -> set[str]:
    files = set(filter(names.is_safetensors, listing))
    if chosen and names.is_safetensors(chosen):
        files = {name for name in files if _series(name) == _series(chosen)}
    # Numbers promise more files, unless each rank wrote only those that it had.
    one_of_each = {_series(name): name for name in files if not names.shard_group(name)}
    return files.union(*(numbered_files(listing, name) for name in one_of_each.values()))


def _series(name: str) -> tuple[str, int]:
    whole = names.shard_group(name) or name
    found = NUMBERED.fullmatch(whole)
    return (found[1], int(found[3])) if found else (whole, 0)


def _add_tensors(builder: IndexBuilder, headers: Mapping[str, Header]) -> None:
    pieces: dict[str, list[tuple[str, Stored]]] = {}
    for name, header in headers.items():
        for key, stored in header.items():
            pieces.setdefault(key, []).append((name, stored))
    raw = builder.transforms[(RAW,)]
    for key, found in pieces.items():
        ndim = len(found[0][1].sizes)
        reaches = [_reach(stored) for _, stored in found if len(stored.sizes) == ndim]
        shape = shape_of([max(ends) for ends in zip(*reaches, strict=True)])
        for name, stored in found:
            is_chunk = stored.offsets is not None and len(stored.sizes) == ndim
            if builder.declare(key, (shape if is_chunk else stored.sizes, stored.dtype), name):
                box = stored.offsets or (0,) * ndim, stored.sizes
                builder.add(key, box, name, stored.start, stored.length, raw)


def _reach(stored: Stored) -> tuple[int, ...]:
    offsets = stored.offsets or (0,) * len(stored.sizes)
    return tuple(offset + size for offset, size in zip(offsets, stored.sizes, strict=True))


def read_header(store: Store, name: str, start: int = 0) -> Header:
    """The library cannot parse a header from a byte range."""
    where = store.quoted(name)
    head = store.read(name, start, _FIRST_READ)
    refuse_pointer(head, where)
    length = int.from_bytes(head[:8], "little")
    if len(head) > 8 and head[8:9] != b"{":
        raise _corrupt(where, f"there is none at byte {start:,}")
    if len(head) > 8 and length > limits.HEADER_BYTES:
        # A flipped bit makes a huge length too, but then no header ends there.
        if length > limits.NUMEL or store.read(name, start + 7 + length, 1) not in (b"}", b" "):
            raise _corrupt(where, f"it claims {length:,} bytes, and does not end there")
        raise UnsupportedError(
            f"{where} cannot be read: its safetensors header of {byte_size(length)} is past the "
            f"limit of {byte_size(limits.HEADER_BYTES)}."
        )
    if len(head) == _FIRST_READ < 8 + length:
        head = store.read(name, start, 8 + length)
    if len(head) < 8 + length or len(head) == 8:
        message = f"{where} is truncated: it ends inside its safetensors header. Copy it again."
        raise DamageError(message, "file-truncated")
    try:
        text = head[8 : 8 + length]
        crcs: Sequence[int | None] | None = recorded_crcs(text)
        header = json.loads(text)
        metadata = header.pop(METADATA_KEY, None) or {}
        sharding = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        return {
            key: _stored(key, header[key], sharding.get(key), start + 8 + length, crc)
            for key, crc in zip(header, crcs or [None] * len(header), strict=True)
        }
    except BAD_JSON as error:
        raise _corrupt(where, str(error) if type(error) is Malformed else "bad JSON") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{where} cannot be read: {error}.") from None


def _stored(key: str, entry: Any, sharding: Any, base: int, crc: int | None) -> Stored:
    dtype = dtypes.BY_SAFETENSORS_TAG.get(entry["dtype"]) or entry["dtype"].lower()
    sizes = shape_of(entry["shape"])
    if dtype == "float4_e2m1fn_x2":  # safetensors counts values, torch counts pairs
        sizes = (*sizes[:-1], sizes[-1] // 2)
    first, last = map(whole_number, entry["data_offsets"])
    offsets = None if sharding is None else dimensions(sharding["saved_offsets"])
    fits = dtype not in dtypes.NAMES or last - first == prod(sizes) * dtypes.item_size(dtype)
    if not fits or not 0 <= first <= last or (offsets is not None and len(offsets) != len(sizes)):
        raise Malformed(f"the entry of {quoted(key)} contradicts itself")
    return Stored(dtype, sizes, offsets, base + first, last - first, crc)


def _corrupt(where: str, reason: str) -> DamageError:
    message = f"The safetensors header of {where} is corrupt: {reason}. Copy the file again."
    return DamageError(message, "corrupt-item")
