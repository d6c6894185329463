"""The facts that a summary shows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.producer import describe_producer
from dcp_inspect.formats import dtypes, names
from dcp_inspect.formats.index import IN_SAFETENSORS, Index, TensorEntry
from dcp_inspect.keys.roles import ROLES
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, some


class Share(NamedTuple):
    tensors: int
    numel: int
    nbytes: int


@dataclass(frozen=True)
class Overview:
    path: str
    format: str
    producer: str
    size: int
    files: int
    side_files: tuple[str, ...]
    tensors: int
    shards: int
    objects: int
    nbytes: int
    parameters: int
    roles: dict[str, Share]
    dtypes: dict[str, Share]
    world_size: int | None
    mesh: tuple[int, ...] | None
    mesh_evidence: str
    mesh_description: str
    evidence: dict[str, int]
    cautions: tuple[str, ...]


def summarize(reader: Reader, inventory: Inventory) -> Overview:
    index, layouts = inventory.index, inventory.layouts
    by_role: dict[str, list[TensorEntry]] = {role: [] for role in ROLES}
    by_dtype: dict[str, list[TensorEntry]] = {}
    for key, tensor in index.tensors.items():
        by_role[inventory.roles[key]].append(tensor)
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    roles = {role: _share(tensors) for role, tensors in by_role.items()}
    shares = {dtype: _share(tensors) for dtype, tensors in by_dtype.items()}
    return Overview(
        path=reader.store.label,
        format=_format(index),
        producer=describe_producer(index, reader.store.parent()[1]),
        size=sum(info.size for info in index.listing.values()),
        files=len(index.listing),
        side_files=reader.side_files(),
        tensors=len(index.tensors),
        shards=index.chunk_count,
        objects=len(index.objects),
        nbytes=sum(share.nbytes for share in roles.values()),
        parameters=roles["model"].numel,
        roles=roles,
        dtypes=dict(sorted(shares.items(), key=lambda pair: -pair[1].nbytes)),
        world_size=index.world_size,
        mesh=layouts.mesh.shape if layouts.mesh else None,
        mesh_evidence=layouts.evidence,
        mesh_description=layouts.describe(),
        evidence=dict(Counter(layout.evidence for layout in layouts.values()).most_common()),
        cautions=tuple(_cautions(index)),
    )


def _share(tensors: list[TensorEntry]) -> Share:
    return Share(len(tensors), sum(t.numel for t in tensors), sum(t.nbytes for t in tensors))


def _format(index: Index) -> str:
    if index.dialect.self_describing_files:
        sharded = any(map(names.shard_group, index.file_names))
        return "safetensors shards (shapes are taken from the chunks)" if sharded else "safetensors"
    parts = ["DCP"]
    if index.dialect.metadata_per_rank:
        parts = [f"DCP, rank-local ({counted(len(index.metadata_files), 'metadata file')} merged)"]
    used = {name for transforms in index.transform_sets for name in transforms}
    parts += sorted("safetensors inside" if name == IN_SAFETENSORS else name for name in used)
    return ", ".join(parts)


def _cautions(index: Index) -> list[str]:
    """What makes the summary itself doubtful. Finding damage is the job of check()."""
    hidden = index.metadata_files == (names.METADATA,) and any(
        map(names.is_rank_metadata, index.listing)
    )
    lists = {
        "Missing data files": [name for name in index.file_names if name not in index.listing],
        "Left out, because they cannot be read": index.unreadable_files,
        "Keys that files describe differently; the first description is shown": index.conflicts,
        "Unknown dtypes, counted as 0 bytes": {t.dtype for t in index.tensors.values()}
        - dtypes.NAMES,
    }
    cautions = [f"{label}: {some(sorted(found))}." for label, found in lists.items() if found]
    if hidden:
        cautions.append(
            "There is rank-local metadata too, so two saves went to this folder. `.metadata` is "
            "shown, as torch would use it; open `__0.metadata` for the other save."
        )
    return cautions
