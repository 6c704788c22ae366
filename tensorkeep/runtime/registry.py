"""Finding the runtime for a value or a name, importing no library that is not wanted."""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial

from .table import RuntimeOps

ENTRY_POINT_GROUP = "tensorkeep.runtimes"
_BUILT_IN = ("numpy", "torch", "jax", "tensorflow", "keras")

_loaded: dict[str, RuntimeOps] = {}
_by_type: dict[type, RuntimeOps] = {}


def register(name: str, ops: RuntimeOps) -> None:
    """Add an array library. `name` is what `framework=` and its tensors' kinds call it."""
    if not isinstance(ops, RuntimeOps):
        raise TypeError(f"The runtime {name!r} must be a RuntimeOps, not {type(ops).__name__}")
    if not name.isidentifier():
        raise ValueError(f"A runtime is named like its module, and {name!r} is no such name")
    if name in _BUILT_IN or _loaded.setdefault(name, ops) is not ops:
        raise ValueError(f"There is already a runtime named {name!r}")


def runtime_named(name: str) -> RuntimeOps:
    """The runtime `name`, importing its library if need be."""
    if name not in _loaded:
        load = partial(_built_in, name) if name in _BUILT_IN else _installed().get(name)
        if load is None:
            raise ValueError(f"There is no framework named {name!r:.60}; known: {_known()}")
        _loaded[name] = load()
    return _loaded[name]


def is_runtime(name: str) -> bool:
    return name in _loaded or name in _BUILT_IN or name in _installed()


def runtimes_in_use() -> Iterator[RuntimeOps]:
    """The runtimes whose libraries this process has imported."""
    yield from (runtime_named(name) for name in _BUILT_IN if sys.modules.get(name))
    yield from [ops for name, ops in _loaded.items() if name not in _BUILT_IN]
    waiting = [name for name in _installed() if name not in _loaded and sys.modules.get(name)]
    yield from map(runtime_named, waiting)


def runtime_of(value: object) -> RuntimeOps | None:
    """The runtime whose tensor `value` is."""
    kind = type(value)
    if kind not in _by_type:
        runtime = next((ops for ops in runtimes_in_use() if ops.is_tensor(kind)), None)
        if runtime is None:
            return None
        _by_type[kind] = runtime
    return _by_type[kind]


def _built_in(name: str) -> RuntimeOps:
    ops: RuntimeOps = importlib.import_module(f".adapters.{name}", __package__).OPS
    return ops


@cache
def _installed() -> dict[str, Callable[[], RuntimeOps]]:
    from importlib.metadata import entry_points

    return {point.name: point.load for point in entry_points(group=ENTRY_POINT_GROUP)}


def _known() -> str:
    return ", ".join(sorted({*_BUILT_IN, *_loaded, *_installed()}))
