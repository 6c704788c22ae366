"""Keras variables, layers and optimizers. The values are those of whichever backend it runs on."""

from typing import Any

import keras
import numpy as np
from msgspec.structs import replace

from ...dtypes import Array
from ...into.outline import Stored
from ...registry import runtime_named
from ...table import Container, HostTensor, Landing, RuntimeOps, Spec, finish_all

_HAS_BACKENDS = hasattr(keras, "Variable")  # Before Keras 3, everything is TensorFlow's own.
if _HAS_BACKENDS:
    from . import state


def is_tensor(kind: type) -> bool:
    return _HAS_BACKENDS and issubclass(kind, keras.Variable)


def to_host(variable: Any) -> HostTensor:
    tensor = _backend().to_host(variable.value)
    kind = "keras" if variable.trainable else "keras:frozen"
    return replace(tensor, spec=replace(tensor.spec, kind=kind), identity=None)


def from_host(array: Array, kind: str, device: Any) -> Any:
    tensor: Any = _backend().from_host(array, kind, device)
    if isinstance(tensor, np.ndarray) and keras.backend.backend() != "numpy":
        return tensor
    try:
        dtype = keras.backend.standardize_dtype(tensor.dtype)
    except ValueError:
        return tensor
    is_trainable = kind != "keras:frozen" and keras.backend.is_float_dtype(dtype)
    return keras.Variable(tensor, dtype=dtype, trainable=is_trainable)


def land_in(target: Any, stored: Spec, device: Any) -> Landing:
    value = target.value
    landing = _backend().land_in(value, stored, device)

    def finish() -> Any:
        if (loaded := finish_all([landing])[0]) is not value:
            target.assign(loaded)
        return target

    return Landing(landing.shape, landing.dtype, landing.blocks, finish, id(target))


def unpack(value: Any) -> Container | None:
    if not _HAS_BACKENDS:
        return None
    if isinstance(value, keras.Layer | keras.Optimizer):
        return state.saved_state(value)
    if isinstance(value, keras.Metric):
        variables = {str(number): variable for number, variable in enumerate(value.variables)}
    elif isinstance(value, keras.random.SeedGenerator):
        variables = {"state": value.state}
    else:
        return None
    return Container.of(variables, lambda _: value)


def state_to_save(value: Any, tree: Any) -> Container | None:
    if _HAS_BACKENDS and isinstance(value, keras.Optimizer):
        return state.saved_state(value, tree)
    return None


def state_of(target: Any, stored: Stored) -> Container | None:
    if not (_HAS_BACKENDS and isinstance(target, keras.Layer | keras.Optimizer)):
        return None
    if not isinstance(outline := stored(), dict):
        return None
    if isinstance(target, keras.Layer) and (old := state.positional_state(target, outline)):
        return old
    return state.Restoration(target, outline, stored.load.into).container()


def _backend() -> RuntimeOps:
    return runtime_named(keras.backend.backend())


OPS = RuntimeOps(
    is_tensor=is_tensor,
    to_host=to_host,
    from_host=from_host,
    land_in=land_in,
    unpack=unpack,
    state_of=state_of,
    state_to_save=state_to_save,
)
