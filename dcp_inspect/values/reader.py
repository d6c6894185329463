"""A checkpoint's values by key: as sources to stream, or read into memory.

Each `Checkpoint` has one `Reader`, and hands it to whichever feature is called.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from dcp_inspect.errors import DamageError, SliceError, UsageError
from dcp_inspect.formats.index import Index, Item, TensorEntry
from dcp_inspect.formats.names import is_data, is_metadata
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.formats.seal_file import Seal
from dcp_inspect.geometry.selection import Selection, parse_index
from dcp_inspect.storage.snapshot import Snapshot, require_unchanged
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.values.cached import cached_property
from dcp_inspect.values.objects import ObjectCopy, StoredObject, decode_side_file, whole_bytes
from dcp_inspect.values.reading import Reading, StoredItem, VerifiedItems
from dcp_inspect.values.replicas import preferred
from dcp_inspect.values.scanning import Unit, answered, fill, scan
from dcp_inspect.values.sealed import SealBinding
from dcp_inspect.values.source import Source
from dcp_inspect.values.stored import Shard, conflict_error, require_known_shape, stored_source
from dcp_inspect.values.torch_values import as_tensor, empty_raw, require_room
from dcp_inspect.wording import counted, printable, quoted, rank_list, shape_text

if TYPE_CHECKING:
    import torch

Provenance = Literal["written", "in memory", "edited", "simulated"]
"""Only a "written" checkpoint has files, and ranks that really wrote them. The index of any other
says what a save or an export would write."""


@dataclass(frozen=True, eq=False)
class Reader:
    """The files of one open checkpoint, with the index that says what is in them."""

    store: Store
    index: Index

    def source(
        self, key: str, selection: Selection | None = None, rank: int | None = None
    ) -> Source:
        """Raises for what the metadata shows: gaps, overlaps, and ranks that disagree in shape."""
        index = self.index_for(key, rank)
        if selection is None and self._lost_files:
            require_known_shape(index, key, self._lost_files)
        return stored_source(index, key, self._bound, selection, rank)

    def shards(self, key: str) -> Sequence[Source]:
        """A source for each of a tensor's rows in the index, whether or not they tile it."""
        return [Shard.of(self._bound(item)) for item in self.index.items(key)]

    def object(self, key: str, rank: int | None = None) -> StoredObject:
        items = preferred(self.index_for(key, rank).items(key), rank)
        return StoredObject([ObjectCopy(self._bound(item)) for item in items])

    def origins(self) -> Mapping[str, Sequence[Origin]] | None:
        """For a state dict, the stored keys that each of its keys is made from. Else None."""
        return None

    @property
    def provenance(self) -> Provenance:
        return "written"

    def require_values(self) -> None:
        """Raises for a checkpoint that has only layouts, before any work on its values starts."""

    def ties(self) -> Sequence[Sequence[str]] | None:
        """Lists of keys that share memory, where that is known. Files do not tell."""
        return None

    def stores(self) -> set[Store]:
        """The folders that its values come from, unless they are shared with other files."""
        stores = set() if self.index.dialect.shares_folder else {self.store}
        for reader in self._origin_readers():
            stores |= reader.stores()
        return stores

    def is_bound_by_seals(self) -> bool:
        """Whether every item that it reads from files is held against a seal."""
        if self.origins() is None:
            return self._seal is not None
        return all(reader.is_bound_by_seals() for reader in self._origin_readers())

    def _origin_readers(self) -> set[Reader]:
        readers: set[Reader] = set()
        for origins in (self.origins() or {}).values():
            readers.update(origin.reader for origin in origins)
        return readers

    def require_unchanged(self) -> None:
        require_unchanged(self.store, self._snapshot.metadata)

    @property
    def label(self) -> str:
        """The checkpoint as the user wrote it."""
        return self.store.join(self.index.entry) if self.index.entry else self.store.label

    def located(self, item: Item) -> StoredItem:
        """An item as it is stored, whatever the seal says. `check` compares with that itself."""
        return StoredItem(self._snapshot, item, self.index.listing.get(item.file or ""))

    def _bound(self, item: Item) -> StoredItem:
        """An item whose reader holds it against the seal, if there is one."""
        sealed = self._seal.for_item(item) if self._seal else None
        return StoredItem(self._snapshot, item, self.index.listing.get(item.file or ""), sealed)

    @cached_property
    def _seal(self) -> SealBinding | None:
        if not self._listed_after_sealing:
            return SealBinding.of(self.store, self.index)
        listing = {**self._listed_after_sealing, **self.index.listing}
        return SealBinding.of(self.store, replace(self.index, listing=listing))

    @cached_property
    def _listed_after_sealing(self) -> dict[str, FileInfo]:
        """It has the seal that this handle wrote, which the listing from `open` lacks."""
        return {}

    def matching_seal(self) -> Seal | None:
        """The seal, if there is one that was made with this very metadata."""
        return self._seal.matching_seal() if self._seal else None

    def forget_seal(self) -> None:
        """Call it after writing a seal, so that the next read is held against that one."""
        listing = self.store.list()
        self._listed_after_sealing.update(listing.files if listing else {})
        for outdated in ("_seal", "_lost_files"):
            vars(self).pop(outdated, None)

    @cached_property
    def _lost_files(self) -> Mapping[str, DamageError]:
        sealed_and_gone = self._seal.lost_files() if self._seal else {}
        return {**sealed_and_gone, **self.index.unreadable_files}

    @cached_property
    def _snapshot(self) -> Snapshot:
        # One metadata file tells of a new save. A rank-local save may have thousands.
        index = self.index
        return Snapshot(self.store, {n: index.listing.get(n) for n in index.metadata_files[:1]})

    @collector_paused()
    def read(self, keys: Sequence[str], rank: int | None = None) -> dict[str, Any]:
        objects = {key: self.object(key, rank) for key in self.objects_among(keys, rank)}
        sources = {key: self.source(key, None, rank) for key in keys if key not in objects}
        values = read_tensors(sources) | read_objects(objects, StoredObject.value)
        return {key: values[key] for key in keys}

    def objects_among(self, keys: Sequence[str], rank: int | None) -> list[str]:
        # Where ranks disagree, what is an object to one may be a tensor to another.
        objects = []
        for key in keys:
            index = self.index_for(key, rank) if key in self.index.conflicts else self.index
            if key in index.objects:
                objects.append(key)
        return objects

    def slice(self, key: str, subscript: Any, verify: bool = True) -> torch.Tensor:
        tensor = self.index.tensor(key)
        try:
            selection, shape = parse_index(subscript, tensor.shape)
        except SliceError as error:
            where = f"{quoted(key)} ({shape_text(tensor.shape)})"
            raise SliceError(f"Cannot index {where}: {error}.") from None
        sources = {key: self.source(key, selection)}
        if not verify:
            return read_tensors(sources, verify=False)[key].reshape(shape)
        verified = VerifiedItems(self._verified_by_slices)
        values = read_tensors(sources, verified=verified)[key]
        verified.commit()
        return values.reshape(shape)

    @cached_property
    def _verified_by_slices(self) -> set[Any]:
        return set()

    def stored_bytes(self, key: str, rank: int | None = None) -> bytes:
        if key not in self.index_for(key, rank).objects:
            raise UsageError(f"raw=True is for objects, and {quoted(key)} is a tensor.")
        stored: bytes = read_objects({key: self.object(key, rank)}, _raw)[key]
        return stored

    def side_files(self) -> tuple[str, ...]:
        used = {*self.index.file_names, *self.index.metadata_files}
        others = (name for name in self.index.listing if name not in used)
        return tuple(sorted(name for name in others if not (is_data(name) or is_metadata(name))))

    def side_file(self, name: str, raw: bool) -> Any:
        return read_objects({name: self.file_object(name)}, _raw if raw else side_value)[name]

    def file_object(self, name: str) -> StoredObject:
        item = Item.of_file(name, self.index.listing[name].size)
        sealed = self._seal.for_side_file(name) if self._seal else None
        return StoredObject([ObjectCopy(self.located(item)._replace(sealed=sealed))])

    def require_holder(self, key: str, rank: int | None) -> None:
        self.index.require(key)
        if rank is not None and rank not in range(self.index.world_size or 0):
            known = rank_list(range(self.index.world_size)) if self.index.world_size else "no ranks"
            raise UsageError(f"There is no rank {quoted(rank)}: this checkpoint has {known}.")

    def index_for(self, key: str, rank: int | None) -> Index:
        """Where ranks disagree on a key's shape, only the chosen rank's own metadata has it."""
        self.require_holder(key, rank)
        if key not in self.index.conflicts:
            return self.index
        source = self.index.dialect.rank_metadata(rank)
        if source is None or source not in self.index.metadata_files:
            raise conflict_error(self.index, key)
        if source not in self._rank_indexes:
            part = self.index.dialect.read_part(self.store, self.index, source)
            self._rank_indexes[source] = part or self.index
        return self._rank_indexes[source]

    @cached_property
    def _rank_indexes(self) -> dict[str, Index]:
        return {}


@dataclass(frozen=True)
class Origin:
    """A key of a checkpoint, as `state_dict(lazy=True, rank=)` gave it."""

    reader: Reader
    key: str
    rank: int | None

    @property
    def entry(self) -> TensorEntry:
        return self.reader.index_for(self.key, self.rank).tensors[self.key]

    @cached_property
    def source(self) -> Source:
        return self.reader.source(self.key, rank=self.rank)


def read_tensors(
    sources: Mapping[str, Source], verify: bool = True, verified: VerifiedItems | None = None
) -> dict[str, torch.Tensor]:
    what = quoted(next(iter(sources))) if len(sources) == 1 else f"Reading {len(sources):,} keys"
    require_room(sum(source.nbytes for source in sources.values()), what)
    arrays = {key: empty_raw(s.shape, s.dtype, quoted(key)) for key, s in sources.items()}
    fill([(source, arrays[key]) for key, source in sources.items()], verify, verified)
    return {key: as_tensor(arrays[key], source.dtype) for key, source in sources.items()}


def read_objects(
    objects: Mapping[str, StoredObject], get: Callable[[StoredObject, Reading], Any]
) -> dict[str, Any]:
    """What `get` makes of each object. The first fault raises."""
    units = [Unit([stored], key) for key, stored in objects.items()]
    total = sum(unit.nbytes for unit in units)
    with scan(lambda unit, reading: get(unit.inputs[0], reading), units, "Reading", total) as found:
        return {unit.detail: answered(answer) for unit, answer in found}


def _raw(stored: StoredObject, reading: Reading) -> bytes:
    return whole_bytes(stored.unverified_bytes(reading))


def side_value(stored: StoredObject, reading: Reading) -> Any:
    return decode_side_file(stored.unverified_bytes(reading))


class StoredTensor:
    """A tensor that `ckpt[key]` gives. Index it to read just that part; `[...]` reads all.

        ckpt["model.embed.weight"][10:20, ::2]

    It takes integers, slices with a positive step, `...` and None. The first slice that touches a
    shard streams through all of that shard, to verify it. `Checkpoint.get_slice` can skip that.
    """

    def __init__(self, reader: Reader, key: str, verify: bool = True) -> None:
        self._reader = reader
        self._verify = verify
        self._entry = reader.index.tensor(key)

    @property
    def key(self) -> str:
        """The tensor's flat key."""
        return self._entry.key

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole tensor's shape."""
        return self._entry.shape

    @property
    def ndim(self) -> int:
        """Its number of dimensions."""
        return len(self._entry.shape)

    @property
    def dtype(self) -> str:
        """The stored dtype's name, such as `bfloat16`."""
        return self._entry.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._reader.slice(self.key, index, self._verify)

    def __repr__(self) -> str:
        shards = counted(len(self._entry.chunks), "shard")
        return (
            f"<stored tensor {quoted(self.key)}: {printable(self.dtype)} "
            f"{shape_text(self.shape)} in {shards}; index it to read>"
        )
