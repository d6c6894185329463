"""From a checkpoint to a lazy state dict, and from any state dict to a checkpoint's reader."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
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
_decoded: WeakKeyDictionary[Reader, dict[bytes, dict[str, int | None]]] = WeakKeyDictionary()
# Lazy tensors keep their checkpoint alive. Placeholders cannot, and need its bytes as well.
_with_placeholders: deque[Reader] = deque(maxlen=8)


def lazy_values(reader: Reader, keys: Sequence[str], rank: int | None) -> dict[str, Any]:
    objects = reader.read(reader.objects_among(keys, rank), rank)
    known = _decoded.setdefault(reader, {})
    for key, value in objects.items():
        digest, placeholders = likeness(value)
        known.setdefault(digest, {})[key] = rank
        if placeholders and reader not in _with_placeholders:
            _with_placeholders.append(reader)
    origins = [Origin(reader, key, rank) for key in keys if key not in objects]
    memories = stored_memories(reader.index, origins)
    values = objects | {one.key: LazyTensor.stored(one, memories[one.key]) for one in origins}
    return {key: values[key] for key in keys}


@dataclass(frozen=True, eq=False)
class StateReader(Reader):
    """The index is that of the checkpoint that a DCP export would write. The store has its objects.

    A tensor is its origin as long as it is untouched, so that it costs nothing until it is read.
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
        """Those of its sources, so that an export tells that it leaves them behind."""
        readers = {o.reader: None for origins in self.made_from.values() for o in origins}
        return {name: reader for reader in reversed(readers) for name in reader.side_files()}


class _PlacedBoxes(NamedTuple):
    boxes: Boxes
    ranks: Ints


def read_state(given: Mapping[Any, Any]) -> StateReader:
    with optimizers_untouched(given):
        state = call_statefuls(given)
    lazy = (leaf.value for leaf in leaves(state) if isinstance(leaf.value, LazyTensor))
    readers = list(dict.fromkeys(origin.reader for one in lazy for origin in origins_of(one)))

    def was_one_object(leaf: Leaf) -> bool:
        # Older releases of torch, and some planners, store a dict as one object.
        return any(leaf.key in reader.index.objects for reader in readers) and not any(
            isinstance(inner.value, LazyTensor) for inner in leaves({"": leaf.value})
        )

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
    label = f"<edit of {some([r.store.label for r in readers], 2)}>" if readers else "<state dict>"
    label = label.replace("'", "")
    store, index = _as_exported(found, holdings, stored, untouched, world_size, label)
    made_from = {key: _stored(origins_of(tensor)) for key, tensor in tensors.items()}
    made_from |= {key: _stored([origin]) for key, origin in untouched.items()}
    sources = {key: _tensor(key, tensor) for key, tensor in tensors.items()}
    return StateReader(store, index, sources, made_from, holdings)


def _stored(origins: Sequence[Origin]) -> Sequence[Origin]:
    """In an edit of an edit, what is checked is what that one was made from."""
    found: list[Origin] = []
    for origin in origins:
        inner = origin.reader.origins()
        found += [origin] if inner is None else inner.get(origin.key, ())
    return found


def _tensor(key: str, tensor: torch.Tensor) -> Source | Origin:
    if isinstance(tensor, LazyTensor):
        return origins_of(tensor)[0] if is_untouched(tensor) else source_of(tensor)
    shape, local = global_shape(tensor), local_part(key, tensor)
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
    """The origins of those that are untouched, and what is to be stored for each object."""
    untouched, stored = {}, {}
    for key, value in objects.items():
        try:
            digest, placeholders = likeness(value)
            # A placeholder can only be from a checkpoint, though none of its tensors may be here.
            candidates = [*readers, *_decoded] if placeholders else readers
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
    for reader in readers:
        ranks = _decoded.get(reader, {}).get(digest)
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
    files = [f"__{rank}_0.distcp" for rank in range(world_size)]
    builder, ends = IndexBuilder(files), np.zeros(world_size, np.int64)
    contents: list[list[bytes]] = [[] for _ in files]
    for leaf in found:
        is_tensor = leaf.key not in objects
        kind = (global_shape(leaf.value), dtype_name(leaf.value.dtype)) if is_tensor else None
        builder.declare(leaf.key, kind, label)
    for key, data in objects.items():
        rank = min(_writer(untouched[key]), world_size - 1) if key in untouched else 0
        builder.add(key, NO_BOX, files[rank], ends.item(rank), len(data), builder.transforms[()])
        contents[rank].append(data)
        ends[rank] += len(data)
    raw, layouts = builder.transforms[(RAW,)], _RecordedLayouts()
    live = holdings.entries if is_distributed(holdings) else {}
    for leaf in (leaf for leaf in found if leaf.key not in objects):
        if leaf.key in live:
            boxes, ranks = held_chunks(live[leaf.key], leaf.value, holdings.rank, ends)
            layouts.take(leaf.key, live[leaf.key])
        else:
            model = _same_shaped_origin(leaf.value)
            boxes, ranks = _as_stored(model) if model else _new_sharding(leaf.value, ends)
            layouts.copy(leaf.key, model)
        lengths = boxes.numel * item_size(dtype_name(leaf.value.dtype))
        for box, rank, length in zip(boxes, ranks.tolist(), lengths.tolist(), strict=True):
            builder.add(leaf.key, box, files[rank], ends.item(rank), length, raw)
            ends[rank] += length
    sizes = dict(zip(files, ends.tolist(), strict=True))
    store = MemoryStore(dict(zip(files, map(b"".join, contents), strict=True)), label, sizes)
    paths = {leaf.key: leaf.stored_path for leaf in found}
    facts = {"dialect": STATE_DICT, "metadata_files": (), "recorded": layouts.text()}
    return store, builder.build(
        store.list().files, paths=paths, remarks=remarks_on(holdings), **facts
    )


def _writer(origin: Origin) -> int:
    return origin.reader.object(origin.key, origin.rank).copies[0].stored.item.rank or 0


def _same_shaped_origin(tensor: torch.Tensor) -> Origin | None:
    """The first whose boxes can be this tensor's. A hole is kept only if nothing was changed."""
    alike = (origin for origin in origins_of(tensor) if origin.entry.shape == tensor.shape)
    if is_untouched(tensor):
        return next(alike)
    return next((one for one in alike if not isinstance(stored_part(one), UnreadableSource)), None)


def _as_stored(origin: Origin) -> _PlacedBoxes:
    index = origin.reader.index_for(origin.key, origin.rank)
    entry = index.tensors[origin.key]
    once = entry.chunks.distinct()
    return _PlacedBoxes(entry.chunks[once], np.maximum(index.rank[entry.rows][once], 0))


def _new_sharding(tensor: torch.Tensor, load: Ints) -> _PlacedBoxes:
    """By rows over all ranks, as FSDP would; or whole, on the rank that has the least."""
    shape, world_size = tuple(tensor.size()), len(load)
    is_large = np.prod(shape) * tensor.dtype.itemsize >= _WORTH_SHARDING_BYTES
    was_sharded = any(len(_as_stored(origin).boxes) > 1 for origin in origins_of(tensor)[:8])
    if not shape or shape[0] < world_size or not (is_large or was_sharded):
        return _PlacedBoxes(Boxes.whole(shape), np.array([load.argmin()]))
    boxes = shard_boxes(shape, (world_size,), ("Shard(0)",))
    return _PlacedBoxes(boxes[boxes.distinct()], boxes.distinct())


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
