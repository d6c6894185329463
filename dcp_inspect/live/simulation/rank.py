"""What one simulated rank does. The launcher has put it in a fake process group."""

from __future__ import annotations

import io
import os
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.holdings.leaves import Leaf, leaves, rebuilt
from dcp_inspect.holdings.record import Defect, Holding
from dcp_inspect.holdings.statefuls import is_stateful
from dcp_inspect.holdings.untouched import without_routine_notices
from dcp_inspect.holdings.walk import holdings_of
from dcp_inspect.live.built import as_state_dict
from dcp_inspect.live.launcher import pickling, stacks
from dcp_inspect.live.simulation import devices, hollow
from dcp_inspect.live.simulation.records import Collective, ObjectFacts, RankRecord, Refusal
from dcp_inspect.live.simulation.tracing import TracedInt, Tracer
from dcp_inspect.live.state.digests import examined, object_digest
from dcp_inspect.values.in_memory.objects import serialized
from dcp_inspect.wording import describe_error

_T = TypeVar("_T")
_MAX_KEPT_OBJECT_BYTES = 2**18
_NEEDS = {
    "size": (
        "the values of a tensor, and a simulated rank has none",
        "Keep what reads values, such as loss.item() or a print, out of `build`",
    ),
    "collective": (
        "what a collective returns, and no other rank answers a simulated one",
        "Work that out from the mesh, or do it outside `build`",
    ),
}


class SimulatedRank:
    """Builds the state dict. Its Statefuls may be called only inside `without_memory`."""

    def __init__(self, pickled_build: bytes, mesh: Mesh, ranks_per_node: int) -> None:
        self.rank = dist.get_rank()
        os.environ["LOCAL_RANK"] = str(self.rank % ranks_per_node)
        os.environ["LOCAL_WORLD_SIZE"] = str(min(ranks_per_node, mesh.size))
        self.tracer, self._hollow = Tracer(mesh, self.rank), hollow.HollowTensors()
        # First, so that `from torch.distributed import get_rank` finds the replacement.
        self.tracer.install()
        hollow.guard_direct_access()
        devices.accept_gpu_calls()
        self.made_from: Sequence[Any] = _watch_sources()
        build, _, _ = pickling.read_call(io.BytesIO(pickled_build))
        device_mesh = DeviceMesh("cpu", mesh.ranks.tolist(), mesh_dim_names=mesh.names)
        with self.without_memory():
            self.state: Mapping[Any, Any] = as_state_dict(build(device_mesh))

    @contextmanager
    def without_memory(self) -> Iterator[list[Collective]]:
        """Yields the list of the collectives that are met inside."""
        self._hollow.collectives = []
        with devices.GpusAsCpu(), self._hollow:
            yield self._hollow.collectives


def _watch_sources() -> list[Any]:
    """A list that gets, from now on, each optimizer and outermost module that gives its state."""
    sources: list[Any] = []

    def watch(cls: Any) -> None:
        real = cls.state_dict

        @wraps(real)
        def state_dict(source: Any, *args: Any, **kwargs: Any) -> Any:
            is_outermost = not args and kwargs.get("destination") is None
            if is_outermost and not any(source is known for known in sources):
                sources.append(source)
            return real(source, *args, **kwargs)

        cls.state_dict = state_dict

    watch(torch.nn.Module)
    watch(torch.optim.Optimizer)
    return sources


@without_routine_notices()
def run(
    look: Callable[[SimulatedRank], _T], pickled_build: bytes, mesh: Mesh, ranks_per_node: int
) -> _T | Refusal:
    try:
        return look(SimulatedRank(pickled_build, mesh, ranks_per_node))
    except hollow.ValuesNeeded as need:
        what, cure = _NEEDS[need.cause]
        place = stacks.user_line(stacks.frames(traceback.extract_tb(need.__traceback__)))
        where = f" {place.phrase()}" if place else ""
        return Refusal(
            f"`build` cannot be simulated:{where} it needs {what}. {cure}, or try it on real ranks "
            f"with roundtrip.\n{place.listing() if place else ''}".rstrip()
        )


def record(rank: SimulatedRank) -> RankRecord:
    """Call the Statefuls as a save would, and describe the result."""
    resolved, collectives, raised = {}, {}, {}
    for key, value in rank.state.items():
        if not is_stateful(value):
            resolved[key] = value
            continue
        with rank.without_memory() as met:
            collectives[str(key)] = met
            try:
                resolved[key] = value.state_dict()
            except Exception as error:
                raised[str(key)] = describe_error(error)
    resolved = rebuilt(resolved, _untraced)
    holdings = holdings_of(rank.state, resolved)
    leaf_of = {leaf.key: leaf for leaf in leaves(resolved)}

    paths, entries, objects = [], [], {}
    shared: dict[Holding, Holding] = {}
    for position, (key, holding) in enumerate(holdings.entries.items()):
        paths.append(holding.path)
        if holding.kind == "object":
            holding, objects[position] = _object_facts(leaf_of[key].value, holding)
        else:
            holding = examined(leaf_of[key], holding)
        holding = holding._replace(path=(), owner=None, value=None)
        entries.append(shared.setdefault(holding, holding))

    lengths = {}
    for holding in shared:
        for _, sizes in holding.chunks if holding.dtype else ():
            lengths[holding.dtype or "", sizes] = _item_length(sizes, holding.dtype or "")
    uses = rank.tracer.uses
    return RankRecord(
        rank.rank, paths, entries, objects, holdings.ties, lengths, collectives, raised, uses
    )


def _untraced(leaf: Leaf) -> Any:
    return int(leaf.value) if isinstance(leaf.value, TracedInt) else leaf.value


def _object_facts(value: Any, holding: Holding) -> tuple[Holding, ObjectFacts]:
    anonymous = holding._replace(form="", digests=(None,))
    if holding.value is not None or value is None:
        stored = serialized(value).getvalue()
        kept = stored if len(stored) <= _MAX_KEPT_OBJECT_BYTES else None
        return anonymous, ObjectFacts(len(stored), reprlib.repr(value), object_digest(value), kept)
    try:
        return anonymous, ObjectFacts(_saved_length(value), f"a {holding.form}")
    except Exception as error:
        defect = Defect("unpicklable-value", f"cannot be pickled ({describe_error(error)})")
        return anonymous._replace(defects=(*holding.defects, defect)), ObjectFacts(0, holding.form)


def _item_length(sizes: tuple[int, ...], dtype_name: str) -> int:
    """Of the archive that a save stores for a chunk."""
    dtype = getattr(torch, dtype_name)
    if dtype_name.startswith("q"):  # a quantized tensor cannot be made without its scale
        dtype = torch.int32 if dtype.itemsize == 4 else torch.int8
    return _saved_length(hollow.hollow_tensor(sizes, dtype))


def _saved_length(value: Any) -> int:
    """What `torch.save` writes, asked of torch without any tensor's bytes being read."""
    counter = _ByteCounter()
    with torch.serialization.skip_data():
        torch.save(value, counter)  # type: ignore[arg-type]
    return counter.length


class _ByteCounter:
    """A file that keeps nothing."""

    length = 0

    def write(self, data: bytes) -> int:
        self.length += len(data)
        return len(data)

    def seek(self, distance: int, whence: int) -> int:
        self.length += distance  # torch only ever skips forward
        return self.length

    def flush(self) -> None:
        pass
