"""The life of one rank."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import os
import re
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import torch
from torch.distributed.checkpoint import CheckpointException

from dcp_inspect.errors import UsageError
from dcp_inspect.live.launcher import causes, devices, pickling, stacks
from dcp_inspect.live.launcher.protocol import (
    LINGER_SECONDS,
    STACK_SIGNAL,
    LaunchOrder,
    Raised,
    Returned,
)

_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|[Ss]ocket closed)|remote process exited"
)
_PR_SET_PDEATHSIG = 1
_CALL_HINT = "launch calls fn(*args) and passes no rank: ask torch.distributed.get_rank()."


def run_rank(order: LaunchOrder, rank: int, channel: Connection[Any, Any]) -> None:
    failing = "could not start:"
    try:
        _leave_stack_on_death(order, rank)
        _become(order, rank)
        chosen = devices.join_group(order, rank)
        failing = "could not unpickle the function or its arguments:"
        with order.call_file.open("rb") as file:
            fn, args, definitions = pickling.read_call(file)
        channel.send(chosen)
        failing = "raised"
        with causes.causes_kept(), devices.gathers_that_work(chosen.device):
            value = fn(*args)
        if torch.cuda.is_initialized():
            # Kernels run behind Python, so the function can return before one of them fails.
            failing = "failed on its GPU, in work that the function had queued:"
            torch.cuda.synchronize()
        failing = "returned a value that cannot be pickled:"
        with order.result_file(rank).open("wb") as file:
            pickling.write_result(file, value, definitions)
    except BaseException as error:  # CheckpointException is not an Exception
        report = _describe(error, failing, rank)
        _flush()
        channel.send(report)
        # Stay until killed, so that peers have no closed connection to complain of.
        channel.poll(None)
    else:
        _flush()
        channel.send(Returned())
        channel.poll(LINGER_SECONDS)


def _become(order: LaunchOrder, rank: int) -> None:
    """Replace what the server froze with what a new process of the caller would have."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.stdout, sys.stderr = (
        open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    os.chdir(order.cwd)
    sys.path[:], sys.argv[:] = order.sys_path, order.argv
    importlib.invalidate_caches()
    os.environ.clear()
    os.environ.update(order.environment, RANK=str(rank), LOCAL_RANK=str(rank))
    threads = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(max(1, int(threads)) if threads.isdecimal() else 1)  # as torchrun does
    torch.default_generator.seed()
    np.random.seed()


def _leave_stack_on_death(order: LaunchOrder, rank: int) -> None:
    stack = os.open(order.stack_file(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stack)
    faulthandler.register(STACK_SIGNAL, stack)
    for fatal in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        faulthandler.register(fatal, stack, chain=True)
    # No handler sees the next two, which is how people rehearse a crash.
    real_exit, real_kill, own_pid = os._exit, os.kill, os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == own_pid:
            faulthandler.dump_traceback(stack, all_threads=False)
        real_exit(status)

    def _kill(pid: int, signal_number: int, /) -> None:
        if pid == own_pid == os.getpid() and signal_number == signal.SIGKILL:
            faulthandler.dump_traceback(stack, all_threads=False)
        real_kill(pid, signal_number)

    os._exit, os.kill = _exit, _kill


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", True):
            stream.flush()


def _describe(error: BaseException, failing: str, rank: int) -> Raised:
    now, below_us = time.monotonic(), error.__traceback__ and error.__traceback__.tb_next
    users = below_us
    while users and stacks.is_installed(users.tb_frame.f_code.co_filename):
        users = users.tb_next  # such as the frames of a round trip, above `build`
    stack = traceback.extract_tb(users or below_us)
    frames = stacks.frames(stack)
    if isinstance(error, UsageError) and not users:
        return Raised(now, f"{failing} UsageError: {error}", "", frames, False)
    lines = traceback.format_exception(type(error), error, users or below_us)
    if isinstance(error, TypeError) and not below_us:
        lines = [_CALL_HINT]
    cause, echo = error, _lost_a_peer(error)
    if isinstance(error, CheckpointException):
        # DCP raises on every rank, wrapping the errors of those that really failed.
        echo = rank not in error.failures
        cause, inner_stack = error.failures.get(rank) or next(iter(error.failures.values()))
        if not echo:
            stack.extend(inner_stack)
            lines = ["Traceback (most recent call last):\n", *stack.format()]
            lines += traceback.format_exception_only(cause)
    message = causes.hidden_cause(cause) or "".join(traceback.format_exception_only(cause)).strip()
    return Raised(now, f"{failing} {message}", "".join(lines), frames, echo)


def _lost_a_peer(error: BaseException) -> bool:
    links = (link for link in causes.chain(error) if isinstance(link, RuntimeError))
    return any(_PEER_IS_GONE.search(str(link.args)) for link in links)
