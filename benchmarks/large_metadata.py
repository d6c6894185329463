"""The metadata of large jobs, made of torch's own classes."""

import gc
import pickle
import sys
from pathlib import Path

ITEM_OVERHEAD = 1577


class Job:
    """Collects items as the coordinator of a save does, rank by rank."""

    def __init__(self) -> None:
        gc.disable()
        self.entries, self.places, self.paths = {}, {}, {}
        self.file_sizes, self.plans = {}, {}

    def add(self, rank: int, path: tuple[str, ...], shape=None, shards: int = 1) -> None:
        """The next of a bfloat16 tensor's row shards or, without a shape, an object."""
        import torch
        from torch.distributed.checkpoint import metadata as md
        from torch.distributed.checkpoint import planner
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        key = ".".join(path)  # a new string for each rank, as when real ranks' plans are gathered
        self.paths.setdefault(key, path)
        if shape is None:
            self.entries[key] = md.BytesStorageMetadata()
            item = planner.WriteItem(md.MetadataIndex(key), planner.WriteItemType.BYTE_IO)
            index, length = md.MetadataIndex(key), 900
        else:
            properties, size = md.TensorProperties(torch.bfloat16), torch.Size(shape)
            entry = self.entries.setdefault(key, md.TensorStorageMetadata(properties, size, []))
            rows, number = shape[0] // shards, len(entry.chunks)
            offsets = (number * rows, 0)
            chunk = md.ChunkStorageMetadata(torch.Size(offsets), torch.Size((rows, shape[1])))
            entry.chunks.append(chunk)
            item = planner.WriteItem(
                md.MetadataIndex(key, offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, size),
            )
            index = md.MetadataIndex(key, offsets, number)
            length = rows * shape[1] * 2 + ITEM_OVERHEAD
        file = sys.intern(f"__{rank}_0.distcp")
        self.places[index] = _StorageInfo(file, self.file_sizes.get(file, 0), length)
        self.file_sizes[file] = self.file_sizes.get(file, 0) + length
        self.plans.setdefault(rank, []).append(item)

    def write(self, folder: Path, as_megatron: bool = False) -> Path:
        """The data files have sizes but hold no bytes."""
        from torch.distributed.checkpoint import metadata as md
        from torch.distributed.checkpoint.planner import SavePlan

        folder.mkdir(parents=True)
        paths = None if as_megatron else self.paths
        metadata = md.Metadata(self.entries, paths, self.places, md.StorageMeta(folder.name))
        if as_megatron:
            metadata.all_local_plans = [SavePlan(items) for items in self.plans.values()]
        with (folder / ".metadata").open("wb") as stream:
            pickle.dump(metadata, stream)
        for file, size in self.file_sizes.items():
            with (folder / file).open("wb") as data:
                data.truncate(size)
        gc.enable()
        return folder


def _shape(number: int, ranks: int) -> tuple[int, int]:
    return ranks * (4, 14, 4, 1)[number % 4], (4096, 4096, 14336, 4096)[number % 4]


def write(folder: Path, tensors: int, ranks: int) -> Path:
    """Tensors of a few shapes, each sharded over all ranks."""
    job = Job()
    names = [f"layers.{i // 4}.block.w{i % 4}.weight" for i in range(tensors)]
    for rank in range(ranks):
        for i, name in enumerate(names):
            job.add(rank, ("model", name), _shape(i, ranks), ranks)
        job.plans.clear()
    return job.write(folder)


def write_megatron(folder: Path, tensors: int, ranks: int) -> Path:
    """With `all_local_plans`, which repeats every item, and an object after every fourth tensor."""
    job = Job()
    for rank in range(ranks):
        for i in range(tensors):
            job.add(rank, (f"decoder.layers.{i // 4}.w{i % 4}", "weight"), _shape(i, ranks), ranks)
            if i % 4 == 3:
                job.add(rank, (f"decoder.layers.{i // 4}", f"_extra_state/shard_{rank}_{ranks}"))
    return job.write(folder, as_megatron=True)


def write_experts(folder: Path, tensors: int, ranks: int) -> Path:
    """Many keys, each in 4 shards."""
    job = Job()
    names = [f"layers.{i // 256}.experts.{i % 256}.weight" for i in range(tensors)]
    for rank in range(ranks):
        for i in range(rank // 4, tensors, ranks // 4):
            job.add(rank, ("model", names[i]), _shape(i, 4), 4)
    return job.write(folder)


def write_objects(folder: Path, objects: int, ranks: int) -> Path:
    job = Job()
    for rank in range(ranks):
        job.add(rank, ("model", "weight"), _shape(0, ranks), ranks)
        for i in range(rank, objects, ranks):
            job.add(rank, ("model", f"layers.linear._extra_state/shard_{i}_{objects}"))
    return job.write(folder)
