"""The step to resume from, for `dcp-inspect scan --newest`.

It is the one that `scan` would name, but older steps are opened only as far as that takes.
"""

from __future__ import annotations

from typing import NamedTuple

from dcp_inspect.keys.selecting import Keys
from dcp_inspect.runs import first_launch
from dcp_inspect.runs.examining import Examiner, Row, set_aside_row
from dcp_inspect.runs.followed import Followed
from dcp_inspect.runs.places import Place
from dcp_inspect.runs.steps import Run, Step
from dcp_inspect.runs.trackers import wrong_trackers
from dcp_inspect.soundness.judge import STEPS_FOR_CONTENTS
from dcp_inspect.storage.store import Store


class Newest(NamedTuple):
    """`skipped` and `warnings` have the name of a checkpoint or tracker, and what is wrong."""

    path: str | None
    skipped: list[tuple[str, str]]
    warnings: list[tuple[str, str]]
    is_empty: bool = False  # no save has ever finished


def newest_sound(root: Store, keys: Keys, exclude: Keys, empty_ok: bool) -> Newest:
    run = first_launch.run_in(root) if empty_ok else Run(root)
    if run is None:
        return Newest(None, [], [], is_empty=True)
    followed = None if keys is None else Followed(keys)
    examiner = Examiner(run, exclude, False, followed)
    chosen, rows = None, list[Row]()
    for step in run.opened_ahead(1 + STEPS_FOR_CONTENTS):
        own = examiner.rows(step, in_full=True)
        rows += own
        if all(row.ok for row in own):
            chosen = step
            break
    if followed:
        followed.require_matches()
    aside = [place for place in run.places if place.set_aside and is_newer(place, chosen)]
    rows = [*map(set_aside_row, reversed(aside)), *rows]
    skipped = [(row.place.name, row.reason) for row in rows if not row.ok]
    warnings = []
    for row in rows:
        if chosen and row.place in chosen.places:
            warnings += [(row.place.name, finding.message) for finding in row.of("warning")]
    unsound = [row.place for row in rows if not row.ok]
    for tracker, finding in wrong_trackers(root, run.places, unsound):
        warnings.append((tracker.name, finding.message))
    is_empty = empty_ok and first_launch.no_save_finished(run, most_in_doubt=0)
    return Newest(chosen.location if chosen else None, skipped, warnings, is_empty)


def is_newer(place: Place, chosen: Step | None) -> bool:
    """Whether choosing that step passes over this checkpoint, which is no candidate itself."""
    if chosen is None or chosen.number is None:
        return True
    return place.step is not None and place.step > chosen.number
