"""`select=` and `exclude=`: the part of a tree whose names match some patterns."""

import fnmatch
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import is_

from ..tree import (
    SKIPPED,
    Node,
    has_separate_parts,
    in_codecs_of,
    is_packed,
    items_of,
    unpacked,
    without_codecs,
)
from ..tree.names import Budget, Leaves, labels_of, prefix_of

_WILDCARD = re.compile(r"[*?\[]")


class Selection:
    """fnmatch patterns, in which `*` crosses `/`. A name also selects itself and all below it."""

    def __init__(
        self, patterns: str | Iterable[str], *, option: str = "select", is_literal: bool = False
    ) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"{option} takes patterns over names, such as ['encoder/*']")
        self._literal = set(self.patterns)
        self._longest = max(map(len, self.patterns), default=0)
        wild = [
            fnmatch.translate(p) for p in self.patterns if not is_literal and _WILDCARD.search(p)
        ]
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

    def may_match_items_of(self, prefix: str) -> bool:
        """False if no pattern can match `prefix` followed by a position."""
        starts = (_WILDCARD.split(p, 1)[0] for p in self.patterns if p[-1:] in "*?]0123456789")
        return any(start.startswith(prefix) or prefix.startswith(start) for start in starts)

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
        return _Pruning(self, tree, keeps_matches=True).run()

    def remove(self, tree: Node) -> tuple[Node, list[str]]:
        """`tree` with `SKIPPED` for all that matches, and the patterns that match nothing.

        Raises `ValueError` if a codec would lose a part that it needs.
        """
        return _Pruning(self, tree, keeps_matches=False).run()


class _Pruning:
    """One walk that leaves out the names that match, or those that do not."""

    def __init__(self, selection: Selection, tree: Node, *, keeps_matches: bool) -> None:
        self._selection, self._tree, self._keeps_matches = selection, tree, keeps_matches
        self._tensor_names = iter(Leaves(tree).names)
        self._matched: list[str] = []
        self._budget = Budget()

    def run(self) -> tuple[Node, list[str]]:
        tree = self._tree
        pruned = self._visit(tree, "", "")
        if pruned is SKIPPED and (items := items_of(tree)) is not None:
            pruned = [*tree[:-1], [SKIPPED] * len(items)]
        return pruned, self._selection.unmatched(self._matched)

    def _matches(self, name: str) -> bool:
        if matches := self._selection.matches(name):
            self._matched.append(name)
        return matches

    def _visit(self, node: Node, name: str, separator: str = "/") -> Node:
        inner, prefix = without_codecs(node), prefix_of(name, separator)
        if (
            is_packed(inner)
            and not self._matches(name)
            and self._selection.may_match_items_of(prefix)
        ):
            node = in_codecs_of(node, inner := unpacked(inner))
        if not (items := items_of(inner)):
            name = next(self._tensor_names) if type(inner) is int else name
            return node if self._matches(name) == self._keeps_matches else SKIPPED
        self._budget.spend(prefix, len(items))
        pairs = zip(labels_of(inner), items, strict=True)
        pruned = [self._visit(item, prefix + label) for label, item in pairs]
        if inner is not node and self._matches(name):  # Such as a sparse tensor, by its own name.
            return node if self._keeps_matches else SKIPPED
        if all(item is SKIPPED for item in pruned):
            return SKIPPED
        if all(map(is_, pruned, items)) or (inner is not node and self._keeps_matches):
            return node
        if inner is not node and not has_separate_parts(node):
            raise ValueError(
                f"{name!r:.200} is one value, of type {node[1]:.80}, so exclude takes all of it "
                "or none"
            )
        return in_codecs_of(node, [*inner[:-1], pruned])
