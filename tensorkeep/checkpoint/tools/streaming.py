"""Going through tensors that do not fit in memory together. Nothing here knows a format."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ...runtime.dtypes import RAGGED, Array, byte_size, dtype_named, item_size
from ...runtime.table import Shape, Spec
from ...util.batching import batch_by_size
from ..format.boxes import Box
from ..load.source import Fill, ReadOptions, Source

_Result = TypeVar("_Result")
_STRIP_ELEMENTS = 1 << 16


class Slab(NamedTuple):
    """A tensor, or a box of it that is contiguous in C order."""

    tensor: int
    box: Box
    size: int


def batches(
    specs: Sequence[Spec], tensors: Iterable[int], limit: int, *, may_split: bool
) -> Iterator[list[Slab]]:
    """All elements of the tensors in order, `limit` bytes at a time. A larger slab goes alone."""
    slabs: list[Slab] = []
    for tensor in tensors:
        spec = specs[tensor]
        boxes = [Box.whole(spec.shape)]
        if may_split and spec.dtype not in RAGGED and byte_size(spec.dtype, spec.shape) > limit:
            boxes = list(_split(spec.shape, max(limit // item_size(spec.dtype), 1)))
        slabs += [Slab(tensor, box, byte_size(spec.dtype, box.shape)) for box in boxes]
    return batch_by_size(slabs, [slab.size for slab in slabs], limit)


def _split(shape: Shape, limit: int) -> Iterator[Box]:
    """Contiguous boxes of at most `limit` elements each, which together are the whole."""
    if not shape:
        yield Box((), ())
    elif (row := math.prod(shape[1:])) <= limit:
        step = limit // row
        for at in range(0, shape[0], step):
            yield Box((at, *[0] * len(shape[1:])), (min(step, shape[0] - at), *shape[1:]))
    else:
        for at in range(shape[0]):
            for box in _split(shape[1:], limit):
                yield Box((at, *box.start), (1, *box.shape))


def fill_of(source: Source, tensor: int, box: Box, out: Any) -> Fill:
    return Fill(tensor, out, None if box.shape == source.specs[tensor].shape else box.start)


def read_slabs(source: Source, slabs: Sequence[Slab]) -> list[Array]:
    """Each slab in a new array, verified."""
    fills = [
        fill_of(source, tensor, box, np.empty(box.shape, dtype_named(source.specs[tensor].dtype)))
        for tensor, box, _ in slabs
    ]
    source.read(fills, ReadOptions())
    return [np.asarray(fill.out) for fill in fills]


class Sink(Generic[_Result]):
    """Stands in for an array in a `Fill`, and keeps only what `look` makes of each window."""

    def __init__(
        self, dtype: str, shape: Shape, look: Callable[[tuple[slice, ...], Array], _Result]
    ) -> None:
        self.shape = shape
        self.dtype: np.dtype[Any] = dtype_named(dtype)
        self._look = look
        self._results: dict[Shape, _Result] = {}

    def __setitem__(self, index: tuple[slice, ...], values: Array, /) -> None:
        # A window that was garbled on the way comes again, and must then count only once.
        self._results[tuple(axis.start for axis in index)] = self._look(index, values)

    def results(self) -> list[_Result]:
        return [self._results[start] for start in sorted(self._results)]


def strips(values: Array) -> Iterator[Array]:
    """The elements in C order, so few at a time that their temporaries stay in cache."""
    flat = values.reshape(-1)
    return (flat[at : at + _STRIP_ELEMENTS] for at in range(0, len(flat), _STRIP_ELEMENTS))
