"""Checkpoints with any tiling, written with torch.save and torch's own metadata classes."""

import io
import itertools
import pickle

import torch
import zstandard
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo

import dcp_inspect as di


def grid(shape, parts):
    """The boxes of `parts[d]` nearly equal cuts along each dimension."""
    parts = [*parts, *[1] * len(shape)]
    edges = [[size * i // n for i in range(n + 1)] for size, n in zip(shape, parts, strict=False)]
    return [
        (tuple(low for low, _ in spans), tuple(high - low for low, high in spans))
        for spans in itertools.product(*(itertools.pairwise(edge) for edge in edges))
    ]


def cut(tensor, offsets, sizes):
    return tensor[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))]


def tiled(folder, state, parts=(), *, boxes=None, transposed=False, zstd=False):
    """Rank r writes each tensor's r-th box. Returns the open checkpoint."""
    folder.mkdir(parents=True)
    described, places = {}, {}
    for key, tensor in state.items():
        chunks = []
        for rank, (offsets, sizes) in enumerate(boxes or grid(tensor.shape, parts)):
            if 0 in sizes and (tensor.numel() or chunks):
                continue
            chunks.append(meta.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            data = _item(cut(tensor, offsets, sizes), transposed, zstd)
            with open(folder / f"__{rank}_0.distcp", "ab") as file:
                place = _StorageInfo(f"__{rank}_0.distcp", file.tell(), file.write(data))
            place.transform_descriptors = ["stream.zstd/1"] if zstd else None
            places[meta.MetadataIndex(key, offsets)] = place
        properties = meta.TensorProperties(tensor.dtype)
        described[key] = meta.TensorStorageMetadata(properties, tensor.shape, chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(meta.Metadata(described, storage_data=places)))
    return di.open(folder)


def _item(part, transposed, zstd):
    order = list(range(part.ndim))[:: -1 if transposed else 1]
    stream = io.BytesIO()
    torch.save(
        part.permute(order).clone(memory_format=torch.contiguous_format).permute(order), stream
    )
    return zstandard.compress(stream.getvalue()) if zstd else stream.getvalue()


def rank_local(folder, states):
    """A rank-local save in which each rank holds all of its own state."""
    from tests.corpus import save

    folder.mkdir()
    for rank, state in enumerate(states):
        own = save(state, folder.parent / f"{folder.name}-rank{rank}")
        metadata = pickle.loads((own / ".metadata").read_bytes())
        for place in metadata.storage_data.values():
            place.relative_path = f"__{rank}_0.distcp"
        (folder / f"__{rank}.metadata").write_bytes(pickle.dumps(metadata))
        (own / "__0_0.distcp").rename(folder / f"__{rank}_0.distcp")
    return di.open(folder)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
