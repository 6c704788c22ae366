"""Cutting, filling and scattering buffers with as few copies as possible."""

import io
import itertools
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence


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


# These Pythons crash if a view of a BytesIO is collected in a cycle, as in a traceback.
_VIEWS_ARE_UNSAFE = (3, 12, 0) <= sys.version_info < (3, 12, 2)


class _Holder(io.BytesIO):
    """Hands out its `bytes` to be filled, and gives them back without a copy."""

    def close(self) -> None:
        """The collector calls this, and it would fail while a traceback still holds a view."""


def filled_bytes(size: int, fill: Callable[[memoryview], int]) -> bytes:
    """What `fill` puts into a new buffer of `size` bytes. Unless it is short, nothing is copied."""
    if _VIEWS_ARE_UNSAFE:
        view = memoryview(bytearray(size))
        return bytes(view[: fill(view)])
    stream = _Holder(bytes(size))
    count = fill(stream.getbuffer())
    return stream.getvalue()[:count]


def scatter(data: memoryview, buffers: Sequence[memoryview]) -> None:
    """Copy `data` into `buffers`, in order, as far as it goes."""
    for buffer in buffers:
        part, data = data[: len(buffer)], data[len(buffer) :]
        buffer[: len(part)] = part
