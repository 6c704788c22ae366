"""PyTorch tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.torch_version import TorchVersion

from ..codecs import taking
from ..dtypes import Array, dtype_named, name_of
from ..table import Codec, HostTensor, Landing, RuntimeOps, Spec, shared_spec, whole
from .staging import require_own_elements
from .torch_distributed import blocks_of, identity_of_shard, is_dtensor, job, local_of, submesh_of
from .torch_fsdp import hidden_shard
from .torch_memory import DTYPES, NAMES, identity_of, memory_of, tensor_of
from .torch_names import wrappers_in
from .torch_state import state_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")

# What each meta storage is becoming in a load that is under way, so that its views stay views.
_materialised: WeakValueDictionary[tuple[Any, Any], Any] = WeakValueDictionary()


def is_tensor(kind: type) -> bool:
    return issubclass(kind, torch.Tensor)


def to_host(tensor: Any) -> HostTensor:
    if type(tensor) not in _PLAIN and is_dtensor(tensor):
        _require_dense(local := local_of(tensor))
        spec = Spec(NAMES[tensor.dtype], tuple(tensor.shape), kind_of(tensor))
        identity, blocks = identity_of_shard(tensor, local), blocks_of(tensor, local)
        return HostTensor(spec, None, identity, blocks, submesh_of(tensor))
    _require_dense(tensor)
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values; materialise it first")
    memory = memory_of(tensor)
    spec = shared_spec(NAMES[tensor.dtype], memory.shape, kind_of(tensor))
    return HostTensor(spec, memory, identity_of(tensor))


def from_host(array: Array, kind: str, device: Any) -> Any:
    if array.dtype.kind == "O" or name_of(array) not in DTYPES:
        return array
    tensor = tensor_of(array)
    return as_kind(tensor if device is None else tensor.to(_device(device)), kind)


def land_in(target: Any, stored: Spec, device: Any) -> Landing:
    if type(target) not in _PLAIN and is_dtensor(target):
        host = to_host(target)
        dtype = dtype_named(host.spec.dtype)
        return Landing(host.spec.shape, dtype, host.blocks, target, host.identity, _mark_changed)
    _require_dense(target)
    if not target.is_contiguous():
        require_own_elements(target.shape, target.stride())
    if target.is_meta:
        real = _real_twin(target, _CPU if device is None else _device(device))
        memory, become = memory_of(real), partial(_become, target, real)
        return Landing(memory.shape, memory.dtype, whole(memory), become, identity_of(real))
    memory, identity = memory_of(target), identity_of(target)
    return Landing(memory.shape, memory.dtype, whole(memory), target, identity, _mark_changed)


def land_on(device: Any, spec: Spec) -> Callable[[], Landing] | None:
    if device is None or spec.dtype not in DTYPES:
        return None
    place = _device(device)

    def land() -> Landing:
        tensor = torch.empty(spec.shape, dtype=DTYPES[spec.dtype], device=place)
        memory = memory_of(tensor)
        return Landing(memory.shape, memory.dtype, whole(memory), tensor, finish=finish)

    def finish(tensors: list[Any]) -> list[Any]:
        return [as_kind(tensor, spec.kind) for tensor in tensors]

    return land


def kind_of(tensor: Any) -> str:
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
        return "torch:parameter" if tensor.requires_grad else "torch:frozen_parameter"
    return "torch:requires_grad" if tensor.requires_grad else "torch"


def as_kind(tensor: Any, kind: str) -> Any:
    if kind in ("torch:parameter", "torch:frozen_parameter"):
        return torch.nn.Parameter(tensor, requires_grad=kind == "torch:parameter")
    return tensor.requires_grad_() if kind == "torch:requires_grad" else tensor


def _require_dense(tensor: Any) -> None:
    kind = type(tensor)
    if kind not in _PLAIN:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("it belongs to a lazy module that has not run yet")
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"a {kind.__name__} keeps its values in a form of its own; convert it to a plain "
                "tensor, or describe it with tensorkeep.register_codec"
            )
    if tensor.is_nested:
        raise TypeError("nested tensors are not supported; use the list that .unbind() gives")
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"the layout {tensor.layout} is not supported; use .to_dense(), or its indices and "
            "values"
        )
    if tensor.is_quantized:
        raise TypeError(
            "quantized tensors are not supported; use .dequantize(), or .int_repr() and its scales"
        )
    if tensor.dtype not in NAMES:
        raise TypeError(f"{tensor.dtype} is not supported; use .view(torch.uint8)")


def _device(device: Any) -> Any:
    try:
        place = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"PyTorch cannot use device={device!r}: {reason}") from error
    if place.type == "meta":
        raise ValueError("the meta device holds no values; open_checkpoint gives shapes alone")
    return place


def _mark_changed(targets: list[Any]) -> list[Any]:
    """Autograd must refuse a backward pass that saved the old values."""
    torch.autograd.graph.increment_version(targets)
    return targets


def _real_twin(meta: Any, device: Any) -> Any:
    key = (meta.untyped_storage(), device)
    if (storage := _materialised.get(key)) is None:
        storage = _materialised[key] = torch.UntypedStorage(key[0].nbytes(), device=device)
    twin = torch.empty(0, dtype=meta.dtype, device=device)
    return twin.set_(storage, meta.storage_offset(), meta.shape, meta.stride())


def _become(meta: Any, real: Any) -> Any:
    """The object stays, so whatever refers to it, a tied layer or an optimizer, gets the values."""
    _materialised.pop((meta.untyped_storage(), real.device), None)
    twin = torch.Tensor._make_subclass(type(meta), real, meta.requires_grad)
    # `swap_tensors` refuses one that a view, a graph or a recurrent layer refers to.
    torch._C._swap_tensor_impl(meta, twin)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(meta, name)) is not None:
            setattr(meta, name, hooks)  # Only this tells autograd of them.
    return meta


def _dtype_named(name: str) -> Any:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {name!r:.60}")
    return dtype


def _encode_generator(generator: Any) -> dict[str, Any]:
    # As bytes, which `framework=` and `device=` leave alone.
    return {"device": str(generator.device), "state": generator.get_state().numpy().tobytes()}


def _decode_generator(tree: dict[str, Any]) -> Any:
    state = torch.frombuffer(taking(bytes, bytearray)(tree["state"]), dtype=torch.uint8)
    return torch.Generator(tree["device"]).set_state(state)


OPS = RuntimeOps(
    is_tensor=is_tensor,
    to_host=to_host,
    from_host=from_host,
    land_in=land_in,
    land_on=land_on,
    state_of=state_of,
    wrappers_in=wrappers_in,
    spans_ranks=is_dtensor,
    hidden_shard=hidden_shard,
    job=job,
    codecs=(
        Codec(torch.Size, "torch.Size", list, taking(list, torch.Size)),
        Codec(torch.dtype, "torch.dtype", lambda d: str(d).removeprefix("torch."), _dtype_named),
        Codec(TorchVersion, "torch.TorchVersion", str, taking(str, TorchVersion)),
        Codec(torch.device, "torch.device", str, torch.device),
        Codec(
            torch.Generator,
            "torch.Generator",
            _encode_generator,
            _decode_generator,
            update=lambda target, tree: target.set_state(_decode_generator(tree).get_state()),
        ),
    ),
)
