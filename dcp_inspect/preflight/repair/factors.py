"""Look at the saved numbers that an edit would multiply by: LoRA's alphas, and weights' scales.

`adapters.py` and `quantized.py` ask before they write a step, since a factor of zero or NaN gives a
copy that loads without an error and is wrong.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.preflight.load import Load
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source
from dcp_inspect.values.torch_values import as_tensor

# Some loaders mark a scale that was never set with float32's lowest number.
_PLACEHOLDER = torch.finfo(torch.float32).max


class Factor(NamedTuple):
    fault: str | None  # such as "is zero"
    has_negatives: bool = False


_UNREADABLE = Factor("cannot be read")


def read_factors(load: Load, saved_keys: Iterable[str]) -> dict[str, Factor]:
    factors: dict[str, Factor] = {}
    units: list[Unit[Source, str]] = []
    for key in saved_keys:
        try:
            units.append(Unit([load.reader.source(key)], key))
        except UNREADABLE:
            factors[key] = _UNREADABLE
    total = sum(unit.nbytes for unit in units)
    with scan(_examine, units, "Reading scales", total) as answers:
        for unit, answer in answers:
            factors[unit.detail] = _UNREADABLE if isinstance(answer, CheckpointError) else answer
    return factors


def _examine(unit: Unit[Source, str], reading: Reading) -> Factor:
    (source,) = unit.inputs
    is_zero, has_negatives = True, False
    for _, slab in source.slabs(reading):
        values = as_tensor(slab, source.dtype)
        if values.is_complex():
            return Factor("is no real number")
        values = values.double()
        if not (values.abs() < _PLACEHOLDER).all():  # NaN fails this too
            return Factor("holds NaN, infinity or a placeholder")
        is_zero = is_zero and not values.any()
        has_negatives = has_negatives or bool((values < 0).any())
    return Factor("is zero" if is_zero else None, has_negatives)
