"""Damage inside items: flipped bits, and wrong values behind valid checksums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dcp_inspect.checkpoint import Checkpoint, as_checkpoint
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.formats.index import Embedded, Item
from dcp_inspect.formats.item_bytes import ItemBytes, is_encoded
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.formats.torchzip.saved_file import whole_file
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype, resolve
from dcp_inspect.geometry.selection import slices
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.storage.store import Store
from dcp_inspect.testing._files import Source, copied, edited, folder_of, item_of
from dcp_inspect.values.chunk import Chunk, open_chunk
from dcp_inspect.wording import quoted

if TYPE_CHECKING:
    import torch

Part = Literal["values", "header", "directory"]


def flip_bit(
    source: Source, dest: PathLike, key: str, *, shard: int = 0, part: Part = "values"
) -> Path:
    """With one bit of `key` flipped, in the `part` "values", zip "header" or zip "directory".

    `shard` counts the key's rows in `ckpt.shards`.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.flip_bit("good", "bad", "model.head.weight", shard=1)
    """
    with copied(source, dest) as folder:
        checkpoint = as_checkpoint(folder)
        item = item_of(checkpoint._index, key, shard)
        position = _position(checkpoint._store, item, part)
        with edited(folder_of(checkpoint), item.file) as stream:
            stream.seek(position)
            byte = stream.read(1)[0]
            stream.seek(position)
            stream.write(bytes([byte ^ 1]))
    return folder


def _position(store: Store, item: Item, part: Part) -> int:
    """Where in its file that part of an item has a byte whose change is damage."""
    stored = ItemBytes(store, item)
    if part not in ("values", "header", "directory"):
        raise UsageError(f"`part` is 'values', 'header' or 'directory', not {quoted(part)}.")
    _require_own_bytes(item)
    if part != "values":
        if item.transforms:
            raise UsageError(f"{quoted(item.key)} is not stored as a plain zip, so has no {part}.")
        return item.file_offset + (0 if part == "header" else Archive(stored).directory_start)
    if is_encoded(item):
        return item.file_offset  # some later bits can flip and leave the content as it was
    if item.dtype is None:
        archive = Archive(stored)
        record = archive.record(b"data.pkl")
        return item.file_offset + archive.start(record) + record.length // 2
    chunk = open_chunk(stored)
    if not chunk.length:
        raise UsageError(f"That shard of {quoted(item.key)} is empty. Choose another.")
    if item.inside:  # its storage may hold other tensors too
        return item.file_offset
    return chunk.source.item.file_offset + chunk.start + chunk.length // 2


def _require_own_bytes(item: Item) -> None:
    if type(item.inside) is Embedded:
        raise UsageError(
            f"{quoted(item.key)} is a part of its file's pickle, with no bytes of its own. Choose "
            "a tensor, or use zero_bytes()."
        )


def set_values(source: Source, dest: PathLike, key: str, value: Any, where: Any = ...) -> Path:
    """As if `state[key][where] = value` had run before the save, so every checksum is valid.

    `key` is a tensor's flat key, and `value` a number or a tensor. `where` is an index into the
    whole tensor, by default all of it.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.set_values("good", "bad", "model.head.weight", float("nan"), (3, 5))
    """

    def assign(checkpoint: Checkpoint, key: str) -> torch.Tensor:
        import torch

        tensor: torch.Tensor = checkpoint.read(key)
        # torch refuses a number too large for the dtype, which here should become an infinity.
        wide = torch.float64 if isinstance(value, float) else None
        tensor[where] = torch.as_tensor(value, dtype=wide).to(tensor.dtype)
        return tensor

    return _with_values(source, dest, lambda checkpoint: [key], assign)


def reorder_blocks(
    source: Source, dest: PathLike, key: str, order: Sequence[int], *, dim: int = 0
) -> Path:
    """With the equal blocks of `key` along `dim` in another order, as in mislabelled fused QKV.

    `order` has a number for each block: block `i` of the copy is block `order[i]` of the source.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.reorder_blocks("good", "bad", "model.layers.0.qkv.weight", [1, 0, 2])
    """

    def reorder(checkpoint: Checkpoint, key: str) -> torch.Tensor:
        import torch

        tensor = checkpoint.read(key)
        if not order or sorted(order) != list(range(len(order))) or tensor.size(dim) % len(order):
            raise UsageError(
                f"`order` must hold 0 to n-1 once each, for an n that divides {tensor.size(dim)}."
            )
        blocks = tensor.chunk(len(order), dim)
        return torch.cat([blocks[number] for number in order], dim)

    return _with_values(source, dest, lambda checkpoint: [key], reorder)


def take_values(source: Source, dest: PathLike, keys: Keys, other: Source) -> Path:
    """With the values of `keys` from `other`, as when later steps hold the first one's weights.

    The checkpoint `source` is only read. The copy goes to the new folder `dest`, which is returned.

    >>> testing.take_values("good", "bad", "model.*", "step-1")
    """
    donor = as_checkpoint(other)

    def tensors(checkpoint: Checkpoint) -> list[str]:
        return [key for key in checkpoint.keys(keys) if checkpoint.is_tensor(key)]

    def take(checkpoint: Checkpoint, key: str) -> torch.Tensor:
        theirs: torch.Tensor = donor.read(key)
        entry = checkpoint._index.tensors[key]
        if (theirs.shape, dtype_name(theirs.dtype)) != (entry.shape, entry.dtype):
            raise UsageError(f"{quoted(key)} has another shape or dtype in {quoted(donor.path)}.")
        return theirs

    return _with_values(source, dest, tensors, take)


def _with_values(
    source: Source,
    dest: PathLike,
    choose: Callable[[Checkpoint], list[str]],
    change: Callable[[Checkpoint, str], torch.Tensor],
) -> Path:
    """A copy in which each key that `choose` names holds what `change` gives for it."""
    import torch

    with copied(source, dest) as folder:
        checkpoint = as_checkpoint(folder)
        for key in choose(checkpoint):
            entry = checkpoint._index.tensor(key)
            flat = change(checkpoint, key).contiguous().reshape(-1)
            values = flat.view(torch.uint8).numpy().view(raw_dtype(entry.dtype))
            for item in checkpoint._index.items(key):
                if all(item.sizes):
                    part = values.reshape(entry.shape)[slices((item.offsets, item.sizes))]
                    _store_values(checkpoint, item, np.array(part))
    return folder


def _store_values(checkpoint: Checkpoint, item: Item, values: Raw) -> None:
    """Write over an item's values in place, and over each copy of their checksum."""
    _require_own_bytes(item)
    chunk = None if is_encoded(item) else open_chunk(ItemBytes(checkpoint._store, item))
    if chunk is None or chunk.big_endian or chunk.spec.dtype != item.dtype:
        raise UsageError(
            f"{quoted(item.key)} is compressed, big-endian or not of its declared dtype, so it "
            "cannot be edited."
        )
    storage = bytearray(chunk.source.read(chunk.start, chunk.length))
    spec = chunk.spec
    resolve(values, spec, big_endian=False)  # conjugating and negating undo themselves
    width = values.itemsize
    strides = [stride * width for stride in spec.strides]
    view = np.ndarray(spec.shape, values.dtype, storage, spec.storage_offset * width, strides)
    view[...] = values
    crc = crc32(storage).to_bytes(4, "little")
    patches = {chunk.source.item.file_offset + chunk.start: bytes(storage)}
    patches |= dict.fromkeys(_crc_places(checkpoint, chunk), crc)
    with edited(folder_of(checkpoint), item.file) as stream:
        for position, data in patches.items():
            stream.seek(position)
            stream.write(data)


def _crc_places(checkpoint: Checkpoint, chunk: Chunk) -> list[int]:
    """Where its file has the CRC of a chunk's storage."""
    item, file = chunk.source.item, str(chunk.source.item.file)
    if chunk.crc is None:
        return []
    if chunk.archive and chunk.record:
        return [item.file_offset + at for at in chunk.archive.crc_places(chunk.record)]
    # In a torch.save file, the item is one record of the whole file's archive.
    archive = Archive(whole_file(checkpoint._store, file, checkpoint._index.listing[file].size))
    starts = archive.starts()
    records = archive.records.values()
    record = next(record for record in records if starts[record.name] == item.file_offset)
    return list(archive.crc_places(record))
