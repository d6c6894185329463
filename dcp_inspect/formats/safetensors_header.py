"""The header of a safetensors blob. The library cannot parse one from a byte range."""

from __future__ import annotations

import json
from math import prod
from typing import Any, NamedTuple

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index_builder import Malformed, dimensions, shape_of, whole_number
from dcp_inspect.formats.signatures import refuse_pointer
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import quoted

_FIRST_READ = 4096
# What a lookup in JSON of the wrong form raises.
BAD_JSON = (ValueError, LookupError, TypeError, AttributeError, RecursionError, Malformed)


class Stored(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]
    offsets: tuple[int, ...] | None  # within the whole tensor, if DCP wrote the blob
    start: int  # within the file
    length: int


def read_header(store: Store, name: str, start: int = 0) -> dict[str, Stored]:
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
        header = json.loads(head[8 : 8 + length])
        sharding = json.loads(
            (header.pop("__metadata__", None) or {}).get("DCP_SHARDING_INFO", "{}")
        )
        return {
            key: _stored(key, entry, sharding.get(key), start + 8 + length)
            for key, entry in header.items()
        }
    except BAD_JSON as error:
        raise _corrupt(where, str(error) if type(error) is Malformed else "bad JSON") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{where} cannot be read: {error}.") from None


def _stored(key: str, entry: Any, sharding: Any, base: int) -> Stored:
    dtype = dtypes.BY_SAFETENSORS_TAG.get(entry["dtype"]) or entry["dtype"].lower()
    sizes = shape_of(entry["shape"])
    if dtype == "float4_e2m1fn_x2":  # safetensors counts values, torch counts pairs
        sizes = (*sizes[:-1], sizes[-1] // 2)
    first, last = map(whole_number, entry["data_offsets"])
    offsets = None if sharding is None else dimensions(sharding["saved_offsets"])
    fits = dtype not in dtypes.NAMES or last - first == prod(sizes) * dtypes.item_size(dtype)
    if not fits or not 0 <= first <= last or (offsets is not None and len(offsets) != len(sizes)):
        raise Malformed(f"the entry of {quoted(key)} contradicts itself")
    return Stored(dtype, sizes, offsets, base + first, last - first)


def _corrupt(where: str, reason: str) -> DamageError:
    message = f"The safetensors header of {where} is corrupt: {reason}. Copy the file again."
    return DamageError(message, "corrupt-item")
