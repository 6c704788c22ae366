"""Turning the user's state into a tree and a list of host tensors."""

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .codecs import codec_of
from .containers import is_stateful, unpack
from .dtypes import RAGGED, cast, dtype_named, name_of
from .names import printable
from .registry import runtime_of, runtimes_in_use
from .table import PLAIN_TYPES, HostTensor, RuntimeOps
from .tree import LITERALS, MAX_DEPTH, Node, all_of_type


class _Refusal(Exception):
    """Gathers the path of the value that was refused on its way up."""

    def __init__(self, kind: type[Exception], reason: str) -> None:
        self.kind, self.reason = kind, reason
        self.path: list[object] = []


def flatten(state: object) -> tuple[Node, list[HostTensor]]:
    """The tree of `state`, and each distinct tensor in it. No tensor data is copied."""
    flattener = Flattener()
    return flattener.run(state, "the state"), flattener.tensors


def flatten_metadata(metadata: object) -> Node:
    """The tree of a mapping that holds no tensors. One with a single value counts as a number."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is a dict, not {type(metadata).__name__}")
    return _TensorlessFlattener().run(dict(metadata or {}), "the metadata")


class Flattener:
    """One walk over nested state."""

    def __init__(self) -> None:
        self.tensors: list[HostTensor] = []
        self._index_of: dict[Hashable, int] = {}
        self._root: object = None
        self._runtimes: dict[type, RuntimeOps] = {}
        self._originals: list[object] = []  # An identity is an address, which must not be reused.

    def run(self, value: object, what: str) -> Node:
        self._root = value
        try:
            return self.node(value, 0)
        except _Refusal as refusal:
            path = "/".join(map(printable, reversed(refusal.path)))
            where = f"{path[:300]!r} in {what}" if refusal.path else what
            raise refusal.kind(f"{where}: {refusal.reason}") from refusal.__cause__

    def node(self, value: Any, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise _Refusal(
                ValueError, f"it contains itself, or is nested deeper than the limit of {MAX_DEPTH}"
            )
        kind = type(value)
        if runtime := self._runtimes.get(kind):
            return self.tensor(runtime, value)
        if kind is str:
            return _text(value)
        if kind in LITERALS:
            return value
        if kind is int:
            return _integer(value)
        if kind not in PLAIN_TYPES:
            if codec := codec_of(value):
                return ["codec", codec.name, self.node(_call(codec.encode, value), depth + 1)]
            if isinstance(value, np.generic):
                return _call(_scalar, value)
            if runtime := runtime_of(value):
                self._runtimes[kind] = runtime
                return self.tensor(runtime, value)
            if (state := self._state_to_save(value)) is not None:
                return self.node(state, depth + 1)
            if is_stateful(value):
                return self.node(value.state_dict(), depth + 1)
        return self._container(value, depth + 1)

    def tensor(self, runtime: RuntimeOps, value: object) -> Node:
        tensor, count = _call(runtime.to_host, value), len(self.tensors)
        identity = id(value) if tensor.identity is None else tensor.identity
        if (index := self._index_of.setdefault(identity, count)) == count:
            self.tensors.append(tensor)
            self._originals.append(value)
        elif tensor.spec.kind.startswith(f"{self.tensors[index].spec.kind}:"):
            self.tensors[index] = tensor  # A parameter, first met as a `state_dict`'s plain alias.
        return index

    def _state_to_save(self, value: object) -> object | None:
        for ops in runtimes_in_use():
            if ops.state_to_save and (state := ops.state_to_save(value, self._root)) is not None:
                return state
        return None

    def _container(self, value: object, depth: int) -> Node:
        container = unpack(value)
        if container is None:
            kind = type(value)
            raise _Refusal(
                TypeError,
                f"a {kind.__module__}.{kind.__qualname__} cannot be stored; convert it to plain "
                "values, or describe it with tensorkeep.register_codec",
            )
        keys, values = container.keys, container.values
        if keys is None:
            tag = "tuple" if isinstance(value, tuple) else "list"
            return [tag, self._nodes(range(len(values)), values, depth)]
        tag = "OrderedDict" if isinstance(value, OrderedDict) else "dict"
        node = [tag, _keys(keys, depth), self._nodes(keys, values, depth)]
        if tag == "OrderedDict" and (versions := _versions(vars(value).get("_metadata"), depth)):
            node.insert(2, versions)
        return node

    def _nodes(self, keys: Sequence[Any], values: Sequence[Any], depth: int) -> list[Node]:
        nodes: list[Node] = []
        try:
            for value in values:
                nodes.append(self.node(value, depth))
        except _Refusal as refusal:
            refusal.path.append(keys[len(nodes)])
            raise
        return nodes


class _TensorlessFlattener(Flattener):
    def tensor(self, runtime: RuntimeOps, value: object) -> Node:
        tensor: HostTensor = _call(runtime.to_host, value)
        if tensor.data is None or tensor.spec.shape:
            raise _Refusal(TypeError, "tensors belong in the state; use .tolist() for a small one")
        return self.node(np.asarray(tensor.data[()]).item(), 0)


class _KeyFlattener(Flattener):
    """Keys must come back equal and hashable, so nothing is turned into a plain container."""

    def tensor(self, runtime: RuntimeOps, value: object) -> Node:
        raise _Refusal(TypeError, "a tensor cannot be stored as a dict's key")

    def _container(self, value: object, depth: int) -> Node:
        if isinstance(value, tuple):
            value = tuple(value)
        elif isinstance(value, Hashable) and unpack(value):
            reason = f"a {type(value).__name__} as a dict's key needs tensorkeep.register_codec"
            raise _Refusal(TypeError, reason)
        return super()._container(value, depth)


def _keys(keys: Sequence[Any], depth: int) -> list[Node]:
    if all_of_type(str, keys) and all(map(str.isascii, keys)):
        return list(keys)
    return _KeyFlattener()._nodes(keys, keys, depth)


def _versions(metadata: object, depth: int) -> list[Any] | None:
    """The stored form of a state dict's `_metadata`, which has an entry for each module."""
    if not isinstance(metadata, dict) or not all_of_type(str, _keys(list(metadata), depth)):
        return None
    return [list(metadata), [_version(*item, depth) for item in metadata.items()]]


def _version(module: str, entry: object, depth: int) -> Node:
    version = entry.get("version") if isinstance(entry, dict) else None
    is_number = type(version) is int and 0 <= version < 1 << 63
    if is_number and len(entry) == 1:  # type: ignore[arg-type]
        return version
    try:
        return _TensorlessFlattener().node(entry, depth)
    except _Refusal as refusal:  # A hook can put anything here, and the weights matter more.
        warnings.warn(
            f"Only the version is kept of the _metadata of the module {module!r:.200}: "
            f"{refusal.reason}",
            stacklevel=2,
        )
        return version if is_number else ["dict", [], []]


def _call(function: Any, value: object) -> Any:
    try:
        return function(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise _Refusal(kind, str(error)) from error


def _text(text: str) -> Node:
    try:
        text.encode()
    except UnicodeEncodeError:
        return ["str", text.encode(errors="surrogatepass")]
    return text


def _integer(number: int) -> Node:
    if -(1 << 63) <= number < 1 << 64:
        return ["int", number]
    return ["int", number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)]


def _scalar(scalar: np.generic) -> Node:
    array = np.asarray(scalar)
    name = name_of(array)
    assert name not in RAGGED
    return ["scalar", name, cast(array, dtype_named(name)).tobytes()]
