"""`select=`: the part of a tree whose names match some patterns."""

import fnmatch
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, compress

from .names import Leaves
from .tree import SKIPPED, Node, items_of, without_codecs

_WILDCARD = re.compile(r"[*?\[]")


class Selection:
    """fnmatch patterns, in which `*` crosses `/`. A name also selects itself and all below it."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError("select takes patterns over names, such as ['encoder/*']")
        self._literal = set(self.patterns)
        self._longest = max(map(len, self.patterns), default=0)
        wild = [fnmatch.translate(p) for p in self.patterns if _WILDCARD.search(p)]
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

    def unmatched(self, names: Iterable[str]) -> list[str]:
        """The patterns that select none of `names`, as a mistyped one does."""
        known = set(names)
        ordered = sorted(known)

        def is_matched(pattern: str) -> bool:
            start, alone = _WILDCARD.split(pattern, 1)[0], type(self)(pattern)
            end = bisect_right(ordered, start, key=lambda name: name[: len(start)])
            alike = ordered[bisect_left(ordered, start) : end]
            return any(map(alone._wild.match, alike)) or any(map(alone.matches, alike))

        return [p for p in self.patterns if p not in known and not is_matched(p)]

    def apply(self, tree: Node) -> tuple[Node, list[str]]:
        """`tree` with `SKIPPED` for all that is left out, and the patterns that match nothing.

        A codec needs its whole value, so that is kept if any part of it is.
        """
        names = [Leaves(tree, tensors=kind).names for kind in (True, False)]
        tensors, others = (list(map(self.matches, of_kind)) for of_kind in names)
        pruned = _prune(tree, iter(tensors), iter(others))
        if pruned is SKIPPED and (items := items_of(tree)) is not None:
            pruned = [*tree[:-1], [SKIPPED] * len(items)]
        return pruned, self.unmatched(compress(chain(*names), tensors + others))


def _prune(node: Node, tensors: Iterator[bool], others: Iterator[bool]) -> Node:
    """The iterators say, for the two kinds of leaf in order, whether each is kept."""
    inner = without_codecs(node)
    if not (items := items_of(inner)):
        return node if next(tensors if type(inner) is int else others) else SKIPPED
    pruned = [_prune(item, tensors, others) for item in items]
    if all(item is SKIPPED for item in pruned):
        return SKIPPED
    return [*node[:-1], pruned] if inner is node else node
