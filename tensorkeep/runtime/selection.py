"""`select=`: the part of a tree whose names match some patterns."""

import fnmatch
import re
from collections.abc import Iterable, Iterator

from .names import Leaves
from .tree import SKIPPED, Node, items_of, without_codecs


class Selection:
    """fnmatch patterns, in which `*` crosses `/`. A name also selects itself and all below it."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError("select takes patterns over names, such as ['encoder/*']")
        self._literal = set(self.patterns)
        self._longest = max(map(len, self.patterns), default=0)
        wild = [fnmatch.translate(p) for p in self.patterns if re.search(r"[*?\[]", p)]
        self._wild = re.compile("|".join(wild) or "(?!)")

    def matches(self, name: str) -> bool:
        if self._wild.match(name):
            return True
        name = name[: self._longest + 1]  # Or a name full of slashes takes quadratic time.
        while name not in self._literal:
            name, slash, _ = name.rpartition("/")
            if not slash:
                return False
        return True

    def apply(self, tree: Node) -> tuple[Node, bool]:
        """`tree` with `SKIPPED` for all that is left out, and whether anything is left in.

        A codec needs its whole value, so that is kept if any part of it is.
        """
        tensors, others = (
            map(self.matches, Leaves(tree, tensors=kind).names) for kind in (True, False)
        )
        pruned = _prune(tree, tensors, others)
        if pruned is SKIPPED and (items := items_of(tree)) is not None:
            return [*tree[:-1], [SKIPPED] * len(items)], False
        return pruned, pruned is not SKIPPED


def _prune(node: Node, tensors: Iterator[bool], others: Iterator[bool]) -> Node:
    """The iterators say, for the two kinds of leaf in order, whether each is kept."""
    inner = without_codecs(node)
    if not (items := items_of(inner)):
        return node if next(tensors if type(inner) is int else others) else SKIPPED
    pruned = [_prune(item, tensors, others) for item in items]
    if all(item is SKIPPED for item in pruned):
        return SKIPPED
    return [*node[:-1], pruned] if inner is node else node
