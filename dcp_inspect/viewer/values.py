"""What the viewer has read of a checkpoint's values so far, and what soundness says about them.

`faults.py` keeps one `ValuesRead`, and has it read keys as the user asks for them. Once all are
read, its sightings are those of `check(deep=True)`.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dcp_inspect.check.examination import Fault
from dcp_inspect.check.run import objects_are_opaque
from dcp_inspect.check.values import with_numbers
from dcp_inspect.compare import measuring
from dcp_inspect.compare.plain_numbers import plain_numbers
from dcp_inspect.compare.survey import Surveyed, survey
from dcp_inspect.compare.tally import Tally
from dcp_inspect.errors import UNREADABLE, CheckpointError, DamageError
from dcp_inspect.formats.index import Index, Item
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.soundness.codes import DECIDED_BY_ONE_KEY
from dcp_inspect.soundness.judge import sightings_in
from dcp_inspect.soundness.measures import Measures, ShardMeasures
from dcp_inspect.soundness.sightings import Sighting
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.viewer.measures import NOTHING, Amount, Measure

_NO_ARCHIVE = ("corrupt-item", "item-mismatch")
_COPIES_FIX = "That is as it should be for a rank's own state, but not for weights or moments."


class ValuesRead:
    """A key is read once. It then has an entry in `not_finite`, even if that is empty."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.not_finite: dict[str, Measure] = {}
        """How many values of each box are NaN or infinite. Of several copies, the worst counts."""
        self.unreadable: dict[str, str] = {}
        """Why a key could not be read, though nothing says that it is damaged."""
        self.sightings: list[Sighting] = []
        self._shards: dict[str, Sequence[ShardMeasures]] = {}
        self._has_opaque_objects: bool | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.not_finite) == len(self._index.keys)

    def read(self, reader: Reader, keys: Sequence[str]) -> list[Fault]:
        """Returns the faults of the stored items, which belong to the check's diagnosis."""
        batch = _Batch()
        tensors = [key for key in keys if key in self._index.tensors]
        objects = [key for key in keys if key in self._index.objects]
        if tensors:
            survey(reader, tensors, None, lambda surveyed: self._note_tensor(surveyed, batch))
        numbers: dict[str, float] = {}
        if objects:
            self._verify_objects(reader, objects, batch)
            numbers, _ = plain_numbers(reader, (), None, objects)

        shards = self._shards | batch.shards
        if len(self.not_finite) + len(batch.not_finite) == len(self._index.keys):
            everything = measuring.with_shards(self._declared, shards)
            self.sightings = sightings_in(with_numbers(reader, everything, None))
        else:
            self.sightings += self._judge_some(batch.shards, numbers)
        # Only now does the batch count as read, so that an interrupt leaves no half of it.
        self._shards = shards
        self.not_finite |= batch.not_finite
        self.unreadable |= batch.unreadable
        return batch.faults

    def take_over(self, measures: Measures, lost: Container[str]) -> None:
        """Use what a deep check has measured, so that those keys need not be read again."""
        for key in self._index.keys:
            tensor = measures.tensors.get(key)
            if tensor is None or not measuring.is_judged(tensor.dtype, tensor.numel):
                if key not in lost:
                    self.not_finite[key] = NOTHING
            elif tensor.shards:
                self._shards[key] = tensor.shards
                self.not_finite[key] = _counts(tensor.shards)
        self.sightings = sightings_in(measures)

    def is_suspect(self, item: Item, tally: Tally) -> bool:
        """Whether one shard's values are a reason to read its whole tensor."""
        shards = {item.key: [measuring.of_tally(item, tally)]}
        return bool(tally.nan or tally.inf or self._judge_some(shards, {}))

    @cached_property
    def _declared(self) -> Measures:
        return measuring.declared(self._index)

    def _judge_some(self, shards: measuring.Shards, numbers: dict[str, float]) -> list[Sighting]:
        """Rules about several keys, such as "all weights are zeros", wait until all are read."""
        if not shards and not numbers:
            return []
        measures = replace(measuring.with_shards(self._declared, shards), numbers=numbers)
        return [one for one in sightings_in(measures) if one.code in DECIDED_BY_ONE_KEY]

    def _note_tensor(self, surveyed: Surveyed, batch: _Batch) -> None:
        key, whole = surveyed.key, surveyed.whole
        tensor = self._index.tensors[key]
        measured, unread = [], []
        problem = None
        for row, shard in enumerate(surveyed.shards, tensor.first_row):
            assert shard.item is not None
            if shard.error is not None:
                unread.append((shard.item.offsets, shard.item.sizes))
                problem = problem or shard.detail
                batch.note_error(key, row, shard.item, shard.error)
            elif shard.tally is not None and shard.tally.numel:  # padding has an empty tally
                measured.append(measuring.of_tally(shard.item, shard.tally))
        if whole.error is not None and not isinstance(whole.error, DamageError):
            batch.unreadable.setdefault(key, str(whole.error))
        if whole.status == "copies-differ":
            batch.faults.append(Fault("copies-differ", str(whole.detail), _COPIES_FIX, key=key))
        if measuring.is_judged(tensor.dtype, tensor.numel):
            batch.shards[key] = measured
        batch.not_finite[key] = _counts(measured, unread, problem)

    def _verify_objects(self, reader: Reader, keys: Sequence[str], batch: _Batch) -> None:
        """Each copy by itself, and without decoding it, since an object may be large."""
        units = []
        for key in keys:
            batch.not_finite[key] = NOTHING
            try:
                copies = reader.object(key).copies
            except UNREADABLE:
                continue  # ranks disagree about what the key is, which the check has reported
            rows = self._index.objects[key]
            row_of_item = dict(zip(self._index.items(key), rows, strict=True))
            for copy in copies:
                row = row_of_item.get(copy.stored.item, rows[0])
                units.append(Unit([StoredObject([copy])], (key, row)))
        with scan(_fingerprint, units, "Verifying", sum(one.nbytes for one in units)) as answers:
            errors = [(unit, one) for unit, one in answers if isinstance(one, CheckpointError)]
        for unit, error in errors:
            key, row = unit.detail
            if self._is_a_planners_own_form(reader, error):
                batch.unreadable[key] = "A planner stored it in a form of its own."
            else:
                batch.note_error(key, row, unit.inputs[0].copies[0].stored.item, error)

    def _is_a_planners_own_form(self, reader: Reader, error: CheckpointError) -> bool:
        is_no_archive = isinstance(error, DamageError) and error.code in _NO_ARCHIVE
        if is_no_archive and self._has_opaque_objects is None:
            self._has_opaque_objects = objects_are_opaque(reader)
        return is_no_archive and bool(self._has_opaque_objects)


class _Batch:
    """What one call of `read` finds."""

    def __init__(self) -> None:
        self.shards: dict[str, Sequence[ShardMeasures]] = {}
        self.not_finite: dict[str, Measure] = {}
        self.unreadable: dict[str, str] = {}
        self.faults: list[Fault] = []

    def note_error(self, key: str, row: int, item: Item, error: CheckpointError) -> None:
        if isinstance(error, DamageError):
            self.faults.append(damage_fault(key, row, item, error))
        else:
            self.unreadable.setdefault(key, str(error))


def damage_fault(key: str, row: int, item: Item, error: DamageError) -> Fault:
    return Fault.of(error, item.file, key=key, rows=np.array([row]))


def _fingerprint(unit: Unit[StoredObject, tuple[str, int]], reading: Reading) -> Hashable:
    return unit.inputs[0].copies[0].fingerprint(reading)


def _counts(
    shards: Sequence[ShardMeasures], unread: Sequence[Box] = (), problem: str | None = None
) -> Measure:
    counts: dict[Box, int] = {}
    for shard in shards:
        counts[shard.box] = max(counts.get(shard.box, 0), shard.nan + shard.inf)
    by_box: dict[Box, Amount] = {box: count for box, count in counts.items() if count}
    for box in unread:
        if box not in counts:
            by_box[box] = None
    return Measure(by_box, 0, problem) if by_box or problem else NOTHING
