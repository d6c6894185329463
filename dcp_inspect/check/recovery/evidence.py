"""Is each item that was found the one that its place held in `like`? `rebuild` asks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from dcp_inspect import mention
from dcp_inspect.check.examination import Examination, Mask
from dcp_inspect.check.recovery.closeness import misfit_moments, placing
from dcp_inspect.check.recovery.inference import Place, Steps, infer
from dcp_inspect.check.recovery.samples import FLOATS, OBJECT, Probe, Sample, take_samples
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index_builder import Pool
from dcp_inspect.formats.step_names import find_step
from dcp_inspect.storage.store import Store
from dcp_inspect.values.scanning import Unit, answered, scan
from dcp_inspect.wording import quoted, shape_text

# Among more items of one shape than this, each is compared with those of its rank and of its key.
_CROWD = 4096
_SAMPLED, _SAMPLED_IN_A_CROWD = 1024, 256


@dataclass
class Evidence:
    unproven: Mask  # by row
    places: dict[int, Place] = field(default_factory=dict)  # the rows that hold values
    moved: dict[int, int] = field(default_factory=dict)  # rows, with those whose values they hold


def weigh(
    now: Examination, before: Examination, found: Mask, executor: Executor | None
) -> Evidence:
    """Raises unless kinds, shapes and dtypes line up. `found` are the rows that `now` has."""
    evidence = Evidence(np.zeros(len(found), bool))
    for old, new in _samples_by_shape(now, before, found, executor):
        for row, sample in new.items():
            _require_same_kind(now, before, row, old[row], sample)
        if not before.is_empty[next(iter(old))]:
            _compare(evidence, before, _readable(old), _readable(new))

    places = evidence.places
    for place in places.values():
        place.proven = place.recognised
    if not any(places[row].form == FLOATS for row in evidence.moved):
        _mark_enclosed(places, before, is_whole=bool((found | before.in_blob).all()))
        infer(list(places.values()), _named_steps(before.store, now.store))
    for row, place in places.items():
        evidence.unproven[row] = place.is_found and not place.proven
    return evidence


def mismatch(store: Store, like: Store, cause: str) -> UsageError:
    return UsageError(
        f"{store.quoted()} does not line up with {like.quoted()}: {cause}. Their keys, shapes, "
        "ranks or writers differ, so bytes could land under the wrong keys. Give "
        f"{mention.parameter('like')} a save of the same job."
    )


def _samples_by_shape(
    now: Examination, before: Examination, found: Mask, executor: Executor | None
) -> Iterator[tuple[dict[int, Sample], dict[int, Sample]]]:
    """For each dtype and shape in turn: the predecessors' samples and the found items', by row."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row in np.flatnonzero(~before.in_blob).tolist():
        item = before.item(row)
        groups[item.dtype, item.sizes].append(row)

    def units() -> Iterator[Unit[Probe, tuple[int, int]]]:
        for group, rows in enumerate(groups.values()):
            if not found[rows].any():
                continue
            numel = _SAMPLED if len(rows) <= _CROWD else _SAMPLED_IN_A_CROWD
            for row in rows:
                saves = (before, now) if found[row] else (before,)
                probes = [Probe(save.reader.located(save.item(row)), numel) for save in saves]
                yield Unit(probes, (group, row))

    total = int(before.index.file_length.sum() + now.index.file_length[found].sum())
    with scan(take_samples, units(), "Recovering", total, executor, verify=False) as answers:
        for _, of_group in groupby(answers, lambda answer: answer[0].detail[0]):
            old, new = {}, {}
            for unit, answer in of_group:
                row, samples = unit.detail[1], answered(answer)
                old[row] = samples[0]
                if found[row]:
                    new[row] = samples[1]
            yield old, new


def _readable(samples: Mapping[int, Sample]) -> dict[int, Sample]:
    return {row: sample for row, sample in samples.items() if sample.values is not None}


def _require_same_kind(
    now: Examination, before: Examination, row: int, old: Sample, new: Sample
) -> None:
    item = now.item(row)
    is_as_before = new.values is not None and new.kind == old.kind
    if new.kind not in ("", item.dtype or OBJECT) and not is_as_before:
        expected = f"{item.dtype} {shape_text(item.sizes)}" if item.dtype else OBJECT
        place = f"in the place of {quoted(item.key)} ({expected})"
        raise mismatch(now.store, before.store, f"{place}, {quoted(item.file)} has {new.kind}")


def _compare(
    evidence: Evidence, before: Examination, old: Mapping[int, Sample], new: Mapping[int, Sample]
) -> None:
    """Add the places of one dtype and shape, with what their values show."""
    evidence.unproven[[row for row in new if row not in old]] = True
    contents: Pool[Hashable] = Pool()
    places = {}
    for row, sample in old.items():
        old_contents = contents[sample.contents or ("old", row)]
        place = places[row] = Place(before.item(row), sample.form, old_contents, sample.number)
        if row in new:
            place.is_found = place.recognised = place.resembles = True  # until a comparison fails
            place.form, place.number = new[row].form, new[row].number
            place.contents = contents[new[row].contents or ("new", row)]
            # Squares, such as Adam's second moments, have no negative value, and most else has.
            place.keeps_signs = _has_negatives(sample) == _has_negatives(new[row])
    evidence.places |= places

    for rivals in _sets_of_rivals(places):
        here = [row for row in rivals if row in new]
        if not here:
            continue
        rows = here + [row for row in rivals if row not in new]
        identical = None
        if places[here[0]].item.dtype is None:
            identical = np.array([new[r].is_long_object and places[r].is_unchanged for r in here])
        result = placing(
            np.array([new[row].values for row in here]),
            np.array([old[row].values for row in rows]),
            np.array([places[row].contents for row in here]),
            identical,
        )
        for number, row in enumerate(here):
            places[row].recognised &= result.recognised.item(number)
            places[row].resembles &= result.resembles.item(number)
            places[row].contested |= result.contested.item(number)
            if result.belongs_at[number] >= 0:
                evidence.moved[row] = rows[result.belongs_at[number]]
        _contest_misfit_moments({row: places[row] for row in here}, new)


def _has_negatives(sample: Sample) -> bool:
    return sample.values is not None and bool((sample.values < 0).any())


def _sets_of_rivals(places: Mapping[int, Place]) -> list[list[int]]:
    if len(places) <= _CROWD:
        return [list(places)]
    sets: dict[Hashable, list[int]] = defaultdict(list)
    for row, place in places.items():
        sets[place.item.rank].append(row)
        sets[place.item.key].append(row)
    return list(sets.values())


def _contest_misfit_moments(places: Mapping[int, Place], new: Mapping[int, Sample]) -> None:
    """A first moment is proven by the second beside it, unless it fits another's clearly better."""
    second = {
        (place.parent, place.item.offsets): row
        for row, place in places.items()
        if place.name == "exp_avg_sq" and not _has_negatives(new[row])
    }
    pairs = {
        row: second[place.parent, place.item.offsets]
        for row, place in places.items()
        if place.name == "exp_avg" and (place.parent, place.item.offsets) in second
    }
    if len(pairs) < 2:
        return
    misfits = misfit_moments(
        np.array([new[row].values for row in pairs]),
        np.array([new[row].values for row in pairs.values()]),
    )
    for pair, is_misfit in zip(pairs.items(), misfits.tolist(), strict=True):
        for row in pair:
            places[row].contested |= is_misfit and not places[row].resembles


def _mark_enclosed(places: Mapping[int, Place], before: Examination, is_whole: bool) -> None:
    for rows in before.file_rows.values():
        is_enclosed = is_whole
        for row in reversed(rows.tolist()):
            if row in places:
                places[row].is_enclosed = is_enclosed
                is_enclosed |= places[row].recognised


def _named_steps(like: Store, store: Store) -> Steps | None:
    steps = []
    for save in (like, store):
        parent, name = save.parent()
        level_and_step = find_step([parent.parent()[1], name])
        if level_and_step is None:
            return None
        steps.append(level_and_step[1])
    return steps[0], steps[1]
