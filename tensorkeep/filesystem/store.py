"""A plugin brought to life: its store under one configuration, with the layers stacked on top."""

import enum
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .config import Settings, settings_for
from .counters import counters_for
from .defaults import with_defaults
from .layers.metering import metered
from .layers.retrying import retrying
from .ops import FilesystemOps
from .registry import table_for


class Caching(enum.Enum):
    """How a `stat` or a read may use the caches."""

    BLOCKS = enum.auto()
    """Every tier, with read-ahead: for small or repeated reads."""
    BULK = enum.auto()
    """Bytes that are read once. They use the disk tier, if there is one, and leave RAM alone."""
    REFRESH = enum.auto()
    """Ask the store itself. Opening a file this way also drops what is cached of it."""


class Store:
    """One plugin under one configuration, in one process."""

    def __init__(self, scheme: str, settings: Settings) -> None:
        counters = counters_for(scheme)
        self.scheme = scheme
        self.settings = settings
        self.inherited = False
        """True in a forked child, which must not touch its parent's connections and locks."""
        self.retry = replace(settings.retry, on_retry=partial(counters.add, "retries"))
        plugin = table_for(scheme)
        self.handle = self._start(plugin)
        if plugin.cleanup:
            weakref.finalize(self, _clean_up, plugin.cleanup, self.handle, os.getpid())
        if plugin.capabilities_of:
            plugin = replace(plugin, capabilities=plugin.capabilities_of(self.handle))
        self.capabilities = plugin.capabilities
        self.plugin = plugin
        """The table as the plugin wrote it, which tells its own ops from our defaults."""
        uncached = with_defaults(retrying(metered(plugin, counters), self.retry))
        self.tables: dict[Caching, Any] = dict.fromkeys(Caching, uncached)
        """The complete table for each way of caching. Writes through any of them invalidate."""
        self.ops = self.tables[Caching.BLOCKS]
        _alive.add(self)

    def _start(self, plugin: FilesystemOps) -> Any:
        if plugin.init is None:
            return None
        options = dict(self.settings.options)
        if _has_parameter(plugin.init, "retry"):
            options["retry"] = self.retry
        return plugin.init(**options)


_current: dict[str, Store] = {}
_starting: dict[str, threading.RLock] = {}
_alive: weakref.WeakSet[Store] = weakref.WeakSet()
_inherited_handles: list[Any] = []


def store_for(scheme: str, uri: str) -> Store:
    """The store that serves `uri` now. One that was reconfigured lives on while it is in use."""
    scope, settings = settings_for(scheme, uri)
    with _starting.setdefault(scope, threading.RLock()):
        store = _current.get(scope)
        if store is None or store.settings != settings:
            store = _current[scope] = Store(scheme, settings)
    return store


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # Built-ins, such as `dict`, have no signature.
        return False


def _clean_up(cleanup: Callable[[Any], object], handle: Any, owner: int) -> None:
    if os.getpid() == owner:
        cleanup(handle)


def _disown_stores() -> None:
    for store in _alive:
        store.inherited = True
        # Kept for good: a client's finalizer could shut connections that the parent still uses.
        _inherited_handles.append(store.handle)
    _alive.clear()
    _current.clear()
    _starting.clear()


os.register_at_fork(after_in_child=_disown_stores)
