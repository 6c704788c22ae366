"""A tensor's name is its path in the tree, joined by `/`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from .tree import MAPPINGS, Node, all_of_type, build, children, without_codecs

Path: TypeAlias = tuple[Any, ...]

_MAX_PREFIX = 1024  # Each item repeats its container's name, so a long one could fill the memory.


class Leaves:
    """The names, paths and nodes of a tree's tensors, in order; or of all of its other leaves."""

    def __init__(self, tree: Node, *, tensors: bool = True) -> None:
        self.names: list[str] = []
        self.paths: list[Path] = []
        self.nodes: list[Node] = []
        self._tensors = tensors
        self._visit(tree, "", ())
        if tensors:
            self.names = distinct(self.names)

    def first_names(self) -> dict[int, str]:
        """One name for each tensor, though it may have several."""
        return dict(zip(reversed(self.nodes), reversed(self.names), strict=True))

    def _visit(self, node: Node, name: str, path: Path) -> None:
        node = without_codecs(node)
        keys, nodes = children(node) or ((), [])
        if not nodes:
            if (type(node) is int) == self._tensors:
                self.names.append(name)
                self.paths.append(path)
                self.nodes.append(node)
            return
        if len(name) > _MAX_PREFIX:
            name = f"{name[:_MAX_PREFIX]}..."
        prefix = f"{name}/" if path else ""
        labels = _labels(node[1]) if node[0] in MAPPINGS else list(map(str, keys))
        if self._tensors and all_of_type(int, nodes):
            self.names += [prefix + label for label in labels]
            self.paths += [(*path, key) for key in keys]
            self.nodes += nodes
            return
        for key, label, child in zip(keys, labels, nodes, strict=True):
            if type(child) in (int, list) or not self._tensors:
                self._visit(child, prefix + label, (*path, key))


def _labels(keys: list[Node]) -> list[str]:
    if all_of_type(str, keys):
        return keys
    return list(map(_label, keys))


def _label(key: Node) -> str:
    try:
        return printable(build(without_codecs(key), raw=True))
    except ValueError:  # A scalar that only another processor has.
        return "..."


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
