"""Keras variables, layers and optimizers. The values are those of whichever backend it runs on."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from msgspec.structs import replace

from .. import containers
from ..dtypes import Array
from ..registry import runtime_named, runtime_of
from ..table import Container, HostTensor, Landing, RuntimeOps, Spec, finish_all

_HAS_BACKENDS = hasattr(keras, "Variable")  # Before Keras 3, everything is TensorFlow's own.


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
    """Variables go by position, since a layer's name depends on how many were made before it."""
    if not _HAS_BACKENDS:
        return None
    if isinstance(value, keras.Layer):
        variables = value.variables
        keys = [f"{number}.{variable.name}" for number, variable in enumerate(variables)]
    elif isinstance(value, keras.Optimizer | keras.Metric):
        variables = value.variables
        keys = [str(number) for number in range(len(variables))]
    elif isinstance(value, keras.random.SeedGenerator):
        variables, keys = [value.state], ["state"]
    else:
        return None
    return Container(keys, variables, lambda keys, values: value)


def state_of(target: Any, outline: Callable[[], Any], into: Any) -> None:
    """An optimizer is built for the one model in `into` that its stored moments fit."""
    container = None if getattr(target, "built", True) else unpack(target)
    if not (container and isinstance(stored := outline(), dict)):
        return
    if len(stored) <= len(container.values):
        return
    is_optimizer = isinstance(target, keras.Optimizer)
    if is_optimizer:
        fitting = [
            group for group in _trainable_groups(target, into) if _fits(target, group, stored)
        ]
        if len(fitting) == 1:
            target.build(fitting[0])
            return
    argument = "model.trainable_variables" if is_optimizer else "input_shape"
    raise ValueError(f"that has yet to make its variables; call its build({argument}) first")


def _trainable_groups(optimizer: Any, into: Any) -> list[list[Any]]:
    """What the optimizer may be for: the model compiled with it, or else any model, or them all."""
    parts = list(_trainables_in(into, {}))
    parts = [part for part in parts if getattr(part, "optimizer", None) is optimizer] or parts
    models = [list(p.trainable_variables) for p in parts if hasattr(p, "trainable_variables")]
    everything = {id(v): v for p in parts for v in getattr(p, "trainable_variables", [p])}
    groups = [*models, list(everything.values())]
    return list({tuple(map(id, group)): group for group in groups if group}.values())


def _trainables_in(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, keras.Optimizer | keras.Metric):
        return
    seen[id(value)] = value
    if runtime_of(value):
        yield from [value] if getattr(value, "trainable", False) else []
    elif container := containers.unpack(value):
        if not isinstance(value, Mapping) and hasattr(value, "trainable_variables"):
            yield value
            return
        for part in container.values:
            yield from _trainables_in(part, seen)


def _fits(optimizer: Any, variables: list[Any], stored: dict[Any, Any]) -> bool:
    """Tried on a twin, since an optimizer can be built only once."""
    try:
        twin = type(optimizer).from_config(optimizer.get_config())
        twin.build(variables)
    except (NotImplementedError, TypeError, ValueError):
        return False
    shapes = [tuple(variable.shape) for variable in twin.variables]
    return shapes == [getattr(entry, "shape", None) for entry in stored.values()]


def _backend() -> RuntimeOps:
    return runtime_named(keras.backend.backend())


OPS = RuntimeOps(
    is_tensor=is_tensor,
    to_host=to_host,
    from_host=from_host,
    land_in=land_in,
    unpack=unpack,
    state_of=state_of,
)
