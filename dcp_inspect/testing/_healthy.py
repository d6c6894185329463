"""A checkpoint of several ranks, written in this process by torch's own writer."""

from __future__ import annotations

import io
from collections.abc import Mapping
from itertools import cycle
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

    start, drift = torch.Generator().manual_seed(0), torch.Generator().manual_seed(step + 1)
    model, adam = {}, {}
    for name, shape in _SHAPES.items():
        # Whole numbers scaled by powers of two are the same on every platform.
        first, change = (
            torch.randint(-(2**20), 2**20, shape, generator=generator, device="cpu") / 2**23
            for generator in (start, drift)
        )
        model[name] = first + change / 64
        adam[name] = {
            "step": torch.tensor(float(step)),
            "exp_avg": change / 8,
            "exp_avg_sq": change * change / 64 + 2**-30,
        }
    groups = [{"lr": 0.001, "params": list(_SHAPES)}]
    return {"model": model, "optim": {"state": adam, "param_groups": groups}, "step": step}


class _Values:
    """All that the writer asks of a planner."""

    def __init__(self, flat: dict[str, Any]) -> None:
        self.flat = flat

    def resolve_data(self, item: Any) -> Any:
        import torch

        value = self.flat[item.index.fqn]
        if item.tensor_data is None:
            torch.save(value, buffer := io.BytesIO())
            return buffer
        chunk = item.tensor_data.chunk
        return value.narrow(0, chunk.offsets[0], chunk.sizes[0]) if value.ndim else value


def _save(folder: Path, flat: dict[str, Any], paths: Any, ranks: int, rank_local: bool) -> None:
    from torch.distributed.checkpoint import FileSystemWriter, SavePlan

    items = _items_by_rank(flat, ranks, rank_local)
    writer = FileSystemWriter(folder, sync_files=False)
    planner: Any = _Values(flat)
    plans = writer.prepare_global_plan([SavePlan(own) for own in items])
    results = [writer.write_data(plan, planner).wait() for plan in plans]
    if not rank_local:
        writer.finish(_metadata(flat, [item for own in items for item in own], paths), results)
        return
    for rank, own in enumerate(items):
        writer.finish(_metadata(flat, own, paths), [results[rank]])
        (folder / METADATA).rename(folder / f"__{rank}{METADATA}")


def _items_by_rank(flat: dict[str, Any], ranks: int, rank_local: bool) -> list[list[Any]]:
    """As deduplication does, write each offset once, and spread what all hold over the ranks."""
    items: list[list[Any]] = [[] for _ in range(ranks)]
    turns = cycle(range(ranks))
    for key, value in flat.items():
        pieces = _write_items(key, value, ranks)
        if len(pieces) < ranks and not rank_local:
            items[next(turns)] += pieces
            continue
        for rank, piece in zip(range(ranks), cycle(pieces)):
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
    boxes: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((), ())]
    if value.ndim:
        rows, *rest = value.shape
        each = -(-rows // ranks)
        starts = [min(rank * each, rows) for rank in range(ranks)]
        boxes = [((at, *[0] * len(rest)), (min(each, rows - at), *rest)) for at in starts]
    properties = TensorProperties(value.dtype)
    chunks = [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
    return [
        WriteItem(
            MetadataIndex(key, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, value.shape),
        )
        for chunk in chunks
    ]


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
        entries[key] = entries[key] or TensorStorageMetadata(data.properties, data.size, [])
        entries[key].chunks.append(data.chunk)
    return Metadata(entries, paths)
