"""What a rehearsal gives back, and how it tells torch's refusal from a stand-in's shortcoming."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, field

from dcp_inspect.findings import Aspect
from dcp_inspect.preflight.load import Explained


@dataclass
class Verdict:
    faults: list[Explained] = field(default_factory=list)
    not_checked: list[Aspect] = field(default_factory=list)


class CannotRehearse(Exception):
    """A stand-in cannot do what the real object might."""


def is_raised_by_torch(error: BaseException) -> bool:
    """Whether the error passed through no code but torch's and ours.

    Other code may have stumbled over something that only the stand-in lacks.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "dcp_inspect"):
            return False
    return True
