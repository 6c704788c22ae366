"""A NumPy index as reads: which positions it picks on each axis, and which boxes hold those."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ...runtime.dtypes import Array
from ...runtime.table import Shape
from ..format.boxes import Box
from .source import Fill

_Positions: TypeAlias = range | Array
"""Ascending and distinct."""


class Picks:
    """The elements of a tensor that an index needs, packed together. No I/O happens here."""

    def __init__(self, shape: Shape, index: Any) -> None:
        self._whole = shape
        self._axes, self.index = _resolve(shape, index if isinstance(index, tuple) else (index,))
        """`packed[self.index]` equals `tensor[index]`."""
        self.shape = tuple(map(len, self._axes))

    @property
    def bounds(self) -> Box:
        return _bounds(self._axes)

    def fills(self, tensor: int, packed: Array, min_gap: int) -> list[Fill]:
        """Reads that complete `packed`, and skip the holes of `min_gap` elements or more."""
        if self.shape == self._whole:
            return [Fill(tensor, packed)]
        if not packed.size:
            return []
        for axis, positions in enumerate(self._axes):
            cuts = _cuts(positions, -(-min_gap // math.prod(self._whole[axis + 1 :])))
            if len(cuts):
                return [
                    _fill(
                        tensor,
                        [*self._axes[:axis], positions[begin:end], *self._axes[axis + 1 :]],
                        packed[(slice(None),) * axis + (slice(begin, end),)],
                    )
                    for begin, end in pairwise([0, *cuts, len(positions)])
                ]
        return [_fill(tensor, self._axes, packed)]


class _Sieve:
    """Stands in for the array of a box, and keeps only the picked elements of what it is given."""

    def __init__(self, box: Box, axes: list[_Positions], packed: Array) -> None:
        self.shape, self.dtype = box.shape, packed.dtype
        self._start, self._axes, self._packed = box.start, axes, packed

    def __setitem__(self, index: tuple[slice, ...], values: Array) -> None:
        target = []
        for axis, (given, positions) in enumerate(zip(index, self._axes, strict=True)):
            low, high = self._start[axis] + given.start, self._start[axis] + given.stop
            target.append(slice(bisect_left(positions, low), bisect_left(positions, high)))
            kept = positions[target[-1]]
            if not len(kept):
                return
            if isinstance(kept, range):
                values = values[(slice(None),) * axis + (slice(kept.start - low, None, kept.step),)]
            else:
                values = values[(slice(None),) * axis + (kept - low,)]
        self._packed[tuple(target)] = values


def _fill(tensor: int, axes: list[_Positions], packed: Array) -> Fill:
    box = _bounds(axes)
    return Fill(
        tensor, packed if box.shape == packed.shape else _Sieve(box, axes, packed), box.start
    )


def _bounds(axes: list[_Positions]) -> Box:
    spans = [(int(axis[0]), int(axis[-1]) + 1) if len(axis) else (0, 0) for axis in axes]
    return Box(tuple(low for low, _ in spans), tuple(high - low for low, high in spans))


def _cuts(positions: _Positions, min_hole: int) -> Sequence[int]:
    """The indices of the positions that follow a hole of at least `min_hole`."""
    if isinstance(positions, range):
        return range(1, len(positions)) if positions.step > min_hole else ()
    cuts: list[int] = (np.flatnonzero(np.diff(positions) > min_hole) + 1).tolist()
    return cuts


def _resolve(shape: Shape, index: tuple[Any, ...]) -> tuple[list[_Positions], tuple[Any, ...]]:
    axes: list[_Positions] = list(map(range, shape))
    items = [i if i is None or i is ... or isinstance(i, slice) else np.asarray(i) for i in index]
    if any(isinstance(item, np.ndarray) and not _takes_one_axis(item) for item in items):
        # This is a mask over several axes, or invalid. Read everything, and leave it to NumPy.
        return axes, index
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {shape}")
    inner, axis = [], 0
    for item in items:
        if item is None or item is ...:
            inner.append(item)
            axis += spare if item is ... else 0
            continue
        axes[axis], within = _pick(item, shape[axis], axis)
        inner.append(within)
        axis += 1
    return axes, tuple(inner)


def _takes_one_axis(item: Array) -> bool:
    if item.dtype == bool:
        return item.ndim == 1
    return item.dtype.kind in "iu" or not item.size  # An empty list becomes floats.


def _pick(item: slice | Array, length: int, axis: int) -> tuple[_Positions, Any]:
    """The positions that one item of an index picks, and the same item over just those."""
    if isinstance(item, slice):
        picked = range(length)[item]
        order = slice(None, None, 1 if picked.step > 0 else -1)
        return picked[order], order
    if item.dtype == bool:
        if len(item) != length:
            raise IndexError(f"A mask has {len(item)} values for axis {axis}, of size {length}")
        item = np.flatnonzero(item)
    if not item.size:
        return range(0), np.zeros(item.shape, np.intp)
    if int(item.min()) < -length or int(item.max()) >= length:
        raise IndexError(f"An index is out of bounds for axis {axis}, of size {length}")
    if not item.ndim:
        return range(at := int(item) % length, at + 1), 0
    positions, places = np.unique(item.astype(np.int64) % length, return_inverse=True)
    return positions, places.reshape(item.shape)
