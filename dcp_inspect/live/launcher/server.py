"""Imports torch once, then forks a supervisor for each launch. It runs no tensor operation and
never touches CUDA, which is what makes it safe to fork."""

import gc
import os
import socket
import time
from contextlib import suppress
from importlib import import_module

import torch.multiprocessing as mp

from dcp_inspect.live.launcher.supervisor import TICK_SECONDS, supervise

_PRELOAD = (
    "fsspec",  # the first save imports it
    "numpy.ma",
    "torch._dynamo",  # the first optimizer step and the first DTensor operation import it
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "dcp_inspect.live.trips.phases",
)


def serve(control_fd: int, caller_pid: int) -> None:
    for module in _PRELOAD:
        import_module(module)
    gc.freeze()  # a collection in a rank would otherwise copy every page that it shares with us
    # A process forked from the caller can hold the socket open, so its pid is watched too.
    with socket.socket(fileno=control_fd) as control, suppress(ConnectionError):
        control.sendall(b".")
        control.settimeout(TICK_SECONDS)
        while os.getppid() == caller_pid and _accept(control):
            mp.active_children()  # reaps
    while os.getppid() == caller_pid and mp.active_children():
        time.sleep(TICK_SECONDS)
    os._exit(0)


def _accept(control: socket.socket) -> bool:
    try:
        message, lines, _, _ = socket.recv_fds(control, 1, 1)
    except TimeoutError:
        return True
    for line in lines:
        mp.get_context("fork").Process(target=supervise, args=(line, control, os.getpid())).start()
        os.close(line)
    return bool(message)
