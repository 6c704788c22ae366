"""Targets for stored state that its owner has no place for yet, such as an optimizer's moments."""

import copy
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ...dtypes import RAGGED, dtype_named
from ...table import Coded, Container, Spec
from ...values.containers import holds_tensors, unpack
from . import composite
from .distributed import empty_like, is_dtensor
from .memory import DTYPES


def target_for(stored: Any, own: Any, parameter: Any) -> Any:
    """A target that is laid out as `stored` is, and that reuses the tensors of `own` that fit.

    New tensors go where `parameter` is, and are sharded as it is if they have its shape.
    """
    if stored is ...:
        return own
    if isinstance(stored, dict):
        own = own if isinstance(own, dict) else {}
        return {
            key: target_for(entry, own.get(key), parameter)
            for key, entry in stored.items()
            if entry is not ... or key in own
        }
    if isinstance(stored, list | tuple):
        return type(stored)(target_for(entry, None, parameter) for entry in stored)
    if parameter is not None and is_lazy(parameter):
        parameter = None
    if composite.is_stored(stored):
        return composite.target_for(stored, parameter, own)
    if not isinstance(stored, Spec):
        return _typed_placeholder(own)
    if stored.dtype not in DTYPES:
        return None
    dtype = DTYPES[stored.dtype]
    is_dense = isinstance(own, torch.Tensor) and not composite.is_composite(own)
    if is_dense and (own.shape, own.dtype) == (stored.shape, dtype):
        return own
    if parameter is None or not stored.shape:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    if stored.shape == parameter.shape:
        return empty_like(parameter, dtype)
    return torch.empty(stored.shape, dtype=dtype, device=parameter.device)


def unshared_target_for(stored: Any, own: Any) -> Any:
    """A target that shares no memory with `own`, for a value that a module's hooks will see.

    Its tensors are the stored ones, on the host. `own` only lends its sharding and its types.
    """
    if stored is ...:
        return own
    if isinstance(stored, Spec | Coded):
        if is_dtensor(own):
            return target_for(stored, None, own)
        if composite.is_stored(stored):
            return composite.target_for(stored, None, own)
    if isinstance(stored, Spec):
        # Other tools' files give every tensor NumPy's kind, so the module's own value decides.
        is_array = stored.kind == "numpy" and not isinstance(own, torch.Tensor)
        if is_array and stored.dtype not in RAGGED:
            return np.empty(stored.shape, dtype_named(stored.dtype))
        is_tensor = "torch" in stored.kind.split(":") or isinstance(own, torch.Tensor)
        return target_for(stored, None, None) if is_tensor else None
    if isinstance(stored, dict):
        return _mapping_for(stored, own)
    if isinstance(stored, list | tuple):
        is_alike = isinstance(own, list | tuple) and len(own) == len(stored)
        targets = list(map(unshared_target_for, stored, own if is_alike else [None] * len(stored)))
        return Container(None, targets, lambda _, values: type(stored)(values))
    return _typed_placeholder(own)


def _mapping_for(stored: dict[Any, Any], own: Any) -> Container:
    """A dataclass or a named tuple is stored as a dict, and only `own` knows its type."""
    parts = None if isinstance(own, torch.Tensor) else unpack(own)
    own_values = dict(zip(parts.keys, parts.values, strict=True)) if parts and parts.keys else {}
    targets = {
        key: unshared_target_for(entry, own_values.get(key))
        for key, entry in stored.items()
        if entry is not ... or key in own_values
    }
    if targets and own_values.keys() == targets.keys() and (twin := unpack(copy.copy(own))):
        return Container(list(own_values), [targets[key] for key in own_values], twin.rebuild)
    return Container.of(targets, type(stored))


def _typed_placeholder(own: Any) -> Any:
    """An enum is stored as its value, so `own` says what to make of that."""
    return None if unpack(own) or holds_tensors(own) else copy.copy(own)
