"""Scenarios about DTensor layouts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dcp_inspect.live.trips.phases import rank_local_obstacle
from dcp_inspect.live.trips.tensors import counting, distributed
from dcp_inspect.scenarios._report import Case, Scenario, case
from dcp_inspect.wording import shape_text

_Layouts = dict[str, str]
"""key -> placements"""


def _build(shape: Sequence[int], layouts: _Layouts, mesh: DeviceMesh) -> dict[str, DTensor]:
    return {
        key: distributed(counting(shape, number * prod(shape)), mesh, placements)
        for number, (key, placements) in enumerate(layouts.items())
    }


def _all_pairs(
    save_mesh: tuple[int, ...],
    load_mesh: tuple[int, ...],
    shape: tuple[int, ...] = (7, 5),
    choices: tuple[str, ...] = ("R", "S(0)", "S(1)"),
) -> Case:
    """One key for each pair of placements, so that one save and one load try them all."""
    saves, loads = (map(",".join, product(choices, repeat=len(m))) for m in (save_mesh, load_mesh))
    pairs = {f"{saved} to {loaded}": (saved, loaded) for saved, loaded in product(saves, loads)}
    save, load = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
    name = f"mesh {shape_text(save_mesh)} to {shape_text(load_mesh)}, shape {shape_text(shape)}"
    load_build = partial(_build, shape, load)
    return case(name, partial(_build, shape, save), save_mesh, load_mesh, load_build=load_build)


def resharding() -> Scenario:
    return Scenario(
        "every pair of Replicate and Shard, on 1-D, 2-D and 3-D meshes",
        [
            _all_pairs((4,), (4,), (8, 12)),
            _all_pairs((4,), (3,)),
            _all_pairs((2, 2), (2, 2)),
            _all_pairs((2, 2), (3, 2), (2, 9, 4), ("R", "S(1)", "S(2)")),
            _all_pairs((2, 2, 2), (2, 2, 2)),
            _all_pairs((2, 2, 2), (3,)),
        ],
    )


def rank_local() -> Scenario:
    rows = partial(_build, (8, 8), {"weight": "Shard(0)"})
    columns = partial(_build, (8, 8), {"weight": "Shard(1)"})
    local = partial(case, use_collectives=False)
    return Scenario(
        "a save without collectives loads only on the layout that made it",
        [
            local("same layout", rows, 4),
            local("other placement", rows, 4, load_build=columns, expected="not-restored"),
            local("fewer ranks", rows, 4, 2, expected="not-restored"),
        ],
        lambda device: rank_local_obstacle(),
    )
