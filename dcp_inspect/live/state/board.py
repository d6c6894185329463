"""Talk between ranks through the process group's store.

Unlike a collective, a wait on the store can be given up, and leaves the group usable.
"""

from __future__ import annotations

import pickle
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from dcp_inspect.values.torch_private import default_store

_Mine = TypeVar("_Mine")
_Answer = TypeVar("_Answer")
_VALUE_BYTES = 4 * 2**20  # TCPStore refuses large values


class AbsentError(Exception):
    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks


def group_name(ranks: Iterable[int]) -> str:
    return f"{zlib.crc32(repr(sorted(ranks)).encode()):08x}"


class Board:
    """One conversation. Ranks are global, and the lowest one decides."""

    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.ranks = 0, [0]
        store: dist.Store = dist.HashStore()
        if dist.is_initialized():
            self.rank, store = dist.get_rank(), default_store()
            self.ranks = sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
        self._shared = dist.PrefixStore(f"dcp_inspect/{group_name(self.ranks)}", store)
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
            self._close()
            raise AbsentError(sorted(set(self.ranks) - set(self.signed(topic, self.ranks))))
        if self.rank == leader:
            self._close()
            verdict = judge({rank: self._get(f"{topic}/{rank}", True) for rank in self.ranks})
            self._put(answer, verdict)
            # The store may live in this process, which must not end before all have read.
            self.wait(lambda: self.count(f"{topic}/read") == len(self.ranks) - 1)
            self._get(answer, True)
            return verdict
        if not self.wait(lambda: self.store.check([answer])):
            raise AbsentError([leader])
        verdict = self._get(answer, False)
        self.store.add(f"{topic}/read", 1)
        return verdict

    def _close(self) -> None:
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
