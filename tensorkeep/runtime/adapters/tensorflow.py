"""TensorFlow's tensors, variables, modules and random generators."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from .. import containers
from ..dtypes import Array, byte_size, dtype_named, name_of, name_of_dtype
from ..registry import runtime_of
from ..table import Block, Container, HostTensor, Landing, RuntimeOps, Spec
from .staging import Relay, aligned_empty, is_aligned

_VARIABLES = {"tensorflow:variable": True, "tensorflow:frozen_variable": False}
_ADOPTABLE = {
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_SLICEABLE = {*_ADOPTABLE, "float8_e4m3fn", "float8_e5m2"}
_ASSIGNED_WHOLE = 1 << 20


class Staged:
    """A `Readable` over a tensor on an accelerator."""

    def __init__(self, tensor: Any) -> None:
        self.shape, self._tensor = tuple(tensor.shape), tensor

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        with tf.device(self._tensor.device):
            return np.asarray(self._tensor[index])


class Slices:
    """A `Writable` over a variable, whose own memory TensorFlow lends to nobody."""

    def __init__(self, variable: Any, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self._variable = tuple(variable.shape), dtype, variable
        self._lock = threading.Lock()

    def __setitem__(self, index: tuple[slice, ...], values: Array) -> None:
        piece = _tensor_of(values)
        with self._lock:
            self._variable[index].assign(piece)


def is_tensor(kind: type) -> bool:
    return issubclass(kind, (tf.Tensor, tf.Variable, tf.SparseTensor, tf.RaggedTensor))


def to_host(value: Any) -> HostTensor:
    tensor = _values_of(value)
    name, kind = _name_of(tensor.dtype), "tensorflow"
    if isinstance(value, tf.Variable):
        kind += ":variable" if value.trainable else ":frozen_variable"
    spec = Spec(name, tuple(tensor.shape), kind)
    if name == "bytes" or not spec.shape:
        return HostTensor(spec, np.asarray(tensor.numpy(), dtype_named(name)))
    is_staged = name in _SLICEABLE and not is_on_host(tensor.device)
    return HostTensor(spec, Staged(tensor) if is_staged else np.asarray(tensor))


def from_host(array: Array, kind: str, device: Any) -> Any:
    if not _holds(name_of(array)):
        return array
    with _placing(device):
        tensor = tf.identity(_tensor_of(array))
        return tf.Variable(tensor, _VARIABLES[kind]) if kind in _VARIABLES else tensor


def land_in(target: Any, stored: Spec, device: Any) -> Landing:
    current = _values_of(target)
    name = _name_of(current.dtype)
    shape = stored.shape if target.shape.is_compatible_with(stored.shape) else tuple(current.shape)
    if not isinstance(target, tf.Variable):
        return _landing(Spec(name, shape, "tensorflow"), current.device)
    dtype = dtype_named(name)
    is_mirrored = isinstance(target, tf.distribute.DistributedValues)
    is_large = byte_size(name, shape) > _ASSIGNED_WHOLE and name in _SLICEABLE
    if is_large and target.shape.is_fully_defined() and not is_mirrored:
        data: Any = Slices(target, dtype)
        return Landing(shape, dtype, [Block((0,) * len(shape), data)], lambda: target, id(target))
    relay = Relay(shape, dtype, lambda array: target.assign(_tensor_of(array)))

    def finish() -> Any:
        relay.result()
        return target

    return Landing(shape, dtype, [Block((0,) * len(shape), relay)], finish, id(target))


def land_on(device: Any, spec: Spec) -> Landing | None:
    return _landing(spec, device) if _holds(spec.dtype) else None


def unpack(value: Any) -> Container | None:
    """A module's variables, under the attributes that lead to them."""
    if isinstance(value, tf.random.Generator):
        variables = {"state": value.state}
    elif isinstance(value, tf.Module):
        variables = dict(_variables_in(value, (), {}))
    else:
        return None
    return Container(list(variables), list(variables.values()), lambda keys, values: value)


def is_on_host(device: str | None) -> bool:
    if device is None:
        return all(each.device_type == "CPU" for each in tf.config.list_logical_devices())
    return "CPU" in device.upper()


def _landing(spec: Spec, device: Any) -> Landing:
    dtype, start = dtype_named(spec.dtype), (0,) * len(spec.shape)
    make = partial(from_host, kind=spec.kind, device=device)
    if is_on_host(_device_name(device)):
        array = aligned_empty(spec.shape, dtype)
        return Landing(spec.shape, dtype, [Block(start, array)], partial(make, array))
    relay = Relay(spec.shape, dtype, make)
    return Landing(spec.shape, dtype, [Block(start, relay)], relay.result)


def _variables_in(value: Any, path: tuple[str, ...], seen: dict[int, Any]) -> Iterator[Any]:
    """`Module.variables` has no names that last, and passes over the Keras layers inside."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    if runtime_of(value):
        if hasattr(value, "assign"):
            yield ".".join(path), value
        return
    if isinstance(value, tf.Module):
        parts: Any = [pair for pair in vars(value).items() if not pair[0].startswith("_self_")]
    else:
        container = containers.unpack(value)
        parts = containers.entries(container) if container else ()
    for key, part in parts:
        yield from _variables_in(part, (*path, str(key)), seen)


def _values_of(value: Any) -> Any:
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(f"a {type(value).__name__} is not supported; use its component tensors")
    tensor = tf.convert_to_tensor(value)
    if tf.is_symbolic_tensor(tensor):
        raise TypeError("a symbolic tensor has no values; save and load outside tf.function")
    return tensor


def _tensor_of(array: Array) -> Any:
    """A tensor on the host, which adopts the array's memory if it can."""
    name = name_of(array)
    if name in _ADOPTABLE and array.size and array.flags.writeable and is_aligned(array):
        lent = array.view(np.uint16) if name == "bfloat16" else array
        tensor = tf.experimental.dlpack.from_dlpack(lent.__dlpack__())
        with tf.device("CPU"):
            return tensor if lent is array else tf.bitcast(tensor, tf.bfloat16)
    with tf.device("CPU"):
        return tf.constant(array, tf.string if name == "bytes" else None)


def _name_of(dtype: Any) -> str:
    if dtype.is_quantized or not dtype.is_numpy_compatible:
        raise TypeError(f"tensors of dtype {dtype.name} are not supported")
    return "bytes" if dtype == tf.string else name_of_dtype(np.dtype(dtype.as_numpy_dtype))


def _holds(name: str) -> bool:
    """Whether TensorFlow has this dtype, and can compute with it. Its strings are bytes."""
    return name in _SLICEABLE or name == "bytes"


def _device_name(device: Any) -> str | None:
    """Left to itself, TensorFlow falls back to the CPU from a device that it does not have."""
    if device is None:
        return None
    name = str(getattr(device, "name", device))
    try:
        wanted = tf.DeviceSpec.from_string(name)
    except ValueError as error:
        raise ValueError(f"TensorFlow cannot use device={device!r}: {error}") from error
    found = tf.config.list_logical_devices(wanted.device_type)
    if wanted.job in (None, "localhost") and len(found) <= (wanted.device_index or 0):
        raise ValueError(f"TensorFlow cannot use device={device!r}: there is no such device")
    return name


def _placing(device: Any) -> Any:
    return contextlib.nullcontext() if device is None else tf.device(_device_name(device))


OPS = RuntimeOps(
    is_tensor=is_tensor,
    to_host=to_host,
    from_host=from_host,
    land_in=land_in,
    land_on=land_on,
    unpack=unpack,
)
