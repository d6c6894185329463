"""Many saves against many loads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Outcome
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import Placements, parse_placements, shard_boxes
from dcp_inspect.live.trips.records import Side, Trip
from dcp_inspect.live.trips.verdict import Judged
from dcp_inspect.wording import counted


class PairRow(NamedTuple):
    save: str
    load: str
    ok: bool
    keys: int
    wrong_keys: int
    codes: tuple[str, ...]
    save_seconds: float | None
    load_seconds: float | None
    bytes_read: int | None


def mesh_label(mesh: Mesh) -> str:
    text = counted(mesh.size, "rank") if mesh.names is None and len(mesh.shape) == 1 else str(mesh)
    return text if mesh.is_row_major else f"{text} {mesh.ranks.tolist()}"


def sides(
    entries: Sequence[Any], build: Callable[..., Any] | None, shape: Sequence[int]
) -> list[Side]:
    """Each entry is `(mesh, placements)` or, with the user's `build`, possibly a mesh alone."""
    if not isinstance(entries, list | tuple) or not entries or _is_pair(entries):
        raise UsageError(
            "Give a list of (mesh, placements) pairs, as in [(4, 'Shard(0)'), ((2, 2), "
            "'Shard(0), Shard(1)')], or a list of meshes together with build=."
        )
    found = [_side(entry, build, tuple(shape)) for entry in entries]
    return list({side.label: side for side in found}.values())


def _is_pair(entry: Any) -> bool:
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        return False
    try:
        return bool(parse_placements(entry[1]))
    except UsageError:
        return False


def _side(entry: Any, build: Callable[..., Any] | None, shape: tuple[int, ...]) -> Side:
    if build is not None and not _is_pair(entry):
        mesh = Mesh.parse(entry)
        return Side(build, mesh, mesh_label(mesh))
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        raise UsageError(f"{entry!r} is not a (mesh, placements) pair. A mesh alone needs build=.")
    mesh, placements = Mesh.parse(entry[0]), parse_placements(entry[1])
    if build is None:
        shard_boxes(shape, mesh.shape, placements)  # refuses a misfit before anything is launched
    label = f"{mesh_label(mesh)} [{', '.join(map(str, placements))}]"
    return Side(partial(_build_with, build, placements, shape), mesh, label)


def _build_with(
    build: Callable[..., Any] | None, placements: Placements, shape: tuple[int, ...], mesh: Any
) -> Any:
    from dcp_inspect.live.trips.tensors import counting, distributed, torch_placements

    if build is not None:
        return build(mesh, torch_placements(placements))
    return {"tensor": distributed(counting(shape), mesh, placements)}


def pair_row(trip: Trip, judged: Judged) -> PairRow:
    def slowest(phase: str) -> float | None:
        seconds = (row.seconds for row in judged.ranks if row.phase == phase)
        return max(filter(None, seconds), default=None)

    read = [row.file_bytes for row in judged.ranks if row.phase == "load"]
    serious = [f.code for f in judged.outcome.worst_first() if f.severity != "info"]
    return PairRow(
        trip.save.side.label,
        trip.load.side.label,
        judged.outcome.ok,
        len(judged.keys),
        sum(row.status not in ("equal", "cast") for row in judged.keys),
        tuple(dict.fromkeys(serious)),
        slowest("save"),
        slowest("load"),
        None if None in read or not read else sum(filter(None, read)),
    )


def overall(pairs: Sequence[PairRow], judged: Sequence[Judged]) -> Outcome:
    findings = tuple(
        replace(finding, message=f"From {pair.save} to {pair.load}: {finding.message}")
        for pair, one in zip(pairs, judged, strict=True)
        for finding in one.outcome.findings
        if finding.severity != "info"
    )
    title = f"{sum(pair.ok for pair in pairs):,} of {counted(len(pairs), 'round trip')} passed"
    bounded = sum(bool(one.outcome.not_checked) for one in judged)
    limits = (
        [f"some keys of {counted(bounded, 'pair')}, as their own reports say"] if bounded else []
    )
    checked = "each pair, bit for bit, against the saving ranks' memory"
    return Outcome(title, findings, (checked,), tuple(limits))
