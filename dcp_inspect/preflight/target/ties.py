"""Keys of the target that share memory, so that loading one overwrites the other.

That is harmless if they were saved with the same values. `matched.py` calls `review_ties`, which
compares their checksums and, where those do not settle it, the values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from dcp_inspect.errors import UNREADABLE, DamageError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Explained, Load
from dcp_inspect.preflight.target.record import View
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source, row_major_slabs
from dcp_inspect.values.torch_values import as_tensor, torch_dtype
from dcp_inspect.wording import some

_SCRATCH_BYTES = 2**28


class _Tie(NamedTuple):
    keys: list[str]
    views: list[View]


def review_ties(load: Load, loading: Iterable[str]) -> Iterator[Explained]:
    if not load.target.ties:
        return
    is_loaded = set(loading)
    units = []
    for tied in load.target.ties:
        keys = [key for key in tied if key in is_loaded and len(load.wanted[key].chunks) == 1]
        if len(keys) < 2:
            continue
        try:
            sources = [_this_ranks_part(load, key) for key in keys]
        except UNREADABLE as error:
            yield _conflict(keys, error)
            continue
        units.append(Unit(sources, _Tie(keys, [load.target.views[key] for key in keys])))
    total = sum(unit.nbytes for unit in units)
    with scan(_agree, units, "Comparing tied tensors", total, verify=False) as answers:
        conflicts = [(unit.detail.keys, answer) for unit, answer in answers if answer is not True]
    for keys, answer in conflicts:
        yield _conflict(keys, answer)


def _this_ranks_part(load: Load, key: str) -> Source:
    return load.reader.source(load.source[key], Selection.box(*load.wanted[key].chunks[0]))


def _agree(unit: Unit[Source, _Tie], reading: Reading) -> bool | None:
    """Whether each key keeps its saved values. None if that is too costly to find out."""
    views = unit.detail.views
    if len(set(views)) > 1:
        return _overlaps_agree(unit.inputs, views, reading)
    claims = {source.claim(reading) for source in unit.inputs}
    if len(claims) == 1 and None not in claims:
        return True
    first, *others = unit.inputs
    dtype = views[0].dtype
    for box in row_major_slabs(unit.inputs):
        expected = _loaded_bytes(first, box, dtype, reading)
        for other in others:
            if not expected.equal(_loaded_bytes(other, box, dtype, reading)):
                return False
    return True


def _loaded_bytes(source: Source, box: Box, dtype: str, reading: Reading) -> torch.Tensor:
    """After the cast to the target's dtype. As bytes, NaN equals itself."""
    values = as_tensor(source.read(box, reading), source.dtype).to(torch_dtype(dtype))
    return values.reshape(-1).view(torch.uint8)


def _overlaps_agree(sources: Sequence[Source], views: list[View], reading: Reading) -> bool | None:
    """Load overlapping views into scratch memory, and see whether each keeps its values."""
    start, end = min(view.start for view in views), max(view.end for view in views)
    if end - start > _SCRATCH_BYTES:
        return None
    scratch = torch.empty(end - start, dtype=torch.uint8, device="cpu")
    written = []
    for source, view in zip(sources, views, strict=True):
        shape = (*view.shape, item_size(view.dtype))
        destination = scratch.as_strided(shape, (*view.strides, 1), view.start - start)
        values = _loaded_bytes(source, source.whole, view.dtype, reading).view(shape)
        destination.copy_(values)
        written.append((destination, values))
    return all(destination.equal(values) for destination, values in written)


def _conflict(keys: list[str], answer: object) -> Explained:
    """`answer` is that of `_agree`, or the error that kept it from one."""
    differ = answer is False
    state = "differ" if differ else f"could not be compared ({answer or 'they are too large'})"
    finding = CODES.finding(
        "tied-conflict",
        f"{some(keys)} share memory in the target, and their saved values {state}. Whichever "
        "torch reads last overwrites the others.",
        "Untie them in the target, as they were in the model that saved. To keep the tie, leave "
        "all but the one whose values you want out of the state dict.",
        keys[0],
        severity="error" if differ or isinstance(answer, DamageError) else "warning",
    )
    return Explained(finding, keys if differ else [])
