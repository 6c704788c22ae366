"""The runtime table: everything that an array library fills in. NumPy is the common language."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
from msgspec import Struct

from .codecs import Codec
from .dtypes import Array

Shape: TypeAlias = tuple[int, ...]


class Readable(Protocol):
    """A NumPy array, or values that live elsewhere and come to the host a few MiB at a time."""

    @property
    def shape(self) -> Shape: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> Array:
        """The values in one slice per axis, in any layout. Called from many threads."""


class Writable(Protocol):
    """A NumPy array, or memory elsewhere that takes its values a few MiB at a time."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __setitem__(self, index: tuple[slice, ...], values: Array, /) -> None:
        """Copy in `values`, which have this dtype. Called from many threads, never overlapping."""


class Spec(Struct, frozen=True, gc=False, cache_hash=True):
    """All that is known of a tensor but its values."""

    dtype: str
    """NumPy's name for it, such as `float32` or `bfloat16`."""
    shape: Shape
    kind: str = "numpy"
    """The runtime's name, then anything that it wants to remember: `torch:parameter`."""


class Block(Struct, gc=False):
    """A box of a tensor: the index of its first element, and a `Readable` or a `Writable`."""

    start: Shape
    data: Any


class HostTensor(Struct, gc=False):
    """A tensor to save."""

    spec: Spec
    data: Readable | None
    """All of its values, or None if it is spread over several processes."""
    identity: Hashable = None
    """Equal for tensors that are tied. By default, only an object is tied to itself."""
    blocks: Sequence[Block] = ()
    """What this process holds of a tensor that is spread over several."""


class Landing(Struct, gc=False):
    """Where a tensor that is being loaded goes. Making one changes nothing."""

    shape: Shape
    dtype: np.dtype[Any]
    blocks: Sequence[Block]
    """The boxes that this process needs, each with a `Writable` of `dtype`."""
    finish: Callable[[], object]
    """Called once the blocks are filled. Returns the tensor."""
    identity: Hashable = None
    """Equal for targets that share their memory, which is then filled once. Each is finished."""


class Container(Struct):
    """An object taken apart, to be stored as a dict, a list or a tuple."""

    keys: Sequence[Any] | None
    """None for a sequence."""
    values: Sequence[Any]
    """Any state, or further containers."""
    rebuild: Callable[[Sequence[Any] | None, Sequence[Any]], object]
    """(keys, values) -> an object of the original's type, or the original, updated."""


class KeyValueStore(Protocol):
    """Shared by all ranks. Thread-safe, never waits for a key, and raises `ConnectionError`."""

    def get(self, key: str, /) -> bytes | None: ...

    def set(self, key: str, value: bytes, /) -> None: ...

    def delete(self, key: str, /) -> None: ...


@dataclass(frozen=True)
class Job:
    """This process's place among those that train together."""

    rank: int
    size: int
    store: KeyValueStore
    clock: Callable[[], int] | None = field(default=None, kw_only=True, repr=False)
    """() -> how many collectives training has begun, if the engine counts them. It tells a rank
    that skipped a save from one that is late for it."""
    operations: Iterator[int] = field(default_factory=itertools.count, init=False, repr=False)
    """Numbers the collective operations, alike on all ranks."""


@dataclass(frozen=True, kw_only=True)
class RuntimeOps:
    """One array library. Pass it to `register`, or name it in a `tensorkeep.runtimes` entry point.

    Its name is that of the library's module, and it is loaded only once that has been imported,
    or when its tensors are asked for.
    """

    is_tensor: Callable[[type], bool]
    """(type) -> whether the instances of this type are the library's tensors."""
    to_host: Callable[[Any], HostTensor]
    """(tensor) -> its description and values, without a copy where possible. Raises `TypeError`
    or `ValueError`, with the reason, for a tensor that cannot be saved."""
    from_host: Callable[[Array, str, Any], object]
    """(array, kind, device) -> a tensor, which may keep `array`. `kind` may be another runtime's,
    and `device` is None unless the user chose one."""
    land_in: Callable[[Any, Spec, Any], Landing] | None = None
    """(target, stored, device) -> where values go for `into=`. `device` is for a target that has
    no memory yet. By default the target is replaced."""
    land_on: Callable[[Any, Spec], Landing | None] | None = None
    """(device, spec) -> a new tensor on that device to fill piece by piece. Without one, the
    whole tensor passes through the host and `from_host`."""
    unpack: Callable[[Any], Container | None] | None = None
    """(value) -> its parts, if it is one of the library's own containers."""
    state_of: Callable[[Any, Any, Any], Container | None] | None = None
    """(target, stored, into) -> what is filled of one object in `into`, if that depends on what
    is stored. `stored` is its saved state, with a `Spec` for each tensor and `...` for what is not
    selected. It changes no value, and raises `ValueError` if the two cannot fit."""
    spans_ranks: Callable[[Any], bool] | None = None
    """(tensor, target or `device=`) -> whether it is spread over several processes."""
    job: Callable[[], Job | None] | None = None
    """() -> the distributed job that this process is in, as the same object while it lasts."""
    codecs: Sequence[Codec] = ()
    """For the library's other types. Each name starts with the runtime's and a dot."""
