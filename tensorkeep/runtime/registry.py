"""Finding the runtime for a value or a name, importing no library that is not wanted."""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache

from ..process.imports import first_use, import_module
from .library import ArrayLibrary, runtime_for
from .table import PLAIN_TYPES, RuntimeOps

_ENTRY_POINT_GROUP = "tensorkeep.runtimes"
_BUILT_IN = ("numpy", "torch", "jax", "tensorflow", "keras")

_loaded: dict[str, RuntimeOps] = {}
_registered: dict[str, ArrayLibrary] = {}
_broken: set[str] = set()
_by_type: dict[type, RuntimeOps | None] = dict.fromkeys(PLAIN_TYPES)


def register(name: str, library: ArrayLibrary) -> None:
    """Add an array library. `name` is stored with its tensors, and `framework=` takes it."""
    ops = runtime_for(name, library)
    if _registered.get(name) is not library:
        add_runtime(name, ops)
        _registered[name] = library


def add_runtime(name: str, ops: RuntimeOps) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"A runtime is named like its module, and {name!r} is no such name")
    if name in _BUILT_IN or _loaded.setdefault(name, ops) is not ops:
        raise ValueError(f"There is already a runtime named {name!r}")


def runtime_named(name: str) -> RuntimeOps:
    """The runtime `name`, importing its library if need be."""
    return _loaded.get(name) or _loaded.setdefault(name, _load(name))


def is_runtime(name: str) -> bool:
    return name in _loaded or name in _BUILT_IN or name in _installed()


def runtimes_in_use() -> Iterator[RuntimeOps]:
    """The runtimes whose libraries this process has imported. A broken one spares the others."""
    yield from (runtime_named(name) for name in _BUILT_IN if sys.modules.get(name))
    for name in _installed():
        if sys.modules.get(name) and name not in _broken:
            try:
                runtime_named(name)
            except ImportError as error:
                _broken.add(name)
                warnings.warn(str(error), stacklevel=2)
    yield from (ops for name, ops in _loaded.copy().items() if name not in _BUILT_IN)


def runtime_of(value: object) -> RuntimeOps | None:
    """The runtime whose tensor `value` is."""
    kind = type(value)
    if kind not in _by_type:
        runtime = next((ops for ops in runtimes_in_use() if ops.is_tensor(kind)), None)
        if runtime is None:  # Not remembered, since its runtime may yet be registered.
            return None
        _by_type[kind] = runtime
    return _by_type[kind]


def _load(name: str) -> RuntimeOps:
    if name in _BUILT_IN:
        ops: RuntimeOps = import_module(f".adapters.{name}", __package__).OPS
        return ops
    if name not in _installed():
        known = ", ".join(sorted({*_BUILT_IN, *_loaded, *_installed()}))
        raise ValueError(f"There is no framework named {name!r:.60}; known: {known}")
    try:
        return runtime_for(name, first_use(_installed()[name]))
    except Exception as error:
        raise ImportError(
            f"The {_ENTRY_POINT_GROUP} entry point {name!r} failed to load ({error!r}), so its "
            "tensors cannot be saved or made; repair or remove the package that declares it"
        ) from error


@cache
def _installed() -> dict[str, Callable[[], ArrayLibrary]]:
    entry_points = import_module("importlib.metadata").entry_points  # Slow to import.
    return {point.name: point.load for point in entry_points(group=_ENTRY_POINT_GROUP)}
