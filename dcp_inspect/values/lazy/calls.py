"""Sources whose values torch computes: slab by slab where it can, and otherwise all at once.

A lazy tensor records an operator as a `TorchCall`, inside an `Elementwise` or a `Computed`.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch

from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box, Boxes, slabs
from dcp_inspect.geometry.selection import Selection, slices, slices_from
from dcp_inspect.values.cached import cached_property
from dcp_inspect.values.in_memory.tensors import InMemory
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.scanning import cells
from dcp_inspect.values.source import Source
from dcp_inspect.values.torch_values import as_raw, as_tensor, empty_raw, torch_dtype

_MOST_ELEMENTS_AT_ONCE = 2**21
_CHEAP_BYTES = 2**20
_worker = threading.local()


class Operand(NamedTuple):
    """Stands in a call's arguments for its tensor of this number."""

    number: int


def replaced(arguments: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Arguments, with each one of this kind changed, also within lists."""
    if isinstance(arguments, kind):
        return change(arguments)
    if isinstance(arguments, dict):
        return {name: replaced(value, kind, change) for name, value in arguments.items()}
    if type(arguments) in (list, tuple):
        return type(arguments)(replaced(value, kind, change) for value in arguments)
    return arguments


@dataclass(frozen=True, eq=False)
class TorchCall:
    """An operator by its name, such as "aten.add.Tensor", since operators cannot be pickled."""

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool = False

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self.in_place:
            tensors = [tensors[0].clone(), *tensors[1:]]
        args, kwargs = replaced((self.args, self.kwargs), Operand, lambda one: tensors[one.number])
        function: Any = reduce(getattr, self.operator.split("."), torch.ops)
        # An autocast around the read was not in force when the operation was recorded.
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)


class _ProgramStep(NamedTuple):
    call: TorchCall
    operands: tuple[int, ...]  # places in the program


@dataclass(eq=False)
class Elementwise(Source):
    """A program of sources and steps, whose last step gives the values. Each runs once a slab.

    A source keeps its own shape, because torch promotes dtypes by the number of dimensions.
    """

    program: Sequence[Source | _ProgramStep]

    @staticmethod
    def of(
        call: TorchCall, operands: Sequence[Source], shape: tuple[int, ...], dtype: str
    ) -> Source:
        """Operands that are programs are merged into this one, with shared entries only once."""
        program: list[Source | _ProgramStep] = []
        known: dict[Source | _ProgramStep, int] = {}
        results = []
        for operand in operands:
            places: list[int] = []
            entries = operand.program if isinstance(operand, Elementwise) else [operand]
            for entry in entries:
                if isinstance(entry, _ProgramStep):
                    entry = _ProgramStep(
                        entry.call, tuple(places[place] for place in entry.operands)
                    )
                if entry not in known:
                    known[entry] = len(program)
                    program.append(entry)
                places.append(known[entry])
            results.append(places[-1])
        return Elementwise(shape, dtype, [*program, _ProgramStep(call, tuple(results))])

    def sliced(self, selection: Selection) -> Source:
        program = [
            entry
            if isinstance(entry, _ProgramStep)
            else entry.sliced(_of_operand(selection, entry))
            for entry in self.program
        ]
        return Elementwise(selection.counts, self.dtype, program)

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        for slab in slabs(*box, _MOST_ELEMENTS_AT_ONCE):
            output[slices_from(box[0], slab)] = self.read(slab, reading)

    def read(self, box: Box, reading: Reading) -> Raw:
        selection = Selection.box(*box)
        if selection.numel > _MOST_ELEMENTS_AT_ONCE:
            return super().read(box, reading)
        values: dict[int, torch.Tensor] = {}

        def operand(place: int) -> torch.Tensor:
            source = self.program[place]
            if place not in values and isinstance(source, Source):
                part = _of_operand(selection, source)
                raw = source.read((part.starts, part.counts), reading)
                values[place] = as_tensor(raw, source.dtype)
            return values[place]

        for place, entry in enumerate(self.program):
            if isinstance(entry, _ProgramStep):
                values[place] = entry.call([operand(used) for used in entry.operands])
                for used in set(entry.operands):
                    if self._last_use[used] == place:
                        del values[used]
        return as_raw(values[place].contiguous())

    def stored_items(self) -> Iterator[StoredItem]:
        return _stored_items(self.inputs)

    @cached_property
    def boxes(self) -> Boxes:
        """A broadcast source is read again for each box, so only a cheap one allows a cut."""
        full = [source for source in self.inputs if source.shape == self.shape]
        broadcast = [source for source in self.inputs if source.shape != self.shape]
        is_cheap = sum(one.item.file_length for one in _stored_items(broadcast)) <= _CHEAP_BYTES
        return cells(full) if full and is_cheap else Boxes.whole(self.shape)

    @cached_property
    def parts_across(self) -> int:
        return max(source.parts_across for source in self.inputs)

    @cached_property
    def cuts_freely(self) -> bool:
        return all(source.cuts_freely for source in self.inputs)

    @cached_property
    def inputs(self) -> list[Source]:
        return [entry for entry in self.program if isinstance(entry, Source)]

    @cached_property
    def reads_per_element(self) -> int:
        return sum(source.reads_per_element for source in self.inputs)

    @cached_property
    def _last_use(self) -> dict[int, int]:
        """For each place in the program, that of the last step that needs its values."""
        last_use: dict[int, int] = {}
        for place, entry in enumerate(self.program):
            if isinstance(entry, _ProgramStep):
                last_use.update(dict.fromkeys(entry.operands, place))
        return last_use


def _stored_items(sources: Sequence[Source]) -> Iterator[StoredItem]:
    for source in sources:
        yield from source.stored_items()


def _of_operand(selection: Selection, operand: Source) -> Selection:
    """The elements that broadcasting brings to the selected ones."""
    starts, counts, steps = [], [], []
    first_dim = len(selection.counts) - len(operand.shape)
    for dim, size in enumerate(operand.shape, first_dim):
        is_repeated = size == 1
        starts.append(0 if is_repeated else selection.starts[dim])
        counts.append(1 if is_repeated else selection.counts[dim])
        steps.append(1 if is_repeated else selection.steps[dim])
    return Selection(tuple(starts), tuple(counts), tuple(steps))


@dataclass(eq=False)
class Computation:
    """A call that needs all of its operands in memory."""

    call: TorchCall
    operands: Sequence[Source]
    id: uuid.UUID = field(default_factory=uuid.uuid4)

    @cached_property
    def items(self) -> list[StoredItem]:
        return list(dict.fromkeys(_stored_items(self.operands)))

    def results(self, reading: Reading) -> Sequence[torch.Tensor]:
        # The next unit of work often wants another part of the same result.
        last, results = getattr(_worker, "last", (None, ()))
        if last == self.id:
            return results
        _worker.last = results = None, ()  # freed before the next are made
        found = self.call([_whole(source, reading) for source in self.operands])
        results = [found] if isinstance(found, torch.Tensor) else found
        is_worker = threading.current_thread() is not threading.main_thread()
        # Only verified results may serve another unit, and only on a thread that will end.
        if is_worker and reading.verify and not reading.has_open_checksums:
            _worker.last = self.id, results
        return results


@dataclass(eq=False)
class Computed(Source):
    """A selection of one of a computation's results."""

    computation: Computation
    number: int
    selection: Selection

    def sliced(self, selection: Selection) -> Source:
        within = self.selection.narrowed(selection)
        return Computed(selection.counts, self.dtype, self.computation, self.number, within)

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        results = reading.kept(self.computation, "", lambda: self.computation.results(reading))
        # The dtype is that of the time of the call, though torch's default may have changed since.
        part = InMemory.of(results[self.number]).sliced(self.selection).tensor[slices(box)]
        output[...] = as_raw(part.to(torch_dtype(self.dtype)))

    @property
    def inputs(self) -> Sequence[Source]:
        return self.computation.operands

    @cached_property
    def reads_per_element(self) -> int:
        return 1  # its results are kept

    def stored_items(self) -> Iterator[StoredItem]:
        return iter(self.computation.items)


def _whole(source: Source, reading: Reading) -> torch.Tensor:
    values = empty_raw(source.shape, source.dtype, "An operand that cannot be streamed")
    if values.size:
        source.read_into(values, source.whole, reading)
    return as_tensor(values, source.dtype)
