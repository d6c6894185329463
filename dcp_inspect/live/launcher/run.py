"""One launch, from the caller's side."""

from __future__ import annotations

import operator
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from dcp_inspect.errors import LaunchError
from dcp_inspect.live.launcher import client, pickling
from dcp_inspect.live.launcher.protocol import Devices, Job
from dcp_inspect.live.launcher.watch import Watch

MAX_RANKS = 256
DEFAULT_TIMEOUT = 600.0
_KILL_SECONDS = 30
_FOREVER_SECONDS = 1e8  # more would overflow the process group's clock


class LaunchUsageError(LaunchError, ValueError):
    """An argument of a launch does not make sense."""


def run(
    fn: Callable[..., Any], world_size: int, args: Iterable[Any], timeout: float | None, device: str
) -> tuple[list[Any], Devices]:
    _require_sensible(fn, world_size, args, timeout, device)
    with tempfile.TemporaryDirectory(prefix="dcp-launch-", ignore_cleanup_errors=True) as folder:
        limit = None if timeout is None or timeout > _FOREVER_SECONDS else float(timeout)
        job = _job(Path(folder), operator.index(world_size), limit, device)
        definitions = _write_call(job, fn, tuple(args))
        with _supervised(job) as watch:
            devices = watch.finish()
            return [_read_result(job, rank, definitions) for rank in range(world_size)], devices


def _require_sensible(
    fn: object, world_size: object, args: object, timeout: object, device: object
) -> None:
    problem = None
    if not callable(fn):
        problem = f"launch needs a function, not {type(fn).__name__}. Pass `fn`, not `fn()`."
    elif not isinstance(world_size, Integral) or not 1 <= int(world_size) <= MAX_RANKS:
        problem = f"world_size must be a whole number from 1 to {MAX_RANKS}, not {world_size!r}."
    elif not isinstance(args, tuple | list):
        problem = f"args must be a tuple, not {type(args).__name__}. For one, write args=(value,)."
    elif timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        problem = f"timeout must be a positive number of seconds or None, not {timeout!r}."
    elif device not in ("auto", "cpu", "cuda"):
        problem = f'device must be "auto", "cpu" or "cuda", not {device!r}.'
    if problem:
        raise LaunchUsageError(problem)


def _job(folder: Path, world_size: int, timeout: float | None, device: str) -> Job:
    # The group needs no port. This one is for libraries that expect torchrun's variables.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address, port = probe.getsockname()
    environment = dict(os.environ, MASTER_ADDR=address, MASTER_PORT=str(port))
    environment.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    path = client.search_path()
    return Job(folder, world_size, device, timeout, environment, os.getcwd(), path, sys.argv)


def _write_call(job: Job, fn: Callable[..., Any], args: tuple[Any, ...]) -> pickling.Definitions:
    with job.call_file.open("wb") as file:
        try:
            return pickling.write_call(file, fn, args)
        except Exception as error:
            raise LaunchError(
                f"The function cannot be sent to the ranks, because "
                f"{pickling.unpicklable_part(fn, args)} cannot be pickled "
                f"({type(error).__name__}: {error}). Create that object inside the function."
            ) from error


def _read_result(job: Job, rank: int, definitions: pickling.Definitions) -> Any:
    with job.result_file(rank).open("rb") as file:
        try:
            return pickling.read_result(file, definitions)
        except Exception as error:
            raise LaunchError(
                f"Rank {rank} returned a value that cannot be unpickled here "
                f"({type(error).__name__}: {error}). Return plain data or CPU tensors.",
                rank,
            ) from error


@contextmanager
def _supervised(job: Job) -> Iterator[Watch]:
    """On leaving, however that happens, no rank is left."""
    with client.connect() as line:
        watch = Watch(job, line)
        try:
            line.send(job)
            yield watch
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The launch was interrupted: {watch.whereabouts()}")
            raise
        finally:
            _hang_up(line)
            watch.relay.flush(0)


def _hang_up(line: Connection[Any, Any]) -> None:
    """The supervisor answers by killing the ranks, and closes its end when they are gone."""
    with socket.socket(fileno=os.dup(line.fileno())) as raw, suppress(OSError):
        raw.shutdown(socket.SHUT_WR)
        raw.settimeout(_KILL_SECONDS)
        while raw.recv(1 << 16):
            pass
