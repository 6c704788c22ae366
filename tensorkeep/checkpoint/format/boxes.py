"""The geometry of pieces and slices. Pure functions; offsets count elements in C order."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...runtime.dtypes import Array
from ...runtime.table import Shape

_MAX_SPLIT_AXES = 8


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.start, self.shape, strict=True))

    def view(self, array: Array) -> Array:
        """This box of `array`: a view, even of a 0-d one."""
        return array[self.slices] if self.shape else array

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the start of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        """The elements in both, or None if there are none."""
        start = tuple(map(max, self.start, other.start))
        ends = zip(start, self.start, self.shape, other.start, other.shape, strict=True)
        shape = tuple(min(a + m, b + n) - at for at, a, m, b, n in ends)
        return Box(start, shape) if min(shape, default=1) > 0 else None


def boxes_of_range(shape: Shape, begin: int, end: int) -> Iterator[Box]:
    """The few boxes that together hold exactly the elements from `begin` to `end`, in order."""
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while begin < end:
        index, offset = divmod(begin, row)
        if not offset and (rows := (end - begin) // row):
            yield Box((index,) + (0,) * (len(shape) - 1), (rows, *shape[1:]))
            begin += rows * row
        else:
            stop = min(row, end - index * row)
            for box in boxes_of_range(shape[1:], offset, stop):
                yield Box((index, *box.start), (1, *box.shape))
            begin += stop - offset


def ranges_of_box(shape: Shape, box: Box, min_gap: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover `box`, which is not empty. Holes shorter than `min_gap` are covered too."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def cover(begin: int, axis: int) -> Iterator[tuple[int, int]]:
        while axis < len(shape) and box.shape[axis] == 1:
            axis += 1
        reaches = [(n - 1) * step for n, step in zip(box.shape[axis:], strides[axis:], strict=True)]
        if not reaches or strides[axis] - sum(reaches[1:]) - 1 < min_gap:
            yield begin, begin + sum(reaches) + 1
        else:
            for index in range(box.shape[axis]):
                yield from cover(begin + index * strides[axis], axis + 1)

    return cover(sum(at * step for at, step in zip(box.start, strides, strict=True)), 0)


def tiles(shape: Shape, starts: Array, shapes: Array) -> bool:
    """Whether the boxes, one in each row of the two arrays, hold every element exactly once.

    A box is the signed sum of the orthants at its corners. So the boxes tile the tensor just when
    their corners cancel each other and the tensor's own.
    """
    extent = np.array(shape, np.int64)
    if (starts < 0).any() or (shapes < 0).any() or (shapes > extent - starts).any():
        return False
    split = np.flatnonzero((shapes != extent).any(axis=0))
    if not len(split) or not extent.all():
        return len(starts) == 1 or not extent.all()
    if len(split) == 1:  # The usual case, in which the boxes have only to meet end to end.
        begins = starts[:, split[0]]
        ends = np.append(begins + shapes[:, split[0]], 0)
        return bool((np.sort(np.append(begins, extent[split])) == np.sort(ends)).all())
    if len(split) > _MAX_SPLIT_AXES:
        return False
    corners = np.vstack([starts[:, split], np.zeros(len(split), np.int64)])
    sides = np.vstack([shapes[:, split], extent[split]])
    signs = np.append(np.ones(len(starts), np.int64), -1)
    for axis in range(len(split)):
        far = corners.copy()
        far[:, axis] += sides[:, axis]
        corners, sides = np.vstack([corners, far]), np.vstack([sides, sides])
        signs = np.append(signs, -signs)
    order = np.lexsort(corners.T)
    corners = corners[order]
    firsts = np.flatnonzero(np.append(True, (corners[1:] != corners[:-1]).any(axis=1)))
    return not np.add.reduceat(signs[order], firsts).any()
