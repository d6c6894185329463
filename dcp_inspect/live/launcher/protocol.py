"""The messages between the caller, the supervisor and the ranks.

The caller sends a `LaunchOrder`, and `RELEASE` once every rank has returned. The supervisor sends
back pairs of a rank and an `Event`.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

Device = Literal["auto", "cpu", "cuda"]
Stream = Literal["stdout", "stderr"]
DEFAULT_TIMEOUT = 600.0
STACK_SIGNAL = signal.SIGUSR2
RELEASE = "release"
LINGER_SECONDS = 10.0
"""How long a rank stays after its function has returned, unless it is released earlier.

If it left at once, it would cut off peers that are still receiving. If it never left, a peer that
waits for it in a collective would hang until the timeout."""


def device_problem(device: object) -> str | None:
    if device in get_args(Device):
        return None
    return f'device must be "auto", "cpu" or "cuda", not {device!r}.'


class Frame(NamedTuple):
    file: str
    line: int
    name: str


@dataclass(frozen=True)
class LaunchOrder:
    """What a supervisor needs to start the ranks.

    The function and the results may be large, so they travel as files in `folder`.
    """

    folder: Path
    world_size: int
    device: Device
    gpus_needed: int  # "auto" uses GPUs if there are this many: for a round trip, the larger mesh
    timeout: float | None
    environment: dict[str, str]
    cwd: str
    sys_path: list[str]
    argv: list[str]
    fake_ranks: tuple[int, ...] | None = None
    """If given, only these ranks are started, each alone in a fake process group."""

    @property
    def ranks(self) -> Sequence[int]:
        return range(self.world_size) if self.fake_ranks is None else self.fake_ranks

    @property
    def call_file(self) -> Path:
        return self.folder / "call"

    def result_file(self, rank: int) -> Path:
        return self.folder / f"result-{rank}"

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack-{rank}"


class Devices(NamedTuple):
    """What a rank runs on. It sends this once it is ready to call the function."""

    device: Literal["cpu", "cuda"]
    backend: Literal["gloo", "nccl", "fake"]


class Started(NamedTuple):
    pid: int


class Printed(NamedTuple):
    stream: Stream
    data: bytes


class Returned(NamedTuple):
    pass


class Raised(NamedTuple):
    time: float
    summary: str  # completes "Rank 3 ..."
    traceback: str
    frames: list[Frame]
    caused_by_peer: bool  # the error only says that another rank failed


class Exited(NamedTuple):
    time: float
    code: int  # negative for a signal


Event = Started | Devices | Printed | Returned | Raised | Exited
