"""How two equally shaped blocks of values differ, in a form that adds up.

`diff`, `history` and the viewer call `compare_piece` on each piece, and add up with `plus`.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dcp_inspect.compare import numbers
from dcp_inspect.compare.numbers import Numbers, Position
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box

_FIRST_FEW = 64
"""Values that are no cast nearly always show it within this many elements."""


class Tolerance(NamedTuple):
    """As in torch.isclose: values match if |a - b| <= atol + rtol * |b|."""

    rtol: float = 0.0
    atol: float = 0.0


class Sums(NamedTuple):
    """Of products of the finite values of a and b, and of the squares of their differences."""

    aa: Fraction = Fraction(0)
    bb: Fraction = Fraction(0)
    ab: Fraction = Fraction(0)
    gaps: Fraction = Fraction(0)


class Delta(NamedTuple):
    """How many values differ, where the first is, and by how much.

    `max_abs` is infinite where a NaN or an Inf meets anything else. It is NaN for a dtype that
    holds no plain numbers, whose bits alone are compared.
    """

    differing: int = 0
    first: Position | None = None
    max_abs: float = 0.0
    sums: Sums = Sums()
    is_cast: tuple[bool, bool] = (True, True)  # a of b, and b of a. Only across dtypes

    def plus(self, other: Delta) -> Delta:
        if self is NO_DELTA:
            return other
        return Delta(
            self.differing + other.differing,
            numbers.earliest(self.first, other.first),
            math.nan if math.isnan(other.max_abs) else max(self.max_abs, other.max_abs),
            Sums(*(mine + theirs for mine, theirs in zip(self.sums, other.sums, strict=True))),
            (self.is_cast[0] and other.is_cast[0], self.is_cast[1] and other.is_cast[1]),
        )

    @property
    def relative_l2(self) -> float:
        if not 0 < self.max_abs < math.inf:
            return self.max_abs
        return numbers.root(self.sums.gaps / self.sums.aa) if self.sums.aa else math.inf

    @property
    def cosine(self) -> float:
        aa, bb, ab, _ = self.sums
        if self.max_abs == 0:
            return 1.0
        if not (aa and bb and math.isfinite(self.max_abs)):
            return math.nan
        size = min(1.0, numbers.root(ab * ab / (aa * bb)))
        return -size if ab < 0 else size

    @property
    def may_be_reordered(self) -> bool:
        """Reordering keeps the norm, and hardly any other change does."""
        aa, bb, _, gaps = self.sums
        rounding = aa * (aa / 10**24 + gaps / 10**11)  # of float64 and of float32, squared
        return self.differing > 1 and self.max_abs > 0 and (aa - bb) ** 2 <= rounding


NO_DELTA = Delta()


def compare_piece(
    raws: tuple[Raw, Raw], dtypes: tuple[str, str], box: Box, tolerance: Tolerance
) -> Delta:
    """`raws` are the box's elements, contiguous and in row-major order."""
    same_bits = dtypes[0] == dtypes[1] and same_bytes(*raws)
    if dtypes[0] not in numbers.NUMERIC:
        return Delta() if same_bits else _delta_of_mask(raws[0] != raws[1], box, math.nan, Sums())
    a = numbers.decode(raws[0], dtypes[0])
    if same_bits:
        return of_equals(a)
    b = numbers.decode(raws[1], dtypes[1])
    quick = None if any(tolerance) else _compare_quickly(a, b, box)
    delta = quick or compare_numbers(a, b, box, tolerance)
    if dtypes[0] == dtypes[1] or delta.max_abs == 0:
        return delta
    return delta._replace(
        is_cast=(_is_rounded(raws[0], dtypes[0], b), _is_rounded(raws[1], dtypes[1], a))
    )


def _is_rounded(raw: Raw, dtype: str, exact: Numbers) -> bool:
    """Whether no other value of this floating dtype would be nearer to the exact ones."""
    if not dtype.startswith(("float", "bfloat")) or exact.dtype.kind == "c":
        return False
    if len(raw) > _FIRST_FEW and not _is_rounded(raw[:_FIRST_FEW], dtype, exact[:_FIRST_FEW]):
        return False
    codes, one = raw.view(f"u{raw.itemsize}"), np.array(1, f"u{raw.itemsize}")
    # A float's neighbours in magnitude have the next bit pattern and the one before.
    rounded = numbers.decode(codes, dtype)
    above = np.abs(numbers.decode(codes + one, dtype))
    below = np.abs(numbers.decode(codes - one, dtype))
    size = np.abs(exact)
    gap = np.abs(size - np.abs(rounded))
    neighbour_is_nearer = (np.abs(size - above) < gap) | (np.abs(size - below) < gap)
    overflows = np.isinf(rounded) & (size > below)
    same_sign = (rounded == 0) | (np.signbit(rounded) == np.signbit(exact))
    fits = (~neighbour_is_nearer | overflows) & same_sign
    either_nan = np.isnan(rounded) | np.isnan(exact)
    both_nan = np.isnan(rounded) & np.isnan(exact)
    return bool(np.where(either_nan, both_nan, fits).all())


def of_equals(values: Numbers) -> Delta:
    """What values that are the same in both add to the norms."""
    quick = numbers.quick_square(values)
    if quick is not None:
        square = Fraction(quick)
    else:
        wide = _widened(values, values)
        square = (_scaled(wide) or _scaled(_finite_only(wide)) or _NOTHING).square
    return Delta(sums=Sums(square, square, square))


def _compare_quickly(a: Numbers, b: Numbers, box: Box) -> Delta | None:
    """In float32, for finite values of ordinary size. Else None."""
    if b.dtype != np.float32:
        return None
    a_square = numbers.quick_square(a)
    if a_square is None:
        return None
    gap = b - a
    gap_square = numbers.quick_square(gap)
    if gap_square is None:
        return None
    # Since b = a + gap, its sums follow from those of a and of the gap.
    a_dot_gap = numbers.dot(a, gap)
    if a_square + 2 * a_dot_gap + gap_square < a_square / 4:  # b's would drown in the rounding
        return None
    aa, cross, gaps = Fraction(a_square), Fraction(a_dot_gap), Fraction(gap_square)
    sums = Sums(aa=aa, bb=aa + 2 * cross + gaps, ab=aa + cross, gaps=gaps)
    return _delta_of_mask(a != b, box, float(max(gap.max(), -gap.min())), sums)


def compare_numbers(a: Numbers, b: Numbers, box: Box, tolerance: Tolerance) -> Delta:
    """In float64, for any values. `clashing` marks a NaN or an Inf that meets something else."""
    x, y = _widened(a, b), _widened(b, a)
    gap = _exact_gap(a, b, x, y)
    sums, clashing = _sums(x, y, gap), None
    if sums is None:
        odd = ~(np.isfinite(x) & np.isfinite(y))
        clashing = odd & (x != y) & ~(np.isnan(x) & np.isnan(y))
        x, y, gap = _finite_only(x), _finite_only(y), np.where(odd, 0, gap)
        sums = _sums(x, y, gap) or Sums()
    sizes = np.abs(gap, out=None if gap.dtype.kind == "c" else gap)
    allowed = tolerance.atol + tolerance.rtol * np.abs(y) if tolerance.rtol else tolerance.atol
    if clashing is not None and clashing.any():
        return _delta_of_mask((sizes > allowed) | clashing, box, math.inf, sums)
    return _delta_of_mask(sizes > allowed, box, float(sizes.max()), sums)


def same_bytes(a: Raw, b: Raw) -> bool:
    word = np.uint8 if a.nbytes % 8 else np.uint64
    return bool(a.flat[0] == b.flat[0] and (a.ravel().view(word) == b.ravel().view(word)).all())


def _delta_of_mask(differs: Numbers, box: Box, max_abs: float, sums: Sums) -> Delta:
    count = int(np.count_nonzero(differs))
    return Delta(count, numbers.first_true(differs, box) if count else None, max_abs, sums)


def _widened(values: Numbers, other: Numbers) -> Numbers:
    is_complex = "c" in (values.dtype.kind, other.dtype.kind)
    return values.astype(np.complex128 if is_complex else np.float64, copy=False)


def _exact_gap(a: Numbers, b: Numbers, x: Numbers, y: Numbers) -> Numbers:
    """x - y, but with the low bits of 64-bit integers, which x and y may have lost."""
    if not numbers.is_long(a) and not numbers.is_long(b):
        return x - y
    high_a, low_a = numbers.split_long(a) if numbers.is_long(a) else (x, 0.0)
    high_b, low_b = numbers.split_long(b) if numbers.is_long(b) else (y, 0.0)
    return np.asarray((high_a - high_b) + (low_a - low_b))


def _finite_only(values: Numbers) -> Numbers:
    return np.where(np.isfinite(values), values, 0)


class _Scaled(NamedTuple):
    """The true values are `values * scale`, and `square` is the sum of their squares."""

    values: Numbers
    scale: Fraction | int
    square: Fraction


_NOTHING = _Scaled(np.empty(0), 1, Fraction(0))


def _scaled(wide: Numbers) -> _Scaled | None:
    """Real components that can safely be multiplied, or None if one is not finite."""
    values = wide.view(np.float64)
    square = numbers.dot(values, values)
    if 1e-200 < square < 1e200:
        return _Scaled(values, 1, Fraction(square))
    largest = float(max(values.max(), -values.min()))
    if not math.isfinite(largest):
        return None
    values, scale = numbers.rescaled(values, largest)
    return _Scaled(values, scale, Fraction(numbers.dot(values, values)) * scale**2)


def _sums(x: Numbers, y: Numbers, gap: Numbers) -> Sums | None:
    a, b = _scaled(x), _scaled(y)
    if a is None or b is None:
        return None
    product = Fraction(numbers.dot(a.values, b.values)) * (a.scale * b.scale)
    gaps = _scaled(gap)  # None if a difference of finite numbers overflowed
    gap_square = gaps.square if gaps else a.square + b.square - 2 * product
    return Sums(a.square, b.square, product, gap_square)
