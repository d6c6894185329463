"""Tell a run in which no save ever finished from one whose checkpoints were lost.

Only the first may start from scratch. `di.resume` and `scan --newest --allow-empty` ask here.
"""

from __future__ import annotations

from dcp_inspect.errors import DamageError, NotFoundError
from dcp_inspect.formats import names, seal_file
from dcp_inspect.formats.manifest import read_manifest
from dcp_inspect.formats.step_names import told_step
from dcp_inspect.formats.torchzip.zip_records import END, END_MARK, LOCAL_HEADER_MARK
from dcp_inspect.runs.judging import status_of
from dcp_inspect.runs.places import files_in, listing_of
from dcp_inspect.runs.set_aside import UNFINISHED
from dcp_inspect.runs.steps import Run, Step
from dcp_inspect.runs.trackers import is_unused, trackers
from dcp_inspect.storage.store import Store
from dcp_inspect.writing.folders import TEMPORARY


def run_in(root: Store) -> Run | None:
    """None if nothing was ever saved there. Raises if there are steps, but no checkpoint."""
    try:
        return Run(root)
    except NotFoundError:
        root.require_reachable()
        if is_unused(root) or _has_only_begun_steps(root):
            return None
        raise


def _has_only_begun_steps(root: Store) -> bool:
    """Whether saves got no further than to make their folders."""
    steps = [name for name in listing_of(root).folders if told_step(name) is not None]
    if not steps or any(trackers(root, [])):
        return False
    return not any(_holds_files(root.child(name)) for name in steps)


def _holds_files(store: Store) -> bool:
    listing = listing_of(store)
    if any(not name.startswith(TEMPORARY) for name in listing.files):
        return True
    return any(_holds_files(store.child(name)) for name in listing.folders)


def no_save_finished(run: Run, most_in_doubt: int) -> bool:
    """Whether all that is there can be what killed saves left.

    A step is in doubt if it lacks only its metadata: the save may have been killed just before its
    end, or the file was lost later, as by `cp run/step-9/* ...`.
    """
    if any(place.set_aside not in (None, *UNFINISHED) for place in run.places):
        return False
    numbers = {place.step for place in run.places if place.set_aside is None}
    if None in numbers and len(numbers) > 1:  # such as a final model, which is no candidate
        return False
    if not all(map(_is_unfinished, run.candidates())):
        return False
    if any(trackers(run.root, run.places)):
        return False
    return sum(not _shows_a_kill(step) for step in run.steps) <= most_in_doubt


def _is_unfinished(step: Step) -> bool:
    if not step.quick_errors():
        return False
    for part in step.parts:
        # A save gives its seal this name only once the metadata is in place.
        if part.errors and seal_file.NAME not in files_in(part.place.store):
            lacks_a_rank = any(error.code == "rank-metadata-missing" for error in part.errors)
            if lacks_a_rank or status_of(part.errors[0]) == "unfinished":
                return True
    return False


def _shows_a_kill(step: Step) -> bool:
    return any(part.errors and _stopped_midway(part.place.store) for part in step.parts)


def _stopped_midway(store: Store) -> bool:
    files = files_in(store)
    if any(name.startswith(TEMPORARY) or name.endswith(".metadata.tmp") for name in files):
        return True
    data = [name for name in files if names.is_data(name) and files[name].size]
    return not data or any(_ends_inside_an_item(store, name, files[name].size) for name in data)


def _ends_inside_an_item(store: Store, name: str, size: int) -> bool:
    """It can be told where items are zip archives, and not compressed or of another format."""
    try:
        found = read_manifest(store, name)
    except DamageError:
        return True
    has_archives = bool(found and found[0].items)
    head, tail = store.read_ranges(name, [(0, END.size), (max(0, size - END.size), END.size)])
    return (has_archives or head.startswith(LOCAL_HEADER_MARK)) and not tail.startswith(END_MARK)
