"""`di.roundtrip` and its report, on which the reports of `matrix.py` and `resume.py` build."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import pandas as pd

from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Page, Table
from dcp_inspect.display.report import Report, outcome_page
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.live.launcher.protocol import DEFAULT_TIMEOUT, Device
from dcp_inspect.live.records import (
    Build,
    RankResults,
    Storage,
    Trip,
    TripPlan,
    TripSettings,
    TripSide,
)
from dcp_inspect.live.trips.runner import run_trips
from dcp_inspect.live.trips.verdict import judge
from dcp_inspect.wording import shape_text

_KEYS = {
    "key": TEXT,
    "status": TEXT,
    "shape": "object",
    "dtype": TEXT,
    "saved_as": TEXT,
    "loaded_as": TEXT,
    "wrong": "Int64",
    "max_abs": "float64",
    "wrong_ranks": "object",
    "proven": "bool",
}
_RANKS = {
    "phase": TEXT,
    "rank": RANK,
    "device": TEXT,
    "seconds": "float64",
    "nbytes": "int64",
    "file_bytes": "Int64",
}
_SHOWN_KEYS = 10


def roundtrip(
    build: Build,
    save_mesh: MeshSpec,
    load_mesh: MeshSpec | None = None,
    *,
    load_build: Build | None = None,
    planner: Any = None,
    load_planner: Any = None,
    writer: Storage = None,
    reader: Storage = None,
    async_save: bool = False,
    use_collectives: bool = True,
    verify: Callable[[Any], object] | None = None,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    device: Device = "auto",
    in_group: bool | None = None,
) -> RoundTripReport:
    """Save on one mesh, load on another, and compare bit for bit with what the savers held.

        report = di.roundtrip(lambda mesh: {"model": fully_shard(Model(), mesh=mesh)}, 4, 3)

    Args:
        build: Takes a DeviceMesh, and returns what you would pass to `dcp.save`. A module alone,
            or a tuple such as `(model, optimizer)`, also works.
        save_mesh: `4`, `(2, 2)`, `{"dp": 2, "tp": 2}`, or ranks such as `[[3, 1], [0, 2]]`.
        load_mesh, load_build: The loading side, by default the same as the saving side.
        planner, load_planner: An instance, or a class or function that makes one.
        writer, reader: A function from the path to a storage writer or reader.
        async_save: Save with `dcp.async_save`.
        use_collectives: False for a rank-local save, which needs torch 2.9.
        verify: `verify(state)` runs on each rank after the save and after the load. A failed
            `assert` becomes a finding.
        path: A new or empty folder, which is kept. Without it the folder is temporary, and lasts
            as long as `report.checkpoint` is referred to.
        timeout, device: As for `launch`, for each launch.
        in_group: Whether to use the caller's process group, on every rank of which this is then
            called, instead of new ranks. By default it is used if it has several ranks.
    """
    save = TripSide(build, Mesh.parse(save_mesh), planner, writer)
    mesh = save.mesh if load_mesh is None else Mesh.parse(load_mesh)
    load = TripSide(load_build or build, mesh, load_planner, reader)
    settings = TripSettings(
        timeout=timeout,
        device=device,
        in_group=in_group,
        async_save=async_save,
        use_collectives=use_collectives,
        verify=verify,
    )
    (trip,) = run_trips(TripPlan([save], [load], path, settings))
    return RoundTripReport(trip)


class RoundTripReport(Report):
    """What `roundtrip` returns. `checkpoint` is what was saved, opened, or None if it cannot be."""

    def __init__(self, trip: Trip) -> None:
        outcome, self._keys = judge(trip)
        super().__init__(outcome)
        self._ranks = [*_rank_rows("save", trip.saved), *_rank_rows("load", trip.loaded)]
        self.checkpoint = trip.checkpoint

    @property
    def keys(self) -> pd.DataFrame:
        """One row for each key of either side: its status, both layouts and how wrong it is."""
        return rows_frame(_KEYS, self._keys)

    @property
    def ranks(self) -> pd.DataFrame:
        """For each phase and rank: seconds in DCP, tensor bytes held, bytes written or read."""
        return rows_frame(_RANKS, self._ranks)

    def to_dict(self) -> dict[str, Any]:
        rows = {"keys": as_dicts(_KEYS, self._keys), "ranks": as_dicts(_RANKS, self._ranks)}
        return super().to_dict() | rows

    def _tables(self) -> list[Table]:
        wrong_first = sorted(self._keys, key=lambda row: row.status == "equal")
        rows = []
        for row in wrong_first[:_SHOWN_KEYS]:
            shape = None if row.shape is None else shape_text(row.shape)
            rows.append((row.key, row.status, shape, row.saved_as, row.loaded_as))
        if not rows:
            return []
        columns = ("key", "status", "shape", "saved as", "loaded as")
        return [Table("Keys", columns, rows, len(self._keys) - len(rows), self.ok)]

    def _page(self) -> Page:
        return outcome_page(self._outcome, self._tables())


def _rank_rows(phase: str, results: RankResults) -> Iterator[tuple[Any, ...]]:
    for rank, result in results.items():
        nbytes = 0
        for holding in result.holdings.values():
            for _, sizes in holding.boxes:
                nbytes += prod(sizes) * item_size(holding.dtype or "")
        yield phase, rank, result.device, result.seconds, nbytes, result.file_bytes


def as_dicts(columns: dict[str, str], rows: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in rows]
