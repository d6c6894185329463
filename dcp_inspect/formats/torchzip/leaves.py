"""Finds the tensors and objects in a `torch.save` file, by nested path, and where their bytes are.

`Collector` gives a dialect one `Flattener` for each file.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index import Container, Embedded, Storage, Unreadable
from dcp_inspect.formats.index_builder import NO_BOX, Kind, Malformed
from dcp_inspect.formats.pickle.placeholder import Placeholder, bounded_repr
from dcp_inspect.formats.pickle.repickle import Repickler
from dcp_inspect.formats.torchzip.saved_file import SavedFile
from dcp_inspect.formats.torchzip.sharded import Sharding, Shardings
from dcp_inspect.formats.torchzip.tensor_spec import (
    TensorSpec,
    is_row_major,
    refusal,
    tensor_spec,
    wrapper,
)
from dcp_inspect.geometry.boxes import Box, boxes_of_range
from dcp_inspect.keys.selecting import IntegerKey, KeyPath
from dcp_inspect.wording import byte_size, shape_text

# What work counts for against a file's budget. See `Flattener._spend`.
_COST_OF_A_KEY = 256
_COST_OF_A_BYTE = 16


class Piece(NamedTuple):
    """The bytes of one chunk or object."""

    file: str
    start: int
    length: int
    inside: Container

    def as_boxes(
        self, shape: tuple[int, ...], first: int, count: int, width: int
    ) -> list[tuple[Box, Piece]]:
        """Cut a piece of a flat buffer into boxes of a tensor, each with its own bytes.

        The piece begins with `count` row-major elements of the tensor, from the element `first`
        on. Each is `width` bytes wide.
        """
        parts = []
        start = self.start
        for box in boxes_of_range(shape, first, first + count):
            length = prod(box[1]) * width
            parts.append((box, Piece(self.file, start, length, self.inside)))
            if type(self.inside) is Storage:  # other pieces have no bytes of their own
                start += length
        return parts

    @property
    def claim(self) -> object:
        """Equal for pieces that were written with equal bytes. None if that cannot be told."""
        inside = self.inside
        if type(inside) is Storage and inside.crc is not None:
            return inside._replace(start=inside.start - self.start)
        if type(inside) is Embedded:
            return inside.data, [storage._replace(start=0) for storage in inside.storages]
        return None


class SavedLeaf(NamedTuple):
    """What one file holds of a tensor or an object."""

    kind: Kind
    parts: Sequence[tuple[Box, Piece]]
    sharding: Sharding | None = None

    @property
    def piece(self) -> Piece:
        """The first piece, which is the only one unless the leaf is sharded."""
        return self.parts[0][1]


Leaves = dict[KeyPath, SavedLeaf]


def whole_box(kind: Kind) -> Box:
    return NO_BOX if kind is None else ((0,) * len(kind[0]), kind[0])


class Flattener:
    """Flattens as DCP does: dicts, and lists that hold dicts or tensors. The rest are objects."""

    def __init__(self, saved: SavedFile, rank: int | None = None) -> None:
        self.saved = saved
        self._shardings = Shardings(rank, self._spend)
        self._limit = self._budget = max(limits.EXPANDED_BYTES, 64 * saved.pickle.length)
        self._objects: dict[int, tuple[Any, SavedLeaf]] = {}

    def of_root(self, prefix: KeyPath = ()) -> Leaves:
        """All leaves of the file. A root that is no dict gets the key "value", or numbers."""
        root = self.saved.root
        if type(root) in (list, tuple) and self._has_branches(list(root), 0):
            root = {str(position): value for position, value in enumerate(root)}
        is_mapping = items_of(root) is not None
        return self.leaves(root if is_mapping or prefix else {"value": root}, prefix)

    def leaves(self, value: Any, path: KeyPath) -> Leaves:
        found: Leaves = {}
        pending = [(path, value)]
        while pending:
            path, value = pending.pop()
            self._spend(_COST_OF_A_KEY + sum(len(str(part)) for part in path), len(path))
            items = items_of(value)
            # Children are pushed in reverse, so that they are popped in saved order.
            if items or not path:
                for key, child in reversed(_named(items or {}).items()):
                    pending.append(((*path, key), child))
            elif type(value) is list and self._has_branches(value, len(path)):
                pending += [((*path, at), value[at]) for at in reversed(range(len(value)))]
            else:
                found[path] = self.tensor(value) or self.object(value)
        return found

    def tensor(self, value: Any) -> SavedLeaf | None:
        """None if the value is no tensor. One that cannot be read has a piece that says why."""
        spec = tensor_spec(value)
        if spec:
            kind = spec.shape, spec.dtype
            return SavedLeaf(kind, [(whole_box(kind), self._piece(spec))])
        wrapped = wrapper(value)
        if wrapped is None:
            return None
        kind = wrapped.shape, wrapped.dtype
        try:
            found = self._shardings.read(wrapped)
            if found is None:
                raise UnsupportedError(refusal(value))
            shards, sharding = found
            parts = [(box, self._shard(local, box, wrapped.dtype)) for box, local in shards]
            return SavedLeaf(kind, parts, sharding)
        except UnsupportedError as error:
            return SavedLeaf(kind, [(whole_box(kind), self.in_pickle(Unreadable(str(error))))])

    def object(self, value: Any) -> SavedLeaf:
        if id(value) not in self._objects:
            self._objects[id(value)] = value, SavedLeaf(None, [(NO_BOX, self._embedded(value))])
        return self._objects[id(value)][1]

    def in_pickle(self, inside: Embedded | Unreadable) -> Piece:
        """A piece for what has no bytes of its own. It is placed at the start of the pickle."""
        start, length, _ = self.saved.pickle
        size = len(inside.data) if type(inside) is Embedded else 0
        return Piece(self.saved.name, start, min(size, length), inside)

    def _embedded(self, value: Any) -> Piece:
        try:
            pickled = Repickler(value, lambda length: self._spend(_COST_OF_A_BYTE * length))
        except (UnsupportedError, RecursionError) as error:
            reason = str(error) if type(error) is UnsupportedError else "it is nested too deeply"
            self._spend(self.saved.pickle.length)
            return self.in_pickle(Unreadable(reason))
        storages = []
        for storage in map(self.saved.storage, pickled.storages):
            if isinstance(storage, Unreadable):
                return Piece(self.saved.name, self.saved.size, 1, storage)
            storages.append(storage)
        return self.in_pickle(Embedded(pickled.data, tuple(storages)))

    def _piece(self, spec: TensorSpec) -> Piece:
        first = spec.storage_offset * dtypes.item_size(spec.dtype) if spec.reach else 0
        saved = self.saved
        storage = saved.storage(spec.storage)
        if not spec.reach:
            return self.in_pickle(Embedded(b""))
        if isinstance(storage, Unreadable):
            return Piece(saved.name, saved.size, spec.reach - first, storage)
        if spec.reach > storage.length:
            raise Malformed("a tensor needs more bytes than its storage has")
        strides = None if is_row_major(spec.shape, spec.strides) else spec.strides
        view = storage._replace(strides=strides, conjugate=spec.conjugate, negative=spec.negative)
        return Piece(saved.name, storage.start + first, spec.reach - first, view)

    def _shard(self, local: Any, box: Box, dtype: str) -> Piece:
        spec = tensor_spec(local)
        if spec is None:
            raise UnsupportedError(refusal(local))
        if spec.dtype != dtype or (spec.shape != box[1] and (spec.reach or prod(box[1]))):
            raise UnsupportedError(
                f"its local tensor is {spec.dtype} {shape_text(spec.shape)}, where its placements "
                f"give {dtype} {shape_text(box[1])}"
            )
        return self._piece(spec)

    def _has_branches(self, values: list[Any], depth: int) -> bool:
        self._spend(len(values), depth)
        for value in values:
            if type(value) is list:
                if self._has_branches(value, depth + 1):
                    return True
            elif type(value) in (dict, Placeholder) and _is_branch(value):
                return True
        return False

    def _spend(self, cost: int, depth: int = 0) -> None:
        """Count work against the file's budget, and raise when that is used up.

        A small pickle can refer to one large part any number of times, so its size alone is no
        limit.
        """
        self._budget -= cost
        if depth > limits.NESTING:
            raise UnsupportedError(f"it is nested past the limit of {limits.NESTING} levels")
        if self._budget < 0:
            raise UnsupportedError(f"its pickle expands past the limit of {byte_size(self._limit)}")


def _is_branch(value: Any) -> bool:
    """Whether it is a dict or a tensor, which makes DCP flatten the list around it."""
    return items_of(value) is not None or bool(tensor_spec(value) or wrapper(value))


def items_of(value: Any) -> dict[Any, Any] | None:
    """The items of a dict, or of a subclass such as OrderedDict. None for anything else."""
    if type(value) is Placeholder:
        is_empty = value.class_name == "collections.OrderedDict" and value.call_args == ()
        value = {} if is_empty and value.contents is None else value.contents
    return value if type(value) is dict else None


def _named(items: dict[Any, Any]) -> dict[str, Any]:
    """The same items, under keys that are distinct texts."""
    named: dict[str, Any] = {}
    for key, value in items.items():
        if type(key) is str:
            name = key
        elif type(key) is int:
            name = IntegerKey(key)
        else:
            name = bounded_repr(key, 200)
        named[unused_name(name, named)] = value
    return named


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name
