"""32-bit CRCs that are computed in parts, on several threads, and then joined."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from fastcrc import crc32

_ONE = 1 << 31  # Polynomials are reflected: the top bit is the constant term.


class Crc(NamedTuple):
    of: Callable[..., int]
    """(bytes, the CRC of those before them = 0) -> the CRC of all. It releases the GIL."""
    polynomial: int

    def join(self, first: int, second: int, second_size: int) -> int:
        """The CRC of two runs of bytes end to end, given that of each."""
        if not first:
            return second
        return _times(_shift(second_size, self.polynomial), first, self.polynomial) ^ second


CRC32 = Crc(crc32.iso_hdlc, 0xEDB88320)
CRC32C = Crc(crc32.iscsi, 0x82F63B78)


def _times(a: int, b: int, polynomial: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = a << 1 & 0xFFFFFFFF
        b = b >> 1 ^ polynomial if b & 1 else b >> 1
    return product


@lru_cache(maxsize=1024)
def _shift(size: int, polynomial: int) -> int:
    """x to the power of the number of bits in `size` bytes."""
    if size <= 1:
        return _ONE >> 8 * size
    half = _shift(size // 2, polynomial)
    return _times(_times(half, half, polynomial), _ONE >> 8 * (size % 2), polynomial)
