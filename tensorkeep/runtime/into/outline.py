"""What an adapter is told of a load, so that it can say where an object's stored state goes."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from ..ranks import PER_RANK, PerRank, own_node
from ..table import Coded, Spec
from ..tree import MAPPINGS, SKIPPED, Node, build, children, has_tensors, is_codec, versions_of


class Load(Struct, kw_only=True):
    """One call with `into=`."""

    tree: Node
    specs: Sequence[Spec]
    into: Any
    device: Any
    is_whole: bool
    """Whether every name must fit: the load is strict, and leaves nothing out."""
    renamed: Callable[[str], str | None]
    """(a name as it was saved) -> the name that it has in this load, if any."""
    orders: dict[int, list[int]] = {}
    """By a target's id, the stored position of each of its parts, for others that follow them."""


class Stored(Struct):
    """The stored state of one object in `into=`."""

    node: Node
    load: Load

    def __call__(self) -> Any:
        """Its plain values, with a `Spec` for each tensor and `...` for what is left out."""
        return self._outline(self.node)

    def versions(self) -> OrderedDict[str, Any] | None:
        """The `_metadata` of a state dict, or None if its source does not keep that."""
        return versions_of(self.node)

    def at(self, path: Sequence[Any]) -> "Stored | None":
        """The stored state of another object, which these keys lead to from the root."""
        node = self.load.tree
        for key in path:
            while is_codec(node):
                node = node[2]
            keys, nodes = children(node) or ((), [])
            if key not in keys:
                return None
            node = nodes[keys.index(key)]
        return Stored(node, self.load)

    def _outline(self, node: Node) -> Any:
        if type(node) is int:
            return self.load.specs[node]
        if node is SKIPPED:
            return ...
        if is_codec(node):
            return self._coded(node)
        if (inside := children(node)) is None:
            return build(node)
        parts = map(self._outline, inside[1])
        if node[0] in MAPPINGS:
            return MAPPINGS[node[0]](zip(inside[0], parts, strict=True))
        return tuple(parts) if node[0] == "tuple" else list(parts)

    def _coded(self, node: Node) -> Any:
        if not has_tensors(node):
            return None
        if node[1] != PER_RANK.name:
            return Coded(node[1], self._outline(node[2]))
        try:
            return PerRank(self._outline(own_node(node)))
        except ValueError:  # Another number of ranks saved it, which matching reports.
            return None
