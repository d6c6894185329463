"""Write an export as a standard DCP folder: one data file for each rank, and `.metadata`.

Every item gets its place first. Workers fill in the values, and then each gets its zip around it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from dcp_inspect.export.imports import foreign_findings, hazard_findings
from dcp_inspect.export.options import VERSION, VERSION_NAME
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.export.writers.bands import Targets
from dcp_inspect.export.writers.dcp_sharding import Sharding, sharding_of
from dcp_inspect.export.writers.output import Output
from dcp_inspect.formats import names, recorded
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.values.imports import imports_in
from dcp_inspect.writing.archives import chunk_archive
from dcp_inspect.writing.dcp_metadata import WrittenItem, WrittenKey, metadata_pickle


class _DataFiles:
    """Hands out places in the ranks' files, one after the other."""

    def __init__(self, output: Output, ranks: Sequence[int]) -> None:
        self._names = {rank: output.create(names.data_file(rank, 0)) for rank in ranks}
        self.sizes = Counter[str]()

    def reserve(self, rank: int, box: Box | None, length: int) -> WrittenItem:
        name = self._names[rank]
        item = WrittenItem(box, name, self.sizes[name], length)
        self.sizes[name] += length
        return item


def write(contents: ExportContents, output: Output) -> Path:
    sharding = sharding_of(contents)
    files = _DataFiles(output, sharding.ranks)
    written = _write_objects(contents, output, sharding, files)
    written |= _write_tensors(contents, output, sharding, files)
    in_order = {name: written[name] for name in contents.paths if name in written}
    with open(output.folder / names.METADATA, "xb") as file:
        file.writelines(metadata_pickle(in_order, _attributes(contents, sharding)))
    return output.folder


def _write_objects(
    contents: ExportContents, output: Output, sharding: Sharding, files: _DataFiles
) -> dict[str, WrittenKey]:
    written, imports = {}, {}
    for key, stored in output.sound_objects():
        imports[key] = imports_in(stored)
        output.findings += hazard_findings(key, imports[key], contents.options.allow_code)
        rank = (stored.item.rank or 0) if contents.options.mesh is None else sharding.ranks[0]
        item = files.reserve(rank, None, stored.length)
        output.copy_bytes(stored, 0, stored.length, item.file, item.offset)
        name = contents.names[key]
        written[name] = WrittenKey(contents.paths[name], [item])
    output.findings += foreign_findings(imports)
    return written


def _write_tensors(
    contents: ExportContents, output: Output, sharding: Sharding, files: _DataFiles
) -> dict[str, WrittenKey]:
    written, targets = {}, {}
    load = Counter[int]()
    for tensor in contents.tensors():
        items, boxes, starts = [], [], []
        for box, rank in sharding.chunks(tensor, load):
            archive = chunk_archive(tensor.dtype, box[1])
            items.append(files.reserve(rank, box, archive.length))
            boxes.append(box)
            starts.append(items[-1].offset + len(archive.head))
        path = contents.paths[tensor.name]
        written[tensor.name] = WrittenKey(path, items, tensor.dtype, tensor.shape)
        targets[tensor.name] = Targets(boxes, [item.file for item in items], starts)
    for name, size in files.sizes.items():
        output.allocate(name, size)

    crcs = output.copy_tensors(targets)
    for tensor in contents.tensors():
        chunks = targets[tensor.name].boxes, written[tensor.name].items, crcs[tensor.name]
        for (_, sizes), item, crc in zip(*chunks, strict=True):
            archive = chunk_archive(tensor.dtype, sizes)
            output.write(item.file, item.offset, archive.head)
            output.write(item.file, item.offset + archive.tail_start, archive.tail(crc))
    return written


def _attributes(contents: ExportContents, sharding: Sharding) -> Mapping[str, object]:
    attributes: dict[str, object] = {VERSION_NAME: VERSION}
    layouts = {}
    for tensor in contents.tensors():
        if tensor.key in sharding.layouts:
            layouts[tensor.name] = sharding.layouts[tensor.key]
    if layouts:
        attributes[recorded.ATTRIBUTE] = recorded.encode(layouts)
    return attributes
