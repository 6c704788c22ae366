"""Buffers laid end to end, as `write_file` and `read_many` receive them."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable


class Rope:
    """Many buffers taken as one run of bytes, which can be cut anywhere without a copy."""

    def __init__(self, buffers: Iterable[memoryview] = ()) -> None:
        self.buffers = list(filter(None, buffers))
        """In order, and none of them empty."""
        self._bounds = list(itertools.accumulate(map(len, self.buffers), initial=0))

    def __len__(self) -> int:
        return self._bounds[-1]

    def cut(self, start: int, end: int | None = None) -> "Rope":
        """The bytes from `start` to `end`, or to the end of the rope if that comes first."""
        if start < 0 or (end is not None and end < 0):
            raise ValueError(f"A rope is cut from its start, so not from {start} to {end}")
        end = len(self) if end is None else min(end, len(self))
        if start >= end:
            return Rope()
        first, last = bisect_right(self._bounds, start) - 1, bisect_left(self._bounds, end) - 1
        inside = self.buffers[first : last + 1]
        inside[-1] = inside[-1][: end - self._bounds[last]]
        inside[0] = inside[0][start - self._bounds[first] :]
        return Rope(inside)
