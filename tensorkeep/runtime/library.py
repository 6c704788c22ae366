"""What an outside array library fills in, and the runtime that is made of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .dtypes import Array, dtype_named, name_of, name_of_dtype
from .staging import Relay
from .table import HostTensor, Landing, RuntimeOps, Spec, whole


@dataclass(frozen=True, kw_only=True)
class ArrayLibrary:
    """How a library's tensors become NumPy arrays, and back.

    Pass it to `register`, or name it in a `tensorkeep.runtimes` entry point.
    """

    is_tensor: Callable[[type], bool]
    """(type) -> whether the instances of this type are the library's tensors."""
    to_host: Callable[[Any], Any]
    """(tensor) -> its values as a NumPy array, which is only read, and so may be a view.

    For values that lie elsewhere, return an object with a `shape`, a NumPy `dtype`, and a
    thread-safe `__getitem__` from one slice per axis to a NumPy array: it is read a few MiB at a
    time. Raise `TypeError` or `ValueError`, with the reason, for a tensor that cannot be saved.
    """
    from_host: Callable[[Array, Any], object]
    """(array, device) -> a tensor, which may keep `array`. `device` is that of `load`, or None."""
    assign: Callable[[Any, Array], object] | None = None
    """(tensor, array) copies in values of the tensor's own shape and dtype, on any thread.
    Without it, `into=` replaces a target with a new tensor."""


class _Pieces:
    """A library's own `Readable`. Unchecked, a wrong piece would be broadcast or cast to fit."""

    def __init__(self, name: str, data: Any) -> None:
        self.shape = tuple(map(int, data.shape))
        self._name, self._data = name, data

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        piece, dtype = np.asarray(self._data[index]), self._data.dtype
        shape = tuple(len(range(n)[part]) for part, n in zip(index, self.shape, strict=True))
        if piece.shape != shape or not np.can_cast(piece.dtype, dtype):
            raise ValueError(
                f"What the to_host of {self._name!r} returned was asked for {dtype} {shape}, "
                f"but gave {piece.dtype} {piece.shape}"
            )
        return piece


def runtime_for(name: str, library: ArrayLibrary) -> RuntimeOps:
    if not isinstance(library, ArrayLibrary):
        raise TypeError(f"The runtime {name!r} is a {type(library).__name__}, not an ArrayLibrary")

    def to_host(tensor: Any) -> HostTensor:
        data = library.to_host(tensor)
        if isinstance(data, np.ndarray | np.generic):
            data = np.asarray(data)
            return HostTensor(Spec(name_of(data), data.shape, name), data)
        if not (hasattr(data, "shape") and isinstance(getattr(data, "dtype", None), np.dtype)):
            raise TypeError(f"the to_host of {name!r} gave a {type(data).__name__}, not an array")
        pieces = _Pieces(name, data)
        return HostTensor(Spec(name_of_dtype(data.dtype), pieces.shape, name), pieces)

    def from_host(array: Array, kind: str, device: Any) -> object:
        return library.from_host(array, device)

    def assign(target: Any, array: Array) -> Any:
        assert library.assign
        library.assign(target, array)
        return target

    def land_in(target: Any, stored: Spec, device: Any) -> Landing:
        spec = to_host(target).spec
        dtype = dtype_named(spec.dtype)
        if library.assign:
            relay = Relay(spec.shape, dtype, partial(assign, target))
            return Landing(spec.shape, dtype, whole(relay), relay.result, id(target))
        array = np.empty(spec.shape, dtype)
        return Landing(spec.shape, dtype, whole(array), partial(library.from_host, array, device))

    return RuntimeOps(
        is_tensor=library.is_tensor, to_host=to_host, from_host=from_host, land_in=land_in
    )
