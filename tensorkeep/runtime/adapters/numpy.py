"""NumPy arrays, which are the host's own form."""

from typing import Any

import numpy as np

from ..dtypes import Array, name_of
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
    array = target if target.flags.writeable else np.empty(target.shape, target.dtype)
    identity = id(target) if array is target else None
    return Landing(array.shape, array.dtype, whole(np.asarray(array)), array, identity, finish=list)


OPS = RuntimeOps(is_tensor=is_tensor, to_host=to_host, from_host=from_host, land_in=land_in)
