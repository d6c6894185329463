"""Where tasks run: on newly launched ranks, or on the process group that the caller is part of."""

from __future__ import annotations

import atexit
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from dcp_inspect.errors import UsageError
from dcp_inspect.live.launcher.run import run
from dcp_inspect.live.trips.records import Options, RankResult, Results, Task
from dcp_inspect.progress import progress
from dcp_inspect.wording import counted, quoted, rank_list


class Crew(Protocol):
    def folder(self, path: Path | None) -> Path:
        """An empty folder that every rank can see."""

    def run(self, tasks: Sequence[Task]) -> list[Results]: ...

    def remove(self, folder: Path) -> None: ...


def crew_for(options: Options) -> Crew:
    dist: Any = sys.modules.get("torch.distributed")
    world_size = dist.get_world_size() if dist and dist.is_initialized() else 0
    if options.in_group and not world_size:
        raise UsageError("in_group=True needs a process group. Call init_process_group first.")
    in_group = world_size > 1 if options.in_group is None else options.in_group
    return InGroup(options, dist) if in_group else Launched(options)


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


def _by_task(per_rank: Sequence[Sequence[RankResult | None]]) -> list[Results]:
    return [
        {rank: result for rank, result in enumerate(results) if result}
        for results in zip(*per_rank, strict=True)
    ]


def _on_launched_rank(tasks: list[Task], options: Options) -> list[RankResult | None]:
    import torch

    from dcp_inspect.live.trips.phases import run_tasks

    return run_tasks(tasks, options, "cuda" if torch.cuda.is_initialized() else "cpu")


class Launched:
    """One launch for each world size."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def folder(self, path: Path | None) -> Path:
        return _empty_folder(path)

    def run(self, tasks: Sequence[Task]) -> list[Results]:
        options, results = self._options, dict[int, Results]()
        sizes = sorted({task.side.world_size for task in tasks})
        with progress("Round trips", len(tasks), "task") as advance:
            for size in sizes:
                batch = {n: task for n, task in enumerate(tasks) if task.side.world_size == size}
                arguments = (list(batch.values()), options)
                per_rank, _ = run(
                    _on_launched_rank, size, arguments, options.timeout, options.device
                )
                results.update(zip(batch, _by_task(per_rank), strict=True))
                if size != sizes[-1]:  # a bar that appeared only at the end would just flicker
                    advance(len(batch))
        return [results[number] for number in range(len(tasks))]

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)


class InGroup:
    """Every rank of the default group makes the same calls, and gets the same answers."""

    def __init__(self, options: Options, dist: Any) -> None:
        self._options, self._dist = options, dist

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

    def run(self, tasks: Sequence[Task]) -> list[Results]:
        from dcp_inspect.live.trips.phases import run_tasks

        size, device = self._dist.get_world_size(), self._options.device
        if (needed := max((task.side.world_size for task in tasks), default=0)) > size:
            raise UsageError(
                f"A mesh needs {needed} ranks, but this process group has {counted(size, 'rank')}. "
                "Start more, or pass in_group=False on one rank to launch new ones."
            )
        if device == "auto":
            device = "cuda" if "nccl" in self._dist.get_backend_config() else "cpu"
        return _by_task(self._gather(run_tasks(list(tasks), self._options, device)))

    def remove(self, folder: Path) -> None:
        if self._dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
