"""The facts that a summary shows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any, NamedTuple

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.display.page import MAX_ROWS, Note, Page, Paged, Table, Tone
from dcp_inspect.formats import dtypes, names
from dcp_inspect.formats.index import IN_SAFETENSORS, Index, TensorEntry
from dcp_inspect.keys.roles import ROLES
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import byte_size, counted, printable, shape_text, some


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


class Summary(Paged):
    """Size, parameter count, dtypes, roles, ranks, mesh and producer, from the metadata alone."""

    def __init__(self, reader: Reader, inventory: Inventory) -> None:
        self._inventory = inventory
        self._overview = summarize(reader, inventory)

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain data, ready for JSON."""
        overview = self._overview
        facts = {field.name: getattr(overview, field.name) for field in fields(overview)}
        for name in ("roles", "dtypes"):
            facts[name] = {label: share._asdict() for label, share in facts[name].items()}
        return facts | {"evidence": dict(overview.evidence)}

    def _page(self) -> Page:
        return summary_page(self._overview)

    def _repr_html_(self) -> str:
        rows = self._inventory.tensor_rows(islice(self._inventory.index.tensors, MAX_ROWS))
        table = tensor_table("Tensors", rows, self._overview.tensors - len(rows), folded=True)
        return summary_page(self._overview, [table]).html()


_TENSOR_COLUMNS = ("key", "shape", "dtype", "size", "shards", "mesh", "placements", "evidence")


def summary_page(overview: Overview, tables: Sequence[Table] = ()) -> Page:
    o = overview
    contents = (
        counted(o.tensors, "tensor"),
        counted(o.shards, "shard"),
        counted(o.objects, "object"),
    )
    roles = [
        f"{role} {byte_size(share.nbytes)}" for role, share in o.roles.items() if share.tensors
    ]
    dtypes = [f"{dtype} {byte_size(share.nbytes)}" for dtype, share in o.dtypes.items()]
    facts = [
        ("size", f"{byte_size(o.size)} in {counted(o.files, 'file')}"),
        ("contents", "{} in {}, {}".format(*contents) + f"; {byte_size(o.nbytes)} of values"),
        ("parameters", _parameters(o)),
        ("roles", ", ".join(roles) + " (told from key names)" if roles else ""),
        ("dtypes", ", ".join(dtypes)),
        ("ranks", f"{o.world_size:,}" if o.world_size else "unknown: the file names hold none"),
        ("mesh", o.mesh_description),
        ("layouts", ", ".join(f"{count:,} {word}" for word, count in o.evidence.items())),
        ("format", o.format),
        ("producer", o.producer),
        ("side files", some(o.side_files, 8)),
        ("health", "not checked: only the metadata was read"),
    ]
    notes = [Note("Caution", caution, "warning") for caution in o.cautions]
    tone: Tone = "warning" if notes else "plain"
    return Page(f"Checkpoint {o.path}", tone, [f for f in facts if f[1]], [*notes, *tables])


def _parameters(overview: Overview) -> str:
    count = overview.parameters
    if not overview.roles["model"].tensors:
        numel = sum(share.numel for share in overview.roles.values())
        return f"no key is named like a model's; {counted(numel, 'element')} in all"
    scales = ((10**12, "T"), (10**9, "B"), (10**6, "M"))
    short = next((f" ({count / size:.3g}{unit})" for size, unit in scales if count >= size), "")
    return f"{count:,}{short}, counting buffers and each copy of a tied weight"


def tensor_table(
    title: str, rows: Sequence[tuple[Any, ...]], omitted: int = 0, folded: bool = False
) -> Table:
    """`rows` are those of the `tensors` frame."""
    shown = [
        (
            key,
            shape_text(shape),
            dtype,
            byte_size(nbytes),
            shards,
            shape_text(mesh) if mesh else None,
            ", ".join(placements) if placements else None,
            evidence,
        )
        for key, shape, dtype, _, nbytes, shards, _, mesh, placements, evidence, _ in rows
    ]
    return Table(title, _TENSOR_COLUMNS, shown, omitted, folded)


_STANDARD_MODULES = ("torch", "pathlib", "collections", "builtins", "copyreg", "uuid", "numpy")


def describe_producer(index: Index, folder: str) -> str:
    """One phrase that carries its evidence. No checkpoint names its writer."""
    framework = _framework(index, folder)
    writer = _torch_release(index)
    return f"{framework}; {writer}" if framework else writer


def _framework(index: Index, folder: str) -> str | None:
    packages = {name.partition(".")[0] for name in index.classes}
    fields = _fields(index)
    if "megatron" in packages or "mcore_data" in fields:
        return "Megatron Core (its records are in the metadata)"
    if {"common.pt", "metadata.json"} <= index.listing.keys():
        return "probably Megatron Core (common.pt and metadata.json)"
    if "metadata.json" in index.listing and any("/shard_" in key for key in index.objects):
        return "probably Megatron Core (metadata.json and sharded objects)"
    if "meta.pt" in index.listing:
        return "probably Lightning (meta.pt)"
    if re.fullmatch(r"(pytorch_model_fsdp|optimizer)_[0-9]+", folder):
        return f"probably Accelerate (the folder name {folder})"
    flat_groups = any(re.match(r"optimizer\.param_groups\.\D", key) for key in index.objects)
    if flat_groups and any(key.startswith("train_state.") for key in index.keys):
        return "probably torchtitan (train_state and per-parameter param_groups)"
    if "torchrec" in packages or any(".embedding_bags." in key for key in index.tensors):
        return "probably TorchRec (embedding_bags)"
    if foreign := sorted(packages.difference(_STANDARD_MODULES)):
        return f"a writer with classes from {printable(', '.join(foreign), 100)}"
    return None


def _torch_release(index: Index) -> str:
    if index.dialect.self_describing_files:
        by_dcp = index.attributes.get("sharding_info")
        return "torch's Hugging Face writer" if by_dcp else "unknown (plain safetensors files)"
    if any("._shard.checkpoint." in name for name in index.classes):
        return "torch 1.13 or older (from its class paths)"
    if not any(name.startswith("torch.distributed.checkpoint.") for name in index.classes):
        return "torch release unknown"
    newest_first = (("version", "2.9 or newer"), ("modules", "2.8"), ("storage_meta", "2.4 to 2.7"))
    release = next((name for field, name in newest_first if field in _fields(index)), "2.0 to 2.3")
    return f"torch {release} (from the metadata's fields)"


def _fields(index: Index) -> frozenset[str]:
    fields = index.attributes.get("fields")
    return fields if isinstance(fields, frozenset) else frozenset()
