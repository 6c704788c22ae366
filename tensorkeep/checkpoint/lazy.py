"""`open_checkpoint`: looking at a checkpoint, and reading only what is asked for."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Self

import numpy as np

from ..filesystem.location import locate
from ..filesystem.store import Caching
from ..filesystem.uri import URI
from ..process.properties import cached_property
from ..runtime.dtypes import RAGGED, Array, byte_size, item_size
from ..runtime.flatten import StandIn
from ..runtime.scope import Scope
from ..runtime.table import HostTensor, Shape, Spec
from ..runtime.tree.names import Leaves
from ..util.units import parse_size
from .format.pieces import MIN_CHUNK_SIZE, chunk_size_for
from .load.into import warn_of_unmatched
from .load.slices import Picks
from .load.source import ReadOptions, Source
from .load.stream import Streams
from .load.targets import Placement
from .run.aliases import open_current
from .save.paging import Origin

_CACHED_READ_BYTES = 4 << 20  # Anything larger is unlikely to be read twice.
_MAX_COSTLY_BOXES = 16  # Where a box costs more than its size, a slice is read in no more.


def open_checkpoint(uri: URI, *, framework: str | None = None, verify: bool = True) -> "Checkpoint":
    """Open one version of a checkpoint without reading any tensor data.

    Tensors and slices are read as `load` would give them, with the same `framework` and `verify`.
    """
    placement = Placement(framework)
    return Checkpoint(open_current(locate(uri)), placement, verify, framework)


class Checkpoint(Mapping[str, "LazyTensor"]):
    """A checkpoint's tensors by name, or by exact path: `ckpt["a/b"]` or `ckpt["a", "b"]`."""

    def __init__(
        self, source: Source, placement: Placement, verify: bool, framework: str | None = None
    ) -> None:
        self._source, self._placement, self._verify = source, placement, verify
        self._framework = framework
        self._streams = Streams(source, placement, ReadOptions(verify=verify))
        self._closed = False

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        """What was passed to `save` as `metadata`."""
        metadata: dict[Any, Any] = self._source.build(self._source.metadata)
        return metadata

    @property
    def files(self) -> Mapping[str, bytes]:
        """What was passed to `save` as `files`. Each is read and verified on demand."""
        return self._source.files

    def stream(
        self, select: str | Iterable[str] | None = None, *, max_bytes: int | str = "256MiB"
    ) -> Iterator[tuple[str, Any]]:
        """Each name and its tensor, in order, while the next ones are being read.

        Every tensor is verified before it is given, and has memory of its own.

        Args:
            select: Patterns, as for `load`.
            max_bytes: The most to read ahead. A larger tensor is read alone.
        """
        try:
            limit = parse_size(max_bytes)
        except ValueError as error:
            raise ValueError(f"max_bytes={max_bytes!r} {error}") from None
        self._require_open()
        scoped = Scope.of(select=select).apply(self._source.tree)
        warn_of_unmatched("select", scoped.unmatched_select, self._source)
        leaves = Leaves(scoped.tree)
        self._source.check(list(dict.fromkeys(leaves.nodes)))
        return self._stream(leaves, limit)

    def _stream(self, leaves: Leaves, max_bytes: int) -> Iterator[tuple[str, Any]]:
        with closing(self._streams.tensors(leaves.nodes, max_bytes)) as tensors:
            for name in leaves.names:
                self._require_open()
                yield name, next(tensors)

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
        self._streams.close()
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"{self._source.location} is closed; use it inside the `with` block")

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

    def _read(self, tensor: int, picks: Picks) -> Array:
        source, spec = self._source, self._source.specs[tensor]
        self._require_open()
        # `check` stats every shard of a tensor before memory is allocated. For a small slice
        # the memory is no risk, and the read itself checks the few shards that it needs.
        if byte_size(spec.dtype, picks.bounds.shape) > _CACHED_READ_BYTES:
            source.check([tensor])
        out = np.empty(picks.shape, source.dtype_named(spec.dtype))
        gap = _gap_worth_skipping(source, spec)
        fills = picks.fills(tensor, out, gap // item_size(spec.dtype) + 1)
        cost = sum(byte_size(spec.dtype, fill.out.shape) + gap for fill in fills) - gap
        caching = Caching.BLOCKS if cost <= _CACHED_READ_BYTES else Caching.BULK
        source.read(fills, ReadOptions(caching=caching, verify=self._verify))
        return out


class LazyTensor(StandIn):
    """A stored tensor. Indexing it reads, and verifies, little more than what it selects.

    It can also be saved, which copies it a few MiB at a time.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, tensor: int) -> None:
        self.name = name
        self._checkpoint, self._tensor = checkpoint, tensor
        self._spec = checkpoint._source.specs[tensor]

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._checkpoint._source.dtype_named(self._spec.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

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
        picks = Picks(self.shape, index)
        values = checkpoint._read(self._tensor, picks)
        result = values[picks.index]
        if not isinstance(result, np.ndarray):
            element = np.asarray(result, values.dtype)
            wrapped = checkpoint._placement.wrap(checkpoint._source, self._spec, element)
            return result if wrapped is element else wrapped
        if result.size < values.size or not result.flags.c_contiguous:
            result = result.copy()  # A view would keep all that was read alive.
        return checkpoint._placement.wrap(checkpoint._source, self._spec, result)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._checkpoint._read(self._tensor, Picks(self.shape, ...)), dtype)

    def _to_host(self) -> HostTensor:
        checkpoint, spec = self._checkpoint, self._spec
        checkpoint._require_open()
        if (framework := checkpoint._framework) not in (None, spec.kind.partition(":")[0]):
            spec = Spec(spec.dtype, spec.shape, str(framework))
        return Origin(checkpoint._source, checkpoint._verify).tensor(self._tensor, spec)


def _gap_worth_skipping(source: Source, spec: Spec) -> int:
    """The least gap, in bytes, at which to split a read. Closer reads could share a chunk."""
    size = spec.nbytes
    if spec.dtype in RAGGED:  # Its strings are decoded all together.
        return size
    if not source.cheap_slices:
        return max(size // _MAX_COSTLY_BOXES, MIN_CHUNK_SIZE)
    return chunk_size_for(size, item_size(spec.dtype)) if source.checksummed else MIN_CHUNK_SIZE
