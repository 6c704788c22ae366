"""The memory of PyTorch tensors: seen as NumPy where it is the host's, and staged where not."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from ...dtypes import TORCH_DTYPES, Array, dtype_named, name_of_dtype

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_CPU = -1  # What `get_device` gives for it.
DTYPES = {name: getattr(torch, name) for name in sorted(TORCH_DTYPES) if hasattr(torch, name)}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
# PyTorch has no kernel for these, not even one that copies, so their bytes are moved as `uint8`.
_WITHOUT_KERNELS = {d for name, d in DTYPES.items() if re.fullmatch("u?int[1-7]", name)}


class _Storage(Struct, gc=False):
    """Lends a storage to NumPy. `Tensor.numpy()` would forbid resizing it ever after."""

    storage: Any
    address: int

    @property
    def __array_interface__(self) -> dict[str, Any]:
        shape = (self.storage.nbytes(),)
        return {"version": 3, "typestr": "|u1", "shape": shape, "data": (self.address, False)}


class Staged:
    """A `Readable` and a `Writable` over a tensor that NumPy cannot see."""

    def __init__(self, tensor: Any) -> None:
        self.shape, self.dtype = tuple(tensor.shape), dtype_named(NAMES[tensor.dtype])
        self._tensor = _copyable(tensor.detach())
        if not tensor.is_cpu:  # Other threads do the copying, and know nothing of this stream.
            torch.get_device_module(tensor.device).synchronize()

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        return _view(self._tensor[index].cpu().resolve_conj().resolve_neg()).view(self.dtype)

    def __setitem__(self, index: tuple[slice, ...], values: Array) -> None:
        piece = tensor_of(np.require(values, requirements=["C", "A", "W"]))
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor[index].copy_(_copyable(piece))


def plain_memory_of(tensor: Any) -> tuple[Array, Hashable] | None:
    """`memory_of` and `identity_of` of the usual tensor: dense, contiguous and on the host.

    None for any other. A model may have 100,000 tensors, so this asks PyTorch each thing once.
    """
    if type(tensor) not in PLAIN_CLASSES or (dtype := tensor.dtype) not in NAMES:
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or not is_on_host(tensor):
        return None
    try:
        storage, shape = tensor.untyped_storage(), tensor.shape
        if not (start := storage.data_ptr()) or 0 in shape or not tensor.is_contiguous():
            return None
    except RuntimeError:  # It has no storage, which `memory_of` explains.
        return None
    offset = tensor.storage_offset() * dtype.itemsize
    memory = np.asarray(_Storage(storage, start))
    array = np.ndarray(shape, dtype_named(NAMES[dtype]), memory, offset)
    return array, (_CPU, start + offset, dtype, False, False, *shape, *tensor.stride())


def memory_of(tensor: Any) -> Array | Staged:
    """Access to a dense tensor's values, with no copy."""
    return _view(tensor) if is_on_host(tensor) else Staged(tensor)


def is_on_host(tensor: Any) -> bool:
    """Whether the values lie in host memory just as they are."""
    return bool(tensor.is_cpu) and not (tensor.is_conj() or tensor.is_neg())


def identity_of(tensor: Any) -> Hashable:
    """Equal for tensors that read the same memory in the same way. None for empty ones."""
    if not (address := tensor.data_ptr()):
        return None
    flags = tensor.is_conj(), tensor.is_neg()
    # One flat tuple of plain values, which the garbage collector soon stops tracking.
    return tensor.get_device(), address, tensor.dtype, *flags, *tensor.shape, *tensor.stride()


def tensor_of(array: Array) -> Any:
    """A tensor on an array's memory. Its dtype must be one of `DTYPES`."""
    name = name_of_dtype(array.dtype)
    if min(array.strides, default=0) < 0:  # Even a contiguous array may, on an axis of one.
        array = array.copy()
    if not issubclass(array.dtype.type, np.number | np.bool):  # torch takes only NumPy's own.
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(DTYPES[name])
    return torch.from_numpy(array)


def kind_of(tensor: Any) -> str:
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
        return "torch:parameter" if tensor.requires_grad else "torch:frozen_parameter"
    return "torch:requires_grad" if tensor.requires_grad else "torch"


def as_kind(tensor: Any, kind: str) -> Any:
    if kind in ("torch:parameter", "torch:frozen_parameter"):
        return torch.nn.Parameter(tensor, requires_grad=kind == "torch:parameter")
    return tensor.requires_grad_() if kind == "torch:requires_grad" else tensor


def device_named(device: Any) -> Any:
    """The `device=` of a load, which by default is the CPU."""
    try:
        place = torch.empty(0, device="cpu" if device is None else device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"PyTorch cannot use device={device!r}: {reason}") from error
    if place.type == "meta":
        raise ValueError("the meta device holds no values; open_checkpoint gives shapes alone")
    return place


def _copyable(tensor: Any) -> Any:
    return tensor.view(torch.uint8) if tensor.dtype in _WITHOUT_KERNELS else tensor


def _view(tensor: Any) -> Array:
    dtype = dtype_named(NAMES[tensor.dtype])
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    try:
        if not (start := (storage := tensor.untyped_storage()).data_ptr()):
            raise ValueError("its storage has been freed")
    except RuntimeError as error:
        raise TypeError(f"it has no memory of its own, as under vmap or grad ({error})") from error
    width = dtype.itemsize
    strides = None if tensor.is_contiguous() else [step * width for step in tensor.stride()]
    memory = np.asarray(_Storage(storage, start))
    return np.ndarray(tensor.shape, dtype, memory, tensor.storage_offset() * width, strides)
