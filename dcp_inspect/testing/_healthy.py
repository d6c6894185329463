"""A checkpoint of several ranks, written in this process by torch's own writer."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from dcp_inspect.errors import UsageError
from dcp_inspect.formats.names import METADATA
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.testing._files import new_folder

_SHAPES = {
    "embed.weight": (64, 32),
    "layers.0.qkv.weight": (96, 32),
    "layers.0.out.weight": (32, 32),
    "layers.0.norm.weight": (32,),
    "head.weight": (64, 32),
}


def healthy(
    dest: PathLike,
    state_dict: Mapping[str, Any] | None = None,
    *,
    ranks: int = 4,
    step: int = 1,
    rank_local: bool = False,
) -> Path:
    """Save as `ranks` ranks would, with tensors sharded by rows. No process is started.

    With no `state_dict`, it is a small model and its Adam state, whose values depend only on
    `step`. `rank_local` gives what `use_collectives=False` does. `dest` is a new or empty folder.

    >>> good = testing.healthy("good", ranks=4, step=10)
    """
    from dcp_inspect.holdings.torch_private import flatten_state_dict

    if ranks < 1:
        raise UsageError(f"`ranks` must be 1 or more, not {ranks}.")
    flat, paths = flatten_state_dict(_state(step) if state_dict is None else dict(state_dict))
    with new_folder(dest) as folder:
        _save(folder, flat, paths, ranks, rank_local)
    return folder


def _state(step: int) -> dict[str, Any]:
    import torch

    same_in_all_steps = torch.Generator().manual_seed(0)
    new_in_this_step = torch.Generator().manual_seed(step + 1)
    model, adam = {}, {}
    for name, shape in _SHAPES.items():
        initial = _random(shape, same_in_all_steps)
        change = _random(shape, new_in_this_step)
        model[name] = initial + change / 64
        adam[name] = {
            "step": torch.tensor(float(step)),
            "exp_avg": change / 8,
            "exp_avg_sq": change * change / 64 + 2**-30,
        }
    groups = [{"lr": 0.001, "params": list(_SHAPES)}]
    return {"model": model, "optim": {"state": adam, "param_groups": groups}, "step": step}


def _random(shape: tuple[int, ...], generator: Any) -> Any:
    """Whole numbers scaled by a power of two, which are the same on every platform."""
    import torch

    return torch.randint(-(2**20), 2**20, shape, generator=generator, device="cpu") / 2**23


class _Planner:
    """Stands in for a save planner. The writer asks it only for each item's data."""

    def __init__(self, flat: dict[str, Any]) -> None:
        self.flat = flat

    def resolve_data(self, item: Any) -> Any:
        import torch

        value = self.flat[item.index.fqn]
        if item.tensor_data is None:
            buffer = io.BytesIO()
            torch.save(value, buffer)
            return buffer
        chunk = item.tensor_data.chunk
        return value.narrow(0, chunk.offsets[0], chunk.sizes[0]) if value.ndim else value


def _save(folder: Path, flat: dict[str, Any], paths: Any, ranks: int, rank_local: bool) -> None:
    from torch.distributed.checkpoint import FileSystemWriter, SavePlan

    items_by_rank = _items_by_rank(flat, ranks, rank_local)
    writer = FileSystemWriter(folder, sync_files=False)
    planner: Any = _Planner(flat)
    plans = writer.prepare_global_plan([SavePlan(items) for items in items_by_rank])
    results = [writer.write_data(plan, planner).wait() for plan in plans]
    if not rank_local:
        all_items = list(chain.from_iterable(items_by_rank))
        writer.finish(_metadata(flat, all_items, paths), results)
        return
    for rank, items in enumerate(items_by_rank):
        writer.finish(_metadata(flat, items, paths), [results[rank]])
        (folder / METADATA).rename(folder / f"__{rank}{METADATA}")


def _items_by_rank(flat: dict[str, Any], ranks: int, rank_local: bool) -> list[list[Any]]:
    """What each rank writes. In a rank-local save that is all that it holds."""
    items: list[list[Any]] = [[] for _ in range(ranks)]
    turns = cycle(range(ranks))
    for key, value in flat.items():
        pieces = _write_items(key, value, ranks)
        is_replicated = len(pieces) < ranks
        if is_replicated and not rank_local:  # torch has the ranks take turns with these
            items[next(turns)] += pieces
            continue
        for rank, piece in zip(range(ranks), cycle(pieces)):
            # The empty shards past a tensor's end have one offset, which torch writes once.
            if rank_local or rank == 0 or piece.index != pieces[rank - 1].index:
                items[rank].append(piece)
    return items


def _write_items(key: str, value: Any, ranks: int) -> list[Any]:
    import torch
    from torch.distributed.checkpoint.metadata import (
        ChunkStorageMetadata,
        MetadataIndex,
        TensorProperties,
    )
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    if not isinstance(value, torch.Tensor):
        return [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)]
    properties = TensorProperties(value.dtype)
    items = []
    for offsets, sizes in _row_boxes(tuple(value.shape), ranks):
        chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        data = TensorWriteData(chunk, properties, value.shape)
        index = MetadataIndex(key, chunk.offsets)
        items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
    return items


def _row_boxes(shape: tuple[int, ...], ranks: int) -> list[tuple[list[int], list[int]]]:
    """Each rank's offsets and sizes under `Shard(0)`. A scalar has just one box."""
    if not shape:
        return [([], [])]
    rows, *other_sizes = shape
    rows_per_rank = math.ceil(rows / ranks)
    boxes = []
    for rank in range(ranks):
        start = min(rank * rows_per_rank, rows)
        offsets = [start] + [0] * len(other_sizes)
        boxes.append((offsets, [min(rows_per_rank, rows - start), *other_sizes]))
    return boxes


def _metadata(flat: dict[str, Any], items: list[Any], paths: Any) -> Any:
    from torch.distributed.checkpoint.metadata import (
        BytesStorageMetadata,
        Metadata,
        TensorStorageMetadata,
    )

    entries: dict[str, Any] = dict.fromkeys(flat)
    for item in items:
        key, data = item.index.fqn, item.tensor_data
        if data is None:
            entries[key] = BytesStorageMetadata()
            continue
        if entries[key] is None:
            entries[key] = TensorStorageMetadata(data.properties, data.size, [])
        entries[key].chunks.append(data.chunk)
    return Metadata(entries, paths)
