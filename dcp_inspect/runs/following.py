"""Walk through the steps of a run, and follow each tensor and number from one to the next."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from dcp_inspect.compare.numbers import NUMERIC, is_floating
from dcp_inspect.errors import ChangedError, DamageError, UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import Keys, unwrapped
from dcp_inspect.progress import progress
from dcp_inspect.runs.discover import Folders, Place, discover, saves
from dcp_inspect.runs.measures import Measured, measure_step
from dcp_inspect.runs.opening import absent, open_place, side_checkpoints
from dcp_inspect.runs.scalars import plain_numbers
from dcp_inspect.runs.visit import Followed, status_of
from dcp_inspect.storage.store import Store
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, some


@dataclass
class Trail:
    """What was found, as rows. `at` counts the steps, and `place` is a position in `places`.

    A `series` is the first name of a tensor. It stays when a wrapper comes or goes.
    """

    places: list[Place] = field(default_factory=list)
    saves: list[Place] = field(default_factory=list)  # the first part of each step
    step_of_place: list[int] = field(default_factory=list)
    health: list[tuple[str, str | None]] = field(default_factory=list)  # of each place
    skipped: list[str] = field(default_factory=list)
    # at, place, series, key, stored key, role, numel, the place and key before, *Measured
    tensors: list[tuple[Any, ...]] = field(default_factory=list)
    scalars: list[tuple[int, str, float]] = field(default_factory=list)


def follow(root: Store, keys: Keys, executor: Executor | None) -> Trail:
    follower, places = _Follower(Followed(keys), executor), discover(root)
    steps = _one_for_each_step(saves(places))
    with progress("Following", len(steps), " steps") as advance:
        for parts in steps:
            follower.step(parts)
            advance(1)
    follower.followed.require_matches()
    taken = {place.name for place in follower.trail.places}
    follower.trail.skipped = [place.name for place in places if place.name not in taken]
    return follower.trail


def _one_for_each_step(found: list[list[Place]]) -> list[list[Place]]:
    kept = found[:1]
    for parts in found[1:]:
        last, this = kept[-1][0], parts[0]
        if this.step is None or this.step != last.step:
            kept.append(parts)
        elif this.save[:-1] != last.save[:-1]:
            raise UsageError(
                f"{some([last.name, this.name])} are both step {this.step}, so this folder holds "
                "several runs. Give the folder of one."
            )
    return kept


@dataclass
class _Follower:
    """Only the step before is kept open, with those of its tensors that were intact."""

    followed: Followed
    executor: Executor | None
    trail: Trail = field(default_factory=Trail)
    _last: dict[str, tuple[int, Reader, str]] = field(default_factory=dict)
    _names: dict[tuple[Folders, str], tuple[str, str]] = field(default_factory=dict)
    _by_look: dict[tuple[str, ...], str] = field(default_factory=dict)

    def step(self, parts: list[Place]) -> None:
        trail, intact = self.trail, dict[str, tuple[int, Reader, str]]()
        opened = [(place, open_place(place)) for place in parts]
        opened += [
            (side, found)
            for place, reader in opened
            if isinstance(reader, Reader)
            for side, found in side_checkpoints(place, reader, parts)
            if _holds_moments(found)
        ]
        followed = {place.file for place, _ in opened}
        self._name((p.part, k) for p, r in opened if isinstance(r, Reader) for k in r.index.tensors)
        trail.saves.append(parts[0])
        for place, reader in opened:
            trail.places.append(place)
            trail.step_of_place.append(len(trail.saves) - 1)
            if isinstance(reader, Finding):
                trail.health.append((status_of(reader), reader.message))
                continue
            # A running job deletes its old steps, so it may be the one before that went away.
            for last in (self._last, {}):
                try:
                    beside = [name for name in reader.side_files() if name not in followed]
                    trail.health.append(self._measure(place, reader, beside, last, intact))
                    break
                except ChangedError:
                    continue
            else:
                trail.health.append((status_of(gone := absent(place)), gone.message))
        if any(isinstance(reader, Reader) for _, reader in opened):
            self._last = intact

    def _name(self, found: Iterable[tuple[Folders, str]]) -> None:
        """Give each new key a series, and a name that no other part of its step has."""
        present = list(found)
        known = [self._names[one] for one in present if one in self._names]
        taken, names = {series for series, _ in known}, {name for _, name in known}
        for part, key in (one for one in present if one not in self._names):
            name = "/".join((*part, key)) if key in names else key
            series = self._by_look.setdefault(unwrapped(key), name)
            series = name if series in taken else series
            self._names[part, key] = series, name
            taken.add(series)
            names.add(name)

    def _measure(
        self,
        place: Place,
        reader: Reader,
        beside: list[str],
        last: dict[str, tuple[int, Reader, str]],
        intact: dict[str, tuple[int, Reader, str]],
    ) -> tuple[str, str | None]:
        """Adds the rows of one checkpoint, and gives its status with the reason."""
        trail, tensors, roles = self.trail, reader.index.tensors, tensor_roles(reader.index)
        chosen = [key for key in self.followed.select(reader.index) if key in tensors]
        floating = [key for key in chosen if is_floating(tensors[key].dtype)]
        lone = [key for key, one in tensors.items() if one.numel == 1 and one.dtype in NUMERIC]
        earlier = {}
        for key in floating:
            old, now = last.get(self._names[place.part, key][0]), tensors[key]
            if old and now.dtype in NUMERIC and old[1].index.tensors[old[2]].shape == now.shape:
                earlier[key] = old
        before = {k: earlier[k][1:] if k in earlier else None for k in (*floating, *lone)}
        found = measure_step(reader, before, self.executor)
        numbers, errors = plain_numbers(reader, beside, self.executor)
        at, number = len(trail.saves) - 1, len(trail.places) - 1
        for key in floating:
            (series, name), old = self._names[place.part, key], earlier.get(key)
            where = (at, number, series, name, key, roles[key], tensors[key].numel)
            trail.tensors.append((*where, *(old[::2] if old else (None, None)), *found[key]))
            if found[key].detail is None:
                intact[series] = number, reader, key
        numbers |= {self._names[place.part, key][1]: found[key].mean for key in lone}
        trail.scalars += [(at, key, value) for key, value in numbers.items()]
        lost = [*reader.index.unreadable_files.values(), *errors]
        return _health(found, [str(error) for error in lost if isinstance(error, DamageError)])


def _holds_moments(side: Reader | Finding) -> bool:
    if isinstance(side, Finding):
        return status_of(side) == "damaged"  # so it may
    return "optimizer" in tensor_roles(side.index).values()


def _health(found: dict[str, Measured], damage: list[str]) -> tuple[str, str | None]:
    damage = [str(one.detail) for one in found.values() if one.status == "damaged"] + damage
    if damage:
        more = f" So it is with {counted(len(damage) - 1, 'more key')}." if damage[1:] else ""
        return "damaged", damage[0] + more
    unread = (one.detail for one in found.values() if one.detail)
    return ("unsupported", detail) if (detail := next(unread, None)) else ("ok", None)
