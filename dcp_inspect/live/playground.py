"""A widget that needs no checkpoint: save on one mesh, load on another, and see what moves."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any

import traitlets

from dcp_inspect.display.page import Note, Page
from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.geometry.placements import (
    REPLICATE,
    Placement,
    Placements,
    PlacementsSpec,
    format_placements,
    parse_placements,
)
from dcp_inspect.viewer import wire
from dcp_inspect.viewer.assets import script
from dcp_inspect.viewer.rehearsal import Spread, rehearse
from dcp_inspect.viewer.widget import SettingsWidget, packed, setting
from dcp_inspect.wording import printable, shape_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dcp_inspect.live.trips.reports import RoundTripReport

_MOST_DRAWN_RANKS = 256
_MOST_DIMENSIONS = 8
_MOST_RUN_RANKS = 16
_MOST_RUN_ELEMENTS = 2**24


def playground(
    shape: Sequence[int] | int | str = (64, 48),
    save_mesh: MeshSpec = "dp=2,tp=2",
    load_mesh: MeshSpec = "dp=3",
    *,
    save_placements: PlacementsSpec | None = None,
    load_placements: PlacementsSpec | None = None,
) -> Playground:
    """Draw one tensor as it is saved and as it is loaded, with the traffic between the two.

    Without placements, mesh dimension i shards tensor dimension i, where there is one.
    """
    meshes = {"save_mesh": save_mesh, "load_mesh": load_mesh}
    placements = {"save_placements": save_placements, "load_placements": load_placements}
    return Playground({"shape": shape, **meshes, **placements})


class Playground(SettingsWidget):
    """Get one from `playground`, whose arguments it has as settings to assign and observe.

    `report` is that of the last real round trip with these settings, or None.
    """

    _esm = script("playground_widget.js")
    _SETTINGS = ("shape", "save_mesh", "save_placements", "load_mesh", "load_placements")

    shape, save_mesh, save_placements = setting(), setting(), setting()
    load_mesh, load_placements = setting(), setting()
    report = traitlets.Any(None, read_only=True)

    _trip = traitlets.Bytes().tag(sync=True)
    _outcome = traitlets.Dict().tag(sync=True)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._sides: dict[str, Spread] = {}
        super().__init__(self._changed(settings))

    def run(self) -> RoundTripReport:
        """Launch real ranks, save and load with torch, and compare every element."""
        from dcp_inspect.live.api import roundtrip_matrix

        (save, load), shape = self._sides.values(), self.shape
        if max(_rank_count(save.mesh), _rank_count(load.mesh)) > _MOST_RUN_RANKS:
            raise UsageError(
                f"The playground launches at most {_MOST_RUN_RANKS} ranks. Choose smaller meshes, "
                "or call roundtrip_matrix(), which has no limit."
            )
        if prod(shape) > _MOST_RUN_ELEMENTS:
            raise UsageError(
                f"The playground runs tensors of at most {_MOST_RUN_ELEMENTS:,} elements, since "
                "each rank builds all of it. Choose a smaller shape."
            )
        report = roundtrip_matrix([save], [load], shape=shape).reports[0]
        if [save, load, shape] == [*self._sides.values(), self.shape]:  # unchanged meanwhile
            self.set_trait("report", report)
            self._outcome = wire.outcome(report._outcome)
        return report

    def _changed(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        shape = _parsed_shape(changes["shape"]) if "shape" in changes else self.shape
        sides = {name: self._side(name, changes, len(shape)) for name in ("save", "load")}
        self._rehearsal, self._sides = rehearse(shape, *sides.values()), sides
        traits = {"shape": shape, "_trip": packed(wire.trip(self._rehearsal, *sides.values()))}
        for name, side in sides.items():
            traits[f"{name}_mesh"] = wire.mesh_text(side.mesh)
            traits[f"{name}_placements"] = format_placements(side.placements)
        return traits | ({"_outcome": {}, "report": None} if self.report is not None else {})

    def _side(self, name: str, changes: Mapping[str, Any], ndim: int) -> Spread:
        old = self._sides.get(name)
        mesh = old.mesh if old and f"{name}_mesh" not in changes else None
        mesh = mesh or Mesh.parse(changes[f"{name}_mesh"])
        if mesh.size > _MOST_DRAWN_RANKS:
            raise UsageError(
                f"The playground draws at most {_MOST_DRAWN_RANKS} ranks a side, and {mesh} has "
                f"{mesh.size:,}. Checkpoint.plan_load() works out larger jobs."
            )
        if (given := changes.get(f"{name}_placements")) is not None:
            return Spread(mesh, parse_placements(given))
        kept = old.placements if old and f"{name}_placements" not in changes else ()
        return Spread(mesh, _carried_over(kept, len(mesh.shape), ndim))

    def _answer(self, action: str, details: dict[str, Any]) -> None:
        if action == "run":
            self.run()
        else:
            self.select(**details)

    def _page(self) -> Page:
        facts = [
            (name, f"{side.mesh} [{', '.join(format_placements(side.placements))}]")
            for name, side in self._sides.items()
        ]
        facts.append(("traffic", wire.traffic_text(self._rehearsal)))
        notes = [Note("Caution", caution, "warning") for caution in self._rehearsal.cautions]
        return Page(f"Resharding a tensor of {shape_text(self.shape)}", "plain", facts, notes)

    def _figures(self) -> list[Figure]:
        from dcp_inspect.catalog.plots.layout import tensor_figure

        return [tensor_figure(self._rehearsal.saved), tensor_figure(self._rehearsal.loaded)]


def _rank_count(mesh: Mesh) -> int:
    return int(mesh.ranks.max()) + 1


def _carried_over(kept: Placements, axes: int, ndim: int) -> Placements:
    """What still fits after the mesh or the shape has changed, with defaults for new axes."""
    wanted = [*kept, *(Placement(axis) for axis in range(len(kept), axes))][:axes]
    return tuple(p if p.dim is None or -ndim <= p.dim < ndim else REPLICATE for p in wanted)


def _parsed_shape(spec: Any) -> tuple[int, ...]:
    sizes: list[Any] = list(spec) if isinstance(spec, list | tuple) else [spec]
    if isinstance(spec, str):
        words = re.split(r"[\s,x×*]+", spec.removeprefix("torch.Size").strip(" ,()[]"))
        sizes = [int(word) if word.isdecimal() and len(word) < 19 else word for word in words]
    whole = all(isinstance(size, Integral) and int(size) > 0 for size in sizes)
    if not whole or not 1 <= len(sizes) <= _MOST_DIMENSIONS or prod(map(int, sizes)) > 2**48:
        raise UsageError(
            f"Cannot use {printable(repr(spec), 80)} as a shape. Give 1 to {_MOST_DIMENSIONS} "
            "sizes, each 1 or more, as in (64, 48), with at most 2**48 elements in all."
        )
    return tuple(map(int, sizes))
