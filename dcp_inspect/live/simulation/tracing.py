"""Watches how `build` uses its rank, so that `choosing` knows which ranks can differ.

When code outside torch asks for a rank or a mesh coordinate, it gets an int that also knows what
every other rank would have got. From `rank == 517` or `rank // 256` on one rank, we so learn which
ranks would take another branch. Uses that Python hides, such as `sizes[rank]`, and the variable
RANK are not seen; for those, the ranks that are run to check the derivation are all we have.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.live.simulation.records import RankUses
from dcp_inspect.live.simulation.tiling import places_in, tiles_like

_MAX_BRANCHES = 32
"""A number with up to this many values, such as a pipeline stage, has a rank run for each."""
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# When torch's C++ code asks, the caller is the mode of ours that called it.
_UNWATCHED_MODULES = ("torch.", "dcp_inspect.holdings.", "dcp_inspect.live.simulation.")


class Tracer:
    """Collects `uses` on one simulated rank, from `install` on."""

    def __init__(self, job: Mesh, rank: int) -> None:
        self.uses = RankUses()
        self._job, self._rank = job, rank
        self._known: set[tuple[bool, bytes]] = set()
        self._coordinates: dict[tuple[int, ...], Ints | None] = {}

    def install(self) -> None:
        """Replace, for the rest of this process, the functions that tell a rank."""

        def of_group(group: Any = None) -> list[int]:
            return dist.get_process_group_ranks(group or dist.group.WORLD)

        real_coordinate = DeviceMesh.get_coordinate

        def along(mesh: DeviceMesh, mesh_dim: Any = None) -> list[int]:
            if isinstance(mesh_dim, str):
                mesh_dim = (mesh.mesh_dim_names or ()).index(mesh_dim)
            line: list[Any] = list(real_coordinate(mesh) or ())
            line[mesh_dim or 0] = slice(None)
            return list(mesh.mesh[tuple(line)].tolist())

        def get_coordinate(mesh: DeviceMesh) -> Any:
            found, caller = real_coordinate(mesh), sys._getframe(1)
            if found is None or not _is_watched(caller):
                return found
            lines = [along(mesh, axis) for axis in range(len(found))]
            traced = [self._place(at, line, caller) for at, line in zip(found, lines, strict=True)]
            return type(found)(traced)

        get_rank = self._watching(dist.get_rank, of_group)
        replacements: list[tuple[Any, str, Any]] = [
            (dist, "get_rank", get_rank),
            (distributed_c10d, "get_rank", get_rank),
            (dist.ProcessGroup, "rank", self._watching(dist.ProcessGroup.rank, of_group)),
            (DeviceMesh, "get_rank", self._watching(DeviceMesh.get_rank, lambda _: of_group())),
            (DeviceMesh, "get_local_rank", self._watching(DeviceMesh.get_local_rank, along)),
            (DeviceMesh, "get_coordinate", get_coordinate),
        ]
        for owner, name, replacement in replacements:
            setattr(owner, name, replacement)

    def _watching(self, real: Callable[..., int], ranks_of: Callable[..., list[int]]) -> Any:
        """`real` gives this rank's place among the ranks that `ranks_of` lists."""

        def watched(*args: Any, **kwargs: Any) -> int:
            place, caller = real(*args, **kwargs), sys._getframe(1)
            if place < 0 or not _is_watched(caller):
                return place
            return self._place(place, ranks_of(*args, **kwargs), caller)

        return watched

    def _place(self, place: int, ranks: list[int], caller: FrameType) -> int:
        if tuple(ranks) not in self._coordinates:
            tiles = tiles_like(np.array(ranks), self._job)
            everywhere = None if tiles is None else places_in(tiles, self._job.size)[1]
            self._coordinates[tuple(ranks)] = everywhere
        everywhere = self._coordinates[tuple(ranks)]
        if everywhere is None:  # nothing tells what the other ranks get, so each is a branch
            self.note_branch(np.arange(self._job.size))
            return place
        if len(ranks) > _MAX_BRANCHES and self.uses.line is None:
            self.uses.line = f"line {caller.f_lineno} of {caller.f_code.co_name}"
        return self.traced(place, everywhere, is_new=True)

    def traced(self, value: int, everywhere: Ints, is_new: bool) -> int:
        """`is_new` says that it is more than a multiple of an earlier number, plus a constant."""
        if everywhere[self._rank] != value:  # it has outgrown 64 bits
            return value
        if is_new and self._is_first(False, everywhere):
            self.uses.numbers.append(everywhere)
            if len(np.unique(everywhere)) <= _MAX_BRANCHES:
                self.note_branch(everywhere)
        number = TracedInt(value)
        number.everywhere, number.tracer = everywhere, self
        return number

    def note_branch(self, outcomes: Any) -> None:
        outcomes = outcomes.astype(np.int64)
        if self._is_first(True, outcomes):
            self.uses.branches.append(outcomes)

    def _is_first(self, is_branch: bool, values: Ints) -> bool:
        signature = (is_branch, values.tobytes())
        is_first = signature not in self._known
        self._known.add(signature)
        return is_first


def _is_watched(caller: FrameType) -> bool:
    """What torch itself does with a rank shows in the placements."""
    return not caller.f_globals.get("__name__", "").startswith(_UNWATCHED_MODULES)


class TracedInt(int):
    everywhere: Ints  # its value on each rank
    tracer: Tracer

    def __bool__(self) -> bool:
        self.tracer.note_branch(self.everywhere != 0)
        return int(self) != 0

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _add_operator(name: str, reflected: bool = False) -> None:
    apply = getattr(operator, f"__{name}__")
    method_name = f"__r{name}__" if reflected else f"__{name}__"

    def method(self: TracedInt, other: Any) -> Any:
        result = getattr(int, method_name)(self, other)
        if result is NotImplemented or abs(int(other)) >= 2**62:
            return result
        operands = [self.everywhere, getattr(other, "everywhere", other)]
        with np.errstate(all="ignore"):
            everywhere = apply(*(operands[::-1] if reflected else operands))
        if name in _COMPARISONS:
            self.tracer.note_branch(everywhere)
            return result
        is_affine = name in ("add", "sub", "mul") and not isinstance(other, TracedInt)
        return self.tracer.traced(result, everywhere, is_new=not is_affine)

    setattr(TracedInt, method_name, method)


for _name in _ARITHMETIC + _COMPARISONS:
    _add_operator(_name)
for _name in _ARITHMETIC:
    _add_operator(_name, reflected=True)
