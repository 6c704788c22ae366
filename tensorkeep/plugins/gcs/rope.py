"""Buffers laid end to end, and cut anywhere without a copy."""

import base64
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from fastcrc import crc32


class Rope:
    def __init__(self, buffers: Iterable[memoryview] = ()) -> None:
        self.buffers = list(filter(None, buffers))
        self._bounds = list(itertools.accumulate(map(len, self.buffers), initial=0))

    def __len__(self) -> int:
        return self._bounds[-1]

    def cut(self, start: int, end: int | None = None) -> "Rope":
        end = len(self) if end is None else min(end, len(self))
        if start >= end:
            return Rope()
        first, last = bisect_right(self._bounds, start) - 1, bisect_left(self._bounds, end) - 1
        inside = self.buffers[first : last + 1]
        inside[-1] = inside[-1][: end - self._bounds[last]]
        inside[0] = inside[0][start - self._bounds[first] :]
        return Rope(inside)

    def crc32c(self, so_far: int = 0) -> int:
        for buffer in self.buffers:
            so_far = crc32.iscsi(buffer, so_far)
        return so_far


def encode_crc(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4)).decode()
