"""A save planner that also stores what DCP forgets: meshes, dimension names and placements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan

from dcp_inspect.formats import recorded
from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.holdings.layouts import layouts_of

# Of a larger mesh only the first rank reports, or the coordinator would get ranks² numbers.
_ALL_REPORT_UP_TO = 64
# These releases write a `dataclasses.replace` copy of the metadata, which keeps only its fields.
_WRITER_DROPS_ATTRIBUTES = torch.__version__.startswith(("2.9.", "2.10.", "2.11.", "2.12."))


class _Carried(NamedTuple):
    """Rides to the coordinator in a local plan, so that no extra collective is needed."""

    planner_data: object
    layouts: str


class RecordingPlanner(DefaultSavePlanner):
    """Pass as `dcp.save(..., planner=RecordingPlanner())`, and `open` reports `recorded` layouts.

    It takes the arguments of `DefaultSavePlanner` and writes the same data files. It adds one JSON
    string to the metadata, so stock torch loads the result where this package is absent.
    """

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        # Also a cached, empty plan carries them: names can change while the chunks stay the same.
        layouts = reported_layouts(self.state_dict, by_coordinator=False)
        return replace(plan, planner_data=_Carried(plan.planner_data, layouts))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        texts, bare = [], []
        for plan in all_plans:
            if isinstance(plan.planner_data, _Carried):
                texts.append(plan.planner_data.layouts)
                plan = replace(plan, planner_data=plan.planner_data.planner_data)
            bare.append(plan)
        plans, metadata = super().create_global_plan(bare)
        text = recorded.merge([reported_layouts(self.state_dict, by_coordinator=True), *texts])
        setattr(metadata, recorded.ATTRIBUTE, text)
        if _WRITER_DROPS_ATTRIBUTES:
            metadata.planner_data = {**(metadata.planner_data or {}), recorded.ATTRIBUTE: (text,)}
        return plans, metadata


def reported_layouts(flat_state: Mapping[str, Any], by_coordinator: bool) -> str:
    """What this rank adds to a save's recorded layouts. `SealingWriter` asks for it too."""
    layouts = {}
    reports: dict[RecordedLayout, bool] = {}
    for key, layout in layouts_of(flat_state).items():
        if layout not in reports:
            reports[layout] = _is_reported(layout, by_coordinator)
        if reports[layout]:
            layouts[key] = [layout]
    return recorded.encode(layouts)


def _is_reported(layout: RecordedLayout, by_coordinator: bool) -> bool:
    """Whether this rank passes the layout on."""
    rank = dist.get_rank()
    if rank not in layout.ranks:
        return False
    return by_coordinator or layout.ranks.size <= _ALL_REPORT_UP_TO or rank == layout.ranks.flat[0]
