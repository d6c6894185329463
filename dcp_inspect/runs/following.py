"""Walk through the steps of a run, and follow each tensor and number from one to the next.

`history.py` makes its frames from the `Trail` that `follow` gives.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dcp_inspect.compare import measuring
from dcp_inspect.compare.numbers import NUMERIC, is_floating
from dcp_inspect.compare.plain_numbers import plain_numbers
from dcp_inspect.errors import ChangedError, DamageError, UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import Keys, unwrapped
from dcp_inspect.progress import progress
from dcp_inspect.runs.changes import TensorChange, measure_changes
from dcp_inspect.runs.followed import Followed, exclusion
from dcp_inspect.runs.judging import status_of, without
from dcp_inspect.runs.opening import absent
from dcp_inspect.runs.places import Folders, Place
from dcp_inspect.runs.steps import Part, Run, Step, step_measures
from dcp_inspect.soundness import judge
from dcp_inspect.soundness.kinds import classify
from dcp_inspect.soundness.measures import Measures, StepMeasures
from dcp_inspect.storage.store import Store
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, some


class Health(NamedTuple):
    """Of one checkpoint, in the words of `scan`."""

    status: str = "ok"
    detail: str | None = None
    key: str | None = None  # the stored key that `detail` is about

    @classmethod
    def of(cls, error: Finding) -> Health:
        return cls(status_of(error), error.message, error.key)


@dataclass
class Trail:
    """What was found, as rows. `at` counts the steps, and `place` is a position in `places`.

    A `series` is the first name of a tensor. It stays when a wrapper comes or goes.
    """

    places: list[Place] = field(default_factory=list)
    saves: list[Place] = field(default_factory=list)  # the first part of each step
    step_of_place: list[int] = field(default_factory=list)
    health: list[Health] = field(default_factory=list)  # of each place
    skipped: list[Place] = field(default_factory=list)
    # with the columns of `history.py`'s _ROWS
    tensors: list[tuple[Any, ...]] = field(default_factory=list)
    scalars: list[tuple[int, str, float]] = field(default_factory=list)  # at, key, value


def follow(root: Store, keys: Keys, exclude: Keys, executor: Executor | None) -> Trail:
    run, followed = Run(root, executor), Followed(keys)
    follower = _Follower(followed, exclude, executor)
    steps = _one_for_each_number(run.steps)
    with progress("Following", len(steps), " steps") as advance:
        for step in steps:
            follower.add(step)
            step.close()
            advance(1)
    followed.require_matches()
    trail = follower.finished()
    taken = {place.name for place in trail.places}
    trail.skipped = [place for place in run.places if place.name not in taken]
    if not steps:
        names = some([place.name for place in run.places])
        raise UsageError(f"All checkpoints in {root.quoted()} are set aside: {names}.")
    return trail


def _one_for_each_number(steps: list[Step]) -> list[Step]:
    kept = steps[:1]
    for step in steps[1:]:
        last, this = kept[-1].places[0], step.places[0]
        if this.step is None or this.step != last.step:
            kept.append(step)
        elif this.save[:-1] != last.save[:-1]:
            raise UsageError(
                f"{some([last.name, this.name])} are both step {this.step}, so this folder holds "
                "several runs. Give the folder of one."
            )
    return kept


class _Stored(NamedTuple):
    """Where a tensor was last intact."""

    place: int
    reader: Reader
    key: str


class _Names:
    """Gives each key a series, and a name that no other part of its step has."""

    def __init__(self) -> None:
        self.series: dict[tuple[Folders, str], str] = {}
        self.shown: dict[tuple[Folders, str], str] = {}
        self._series_by_unwrapped_key: dict[tuple[str, ...], str] = {}

    def add_step(self, keys: Iterable[tuple[Folders, str]]) -> None:
        present = list(keys)
        known = [one for one in present if one in self.series]
        series_in_use = {self.series[one] for one in known}
        names_in_use = {self.shown[one] for one in known}
        for part, key in present:
            if (part, key) in self.series:
                continue
            name = "/".join((*part, key)) if key in names_in_use else key
            series = self._series_by_unwrapped_key.setdefault(unwrapped(key), name)
            if series in series_in_use:
                series = name
            self.series[part, key], self.shown[part, key] = series, name
            series_in_use.add(series)
            names_in_use.add(name)


class _Follower:
    """Keeps open only the steps in which some tensor was last intact: usually just one."""

    def __init__(self, followed: Followed, exclude: Keys, executor: Executor | None) -> None:
        self._followed, self._executor = followed, executor
        self._is_excluded = exclusion(exclude)
        self._trail = Trail()
        self._names = _Names()
        self._last_intact: dict[str, _Stored] = {}  # by series
        self._earlier: dict[Folders, deque[StepMeasures]] = {}  # by the series of steps
        self._with_optimizer: str | None = None
        self._without_optimizer: list[int] = []  # positions in the trail's places

    def add(self, step: Step) -> None:
        trail = self._trail
        parts = [*step.parts, *filter(_may_hold_moments, step.side_parts)]
        keys = []
        for part in parts:
            tensors = part.reader.index.tensors if part.reader else ()
            keys += [(part.place.part, key) for key in tensors]
        self._names.add_step(keys)
        trail.saves.append(step.places[0])
        first_place = len(trail.places)
        followed_files = {part.place.file for part in parts}
        measured, intact = {}, dict[str, _Stored]()
        for part in parts:
            trail.places.append(part.place)
            trail.step_of_place.append(len(trail.saves) - 1)
            health, measures = self._add_part(part, followed_files, intact)
            trail.health.append(health)
            if measures is not None:
                measured[part.name] = replace(measures, side_files=part.state_files)
        self._last_intact |= intact
        if measured:
            positions = {part.name: first_place + at for at, part in enumerate(parts)}
            self._judge(step, measured, positions)

    def finished(self) -> Trail:
        if self._with_optimizer is not None:
            for position in self._without_optimizer:
                self._note_error(position, judge.lack_of_optimizer(self._with_optimizer))
        return self._trail

    def _judge(self, step: Step, parts: dict[str, Measures], positions: dict[str, int]) -> None:
        measures = without(step_measures(step.places[0], parts), self._is_excluded)
        recent = deque[StepMeasures](maxlen=judge.MOST_STEPS_BACK)
        earlier = self._earlier.setdefault(step.places[0].series, recent)
        verdict = judge.judge_step(measures, list(earlier)[: judge.STEPS_FOR_CONTENTS])
        if verdict.wanted and len(earlier) > judge.STEPS_FOR_CONTENTS:
            verdict = judge.judge_step(measures, list(earlier))
        earlier.appendleft(measures)
        for name, findings in verdict.findings.items():
            if findings and findings[0].severity == "error":
                self._note_error(positions[name], findings[0])
        if judge.has_optimizer(measures):
            self._with_optimizer = step.name
        else:
            self._without_optimizer.append(min(positions.values()))

    def _note_error(self, position: int, error: Finding) -> None:
        if self._trail.health[position].status in ("ok", "unsupported"):
            self._trail.health[position] = Health.of(error)

    def _add_part(
        self, part: Part, followed_files: set[str | None], intact: dict[str, _Stored]
    ) -> tuple[Health, Measures | None]:
        if part.reader is None:
            return Health.of(part.findings[0]), None
        side_files = [name for name in part.reader.side_files() if name not in followed_files]
        # A running job deletes its old steps, so it may be the one before that went away.
        for last_intact in (self._last_intact, {}):
            try:
                return self._add_rows(part.place, part.reader, side_files, last_intact, intact)
            except ChangedError:
                self._last_intact = {}
        return Health.of(absent(part.place)), None

    def _add_rows(
        self,
        place: Place,
        reader: Reader,
        side_files: list[str],
        last_intact: dict[str, _Stored],
        intact: dict[str, _Stored],
    ) -> tuple[Health, Measures]:
        """Reads one checkpoint, and notes in `intact` the tensors that could be read."""
        trail, tensors = self._trail, reader.index.tensors
        chosen = [key for key in self._followed.select(reader.index) if key in tensors]
        floating = [key for key in chosen if is_floating(tensors[key].dtype)]
        single = [key for key, one in tensors.items() if one.numel == 1 and one.dtype in NUMERIC]
        earlier = {}
        for key in floating:
            old = last_intact.get(self._names.series[place.part, key])
            is_alike = old and old.reader.index.tensors[old.key].shape == tensors[key].shape
            if old and is_alike and tensors[key].dtype in NUMERIC:
                earlier[key] = old

        against: dict[str, tuple[Reader, str] | None] = dict.fromkeys([*floating, *single])
        against |= {key: (old.reader, old.key) for key, old in earlier.items()}
        changes, shards = measure_changes(reader, against, self._executor)
        numbers, errors = plain_numbers(reader, side_files, self._executor)

        at, position = len(trail.saves) - 1, len(trail.places) - 1
        roles, kinds = tensor_roles(reader.index), classify(reader.index).kinds
        for key in floating:
            series, name = self._names.series[place.part, key], self._names.shown[place.part, key]
            before = (earlier[key].place, earlier[key].key) if key in earlier else (None, None)
            is_needed = kinds[key].is_training_state
            described = (series, name, key, roles[key], is_needed, tensors[key].numel)
            trail.tensors.append((at, position, *described, *before, *changes[key]))
            if changes[key].detail is None:
                intact[series] = _Stored(position, reader, key)
        scalars = numbers | {self._names.shown[place.part, k]: changes[k].mean for k in single}
        trail.scalars += [(at, key, value) for key, value in scalars.items()]

        lost = [*reader.index.unreadable_files.values(), *errors]
        health = _health(changes, [str(one) for one in lost if isinstance(one, DamageError)])
        measures = measuring.with_shards(measuring.declared(reader.index), shards)
        return health, replace(measures, numbers=numbers)


def _may_hold_moments(side: Part) -> bool:
    if side.reader is None:
        return status_of(side.findings[0]) == "damaged"
    return "optimizer" in tensor_roles(side.reader.index).values()


def _health(changes: dict[str, TensorChange], other_damage: list[str]) -> Health:
    damage = [str(one.detail) for one in changes.values() if one.status == "damaged"]
    damage += other_damage
    if damage:
        more = f" So it is with {counted(len(damage) - 1, 'more key')}." if damage[1:] else ""
        return Health("damaged", damage[0] + more)
    unread = [one.detail for one in changes.values() if one.detail]
    return Health("unsupported", unread[0]) if unread else Health()
