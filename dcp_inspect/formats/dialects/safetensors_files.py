"""Read a Hugging Face-style folder of safetensors files into the index.

There is no global metadata: a tensor is taken to be as large as its chunks reach.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError, UsageError
from dcp_inspect.formats import dtypes, names
from dcp_inspect.formats.index import RAW, Dialect, Index, Storage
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
from dcp_inspect.tasks import REQUESTS_AT_ONCE
from dcp_inspect.wording import quoted, some

SAFETENSORS = Dialect(
    "safetensors",
    repeats_replicas=True,
    self_describing_files=True,
    idle_ranks_leave_files=False,
    loads_by_slices=True,
    needs_hugging_face_reader=True,
)
IS_FIRM = True
_FIRST_READ = 4096


class Stored(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    offsets: tuple[int, ...] | None  # within the whole tensor, if DCP wrote the blob
    start: int  # within the file
    length: int
    crc: int | None  # only our own exports record one


def owns(name: str) -> bool:
    return names.is_safetensors(name.removesuffix(".index.json"))


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    index_name, weight_map = _weight_map(store, listing, chosen)
    files = set(weight_map.values()) if index_name else _files_without_index(listing, chosen)
    ordered = sorted(files, key=names.natural_order)
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        results = dict(zip(ordered, pool.map(lambda n: _header(store, n), ordered), strict=True))
    headers = {name: found for name, found in results.items() if isinstance(found, dict)}
    unreadable = {name: found for name, found in results.items() if not isinstance(found, dict)}
    if not headers:
        raise next(iter(unreadable.values()), UsageError(f"{store.quoted()} holds no tensors."))
    builder = IndexBuilder(ordered)
    try:
        _add_tensors(builder, headers)
    except (Malformed, UnsupportedError) as error:
        message = f"The safetensors headers in {store.quoted()} are corrupt: {error}."
        raise DamageError(message, "metadata-corrupt") from None
    by_dcp = any(s.offsets is not None for header in headers.values() for s in header.values())
    index = builder.build(
        with_subfolders(store, listing, ordered),
        dialect=SAFETENSORS,
        metadata_files=(index_name,) if index_name else (),
        attributes={"sharding_info": by_dcp},
        unreadable_files=unreadable,
        lost_keys={key: name for key, name in weight_map.items() if key not in builder.kinds},
    )
    return _with_crcs(index, headers)


def _with_crcs(index: Index, headers: Mapping[str, dict[str, Stored]]) -> Index:
    """Make each tensor a storage with its recorded CRC, which reads and checks then verify."""
    if all(stored.crc is None for header in headers.values() for stored in header.values()):
        return index
    storages = []
    for key, tensor in index.tensors.items():
        for file in index.file[tensor.rows].tolist():
            stored = headers[index.file_names[file]][key]
            storages.append(Storage(stored.start, stored.length, stored.crc))
    return replace(index, container=np.arange(len(storages)), containers=storages)


def _header(store: Store, name: str) -> dict[str, Stored] | DamageError:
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


def _add_tensors(builder: IndexBuilder, headers: Mapping[str, dict[str, Stored]]) -> None:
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


def read_header(store: Store, name: str, start: int = 0) -> dict[str, Stored]:
    """The library cannot parse a header from a byte range."""
    where = store.quoted(name)
    head = store.read(name, start, _FIRST_READ)
    refuse_pointer(head, where)
    length = int.from_bytes(head[:8], "little")
    if len(head) > 8 and (length > limits.HEADER_BYTES or head[8:9] != b"{"):
        raise _corrupt(where, f"there is none at byte {start:,}")
    if len(head) == _FIRST_READ < 8 + length:
        head = store.read(name, start, 8 + length)
    if len(head) < 8 + length or len(head) == 8:
        message = f"{where} is truncated: it ends inside its safetensors header. Copy it again."
        raise DamageError(message, "file-truncated")
    try:
        text = head[8 : 8 + length]
        crcs = recorded_crcs(text)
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
