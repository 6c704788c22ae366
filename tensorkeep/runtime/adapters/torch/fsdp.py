"""FullyShardedDataParallel (FSDP1), whose shards are plain tensors that look whole."""

import gc
import sys
from collections.abc import Collection, Iterable
from typing import Any

import torch


def hidden_shard(value: Any) -> str | None:
    """What to tell the user, if `value` holds only this rank's part of FSDP1's flat parameters."""
    if "torch.distributed.fsdp" not in sys.modules:
        return None
    if isinstance(value, torch.Tensor):
        if getattr(value, "_is_flat_param", False) and _any_is_sharded([value]):
            return "a flat parameter of FullyShardedDataParallel; save the module itself"
    elif _any_is_sharded(_parameters_of(value)):
        return (
            "the optimizer of a FullyShardedDataParallel module; gather its state with "
            "FullyShardedDataParallel.optim_state_dict, or shard the module with fully_shard"
        )
    return None


def _parameters_of(value: Any) -> Collection[Any]:
    """The parameters of an optimizer, or of the one whose `state_dict()` is `value`."""
    if isinstance(value, torch.optim.Optimizer):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    if not (isinstance(value, dict) and "param_groups" in value):
        return ()
    state = value.get("state")
    entries = [e for e in state.values() if isinstance(e, dict)] if isinstance(state, dict) else []
    moments = [m for entry in entries for m in entry.values() if isinstance(m, torch.Tensor)]
    if max((moment.dim() for moment in moments), default=0) != 1:
        return ()  # FSDP1's moments are all flat. This spares other models the search below.
    # A state dict names no parameter. But it shares its entries with the optimizer's `state`,
    # whose keys are the parameters, and only the garbage collector can lead back to that.
    owners = (owner for owner in gc.get_referrers(entries[0]) if isinstance(owner, dict))
    return [key for owner in owners for key in owner if isinstance(key, torch.Tensor)]


def _any_is_sharded(parameters: Iterable[Any]) -> bool:
    """Under NO_SHARD, FSDP1 marks its parameters too, though every rank has them whole."""
    marked = [p for p in parameters if getattr(p, "_fsdp_flattened", False)]
    # With use_orig_params, parameters are views of a flat one. They keep their shapes only if it
    # is whole.
    whole = {p.untyped_storage() for p in marked if p.dim() > 1}
    return any(
        p._sharded_size != p._unpadded_unsharded_size
        if hasattr(p, "_sharded_size")
        else p.untyped_storage() not in whole
        for p in marked
    )
