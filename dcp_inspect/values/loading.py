"""Put values into the tensors of a `dcp.load`, with the effects that torch's own reader has.

`VerifyingReader.read_data` calls `load_tensors`. torch resolves, fills and commits one target at a
time. Where no caller could tell the difference, the targets are filled on threads instead.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.geometry.selection import slices, span
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.in_memory.tensors import InMemory
from dcp_inspect.values.reader import read_tensors
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, fill, natural_parts, scan
from dcp_inspect.values.source import Source
from dcp_inspect.values.torch_values import as_raw, as_tensor

_BUFFERED_BYTES = 256 * 2**20
_TENSOR_HOOKS = ("resolve_tensor", "commit_tensor", "lookup_tensor", "transform_tensor")
_DEVICES_FOR_THREADS = ("cpu", "cuda", "xpu")
_ASYNCHRONOUS_DEVICES = ("cuda", "xpu", "mps")


class Request(NamedTuple):
    """What the planner asked for, and where those values come from."""

    item: ReadItem
    source: Source


def load_tensors(
    requests: Sequence[Request], planner: LoadPlanner, verify: bool, may_be_in_memory: bool
) -> None:
    """On return, every copy has ended. `may_be_in_memory` is for the sources of a state dict."""
    devices: set[torch.device] = set()
    try:
        if _has_stock_hooks(planner):
            targets = [_target(request, planner) for request in requests]
            if may_be_in_memory:
                requests = _apart_from_targets(requests, targets)
            devices.update(target.device for target in targets)
            requests = _fill_on_threads(requests, targets, verify)
        for batch in batched_by_weight(requests, _nbytes, _BUFFERED_BYTES):
            devices.update(_fill_one_by_one(batch, planner, verify))
    finally:
        _wait_for(devices)


def _nbytes(request: Request) -> int:
    return request.source.nbytes


def _has_stock_hooks(planner: LoadPlanner) -> bool:
    """A hook may be replaced in a subclass, on the instance, or on torch's own class."""
    stock_file = inspect.getfile(DefaultLoadPlanner)
    for name in _TENSOR_HOOKS:
        hook = getattr(planner, name, None)
        if not inspect.ismethod(hook) or hook.__self__ is not planner:
            return False
        code = getattr(hook.__func__, "__code__", None)
        if code is None or code.co_filename != stock_file:
            return False
    return True


def _target(request: Request, planner: LoadPlanner) -> torch.Tensor:
    target = planner.resolve_tensor(request.item).detach()
    stored_size = torch.Size(request.source.shape)
    if target.size() != stored_size:  # `copy_` would broadcast
        raise AssertionError(
            f"req {request.item.storage_index} mismatch sizes {target.size()} vs {stored_size}"
        )
    return target


def _fill_one_by_one(
    requests: Sequence[Request], planner: LoadPlanner, verify: bool
) -> set[torch.device]:
    """Read into buffers, then do just what torch does. Returns the targets' devices."""
    sources = {}
    for number, (item, source) in enumerate(requests):
        sources[f"{item.storage_index.fqn} ({number})"] = source
    devices = set()
    for request, values in zip(requests, read_tensors(sources, verify).values(), strict=True):
        target = _target(request, planner)
        target.copy_(values)
        devices.add(target.device)
        planner.commit_tensor(request.item, target)
    return devices


def _fill_on_threads(
    requests: Sequence[Request], targets: Sequence[torch.Tensor], verify: bool
) -> list[Request]:
    """Returns the requests whose targets have to be filled one by one."""
    independent = _independent(targets)
    left, direct, copied = [], [], []
    for number, (request, target) in enumerate(zip(requests, targets, strict=True)):
        source = request.source
        if number not in independent:
            left.append(request)
        elif _takes_raw_bytes(target, source):
            direct.append((source, as_raw(target)))
            if not target.is_inference():
                # Autograd must notice the write, which does not go through torch.
                torch.autograd.graph.increment_version(target)
        else:
            copied += [Unit([part], target[slices(box)]) for part, box in natural_parts(source)]
    fill(direct, verify)
    # The threads do not copy on the caller's stream, where work on the targets may be queued.
    _wait_for({unit.detail.device for unit in copied})
    work = partial(_copy, torch.is_inference_mode_enabled())
    total = sum(unit.nbytes for unit in copied)
    with scan(work, copied, "Loading", total, verify=verify) as answers:
        for _, answer in answers:
            answered(answer)
    return left


def _takes_raw_bytes(target: torch.Tensor, source: Source) -> bool:
    is_plain = target.is_cpu and not target.is_conj() and not target.is_neg()
    return is_plain and dtype_name(target.dtype) == source.dtype


def _copy(inference_mode: bool, unit: Unit[Source, torch.Tensor], reading: Reading) -> None:
    (source,) = unit.inputs
    with torch.inference_mode(inference_mode):  # a thread does not inherit its caller's
        for box, values in source.slabs(reading):
            unit.detail[slices(box)].copy_(as_tensor(values, source.dtype))


def _independent(targets: Sequence[torch.Tensor]) -> set[int]:
    """The positions of the ordinary targets whose memory no other target reaches into."""
    extents = []
    for number, target in enumerate(targets):
        if _is_dense(target) and target.numel():
            start = target.data_ptr()
            length = span(target.shape, target.stride()) * target.element_size()
            extents.append((start, start + length, number))
    extents.sort()
    independent, reach = set(), 0
    for position, (start, end, number) in enumerate(extents):
        meets_next = position + 1 < len(extents) and extents[position + 1][0] < end
        if start >= reach and not meets_next and not _torch_would_refuse(targets[number]):
            independent.add(number)
        reach = max(reach, end)
    return independent


def _is_dense(target: torch.Tensor) -> bool:
    if type(target) is not torch.Tensor or target.layout != torch.strided or target.is_quantized:
        return False
    return target.device.type in _DEVICES_FOR_THREADS


def _torch_would_refuse(target: torch.Tensor) -> bool:
    """Then its `copy_` is left to raise the error."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        return True
    layout = zip(target.shape, target.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in layout)


def _apart_from_targets(
    requests: Sequence[Request], targets: Sequence[torch.Tensor]
) -> list[Request]:
    """A state in memory may be loaded into its own tensors. Those are read before any changes."""
    written = _storages(targets)
    apart = []
    for item, source in requests:
        held = [part.tensor for part in source.within() if isinstance(part, InMemory)]
        if _storages(held) & written:
            key = item.storage_index.fqn
            source = InMemory.of(read_tensors({key: source})[key])
        apart.append(Request(item, source))
    return apart


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {one.untyped_storage().data_ptr() for one in tensors if type(one) is torch.Tensor}


def _wait_for(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type in _ASYNCHRONOUS_DEVICES:
            torch.accelerator.synchronize(device)
