"""Go through values: in batches, on any executor, verified, and all from one save."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, pairwise, product
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from dcp_inspect.errors import UNREADABLE, CheckpointError, DamageError
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes
from dcp_inspect.geometry.selection import slices
from dcp_inspect.progress import progress
from dcp_inspect.storage.checksums import PartialCrc, Span, span_crcs
from dcp_inspect.storage.read_ahead import ExpectedRead, run_reading_tasks
from dcp_inspect.storage.snapshot import Watched, require_unchanged, unchanged
from dcp_inspect.storage.store import BLOCK_BYTES, FileInfo, Store, files_kept_open
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.expected_reads import all_of, edges_of, reads_of_source
from dcp_inspect.values.prefetch import is_small
from dcp_inspect.values.reading import OpenChecksum, Reading, StoredItem, VerifiedItems
from dcp_inspect.values.source import Source

BATCH_BYTES = BLOCK_BYTES
_PIECE_BYTES = 4 * 2**20


class Readable(Protocol):
    """A tensor source, or an object."""

    @property
    def nbytes(self) -> int: ...

    def stored_items(self) -> Iterator[StoredItem]: ...


Input = TypeVar("Input", bound=Readable)
Detail = TypeVar("Detail")
Answer = TypeVar("Answer")


@dataclass(slots=True)
class Unit(Generic[Input, Detail]):
    """The least that one worker does: some inputs, with whatever else its work needs to know."""

    inputs: Sequence[Input]
    detail: Detail
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = sum([source.nbytes for source in self.inputs])


@dataclass
class _Batch:
    work: Callable[[Any, Reading], Any]
    units: list[Unit[Any, Any]]
    items: list[StoredItem]
    nbytes: int
    verify: bool
    scratch: str | None
    verified: VerifiedItems | None

    def run(self) -> list[tuple[Any, list[OpenChecksum]]]:
        with files_kept_open():
            reading = Reading(self._worth_reading_whole(), self.verify, self.scratch, self.verified)
            try:
                return [self._answer(unit, reading) for unit in self.units]
            finally:
                reading.end_unit()

    def expected_reads(self) -> Iterator[ExpectedRead]:
        """What `run` will ask of remote storage."""
        snapshots = {stored.snapshot for stored in self.items}
        if not any(snapshot.store.reads_concurrently for snapshot in snapshots):
            return
        for stored in self._worth_reading_whole():
            if is_small(stored.item):
                yield from all_of(stored)
        for unit in self.units:
            for readable in unit.inputs:
                if isinstance(readable, Source):
                    yield from reads_of_source(readable, self._must_verify)
                    continue
                for stored in readable.stored_items():
                    yield from all_of(stored) if readable.nbytes else edges_of(stored)

    def _worth_reading_whole(self) -> list[StoredItem]:
        """Slices of items are not worth the whole items, unless those have to be verified."""
        stored_bytes = sum(stored.item.file_length for stored in self.items)
        if stored_bytes < 2 * self.nbytes + 2048 * len(self.units):
            return self.items
        return [stored for stored in self.items if self._must_verify(stored)]

    def _must_verify(self, stored: StoredItem) -> bool:
        return self.verify and stored not in (self.verified or ())

    def _answer(self, unit: Unit[Any, Any], reading: Reading) -> tuple[Any, list[OpenChecksum]]:
        try:
            return self.work(unit, reading), reading.end_unit()
        except UNREADABLE as error:
            error.__context__ = None  # as its traceback, this would keep buffers alive
            reading.end_unit()
            return error.with_traceback(None), []


@contextmanager
def scan(
    work: Callable[[Unit[Input, Detail], Reading], Answer],
    units: Iterable[Unit[Input, Detail]],
    label: str,
    total_bytes: int,
    executor: Executor | None = None,
    *,
    verify: bool = True,
    verified: VerifiedItems | None = None,
    scratch: str | None = None,
    weight: Callable[[Unit[Input, Detail]], int] = lambda unit: unit.nbytes,
) -> Iterator[Iterator[tuple[Unit[Input, Detail], Answer | CheckpointError]]]:
    """Gives each unit, in order, with what `work` returned or with why it cannot be read.

    An answer comes only once all that its unit read is verified. Leaving the block stops the
    workers, and raises `ChangedError` if a file that was read is no longer the one that was opened:
    so publish a result only after it. `total_bytes` is the sum of the units' `nbytes`. A batch
    has units up to a `weight` of `BATCH_BYTES`.
    """
    watched: Watched = {}
    sent: deque[_Batch] = deque()
    is_long = total_bytes > 2 * BATCH_BYTES

    def batches() -> Iterator[_Batch]:
        for group in batched_by_weight(units, weight, BATCH_BYTES):
            items = [s for unit in group for source in unit.inputs for s in source.stored_items()]
            for snapshot, item, listed, _ in items:
                if snapshot not in watched and is_long:
                    require_unchanged(snapshot.store, snapshot.metadata)  # before hours are spent
                files = watched.setdefault(snapshot, {})
                if item.file is not None:
                    files[item.file] = listed
            nbytes = sum(unit.nbytes for unit in group)
            sent.append(_Batch(work, group, items, nbytes, verify, scratch, verified))
            yield sent[-1]

    def results(advance: Callable[[int], None]) -> Generator[Any, None, None]:
        pending = batches()
        first = next(pending, None)
        tasks = chain([first], pending) if first else ()
        if executor or is_long or any(snapshot.store.is_remote for snapshot in watched):
            weigh = attrgetter("nbytes")
            answers = run_reading_tasks(
                _Batch.run, tasks, weigh, _Batch.expected_reads, executor, advance
            )
        else:
            answers = (batch.run() for batch in tasks)  # too little to start threads for
        waiting: list[tuple[Unit[Any, Any], Any, list[OpenChecksum]]] = []
        with closing(answers):
            for found in answers:
                for unit, (answer, left_open) in zip(sent.popleft().units, found, strict=True):
                    if left_open or waiting:
                        waiting.append((unit, answer, left_open))
                    else:
                        yield unit, answer
        wrong = _wrong_checksums((one for *_, left in waiting for one in left), executor)
        for unit, answer, left_open in waiting:
            faults = (_fault(one, wrong) for one in left_open if (one.store, one.span) in wrong)
            yield unit, next(faults, answer)

    with (
        unchanged(watched),
        progress(label, total_bytes) as advance,
        closing(results(advance)) as answers,
    ):
        yield answers


def _wrong_checksums(
    checksums: Iterable[OpenChecksum], executor: Executor | None
) -> dict[tuple[Store, Span], int]:
    """Join what the units read of each storage, and read only the rest."""
    by_store: dict[Store, dict[Span, OpenChecksum]] = {}
    for one in checksums:
        if (first := by_store.setdefault(one.store, {}).setdefault(one.span, one)) is not one:
            first.summed.runs += one.summed.runs
    wrong: dict[tuple[Store, Span], int] = {}
    for store, found in by_store.items():
        gaps = {span: list(_unread_pieces(span, one.summed)) for span, one in found.items()}
        known = {
            span: _sound_pieces(store, one.listed, span, one.recorded)
            for span, one in found.items()
        }
        unknown = [gap for span in found for gap in gaps[span] if gap not in known[span]]
        with progress("Verifying", sum(gap.length for gap in unknown)) as advance:
            read = dict(zip(unknown, span_crcs(store, unknown, executor, advance), strict=True))
        for span, one in found.items():
            sums = {gap: read[gap] if gap in read else known[span][gap] for gap in gaps[span]}
            runs = ((gap.start - span.start, gap.length, crc) for gap, crc in sums.items())
            if (crc := one.summed.completed(runs)) != one.recorded:
                wrong[store, span] = crc
            else:
                known[span] |= {gap: crc for gap, crc in sums.items() if gap.length == _PIECE_BYTES}
    return wrong


def _unread_pieces(storage: Span, summed: PartialCrc) -> Iterator[Span]:
    for start, length in summed.gaps():
        cuts = range(start + -start % _PIECE_BYTES, start + length, _PIECE_BYTES)
        for first, last in pairwise(dict.fromkeys([start, *cuts, start + length])):
            yield Span(storage.file, storage.start + first, last - first)


@lru_cache(maxsize=4096)
def _sound_pieces(
    store: Store, listed: FileInfo | None, storage: Span, recorded: int
) -> dict[Span, int]:
    """The CRCs of pieces that once added up to the recorded one, and so stand in for their bytes.

    Without them, each tensor of a large shared storage would cost a read of all of it.
    """
    return {}


def _fault(one: OpenChecksum, wrong: dict[tuple[Store, Span], int]) -> DamageError:
    return one.wrong_crc(ItemBytes(one.store, one.item), wrong[one.store, one.span], one.recorded)


def answered(answer: Answer | CheckpointError) -> Answer:
    """For a job that ends at its first fault."""
    if isinstance(answer, CheckpointError):
        raise answer
    return answer


def cells(sources: Sequence[Source], leading_dims: int | None = None) -> Boxes:
    """The smallest boxes, in row-major order, that no natural part of any source reaches across.

    Each makes a unit of work that reads nothing twice. Only `leading_dims` dimensions are cut.
    """
    binding = [source for source in sources if not source.cuts_freely] or sources
    tilings, shape = [source.boxes for source in binding], sources[0].shape
    if not all(shape) or any(len(boxes) == 1 for boxes in tilings):
        return Boxes.whole(shape)[: all(shape)]
    starts = np.concatenate([boxes.offsets for boxes in tilings])
    ends = np.concatenate([boxes.ends for boxes in tilings])
    bands = []
    for dim, size in enumerate(shape):
        order = np.argsort(starts[:, dim], kind="stable")
        low, reach = starts[order, dim][1:], np.maximum.accumulate(ends[order, dim])[:-1]
        cuts = low[low >= reach].tolist() if leading_dims is None or dim < leading_dims else []
        bands.append([(a, b - a) for a, b in zip([0, *cuts], [*cuts, size], strict=True)])
    table = np.array(list(product(*bands)), np.int64)
    return Boxes(table[:, :, 0], table[:, :, 1])


def fill(
    targets: Sequence[tuple[Source, Raw]],
    verify: bool = True,
    verified: VerifiedItems | None = None,
) -> None:
    """Read each source into its array."""
    units = [
        Unit([part], output if part is source else output[slices(box)])
        for source, output in targets
        if output.size
        for part, box in natural_parts(source)
    ]
    # Small items that lie side by side are fetched together, whichever tensors they are of.
    units.sort(key=_place)
    total = sum(output.nbytes for _, output in targets)
    with scan(_fill, units, "Reading", total, verify=verify, verified=verified) as answers:
        for _, answer in answers:
            answered(answer)


def natural_parts(source: Source) -> Iterable[tuple[Source, Box]]:
    if type(source).boxes is Source.boxes:
        return [(source, source.whole)]
    return zip(source.split(source.boxes), source.boxes, strict=True)


def _place(unit: Unit[Source, Raw]) -> tuple[str, int]:
    first = next(unit.inputs[0].stored_items(), None)
    return (first.item.file or "", first.item.file_offset) if first else ("", 0)


def _fill(unit: Unit[Source, Raw], reading: Reading) -> None:
    (source,) = unit.inputs
    source.read_into(unit.detail, source.whole, reading)
