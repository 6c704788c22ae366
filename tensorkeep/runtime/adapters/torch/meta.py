"""Giving memory to tensors on the meta device, and finding those that a load has left there."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.parameter import is_lazy

from . import private
from .memory import device_named

_HOLDERS = (torch.Tensor, dict, list, tuple)
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))

# What each meta storage is becoming in a load that is under way, so that its views stay views.
_materialised: WeakValueDictionary[tuple[Any, Any], Any] = WeakValueDictionary()


def real_twin(meta: Any, device: Any) -> Any:
    """An empty tensor on `device`, laid out as `meta` is."""
    device = device_named(device)
    key = (meta.untyped_storage(), device)
    if (storage := _materialised.get(key)) is None:
        storage = _materialised[key] = torch.UntypedStorage(key[0].nbytes(), device=device)
    twin = torch.empty(0, dtype=meta.dtype, device=device)
    return twin.set_(storage, meta.storage_offset(), meta.shape, meta.stride())


def become(meta: Any, real: Any) -> Any:
    """Give `meta` the memory of `real` in place, since tied layers and optimizers refer to it."""
    _materialised.pop((meta.untyped_storage(), real.device), None)
    private.swap_memory(meta, real)
    return meta


class Materialised:
    """Zeroed memory for the meta tensors of a module that is about to load itself.

    A tensor that gets no values must not pass for loaded, so `close` returns each to the meta
    device unless `keep` has named it.
    """

    def __init__(self, tensors: dict[str, Any], device: Any) -> None:
        self._tensors = {key: t for key, t in tensors.items() if t.is_meta and not is_lazy(t)}
        unique = {id(tensor): tensor for tensor in self._tensors.values()}
        self._unfilled = {key: (t, t.detach()) for key, t in unique.items()}
        twins = [real_twin(tensor, device) for tensor in unique.values()]
        for tensor, twin in zip(unique.values(), twins, strict=True):
            become(tensor, twin.zero_())

    def keep(self, keys: Iterable[str]) -> None:
        for key in self._tensors.keys() & keys:
            self._unfilled.pop(id(self._tensors[key]), None)

    def close(self) -> None:
        for tensor, meta in self._unfilled.values():
            become(tensor, meta)


def still_on_meta(module: Any) -> list[str]:
    """The names of its tensors that have no memory.

    Plain attributes count too, since a view stays behind when its parameter is given memory.
    """
    tensors = chain(module.named_parameters(), module.named_buffers())
    registered = {name: tensor for name, tensor in tensors if tensor.is_meta}
    names, seen = list(registered), {id(tensor): tensor for tensor in registered.values()}
    for prefix, part in module.named_modules():
        seen.update((id(tensor), tensor) for tensor in private.recomputed_weights(part))
        for name, value in _attributes(part):
            names += _meta_in(value, f"{prefix}.{name}" if prefix else name, seen)
    return names


def _attributes(module: Any) -> Iterable[tuple[str, Any]]:
    own = [item for item in vars(module).items() if item[0] not in _BOOKKEEPING]
    if isinstance(module, torch.jit.ScriptModule):
        own += private.scripted_attributes(module)
    return own


def _meta_in(value: Any, name: str, seen: dict[int, Any]) -> Iterator[str]:
    if not isinstance(value, _HOLDERS) or id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            yield name
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, _HOLDERS):
            yield from _meta_in(item, f"{name}[{key!r}]", seen)
