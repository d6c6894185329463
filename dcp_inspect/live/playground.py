"""A widget that needs no checkpoint: save on one mesh, load on another, and see what moves."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import traitlets

from dcp_inspect.catalog.shard_map import Holders, ShardMap, default_dims, rank_grid
from dcp_inspect.display.page import Note, Page
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Boxes
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.geometry.placements import (
    REPLICATE,
    Placement,
    Placements,
    PlacementsSpec,
    format_placements,
    is_scattered,
    parse_placement,
    parse_placements,
    shard_boxes,
)
from dcp_inspect.geometry.reads import transfers
from dcp_inspect.live.trips.roundtrip import RoundTripReport
from dcp_inspect.viewer import payload, script
from dcp_inspect.viewer.widget import SettingsWidget, packed, setting
from dcp_inspect.wording import byte_size, counted, printable, shape_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN_RANKS = 256
_MOST_DIMENSIONS = 8
_MOST_RUN_RANKS = 16
_MOST_RUN_ELEMENTS = 2**24
_DTYPE = "float32"


class _Side(NamedTuple):
    mesh: Mesh
    placements: Placements


class _Chosen(NamedTuple):
    """Placements as the user last chose them, which need not fit the present mesh and shape."""

    placements: Placements


def playground(
    shape: Sequence[int] | int | str = (64, 48),
    save_mesh: MeshSpec = "dp=2,tp=2",
    load_mesh: MeshSpec = "dp=3",
    *,
    save_placements: PlacementsSpec | None = None,
    load_placements: PlacementsSpec | None = None,
) -> Playground:
    """Draw one tensor as it is saved and as it is loaded, with the traffic between the two.

    `shape` is the tensor's. `save_mesh` and `load_mesh` are meshes such as "dp=2,tp=2", (2, 2)
    or 4. `save_placements` and `load_placements` have one entry for each mesh dimension; without
    them, mesh dimension i shards tensor dimension i, where there is one.

    >>> di.playground((64, 48), "dp=4", "tp=3", load_placements=["Shard(1)"])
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
        self._sides: dict[str, _Side] = {}
        self._chosen = dict.fromkeys(("save", "load"), _Chosen(()))
        super().__init__(self._changed(settings))

    def run(self) -> RoundTripReport:
        """Launch real ranks, save and load with torch, and compare every element.

        >>> di.playground((8, 6), 2, 3).run().ok
        """
        from dcp_inspect.live.trips.matrix import roundtrip_matrix

        # A run that fails or is stopped must not leave the result of the one before.
        self.set_trait("report", None)
        self._outcome = {}
        self._refuse("")
        (save, load), shape = self._sides.values(), self.shape
        if max(save.mesh.ranks.max(), load.mesh.ranks.max()) >= _MOST_RUN_RANKS:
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
            self._outcome = payload.outcome(report._outcome, {})
        return report

    def _changed(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        shape = _parsed_shape(changes["shape"]) if "shape" in changes else self.shape
        sides, chosen = {}, {}
        for name in ("save", "load"):
            sides[name], chosen[name] = self._side(name, changes, len(shape))
        self._drawn, self._traffic = _rehearsed(shape, *sides.values())
        self._sides, self._chosen = sides, chosen
        self._traffic["cautions"] += self._replacements(len(shape))
        traits = {"shape": shape, "_trip": packed(self._trip_data())}
        for name, side in sides.items():
            traits[f"{name}_mesh"] = payload.mesh_text(side.mesh)
            traits[f"{name}_placements"] = format_placements(side.placements)
        if self.report is not None:
            traits |= {"_outcome": {}, "report": None}
        return traits

    def _replacements(self, ndim: int) -> list[str]:
        """A sentence for each chosen placement that does not fit the shape."""
        sentences = []
        for name, side in self._sides.items():
            for chosen, used in zip(self._chosen[name].placements, side.placements, strict=False):
                if chosen != used:
                    sentences.append(
                        f"The {name}'s {chosen} does not fit a tensor of "
                        f"{counted(ndim, 'dimension')}. {used} stands in until it fits again."
                    )
        return sentences

    def _trip_data(self) -> payload.Data:
        save, load = self._drawn
        return self._traffic | {
            "save": _side_data(save),
            "load": _side_data(load),
            "shape": ", ".join(map(str, save.shape)),
            "size": f"{_DTYPE}, {byte_size(int(save.nbytes.sum()))}",
            "meshes": {name: payload.mesh_text(side.mesh) for name, side in self._sides.items()},
            "palette": payload.PALETTE,
        }

    def _side(self, name: str, changes: Mapping[str, Any], ndim: int) -> tuple[_Side, _Chosen]:
        old = self._sides.get(name)
        mesh = Mesh.parse(changes.get(f"{name}_mesh", old and old.mesh))
        if mesh.size > _MOST_DRAWN_RANKS:
            raise UsageError(
                f"The playground draws at most {_MOST_DRAWN_RANKS} ranks a side, and {mesh} has "
                f"{mesh.size:,}. Checkpoint.plan_load() works out larger jobs."
            )
        given = changes.get(f"{name}_placements", self._chosen[name])
        if given is not None and not isinstance(given, _Chosen):
            placements = parse_placements(given)
            return _Side(mesh, placements), _Chosen(placements)
        chosen = list(given.placements) if given else []
        for axis in range(len(chosen), len(mesh.shape)):
            chosen.append(_fitted(Placement(axis), ndim))
        used = tuple(_fitted(placement, ndim) for placement in chosen[: len(mesh.shape)])
        return _Side(mesh, used), _Chosen(tuple(chosen))

    def _answer(self, action: str, details: dict[str, Any]) -> None:
        if action == "run":
            self.run()
        elif action == "place":
            chosen = list(self._chosen[details["side"]].placements)
            chosen[details["axis"]] = parse_placement(details["placement"])
            self.select(**{f"{details['side']}_placements": _Chosen(tuple(chosen))})
        else:
            self.select(**details)

    def _page(self) -> Page:
        facts = [
            (name, f"{side.mesh} [{', '.join(format_placements(side.placements))}]")
            for name, side in self._sides.items()
        ]
        facts.append(("traffic", self._traffic["summary"]))
        notes = [Note("Caution", caution, "warning") for caution in self._traffic["cautions"]]
        return Page(f"Resharding a tensor of {shape_text(self.shape)}", "plain", facts, notes)

    def _figures(self) -> list[Figure]:
        from dcp_inspect.catalog.plots.layout import tensor_figure

        return [tensor_figure(drawn) for drawn in self._drawn]


def _rehearsed(
    shape: Sequence[int], save: _Side, load: _Side
) -> tuple[list[ShardMap], payload.Data]:
    """Both sides as they are drawn, and the traffic between them, worked out with no ranks."""
    saved, loaded = _shard_map("As saved", shape, save), _shard_map("As loaded", shape, load)
    dims = default_dims(shape, Boxes.of([*saved.boxes, *loaded.boxes], len(shape)))
    # Replicas matter to a save only: in a load, every rank reads for itself.
    readers = loaded.holders._replace(wrote=np.ones(load.mesh.size, bool))
    moved = transfers(shape, saved.boxes, saved.writers, load.mesh, load.placements)
    # torch reads a stored chunk whole, however little of it is needed.
    needed, read = moved.parts.numel * item_size(_DTYPE), saved.nbytes[moved.chunks]
    summary = (
        f"The loading ranks need {byte_size(needed.sum())}, and read {byte_size(read.sum())} in "
        f"{counted(len(read), 'read')}."
    )
    if read.sum() > needed.sum():
        summary += (
            f" That is {read.sum() / needed.sum():.3g}× as much, because chunks are read whole."
        )
    cautions = [
        f"Under the {name} placements, some rank's elements do not form one box. torch treats "
        "them as the box that is drawn, so it may move the wrong elements."
        for name, side in (("saving", save), ("loading", load))
        if is_scattered(shape, side.mesh.shape, side.placements)
    ]
    flows = np.column_stack([moved.saving_ranks, moved.loading_ranks, needed, read])
    traffic = {"flows": sorted(flows.tolist()), "summary": summary, "cautions": cautions}
    return [replace(saved, dims=dims), replace(loaded, dims=dims, holders=readers)], traffic


def _shard_map(title: str, shape: Sequence[int], side: _Side) -> ShardMap:
    """The lowest rank that holds a box writes it."""
    order = np.argsort(side.mesh.ranks.ravel())
    ranks = side.mesh.ranks.ravel()[order]
    held = shard_boxes(shape, side.mesh.shape, side.placements)[order]
    table = np.hstack([held.offsets, held.sizes])
    _, first, box_of_rank = np.unique(table, axis=0, return_index=True, return_inverse=True)
    nothing = Boxes.of([], len(shape))
    return ShardMap(
        key=title,
        shape=tuple(shape),
        dtype=_DTYPE,
        evidence="declared",
        note="",
        candidate=0,
        mesh=rank_grid(side.mesh),
        placements=tuple(map(str, side.placements)),
        dims=(),
        boxes=held[first],
        rows=first,
        writers=ranks[first],
        lost=np.zeros(len(first), bool),
        holders=Holders(ranks, box_of_rank.ravel(), np.isin(np.arange(len(ranks)), first)),
        gaps=nothing,
        overlaps=nothing,
    )


def _side_data(drawn: ShardMap) -> payload.Data:
    shown = {"geometry": payload.geometry(drawn), "layout": payload.layout(drawn)}
    return shown | {"itemSize": item_size(_DTYPE)}


def _fitted(placement: Placement, ndim: int) -> Placement:
    fits = placement.dim is None or -ndim <= placement.dim < ndim
    return placement if fits else REPLICATE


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
