"""The names in a module's state, which wrappers such as `DataParallel` change."""

from typing import Any

import torch

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def wrappers_in(value: Any) -> list[str] | None:
    if not isinstance(value, torch.nn.Module):
        return None
    modules = value.named_modules(remove_duplicate=False)
    return [f"{name}.module.".lstrip(".") for name, part in modules if isinstance(part, _PARALLEL)]
