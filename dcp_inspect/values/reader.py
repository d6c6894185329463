"""Values by key: tensors, slices, objects, side files and whole state dicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

from dcp_inspect.errors import SliceError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.pickle.collector import collector_paused
from dcp_inspect.geometry.selection import parse_index
from dcp_inspect.progress import progress
from dcp_inspect.storage.store import Store
from dcp_inspect.values.objects import held_bytes, read_objects, read_side_file
from dcp_inspect.values.tensors import TensorReader, plan_read, preferred, require_agreed
from dcp_inspect.values.torch_values import as_tensor, require_room
from dcp_inspect.wording import quoted, rank_list, shape_text

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Reader:
    store: Store
    index: Index

    @collector_paused()
    def read(self, keys: Sequence[str], rank: int | None = None) -> dict[str, Any]:
        assemblies, objects = [], {}
        for key in keys:
            self.require_holder(key, rank)
            index = self.index_for(key, rank)
            if key in index.objects:
                objects[key] = preferred(index.items(key), rank)
            else:
                assemblies.append(plan_read(index, key, rank=rank))
        total = sum(prod(a.shape) * item_size(a.dtype) for a in assemblies)
        require_room(total, quoted(keys[0]) if len(keys) == 1 else f"Reading {len(keys):,} keys")
        values = read_objects(self.store, objects)
        with progress("Reading", total) as advance:
            arrays = TensorReader(self.store, advance, threads=True).read_many(assemblies)
        for assembly, array in zip(assemblies, arrays, strict=True):
            values[assembly.key] = as_tensor(array, assembly.dtype)
        return {key: values[key] for key in keys}

    def slice(self, key: str, subscript: Any) -> torch.Tensor:
        tensor = self.index.tensor(key)
        try:
            selection, shape = parse_index(subscript, tensor.shape)
        except SliceError as error:
            where = f"{quoted(key)} ({shape_text(tensor.shape)})"
            raise SliceError(f"Cannot index {where}: {error}.") from None
        assembly = plan_read(self.index, key, selection)
        with progress("Reading", prod(shape) * item_size(tensor.dtype)) as advance:
            values = TensorReader(self.store, advance, threads=True).read(assembly)
        return as_tensor(values, tensor.dtype).reshape(shape)

    def stored_bytes(self, key: str, rank: int | None = None) -> bytes:
        self.require_holder(key, rank)
        if key not in self.index.objects:
            raise UsageError(f"raw=True is for objects, and {quoted(key)} is a tensor.")
        source = held_bytes(ItemBytes(self.store, preferred(self.index.items(key), rank)[0]))
        return bytes(source.read(0, source.length))

    def side_files(self) -> tuple[str, ...]:
        used = {*self.index.file_names, *self.index.metadata_files}
        others = (name for name in self.index.listing if name not in used)
        return tuple(sorted(name for name in others if not names.is_checkpoint([name])))

    def side_file(self, name: str, raw: bool) -> Any:
        return read_side_file(self.store, name, self.index.listing[name].size, raw)

    def require_holder(self, key: str, rank: int | None) -> None:
        self.index.require(key)
        if rank is not None and rank not in range(self.index.world_size or 0):
            known = rank_list(range(self.index.world_size)) if self.index.world_size else "no ranks"
            raise UsageError(f"There is no rank {quoted(rank)}: this checkpoint has {known}.")

    def index_for(self, key: str, rank: int | None) -> Index:
        """Where ranks disagree on a key's shape, only the chosen rank's own metadata has it."""
        own = f"__{rank}.metadata"
        if key in self.index.conflicts and own in self.index.metadata_files:
            return dcp_metadata.read_index(self.store, self.index.listing, [own])
        require_agreed(self.index, key)
        return self.index
