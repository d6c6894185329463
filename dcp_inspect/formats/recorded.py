"""The meshes and placements that RecordingPlanner stores, as one versioned JSON string.

The planner and the readers of `torch.save` files call `encode`, and `catalog` calls `decode`.
Version 1, where a layout is a position in `meshes` and a placement for each of its dimensions:

    {"version": 1,
     "meshes": [{"shape": [2], "ranks": [0, 1], "names": ["dp"]}],
     "groups": [{"layouts": [[0, ["Shard(0)"]]], "keys": ["weight", "bias"]}]}
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.wording import printable

ATTRIBUTE = "dcp_inspect_layouts"
VERSION = 1

_MAX_MESH_DIMS = 32
_MeshId = tuple[tuple[int, ...], bytes, tuple[str, ...] | None]


@dataclass(frozen=True, eq=False)
class RecordedLayout:
    """One DTensor's mesh, as global ranks in the mesh's shape, and its placements."""

    ranks: Ints
    dim_names: tuple[str, ...] | None
    placements: tuple[str, ...]

    @cached_property
    def _mesh_id(self) -> _MeshId:
        return self.ranks.shape, self.ranks.astype(np.int64).tobytes(), self.dim_names

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RecordedLayout):
            return NotImplemented
        return (self._mesh_id, self.placements) == (other._mesh_id, other.placements)

    def __hash__(self) -> int:
        return hash((self._mesh_id, self.placements))


def encode(layouts: Mapping[str, Iterable[RecordedLayout]]) -> str:
    """Each mesh is stored once, and so is each set of layouts that keys share."""
    groups: dict[tuple[RecordedLayout, ...], list[str]] = {}
    for key, key_layouts in layouts.items():
        groups.setdefault(tuple(dict.fromkeys(key_layouts)), []).append(key)

    mesh_numbers: dict[_MeshId, int] = {}
    mesh_entries: list[dict[str, Any]] = []
    group_entries = []
    for key_layouts, keys in groups.items():
        layout_entries = []
        for layout in key_layouts:
            if layout._mesh_id not in mesh_numbers:
                mesh_numbers[layout._mesh_id] = len(mesh_entries)
                ranks = layout.ranks
                mesh_entries.append(
                    {
                        "shape": ranks.shape,
                        "ranks": ranks.ravel().tolist(),
                        "names": layout.dim_names,
                    }
                )
            layout_entries.append((mesh_numbers[layout._mesh_id], layout.placements))
        if layout_entries:
            group_entries.append({"layouts": layout_entries, "keys": keys})
    document = {"version": VERSION, "meshes": mesh_entries, "groups": group_entries}
    return json.dumps(document, separators=(",", ":"))


def merge(texts: Iterable[str]) -> str:
    """Join what several ranks recorded."""
    layouts: dict[str, dict[RecordedLayout, None]] = {}
    for text in dict.fromkeys(texts):
        for key, key_layouts in decode(text).items():
            layouts.setdefault(key, {}).update(dict.fromkeys(key_layouts))
    return encode(layouts)


def decode(text: str) -> dict[str, tuple[RecordedLayout, ...]]:
    """Each key's layouts: several where different sub-meshes hold it. The text is not trusted."""
    try:
        document = json.loads(text)
        _require_known(document["version"])
        meshes = [_mesh(entry) for entry in _list_of(dict, document["meshes"])]
        layouts: dict[str, tuple[RecordedLayout, ...]] = {}
        for group in _list_of(dict, document["groups"]):
            key_layouts = tuple(
                _layout(meshes, *entry) for entry in _list_of(list, group["layouts"])
            )
            if not key_layouts:
                raise ValueError("a group of keys has no layout")
            layouts.update(dict.fromkeys(_list_of(str, group["keys"]), key_layouts))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamageError(
            f"The recorded layouts are malformed ({printable(repr(error), 200)}). The tensors are "
            f"not affected; use {mention.option('mesh', of='open')} to say how they were sharded.",
            "corrupt-recorded-layouts",
        ) from error
    return layouts


def _require_known(version: object) -> None:
    if type(version) is not int or version < 1:
        raise ValueError("the version is not a positive integer")
    if version > VERSION:
        raise UnsupportedError(
            f"The recorded layouts have format version {printable(version, 20)}, and this release "
            f"reads up to {VERSION}. Upgrade dcp-inspect."
        )


def _list_of(kind: type, value: object) -> list[Any]:
    if not isinstance(value, list) or any(type(element) is not kind for element in value):
        raise TypeError(f"expected a list of {kind.__name__}")
    return value


def _mesh(entry: dict[str, object]) -> tuple[Ints, tuple[str, ...] | None]:
    shape, ranks = _list_of(int, entry["shape"]), _list_of(int, entry["ranks"])
    if not 0 < len(shape) <= _MAX_MESH_DIMS or min(shape) < 1 or prod(shape) != len(ranks):
        raise ValueError("a mesh's shape does not fit its ranks")
    if min(ranks) < 0 or len(set(ranks)) != len(ranks):
        raise ValueError("a mesh has negative or repeated ranks")
    names = None if entry["names"] is None else tuple(_list_of(str, entry["names"]))
    if names is not None and len(names) != len(shape):
        raise ValueError("a mesh does not have one name for each dimension")
    grid = np.array(ranks, np.int64).reshape(shape)
    grid.flags.writeable = False  # shared between layouts
    return grid, names


def _layout(
    meshes: list[tuple[Ints, tuple[str, ...] | None]], mesh: object, placements: object
) -> RecordedLayout:
    if type(mesh) is not int or not 0 <= mesh < len(meshes):
        raise ValueError("a layout names a mesh that is not there")
    ranks, names = meshes[mesh]
    spelled = tuple(_list_of(str, placements))
    if len(spelled) != ranks.ndim:
        raise ValueError("a layout does not have one placement for each mesh dimension")
    return RecordedLayout(ranks, names, spelled)
