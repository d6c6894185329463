"""Find an intact step beside a save. `recover` takes its keys and shapes from there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from dcp_inspect import mention
from dcp_inspect.check import examine
from dcp_inspect.errors import UNREADABLE, NotFoundError
from dcp_inspect.formats.dialects import dcp_metadata, read_index
from dcp_inspect.formats.step_names import find_step, is_part
from dcp_inspect.runs.places import below, last_written, listing_of
from dcp_inspect.storage.store import Store
from dcp_inspect.values.reader import Reader

_LEVELS_IN_A_STEP = 3


def nearest_sound(store: Store) -> Reader:
    """The DCP save of the nearest other step in which a quick check finds no error."""
    for other in _neighbours(store):
        listing = other.list()
        if listing and any(map(dcp_metadata.owns, listing.files)):
            with suppress(*UNREADABLE):
                reader = Reader(other, read_index(other, listing.files))
                if examine(reader).outcome.ok:
                    return reader
    raise NotFoundError(
        f"No sound step lies beside {store.quoted()}, and data files hold no keys or shapes. Give "
        f"{mention.parameter('like')} another save of the same job."
    )


def _neighbours(store: Store) -> Iterator[Store]:
    """The same part of other steps, nearest first."""
    # `folders` are the last names of the path, and `parents[n]` holds `folders[n]`.
    parents, folders = [store], list[str]()
    for _ in range(_LEVELS_IN_A_STEP):
        parent, name = parents[0].parent()
        parents.insert(0, parent)
        folders.insert(0, name)
    innermost = max((at for at, name in enumerate(folders) if not is_part(name)), default=0)
    step_level, step = find_step(folders) or (innermost, None)
    # What looks like a step may be the run's own folder, so the save's siblings are tried too.
    for level in dict.fromkeys([step_level, innermost]):
        siblings = {}
        for name in listing_of(parents[level]).folders:
            if name != folders[level] and not name.startswith("."):
                other = below(parents[level], (name, *folders[level + 1 :]))
                siblings[other] = _distance(name, other, step)
        yield from sorted(siblings, key=siblings.__getitem__)


def _distance(name: str, other: Store, step: int | None) -> tuple[int, int, float]:
    """Of two steps as near, the earlier comes first. Those without a step follow, newest first."""
    found = find_step([name])
    if found and step is not None:
        return 0, abs(found[1] - step), found[1]
    return 1, 0, -last_written(other)
