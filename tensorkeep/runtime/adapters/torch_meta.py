"""Finding what a load has left on the meta device, where some operations give garbage silently."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_HOLDERS = (torch.Tensor, dict, list, tuple)
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def registered_on_meta(module: Any) -> dict[str, Any]:
    """Its parameters and buffers that have no memory, by name."""
    tensors = chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in tensors if tensor.is_meta}


def still_on_meta(module: Any) -> list[str]:
    """Their names, and those of such plain attributes: a view does not follow its parameter."""
    registered = registered_on_meta(module)
    names, seen = list(registered), {id(tensor): tensor for tensor in registered.values()}
    for prefix, part in module.named_modules():
        seen.update((id(tensor), tensor) for tensor in _recomputed(part))
        for name, value in _attributes(part):
            names += _meta_in(value, f"{prefix}.{name}" if prefix else name, seen)
    return names


def _attributes(module: Any) -> Iterable[tuple[str, Any]]:
    own = [item for item in vars(module).items() if item[0] not in _BOOKKEEPING]
    if isinstance(module, torch.jit.ScriptModule):  # Nothing public lists what it holds.
        own += torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
    return own


def _recomputed(module: Any) -> Iterator[Any]:
    """The weights that PyTorch's own hooks make anew before each call."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm):
            yield getattr(module, hook.name, None)
        elif isinstance(hook, BasePruningMethod):
            yield getattr(module, hook._tensor_name, None)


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
