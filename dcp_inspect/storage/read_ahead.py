"""Fetch what tasks are going to read from remote storage, while earlier tasks compute.

`run_reading_tasks` is `run_tasks` for tasks that can say which bytes they will read. It queues
those bytes in a `_Window`, which keeps a fixed number of them in flight or waiting to be used.
While a task runs, `RemoteStore` asks `fetched_ahead` before it makes a request of its own.

What a task expects is only a hint. If it is wrong the task is slower, and reads the same bytes.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from dcp_inspect.storage.store import Range, Store, joined_ranges
from dcp_inspect.tasks import REQUESTS_AT_ONCE, result_of, run_tasks, stoppable

Task = TypeVar("Task")
Answer = TypeVar("Answer")

REQUEST_BYTES = 4 * 2**20
"""The most that one request asks for. One connection is slow, so large reads are spread."""

WINDOW_BYTES = 160 * 2**20
"""Of one scan: the bytes that are in flight, or fetched and not yet used."""

_THREAD_WINDOW_BYTES = 48 * 2**20
_TASKS_AHEAD = 32

_running = threading.local()


class ExpectedRead(NamedTuple):
    store: Store
    file: str
    start: int
    length: int


@dataclass(eq=False)
class _Request:
    read: ExpectedRead
    unused_bytes: int
    answer: Future[bytes] | None = None  # while it has a place in the window
    is_dropped: bool = False


class _Window:
    """Starts requests in the order in which they were queued, whenever it has room."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._queue: deque[_Request] = deque()
        self._pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def queue(self, requests: Iterable[_Request]) -> None:
        with self._lock:
            self._queue.extend(requests)
            self._start_what_fits()

    def drop(self, requests: Iterable[_Request]) -> None:
        """Give up their places, because they were used or will not be."""
        with self._lock:
            for request in requests:
                request.is_dropped = True
                if request.answer is not None:
                    request.answer.cancel()
                    request.answer = None
                    self._free_bytes += request.read.length
            self._start_what_fits()

    def close(self) -> None:
        """Does not wait for the requests in flight, so that an interrupt stops promptly."""
        with self._lock:
            self._closed.set()
            self._queue.clear()
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _start_what_fits(self) -> None:
        while self._queue and not self._closed.is_set():
            request = self._queue[0]
            if not request.is_dropped:
                store, file, start, length = request.read
                if length > self._free_bytes:
                    return
                self._free_bytes -= length
                fetch = partial(store.read, file, start, length)
                request.answer = self._pool.submit(stoppable, self._closed, fetch)
            self._queue.popleft()


class _Expectation:
    """The requests of one task."""

    def __init__(self, window: _Window, reads: Iterable[ExpectedRead]) -> None:
        self._window = window
        self._requests = list(_requests_for(reads))
        self._by_block: dict[tuple[int, str, int], list[_Request]] = {}
        for request in self._requests:
            self._by_block.setdefault(_block_of(request.read), []).append(request)
        window.queue(self._requests)

    def take(self, wanted: ExpectedRead) -> memoryview | None:
        for request in self._by_block.get(_block_of(wanted), ()):
            offset = wanted.start - request.read.start
            if offset < 0 or offset + wanted.length > request.read.length:
                continue
            # Bytes count as used even if they were not fetched in time: the task then asks for
            # them itself, and will not need them again.
            answer = request.answer
            data = None if answer is None else result_of(answer)
            request.unused_bytes -= wanted.length
            if request.unused_bytes <= 0:
                self._window.drop([request])
            return None if data is None else memoryview(data)[offset : offset + wanted.length]
        return None

    @contextmanager
    def serving_this_thread(self) -> Iterator[None]:
        outer = getattr(_running, "expectation", None)
        _running.expectation = self
        try:
            yield
        finally:
            _running.expectation = outer
            self._window.drop(self._requests)


@dataclass
class _ReadingTask(Generic[Task]):
    task: Task
    reads: list[ExpectedRead]
    expectation: _Expectation | None


def run_reading_tasks(
    function: Callable[[Task], Answer],
    tasks: Iterable[Task],
    weight: Callable[[Task], int],
    expected_reads: Callable[[Task], Iterable[ExpectedRead]],
    executor: Executor | None,
    advance: Callable[[int], None],
) -> Generator[Answer, None, None]:
    """As `run_tasks`. `expected_reads` gives a task's byte ranges, in the order it needs them."""

    def prepared(window: _Window) -> Iterator[_ReadingTask[Task]]:
        for task in tasks:
            reads = list(expected_reads(task))
            if executor is None:
                yield _ReadingTask(task, [], _Expectation(window, reads))
            else:
                # The task may run on another machine, so it will fetch for itself.
                yield _ReadingTask(task, reads, None)

    with closing(_Window(WINDOW_BYTES)) as window:
        yield from run_tasks(
            partial(_run, function),
            prepared(window),
            lambda reading: weight(reading.task),
            executor,
            advance,
            tasks_ahead=_TASKS_AHEAD,
        )


def _run(function: Callable[[Task], Answer], reading: _ReadingTask[Task]) -> Answer:
    expectation = reading.expectation
    with expectation.serving_this_thread() if expectation else expecting(reading.reads):
        return function(reading.task)


@contextmanager
def expecting(reads: Iterable[ExpectedRead]) -> Iterator[None]:
    """Fetch these ahead for the code in the block, which reads them in this order."""
    with (
        closing(_Window(_THREAD_WINDOW_BYTES)) as window,
        _Expectation(window, reads).serving_this_thread(),
    ):
        yield


def fetched_ahead(wanted: ExpectedRead) -> memoryview | None:
    """The bytes of one of `request_ranges`, if this thread's task has had them fetched.

    Waits for a request that is in flight, and raises what that request raised.
    """
    expectation: _Expectation | None = getattr(_running, "expectation", None)
    return None if expectation is None else expectation.take(wanted)


def request_ranges(start: int, length: int) -> Iterator[Range]:
    """Cut at multiples of `REQUEST_BYTES`, so that any two reads of a file are cut alike."""
    end = start + length
    while start < end:
        stop = min(end, start - start % REQUEST_BYTES + REQUEST_BYTES)
        yield start, stop - start
        start = stop


def _requests_for(reads: Iterable[ExpectedRead]) -> Iterator[_Request]:
    """Neighbours share requests. Checkpoints that are read side by side take turns."""
    stores: dict[int, Store] = {}
    ranges: dict[int, dict[str, list[Range]]] = {}
    for store, file, start, length in reads:
        if not store.reads_concurrently:
            continue
        stores[id(store)] = store
        ranges.setdefault(id(store), {}).setdefault(file, []).append((start, length))
    turns = deque(_requests_in(stores[number], files) for number, files in ranges.items())
    while turns:
        requests = turns.popleft()
        request = next(requests, None)
        if request is not None:
            yield request
            turns.append(requests)


def _requests_in(store: Store, files: dict[str, list[Range]]) -> Iterator[_Request]:
    for file, ranges in files.items():
        for joined, _ in joined_ranges(ranges, store.gap_bytes):
            for start, length in request_ranges(*joined):
                yield _Request(ExpectedRead(store, file, start, length), length)


def _block_of(read: ExpectedRead) -> tuple[int, str, int]:
    return id(read.store), read.file, read.start // REQUEST_BYTES
