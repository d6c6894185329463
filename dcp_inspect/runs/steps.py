"""A run as a list of steps, each of which is opened, checked and read only when someone asks.

`Run(root).candidates()` gives the steps to resume from, newest first, from listings alone. On a
step, `quick_errors()` opens the metadata, `recall()` takes the statistics that its save recorded,
and `verify()` reads every byte. `judging.py` says what the `measures()` mean.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace

from dcp_inspect.check import examine
from dcp_inspect.check.diagnosis import Diagnosis
from dcp_inspect.check.values import measures_after, with_numbers
from dcp_inspect.compare import measuring
from dcp_inspect.compare.recorded import recorded_shards
from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.formats.seal_file import NAME as SEAL
from dcp_inspect.formats.step_names import told_epoch
from dcp_inspect.runs.discover import discover
from dcp_inspect.runs.opening import FAULTS, finding_of, open_place, side_checkpoints, state_files
from dcp_inspect.runs.places import Place, below, by_step
from dcp_inspect.soundness.judge import STEPS_FOR_CONTENTS
from dcp_inspect.soundness.measures import Measures, StepMeasures
from dcp_inspect.storage.store import Store
from dcp_inspect.values.cached import cached_property
from dcp_inspect.values.reader import Reader

HARMLESS_IN_SIDE_FILES = ("unsupported", "chunk-gap")
"""The codes of a side file that is one rank's part of a tensor, or no checkpoint at all."""

_FIRST_BATCH = 1 + STEPS_FOR_CONTENTS  # what the verdict on the newest step opens anyway
_METADATA_BYTES_AT_ONCE = 32 * 2**20


class Part:
    """One checkpoint of a step. `findings` are those of the deepest check that it has had."""

    def __init__(self, place: Place, opened: Reader | Finding, owner: Part | None = None) -> None:
        self.place = place
        self.owner = owner  # for a side file, the checkpoint that it lies beside
        self.reader = opened if isinstance(opened, Reader) else None
        self.findings = [opened] if isinstance(opened, Finding) else []
        self.not_checked: tuple[Aspect, ...] = ()
        self.state_files: list[str] = []
        self.is_checked = self.is_checked_deeply = self.is_measured = False
        self.is_recalled = False  # its measures are those that its save recorded
        self._measures: Measures | None = None
        self._quick_diagnosis: Diagnosis | None = None
        self._read_keys: set[str] = set()

    @property
    def name(self) -> str:
        """The same in every step."""
        return "/".join(self.place.part)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def measures(self) -> Measures | None:
        """Its keys and shapes, and whatever has been measured so far. None if it does not open."""
        if self.reader is None:
            return None
        known = self._measures or measuring.declared(self.reader.index)
        return replace(known, side_files=self.state_files)

    def check(self, deep: bool, executor: Executor | None, measure: bool = False) -> None:
        """Each kind of check is made once."""
        if self.reader is None or self.is_measured:
            return
        if not measure and (self.is_checked_deeply or (self.is_checked and not deep)):
            return
        try:
            meter = measuring.FullMeter if measure else None
            diagnosis = examine(self.reader, deep, executor, meter)
            self._note(diagnosis, deep)
            if measure:
                self._measures = measures_after(diagnosis, executor)
                self.is_measured = True
        except FAULTS as error:
            self.fail(error)

    def recall(self, executor: Executor | None) -> bool:
        """Take the measures that the save recorded in its seal. False if it has none."""
        if self.is_measured or self.is_recalled:
            return True
        if self.reader is None or SEAL not in self.reader.index.listing:
            return False
        try:
            diagnosis = self._quick_diagnosis or examine(self.reader)
            recorded = recorded_shards(diagnosis.reader) if diagnosis.outcome.ok else {}
            if recorded:
                self._measures = measures_after(diagnosis, executor, recorded)
                self.is_recalled = True
        except FAULTS as error:
            self.fail(error)
        return self.is_recalled

    def take_shards(self, shards: measuring.Shards, executor: Executor | None) -> None:
        """Take the measures of tensors that others have read, as ranks do in a resume."""
        assert self.reader is not None
        known = measuring.with_shards(measuring.declared(self.reader.index), shards)
        self._measures = with_numbers(self.reader, known, executor)
        self.is_measured = True

    def _note(self, diagnosis: Diagnosis, deep: bool) -> None:
        self.findings, self.not_checked = diagnosis.outcome.worst_first(), diagnosis.not_checked
        self.is_checked, self.is_checked_deeply = True, deep
        self._quick_diagnosis = None if deep else diagnosis

    def fail(self, error: Exception) -> None:
        """For one of the `FAULTS`, as when a running job deletes the step that is being read."""
        self.reader, self.findings = None, [finding_of(self.place, error)]

    def read_keys(self, keys: Iterable[str], executor: Executor | None) -> None:
        """Measure just these tensors, and the plain numbers."""
        fresh = [key for key in keys if key not in self._read_keys]
        if not fresh or self.recall(executor) or self.reader is None:
            return
        self._read_keys.update(fresh)
        with suppress(*FAULTS):  # then they stay unmeasured, and an older step stands in
            known = self._measures
            if known is None:
                known = with_numbers(self.reader, measuring.declared(self.reader.index), executor)
                fresh += [key for key, tensor in known.tensors.items() if tensor.numel == 1]
            shards = measuring.measure_tensors(self.reader, dict.fromkeys(fresh), executor)
            self._measures = measuring.with_shards(known, shards)


class Step:
    """The checkpoints that one save made. Most steps have one."""

    def __init__(self, root: Store, places: list[Place], executor: Executor | None = None) -> None:
        self.places = places
        self.number = places[0].step
        self.name = "/".join(places[0].save) or "."
        self._root, self._executor = root, executor

    @property
    def location(self) -> str:
        """What a job is told to resume from: the checkpoint, or the folder that holds several."""
        if len(self.places) == 1:
            return self.places[0].location
        return below(self._root, self.places[0].save).location

    @cached_property
    def parts(self) -> list[Part]:
        """One for each place. This opens their metadata."""
        parts = [Part(place, open_place(place)) for place in self.places]
        for part in parts:
            if part.reader is not None:
                part.state_files = state_files(part.place, part.reader, self.places)
        return parts

    @cached_property
    def side_parts(self) -> list[Part]:
        """The side files that hold tensors or settings, such as a trainer's `optimizer.pt`."""
        locations = {place.location for place in self.places}
        found = []
        for part in self.parts:
            if part.reader is None:
                continue
            try:
                for place, opened in side_checkpoints(part.place, part.reader, self.places):
                    if place.location not in locations:
                        found.append(Part(place, opened, owner=part))
            except FAULTS as error:
                part.fail(error)
        return found

    @property
    def is_open(self) -> bool:
        return "parts" in vars(self)

    @property
    def opens(self) -> bool:
        return any(part.reader is not None for part in self.parts)

    @property
    def is_measured(self) -> bool:
        return self.opens and all(part.is_measured for part in self.parts if part.reader)

    def quick_errors(self) -> list[Finding]:
        """What the metadata and the listing show. No value is read."""
        for part in self.parts:
            part.check(False, self._executor)
        return [error for part in self.parts for error in part.errors]

    def recall(self) -> bool:
        """Measure it from the statistics in its seals, if all parts have those."""
        if not all(part.recall(self._executor) for part in self.parts):
            return False
        for side in self.side_parts:
            side.check(True, self._executor, measure=True)
        return True

    def verify(self) -> None:
        """Read every byte once, to check it and to measure the values."""
        for part in (*self.parts, *self.side_parts):
            part.check(True, self._executor, measure=True)

    def read_keys(self, wanted: dict[str, set[str]]) -> None:
        """Measure just these tensors, which are given by the names of their parts."""
        is_in_side_file = not wanted.keys() <= {part.name for part in self.parts}
        for part in (*self.parts, *(self.side_parts if is_in_side_file else ())):
            part.read_keys(sorted(wanted.get(part.name, ())), self._executor)

    def measures(self) -> StepMeasures:
        """Its keys and shapes, and whatever has been measured so far."""
        opened_side_parts = vars(self).get("side_parts", ())
        found = {}
        for part in (*self.parts, *opened_side_parts):
            measures = part.measures
            if measures is not None:
                found[part.name] = measures
        return step_measures(self.places[0], found)

    def close(self) -> None:
        """Forget what was opened, since the indexes of a long run would fill the memory."""
        vars(self).pop("parts", None)
        vars(self).pop("side_parts", None)


def _metadata_bytes(steps: list[Step]) -> int:
    """Of the largest, which tells how much memory its index takes."""
    sizes = [1]
    for step in steps:
        for index in (part.reader.index for part in step.parts if part.reader):
            sizes.append(
                sum(index.listing[n].size for n in index.metadata_files if n in index.listing)
            )
    return max(sizes)


def step_measures(place: Place, parts: dict[str, Measures]) -> StepMeasures:
    counts_epochs = place.step is not None and told_epoch(place.save) == place.step
    return StepMeasures("/".join(place.save) or ".", place.step, parts, counts_epochs)


class Run:
    """The steps below a folder. Making one only lists folders.

    `places` has everything that was found. `steps` leaves out what was set aside and, if any save
    has a step in its name, those that have none.
    """

    def __init__(self, root: Store, executor: Executor | None = None) -> None:
        self.root, self.executor = root, executor
        self.places = discover(root)
        self.steps = [Step(root, places, executor) for places in by_step(self.places)]

    def candidates(self) -> Iterator[Step]:
        """The steps that a job could resume from, newest first."""
        return reversed(self.steps)

    def opened_ahead(self, most: int) -> Iterator[Step]:
        """The candidates, opened and checked `most` at a time if the storage is slow to answer."""
        waiting = list(self.candidates())
        count = min(most, _FIRST_BATCH) if self.root.reads_concurrently else 1
        while waiting:
            batch, waiting = waiting[:count], waiting[count:]
            if len(batch) > 1:
                list(self.root.map(Step.quick_errors, batch))
                count = min(most, max(2, _METADATA_BYTES_AT_ONCE // _metadata_bytes(batch)))
            yield from batch

    def before(self, step: Step) -> Iterator[Step]:
        """The earlier steps of the same job that can be opened, newest first."""
        return (other for other in self.listed_before(step) if other.opens)

    def listed_before(self, step: Step) -> Iterator[Step]:
        """The earlier steps of the same job, newest first. None is opened."""
        position = self.steps.index(step) if step in self.steps else 0
        for other in reversed(self.steps[:position]):
            is_same_job = other.places[0].series == step.places[0].series
            is_repeat = step.number is not None and other.number == step.number
            if is_same_job and not is_repeat:
                yield other

    def beside(self, step: Step) -> Iterator[Step]:
        """All other steps in its folder, newest first."""
        folder = step.places[0].save[:-1]
        for other in self.candidates():
            if other is not step and other.places[0].save[:-1] == folder:
                yield other
