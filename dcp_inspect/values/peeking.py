"""Small reads for a summary. They import no torch, and skip what is large or damaged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from dcp_inspect.errors import CheckpointError
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values.objects import ObjectCopy, StoredObject, decode_side_file
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, fill, scan
from dcp_inspect.values.source import Tiled
from dcp_inspect.values.stored import Replicated, Shard
from dcp_inspect.values.torch_values import empty_raw

_MAX_BYTES = 2**20
_MAX_ENTRIES = 20_000
_MAX_DEPTH = 8
_CORNER = 256  # elements
_NUMBER_DTYPES = ("float32", "float64", "int32", "int64")

Path = tuple[str, ...]


def entries(reader: Reader, name: str) -> list[tuple[Path, Any]]:
    """The plain values in an object, a side file or a tensor of one number, by nested path."""
    with suppress(CheckpointError):
        return list(islice(_flattened(_value(reader, name), ()), _MAX_ENTRIES))
    return []


def corner(reader: Reader, key: str) -> Raw | None:
    """The start of a tensor's middle row, which unlike the first is rarely padding."""
    shape = reader.index.tensors[key].shape
    starts = (*(n // 2 for n in shape[:-1]), 0)
    with suppress(CheckpointError):
        sizes = (*(1 for _ in shape[1:]), min(shape[-1], _CORNER))
        return _part(reader, key, Selection.box(starts, sizes), verify=False)
    return None


def _part(reader: Reader, key: str, selection: Selection | None, verify: bool) -> Raw | None:
    source = reader.source(key, selection)
    # A lazy result may have to be computed whole, and what is compressed is read whole.
    parts = source.parts if isinstance(source, Tiled) else [source]
    if not all(part.cuts_freely or isinstance(part, Shard | Replicated) for part in parts):
        return None
    if any(is_encoded(s.item) and s.item.file_length > _MAX_BYTES for s in source.stored_items()):
        return None
    values = empty_raw(source.shape, source.dtype, key)
    fill([(source, values)], verify)
    return values


def _value(reader: Reader, name: str) -> Any:
    index = reader.index
    if tensor := index.tensors.get(name):
        is_number = tensor.numel == 1 and tensor.dtype in _NUMBER_DTYPES
        values = _part(reader, name, None, verify=True) if is_number else None
        return None if values is None else values.view(tensor.dtype).item()
    if name in index.objects:
        stored = reader.object(name)
    elif name in index.listing:
        item = Item(name, name, None, 0, index.listing[name].size)
        stored = StoredObject([ObjectCopy(reader.located(item))])
    else:
        return None

    def read(_: object, reading: Reading) -> Any:
        if name.endswith(".json") and name not in index.objects:
            return decode_side_file(stored.unverified_bytes(reading))
        return stored.value(reading, with_torch=False)

    if stored.nbytes > _MAX_BYTES:
        return None
    with scan(read, [Unit([stored], name)], "Reading", stored.nbytes) as answers:
        [(_, answer)] = answers
    return answered(answer)


def _flattened(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Placeholder):
        value = value.fields
    # Every branch ends in an entry, so that the limit on those also ends a value that holds itself.
    if not isinstance(value, dict | list) or not value or len(path) == _MAX_DEPTH:
        yield path, value
        return
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    for at, (name, part) in enumerate(parts):
        yield from _flattened(part, (*path, name if isinstance(name, str) else str(at)))
