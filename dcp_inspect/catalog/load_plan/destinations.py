"""The boxes that the loading ranks want: from written placements, or from a simulated job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import (
    REPLICATE,
    Placements,
    PlacementsSpec,
    format_placements,
    named_placements,
    shard_boxes,
)
from dcp_inspect.geometry.strided import fsdp_cure, misplaced
from dcp_inspect.holdings.job import JobHoldings, Spread
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.wording import counted, some


@dataclass(frozen=True, eq=False)
class Destination:
    """Where one tensor goes. Tensors of one shape and layout share it."""

    boxes: Boxes
    ranks: Ints  # of each box
    placements: str  # for people
    mesh: str  # for people
    misplaced_ranks: Ints  # where torch would raise, or load the wrong elements
    cure: str | None  # for those


@dataclass(frozen=True)
class Destinations:
    """The loading side of a plan."""

    mesh: Mesh
    by_key: Mapping[str, Destination]
    # What a simulated job asks for, and the checkpoint cannot give:
    missing: Sequence[str] = ()
    other_shape: Sequence[str] = ()
    derived_ranks: int = 0


def from_placements(
    index: Index, mesh: Mesh, spec: PlacementsSpec, chosen: list[str]
) -> Destinations:
    shapes = {key: tensor.shape for key, tensor in index.tensors.items()}
    named = named_placements(spec, shapes, mesh)
    replicated = (REPLICATE,) * len(mesh.shape)
    unnamed = [key for key in chosen if key not in named and shapes[key]]  # a scalar has no choice
    if unnamed:
        raise UsageError(
            f"The placements leave out {counted(len(unnamed), 'tensor')}: {some(unnamed, 3)}. "
            "Name them, or leave them out of the plan with keys=. To have every rank load them "
            f"whole, add '*': {list(format_placements(replicated))}. plan_load(di.simulate(build, "
            "mesh)) needs no placements."
        )
    known: dict[tuple[tuple[int, ...], Placements], Destination] = {}
    by_key = {}
    for key in chosen:
        layout = shapes[key], named.get(key, replicated)
        if layout not in known:
            known[layout] = _placed(*layout, mesh)
        by_key[key] = known[layout]
    return Destinations(mesh, by_key)


def _placed(shape: tuple[int, ...], placements: Placements, mesh: Mesh) -> Destination:
    ranks = mesh.ranks.ravel()
    wrong = ranks[misplaced(shape, mesh.shape, placements, by_fsdp=True)]
    return Destination(
        shard_boxes(shape, mesh.shape, placements),
        ranks,
        ", ".join(format_placements(placements)),
        str(mesh),
        wrong,
        fsdp_cure(shape, mesh.shape, placements),
    )


def from_job(index: Index, job: JobHoldings, keys: Keys) -> Destinations:
    by_key, missing, other_shape = {}, [], []
    known: dict[Spread, Destination] = {}
    for key in select(list(job.keys), keys):
        spread, saved = job.keys[key], index.tensors.get(key)
        if saved is None and key not in index.objects:
            missing.append(key)
            continue
        saved_shape = None if saved is None else saved.shape
        if any(variant.example.shape != saved_shape for variant in spread.variants):
            other_shape.append(key)
        elif saved is not None:
            if spread not in known:
                known[spread] = _held(spread, job.mesh)
            by_key[key] = known[spread]
    derived = job.mesh.size - len(job.ranks_run)
    return Destinations(job.mesh, by_key, missing, other_shape, derived_ranks=derived)


def _held(spread: Spread, job_mesh: Mesh) -> Destination:
    ranks, boxes = spread.held
    wrong = spread.misplaced_ranks
    if not spread.layouts:
        return Destination(boxes, ranks, spread.example.form, str(job_mesh), wrong, None)
    layout = spread.layouts[0]
    cure = spread.example.fsdp_cure
    mesh = Mesh(layout.ranks, layout.dim_names)
    return Destination(boxes, ranks, ", ".join(layout.placements), str(mesh), wrong, cure)
