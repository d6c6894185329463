"""Find the checkpoints below a folder, their steps, and the places where one is due but absent.

This lists folders and opens nothing, unless the run consists of plain torch.save files.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dcp_inspect import limits
from dcp_inspect.errors import UNREADABLE, NotFoundError, UsageError
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import is_checkpoint, loose_entries, read_index
from dcp_inspect.formats.locate import checkpoints_below
from dcp_inspect.formats.step_names import find_step, is_part, told_epoch, told_step
from dcp_inspect.keys.roles import role_of_name, tensor_roles
from dcp_inspect.runs import set_aside
from dcp_inspect.runs.places import Folders, Place, below, files_in, listing_of, scheme
from dcp_inspect.storage.store import Listing, Store
from dcp_inspect.wording import quoted, some

_STATE_NAME = re.compile(
    r"ckpt|checkpoint|snapshot|model|weights|state|last|latest|best|final", re.I
)


def discover(root: Store) -> list[Place]:
    """In the order of their steps. Those whose names hold no step come last."""
    listing = root.list()
    if listing is None:
        raise _no_folder(root)
    found = checkpoints_below(root, listing, nested=True)
    places = _without_false_steps([_place(root, store) for store, _ in found])
    if is_checkpoint(listing.files):
        beside_steps = any(place.save for place in places)  # as a final model is
        places.append(Place(root, (), (), None if beside_steps else _step_of_root(root)))
    if all(place.step is None for place in places):
        places += _training_files(root, listing, places)
    if not places:
        entries = sorted([*listing.files, *listing.folders])
        raise NotFoundError(
            f"There is no checkpoint in {root.quoted()} or the {limits.SEARCH_DEPTH} levels below "
            f"it: it holds {some(entries) or 'nothing'}. Give the folder that a run saves into."
        )
    places = set_aside.marked(_in_order(places))
    in_use = [place for place in places if place.set_aside is None]
    known = {place.save for place in places}
    due = [*_empty_steps(root, listing, in_use, known), *_absent_parts(root, in_use)]
    return _in_order(places + due)


def _no_folder(root: Store) -> Exception:
    parent, name = root.parent()
    if name in files_in(parent):
        return UsageError(f"{root.quoted()} is a file. Give the folder that a run saves into.")
    return NotFoundError(f"{root.quoted()} does not exist, or is a broken link. Check the path.")


def _place(root: Store, store: Store) -> Place:
    """Split a checkpoint's path into its step's folder and the rest."""
    folders = tuple(store.label.removeprefix(root.join("")).split("/"))
    found = find_step(folders)
    if found:
        position, step = found
        return Place(store, folders[: position + 1], folders[position + 1 :], step)
    depth = max((at + 1 for at, name in enumerate(folders) if not is_part(name)), default=0)
    return Place(store, folders[:depth], folders[depth:], None if depth else _step_of_root(root))


def _step_of_root(root: Store) -> int | None:
    """Of a folder that was given by itself, whose other ancestors may be called anything."""
    folders = os.path.normpath(root.location).split(os.sep)
    return told_step(next((name for name in reversed(folders) if not is_part(name)), ""))


def _without_false_steps(places: list[Place]) -> list[Place]:
    """A folder that holds steps is no step, so beside `4711/step-9`, `4711/final` has none."""
    run_folders = {place.save[:-1] for place in places if place.step is not None}
    corrected = []
    for place in places:
        if place.save and place.save in run_folders:
            place = replace(place, save=(*place.save, *place.part), part=(), step=None)
        corrected.append(place)
    return corrected


def _in_order(places: list[Place]) -> list[Place]:
    """By epoch first if every step has one, since steps may then start again in each."""
    epochs = {place.name: told_epoch(place.save) for place in places if place.step is not None}
    by_epoch = None not in epochs.values()

    def order(place: Place) -> tuple[bool, int, int, list[tuple[int, str]]]:
        epoch = (epochs.get(place.name) or 0) if by_epoch else 0
        path = "/".join((*place.save, *place.part))
        return place.step is None, epoch, place.step or 0, names.natural_order(path)

    return sorted(places, key=order)


def _training_files(root: Store, listing: Listing, checkpoints: list[Place]) -> list[Place]:
    """The torch.save files that a job saved its state in, unlike its data, samples and logs.

    `checkpoints` are those of other formats that were found, such as an exported model.
    """
    series: dict[tuple[Folders, Folders], list[Place]] = {}
    for place in _with_companions(_loose_places(root, listing)):
        if not checkpoints or _names_a_step(place):
            series.setdefault((place.series, place.part), []).append(place)
    checkpoint_folders = {place.store for place in checkpoints}
    candidates, with_state, unopened = [], set[Folders](), set[Folders]()
    for files in series.values():
        is_side_file = len(files) == 1 and files[0].store in checkpoint_folders
        if is_side_file:
            continue
        candidates += files
        holds_state = _holds_training_state(files)
        if holds_state is None:
            unopened.update(place.save for place in files)
        elif holds_state:
            with_state.update(place.save for place in files)
    if not with_state and checkpoints:
        return []
    if not with_state:  # only the names are left to go by
        with_state = {p.save for p in candidates if _names_a_step(p) or _STATE_NAME.search(p.name)}
    kept = with_state | unopened
    return [place for place in candidates if place.save in kept]


def _names_a_step(place: Place) -> bool:
    return bool(place.save) and told_step(place.save[-1]) is not None


def _holds_training_state(series: list[Place]) -> bool | None:
    """Going by the first that opens. None if none does."""
    for place in series:
        with suppress(*UNREADABLE, UsageError):
            index = read_index(place.store, files_in(place.store), place.file)
            return any(role != "other" for role in tensor_roles(index).values())
    return None


def _loose_places(root: Store, listing: Listing) -> list[Place]:
    """torch.save files, each a step or a part of one."""
    places = []
    for store, found in ((root, listing), *checkpoints_below(root, listing, True, loose=True)):
        files = loose_entries(found.files)
        for file in files:
            goes_by_own_name = len(files) > 1 or store is root or told_step(file) is not None
            place = _place(root, store.child(file) if goes_by_own_name else store)
            places.append(replace(place, store=store, file=file))
    return _without_false_steps(places)


def _with_companions(places: list[Place]) -> Iterator[Place]:
    """`optim_9.pt` is a part of the step that `model_9.pt` names."""

    def moment(place: Place) -> tuple[object, ...]:
        return place.save[:-1], told_epoch(place.save), place.step

    companions = set()
    main_files: dict[tuple[object, ...], Place] = {}
    for place in places:
        if place.step is None or not place.is_whole_file:
            continue
        if role_of_name(place.save[-1]) in ("optimizer", "other"):
            companions.add(place.save)
        else:
            main_files.setdefault(moment(place), place)
    for place in places:
        main = main_files.get(moment(place)) if place.save in companions else None
        if main is not None:
            place = replace(place, save=main.save, part=place.series[-1:], companion=place.save)
        yield place


def _empty_steps(
    root: Store, root_listing: Listing, places: list[Place], known: set[Folders]
) -> Iterator[Place]:
    """Folders that are named like the steps, but hold nothing of a checkpoint."""
    series = {place.series for place in places if place.save and place.step is not None}
    for parent in {one[:-1] for one in series}:
        siblings = listing_of(below(root, parent)) if parent else root_listing
        for name in siblings.folders:
            save, found = (*parent, name), find_step([name])
            if save in known or (*parent, scheme(name)) not in series or not found:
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
    series: dict[Folders, dict[Folders, list[Place]]] = {}
    for place in places:
        if place.step is not None:
            series.setdefault(place.series, {}).setdefault(place.save, []).append(place)
    for by_save in series.values():
        steps = list(by_save.values())
        parts = [{place.part for place in step} for step in steps]
        fullest = max(range(len(steps)), key=lambda at: (len(parts[at]), at))
        due = {part for part in parts[fullest] if all(map(_names_trained_state, part))}
        if fullest > 0:
            # A part of another name, such as an export, is due only if it has always been there.
            due |= set.intersection(*parts[: fullest + 1])
        for step, present in zip(steps[fullest + 1 :], parts[fullest + 1 :], strict=True):
            if present < parts[fullest]:
                for part in due - present:
                    yield _absent_part(root, step[0], part, steps[fullest][0])


def _absent_part(root: Store, sibling: Place, part: Folders, complete: Place) -> Place:
    if sibling.is_whole_file:
        store, why = sibling.store, f"No {some(part)} goes with {quoted(sibling.name)}"
    else:
        store = below(root, (*sibling.save, *part))
        store.list()  # raises if it is only that we may not look
        why = f"{store.quoted()} holds no checkpoint"
    return Place(store, sibling.save, part, sibling.step, f"{why}, unlike at step {complete.step}")


def _names_trained_state(name: str) -> bool:
    return is_part(name) or role_of_name(name) == "optimizer"
