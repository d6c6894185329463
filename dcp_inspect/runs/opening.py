"""Open the checkpoints of a run, and the torch.save files that go with them.

What is wrong with a checkpoint becomes a finding. A `StorageError` passes through, so that a
failing mount never makes a step look damaged.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from dcp_inspect.check.codes import CODES as DAMAGE_CODES
from dcp_inspect.errors import (
    ChangedError,
    DamageError,
    NotFoundError,
    UnsupportedError,
    UsageError,
)
from dcp_inspect.findings import Finding
from dcp_inspect.formats import signatures
from dcp_inspect.formats.dialects import read_index, torch_files
from dcp_inspect.runs.codes import CODES
from dcp_inspect.runs.places import Folders, Place, files_in
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.values.reader import Reader

FAULTS = (ChangedError, NotFoundError, DamageError, UnsupportedError, UsageError)
"""The errors that say something about a checkpoint, and not about its storage."""

_STATE_FILES = (".pt", ".pth", ".bin", ".pkl")
_SETTINGS = re.compile(r"(state|config|meta(data)?|args)\.(json|ya?ml)$")
# There is one for each rank, and it holds only integers.
_RANDOM_STATE = re.compile(r"(?<![a-z])(rng|random)(?![a-z])", re.I)


def open_place(place: Place) -> Reader | Finding:
    listing = place.store.list()
    if place.absence or listing is None or (place.file and place.file not in listing.files):
        return absent(place)
    try:
        if place.companion and place.file:  # by itself, whatever else its folder holds
            return Reader(place.store, torch_files.read_one(place.store, listing.files, place.file))
        return Reader(place.store, read_index(place.store, listing.files, place.file))
    except FAULTS as error:
        return finding_of(place, error)


def finding_of(place: Place, error: Exception) -> Finding:
    """For one of the `FAULTS`."""
    if isinstance(error, ChangedError | NotFoundError):
        return absent(place)
    if isinstance(error, DamageError):
        return DAMAGE_CODES.finding(error.code, str(error), "", severity="error")
    return CODES.finding("unsupported", str(error), "")


def absent(place: Place) -> Finding:
    absence = place.absence or f"{place.store.quoted()} changed or went away during the scan"
    message = f"{absence}: the save failed, is still running, or is being deleted."
    return CODES.finding("no-checkpoint", message, "Use another step.")


def _folders_with_side_files(
    place: Place, reader: Reader, parts: Sequence[Place]
) -> Iterator[tuple[Store, Mapping[str, FileInfo], Folders]]:
    """Each with its side files and its path in the step.

    If all checkpoints of a step lie in subfolders, the step's own files go with the first.
    """
    listing = reader.index.listing
    yield place.store, {name: listing[name] for name in reader.side_files()}, place.part
    lie_in_subfolders = all(one.part and not one.file for one in parts)
    if place == parts[0] and place.save and lie_in_subfolders:
        store = place.store
        for _ in place.part:
            store, _ = store.parent()
        yield store, files_in(store), ()


def state_files(place: Place, reader: Reader, parts: Sequence[Place]) -> list[str]:
    """The names of the side files that hold state or settings, and are not empty."""
    found = []
    for _, files, _ in _folders_with_side_files(place, reader, parts):
        for name, info in files.items():
            if info.size and (name.endswith(_STATE_FILES) or _SETTINGS.search(name)):
                found.append(name)
    return found


def side_checkpoints(
    place: Place, reader: Reader, parts: Sequence[Place]
) -> Iterator[tuple[Place, Reader | Finding]]:
    """The side files that are checkpoints themselves, such as a trainer's `optimizer.pt`."""
    for store, files, folders in _folders_with_side_files(place, reader, parts):
        opened: set[str] = set()  # the files of all ranks open together
        for name in sorted(files):
            if not name.endswith(_STATE_FILES) or name in opened or _RANDOM_STATE.search(name):
                continue
            if not signatures.is_torch_save(store.read(name, 0, signatures.POINTER_BYTES)):
                continue
            part = (*folders, name)
            side = Place(store, place.save, part, place.step, None, name, (*place.save, *part))
            found = open_place(side)
            yield side, found
            if isinstance(found, Reader):
                opened.update(found.index.file_names)
