"""Put a tensor, or a selection of it, together from its chunks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.formats.index import Index, Item, TensorEntry
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, coverage
from dcp_inspect.geometry.selection import Selection, slices
from dcp_inspect.storage.store import Store
from dcp_inspect.tasks import batched_by_weight, run_tasks
from dcp_inspect.values.chunk import Chunk, Headers, open_chunk
from dcp_inspect.values.prefetch import Prefetch
from dcp_inspect.values.torch_values import empty_raw
from dcp_inspect.wording import quoted, rank_list, region, shape_text, some

_BATCH_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Piece:
    """One part of the output, and the stored copies that can each fill it."""

    copies: tuple[Item, ...]
    part: Box
    within: Selection

    @property
    def is_whole(self) -> bool:
        return self.within.counts == self.copies[0].sizes


@dataclass(frozen=True)
class Assembly:
    """All that a read needs from the index. It is small, and can be sent to a worker."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]


def plan_read(
    index: Index, key: str, selection: Selection | None = None, rank: int | None = None
) -> Assembly:
    """Raises unless the chunks cover the selection exactly once. `rank` chooses among copies."""
    tensor = index.tensor(key)
    require_agreed(index, key)
    if selection is None:
        _require_known_shape(index, tensor)
        selection = Selection.whole(tensor.shape)
        if len(tensor.chunks) == 1 and tensor.chunks.box(0) == (selection.starts, tensor.shape):
            only = Piece(
                (index.chunk_item(tensor, 0),), (selection.starts, tensor.shape), selection
            )
            return Assembly(key, tensor.dtype, tensor.shape, (only,) if tensor.numel else ())
    parts = selection.project(tensor.chunks)
    rows = np.flatnonzero((parts.sizes > 0).all(axis=1)).tolist()
    found = zip((index.chunk_item(tensor, row) for row in rows), parts[rows], strict=True)
    pieces = []
    for (offsets, sizes), group in groupby(found, lambda pair: (pair[0].offsets, pair[0].sizes)):
        copies, (part, *_) = zip(*group, strict=True)
        _require_in_bounds(tensor, offsets, sizes)
        pieces.append(Piece(preferred(copies, rank), part, selection.within(part, offsets)))
    _require_covered(index, tensor, selection, [piece.part for piece in pieces])
    return Assembly(key, tensor.dtype, selection.counts, tuple(pieces))


def preferred(copies: Sequence[Item], rank: int | None) -> tuple[Item, ...]:
    chosen = [copy for copy in copies if rank is not None and copy.rank == rank]
    return tuple(dict.fromkeys(chosen or copies))


def require_agreed(index: Index, key: str) -> None:
    if key in index.conflicts:
        cure = (
            "Pass rank= to read one rank's."
            if index.dialect.metadata_per_rank
            else "Open one file."
        )
        raise UsageError(
            f"{quoted(key)} has no one value: {some(index.conflicts[key])} and an earlier file "
            f"give it different shapes or dtypes. {cure}"
        )


def copies_differ(copies: Sequence[Item]) -> UsageError:
    ranks = [copy.rank for copy in copies if copy.rank is not None]
    holders = rank_list(ranks) if ranks else some([copy.file for copy in copies])
    cure = "Pass rank= to read one rank's." if ranks else "Open one of these files."
    return UsageError(
        f"{quoted(copies[0].key)} has no one value: {holders} each stored it, and the copies "
        f"differ. {cure}"
    )


def _require_known_shape(index: Index, tensor: TensorEntry) -> None:
    """Safetensors shards do not say how large the tensor is, so a lost one may hide its end."""
    if not index.dialect.self_describing_files or not index.unreadable_files or not tensor.shape:
        return
    groups = {names.shard_group(index.file_names[file]) for file in index.file[tensor.rows]}
    for name, cause in index.unreadable_files.items():
        if names.shard_group(name) in groups - {None}:
            raise DamageError(
                f"{quoted(tensor.key)} may be larger than the {shape_text(tensor.shape)} that can "
                f"be seen; a slice with explicit bounds still reads. {cause}",
                cause.code,
            )


def _require_in_bounds(tensor: TensorEntry, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    if any(o < 0 or o + n > end for o, n, end in zip(offsets, sizes, tensor.shape, strict=True)):
        raise DamageError(
            f"Cannot read {quoted(tensor.key)}: its chunk {region(offsets, sizes)} lies outside "
            f"its shape {shape_text(tensor.shape)}. Run check() for what is affected.",
            "chunk-out-of-bounds",
        )


def _require_covered(
    index: Index, tensor: TensorEntry, selection: Selection, parts: list[Box]
) -> None:
    ndim = len(tensor.shape)
    gaps, overlaps = coverage(Boxes.of(parts, ndim), (0,) * ndim, selection.counts)
    faults = (
        (gaps, "no chunk covers", "chunk-gap"),
        (overlaps, "several chunks claim", "chunk-overlap"),
    )
    for regions, verb, code in faults:
        if len(regions):
            more = f" and {len(regions) - 1:,} more regions" if len(regions) > 1 else ""
            cause = next(iter(index.unreadable_files.values()), "Run check() for the likely cause.")
            raise DamageError(
                f"Cannot read {quoted(tensor.key)}: {verb} "
                f"{region(*selection.bounds(regions.box(0)))}{more}. Slices elsewhere still read. "
                f"{cause}",
                code,
            )


@dataclass
class TensorReader:
    """Reads assemblies. Keep one for a job: it remembers safetensors headers.

    With `threads`, large or remote pieces are read at the same time.
    """

    store: Store
    advance: Callable[[int], None] = lambda _: None
    threads: bool = False
    headers: Headers = field(default_factory=dict)

    def read(self, assembly: Assembly) -> Raw:
        return self.read_many([assembly])[0]

    def read_many(self, assemblies: Sequence[Assembly]) -> list[Raw]:
        """Small items that lie side by side are fetched together, whichever tensors they are of."""
        outputs = [empty_raw(a.shape, a.dtype, quoted(a.key)) for a in assemblies]
        pairs = zip(assemblies, outputs, strict=True)
        jobs = [(output[slices(p.part)], p) for assembly, output in pairs for p in assembly.pieces]
        jobs.sort(key=lambda job: (job[1].copies[0].file or "", job[1].copies[0].file_offset))
        batches = list(batched_by_weight(jobs, _job_bytes, _BATCH_BYTES))
        large = sum(output.nbytes for output in outputs) > 4 * _BATCH_BYTES
        if self.threads and len(batches) > 1 and (large or self.store.is_remote):
            deque(run_tasks(self._fill_all, batches, _batch_bytes, advance=self.advance), 0)
        else:
            for batch in batches:
                self._fill_all(batch)
                self.advance(_batch_bytes(batch))
        return outputs

    def _fill_all(self, jobs: list[tuple[Raw, Piece]]) -> None:
        wanted = (piece.copies[0] for _, piece in jobs if piece.is_whole)
        fetched = Prefetch(self.store, wanted)
        twins: dict[tuple[object, ...], Chunk] = {}
        for view, piece in jobs:
            item = piece.copies[0]
            likeness = (item.dtype, item.sizes, item.file_length, item.transforms)
            simple = piece.is_whole and len(piece.copies) == 1 and likeness in twins
            if not (simple and twins[likeness].read_twin(fetched.bytes_of(item), view)):
                chunk = self._fill(view, piece, fetched)
                if chunk.is_held_plainly():
                    twins[likeness] = chunk

    def _fill(self, view: Raw, piece: Piece, fetched: Prefetch) -> Chunk:
        """Use the first intact copy, and require the other intact ones to agree with it."""
        first: Chunk | None = None
        errors = []
        for copy in piece.copies:
            try:
                chunk = open_chunk(
                    fetched.bytes_of(copy), self.headers, piece.is_whole and not first
                )
                if first is None:
                    chunk.read_into(view, piece.within)
                    first = chunk
                elif not _agree(first, chunk, view, piece.within):
                    raise copies_differ(piece.copies)
            except DamageError as error:
                errors.append(error)
        if first is None:
            raise errors[0]
        return first


def _agree(first: Chunk, other: Chunk, values: Raw, selection: Selection) -> bool:
    if first.crc is not None and (first.crc, first.spec) == (other.crc, other.spec):
        return True
    again = np.empty(values.shape, values.dtype)
    other.read_into(again, selection)
    return bool(np.array_equal(again, values))


def _job_bytes(job: tuple[Raw, Piece]) -> int:
    return job[0].nbytes


def _batch_bytes(jobs: list[tuple[Raw, Piece]]) -> int:
    return sum(map(_job_bytes, jobs))
