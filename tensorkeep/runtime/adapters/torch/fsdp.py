"""FullyShardedDataParallel (FSDP1), whose shards are plain tensors that look whole."""

import sys
from collections.abc import Collection
from typing import Any

import torch

from . import private
from .pairing import parameters_of


def hidden_shard(value: Any) -> str | None:
    """What to tell the user, if `value` holds only this rank's part of FSDP1's flat parameters."""
    if "torch.distributed.fsdp" not in sys.modules:
        return None
    if isinstance(value, torch.Tensor):
        if private.is_flat_parameter(value) and private.any_is_flat_shard([value]):
            return "a flat parameter of FullyShardedDataParallel; save the module itself"
    elif private.any_is_flat_shard(_optimized_by(value)):
        return (
            "the optimizer of a FullyShardedDataParallel module; gather its state with "
            "FullyShardedDataParallel.optim_state_dict, or shard the module with fully_shard"
        )
    return None


def _optimized_by(value: Any) -> Collection[Any]:
    """The parameters of an optimizer, or of the one whose `state_dict()` is `value`."""
    if isinstance(value, torch.optim.Optimizer):
        return parameters_of(value)
    if not (isinstance(value, dict) and "param_groups" in value):
        return ()
    state = value.get("state")
    entries = [e for e in state.values() if isinstance(e, dict)] if isinstance(state, dict) else []
    moments = [m for entry in entries for m in entry.values() if isinstance(m, torch.Tensor)]
    if max((moment.dim() for moment in moments), default=0) != 1:
        return ()  # FSDP1's moments are all flat. This spares other models the search below.
    return private.parameters_with_state(entries[0])
