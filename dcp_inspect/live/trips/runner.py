"""Runs the saves and loads of a `TripPlan`, on new ranks or on the caller's process group.

`roundtrip`, `roundtrip_matrix` and `check_resume` call `run_trips`.
"""

from __future__ import annotations

import atexit
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.live.launcher.launch import run_ranks
from dcp_inspect.live.launcher.protocol import device_problem
from dcp_inspect.live.launcher.stopping import reason_first
from dcp_inspect.live.records import Phase, RankResult, RankResults, Trip, TripPlan, TripSettings
from dcp_inspect.progress import progress
from dcp_inspect.wording import counted, quoted, rank_list


def run_trips(plan: TripPlan) -> list[Trip]:
    """Run every save once, and every load from every save. The order is by save, then by load."""
    _check_plan(plan)
    most_ranks = max(side.world_size for side in (*plan.saves, *plan.loads))
    ranks = _ranks_for(plan.settings, most_ranks)
    if isinstance(ranks, _GroupRanks):
        return _run_trips(ranks, plan)
    with reason_first():
        return _run_trips(ranks, plan)


def _run_trips(ranks: _LaunchedRanks | _GroupRanks, plan: TripPlan) -> list[Trip]:
    is_temporary = plan.path is None
    root = ranks.folder(None if plan.path is None else Path(plan.path).expanduser())
    saves = []
    for number, side in enumerate(plan.saves):
        folder = root if len(plan.saves) == 1 else root / f"save-{number}"
        saves.append(Phase("save", side, folder))

    try:
        saved = ranks.run(saves)
        loads = []
        for save, results in zip(saves, saved, strict=True):
            if _all_finished(results):
                loads += [Phase("load", side, save.path) for side in plan.loads]
        loaded = iter(ranks.run(loads))
    except BaseException:
        if is_temporary:
            ranks.remove(root)
        raise
    finally:
        for save in saves:
            ranks.remove(save.truth)
    # In a group, other ranks may still be looking at the folder, so it stays until rank 0 exits.
    if is_temporary and not isinstance(ranks, _GroupRanks):
        weakref.finalize(ranks, shutil.rmtree, root, ignore_errors=True)

    trips = []
    for save, results in zip(saves, saved, strict=True):
        if _all_finished(results):
            checkpoint = _opened(save.path, keep_alive=ranks)
            for side in plan.loads:
                trips.append(Trip(save.side, side, results, next(loaded), checkpoint))
        else:
            for side in plan.loads:
                trips.append(Trip(save.side, side, results, loaded={}, checkpoint=None))
    return trips


def _all_finished(results: RankResults) -> bool:
    return all(result.finished for result in results.values())


def _opened(folder: Path, keep_alive: object) -> Any:
    from dcp_inspect.checkpoint import open as open_checkpoint  # ranks have no use for it

    try:
        checkpoint = open_checkpoint(folder)
    except CheckpointError:  # a writer may have a format of its own
        return None
    # This finalizer does nothing but hold `keep_alive`, whose own end removes a temporary folder.
    weakref.finalize(checkpoint, id, keep_alive)
    return checkpoint


def _check_plan(plan: TripPlan) -> None:
    if "://" in str(plan.path):
        raise UsageError(f"A round trip needs a local or mounted folder, not {quoted(plan.path)}.")
    problem = device_problem(plan.settings.device)
    if problem:
        raise UsageError(problem)
    for side in (*plan.saves, *plan.loads):
        is_test_tensor = side.build is None and side.placements is not None
        if not is_test_tensor and not callable(side.build):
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
    """Regroup the ranks' answers by phase, without the ranks that a phase's mesh leaves out."""
    phases = []
    for results in zip(*per_rank, strict=True):
        phases.append({rank: result for rank, result in enumerate(results) if result})
    return phases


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
        settings = self._settings
        results: dict[int, RankResults] = {}
        sizes = sorted({phase.side.world_size for phase in phases})
        with progress("Round trips", len(phases), "side") as advance:
            for size in sizes:
                numbers = [n for n, phase in enumerate(phases) if phase.side.world_size == size]
                arguments = ([phases[number] for number in numbers], settings)
                per_rank = run_ranks(
                    _on_launched_rank,
                    size,
                    arguments,
                    settings.timeout,
                    settings.device,
                    self._most_ranks,
                )
                results.update(zip(numbers, _by_phase(per_rank), strict=True))
                if size != sizes[-1]:  # a bar that appeared only at the end would just flicker
                    advance(len(numbers))
        return [results[number] for number in range(len(phases))]

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)


class _GroupRanks:
    """The caller's process group. Every rank makes the same calls, and gets the same answers."""

    def __init__(self, settings: TripSettings, dist: Any) -> None:
        from dcp_inspect.live.trips.phases import group_device

        self._settings, self._dist = settings, dist
        self._device = group_device(settings)  # before any gather

    def _gather(self, value: Any) -> list[Any]:
        gathered = [None] * self._dist.get_world_size()
        self._dist.all_gather_object(gathered, value)
        return gathered

    def folder(self, path: Path | None) -> Path:
        """Rank 0 makes the folder, with a marker in it that all ranks must be able to see."""
        made: tuple[Path, str] | UsageError | None = None
        if self._dist.get_rank() == 0:
            try:
                folder = _empty_folder(path)
                marker_name = Path(tempfile.mkdtemp(dir=folder)).name
                made = folder, marker_name
                if path is None:
                    atexit.register(shutil.rmtree, folder, ignore_errors=True)
            except UsageError as error:
                made = error
        made = self._gather(made)[0]
        if not isinstance(made, tuple):
            raise UsageError(str(made))
        folder, marker_name = made
        marker = folder / marker_name
        visible = self._gather(marker.exists())
        cannot_see = [rank for rank, sees in enumerate(visible) if not sees]
        self.remove(marker)
        if cannot_see:
            raise UsageError(
                f"{quoted(folder)} of rank 0 is not visible to {rank_list(cannot_see)}. Pass path= "
                "on a file system that all nodes share."
            )
        return folder

    def run(self, phases: Sequence[Phase]) -> list[RankResults]:
        from dcp_inspect.live.trips.phases import run_phases

        return _by_phase(self._gather(run_phases(list(phases), self._settings, self._device)))

    def remove(self, folder: Path) -> None:
        if self._dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
