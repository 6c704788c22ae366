"""Finding the options of `load` that would make a checkpoint fit its targets."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from ..scope import Scope
from ..scope.renaming import Renaming, common_length
from ..scope.selection import Selection
from ..tree import SKIPPED, Node
from ..tree.names import Leaves
from .misfits import Findings

Match: TypeAlias = Callable[[Node, Scope], Findings]

_MAX_PREFIXES = 3
_MAX_PATTERNS = 8
_MAX_TRIALS = 3
_SAMPLES = 4
_COMPONENT = re.compile(r"[^./]*[./]|[^./]+")
_INDEX = re.compile(r"(?<=[./])[0-9]+(?=[./])")


def remedy(tree: Node, scope: Scope, found: Findings, match: Match | None) -> str:
    """What to tell the user to pass, or "".

    Args:
        match: Tries a tree in a scope on the targets, and changes none. Without it, the options
            are tried on the names alone.
    """
    loads = "loads" if match else "should load"
    match = match or partial(_match_names, _names_in(scope.apply(tree).tree), found)

    def attempt(candidate: Scope) -> Findings | None:
        try:
            return match(candidate.apply(tree).tree, candidate)
        except (TypeError, ValueError):
            return None

    said, proposed, left = "", scope, found
    for _ in range(_MAX_PREFIXES):
        for change, candidate in _with_other_prefix(tree, proposed, left):
            if (after := attempt(candidate)) is not None and _is_better(after, left, change):
                said, proposed, left = said or f"{change.describe()} ", candidate, after
                break
        else:
            break
    if not left.names:
        return f"{said}It {loads} with {_spelled(proposed, scope)}."
    lenient = [] if left.fatal else ["strict=False"]
    if patterns := _patterns_for(left.names, _names_in(proposed.apply(tree).tree)):
        before = proposed.exclude.patterns if proposed.exclude else []
        narrower = replace(proposed, exclude=Selection(before + patterns))
        if (after := attempt(narrower)) is not None and not after.names:
            other = ", or with strict=False in place of exclude" * bool(lenient and not before)
            return f"{said}The rest {loads} with {_spelled(narrower, scope)}{other}."
    if lenient:
        return f"{said}The rest {loads} with {_spelled(proposed, scope, *lenient)}."
    return (
        f"{said}Fewer names misfit with {_spelled(proposed, scope)}."
        if proposed is not scope
        else ""
    )


def _match_names(stored: list[str], found: Findings, tree: Node, scope: Scope) -> Findings:
    """What would misfit in `tree`, given what was `found` when it had the names `stored`."""

    def is_wanted(name: str) -> bool:
        return not (scope.exclude and scope.exclude.matches(name))

    targets = [*_outside(stored, found.unused), *found.missing]
    names = _names_in(tree)
    present = set(names)
    return Findings(
        fatal=[misfit for misfit in found.fatal if is_wanted(misfit[0])],
        missing=[name for name in targets if name not in present and is_wanted(name)],
        unused=_outside(names, targets),
        unfit=[misfit for misfit in found.unfit if is_wanted(misfit[0])],
    )


def brief_remedy(found: Findings, scope: Scope) -> str:
    """Only a change of prefix that is beyond doubt, for the warning of a load that went ahead."""
    for change in _prefix_changes(found):
        if not change.is_swap or 2 * change.pairs >= max(len(found.missing), len(found.unused)):
            option = "" if scope.rename else f" Try rename={ {change.old: change.new}!r}."
            return change.describe() + option
    return ""


class _Change(NamedTuple):
    """A change of prefix, and how many unused names it turns into missing ones."""

    old: str
    new: str
    pairs: int

    @property
    def is_swap(self) -> bool:
        """Whether one prefix replaces another. That may fit by chance, as most layers are alike."""
        return bool(self.old and self.new)

    def describe(self) -> str:
        if self.is_swap:
            return f"The stored names have the prefix {self.old!r:.200} for {self.new!r:.200}."
        if self.old:
            return f"The stored names have the extra prefix {self.old!r:.200}."
        return f"The stored names lack the prefix {self.new!r:.200}."


def _is_better(after: Findings, before: Findings, change: _Change) -> bool:
    """Whether more names were paired well than badly. A good pair ends two misfits."""
    badly = len(after.fatal) - len(before.fatal)
    well = (len(before.names) - len(after.names) - badly) / 2
    if change.is_swap:
        badly += sum(name.startswith(change.new) for name in after.missing + after.unused)
    return well > max(badly, 0)


def _prefix_changes(found: Findings) -> list[_Change]:
    """The likeliest few, with the best first."""
    if not found.missing or not found.unused:
        return []
    missing = set(found.missing)
    by_ending: dict[str, list[list[str]]] = {}
    for name in found.missing:
        if parts := _COMPONENT.findall(name):
            by_ending.setdefault(parts[-1], []).append(parts)
    likely = [p for p in map(_COMPONENT.findall, found.unused) if p and p[-1] in by_ending]
    changes: list[tuple[str, str]] = []
    for parts in likely[:: len(likely) // _SAMPLES + 1]:
        pairs = [_differing_starts(parts, other) for other in by_ending[parts[-1]]]
        changes += sorted(pairs, key=lambda pair: len(pair[0]))[:_SAMPLES]
    counts = Counter(
        (old, new)
        for old, new in dict.fromkeys(changes)
        for name in found.unused
        if name.startswith(old) and new + name[len(old) :] in missing
    )
    likeliest = [_Change(*pair, count) for pair, count in counts.most_common(_MAX_TRIALS)]
    return [
        change
        for change in likeliest
        if not change.is_swap
        or 2 * sum(name.startswith(change.old) for name in found.unused) >= len(found.unused)
    ]


def _differing_starts(one: list[str], other: list[str]) -> tuple[str, str]:
    same = common_length(one[::-1], other[::-1])
    return "".join(one[: len(one) - same]), "".join(other[: len(other) - same])


def _with_other_prefix(
    tree: Node, scope: Scope, found: Findings
) -> Iterator[tuple[_Change, Scope]]:
    prefixes = scope.rename.prefixes if scope.rename else {}
    if prefixes is None or not (changes := _prefix_changes(found)):
        return
    fitting = _outside(_names_in(scope.apply(tree).tree), found.names)
    for change in changes:
        old, new, _ = change
        if old and not new and not fitting and scope == Scope(subtree=scope.subtree):
            yield change, Scope(subtree="/".join(filter(None, [scope.subtree, old[:-1]])))
        # Names that already fit must not move. The longest prefix applies, so map theirs to itself.
        spared = {
            old + "".join(_COMPONENT.findall(name[len(old) :])[:1])
            for name in fitting
            if name.startswith(old)
        }
        if len(spared) <= _MAX_PATTERNS:
            rule = {prefix: prefix for prefix in sorted(spared)} | prefixes | {old: new}
            yield change, replace(scope, rename=Renaming(rule))


def _names_in(tree: Node) -> list[str]:
    values = Leaves(tree, tensors=False)
    pairs = zip(values.names, values.nodes, strict=True)
    return [*Leaves(tree).names, *(name for name, node in pairs if node is not SKIPPED)]


def _outside(names: list[str], others: list[str]) -> list[str]:
    """The names that are neither among `others` nor below one of them."""
    inside = Selection(others, is_literal=True)
    return [name for name in names if not inside.matches(name)]


def _patterns_for(misfits: list[str], stored: list[str]) -> list[str]:
    """A few patterns that match all `misfits` and no other stored name, or none at all."""
    fitting = _outside(stored, misfits)
    patterns: list[str] = []
    while misfits:
        if not fitting or len(patterns) == _MAX_PATTERNS:
            return []
        parts = _COMPONENT.findall(misfits[0])
        broadest_first = ["".join(parts[:count]) + "*" for count in range(1, len(parts))]
        for pattern in (*broadest_first, _INDEX.sub("*", misfits[0]), misfits[0]):
            matches = Selection(pattern).matches
            if matches(misfits[0]) and not any(map(matches, fitting)):
                break
        else:
            return []
        patterns.append(pattern)
        misfits = [name for name in misfits if not matches(name)]
    return patterns


def _spelled(proposed: Scope, scope: Scope, *others: str) -> str:
    """The arguments in which `proposed` differs from `scope`, as a program would have them."""
    options = []
    if proposed.subtree != scope.subtree:
        options.append(f"subtree={proposed.subtree!r}")
    if proposed.rename and proposed.rename is not scope.rename:
        options.append(f"rename={proposed.rename.prefixes!r}")
    if proposed.exclude and proposed.exclude is not scope.exclude:
        options.append(f"exclude={proposed.exclude.patterns!r}")
    return ", ".join([*options, *others])
