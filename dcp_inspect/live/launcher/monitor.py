"""Follows a launch from the caller's side, and works out what went wrong first.

`launch.py` makes one `LaunchMonitor` for each launch. It receives the events of `protocol.py`.
"""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from dcp_inspect.errors import LaunchError
from dcp_inspect.live.launcher import protocol, stacks
from dcp_inspect.live.launcher.protocol import Devices, Exited, LaunchOrder, Raised
from dcp_inspect.live.launcher.stopping import ignore_stop

_START_SECONDS = 300.0
_TIE_SECONDS = 0.05  # for reports that were already on their way
_CAUSE_SECONDS = 3.0  # for the failure behind a "connection closed"
_STACK_SECONDS = 3.0
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)")
# Some releases of gloo announce every new group, on every rank.
_NOISE = re.compile(rb"\r|\[Gloo\] Rank \d+ is connected to \d+ peer ranks\..*\n")
_PATIENCE_SECONDS = 1.0  # for the end of a line of output
_BATCH_SECONDS = 0.25  # in a kernel, each write is a message to the browser
_SIGNAL_HINTS: dict[int, str] = {
    signal.SIGKILL: " If nobody killed it, the machine probably ran out of memory.",
    signal.SIGABRT: " gloo aborts like this when ranks call collectives that do not match, "
    "so the fault may be another rank's.",
}


class LaunchMonitor:
    """Keeps track of how far each rank has come, by the events that it receives."""

    def __init__(self, order: LaunchOrder, connection: Connection[Any, Any]) -> None:
        self._order, self._connection = order, connection
        self.relay = OutputRelay()
        self._pids: dict[int, int] = {}
        self._ready: dict[int, Devices] = {}
        self._returned: set[int] = set()
        self._exited: set[int] = set()
        self._failures: dict[int, Raised | Exited] = {}

    def finish(self) -> Devices:
        """Wait until every rank has returned and ended, or raise."""
        size, timeout = len(self._order.ranks), self._order.timeout
        # The user's clock starts with the function, so that a slow machine does not eat it up.
        self._require(lambda: len(self._ready) == size, _START_SECONDS, "did not start within")
        self._require(lambda: len(self._returned) == size, timeout, "timed out after")
        self._connection.send(protocol.RELEASE)
        # A rank waits for its threads, such as an async_save that nobody awaited.
        self._require(lambda: len(self._exited) == size, timeout, "timed out after")
        return self._ready[min(self._ready)]

    def _require(self, done: Callable[[], bool], seconds: float | None, problem: str) -> None:
        """Wait for `done`. Raise if a rank fails first, or with `problem` if the time runs out."""
        self._receive_until(lambda: done() or bool(self._failures), seconds)
        if self._failures:
            ignore_stop()
            raise self._first_failure()
        if not done():
            ignore_stop()
            raise LaunchError(f"The launch {problem} {seconds:g} s: {self.describe_ranks()}")

    def _receive_until(self, done: Callable[[], bool], seconds: float | None) -> None:
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not done():
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return
            if self._connection.poll(min(seconds_left, _BATCH_SECONDS)):
                self._receive()
            self.relay.flush()

    def _receive(self) -> None:
        try:
            rank, event = self._connection.recv()
        except (EOFError, ConnectionError):
            rank, event = None, "it was killed"
        match event:
            case protocol.Started(pid):
                self._pids[rank] = pid
            case Devices():
                self._ready[rank] = event
            case protocol.Printed(stream, data):
                self.relay.feed(rank, stream, data)
            case protocol.Returned():
                self._returned.add(rank)
            case Raised():
                self._failures[rank] = event
            case Exited():
                self._exited.add(rank)
                if rank not in self._returned:
                    self._failures.setdefault(rank, event)
            case _:
                raise LaunchError(f"The process that runs the ranks failed: {event}.")

    def _original_failures(self) -> list[int]:
        """The ranks that failed by themselves, and not because another rank had failed."""
        ranks = []
        for rank, failure in self._failures.items():
            if isinstance(failure, Exited) or not failure.caused_by_peer:
                ranks.append(rank)
        return ranks

    def _first_failure(self) -> LaunchError:
        """Wait a moment for the other ranks' reports, then blame the earliest real failure."""
        self._receive_until(
            lambda: bool(self._original_failures()) or self._all_settled(), _CAUSE_SECONDS
        )
        self._receive_until(self._all_settled, _TIE_SECONDS)
        self.relay.flush(0)
        suspects = self._original_failures() or list(self._failures)
        rank = min(suspects, key=lambda suspect: self._failures[suspect].time)
        failure = self._failures[rank]
        if isinstance(failure, Exited):
            return LaunchError(self._describe_exit(rank, failure.code), rank)
        # The news that a returned rank has ended may come after the failure that this caused.
        if failure.caused_by_peer and self._returned:
            return LaunchError(
                f"The launch would hang until it timed out: rank {rank} waits for a rank that has "
                "returned. Every rank must make the same collective calls: "
                f"{self.describe_ranks()}",
                rank,
            )
        trace = stacks.name_cells(failure.traceback)
        return LaunchError(f"Rank {rank} {failure.summary}\n\n{trace}".rstrip(), rank)

    def _all_settled(self) -> bool:
        """Whether every rank has either returned or failed."""
        return len(self._returned | self._failures.keys()) == len(self._order.ranks)

    def _describe_exit(self, rank: int, code: int) -> str:
        if code >= 0:
            lines = [f"Rank {rank} exited with code {code} before its function returned."]
        else:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
            lines = [f"Rank {rank} was killed by {name}.{_SIGNAL_HINTS.get(-code, '')}"]
        last_errors = self.relay.last_errors[rank]
        if last_errors:
            lines.append("Its last error output:")
            lines.extend(f"  {line}" for line in last_errors)
        return "\n".join([*lines, f"At that moment: {self.describe_ranks()}"])

    def describe_ranks(self) -> str:
        """Where in the user's code each rank is now."""
        running = self._pids.keys() - self._returned - self._failures.keys()
        self._dump_stacks(running)
        return stacks.grouped({rank: self._where(rank) for rank in self._order.ranks})

    def _dump_stacks(self, ranks: set[int]) -> None:
        """Signal the ranks to write their stacks, and wait until the files stop changing."""
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(self._pids[rank], protocol.STACK_SIGNAL)
        files = [self._order.stack_file(rank) for rank in ranks]
        deadline = time.monotonic() + _STACK_SECONDS
        previous = None
        while files and time.monotonic() < deadline:
            dumps = [stacks.dumped_stack(file) for file in files]
            if all(dumps) and dumps == previous:
                return
            previous = dumps
            time.sleep(0.05)

    def _where(self, rank: int) -> stacks.UserLine | str:
        if rank in self._returned:
            lingers = len(self._returned) == len(self._order.ranks) and rank not in self._exited
            return "returned, but left a thread or process running" if lingers else "returned"
        failure = self._failures.get(rank)
        if isinstance(failure, Raised):
            return stacks.user_line(failure.frames) or "raised"
        found = stacks.user_line(stacks.dumped_stack(self._order.stack_file(rank)))
        return found or ("at an unknown line" if rank in self._ready else "still starting")


class OutputRelay:
    """Shows the ranks' output as it comes, in batches of whole lines, labelled by rank."""

    def __init__(self) -> None:
        # By rank and stream: the start of a line that has no end yet, and when it began.
        self._unfinished: dict[tuple[int, str], tuple[bytes, float]] = {}
        self._batch: dict[str, list[str]] = defaultdict(list)
        self._shown_at = time.monotonic()
        self.last_errors: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=5))

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        partial_line, since = self._unfinished.pop((rank, stream), (b"", time.monotonic()))
        data = partial_line + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._collect(rank, stream, _LINE.findall(data[:end]))
        if end > 0:
            since = time.monotonic()  # what remains is the start of a new line
        if data[end:]:
            self._unfinished[rank, stream] = data[end:], since

    def flush(self, patience: float = _PATIENCE_SECONDS) -> None:
        """Show the batch if it is due, with the lines that have waited too long for their end."""
        for (rank, stream), (partial_line, since) in list(self._unfinished.items()):
            if time.monotonic() - since >= patience:
                del self._unfinished[rank, stream]
                self._collect(rank, stream, [partial_line + b"\n"])
        if self._batch and time.monotonic() - self._shown_at >= min(patience, _BATCH_SECONDS):
            for stream in list(self._batch):
                text = "".join(self._batch.pop(stream))
                target = getattr(sys, stream)
                if text and target is not None:
                    encoding = getattr(target, "encoding", None) or "utf-8"
                    target.write(text.encode(encoding, "backslashreplace").decode(encoding))
                    target.flush()
            self._shown_at = time.monotonic()

    def _collect(self, rank: int, stream: str, lines: list[bytes]) -> None:
        texts = [line.decode(errors="replace") for line in lines if not _NOISE.fullmatch(line)]
        if stream == "stderr":
            self.last_errors[rank].extend(text.rstrip() for text in texts)
        self._batch[stream] += [f"[rank {rank}] {text}" for text in texts]
