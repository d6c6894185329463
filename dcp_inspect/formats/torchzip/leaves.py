"""The tensors and objects in `torch.save` files, by nested path, and the index that they fill."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import dtypes, recorded
from dcp_inspect.formats.index import RAW, Container, Dialect, Embedded, Index, Storage, Unreadable
from dcp_inspect.formats.index_builder import IndexBuilder, Kind, Malformed, Pool
from dcp_inspect.formats.pickle.placeholder import Placeholder, bounded_repr
from dcp_inspect.formats.pickle.repickle import Repickler
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.formats.torchzip.saved_file import SavedFile, read_saved, whole_file
from dcp_inspect.formats.torchzip.sharded import Sharding, Shardings
from dcp_inspect.formats.torchzip.tensor_spec import (
    TensorSpec,
    is_row_major,
    refusal,
    tensor_spec,
    wrapper,
)
from dcp_inspect.geometry.boxes import Box, run_boxes
from dcp_inspect.keys.selecting import IntegerKey, KeyPath
from dcp_inspect.progress import progress
from dcp_inspect.storage.store import FileInfo, Store, with_subfolders
from dcp_inspect.tasks import REQUESTS_AT_ONCE
from dcp_inspect.wording import byte_size, counted, shape_text

T = TypeVar("T")
NO_BOX: Box = ((), ())
_COST_OF_A_KEY = 256


class Piece(NamedTuple):
    """The bytes of one chunk or object."""

    file: str
    start: int
    length: int
    inside: Container

    def as_boxes(
        self, shape: tuple[int, ...], first: int, count: int, width: int
    ) -> list[tuple[Box, Piece]]:
        """Where it begins with `count` row-major elements of a tensor, from the element `first`."""
        parts, start = [], self.start
        for box in run_boxes(shape, first, first + count):
            parts.append((box, Piece(self.file, start, prod(box[1]) * width, self.inside)))
            start += parts[-1][1].length if type(self.inside) is Storage else 0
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
        """Of one that is not sharded."""
        return self.parts[0][1]


Leaves = dict[KeyPath, SavedLeaf]


def whole_box(kind: Kind) -> Box:
    return NO_BOX if kind is None else ((0,) * len(kind[0]), kind[0])


class Flattener:
    """Flattens as DCP does: dicts, and lists that hold dicts or tensors. The rest are objects."""

    def __init__(self, saved: SavedFile, rank: int | None = None) -> None:
        self.saved = saved
        self._shardings = Shardings(rank)
        self._limit = self._room = max(limits.EXPANDED_BYTES, 64 * saved.pickle.length)
        self._objects: dict[int, tuple[Any, SavedLeaf]] = {}

    def of_root(self, prefix: KeyPath = ()) -> Leaves:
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
            if (items := items_of(value)) or not path:
                pending += [((*path, key), v) for key, v in reversed(_named(items or {}).items())]
            elif type(value) is list and self._has_branches(value, len(path)):
                pending += [((*path, at), value[at]) for at in reversed(range(len(value)))]
            else:
                found[path] = self.tensor(value) or self.object(value)
        return found

    def tensor(self, value: Any) -> SavedLeaf | None:
        if spec := tensor_spec(value):
            kind = spec.shape, spec.dtype
            return SavedLeaf(kind, [(whole_box(kind), self._piece(spec))])
        if (wrapped := wrapper(value)) is None:
            return None
        kind = wrapped.shape, wrapped.dtype
        try:
            if (found := self._shardings.read(wrapped)) is None:
                raise UnsupportedError(refusal(value))
            self._spend(len(found[1].ranks) // 8, 0)
            parts = [(box, self._shard(local, box, wrapped.dtype)) for box, local in found[0]]
            return SavedLeaf(kind, parts, found[1])
        except UnsupportedError as error:
            return SavedLeaf(kind, [(whole_box(kind), self.in_pickle(Unreadable(str(error))))])

    def object(self, value: Any) -> SavedLeaf:
        if id(value) not in self._objects:
            self._objects[id(value)] = value, SavedLeaf(None, [(NO_BOX, self._embedded(value))])
        return self._objects[id(value)][1]

    def in_pickle(self, inside: Embedded | Unreadable) -> Piece:
        """It has no bytes of its own, so it stands at the start of the file's pickle."""
        start, length, _ = self.saved.pickle
        size = len(inside.data) if type(inside) is Embedded else 0
        return Piece(self.saved.name, start, min(size, length), inside)

    def _embedded(self, value: Any) -> Piece:
        try:
            pickled = Repickler(value)
        except (UnsupportedError, RecursionError) as error:
            reason = str(error) if type(error) is UnsupportedError else "it is nested too deeply"
            self._spend(self.saved.pickle.length, 0)
            return self.in_pickle(Unreadable(reason))
        self._spend(16 * len(pickled.data), 0)
        storages = []
        for storage in map(self.saved.storage, pickled.storages):
            if isinstance(storage, Unreadable):
                return Piece(self.saved.name, self.saved.size, 1, storage)
            storages.append(storage)
        return self.in_pickle(Embedded(pickled.data, tuple(storages)))

    def _piece(self, spec: TensorSpec) -> Piece:
        first = spec.storage_offset * dtypes.item_size(spec.dtype) if spec.reach else 0
        saved, storage = self.saved, self.saved.storage(spec.storage)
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
        if (spec := tensor_spec(local)) is None:
            raise UnsupportedError(refusal(local))
        if spec.dtype != dtype or (spec.shape != box[1] and (spec.reach or prod(box[1]))):
            raise UnsupportedError(
                f"its local tensor is {spec.dtype} {shape_text(spec.shape)}, where its placements "
                f"give {dtype} {shape_text(box[1])}"
            )
        return self._piece(spec)

    def _has_branches(self, values: list[Any], depth: int) -> bool:
        self._spend(len(values), depth)
        return any(
            self._has_branches(value, depth + 1)
            if type(value) is list
            else items_of(value) is not None or tensor_spec(value) or wrapper(value)
            for value in values
            if type(value) in (list, dict, Placeholder)
        )

    def _spend(self, cost: int, depth: int) -> None:
        self._room -= cost
        if depth > limits.NESTING:
            raise UnsupportedError(f"it is nested past the limit of {limits.NESTING} levels")
        if self._room < 0:
            raise UnsupportedError(f"its pickle expands past the limit of {byte_size(self._limit)}")


def items_of(value: Any) -> dict[Any, Any] | None:
    """Those of a dict, or of a subclass such as OrderedDict."""
    if type(value) is Placeholder:
        is_empty = value.class_name == "collections.OrderedDict" and value.call_args == ()
        value = {} if is_empty and value.contents is None else value.contents
    return value if type(value) is dict else None


def _named(items: dict[Any, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in items.items():
        name = key if type(key) is str else IntegerKey(key) if type(key) is int else None
        named[_unused(bounded_repr(key, 200) if name is None else name, named)] = value
    return named


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name


class Collector:
    """Reads the files of one checkpoint, and gathers the rows that a dialect makes of them."""

    def __init__(self, store: Store, listing: Mapping[str, FileInfo]) -> None:
        self.store, self.listing = store, listing
        self.ranks: dict[str, int | None] = {}  # of every file that is due
        self.failed: dict[str, DamageError] = {}  # nothing in these can be read
        self.classes: set[str] = set()
        self.remarks: list[str] = []
        self._cut: dict[str, DamageError] = {}
        self._builder, self._rows = IndexBuilder(), list[tuple[int, ...]]()
        self._containers: Pool[Container] = Pool()
        self._keys: dict[KeyPath, str] = {}
        self._paths: dict[str, KeyPath] = {}
        self._layouts: dict[str, dict[recorded.RecordedLayout, None]] = {}

    def read(self, ranks: Mapping[str, int | None], use: Callable[[Flattener], T]) -> dict[str, T]:
        """What `use` makes of each file that can be read. Only a few pickles are held at once."""
        self.listing = with_subfolders(self.store, self.listing, ranks)
        absent = sum(name not in self.listing for name in ranks)
        self.require_few_absent(absent)
        self.ranks |= ranks
        results: dict[str, T] = {}

        def one(name: str) -> None:
            try:
                results[name] = self._use(name, use)
            except DamageError as error:
                error.file = name
                self.failed[name] = error.with_traceback(None)

        with (
            collector_paused(),
            progress("Reading pickles", len(ranks)) as advance,
            ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool,
        ):
            for _ in (pool.map if self.store.is_remote else map)(one, ranks):
                advance(1)
        return {name: results[name] for name in ranks if name in results}

    def require_few_absent(self, absent: int) -> None:
        if absent > limits.ABSENT_FILES:
            raise DamageError(
                f"{self.store.quoted()} lacks {counted(absent, 'file')} of its ranks, past the "
                f"limit of {limits.ABSENT_FILES:,}. Gather every node's files into this folder.",
                "ranks-absent",
            )

    def _use(self, name: str, use: Callable[[Flattener], T]) -> T:
        if name not in self.listing:
            self.store.read(name, 0, 0)  # raises, in the store's own words
        size = self.listing[name].size if name in self.listing else 0
        saved = read_saved(self.store, name, size)
        try:
            result = use(Flattener(saved, self.ranks[name]))
        except Malformed as error:
            raise whole_file(self.store, name, size).damage(
                str(error), "metadata-corrupt"
            ) from None
        except UnsupportedError as error:
            raise whole_file(self.store, name, size).unsupported(error) from None
        self.classes |= saved.classes
        if saved.fault:
            self._cut[name] = saved.fault
        return result

    def reject(self, name: str, reason: str) -> None:
        """A file that parsed, but does not belong with the others."""
        self._cut.pop(name, None)
        self.failed[name] = whole_file(self.store, name, 0).damage(reason, "item-mismatch")

    def lost(self, name: str, length: int = 1) -> Piece:
        """What a file that cannot be read should have held. It stands at the file's end."""
        error, info = self.failed[name], self.listing.get(name)
        reason = error.reason or ("it is a Git LFS pointer" if info else "the file is missing")
        return Piece(name, info.size if info else 0, length, Unreadable(reason, error.code))

    def lost_parts(
        self, name: str, kind: Kind, boxes: Iterable[Box]
    ) -> Iterator[tuple[Box, Piece]]:
        width = dtypes.item_size(kind[1]) if kind else 1
        return ((box, self.lost(name, prod(box[1]) * width)) for box in boxes)

    def add(self, path: KeyPath, leaf: SavedLeaf) -> None:
        builder = self._builder
        if path not in self._keys:
            self._keys[path] = _unused(".".join(map(str, path)), self._paths)
            self._paths[self._keys[path]] = path
        key = self._keys[path]
        if not builder.declare(key, leaf.kind, leaf.parts[0][1].file if leaf.parts else ""):
            return
        for (offsets, sizes), (file, start, length, inside) in leaf.parts:
            box = builder.tuples[offsets], builder.tuples[sizes]
            place = builder.files[file], start, length, self._containers[inside]
            self._rows.append((builder.keys[key], *box, *place))
        if leaf.sharding and leaf.sharding.layout:
            self._layouts.setdefault(key, {})[leaf.sharding.layout] = None
        if len(self._rows) > limits.CHUNKS:
            where = self.store.quoted()
            raise UnsupportedError(f"{where} is past the limit of {limits.CHUNKS:,} chunks.")

    def index(
        self, dialect: Dialect, unknown: Iterable[str] = (), side: Iterable[str] = (), **facts: Any
    ) -> Index:
        """`unknown` are the failed files whose contents no other file tells.

        `side` are the side files of a checkpoint that shares its folder.
        """
        if self.failed and len(self.failed) == len(self.ranks):
            raise self.failed[min(self.failed, key=lambda name: name not in self.listing)]
        builder = self._builder
        for name in self.ranks:
            builder.files[name]
        builder.add(np.array(self._rows, np.int64).reshape(-1, 7).T)
        unreadable = {name: self.failed[name] for name in unknown}
        damaged = {n: e for n, e in (self.failed | self._cut).items() if n not in unreadable}
        packages = {name.partition(".")[0] for name in self.classes} - sys.stdlib_module_names
        packages -= {"__builtin__", "copy_reg"}
        facts.setdefault("metadata_files", ())
        own = (
            [*self.ranks, *facts["metadata_files"], *side]
            if dialect.shares_folder
            else self.listing
        )
        index = builder.build(
            {name: self.listing[name] for name in own if name in self.listing},
            dialect=dialect,
            paths=self._paths,
            recorded=recorded.encode(self._layouts) if self._layouts else None,
            unreadable_files=unreadable,
            damaged_files=damaged,
            remarks=tuple(self.remarks),
            attributes={"packages": frozenset(packages)},
            **facts,
        )
        ranks = [self.ranks[name] for name in index.file_names]
        # The builder has sorted the containers' numbers along, in the place of transforms.
        return replace(
            index,
            container=index.transform,
            containers=self._containers.listed,
            transform=np.zeros_like(index.transform),
            transform_sets=((RAW,),),
            file_ranks=np.array([-1 if rank is None else rank for rank in ranks], np.int64),
            world_size=max((rank + 1 for rank in ranks if rank is not None), default=None),
        )
