"""A `StorageReader` for `dcp.load` that verifies what it reads, and runs nothing of it."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Sequence

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, StorageReader
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from dcp_inspect.errors import NoOneValueError, UnsupportedError, UsageError
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.geometry.selection import Selection, slices
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.in_memory.objects import likeness, serialized
from dcp_inspect.values.in_memory.tensors import InMemory
from dcp_inspect.values.objects import StoredObject, whole_bytes
from dcp_inspect.values.reader import Reader, read_objects, read_tensors
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, fill, natural_parts, scan
from dcp_inspect.values.source import Source
from dcp_inspect.values.torch_values import as_raw, as_tensor
from dcp_inspect.wording import quoted, some

_BUFFERED_BYTES = 256 * 2**20
_TENSOR_HOOKS = ("resolve_tensor", "commit_tensor", "lookup_tensor", "transform_tensor")


class VerifyingReader(StorageReader):
    """Get one from `Checkpoint.storage_reader`, and pass it to `dcp.load`."""

    def __init__(
        self, reader: Reader, verify: bool = True, trust: bool = False, own_copies: bool = False
    ) -> None:
        self._reader, self._verify, self.trust = reader, verify, trust
        self.own_copies = own_copies

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None and os.fspath(checkpoint_id) != self._reader.store.location:
            raise UsageError(
                f"This storage reader belongs to {self._reader.store.quoted()}. Leave out "
                "`checkpoint_id`, or open that checkpoint and take its storage_reader()."
            )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    @collector_paused()
    def read_metadata(self) -> md.Metadata:
        """Each tensor is one chunk, so a rank asks for each of its shards once, wherever it is."""
        index = self._reader.index
        entries = {key: self._entry(key) for key in index.keys}
        return md.Metadata(entries, {key: index.paths.get(key, (key,)) for key in entries})

    def set_up_storage_reader(self, metadata: md.Metadata, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        try:
            self._read(plan, planner)
        except NoOneValueError as error:
            hint = "In a load, storage_reader(own_copies=True) gives each rank its own."
            raise NoOneValueError(f"{error} {hint}") from None
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @collector_paused()
    def _read(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [(i, self._source(i)) for i in plan.items if i.type != LoadItemType.BYTE_IO]
        # Objects go first, so that a refusal leaves the target as it was.
        keys = [item.storage_index.fqn for item in objects]
        stored = {key: self._reader.object(key, self._rank()) for key in keys}
        streams = read_objects(stored, self.object_bytes)
        for item, key in zip(objects, keys, strict=True):
            planner.load_bytes(item, io.BytesIO(streams[key]))
        is_stock = all(
            getattr(type(planner), hook, None) is getattr(DefaultLoadPlanner, hook)
            for hook in _TENSOR_HOOKS
        )
        if is_stock and self._reader.origins() is not None:
            tensors = _apart_from_targets(tensors, planner)
        self._through_buffers(self._in_place(tensors, planner) if is_stock else tensors, planner)

    def _rank(self) -> int | None:
        """Whose copy counts, where ranks stored copies of their own."""
        if not self.own_copies:
            return None
        return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0

    def _entry(self, key: str) -> md.STORAGE_TYPES:
        index: Index = self._reader.index
        if key in index.conflicts and self.own_copies:
            index = self._reader.index_for(key, self._rank())
        if key in index.objects:
            return md.BytesStorageMetadata()
        tensor = index.tensors[key]
        size = torch.Size(tensor.shape)
        chunk = md.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        dtype = getattr(torch, tensor.dtype, None)  # an unknown one matters only if it is read
        properties = md.TensorProperties(dtype if isinstance(dtype, torch.dtype) else torch.uint8)
        return md.TensorStorageMetadata(properties, size, [chunk])

    def _source(self, item: ReadItem) -> Source:
        key, rank = item.storage_index.fqn, self._rank()
        shape = self._reader.index_for(key, rank).tensor(key).shape
        part = Selection.box(item.storage_offsets, item.lengths)
        return self._reader.source(key, None if part.counts == shape else part, rank)

    def object_bytes(self, stored: StoredObject, reading: Reading) -> bytes:
        """The planner unpickles what it is given. So it gets the decoded value, pickled anew."""
        if self.trust:
            return whole_bytes(stored.verified_bytes(reading))
        value = stored.value(reading)
        if names := likeness(value).placeholders:
            raise UnsupportedError(
                f"{quoted(stored.copies[0].stored.item.key)} needs {some(names)}, and loading it "
                "would run code that the checkpoint names. Leave it out of the target or, if you "
                "trust the checkpoint, use storage_reader(trust=True)."
            )
        return serialized(value).getvalue()

    def _in_place(
        self, tensors: Sequence[tuple[ReadItem, Source]], planner: LoadPlanner
    ) -> list[tuple[ReadItem, Source]]:
        """Read straight into the target. Returns the tied ones, which threads would fight over."""
        direct, copied, tied, seen = [], [], [], set()
        for item, source in (pair for pair in tensors if pair[1].nbytes):
            target = planner.resolve_tensor(item).detach()
            if type(target) is not torch.Tensor or target.data_ptr() in seen:
                tied.append((item, source))
                continue
            seen.add(target.data_ptr())
            is_plain = target.is_cpu and not (target.is_conj() or target.is_neg())
            if is_plain and dtype_name(target.dtype) == source.dtype:
                direct.append((source, as_raw(target)))
            else:
                copied += [Unit([part], target[slices(box)]) for part, box in natural_parts(source)]
        fill(direct, self._verify)
        for device in {unit.detail.device for unit in copied if unit.detail.is_cuda}:
            torch.cuda.synchronize(device)  # the threads do not copy on the caller's stream
        total = sum(unit.nbytes for unit in copied)
        with scan(_copy, copied, "Loading", total, verify=self._verify) as answers:
            for _, answer in answers:
                answered(answer)
        return tied

    def _through_buffers(
        self, tensors: Sequence[tuple[ReadItem, Source]], planner: LoadPlanner
    ) -> None:
        """A planner with hooks of its own may count on seeing one item at a time."""
        for batch in batched_by_weight(tensors, lambda pair: pair[1].nbytes, _BUFFERED_BYTES):
            sources = {f"{i.storage_index.fqn} ({n})": s for n, (i, s) in enumerate(batch)}
            found = read_tensors(sources, self._verify).values()
            for (item, _), values in zip(batch, found, strict=True):
                target = planner.resolve_tensor(item).detach()
                planner.commit_tensor(item, target.copy_(values))


def _apart_from_targets(
    tensors: Sequence[tuple[ReadItem, Source]], planner: LoadPlanner
) -> list[tuple[ReadItem, Source]]:
    """A state in memory may be loaded into its own tensors. Those are read before any changes."""

    def memories(found: Iterable[torch.Tensor]) -> set[int]:
        return {one.untyped_storage().data_ptr() for one in found if type(one) is torch.Tensor}

    targets = memories(planner.resolve_tensor(item).detach() for item, _ in tensors)

    def apart(key: str, source: Source) -> Source:
        held = memories(part.tensor for part in source.within() if isinstance(part, InMemory))
        return InMemory.of(read_tensors({key: source})[key]) if held & targets else source

    return [(item, apart(item.storage_index.fqn, source)) for item, source in tensors]


def _copy(unit: Unit[Source, torch.Tensor], reading: Reading) -> None:
    (source,) = unit.inputs
    for box, values in source.slabs(reading):
        unit.detail[slices(box)].copy_(as_tensor(values, source.dtype))
