"""The server and its supervisors. `client.py` starts `serve` in a new process.

The server imports torch once, then forks a supervisor for each launch. A supervisor starts the
ranks, forwards their events and output, and kills them when the caller hangs up. Neither runs a
tensor operation or touches CUDA, which is what makes them safe to fork.
"""

from __future__ import annotations

import gc
import os
import shutil
import signal
import socket
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.multiprocessing as mp

from dcp_inspect.holdings.torch_private import import_dynamo
from dcp_inspect.live.launcher.protocol import Event, Exited, LaunchOrder, Printed, Started, Stream
from dcp_inspect.live.launcher.rank import run_rank

_TICK_SECONDS = 0.25
_PRELOAD = (
    "fsspec",  # the first save imports it
    "numpy.ma",
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "dcp_inspect.live.simulation.rank",
    "dcp_inspect.live.trips.phases",
)


def serve(control_fd: int, caller_pid: int) -> None:
    import_dynamo()
    for module in _PRELOAD:
        import_module(module)
    gc.freeze()  # a collection in a rank would otherwise copy every page that it shares with us
    # A process forked from the caller can hold the socket open, so its pid is watched too.
    with socket.socket(fileno=control_fd) as control, suppress(ConnectionError):
        control.sendall(b".")
        control.settimeout(_TICK_SECONDS)
        while os.getppid() == caller_pid and _accept(control):
            mp.active_children()  # this also reaps the supervisors that have ended
    while os.getppid() == caller_pid and mp.active_children():
        time.sleep(_TICK_SECONDS)
    os._exit(0)


def _accept(control: socket.socket) -> bool:
    """Fork a supervisor if the caller asks for one. False once the caller has hung up."""
    try:
        message, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    except TimeoutError:
        return True
    for descriptor in descriptors:
        mp.get_context("fork").Process(
            target=_supervise, args=(descriptor, control, os.getpid())
        ).start()
        os.close(descriptor)
    return bool(message)


class _RankProcess:
    """A rank as its supervisor sees it: the process, its channel and its output pipes."""

    def __init__(self, order: LaunchOrder, number: int, caller: Connection[Any, Any]) -> None:
        self.number, self.exited = number, False
        self.channel, rank_end = mp.Pipe()
        (out, out_writer), (err, err_writer) = os.pipe(), os.pipe()
        self.streams: dict[int, Stream] = {out: "stdout", err: "stderr"}

        def main() -> None:
            caller.close()
            os.setpgid(0, 0)  # so that whatever the rank starts can be killed with it
            os.dup2(out_writer, 1)
            os.dup2(err_writer, 2)
            run_rank(order, number, rank_end)

        self.process = mp.get_context("fork").Process(target=main, name=f"rank {number}")
        self.process.start()
        self.pid: int = self.process.pid or 0
        rank_end.close()
        for reader, writer in ((out, out_writer), (err, err_writer)):
            os.close(writer)
            os.set_blocking(reader, False)

    def waitables(self) -> list[Any]:
        """What `wait` must watch to notice output, an event or the end of the process."""
        watched: list[Any] = list(self.streams)
        if not self.channel.closed:
            watched.append(self.channel)
        if not self.exited:
            watched.append(self.process.sentinel)
        return watched

    def output(self) -> list[Event]:
        events: list[Event] = []
        for reader, stream in list(self.streams.items()):
            with suppress(BlockingIOError):
                data = os.read(reader, 1 << 20)
                if data:
                    events.append(Printed(stream, data))
                else:
                    del self.streams[reader]
        return events

    def events(self) -> list[Event]:
        events: list[Event] = []
        # The exit code is taken first, so that all that the rank sent is received before `Exited`.
        code = None if self.exited else self.process.exitcode
        try:
            while not self.channel.closed and self.channel.poll():
                events.append(self.channel.recv())
        except (EOFError, OSError):
            self.channel.close()
        if code is not None:
            self._kill_group()
            self.exited = True
            events.append(Exited(time.monotonic(), code))
        return events

    def kill(self) -> None:
        if not self.exited:
            self.process.kill()
            self._kill_group()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _supervise(descriptor: int, control: socket.socket, server_pid: int) -> None:
    """A supervisor's main function.

    It runs none of the user's code, so it works even while a rank is stuck holding the GIL.
    """
    control.close()
    caller: Connection[Any, Any] = Connection(descriptor)
    order: LaunchOrder = caller.recv()
    ranks: list[_RankProcess] = []
    try:
        with suppress(EOFError, ConnectionError):
            for number in order.ranks:
                ranks.append(_RankProcess(order, number, caller))
                caller.send((number, Started(ranks[-1].pid)))
            while os.getppid() == server_pid:
                _forward(ranks, caller)
    except OSError as error:
        caller.send((None, str(error)))  # out of processes, memory or descriptors
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.process.join()
        shutil.rmtree(order.folder, ignore_errors=True)
        caller.close()


def _forward(ranks: list[_RankProcess], caller: Connection[Any, Any]) -> None:
    """Wait one tick at most, then pass on what the ranks and the caller have sent."""
    watched: list[Any] = [caller]
    for rank in ranks:
        watched += rank.waitables()
    wait(watched, _TICK_SECONDS)

    # Output is read after the events and sent before them, so that the caller has all that a rank
    # printed by the time it learns that the rank has failed.
    events = [(rank, rank.events()) for rank in ranks]
    output = [(rank, rank.output()) for rank in ranks]
    for rank, batch in output + events:
        for event in batch:
            caller.send((rank.number, event))
    if caller.poll():
        message = caller.recv()
        for rank in ranks:
            with suppress(OSError):
                rank.channel.send(message)
