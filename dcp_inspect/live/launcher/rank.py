"""What a launched rank does: it joins the group, calls the function, and reports the outcome.

The supervisor in `server.py` calls `run_rank` in each process that it forks.
"""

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
    stage = "could not start:"  # if the next step fails, these words follow "Rank 3"
    try:
        _dump_stack_on_death(order, rank)
        _adopt_callers_settings(order, rank)
        chosen = devices.join_group(order, rank)
        stage = "could not unpickle the function or its arguments:"
        with order.call_file.open("rb") as file:
            fn, args, definitions = pickling.read_call(file)
        channel.send(chosen)
        stage = "raised"
        with causes.causes_kept(), devices.gathers_that_work(chosen.device):
            value = fn(*args)
        if torch.cuda.is_initialized():
            # Kernels run behind Python, so the function can return before one of them fails.
            stage = "failed on its GPU, in work that the function had queued:"
            torch.cuda.synchronize()
        stage = "returned a value that cannot be pickled:"
        with order.result_file(rank).open("wb") as file:
            pickling.write_result(file, value, definitions)
    except BaseException as error:  # CheckpointException is not an Exception
        report = _describe(error, stage, rank)
        _flush()
        channel.send(report)
        # Stay until killed. Otherwise the peers would fail too, with "connection closed".
        channel.poll(None)
    else:
        _flush()
        channel.send(Returned())
        channel.poll(LINGER_SECONDS)


def _adopt_callers_settings(order: LaunchOrder, rank: int) -> None:
    """Give this fork of the server the folder, paths and environment that the caller has now."""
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


def _dump_stack_on_death(order: LaunchOrder, rank: int) -> None:
    """Have the stack written to a file when the rank is asked for it, crashes or is killed."""
    stack = os.open(order.stack_file(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stack)
    faulthandler.register(STACK_SIGNAL, stack)
    for fatal in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        faulthandler.register(fatal, stack, chain=True)
    # People use `os._exit` and SIGKILL to rehearse a crash. No handler sees them, so wrap them.
    real_exit, real_kill, rank_pid = os._exit, os.kill, os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == rank_pid:
            faulthandler.dump_traceback(stack, all_threads=False)
        real_exit(status)

    def _kill(pid: int, signal_number: int, /) -> None:
        if pid == rank_pid == os.getpid() and signal_number == signal.SIGKILL:
            faulthandler.dump_traceback(stack, all_threads=False)
        real_kill(pid, signal_number)

    os._exit, os.kill = _exit, _kill


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", True):
            stream.flush()


def _describe(error: BaseException, stage: str, rank: int) -> Raised:
    """The report of an error that `run_rank` caught, with a traceback of the user's code."""
    now = time.monotonic()
    below_run_rank = error.__traceback__ and error.__traceback__.tb_next
    from_user_code = below_run_rank
    while from_user_code and stacks.is_installed(from_user_code.tb_frame.f_code.co_filename):
        from_user_code = from_user_code.tb_next  # skips, say, a round trip's frames above `build`
    shown = from_user_code or below_run_rank
    stack = traceback.extract_tb(shown)
    frames = stacks.frames(stack)
    if isinstance(error, UsageError) and not from_user_code:
        return Raised(now, f"{stage} UsageError: {error}", "", frames, caused_by_peer=False)

    lines = traceback.format_exception(type(error), error, shown)
    if isinstance(error, TypeError) and not below_run_rank:  # the arguments did not fit `fn`
        lines = [_CALL_HINT]
    cause = error
    caused_by_peer = _lost_a_peer(error)
    if isinstance(error, CheckpointException):
        # DCP raises on every rank, wrapping the errors of those that really failed.
        caused_by_peer = rank not in error.failures
        cause, inner_stack = error.failures.get(rank) or next(iter(error.failures.values()))
        if not caused_by_peer:
            stack.extend(inner_stack)
            lines = ["Traceback (most recent call last):\n", *stack.format()]
            lines += traceback.format_exception_only(cause)
    message = causes.hidden_cause(cause) or "".join(traceback.format_exception_only(cause)).strip()
    return Raised(now, f"{stage} {message}", "".join(lines), frames, caused_by_peer)


def _lost_a_peer(error: BaseException) -> bool:
    for link in causes.chain(error):
        if isinstance(link, RuntimeError) and _PEER_IS_GONE.search(str(link.args)):
            return True
    return False
