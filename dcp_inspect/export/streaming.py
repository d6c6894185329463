"""A band's values in row-major slabs, with each stored byte read once and each CRC verified."""

from __future__ import annotations

import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from math import prod
from typing import IO

import numpy as np

from dcp_inspect.export.bands import SMALL_BAND_BYTES, Band
from dcp_inspect.export.sources import Sources
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype, resolve
from dcp_inspect.geometry.boxes import Box, Boxes, clip, slabs
from dcp_inspect.geometry.selection import slices_from
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.values.chunk import Chunk

_CACHE_SIZED_BYTES = 2 * 2**20
_REMOTE_COLUMNS = 4

_Fill = Callable[[Raw], None]
"""Fills a contiguous array with the next values of a row-major box."""


def band_slabs(band: Band, sources: Sources, scratch: str) -> Iterator[tuple[Box, Raw]]:
    """Each array is contiguous, and valid until the next one. `scratch` is a folder to spill to."""
    dtype = raw_dtype(band.stored_dtype)
    if band.weight <= SMALL_BAND_BYTES:
        values = np.empty(band.box[1], dtype)
        for piece in band.pieces:
            sources.chunk(piece.copies).read_into(values[slices_from(band.box[0], piece.part)])
        yield band.box, values
        return
    with ExitStack() as stack:
        boxes, fills = _row_major_runs(band, sources, scratch, stack)
        few_reads = sources.store.is_remote or len(fills) > 1
        width = max(dtype.itemsize, item_size(band.dtype), 4 * (band.dtype != band.stored_dtype))
        numel = (BLOCK_BYTES if few_reads else _CACHE_SIZED_BYTES) // width
        buffer, spare = np.empty(numel, dtype), np.empty(numel, dtype)
        for slab in slabs(*band.box, numel):
            values = buffer[: prod(slab[1])].reshape(slab[1])
            rows, parts = clip(boxes, *slab)
            for row, part in zip(rows.tolist(), parts, strict=True):
                _fill_view(values[slices_from(slab[0], part)], fills[row], spare)
            yield slab, values


def as_bytes(values: Raw) -> memoryview:
    """The row-major bytes: the array's own, if it is contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _fill_view(view: Raw, fill: _Fill, spare: Raw) -> None:
    if view.flags.c_contiguous:
        fill(view)
    else:
        fill(spare[: view.size])
        view[...] = spare[: view.size].reshape(view.shape)


def _row_major_runs(
    band: Band, sources: Sources, scratch: str, stack: ExitStack
) -> tuple[Boxes, list[_Fill]]:
    """Boxes that tile the band, each of which can be read front to back.

    A chunk is spilled to disk block by block if it is stored in another order, or if keeping many
    like it open would cost a decompressed copy each or a small request for each slab.
    """
    runs: list[tuple[Box, _Fill]] = []
    spill: IO[bytes] | None = None
    crowded = sources.store.is_remote and len(band.pieces) > _REMOTE_COLUMNS
    for piece in band.pieces:
        chunk = sources.chunk(piece.copies, whole=False)
        unpacked = chunk.source.length != chunk.source.item.file_length and len(band.pieces) > 1
        if chunk.is_row_major() and not crowded and not unpacked:
            runs.append((piece.part, _from_chunk(chunk)))
            continue
        spill = spill or stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        for (offsets, sizes), values in chunk.blocks():
            origin = tuple(a + b for a, b in zip(piece.part[0], offsets, strict=True))
            runs.append(((origin, sizes), _from_file(spill, spill.tell())))
            spill.write(as_bytes(values))
    return Boxes.of([box for box, _ in runs], len(band.box[1])), [fill for _, fill in runs]


def _from_chunk(chunk: Chunk) -> _Fill:
    position = crc = 0

    def fill(values: Raw) -> None:
        nonlocal position, crc
        data = as_bytes(values)
        chunk.source.read_into(chunk.start + position, data)
        position += len(data)
        if chunk.crc is not None and chunk.archive and chunk.record:
            crc = zlib.crc32(data, crc)
            if position == chunk.length:
                chunk.archive.verify(chunk.record, crc)
        resolve(values, chunk.spec, chunk.big_endian)

    return fill


def _from_file(file: IO[bytes], position: int) -> _Fill:
    def fill(values: Raw) -> None:
        nonlocal position
        file.seek(position)
        as_bytes(values)[:] = file.read(values.nbytes)
        position += values.nbytes

    return fill
