"""TensorFlow's tensors, variables, modules and random generators."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from msgspec import Struct

from .. import containers
from ..dtypes import Array, byte_size, dtype_named, name_of, name_of_dtype
from ..registry import runtime_of
from ..table import Container, HostTensor, Landing, RuntimeOps, Shape, Spec, shared_spec, whole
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


class _Maker(Struct, frozen=True, gc=False):
    """Turns arrays into tensors of one kind, on one device."""

    device: str
    kind: str

    def __call__(self, arrays: list[Array]) -> list[Any]:
        return [self.as_kind(self.place(array)) for array in arrays]

    def place(self, array: Array) -> Any:
        if (tensor := _tensor_of(array)).device == self.device:
            return tensor
        with tf.device(self.device):
            return tf.identity(tensor)

    def as_kind(self, tensor: Any) -> Any:
        if self.kind not in _VARIABLES:
            return tensor
        with tf.device(self.device):
            return tf.Variable(tensor, _VARIABLES[self.kind])


def is_tensor(kind: type) -> bool:
    return issubclass(kind, (tf.Tensor, tf.Variable, tf.SparseTensor, tf.RaggedTensor))


def to_host(value: Any) -> HostTensor:
    tensor = _values_of(value)
    name, kind = _name_of(tensor.dtype), "tensorflow"
    if isinstance(value, tf.Variable):
        kind += ":variable" if value.trainable else ":frozen_variable"
    spec = shared_spec(name, tuple(tensor.shape), kind)
    if name == "bytes" or not spec.shape:
        return HostTensor(spec, np.asarray(tensor.numpy(), dtype_named(name)))
    is_staged = name in _SLICEABLE and not is_on_host(tensor.device)
    return HostTensor(spec, Staged(tensor) if is_staged else np.asarray(tensor))


def from_host(array: Array, kind: str, device: Any) -> Any:
    if not _holds(name_of(array)):
        return array
    return _Maker(_device_named(device), kind)([array])[0]


def land_in(target: Any, stored: Spec, device: Any) -> Landing:
    current = _values_of(target)
    name, shape = _name_of(current.dtype), tuple(current.shape)
    dtype = dtype_named(name)
    if not isinstance(target, tf.Variable):
        return _landing(shape, dtype, _Maker(current.device, "tensorflow"))
    is_fixed = target.shape.is_fully_defined()
    if not is_fixed and target.shape.is_compatible_with(stored.shape):
        shape = stored.shape
    is_large = byte_size(name, shape) > _ASSIGNED_WHOLE and name in _SLICEABLE
    if is_large and is_fixed and not isinstance(target, tf.distribute.DistributedValues):
        return Landing(shape, dtype, whole(Slices(target, dtype)), target, id(target), finish=list)
    relay = Relay(shape, dtype, partial(_assign, target))
    return Landing(shape, dtype, whole(relay), relay.result, id(target))


def land_on(device: Any, spec: Spec) -> Callable[[], Landing] | None:
    if not _holds(spec.dtype):
        return None
    maker = _Maker(_device_named(device), spec.kind)
    return partial(_landing, spec.shape, dtype_named(spec.dtype), maker)


def unpack(value: Any) -> Container | None:
    """A module's variables, under the attributes that lead to them."""
    if isinstance(value, tf.random.Generator):
        variables = {"state": value.state}
    elif isinstance(value, tf.Module):
        variables = dict(_variables_in(value, (), {}))
    else:
        return None
    return Container(list(variables), list(variables.values()), lambda keys, values: value)


def is_on_host(device: str) -> bool:
    return "CPU" in device


def _landing(shape: Shape, dtype: np.dtype[Any], maker: _Maker) -> Landing:
    if is_on_host(maker.device):
        array = aligned_empty(shape, dtype)
        return Landing(shape, dtype, whole(array), array, finish=maker)
    relay = Relay(shape, dtype, maker.place)
    return Landing(shape, dtype, whole(relay), lambda: maker.as_kind(relay.result()))


def _assign(variable: Any, array: Array) -> Any:
    variable.assign(_tensor_of(array))
    return variable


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
    if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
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
        if lent is array:
            return tensor
        with tf.device("CPU"):
            return tf.bitcast(tensor, tf.bfloat16)
    with tf.device("CPU"):
        return tf.constant(array, tf.string if name == "bytes" else None)


@cache
def _name_of(dtype: Any) -> str:
    if dtype.is_quantized or not dtype.is_numpy_compatible:
        raise TypeError(f"tensors of dtype {dtype.name} are not supported")
    return "bytes" if dtype == tf.string else name_of_dtype(np.dtype(dtype.as_numpy_dtype))


def _holds(name: str) -> bool:
    """Whether TensorFlow has this dtype, and can compute with it. Its strings are bytes."""
    return name in _SLICEABLE or name == "bytes"


def _device_named(device: Any) -> str:
    """The full name of `device=`, or of the default on this thread, which others do not share."""
    with contextlib.nullcontext() if device is None else tf.device(_checked(device)):
        name: str = tf.identity(0.0).device
    return name


def _checked(device: Any) -> str:
    """Left to itself, TensorFlow falls back to the CPU from a device that it does not have."""
    name = str(getattr(device, "name", device))
    try:
        wanted = tf.DeviceSpec.from_string(name)
    except ValueError as error:
        raise ValueError(f"TensorFlow cannot use device={device!r}: {error}") from error
    found = tf.config.list_logical_devices(wanted.device_type)
    if wanted.job in (None, "localhost") and len(found) <= (wanted.device_index or 0):
        raise ValueError(f"TensorFlow cannot use device={device!r}: there is no such device")
    return name


OPS = RuntimeOps(
    is_tensor=is_tensor,
    to_host=to_host,
    from_host=from_host,
    land_in=land_in,
    land_on=land_on,
    unpack=unpack,
)
