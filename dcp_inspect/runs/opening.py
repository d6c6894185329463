"""Open the checkpoints of a run, and the torch.save files that go with them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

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
from dcp_inspect.runs.discover import Folders, Place
from dcp_inspect.storage.store import FileInfo, Listing, Store
from dcp_inspect.values.reader import Reader

FAULTS = (ChangedError, NotFoundError, DamageError, UnsupportedError, UsageError)
STATE_FILES = (".pt", ".pth", ".bin", ".pkl")
# There is one for each rank, and it holds only integers.
_RANDOM_STATE = re.compile(r"(?<![a-z])(rng|random)(?![a-z])", re.I)


def open_place(place: Place) -> Reader | Finding:
    """A StorageError passes through, so that a failing mount never makes a step look damaged."""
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
    if isinstance(error, ChangedError | NotFoundError):
        return absent(place)
    if isinstance(error, DamageError):
        return DAMAGE_CODES.finding(error.code, str(error), "", severity="error")
    return CODES.finding("unsupported", str(error), "")


def absent(place: Place) -> Finding:
    absence = place.absence or f"{place.store.quoted()} changed or went away during the scan"
    message = f"{absence}: the save failed, is still running, or is being deleted."
    return CODES.finding("no-checkpoint", message, "Use another step.")


def side_files(reader: Reader) -> dict[str, FileInfo]:
    return {name: reader.index.listing[name] for name in reader.side_files()}


def step_files(parts: Sequence[Place]) -> tuple[Store, dict[str, FileInfo]]:
    """A step's own folder with its files, if its checkpoints all lie further down."""
    store = parts[0].store
    if not parts[0].save or not all(place.part and not place.file for place in parts):
        return store, {}
    for _ in parts[0].part:
        store, _ = store.parent()
    return store, (store.list() or Listing({}, [])).files


def side_checkpoints(
    place: Place, reader: Reader, parts: Sequence[Place]
) -> Iterator[tuple[Place, Reader | Finding]]:
    """Such as a trainer's `optimizer.pt`. Those in the step's own folder go with its first part."""
    folders: list[tuple[Store, dict[str, FileInfo], Folders]] = [
        (place.store, side_files(reader), place.part)
    ]
    if place == parts[0]:
        folders.append((*step_files(parts), ()))
    for store, files, part in folders:
        opened = set[str]()  # the files of all ranks open together
        for name in sorted(files):
            if not name.endswith(STATE_FILES) or name in opened or _RANDOM_STATE.search(name):
                continue
            if signatures.is_torch_save(store.read(name, 0, signatures.POINTER_BYTES)):
                way = (*place.save, *part, name)
                side = Place(store, place.save, (*part, name), place.step, None, name, way)
                yield side, (found := open_place(side))
                opened.update(found.index.file_names if isinstance(found, Reader) else ())
