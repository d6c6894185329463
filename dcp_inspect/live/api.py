"""Whatever needs running ranks. Importing this module does not import torch."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from dcp_inspect.display.report import Report
from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.live.launcher.rank_values import RankValues
from dcp_inspect.live.launcher.run import DEFAULT_TIMEOUT, run
from dcp_inspect.live.trips import matrix, resume
from dcp_inspect.live.trips.driver import Journey, travel
from dcp_inspect.live.trips.records import Build, Options, Side, Training
from dcp_inspect.live.trips.reports import MatrixReport, ResumeReport, RoundTripReport
from dcp_inspect.live.trips.verdict import judge

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_T = TypeVar("_T")
_Storage = Callable[[str], Any] | None


def launch(
    fn: Callable[..., _T],
    world_size: int,
    args: Sequence[Any] = (),
    timeout: float | None = DEFAULT_TIMEOUT,
    device: str = "auto",
) -> RankValues[_T]:
    """Run `fn(*args)` on `world_size` fresh ranks, with the process group ready.

    `fn` may come from a notebook cell. Returns each rank's value, by rank. Raises `LaunchError`
    for the rank that failed first, or with every rank's line after `timeout` seconds.

    `device="auto"` gives each rank a GPU over NCCL if there are enough, and otherwise uses the CPU
    over gloo. `"cuda"` shares too few GPUs over gloo. `"cpu"` never uses one.
    """
    values, devices = run(fn, world_size, args, timeout, device)
    return RankValues(values, devices.device, devices.backend)


def check_state(
    state_dict: Mapping[str, Any],
    *,
    process_group: ProcessGroup | None = None,
    use_collectives: bool = True,
    timeout: float = 120.0,
) -> Report:
    """Find what would make a save hang, fail or lose data. Call it on every rank, before the save.

    Every rank gets the same report. It calls each Stateful's `state_dict`, as the save will, but
    lets no collective start that would hang. A rank that stays silent for `timeout` seconds is
    reported. Pass the `process_group` and `use_collectives` that you pass to the save.
    """
    from dcp_inspect.live.state.review import check

    return Report(check(state_dict, process_group, timeout, use_collectives))


def roundtrip(
    build: Build,
    save_mesh: MeshSpec,
    load_mesh: MeshSpec | None = None,
    *,
    load_build: Build | None = None,
    planner: Any = None,
    load_planner: Any = None,
    writer: _Storage = None,
    reader: _Storage = None,
    async_save: bool = False,
    use_collectives: bool = True,
    verify: Callable[[Any], object] | None = None,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    device: str = "auto",
    in_group: bool | None = None,
) -> RoundTripReport:
    """Save `build(mesh)` on one mesh, load it on another, and compare with what the savers held.

    `build` takes a DeviceMesh and returns what you would pass to `dcp.save`. A mesh is `4`,
    `(2, 2)` or `{"dp": 2, "tp": 2}`. The destination is scrambled first. A planner is an instance
    or a class; `writer` and `reader` are functions of the path. `verify(state)` runs on each rank
    after the save and after the load, and may assert. Inside a process group of several ranks,
    every rank calls this and no new ranks are launched, unless `in_group` says otherwise.
    """
    save = _side(build, save_mesh, planner, writer)
    load = _side(
        load_build or build, save.mesh if load_mesh is None else load_mesh, load_planner, reader
    )
    options = Options(timeout, device, in_group, async_save, use_collectives, verify)
    journey = travel([save], [load], path, options)
    return RoundTripReport(judge(journey.trips[0]), _checkpoints(journey)[0])


def roundtrip_matrix(
    saves: Sequence[Any],
    loads: Sequence[Any] | None = None,
    *,
    build: Callable[..., Any] | None = None,
    shape: Sequence[int] = (50, 30),
    planner: Any = None,
    load_planner: Any = None,
    writer: _Storage = None,
    reader: _Storage = None,
    async_save: bool = False,
    use_collectives: bool = True,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    device: str = "auto",
    in_group: bool | None = None,
) -> MatrixReport:
    """A round trip from each of `saves` to each of `loads`, in two launches for each world size.

    Each entry is a `(mesh, placements)` pair, for one test tensor of `shape`. With `build`, an
    entry may also be a mesh alone; a pair then calls `build(mesh, placements)`. `loads` defaults
    to `saves`. The other arguments are those of `roundtrip`.
    """
    savers = [
        replace(s, planner=planner, storage=writer) for s in matrix.sides(saves, build, shape)
    ]
    loaders = [
        replace(side, planner=load_planner, storage=reader)
        for side in matrix.sides(saves if loads is None else loads, build, shape)
    ]
    options = Options(timeout, device, in_group, async_save, use_collectives)
    journey = travel(savers, loaders, path, options)
    judged = [judge(trip) for trip in journey.trips]
    reports = list(map(RoundTripReport, judged, _checkpoints(journey)))
    return MatrixReport(list(map(matrix.pair_row, journey.trips, judged)), reports)


def check_resume(
    build: Build,
    step: Callable[[Any, Any, int], Any],
    save_mesh: MeshSpec,
    load_mesh: MeshSpec | None = None,
    *,
    steps_before: int = 3,
    steps_after: int = 3,
    rtol: float = 1e-5,
    atol: float = 0.0,
    load_build: Build | None = None,
    planner: Any = None,
    load_planner: Any = None,
    writer: _Storage = None,
    reader: _Storage = None,
    async_save: bool = False,
    use_collectives: bool = True,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    device: str = "auto",
    in_group: bool | None = None,
) -> ResumeReport:
    """Train, save and train on; then resume on the other mesh, and compare the later losses.

    `step(state, mesh, number)` trains what `build` returned for one step, and returns the loss, or
    None on a rank that has none. Losses are averaged over ranks, so the global batch must not
    depend on the mesh. The other arguments are those of `roundtrip`.
    """
    if not callable(step):
        raise UsageError(
            "The second argument is step(state, mesh, number), which returns the loss."
        )
    if steps_before < 1 or steps_after < 2:
        raise UsageError(
            "steps_before must be at least 1, and steps_after at least 2: when optimizer state is "
            "lost, the first resumed loss still matches."
        )
    save = _side(build, save_mesh, planner, writer)
    load = _side(
        load_build or build, save.mesh if load_mesh is None else load_mesh, load_planner, reader
    )
    training = Training(step, steps_before, steps_after)
    options = Options(timeout, device, in_group, async_save, use_collectives, training=training)
    journey = travel([save], [load], path, options)
    trip = journey.trips[0]
    judged, losses = judge(trip), resume.loss_rows(trip, training, rtol, atol)
    judged = replace(judged, outcome=resume.with_losses(judged.outcome, trip, losses, rtol))
    return ResumeReport(judged, _checkpoints(journey)[0], losses)


def _side(build: Build, spec: MeshSpec, planner: Any, storage: _Storage) -> Side:
    mesh = Mesh.parse(spec)
    return Side(build, mesh, matrix.mesh_label(mesh), planner, storage)


class _Lease:
    """Keeps a temporary folder for as long as any checkpoint in it is in use."""


def _checkpoints(journey: Journey) -> list[Any]:
    """Each trip's checkpoint, opened, or None."""
    from dcp_inspect.checkpoint import open as open_checkpoint

    lease, opened = _Lease(), dict[object, Any]()
    if journey.discard:
        weakref.finalize(lease, journey.discard)
    for folder in dict.fromkeys(trip.save.path for trip in journey.trips if trip.loaded):
        try:
            opened[folder] = open_checkpoint(folder)
        except CheckpointError:  # a writer may have a format of its own
            continue
        weakref.finalize(opened[folder], id, lease)
    return [opened.get(trip.save.path) for trip in journey.trips]
