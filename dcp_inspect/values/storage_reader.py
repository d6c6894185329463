"""A `StorageReader` for `dcp.load` that verifies what it reads, and runs nothing of it.

On every rank, `dcp.load` calls `reset` if it was given a `checkpoint_id`, then `read_metadata` and
`set_up_storage_reader`, and at last `read_data` with that rank's plan.
"""

from __future__ import annotations

import io
import os
import uuid
from typing import Any

import torch
from torch.distributed.checkpoint import StorageReader
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from dcp_inspect.errors import NoOneValueError, UnsupportedError, UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.locate import open_index
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.formats.seal_file import save_id
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values.in_memory.objects import likeness, serialized
from dcp_inspect.values.loading import Request, load_tensors
from dcp_inspect.values.objects import StoredObject, whole_bytes
from dcp_inspect.values.reader import Reader, read_objects
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted, some


class VerifyingReader(StorageReader):
    """Get one from `Checkpoint.storage_reader`, and pass it to `dcp.load`."""

    def __init__(
        self, reader: Reader, verify: bool = True, trust: bool = False, own_copies: bool = False
    ) -> None:
        self._reader = reader
        self._verify = verify
        self.trust = trust
        self.own_copies = own_copies
        self.load_id = str(uuid.uuid4())
        self._group_rank: int | None = None

    @property
    def checkpoint_id(self) -> str:
        """The checkpoint that it loads."""
        store, entry = self._reader.store, self._reader.index.entry
        return (store.child(entry) if entry else store).location

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """As with torch's reader, a `checkpoint_id` names the checkpoint to load from now on."""
        self.load_id = str(uuid.uuid4())
        if not checkpoint_id:
            return
        path, reader = os.fspath(checkpoint_id), self._reader
        is_edit = reader.origins() is not None
        if not (is_edit or reader.index.recovery or reader.store.is_remote):
            self._reader = Reader(*open_index(path))
            return
        # Opening the path would drop the edits, the recovery or the storage options.
        own_names = (self.checkpoint_id, reader.label)
        if path.rstrip("/") not in own_names and os.path.abspath(path) not in own_names:
            raise UsageError(
                f"This storage reader belongs to {reader.store.quoted()}. Leave out "
                "`checkpoint_id`, or open that checkpoint and take its storage_reader()."
            )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    @collector_paused()
    def read_metadata(self) -> md.Metadata:
        """Each tensor is one chunk, so a rank asks for each of its shards once, wherever it is."""
        index = self._reader.index
        entries = {key: self._entry(key) for key in index.keys}
        paths = {key: index.paths.get(key, (key,)) for key in entries}
        about = md.StorageMeta(self.checkpoint_id, save_id(index), self.load_id)
        return md.Metadata(entries, paths, storage_meta=about)

    def set_up_storage_reader(
        self, metadata: md.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """From torch 2.9 on, `kwargs` has this rank's number in the load's process group."""
        assumed = self._rank()
        self._group_rank = kwargs.get("rank")
        if self._rank() != assumed:  # so the metadata has another rank's shapes for these keys
            for key in self._reader.index.conflicts:
                metadata.state_dict_metadata[key] = self._entry(key)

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
        objects, tensors = [], []
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                objects.append(item)
            else:
                tensors.append(Request(item, self._source(item)))
        # Objects go first, so that a refusal leaves the target as it was.
        keys = [item.storage_index.fqn for item in objects]
        stored = {key: self._reader.object(key, self._rank()) for key in keys}
        pickles = read_objects(stored, self.object_bytes)
        for item, key in zip(objects, keys, strict=True):
            planner.load_bytes(item, io.BytesIO(pickles[key]))
        is_edit = self._reader.origins() is not None
        load_tensors(tensors, planner, self._verify, may_be_in_memory=is_edit)

    def _rank(self) -> int | None:
        """Whose copy counts, where ranks stored copies of their own."""
        if not self.own_copies:
            return None
        if self._group_rank is not None:
            return self._group_rank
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
        names = likeness(value).placeholders
        if names:
            raise UnsupportedError(
                f"{quoted(stored.copies[0].stored.item.key)} needs {some(names)}, and loading it "
                "would run code that the checkpoint names. Leave it out of the target or, if you "
                "trust the checkpoint, use storage_reader(trust=True)."
            )
        return serialized(value).getvalue()
