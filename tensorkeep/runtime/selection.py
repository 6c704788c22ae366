"""`select=`: the part of a tree whose names match some patterns."""

import fnmatch
import re
from collections.abc import Iterable

from .names import Leaves, Path
from .tree import SKIPPED, Node, children


class Selection:
    """fnmatch patterns, in which `*` crosses `/`. A name also selects itself and all below it."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError("select takes patterns over names, such as ['encoder/*']")
        self._literal = set(self.patterns)
        wild = [fnmatch.translate(p) for p in self.patterns if re.search(r"[*?\[]", p)]
        self._wild = re.compile("|".join(wild) or "(?!)")

    def matches(self, name: str) -> bool:
        if self._wild.match(name):
            return True
        while name not in self._literal:
            name, slash, _ = name.rpartition("/")
            if not slash:
                return False
        return True

    def apply(self, tree: Node) -> tuple[Node, bool]:
        """`tree` with `SKIPPED` for all that is left out, and whether anything is left in.

        A codec needs its whole value, so that is kept if any part of it is.
        """
        kept: set[Path] = set()
        for leaves in (Leaves(tree), Leaves(tree, tensors=False)):
            for name, path in zip(leaves.names, leaves.paths, strict=True):
                if self.matches(name):
                    kept.update(path[:length] for length in range(len(path) + 1))
        return _prune(tree, (), kept) if kept or children(tree) else SKIPPED, bool(kept)


def _prune(node: Node, path: Path, kept: set[Path]) -> Node:
    if (inside := children(node)) is None:
        return node
    nodes = [
        _prune(child, (*path, key), kept) if (*path, key) in kept else SKIPPED
        for key, child in zip(*inside, strict=True)
    ]
    return [*node[:-1], nodes]
