"""What the caller, the supervisor and the ranks tell each other."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

STACK_SIGNAL = signal.SIGUSR2
RELEASE = "release"
LINGER_SECONDS = 10.0
"""How long a rank outlives its function. Leaving at once would cut off peers that are still
receiving; never leaving would hide, until the timeout, that a peer waits for it in vain."""


class Frame(NamedTuple):
    file: str
    line: int
    name: str


@dataclass(frozen=True)
class Job:
    """The function and the results may be large, so they travel as files in `folder`."""

    folder: Path
    world_size: int
    device: str
    timeout: float | None
    environment: dict[str, str]
    cwd: str
    sys_path: list[str]
    argv: list[str]

    @property
    def call_file(self) -> Path:
        return self.folder / "call"

    def result_file(self, rank: int) -> Path:
        return self.folder / f"result-{rank}"

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack-{rank}"


class Devices(NamedTuple):
    device: str
    backend: str


class Started(NamedTuple):
    pid: int


class Ready(NamedTuple):
    devices: Devices


class Output(NamedTuple):
    stream: str  # "stdout" or "stderr"
    data: bytes


class Returned(NamedTuple):
    pass


class Raised(NamedTuple):
    time: float
    summary: str  # completes "Rank 3 ..."
    traceback: str
    frames: list[Frame]
    echo: bool  # it only says that another rank failed


class Exited(NamedTuple):
    time: float
    code: int  # negative for a signal


Event = Started | Ready | Output | Returned | Raised | Exited
