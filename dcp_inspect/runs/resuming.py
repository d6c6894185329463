"""What a resume needs beyond intact files: all that other steps hold, and a true tracker."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from dcp_inspect.findings import Finding
from dcp_inspect.formats.step_names import told_step
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.runs.codes import CODES
from dcp_inspect.runs.discover import Folders, Place, below, scheme
from dcp_inspect.runs.opening import STATE_FILES, side_files, step_files
from dcp_inspect.storage.store import FileInfo, Listing, LocalStore, Store
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, some

_TRAINED = ("model", "optimizer")
_SETTINGS = re.compile(r"(state|config|meta(data)?|args)\.(json|ya?ml)$")
_TRACKER = re.compile(r"(latest|last)([-_]?(checkpoint|ckpt|step|iter)\w*)?(\.txt|\.ckpt)?", re.I)
_TRACKER_BYTES = 4096


class Holdings(NamedTuple):
    """Of a step or one part, in terms that survive a rename, a cast and another world size."""

    name: str
    elements: dict[str, int]  # by role
    extras: set[str]  # such as "scheduler", "param_groups" and "rng_state_#.pth"

    def has(self, role: str) -> bool:
        return self.elements[role] > 0 or any(role[:5] in extra for extra in self.extras)


Step = dict[Folders | None, Holdings]
"""By part, with the whole step under None."""


def holdings(parts: Sequence[Place], readers: Sequence[Reader]) -> Step:
    own = {p.part: _of_checkpoint(p.name, r) for p, r in zip(parts, readers, strict=True)}
    # Not added up, since a part may be an export of another. One with an optimizer is no export.
    elements = {role: max(one.elements[role] for one in own.values()) for role in _TRAINED}
    extras = _state_files(step_files(parts)[1]).union(*(one.extras for one in own.values()))
    extras.update("/".join(part) for part, one in own.items() if part and one.has("optimizer"))
    return dict([*own.items(), (None, Holdings(parts[0].name, elements, extras))])


def _of_checkpoint(name: str, reader: Reader) -> Holdings:
    index, roles = reader.index, tensor_roles(reader.index)
    elements = {
        role: sum(one.numel for key, one in index.tensors.items() if roles[key] == role)
        for role in _TRAINED
    }
    paths = {key: unwrapped(key) for key in index.keys}
    trained = [path for key, path in paths.items() if roles.get(key) in _TRAINED]
    shared = {path[: end + 1] for path in trained for end in range(len(path))}
    extras = _state_files(side_files(reader))
    for path in paths.values():
        own = [one for n, one in enumerate(path) if path[: n + 1] not in shared]
        extras.update(map(scheme, own[:1]))
    return Holdings(name, elements, extras)


def _state_files(files: Mapping[str, FileInfo]) -> set[str]:
    filled = (name for name, info in files.items() if info.size)
    return {scheme(name) for name in filled if name.endswith(STATE_FILES) or _SETTINGS.search(name)}


def missing_parts(own: Step, earlier: list[Step], later: list[Step]) -> list[Finding]:
    for part in own:
        before, after = ([s[part] for s in steps if part in s] for steps in (earlier, later))
        if lacks := _lacks(own[part], before, after):
            message = f"{quoted(own[part].name) if part else 'This step'} lacks {lacks}."
            fix = "Resume from another step. If this was meant, move the other steps away."
            return [CODES.finding("part-missing", message, fix)]
    if not own[None].has("optimizer"):
        message = "No optimizer state was recognised in any step, so a resume may start it anew."
        return [CODES.finding("no-optimizer", message, "Save the optimizer with the model.")]
    return []


def _lacks(own: Holdings, earlier: list[Holdings], later: list[Holdings]) -> str:
    lacks = []
    for role in _TRAINED:
        fullest = max(earlier, key=lambda step: step.elements[role], default=own)
        holder = next((step for step in (*earlier[::-1], *later) if step.has(role)), None)
        if holder and not own.has(role):
            lacks.append(f"the {role} state that {quoted(holder.name)} has")
        elif (fewer := fullest.elements[role] - own.elements[role]) > 0:
            count = f"{fewer:,} of the {fullest.elements[role]:,} {role} values"
            lacks.append(f"{count} that {quoted(fullest.name)} has")
    # What only an odd step has, such as the result of an evaluation, is not due.
    usual = [step.extras for step in earlier[:1]] + [
        a.extras & b.extras for a, b in pairwise(earlier)
    ]
    if gone := set[str]().union(*usual) - own.extras:
        lacks.append(f"{some(sorted(gone))}, which earlier steps have")
    return ", and ".join(lacks)


class Tracker(NamedTuple):
    """A file or link that tells a job where to resume. `places` are of the step that it names."""

    location: str
    name: str
    target: str
    places: list[Place]

    def finding(self, unsound: Sequence[Place]) -> Finding | None:
        if self.places and not any(place in unsound for place in self.places):
            return None
        state = "is not sound" if self.places else "is no checkpoint of this run"
        message = f"{quoted(self.name)} names {quoted(self.target)}, which {state}."
        fix = "A job that follows it will not resume as it should. Point it at a sound step."
        return CODES.finding("tracker-wrong", message, fix, file=self.name)


def trackers(root: Store, places: Sequence[Place]) -> Iterator[Tracker]:
    """Those in the run's folder, and beside its steps."""
    for parent in sorted({(), *(place.save[:-1] for place in places)}):
        store = below(root, parent)
        listing = store.list() or Listing({}, [])
        inside = [place for place in places if place.save[: len(parent)] == parent]
        links = _links(store)
        for name in filter(_TRACKER.fullmatch, sorted({*listing.files, *links})):
            if name in listing.files:
                if listing.files[name].size > _TRACKER_BYTES or name.endswith(".ckpt"):
                    continue
                text = store.read(name, 0, listing.files[name].size).decode("utf-8-sig", "replace")
                target = text.strip()
                named = [place for place in inside if _is_named(place, target)]
            else:
                target, real = os.readlink(links[name]), Path(os.path.realpath(links[name]))
                named = [p for p in places if Path(p.location).resolve().is_relative_to(real)]
            yield Tracker(f"{store.location}/{name}", "/".join((*parent, name)), target, named)


def _links(store: Store) -> dict[str, str]:
    """A listing leaves out those that dangle."""
    if not isinstance(store, LocalStore) or not os.path.isdir(store.location):
        return {}
    with os.scandir(store.location) as entries:
        return {entry.name: entry.path for entry in entries if entry.is_symlink()}


def _is_named(place: Place, text: str) -> bool:
    """By a step's number, its folder's name, or a path that was right where the job ran."""
    if text.isdecimal() and place.step == int(text):
        return True
    return bool(place.save) and place.save[-1] in text.split("/")[-1 - len(place.part) - 1 :]


def is_unused(root: Store) -> bool:
    """Whether a folder without checkpoints shows no sign of ever having held one."""
    if (listing := root.list()) is None:
        return not (isinstance(root, LocalStore) and os.path.islink(root.location))
    steps = (root.child(name).list() for name in listing.folders if told_step(name) is not None)
    return not any(trackers(root, [])) and not any(step and any(step) for step in steps)
