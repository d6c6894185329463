"""A standard DCP folder: one data file for each rank, and `.metadata`.

The metadata has the classes and fields that every torch from 2.6 on has. Its pickle is streamed:
building torch's objects first would take a gigabyte for a million chunks.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.export.exported_tensor import ExportedTensor
from dcp_inspect.export.imports import foreign_findings, hazard_findings
from dcp_inspect.export.options import VERSION, VERSION_NAME
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.export.writers.copying import Output, Targets
from dcp_inspect.formats import names, recorded
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Box, Boxes, Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import (
    PlacementsSpec,
    format_placements,
    is_scattered,
    resolve_placements,
    shard_boxes,
)
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.values.imports import imports_in
from dcp_inspect.wording import quoted
from dcp_inspect.writing import archives, pickling
from dcp_inspect.writing.archives import ZipLayout
from dcp_inspect.writing.pickling import Pickled, call, dump, instance, named

_STORAGE = "data/0"
_MODULE = "torch.distributed.checkpoint.metadata"
_FIELDS = ("offsets", "sizes", "fqn", "index", "offset", "relative_path", "length")
_SHARED = {
    "Size": named("torch.Size"),
    "Chunk": named(f"{_MODULE}.ChunkStorageMetadata"),
    "Index": named(f"{_MODULE}.MetadataIndex"),
    "Place": named("torch.distributed.checkpoint.filesystem._StorageInfo"),
    **{name: dump(name) for name in _FIELDS},
}
_RECALL = {name: Pickled(pickle.BINGET + bytes([slot])) for slot, name in enumerate(_SHARED)}
_KEY_SLOT = bytes([len(_SHARED)])


class _Distribution(NamedTuple):
    holders: Mapping[str, tuple[Boxes, Ints]]  # by key: boxes, which may repeat, and their ranks
    layouts: Mapping[str, Sequence[recorded.RecordedLayout]]  # by key
    ranks: Sequence[int]  # that get a file, which may stay empty


class _WrittenItem(NamedTuple):
    box: Box | None  # None for an object
    file: str
    offset: int
    length: int


def write(contents: ExportContents, output: Output) -> Path:
    mesh, placements = contents.options.mesh, contents.options.placements
    if mesh is None or placements is None:
        sharding = _as_stored(contents)
    else:
        sharding = _for_mesh(contents.planned, Mesh.parse(mesh), placements)
    files = {rank: output.create(f"__{rank}_0.distcp") for rank in sharding.ranks}
    ends = Counter[int]()

    def reserve(box: Box | None, rank: int, length: int) -> _WrittenItem:
        ends[rank] += length
        return _WrittenItem(box, files[rank], ends[rank] - length, length)

    items: dict[str, list[_WrittenItem]] = {}  # by new name
    imports = {}
    for key, stored in output.sound_objects():
        imports[key] = imports_in(stored)
        output.findings += hazard_findings(key, imports[key], contents.options.allow_code)
        rank = (stored.item.rank or 0) if mesh is None else sharding.ranks[0]
        (item,) = items[contents.names[key]] = [reserve(None, rank, stored.length)]
        output.copy_bytes(stored, 0, stored.length, item.file, item.offset)
    output.findings += foreign_findings(imports)

    tensors, targets, load = contents.tensors(), {}, Counter[int]()
    for tensor in tensors:
        chunks = list(_deduplicated(tensor, *sharding.holders[tensor.key], load))
        zips = [_chunk_archive(tensor.dtype, box[1]) for box, _ in chunks]
        held = [reserve(*chunk, length) for chunk, (_, length) in zip(chunks, zips, strict=True)]
        starts = [i.offset + z.starts[_STORAGE] for i, (z, _) in zip(held, zips, strict=True)]
        items[tensor.name] = held
        targets[tensor.name] = Targets([box for box, _ in chunks], [i.file for i in held], starts)
    for rank, end in ends.items():
        output.allocate(files[rank], end)
    crcs = output.copy_tensors(targets, needs_crcs=True)
    for tensor in tensors:
        columns = (targets[tensor.name].boxes, items[tensor.name], crcs[tensor.name])
        for (_, sizes), item, crc in zip(*columns, strict=True):
            for start, data in _chunk_archive(tensor.dtype, sizes)[0].frame({_STORAGE: crc}):
                output.write(item.file, item.offset + start, data)

    attributes: dict[str, object] = {VERSION_NAME: VERSION}
    if layouts := {t.name: sharding.layouts[t.key] for t in tensors if t.key in sharding.layouts}:
        attributes[recorded.ATTRIBUTE] = recorded.encode(layouts)
    paths = {name: path for name, path in contents.paths.items() if name in items}
    with open(output.folder / names.METADATA, "xb") as file:
        file.writelines(_metadata({t.name: t for t in tensors}, items, paths, attributes))
    return output.folder


@lru_cache(maxsize=1024)
def _chunk_archive(dtype: str, sizes: tuple[int, ...]) -> tuple[ZipLayout, int]:
    """The layout of one chunk's item, and its length."""
    description = pickling.whole_pickle(pickling.pickled_tensor(dtype, sizes, "0"))
    layout = archives.item_layout(description, {_STORAGE: prod(sizes) * item_size(dtype)})
    return layout, layout.length


def _as_stored(contents: ExportContents) -> _Distribution:
    index = contents.reader.index
    present = (names.writing_rank(name) or 0 for name in index.listing)
    ranks = {0, *np.maximum(index.file_ranks, 0).tolist()}
    ranks |= {rank for rank in present if rank < (index.world_size or 0)}
    holders = {}
    for tensor in contents.tensors():
        own = contents.reader.index_for(tensor.key, contents.options.rank)
        stored = own.tensors[tensor.key]
        boxes, writers = stored.chunks, np.maximum(own.rank[stored.rows], 0)
        # Only empty chunks can be out of bounds here, and only an empty tensor can have none.
        inside = ((boxes.offsets >= 0) & (boxes.ends <= np.array(tensor.shape))).all(axis=1)
        whole = Boxes.whole(tensor.shape), np.zeros(1, np.int64)
        holders[tensor.key] = (boxes[inside], writers[inside]) if inside.any() else whole
    try:
        layouts = recorded.decode(index.recorded) if index.recorded else {}
    except CheckpointError:
        layouts = {}  # they only describe the chunks, and `check` reports them
    return _Distribution(holders, layouts, sorted(ranks))


def _for_mesh(
    tensors: Sequence[ExportedTensor], mesh: Mesh, given: PlacementsSpec
) -> _Distribution:
    placements = resolve_placements(given, {t.name: t.shape for t in tensors}, mesh)
    holders, layouts = {}, {}
    for tensor in tensors:
        chosen = placements[tensor.name]
        if is_scattered(tensor.shape, mesh.shape, chosen):
            raise UsageError(
                f"[{', '.join(map(str, chosen))}] gives a rank elements of {quoted(tensor.name)} "
                "that are not one box, which DCP cannot store. Use Shard(dim) for it."
            )
        holders[tensor.key] = shard_boxes(tensor.shape, mesh.shape, chosen), mesh.ranks.ravel()
        spelled = format_placements(chosen)
        layouts[tensor.key] = [recorded.RecordedLayout(mesh.ranks, mesh.names, spelled)]
    return _Distribution(holders, layouts, sorted(mesh.ranks.ravel().tolist()))


def _deduplicated(
    tensor: ExportedTensor, boxes: Boxes, ranks: Ints, load: Counter[int]
) -> Iterator[tuple[Box, int]]:
    """One chunk for each offset, as DCP requires, which its least loaded holder writes."""
    groups: dict[tuple[int, ...], list[tuple[Box, int]]] = {}
    for box, rank in zip(boxes, ranks.tolist(), strict=True):
        groups.setdefault(box[0], []).append((box, rank))
    for group in groups.values():
        box, rank = min(group, key=lambda chunk: (-prod(chunk[0][1]), load[chunk[1]]))
        load[rank] += prod(box[1]) * item_size(tensor.dtype)
        yield box, rank


def _metadata(
    tensors: Mapping[str, ExportedTensor],
    items: Mapping[str, Sequence[_WrittenItem]],
    paths: Mapping[str, KeyPath],
    attributes: Mapping[str, object],
) -> Iterator[bytes]:
    """All are by new name, and `paths` gives the order."""
    yield pickling.START
    for slot, value in enumerate(_SHARED.values()):
        yield value + pickle.BINPUT + bytes([slot]) + pickle.POP
    yield instance(named(f"{_MODULE}.Metadata")) + pickle.EMPTY_DICT + pickle.MARK
    yield dump("state_dict_metadata") + pickle.EMPTY_DICT
    for name in paths:
        yield dump(name) + _description(tensors.get(name), items[name]) + pickle.SETITEM
    yield dump("storage_data") + pickle.EMPTY_DICT
    fqn = Pickled(pickle.BINGET + _KEY_SLOT)
    for name in paths:
        yield dump(name) + pickle.BINPUT + _KEY_SLOT + pickle.POP
        for row, (box, file, offset, length) in enumerate(items[name]):
            where = {"index": row, "offset": _size(box[0])} if box else {"index": None}
            yield _record("Index", fqn=fqn, **where)
            yield _record("Place", relative_path=file, offset=offset, length=length)
            yield pickle.SETITEM
    storage_meta = dict.fromkeys(("checkpoint_id", "save_id", "load_id"))
    fields = {
        "planner_data": paths,
        "storage_meta": instance(named(f"{_MODULE}.StorageMeta"), storage_meta | {"modules": []}),
        "version": "1.0.0",
        **attributes,
    }
    for name, field in fields.items():
        yield dump(name) + dump(field)
    yield pickle.SETITEMS + pickle.BUILD + pickling.STOP


def _description(tensor: ExportedTensor | None, items: Sequence[_WrittenItem]) -> Pickled:
    if tensor is None:
        return instance(named(f"{_MODULE}.BytesStorageMetadata"))
    layout = call(named("torch.serialization._get_layout"), "torch.strided")
    contiguous = call(named(f"{_MODULE}._MEM_FORMAT_ENCODING"), 0)
    properties = (named(f"torch.{tensor.dtype}"), layout, False, contiguous, False)
    boxes = (item.box for item in items if item.box)
    chunks = [_record("Chunk", offsets=_size(o), sizes=_size(n)) for o, n in boxes]
    fields = {
        "properties": instance(named(f"{_MODULE}.TensorProperties"), properties),
        "size": _size(tensor.shape),
        "chunks": chunks,
    }
    return instance(named(f"{_MODULE}.TensorStorageMetadata"), fields)


def _record(cls: str, **fields: object) -> Pickled:
    return instance(_RECALL[cls], {_RECALL[name]: value for name, value in fields.items()})


def _size(sizes: tuple[int, ...]) -> Pickled:
    return call(_RECALL["Size"], sizes)
