"""Limit the requests that are in flight to one storage, and slow down when it says it is busy.

Every request of a `RemoteStore` passes through the `Throttle` of its filesystem.
"""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

from dcp_inspect.storage import failures
from dcp_inspect.tasks import STOP_CHECK_SECONDS, stop_if_abandoned

T = TypeVar("T")

PATIENCE_SECONDS = 15.0
"""How long a busy storage may answer no request at all before we give up."""

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
_LONGEST_REQUESTED_PAUSE_SECONDS = 60.0

# Its own generator, so that a retry does not change the random numbers of a training loop.
_jitter = random.SystemRandom()


class Throttle:
    """A busy answer halves the number of requests allowed at once. Good answers raise it again."""

    def __init__(self, most_at_once: int) -> None:
        self._most_at_once = most_at_once
        self._allowed = float(most_at_once)
        self._in_flight = 0
        self._last_halved = self._last_answered = 0.0
        self._has_room = threading.Condition()

    def call(self, request: Callable[[], T]) -> T:
        """Make the request, and repeat it after growing pauses while the storage is busy."""
        pause = _FIRST_PAUSE_SECONDS
        first_refused: float | None = None
        while True:
            try:
                return self._attempt(request)
            except Exception as error:
                if not failures.is_busy(error):
                    raise
                now = time.monotonic()
                first_refused = first_refused or now
                if now - max(first_refused, self._last_answered) >= PATIENCE_SECONDS:
                    raise
                requested = min(failures.requested_pause(error), _LONGEST_REQUESTED_PAUSE_SECONDS)
            # Ranks that were refused together must not all come back together.
            _sleep(requested + _jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _attempt(self, request: Callable[[], T]) -> T:
        with self._has_room:
            while self._in_flight >= int(self._allowed):
                self._has_room.wait(STOP_CHECK_SECONDS)
                stop_if_abandoned()
            self._in_flight += 1
        sent = time.monotonic()
        try:
            answer = request()
        except Exception as error:
            if failures.is_busy(error):
                self._slow_down(sent)
            raise
        else:
            self._speed_up()
            return answer
        finally:
            with self._has_room:
                self._in_flight -= 1
                self._has_room.notify()

    def _slow_down(self, sent: float) -> None:
        with self._has_room:
            # Requests that were sent together are refused together, and count once.
            if sent > self._last_halved:
                self._allowed = max(1.0, min(self._allowed, self._in_flight) / 2)
                self._last_halved = time.monotonic()

    def _speed_up(self) -> None:
        """One more for each full round of good answers."""
        with self._has_room:
            self._allowed = min(self._most_at_once, self._allowed + 1 / self._allowed)
            self._last_answered = time.monotonic()
            self._has_room.notify()


_throttles: dict[Hashable, Throttle] = {}
if hasattr(os, "register_at_fork"):
    # The requests that a parent had in flight never end in its child.
    os.register_at_fork(after_in_child=_throttles.clear)


def throttle_of(storage: Hashable, most_at_once: int) -> Throttle:
    """The one throttle that all threads of this process share for that storage."""
    if storage not in _throttles:
        _throttles.setdefault(storage, Throttle(most_at_once))
    return _throttles[storage]


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        stop_if_abandoned()
        time.sleep(min(seconds, STOP_CHECK_SECONDS))
