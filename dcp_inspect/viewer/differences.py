"""How each key differs from that of another checkpoint, box by box. `faults.py` calls it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dcp_inspect import mention
from dcp_inspect.compare import numbers
from dcp_inspect.compare.delta import Tolerance, compare_piece
from dcp_inspect.compare.pairing import Comparison, Pair
from dcp_inspect.compare.tensors import paired_pieces
from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source
from dcp_inspect.viewer.codes import CODES
from dcp_inspect.viewer.measures import NOTHING, Amount, Measure, badness
from dcp_inspect.wording import counted, quoted, region

_NO_NUMBER = {"nan": "NaN against a number", "inf": "an infinite difference", "bits": "other bits"}


class Difference(NamedTuple):
    """The measure is the largest absolute difference in each box."""

    measure: Measure
    differs: Finding | None = None
    not_judged: Finding | None = None


_EQUAL = Difference(NOTHING)


def differences(reader: Reader, other: Reader, keys: Sequence[str]) -> dict[str, Difference]:
    comparison = Comparison(other, reader)
    return {pair.key: _difference(comparison, pair) for pair in comparison.run(list(keys))}


def _difference(comparison: Comparison, pair: Pair) -> Difference:
    if pair.status == "equal":
        return _EQUAL
    key = pair.key
    is_complete = pair.status not in ("unreadable", "unchecked")
    gaps = _gaps(comparison, pair)
    measure = Measure({}, others=None) if gaps is None else Measure(gaps)
    how = _how_it_differs(pair, measure, quoted(comparison.a.label), is_complete)

    differs = not_judged = None
    if is_complete or measure.size:
        differs = CODES.finding("differs", f"{quoted(key)} {how}", "", key)
    if not is_complete:
        message = f"{quoted(key)} could not be compared in full. {pair.detail}"
        deep_check = mention.call("check", deep=True)
        fix = f"{deep_check} of each checkpoint says what is damaged, and what is left."
        not_judged = CODES.finding("not-judged", message, fix, key)
    if gaps is None or None in gaps.values():
        measure = measure._replace(problem=f"It {how}" if is_complete else pair.detail)
    return Difference(measure, differs, not_judged)


def _how_it_differs(pair: Pair, measure: Measure, other: str, is_complete: bool) -> str:
    """The rest of a sentence that begins with the key."""
    # An object's detail has its values, which a page must not hold unless they were asked for.
    is_tensor = pair.a is not None or pair.b is not None
    detail = f" {pair.detail}" if pair.detail and is_complete and is_tensor else ""
    worst = measure.worst
    if worst is not None and measure.size:
        gap = measure.of(worst)
        count = f" in {counted(pair.delta.differing, 'value')}" if pair.delta else ""
        amount = f"with {_NO_NUMBER[gap]}" if isinstance(gap, str) else f"by up to {gap:.3g}"
        return f"differs from {other}{count}, {amount} in {region(*worst)}.{detail}"
    if pair.status == "added":
        return f"is not in {other}."
    if pair.status == "removed":
        return f"is only in {other}."
    if pair.status == "shape":
        return f"has another shape than in {other}:{detail}."
    return f"differs from {other}.{detail}"


def _gaps(comparison: Comparison, pair: Pair) -> dict[Box, Amount] | None:
    """Of the boxes that differ or cannot be read. None unless both are tensors that compare."""
    a, b = pair.a, pair.b
    if not (a and b and a.shape == b.shape):
        return None
    if a.dtype != b.dtype and not {a.dtype, b.dtype} <= numbers.NUMERIC:
        return None
    if pair.delta is None or not math.isfinite(pair.delta.max_abs):
        # The tensor's total hides which boxes can still be read, and where a NaN is.
        boxes = [box for box in b.chunks if all(box[1])]
        return _gaps_box_by_box(comparison, pair.key, boxes)
    gaps: dict[Box, Amount] = {}
    for _, shard, mismatch in comparison.differing_shards(pair):
        box = shard.offsets, shard.sizes
        gaps[box] = max(gaps.get(box), mismatch.max_abs, key=badness)
    return gaps


def _gaps_box_by_box(comparison: Comparison, key: str, boxes: Sequence[Box]) -> dict[Box, Amount]:
    gaps: dict[Box, Amount] = dict.fromkeys(boxes)
    units = []
    for box in gaps:
        selection = Selection.box(*box)
        with suppress(*UNREADABLE):
            sources = [comparison.a.source(key, selection), comparison.b.source(key, selection)]
            units.append(Unit(sources, box))
    with scan(_gap, units, "Comparing", sum(unit.nbytes for unit in units)) as answers:
        for unit, gap in answers:
            if not isinstance(gap, CheckpointError):
                gaps[unit.detail] = gap
    return {box: gap for box, gap in gaps.items() if gap != 0}


def _gap(unit: Unit[Source, Box], reading: Reading) -> Amount:
    a, b = unit.inputs
    amounts: list[Amount] = [0]
    with numbers.arithmetic():
        for box, raws in paired_pieces(a, b, reading):
            amounts.append(_piece_gap(raws, (a.dtype, b.dtype), box))
    return max(amounts, key=badness)


def _piece_gap(raws: tuple[Raw, Raw], dtypes: tuple[str, str], box: Box) -> Amount:
    gap = compare_piece(raws, dtypes, box, Tolerance()).max_abs
    if math.isinf(gap):
        nan_in_a = np.isnan(numbers.decode(raws[0], dtypes[0]))
        nan_in_b = np.isnan(numbers.decode(raws[1], dtypes[1]))
        return "nan" if (nan_in_a != nan_in_b).any() else "inf"
    return "bits" if math.isnan(gap) else gap
