"""Runs every save once, and every load from every save."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dcp_inspect.errors import UsageError
from dcp_inspect.live.trips.crews import Launched, crew_for
from dcp_inspect.live.trips.records import Options, Side, Task, Trip
from dcp_inspect.wording import quoted


class Journey(NamedTuple):
    trips: list[Trip]  # by save, then by load
    discard: Callable[[], None] | None  # removes a temporary folder


def travel(
    saves: Sequence[Side],
    loads: Sequence[Side],
    path: str | os.PathLike[str] | None,
    options: Options,
) -> Journey:
    _require_sensible([*saves, *loads], path, options)
    crew = crew_for(options)
    root = crew.folder(None if path is None else Path(path).expanduser())
    folders = [root] if len(saves) == 1 else [root / f"save-{n}" for n in range(len(saves))]
    save_tasks = [Task("save", side, folder) for side, folder in zip(saves, folders, strict=True)]
    load_tasks = [[Task("load", side, folder) for side in loads] for folder in folders]
    try:
        saved = crew.run(save_tasks)
        done = [all(rank.finished for rank in results.values()) for results in saved]
        loaded = iter(crew.run([t for n, row in enumerate(load_tasks) if done[n] for t in row]))
    except BaseException:
        if path is None:
            crew.remove(root)
        raise
    finally:
        for task in save_tasks:
            crew.remove(task.truth)
    trips = [
        Trip(save_tasks[n], load, saved[n], next(loaded) if done[n] else {})
        for n, row in enumerate(load_tasks)
        for load in row
    ]
    # In a group, other ranks may still be looking at the folder, so it stays until rank 0 exits.
    temporary = path is None and isinstance(crew, Launched)
    return Journey(trips, partial(crew.remove, root) if temporary else None)


def _require_sensible(sides: Sequence[Side], path: object, options: Options) -> None:
    if "://" in str(path):
        raise UsageError(f"A round trip needs a local or mounted folder, not {quoted(path)}.")
    if options.device not in ("auto", "cpu", "cuda"):
        raise UsageError(f'device must be "auto", "cpu" or "cuda", not {options.device!r}.')
    for side in sides:
        if not callable(side.build):
            raise UsageError(
                f"build must be a function from a DeviceMesh to a state dict, not a "
                f"{type(side.build).__name__}: each rank has to build its own part."
            )
        if side.storage is not None and not callable(side.storage):
            raise UsageError(
                "writer and reader must be functions of the path, as in "
                "writer=lambda path: FileSystemWriter(path, thread_count=2)."
            )
