"""Moving the versions of PyTorch's modules between a tree and the key that a file keeps them in.

In memory they are part of their state dict's node, so they follow it through any rewriting of the
tree. In a file they lie beside the tree, under a key that an older reader ignores.
"""

from typing import Any

from . import Node, has_versions, is_codec, items_of, without_codecs


def detach(tree: Node, metadata: Node) -> tuple[Node, Node, list[Any] | None]:
    """Both trees without their versions, and those, each with its path. Neither is changed."""
    found: list[Any] = []

    def visit(node: Node, path: tuple[int, ...]) -> Node:
        if is_codec(node):
            inner = visit(node[2], path)
            return node if inner is node[2] else [*node[:2], inner]
        if has_versions(node):
            found.append([path, node[2]])
            node = [*node[:2], node[-1]]
        items, count = items_of(node) or (), len(found)
        if list not in map(type, items):
            return node
        items = [visit(n, (*path, at)) if type(n) is list else n for at, n in enumerate(items)]
        return node if len(found) == count else [*node[:-1], items]

    return visit(tree, (0,)), visit(metadata, (1,)), found or None


def attach(tree: Node, metadata: Node, found: Any) -> None:
    """Undo `detach`, in place, on what was just decoded. The trees are to be checked afterwards."""
    try:
        for path, versions in found or ():
            node: Node = ["list", [tree, metadata]]
            for position in path:
                node = without_codecs(node[-1][position])
            if node[0] != "OrderedDict" or len(node) != 3:
                raise ValueError
            node.insert(2, versions)
    except (LookupError, TypeError, ValueError):
        raise ValueError("the versions of its modules belong to no state dict") from None
