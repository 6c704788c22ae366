"""`open_checkpoint`: looking at a checkpoint, and reading only what is asked for."""

import difflib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..filesystem.location import locate
from ..filesystem.store import Caching
from ..filesystem.uri import URI
from ..runtime.dtypes import Array, byte_size, dtype_named
from ..runtime.table import Shape
from ..runtime.tree import build
from .boxes import Box
from .formats import open_source
from .placement import Placement
from .source import Fill, ReadOptions, Source

_CACHED_READ_BYTES = 4 << 20  # Anything larger is unlikely to be read twice.


def open_checkpoint(uri: URI, *, framework: str | None = None, verify: bool = True) -> "Checkpoint":
    """Open one version of a checkpoint without reading any tensor data.

    Tensors and slices are read as `load` would give them, with the same `framework` and `verify`.
    """
    placement = Placement(framework)
    return Checkpoint(open_source(locate(uri)), placement, verify)


class Checkpoint(Mapping[str, "LazyTensor"]):
    """A checkpoint's tensors by name, or by exact path: `ckpt["a/b"]` or `ckpt["a", "b"]`."""

    def __init__(self, source: Source, placement: Placement, verify: bool) -> None:
        self._source, self._placement, self._verify = source, placement, verify
        self._closed = False

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        """What was passed to `save` as `metadata`."""
        metadata: dict[Any, Any] = build(self._source.metadata)
        return metadata

    def __getitem__(self, key: str | tuple[Any, ...]) -> "LazyTensor":
        leaves = self._source.leaves
        position = self._position(key)
        if position is None:
            close = difflib.get_close_matches(str(key), leaves.names[:10_000], n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise KeyError(f"{self._source.location} has no tensor {key!r}{hint}")
        return LazyTensor(self, leaves.names[position], leaves.nodes[position])

    def __contains__(self, key: object) -> bool:
        return self._position(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._source.leaves.names)

    def __len__(self) -> int:
        return len(self._source.leaves.names)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._source.location}: {len(self)} tensors>"

    def close(self) -> None:
        self._closed = True
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _position(self, key: object) -> int | None:
        if isinstance(key, str):
            return self._by_name.get(key)
        return self._by_path.get(key if isinstance(key, tuple) else (key,))

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._source.leaves.names)}

    @cached_property
    def _by_path(self) -> dict[tuple[Any, ...], int]:
        return {path: position for position, path in enumerate(self._source.leaves.paths)}

    def _read(self, tensor: int, box: Box) -> Array:
        source, spec = self._source, self._source.specs[tensor]
        if self._closed:
            raise ValueError(f"{source.location} is closed; read tensors inside the `with` block")
        is_small = byte_size(spec.dtype, box.shape) <= _CACHED_READ_BYTES
        if not is_small:
            source.check([tensor])
        out = np.empty(box.shape, dtype_named(spec.dtype))
        options = ReadOptions(
            caching=Caching.BLOCKS if is_small else Caching.BULK, verify=self._verify
        )
        source.read([Fill(tensor, out, None if box.shape == spec.shape else box.start)], options)
        return out


class LazyTensor:
    """A stored tensor. Indexing it reads, and verifies, little more than what it selects."""

    def __init__(self, checkpoint: Checkpoint, name: str, tensor: int) -> None:
        self.name = name
        self._checkpoint, self._tensor = checkpoint, tensor
        self._spec = checkpoint._source.specs[tensor]

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(self._spec.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_size(self._spec.dtype, self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<LazyTensor {self.name!r}: {self._spec.dtype}{list(self.shape)}>"

    def read(self) -> Any:
        """The whole tensor."""
        return self[...]

    def __getitem__(self, index: Any) -> Any:
        """Any index that NumPy takes."""
        checkpoint = self._checkpoint
        box, inner = _bounds(self.shape, index if isinstance(index, tuple) else (index,))
        values = checkpoint._read(self._tensor, box)
        result = values[inner]
        if not isinstance(result, np.ndarray):
            element = np.asarray(result, values.dtype)
            wrapped = checkpoint._placement.wrap(checkpoint._source, self._spec, element)
            return result if wrapped is element else wrapped
        if result.size < values.size or not result.flags.c_contiguous:
            result = result.copy()  # A view would keep all that was read alive.
        return checkpoint._placement.wrap(checkpoint._source, self._spec, result)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._checkpoint._read(self._tensor, Box.whole(self.shape)), dtype)


def _bounds(shape: Shape, index: tuple[Any, ...]) -> tuple[Box, tuple[Any, ...]]:
    """The smallest box that holds what `index` selects, and the index to apply to that box."""
    items = [i if i is None or i is ... or isinstance(i, slice) else np.asarray(i) for i in index]
    if any(isinstance(i, np.ndarray) and (i.dtype.kind not in "iu" or not i.size) for i in items):
        return Box.whole(shape), index  # A mask; or nonsense, which NumPy will name.
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {shape}")
    start, extent, inner, axis = [0] * len(shape), list(shape), [], 0
    for item in items:
        if item is None or item is ...:
            inner.append(item)
            axis += spare if item is ... else 0
            continue
        start[axis], extent[axis], within = _span(item, shape[axis], axis)
        inner.append(within)
        axis += 1
    return Box(tuple(start), tuple(extent)), tuple(inner)


def _span(item: slice | Array, length: int, axis: int) -> tuple[int, int, Any]:
    if isinstance(item, slice):
        picked = range(length)[item]
        low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
        return low, high + 1 - low, slice(None, None, picked.step)
    if int(item.min()) < -length or int(item.max()) >= length:
        raise IndexError(f"An index is out of bounds for axis {axis}, of size {length}")
    positions = item.astype(np.int64) % length
    low, high = int(positions.min()), int(positions.max())
    return low, high + 1 - low, positions - low if item.ndim else 0
