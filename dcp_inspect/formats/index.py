"""The one columnar index that every on-disk dialect is read into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, MissingKeyError
from dcp_inspect.formats.dialect import Dialect
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Boxes, Ints
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.wording import near_names, quoted, some

UNKNOWN = -1
"""In the `file` column: the chunk has no storage entry. In a rank column: the name has no rank."""

# Entries of `Item.transforms` for tensors that are no `torch.save` archive.
RAW = "dcp_inspect.raw"
"""The item is the tensor's bytes, row-major and little-endian."""
IN_SAFETENSORS = "dcp_inspect.safetensors"
"""`file_offset` is the start of a safetensors blob, whose header says where the bytes are."""
UNPROVEN, MOVED = "dcp_inspect.unproven", "dcp_inspect.moved"
"""A recovered item that is sound, but may be another key's, or is seen to be. It is not read."""


def advice_on_unproven() -> str:
    return (
        f"{mention.call('recover', 'path', keep_unproven=True)} reads it, which is safe if the "
        "code did not change between the two saves."
    )


class Storage(NamedTuple):
    """The record of an archive that a tensor lies in, and how. Other tensors may share it."""

    start: int
    length: int
    crc: int | None
    big_endian: bool = False
    strides: tuple[int, ...] | None = None  # None if it is row-major
    conjugate: bool = False
    negative: bool = False


class Embedded(NamedTuple):
    """What was taken out of a file's pickle: a tensor's bytes, or an object's own pickle."""

    data: bytes
    storages: tuple[Storage, ...] = ()  # that the object refers to, by their numbers


class Unreadable(NamedTuple):
    """With a finding code it is lost. With none it may be sound, but is in an unsupported form."""

    reason: str
    code: str | None = None


Container = Storage | Embedded | Unreadable


class Recovery(NamedTuple):
    """Why an index is believed, where the save did not leave one."""

    evidence: str
    unproven: Mapping[str, str]  # keys whose items could be another's, with the reason for doubt
    moved: Mapping[str, str]  # keys whose items are seen to have changed places, and never read
    keeps_unproven: bool = False


class Item(NamedTuple):
    """Everything needed to read one stored chunk or object, and small enough to send anywhere."""

    key: str
    file: str | None
    rank: int | None
    file_offset: int
    file_length: int
    transforms: tuple[str, ...] = ()
    dtype: str | None = None  # None for an object
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    inside: Container | None = None  # where the item is only a part of an archive

    @staticmethod
    def of_file(name: str, size: int) -> Item:
        return Item(name, name, None, 0, size)

    @property
    def fills_storage(self) -> bool:
        """Whether its bytes are all of one storage, so that that one's CRC is theirs."""
        return type(self.inside) is Storage and self.inside.length == self.file_length


@dataclass(frozen=True, eq=False)
class TensorEntry:
    """A tensor and its chunks, which are sorted by offsets and then by writing rank."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    chunks: Boxes
    first_row: int

    @property
    def rows(self) -> slice:
        """The chunks' rows in the index's columns."""
        return slice(self.first_row, self.first_row + len(self.chunks))

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * item_size(self.dtype)


@dataclass(frozen=True, eq=False)
class Index:
    """One row for each stored item: all tensors' chunks in key order, then the objects.

    A rank-local save stores replicas repeatedly, so equal chunks and object keys can repeat.
    """

    dialect: Dialect
    keys: tuple[str, ...]  # tensors and objects, in saved order
    tensors: Mapping[str, TensorEntry]
    objects: Mapping[str, range]  # the rows of each object

    file: Ints  # position in `file_names`, or UNKNOWN
    file_offset: Ints
    file_length: Ints
    transform: Ints  # position in `transform_sets`

    file_names: tuple[str, ...]  # the data files that the metadata refers to, present or not
    file_ranks: Ints
    transform_sets: tuple[tuple[str, ...], ...]

    listing: Mapping[str, FileInfo]  # the files that were there when the checkpoint was opened
    metadata_files: tuple[str, ...]
    world_size: int | None  # a lower bound taken from file names; None if they hold no ranks

    paths: Mapping[str, KeyPath] = field(default_factory=dict)  # flat key -> nested path
    recorded: str | None = None  # what RecordingPlanner stored
    classes: frozenset[str] = frozenset()  # the globals that the metadata names
    attributes: Mapping[str, object] = field(default_factory=dict)  # version, save_id and the like
    # Keys that these later files give another shape or dtype; their rows are not in the index.
    conflicts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Rank-local metadata or safetensors files whose part of the index could not be read.
    unreadable_files: Mapping[str, DamageError] = field(default_factory=dict)
    # Keys that a safetensors index names but no readable file holds, with the file it names.
    lost_keys: Mapping[str, str] = field(default_factory=dict)
    # Weights that the files name but are known to hold no values of, each with the reason.
    missing_weights: Mapping[str, str] = field(default_factory=dict)
    recovery: Recovery | None = None
    # Where files are archives: each row's position in `containers`.
    container: Ints | None = None
    containers: Sequence[Container] = ()
    # Archives that are absent, cut or corrupt, but whose rows are known.
    damaged_files: Mapping[str, DamageError] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()  # what a reader must know of how the keys were made
    entry: str | None = None  # the file that opens it, where its folder does not

    @cached_property
    def rank(self) -> Ints:
        """The writing rank of each row, or UNKNOWN."""
        return np.append(self.file_ranks, UNKNOWN)[self.file]

    @cached_property
    def chunk_count(self) -> int:
        return sum(len(tensor.chunks) for tensor in self.tensors.values())

    def lost_rows(
        self, rows: slice | Ints = slice(None), starts: Ints | None = None
    ) -> NDArray[np.bool_]:
        """Which rows have no file, or end beyond it, going by the listing. No data is read.

        `starts` are their first bytes, where those are known better than by `file_offset`.
        """
        sizes = self._file_sizes[self.file[rows]]
        starts = self.file_offset[rows] if starts is None else starts
        return (sizes < 0) | (self.file_length[rows] > sizes - starts)

    @cached_property
    def _file_sizes(self) -> Ints:
        infos = map(self.listing.get, self.file_names)
        return np.array([*(info.size if info else UNKNOWN for info in infos), UNKNOWN], np.int64)

    def require(self, key: str) -> None:
        if isinstance(key, str) and (key in self.tensors or key in self.objects):
            return
        if isinstance(key, str) and key in self.lost_keys:
            file = self.lost_keys[key]
            cause = self.unreadable_files.get(file)
            if cause is None:
                cause = DamageError(f"{quoted(file)} should hold it but does not.", "item-mismatch")
            raise DamageError(f"{quoted(key)} is lost: {cause}", cause.code)
        raise MissingKeyError(f"The checkpoint has no key {quoted(key)}. {self.hint(str(key))}")

    def hint(self, wanted: str) -> str:
        similar = near_names(wanted, self.keys)
        offer = f"Did you mean {some(similar)}? " if similar else ""
        if self.unreadable_files:
            offer += f"It may be in {some(self.unreadable_files)}, which could not be read. "
        return f"{offer}{mention.call('ckpt.keys')} lists every key."

    def tensor(self, key: str) -> TensorEntry:
        self.require(key)
        if key not in self.tensors:
            raise MissingKeyError(
                f"{quoted(key)} is an object, not a tensor. Use {mention.call('read', 'key')}."
            )
        return self.tensors[key]

    def require_values(self, key: str) -> None:
        if key in self.missing_weights:
            raise DamageError(
                f"{quoted(key)} has no values: {self.missing_weights[key]}. Run "
                f"{mention.call('check')} for where they may be.",
                "weights-without-values",
            )

    def chunk_item(self, tensor: TensorEntry, chunk: int) -> Item:
        offsets, sizes = tensor.chunks.box(chunk)
        row = tensor.first_row + chunk
        return Item(tensor.key, *self._place(row), tensor.dtype, offsets, sizes, self._inside(row))

    def object_item(self, key: str, row: int) -> Item:
        return Item(key, *self._place(row), inside=self._inside(row))

    def items(self, key: str) -> list[Item]:
        """Every stored item of a tensor or an object."""
        if key in self.objects:
            return [self.object_item(key, row) for row in self.objects[key]]
        tensor = self.tensor(key)
        return [self.chunk_item(tensor, chunk) for chunk in range(len(tensor.chunks))]

    def _inside(self, row: int) -> Container | None:
        return None if self.container is None else self.containers[self.container.item(row)]

    def _place(self, row: int) -> tuple[str | None, int | None, int, int, tuple[str, ...]]:
        file, rank = self.file.item(row), self.rank.item(row)
        return (
            None if file == UNKNOWN else self.file_names[file],
            None if rank == UNKNOWN else rank,
            self.file_offset.item(row),
            self.file_length.item(row),
            self.transform_sets[self.transform.item(row)],
        )
