"""The checkpoints below a folder, their steps, and the places where one is due but absent."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

from dcp_inspect import limits
from dcp_inspect.errors import UNREADABLE, NotFoundError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import is_checkpoint, loose_entries, read_index
from dcp_inspect.formats.locate import checkpoints_below
from dcp_inspect.formats.step_names import find_step, is_part, told_epoch, told_step
from dcp_inspect.keys.roles import role_of_name, tensor_roles
from dcp_inspect.storage.store import Listing, Store
from dcp_inspect.wording import quoted, some

Folders = tuple[str, ...]

_STATE_NAME = re.compile(
    r"ckpt|checkpoint|snapshot|model|weights|state|last|latest|best|final", re.I
)


@dataclass(frozen=True)
class Place:
    """`save` leads from the run to the step's folder, and `part` on to the checkpoint.

    `absence` says why a checkpoint was expected here, if there is none.
    """

    store: Store
    save: Folders
    part: Folders
    step: int | None
    absence: str | None = None
    file: str | None = None  # that opens it, where the folder does not
    companion: Folders = ()  # the way to a torch.save file that goes with another checkpoint

    @property
    def name(self) -> str:
        return "/".join(self.companion or (*self.save, *self.part)) or "."

    @property
    def location(self) -> str:
        return (self.store.child(self.file) if self.file else self.store).location

    @property
    def run(self) -> Folders:
        """The same for all steps of one run."""
        return (*self.save[:-1], *map(scheme, self.save[-1:]))


def discover(root: Store) -> list[Place]:
    """In the order of their steps. Those whose names hold no step come last."""
    listing = root.list()
    if listing is None:
        raise _no_folder(root)
    found = checkpoints_below(root, listing, nested=True)
    places = _without_false_steps([_place(root, store) for store, _ in found])
    if is_checkpoint(listing.files):
        beside_steps = any(place.save for place in places)  # as a final model is
        places.append(Place(root, (), (), None if beside_steps else _own_step(root)))
    if all(place.step is None for place in places):
        places += _training_files(root, listing, places)
    if not places:
        entries = sorted([*listing.files, *listing.folders])
        raise NotFoundError(
            f"There is no checkpoint in {root.quoted()} or the {limits.SEARCH_DEPTH} levels below "
            f"it: it holds {some(entries) or 'nothing'}. Give the folder that a run saves into."
        )
    places = _in_order(places)
    return _in_order([*places, *_empty_steps(root, places), *_absent_parts(root, places)])


def _training_files(root: Store, listing: Listing, others: list[Place]) -> list[Place]:
    """The torch.save files that a job saved its state in, unlike its data, samples and logs."""
    series: dict[tuple[Folders, Folders], list[Place]] = {}
    for place in _with_companions(_loose_places(root, listing)):
        if not others or _tells_step(place):
            series.setdefault((place.run, place.part), []).append(place)
    folders = {place.store for place in others}  # where a lone file is a side file
    found = [files for files in series.values() if files[1:] or files[0].store not in folders]
    holds: dict[Place, bool | None] = {}
    for files in found:
        holds |= dict.fromkeys(files, _holds_training(files))
    kept = {place.save for place in holds if holds[place]}
    if not kept and others:
        return []
    kept = kept or {p.save for p in holds if _tells_step(p) or _STATE_NAME.search(p.name)}
    kept |= {place.save for place in holds if holds[place] is None}
    return [place for place in holds if place.save in kept]


def _tells_step(place: Place) -> bool:
    return any(told_step(name) is not None for name in place.save[-1:])


def _holds_training(series: list[Place]) -> bool | None:
    """Going by the first that opens. None if none does."""
    for place in series:
        with suppress(*UNREADABLE, UsageError):
            files = (place.store.list() or Listing({}, [])).files
            roles = tensor_roles(read_index(place.store, files, place.file)).values()
            return any(role != "other" for role in roles)
    return None


def _with_companions(places: list[Place]) -> Iterator[Place]:
    """`optim_9.pt` is a part of the step that `model_9.pt` names."""

    def when(place: Place) -> tuple[object, ...]:
        return place.save[:-1], told_epoch(place.save), place.step

    files = [one for one in places if one.step is not None and one.save[-1:] == (one.file,)]
    lesser = {one.save for one in files if role_of_name(one.save[-1]) in ("optimizer", "other")}
    mains = {when(one): one for one in reversed(files) if one.save not in lesser}
    for place in places:
        if place.save in lesser and (main := mains.get(when(place))):
            place = replace(place, save=main.save, part=place.run[-1:], companion=place.save)
        yield place


def _loose_places(root: Store, listing: Listing) -> list[Place]:
    """torch.save files, each a step or a part of one."""
    places = []
    for store, found in ((root, listing), *checkpoints_below(root, listing, True, loose=True)):
        for file in (files := loose_entries(found.files)):
            is_named = len(files) > 1 or store is root or told_step(file) is not None
            place = _place(root, store.child(file) if is_named else store)
            places.append(replace(place, store=store, file=file))
    return _without_false_steps(places)


def saves(places: Iterable[Place]) -> list[list[Place]]:
    """The parts of each save, oldest first. Saves without a step count only if none has one."""
    grouped: dict[Folders, list[Place]] = {}
    for place in places:
        grouped.setdefault(place.save, []).append(place)
    numbered = [parts for parts in grouped.values() if parts[0].step is not None]
    return numbered or sorted(
        grouped.values(), key=lambda parts: max(last_written(p.store, p.file) for p in parts)
    )


def last_written(store: Store, file: str | None = None) -> float:
    files = (store.list() or Listing({}, [])).files
    return max((i.modified or 0 for name, i in files.items() if file in (None, name)), default=0)


def below(root: Store, folders: Folders) -> Store:
    return reduce(lambda store, name: store.child(name), folders, root)


def _no_folder(root: Store) -> Exception:
    parent, name = root.parent()
    if name in (parent.list() or Listing({}, [])).files:
        return UsageError(f"{root.quoted()} is a file. Give the folder that a run saves into.")
    return NotFoundError(f"{root.quoted()} does not exist, or is a broken link. Check the path.")


def _in_order(places: list[Place]) -> list[Place]:
    """By epoch first if every step has one, since steps may then start again in each."""
    epochs = {p.name: told_epoch(p.save) for p in places if p.step is not None}
    by_epoch = None not in epochs.values()

    def order(place: Place) -> tuple[bool, int, int, list[tuple[int, str]]]:
        epoch = (epochs.get(place.name) or 0) if by_epoch else 0
        path = "/".join((*place.save, *place.part))
        return place.step is None, epoch, place.step or 0, names.natural_order(path)

    return sorted(places, key=order)


def _place(root: Store, store: Store) -> Place:
    folders = tuple(store.label.removeprefix(root.join("")).split("/"))
    if found := find_step(folders):
        return Place(store, folders[: found[0] + 1], folders[found[0] + 1 :], found[1])
    depth = max((at + 1 for at, name in enumerate(folders) if not is_part(name)), default=0)
    return Place(store, folders[:depth], folders[depth:], None if depth else _own_step(root))


def _without_false_steps(places: list[Place]) -> list[Place]:
    """A folder that holds steps is no step, so beside `4711/step-9`, `4711/final` has none."""
    runs = {place.save[:-1] for place in places if place.step is not None}
    return [
        replace(place, save=(*place.save, *place.part), part=(), step=None)
        if place.save and place.save in runs
        else place
        for place in places
    ]


def _empty_steps(root: Store, places: list[Place]) -> Iterator[Place]:
    """Folders that are named like the others, but hold nothing of a checkpoint."""
    known = {place.save for place in places}
    runs = {place.run for place in places if place.save and place.step is not None}
    for parent in {run[:-1] for run in runs}:
        for name in (below(root, parent).list() or Listing({}, [])).folders:
            save, found = (*parent, name), find_step([name])
            if save in known or (*parent, scheme(name)) not in runs or not found:
                continue
            store = below(root, save)
            listing = store.list()  # raises if it is only that we may not look
            if listing is None or is_checkpoint(listing.files):
                continue  # deleted just now, or a link to another step
            if any(checkpoints_below(store, listing)):
                continue
            held = some(sorted([*listing.files, *listing.folders]))
            what = f"holds only {held}" if held else "is empty"
            yield Place(store, save, (), found[1], f"{store.quoted()} {what}")


def _absent_parts(root: Store, places: list[Place]) -> Iterator[Place]:
    """Parts that the newest steps lack, as when a job dies between its model and its optimizer.

    Older steps may well have had their optimizers deleted.
    """
    runs: dict[Folders, dict[Folders, list[Place]]] = {}
    for place in places:
        if place.step is not None:
            runs.setdefault(place.run, {}).setdefault(place.save, []).append(place)
    for saves in runs.values():
        groups = list(saves.values())
        held = [{place.part for place in group} for group in groups]
        fullest = max(range(len(groups)), key=lambda at: (len(held[at]), at))
        # A part of another name, such as an export, is due only if it has always been there.
        constant = set.intersection(*held[: fullest + 1]) if fullest else set()
        due = constant | {part for part in held[fullest] if all(map(_is_trained, part))}
        for (first, *_), present in zip(groups[fullest + 1 :], held[fullest + 1 :], strict=True):
            for part in due - present if present < held[fullest] else ():
                if first.save[-1:] == (first.file,):
                    store, why = first.store, f"No {some(part)} goes with {quoted(first.name)}"
                else:
                    store = below(root, (*first.save, *part))
                    store.list()  # raises if it is only that we may not look
                    why = f"{store.quoted()} holds no checkpoint"
                why += f", unlike at step {groups[fullest][0].step}"
                yield Place(store, first.save, part, first.step, why)


def _is_trained(name: str) -> bool:
    return is_part(name) or role_of_name(name) == "optimizer"


def _own_step(root: Store) -> int | None:
    """Of a folder that was given by itself, whose other ancestors may be called anything."""
    folders = os.path.normpath(root.location).split(os.sep)
    return told_step(next((name for name in reversed(folders) if not is_part(name)), ""))


def scheme(name: str) -> str:
    """The same for the folders of a run's steps."""
    return re.sub(r"[0-9]+", "#", name)
