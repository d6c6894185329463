"""Small reads for a summary. They import no torch, and skip what is large or damaged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from dcp_inspect.errors import CheckpointError
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reader import Reader, read_objects, side_value
from dcp_inspect.values.scanning import fill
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
    """The start of a tensor's middle row, which unlike the first is rarely padding.

    It is not verified, and serves only to guess which weights are tied.
    """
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
    tensor = index.tensors.get(name)
    if tensor:
        if tensor.numel != 1 or tensor.dtype not in _NUMBER_DTYPES:
            return None
        values = _part(reader, name, None, verify=True)
        return None if values is None else values.view(tensor.dtype).item()
    if name not in index.objects and name not in index.listing:
        return None
    stored = reader.object(name) if name in index.objects else reader.file_object(name)
    is_json = name.endswith(".json") and name not in index.objects
    get = side_value if is_json else partial(StoredObject.value, with_torch=False)
    return read_objects({name: stored}, get)[name] if stored.nbytes <= _MAX_BYTES else None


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
