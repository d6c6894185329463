"""What the viewer shows, and the checks on each change to that. `content.py` calls `changed`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.shard_map import ShardMap, shard_map
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.viewer.payload import mesh_text
from dcp_inspect.wording import counted, printable, quoted, rank_list, some

COLORS = ("rank", "bytes", "findings", "nan", "diff")
_FOR_ONE_TENSOR = {"shard": None, "candidate": 0, "dims": None}


@dataclass(frozen=True)
class Settings:
    key: str | None = None
    rank: int | None = None
    shard: int | None = None
    candidate: int = 0
    dims: tuple[int, ...] | None = None
    color: str | int = "rank"
    mesh: str | None = None
    search: str = ""
    only_marked: bool = False


class Shown(NamedTuple):
    """`inventory` is for the mesh of the settings. Only a tensor has a `shard_map`."""

    settings: Settings
    inventory: Inventory
    shard_map: ShardMap | None


def starting_from(inventory: Inventory) -> Shown:
    return Shown(Settings(mesh=_declared_mesh(inventory)), inventory, None)


def changed(shown: Shown, changes: Mapping[str, Any], lacking_colors: Mapping[str, str]) -> Shown:
    """Raises UsageError or MissingKeyError for a change that does not fit.

    `lacking_colors` has the colourings that this checkpoint cannot have, and what each needs.
    """
    old, inventory, shard_map = shown
    implied: dict[str, Any] = {}
    if "mesh" in changes:
        inventory = _on_mesh(inventory, changes["mesh"])
        changes = {**changes, "mesh": _declared_mesh(inventory)}
        implied["candidate"] = 0
    if "key" in changes and changes["key"] != old.key:
        _require_key(inventory.index, changes["key"])
        implied |= _FOR_ONE_TENSOR
    new = replace(old, **{**implied, **changes})
    if changes.keys() & {"key", "mesh", "candidate", "dims"}:
        shard_map = _shard_map(inventory, new)
    color = _color(new.color, shard_map, lacking_colors, strict="color" in changes)
    new = replace(
        new,
        rank=_rank(new.rank, inventory.index, shard_map, strict="rank" in changes),
        shard=_shard(new, shard_map),
        candidate=shard_map.candidate if shard_map else 0,
        dims=shard_map.dims if shard_map and new.dims is not None else None,
        color=color,
        search=_search(new.search),
        only_marked=bool(new.only_marked),
    )
    return Shown(new, inventory, shard_map)


def color_axis(color: str | int, shard_map: ShardMap | None) -> int | None:
    """The mesh dimension that a colouring names or numbers, if it is one."""
    mesh = shard_map.mesh.mesh if shard_map else None
    if mesh is None or color in COLORS:
        return None
    if isinstance(color, str):
        return mesh.names.index(color) if mesh.names and color in mesh.names else None
    return color if color in range(len(mesh.shape)) else None


def _declared_mesh(inventory: Inventory) -> str | None:
    declared = inventory.declared_mesh
    return None if declared is None else mesh_text(Mesh.parse(declared))


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _require_key(index: Index, key: Any) -> None:
    if not (isinstance(key, str) and key in index.lost_keys):
        index.require(key)


def _on_mesh(inventory: Inventory, spec: Any) -> Inventory:
    blank = spec is None or (isinstance(spec, str) and not spec.strip())
    fresh = Inventory(inventory.index, None if blank else Mesh.parse(spec), inventory.reader)
    fresh.layouts  # noqa: B018 - a mesh that does not fit is refused here
    return fresh


def _shard_map(inventory: Inventory, settings: Settings) -> ShardMap | None:
    key, candidate = settings.key, settings.candidate
    if key is None or key not in inventory.index.tensors:
        if candidate != 0 or settings.dims is not None:
            raise UsageError(f"{quoted(key)} is no tensor, so it has no candidates or dimensions.")
        return None
    if not _is_whole(candidate) or candidate < 0:
        raise UsageError("`candidate` is a position in layout(key).candidates, counted from 0.")
    return shard_map(inventory, key, candidate, settings.dims)


def _rank(rank: Any, index: Index, shard_map: ShardMap | None, strict: bool) -> int | None:
    if rank is None:
        return None
    saved = range(index.world_size or 0)
    drawn = shard_map.mesh.ranks.tolist() if shard_map else []
    if _is_whole(rank) and (int(rank) in saved or int(rank) in drawn):
        return int(rank)
    if not strict:
        return None
    ranks = [*saved, *drawn]
    known = rank_list(ranks) if ranks else "no known ranks"
    raise UsageError(f"There is no rank {printable(repr(rank), 40)}: this checkpoint has {known}.")


def _shard(settings: Settings, shard_map: ShardMap | None) -> int | None:
    shard, count = settings.shard, len(shard_map.boxes) if shard_map else 0
    if shard is None:
        return None
    if not _is_whole(shard) or not 0 <= shard < count:
        raise UsageError(
            f"There is no shard {printable(repr(shard), 40)}: {quoted(settings.key)} has "
            f"{counted(count, 'shard')}, counted from 0 in the order of their offsets."
        )
    return int(shard)


def _color(
    color: Any, shard_map: ShardMap | None, lacking: Mapping[str, str], strict: bool
) -> str | int:
    """A mesh dimension that the next tensor's mesh lacks gives way to the colours of ranks."""
    if isinstance(color, str):
        if color in lacking:
            raise UsageError(f"Colouring by {quoted(color)} needs {lacking[color]}.")
        if color in COLORS or color_axis(color, shard_map) is not None:
            return str(color)
    elif _is_whole(color) and color_axis(color, shard_map) is not None:
        return int(color)
    if not strict:
        return "rank"
    mesh = shard_map.mesh.mesh if shard_map else None
    axes = f", or a dimension of the mesh {mesh} by its name or its number from 0" if mesh else ""
    raise UsageError(f"Cannot colour by {quoted(color)}. Use {some(COLORS)}{axes}.")


def _search(search: Any) -> str:
    if not isinstance(search, str | None):
        raise UsageError(f"`search` is text, such as 'attn *weight', not {type(search).__name__}.")
    return search or ""
