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
    """The reader itself is asked for each object, and for the description of each tensor."""
    own = load.own_reader
    assert own
    rank = load.target.rank if own.own_copies else None
    lost = examine(load.reader).lost_keys(rank)
    errors: dict[str, CheckpointError] = {k: lost[s] for k in keys if (s := load.source[k]) in lost}
    units: list[Unit[Any, str]] = []
    for key in (key for key in keys if key not in errors):
        try:
            stored = load.source[key]
            if stored in load.index.objects:
                units.append(Unit([load.reader.object(stored, rank)], key))
            else:
                source = load.reader.source(stored, rank=rank)
                parts = [part for part, _ in natural_parts(source)]
                copied = [part for part in parts[1:] if isinstance(part, Replicated)]
                units.append(Unit([*parts[:1], *copied], key))
        except UNREADABLE as error:
            errors[key] = error

    def attempt(unit: Unit[Any, str], reading: Reading) -> None:
        for part in unit.inputs:
            if isinstance(part, StoredObject):
                own.object_bytes(part, reading)
            # A claim raises for a tensor that cannot be read. Without one, copies are compared.
            elif part.claim(reading) is None and isinstance(part, Replicated):
                part.agreement(reading).the_one()

    total = sum(unit.nbytes for unit in units)
    with scan(attempt, units, "Looking into items", total, verify=False) as answers:
        errors |= {u.detail: error for u, error in answers if isinstance(error, CheckpointError)}
    alike: dict[tuple[str, str], list[str]] = {}
    for key, cause in errors.items():
        alike.setdefault(_code_and_fix(cause), []).append(key)
    for (code, fix), affected in alike.items():
        message = f"The load raises for {some(affected, 3)}. {errors[affected[0]]}"
        yield explained(code, message, fix, affected, "error")


def _code_and_fix(error: CheckpointError) -> tuple[str, str]:
    if isinstance(error, DamageError):
        holes = {"chunk-gap": "region-unfilled"}
        return holes.get(error.code, error.code if error.code in CODES else "corrupt-item"), RESTORE
    if isinstance(error, NoOneValueError):
        return "key-conflict", "Leave the key out, or use storage_reader(own_copies=True)."
    return "format-unloadable", "Leave the key out, unless the message has a way to load it."
