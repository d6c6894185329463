"""Turns a checkpoint into a lazy state dict, and any state dict into a checkpoint's reader.

`ckpt.state_dict(lazy=True)` calls `lazy_values`. `di.open(state)` calls `read_state`, which gives
the state dict the index that a DCP export of it would have, so that every feature works on it.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from dcp_inspect.errors import UNREADABLE, CheckpointError, UnsupportedError, UsageError
from dcp_inspect.formats import recorded
from dcp_inspect.formats.dialect import Dialect
from dcp_inspect.formats.dtypes import dtype_name, item_size
from dcp_inspect.formats.index import RAW, Index
from dcp_inspect.formats.index_builder import NO_BOX, IndexBuilder
from dcp_inspect.formats.names import data_file
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.holdings.leaves import Leaf, leaves
from dcp_inspect.holdings.pieces import global_shape, local_part
from dcp_inspect.holdings.record import Holding, Holdings
from dcp_inspect.holdings.statefuls import call_statefuls
from dcp_inspect.holdings.untouched import optimizers_untouched
from dcp_inspect.holdings.walk import holdings_of
from dcp_inspect.storage.memory import MemoryStore
from dcp_inspect.values.in_memory.distributed import (
    has_boxes_everywhere,
    held_chunks,
    is_distributed,
    remarks_on,
)
from dcp_inspect.values.in_memory.objects import likeness, serialized
from dcp_inspect.values.in_memory.tensors import source_of_values
from dcp_inspect.values.lazy.tensor import LazyTensor, is_untouched, origins_of, source_of
from dcp_inspect.values.lazy.ties import stored_memories
from dcp_inspect.values.lazy.unreadable import UnreadableSource, readable, stored_part
from dcp_inspect.values.objects import whole_bytes
from dcp_inspect.values.reader import Origin, Provenance, Reader, read_objects
from dcp_inspect.values.source import Source
from dcp_inspect.wording import printable, quoted, some

STATE_DICT = Dialect("state dict")

_WORTH_SHARDING_BYTES = 2**20
# For each checkpoint that gave a lazy state dict: by digest, the keys and ranks of its objects.
# An object that comes back with one of these digests is unchanged, and is copied as it is stored.
_decoded_objects: WeakKeyDictionary[Reader, dict[bytes, dict[str, int | None]]] = (
    WeakKeyDictionary()
)
# An object with placeholders can only be written from its stored bytes. Unlike a lazy tensor, it
# does not keep its checkpoint alive, so the last few such checkpoints are kept here.
_with_placeholders: deque[Reader] = deque(maxlen=8)


def lazy_values(reader: Reader, keys: Sequence[str], rank: int | None) -> dict[str, Any]:
    """The values of these keys: a `LazyTensor` for each tensor, and the objects as read."""
    objects = reader.read(reader.objects_among(keys, rank), rank)
    known = _decoded_objects.setdefault(reader, {})
    for key, value in objects.items():
        digest, placeholders = likeness(value)
        known.setdefault(digest, {})[key] = rank
        if placeholders and reader not in _with_placeholders:
            _with_placeholders.append(reader)
    origins = [Origin(reader, key, rank) for key in keys if key not in objects]
    memories = stored_memories(reader.index, origins)
    values = dict(objects)
    for origin in origins:
        values[origin.key] = LazyTensor.stored(origin, memories[origin.key])
    return {key: values[key] for key in keys}


@dataclass(frozen=True, eq=False)
class StateReader(Reader):
    """Reads a state dict as if it were a checkpoint.

    Its index is that of the checkpoint that a DCP export would write, and its store holds the
    objects. An unchanged lazy tensor is kept as its `Origin`, so that it costs nothing until it is
    read.
    """

    tensors: Mapping[str, Source | Origin]
    made_from: Mapping[str, Sequence[Origin]]
    holdings: Holdings  # of all but the lazy tensors

    @property
    def provenance(self) -> Provenance:
        return "edited" if any(self.made_from.values()) else "in memory"

    def ties(self) -> Sequence[Sequence[str]] | None:
        return self.holdings.ties if self.provenance == "in memory" else None

    def source(
        self, key: str, selection: Selection | None = None, rank: int | None = None
    ) -> Source:
        self.require_holder(key, rank)
        tensor = self.tensors[self.index.tensor(key).key]
        if isinstance(tensor, Origin):
            return tensor.reader.source(tensor.key, selection, tensor.rank)
        return readable(tensor if selection is None else tensor.sliced(selection))

    def shards(self, key: str) -> Sequence[Source]:
        tensor = self.index.tensor(key)
        try:
            return list(self.source(key).split(tensor.chunks))
        except UNREADABLE as error:
            return [UnreadableSource(sizes, tensor.dtype, error) for _, sizes in tensor.chunks]

    def origins(self) -> Mapping[str, Sequence[Origin]]:
        return self.made_from

    def side_files(self) -> tuple[str, ...]:
        return tuple(sorted(self._side_file_holders))

    def side_file(self, name: str, raw: bool) -> Any:
        return self._side_file_holders[name].side_file(name, raw)

    @cached_property
    def _side_file_holders(self) -> dict[str, Reader]:
        """The side files of the checkpoints that it was made from, each with the first that has it.

        An export needs them, to say that it leaves them behind.
        """
        holders: dict[str, Reader] = {}
        for reader in _readers_of(chain.from_iterable(self.made_from.values())):
            for name in reader.side_files():
                holders.setdefault(name, reader)
        return holders


class _PlacedBoxes(NamedTuple):
    boxes: Boxes
    ranks: Ints


def read_state(given: Mapping[Any, Any]) -> StateReader:
    with optimizers_untouched(given):
        state = call_statefuls(given)
    lazy_origins: list[Origin] = []
    for leaf in leaves(state):
        if isinstance(leaf.value, LazyTensor):
            lazy_origins += origins_of(leaf.value)
    readers = _readers_of(lazy_origins)

    def was_one_object(leaf: Leaf) -> bool:
        # Older releases of torch, and some planners, store a dict as one object.
        if not any(leaf.key in reader.index.objects for reader in readers):
            return False
        return not any(isinstance(inner.value, LazyTensor) for inner in leaves({"": leaf.value}))

    found = list(leaves(state, was_one_object))
    counts = Counter(leaf.key for leaf in found)
    twice = [key for key, count in counts.items() if count > 1]
    if twice:
        raise UsageError(f"The state dict has two values for {some(twice)}, once it is flattened.")
    tensors = {leaf.key: leaf.value for leaf in found if isinstance(leaf.value, torch.Tensor)}
    objects = {leaf.key: leaf.value for leaf in found if leaf.key not in tensors}
    untouched, stored = _object_bytes(objects, readers)
    world_size = max((reader.index.world_size or 1 for reader in readers), default=1)
    not_lazy = [leaf for leaf in found if not isinstance(leaf.value, LazyTensor)]
    holdings = holdings_of(given, state, not_lazy)
    if is_distributed(holdings):
        world_size = max(world_size, holdings.world_size or 1)
    label = "<state dict>"
    if readers:
        sources_text = some([reader.store.label for reader in readers], 2).replace("'", "")
        label = f"<edit of {sources_text}>"
    store, index = _as_exported(found, holdings, stored, untouched, world_size, label)
    made_from = {key: _in_files(origins_of(tensor)) for key, tensor in tensors.items()}
    made_from |= {key: _in_files([origin]) for key, origin in untouched.items()}
    sources = {key: _source_or_origin(key, tensor) for key, tensor in tensors.items()}
    return StateReader(store, index, sources, made_from, holdings)


def _readers_of(origins: Iterable[Origin]) -> list[Reader]:
    return list(dict.fromkeys(origin.reader for origin in origins))


def _in_files(origins: Sequence[Origin]) -> Sequence[Origin]:
    """The origins in real checkpoints. In an edit of an edit, those are the first edit's."""
    found: list[Origin] = []
    for origin in origins:
        inner = origin.reader.origins()
        if inner is None:
            found.append(origin)
        else:
            found += inner.get(origin.key, ())
    return found


def _source_or_origin(key: str, tensor: torch.Tensor) -> Source | Origin:
    if isinstance(tensor, LazyTensor):
        return origins_of(tensor)[0] if is_untouched(tensor) else source_of(tensor)
    shape = global_shape(tensor)
    local = local_part(key, tensor)
    whole = [piece.tensor for piece in local.pieces if piece.box[1] == shape]
    try:
        if local.kind != "plain" and not whole and all(shape):
            raise UnsupportedError(
                f"{quoted(key)} is {printable(local.form)}, so this process does not hold its "
                "values. Gather it first, with full_tensor() or full_state_dict=True."
            )
        plain = tensor if all(shape) else torch.empty(shape, dtype=tensor.dtype)
        return source_of_values(whole[0] if whole else plain, quoted(key))
    except UnsupportedError as error:
        return UnreadableSource(shape, dtype_name(tensor.dtype), error)


def _object_bytes(
    objects: Mapping[str, Any], readers: Sequence[Reader]
) -> tuple[dict[str, Origin], dict[str, bytes]]:
    """The origins of the objects that are unchanged, and the bytes to store for every object."""
    untouched, stored = {}, {}
    for key, value in objects.items():
        try:
            digest, placeholders = likeness(value)
            # A placeholder can only be from a checkpoint, though none of its tensors may be here.
            candidates = [*readers, *_decoded_objects] if placeholders else readers
            origin = _same_object(key, digest, candidates)
            if origin:
                untouched[key] = origin
            elif not placeholders:
                stored[key] = serialized(value).getvalue()
        except Exception as error:  # pickling runs the value's own code
            raise UsageError(f"{quoted(key)} cannot be pickled: {printable(error, 300)}") from error
        if key not in untouched and key not in stored:
            raise UsageError(
                f"{quoted(key)} holds placeholders for {some(placeholders, 3)}, which can only be "
                "written as they were stored. Leave it as state_dict(lazy=True) gave it, or drop "
                "it, or replace it with real values."
            )
    originals = {key: o.reader.object(o.key, o.rank) for key, o in untouched.items()}
    stored |= read_objects(originals, lambda one, reading: whole_bytes(one.verified_bytes(reading)))
    return untouched, stored


def _same_object(key: str, digest: bytes, readers: Sequence[Reader]) -> Origin | None:
    """The stored object with this digest, under the same key if there is one."""
    for reader in readers:
        ranks = _decoded_objects.get(reader, {}).get(digest)
        if ranks:
            name = key if key in ranks else next(iter(ranks))
            return Origin(reader, name, ranks[name])
    return None


def _as_exported(
    found: Sequence[Leaf],
    holdings: Holdings,
    objects: Mapping[str, bytes],
    untouched: Mapping[str, Origin],
    world_size: int,
    label: str,
) -> tuple[MemoryStore, Index]:
    """The files and the index of a DCP export. Only the objects have bytes in those files."""
    files = [data_file(rank, 0) for rank in range(world_size)]
    builder = IndexBuilder(files)
    file_sizes = np.zeros(world_size, np.int64)
    contents: list[list[bytes]] = [[] for _ in files]
    tensors = []
    for leaf in found:
        if leaf.key in objects:
            builder.declare(leaf.key, None, label)
        else:
            builder.declare(
                leaf.key, (global_shape(leaf.value), dtype_name(leaf.value.dtype)), label
            )
            tensors.append(leaf)

    for key, data in objects.items():
        rank = min(_writing_rank(untouched[key]), world_size - 1) if key in untouched else 0
        builder.add(
            key, NO_BOX, files[rank], file_sizes.item(rank), len(data), builder.transforms[()]
        )
        contents[rank].append(data)
        file_sizes[rank] += len(data)

    raw = builder.transforms[(RAW,)]
    layouts = _RecordedLayouts()
    live = holdings.entries if is_distributed(holdings) else {}
    for leaf in tensors:
        if leaf.key in live:
            boxes, ranks = held_chunks(live[leaf.key], leaf.value, holdings.rank, file_sizes)
            layouts.take(leaf.key, live[leaf.key])
        else:
            origin = _same_shaped_origin(leaf.value)
            boxes, ranks = _as_stored(origin) if origin else _new_sharding(leaf.value, file_sizes)
            layouts.copy(leaf.key, origin)
        lengths = boxes.numel * item_size(dtype_name(leaf.value.dtype))
        for box, rank, length in zip(boxes, ranks.tolist(), lengths.tolist(), strict=True):
            builder.add(leaf.key, box, files[rank], file_sizes.item(rank), length, raw)
            file_sizes[rank] += length
    sizes = dict(zip(files, file_sizes.tolist(), strict=True))
    store = MemoryStore(dict(zip(files, map(b"".join, contents), strict=True)), label, sizes)
    paths = {leaf.key: leaf.stored_path for leaf in found}
    facts = {"dialect": STATE_DICT, "metadata_files": (), "recorded": layouts.text()}
    return store, builder.build(
        store.list().files, paths=paths, remarks=remarks_on(holdings), **facts
    )


def _writing_rank(origin: Origin) -> int:
    return origin.reader.object(origin.key, origin.rank).copies[0].stored.item.rank or 0


def _same_shaped_origin(tensor: torch.Tensor) -> Origin | None:
    """The stored tensor whose chunks this one can keep: its first origin of the same shape.

    An origin that cannot be read, as for a gap, counts only if the tensor is unchanged.
    """
    for origin in origins_of(tensor):
        if origin.entry.shape != tensor.shape:
            continue
        if is_untouched(tensor) or not isinstance(stored_part(origin), UnreadableSource):
            return origin
    return None


def _as_stored(origin: Origin) -> _PlacedBoxes:
    index = origin.reader.index_for(origin.key, origin.rank)
    entry = index.tensors[origin.key]
    once = entry.chunks.distinct()
    return _PlacedBoxes(entry.chunks[once], np.maximum(index.rank[entry.rows][once], 0))


def _new_sharding(tensor: torch.Tensor, rank_bytes: Ints) -> _PlacedBoxes:
    """Shard by rows over all ranks, as FSDP would. A small tensor goes to the emptiest rank."""
    shape, world_size = tuple(tensor.size()), len(rank_bytes)
    is_large = np.prod(shape) * tensor.dtype.itemsize >= _WORTH_SHARDING_BYTES
    was_sharded = any(len(_as_stored(origin).boxes) > 1 for origin in origins_of(tensor)[:8])
    if not shape or shape[0] < world_size or not (is_large or was_sharded):
        return _PlacedBoxes(Boxes.whole(shape), np.array([rank_bytes.argmin()]))
    boxes = shard_boxes(shape, (world_size,), ("Shard(0)",))
    ranks = boxes.distinct()  # of several empty shards, only the first is stored
    return _PlacedBoxes(boxes[ranks], ranks)


class _RecordedLayouts:
    """A live DTensor's own layout, or what a save recorded of a tensor that is sharded like it."""

    def __init__(self) -> None:
        self._of_reader: dict[Reader, Mapping[str, Sequence[recorded.RecordedLayout]]] = {}
        self._copied: dict[str, Sequence[recorded.RecordedLayout]] = {}

    def copy(self, key: str, origin: Origin | None) -> None:
        if origin is None or not origin.reader.index.recorded:
            return
        if origin.reader not in self._of_reader:
            self._of_reader[origin.reader] = {}
            with suppress(CheckpointError):  # they only describe the chunks
                self._of_reader[origin.reader] = recorded.decode(origin.reader.index.recorded)
        layouts = self._of_reader[origin.reader].get(origin.key)
        if layouts:
            self._copied[key] = layouts

    def take(self, key: str, holding: Holding) -> None:
        if holding.layout is not None and has_boxes_everywhere(holding):
            self._copied[key] = [holding.layout]

    def text(self) -> str | None:
        return recorded.encode(self._copied) if self._copied else None
