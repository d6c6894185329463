"""Runs every save once, and every load from every save: on new ranks, or on the caller's group."""

from __future__ import annotations

import atexit
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.live.launcher.launch import run_ranks
from dcp_inspect.live.launcher.protocol import device_problem
from dcp_inspect.live.launcher.stopping import reason_first
from dcp_inspect.live.records import Phase, RankResult, RankResults, Trip, TripSettings, TripSide
from dcp_inspect.progress import progress
from dcp_inspect.wording import counted, quoted, rank_list


def run_trips(
    saves: Sequence[TripSide],
    loads: Sequence[TripSide],
    path: str | os.PathLike[str] | None,
    settings: TripSettings,
) -> list[Trip]:
    """By save, then by load."""
    _require_sensible([*saves, *loads], path, settings)
    ranks = _ranks_for(settings, max(side.world_size for side in (*saves, *loads)))
    with reason_first() if isinstance(ranks, _LaunchedRanks) else nullcontext():
        return _run_trips(ranks, saves, loads, path)


def _run_trips(
    ranks: _LaunchedRanks | _GroupRanks,
    saves: Sequence[TripSide],
    loads: Sequence[TripSide],
    path: str | os.PathLike[str] | None,
) -> list[Trip]:
    root = ranks.folder(None if path is None else Path(path).expanduser())
    folders = [root] if len(saves) == 1 else [root / f"save-{n}" for n in range(len(saves))]
    saving = [Phase("save", side, folder) for side, folder in zip(saves, folders, strict=True)]
    try:
        saved = ranks.run(saving)
        done = [n for n, results in enumerate(saved) if all(r.finished for r in results.values())]
        loaded = iter(ranks.run([Phase("load", side, folders[n]) for n in done for side in loads]))
    except BaseException:
        if path is None:
            ranks.remove(root)
        raise
    finally:
        for phase in saving:
            ranks.remove(phase.truth)
    # In a group, other ranks may still be looking at the folder, so it stays until rank 0 exits.
    if path is None and not isinstance(ranks, _GroupRanks):
        weakref.finalize(ranks, shutil.rmtree, root, ignore_errors=True)
    opened = {n: _opened(folders[n], keep_alive=ranks) for n in done}
    return [
        Trip(save, load, saved[n], next(loaded) if n in opened else {}, opened.get(n))
        for n, save in enumerate(saves)
        for load in loads
    ]


def _opened(folder: Path, keep_alive: object) -> Any:
    from dcp_inspect.checkpoint import open as open_checkpoint  # ranks have no use for it

    try:
        checkpoint = open_checkpoint(folder)
    except CheckpointError:  # a writer may have a format of its own
        return None
    weakref.finalize(checkpoint, id, keep_alive)
    return checkpoint


def _require_sensible(sides: Sequence[TripSide], path: object, settings: TripSettings) -> None:
    if "://" in str(path):
        raise UsageError(f"A round trip needs a local or mounted folder, not {quoted(path)}.")
    if problem := device_problem(settings.device):
        raise UsageError(problem)
    for side in sides:
        if not callable(side.build) and (side.build is not None or side.placements is None):
            raise UsageError(
                f"build must be a function from a DeviceMesh to a state dict, not a "
                f"{type(side.build).__name__}: each rank has to build its own part."
            )
        if side.storage is not None and not callable(side.storage):
            raise UsageError(
                "writer and reader must be functions of the path, as in "
                "writer=lambda path: FileSystemWriter(path, thread_count=2)."
            )


def _ranks_for(settings: TripSettings, most_ranks: int) -> _LaunchedRanks | _GroupRanks:
    dist: Any = sys.modules.get("torch.distributed")
    world_size = dist.get_world_size() if dist and dist.is_initialized() else 0
    if settings.in_group and not world_size:
        raise UsageError("in_group=True needs a process group. Call init_process_group first.")
    in_group = world_size > 1 if settings.in_group is None else settings.in_group
    if in_group and most_ranks > world_size:
        raise UsageError(
            f"A mesh needs {most_ranks} ranks, but this process group has "
            f"{counted(world_size, 'rank')}. Start more, or pass in_group=False on one rank to "
            "launch new ones."
        )
    return _GroupRanks(settings, dist) if in_group else _LaunchedRanks(settings, most_ranks)


def _empty_folder(path: Path | None) -> Path:
    if path is None:
        return Path(tempfile.mkdtemp(prefix="dcp-roundtrip-"))
    try:
        path.mkdir(parents=True, exist_ok=True)
        occupied = any(path.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot save to {quoted(path)}: {error.strerror}.") from error
    if occupied:
        raise UsageError(f"{quoted(path)} is not empty. Give a new path: nothing is overwritten.")
    return path


def _by_phase(per_rank: Sequence[Sequence[RankResult | None]]) -> list[RankResults]:
    return [
        {rank: result for rank, result in enumerate(results) if result}
        for results in zip(*per_rank, strict=True)
    ]


def _on_launched_rank(phases: list[Phase], settings: TripSettings) -> list[RankResult | None]:
    import torch

    from dcp_inspect.live.trips.phases import run_phases

    return run_phases(phases, settings, "cuda" if torch.cuda.is_initialized() else "cpu")


class _LaunchedRanks:
    """One launch for each world size, all on one kind of device."""

    def __init__(self, settings: TripSettings, most_ranks: int) -> None:
        self._settings, self._most_ranks = settings, most_ranks

    def folder(self, path: Path | None) -> Path:
        """An empty folder that every rank can see."""
        return _empty_folder(path)

    def run(self, phases: Sequence[Phase]) -> list[RankResults]:
        settings, results = self._settings, dict[int, RankResults]()
        sizes = sorted({phase.side.world_size for phase in phases})
        with progress("Round trips", len(phases), "side") as advance:
            for size in sizes:
                batch = {
                    n: phase for n, phase in enumerate(phases) if phase.side.world_size == size
                }
                arguments = (list(batch.values()), settings)
                limits = settings.timeout, settings.device, self._most_ranks
                per_rank = run_ranks(_on_launched_rank, size, arguments, *limits)
                results.update(zip(batch, _by_phase(per_rank), strict=True))
                if size != sizes[-1]:  # a bar that appeared only at the end would just flicker
                    advance(len(batch))
        return [results[number] for number in range(len(phases))]

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)


class _GroupRanks:
    """Every rank of the default group makes the same calls, and gets the same answers."""

    def __init__(self, settings: TripSettings, dist: Any) -> None:
        from dcp_inspect.live.trips.phases import group_device

        self._settings, self._dist = settings, dist
        self._device = group_device(settings)  # before any gather

    def _gather(self, mine: Any) -> list[Any]:
        everyone = [None] * self._dist.get_world_size()
        self._dist.all_gather_object(everyone, mine)
        return everyone

    def folder(self, path: Path | None) -> Path:
        made: tuple[Path, str] | UsageError | None = None
        if self._dist.get_rank() == 0:
            try:
                folder = _empty_folder(path)
                made = folder, Path(tempfile.mkdtemp(dir=folder)).name
                if path is None:
                    atexit.register(shutil.rmtree, folder, ignore_errors=True)
            except UsageError as error:
                made = error
        made = self._gather(made)[0]
        if not isinstance(made, tuple):
            raise UsageError(str(made))
        folder, marker = made[0], made[0] / made[1]
        blind = [rank for rank, sees in enumerate(self._gather(marker.exists())) if not sees]
        self.remove(marker)
        if blind:
            raise UsageError(
                f"{quoted(folder)} of rank 0 is not visible to {rank_list(blind)}. Pass path= on a "
                "file system that all nodes share."
            )
        return folder

    def run(self, phases: Sequence[Phase]) -> list[RankResults]:
        from dcp_inspect.live.trips.phases import run_phases

        return _by_phase(self._gather(run_phases(list(phases), self._settings, self._device)))

    def remove(self, folder: Path) -> None:
        if self._dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
