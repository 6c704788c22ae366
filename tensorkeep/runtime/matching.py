"""`into=`: pairing a stored tree with the user's objects, before anything is changed."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from .codecs import codec_of
from .containers import is_stateful, unpack
from .dtypes import RAGGED, dtype_named, is_floating, name_of_dtype
from .names import printable
from .registry import runtime_of
from .selection import Selection
from .table import Block, Container, Landing, RuntimeOps, Spec
from .tree import MAPPINGS, MAX_DEPTH, SKIPPED, Node, build, children, tensors_in, without_codecs

Finisher: TypeAlias = Callable[[], Any]
"""Runs once all data has been read, and returns the restored value."""

_SHOWN_PROBLEMS = 200


class Matching:
    """What to read, where it goes, and what does not fit."""

    def __init__(self, specs: Sequence[Spec], selection: Selection | None) -> None:
        self.landings: list[tuple[int, Landing]] = []
        """Each stored tensor that has a target, by index."""
        self.fresh: dict[int, Any] = {}
        """The stored tensors that have none. The caller loads them, and puts them here."""
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.mismatched: list[str] = []
        self._specs = specs
        self._selection = selection
        self._by_target: dict[Hashable, Finisher] = {}
        self._targets: list[object] = []  # An identity is an address, which must not be reused.

    def problems(self, *, strict: bool) -> str:
        """Everything that forbids the load, a line each."""
        lines = list(self.mismatched)
        if strict:
            lines += [f"{name!r} is missing from the checkpoint" for name in self.missing]
            lines += [f"{name!r} is stored but has no target" for name in self.unused]
        if len(lines) > _SHOWN_PROBLEMS:
            lines[_SHOWN_PROBLEMS:] = [f"and {len(lines) - _SHOWN_PROBLEMS} more"]
        return "".join(f"\n  {line}" for line in lines)

    def match(self, node: Node, target: Any, name: str = "", *, owned: bool = False) -> Finisher:
        """Pair `node` with `target`. `owned` marks the inside of a `state_dict`."""
        if node is SKIPPED:
            return lambda: target
        if type(node) is list and node[0] == "codec" and not is_stateful(target):
            return self._replace(node)
        if runtime := runtime_of(target):
            return self._tensor(node, runtime, target, name)
        if is_stateful(target):
            state = self.match(without_codecs(node), target.state_dict(), name, owned=True)
            return partial(_load_state, target, state)
        container = None if codec_of(target) else unpack(target)
        if container is None or (owned and not container.values):
            return self._replace(node)  # A scalar, a placeholder, or state yet to be made.
        inside = children(node)
        if inside and (node[0] in MAPPINGS) == (container.keys is not None):
            is_plain_sequence = container.keys is None and next(tensors_in(node), None) is None
            if not is_plain_sequence or _holds_targets(target):
                return self._container(*inside, container, name, owned)
        if _holds_targets(target):
            self._mismatch(name, f"is stored as {_describe(node)}, unlike its target")
        return self._replace(node)

    def _replace(self, node: Node) -> Finisher:
        self.fresh.update(dict.fromkeys(tensors_in(node)))
        return partial(build, node, self.fresh)

    def _container(
        self, keys: Sequence[Any], nodes: list[Node], target: Container, name: str, owned: bool
    ) -> Finisher:
        stored = dict(zip(keys, nodes, strict=True))
        target_keys = range(len(target.values)) if target.keys is None else target.keys
        finishers = []
        for key, value in zip(target_keys, target.values, strict=True):
            child = _join(name, key)
            if key not in stored:
                names = _names_in(value, child)
                self.missing += filter(self._selection.matches, names) if self._selection else names
            finishers.append(self.match(stored.pop(key, SKIPPED), value, child, owned=owned))
        for key, node in stored.items():
            self.unused += _stored_names(node, _join(name, key))
        return lambda: target.rebuild(target.keys, [finish() for finish in finishers])

    def _tensor(self, node: Node, runtime: RuntimeOps, target: Any, name: str) -> Finisher:
        if type(node) is not int:
            self._mismatch(name, f"is stored as {_describe(node)}, but its target is a tensor")
            return lambda: target
        spec = self._specs[node]
        try:
            landing = (runtime.land_in or partial(_land_beside, runtime))(target, spec)
        except (TypeError, ValueError) as error:
            self._mismatch(name, f"cannot be loaded into its target: {error}")
            return lambda: target
        if landing.shape != spec.shape:
            self._mismatch(name, f"has shape {spec.shape}, but its target has {landing.shape}")
        elif not _converts(spec.dtype, landing.dtype):
            self._mismatch(name, f"is {spec.dtype}, which its {landing.dtype} target cannot hold")
        identity = id(target) if landing.identity is None else landing.identity
        if identity not in self._by_target:
            self._by_target[identity] = cache(landing.finish)
            self._targets.append(target)
            self.landings.append((node, landing))
        return self._by_target[identity]

    def _mismatch(self, name: str, problem: str) -> None:
        self.mismatched.append(f"{name!r} {problem}" if name else f"the state {problem}")


def _land_beside(runtime: RuntimeOps, target: Any, stored: Spec) -> Landing:
    spec = runtime.to_host(target).spec
    array = np.empty(spec.shape, dtype_named(spec.dtype))
    finish = partial(runtime.from_host, array, spec.kind, None)
    return Landing(spec.shape, array.dtype, [Block((0,) * array.ndim, array)], finish)


def _converts(stored: str, target: np.dtype[Any]) -> bool:
    """Floats may be rounded, as every framework does. Nothing else may lose a value."""
    if target.kind in "OT" or stored in RAGGED:
        return target == dtype_named(stored)
    if is_floating(stored) and is_floating(name_of_dtype(target)):
        return True
    source = dtype_named(stored)
    return (source.kind in "SU") == (target.kind in "SU") and np.can_cast(source, target, "safe")


def _load_state(target: Any, state: Finisher) -> Any:
    target.load_state_dict(state())
    return target


def _holds_targets(value: object, depth: int = 0) -> bool:
    if runtime_of(value) or is_stateful(value):
        return True
    container = unpack(value) if depth < MAX_DEPTH else None
    return container is not None and any(_holds_targets(v, depth + 1) for v in container.values)


def _names_in(value: Any, name: str, depth: int = 0) -> list[str]:
    """The names of the tensors in a target, or its own if it has none."""
    container = unpack(value.state_dict() if is_stateful(value) else value)
    if container is None or depth >= MAX_DEPTH or not _holds_targets(value):
        return [name]
    keys = range(len(container.values)) if container.keys is None else container.keys
    pairs = zip(keys, container.values, strict=True)
    return [n for k, v in pairs for n in _names_in(v, _join(name, k), depth + 1)] or [name]


def _stored_names(node: Node, name: str) -> list[str]:
    inside = children(node)
    if inside is None or next(tensors_in(node), None) is None:
        return [] if node is SKIPPED else [name]
    return [
        n for k, child in zip(*inside, strict=True) for n in _stored_names(child, _join(name, k))
    ]


def _join(name: str, key: object) -> str:
    return f"{name}/{printable(key)}" if name else printable(key)


def _describe(node: Node) -> str:
    if type(node) is int:
        return "a tensor"
    return f"a value of type {node[0] if type(node) is list else type(node).__name__}"
