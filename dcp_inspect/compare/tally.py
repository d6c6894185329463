"""The statistics of a part of a tensor, in a form that adds up exactly.

`stats`, `history` and the viewer call `tally_piece` on each piece, and add the results with `plus`.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dcp_inspect.compare import numbers
from dcp_inspect.compare.numbers import Numbers, Position, earliest
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box

_HAVE_A_SIGN_BIT = ("float16", "bfloat16", "float32", "float64")


class Moments(NamedTuple):
    """Of finite values. The sums are rationals, so adding two loses nothing."""

    finite: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)

    def plus(self, other: Moments) -> Moments:
        if not self.finite:
            return other
        return Moments(
            self.finite + other.finite,
            min(self.low, other.low),
            max(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
        )

    def summary(self) -> tuple[float, float, float, float, float]:
        """min, max, mean, std and norm."""
        if not self.finite:
            return (math.nan,) * 5
        mean = self.total / self.finite
        spread = self.squares - mean * self.total
        std = numbers.root(spread / (self.finite - 1)) if self.finite > 1 else math.nan
        return self.low, self.high, float(mean), std, numbers.root(self.squares)


class Tally(NamedTuple):
    """The moments of the finite values, with the counts and first positions of odd ones."""

    moments: Moments = Moments()
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    denormals: int = 0
    first_not_finite: Position | None = None
    first_denormal: Position | None = None
    last_zeros: int = 0  # the run at the end, of floats whose parts are added in row-major order

    def plus(self, other: Tally) -> Tally:
        last_zeros = other.last_zeros
        if last_zeros == other.numel:  # then the run reaches back into this part
            last_zeros += self.last_zeros
        return Tally(
            self.moments.plus(other.moments),
            self.nan + other.nan,
            self.inf + other.inf,
            self.zeros + other.zeros,
            self.denormals + other.denormals,
            earliest(self.first_not_finite, other.first_not_finite),
            earliest(self.first_denormal, other.first_denormal),
            last_zeros,
        )

    @property
    def numel(self) -> int:
        return self.moments.finite + self.nan + self.inf

    @property
    def all_zero(self) -> bool:
        return 0 < self.zeros == self.numel

    @property
    def mostly_denormal(self) -> bool:
        return 2 * self.denormals > self.numel - self.zeros


def tally_piece(raw: Raw, dtype: str, box: Box) -> Tally:
    """`raw` is not empty, and is dense in some order of its dimensions."""

    def first(mask: Numbers) -> Position:
        return numbers.first_true(np.ndarray(raw.shape, bool, mask, 0, strides), box)

    strides = numbers.element_strides(raw)
    codes = raw.ravel("K")
    values = numbers.decode(codes, dtype)
    moments = _moments(values)
    zeros, denormal = 0, None
    if moments is None or _may_have_small_values(codes, dtype, moments):
        zeros, denormal = _small_values(values, numbers.SMALLEST_NORMAL.get(dtype))
    denormals = 0 if denormal is None else int(np.count_nonzero(denormal))
    first_denormal = first(denormal) if denormal is not None and denormals else None
    if moments is not None:
        last_zeros = 0
        if zeros and values[-1] == 0 and raw.flags.c_contiguous and numbers.is_floating(dtype):
            last_zeros = zeros if zeros == len(values) else int((values != 0)[::-1].argmax())
        return Tally(moments, 0, 0, zeros, denormals, None, first_denormal, last_zeros)
    finite, nan = np.isfinite(values), int(np.count_nonzero(np.isnan(values)))
    moments = _moments(values[finite]) or Moments()
    inf = len(values) - moments.finite - nan
    return Tally(moments, nan, inf, zeros, denormals, first(~finite), first_denormal)


def _may_have_small_values(codes: Raw, dtype: str, moments: Moments) -> bool:
    """Most pieces hold no zero and no denormal. That is quicker to see than to count them."""
    if dtype not in _HAVE_A_SIGN_BIT:
        return True
    smallest_normal = numbers.SMALLEST_NORMAL[dtype]
    if moments.low >= smallest_normal or moments.high <= -smallest_normal:
        return False
    # As an unsigned integer, the positive value nearest to zero has the lowest bit pattern. As a
    # signed one, the negative value nearest to zero has.
    unsigned, signed = f"u{codes.itemsize}", f"i{codes.itemsize}"
    for kind in (unsigned, signed):
        lowest = codes.view(kind).min(keepdims=True).view(codes.dtype)
        if abs(numbers.decode(lowest, dtype)[0]) < smallest_normal:
            return True
    return False


def _small_values(values: Numbers, smallest_normal: float | None) -> tuple[int, Numbers | None]:
    """How many are zero, and which are denormal, if any is."""
    if smallest_normal is None:
        return len(values) - int(np.count_nonzero(values)), None
    if values.dtype.kind == "c":
        real, imaginary = (
            (part != 0) & (np.abs(part) < smallest_normal) for part in (values.real, values.imag)
        )
        return int(np.count_nonzero(values == 0)), real | imaginary
    small = np.abs(values) < smallest_normal
    count = int(np.count_nonzero(small))
    if not count:
        return 0, None
    zero = values == 0
    zeros = int(np.count_nonzero(zero))
    return zeros, small ^ zero if count > zeros else None


def _moments(values: Numbers) -> Moments | None:
    """None if a value is not finite. Complex numbers count by their magnitudes."""
    if not len(values):
        return Moments()
    if values.dtype.kind == "c":
        if not np.isfinite(values).all():
            return None
        values = np.minimum(np.abs(values.astype(np.complex128)), np.finfo(np.float64).max)
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(low) or not math.isfinite(high):
        return None
    if numbers.is_long(values) and max(-low, high) >= 2**53:
        return Moments(len(values), low, high, *_sums_of_longs(values))
    sums = _quick_sums(values) or _exact_sums(values, max(-low, high))
    return Moments(len(values), low, high, *sums)


def _quick_sums(values: Numbers) -> tuple[Fraction, Fraction] | None:
    """Only the squares are taken in float32. A mean is often what is left after cancelling."""
    squares = numbers.quick_square(values)
    if squares is None:
        return None
    total, count = _total(values), len(values)
    if total * total < 0.25 * squares * count:
        return Fraction(total), Fraction(squares)
    centre = np.float32(total / count)  # or else the variance would drown in the rounding
    spread = numbers.quick_square(values - centre)
    if spread is None:
        return None
    exact = Fraction(float(centre))
    return Fraction(total), Fraction(spread) + exact * (2 * Fraction(total) - count * exact)


def _exact_sums(values: Numbers, largest: float) -> tuple[Fraction, Fraction]:
    wide, scale = numbers.rescaled(values.astype(np.float64, copy=False), largest)
    total, squares = _total(wide), numbers.dot(wide, wide)
    is_nearly_constant = total * total > 0.99 * squares * len(wide)
    if is_nearly_constant:
        sums = _sums_around(float(wide[0]), wide - wide[0])
    else:
        sums = Fraction(total), Fraction(squares)
    return sums if scale == 1 else (sums[0] * scale, sums[1] * scale**2)


def _total(values: Numbers) -> float:
    return float(np.einsum("i->", values, dtype=np.float64))  # a fifth quicker than sum


def _sums_of_longs(values: Numbers) -> tuple[Fraction, Fraction]:
    high, low = numbers.split_long(values)
    return _sums_around(int(values[0]), (high - high[0]) + (low - low[0]))


def _sums_around(centre: float, deviations: Numbers) -> tuple[Fraction, Fraction]:
    """The total and the sum of squares of `centre + deviations`."""
    exact, count = Fraction(centre), len(deviations)
    total = Fraction(_total(deviations))
    squares = Fraction(numbers.dot(deviations, deviations))
    return count * exact + total, squares + exact * (2 * total + count * exact)
