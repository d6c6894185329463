"""Scenarios in which ranks disagree about their keys."""

from __future__ import annotations

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dcp_inspect.live.trips.tensors import counting, distributed
from dcp_inspect.scenarios._report import Scenario, case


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
