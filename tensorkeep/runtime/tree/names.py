"""A tensor's name is its path in the tree, joined by `/`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from ...process.properties import cached_property
from . import MAPPINGS, Node, all_of_type, build, children, items_of, without_codecs

Path: TypeAlias = tuple[Any, ...]

_MAX_PREFIX = 1024  # Each item repeats its container's name, so a long one could fill the memory.
_MAX_PREFIX_BYTES = 512 << 20


class Budget:
    """Limits the memory of a tree's names. A small crafted tree can repeat a long prefix often."""

    def __init__(self) -> None:
        self._left = _MAX_PREFIX_BYTES

    def spend(self, prefix: str, count: int) -> None:
        """Call before making `count` names that start with `prefix`."""
        self._left -= len(prefix) * count * (1 if prefix.isascii() else 4)
        if self._left < 0:
            raise ValueError(f"its names take more than the limit of {_MAX_PREFIX_BYTES:,} bytes")


class Leaves:
    """The names, paths and nodes of a tree's tensors, in order; or of all of its other leaves."""

    def __init__(self, tree: Node, *, tensors: bool = True) -> None:
        self.names: list[str] = []
        self.nodes: list[Node] = []
        self._tree, self._tensors = tree, tensors
        self._budget = Budget()
        self._visit(tree, "", "")
        if tensors:
            self.names = distinct(self.names)

    @cached_property
    def paths(self) -> list[Path]:
        return list(self._paths(self._tree, ()))

    def first_names(self) -> dict[int, str]:
        """One name for each tensor, though it may have several."""
        return dict(zip(reversed(self.nodes), reversed(self.names), strict=True))

    def _visit(self, node: Node, name: str, separator: str) -> None:
        node = without_codecs(node)
        if not (nodes := items_of(node)):
            if (type(node) is int) == self._tensors:
                self.names.append(name)
                self.nodes.append(node)
            return
        kinds = set(map(type, nodes))
        if kinds.isdisjoint((int, list)) if self._tensors else kinds == {int}:
            return
        prefix, labels = prefix_of(name, separator), labels_of(node)
        self._budget.spend(prefix, len(nodes))
        if kinds == {int}:
            self.names += map(prefix.__add__, labels)
            self.nodes += nodes
            return
        for label, child in zip(labels, nodes, strict=True):
            if type(child) in (int, list) or not self._tensors:
                self._visit(child, prefix + label, "/")

    def _paths(self, node: Node, path: Path) -> Iterator[Path]:
        node = without_codecs(node)
        keys, nodes = children(node) or ((), [])
        if not nodes and (type(node) is int) == self._tensors:
            yield path
        for key, child in zip(keys, nodes, strict=True):
            if type(child) is list:
                yield from self._paths(child, (*path, key))
            elif (type(child) is int) == self._tensors:
                yield (*path, key)


def prefix_of(name: str, separator: str = "/") -> str:
    """What the names of a container's items start with, given its own."""
    return (name if len(name) <= _MAX_PREFIX else f"{name[:_MAX_PREFIX]}...") + separator


def labels_of(node: Node) -> Iterable[str]:
    """What each item of a container adds to its name. Any other node has none."""
    if type(node) is not list or node[0] not in MAPPINGS:
        return map(str, range(len(items_of(node) or ())))
    keys: list[Any] = node[1]
    return keys if all_of_type(str, keys) else map(_label, keys)


def _label(key: Node) -> str:
    if type(key) is list and type(key[1]) is int:  # An integer: quick, as optimizers have many.
        return str(key[1])
    try:
        return printable(build(without_codecs(key), raw=True))
    except ValueError:  # A long double from another kind of processor.
        return "..."


def join(name: str, key: object) -> str:
    """The name of an item, given its container's."""
    label = key if type(key) is str and key.isascii() else printable(key)
    if len(name) > _MAX_PREFIX:
        return prefix_of(name) + label
    return f"{name}/{label}" if name else label


def printable(key: object) -> str:
    """A key as text that UTF-8 can hold."""
    try:
        return str(key).encode(errors="backslashreplace").decode()
    except ValueError:  # An integer of thousands of digits.
        return "..."


def distinct(names: list[str], *, reserved: Sequence[str] = ()) -> list[str]:
    """`names`, with `~2`, `~3` and so on added to any that is reserved or came before."""
    taken = {*names, *reserved}
    if len(taken) == len(names) + len(reserved):
        return names
    counts = dict.fromkeys(reserved, 1)
    result = []
    for name in names:
        unique = name
        if name in counts:
            while unique in taken:
                counts[name] += 1
                unique = f"{name}~{counts[name]}"
            taken.add(unique)
        counts.setdefault(name, 1)
        result.append(unique)
    return result
