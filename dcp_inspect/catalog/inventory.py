"""What a checkpoint holds, by tensor, item, file and rank: the frames of `Checkpoint`.

The frames are made from the index alone, so they read nothing more.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.catalog.layouts import Layouts
from dcp_inspect.catalog.megatron import COMMON_STATE, megatron_trace
from dcp_inspect.display.frames import RANK, TEXT, make_frame, objects, rows_frame, shared_tuples
from dcp_inspect.formats import names
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import MeshSpec
from dcp_inspect.keys.roles import ROLES, tensor_roles
from dcp_inspect.values.peeking import entries
from dcp_inspect.values.reader import Reader

if TYPE_CHECKING:
    import pandas as pd

TENSORS = {
    "key": TEXT,
    "shape": "object",
    "dtype": TEXT,
    "numel": "int64",
    "nbytes": "int64",
    "shards": "int64",
    "grid": "object",
    "mesh": "object",
    "placements": "object",
    "evidence": TEXT,
    "role": TEXT,
}
_PLACE = {"file": TEXT, "file_offset": "int64", "file_length": "int64"}
_SHARDS = {
    "key": TEXT,
    "rank": RANK,
    "offsets": "object",
    "sizes": "object",
    "numel": "int64",
    "nbytes": "int64",
    **_PLACE,
}
_OBJECTS = {"key": TEXT, "rank": RANK, "file": TEXT, "file_length": "int64", "file_offset": "int64"}
_TOTALS = dict.fromkeys(("items", "shards", "objects", "nbytes", "file_length"), "int64")
_FILES = {"file": TEXT, "kind": TEXT, "rank": RANK, "size": "Int64", **_TOTALS}
_RANKS = {"rank": RANK, "files": "int64", **_TOTALS, **{f"{r}_nbytes": "int64" for r in ROLES}}


@dataclass(frozen=True, eq=False)
class Inventory:
    """One checkpoint's frames, roles and layouts.

    Each frame is built anew, so that a user who edits one changes nothing here.
    """

    index: Index
    declared_mesh: MeshSpec | None = None
    reader: Reader | None = None  # only `layouts` uses it

    @cached_property
    def layouts(self) -> Layouts:
        """Unlike the frames, these also use the arguments that Megatron saves in a small file."""
        if self.reader and self.declared_mesh is None and megatron_trace(self.index):
            arguments = {}
            for name in COMMON_STATE:
                for path, value in entries(self.reader, name):
                    if len(path) >= 2 and path[-2] == "args":
                        arguments[path[-1]] = value
            if arguments:
                return Layouts(self.index, None, self.roles, arguments)
        return self._metadata_layouts

    @cached_property
    def _metadata_layouts(self) -> Layouts:
        return Layouts(self.index, self.declared_mesh, self.roles)

    @cached_property
    def roles(self) -> dict[str, str]:
        return tensor_roles(self.index)

    @cached_property
    def chunk_numel(self) -> Ints:
        volumes = [tensor.chunks.numel for tensor in self.index.tensors.values()]
        return np.concatenate([np.empty(0, np.int64), *volumes])

    @cached_property
    def chunk_nbytes(self) -> Ints:
        widths = [item_size(tensor.dtype) for tensor in self.index.tensors.values()]
        nbytes: Ints = self.chunk_numel * self._for_chunks(np.array(widths, np.int64))
        return nbytes

    def row_keys(self) -> NDArray[np.object_]:
        """The key of each row of the index."""
        of_objects = objects(key for key, rows in self.index.objects.items() for _ in rows)
        return np.concatenate([self._for_chunks(objects(self.index.tensors)), of_objects])

    def tensor_rows(self, keys: Iterable[str], shown: bool = False) -> list[tuple[Any, ...]]:
        """Rows in the order of TENSORS, for the frame or as a summary shows them."""
        layouts = self.layouts if shown else self._metadata_layouts
        rows = []
        for key in keys:
            tensor, layout = self.index.tensors[key], layouts[key]
            stored = (tensor.shape, tensor.dtype, tensor.numel, tensor.nbytes, len(tensor.chunks))
            inferred = (layout.grid, *layout.pair, layout.evidence)
            rows.append((key, *stored, *inferred, self.roles[key]))
        return rows

    def tensors(self) -> pd.DataFrame:
        return rows_frame(TENSORS, self.tensor_rows(self.index.tensors))

    def shards(self) -> pd.DataFrame:
        offsets, sizes = self._chunk_tuples
        columns = {
            "key": self.row_keys()[: self.index.chunk_count],
            "offsets": offsets.copy(),
            "sizes": sizes.copy(),
            "numel": self.chunk_numel.copy(),
            "nbytes": self.chunk_nbytes.copy(),
        }
        return make_frame(_SHARDS, columns | self._places(slice(0, self.index.chunk_count)))

    def objects(self) -> pd.DataFrame:
        rows = slice(self.index.chunk_count, None)
        return make_frame(_OBJECTS, {"key": self.row_keys()[rows], **self._places(rows)})

    def files(self) -> pd.DataFrame:
        index = self.index
        others = sorted(index.listing.keys() - index.file_names, key=names.natural_order)
        files = [*index.file_names, *others]
        columns = {
            "file": files,
            "kind": ["data"] * len(index.file_names) + [self._kind(name) for name in others],
            "rank": [*index.file_ranks.tolist(), *map(names.writing_rank, others)],
            "size": [index.listing[name].size if name in index.listing else None for name in files],
        }
        return make_frame(_FILES, columns | self._totals(index.file, len(files)))

    def ranks(self) -> pd.DataFrame:
        return make_frame(_RANKS, self.rank_columns())

    def write_imbalance(self) -> float | None:
        """The bytes in the busiest rank's files, over the mean. None if the ranks are unknown."""
        index = self.index
        if not index.world_size:
            return None
        return imbalance(_sums(index.rank, index.file_length, index.world_size))

    def rank_columns(self) -> dict[str, Ints]:
        """A row for each rank, idle ones included, and a last one if some writers are unknown."""
        index = self.index
        known = index.world_size or 0
        count = known + 1 if (index.rank < 0).any() else known
        group = np.where(index.rank < 0, known, index.rank)
        file_group = np.where(index.file_ranks < 0, known, index.file_ranks)
        columns = {
            "rank": np.append(np.arange(known), -1)[:count],
            "files": _sums(file_group, 1, count),
            **self._totals(group, count),
        }
        roles = self._for_chunks(np.array([ROLES.index(r) for r in self.roles.values()], np.int64))
        for number, role in enumerate(ROLES):
            nbytes = np.where(roles == number, self.chunk_nbytes, 0)
            columns[f"{role}_nbytes"] = _sums(group[: index.chunk_count], nbytes, count)
        return columns

    @cached_property
    def _chunk_tuples(self) -> tuple[Any, Any]:
        chunks = [tensor.chunks for tensor in self.index.tensors.values()]
        pool: dict[tuple[int, ...], tuple[int, ...]] = {}
        offsets = shared_tuples((boxes.offsets for boxes in chunks), pool)
        return offsets, shared_tuples((boxes.sizes for boxes in chunks), pool)

    def _for_chunks(self, per_tensor: Any) -> Any:
        """Repeat each tensor's value once for each of its chunks."""
        counts = np.array([len(tensor.chunks) for tensor in self.index.tensors.values()], np.int64)
        return np.repeat(per_tensor, counts)

    def _places(self, rows: slice) -> dict[str, Any]:
        index = self.index
        return {
            "rank": index.rank[rows].copy(),
            "file": objects([*index.file_names, None])[index.file[rows]],
            "file_offset": index.file_offset[rows].copy(),
            "file_length": index.file_length[rows].copy(),
        }

    def _totals(self, group: Ints, count: int) -> dict[str, Ints]:
        """The columns of `_TOTALS`, where `group` says to which of `count` rows each item adds."""
        chunks = self.index.chunk_count
        return {
            "items": _sums(group, 1, count),
            "shards": _sums(group[:chunks], 1, count),
            "objects": _sums(group[chunks:], 1, count),
            "nbytes": _sums(group[:chunks], self.chunk_nbytes, count),
            "file_length": _sums(group, self.index.file_length, count),
        }

    def _kind(self, name: str) -> str:
        """The kind of a file that holds no item. An idle rank's empty file counts as data."""
        if names.is_metadata(name):
            return "metadata" if name in self.index.metadata_files else "unreferenced"
        if not names.is_data(name):
            return "side"
        rank = names.writing_rank(name)
        in_this_save = rank is not None and rank < (self.index.world_size or 0)
        return "data" if in_this_save and not self.index.listing[name].size else "unreferenced"


def imbalance(nbytes: Ints) -> float:
    """The largest of these over their mean. It is 1 if all are equal, also if all are 0."""
    return float(nbytes.max() / nbytes.mean()) if nbytes.any() else 1.0


def _sums(group: Ints, values: Ints | int, count: int) -> Ints:
    """Sum by group. Rows of the group -1 are left out."""
    totals = np.zeros(count + 1, np.int64)
    np.add.at(totals, group, values)
    return totals[:count]
