"""Starts one launch's ranks, forwards what they say, and kills them when the caller hangs up.

It runs none of the user's code, so it works even while a rank is stuck holding the GIL.
"""

from __future__ import annotations

import os
import shutil
import signal
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.multiprocessing as mp

from dcp_inspect.live.launcher.protocol import Event, Exited, Job, Output, Started
from dcp_inspect.live.launcher.rank import run_rank

TICK_SECONDS = 0.25


class _Rank:
    def __init__(self, job: Job, number: int, caller: Connection[Any, Any]) -> None:
        self.number, self.exited = number, False
        self.channel, theirs = mp.Pipe()
        (out, out_writer), (err, err_writer) = os.pipe(), os.pipe()
        self.streams = {out: "stdout", err: "stderr"}

        def main() -> None:
            caller.close()
            os.setpgid(0, 0)  # so that whatever the rank starts can be killed with it
            os.dup2(out_writer, 1)
            os.dup2(err_writer, 2)
            run_rank(job, number, theirs)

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
                    events.append(Output(stream, data))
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


def supervise(line: int, control: socket.socket, server_pid: int) -> None:
    control.close()
    caller: Connection[Any, Any] = Connection(line)
    job: Job = caller.recv()
    ranks: list[_Rank] = []
    try:
        with suppress(EOFError, ConnectionError):
            for number in range(job.world_size):
                ranks.append(_Rank(job, number, caller))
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
        shutil.rmtree(job.folder, ignore_errors=True)
        caller.close()


def _forward(ranks: list[_Rank], caller: Connection[Any, Any]) -> None:
    wait([caller, *(waitable for rank in ranks for waitable in rank.waitables())], TICK_SECONDS)
    # Output is read after the news and sent before it, so a rank's last words are not left behind.
    news = [(rank.number, event) for rank in ranks for event in rank.news()]
    output = [(rank.number, event) for rank in ranks for event in rank.output()]
    for message in output + news:
        caller.send(message)
    if caller.poll():
        order = caller.recv()
        for rank in ranks:
            with suppress(OSError):
                rank.channel.send(order)
