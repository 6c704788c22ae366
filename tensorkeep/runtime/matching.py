"""`into=`: pairing a stored tree with the user's objects, before anything is changed."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import call
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from .codecs import codec_of
from .containers import entries, holds_tensors, is_stateful, unpack
from .misfits import Misfits, describe
from .names import join
from .ranks import PerRank, own_node
from .registry import runtime_of, runtimes_in_use
from .selection import Selection
from .table import Codec, Container, Landing, RuntimeOps, Spec, finish_all
from .tree import (
    LITERALS,
    MAPPINGS,
    SKIPPED,
    Node,
    build,
    children,
    has_tensors,
    is_codec,
    items_of,
    tensors_in,
)

Finisher: TypeAlias = Callable[[], Any]
"""Runs once all data has been read, and returns the restored value."""

_PLACEHOLDERS = (*LITERALS, int, np.generic, type(...))


class Pair(Struct, gc=False):
    """A stored tensor and its target. It is its own `Finisher`: a closure for each tensor would
    keep Python's garbage collector busier than the load itself."""

    name: str
    tensor: int
    target: object
    """Kept alive, since an identity is an address, which must not be reused."""
    landing: Landing
    loaded: object = None

    def __call__(self) -> object:
        return self.loaded


class _Rebuild(Struct):
    """The `Finisher` of a container. It leads to the user's objects, and so may be in a cycle."""

    container: Container
    parts: list[Finisher]

    def __call__(self) -> object:
        return self.container.rebuild(self.container.keys, list(map(call, self.parts)))


class Matching:
    """What to read, where it goes, and what does not fit."""

    def __init__(self, specs: Sequence[Spec], selection: Selection | None, device: Any) -> None:
        self.landings: list[tuple[int, Landing]] = []
        """Each stored tensor that has a target, by index."""
        self.fresh: dict[int, Any] = {}
        """The stored tensors that have none. The caller loads them, and puts them here."""
        self.rivals: list[tuple[Pair, Pair]] = []
        """Tensors that are stored apart, but whose targets are tied. Only the first is read."""
        self.misfits = Misfits(selection)
        self._specs, self._device = specs, device
        self._root: Any = None
        self._state_hooks = [ops.state_of for ops in runtimes_in_use() if ops.state_of]
        self._pairs: list[Pair] = []
        self._filled_by: dict[Hashable, Pair] = {}  # By the memory that is filled.
        self._in_place: dict[int, Pair] = {}  # By the target's id.

    def run(self, tree: Node, target: Any) -> Finisher:
        self._root = target
        restore = self._match(tree, target, "", False)

        def finish() -> Any:
            # Tensors first: an optimizer looks at its parameters, wherever they are in the tree.
            loaded = finish_all([pair.landing for pair in self._pairs])
            for pair, tensor in zip(self._pairs, loaded, strict=True):
                pair.loaded = tensor
            return restore()

        return finish

    def problems(self, *, strict: bool) -> str:
        """Everything that forbids the load, a line each."""
        return self.misfits.report(self._is_filled, strict=strict)

    def _match(self, node: Node, target: Any, name: str, owned: bool) -> Finisher:
        """`owned` marks the inside of a `state_dict`, whose owner decides what it may hold."""
        if type(node) is int and (runtime := runtime_of(target)):
            return self._tensor(node, runtime, target, name, owned)
        if owned and isinstance(target, dict | list) and not is_stateful(target):
            target = copy.copy(target)  # It may be the owner's own, which that clears to load.
        if node is SKIPPED:
            return lambda: target
        if type(target) is PerRank:
            return self._per_rank(node, target, name, owned)
        if is_codec(node) and (codec := codec_of(target)) and codec.name == node[1]:
            return self._coded(node, codec, target, name, owned)
        if runtime_of(target):
            if owned and _is_number(node) and not getattr(target, "shape", True):
                return self._replace(node)
            problem = f"is stored as {describe(node)}, but its target is a tensor"
            return self._mismatch(name, problem)
        if isinstance(target, _PLACEHOLDERS):
            return self._replace(node)
        if type(target) not in (list, tuple):
            try:
                state = self._state_of(target, node)
            except ValueError as error:
                return self._mismatch(name, f"does not fit its {type(target).__name__}: {error}")
            if state:
                return self._container(node, state, name, True)
            if is_stateful(target):
                return self._stateful(node, target, name)
        container, inside = unpack(target), children(node)
        if container and inside and (node[0] in MAPPINGS) == (container.keys is not None):
            if name and _is_one_value(node, target, owned):
                return self._replace(node)
            return self._container(node, container, name, owned)
        if holds_tensors(target):
            return self._unlike(name, node)
        if container is None and has_tensors(node) and not codec_of(target):
            kind = type(target).__qualname__
            return self._mismatch(name, f"cannot be loaded into a target of type {kind}")
        return self._replace(node)

    def _replace(self, node: Node) -> Finisher:
        self.fresh.update(dict.fromkeys(tensors_in(node)))
        if not has_tensors(node):  # Now, so that a missing codec is found before any change.
            value = build(node)
            return lambda: value
        return partial(build, node, self.fresh)

    def _per_rank(self, node: Node, target: PerRank[Any], name: str, owned: bool) -> Finisher:
        try:
            own = own_node(node)
        except ValueError as error:
            self.misfits.add_unfit(name, str(error))
            return lambda: target
        finish = self._match(own, target.value, name, owned)

        def restore() -> PerRank[Any]:
            target.value = finish()
            return target

        return restore

    def _coded(self, node: Node, codec: Codec, target: Any, name: str, owned: bool) -> Finisher:
        if holds_tensors(target):
            payload = self._match(node[2], codec.encode(target), name, owned)
        else:
            payload = self._replace(node[2])

        def finish() -> Any:
            tree = payload()
            decoded = build(["codec", codec.name, 0], [tree])
            if codec.update is None:
                return decoded
            codec.update(target, tree)
            return target

        return finish

    def _state_of(self, target: Any, node: Node) -> Container | None:
        for hook in self._state_hooks:
            if state := hook(target, partial(self._outline, node), self._root):
                return state
        return None

    def _stateful(self, node: Node, target: Any, name: str) -> Finisher:
        own = target.state_dict()
        own = copy.copy(own) if isinstance(own, dict) else own
        if not isinstance(own, dict) or is_codec(node):
            state = self._match(node, own, name, True)
        elif type(node) is not list or node[0] not in MAPPINGS:
            return self._unlike(name, node)
        elif own and (container := unpack(own)):
            state = self._container(node, container, name, True)
        else:  # State that is yet to be made.
            state = self._replace(node)
        return partial(_load_state, target, state)

    def _outline(self, node: Node) -> Any:
        """What `RuntimeOps.state_of` is told of the stored state."""
        if type(node) is int:
            return self._specs[node]
        if (inside := children(node)) is None:
            return ... if node is SKIPPED else None if is_codec(node) else build(node)
        parts = map(self._outline, inside[1])
        if node[0] in MAPPINGS:
            return dict(zip(inside[0], parts, strict=True))
        return tuple(parts) if node[0] == "tuple" else list(parts)

    def _container(self, node: Node, target: Container, name: str, owned: bool) -> Finisher:
        stored = dict(zip(*children(node) or (), strict=True))
        finishers = []
        for key, value in entries(target):
            child = join(name, key)
            if key not in stored:
                self.misfits.add_missing(child, value)
            is_owned = owned and not (target.keeps_tensors and runtime_of(value))
            finishers.append(self._match(stored.pop(key, SKIPPED), value, child, is_owned))
        for key, unused in stored.items():
            if key not in target.ignored:
                self.misfits.add_unused(join(name, key), unused)
        return _Rebuild(target, finishers)

    def _tensor(
        self, tensor: int, runtime: RuntimeOps, target: Any, name: str, owned: bool
    ) -> Finisher:
        spec = self._specs[tensor]
        try:
            landing = runtime.land_in(target, spec, self._device)
        except (TypeError, ValueError) as error:
            return self._mismatch(name, f"cannot be loaded into its target: {error}")
        self.misfits.compare(name, spec, landing)
        pair, is_replaced = Pair(name, tensor, target, landing), landing.identity is None
        # A target that is replaced is only a pattern, and one pattern may serve many tensors.
        memory = (id(target), tensor) if is_replaced else landing.identity
        if (first := self._filled_by.setdefault(memory, pair)) is pair:
            self.landings.append((tensor, landing))
        elif first.tensor != tensor:
            if owned and not spec.shape:  # Rates and counters that merely start out as one object.
                return self._replace(tensor)
            self.rivals.append((first, pair))
        # Each target is finished once, under however many names it has.
        finished = first if is_replaced else self._in_place.setdefault(id(target), pair)
        if finished is pair:
            self._pairs.append(pair)
        return finished

    def _is_filled(self, target: object) -> bool:
        """Whether it is tied to one that is. Other tools store only one name of a tied weight."""
        if id(target) in self._in_place:
            return True
        runtime = runtime_of(target)
        try:
            return runtime is not None and runtime.to_host(target).identity in self._filled_by
        except (TypeError, ValueError):
            return False

    def _unlike(self, name: str, node: Node) -> Finisher:
        return self._mismatch(name, f"is stored as {describe(node)}, unlike its target")

    def _mismatch(self, name: str, problem: str) -> Finisher:
        self.misfits.add(name, problem)
        return lambda: None


def _is_one_value(node: Node, target: object, owned: bool) -> bool:
    """Whether a container is replaced whole, since it may have grown: a history, or a cursor."""
    if not isinstance(target, dict | list) and type(target) is not tuple:
        return False
    if target:
        is_value = (owned or node[0] not in MAPPINGS) and not has_tensors(node)
    else:
        is_value = owned or not has_tensors(node)
    return is_value and not holds_tensors(target) and not _is_partly_selected(node)


def _is_number(node: Node) -> bool:
    return type(node) is float or (type(node) is list and node[0] in ("int", "scalar"))


def _load_state(target: Any, state: Finisher) -> Any:
    target.load_state_dict(state())
    return target


def _is_partly_selected(node: Node) -> bool:
    return node is SKIPPED or any(map(_is_partly_selected, items_of(node) or ()))
