"""`di.launch`, and the caller's side of every launch.

It writes the pickled function to a temporary folder, orders a supervisor to start the ranks, waits
with a `LaunchMonitor`, and reads the results back. Round trips call `run_ranks`, and `simulate`
calls `run_fake_ranks`.
"""

from __future__ import annotations

import operator
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from numbers import Integral, Real
from pathlib import Path
from typing import IO, Any, TypeVar

from dcp_inspect.errors import LaunchError
from dcp_inspect.live.launcher import client, pickling
from dcp_inspect.live.launcher.monitor import LaunchMonitor
from dcp_inspect.live.launcher.protocol import DEFAULT_TIMEOUT, Device, LaunchOrder, device_problem
from dcp_inspect.live.launcher.stopping import reason_first
from dcp_inspect.wording import describe_error

_T = TypeVar("_T")
MAX_RANKS = 256
_KILL_SECONDS = 30
_FOREVER_SECONDS = 1e8  # more would overflow the process group's clock


class LaunchUsageError(LaunchError, ValueError):
    """An argument of a launch does not make sense."""


class RankValues(list[_T]):
    """What each rank returned, by rank. `device` and `backend` say what the ranks ran on."""

    def __init__(self, values: Iterable[_T], device: str, backend: str) -> None:
        super().__init__(values)
        self.device, self.backend = device, backend

    def __repr__(self) -> str:
        return f"RankValues({super().__repr__()}, device={self.device!r}, backend={self.backend!r})"


def launch(
    fn: Callable[..., _T],
    world_size: int,
    args: Sequence[Any] = (),
    timeout: float | None = DEFAULT_TIMEOUT,
    device: Device = "auto",
) -> RankValues[_T]:
    """Run `fn(*args)` on fresh ranks, with the process group ready, and return each rank's value.

        di.launch(lambda scale: scale * dist.get_rank(), 4, args=(10,))  # [0, 10, 20, 30]

    Args:
        fn: Any callable, also one from a notebook cell.
        world_size: 1 to 256 ranks, all on this machine.
        args: A tuple, copied to each rank. CUDA tensors arrive on the rank's own device, and
            come back in results on the CPU.
        timeout: Seconds from when every rank has started `fn`, or None for no limit.
        device: "auto" gives each rank a GPU over NCCL if there are enough, and otherwise uses the
            CPU over gloo. "cuda" shares too few GPUs over gloo. "cpu" never uses one.

    Raises `LaunchError` for the rank that failed first, or with every rank's line at the timeout.
    """
    try:
        return run_ranks(fn, world_size, args, timeout, device, gpus_needed=world_size)
    except (LaunchError, KeyboardInterrupt) as error:
        raise error.with_traceback(None)  # noqa: B904  # hides the launcher's own frames


def run_ranks(
    fn: Callable[..., _T],
    world_size: int,
    args: Sequence[Any],
    timeout: float | None,
    device: Device,
    gpus_needed: int,
) -> RankValues[_T]:
    """As `launch`. With device "auto", GPUs are used if there are `gpus_needed` of them."""
    _check_arguments(fn, world_size, args, timeout, device)
    return _run(fn, operator.index(world_size), args, timeout, device, gpus_needed, None)


def run_fake_ranks(
    fn: Callable[..., _T],
    world_size: int,
    ranks: Sequence[int],
    args: Sequence[Any],
    timeout: float | None,
) -> RankValues[_T]:
    """Start only these ranks of a world of any size, each in a fake process group."""
    _check_arguments(fn, len(ranks), args, timeout, "cpu")
    return _run(fn, world_size, args, timeout, "cpu", 0, tuple(ranks))


@reason_first()
def _run(
    fn: Callable[..., _T],
    world_size: int,
    args: Sequence[Any],
    timeout: float | None,
    device: Device,
    gpus_needed: int,
    fake_ranks: tuple[int, ...] | None,
) -> RankValues[_T]:
    if timeout is not None:
        timeout = None if timeout > _FOREVER_SECONDS else float(timeout)
    with tempfile.TemporaryDirectory(prefix="dcp-launch-", ignore_cleanup_errors=True) as folder:
        order = LaunchOrder(
            folder=Path(folder),
            world_size=world_size,
            device=device,
            gpus_needed=gpus_needed,
            timeout=timeout,
            environment=_environment(world_size),
            cwd=os.getcwd(),
            sys_path=client.search_path(),
            argv=sys.argv,
            fake_ranks=fake_ranks,
        )
        with order.call_file.open("wb") as file:
            definitions = write_call(file, fn, tuple(args))
        with _supervised(order) as monitor:
            devices = monitor.finish()
            values = [_read_result(order, rank, definitions) for rank in order.ranks]
    return RankValues(values, devices.device, devices.backend)


def _check_arguments(
    fn: object, world_size: object, args: object, timeout: object, device: object
) -> None:
    problem: str | None
    if not callable(fn):
        problem = f"launch needs a function, not {type(fn).__name__}. Pass `fn`, not `fn()`."
    elif not isinstance(world_size, Integral) or not 1 <= int(world_size) <= MAX_RANKS:
        problem = f"world_size must be a whole number from 1 to {MAX_RANKS}, not {world_size!r}."
    elif not isinstance(args, tuple | list):
        problem = f"args must be a tuple, not {type(args).__name__}. For one, write args=(value,)."
    elif timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        problem = f"timeout must be a positive number of seconds or None, not {timeout!r}."
    else:
        problem = device_problem(device)
    if problem:
        raise LaunchUsageError(problem)


def _environment(world_size: int) -> dict[str, str]:
    # The group needs no port. This one is for libraries that expect torchrun's variables.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address, port = probe.getsockname()
    environment = dict(os.environ, MASTER_ADDR=address, MASTER_PORT=str(port))
    return environment | {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}


def write_call(
    file: IO[bytes], fn: Callable[..., Any], args: tuple[Any, ...]
) -> pickling.Definitions:
    """Pickle the call for the ranks, or raise an error that names what cannot be pickled."""
    try:
        return pickling.write_call(file, fn, args)
    except Exception as error:
        raise LaunchError(
            f"The function cannot be sent to the ranks, because "
            f"{pickling.unpicklable_part(fn, args)} cannot be pickled "
            f"({describe_error(error)}). Create that object inside the function."
        ) from error


def _read_result(order: LaunchOrder, rank: int, definitions: pickling.Definitions) -> Any:
    with order.result_file(rank).open("rb") as file:
        try:
            return pickling.read_result(file, definitions)
        except Exception as error:
            raise LaunchError(
                f"Rank {rank} returned a value that cannot be unpickled here "
                f"({describe_error(error)}). Return plain data or tensors.",
                rank,
            ) from error


@contextmanager
def _supervised(order: LaunchOrder) -> Iterator[LaunchMonitor]:
    """Start the ranks. When the block ends, in whatever way, they have all ended too."""
    with client.connect() as connection:
        monitor = LaunchMonitor(order, connection)
        try:
            connection.send(order)
            yield monitor
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The launch was interrupted: {monitor.describe_ranks()}")
            raise
        finally:
            _hang_up(connection)
            monitor.relay.flush(0)


def _hang_up(connection: Connection[Any, Any]) -> None:
    """Tell the supervisor to kill the ranks, and wait until it closes its end."""
    with socket.socket(fileno=os.dup(connection.fileno())) as raw, suppress(OSError):
        raw.shutdown(socket.SHUT_WR)
        raw.settimeout(_KILL_SECONDS)
        while raw.recv(1 << 16):
            pass
