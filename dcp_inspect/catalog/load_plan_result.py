"""The result of `Checkpoint.plan_load`: a DataFrame that can also sum itself up and draw itself."""

from __future__ import annotations

from dataclasses import replace
from math import nan
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dcp_inspect.catalog.load_plan import Plan, TensorPlan, make_plan
from dcp_inspect.display.frames import RANK, make_frame
from dcp_inspect.display.page import Note, Page, Paged, Table
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.index import UNKNOWN, Index
from dcp_inspect.geometry.mesh import MeshSpec
from dcp_inspect.geometry.placements import PlacementsSpec, format_placements
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.wording import byte_size, counted, some

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TRAFFIC = {"saving_rank": RANK, "loading_rank": RANK, "bytes_read": "int64"}
_MAX_TRAFFIC_PAIRS = 2**25
_MAX_PLOTTED_RANKS = 128
_SHOWN_ROWS = 8


def plan_load(
    index: Index, mesh: MeshSpec, placements: PlacementsSpec, *, keys: Keys = None
) -> LoadPlan:
    plan = make_plan(index, mesh, placements, keys)
    result = LoadPlan(plan.frame(), copy=False)
    object.__setattr__(result, "_plan", plan)
    return result


class LoadPlan(pd.DataFrame):
    """What each rank would read: rank, key, bytes_needed, bytes_read, reads, chunk_bytes, files.

    Frames derived from it are plain DataFrames. Its own methods always describe the whole plan.
    """

    _plan: Plan

    def summary(self) -> LoadSummary:
        """Totals, read amplification and imbalance."""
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

    def plot_traffic(self, *, ax: Axes | None = None) -> Figure:
        """Draw the bytes that go from each saving rank's files to each loading rank."""
        from dcp_inspect.catalog.plots.load_plan import traffic_figure

        return traffic_figure(self._plan.traffic(_MAX_PLOTTED_RANKS), ax)

    def plot_layout(self, key: str) -> Figure:
        """Draw one tensor's saved chunks over the boxes that the loading ranks want."""
        from dcp_inspect.catalog.plots.load_plan import layout_figure

        return layout_figure(self._plan.resharding(key))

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


class LoadSummary(Paged):
    """A load plan in a few figures."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def bytes_needed(self) -> int:
        """The size of all ranks' local tensors together."""
        return _needed(list(self._plan.tensors.values()))

    @property
    def bytes_read(self) -> int:
        return int(self._plan.read_by_rank.sum())

    @property
    def reads(self) -> int:
        return sum(int(plan.reads.counts.sum()) for plan in self._plan.tensors.values())

    @property
    def amplification(self) -> float:
        """Bytes read for each byte needed. NaN if nothing is needed."""
        return _ratio(self.bytes_read, self.bytes_needed)

    @property
    def imbalance(self) -> float:
        """What the busiest rank reads, over the mean. NaN if nothing is read."""
        return _ratio(int(self._plan.read_by_rank.max()) * self._plan.mesh.size, self.bytes_read)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Reasons why the real load would fail or give wrong data."""
        return tuple(self._plan.warnings())

    def _page(self) -> Page:
        plan, warnings = self._plan, self.warnings
        headline = (
            f"Loading {counted(len(plan.tensors), 'tensor')} onto "
            f"{counted(plan.mesh.size, 'rank')} reads "
            f"{byte_size(self.bytes_read)} for the {byte_size(self.bytes_needed)} needed"
        )
        notes = [Note("warning", warning, "warning") for warning in warnings]
        tables = [_by_placements(plan), _most_wasteful(plan)] if plan.tensors else []
        return Page(headline, "warning" if warnings else "plain", self._facts(), [*notes, *tables])

    def _facts(self) -> list[tuple[str, str]]:
        plan = self._plan
        facts = [("mesh", str(plan.mesh)), ("reads", f"{self.reads:,}")]
        if self.bytes_needed and self.bytes_read:
            whole = sum(int(one.chunk_bytes.sum()) for one in plan.tensors.values())
            cause = f"whole chunks alone make it {whole / self.bytes_needed:,.2f}×"
            detail = (
                f" ({cause}; the rest is item headers)" if whole < 0.99 * self.bytes_read else ""
            )
            busiest = int(plan.read_by_rank.argmax())
            rank, most = plan.mesh.ranks.flat[busiest], byte_size(plan.read_by_rank[busiest])
            facts += [
                ("amplification", f"{self.amplification:,.2f}×{detail}"),
                ("imbalance", f"{self.imbalance:,.2f}× the mean (rank {rank} reads {most})"),
            ]
        if plan.index.objects:
            facts.append(("not counted", counted(len(plan.index.objects), "non-tensor item")))
        return facts


def _abridged(value: object) -> object:
    """A rank can touch thousands of files."""
    return some(value, 1) if isinstance(value, tuple) else value


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else nan


def _needed(plans: list[TensorPlan]) -> int:
    return sum(int(plan.bytes_needed.sum()) for plan in plans)


def _read(plans: list[TensorPlan]) -> int:
    return sum(int(plan.bytes_read.sum()) for plan in plans)


def _costs(plans: list[TensorPlan]) -> tuple[str, str, str]:
    placements = ", ".join(format_placements(plans[0].placements))
    return placements, byte_size(_needed(plans)), byte_size(_read(plans))


def _by_placements(plan: Plan) -> Table:
    groups: dict[object, list[TensorPlan]] = {}
    for one in plan.tensors.values():
        groups.setdefault(one.placements, []).append(one)
    largest = sorted(groups.values(), key=_read, reverse=True)[:_SHOWN_ROWS]
    rows = [(*_costs(plans), len(plans), plans[0].tensor.key) for plans in largest]
    columns = ("placements", "needed", "read", "tensors", "such as")
    return Table("By placements", columns, rows, len(groups) - len(rows))


def _most_wasteful(plan: Plan) -> Table:
    worst = sorted(plan.tensors.values(), key=lambda one: _needed([one]) - _read([one]))[:3]
    rows = [(one.tensor.key, *_costs([one])) for one in worst]
    return Table("Most bytes read in excess", ("key", "placements", "needed", "read"), rows)
