"""Where a checkpoint lies in a run, and what its name says. `discover.py` makes these records."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from dcp_inspect.storage.store import FileInfo, Listing, Store

Folders = tuple[str, ...]
"""A relative path, name by name."""

_FEW_DIGITS = 16  # the bytes by which paths and counters make the files of two steps differ


@dataclass(frozen=True)
class Place:
    """One checkpoint of a run, or a place where one is due.

    In `run/step-9/optimizer_0`, `save` is ("step-9",) and `part` is ("optimizer_0",). All places
    with the same `save` make up one step.
    """

    store: Store
    save: Folders
    part: Folders
    step: int | None
    absence: str | None = None  # why a checkpoint was expected here, if there is none
    file: str | None = None  # the file that opens it, where the folder does not
    companion: Folders = ()  # the way to a torch.save file that goes with another checkpoint
    set_aside: str | None = None  # the word in its path that says so, such as "tmp"

    @property
    def name(self) -> str:
        return "/".join(self.companion or (*self.save, *self.part)) or "."

    @property
    def location(self) -> str:
        return (self.store.child(self.file) if self.file else self.store).location

    @property
    def series(self) -> Folders:
        """The same for all steps that one job saves, such as ("checkpoints", "step-#")."""
        return (*self.save[:-1], *map(scheme, self.save[-1:]))

    @property
    def is_whole_file(self) -> bool:
        """Whether the step is a file, such as `model_9.pt`, and not a folder."""
        return self.save[-1:] == (self.file,)


def scheme(name: str) -> str:
    """A name without its numbers."""
    return re.sub(r"[0-9]+", "#", name)


def by_step(places: Iterable[Place]) -> list[list[Place]]:
    """The places of each step that can be resumed from, oldest first.

    Saves without a step in their name count only if none has one, and go by file times.
    """
    grouped: dict[Folders, list[Place]] = {}
    has_numbers = False
    for place in places:
        if place.set_aside is None:
            grouped.setdefault(place.save, []).append(place)
            has_numbers = has_numbers or place.step is not None
    if has_numbers:
        return [parts for parts in grouped.values() if parts[0].step is not None]
    return sorted(grouped.values(), key=_last_written_of)


def _last_written_of(parts: list[Place]) -> float:
    return max(last_written(place.store, place.file) for place in parts)


def last_written(store: Store, file: str | None = None) -> float:
    """The time of one file, or of the newest in a folder."""
    infos = [info for name, info in files_in(store).items() if file in (None, name)]
    return max((info.modified or 0 for info in infos), default=0)


def file_sizes(places: Iterable[Place]) -> dict[Folders, int]:
    """Of one step, by each file's path in it."""
    sizes = {}
    for place in places:
        for name, info in files_in(place.store).items():
            sizes[(*place.part, name)] = info.size
    return sizes


def are_alike(sizes: dict[Folders, int], others: dict[Folders, int]) -> bool:
    """Whether two steps have the same files, and none has room for a key that the other lacks."""
    if sizes.keys() != others.keys():
        return False
    return all(abs(sizes[path] - others[path]) <= _FEW_DIGITS for path in sizes)


def listing_of(store: Store) -> Listing:
    """An empty one if the folder does not exist."""
    return store.list() or Listing({}, [])


def files_in(store: Store) -> dict[str, FileInfo]:
    return listing_of(store).files


def below(root: Store, folders: Folders) -> Store:
    for name in folders:
        root = root.child(name)
    return root
