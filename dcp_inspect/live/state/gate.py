"""Calls each Stateful's `state_dict` in such a way that its collectives cannot hang.

Every collective is intercepted, and goes ahead only once all its ranks have reached the same one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from dcp_inspect.live.state.board import Board, group_name
from dcp_inspect.values.in_memory.pieces import describe_error
from dcp_inspect.values.in_memory.records import Inventory, Stop
from dcp_inspect.values.torch_private import TorchDispatchMode, collective_group

_TO_ONE_PEER = ("send", "recv")


class _Stopped(BaseException):
    """Not an Exception, so that it passes through the user's handlers."""


class _Gate(TorchDispatchMode):
    def __init__(self, board: Board, turn: int, holders: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._board, self._turn, self._holders = board, turn, set(holders)
        self.passed: Counter[str] = Counter()
        self.stop: Stop | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor turns it into plain operators, which come back here
        group = collective_group(func, args)
        if group is not None:
            operation = func.__name__.partition(".")[0].strip("_")
            self.stop = self.stop or self._obstacle(operation, group, args)
            if self.stop:
                raise _Stopped
        return func(*args, **(kwargs or {}))

    def _obstacle(
        self, operation: str, group: dist.ProcessGroup, args: tuple[Any, ...]
    ) -> Stop | None:
        members = dist.get_process_group_ranks(group)
        if operation in _TO_ONE_PEER:
            members = [dist.get_global_rank(group, args[2])]
        if without := [rank for rank in members if rank not in self._holders]:
            return Stop(operation, tuple(without))
        name = group_name(members)
        if operation.startswith(_TO_ONE_PEER):
            # These may be posted in any order, so waiting for the peer here could deadlock.
            self.passed["point to point"] += 1
            return None
        self.passed[name] += 1
        meeting = f"gate/{self._turn}/{name}/{self.passed[name]}/{operation}"
        absent = self._meet(meeting, members)
        return Stop(operation, tuple(absent)) if absent else None

    def _meet(self, meeting: str, members: list[int]) -> list[int]:
        """The members that will not come."""
        board, (place, _, operation) = self._board, meeting.rpartition("/")
        first = board.store.compare_set(place, "", operation).decode()
        if first != operation:
            return [rank for rank in members if rank != board.rank]
        board.store.set(f"{meeting}/{board.rank}", "1")
        board.store.add(meeting, 1)

        def complete() -> bool:
            return board.count(meeting) == len(members)

        def gone() -> list[int]:
            left = f"left/{self._turn}"
            return board.signed(left, members) if board.count(left) else []

        board.wait(lambda: complete() or bool(gone()))
        # One who has left may have passed this very gate, so the count has the last word.
        if complete():
            return []
        board.store.add(meeting, -1)  # or a latecomer would go ahead without us
        absent = set(members) - set(board.signed(meeting, members))
        return sorted(absent or set(members) - {board.rank})


def resolve(state: Mapping[Any, Any], board: Board, inventory: Inventory) -> dict[Any, Any]:
    """`state` with each Stateful replaced by its state dict, or left out if that failed.

    All ranks take the keys in one order, so a difference in order cannot hang either.
    """
    statefuls = {str(key): key for key, value in state.items() if isinstance(value, Stateful)}
    inventory.statefuls = list(statefuls)
    resolved = dict(state)
    for turn, (name, holders) in enumerate(board.decide("keys", inventory.statefuls, _holders)):
        if name not in statefuls:
            continue
        key, gate = statefuls[name], _Gate(board, turn, holders)
        try:
            with gate:
                resolved[key] = state[key].state_dict()
        except (_Stopped, Exception) as error:
            del resolved[key]
            if not gate.stop:
                inventory.raised[name] = describe_error(error)
        board.store.set(f"left/{turn}/{board.rank}", "1")
        board.store.add(f"left/{turn}", 1)
        if gate.stop:
            inventory.stopped[name] = gate.stop
        if gate.passed:
            inventory.communicating.add(name)
    return resolved


def _holders(names: dict[int, list[str]]) -> list[tuple[str, list[int]]]:
    holders: dict[str, list[int]] = {}
    for rank, own in names.items():
        for name in own:
            holders.setdefault(name, []).append(rank)
    return sorted(holders.items())
