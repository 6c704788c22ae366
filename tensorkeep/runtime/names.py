"""A tensor's name is its path in the tree, joined by `/`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from .tree import MAPPINGS, Node, all_of_type, build, children, items_of, without_codecs

Path: TypeAlias = tuple[Any, ...]

_MAX_PREFIX = 1024  # Each item repeats its container's name, so a long one could fill the memory.


class Leaves:
    """The names, paths and nodes of a tree's tensors, in order; or of all of its other leaves."""

    def __init__(self, tree: Node, *, tensors: bool = True) -> None:
        self.names: list[str] = []
        self.nodes: list[Node] = []
        self._tree, self._tensors = tree, tensors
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
        prefix = (name if len(name) <= _MAX_PREFIX else f"{name[:_MAX_PREFIX]}...") + separator
        labels = _labels(node[1]) if node[0] in MAPPINGS else map(str, range(len(nodes)))
        if all_of_type(int, nodes):
            if self._tensors:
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


def _labels(keys: list[Node]) -> list[str]:
    if all_of_type(str, keys):
        return keys
    return list(map(_label, keys))


def _label(key: Node) -> str:
    try:
        return printable(build(without_codecs(key), raw=True))
    except ValueError:  # A scalar that only another processor has.
        return "..."


def join(name: str, key: object) -> str:
    """The name of an item, given its container's."""
    label = key if type(key) is str and key.isascii() else printable(key)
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
