"""torch's own answers about sharding and deduplication, with no process group."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint._dedup_save_plans import dedup_save_plans
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import Replicate, Shard, _utils
from torch.distributed.tensor.placement_types import _StridedShard

from dcp_inspect.formats.dialects.dcp_metadata import DCP
from dcp_inspect.formats.index import UNKNOWN, Index, TensorEntry
from dcp_inspect.geometry.boxes import Boxes
from dcp_inspect.storage.store import FileInfo


def torch_placement(text):
    name, _, rest = text.partition("(")
    numbers = [int(number) for number in rest.rstrip(")").split(",") if number]
    if name == "StridedShard":
        return _StridedShard(numbers[0], split_factor=numbers[1])
    return Shard(*numbers) if name == "Shard" else Replicate()


def torch_boxes(shape, mesh_shape, placements):
    """(offsets, sizes) for each mesh coordinate, in row-major order."""
    return _torch_boxes(tuple(shape), tuple(mesh_shape), tuple(placements))


@cache
def _torch_boxes(shape, mesh_shape, placements):
    compute = getattr(_utils, "_compute_local_shape_and_global_offset", None)
    if compute is None:
        pytest.skip("this torch gives shard offsets only inside a process group")
    objects = [torch_placement(placement) for placement in placements]
    return [
        compute(shape, mesh_shape, list(coordinate), objects)[::-1]
        for coordinate in itertools.product(*map(range, mesh_shape))
    ]


def row_major(*shape):
    return np.arange(np.prod(shape)).reshape(shape)


def saved(tensors, world_size, lowest=False, **fields):
    """The index of a save of `{key: (shape, mesh ranks, placements)}`, deduplicated by torch."""
    items = [[] for _ in range(world_size)]
    for key, (shape, ranks, placements) in tensors.items():
        boxes = torch_boxes(shape, np.shape(ranks), placements)
        for rank, box in zip(np.ravel(ranks), boxes, strict=True):
            chunk = ChunkStorageMetadata(*map(torch.Size, box))
            data = TensorWriteData(chunk, TensorProperties(torch.float32), torch.Size(shape))
            where = MetadataIndex(key, chunk.offsets)
            items[rank].append(WriteItem(where, WriteItemType.SHARD, tensor_data=data))
    chunks = {key: (shape, []) for key, (shape, _, _) in tensors.items()}
    for rank, plan in enumerate(dedup_save_plans([SavePlan(own) for own in items], lowest)):
        for item in plan.items:
            chunk = item.tensor_data.chunk
            chunks[item.index.fqn][1].append((tuple(chunk.offsets), tuple(chunk.sizes), rank))
    return index_of(chunks, world_size, **fields)


def index_of(tensors, world_size, dialect=DCP, **fields):
    """An index of `{key: (shape, [(offsets, sizes, writer), ...])}`, with a file for each rank."""
    entries, files, lengths = {}, [], []
    for key, (shape, chunks) in tensors.items():
        chunks = sorted(chunks)
        boxes = Boxes.of([chunk[:2] for chunk in chunks], len(shape))
        entries[key] = TensorEntry(key, tuple(shape), "float32", boxes, len(files))
        files += [chunk[2] for chunk in chunks]
        lengths += (4 * boxes.numel + 1000).tolist()
    names = tuple(f"__{rank}_0.distcp" for rank in range(max(files, default=0) + 1))
    file, zeros = np.array(files, np.int64), np.zeros(len(files), np.int64)
    return Index(
        dialect=dialect,
        keys=tuple(tensors),
        tensors=entries,
        objects={},
        file=file,
        file_offset=zeros,
        file_length=np.array(lengths, np.int64),
        transform=zeros,
        file_names=names,
        file_ranks=np.arange(len(names)) if world_size else np.full(len(names), UNKNOWN),
        transform_sets=((),),
        listing={f"__{r}_0.distcp": FileInfo(r in files, None) for r in range(world_size or 0)},
        metadata_files=(".metadata",),
        world_size=world_size,
        **fields,
    )


def assert_reproduces(index, key, layout):
    """By torch's offsets, each candidate gives the stored chunks, and each writer holds its own."""
    tensor = index.tensors[key]
    stored, writers = list(tensor.chunks), index.rank[tensor.rows].tolist()
    for number, (mesh_shape, placements) in enumerate(layout.candidates):
        boxes = torch_boxes(tensor.shape, mesh_shape, placements)
        assert set(boxes) == set(stored), (key, mesh_shape, placements)
        held = layout.held_boxes(number)
        box_of = dict(zip(held.ranks.tolist(), held.boxes, strict=True))
        assert [box_of[rank] for rank in layout.candidate(number).mesh.ranks.ravel()] == boxes
        for chunk, writer in zip(stored, writers, strict=True):
            assert writer == UNKNOWN or box_of[writer] == chunk, (key, mesh_shape, placements)
        assert held.ranks[held.wrote].tolist() == sorted(set(writers) - {UNKNOWN})
        assert [stored[chunk] for chunk in held.chunks] == list(held.boxes)
