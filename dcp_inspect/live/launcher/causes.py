"""The real cause of a failed write.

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
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is not None:
            yield link
            link = link.__cause__ or link.__context__


def hidden_cause(error: BaseException) -> str | None:
    """Words that lead with the OSError, if torch's RuntimeError only follows from one."""
    refusal = next((link for link in chain(error) if isinstance(link, OSError)), None)
    if refusal is None or type(error) is not RuntimeError or error.__suppress_context__:
        return getattr(error, _ATTRIBUTE, None)
    return f"{describe_error(refusal)}, which led to {describe_error(error)}"


def causes_kept() -> AbstractContextManager[None]:
    """Within this, `hidden_cause` also works on the failures in a CheckpointException."""

    def keep(error: BaseException) -> None:
        if cause := hidden_cause(error):
            setattr(error, _ATTRIBUTE, cause)

    return dcp_errors_noted(keep)
