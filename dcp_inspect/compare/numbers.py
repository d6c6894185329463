"""Raw elements as numbers, and sums of them that neither overflow nor depend on their order.

numpy alone does the work, so that a command or a worker need not import torch. The narrow floats
are decoded here, because ml_dtypes takes 3 times as long for bfloat16, and 6 times for float8.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import compact_parts, moved, slices
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted

Numbers = NDArray[Any]
Position = tuple[int, ...]

PIECE = 2**19
"""Elements worked on at once: few enough to stay in the cache, and enough to outweigh the GIL."""

# By item size. A float32 sum stays within 1e-6 only if it is short. Above 10,000 elements OpenBLAS
# starts threads, and the rounding then depends on their number.
_DOT_LENGTH = {4: 512, 8: 8192}
_LEAST_QUICK = 2**14

_NATIVE = {
    *("float16", "float32", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
}
# name: (mantissa bits, exponent bias, the codes that are NaN)
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
}
_TABLED = {*_FLOAT8, "float8_e5m2", "float8_e8m0fnu", "float16"}
NUMERIC = frozenset({*_NATIVE, *_TABLED, "bool", "bfloat16", "complex32"})

SMALLEST_NORMAL = {
    **dict.fromkeys(("float64", "complex128"), 2.0**-1022),
    **dict.fromkeys(("float32", "bfloat16", "complex64"), 2.0**-126),
    **dict.fromkeys(("float16", "float8_e5m2", "complex32"), 2.0**-14),
    **{name: 2.0 ** (1 - bias) for name, (_, bias, _) in _FLOAT8.items()},
}
"""Of the dtypes that have denormals."""


@contextmanager
def arithmetic() -> Iterator[None]:
    """Around a task's work on values, where NaN and overflow are findings and not warnings."""
    # Once glibc has freed a block this large, it keeps smaller ones instead of handing them back
    # to the system, which would cost a page fault for each 4 kB of every temporary array.
    np.empty(24 * 2**20, np.uint8)
    with np.errstate(all="ignore"):
        yield


def decode(raw: Raw, dtype: str) -> Numbers:
    """A contiguous 1-D array in a numpy type that holds every value exactly."""
    if dtype == "bfloat16":
        widened = raw.astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    if dtype in _TABLED:
        return _table(dtype).take(raw, mode="wrap")
    if dtype == "complex32":
        return decode(raw.view(np.uint16), "float16").view(np.complex64)
    return (raw != 0).view(np.uint8) if dtype == "bool" else raw.view(dtype)


@cache
def _table(dtype: str) -> Numbers:
    """The float32 value of each bit pattern of a narrow float."""
    codes = np.arange(2**16 if dtype == "float16" else 2**8)
    if dtype in ("float16", "float8_e5m2"):
        halves = (codes if dtype == "float16" else codes << 8).astype(np.uint16).view(np.float16)
        with np.errstate(invalid="ignore"):
            return halves.astype(np.float32)
    if dtype == "float8_e8m0fnu":
        return np.append(np.ldexp(1.0, codes[:-1] - 127), np.nan).astype(np.float32)
    bits, bias, nans = _FLOAT8[dtype]
    exponent, mantissa = (codes & 0x7F) >> bits, codes % 2**bits
    leading_one = np.where(exponent > 0, 1, 0)  # which denormals lack
    sizes = np.ldexp(mantissa / 2**bits + leading_one, np.maximum(exponent, 1) - bias)
    values = np.where(codes & 0x80, -sizes, sizes)
    values[nans] = np.nan
    return np.asarray(values, np.float32)


def extremes(raw: Raw, dtype: str) -> tuple[float, float]:
    """The lowest and the highest of some real values. If there is a NaN, one of the two is NaN."""
    if dtype not in ("bfloat16", "float16"):
        values = decode(raw, dtype)
        return float(values.min()), float(values.max())
    # Decoding these costs more than the search. Among floats of one sign, the bit patterns are in
    # the order of the magnitudes. As signed integers the positive ones come last, and as unsigned
    # integers the negative ones do.
    signed, unsigned = raw.view(np.int16), raw.view(np.uint16)
    last_signed, last_unsigned = int(signed.max()), int(unsigned.max())
    highest = last_signed if last_signed >= 0 else int(unsigned.min())
    lowest = last_unsigned if last_unsigned >= 2**15 else int(unsigned.min())
    low, high = decode(np.array([lowest, highest], np.uint16), dtype).tolist()
    return low, high


def is_floating(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def is_long(values: Numbers) -> bool:
    """Whether these are integers that float64 may round."""
    return values.dtype.kind in "iu" and values.itemsize == 8


def split_long(values: Numbers) -> tuple[Numbers, Numbers]:
    """64-bit integers as two float64 terms, both exact."""
    low = values & values.dtype.type(0x7FF)
    return (values - low).astype(np.float64), low.astype(np.float64)


def dot(left: Numbers, right: Numbers) -> float:
    """Of two contiguous 1-D arrays of floats: short products, added in float64."""
    length = _DOT_LENGTH[left.itemsize]
    whole = len(left) - len(left) % length
    total = float(left[whole:] @ right[whole:]) if whole < len(left) else 0.0
    if whole:
        rows = left[:whole].reshape(-1, 1, length) @ right[:whole].reshape(-1, length, 1)
        total += float(rows.sum(dtype=np.float64))
    return total


def quick_square(values: Numbers) -> float | None:
    """The sum of squares within 1e-6, without widening the values.

    None where they need float64, or are too few to gain by this: the exact path is then taken.
    """
    if values.dtype != np.float32 or len(values) < _LEAST_QUICK:
        return None
    square = dot(values, values)
    return square if 1e-28 < square < 1e36 else None


def rescaled(values: Numbers, largest: float) -> tuple[Numbers, Fraction]:
    """float64 values whose squares neither overflow nor vanish, and what to multiply them by."""
    if largest == 0 or 1e-100 < largest < 1e100:
        return values, Fraction(1)
    exponent = math.frexp(largest)[1]
    return np.ldexp(values, -exponent), Fraction(2) ** exponent


def root(square: Fraction) -> float:
    """The square root, even where the square is past the range of a float."""
    if square <= 0:
        return 0.0
    half = (square.numerator.bit_length() - square.denominator.bit_length()) // 2
    try:
        if abs(half) < 500:
            return math.sqrt(square)
        return math.ldexp(math.sqrt(square / Fraction(4) ** half), half)
    except OverflowError:
        return math.inf


def pieces(
    source: Source, key: str, reading: Reading, origin: Position | None = None
) -> Iterator[tuple[Box, Raw]]:
    """The numbers of a source in the order that suits it, with boxes counted from `origin`."""
    if source.dtype not in NUMERIC and all(source.shape):
        raise UnsupportedError(
            f"Cannot read {quoted(key)} as numbers: {quoted(source.dtype)} does not hold one plain "
            "number per element."
        )
    for (start, sizes), block in source.slabs(reading):
        start = moved(origin, start) if origin else start
        if block.size <= PIECE:
            yield (start, sizes), block
            continue
        for part in compact_parts(sizes, element_strides(block), 0, PIECE):
            yield (moved(start, part[0]), part[1]), block[slices(part)]


def element_strides(values: Raw) -> list[int]:
    return [stride // values.itemsize for stride in values.strides]


def first_true(mask: Numbers, box: Box) -> Position:
    """The first marked element of a box in row-major order, as an index of the whole tensor."""
    return moved(box[0], np.unravel_index(mask.argmax(), box[1]))  # type: ignore[arg-type]


def earliest(*positions: Position | None) -> Position | None:
    return min((position for position in positions if position is not None), default=None)
