"""What `di.resume` returns. It is the same on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dcp_inspect.hints import DataFrame
from dcp_inspect.wording import quoted, some


class Skipped(NamedTuple):
    path: str
    name: str
    step: int | None
    status: str
    detail: str


class Resumed:
    """Where a job goes on from: `.step`, `.path`, and the newer checkpoints in `.skipped`."""

    def __init__(
        self,
        step: int | None,
        path: str | None,
        skipped: Sequence[Skipped],
        remarks: Sequence[str] = (),
    ) -> None:
        self._step, self._path, self._skipped, self._remarks = step, path, skipped, remarks

    @property
    def step(self) -> int | None:
        """The step in the folder's name. None on a first launch, or if the name holds none."""
        return self._step

    @property
    def path(self) -> str | None:
        """The folder or URL that was loaded. None on a first launch."""
        return self._path

    @property
    def skipped(self) -> DataFrame:
        """The newer checkpoints that were passed over, with a `status` and the `detail` of why."""
        from dcp_inspect.display.frames import TEXT, rows_frame

        return rows_frame(dict.fromkeys(Skipped._fields, TEXT) | {"step": "Int64"}, self._skipped)

    @property
    def remarks(self) -> tuple[str, ...]:
        """What is unusual about the loaded step, but no proof of a fault."""
        return tuple(self._remarks)

    def __repr__(self) -> str:
        text = "first launch: nothing was loaded"
        if self._path is not None:
            step = "" if self._step is None else f"step {self._step} "
            text = f"resumed {step}from {quoted(self._path)}"
        if self._skipped:
            text += f"; passed over {some([one.name for one in self._skipped], 3)}"
        return f"<{text}>"
