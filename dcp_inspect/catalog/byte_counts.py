"""Where a checkpoint's bytes are: by rank, by module and within one file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.shard_map import Bools
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import IN_SAFETENSORS, Index
from dcp_inspect.geometry.boxes import Boxes, Ints, coverage
from dcp_inspect.keys.folding import fold_keys, module_names
from dcp_inspect.keys.roles import ROLES
from dcp_inspect.wording import near_names, quoted, some

CONTENTS = (*ROLES, "objects")


@dataclass(frozen=True, eq=False)
class RankBytes:
    """A row for each rank from 0 up, and a last one, with a negative rank, for unknown writers."""

    ranks: Ints
    nbytes: Ints  # of tensor data
    file_length: Ints
    by_content: Ints  # (rows, CONTENTS). Objects count as the bytes that they take in files
    damaged: Bools


class ModuleBytes(NamedTuple):
    name: str
    by_role: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class FileMap:
    """One file's items, in the order of their offsets."""

    name: str
    size: int | None  # None if the file is missing
    keys: tuple[str, ...]
    contents: Ints  # positions in CONTENTS
    spans: Boxes
    unused: Boxes  # bytes of the file that belong to no item
    overlaps: Boxes
    places_known: bool  # False: the metadata gives only lengths, so the items are laid end to end

    @property
    def extent(self) -> int:
        return max(self.size or 0, int(self.spans.ends.max(initial=0)))


def rank_bytes(inventory: Inventory) -> RankBytes:
    index, columns = inventory.index, inventory.rank_columns()
    ranks = columns["rank"]
    objects = np.zeros(len(ranks), np.int64)
    # An unknown writer is -1, which is also the position of its row.
    np.add.at(objects, index.rank[index.chunk_count :], index.file_length[index.chunk_count :])
    by_content = np.column_stack([*(columns[f"{role}_nbytes"] for role in ROLES), objects])
    damaged = np.isin(ranks, index.rank[index.lost_rows()])
    return RankBytes(ranks, columns["nbytes"], columns["file_length"], by_content, damaged)


def module_bytes(inventory: Inventory, keys: Sequence[str], depth: int | None) -> list[ModuleBytes]:
    """Largest first, with repeated layers folded. Each tensor counts once, at its full size."""
    modules = module_names(inventory.roles)
    found = []
    for fold in fold_keys(".".join(modules[key].split(".")[:depth]) for key in keys):
        by_role = dict.fromkeys(ROLES, 0)
        for key in (keys[member] for member in fold.members):
            by_role[inventory.roles[key]] += inventory.index.tensors[key].nbytes
        found.append(ModuleBytes(fold.label, tuple(by_role.values())))
    return sorted(found, key=lambda module: -sum(module.by_role))


def file_map(inventory: Inventory, name: str) -> FileMap:
    index = inventory.index
    rows = np.flatnonzero(index.file == _file_number(index, name))
    rows = rows[np.argsort(index.file_offset[rows], kind="stable")]
    starts, lengths = index.file_offset[rows], index.file_length[rows]
    transforms = (index.transform_sets[n] for n in np.unique(index.transform[rows]))
    places_known = not any(IN_SAFETENSORS in transform for transform in transforms)
    if not places_known:
        starts = lengths.cumsum() - lengths
    spans = Boxes(starts[:, None], lengths[:, None])
    size = index.listing[name].size if name in index.listing else None
    keys = _keys_of(index, rows)
    contents = [CONTENTS.index(inventory.roles.get(key, "objects")) for key in keys]
    unused = coverage(spans, [0], [size or 0])[0]
    overlaps = coverage(spans, [0], [int(spans.ends.max(initial=0))])[1]
    return FileMap(
        name, size, keys, np.array(contents, np.int64), spans, unused, overlaps, places_known
    )


def _file_number(index: Index, name: str) -> int:
    if name not in index.file_names:
        offered = near_names(name, index.file_names) or index.file_names
        raise UsageError(
            f"The metadata places no item in a file named {quoted(name)}. "
            f"Its data files include {some(offered, 3) or 'none'}; the `files` frame lists them."
        )
    return index.file_names.index(name)


def _keys_of(index: Index, rows: Ints) -> tuple[str, ...]:
    firsts = [(tensor.first_row, key) for key, tensor in index.tensors.items() if tensor.chunks]
    firsts = sorted([*firsts, *((span.start, key) for key, span in index.objects.items() if span)])
    places = np.searchsorted([first for first, _ in firsts], rows, side="right") - 1
    return tuple(firsts[place][1] for place in places.tolist())
