"""The mesh and placements of live DTensors, in the form in which a save records them.

The walk puts them in each `Holding`. A save needs nothing else of the record, and calls
`layouts_of` alone, which costs microseconds a key.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.distributed.tensor import DTensor

from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.holdings.torch_private import own_hooks, spell_placement


def layouts_of(values: Mapping[str, Any]) -> dict[str, RecordedLayout]:
    """For each DTensor among these flat values that is cut as its placements say.

    Keys with the same mesh and placements share one layout object.
    """
    ranks_of_mesh: dict[int, Ints] = {}
    known: dict[tuple[int, tuple[str, ...]], RecordedLayout] = {}
    layouts = {}
    for key, value in values.items():
        if not isinstance(value, DTensor) or own_hooks(value):
            continue
        mesh = value.device_mesh
        if id(mesh) not in ranks_of_mesh:
            ranks_of_mesh[id(mesh)] = np.array(mesh.mesh.tolist(), np.int64)
        placements = tuple(spell_placement(one, value.ndim) for one in value.placements)
        if (id(mesh), placements) not in known:
            names = tuple(mesh.mesh_dim_names) if mesh.mesh_dim_names else None
            known[id(mesh), placements] = RecordedLayout(ranks_of_mesh[id(mesh)], names, placements)
        layouts[key] = known[id(mesh), placements]
    return layouts
