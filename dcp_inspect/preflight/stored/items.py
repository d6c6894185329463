"""Look into single stored items, as `objects.py` and `subclasses.py` do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from dcp_inspect.errors import CheckpointError, UnsupportedError
from dcp_inspect.formats.index import Item
from dcp_inspect.preflight.load import Load
from dcp_inspect.values.objects import ObjectCopy, StoredObject
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan

Answer = TypeVar("Answer")


def look_into(
    load: Load, items: Mapping[str, Item], look: Callable[[str, ObjectCopy, Reading], Answer]
) -> dict[str, Answer | CheckpointError]:
    """By key, what `look` returned for its item, or why that cannot be read."""
    units = []
    unwritten: dict[str, Answer | CheckpointError] = {}
    for key, item in items.items():
        try:
            units.append(Unit([StoredObject([ObjectCopy(load.reader.located(item))])], key))
        except UnsupportedError as error:  # a simulated checkpoint has no bytes
            unwritten[key] = error

    def work(unit: Unit[StoredObject, str], reading: Reading) -> Answer:
        return look(unit.detail, unit.inputs[0].copies[0], reading)

    with scan(work, units, "Looking into items", sum(unit.nbytes for unit in units)) as answers:
        return unwritten | {unit.detail: answer for unit, answer in answers}
