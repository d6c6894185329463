"""Damage to what the metadata says.

`.metadata` is written anew from the index, because unpickling it would run its code. What a
framework has added to it is lost.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dcp_inspect.checkpoint import Checkpoint, as_checkpoint
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import IN_SAFETENSORS, Item
from dcp_inspect.formats.names import METADATA
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.testing._files import Source, copied, edited, folder_of, item_of
from dcp_inspect.values.torch_values import torch_dtype
from dcp_inspect.wording import quoted


def drop_chunk(source: Source, dest: PathLike, key: str, *, shard: int = 0) -> Path:
    """With a gap in the tensor `key`. `shard` counts the key's rows in `ckpt.shards`.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.drop_chunk("good", "bad", "model.head.weight", shard=1)
    """
    return _with_item(source, dest, key, shard, lambda item: None)


def drop_storage_entry(source: Source, dest: PathLike, key: str, *, shard: int = 0) -> Path:
    """With a chunk or object whose bytes the metadata does not locate: that `shard` of `key`.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.drop_storage_entry("good", "bad", "model.head.weight", shard=1)
    """
    return _with_item(source, dest, key, shard, lambda item: item._replace(file=None))


def change_chunk(
    source: Source,
    dest: PathLike,
    key: str,
    *,
    shard: int = 0,
    offsets: Sequence[int] | None = None,
    sizes: Sequence[int] | None = None,
) -> Path:
    """With that `shard` of `key` declared at other `offsets` or with other `sizes`.

    That gives a gap, an overlap, or a chunk out of bounds.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.change_chunk("good", "bad", "model.head.weight", offsets=(8, 0))
    """

    def change(item: Item) -> Item:
        new_offsets = tuple(offsets or item.offsets)
        new_sizes = tuple(sizes or item.sizes)
        ndim = len(item.sizes)
        if item.dtype is None or len(new_offsets) != ndim or len(new_sizes) != ndim:
            raise UsageError(f"{quoted(key)} needs {ndim} offsets and sizes.")
        return item._replace(offsets=new_offsets, sizes=new_sizes)

    return _with_item(source, dest, key, shard, change)


def change_dtype(source: Source, dest: PathLike, key: str, dtype: Any) -> Path:
    """With the tensor `key` declared as a `dtype` that its chunks do not have.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.change_dtype("good", "bad", "model.head.weight", torch.int32)
    """
    with copied(source, dest) as folder:
        checkpoint = as_checkpoint(folder)
        checkpoint._index.tensor(key)  # raises unless it is a tensor
        _rewrite(checkpoint, {}, {key: str(dtype).removeprefix("torch.")})
    return folder


def _with_item(
    source: Source, dest: PathLike, key: str, shard: int, change: Callable[[Item], Item | None]
) -> Path:
    """A copy whose metadata has `change(item)` in place of one item. None drops a chunk."""
    with copied(source, dest) as folder:
        checkpoint = as_checkpoint(folder)
        index = checkpoint._index
        changed = change(item_of(index, key, shard))
        items = list(index.items(key))
        if changed is None:
            index.tensor(key)  # raises for an object, which has no chunk to drop
            del items[shard]
        else:
            items[shard] = changed
        _rewrite(checkpoint, {key: items}, {})
    return folder


def _rewrite(checkpoint: Checkpoint, items: dict[str, list[Item]], dtypes: dict[str, str]) -> None:
    """Write the metadata as it is, except for the keys in `items` and `dtypes`."""
    import torch
    from torch.distributed.checkpoint.metadata import (
        BytesStorageMetadata,
        ChunkStorageMetadata,
        Metadata,
        MetadataIndex,
        StorageMeta,
        TensorProperties,
        TensorStorageMetadata,
    )

    index = checkpoint._index
    if index.metadata_files != (METADATA,):
        raise UsageError(f"A {index.dialect.title} checkpoint has no `.metadata` to change.")
    entries: dict[str, Any] = {}
    places = {}
    for key in index.keys:
        stored = items[key] if key in items else index.items(key)
        entries[key] = BytesStorageMetadata()
        tensor = index.tensors.get(key)
        if tensor:
            properties = TensorProperties(torch_dtype(dtypes.get(key, tensor.dtype)))
            boxes = [(torch.Size(item.offsets), torch.Size(item.sizes)) for item in stored]
            chunks = [ChunkStorageMetadata(*box) for box in boxes]
            entries[key] = TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)
        for item in stored:
            if item.file is not None:
                places[MetadataIndex(key, item.offsets if tensor else None)] = _storage_info(item)
    save_id: Any = index.attributes.get("save_id")
    metadata = Metadata(entries, dict(index.paths) or None, places, StorageMeta(save_id=save_id))
    with edited(folder_of(checkpoint), METADATA) as stream:
        pickle.dump(metadata, stream)
        stream.truncate()


def _storage_info(item: Item) -> Any:
    from dcp_inspect.holdings.torch_private import StorageInfo

    info = StorageInfo(str(item.file), item.file_offset, item.file_length)
    if item.transforms not in ((), (IN_SAFETENSORS,)):
        info.transform_descriptors = list(item.transforms)
    return info
