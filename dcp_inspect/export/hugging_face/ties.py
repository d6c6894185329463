"""Compares the values of weights that the base ties, since training may have made them differ."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, scan
from dcp_inspect.values.source import Source, row_major_slabs


def with_tied_names(keys: Mapping[str, str], tied_to: Mapping[str, str]) -> dict[str, str]:
    """Give each name of a tie a key. A checkpoint may have only one of them."""
    keys = dict(keys)
    for name, kept in tied_to.items():
        if name in keys:
            keys.setdefault(kept, keys[name])
    for name, kept in tied_to.items():
        if kept in keys:
            keys.setdefault(name, keys[kept])
    return keys


def differing(
    keys: Mapping[str, str], tied_to: Mapping[str, str], source: Callable[[str], Source]
) -> list[str]:
    """The names in `tied_to` whose values are not those of the weight that they are tied to."""
    units = []
    for name, kept in tied_to.items():
        if keys.get(name) != keys.get(kept):
            units.append(Unit([source(keys[name]), source(keys[kept])], name))
    total = sum(unit.nbytes for unit in units)
    with scan(_are_equal, units, "Comparing tied weights", total) as answers:
        return [unit.detail for unit, equal in answers if not answered(equal)]


def _are_equal(unit: Unit[Source, Any], reading: Reading) -> bool:
    first, second = unit.inputs
    if first.dtype != second.dtype:
        return False
    for box in row_major_slabs(unit.inputs):
        if not np.array_equal(first.read(box, reading), second.read(box, reading)):
            return False
    return True
