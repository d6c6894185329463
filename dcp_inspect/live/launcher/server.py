"""The server imports torch once, then forks a supervisor for each launch, which starts the ranks,
forwards what they say, and kills them when the caller hangs up.

Neither runs a tensor operation or touches CUDA, which is what makes them safe to fork.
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
            mp.active_children()  # reaps
    while os.getppid() == caller_pid and mp.active_children():
        time.sleep(_TICK_SECONDS)
    os._exit(0)


def _accept(control: socket.socket) -> bool:
    try:
        message, lines, _, _ = socket.recv_fds(control, 1, 1)
    except TimeoutError:
        return True
    for line in lines:
        mp.get_context("fork").Process(target=_supervise, args=(line, control, os.getpid())).start()
        os.close(line)
    return bool(message)


class _RankProcess:
    def __init__(self, order: LaunchOrder, number: int, caller: Connection[Any, Any]) -> None:
        self.number, self.exited = number, False
        self.channel, theirs = mp.Pipe()
        (out, out_writer), (err, err_writer) = os.pipe(), os.pipe()
        self.streams: dict[int, Stream] = {out: "stdout", err: "stderr"}

        def main() -> None:
            caller.close()
            os.setpgid(0, 0)  # so that whatever the rank starts can be killed with it
            os.dup2(out_writer, 1)
            os.dup2(err_writer, 2)
            run_rank(order, number, theirs)

        self.process = mp.get_context("fork").Process(target=main, name=f"rank {number}")
        self.process.start()
        self.pid: int = self.process.pid or 0
        theirs.close()
        for reader, writer in ((out, out_writer), (err, err_writer)):
            os.close(writer)
            os.set_blocking(reader, False)

    def waitables(self) -> list[Any]:
        channel = [] if self.channel.closed else [self.channel]
        return [*self.streams, *channel, *([] if self.exited else [self.process.sentinel])]

    def output(self) -> list[Event]:
        events: list[Event] = []
        for reader, stream in list(self.streams.items()):
            with suppress(BlockingIOError):
                if data := os.read(reader, 1 << 20):
                    events.append(Printed(stream, data))
                else:
                    del self.streams[reader]
        return events

    def news(self) -> list[Event]:
        events: list[Event] = []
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


def _supervise(line: int, control: socket.socket, server_pid: int) -> None:
    """Runs none of the user's code, so it works even while a rank is stuck holding the GIL."""
    control.close()
    caller: Connection[Any, Any] = Connection(line)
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
    wait([caller, *(waitable for rank in ranks for waitable in rank.waitables())], _TICK_SECONDS)
    # Output is read after the news and sent before it, so a rank's last words are not left behind.
    news = [(rank.number, event) for rank in ranks for event in rank.news()]
    output = [(rank.number, event) for rank in ranks for event in rank.output()]
    for message in output + news:
        caller.send(message)
    if caller.poll():
        message = caller.recv()
        for rank in ranks:
            with suppress(OSError):
                rank.channel.send(message)
