"""`Checkpoint.plan_load`, and the frame that it returns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dcp_inspect.catalog.load_plan.destinations import from_job, from_placements
from dcp_inspect.catalog.load_plan.planning import Plan
from dcp_inspect.catalog.load_plan.summary import LoadSummary
from dcp_inspect.display.frames import RANK, TEXT, make_frame
from dcp_inspect.display.page import Page, Table
from dcp_inspect.errors import MissingKeyError, UnsupportedError, UsageError
from dcp_inspect.formats.index import UNKNOWN, Index
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.geometry.placements import PlacementsSpec
from dcp_inspect.hints import Axes, Figure
from dcp_inspect.holdings.job import SimulatedRanks
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.wording import counted, quoted, some

_MAX_PLAN_ROWS = 100_000_000
COLUMNS = {
    "rank": RANK,
    "key": TEXT,
    "bytes_needed": "int64",
    "bytes_read": "int64",
    "reads": "int64",
    "chunk_bytes": "int64",
    "files": "object",
}
_TRAFFIC = {"saving_rank": RANK, "loading_rank": RANK, "bytes_read": "int64"}
_MAX_TRAFFIC_PAIRS = 2**25
_MAX_PLOTTED_RANKS = 128
_SHOWN_ROWS = 8


def plan_load(
    index: Index,
    mesh: MeshSpec | SimulatedRanks,
    placements: PlacementsSpec | None = None,
    *,
    keys: Keys = None,
) -> LoadPlan:
    if isinstance(mesh, SimulatedRanks):
        if placements is not None:
            raise UsageError("A simulated job has its own placements. Leave `placements` out.")
        destinations = from_job(index, mesh._holdings, keys)
        _require_within_limit(len(destinations.by_key), destinations.mesh)
    elif placements is None:
        raise UsageError(
            "plan_load needs the placements on that mesh, such as 'Shard(0)', or in place of the "
            "mesh a job from di.simulate(build, mesh)."
        )
    else:
        parsed, chosen = Mesh.parse(mesh), select(list(index.tensors), keys)
        _require_within_limit(len(chosen), parsed)
        destinations = from_placements(index, parsed, placements, chosen)
    plan = Plan.of(index, destinations)
    result = LoadPlan(make_frame(COLUMNS, plan.columns()), copy=False)
    object.__setattr__(result, "_plan", plan)
    return result


def _require_within_limit(tensors: int, mesh: Mesh) -> None:
    if tensors * mesh.size > _MAX_PLAN_ROWS:
        raise UnsupportedError(
            f"A plan for {counted(tensors, 'tensor')} on {counted(mesh.size, 'rank')} is past the "
            f"limit of {_MAX_PLAN_ROWS:,} rows. Plan a part of the checkpoint, with keys=."
        )


class LoadPlan(pd.DataFrame):
    """What each rank would read: rank, key, bytes_needed, bytes_read, reads, chunk_bytes, files.

    Frames derived from it are plain DataFrames. Its own methods always describe the whole plan.

        ckpt.plan_load({"dp": 8}, ["Shard(0)"]).groupby("rank").bytes_read.sum()
    """

    __no_type_check__ = True  # `get_type_hints` fails on pandas' own class annotations
    _plan: Plan

    def summary(self) -> LoadSummary:
        """The totals: `bytes_needed`, `bytes_read`, `reads`, `warnings` and `advice`.

        Also `amplification`, the bytes read over those needed, and `imbalance`, the busiest
        rank's bytes over the mean.
        """
        return LoadSummary(self._plan)

    def traffic(self) -> pd.DataFrame:
        """saving_rank, loading_rank and bytes_read, for each pair between which bytes move."""
        savers, loaders = self._plan.rank_counts
        if savers * loaders > _MAX_TRAFFIC_PAIRS:
            raise UnsupportedError(
                f"{savers:,} saving by {loaders:,} loading ranks is past the limit of "
                f"{_MAX_TRAFFIC_PAIRS:,} pairs. plot_traffic() groups ranks, and has no limit."
            )
        matrix = self._plan.traffic().matrix
        saving, loading = np.nonzero(matrix)
        columns = (np.where(saving == savers, UNKNOWN, saving), loading, matrix[saving, loading])
        return make_frame(_TRAFFIC, dict(zip(_TRAFFIC, columns, strict=True)))

    def plot(self, *, ax: Axes | None = None) -> Figure:  # type: ignore[override]
        """Draw the bytes that each rank needs and reads, and mark the ranks that would fail.

        `ax` is the matplotlib axes to draw in. For pandas' own plots, use `plan.copy().plot`.

            plan.plot().savefig("plan.png")
        """
        from dcp_inspect.catalog.plots.load_plan import reads_figure

        return reads_figure(self._plan, ax)

    def plot_traffic(self, *, ax: Axes | None = None) -> Figure:
        """Draw the bytes that go from each saving rank's files to each loading rank.

        `ax` is the matplotlib axes to draw in. By default there is a new figure. Above 128 ranks,
        neighbouring ranks are summed.

            plan.plot_traffic().savefig("traffic.png")
        """
        from dcp_inspect.catalog.plots.load_plan import traffic_figure

        return traffic_figure(self._plan.traffic(_MAX_PLOTTED_RANKS), ax)

    def plot_layout(self, key: str) -> Figure:
        """Draw the saved chunks of the tensor `key` over the boxes that the loading ranks want.

        plan.plot_layout("model.embed.weight")
        """
        from dcp_inspect.catalog.plots.load_plan import layout_figure

        plan = self._plan
        writers = plan.index.rank[plan.index.tensor(key).rows]
        if key not in plan.tensors:
            raise MissingKeyError(
                f"{quoted(key)} is not in this plan, which has {some(plan.tensors)}. "
                "Plan again with other keys=."
            )
        return layout_figure(plan.tensors[key], writers)

    def _page(self) -> Page:
        page = self.summary()._page()
        head = self.head(_SHOWN_ROWS).map(_abridged)
        rows = replace(Table.of("Rows", head), omitted=len(self) - len(head))
        return replace(page, parts=[*page.parts, rows])

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The plan refers to the whole index, which a saved table should not drag along.
        return pd.DataFrame, (pd.DataFrame(self),)


def _abridged(value: object) -> object:
    """A rank can touch thousands of files."""
    return some(value, 1) if isinstance(value, tuple) else value
