"""The steps that lie beside a save."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from dcp_inspect.check import examine
from dcp_inspect.errors import UNREADABLE, NotFoundError
from dcp_inspect.formats.dialects import dcp_metadata, read_index
from dcp_inspect.formats.step_names import find_step, is_part
from dcp_inspect.runs.discover import below, last_written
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
        "`like` another save of the same job."
    )


def _neighbours(store: Store) -> Iterator[Store]:
    """Nearest first, and of two the earlier. Without steps in their names, the newest first."""
    parents, folders = [store], list[str]()
    for _ in range(_LEVELS_IN_A_STEP):
        parent, name = parents[0].parent()
        parents, folders = [parent, *parents], [name, *folders]
    innermost = max((at for at, name in enumerate(folders) if not is_part(name)), default=0)
    level, step = find_step(folders) or (innermost, None)
    # What looks like a step may be the run's own folder, so the save's siblings are tried too.
    for at in dict.fromkeys([level, innermost]):
        listing, found = parents[at].list(), []
        for name in listing.folders if listing else ():
            if name != folders[at] and not name.startswith("."):
                other, told = below(parents[at], (name, *folders[at + 1 :])), find_step([name])
                if told and step is not None:
                    found.append(((0, abs(told[1] - step), float(told[1])), other))
                else:
                    found.append(((1, 0, -last_written(other)), other))
        yield from (other for _, other in sorted(found, key=lambda pair: pair[0]))
