"""Reads the `torch.save` files of one checkpoint, and makes an index of their tensors and objects.

The dialects for such files each drive one `Collector`. They decide which files belong together, and
what their leaves are called.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import prod
from typing import Any, TypeVar

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import dtypes, recorded
from dcp_inspect.formats.dialect import Dialect
from dcp_inspect.formats.index import (
    RAW,
    UNKNOWN,
    Container,
    Index,
    Unreadable,
)
from dcp_inspect.formats.index_builder import IndexBuilder, Kind, Malformed, Pool
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.formats.torchzip.leaves import Flattener, Piece, SavedLeaf, unused_name, whole_box
from dcp_inspect.formats.torchzip.saved_file import read_saved, whole_file
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.progress import progress
from dcp_inspect.storage.store import FileInfo, Store, with_subfolders
from dcp_inspect.wording import counted

T = TypeVar("T")


class Collector:
    """A dialect calls `read`, then `add` for each leaf that it makes, and last `index`."""

    def __init__(self, store: Store, listing: Mapping[str, FileInfo]) -> None:
        self.store, self.listing = store, listing
        self.ranks: dict[str, int | None] = {}  # of every file that should be there
        self.failed: dict[str, DamageError] = {}  # nothing in these can be read
        self.classes: set[str] = set()
        self.remarks: list[str] = []
        self._partly_readable: dict[str, DamageError] = {}
        self._builder = IndexBuilder()
        self._chunks = 0
        self._containers: Pool[Container] = Pool()
        self._keys: dict[KeyPath, str] = {}
        self._paths: dict[str, KeyPath] = {}
        self._layouts: dict[str, dict[recorded.RecordedLayout, None]] = {}

    def read(self, ranks: Mapping[str, int | None], use: Callable[[Flattener], T]) -> dict[str, T]:
        """What `use` makes of each file that can be read. Only a few pickles are held at once."""
        self.listing = with_subfolders(self.store, self.listing, ranks)
        absent = len(ranks.keys() - self.listing.keys())
        self.require_few_absent(absent)
        self.ranks |= ranks
        results: dict[str, T] = {}

        def read_one(name: str) -> None:
            try:
                results[name] = self._read_file(name, use)
            except DamageError as error:
                error.file = name
                self.failed[name] = error.with_traceback(None)

        with collector_paused(), progress("Reading pickles", len(ranks)) as advance:
            for _ in self.store.map(read_one, ranks):
                advance(1)
        return {name: results[name] for name in ranks if name in results}

    def require_few_absent(self, absent: int) -> None:
        if absent > limits.ABSENT_FILES:
            raise DamageError(
                f"{self.store.quoted()} lacks {counted(absent, 'file')} of its ranks, past the "
                f"limit of {limits.ABSENT_FILES:,}. Gather every node's files into this folder.",
                "ranks-absent",
            )

    def _read_file(self, name: str, use: Callable[[Flattener], T]) -> T:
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
            self._partly_readable[name] = saved.fault
        return result

    def reject(self, name: str, reason: str) -> None:
        """Count a file as failed that parsed, but does not belong with the others."""
        self._partly_readable.pop(name, None)
        self.failed[name] = whole_file(self.store, name, 0).damage(reason, "item-mismatch")

    def lost(self, name: str, length: int = 1) -> Piece:
        """A piece for what a failed file should have held. It is placed at the file's end."""
        error, info = self.failed[name], self.listing.get(name)
        reason = error.reason or ("it is a Git LFS pointer" if info else "the file is missing")
        return Piece(name, info.size if info else 0, length, Unreadable(reason, error.code))

    def lost_leaf(self, name: str, kind: Kind, box: Box | None = None) -> SavedLeaf:
        """All of a value that such a file should have held, or one box of it."""
        box = box or whole_box(kind)
        width = dtypes.item_size(kind[1]) if kind else 1
        return SavedLeaf(kind, [(box, self.lost(name, prod(box[1]) * width))])

    def add(self, path: KeyPath, leaf: SavedLeaf) -> str:
        """Add a leaf under its nested path, and return the flat key that it got."""
        builder = self._builder
        if path not in self._keys:
            self._keys[path] = unused_name(".".join(map(str, path)), self._paths)
            self._paths[self._keys[path]] = path
        key = self._keys[path]
        source = leaf.piece.file if leaf.parts else ""
        if not builder.declare(key, leaf.kind, source):
            return key
        for box, (file, start, length, inside) in leaf.parts:
            builder.add(key, box, file, start, length, self._containers[inside])
        self._chunks += len(leaf.parts)
        if leaf.sharding and leaf.sharding.layout:
            self._layouts.setdefault(key, {})[leaf.sharding.layout] = None
        if self._chunks > limits.CHUNKS:
            where = self.store.quoted()
            raise UnsupportedError(f"{where} is past the limit of {limits.CHUNKS:,} chunks.")
        return key

    def index(
        self, dialect: Dialect, unknown: Iterable[str] = (), side: Iterable[str] = (), **facts: Any
    ) -> Index:
        """`unknown` are the failed files whose contents no other file tells.

        `side` are the side files of a checkpoint that shares its folder.
        """
        if self.failed and len(self.failed) == len(self.ranks):
            # The error of a file that is there says more than that of a missing one.
            raise self.failed[min(self.failed, key=lambda name: name not in self.listing)]
        builder = self._builder
        for name in self.ranks:
            builder.files[name]  # the lookup adds it to the pool, even if no item is in it
        unreadable = {name: self.failed[name] for name in unknown}
        damaged = {
            n: e for n, e in (self.failed | self._partly_readable).items() if n not in unreadable
        }
        packages = {name.partition(".")[0] for name in self.classes} - sys.stdlib_module_names
        packages -= {"__builtin__", "copy_reg"}
        facts.setdefault("metadata_files", ())
        listing = dict(self.listing)
        if dialect.shares_folder:
            members = [*self.ranks, *facts["metadata_files"], *side]
            listing = {name: listing[name] for name in members if name in listing}
        index = builder.build(
            listing,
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
        # `add` gave the builder each item's container in the column for transforms, to be sorted.
        return replace(
            index,
            container=index.transform,
            containers=self._containers.listed,
            transform=np.zeros_like(index.transform),
            transform_sets=((RAW,),),
            file_ranks=np.array([UNKNOWN if rank is None else rank for rank in ranks], np.int64),
            world_size=max((rank + 1 for rank in ranks if rank is not None), default=None),
        )
