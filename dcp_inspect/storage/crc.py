"""Join CRC-32s, which zlib can do but Python does not expose."""

from functools import lru_cache

_POLYNOMIAL = 0xEDB88320


def joined_crc(first: int, second: int, second_length: int) -> int:
    """The CRC-32 of two stretches in a row, from the CRC of each."""
    return _times(first, _shift(second_length)) ^ second if first else second


@lru_cache(maxsize=4096)
def _shift(nbytes: int) -> int:
    """x ** (8 * nbytes). A CRC is a polynomial whose highest bit is x ** 0."""
    if nbytes < 2:
        return 1 << (31 - 8 * nbytes)
    half = _shift(nbytes // 2)
    return _times(_times(half, half), _shift(nbytes % 2))


def _times(left: int, right: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product
