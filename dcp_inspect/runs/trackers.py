"""Trackers: the files and links, such as `latest`, that tell a job where to resume.

`scan` reports one that names a step which is absent or not sound.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dcp_inspect.findings import Finding
from dcp_inspect.formats.step_names import told_step
from dcp_inspect.runs.codes import CODES
from dcp_inspect.runs.places import Place, below, files_in
from dcp_inspect.storage.store import LocalStore, Store
from dcp_inspect.wording import quoted

_TRACKER = re.compile(r"(latest|last)([-_]?(checkpoint|ckpt|step|iter)\w*)?(\.txt|\.ckpt)?", re.I)
_TRACKER_BYTES = 4096


class Tracker(NamedTuple):
    """`target` is its text or its link, and `places` are those of the step that this names."""

    location: str
    name: str
    target: str
    places: list[Place]


def wrong_trackers(
    root: Store, places: Sequence[Place], unsound: Collection[Place]
) -> Iterator[tuple[Tracker, Finding]]:
    for tracker in trackers(root, places):
        if tracker.places and not any(place in unsound for place in tracker.places):
            continue
        state = "is not sound" if tracker.places else "is no checkpoint of this run"
        message = f"{quoted(tracker.name)} names {quoted(tracker.target)}, which {state}."
        fix = "A job that follows it will not resume as it should. Point it at a sound step."
        yield tracker, CODES.finding("tracker-wrong", message, fix, file=tracker.name)


def trackers(root: Store, places: Sequence[Place]) -> Iterator[Tracker]:
    """Those in the run's folder, and beside its steps."""
    for parent in sorted({(), *(place.save[:-1] for place in places)}):
        store = below(root, parent)
        files, links = files_in(store), _links(store)
        inside = [place for place in places if place.save[: len(parent)] == parent]
        for name in filter(_TRACKER.fullmatch, sorted({*files, *links})):
            if name not in files:
                target, real = os.readlink(links[name]), Path(os.path.realpath(links[name]))
                named = [p for p in places if Path(p.location).resolve().is_relative_to(real)]
            elif files[name].size <= _TRACKER_BYTES and not name.endswith(".ckpt"):
                text = store.read(name, 0, files[name].size).decode("utf-8-sig", "replace")
                target = text.strip()
                named = [place for place in inside if _is_named(place, target)]
            else:
                continue  # a checkpoint of that name
            yield Tracker(f"{store.location}/{name}", "/".join((*parent, name)), target, named)


def _links(store: Store) -> dict[str, str]:
    """A listing leaves out those that dangle."""
    if not isinstance(store, LocalStore) or not os.path.isdir(store.location):
        return {}
    with os.scandir(store.location) as entries:
        return {entry.name: entry.path for entry in entries if entry.is_symlink()}


def _is_named(place: Place, text: str) -> bool:
    """By a step's number, its folder's name, or a path that was right where the job ran."""
    if text.isdecimal() and place.step == int(text) and place.set_aside is None:
        return True
    last_names = text.split("/")[-len(place.part) - 2 :]
    return bool(place.save) and place.save[-1] in last_names


def is_unused(root: Store) -> bool:
    """Whether a folder without checkpoints shows no sign of ever having held one."""
    listing = root.list()
    if listing is None:
        is_broken_link = isinstance(root, LocalStore) and os.path.islink(root.location)
        return not is_broken_link
    for name in listing.folders:
        inside = root.child(name).list() if told_step(name) is not None else None
        if inside is not None and (inside.files or inside.folders):
            return False
    return not any(trackers(root, []))
