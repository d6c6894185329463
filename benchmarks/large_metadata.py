"""The metadata of a large job, made of torch's own classes, with sparse data files."""

import gc
import pickle
from pathlib import Path

ITEM_OVERHEAD = 1577


def write(folder: Path, tensors: int, ranks: int) -> Path:
    """Row-sharded bfloat16 tensors of a few shapes. The data files have sizes but hold no bytes."""
    import torch
    from torch.distributed.checkpoint import metadata as md
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    folder.mkdir(parents=True)
    gc.disable()
    entries, places, paths = {}, {}, {}
    shapes = [(ranks * (4, 14, 4, 1)[i % 4], (4096, 4096, 14336, 4096)[i % 4]) for i in range(4)]
    names = [f"layers.{i // 4}.block.w{i % 4}.weight" for i in range(tensors)]
    for i, name in enumerate(names):
        size = torch.Size(shapes[i % 4])
        properties = md.TensorProperties(torch.bfloat16)
        entries[f"model.{name}"] = md.TensorStorageMetadata(properties, size, [])
        paths[f"model.{name}"] = ("model", name)
    for rank in range(ranks):
        file, position = f"__{rank}_0.distcp", 0
        for name in names:
            # A new string for each rank, as when the plans are gathered from real ranks.
            key = f"model.{name}"
            entry = entries[key]
            rows, columns = entry.size[0] // ranks, entry.size[1]
            offsets, length = (rank * rows, 0), rows * columns * 2 + ITEM_OVERHEAD
            places[md.MetadataIndex(key, offsets, rank)] = _StorageInfo(file, position, length)
            chunk = md.ChunkStorageMetadata(torch.Size(offsets), torch.Size((rows, columns)))
            entry.chunks.append(chunk)
            position += length
        with (folder / file).open("wb") as data:
            data.truncate(position)
    with (folder / ".metadata").open("wb") as stream:
        pickle.dump(md.Metadata(entries, paths, places, md.StorageMeta(folder.name)), stream)
    gc.enable()
    return folder
