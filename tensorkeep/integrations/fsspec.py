"""Any plugin, with its cache and retries, as an fsspec filesystem."""

import functools
from typing import Any

import fsspec

from ..filesystem.registry import table_for
from .fsspec_trees import TreeCalls


def fsspec_filesystem(scheme: str) -> Any:
    """An `fsspec.AbstractFileSystem` over the plugin of `scheme`. Nothing is registered."""
    return _class_for(scheme)()


def register_with_fsspec(scheme: str, *, overwrite: bool = False) -> None:
    """Make fsspec, in this process, serve `scheme://` URLs through tensorkeep.

    Replacing one of fsspec's own protocols, such as "gs", takes `overwrite=True`.
    """
    ours = _class_for(scheme)
    name = ours.protocol
    taken = name in fsspec.registry or name in fsspec.available_protocols()
    if taken and not overwrite and fsspec.registry.get(name) is not ours:
        raise ValueError(f"fsspec already serves {name}://; pass overwrite=True to replace it")
    fsspec.register_implementation(name, ours, clobber=True)


class _FileSystem(TreeCalls):
    def __reduce__(self) -> tuple[Any, ...]:
        return fsspec_filesystem, (self.protocol,)


def _class_for(scheme: str) -> Any:
    name = scheme.lower().removesuffix("://")
    table_for(name)  # Now, while a bridged scheme still leads to fsspec's own class.
    return _subclass(name)


@functools.cache
def _subclass(scheme: str) -> type:
    """fsspec asks the class, not the instance, how to read a URL."""
    return type("TensorkeepFileSystem", (_FileSystem,), {"protocol": scheme})
