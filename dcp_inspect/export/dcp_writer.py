"""A standard DCP folder: `.metadata`, and one data file for each rank."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from math import prod

import numpy as np

from dcp_inspect.export import pickles
from dcp_inspect.export.bands import Targets
from dcp_inspect.export.copying import OutputFiles
from dcp_inspect.export.dcp_metadata_writer import Stored, metadata_pickle
from dcp_inspect.export.job import Job, Tensor
from dcp_inspect.export.options import VERSION, VERSION_NAME
from dcp_inspect.export.sharding import Sharding
from dcp_inspect.export.sources import blocks
from dcp_inspect.export.zips import TORCH_RECORDS, ZipLayout
from dcp_inspect.formats import names, recorded
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Boxes

_STORAGE = "data/0"


class _DataFiles:
    """Hands out the next free bytes of each rank's file."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.names = {rank: f"__{rank}_0.distcp" for rank in ranks}
        self._ends = dict.fromkeys(ranks, 0)

    def reserve(
        self, tensor: Tensor | None, boxes: Boxes, ranks: list[int], lengths: list[int]
    ) -> Stored:
        offsets = []
        for rank, length in zip(ranks, lengths, strict=True):
            offsets.append(self._ends[rank])
            self._ends[rank] += length
        files = [self.names[rank] for rank in ranks]
        return Stored(tensor, boxes, files, np.array(offsets), np.array(lengths))


def write(job: Job, sharding: Sharding) -> None:
    files = _DataFiles(sharding.ranks)
    for name in files.names.values():
        job.create(name)
    with closing(OutputFiles(job.folder)) as output:
        stored = _add_objects(job, files, output) | _add_tensors(job, sharding, files, output)
    attributes: dict[str, object] = {VERSION_NAME: VERSION}
    layouts = {t.name: sharding.layouts[t.key] for t in job.tensors if t.key in sharding.layouts}
    if layouts:
        attributes[recorded.ATTRIBUTE] = recorded.encode(layouts)
    in_order = {name: stored[name] for name in job.paths if name in stored}
    paths = {name: job.paths[name] for name in in_order}
    with open(job.folder / names.METADATA, "xb") as file:
        file.writelines(metadata_pickle(in_order, paths, attributes))


def _add_objects(job: Job, files: _DataFiles, output: OutputFiles) -> dict[str, Stored]:
    stored = {}
    for entry, source in job.sound_objects():
        rank = (source.item.rank or 0) if job.options.mesh is None else next(iter(files.names))
        place = stored[entry.name] = files.reserve(None, Boxes.whole(()), [rank], [source.length])
        at = place.offsets.item(0)
        for block in blocks(source, 0, source.length):
            output.write(place.files[0], at, block)
            at += len(block)
    return stored


def _add_tensors(
    job: Job, sharding: Sharding, files: _DataFiles, output: OutputFiles
) -> dict[str, Stored]:
    stored, targets = {}, {}
    for tensor in job.tensors:
        boxes, writers = sharding.chunks[tensor.key]
        layouts = [_item(tensor.dtype, sizes) for _, sizes in boxes]
        lengths = [length for _, length in layouts]
        place = stored[tensor.name] = files.reserve(tensor, boxes, writers.tolist(), lengths)
        starts = place.offsets + np.array([layout.starts[_STORAGE] for layout, _ in layouts])
        targets[tensor.key] = Targets(boxes, place.files, starts)
    crcs = job.copy_tensors(targets, needs_crcs=True)
    for tensor in job.tensors:
        place = stored[tensor.name]
        columns = (place.boxes, place.files, place.offsets.tolist(), crcs[tensor.key].tolist())
        for (_, sizes), file, offset, crc in zip(*columns, strict=True):
            for start, data in _item(tensor.dtype, sizes)[0].frame({_STORAGE: crc}):
                output.write(file, offset + start, data)
    return stored


@lru_cache(maxsize=1024)
def _item(dtype: str, sizes: tuple[int, ...]) -> tuple[ZipLayout, int]:
    """The archive of one chunk, and its length."""
    nbytes = prod(sizes) * item_size(dtype)
    description = pickles.START + pickles.tensor(dtype, sizes, "0", nbytes) + pickles.STOP
    layout = ZipLayout({"data.pkl": description, "byteorder": b"little", _STORAGE: nbytes})
    layout.add("version", TORCH_RECORDS["version"])
    return layout, layout.length
