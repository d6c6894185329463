"""Keys of the target that share memory, so that loading one overwrites the other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from dcp_inspect.errors import UNREADABLE, DamageError
from dcp_inspect.geometry.selection import Selection, span
from dcp_inspect.holdings.torch_private import ShardedTensor, local_tensor
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Explained, Load, Wanted
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source, row_major_slabs
from dcp_inspect.values.torch_values import as_tensor
from dcp_inspect.wording import some

_REHEARSED_BYTES = 2**28


def own_memory(tensor: torch.Tensor) -> torch.Tensor | None:
    """The one dense tensor that a load would copy into on this rank, if there is one."""
    if isinstance(tensor, ShardedTensor):
        shards = tensor.local_shards()
        return shards[0].tensor if len(shards) == 1 else None
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    is_wrapper = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_lazy = torch.nn.parameter.is_lazy(local)
    if is_wrapper or is_lazy or local.layout != torch.strided:
        return None
    # FSDP frees the storage under its views.
    return local if local.is_meta or local.untyped_storage().nbytes() else None


def place(tensor: torch.Tensor | None) -> tuple[object, int] | None:
    """An address space and the first element's address. Each meta storage is a space of its own."""
    if tensor is None:
        return None
    if tensor.is_meta:
        return id(tensor.untyped_storage()), int(tensor.storage_offset()) * tensor.itemsize
    return tensor.device, tensor.data_ptr()


def _view(tensor: torch.Tensor) -> tuple[object, ...]:
    return place(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    _, start = place(tensor) or (None, 0)
    return start, start + span(tuple(tensor.shape), tensor.stride()) * tensor.itemsize


def shared_memory(entries: Mapping[str, Wanted]) -> list[list[str]]:
    """Each list of keys has elements in common. Parts of one flat buffer have none."""
    tensors = {k: e.memory for k, e in entries.items() if e.memory is not None and e.memory.numel()}
    spaces: dict[object, list[tuple[int, int, str]]] = defaultdict(list)
    for key, tensor in tensors.items():
        spaces[(place(tensor) or (None,))[0]].append((*_extent(tensor), key))
    found: list[list[str]] = []
    for extents in (sorted(own) for own in spaces.values() if len(own) > 1):
        unfinished: list[tuple[int, list[str]]] = []
        for start, end, key in extents:
            unfinished = [(reach, keys) for reach, keys in unfinished if reach > start]
            for at, (reach, keys) in enumerate(unfinished):
                if any(_overlap(tensors[other], tensors[key]) for other in keys):
                    keys.append(key)
                    unfinished[at] = max(reach, end), keys
                    break
            else:
                found.append([key])
                unfinished.append((end, found[-1]))
    return [keys for keys in found if len(keys) > 1]


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Columns of one matrix reach across each other. numpy tells by addresses, reading nothing."""
    if place(first) == place(second):
        return True

    def addresses(tensor: torch.Tensor) -> Any:
        interface = {
            "data": (_extent(tensor)[0] + 64, True),  # never null
            "shape": tuple(tensor.shape),
            "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
            "typestr": f"|V{tensor.itemsize}",
        }
        return np.asarray(type("Addresses", (), {"__array_interface__": interface})())

    return bool(np.shares_memory(addresses(first), addresses(second)))


def review_ties(load: Load, loading: Iterable[str]) -> Iterator[Explained]:
    """The only review that may read values, and only those of tied keys."""
    fine, units = set(loading) if load.target.ties else set(), []
    for tied in load.target.ties:
        keys = [key for key in tied if key in fine and len(load.wanted[key].boxes) == 1]
        if len(keys) > 1:
            try:
                boxes = (Selection.box(*load.wanted[key].boxes[0]) for key in keys)
                sources = map(load.reader.source, map(load.source.__getitem__, keys), boxes)
                units.append(Unit(list(sources), keys))
            except UNREADABLE as error:
                yield _conflict(keys, error)

    def agree(unit: Unit[Source, list[str]], reading: Reading) -> bool | None:
        views = [m for key in unit.detail if (m := load.wanted[key].memory) is not None]
        if len(set(map(_view, views))) > 1:
            return _rehearse(unit.inputs, views, reading)
        claims = {source.claim(reading) for source in unit.inputs}
        if len(claims) == 1 and None not in claims:
            return True
        for box in row_major_slabs(unit.inputs):
            first = _bits(unit.inputs[0], box, views[0].dtype, reading)
            if not all(
                first.equal(_bits(s, box, views[0].dtype, reading)) for s in unit.inputs[1:]
            ):
                return False
        return True

    total = sum(unit.nbytes for unit in units)
    with scan(agree, units, "Comparing tied tensors", total, verify=False) as answers:
        found = [_conflict(unit.detail, answer) for unit, answer in answers if answer is not True]
    yield from found


def _bits(source: Source, box: Any, dtype: torch.dtype, reading: Reading) -> torch.Tensor:
    values = as_tensor(source.read(box, reading), source.dtype).to(dtype)
    return values.reshape(-1).view(torch.uint8)


def _rehearse(
    sources: Sequence[Source], views: list[torch.Tensor], reading: Reading
) -> bool | None:
    """Load overlapping views into scratch memory, and see whether each keeps its values."""
    starts, ends = zip(*map(_extent, views), strict=True)
    if max(ends) - min(starts) > _REHEARSED_BYTES:
        return None
    scratch = torch.empty(max(ends) - min(starts), dtype=torch.uint8, device="cpu")
    pairs = []
    for source, view, start in zip(sources, views, starts, strict=True):
        steps = [step * view.itemsize for step in view.stride()]
        twin = scratch.as_strided((*view.shape, view.itemsize), (*steps, 1), start - min(starts))
        pairs.append((twin, _bits(source, source.whole, view.dtype, reading).view(twin.shape)))
        twin.copy_(pairs[-1][1])
    return all(twin.equal(values) for twin, values in pairs)


def _conflict(keys: list[str], answer: object) -> Explained:
    known = answer is False
    state = "differ" if known else f"could not be compared ({answer or 'they are too large'})"
    finding = CODES.finding(
        "tied-conflict",
        f"{some(keys)} share memory in the target, and their saved values {state}. Whichever "
        "torch reads last overwrites the others.",
        "Untie them in the target, as they were in the model that saved. To keep the tie, leave "
        "all but the one whose values you want out of the state dict.",
        keys[0],
        severity="error" if known or isinstance(answer, DamageError) else "warning",
    )
    return Explained(finding, keys if known else [])
