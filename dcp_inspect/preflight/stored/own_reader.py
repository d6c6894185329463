"""What would stop a load through `Checkpoint.storage_reader`, which takes what torch's cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dcp_inspect.check import examine
from dcp_inspect.errors import UNREADABLE, CheckpointError, DamageError, NoOneValueError
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import RESTORE, Explained, Load, explained
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, natural_parts, scan
from dcp_inspect.values.stored import Replicated
from dcp_inspect.wording import some


def review_own_reader(load: Load, keys: Sequence[str]) -> Iterator[Explained]:
    """One finding for each kind of error, with all the keys that it stops."""
    errors = _errors(load, keys)
    alike: dict[tuple[str, str], list[str]] = {}
    for key, error in errors.items():
        alike.setdefault(_code_and_fix(error), []).append(key)
    for (code, fix), affected in alike.items():
        message = f"The load raises for {some(affected, 3)}. {errors[affected[0]]}"
        yield explained(code, message, fix, affected, "error")


def _errors(load: Load, keys: Sequence[str]) -> dict[str, CheckpointError]:
    """The reader itself is asked for each object, and for the description of each tensor."""
    storage_reader = load.own_reader
    assert storage_reader
    rank = load.target.rank if storage_reader.own_copies else None
    lost = examine(load.reader).lost_keys(rank)
    errors: dict[str, CheckpointError] = {}
    units: list[Unit[Any, str]] = []
    for key in keys:
        if load.source[key] in lost:
            errors[key] = lost[load.source[key]]
            continue
        try:
            units.append(Unit(_parts_to_try(load, load.source[key], rank), key))
        except UNREADABLE as error:
            errors[key] = error

    def attempt(unit: Unit[Any, str], reading: Reading) -> None:
        for part in unit.inputs:
            if isinstance(part, StoredObject):
                storage_reader.object_bytes(part, reading)
                continue
            # Asking for a tensor's checksums opens it, and so raises if it cannot be read.
            has_checksums = part.claim(reading) is not None
            if not has_checksums and isinstance(part, Replicated):
                part.agreement(reading).the_one()  # raises if the copies differ

    total = sum(unit.nbytes for unit in units)
    with scan(attempt, units, "Looking into items", total, verify=False) as answers:
        for unit, answer in answers:
            if isinstance(answer, CheckpointError):
                errors[unit.detail] = answer
    return errors


def _parts_to_try(load: Load, saved_key: str, rank: int | None) -> list[Any]:
    """An object, or a tensor's first part and all those that are stored more than once."""
    if saved_key in load.index.objects:
        return [load.reader.object(saved_key, rank)]
    parts = [part for part, _ in natural_parts(load.reader.source(saved_key, rank=rank))]
    return parts[:1] + [part for part in parts[1:] if isinstance(part, Replicated)]


def _code_and_fix(error: CheckpointError) -> tuple[str, str]:
    if isinstance(error, DamageError):
        if error.code == "chunk-gap":
            return "region-unfilled", RESTORE
        return (error.code if error.code in CODES else "corrupt-item"), RESTORE
    if isinstance(error, NoOneValueError):
        return "key-conflict", "Leave the key out, or use storage_reader(own_copies=True)."
    return "format-unloadable", "Leave the key out, unless the message has a way to load it."
