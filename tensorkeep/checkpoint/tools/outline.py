"""The parts of a stored tree by name, and trees made of some of those parts."""

from typing import Any

from ...runtime.scope.selection import Selection
from ...runtime.tree import (
    MAPPINGS,
    SEQUENCES,
    SKIPPED,
    Node,
    all_of_type,
    build,
    without_codecs,
)
from ...runtime.tree.names import Leaves, distinct

_WHOLE = "whole"


def named_tensors(tree: Node, selection: Selection | None = None) -> dict[str, int]:
    leaves = Leaves(tree)
    pairs = zip(leaves.names, leaves.nodes, strict=True)
    return {name: node for name, node in pairs if not selection or selection.matches(name)}


def named_values(tree: Node, selection: Selection | None = None) -> dict[str, Any]:
    """Every value but the tensors, with codecs left undecoded. A list of scalars is one value."""
    leaves = Leaves(_with_whole_lists(tree), tensors=False)
    names = distinct(leaves.names, reserved=Leaves(tree).names) if leaves.names else []
    return {
        name: build(node[1] if type(node) is list and node[0] == _WHOLE else node, raw=True)
        for name, node in zip(names, leaves.nodes, strict=True)
        if not selection or selection.matches(name)
    }


def names_in(tree: Node) -> list[str]:
    return [*named_tensors(tree), *named_values(tree)]


def _with_whole_lists(node: Node) -> Node:
    """The tree with each list of scalars wrapped, so that `Leaves` takes it for one value."""
    node = without_codecs(node)
    if not _is_container(node) or all_of_type(int, node[-1]):
        return node
    inside = list(map(without_codecs, node[-1]))
    if node[0] in SEQUENCES and not any(type(n) is int or _is_container(n) for n in inside):
        return [_WHOLE, node]
    return [*node[:-1], list(map(_with_whole_lists, inside))]


def _is_container(node: Node) -> bool:
    return type(node) is list and (node[0] in MAPPINGS or node[0] in SEQUENCES)


def compacted(tree: Node) -> tuple[Node, list[int]]:
    """A tree that can be stored, without what a selection skipped, and its tensors' old numbers."""
    numbers: dict[int, int] = {}

    def visit(node: Node) -> Node:
        if type(node) is int:
            return numbers.setdefault(node, len(numbers))
        if type(node) is not list or node is SKIPPED:
            return None if node is SKIPPED else node
        if node[0] in MAPPINGS:
            kept = [pair for pair in zip(node[1], node[-1], strict=True) if pair[1] is not SKIPPED]
            keys, values = [key for key, _ in kept], [visit(child) for _, child in kept]
            return [node[0], keys, *node[2:-1], values]
        if node[0] in SEQUENCES:
            return [node[0], list(map(visit, node[1]))]
        return [*node[:2], visit(node[2])] if node[0] == "codec" else node

    return visit(tree), list(numbers)


def no_match(uri: object, patterns: list[str]) -> ValueError:
    return ValueError(
        f"Nothing in {uri} matches {' or '.join(map(repr, patterns))}; "
        "`tensorkeep inspect --flat` lists its names"
    )
