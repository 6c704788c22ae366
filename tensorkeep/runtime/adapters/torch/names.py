"""The names in a module's state, which wrappers such as `DataParallel` change."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .private import COMPILED, HIDDEN_WRAPPERS, has_tensor_named, persistent_tensors, submodules

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_REPLICATED = "module"


class Place(NamedTuple):
    """A submodule, and three prefixes for it. Each is empty, or ends in a dot."""

    module: Any
    path: str
    """The attributes that lead to it."""
    prefix: str
    """Of its names in the target's state."""
    stored_prefix: str
    """Of its names in the checkpoint."""

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """The parameters and persistent buffers that it holds itself."""
        return persistent_tensors(self.module)


def wrappers_in(value: Any) -> list[str] | None:
    if not isinstance(value, torch.nn.Module):
        return None
    modules = value.named_modules(remove_duplicate=False)
    return [f"{name}.module.".lstrip(".") for name, part in modules if isinstance(part, _PARALLEL)]


def without_hidden_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in HIDDEN_WRAPPERS)


def without_wrappers(name: str) -> str:
    """A name that is the same however its model was wrapped, though perhaps not unique."""
    wrappers = (COMPILED, _REPLICATED, *HIDDEN_WRAPPERS)
    return ".".join(part for part in name.split(".") if part not in wrappers)


def align(root: Any, stored_names: Iterable[Any]) -> tuple[dict[Any, Any], list[Place]]:
    """What `root` calls each stored name, whichever side was wrapped; and all of its submodules.

    It follows the modules and not their present names, since a load hook may take other names.
    """
    keys: dict[Any, Any] = {name: name for name in stored_names}
    places: list[Place] = []

    def visit(place: Place, rests: dict[str, str]) -> None:
        """`rests` has each stored name below this module, less its `stored_prefix`."""
        module, path, prefix, stored_prefix = place
        while attribute := _wrapped_attribute(module):
            places.append(Place(module, path, prefix, stored_prefix))
            module, path = submodules(module)[attribute], f"{path}{attribute}."
            prefix += "" if attribute in HIDDEN_WRAPPERS else f"{attribute}."
        wrapping = _stored_wrapping(module, rests.values(), prefix.removeprefix(place.prefix))
        stored_prefix += wrapping
        places.append(Place(module, path, prefix, stored_prefix))
        below: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for name, rest in rests.items():
            rest = rest.removeprefix(wrapping)
            keys[name] = prefix + rest
            child, dot, rest = rest.partition(".")
            if dot:
                below[child][name] = rest
        for child, part in submodules(module).items():
            if part is not None:
                prefixes = (f"{start}{child}." for start in (path, prefix, stored_prefix))
                visit(Place(part, *prefixes), below[child])

    visit(Place(root, "", "", ""), {name: name for name in keys if isinstance(name, str)})
    return keys, places


def _wrapped_attribute(module: Any) -> str | None:
    if isinstance(module, _PARALLEL):
        return _REPLICATED
    return next((name for name in (COMPILED, *HIDDEN_WRAPPERS) if name in submodules(module)), None)


def _stored_wrapping(module: Any, names: Collection[str], own_wrapping: str) -> str:
    """What wrappers put before all of these names when they were saved.

    A submodule may really be called `module`, so the reading under which most names fit wins.
    """
    readings = [""]
    while names and (attribute := _shared_attribute(names, readings[-1])):
        if attribute == COMPILED:
            readings[-1:] = [f"{readings[-1]}{attribute}."]
        else:
            readings.append(f"{readings[-1]}{attribute}.")

    def fit(wrapping: str) -> tuple[int, bool]:
        depths = (_depth_of_fit(module, name.removeprefix(wrapping)) for name in names)
        return sum(depths), wrapping == own_wrapping

    return max(readings, key=fit) if len(readings) > 1 else readings[0]


def _shared_attribute(names: Collection[str], start: str) -> str | None:
    for attribute in (COMPILED, _REPLICATED):
        if all(name.startswith(f"{start}{attribute}.") for name in names):
            return attribute
    return None


def _depth_of_fit(module: Any, name: str) -> int:
    """2 if `name` leads to a tensor, 1 if it at least starts with a submodule, and else 0."""
    *path, leaf = name.split(".")
    for depth, child in enumerate(path):
        if submodules(module).get(child) is None:
            return min(depth, 1)
        module = submodules(module)[child]
        while attribute := _wrapped_attribute(module):
            module = submodules(module)[attribute]
    return 2 if has_tensor_named(module, leaf) else min(len(path), 1)
