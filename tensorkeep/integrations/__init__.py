"""How other libraries reach tensorkeep. Each is imported only when its name here is used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fsspec import fsspec_filesystem, register_with_fsspec

__all__ = ["fsspec_filesystem", "register_with_fsspec"]

_HOMES = {"fsspec_filesystem": "fsspec", "register_with_fsspec": "fsspec"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"{__name__} has no attribute {name!r}")
