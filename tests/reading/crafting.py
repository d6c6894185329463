"""Checkpoints edited through torch's own classes, and raw items."""

import io
import pickle
import zipfile
from contextlib import contextmanager

import torch
import zstandard
from torch.distributed.checkpoint import metadata as md

from dcp_inspect.holdings.torch_private import StorageInfo
from tests import corpus


@contextmanager
def edited_metadata(folder):
    path = folder / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    yield metadata
    path.write_bytes(pickle.dumps(metadata))


def with_item(folder, data, transforms=None, value=0):
    """A checkpoint whose one key, "item", is stored as these bytes."""
    corpus.save({"item": value}, folder)
    (folder / "__0_0.distcp").write_bytes(data)
    with edited_metadata(folder) as metadata:
        (info,) = metadata.storage_data.values()
        info.length, info.transform_descriptors = len(data), transforms
    return folder


def archive(pickled, **records):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as zipped:
        for name, content in {"data.pkl": pickled, **records}.items():
            zipped.writestr(f"archive/{name}", content)
    return stream.getvalue()


def save_tiled(folder, tensor, boxes, store=lambda part: part.clone(), compress=False):
    """A checkpoint of one tensor, "w", with these chunks, each stored as `store` lays it out."""
    folder.mkdir()
    places = {}
    for rank, (offsets, sizes) in enumerate(boxes):
        part = tensor[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))]
        torch.save(store(part), stream := io.BytesIO())
        data = zstandard.compress(stream.getvalue(), 1) if compress else stream.getvalue()
        (folder / f"__{rank}_0.distcp").write_bytes(data)
        place = StorageInfo(f"__{rank}_0.distcp", 0, len(data))
        place.transform_descriptors = ["stream.zstd/1"] if compress else None
        places[md.MetadataIndex("w", offsets)] = place
    chunks = [md.ChunkStorageMetadata(torch.Size(o), torch.Size(n)) for o, n in boxes]
    entry = md.TensorStorageMetadata(md.TensorProperties(tensor.dtype), tensor.shape, chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(md.Metadata({"w": entry}, None, places)))
    return folder


def random_tiling(rng, shape):
    boxes = [([0] * len(shape), list(shape))]
    for _ in range(rng.randrange(8)):
        offsets, sizes = rng.choice(boxes)
        if sizes[dim := rng.randrange(len(shape))] > 1:
            other = (offsets.copy(), sizes.copy())
            sizes[dim] = rng.randrange(1, sizes[dim])
            other[0][dim] += sizes[dim]
            other[1][dim] -= sizes[dim]
            boxes.append(other)
    return boxes


def random_storage(rng, part):
    order = rng.sample(range(part.ndim), part.ndim)
    back = sorted(range(part.ndim), key=order.__getitem__)
    return rng.choice(
        [
            part.contiguous().clone(),
            part.permute(order).clone(memory_format=torch.contiguous_format).permute(back),
            part,  # a view, which is saved with all of its storage
            torch.conj_physical(part).contiguous().conj() if part.is_complex() else part.clone(),
        ]
    )
