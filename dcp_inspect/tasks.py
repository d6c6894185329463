"""Run small tasks on an executor, with a bounded number of bytes in flight."""

from __future__ import annotations

import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import TypeVar
from weakref import WeakValueDictionary

from dcp_inspect.errors import CheckpointError, UsageError, WorkerError

Task = TypeVar("Task")
Answer = TypeVar("Answer")

THREADS = min(4, max(2, os.cpu_count() or 1))
"""Of the default executor. Each may hold about 100 MB, which keeps a scan within 512 MB."""

REQUESTS_AT_ONCE = 64
"""To one remote storage. A request's time is nearly all waiting, so cores do not limit this."""

STOP_CHECK_SECONDS = 0.1
"""How often a thread that waits looks whether its work is still wanted."""

_TASKS_IN_FLIGHT = 2048
_BYTES_IN_FLIGHT = 64 * 2**30

_running = threading.local()
_stops: WeakValueDictionary[str, threading.Event] = WeakValueDictionary()


def stop_if_abandoned() -> None:
    """Called for each block. It ends a task on a thread, once nobody waits for its answer."""
    stop = getattr(_running, "stop", None)
    if stop and stop.is_set():
        raise CancelledError


def stoppable(stop: threading.Event | None, work: Callable[[], Answer]) -> Answer:
    """Do the work, in which `stop_if_abandoned` raises once `stop` is set."""
    outer = getattr(_running, "stop", None)
    _running.stop = stop
    try:
        return work()
    finally:
        _running.stop = outer


def result_of(future: Future[Answer]) -> Answer:
    """Wait for it, unless the waiting task is itself abandoned."""
    while not future.done():
        wait([future], STOP_CHECK_SECONDS)
        stop_if_abandoned()
    return future.result()


def at_the_same_time(
    request: Callable[[Task], Answer], things: Iterable[Task]
) -> Generator[Answer, None, None]:
    """As `map`, with a thread for each of the next `REQUESTS_AT_ONCE` things."""
    remaining = iter(things)
    first_two = list(islice(remaining, 2))
    if len(first_two) < 2:
        yield from map(request, first_two)
        return
    pending: deque[Future[Answer]] = deque()
    pool, stop = ThreadPoolExecutor(REQUESTS_AT_ONCE), threading.Event()
    try:
        for thing in chain(first_two, remaining):
            if len(pending) == REQUESTS_AT_ONCE:
                yield result_of(pending.popleft())
            pending.append(pool.submit(stoppable, stop, partial(request, thing)))
        while pending:
            yield result_of(pending.popleft())
    finally:
        # Requests that are under way are not waited for, so that an interrupt stops promptly.
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _run(run_id: str, function: Callable[[Task], Answer], task: Task) -> Answer:
    # The id also keeps Dask from taking a task for one that it has run before.
    try:
        return stoppable(_stops.get(run_id), partial(function, task))
    except CheckpointError as error:
        # Dask pickles what led to an error too, and gives up its class if that fails.
        error.__cause__ = error.__context__ = None
        raise


def run_tasks(
    function: Callable[[Task], Answer],
    tasks: Iterable[Task],
    weight: Callable[[Task], int],
    executor: Executor | None = None,
    advance: Callable[[int], None] = lambda _: None,
    max_bytes: int = _BYTES_IN_FLIGHT,
    tasks_ahead: int = 4 * THREADS,
) -> Generator[Answer, None, None]:
    """Yield the answers in the order of the tasks, so that no result depends on the executor.

    `weight` gives the bytes that a task reads. Where answers are as large, lower `max_bytes`.
    `tasks_ahead` is how many tasks may wait for the default threads. A task may run twice, if its
    worker dies.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise UsageError(
            f"`executor` takes a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    pending: deque[tuple[Future[Answer], int]] = deque()
    max_tasks = _TASKS_IN_FLIGHT if executor else tasks_ahead
    in_flight = 0
    run_id = uuid.uuid4().hex
    stop = threading.Event()
    _stops[run_id] = stop

    def oldest() -> Answer:
        nonlocal in_flight
        answer = pending[0][0].result()
        _, size = pending.popleft()
        in_flight -= size
        advance(size)
        return answer

    with ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor(THREADS))
        try:
            for task in tasks:
                size = weight(task)
                while pending and (in_flight + size > max_bytes or len(pending) >= max_tasks):
                    yield oldest()
                pending.append((pool.submit(partial(_run, run_id, function), task), size))
                in_flight += size
            while pending:
                yield oldest()
        except Exception as error:
            if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
                raise WorkerError(
                    f"The executor lost a worker and could not redo its task ({error}). This says "
                    "nothing about the checkpoint. Give the workers more memory, and run it again."
                ) from error
            raise
        finally:
            stop.set()
            for future, _ in pending:
                future.cancel()


def batched_by_weight(
    things: Iterable[Task], weight: Callable[[Task], int], max_weight: int, max_count: int = 512
) -> Iterator[list[Task]]:
    """Consecutive things, grouped so that only a lone one can exceed `max_weight`."""
    batch: list[Task] = []
    total = 0
    for thing in things:
        size = weight(thing)
        if batch and (total + size > max_weight or len(batch) >= max_count):
            yield batch
            batch, total = [], 0
        batch.append(thing)
        total += size
    if batch:
        yield batch
