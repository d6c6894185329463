"""Runs one trial of `selftest`, and gives a result whether it passes, raises or hangs."""

from __future__ import annotations

import io
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

from dcp_inspect.cli.selftest.privacy import shareable
from dcp_inspect.errors import LaunchError

_MOST_DETAIL_LINES = 40
_MOST_PRINTED_LINES = 15


class Trial(NamedTuple):
    """`run` says in a few words what it did, or raises `Skipped` or `Failed`."""

    name: str
    run: Callable[[], str]


class Skipped(Exception):
    """The trial cannot run here. The message says why."""


class Failed(Exception):
    """The trial ran, and gave a wrong result. The message's first line is its summary."""


class _OutOfTime(KeyboardInterrupt):
    """An interrupt, because a launch answers that by noting where its ranks are and ending them."""


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["passed", "failed", "skipped"]
    seconds: float
    summary: str
    details: str = ""


def run_trial(trial: Trial, timeout: float) -> Result:
    started = time.monotonic()
    printed = io.StringIO()  # what ranks print would break the report, and its JSON
    status: Literal["passed", "failed", "skipped"] = "failed"
    try:
        with redirect_stdout(printed), redirect_stderr(printed), _time_limit(timeout):
            text = trial.run()
        status = "passed"
    except Skipped as reason:
        status, text = "skipped", str(reason)
    except _OutOfTime as interrupt:
        notes = getattr(interrupt, "__notes__", [])
        text = "\n".join([f"no answer in {timeout:g} s (--timeout gives it longer)", *notes])
    except (Failed, LaunchError) as error:
        text = str(error)
    except Exception as error:
        text = "".join([*traceback.format_exception_only(error), traceback.format_exc()])
    seconds = round(time.monotonic() - started, 1)

    summary, *details = shareable(text).strip().split("\n")
    details = _first_and_last(details, _MOST_DETAIL_LINES)
    output = shareable(printed.getvalue()).strip()
    if status == "failed" and output:
        details += ["The ranks printed:", *output.split("\n")[-_MOST_PRINTED_LINES:]]
    return Result(trial.name, status, seconds, summary, "\n".join(details).strip("\n"))


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise _OutOfTime

    handler_before = signal.signal(signal.SIGALRM, interrupt)
    timer_before = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer_before)
        signal.signal(signal.SIGALRM, handler_before)


def _first_and_last(lines: list[str], most: int) -> list[str]:
    """A report has its cause at the start, and a traceback at the end."""
    if len(lines) <= most:
        return lines
    half = most // 2
    return [*lines[:half], f"… {len(lines) - 2 * half} more lines …", *lines[-half:]]
