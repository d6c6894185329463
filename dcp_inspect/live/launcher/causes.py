"""Finds the real cause of a failed write, for the error reports of launches and round trips.

When a disk refuses a write, torch's zip writer fails again while it closes, and raises only
"unexpected pos". The OSError is that error's context, which DCP loses by pickling it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager

from dcp_inspect.holdings.torch_private import dcp_errors_noted
from dcp_inspect.wording import describe_error

_ATTRIBUTE = "dcp_inspect_cause"
_LONGEST_CHAIN = 10


def chain(error: BaseException) -> Iterator[BaseException]:
    """The error, then the error that led to it, and so on."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is None:
            return
        yield link
        link = link.__cause__ or link.__context__


def hidden_cause(error: BaseException) -> str | None:
    """A message that leads with the OSError, if torch's RuntimeError only follows from one."""
    if type(error) is RuntimeError and not error.__suppress_context__:
        for link in chain(error):
            if isinstance(link, OSError):
                return f"{describe_error(link)}, which led to {describe_error(error)}"
    # A pickled error has lost its context, but `causes_kept` may have noted the cause on it.
    return getattr(error, _ATTRIBUTE, None)


def causes_kept() -> AbstractContextManager[None]:
    """Within this, `hidden_cause` also works on the failures in a CheckpointException."""

    def keep(error: BaseException) -> None:
        cause = hidden_cause(error)
        if cause:
            setattr(error, _ATTRIBUTE, cause)

    return dcp_errors_noted(keep)
