"""Ranks agree through the process group's store, and call a user's code so that none can hang.

Unlike a collective, a wait on the store can be given up, and leaves the group usable.
`check_state` and `resume` call Statefuls inside `guarded`.
"""

from __future__ import annotations

import os
import pickle
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dcp_inspect.holdings.torch_private import TorchDispatchMode, collective_group, default_store

_Mine = TypeVar("_Mine")
_Answer = TypeVar("_Answer")
_VALUE_BYTES = 4 * 2**20  # TCPStore refuses large values
_TO_ONE_PEER = ("send", "recv")


class AbsentError(Exception):
    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks


def _group_name(ranks: Iterable[int]) -> str:
    return f"{zlib.crc32(repr(sorted(ranks)).encode()):08x}"


class Conversation:
    """Ranks are global, and the lowest one decides."""

    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.ranks = 0, [0]
        store: dist.Store = dist.HashStore()
        if dist.is_initialized():
            self.rank, store = dist.get_rank(), default_store()
            self.ranks = sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
        self._shared = dist.PrefixStore(f"dcp_inspect/{_group_name(self.ranks)}", store)
        # The number is kept in the store, so that a rank which skipped a call is not out of step.
        self._number = self._shared.add("conversation", 0)
        self.store = dist.PrefixStore(str(self._number), self._shared)

    def wait(self, done: Callable[[], bool]) -> bool:
        deadline, pause = time.monotonic() + self.timeout, 0.0005
        while not done():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return True

    def count(self, name: str) -> int:
        return int(self.store.get(name)) if self.store.check([name]) else 0

    def sign(self, name: str) -> None:
        self.store.set(f"{name}/{self.rank}", "1")
        self.store.add(name, 1)

    def signed(self, name: str, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self.store.check([f"{name}/{rank}"])]

    def decide(
        self, topic: str, mine: _Mine, judge: Callable[[dict[int, _Mine]], _Answer]
    ) -> _Answer:
        """Every rank contributes, one rank judges, and all get its answer."""
        leader, answer = self.ranks[0], f"{topic}/answer"
        self._put(f"{topic}/{self.rank}", mine)
        self.store.add(f"{topic}/count", 1)
        if not self.wait(lambda: self.count(f"{topic}/count") == len(self.ranks)):
            self.close()
            raise AbsentError(sorted(set(self.ranks) - set(self.signed(topic, self.ranks))))
        if self.rank == leader:
            self.close()
            verdict = judge(
                {rank: self._get(f"{topic}/{rank}", discard=True) for rank in self.ranks}
            )
            self._put(answer, verdict)
            # The store may live in this process, which must not end before all have read.
            self.wait(lambda: self.count(f"{topic}/read") == len(self.ranks) - 1)
            self._get(answer, discard=True)
            return verdict
        if not self.wait(lambda: self.store.check([answer])):
            raise AbsentError([leader])
        verdict = self._get(answer, discard=False)
        self.store.add(f"{topic}/read", 1)
        return verdict

    def close(self) -> None:
        """Whoever calls from now on starts the next conversation."""
        self._shared.compare_set("conversation", str(self._number), str(self._number + 1))

    def _put(self, name: str, value: object) -> None:
        data = zlib.compress(pickle.dumps(value), 1)
        starts = range(0, len(data), _VALUE_BYTES)
        for part, start in enumerate(starts):
            self.store.set(f"{name}/part{part}", data[start : start + _VALUE_BYTES])  # type: ignore[arg-type]
        self.store.set(name, str(len(starts)))

    def _get(self, name: str, discard: bool) -> Any:
        parts = [f"{name}/part{part}" for part in range(int(self.store.get(name)))]
        value = pickle.loads(zlib.decompress(b"".join(map(self.store.get, parts))))
        for part in parts if discard else ():
            self.store.delete_key(part)
        return value


class HeldCollective(NamedTuple):
    """A collective that was held back, because `absent` would never have joined it."""

    operation: str
    absent: tuple[int, ...]


class _Stopped(BaseException):
    """Not an Exception, so that it passes through the user's handlers."""


class CollectiveGuard(TorchDispatchMode):
    """Lets a collective go ahead only once all its ranks have reached the same one."""

    def __init__(self, talk: Conversation, turn: int, holders: Sequence[int] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._talk, self._turn, self._holders = talk, turn, set(holders or talk.ranks)
        self._lets_others_join = holders is None
        self.passed: Counter[str] = Counter()
        self.stop: HeldCollective | None = None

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
    ) -> HeldCollective | None:
        members = dist.get_process_group_ranks(group)
        if operation in _TO_ONE_PEER:
            members = [dist.get_global_rank(group, args[2])]
        without = tuple(rank for rank in members if rank not in self._holders)
        if without:
            return None if self._lets_others_join else HeldCollective(operation, without)
        name = _group_name(members)
        if operation.startswith(_TO_ONE_PEER):
            # These may be posted in any order, so waiting for the peer here could deadlock.
            self.passed["point to point"] += 1
            return None
        self.passed[name] += 1
        place = f"collective/{self._turn}/{name}/{self.passed[name]}"
        absent = self._meet(place, operation, members)
        return HeldCollective(operation, tuple(absent)) if absent else None

    def _meet(self, place: str, operation: str, members: list[int]) -> list[int]:
        """The members that will not come."""
        talk, meeting = self._talk, f"{place}/{operation}"
        first = talk.store.compare_set(place, "", operation).decode()
        if first != operation:
            return [rank for rank in members if rank != talk.rank]
        talk.sign(meeting)

        def complete() -> bool:
            return talk.count(meeting) == len(members)

        def gone() -> list[int]:
            left = f"left/{self._turn}"
            return talk.signed(left, members) if talk.count(left) else []

        talk.wait(lambda: complete() or bool(gone()))
        # One who has left may have passed this very meeting, so the count has the last word.
        if complete():
            return []
        talk.store.add(meeting, -1)  # or a latecomer would go ahead without us
        absent = set(members) - set(talk.signed(meeting, members))
        return sorted(absent or set(members) - {talk.rank})


@contextmanager
def guarded(
    talk: Conversation, turn: int = 0, holders: Sequence[int] | None = None
) -> Iterator[CollectiveGuard]:
    """The block ends early, with the guard's `stop` set, at a collective that would hang.

    `holders` are the ranks that enter it in this `turn`. Without them, all of the conversation's
    do, and a collective that has other ranks too is let through.
    """
    guard = CollectiveGuard(talk, turn, holders)
    try:
        with suppress(_Stopped), ExitStack() as entered:
            entered.enter_context(guard)
            _entered_guards.append(entered)
            entered.callback(_entered_guards.remove, entered)
            yield guard
    finally:
        talk.sign(f"left/{turn}")


def _leave_guards() -> None:
    """A data loader may fork its workers inside the block, and they would never leave it."""
    for entered in reversed(_entered_guards.copy()):
        entered.close()


_entered_guards: list[ExitStack] = []
os.register_at_fork(after_in_child=_leave_guards)
