"""What plugin authors test with. Only `PluginSuite` needs pytest."""

import importlib
from typing import TYPE_CHECKING, Any

from .faults import Faults, Pause, SimulatedCrash

if TYPE_CHECKING:
    from .gcs import FakeGCS
    from .suite import PluginSuite

__all__ = ["FakeGCS", "Faults", "Pause", "PluginSuite", "SimulatedCrash"]

_HOMES = {"FakeGCS": "gcs", "PluginSuite": "suite"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
