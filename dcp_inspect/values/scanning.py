"""Go through values: in batches, on any executor, verified, and all from one save.

Every feature that reads values calls `scan`, or `fill` for plain reads into arrays. The package's
docstring says how `Source`, `Reading` and `scan` divide the work.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, pairwise, product
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, Ints
from dcp_inspect.geometry.selection import slices
from dcp_inspect.progress import progress
from dcp_inspect.storage.read_ahead import ExpectedRead, run_reading_tasks
from dcp_inspect.storage.snapshot import Watched, require_unchanged, unchanged
from dcp_inspect.storage.store import BLOCK_BYTES, files_kept_open
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.values.expected_reads import all_of, edges_of, reads_of_source
from dcp_inspect.values.open_checksums import OpenChecksum, first_fault, wrong_checksums
from dcp_inspect.values.prefetch import is_small
from dcp_inspect.values.reading import Reading, StoredItem, VerifiedItems
from dcp_inspect.values.source import Source

BATCH_BYTES = BLOCK_BYTES
_ARCHIVE_OVERHEAD_BYTES = 2048  # about what an item holds beside its values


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
    """One task for the executor. `items` are those that its units may read."""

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
        """All items, if the units need at least half of their values. Else those to be verified."""
        stored_bytes = sum(stored.item.file_length for stored in self.items)
        if stored_bytes < 2 * self.nbytes + _ARCHIVE_OVERHEAD_BYTES * len(self.units):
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
    has units up to a `weight` of `BATCH_BYTES`. `verify`, `verified` and `scratch` go to each
    batch's `Reading`, which explains them.
    """
    watched: Watched = {}
    sent: deque[_Batch] = deque()  # the batches whose answers have not come back yet
    is_long = total_bytes > 2 * BATCH_BYTES

    def batches() -> Iterator[_Batch]:
        for group in batched_by_weight(units, weight, BATCH_BYTES):
            items = _stored_items(group)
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
        first = next(pending, None)  # making it fills `watched`, which shows if a store is remote
        tasks = chain([first], pending) if first else ()
        if executor or is_long or any(snapshot.store.is_remote for snapshot in watched):
            weigh = attrgetter("nbytes")
            answers = run_reading_tasks(
                _Batch.run, tasks, weigh, _Batch.expected_reads, executor, advance
            )
        else:
            answers = (batch.run() for batch in tasks)  # too little to start threads for
        # Answers keep their order, so all wait from the first one that is not verified yet.
        waiting: list[tuple[Unit[Any, Any], Any, list[OpenChecksum]]] = []
        with closing(answers):
            for found in answers:
                for unit, (answer, left_open) in zip(sent.popleft().units, found, strict=True):
                    if left_open or waiting:
                        waiting.append((unit, answer, left_open))
                    else:
                        yield unit, answer
        still_open = chain.from_iterable(left_open for _, _, left_open in waiting)
        wrong = wrong_checksums(still_open, executor)
        for unit, answer, left_open in waiting:
            yield unit, first_fault(left_open, wrong) or answer

    with (
        unchanged(watched),
        progress(label, total_bytes) as advance,
        closing(results(advance)) as answers,
    ):
        yield answers


def _stored_items(units: Sequence[Unit[Any, Any]]) -> list[StoredItem]:
    items: list[StoredItem] = []
    for unit in units:
        for readable in unit.inputs:
            items.extend(readable.stored_items())
    return items


def answered(answer: Answer | CheckpointError) -> Answer:
    """For a job that ends at its first fault."""
    if isinstance(answer, CheckpointError):
        raise answer
    return answer


def cells(sources: Sequence[Source], leading_dims: int | None = None) -> Boxes:
    """The smallest boxes, in row-major order, that no natural part of any source reaches across.

    Each makes a unit of work that reads nothing twice. Only `leading_dims` dimensions are cut.
    """
    # Any cut suits a source in memory, so it has a say only if all are such.
    deciding = [source for source in sources if not source.cuts_freely] or sources
    tilings = [source.boxes for source in deciding]
    shape = sources[0].shape
    if not all(shape):
        return Boxes.whole(shape)[:0]
    if any(len(boxes) == 1 for boxes in tilings):
        return Boxes.whole(shape)
    starts = np.concatenate([boxes.offsets for boxes in tilings])
    ends = np.concatenate([boxes.ends for boxes in tilings])
    bands = []  # for each dimension, the start and size of each stretch between two cuts
    for dim, size in enumerate(shape):
        cuts = []
        if leading_dims is None or dim < leading_dims:
            cuts = _cuts_between(starts[:, dim], ends[:, dim])
        edges = [0, *cuts, size]
        bands.append([(start, end - start) for start, end in pairwise(edges)])
    table = np.array(list(product(*bands)), np.int64)
    return Boxes(table[:, :, 0], table[:, :, 1])


def _cuts_between(starts: Ints, ends: Ints) -> list[int]:
    """The places where one of these intervals starts, and all that start before it have ended."""
    order = np.argsort(starts, kind="stable")
    later_starts = starts[order][1:]
    furthest_earlier_end = np.maximum.accumulate(ends[order])[:-1]
    cuts: list[int] = later_starts[later_starts >= furthest_earlier_end].tolist()
    return cuts


def fill(
    targets: Sequence[tuple[Source, Raw]],
    verify: bool = True,
    verified: VerifiedItems | None = None,
) -> None:
    """Read each source into its array."""
    units = []
    for source, output in targets:
        if output.size:
            for part, box in natural_parts(source):
                units.append(Unit([part], output if part is source else output[slices(box)]))
    # Small items that lie side by side are fetched together, whichever tensors they are of.
    units.sort(key=_place_in_files)
    total = sum(output.nbytes for _, output in targets)
    with scan(
        _read_into_output, units, "Reading", total, verify=verify, verified=verified
    ) as answers:
        for _, answer in answers:
            answered(answer)


def natural_parts(source: Source) -> Iterable[tuple[Source, Box]]:
    """A source for each of its natural boxes, with that box."""
    if type(source).boxes is Source.boxes:  # it is one part, which spares making its boxes
        return [(source, source.whole)]
    return zip(source.split(source.boxes), source.boxes, strict=True)


def _place_in_files(unit: Unit[Source, Raw]) -> tuple[str, int]:
    first = next(unit.inputs[0].stored_items(), None)
    return (first.item.file or "", first.item.file_offset) if first else ("", 0)


def _read_into_output(unit: Unit[Source, Raw], reading: Reading) -> None:
    (source,) = unit.inputs
    source.read_into(unit.detail, source.whole, reading)
