"""PyTorch's modules and optimizers as the targets of `into=`."""

import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ..containers import is_stateful, unpack
from ..table import Container, Spec
from .torch_memory import DTYPES
from .torch_meta import registered_on_meta, still_on_meta

_COMPILED = "_orig_mod."  # What `torch.compile` adds to the names of a module's tensors.
_STATE_METHODS = (
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
    *("load_state_dict", "_load_from_state_dict", "set_extra_state"),
)
_STATE_HOOKS = (
    *("_state_dict_pre_hooks", "_state_dict_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def state_of(target: Any, stored: Callable[[], Any], into: Any) -> Container | None:
    if type(target) is dict:
        is_fresh = _is_fresh_optimizer_state(target) and isinstance(stored(), dict)
        return unpack(target) if is_fresh else None  # As an owner's, its empty part takes anything.
    if not (isinstance(target, torch.nn.Module | torch.optim.Optimizer) and is_stateful(target)):
        return None
    if not isinstance(state := stored(), dict):
        return None
    if isinstance(target, torch.nn.Module):
        return _module_state(target, state)
    return _optimizer_state(target, state)


def _module_state(module: Any, stored: dict[Any, Any]) -> Container:
    is_plain = _keeps_state_plainly(list(module.modules()))
    is_meta = not is_plain and bool(registered_on_meta(module))
    # A meta tensor is given its memory in place, which takes the object and not a detached alias.
    state = module.state_dict(keep_vars=True) if is_plain or is_meta else module.state_dict()
    own = list(state.values())
    if is_plain:  # The same answer, without walking the modules for their parameters again.
        is_meta = any(tensor.is_meta for tensor in chain(own, module.buffers()))
    names = _names_in(stored, list(state))
    for name, (key, value) in zip(names, state.items(), strict=True):
        entry = stored.get(name, ...)
        if entry is not ... and (str(key).endswith("_extra_state") or is_lazy(value)):
            state[key] = _room_for(entry, None, None)

    def load(keys: Any, values: Sequence[Any]) -> Any:
        # With nothing to do, `load_state_dict` still takes time with modules times tensors.
        if not (is_plain and all(map(is_, values, own))):
            state.update(zip(list(state), values, strict=True))  # It carries the modules' versions.
            _load_module(module, state, assign=is_meta)
        if is_meta and (left := still_on_meta(module)):
            warnings.warn(
                f"The checkpoint gave no values for {', '.join(left)}, which stay on the meta "
                "device, where they can give wrong results; make them anew before use",
                stacklevel=2,
            )
        return module

    return Container(names, list(state.values()), load, keeps_tensors=True)


def _keeps_state_plainly(modules: list[Any]) -> bool:
    """Whether no method or hook has a say, so that filling the tensors is all there is to loading.

    PyTorch offers no way to ask for hooks. Should it come to keep them elsewhere, this says no.
    """
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    if torch.jit.ScriptModule in classes:  # It holds its tensors outside Python.
        return False
    owners = chain(classes - {torch.nn.Module}, modules)
    if not all(vars(owner).keys().isdisjoint(_STATE_METHODS) for owner in owners):
        return False
    return not any(getattr(module, hooks, True) for module in modules for hooks in _STATE_HOOKS)


def _load_module(module: Any, state: dict[str, Any], *, assign: bool) -> None:
    """It copies nothing that was filled in place, and it runs the hooks."""
    tensors = chain(module.parameters(), module.buffers())
    is_inference = any(not is_lazy(tensor) and tensor.is_inference() for tensor in tensors)
    with torch.inference_mode(is_inference or torch.is_inference_mode_enabled()):
        module.load_state_dict(state, **({"assign": True} if assign else {}))


def _names_in(stored: dict[Any, Any], keys: list[Any]) -> list[Any]:
    """The stored name for each of a module's keys, whichever of the two was compiled."""
    strays = stored.keys() - set(keys)
    by_bare_name = {str(name).replace(_COMPILED, ""): name for name in strays}
    return [
        key if key in stored else by_bare_name.pop(str(key).replace(_COMPILED, ""), key)
        for key in keys
    ]


def _is_fresh_optimizer_state(own: dict[Any, Any]) -> bool:
    """What `state_dict` gives before an optimizer's first step has no room for its moments."""
    is_optimizers = own.keys() == {"state", "param_groups"}
    return is_optimizers and type(own["state"]) is dict and not own["state"]


def _optimizer_state(optimizer: Any, stored: dict[Any, Any]) -> Container | None:
    """An optimizer makes its moments at its first step, so here they are made as stored."""
    own = optimizer.state_dict()
    if not own.keys() & stored.keys() >= {"state", "param_groups"}:
        return None
    groups = own["param_groups"] if stored["param_groups"] is ... else stored["param_groups"]
    parameters = _parameters_by_key(optimizer, groups, own["param_groups"])
    state = dict(own)
    if isinstance(stored["state"], dict):
        _check_moments(optimizer, stored["state"], parameters)
        _check_selected(optimizer, stored["state"], parameters)
        state["state"] = {
            key: _room_for(entry, optimizer.state.get(parameters[key]), parameters[key])
            for key, entry in stored["state"].items()
            if key in parameters and (entry is not ... or parameters[key] in optimizer.state)
        }
    if groups is not own["param_groups"]:
        pairs = zip(groups, own["param_groups"], strict=True)
        rooms = [
            group if entry is ... else _room_for_group(optimizer, entry, group)
            for entry, group in pairs
        ]
        state["param_groups"] = Container(None, rooms, lambda _, loaded: list(loaded))

    def load(keys: Any, values: Sequence[Any]) -> Any:
        optimizer.load_state_dict(dict(zip(keys, values, strict=True)))
        return optimizer

    return Container(list(state), list(state.values()), load)


def _room_for_group(optimizer: Any, stored: Any, own: dict[str, Any]) -> Container:
    """Schedulers add keys of their own, but a missing default means another kind of optimizer."""
    room = {key: own[key] for key in optimizer.defaults if key in own}
    room |= _room_for(stored, own, None) if isinstance(stored, dict) else {}
    return Container(
        list(room), list(room.values()), lambda _, new: own | dict(zip(room, new, strict=True))
    )


def _parameters_by_key(optimizer: Any, stored: Any, own: list[dict[str, Any]]) -> dict[Any, Any]:
    if len(stored) != len(own):
        raise ValueError(f"it has {len(stored)} parameter groups, and the optimizer {len(own)}")
    parameters: dict[Any, Any] = {}
    for number, (entry, group) in enumerate(zip(stored, optimizer.param_groups, strict=True)):
        keys = entry.get("params") if isinstance(entry, dict) else None
        if not isinstance(keys, list | tuple):
            keys = own[number]["params"]
        if len(keys) != len(group["params"]):
            raise ValueError(
                f"its group {number} has {len(keys)} parameters, and the optimizer's "
                f"{len(group['params'])}"
            )
        parameters.update(zip(keys, group["params"], strict=True))
    return parameters


def _check_moments(optimizer: Any, stored: dict[Any, Any], parameters: dict[Any, Any]) -> None:
    """PyTorch's own optimizers keep a value for each element. Others may keep anything."""
    is_built_in = type(optimizer).step.__module__.startswith("torch.optim.")
    if not is_built_in or isinstance(optimizer, torch.optim.LBFGS):
        return
    problems = [
        f"state/{key}/{name} has shape {spec.shape}, but its parameter has {tuple(parameter.shape)}"
        for key, parameter in parameters.items()
        if isinstance(stored.get(key), dict) and not is_lazy(parameter)
        for name, spec in stored[key].items()
        if isinstance(spec, Spec) and spec.shape not in ((), _moment_shape(name, parameter))
    ]
    if problems:
        raise ValueError("; ".join(problems))


def _check_selected(optimizer: Any, stored: dict[Any, Any], parameters: dict[Any, Any]) -> None:
    """An optimizer cannot run with only some of a parameter's moments."""
    for key, parameter in parameters.items():
        if isinstance(entries := stored.get(key), dict) and not optimizer.state.get(parameter):
            for name, entry in entries.items():
                if entry is ...:
                    raise ValueError(f"select= leaves out state/{key}/{name}, which it needs too")


def _moment_shape(name: str, parameter: Any) -> tuple[int, ...]:
    shape = tuple(parameter.shape)
    factored = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
    return factored.get(name, shape)


def _room_for(stored: Any, own: Any, parameter: Any) -> Any:
    """A target that is laid out as `stored` is, and that reuses the tensors of `own` that fit."""
    if stored is ...:
        return own
    if isinstance(stored, dict):
        own = own if isinstance(own, dict) else {}
        return {
            key: _room_for(entry, own.get(key), parameter)
            for key, entry in stored.items()
            if entry is not ... or key in own
        }
    if isinstance(stored, list | tuple):
        return type(stored)(_room_for(entry, None, parameter) for entry in stored)
    if not isinstance(stored, Spec) or stored.dtype not in DTYPES:
        return None
    dtype = DTYPES[stored.dtype]
    if isinstance(own, torch.Tensor) and (own.shape, own.dtype) == (stored.shape, dtype):
        return own
    if parameter is None or not stored.shape or is_lazy(parameter):
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    if stored.shape == parameter.shape:  # With its device, its strides and its sharding.
        return torch.empty_like(parameter, dtype=dtype)
    return torch.empty(stored.shape, dtype=dtype, device=parameter.device)
