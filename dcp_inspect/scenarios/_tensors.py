"""Scenarios about tensors that bring their own shards."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.live.trips.tensors import counting, distributed
from dcp_inspect.scenarios._report import Scenario, case
from dcp_inspect.values import torch_private

_SHAPE = (10, 12)


def _table(mesh: DeviceMesh) -> torch.Tensor:
    return counting(_SHAPE).to(mesh.device_type)


def _whole(mesh: DeviceMesh) -> dict[str, Any]:
    return {"table": _table(mesh)}


def _by_rows(mesh: DeviceMesh) -> dict[str, Any]:
    return {"table": distributed(counting(_SHAPE), mesh, "Shard(0)")}


def _whole_is_in_order(state: dict[str, Any]) -> None:
    """Holds only if every shard was saved at its true global offset."""
    if type(state["table"]) is torch.Tensor:
        assert torch.equal(state["table"].cpu(), counting(_SHAPE)), "the shards are misplaced"


def _sharded(whole: torch.Tensor, dim: int, owners: Sequence[int], inner: Any = None) -> Any:
    """A ShardedTensor cut along `dim`. `inner` turns this rank's shard into a further one."""
    boxes = shard_boxes(whole.shape, [len(owners)], f"Shard({dim})")
    everywhere = [
        torch_private.ShardMetadata(list(offsets), list(sizes), f"rank:{owner}/{whole.device}")
        for (offsets, sizes), owner in zip(boxes, owners, strict=True)
    ]
    mine = everywhere[owners.index(dist.get_rank())]
    part = whole.narrow(dim, mine.shard_offsets[dim], mine.shard_sizes[dim]).contiguous()
    local = torch_private.LocalShard(inner(part) if inner else part, mine)
    return torch_private.sharded_tensor([local], everywhere, tuple(whole.shape), whole.dtype)


def _nested(tp_dim: int, mesh: DeviceMesh) -> dict[str, Any]:
    """Tensor parallelism cuts first, and FSDP then cuts the rows of each part."""
    dp, tp = (dist.get_process_group_ranks(mesh.get_group(name)) for name in ("dp", "tp"))
    return {"table": _sharded(_table(mesh), tp_dim, tp, partial(_sharded, dim=0, owners=dp))}


def nested_sharded_tensors() -> Scenario:
    rows, columns, mesh = partial(_nested, 0), partial(_nested, 1), {"dp": 2, "tp": 2}
    to_whole = partial(case, load_build=_whole, verify=_whole_is_in_order)
    return Scenario(
        "ShardedTensors inside ShardedTensors, as in the old FSDP + TP",
        [
            case(
                "nested to nested on another mesh",
                rows,
                mesh,
                {"dp": 3, "tp": 2},
                load_build=columns,
            ),
            to_whole("rows of rows to a whole tensor", rows, mesh, 1),
            to_whole("rows of columns to a whole tensor", columns, mesh, 1),
            case("DTensor to nested", _by_rows, 3, mesh, load_build=rows),
            case(
                "without flattening",
                rows,
                mesh,
                planner=DefaultSavePlanner(flatten_sharded_tensors=False),
                expected="save-failed",
            ),
        ],
    )


def _column_blocks(owners: Sequence[int], mesh: DeviceMesh) -> dict[str, Any]:
    """`owners` has the rank of each block of columns."""
    width, table = _SHAPE[1] // len(owners), _table(mesh)
    starts = [block * width for block, owner in enumerate(owners) if owner == dist.get_rank()]
    blocks = [table[:, start : start + width].contiguous() for start in starts]
    local = torch_private.LocalShardsWrapper(blocks, [(0, start) for start in starts])
    shape, stride = table.shape, table.stride()
    return {"table": DTensor.from_local(local, mesh, [Shard(1)], shape=shape, stride=stride)}


class _DealtRows(torch.Tensor):
    """A Checkpointable: rows are dealt to the ranks in turn, and each is a chunk of its own."""

    rows: dict[int, torch.Tensor]

    @staticmethod
    def of(whole: torch.Tensor) -> _DealtRows:
        # The tensor itself only carries the global shape, so it needs no memory.
        dealt = whole.new_zeros(()).expand(whole.shape).as_subclass(_DealtRows)
        mine = range(dist.get_rank(), len(whole), dist.get_world_size())
        dealt.rows = {row: whole[row : row + 1].clone() for row in mine}
        return dealt

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size((n, 0)), row.shape) for n, row in self.rows.items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        return self.rows[index.offset[0]]


def _dealt(mesh: DeviceMesh) -> dict[str, Any]:
    return {"table": _DealtRows.of(_table(mesh))}


def _wrapper_obstacle(device: str) -> str | None:
    """Early releases of the wrapper take neither no shards, nor the view that DTensor makes."""
    try:
        torch_private.LocalShardsWrapper([], [])
        both = torch_private.LocalShardsWrapper([torch.zeros(2, 1)] * 2, [(0, 0), (0, 1)])
        both.view_as(both)
    except (AssertionError, IndexError, RuntimeError):
        return f"several shards or none on a rank need a newer torch than {torch.__version__}"
    return None


def custom_shards() -> Scenario:
    several, idle = partial(_column_blocks, (0, 1, 0, 1)), partial(_column_blocks, (0, 2, 2))
    to_whole = partial(case, load_build=_whole, verify=_whole_is_in_order)
    return Scenario(
        "LocalShardsWrapper, and a Checkpointable tensor subclass",
        [
            case("several shards to none on a rank", several, 2, 3, load_build=idle),
            to_whole("none on a rank to a whole tensor", idle, 3, 1),
            case("Checkpointable on more ranks", _dealt, 2, 3),
            to_whole("Checkpointable to a whole tensor", _dealt, 3, 1),
        ],
        _wrapper_obstacle,
    )
