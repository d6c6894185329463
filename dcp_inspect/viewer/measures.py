"""What the viewer reads from values: a number for each box of a tensor, and a shard's heat map."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.compare import measuring, numbers
from dcp_inspect.compare.delta import Tolerance, compare_piece
from dcp_inspect.compare.pairing import Comparison, Pair
from dcp_inspect.compare.survey import Surveyed, survey
from dcp_inspect.compare.tally import Tally, tally_piece
from dcp_inspect.compare.tensors import paired_pieces
from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.soundness.codes import NOT_FINITE
from dcp_inspect.soundness.judge import judge_each_key
from dcp_inspect.soundness.measures import ShardMeasures
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, answered, scan
from dcp_inspect.values.source import Source
from dcp_inspect.viewer.codes import CODES
from dcp_inspect.wording import counted, quoted, region

MeasureName = Literal["nan", "diff"]
Amount = float | Literal["nan", "inf", "bits"] | None
"""A difference that no number tells is a word. None is for what could not be read."""

_NO_NUMBER = {"nan": "NaN against a number", "inf": "an infinite difference", "bits": "other bits"}


class Measure(NamedTuple):
    """Boxes that are not in `by_box` have the amount `others`. `problem` says why one has none."""

    by_box: dict[Box, Amount]
    others: Amount = 0
    findings: tuple[Finding, ...] = ()
    problem: str | None = None
    is_complete: bool = True

    def of(self, box: Box) -> Amount:
        return self.by_box.get(box, self.others)

    @property
    def worst(self) -> Box | None:
        return max(self.by_box, key=lambda box: _badness(self.by_box[box]), default=None)

    @property
    def size(self) -> float:
        return max(map(_badness, self.by_box.values()), default=0)


_NOTHING = Measure({})


def _badness(amount: Amount) -> float:
    if isinstance(amount, str):
        return math.inf if amount == "nan" else sys.float_info.max
    return amount or 0


def not_finite(reader: Reader, keys: Sequence[str]) -> dict[str, Measure]:
    """How many values are NaN or infinite. Of several copies, the worst counts.

    Soundness gives the findings, so a mask has none and a metric only a warning.
    """
    suspects: dict[str, list[ShardMeasures]] = {}

    def counted_by_box(one: Surveyed) -> tuple[str, Measure]:
        readable = [(shard.item, shard.tally) for shard in one.shards if shard.tally]
        if any(tally.nan or tally.inf for _, tally in readable):
            suspects[one.key] = [measuring.of_tally(it, tally) for it, tally in readable if it]
        return one.key, _counts(one)

    found = dict(survey(reader, keys, None, counted_by_box))
    if suspects:
        judged = judge_each_key(measuring.with_shards(measuring.declared(reader.index), suspects))
        for key in suspects:
            own = [finding for finding in judged.get(key, ()) if finding.code in NOT_FINITE]
            findings = (*own, *found[key].findings)
            found[key] = found[key]._replace(findings=findings) if findings else _NOTHING
    return found


def _counts(surveyed: Surveyed) -> Measure:
    key, counts, problem = surveyed.key, dict[Box, int | None](), None
    for shard in surveyed.shards:
        assert shard.item is not None
        box = (shard.item.offsets, shard.item.sizes)
        if shard.tally is not None:
            counts[box] = max(counts.get(box) or 0, shard.tally.nan + shard.tally.inf)
        else:
            counts.setdefault(box, None)
            problem = problem or shard.detail
    findings, is_complete = [], surveyed.whole.tally is not None
    if why := problem or (None if is_complete else surveyed.whole.detail):
        findings.append(_not_judged(key, why, is_error=surveyed.whole.status == "damaged"))
    by_box: dict[Box, Amount] = {box: count for box, count in counts.items() if count != 0}
    if not findings and not by_box:
        return _NOTHING
    return Measure(by_box, 0, tuple(findings), problem, is_complete)


def _not_judged(key: str, why: str, is_error: bool) -> Finding:
    fix = "check(deep=True) of each checkpoint says what is damaged, and what is left."
    return CODES.finding(
        "not-judged",
        f"{quoted(key)} could not be judged in full. {why}",
        fix,
        key,
        severity="error" if is_error else "warning",
    )


def differences(reader: Reader, other: Reader, keys: Sequence[str]) -> dict[str, Measure]:
    """The largest absolute difference from the same elements of another checkpoint."""
    comparison = Comparison(other, reader)
    return {pair.key: _differences(comparison, pair) for pair in comparison.run(list(keys))}


def _differences(comparison: Comparison, pair: Pair) -> Measure:
    if pair.status == "equal":
        return _NOTHING
    key, other, findings = pair.key, quoted(comparison.a.label), []
    gaps, is_complete = _gaps(comparison, pair), pair.status not in ("unreadable", "unchecked")
    measure = Measure(gaps or {}, None if gaps is None else 0, is_complete=is_complete)
    # An object's detail has its values, which a page must not hold unless they were asked for.
    detail = f" {pair.detail}" if pair.detail and is_complete and (pair.a or pair.b) else ""
    what = {
        "added": f"is not in {other}.",
        "removed": f"is only in {other}.",
        "shape": f"has another shape than in {other}:{detail}.",
    }.get(pair.status, f"differs from {other}.{detail}")
    if measure.worst is not None and (gap := measure.of(measure.worst)):
        count = f" in {counted(pair.delta.differing, 'value')}" if pair.delta else ""
        amount = f"with {_NO_NUMBER[gap]}" if isinstance(gap, str) else f"by up to {gap:.3g}"
        what = f"differs from {other}{count}, {amount} in {region(*measure.worst)}.{detail}"
    if is_complete or measure.size:
        findings.append(CODES.finding("differs", f"{quoted(key)} {what}", "", key))
    if not is_complete:
        findings.append(_not_judged(key, str(pair.detail), is_error=True))
    has_grey_boxes = gaps is None or None in gaps.values()
    problem = None if not has_grey_boxes else f"It {what}" if is_complete else pair.detail
    return measure._replace(findings=tuple(findings), problem=problem)


def _gaps(comparison: Comparison, pair: Pair) -> dict[Box, Amount] | None:
    """Of the boxes that differ or cannot be read. None unless both are tensors that compare."""
    a, b = pair.a, pair.b
    if not (a and b and a.shape == b.shape):
        return None
    if a.dtype != b.dtype and not {a.dtype, b.dtype} <= numbers.NUMERIC:
        return None
    gaps: dict[Box, Amount] = {}
    if pair.delta is not None and math.isfinite(pair.delta.max_abs):
        for _, shard, mismatch in comparison.differing_shards(pair):
            box = shard.offsets, shard.sizes
            gaps[box] = max(gaps.get(box), mismatch.max_abs, key=_badness)
        return gaps
    # The tensor's total hides which boxes can still be read, and where a NaN is.
    gaps, units = {box: None for box in b.chunks if all(box[1])}, []
    for box in gaps:
        with suppress(*UNREADABLE):
            sides = comparison.a, comparison.b
            units.append(Unit([side.source(pair.key, Selection.box(*box)) for side in sides], box))
    with scan(_gap, units, "Comparing", sum(unit.nbytes for unit in units)) as answers:
        gaps |= {unit.detail: gap for unit, gap in answers if not isinstance(gap, CheckpointError)}
    return {box: gap for box, gap in gaps.items() if gap != 0}


def _gap(unit: Unit[Source, Box], reading: Reading) -> Amount:
    a, b = unit.inputs
    amounts: list[Amount] = [0]
    with numbers.arithmetic():
        for box, raws in paired_pieces(a, b, reading):
            amounts.append(_piece_gap(raws, (a.dtype, b.dtype), box))
    return max(amounts, key=_badness)


def _piece_gap(raws: tuple[Raw, Raw], dtypes: tuple[str, str], box: Box) -> Amount:
    gap = compare_piece(raws, dtypes, box, Tolerance()).max_abs
    if math.isinf(gap):
        left, right = map(np.isnan, map(numbers.decode, raws, dtypes))
        return "nan" if (left != right).any() else "inf"
    return "bits" if math.isnan(gap) else gap


Floats = NDArray[np.float64]
MOST_CELLS = 96
"""Along each side of the grid."""


@dataclass(frozen=True, eq=False)
class Heat:
    """A cell has the value of largest magnitude among its elements, or NaN if one is not finite.

    A mean or a sample would hide the lone outlier that people look at a heat map to find.
    """

    tally: Tally
    cells: Floats


def shard_heat(shard: Source, key: str, dims: Sequence[int]) -> Heat:
    """`dims` run down and across. A single one runs across. The others are pooled."""
    with scan(_heat, [Unit([shard], (key, dims))], "Reading", shard.nbytes) as answers:
        return answered(next(answers)[1])


def _heat(unit: Unit[Source, tuple[str, Sequence[int]]], reading: Reading) -> Heat:
    (shard,), (key, dims) = unit.inputs, unit.detail
    grid = [min(n, MOST_CELLS) if dim in dims else 1 for dim, n in enumerate(shard.shape)]
    high, low, tally = np.full(grid, -np.inf), np.full(grid, np.inf), Tally()
    with numbers.arithmetic():
        for box, raw in numbers.pieces(shard, key, reading):
            tally = tally.plus(tally_piece(raw, shard.dtype, box))
            values = _as_floats(raw, shard.dtype)
            for extreme, cells in ((np.maximum, high), (np.minimum, low)):
                _pool(extreme, cells, values, box, shard.shape)
    pooled = np.where(
        np.isfinite(high) & np.isfinite(low), np.where(high >= -low, high, low), np.nan
    )
    ordered = pooled.transpose([*dims, *(d for d in range(len(grid)) if d not in dims)])
    return Heat(tally, ordered.reshape(grid[dims[0]] if len(dims) == 2 else 1, -1))


def _as_floats(raw: Raw, dtype: str) -> Floats:
    values = numbers.decode(raw.ravel(), dtype)
    real = np.abs(values) if values.dtype.kind == "c" else values
    return real.astype(np.float64).reshape(raw.shape)


def _pool(extreme: np.ufunc, cells: Floats, values: Floats, box: Box, shape: Sequence[int]) -> None:
    window = []
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        targets = np.arange(start, start + size) * cells.shape[dim] // shape[dim]
        values = extreme.reduceat(values, np.flatnonzero(np.diff(targets, prepend=-1)), axis=dim)
        window.append(slice(targets[0], targets[-1] + 1))
    cells[tuple(window)] = extreme(cells[tuple(window)], values)
