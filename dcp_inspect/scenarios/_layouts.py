"""Scenarios about layouts: DTensors, tensors that bring their own shards, and uneven keys."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.holdings import torch_private
from dcp_inspect.live.trips.phases import rank_local_obstacle
from dcp_inspect.live.trips.tensors import counting, distributed
from dcp_inspect.scenarios._report import Case, Scenario, case
from dcp_inspect.wording import shape_text

_SHAPE = (10, 12)


def _build(shape: Sequence[int], layouts: dict[str, str], mesh: DeviceMesh) -> dict[str, DTensor]:
    """A tensor for each key of `layouts`. No number is in two of them, so a mix-up shows."""
    state = {}
    for number, (key, placements) in enumerate(layouts.items()):
        state[key] = distributed(counting(shape, start=number * prod(shape)), mesh, placements)
    return state


def _all_pairs(
    save_mesh: tuple[int, ...],
    load_mesh: tuple[int, ...],
    shape: tuple[int, ...] = (7, 5),
    choices: tuple[str, ...] = ("R", "S(0)", "S(1)"),
) -> Case:
    """One key for each pair of placements, so that one save and one load try them all."""
    save, load = {}, {}
    for saved in product(choices, repeat=len(save_mesh)):
        for loaded in product(choices, repeat=len(load_mesh)):
            saved_as, loaded_as = ",".join(saved), ",".join(loaded)
            key = f"{saved_as} to {loaded_as}"
            save[key], load[key] = saved_as, loaded_as
    name = f"mesh {shape_text(save_mesh)} to {shape_text(load_mesh)}, shape {shape_text(shape)}"
    load_build = partial(_build, shape, load)
    return case(name, partial(_build, shape, save), save_mesh, load_mesh, load_build=load_build)


def resharding() -> Scenario:
    return Scenario(
        "every pair of Replicate and Shard, on 1-D, 2-D and 3-D meshes",
        [
            _all_pairs((4,), (4,), (8, 12)),
            _all_pairs((4,), (3,)),
            _all_pairs((2, 2), (2, 2)),
            _all_pairs((2, 2), (3, 2), (2, 9, 4), ("R", "S(1)", "S(2)")),
            _all_pairs((2, 2, 2), (2, 2, 2)),
            _all_pairs((2, 2, 2), (3,)),
        ],
    )


def rank_local() -> Scenario:
    rows = partial(_build, (8, 8), {"weight": "Shard(0)"})
    columns = partial(_build, (8, 8), {"weight": "Shard(1)"})
    local = partial(case, use_collectives=False)
    return Scenario(
        "a save without collectives loads only on the layout that made it",
        [
            local("same layout", rows, 4),
            local("other placement", rows, 4, load_build=columns, expected="not-restored"),
            local("fewer ranks", rows, 4, 2, expected="not-restored"),
        ],
        lambda device: rank_local_obstacle(),
    )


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


# A case that loads into one plain tensor.
_to_whole = partial(case, load_build=_whole, verify=_whole_is_in_order)


def _sharded(whole: torch.Tensor, dim: int, owners: Sequence[int], inner: Any = None) -> Any:
    """A ShardedTensor cut along `dim`. `inner` turns this rank's shard into a further one."""
    boxes = shard_boxes(whole.shape, [len(owners)], f"Shard({dim})")
    all_shards = [
        torch_private.ShardMetadata(list(offsets), list(sizes), f"rank:{owner}/{whole.device}")
        for (offsets, sizes), owner in zip(boxes, owners, strict=True)
    ]
    mine = all_shards[owners.index(dist.get_rank())]
    part = whole.narrow(dim, mine.shard_offsets[dim], mine.shard_sizes[dim]).contiguous()
    local = torch_private.LocalShard(inner(part) if inner else part, mine)
    return torch_private.sharded_tensor([local], all_shards, tuple(whole.shape), whole.dtype)


def _nested(tp_dim: int, mesh: DeviceMesh) -> dict[str, Any]:
    """Tensor parallelism cuts first, and FSDP then cuts the rows of each part."""
    dp_ranks = dist.get_process_group_ranks(mesh.get_group("dp"))
    tp_ranks = dist.get_process_group_ranks(mesh.get_group("tp"))
    cut_rows = partial(_sharded, dim=0, owners=dp_ranks)
    return {"table": _sharded(_table(mesh), tp_dim, tp_ranks, inner=cut_rows)}


def nested_sharded_tensors() -> Scenario:
    rows, columns = partial(_nested, 0), partial(_nested, 1)
    mesh, wider = {"dp": 2, "tp": 2}, {"dp": 3, "tp": 2}
    unflattened = DefaultSavePlanner(flatten_sharded_tensors=False)
    return Scenario(
        "ShardedTensors inside ShardedTensors, as in the old FSDP + TP",
        [
            case("nested to nested on another mesh", rows, mesh, wider, load_build=columns),
            _to_whole("rows of rows to a whole tensor", rows, mesh, 1),
            _to_whole("rows of columns to a whole tensor", columns, mesh, 1),
            case("DTensor to nested", _by_rows, 3, mesh, load_build=rows),
            case("without flattening", rows, mesh, planner=unflattened, expected="save-failed"),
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
    """In early releases, the wrapper fails if it has no shard, or has several and is viewed."""
    try:
        torch_private.LocalShardsWrapper([], [])
        both = torch_private.LocalShardsWrapper([torch.zeros(2, 1)] * 2, [(0, 0), (0, 1)])
        both.view_as(both)
    except (AssertionError, IndexError, RuntimeError):
        return f"several shards or none on a rank need a newer torch than {torch.__version__}"
    return None


def custom_shards() -> Scenario:
    several = partial(_column_blocks, (0, 1, 0, 1))
    idle = partial(_column_blocks, (0, 2, 2))  # rank 1 has no block
    return Scenario(
        "LocalShardsWrapper, and a Checkpointable tensor subclass",
        [
            case("several shards to none on a rank", several, 2, 3, load_build=idle),
            _to_whole("none on a rank to a whole tensor", idle, 3, 1),
            case("Checkpointable on more ranks", _dealt, 2, 3),
            _to_whole("Checkpointable to a whole tensor", _dealt, 3, 1),
        ],
        _wrapper_obstacle,
    )


class _Total:
    """A counter that is saved as its sum over all ranks, so its `state_dict` is a collective."""

    def __init__(self, count: float, device: str) -> None:
        self.count = torch.tensor(count, device=device)

    def state_dict(self) -> dict[str, Any]:
        total = self.count.clone()
        dist.all_reduce(total)
        return {"total": total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["total"] / dist.get_world_size()


def _backwards_on_odd_ranks(state: dict[str, Any]) -> dict[str, Any]:
    return dict(reversed(state.items())) if dist.get_rank() % 2 else state


def _only_on_rank_zero(key: str, state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != key or dist.get_rank() == 0}


def _plain(mesh: DeviceMesh) -> dict[str, Any]:
    weight = distributed(counting((6, 4)), mesh, "Shard(0)")
    return {"weight": weight, "bias": counting((4,), 100), "step": 12}


def _half_a_dtensor(mesh: DeviceMesh) -> dict[str, Any]:
    # The planner would log the refusal that it also raises.
    logging.getLogger("torch.distributed.checkpoint.default_planner").setLevel(logging.ERROR)
    return _only_on_rank_zero("weight", _plain(mesh))


def _totals(mesh: DeviceMesh) -> dict[str, Any]:
    return {"tokens": _Total(4096.0, mesh.device_type), "samples": _Total(8.0, mesh.device_type)}


def uneven_keys() -> Scenario:
    return Scenario(
        "keys that are reordered or missing between ranks",
        [
            case("values in another order", lambda m: _backwards_on_odd_ranks(_plain(m)), 2, 3),
            case("a value on one rank only", lambda m: _only_on_rank_zero("bias", _plain(m)), 2, 3),
            case("a DTensor on one rank only", _half_a_dtensor, 2, expected="shards-missing"),
            case("collective Statefuls in one order", _totals, 2),
            case(
                "collective Statefuls in another order",
                lambda mesh: _backwards_on_odd_ranks(_totals(mesh)),
                2,
                expected="stateful-order",
            ),
            case(
                "a collective Stateful on one rank only",
                lambda mesh: _only_on_rank_zero("samples", _totals(mesh)),
                2,
                expected="stateful-missing",
            ),
        ],
    )
