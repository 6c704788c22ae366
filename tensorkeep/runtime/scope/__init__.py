"""Which part of a stored tree is loaded, and under which names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..tree import Node
from .renaming import Rename, Renaming, subtree
from .selection import Selection


class Scoped(NamedTuple):
    """A tree in a scope, and what of the scope matched no stored name."""

    tree: Node
    unmatched_select: list[str]
    unmatched_exclude: list[str]
    unmatched_rename: list[str]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The options that choose and change names, in the order in which they apply."""

    subtree: str | None = None
    rename: Renaming | None = None
    select: Selection | None = None
    exclude: Selection | None = None

    @classmethod
    def of(
        cls,
        *,
        subtree: str | None = None,
        rename: Rename | None = None,
        select: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
    ) -> Self:
        """From the arguments of `load`."""
        if subtree is not None and not isinstance(subtree, str):
            raise TypeError(f"subtree takes a name, such as 'model', not {subtree!r:.100}")
        return cls(
            subtree=subtree or None,
            rename=None if rename is None else Renaming(rename),
            select=None if select is None else Selection(select),
            exclude=None if exclude is None else Selection(exclude, option="exclude"),
        )

    @property
    def is_whole(self) -> bool:
        """Whether all that is stored is read."""
        return self.subtree is None and self.select is None and self.exclude is None

    def name_of(self, stored: str) -> str | None:
        """What `subtree` and `rename` make of a stored name, or None if it is outside the first."""
        name = stored
        if self.subtree is not None:
            part = self.subtree.rstrip("/.")
            if stored != part and not stored.startswith((f"{part}/", f"{part}.")):
                return None
            name = stored[len(part) + 1 :]
        return self.rename.new_name(name) if self.rename else name

    def apply(self, tree: Node) -> Scoped:
        """`tree` under its new names, with `SKIPPED` for what is left out. Raises `ValueError`."""
        selects: list[str] = []
        excludes: list[str] = []
        prefixes: list[str] = []
        if self.subtree is not None:
            tree = subtree(tree, self.subtree)
        if self.rename:
            tree, prefixes = self.rename.apply(tree)
        named = tree
        if self.select:
            tree, selects = self.select.apply(tree)
        if self.exclude:
            tree, excludes = self.exclude.remove(tree)
            if excludes and self.select:  # A pattern may match only what `select` left out.
                excludes = self.exclude.apply(named)[1]
        return Scoped(tree, selects, excludes, prefixes)
