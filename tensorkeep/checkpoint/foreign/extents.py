"""How other tools store a tensor: in a run of bytes under one CRC, in some order. No I/O here."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from ...runtime.dtypes import Array, dtype_named
from ...runtime.table import Shape, Spec
from ..format.boxes import Box, boxes_of_range
from ..format.pieces import Shard
from ..load.source import Fill


class Extent(Struct, eq=False, gc=False):
    """Bytes in a file that can be verified only as a whole."""

    shard: Shard
    offset: int
    size: int
    crc: int | None = None
    seed: int = 0
    """The CRC of any bytes before these that `crc` also covers."""
    unit: int = 16
    """No element straddles a multiple of this."""
    deflated: tuple[int, int] | None = None
    """If compressed: the size of the stream at `offset`, and how much of its output to skip."""


class Stored(Struct, gc=False):
    """Where in an extent a tensor lies, or one box of it."""

    extent: Extent
    begin: int
    size: int
    box: Box | None = None
    axes: Shape | None = None
    """From the one that varies slowest to the fastest, unless that is C order."""
    big_endian: bool = False
    decode: Callable[[memoryview, bool], Array] | None = None
    """(all of its bytes, verify) -> its values, if they are not simply laid end to end."""

    @property
    def is_plain(self) -> bool:
        return not (self.axes or self.big_endian or self.decode)

    def lands_in(self, fill: Fill, spec: Spec) -> bool:
        """Whether the whole extent can be read straight into the fill's array."""
        out = fill.out
        return (
            type(out) is np.ndarray
            and out.nbytes == self.size == self.extent.size
            and fill.start is None
            and self.is_plain
            and out.dtype == dtype_named(spec.dtype)
            and out.flags.c_contiguous
        )


class Target(Struct, gc=False):
    """What one fill wants from one extent."""

    fill: Fill
    spec: Spec
    stored: Stored

    @property
    def box(self) -> Box:
        return self.stored.box or Box.whole(self.spec.shape)

    def span(self) -> tuple[int, int]:
        """The bytes of the extent from the first that is wanted to the last."""
        stored, box = self.stored, self.box
        if stored.decode:
            return stored.begin, stored.begin + stored.size
        if (common := box.overlap(self.fill.box)) is None:
            return 0, 0
        start, shape = common.within(box)
        first = last = 0
        for axis in stored.axes or range(len(shape)):
            first = first * box.shape[axis] + start[axis]
            last = last * box.shape[axis] + start[axis] + shape[axis] - 1
        width = stored.size // box.volume
        return stored.begin + first * width, stored.begin + (last + 1) * width

    def take(self, at: int, data: memoryview) -> None:
        """Given the extent's bytes from `at` on, hand the fill those that it wants."""
        stored = self.stored
        begin, end = max(at, stored.begin), min(at + len(data), stored.begin + stored.size)
        if begin >= end:
            return
        data, begin = data[begin - at : end - at], begin - stored.begin
        values, box = elements(data, self.spec.dtype, stored.big_endian), self.box
        first = begin // values.itemsize
        axes = stored.axes or range(len(box.shape))
        back = inverse(axes)
        for part in boxes_of_range(tuple(box.shape[a] for a in axes), first, first + len(values)):
            block = values[: part.volume].reshape(part.shape).transpose(back)
            start = tuple(base + part.start[a] for base, a in zip(box.start, back, strict=True))
            self.fill.put(Box(start, block.shape), block)
            values = values[part.volume :]


def elements(data: memoryview, dtype: str, big_endian: bool) -> Array:
    values = np.frombuffer(data, np.uint8).view(dtype_named(dtype))
    return values.byteswap() if big_endian else values


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def dense_axes(shape: Shape, strides: Shape) -> Shape | None:
    """The axes from slowest to fastest, if these strides leave no holes and repeat nothing."""
    moving = iter(sorted((a for a, n in enumerate(shape) if n > 1), key=lambda a: -strides[a]))
    axes = tuple(next(moving) if n > 1 else a for a, n in enumerate(shape))
    is_dense = all(
        shape[axis] <= 1 or strides[axis] == math.prod(shape[a] for a in axes[rank + 1 :])
        for rank, axis in enumerate(axes)
    )
    return axes if is_dense else None
