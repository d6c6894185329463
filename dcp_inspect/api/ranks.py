"""Whatever needs running ranks. Importing this module does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dcp_inspect.live.launcher.run import DEFAULT_TIMEOUT, run
from dcp_inspect.results.launch import RankValues

_T = TypeVar("_T")


def launch(
    fn: Callable[..., _T],
    world_size: int,
    args: Sequence[Any] = (),
    timeout: float | None = DEFAULT_TIMEOUT,
    device: str = "auto",
) -> RankValues[_T]:
    """Run `fn(*args)` on `world_size` fresh ranks, with the process group ready.

    `fn` may come from a notebook cell. Returns each rank's value, by rank. Raises `LaunchError`
    for the rank that failed first, or with every rank's line after `timeout` seconds.

    `device="auto"` gives each rank a GPU over NCCL if there are enough, and otherwise uses the CPU
    over gloo. `"cuda"` shares too few GPUs over gloo. `"cpu"` never uses one.
    """
    values, devices = run(fn, world_size, args, timeout, device)
    return RankValues(values, devices.device, devices.backend)
