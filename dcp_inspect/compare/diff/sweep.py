"""Read one tensor's part of a cell slab by slab, in row-major order.

Such slabs meet a row-major chunk in consecutive runs of its bytes. So however the other tensor is
sharded, each chunk is read once, from front to back, and its CRC is verified on the way. A chunk
that cannot be read like this is first copied to a temporary file.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from math import prod
from typing import IO, NamedTuple

import numpy as np

from dcp_inspect.formats.index import IN_SAFETENSORS, RAW, Item
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, clip
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.values.chunk import Headers, open_chunk
from dcp_inspect.values.prefetch import Prefetch

_SMALLEST_READ = 4096


class Part(NamedTuple):
    item: Item
    box: Box
    values: Raw


class _Run:
    """The values of a box in row-major order, handed out in any lengths."""

    def __init__(self, box: Box, blocks: Iterator[Raw]) -> None:
        self.box, self.left = box, prod(box[1])
        self._blocks = blocks
        self._ahead: Raw = np.empty(0)

    def take(self, count: int) -> Raw:
        self.left -= count
        taken = []
        while count:
            if not len(self._ahead):
                self._ahead = next(self._blocks).ravel()
            taken.append(self._ahead[:count])
            self._ahead = self._ahead[count:]
            count -= len(taken[-1])
        if not self.left:
            next(self._blocks, None)  # where a wrong CRC raises
        return taken[0] if len(taken) == 1 else np.concatenate(taken)


class Sweep(ExitStack):
    """`read` takes the slabs of the box that the items tile, in order."""

    def __init__(self, fetched: Prefetch, headers: Headers, items: Sequence[Item]) -> None:
        super().__init__()
        self._fetched, self._headers, self._items = fetched, headers, items
        self._boxes = Boxes.of(((i.offsets, i.sizes) for i in items), len(items[0].sizes))
        self._runs: dict[int, list[_Run]] = {}
        self._scratch: IO[bytes] | None = None
        self.abreast = _most_abreast(self._boxes)

    def read(self, slab: Box, slab_bytes: int) -> list[Part]:
        parts = []
        for row in clip(self._boxes, *slab)[0].tolist() if len(self._items) > 1 else [0]:
            if row not in self._runs:
                self._runs[row] = self._open(self._items[row], slab_bytes)
            for run in self._runs[row]:
                if box := overlap(run.box, slab):
                    parts.append(
                        Part(self._items[row], box, run.take(prod(box[1])).reshape(box[1]))
                    )
            self._runs[row] = [run for run in self._runs[row] if run.left]
        return parts

    def _open(self, item: Item, slab_bytes: int) -> list[_Run]:
        # Small items are held whole, but not so many at once that they add up.
        chunk = open_chunk(self._fetched.bytes_of(item), self._headers, self.abreast <= 64)
        # Each open compressed item keeps a buffer and a file of its own.
        compressed = item.transforms not in ((), (RAW,), (IN_SAFETENSORS,))
        read_bytes = max(_SMALLEST_READ, slab_bytes // self.abreast)
        if chunk.is_row_major() and not (compressed and self.abreast > 1):
            blocks = (values for _, values in chunk.blocks(read_bytes))
            return [_Run((item.offsets, item.sizes), blocks)]
        read_bytes = max(_SMALLEST_READ, read_bytes // (1 + chunk.length // BLOCK_BYTES))
        return [self._staged(item, box, values, read_bytes) for box, values in chunk.blocks()]

    def _staged(self, item: Item, box: Box, values: Raw, read_bytes: int) -> _Run:
        if self._scratch is None:
            spool = tempfile.SpooledTemporaryFile(BLOCK_BYTES // 2)  # noqa: SIM115
            self._scratch = self.enter_context(spool)
        start = self._scratch.seek(0, 2)
        self._scratch.write(values.ravel().view(np.uint8).data)
        offsets = tuple(a + b for a, b in zip(item.offsets, box[0], strict=True))
        blocks = _read_back(self._scratch, start, values.nbytes, values.dtype, read_bytes)
        return _Run((offsets, box[1]), blocks)


def _read_back(
    file: IO[bytes], start: int, length: int, dtype: np.dtype[np.generic], read_bytes: int
) -> Iterator[Raw]:
    step = read_bytes - read_bytes % dtype.itemsize
    for at in range(0, length, step):
        file.seek(start + at)
        yield np.frombuffer(file.read(min(step, length - at)), dtype)


def _most_abreast(boxes: Boxes) -> int:
    """How many chunks can be half read at one time: those that share a first index."""
    if len(boxes) == 1:
        return 1
    starts, ends = np.sort(boxes.offsets[:, 0]), np.sort(boxes.ends[:, 0])
    begun, ended = (np.searchsorted(edges, starts, "right") for edges in (starts, ends))
    return int((begun - ended).max())


def overlap(first: Box, second: Box) -> Box | None:
    """`clip` for a single pair, without the cost of making arrays."""
    if first == second:
        return first
    low = tuple(map(max, first[0], second[0]))
    columns = zip(low, *first, *second, strict=True)
    sizes = tuple(min(o1 + n1, o2 + n2) - start for start, o1, n1, o2, n2 in columns)
    return (low, sizes) if min(sizes) > 0 else None
