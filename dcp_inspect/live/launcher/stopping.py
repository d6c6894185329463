"""Makes a failed or interrupted launch show its reason, however often the user presses stop.

Launches and round trips run inside `reason_first`. While they clean up, a second interrupt is
ignored, because it would replace the error that says where the ranks were.
"""

from __future__ import annotations

import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from dcp_inspect.errors import LaunchError
from dcp_inspect.live.launcher import stacks

_CLEANUP_SECONDS = 10.0
_DISPLAY_SECONDS = 0.5


class _StopHandler:
    """Raises KeyboardInterrupt as usual, except while a launch is already ending."""

    def __init__(self) -> None:
        self.depth = 0  # how many `reason_first` blocks are open
        self.ignored_until = 0.0

    def __call__(self, *_: object) -> None:
        if time.monotonic() < self.ignored_until:
            return
        if self.depth:
            ignore_stop()
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        raise KeyboardInterrupt


_handler = _StopHandler()


def ignore_stop(seconds: float = _CLEANUP_SECONDS) -> None:
    """Ignore interrupts for a while, because the launch is already ending."""
    if threading.current_thread() is threading.main_thread():
        _handler.ignored_until = time.monotonic() + seconds


@contextmanager
def _stop_handled() -> Iterator[None]:
    """Install our handler for SIGINT, unless the user has installed one."""
    replaceable = signal.getsignal(signal.SIGINT) in (signal.default_int_handler, _handler)
    if not replaceable or threading.current_thread() is not threading.main_thread():
        yield
        return
    _handler.depth += 1
    _handler.ignored_until = 0.0
    try:
        signal.signal(signal.SIGINT, _handler)
        yield
    finally:
        _handler.depth -= 1
        if not _handler.depth and _handler.ignored_until and "ipykernel" in sys.modules:
            # The kernel has yet to show the error. It resets the handler after the cell.
            ignore_stop(_DISPLAY_SECONDS)
        elif not _handler.depth:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def reason_first() -> Iterator[None]:
    """Have IPython show a failure or interrupt as its message and the user's line alone."""
    with _stop_handled():
        try:
            yield
        except (LaunchError, KeyboardInterrupt) as error:
            ignore_stop()
            text = "\n".join(filter(None, [str(error), *getattr(error, "__notes__", ())]))
            lines = [f"{type(error).__name__}: {text or 'No ranks were running.'}"]
            caller = stacks.user_line(stacks.frames(traceback.extract_stack()))
            if caller:
                lines.append(f"\nLaunched from:\n{caller.listing()}")
            # IPython calls this hook in place of printing the traceback.
            vars(error)["_render_traceback_"] = partial(list, lines)
            raise
