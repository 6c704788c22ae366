"""NumPy arrays, which are the host's own form."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..dtypes import Array, name_of
from ..staging import require_own_elements
from ..table import HostTensor, Landing, RuntimeOps, Spec, shared_spec, whole


def is_tensor(kind: type) -> bool:
    # Other subclasses, such as masked arrays, mean more than their elements.
    return kind is np.ndarray or kind is np.memmap


def to_host(array: Array) -> HostTensor:
    return HostTensor(shared_spec(name_of(array), array.shape), np.asarray(array))


def from_host(array: Array, kind: str, device: Any) -> Array:
    return array


def land_in(target: Array, stored: Spec, device: Any) -> Landing:
    """Fill the target, or replace it if it is read-only."""
    flags = target.flags
    if not flags.writeable:
        array = np.empty(target.shape, target.dtype)
        return Landing(array.shape, array.dtype, whole(array), array, finish=list)
    if not flags.c_contiguous:
        require_own_elements(target.shape, target.strides)
    blocks = whole(np.asarray(target))
    return Landing(target.shape, target.dtype, blocks, target, _identity_of(target), finish=list)


def _identity_of(array: Array) -> Hashable:
    """Equal for arrays that read the same memory in the same way. Only a view costs a look."""
    if array.base is None or not array.size:
        return id(array)
    view, base = _view_of(array), array.base
    is_whole = isinstance(base, np.ndarray) and _view_of(base) == view
    return _identity_of(base) if is_whole else view


def _view_of(array: Array) -> Hashable:
    return array.ctypes.data, array.dtype, *array.shape, *array.strides


OPS = RuntimeOps(is_tensor=is_tensor, to_host=to_host, from_host=from_host, land_in=land_in)
