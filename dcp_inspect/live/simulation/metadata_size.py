"""About how large the `.metadata` of a simulated save would be.

The real one has several objects for each of millions of chunks. So torch's own classes are pickled
for a sample of the keys, with one chunk each and then with more, and the result is scaled up.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp

from dcp_inspect.holdings.torch_private import StorageInfo
from dcp_inspect.live.simulation.records import Path
from dcp_inspect.live.simulation.saving import WrittenKey

_SAMPLED_KEYS = 256
_SAMPLED_CHUNKS = 16


def metadata_size(
    written: Mapping[str, WrittenKey], paths: Mapping[str, Path], file_size: int
) -> int:
    """`file_size` is that of a typical data file, since offsets in it are stored."""
    keys = list(written)
    places = np.unique(np.linspace(0, len(keys) - 1, min(len(keys), _SAMPLED_KEYS)).astype(int))
    sample = {keys[place]: written[keys[place]] for place in places}
    empty = _pickled_size({}, paths, 0, file_size)
    with_one = _pickled_size(sample, paths, 1, file_size)
    with_more = _pickled_size(sample, paths, _SAMPLED_CHUNKS, file_size)
    sampled_more = sum(min(len(one.rows), _SAMPLED_CHUNKS) - 1 for one in sample.values())
    all_more = sum(len(one.rows) - 1 for one in written.values())
    per_key = (with_one - empty) / max(len(sample), 1)
    per_chunk = (with_more - with_one) / max(sampled_more, 1)
    return round(empty + per_key * len(written) + per_chunk * all_more)


def _pickled_size(
    written: Mapping[str, WrittenKey], paths: Mapping[str, Path], chunks: int, file_size: int
) -> int:
    tensors: dict[str, Any] = {}
    storage = {}
    file_name = "__1000_0.distcp"  # shared by a file's entries, so it costs a reference in each
    for key, one in written.items():
        example, (_, boxes) = one.spread.example, one.spread.held
        place = StorageInfo(file_name, file_size // 2, int(one.lengths[0]))
        if example.shape is None:
            tensors[key] = dcp.BytesStorageMetadata()
            storage[dcp.MetadataIndex(_copy(key))] = place
            continue
        properties = dcp.TensorProperties(getattr(torch, example.dtype or ""))
        tensors[key] = dcp.TensorStorageMetadata(properties, torch.Size(example.shape), [])
        rows = one.rows[:: max(1, len(one.rows) // chunks)][:chunks]
        for number, (offsets, sizes) in enumerate(boxes[rows]):
            chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            tensors[key].chunks.append(chunk)
            place = StorageInfo(file_name, place.offset, place.length)
            storage[dcp.MetadataIndex(_copy(key), offsets, number)] = place
    planner_data = {key: paths[key] for key in written}
    return len(pickle.dumps(dcp.Metadata(tensors, planner_data, storage)))


def _copy(key: str) -> str:
    """Each rank sends its own string, so pickle spells the key out for every chunk."""
    return key.encode().decode()
